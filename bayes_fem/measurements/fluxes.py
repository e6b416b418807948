"""Variationally consistent fluxes, which are read off the residual of the weak form.

With a test function w that does not vanish on a wall, the residual is the integral of w times the
flux there. So the fluxes balance the sources exactly, and converge twice as fast as the gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.components import owned_size
from bayes_fem.fem.laplacian import FiniteElementLaplacian
from bayes_fem.fem.pde import PDE
from bayes_fem.fem.recipes import recipe_of
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.measurements.borders import Border, cell_mask, restricted
from bayes_fem.model.affine import Affine
from bayes_fem.model.composite_observations import stacked
from bayes_fem.model.forward import ForwardModel, InverseOperator, StatelessModel
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.sparse_observation import SparseObservation
from bayes_fem.model.types import Field, GivenField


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


@dataclass(frozen=True)
class _Terms:
    """Fluxes of a linear equation: of_state(z) + of_u @ u + offsets, for the model's state z."""

    model: ForwardModel
    of_state: Observation
    of_u: Matrix
    offsets: Array


class Fluxes(Observation):
    """The outward fluxes through sets of facets, which only a `FluxView` can read. Collective.

    The arguments are those of `Integrals.fluxes`, with local entities in place of their choices.
    """

    is_verified = True

    def __init__(
        self, equation: Any, sets: Sequence[Entities], cells: Entities | None, component: int | None
    ) -> None:
        self._sets, self._cells, self._component = sets, cells, component
        self._equation = equation
        self._terms: _Terms | None = None
        found = self.terms(equation).of_state if _is_linear(equation) else self.of_reactions
        self.space, self.owned = found.space, found.owned

    def __len__(self) -> int:
        return len(self._sets)

    def apply(self, vectors: Array) -> Array:
        self._refuse()

    def apply_adjoint(self, readings: Array) -> Array:
        self._refuse()

    def on(self, space: Any) -> Observation:
        self._refuse()

    def terms(self, equation: Any) -> _Terms:
        """Its terms for a frozen linear equation. Those of the last one are kept."""
        if self._terms is not None and equation == self._equation:
            return self._terms
        sets, cells, is_model = self._sets, self._cells, isinstance(equation, ForwardModel)
        residual = _of_model(equation, cells) if is_model else _of_operator(equation, cells)
        space: Any = residual.model.range.whole
        border = Border(space, residual.free, cells, self._component)
        tests = SparseObservation(space, border.tests(sets)).sparse_matrix
        natural, offsets = border.natural_terms(sets, residual.a, residual.known)
        rows = Matrix(tests.petsc.matMult(residual.matrix.petsc), space.comm).rows().tocoo()
        entries = rows.data, (tests.petsc.getOwnershipRange()[0] + rows.row, rows.col)
        of_state = SparseObservation(space, natural - sparse.csr_array(entries, natural.shape))
        of_u = Matrix(tests.petsc.matMult(residual.load.petsc), space.comm)
        terms = _Terms(
            residual.model, of_state, of_u, offsets[of_state.owned] + tests @ residual.source
        )
        self._equation, self._terms = equation, terms
        return terms

    @cached_property
    def of_reactions(self) -> Observation:
        """For a nonlinear PDE, the same readings as an observation of its residual."""
        model, sets = self._equation, self._sets
        _require_pde(model, "reactions", self._cells)
        border = Border(model.range.whole, model.walls.free, None, self._component)
        natural = border.natural_terms(sets, None, None)[0]
        return SparseObservation(model.range.whole, natural - border.tests(sets))

    def carried(self, carrier: Any) -> "Fluxes":
        """The same readings on a finer mesh."""
        finer = carrier.refinement
        cells = None if self._cells is None else finer.cells(self._cells)
        sets = list(map(finer.facets, self._sets))
        return Fluxes(carrier(self._equation), sets, cells, self._component)

    def _refuse(self) -> NoReturn:
        raise InputError(
            "fluxes belong to the steady equation that they were made with. For another field, or "
            "in time, give the flux to Integrals as a form, such as -k * dot(grad(v), n) * ds(1)"
        )


