"""Dirichlet conditions whose values may hold the unknown, imposed strongly."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import is_condition_on
from bayes_fem.errors import InputError
from bayes_fem.fem import fields, vector_fields
from bayes_fem.fem.components import (
    Component,
    components,
    global_numbers,
    local_size,
    owned_size,
)
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.submeshes import shared, sides_of
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import picking
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.pde.interpolation import nodal_sums
from bayes_fem.pde.linearity import depends_on, is_linear_expression, require_linear, slope_of
from bayes_fem.pde.subdomains import Facets, chosen_facets
from bayes_fem.pde.unknowns import Unknowns


@dataclass(frozen=True, eq=False)
class Prescribed:
    """A Dirichlet condition of a `PDE`: the state equals a value at the nodes of some facets.

    Args:
        value: A number, function of x or UFL expression, which may hold the unknown. A vector may
            also be given as a sequence of these.
        facets: Facet tags of the state's `Space`, a function of x that is true at the vertices of
            boundary facets, or an array of local facets. By default they are those on which the
            unknown in the value lives, or else the whole boundary.
        part: For one part of a vector or mixed state, its index, such as 0 for `V.sub(0)`, or a
            tuple of them, such as (0, 1) for `V.sub(0).sub(1)`.
    """

    value: Any = 0.0
    facets: Facets | Entities = None
    part: int | tuple[int, ...] = ()

    def carried(self, carrier: Any) -> "Prescribed":
        """The same condition on a finer mesh."""
        facets = self.facets
        if isinstance(facets, np.ndarray):
            facets = carrier.refinement.facets(facets)
        return Prescribed(carrier(self.value), facets, self.part)


type Condition = Prescribed | fem.DirichletBC


@dataclass(frozen=True)
class WallValues:
    """The state's owned entries that `is_fixed` marks equal `known` + `load` @ u.

    Attributes:
        load: None if no condition depends on the unknown.
    """

    is_fixed: NDArray[np.bool_]
    known: Array
    load: Matrix | None


def wall_values(space: FiniteElements, unknowns: Unknowns, bcs: Sequence[Condition]) -> WallValues:
    """What the conditions prescribe. Where they overlap, the later one holds. Collective."""
    count = owned_size(space.V)
    is_fixed, known, load = np.zeros(count, bool), np.zeros(count), None
    for condition in bcs:
        if isinstance(condition, Prescribed):
            new = _of_prescribed(space, unknowns, condition)
        else:
            new = _of_dolfinx(space, unknowns, condition)
        is_fixed, known = is_fixed | new.is_fixed, np.where(new.is_fixed, new.known, known)
        if load is not None:
            load = load.scaled(np.where(new.is_fixed, 0.0, 1.0))
        if new.load is not None:
            load = new.load if load is None else load + new.load
    return WallValues(is_fixed, known, load)


def require_conditions(bcs: object, state: fem.Function) -> list[Condition]:
    """A user's conditions as a list, refused unless each can apply to the state."""
    V = state.function_space
    conditions = list(bcs) if isinstance(bcs, list | tuple) else [bcs]
    for each in conditions:
        is_dolfinx = isinstance(each, fem.DirichletBC) and is_condition_on(each, V)
        if not (is_dolfinx or isinstance(each, Prescribed)):
            raise InputError(
                "each of the bcs must be Prescribed(...), or a DOLFINx Dirichlet condition on the "
                "space of the state or on a part of it"
            )
        if isinstance(each, Prescribed) and depends_on(each.value, [state]):
            raise InputError("a prescribed value cannot depend on the state")
    return conditions


def takes_value_of(condition: fem.DirichletBC, function: fem.Function) -> bool:
    """Whether a DOLFINx condition was made with this very Function as its value. Collective."""
    is_same = hasattr(condition.g, "x") and np.shares_memory(condition.g.x.array, function.x.array)
    return bool(function.function_space.mesh.comm.allreduce(int(is_same)))


def fixed_by(condition: fem.DirichletBC, V: fem.FunctionSpace) -> tuple[NDArray[np.bool_], Array]:
    """Which entries of a Function on V a DOLFINx condition fixes, and its values. Collective."""
    values, named = (la.vector(V.dofmap.index_map, V.dofmap.index_map_bs) for _ in range(2))
    condition.set(values.array)
    named.array[condition.dof_indices()[0]] = 1
    # A condition may name a node only on a rank that does not own it.
    for each in (values, named):
        each.scatter_reverse(la.InsertMode.add)
        each.scatter_forward()
    return named.array > 0, values.array / np.maximum(named.array, 1)


def carried_condition(
    condition: fem.DirichletBC, V: fem.FunctionSpace, fine: fem.FunctionSpace, carrier: Any
) -> Iterator[fem.DirichletBC]:
    """A DOLFINx condition on V as one for each component of the `fine` space. Collective."""
    if not V.value_shape:
        yield carrier.condition(condition, V)
        return
    is_fixed, values = fixed_by(condition, V)
    for old, new in zip(components(V), components(fine), strict=True):
        if not V.mesh.comm.allreduce(int(is_fixed[old.dofs].any())):
            continue
        known, carried = fem.Function(old.V), fem.Function(new.V)
        known.x.array[:] = values[old.dofs]
        scalar = fem.dirichletbc(known, np.flatnonzero(is_fixed[old.dofs]).astype(np.int32))
        is_kept, carried.x.array[:] = fixed_by(carrier.condition(scalar, old.V), new.V)
        nodes = np.flatnonzero(is_kept)[np.argsort(new.dofs[is_kept])]
        pairs = [new.dofs[nodes].astype(np.int32), nodes.astype(np.int32)]
        yield fem.dirichletbc(carried, pairs, reduce(lambda W, i: W.sub(i), new.path, fine))


