"""A problem file together with its posterior."""

import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.coefficients import coefficient
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.reporting.console import Console
from bayes_fem.app.solving.preparation import prepare
from bayes_fem.app.solving.prepared import PreparedProblem
from bayes_fem.app.solving.sampled_prediction import SampledPrediction
from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.model.forward import Of
from bayes_fem.posterior.mesh_error import KnowsMeshError, MeshError, MeshErrorRequest
from bayes_fem.posterior.prediction import Prediction

# The learning package is slow to import, and most runs do not need it.
if TYPE_CHECKING:
    from bayes_fem.app.solving.hyperparameters import ConditioningInputs
    from bayes_fem.fem.mesh_error.adaptivity import Goal
    from bayes_fem.learning import HierarchicalPosterior

_log = logging.getLogger(__name__)

_NODES_PER_READING = 2
# Each part sets up a solver of its own, so parts are as large as memory comfortably allows.
_SAMPLE_BYTES_PER_RANK = 2e8


@dataclass(frozen=True)
class Refined:
    """What came of refining a mesh towards a tolerance.

    Attributes:
        goal: The tolerances and the limit.
        error: The estimate for the last mesh.
        unknowns: The number of nodes of each mesh, from the first to the last.
        first: The problem on the first mesh, where the data were read or simulated.
    """

    goal: "Goal"
    error: MeshError
    unknowns: list[int]
    first: "SolvedProblem"


@dataclass(frozen=True)
class SolvedProblem(PreparedProblem):
    """A prepared problem with its posterior, from which all outputs are computed.

    Attributes:
        fit: The fitted hyperparameters, or None if none were fitted.
        posterior: Hierarchical if the file has `[hyperprior]`, sampled after MCMC, and otherwise
            Gaussian: exact, or a Laplace approximation.
        refined: The course of the refinement, if the mesh has a tolerance.
        laplace: After MCMC, the problem with the approximation from which the chains started.
    """

    fit: "bf.Fit | None"
    posterior: Any
    refined: Refined | None = None
    laplace: "SolvedProblem | None" = None

    @property
    def sampled(self) -> "bf.SampledPosterior | None":
        """The posterior if it is the draws of Markov chains, or else None."""
        return self.posterior if self.laplace else None

    def kept_draws(self, key: str) -> Any:
        """The draws of a quantity that the chains have been judged by; None for any other."""
        return self.sampled and self.sampled.quantities.get(key)

    @cached_property
    def at_mode(self) -> "SolvedProblem":
        """The problem with the `representative`, whose means are the values at the mode."""
        return (
            self if self.gaussian else self.laplace or replace(self, posterior=self.representative)
        )

    @cached_property
    def conditioning(self) -> "ConditioningInputs":
        """The data with one value for each hyperparameter: given, fitted or the median."""
        from bayes_fem.app.solving.hyperparameters import ConditioningInputs

        if self.gaussian or self.sampled:
            return ConditioningInputs.of(self, self.fit)
        return ConditioningInputs.at_medians(self, (self.fit or self).problem, self.posterior)

    @property
    def gaussian(self) -> bf.Posterior | None:
        """The posterior if it is Gaussian, or None if it is hierarchical or sampled."""
        return self.posterior if isinstance(self.posterior, bf.Posterior) else None

    @property
    def components(self) -> tuple[NDArray, list[bf.Posterior]]:
        """The weights and the Gaussians of the posterior, or of its approximation. Collective."""
        if self.gaussian or self.sampled:
            return np.ones(1), [self.representative]
        return self.posterior.weights, self.posterior.components

    @cached_property
    def representative(self) -> bf.Posterior:
        """The Gaussian posterior: for a hierarchical one, that at its medians. Collective."""
        if gaussian := (self.laplace or self).gaussian:
            return gaussian
        given = self.conditioning
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            return given.problem.condition(given.data, n=given.n, tau=given.tau, check=False)

    @cached_property
    def state(self) -> Any:
        """The mean of a steady state; with experiments, that of the reported one. Collective."""
        view = self.view("state")
        return self.posterior.state if view == "state" else self.posterior.mean_of(view)

    @property
    def knots(self) -> NDArray:
        """The times between which an unknown that varies is linear; none if all are steady."""
        return getattr(self.posterior.space, "knots", np.empty(0))

    @property
    def is_one_field(self) -> bool:
        """Whether the unknown is one steady field on the whole mesh."""
        first, *others = self.unknowns.values()
        return first.kind == "field" and not first.varies and not others

    @property
    def mesh_error_request(self) -> MeshErrorRequest:
        """What the maps show and where, with the sd field if that is needed anyway. Collective."""
        covariates = self.covariate_fields if self.predicts and not self.is_timed else None
        with_std = "std" in self.output.compute and self.gaussian is not None
        cells = self.cells_of_interest if self.is_one_field else None
        at_points = self.output.has_point_std and len(self.point_inputs.targets.points) > 0
        return MeshErrorRequest(
            cells, covariates, with_std, at_points=at_points, **self.std_options
        )

    @property
    def fit_may_hide_error(self) -> bool:
        """Whether the fit found no field, on a mesh too coarse to show one among the sensors.

        Without a field there is no error from the mesh, so the estimate would call any mesh fine.
        """
        scale = self.file.problem.prior.scale_key
        if (
            not (self.fit and self.is_plain)
            or self.sensors is None
            or not isinstance(self.space, bf.Space)
        ):
            return False
        is_coarse = self.space.dofs < _NODES_PER_READING * len(self.sensors)
        return is_coarse and scale in self.fit.intervals and self.fit.intervals[scale][0] == 0

    @cached_property
    def mesh_error(self) -> MeshError | None:
        """The estimate; None if the file turns it off or, with a warning, it fails. Collective."""
        if not self.file.problem.mesh.estimate_error:
            return None
        if self.refined is not None:
            return self.refined.error
        _log.info("estimating the mesh's error")
        posterior = self.representative
        assert isinstance(posterior.space, KnowsMeshError)
        try:
            return posterior.space.mesh_error(posterior, self.mesh_error_request)
        except (ConvergenceError, InputError) as cause:
            warnings.warn(f"the mesh's error is unknown, since {cause}", ModelWarning, 1)
            return None

    @property
    def solver(self) -> str:
        """The name of the solver that gave the mean or, of a mixture, its heaviest component's."""
        weights, components = self.components
        return components[int(weights.argmax())].solver

    @cached_property
    def prediction(self) -> Any:
        """The posterior of state plus trend; None unless the trend can be mapped. Collective."""
        return (
            self._with_trend(covariates, self.view("state"))
            if (covariates := self.covariates_at(None))
            else None
        )

    def covariates_at(self, time: float | list[float] | None) -> list[Any] | None:
        """The trend's covariates as fields, if they are known everywhere. Collective.

        In kriging in space and time they are those at a time, over a period, or at all times.
        """
        if not self.is_timed:
            return self._covariate_fields
        if time is None or not (histories := self._covariate_histories):
            return self._covariate_histories
        return [x.over(*time) if isinstance(time, list) else x.at(time) for x in histories]

    def _with_trend(self, covariates: list[Any], of: Of) -> Any:
        return (SampledPrediction if self.sampled else Prediction)(self.posterior, covariates, of)

    @cached_property
    def _covariate_fields(self) -> list[Any] | None:
        return self.covariate_fields

    @cached_property
    def _covariate_histories(self) -> list[Any] | None:
        """For kriging in space and time, the covariates if they are known everywhere."""
        if not self.predicts or (terms := self.point_inputs.trend_terms) is None:
            return None
        space = self.posterior.space.whole
        try:
            return [
                space.interpolate(coefficient(x.text, self.space, timed=True), repr(x.text))
                for x in terms
            ]
        except InputError as cause:
            warnings.warn(f"the prediction is not mapped, since {cause}", ModelWarning, 1)
            return None

    @property
    def maps_residual_only(self) -> bool:
        """Whether u plus the trend is wanted, but the covariates are known only at points."""
        return self.predicts and self.prediction is None

    @property
    def mapped(self) -> Any:
        """The distribution that maps and integrals describe: `prediction` or `posterior`."""
        return (self.prediction if self.predicts else None) or self.posterior

    def mapped_at(self, time: float | list[float] | None) -> Any:
        """As `mapped`, for results whose `of` is the view at a time or over a period."""
        if time is None or not (self.is_timed and (covariates := self.covariates_at(time))):
            return self.mapped
        return self._with_trend(covariates, self.view("u", time))

    def samples(self, count: int, **given: Any) -> Iterator[Any]:
        """The first posterior samples of the run's seed, drawn a part at a time. Collective.

        Args:
            given: The `of` and the `covariates` of `Posterior.sample`.
        """
        size = max(self.space.dofs, self.posterior.space.size)
        at_once = int(_SAMPLE_BYTES_PER_RANK * self.space.comm.size / (8 * size))
        # The samples of a hierarchical posterior cannot be drawn in parts.
        at_once = max(1, at_once if self.gaussian or self.sampled else count)
        for first in range(0, count, at_once):
            part, later = min(at_once, count - first), {"first": first} if first else {}
            _log.info("drawing samples %d to %d of %d", first + 1, first + part, count)
            yield from self.posterior.sample(part, self.seed, **given, **later)

    def key(self, name: str) -> str:
        """Return the summary's key for a result, prefixed "residual_" if it omits the trend."""
        return f"residual_{name}" if self.maps_residual_only else name

    @property
    def std_options(self) -> dict[str, Any]:
        """The arguments of `std`, `band` and `exceedance`; equal ones share one estimate."""
        return {"rtol": self.output.rtol.std, "seed": self.seed}