class FluxView(StatelessModel):
    """The view through which `Fluxes` are read: the state together with what drives it.

    It follows the Constants and Functions of its equation, an operator or a `PDE`, until frozen.
    """

    advice = "it serves only its own fluxes"

    def __init__(self, equation: Any) -> None:
        self.equation, is_model = equation, isinstance(equation, ForwardModel)
        self.domain = (equation.domain if is_model else equation.space).whole
        self.is_linear, self.is_verified = _is_linear(equation), True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FluxView) and other.equation == self.equation

    def __hash__(self) -> int:
        return id(self.domain)

    def frozen(self) -> "FluxView":
        is_model = isinstance(self.equation, ForwardModel)
        return FluxView((self.equation if is_model else self.equation.current()).frozen())

    def linearised(self, u: Field, options: SolverOptions) -> "FluxView":
        return self if self.is_linear else FluxView(self.equation.linearised(u, options))

    def lift(self, observation: Observation) -> tuple[ForwardModel, Observation]:
        if self.is_linear:
            return self, observation
        return self.equation.reactions, self._own(observation).of_reactions

    def pull_back(self, observations: Sequence[Observation], options: SolverOptions) -> Observation:
        terms = (self._own(each).terms(self.equation) for each in observations)
        return stacked(self.domain, [_PulledFluxes(each, options) for each in terms])

    def carried(self, carrier: Any) -> "FluxView":
        """The same view on a finer mesh."""
        return FluxView(carrier(self.frozen().equation))

    def _own(self, observation: Observation) -> Fluxes:
        if not isinstance(observation, Fluxes):
            self._refuse()
        return observation


def _is_linear(equation: Any) -> bool:
    return not isinstance(equation, ForwardModel) or equation.is_linear


class _PulledFluxes(Observation):
    """Whole fluxes as an observation of u."""

    def __init__(self, terms: _Terms, options: SolverOptions) -> None:
        of_state = terms.model.pull_back([terms.of_state], options)
        self.space, self.owned, self._terms = of_state.space.whole, terms.of_state.owned, terms
        self._of_state = of_state.on(self.space)

    def __len__(self) -> int:
        return len(self._of_state)

    def apply(self, vectors: Array) -> Array:
        return self._of_state.apply(vectors) + self._terms.of_u @ vectors

    def apply_adjoint(self, readings: Array) -> Array:
        return self._of_state.apply_adjoint(readings) + self._terms.of_u.transposed_times(readings)

    def apply_to_field(self, field: GivenField) -> Array:
        direct = self._terms.of_u @ self.space.vector(field, "u")
        return self._of_state.apply_to_field(field) + direct + self._terms.offsets

    def at_zero(self) -> Array:
        return self._of_state.at_zero() + self._terms.offsets


def _of_model(model: Any, cells: Entities | None) -> _Residual:
    """For a `PDE` of any weak form."""
    frozen = model.frozen()
    _require_pde(frozen, "equations", cells)
    equations = frozen.equations
    return _Residual(frozen, equations.matrix, equations.load, equations.source, equations.free)


def _require_pde(model: Any, capability: str, cells: Entities | None) -> None:
    if not hasattr(model, capability):
        raise InputError(f"fluxes need an operator or a PDE, not {type(model).__name__}")
    if cells is not None:
        raise InputError(
            "`out_of` needs an operator A: for a PDE, give the flux to Integrals as a form"
        )


def _of_operator(A: Any, cells: Entities | None) -> _Residual:
    """For an operator of second order, with the integrals over some cells or all."""
    a, known, load = _weak_form(A)
    space = A.space.whole
    inside = cell_mask(space, cells)
    sides = np.broadcast_to(inside[:, None], (len(inside), space.mesh.ufl_cell().num_facets))
    matrices = [
        forms.rectangular_matrix(restricted(each, space, inside, sides) or each, space.comm)
        for each in (a, load)
    ]
    source = np.zeros(owned_size(space.V))
    if (own := restricted(known, space, inside, sides)) is not None:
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
