"""Data that are any linear forms of the state, such as averages and fluxes."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import ufl
from dolfinx.mesh import MeshTags, compute_midpoints
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.coefficients import Cells
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.facets import Facets, chosen_facets
from bayes_fem.fem.form_rows import FormIntegrals
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.fem.point_expressions import OfState
from bayes_fem.fem.refinement import cell_count
from bayes_fem.fem.tags import Entities, known_tags
from bayes_fem.measurements.averages import Averages
from bayes_fem.measurements.fluxes import Fluxes, FluxView
from bayes_fem.model.data import Data, Labels
from bayes_fem.model.differential import DifferentialOperator
from bayes_fem.model.forward import ForwardModel, Of, StatelessModel
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Observation
from bayes_fem.parallel import failing_together


class Integrals(Data):
    """Measurements of linear forms of the state. Collective: all ranks pass the same arguments.

    Forms that differ only in their numbers, Constants, Functions or tags are compiled once. They
    keep the values that their Constants and Functions have now.

    Args:
        space: The space of the state.
        forms: A UFL form for each reading, such as `v * dx(2)` for the test function v of
            `space.V`. A trial function will do too, or a Function if the form has no other there.
        values: One for each form. Leave them out to simulate them.
        sd, labels, correlation, covariates, likelihood, of: As for `Sensors`.
    """

    def __init__(
        self,
        space: FiniteElements,
        forms: Sequence[ufl.Form] | ufl.Form | Observation,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
        of: Of = "state",
    ) -> None:
        if not isinstance(forms, Observation):
            given: Any = forms if isinstance(forms, list | tuple) else [forms]
            forms = FormIntegrals(space, given)
        super().__init__(
            forms,
            values,
            sd,
            labels or (lambda index: f"integral {index + 1}"),
            correlation=correlation,
            covariates=covariates,
            likelihood=likelihood,
            of=of,
        )

    @classmethod
    def averages(
        cls,
        space: FiniteElements,
        *,
        cells: Sequence[Cells | Entities] | MeshTags | None = None,
        facets: Sequence[Facets | Entities] | MeshTags | None = None,
        expression: OfState | None = None,
        **data: Any,
    ) -> Self:
        """The averages of the state over sets of cells, or over sets of facets.

        Args:
            cells: For each average, a tag, a list of tags, a function of x that is true at the
                centres of its cells, or an array of this rank's cells. Or `MeshTags`, for an
                average over each tag in rising order.
            facets: Likewise. A function chooses the boundary facets at whose vertices it is true.
            expression: Average this scalar, linear function of the state, as for `Sensors`.
            data: `values`, `sd` and the other arguments of the class.
        """
        if not isinstance(space, FiniteElements):
            raise InputError(f"averages need a Space of finite elements, not {space}")
        if (cells is None) == (facets is None):
            raise InputError("give either `cells` or `facets`, with an entry for each average")
        if facets is None:
            sets = _each(cells, _CellChoice(space), "average", space, space.dimension)
        else:
            sets = _facet_sets(space, facets, "average")
        return cls(space, Averages(space, sets, facets is not None, expression), **data)

    @classmethod
    def fluxes(
        cls,
        equation: DifferentialOperator | ForwardModel,
        facets: Sequence[Facets | Entities] | MeshTags,
        *,
        out_of: Cells = None,
        component: int | None = None,
        **data: Any,
    ) -> Self:
        """The outward diffusive fluxes, −∫ n·(diffusivity ∇z), through sets of facets.

        They come from the residual of the equation, so they balance its sources exactly, and are
        far more accurate than integrals of the gradient.

        Args:
            equation: The problem's A, which must be of second order, or a `PDE`. For the latter,
                the facets need a Dirichlet condition, and the flux is minus the reaction there.
            facets: As for `averages`.
            out_of: Cells, for fluxes out of those and not out of the domain. The facets may then
                lie inside the mesh, on the border of these cells.
            component: For a vector or mixed state, the one whose equation is meant.
            data: `values`, `sd` and the other arguments of the class, except `of`.
        """
        if not isinstance(equation, DifferentialOperator | ForwardModel) or isinstance(
            equation, StatelessModel
        ):
            raise InputError(
                f"fluxes need an operator or a steady PDE, not {type(equation).__name__}"
            )
        if "of" in data:
            raise InputError("fluxes take no `of`: they are those of the equation that is given")
        view = FluxView(equation)
        frozen = view.frozen().equation
        space = (frozen.range if isinstance(frozen, ForwardModel) else frozen.space).whole
        if not isinstance(space, FiniteElements):
            raise InputError("fluxes need an equation on finite elements")
        cells = None if out_of is None else space.coefficients.cells(out_of)
        found = Fluxes(frozen, _facet_sets(space, facets, "flux"), cells, component)
        return cls(space, found, of=view, **data)


class _CellChoice:
    """This rank's own cells for a user's choice. It finds the centres once for all functions."""

    def __init__(self, space: FiniteElements) -> None:
        self._space, self._cells = space, np.arange(cell_count(space.mesh), dtype=np.int32)
        centres = compute_midpoints(space.mesh, space.dimension, self._cells)
        self._centres = user_coordinates(space.mesh, np.ascontiguousarray(centres.T))

    def __call__(self, where: Cells | Entities) -> Entities:
        comm = self._space.comm
        if where is None:
            return self._cells
        if callable(where):
            with failing_together(comm):
                found = self._cells[fields.sampled(where, self._centres.copy(), "the choice") != 0]
        elif isinstance(where, np.ndarray):
            found = where
        else:
            tags = [where] if isinstance(where, int | np.integer | str) else where
            groups = [self._space.coefficients.tagged("cell", tag) for tag in tags]
            found = np.concatenate([self._cells[:0], *groups])
        found = np.unique(found[found < len(self._cells)]).astype(np.int32)
        if not comm.allreduce(len(found)):
            raise InputError("no cell has been chosen")
        return found


def _facet_sets(space: FiniteElements, given: Any, name: str) -> list[Entities]:
    return _each(given, lambda each: chosen_facets(space, each), name, space, space.dimension - 1)


def _each(
    given: Any, choose: Callable[[Any], Entities], name: str, space: FiniteElements, dimension: int
) -> list[Entities]:
    """The entities of each reading, which messages call by this name."""
    if isinstance(given, MeshTags) and given.dim == dimension:
        given = [given.find(tag) for tag in known_tags(given, space.comm)]
    if not isinstance(given, list | tuple | range) or not len(given):
        raise InputError(
            f"the cells or facets must be a list with an entry for each {name}, or their MeshTags"
        )
    sets = []
    for index, each in enumerate(given):
        try:
            sets.append(choose(each))
        except InputError as error:
            raise InputError(f"{name} {index + 1}: {error}") from error
    return sets