def solve_problem(file: ProblemFile, comm: MPI.Comm, console: Console) -> SolvedProblem:
    """Build the problem that `file` describes, fit it and condition on its data. Collective."""
    return conditioned(*prepare(file, comm, console), console)


def conditioned(prepared: PreparedProblem, fit: "bf.Fit | None", console: Console) -> SolvedProblem:
    """Condition a prepared problem on its data, with any fitted values. Collective."""
    with console.stage("posterior"), prepared.explaining_failure():
        return SolvedProblem(**vars(prepared), fit=fit, posterior=_posterior(prepared, fit))


def _posterior(
    prepared: PreparedProblem, fit: "bf.Fit | None"
) -> "bf.Posterior | HierarchicalPosterior":
    given, problem = prepared.file.problem, (fit or prepared).problem
    if given.hyperprior:
        from bayes_fem.app.solving.hyperparameters import integrate

        return integrate(prepared, problem)
    # Beside an sd field, which needs the memory, setting the solver up again takes little time.
    keeps = given.mesh.estimate_error and "std" not in given.output.compute
    problem = problem.with_options(
        keeps_solver=keeps and prepared.is_plain and isinstance(prepared.space, bf.Space)
    )
    with prepared.file.blaming():
        # Laplace's approximation is checked once, on the last mesh.
        if fit:
            return problem.condition(fit.data, n=fit.n, tau=fit.tau, check=False)
        data, n = prepared.data.observed, prepared.precision
        return problem.condition(data, n=n, tau=prepared.scale, check=False)
