"""From a weak form to its derivatives, and to the matrices of a linear equation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import add

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from ufl.algorithms import expand_derivatives, extract_arguments, extract_type

from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.tags import Entities, GroupTags
from bayes_fem.linalg.embedding import Embedding, picking
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.pde.linearity import depends_on, is_linear, refuse_nonlinear
from bayes_fem.pde.prescribed import Condition, WallValues, wall_values
from bayes_fem.pde.unknowns import Unknown, Unknowns

_ON_FACETS = "exterior_facet", "interior_facet"


@dataclass(frozen=True, eq=False)
class Equations:
    """A linear weak form as matrices, on all the owned entries of the state z.

    In the rows that are `free`, matrix @ z = source + load @ u. In the others, which have a
    Dirichlet condition, z = wall_values + wall_load @ u.

    Attributes:
        wall_load: None if no Dirichlet condition depends on u.
    """

    matrix: Matrix
    source: Array
    load: Matrix
    free: Embedding
    wall_values: Array
    wall_load: Matrix | None


class Residual:
    """A residual, with the forms that its terms in the state and in each unknown make.

    Nothing is assembled when it is made. Creating it and calling its methods is collective.

    Args:
        F, bcs: The user's residual and Dirichlet conditions.
        space: The whole elements of the state.

    Attributes:
        bilinear: The derivative with respect to the state.
        loads: The derivative with respect to the stand-in of each unknown.
        at_zero: The residual on the state's mesh, with stand-ins, for a state and unknowns of zero.
        zero: The stand-in of the state.
        is_linear_in_state: Whether it is so for each u, but for a constant.
        is_linear: Whether it is so in the state and the unknowns together. The bcs do not count.
    """

    def __init__(
        self,
        F: ufl.Form,
        bcs: Sequence[Condition],
        state: fem.Function,
        space: FiniteElements,
        unknowns: Unknowns,
    ) -> None:
        arguments = F.arguments() if isinstance(F, ufl.Form) else ()
        if len(arguments) != 1 or arguments[0].ufl_function_space() != space.V:
            raise InputError(
                "F must be a residual: a UFL form in the state, which is a Function, and in the "
                "test function of its space, with no trial function. Write a − L for a = L"
            )
        if any(each.ufl_domain() is not space.mesh.ufl_domain() for each in F.integrals()):
            raise InputError(
                "F must be integrated over the mesh of the state: give each measure domain=mesh, "
                "or use the `measure` of the unknown's space"
            )
        self.space, self.unknowns, self.zero = space, unknowns, fem.Function(space.V)
        F = unknowns.on_mesh_of_state(ufl.replace(F, {state: self.zero}), space.mesh)
        self.bcs = bcs
        self.at_zero = with_one_set_of_tags(F)
        self.bilinear = self._derivative(self.zero)
        if not depends_on(F, [self.zero]):
            raise InputError("the state appears nowhere in F")
        self.loads = [self._derivative(each.stand_in) for each in unknowns.parts]
        stand_ins = [each.stand_in for each in unknowns.parts]
        self.is_linear_in_state = is_linear(F, self.bilinear, [self.zero])
        derivatives = [self.bilinear, *self.loads]
        self.is_linear = self.is_linear_in_state and is_linear(F, derivatives, stand_ins)
        for unknown, form in zip(unknowns.parts, self.loads, strict=True):
            if unknown.origin is not None and unknown.origin.is_facets:
                _require_on_facets(form, unknown)

    def _derivative(self, function: fem.Function) -> ufl.Form:
        trial = ufl.TrialFunction(function.function_space)
        return expand_derivatives(ufl.derivative(self.at_zero, function, trial))


class LinearResidual(Residual):
    """A `Residual` whose matrices can each be assembled alone and again.

    Raises:
        InputError: If it is not linear in the state and the unknowns together.
    """

    def __init__(
        self,
        F: ufl.Form,
        bcs: Sequence[Condition],
        state: fem.Function,
        space: FiniteElements,
        unknowns: Unknowns,
    ) -> None:
        super().__init__(F, bcs, state, space, unknowns)
        if not self.is_linear:
            others = "the unknown and " * self.is_linear_in_state
            refuse_nonlinear("F", f"{others}the state")

    def matrix(self) -> Matrix:
        """The `matrix` of the `equations`, for the values that its coefficients have now."""
        return forms.rectangular_matrix(self.bilinear, self.space.comm)

    def source(self) -> Array:
        """The `source` of the `equations`, for the values that its coefficients have now."""
        return -self.space.functional(self.at_zero)

    def load(self) -> Matrix:
        """The `load` of the `equations`, for the values that its coefficients have now."""
        space, unknowns = self.space, self.unknowns
        nothing = np.full(space.embedding.owned, -1)
        terms = [picking(nothing, unknowns.space.embedding.owned, space.comm)]
        for form, spreading in self._load_terms:
            terms.append(forms.rectangular_matrix(form, space.comm).composed(spreading))
        return reduce(add, terms)

    @cached_property
    def _load_terms(self) -> list[tuple[fem.Form, Matrix]]:
        """A compiled form for each piece of each unknown, and the piece's `spreading`."""
        unknowns, terms = self.unknowns, []
        for unknown, form, pieces in zip(unknowns.parts, self.loads, unknowns.pieces, strict=True):
            if form.empty():
                continue
            trial = form.arguments()[1]
            form = -ufl.replace(form, {trial: unknown.confined(trial)})
            for piece in pieces:
                within = form if piece.facets is None else self._within(form, piece.facets)
                terms.append((forms.compiled(within, self.space.comm), piece.spreading))
        return terms

    def walls(self) -> WallValues:
        """What the Dirichlet conditions prescribe now."""
        return wall_values(self.space, self.unknowns, self.bcs)

    def equations(self) -> Equations:
        """Assemble everything."""
        space, comm = self.space, self.space.comm
        space.geometry.require_unmoved()
        with space.setup_time.running():
            walls = self.walls()
            free = Embedding(np.flatnonzero(~walls.is_fixed), len(walls.is_fixed), comm)
            found = Equations(
                self.matrix(), self.source(), self.load(), free, walls.known, walls.load
            )
        sums = [found.matrix.row_sums(), found.load.row_sums(), found.wall_values]
        if comm.allreduce(not np.isfinite(sums).all(), op=MPI.LOR):
            raise InputError("F, or a value in its bcs, is NaN or infinite somewhere")
        return found

    def _within(self, form: ufl.Form, facets: Entities) -> ufl.Form:
        """Integrals over facets, cut down to those that an unknown lives on."""
        integrals, mesh = form.integrals(), self.space.mesh
        groups = [np.intersect1d(facets, entities_of(each, facets)) for each in integrals]
        return on_groups(integrals, groups, mesh, mesh.topology.dim - 1)


