"""Variationally consistent fluxes, which are read off the residual of the weak form.

With a test function w that does not vanish on a wall, the residual is the integral of w times the
flux there. So the fluxes balance the sources exactly, and converge twice as fast as the gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.cell_rows import column_numbers
from bayes_fem.fem.components import components, owned_size
from bayes_fem.fem.facets import SideFinder
from bayes_fem.fem.form_rows import entities_of, form_rows, over
from bayes_fem.fem.laplacian import FiniteElementLaplacian
from bayes_fem.fem.pde import PDE
from bayes_fem.fem.recipes import recipe_of
from bayes_fem.fem.refinement import cell_count, facets_of_cells
from bayes_fem.fem.submeshes import shared
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.composite_observations import stacked
from bayes_fem.model.forward import ForwardModel, InverseOperator, StatelessModel
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.sparse_observation import SparseObservation
from bayes_fem.model.types import GivenField


@dataclass(frozen=True)
class _Residual:
    """matrix @ z − load @ u − source, on whole spaces.

    Attributes:
        model: Gives the state z of u.
        free: The entries of the state that have no Dirichlet condition.
        a, known: The bilinear form and the known sources, if the equation shows its forms.
    """

    model: ForwardModel
    matrix: Matrix
    load: Matrix
    source: Array
    free: Embedding
    a: ufl.Form | None = None
    known: ufl.Form | None = None


class Fluxes(SparseObservation):
    """The part that the state has in the outward fluxes through sets of facets. Collective.

    The arguments are those of `Integrals.fluxes`, with local entities in place of their choices.

    Attributes:
        of_u, offsets: The parts of u, as a matrix, and of the known sources.
        view: The model that adds those.
    """

    def __init__(
        self, equation: Any, sets: Sequence[Entities], cells: Entities | None, component: int | None
    ) -> None:
        self._given = equation, sets, cells, component
        is_model = isinstance(equation, ForwardModel)
        residual = _of_model(equation, cells) if is_model else _of_operator(equation, cells)
        space: Any = residual.model.range.whole
        border = _Border(space, residual, cells, component)
        tests = SparseObservation(space, border.tests(sets)).sparse_matrix
        terms, self.offsets = border.natural_terms(sets)
        of_state = Matrix(tests.petsc.matMult(residual.matrix.petsc), space.comm).rows().tocoo()
        first = tests.petsc.getOwnershipRange()[0]
        entries = of_state.data, (first + of_state.row, of_state.col)
        super().__init__(space, terms - sparse.csr_array(entries, terms.shape))
        self.of_u = Matrix(tests.petsc.matMult(residual.load.petsc), space.comm)
        self.offsets = self.offsets[self.owned] + tests @ residual.source
        self.view = _WithSources(residual.model, self)

    def carried(self, carrier: Any) -> "Fluxes":
        """The same readings on a finer mesh."""
        (equation, sets, cells, component), finer = self._given, carrier.refinement
        cells = None if cells is None else finer.cells(cells)
        return Fluxes(carrier(equation), list(map(finer.facets, sets)), cells, component)


class _WithSources(StatelessModel):
    """The view through which `Fluxes` are read: the state together with what drives it."""

    advice = "it serves only its own fluxes"

    def __init__(self, model: ForwardModel, fluxes: Fluxes) -> None:
        self._model, self._fluxes = model, fluxes
        self.domain, self.is_verified = model.domain.whole, model.is_verified

    def pull_back(self, observations: Sequence[Observation], options: SolverOptions) -> Observation:
        if not all(isinstance(each, Fluxes) for each in observations):
            self._refuse()
        of_state = [self._model.pull_back([each], options) for each in observations]
        return stacked(self.domain, list(map(_PulledFluxes, of_state, observations)))  # type: ignore[arg-type]

    def carried(self, carrier: Any) -> "_WithSources":
        """The same view on a finer mesh."""
        return carrier(self._fluxes).view


class _PulledFluxes(Observation):
    """Whole fluxes as an observation of u."""

    def __init__(self, of_state: Observation, fluxes: Fluxes) -> None:
        self.space, self.owned, self._fluxes = of_state.space.whole, fluxes.owned, fluxes
        self._of_state = of_state.on(self.space)

    def __len__(self) -> int:
        return len(self._fluxes)

    def apply(self, vectors: Array) -> Array:
        return self._of_state.apply(vectors) + self._fluxes.of_u @ vectors

    def apply_adjoint(self, readings: Array) -> Array:
        return self._of_state.apply_adjoint(readings) + self._fluxes.of_u.transposed_times(readings)

    def apply_to_field(self, field: GivenField) -> Array:
        direct = self._fluxes.of_u @ self.space.vector(field, "u")
        return self._of_state.apply_to_field(field) + direct + self._fluxes.offsets

    def at_zero(self) -> Array:
        return self._of_state.at_zero() + self._fluxes.offsets


class _Border:
    """The border of a region, as sides of its cells. Creating it and its methods are collective.

    On an *open* side, which has a Dirichlet condition or lies inside the mesh, the residual gives
    the flux. On any other, the boundary condition does.
    """

    def __init__(
        self, space: Any, residual: _Residual, cells: Entities | None, component: int | None
    ) -> None:
        mesh, parts, d = space.mesh, components(space.V), space.dimension - 1
        if component not in (range(len(parts)) if space.shape else [None]):
            wanted = f"one of 0 to {len(parts) - 1}" if space.shape else "left out for a scalar"
            raise InputError(f"the component of a flux must be {wanted}, not {component!r}")
        self._space, self._residual, self._part = space, residual, parts[component or 0]
        self._find, facets, V = SideFinder(mesh), facets_of_cells(mesh), self._part.V
        is_inside = _mask(space, cells)
        counts = la.vector(mesh.topology.index_map(d), dtype=np.int32)
        counts.array[:] = np.bincount(facets[is_inside].ravel(), minlength=len(counts.array))
        self._is_border = is_inside[:, None] & (_summed(counts)[facets] == 1)
        is_free = fem.Function(space.V).x
        is_free.array[residual.free.free] = 1
        is_free.scatter_forward()
        self._closures = np.array(V.element.basix_element.entity_closure_dofs[d])
        cell, index = np.nonzero(self._is_border)
        is_fixed = ~is_free.array[self._part.dofs[self._nodes(cell, index)]].any(axis=1)
        is_outer = np.isin(facets[cell, index], shared(mesh, d, boundary_facets(mesh)))
        self._is_open = np.zeros(facets.shape, bool)
        self._is_open[cell, index] = is_fixed | ~is_outer
        self._sizes = np.ones(facets.shape)
        if d:
            self._sizes[cell, index] = mesh.h(d, facets[cell, index]) ** d
        # A node between two open sides shares its residual out by their sizes.
        around = la.vector(V.dofmap.index_map)
        cell, index = np.nonzero(self._is_open)
        np.add.at(around.array, self._nodes(cell, index), self._sizes[cell, index, None])
        self._around = _summed(around)

    def tests(self, sets: Sequence[Entities]) -> sparse.csr_array:
        """This rank's term of the test functions, which are 1 on the open sides of each set."""
        columns, entries = column_numbers(self._space)[self._part.dofs], []
        for row, facets in enumerate(sets):
            cell, index = self._sides(facets, row)
            cell, index = (each[self._is_open[cell, index]] for each in (cell, index))
            nodes = self._nodes(cell, index)
            shares = self._sizes[cell, index, None] / self._around[nodes]
            entries.append((shares.ravel(), np.full(nodes.size, row), columns[nodes].ravel()))
        values, rows, places = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, (rows, places)), (len(sets), self._space.size))

    def natural_terms(self, sets: Sequence[Entities]) -> tuple[sparse.csr_array, Array]:
        """What boundary conditions give: this rank's term of the rows, and all the constants."""
        space, residual, rows, constants = self._space, self._residual, [], np.zeros(len(sets))
        one, v = fem.Constant(space.mesh, 1.0), ufl.TestFunction(space.V)
        for row, facets in enumerate(sets):
            cell, index = self._sides(facets, row)
            if residual.a is None and space.comm.allreduce((~self._is_open[cell, index]).sum()):
                raise InputError(
                    f"flux {row + 1}: some of its facets have no Dirichlet condition, so the weak "
                    "form itself states the flux there: give that term to Integrals as a form"
                )
            is_chosen = np.zeros(self._is_open.shape, bool)
            is_chosen[cell, index] = True
            a, known = (
                _restricted(x, space, None, is_chosen) for x in (residual.a, residual.known)
            )
            rows.append(a and ufl.replace(a, dict(zip(a.arguments(), (one, v), strict=True))))
            if known:
                constants[row] = -space.functional_of(known, space.interpolate(1.0))
        return form_rows(space, [each or ufl.Form([]) for each in rows]), constants

    def _sides(self, facets: Entities, row: int) -> tuple[Entities, Entities]:
        sides = self._find(facets)
        is_own = self._is_border[sides.cells, sides.indices]
        found, wanted = self._space.comm.allreduce(np.array([is_own.sum(), sides.shares.sum()]))
        if found < wanted:
            raise InputError(
                f"flux {row + 1}: some of its facets are not on the border of the domain, or of "
                "the cells `out_of`, which say in which direction a flux inside the mesh counts"
            )
        return sides.cells[is_own], sides.indices[is_own]  # type: ignore[return-value]

    def _nodes(self, cells: Any, indices: Any) -> Entities:
        return self._part.V.dofmap.list[cells[:, None], self._closures[indices]]


