"""The forms in which users give a field with several components."""

from collections.abc import Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.components import components
from bayes_fem.fem.fields import FieldLike
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together


def interpolated(V: fem.FunctionSpace, field: Any, name: str) -> fem.Function:
    """A new Function with finite values, in a scalar, vector-valued or mixed space. Collective."""
    if V.value_shape == ():
        return fields.interpolated(V, field, name)
    result = fem.Function(V)
    if isinstance(field, fem.Function) and field.function_space == V:
        fields.require_real(field, name)
        result.x.array[:] = field.x.array
    elif not (isinstance(field, Real) and field == 0):
        parts = components(V)
        for part, entry in zip(parts, entries(field, len(parts), name), strict=True):
            result.x.array[part.dofs] = fields.interpolated(part.V, entry, name).x.array
    result.x.scatter_forward()
    with failing_together(V.mesh.comm):
        if not np.isfinite(result.x.array).all():
            raise InputError(f"{name} is NaN or infinite somewhere")
    return result


def entries(field: Any, count: int, name: str) -> list[Any]:
    """A scalar field for each of `count` components.

    A number serves all of them. Otherwise the field is a UFL expression with so many entries, a
    function of x that returns so many rows, or a sequence whose parts together have so many.
    """
    if isinstance(field, Real):
        return [float(field)] * count
    if fields.is_python_function(field) and count > 1:
        return [partial(_row, field, index, count, name) for index in range(count)]
    if len(found := _flattened(field)) != count:
        raise InputError(f"{name} must have {count} component(s), not {len(found)}")
    return found


def _flattened(field: Any) -> list[FieldLike]:
    if isinstance(field, ufl.core.expr.Expr) and field.ufl_shape:
        return _flattened([field[index] for index in np.ndindex(field.ufl_shape)])
    if isinstance(field, ufl.classes.Zero | ufl.classes.RealValue):
        # A number in UFL has no mesh to be compiled on.
        return [float(field)]
    if isinstance(field, Sequence | np.ndarray) and not isinstance(field, str):
        return [entry for part in field for entry in _flattened(part)]
    return [field]


def _row(field: Any, index: int, count: int, name: str, x: Array) -> Array:
    rows = field(x)
    if not isinstance(rows, Sequence | np.ndarray) or len(rows) != count:
        raise InputError(f"{name} must return a row of values for each of its {count} components")
    return rows[index]
