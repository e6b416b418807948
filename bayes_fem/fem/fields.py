"""The forms in which users give a field, and the checks that all of them go through."""

from collections.abc import Callable
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.errors import InputError
from bayes_fem.fem.fingerprints import changeable_arrays, fingerprint
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.form_cache import exclusive_form_cache
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together

type FieldLike = float | ufl.core.expr.Expr | Callable[[Array], Array]
"""A number, a UFL expression or Function, or a function of coordinates of shape (3, count)."""

_formulas: WeakKeyDictionary[fem.Function, tuple[FieldLike, int | None]] = WeakKeyDictionary()


def sampled(field: Any, x: Array, name: str) -> Array:
    """The finite values of a Python function at points x of shape (3, count)."""
    values = field(x)
    values = values.astype(float).filled(np.nan) if np.ma.is_masked(values) else np.asarray(values)
    if values.dtype.kind not in "fiub" or values.shape not in ((), (x.shape[1],), (1, x.shape[1])):
        raise InputError(
            f"{name} must return one real number for each of the {x.shape[1]} points it is "
            f"given, not {values.dtype} values of shape {values.shape}"
        )
    values = np.broadcast_to(values.ravel(), x.shape[1:]).astype(np.float64)
    require_finite(values, lambda: x.T, name)
    return values


def require_finite(values: Array, points: Callable[[], Array], name: str) -> None:
    """Refuse values with a NaN or an infinity, naming its place among `points()`, on this rank."""
    if not np.isfinite(values).all():
        first = int(np.argmin(np.isfinite(values)))
        place = ", ".join(f"{coordinate:.6g}" for coordinate in points()[first])
        raise InputError(f"{name} is {values[first]} at (x, y, z) = ({place})")


def checked_expression(field: object, mesh: Mesh, name: str) -> ufl.core.expr.Expr:
    """A scalar UFL expression that lives on this mesh."""
    if not isinstance(field, ufl.core.expr.Expr):
        raise InputError(
            f"{name} must be a number, a UFL expression, a Function or a function of x, "
            f"not {type(field).__name__}"
        )
    if field.ufl_shape != () or ufl.algorithms.extract_arguments(field):
        raise InputError(f"{name} must be a scalar field, with no test or trial function in it")
    if any(domain is not mesh.ufl_domain() for domain in ufl.domain.extract_domains(field)):
        raise InputError(
            f"{name} lives on another mesh than the space. If it comes from a results folder, "
            "load that with `space=`"
        )
    require_real(field, name)
    return field


def require_real(item: ufl.Form | ufl.core.expr.Expr, name: str) -> None:
    """Refuse numbers that the compiled forms cannot take, or would take only a part of."""
    kinds = {array.dtype for array in changeable_arrays(item)} - {np.dtype(np.float64)}
    if kinds or ufl.algorithms.extract_type(item, ufl.constantvalue.ComplexValue):
        found = kinds.pop() if kinds else "complex"
        raise InputError(f"{name} must hold real numbers in double precision, not {found} ones")


def is_python_function(field: object) -> bool:
    """Whether a user's field is a function of coordinates, and not a UFL expression."""
    # UFL expressions are callable too.
    return callable(field) and not isinstance(field, ufl.core.expr.Expr)


def interpolated(V: fem.FunctionSpace, field: FieldLike, name: str) -> fem.Function:
    """A new Function with finite values. Collective."""
    result, comm = fem.Function(V), V.mesh.comm
    formula: FieldLike | None = field
    if isinstance(field, Real):
        result.x.array[:], formula = field, None
    elif isinstance(field, fem.Function) and field.function_space == V:
        require_real(field, name)
        result.x.array[:], formula = field.x.array, formula_of(field)
    elif is_python_function(field):
        with failing_together(comm):
            result.x.array[:] = sampled(
                field, user_coordinates(V.mesh, node_coordinates(V).T), name
            )
    else:
        expression = checked_expression(field, V.mesh, name)
        with exclusive_form_cache(comm):
            result.interpolate(fem.Expression(expression, V.element.interpolation_points, comm))
    result.x.scatter_forward()
    with failing_together(comm):
        require_finite(result.x.array, lambda: node_coordinates(V), name)
    if formula is not None:
        _formulas[result] = formula, fingerprint(comm, result, formula)
    return result


def formula_of(function: fem.Function) -> FieldLike | None:
    """What a Function was `interpolated` from; None if nothing, or either has changed. Collective.

    The formula has values between the nodes, so it is what the Function stands for on finer meshes.
    """
    if function not in _formulas:
        return None
    formula, seen = _formulas[function]
    is_same = fingerprint(function.function_space.mesh.comm, function, formula) == seen
    return formula if is_same else None


def interpolated_if_finite(V: fem.FunctionSpace, formula: FieldLike) -> fem.Function | None:
    """A formula that served at other nodes; None if it has no value at all of these. Collective."""
    try:
        with np.errstate(all="ignore"):
            return interpolated(V, formula, "a field")
    except InputError:
        return None


def node_coordinates(V: fem.FunctionSpace) -> Array:
    """The places of this rank's nodes, ghosts included, of shape (nodes, 3)."""
    places, corners = V.tabulate_dof_coordinates(), V.mesh.geometry.x
    # Rounding puts some nodes just outside the box of the mesh, where sqrt(x) has no value.
    for along, given in zip(places.T, corners.T, strict=True):
        low, high = given.min(initial=np.inf), given.max(initial=-np.inf)
        slack = 1e-14 * np.abs(given).max(initial=0)
        along[(along < low) & (along > low - slack)] = low
        along[(along > high) & (along < high + slack)] = high
    return places
