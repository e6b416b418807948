"""Dirichlet conditions whose values are any function of the unknown."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import NDArray
from ufl.algorithms import expand_derivatives, extract_type

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.components import Component, owned_size
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.pde.inputs import Inputs
from bayes_fem.pde.interpolation import compiled_at_nodes
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.prescribed import (
    Condition,
    Prescribed,
    facets_of,
    is_linear_condition,
    loads_of,
    scalar_values,
    wall_values,
)
from bayes_fem.pde.unknowns import Unknowns
from bayes_fem.pde.variables import assign


class NonlinearWalls:
    """What some conditions prescribe, for the present Constants and Functions. All is collective.

    Args:
        will_change: Compile every value once, so that `refresh` is quick.

    Attributes:
        free: The entries of the state without a condition.
        moving: Whether each owned entry has a value that depends on u.
    """

    def __init__(
        self,
        space: FiniteElements,
        unknowns: Unknowns,
        bcs: Sequence[Condition],
        will_change: bool = False,
    ) -> None:
        linear, self._curved = list(bcs), []
        for index, each in reversed(list(enumerate(bcs))):
            if isinstance(each, Prescribed) and (
                will_change or not is_linear_condition(space, unknowns, each)
            ):
                facets = facets_of(space, unknowns, each)
                linear[index] = replace(each, value=0.0, facets=facets)
                overruled = wall_values(space, unknowns, linear[index + 1 :]).is_fixed
                self._curved += [
                    _Value(space, unknowns, value, part, facets, overruled)
                    for part, value in scalar_values(space, unknowns, each)
                ]
        self._present = partial(wall_values, space, unknowns, linear)
        self._linear = found = self._present()
        self.free = Embedding(np.flatnonzero(~found.is_fixed), len(found.is_fixed), space.comm)
        self.moving = np.zeros(len(found.is_fixed), bool)
        if found.load is not None:
            self.moving = abs(found.load).row_sums() > 0
        for value in self._curved:
            self.moving[value.entries] |= bool(value.pickers)

    def refresh(self) -> None:
        """Take the values that the Constants and Functions hold now."""
        self._linear = self._present()
        for each in self._curved:
            each.refresh()

    def values(self, u: Array) -> Array:
        """The prescribed values, with zeros at the free nodes."""
        linear = self._linear
        values = linear.known.copy() if linear.load is None else linear.known + linear.load @ u
        for each in self._curved:
            values[each.entries] = each.derivatives(u)[0]
        return values

    def load(self, u: Array) -> Matrix | None:
        """The derivative of the `values`; None if they do not depend on u."""
        terms = [] if self._linear.load is None else [self._linear.load]
        for each in self._curved:
            slopes = zip(each.pickers, each.derivatives(u)[1:], strict=False)
            terms += [picker.scaled(each.extended(slope)) for picker, slope in slopes]
        return reduce(add, terms) if terms else None


class _Value:
    """One component of a prescribed value, as a function of the unknowns' values at each node.

    Attributes:
        entries: The owned entries of the state at which it holds.
        pickers: For each scalar in the unknowns, the matrix from u to its values at those entries.
    """

    def __init__(
        self,
        space: FiniteElements,
        unknowns: Unknowns,
        value: Any,
        part: Component,
        facets: Entities,
        overruled: NDArray[np.bool_],
    ) -> None:
        self._mesh, self._part, self._count = space.mesh, part, owned_size(space.V)
        stand_ins = [x.stand_in for x in unknowns.parts if depends_on(value, [x.stand_in])]
        self._sampled: tuple[fem.Function, Any] | None = None
        if not isinstance(value, ufl.core.expr.Expr):
            self._sampled = fields.interpolated(part.V, value, "a prescribed value"), value
            value = self._sampled[0]
        fields.checked_expression(value, space.mesh, "a prescribed value")
        if depends_on(list(extract_type(expand_derivatives(value), ufl.classes.Grad)), stand_ins):
            raise InputError("a prescribed value that is not linear cannot take the gradient of u")
        self.pickers, self._nodal, changes, scalars = [], [], {}, []
        for each in stand_ins:
            own = np.empty(each.ufl_shape, object)
            for index in np.ndindex(own.shape):
                self.pickers += loads_of(space, unknowns, each[index], part, facets)
                self._nodal.append(fem.Function(part.V))
                own[index] = scalar = ufl.variable(self._nodal[-1])
                scalars.append(scalar)
            changes[each] = ufl.as_tensor(own.tolist())
        value = ufl.replace(value, changes)
        slopes = [ufl.diff(value, each) for each in scalars]
        self._compiled = compiled_at_nodes(ufl.as_vector([value, *slopes]), part.V)
        self._inputs, self._width = Inputs(value, without=self._nodal), 1 + len(slopes)
        nodes = fem.locate_dofs_topological(part.V, space.dimension - 1, facets)
        nodes = nodes[nodes < len(part.owned)]
        nodes = nodes[~overruled[part.dofs[nodes]]]
        self.entries = part.dofs[nodes]
        places = np.unique(part.V.dofmap.list, return_index=True)[1][nodes]
        self._cells, self._within = np.divmod(places.astype(np.int32), part.V.dofmap.list.shape[1])

    def refresh(self) -> None:
        """Take the present values of its inputs."""
        if self._sampled is not None:
            target, given = self._sampled
            target.x.array[:] = fields.interpolated(
                self._part.V, given, "a prescribed value"
            ).x.array
        self._inputs = self._inputs.renewed()

    def derivatives(self, u: Array) -> Array:
        """A row for the value at the `entries`, and one for its slope by each scalar."""
        for function, picker in zip(self._nodal, self.pickers, strict=True):
            assign(function, (picker @ u)[self._part.owned])
        if not len(self._cells):
            return np.zeros((self._width, 0))
        with self._inputs.restored():
            found = self._compiled.eval(self._mesh, self._cells)
        return found[np.arange(len(found)), self._within].T

    def extended(self, values: Array) -> Array:
        """Values at the `entries` as a vector of the state."""
        vector = np.zeros(self._count)
        vector[self.entries] = values
        return vector