def _of_dolfinx(space: FiniteElements, unknowns: Unknowns, bc: fem.DirichletBC) -> WallValues:
    count = owned_size(space.V)
    for unknown, (piece, *_) in zip(unknowns.parts, unknowns.pieces, strict=True):
        if takes_value_of(bc, function := unknown.function):
            # The condition copies entries, so numbers in their place show which goes where.
            kept = function.x.array.copy()
            function.x.array[:] = global_numbers(function.function_space) + 1
            is_fixed, numbers = fixed_by(bc, space.V)
            function.x.array[:] = kept
            owned = owned_size(function.function_space)
            copies = picking(numbers[:count].round().astype(np.int64) - 1, owned, space.comm)
            return WallValues(is_fixed[:count], np.zeros(count), copies.composed(piece.spreading))
    is_fixed, values = fixed_by(bc, space.V)
    return WallValues(is_fixed[:count], values[:count], None)


def is_linear_condition(space: FiniteElements, unknowns: Unknowns, condition: Condition) -> bool:
    """Whether a condition's value is linear in the unknowns, but for a constant. Collective."""
    functions = [each.function for each in unknowns.parts]
    if not isinstance(condition, Prescribed) or not depends_on(condition.value, functions):
        return True
    stand_ins = [each.stand_in for each in unknowns.parts]
    values = scalar_values(space, unknowns, condition)
    return all(is_linear_expression(value, stand_ins) for _, value in values)


def scalar_values(
    space: FiniteElements, unknowns: Unknowns, condition: Prescribed
) -> list[tuple[Component, Any]]:
    """Each component that a condition fixes, with its value in the stand-ins. Collective."""
    parts = _components_of(space, condition.part)
    values = vector_fields.entries(condition.value, len(parts), "a prescribed value")
    return [
        (p, unknowns.on_mesh_of_state(x, space.mesh)) for p, x in zip(parts, values, strict=True)
    ]


def _of_prescribed(space: FiniteElements, unknowns: Unknowns, condition: Prescribed) -> WallValues:
    values, name = scalar_values(space, unknowns, condition), "a prescribed value"
    facets = facets_of(space, unknowns, condition)
    is_fixed, known = np.zeros(local_size(space.V), bool), np.zeros(local_size(space.V))
    loads = []
    for part, value in values:
        loads += loads_of(space, unknowns, value, part, facets)
        nodes = fem.locate_dofs_topological(part.V, space.dimension - 1, facets)
        is_fixed[part.dofs[nodes]] = True
        known[part.dofs[nodes]] = fields.interpolated(part.V, value, name).x.array[nodes]
    count = owned_size(space.V)
    return WallValues(is_fixed[:count], known[:count], reduce(add, loads) if loads else None)


def facets_of(space: FiniteElements, unknowns: Unknowns, condition: Prescribed) -> Entities:
    """The local facets on which a condition holds. Collective."""
    homes = [
        each.origin.entities
        for each in unknowns.parts
        if each.origin and each.origin.is_facets and depends_on(condition.value, [each.function])
    ]
    if condition.facets is None and homes:
        return shared(space.mesh, space.dimension - 1, np.concatenate(homes))
    return chosen_facets(space, condition.facets)


def _components_of(space: FiniteElements, part: int | tuple[int, ...]) -> list[Component]:
    path = part if isinstance(part, tuple) else (part,)
    parts = [each for each in components(space.V) if each.path[: len(path)] == path]
    if not parts:
        raise InputError(f"the state has no part {part!r}")
    if any(each.V.ufl_element().discontinuous for each in parts):
        raise InputError("a discontinuous field has no nodes on facets: impose its value weakly")
    return parts


def loads_of(
    space: FiniteElements, unknowns: Unknowns, value: Any, part: Component, facets: Entities
) -> list[Matrix]:
    """For each unknown in a scalar value, the matrix from u to that value at the facets' nodes."""
    mesh, loads, stand_ins = space.mesh, [], [each.stand_in for each in unknowns.parts]
    owned = facets[facets < mesh.topology.index_map(space.dimension - 1).size_local]
    on_sides = np.array(part.V.element.basix_element.entity_closure_dofs[space.dimension - 1])
    for unknown, pieces in zip(unknowns.parts, unknowns.pieces, strict=True):
        if not depends_on(value, [unknown.stand_in]):
            continue
        source = unknown.stand_in.function_space
        test, slope = ufl.TestFunction(source), slope_of(value, unknown.stand_in)
        require_linear(value, slope, stand_ins, "a prescribed value", "the unknown")
        slope, sums, counts = ufl.replace(slope, {test: unknown.confined(test)}), [], []
        for piece in pieces:
            within = owned if piece.facets is None else np.intersect1d(owned, piece.facets)
            cells, sides = sides_of(mesh, within)
            matrix, count = nodal_sums(slope, source, space.V, part, cells, on_sides[sides])
            sums.append(matrix.composed(piece.spreading))
            counts.append(count)
        loads.append(reduce(add, sums).scaled(1 / np.maximum(np.sum(counts, axis=0), 1)))
    return loads
