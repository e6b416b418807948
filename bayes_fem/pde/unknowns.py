"""The unknowns of a weak form, each with a stand-in on the mesh of the state.

DOLFINx assembles forms on one mesh most simply and most generally. So an unknown that lives on a
submesh, or has only a few values, is replaced by a Function on the state's mesh, and a sparse
matrix takes its vectors to those of that Function.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh

from bayes_fem.errors import InputError
from bayes_fem.fem.components import owned_size
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.space import Space
from bayes_fem.fem.submeshes import Origin, extension, origin_of
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import selection
from bayes_fem.linalg.matrix import Matrix
from bayes_fem.pde.few_values import FewValues, constants_on
from bayes_fem.pde.joint_space import JointSpace, keyed

type GivenUnknowns = fem.Function | Sequence[fem.Function] | Mapping[str, fem.Function]


@dataclass(frozen=True)
class Piece:
    """A part of the mesh on which a stand-in has the unknown's values.

    Attributes:
        spreading: From a vector of all the unknowns to the owned entries of the stand-in.
        facets: The local facets that make up the part; None for the whole mesh.
        is_all: Whether `spreading` is the identity.
    """

    spreading: Matrix
    facets: Entities | None = None
    is_all: bool = False


class Unknown:
    """One unknown Function of a weak form. Creating it is collective.

    Args:
        states: The DOLFINx space of the state.
        name: For messages.

    Attributes:
        space: Its whole `Discretisation`.
        stand_in: A Function on the state's mesh that is always zero.
        origin: That of its mesh, if it is a submesh of the state's.
    """

    def __init__(self, function: fem.Function, states: fem.FunctionSpace, name: str) -> None:
        if not isinstance(function, fem.Function):
            raise InputError(f"{name} must be a DOLFINx Function, not {type(function).__name__}")
        V, self.function, self.name = function.function_space, function, name
        self.origin = origin_within(V.mesh, states.mesh, name)
        self.space: Any = FewValues.made_on(V) or elements_on(V)
        if self.origin is not None and self.origin.is_facets and isinstance(self.space, FewValues):
            V = constants_on(states.mesh, V.value_shape)
        elif self.origin is not None:
            V = _on_parent(V, states)
        self.stand_in = fem.Function(V)

    def pieces(self, own: Matrix) -> list[Piece]:
        """Its pieces, given the matrix from a vector of all the unknowns to its own."""
        return [replace(x, spreading=x.spreading.composed(own)) for x in self._own_pieces()]

    def confined(self, expression: ufl.core.expr.Expr) -> ufl.core.expr.Expr:
        """A function of the stand-in's space, made zero outside the cells that the unknown has."""
        if self.origin is None or self.origin.is_facets:
            return expression
        return self._indicator * expression

    @cached_property
    def _indicator(self) -> fem.Function:
        assert self.origin is not None
        indicator = fem.Function(fem.functionspace(self.origin.mesh, ("DG", 0)))
        indicator.x.array[indicator.function_space.dofmap.list[self.origin.entities]] = 1
        indicator.x.scatter_forward()
        return indicator

    def _own_pieces(self) -> Iterator[Piece]:
        space, origin, V = self.space, self.origin, self.stand_in.function_space
        count = owned_size(V)
        facets = origin.entities if origin is not None and origin.is_facets else None
        if not isinstance(space, FewValues):
            same = selection(np.arange(count), count, space.comm)
            yield Piece(same if origin is None else extension(space.V, V), facets)
        elif origin is None or space.zones is None:
            numbering = space.numbering[:count] if origin is None else np.arange(count)
            yield Piece(space.spreading(numbering), facets)
        elif facets is None:
            spread = space.spreading(space.numbering[: owned_size(space.V)])
            yield Piece(extension(space.V, V).composed(spread))
        else:
            # A cell may have facets in several zones, so no one Function on the cells would do.
            zones = space.numbering[space.V.dofmap.list[:, 0]]
            for zone in range(space.size):
                yield Piece(space.spreading(np.full(count, zone)), facets[zones == zone])