def entities_of(integral: ufl.Integral, everywhere: Entities) -> Entities:
    """The local cells or facets that an integral's measure names."""
    tags, named = integral.subdomain_data(), integral.subdomain_id()
    if named == "everywhere":
        return everywhere
    if not hasattr(tags, "find"):
        raise InputError(f"the measure with the tag {named} needs MeshTags as its subdomain_data")
    return np.concatenate([tags.find(tag) for tag in np.atleast_1d(named)])


def on_groups(
    integrals: Sequence[ufl.Integral], groups: Sequence[Entities], mesh: object, dimension: int
) -> ufl.Form:
    """The integrals, each over its own group of cells or facets."""
    numbers = np.repeat(np.arange(len(groups), dtype=np.int32), list(map(len, groups)))
    tags = GroupTags(mesh, dimension, np.concatenate(groups).astype(np.int32), numbers, {})
    return ufl.Form(
        [x.reconstruct(subdomain_id=i, subdomain_data=tags) for i, x in enumerate(integrals)]
    )


def with_one_set_of_tags(form: ufl.Form) -> ufl.Form:
    """The same form, in which all integrals of one kind have the same tags, as DOLFINx assumes."""
    kinds: dict[str, list[ufl.Integral]] = {}
    kept = []
    for each in form.integrals():
        if each.subdomain_id() == "everywhere":
            parts = each.integrand(), each.integral_type(), each.ufl_domain()
            kept.append(ufl.Integral(*parts, "everywhere", each.metadata(), None))
        elif each.subdomain_data() is None:
            raise InputError(
                f"the measure with the tag {each.subdomain_id()} has no subdomain_data"
            )
        else:
            kinds.setdefault(each.integral_type(), []).append(each)
    for integrals in kinds.values():
        if len({id(each.subdomain_data()) for each in integrals}) > 1:
            mesh = extract_arguments(form)[0].ufl_function_space().mesh
            groups = [entities_of(each, np.zeros(0, np.int32)) for each in integrals]
            dimension = integrals[0].subdomain_data().dim
            integrals = list(on_groups(integrals, groups, mesh, dimension).integrals())
        kept += integrals
    return ufl.Form(kept)


def _require_on_facets(load: ufl.Form, unknown: Unknown) -> None:
    if any(each.integral_type() not in _ON_FACETS for each in load.integrals()):
        raise InputError(f"{unknown.name} lives on facets, so it cannot be integrated over cells")
    for gradient in extract_type(load, ufl.classes.Grad):
        if any(each.number() == 1 for each in extract_arguments(gradient)):
            raise InputError(f"{unknown.name} lives on facets, so F cannot take its gradient")
