"""The mesh's error of any model that can be carried to a finer mesh, by solving it there.

The distance between the two posteriors is most of the error, and the rest is extrapolated with a
cautious order of convergence. The finer mesh gets only one linear solve: a nonlinear problem takes
one Gauss–Newton step from its mode, and on a large mesh the sds are compared at a few nodes.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dolfinx.mesh import Mesh

from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.mesh_error.correction import Correction
from bayes_fem.fem.mesh_error.norms import PartNorms, is_scalar_field
from bayes_fem.fem.mesh_error.probes import Probes, sd_of
from bayes_fem.fem.mesh_error.requests import carried, mean_with_trend, std_with_trend
from bayes_fem.fem.refinement import cell_count, subdivided
from bayes_fem.fem.submeshes import origin_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import ObservedField
from bayes_fem.model.types import Field
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.stand_ins import gaussian_data

# Orders of convergence lie between 1 and 3, so this one makes the error at most 36% too large.
_ORDER = 1.5
# By dimension, edges are cut in four if that gives at most so many cells, and otherwise in two.
_MOST_CELLS = {1: 5000, 2: 5000, 3: 6000}
# Up to so many values of u on the finer mesh, its sd field takes a fraction of a second.
_MOST_FOR_FIELD, _MOST_FREE_KNOTS = 5000, 10
_FEW_READINGS = 100


class _StdChange(NamedTuple):
    """For each part of u, the squared L² norms of the coarse sd, the fine sd and their difference.

    Attributes:
        field: That difference, if it is known everywhere.
    """

    coarse: Array
    fine: Array
    difference: Array
    field: Field | None = None


def by_solving_again(
    posterior: Posterior, request: MeshErrorRequest, make_space: Callable[..., Any]
) -> MeshError:
    """The `MeshError` for a checked request; `make_space` is `Space`. Collective."""
    space, mesh = posterior.space, _root_mesh(posterior.space)
    # The coarse solves come first, since the finer mesh may displace their factors.
    probes = Probes(posterior, request)
    dimension, comm = mesh.topology.dim, mesh.comm
    cells = mesh.topology.index_map(dimension).size_global
    is_small = cells * 4**dimension <= _MOST_CELLS[dimension] and posterior.is_gaussian
    parts = 4 if is_small and mesh.geometry.cmaps[0].degree == 1 else 2
    carry, to_continuum = Carrier(subdivided(mesh, parts), make_space), 1 / (1 - parts**-_ORDER)
    fine, on_fine = _problem_on(carry, posterior), carried(request, carry)
    squares = PartNorms(fine.equations.space, on_fine.cells)
    comparison = _Comparison(posterior, request, probes, carry, fine, on_fine, squares)
    of_mean, of_sd = comparison.by_correction() or comparison.by_solving()

    # The parts of a joint unknown have units of their own, so the worst of them counts.
    errors = to_continuum * np.sqrt(np.array([squares(of_mean), of_sd.difference]) / of_sd.fine)
    lost = to_continuum * (of_sd.fine - of_sd.coarse) + probes.lost_between_nodes
    at_points = np.abs(1 - np.sqrt(np.maximum(1 - lost / of_sd.fine, 0)))
    if not np.isfinite([*errors, at_points]).all():
        raise ConvergenceError("the estimate of the mesh's error is not finite")
    mean, std = errors.max(axis=1).tolist()
    point_std = max(float(at_points.max()), std)
    std = point_std if request.at_points else std

    diameters = mesh.h(dimension, np.arange(cell_count(mesh), dtype=np.int32))
    # An error of the state may show far from its cause, so every cell gets a share.
    by_size = diameters ** (dimension + 4)
    causes = np.tile(_shares(by_size, comm), (2, 1))
    if is_scalar_field(space):
        for row, field in zip(causes, (of_mean, of_sd.field), strict=True):
            if field is None:
                row[:] = _shares(by_size * probes.norms.is_chosen, comm)
            else:
                row[:] = (
                    row + _shares(carry.refinement.to_parents(squares.in_cells(field)), comm)
                ) / 2
    size = math.exp(comm.allreduce(_shares(causes.sum(axis=0), comm) @ np.log(diameters)))
    return MeshError(
        mean,
        std,
        point_std,
        size / dimension**0.5,
        (_ORDER, _ORDER),
        np.array([[mean], [std]]) * causes,
        not request.with_std and comparison.is_small,
    )


@dataclass(frozen=True)
class _Comparison:
    """Finds how the mean and the sd change on a finer mesh. Its methods are collective.

    Attributes:
        fine, on_fine, squares: The problem, the request and the norms on the mesh of `carry`.
    """

    posterior: Posterior
    request: MeshErrorRequest
    probes: Probes
    carry: Carrier
    fine: LinearProblem
    on_fine: MeshErrorRequest
    squares: PartNorms

    @property
    def is_small(self) -> bool:
        """Whether the sd field on the finer mesh takes only a fraction of a second."""
        space = self.fine.equations.space
        # The knots of a history share the prior's variances in space, which take most of the time.
        knots = len(getattr(space, "knots", [0]))
        return space.size <= _MOST_FOR_FIELD * min(knots, _MOST_FREE_KNOTS)

    def by_correction(self) -> tuple[Field, _StdChange] | None:
        """The changes for a few solves; None if that would save nothing, or does not converge."""
        coarse, probes, fine = self.posterior, self.probes, self.fine
        space, states = fine.equations.space, fine.equations.misfit.space
        # The sd field of a small u is more telling than a few nodes, if it takes few large solves.
        count = len(fine.equations.readings or ())
        is_quick = states.size <= _MOST_FOR_FIELD or count <= _FEW_READINGS
        if (self.is_small and is_quick) or not Correction.suits(coarse.problem):
            return None

        def moved(vector: Array) -> Array:
            return space.vector(self._moved(coarse.space.function(vector, "")), "")

        correction, before = (
            Correction(coarse.problem, probes.covariance.solver, fine),
            self._moved(coarse.mean),
        )
        try:
            mean = fine.fields.field(correction.mean(moved, before, self.squares), "")
            variances = correction.variances(probes.duals, probes.duals_on(space, self.carry))
        except ConvergenceError:
            return None
        return self._difference(coarse.mean, mean), self._from_probes(np.sqrt(variances))

    def by_solving(self) -> tuple[Field, _StdChange]:
        """The changes by the finer mesh's own solver."""
        coarse, fine, squares = self.posterior, Posterior(self.fine), self.squares
        of_mean = self._difference(
            mean_with_trend(coarse, self.request.covariates),
            mean_with_trend(fine, self.on_fine.covariates),
        )
        if self.is_small and (old := self._coarse_sd) is not None and old.exact:
            new = std_with_trend(fine, self.on_fine)
            change = self._difference(old.value, new.value)
            # The noise of a sampled field adds to the square of the difference.
            of_change = np.maximum(squares(change) - squares(new.error), 0)
            norms = self.probes.norms(old.value), squares(new.value)
            return of_mean, _StdChange(*norms, of_change, change)
        duals = self.probes.duals_on(fine.space, self.carry)
        covariance = Covariance(fine.equations, fine.n, self.fine.options.for_solves(len(duals)))
        return of_mean, self._from_probes(sd_of(fine, covariance, duals, self.on_fine))

    @property
    def _coarse_sd(self) -> Estimate[Field] | None:
        return std_with_trend(self.posterior, self.request) if self.request.with_std else None

    def _from_probes(self, fine: Array) -> _StdChange:
        sums = self.probes.compared(fine)
        if (sd := self._coarse_sd) is not None:
            sums *= self.probes.norms(sd.value) / sums[0]
        return _StdChange(*sums)

    def _moved(self, field: Field) -> Field:
        return self.carry.field(self.posterior.space, field)

    def _difference(self, old: Field, new: Field) -> Field:
        return self.fine.equations.space.combined([(1.0, self._moved(old)), (-1.0, new)])


def _problem_on(carry: Carrier, posterior: Posterior) -> LinearProblem:
    """That of a posterior on the fine mesh; for a Laplace approximation, at the coarse mode."""
    given, mode = posterior.conditioning, posterior.mode
    assert given is not None
    try:
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            problem = carry(given.problem)
            if mode is None:
                sets = [x.field if isinstance(x, ObservedField) else x for x in given.data]
                return problem.linear_problem(carry(sets), n=given.n, tau=given.tau)
            at = carry.field(posterior.space, posterior.mean)
            views = problem.views.linearised(at, mode.density.options)
            data = carry(gaussian_data(mode.point))
            return problem.linear_problem(data, tau=given.tau, views=views)
    except InputError as error:
        raise InputError(
            f"the mesh's error cannot be estimated, since {error}. For a matrix or a class of your "
            "own, build the problem on a finer mesh, and compare"
        ) from error


def _shares(values: Array, comm: Any) -> Array:
    return values / (comm.allreduce(values.sum()) or 1.0)


def _root_mesh(space: Any) -> Mesh:
    """The mesh of the state, of which that of the unknown may be a part."""
    mesh = space.mesh
    while (origin := origin_of(mesh)) is not None:
        mesh = origin.mesh
    return mesh