def _mask(space: Any, cells: Entities | None) -> NDArray[np.bool_]:
    """Whether each owned cell is among some cells; None stands for all."""
    owned = np.arange(cell_count(space.mesh))
    return np.isin(owned, owned if cells is None else cells)


def _summed(vector: la.Vector) -> Array:
    vector.scatter_reverse(la.InsertMode.add)
    vector.scatter_forward()
    return vector.array.copy()


def _restricted(form: ufl.Form | None, space: Any, cells: Any, sides: Any) -> ufl.Form | None:
    """The integrals of a form over some owned cells and some sides of them, given as masks."""
    mesh, kept = space.mesh, []
    for integral in form.integrals() if isinstance(form, ufl.Form) else ():
        kind, own = integral.integral_type(), entities_of(integral, mesh)
        if kind == "cell" and cells is not None:
            own = np.arange(len(cells)) if own is None else own
            kept.append(over(integral, own[cells[own]]))
        elif kind == "exterior_facet":
            if own is None:
                outer = SideFinder(mesh)(shared(mesh, space.dimension - 1, boundary_facets(mesh)))
                own = np.column_stack([outer.cells, outer.indices])
            own = own.reshape(-1, 2)
            kept.append(over(integral, own[sides[own[:, 0], own[:, 1]]]))
        elif kind != "cell":
            raise InputError("fluxes need an equation with integrals over cells and walls only")
    kept = [each for each in kept if space.comm.allreduce(len(each.subdomain_data()[0][1]))]
    # DOLFINx takes one list for each kind of integral, in which each must have a number of its own.
    lists: dict[str, list[Any]] = {}
    for number, each in enumerate(kept):
        lists.setdefault(each.integral_type(), []).append((number, each.subdomain_data()[0][1]))
    numbered = [
        each.reconstruct(subdomain_id=number, subdomain_data=lists[each.integral_type()])
        for number, each in enumerate(kept)
    ]
    return ufl.Form(numbered) if numbered else None