class Unknowns:
    """All the unknowns of a weak form. Creating it is collective.

    Attributes:
        parts: Each of them.
        space: The whole space of all together.
    """

    def __init__(self, given: GivenUnknowns, states: fem.FunctionSpace) -> None:
        if not isinstance(given, Mapping | list | tuple):
            self.parts = [Unknown(given, states, "the unknown")]  # type: ignore[arg-type]
            self.space = self.parts[0].space
            return
        functions = keyed(given, "the unknowns")
        self.parts = [Unknown(f, states, f"the unknown {key!r}") for key, f in functions.items()]
        if len({id(each) for each in functions.values()}) < len(functions):
            raise InputError("the same Function is given as two of the unknowns")
        self.space = JointSpace({k: x.space for k, x in zip(functions, self.parts, strict=True)})

    @cached_property
    def pieces(self) -> list[list[Piece]]:
        """Those of each part."""
        space, count = self.space, self.space.embedding.owned
        if not isinstance(space, JointSpace):
            pieces = self.parts[0].pieces(selection(np.arange(count), count, space.comm))
            is_all = self.parts[0].origin is None and not isinstance(space, FewValues)
            return [[replace(each, is_all=is_all) for each in pieces]]
        pairs = zip(self.parts, space.parts, strict=True)
        return [part.pieces(space.selection(key)) for part, key in pairs]

    def like_given(self, functions: Sequence[fem.Function]) -> GivenUnknowns:
        """One Function for each part, arranged as the user arranged the unknowns."""
        return self.space.field(functions) if isinstance(self.space, JointSpace) else functions[0]

    def on_mesh_of_state(self, item: Any, mesh: Mesh) -> Any:
        """A form or expression with the stand-ins, and with nothing else left on a submesh."""
        if not isinstance(item, ufl.Form | ufl.core.expr.Expr):
            return item
        changes: dict[Any, Any] = {each.function: each.stand_in for each in self.parts}
        kinds = fem.Function, fem.Constant, ufl.geometry.GeometricQuantity
        found = ufl.algorithms.extract_type(item, kinds) - changes.keys()
        # Making a Function is collective, so all ranks must go through them in one order.
        for each in sorted(found, key=lambda x: x.count() if isinstance(x, fem.Function) else -1):
            if ufl.domain.extract_unique_domain(each) is not mesh.ufl_domain():
                changes[each] = _moved_to(mesh, each)
        return ufl.replace(item, changes)


def elements_on(V: fem.FunctionSpace) -> FiniteElements:
    """The whole elements of the user's `Space` on V, with its tags, or new ones. Collective."""
    return FiniteElements.made_on(V) or Space(V).whole


def origin_within(own: Mesh, mesh: Mesh, name: str) -> Origin | None:
    """The origin of a submesh of a mesh, or None for the mesh itself. Any other is refused."""
    origin = None if own is mesh else origin_of(own)
    if own is not mesh and (origin is None or origin.mesh is not mesh):
        raise InputError(
            f"{name} lives on another mesh than the state: for a part of that mesh, make it on the "
            "V of facet_space(space, ...) or cell_space(space, ...)"
        )
    return origin


def _on_parent(V: fem.FunctionSpace, states: fem.FunctionSpace) -> fem.FunctionSpace:
    """The space with the same degree and shape on the mesh of the state."""
    element = V.ufl_element()
    family = "DG" if element.discontinuous else "Lagrange"
    return fem.functionspace(states.mesh, (family, element.degree, V.value_shape))


def _moved_to(mesh: Mesh, terminal: Any) -> ufl.core.expr.Expr:
    """A known Function, Constant or coordinate of a submesh, on its parent."""
    if isinstance(terminal, ufl.SpatialCoordinate):
        return ufl.SpatialCoordinate(mesh)
    if isinstance(terminal, fem.Constant):
        return fem.Constant(mesh, terminal.value.copy())
    if not isinstance(terminal, fem.Function):
        raise InputError(f"the {type(terminal).__name__} must be that of the state's mesh")
    V, name = terminal.function_space, f"the Function {terminal.name!r}"
    origin_within(V.mesh, mesh, name)
    if (element := V.ufl_element()).discontinuous or element.is_mixed:
        raise InputError(f"{name} on a submesh must be a continuous Lagrange function")
    moved = fem.Function(fem.functionspace(mesh, ("Lagrange", element.degree, V.value_shape)))
    values = extension(V, moved.function_space) @ terminal.x.array[: owned_size(V)]
    moved.x.array[: len(values)] = values
    moved.x.scatter_forward()
    return moved