def _of_model(model: Any, cells: Entities | None) -> _Residual:
    """For a `PDE` of any weak form."""
    frozen = model.frozen()
    if (equations := getattr(frozen, "equations", None)) is None:
        raise InputError(f"fluxes need an operator or a PDE, not {type(model).__name__}")
    if cells is not None:
        raise InputError(
            "`out_of` needs an operator A: for a PDE, give the flux to Integrals as a form"
        )
    return _Residual(frozen, equations.matrix, equations.load, equations.source, equations.free)


def _of_operator(A: Any, cells: Entities | None) -> _Residual:
    """For an operator of second order, with the integrals over some cells or all."""
    a, known, load = _weak_form(A)
    space = A.space.whole
    inside = _mask(space, cells)
    sides = np.broadcast_to(inside[:, None], (len(inside), space.mesh.ufl_cell().num_facets))
    matrices = [
        forms.rectangular_matrix(_restricted(each, space, inside, sides) or each, space.comm)
        for each in (a, load)
    ]
    source = np.zeros(owned_size(space.V))
    if (own := _restricted(known, space, inside, sides)) is not None:
        source = space.functional(own)
    model = InverseOperator(A, Affine(space))
    return _Residual(model, matrices[0], matrices[1], source, A.space.embedding, a, known)


def _weak_form(A: Any) -> tuple[ufl.Form, ufl.Form | None, ufl.Form]:
    """The bilinear form, the known sources and the load of a frozen operator."""
    if isinstance(A, PDE):
        recipe, mass = recipe_of(A), forms.mass_form(A.space.V)
        added = recipe.right_side.added_load
        return recipe.form, recipe.right_side.known, mass if added is None else mass + added
    if not (isinstance(A, Operator) and isinstance(A.laplacian, FiniteElementLaplacian)) or (
        A.power,
        A.outer,
    ) != (1, 1):
        raise InputError("fluxes need an equation of second order, such as A0 + q or a PDE")
    space: Any = A.space
    recipe = recipe_of(A.laplacian)
    reactions = [A.constant, recipe.arguments.get("reaction"), *(field for field, _ in A.added)]
    q = sum(space.coefficients.scalar(x, "the reaction") for x in reactions if x is not None)
    form = recipe.form + forms.reaction_form(space.V, q)
    return fem.Constant(space.mesh, float(A.scale)) * form, None, forms.mass_form(space.V)
