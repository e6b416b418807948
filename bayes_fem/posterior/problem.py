"""The inverse problem: a prior and a forward model, to be conditioned on data."""

import copy
import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import Method, SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.arrays import real_array
from bayes_fem.model.data import Data, ObservedField
from bayes_fem.model.differential import DifferentialOperator
from bayes_fem.model.forward import ForwardModel, copied_state
from bayes_fem.model.joined_data import data_list, shared_count
from bayes_fem.model.matrices import MatrixModel, UserMatrix
from bayes_fem.model.prior import GaussianMeasure, OperatorPrior
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.model.types import Field, GivenField
from bayes_fem.model.views import Views
from bayes_fem.posterior.contraction import Contraction, contraction
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.density import Density
from bayes_fem.posterior.gauss_newton import Mode, Start
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.mesh_error import Conditioning
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.resolution import warn_if_too_coarse, warn_of_readings_on_boundary
from bayes_fem.posterior.samples import Samples, prior_samples
from bayes_fem.posterior.snapshot import DataSet, GivenData, Snapshot
from bayes_fem.posterior.stand_ins import require_posterior
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.solvers.plan import candidates
from bayes_fem.theory.exponents import Exponents, OutsideTheory

logger = logging.getLogger("bayes_fem")


class InverseProblem:
    """A prior for an unknown u, and a model of how u causes the state that is measured.

    The prior is u ~ N(mean, τ²C0). The data are readings of the state, or the whole state with
    noise, as in y = A⁻¹u + ξ/√n. `condition` gives the posterior, and `simulate` makes test data.
    Creating it and calling its methods is collective.

    Args:
        A: The differential operator, built from `space.laplacian()`, or a PDE from `space.operator`
            or `space.advection_diffusion`. The state is A⁻¹u. Without A or `forward` it is u.
        forward: In place of A, a `ForwardModel`, or a matrix from the nodal values of u to those
            of the state: a PETSc matrix or, on one rank, a SciPy matrix or `LinearOperator`.
        state_space: The `Space` of the state for such a matrix, if it is not that of u.
        prior: N(mean, C0): a `Gaussian`, or another `Prior`.
        noise: The distribution N(0, C1) of ξ, for an observed field. None means white noise.
        rtol: The relative L² error allowed in the posterior mean, against exact arithmetic.
        solver: The name or class of a solver to use in place of the quickest.
        method: For elliptic systems: "direct" factorises, "iterative" uses multigrid, and "auto"
            takes the quicker.
        memory: The budget in GB for each rank. By default, the machine's memory is shared out.
        petsc_options: For the outer Krylov solver, such as {"ksp_monitor": None}.
        petsc_options_prefix: That solver also reads PETSc's global options with this prefix.

    Attributes:
        space: The space of u, without the nodes at which the prior fixes it.
        forward_model: The map from u to the state, however it was given.
        fields: The possible u: the prior mean plus a vector.
    """

    def __init__(
        self,
        *,
        A: DifferentialOperator | None = None,
        forward: ForwardModel | UserMatrix | None = None,
        state_space: Discretisation | None = None,
        prior: GaussianMeasure,
        noise: OperatorPrior | None = None,
        rtol: float = 1e-6,
        solver: str | type | None = None,
        method: Method = "auto",
        memory: float | None = None,
        petsc_options: Mapping[str, object] | None = None,
        petsc_options_prefix: str = "bayes_fem_",
    ) -> None:
        if not isinstance(prior, GaussianMeasure) or not isinstance(noise, OperatorPrior | None):
            raise InputError(
                "prior and noise must be Gaussians, such as Gaussian(covariance=A0**-2), or the "
                "prior a Prior of your own; to add data to a posterior, use its `condition`"
            )
        if not isinstance(A, DifferentialOperator | None):
            raise InputError(
                "A must be built from space.laplacian(), or be a PDE of the space; "
                "give a matrix or a ForwardModel as `forward`"
            )
        if A is not None and forward is not None:
            raise InputError("give A or forward, not both")
        if forward is not None and not isinstance(forward, ForwardModel):
            forward = MatrixModel(forward, prior.space, state_space or prior.space)
        elif state_space is not None:
            raise InputError("state_space goes with a matrix as `forward`")
        if noise is not None and noise.mean is not None:
            raise InputError("the noise must have the mean zero: subtract it from the data")
        candidates(solver)
        petsc = dict(petsc_options or {})
        self.options = SolverOptions(
            rtol, method, petsc, petsc_options_prefix, memory=memory, solver=solver
        )
        self._given, self._is_frozen = (A, forward, prior, noise), False
        self._seen: object = None
        self.refresh()

    def __repr__(self) -> str:
        return f"InverseProblem({self.space.size:,} unknowns, {self.in_brief()})"

    def in_brief(self) -> str:
        """The model, the prior and the noise in a few words, for a repr. Not collective."""
        A, forward, prior, noise = self._given
        parts = {"A": A, "forward": forward, "prior": prior, "noise": noise and noise.in_brief()}
        shown = (f"{key}={x if isinstance(x, str) else repr(x)}" for key, x in parts.items() if x)
        return ", ".join(shown)

    def condition(
        self,
        data: GivenData,
        *,
        n: float | None = None,
        tau: float = 1.0,
        start: GivenField | Posterior | Start | None = None,
        check: bool = True,
    ) -> Posterior:
        """The posterior, with its mean solved for.

        For a nonlinear model, or errors that are not Gaussian, it is the Laplace approximation.

        Args:
            data: The observed field (a Function, UFL expression or function of x), `Sensors`,
                `Observations`, `region.observing(field)`, or a list of these with independent
                errors. An empty list gives the prior.
            n: The precision of the noise of all data that have no sd of their own.
            tau: The scale of the prior.
            start: A field or a posterior, where the search for the mode of a Laplace approximation
                begins. By default it is the prior mean.
            check: Measure how good a Laplace approximation is, and warn unless it is good.
        """
        problem = self.frozen()
        snapshot, options = problem._snapshot, self.options
        sets = snapshot.data_sets(data)
        conditioning, n = Conditioning(problem, sets, n, tau), _precision(n, sets)
        if snapshot.is_gaussian(sets):
            posterior = Posterior(snapshot.linear_problem(sets, n, tau, options))
        else:
            readings = snapshot.with_own_sd(sets, n, options)
            require_posterior(readings)
            mode = problem.mode(readings, tau, problem._start(start, readings))
            posterior = Posterior(mode.problem, mode)
        posterior.density_of = partial(problem._density, sets, n, tau)
        posterior.condition_on_more = partial(problem._condition_on_more, sets, n, tau)
        posterior.conditioning = conditioning
        problem._warn_of_doubts(sets, posterior, check)
        return posterior

    def is_gaussian(self, data: GivenData) -> bool:
        """Whether the posterior is Gaussian: all errors are, and all models are linear."""
        self.refresh()
        sets = data if isinstance(data, list | tuple) else [data]
        return self._snapshot.is_gaussian([each for each in sets if isinstance(each, Data)])

    def linear_problem(
        self,
        data: GivenData,
        *,
        n: float | None = None,
        tau: float = 1.0,
        views: Views | None = None,
    ) -> LinearProblem:
        """The equations and the weighted data behind `condition`, with nothing solved.

        The errors must be Gaussian, and the models linear unless linearised `views` are given.
        """
        self.refresh()
        sets = self._snapshot.data_sets(data)
        if views is None and not self.views.are_linear([x for x in sets if isinstance(x, Data)]):
            raise InputError("this needs a linear forward model")
        return self._snapshot.linear_problem(sets, _precision(n, sets), tau, self.options, views)

    def mode(
        self,
        data: Sequence[Data],
        tau: float,
        start: Start | None = None,
        tolerance: float | None = None,
    ) -> Mode:
        """The mode behind a Laplace approximation, for data from `with_own_sd`.

        The tolerance is in posterior standard deviations, and by default the root of rtol.
        """
        self.refresh()
        return self._snapshot.mode(data, tau, self.options, start, tolerance)

    def with_own_sd(self, data: GivenData, n: float) -> list[Data]:
        """Copies of the data sets, in which those without an sd have that of the precision n."""
        self.refresh()
        return self._snapshot.with_own_sd(self._snapshot.data_sets(data), n, self.options)

    def spc(
        self,
        truth: GivenField,
        *,
        n: float | None = None,
        tau: float = 1.0,
        sensors: Data | None = None,
        rtol: float = 0.005,
        seed: int = 0,
    ) -> Contraction:
        """The squared posterior contraction if a field, or the `sensors`, observed this truth.

        It needs no data. `rtol` is the standard error allowed in an estimated trace, as a share.
        """
        if sensors is not None and sensors.covariates is not None:
            raise InputError(
                "the squared posterior contraction is not defined for sensors with a trend"
            )
        problem = self.linear_problem(
            0.0 if sensors is None else sensors.with_zeros(), n=n, tau=tau
        )
        covariance = Covariance(problem.equations, problem.n, self.options.for_solves(USUAL_PROBES))
        return contraction(covariance, truth, rtol, seed, self.fields.base)

    def sample_prior(self, count: int, seed: int | None = None, *, tau: float = 1.0) -> Samples:
        """Exact, independent samples of N(mean, τ²C0); fresh ones without a seed."""
        self.refresh()
        samples = prior_samples(
            self._snapshot.prior, count, seed, 0, positive(tau, "tau"), self.options
        )
        samples.affine = self.fields
        return samples

    def forward(self, u: GivenField) -> Field:
        """The state that a field u causes, with any known source and boundary values."""
        self.refresh()
        # Inversion amplifies errors in simulated data, so they get more digits than the mean.
        tight = self.options.tighter(1e-4)
        return copied_state(self.forward_model, self.space.interpolate(u, "u"), tight)

    def simulate(
        self,
        truth: GivenField,
        *,
        n: float | None = None,
        seed: int | None = None,
        sensors: Data | Sequence[Data] | None = None,
        coefficients: ArrayLike | None = None,
    ) -> Any:
        """Noisy data from a true u: a field, or the given sensors, region or list with values.

        The values follow the sensors' likelihood. One seed gives the same on any number of ranks,
        and without one they are fresh.

        Args:
            truth: The field u.
            n: The precision of the noise of data that have no sd of their own.
            sensors: What to observe. By default it is the whole state.
            coefficients: Those of the sensors' covariates. By default there is no trend.
        """
        self.refresh()
        u, seed = (
            self.space.interpolate(truth, "the truth"),
            random.chosen_seed(seed, self.space.comm),
        )
        if sensors is not None:
            sets = data_list(sensors, "`sensors` must be")
            self._snapshot.require_field_for_noise(sets)
            n = _precision(n, sets)
            exact = self._snapshot.views.noiseless(sets, u, self.options)
            if coefficients is not None:
                exact = list(map(np.add, exact, _trends(sets, coefficients)))
            noisy = [
                each.simulated(own, n, seed, draw)
                for draw, (each, own) in enumerate(zip(sets, exact, strict=True))
            ]
            return noisy[0] if isinstance(sensors, Data) else noisy
        if coefficients is not None:
            raise InputError("`coefficients` go with sensors that have covariates")
        state = self.forward(u)
        n = _precision(n, [ObservedField(state)])
        space = self.forward_model.range
        noise = space.white_noise(seed, Stream.DATA_NOISE, [0])[0]
        if self._snapshot.C1 is not None:
            noise = (self._snapshot.C1**0.5).action(self.options)(noise)
        return Affine(space, state).field(noise / math.sqrt(n), "data")

    def refresh(self) -> object:
        """Take over the values that the model's Constants and Functions have now.

        Every method does this first, and so must a function that works with the attributes. What
        is returned compares equal for as long as the model stays the same.
        """
        if self._is_frozen:
            return self._seen
        A, forward, prior, noise = self._given
        A, prior, noise = A and A.current(), prior.current(), noise and noise.current()
        mean, forward = prior.space.fingerprint(prior.mean), forward and forward.frozen()
        seen = (
            A and A.frozen(),
            forward,
            prior.operator or prior.frozen(),
            mean,
            noise and noise.covariance,
        )
        if seen != self._seen:
            self._snapshot = now = Snapshot(A, forward, prior, noise)
            self.space, self.fields, self.forward_model = now.space, now.fields, now.forward_model
            self.A, self.prior, self.noise, self._seen = now.A, prior, now.noise, seen
        return seen

    def frozen(self) -> "InverseProblem":
        """The problem as it is now, which later changes to its inputs do not reach."""
        self.refresh()
        fixed = copy.copy(self)
        fixed._is_frozen, fixed.A, fixed.prior = (
            True,
            self.A and self.A.frozen(),
            self._snapshot.prior,
        )
        fixed.noise = self.noise and self.noise.frozen()
        if isinstance(self._snapshot.prior, OperatorPrior):
            fixed.prior = replace(self._snapshot.prior, mean=self.fields.base)
        return fixed

    def with_options(self, **changes: Any) -> "InverseProblem":
        """The frozen problem with other values for fields of its `SolverOptions`, such as rtol."""
        changed = self.frozen()
        changed.options = replace(self.options, **changes)
        return changed

    def with_parts(self, changed: Callable[[Any], Any]) -> "InverseProblem":
        """The frozen problem with `changed(part)` for each part, and no options for PETSc."""
        now = self.frozen()
        parts = {
            "A": now.A,
            "forward": self._given[1] and now.forward_model,
            "prior": now.prior,
            "noise": now.noise,
        }
        problem = InverseProblem(**{name: changed(part) for name, part in parts.items()})
        problem.options = self.options.inner()
        return problem.frozen()

    @property
    def views(self) -> Views:
        """The fields that depend on u, which data and results name by their `of`."""
        return self._snapshot.views

    @property
    def states(self) -> Affine:
        """The possible states of a linear model: that of the prior mean, plus a vector."""
        return self._snapshot.states(self.options)

    def _start(
        self, given: GivenField | Posterior | Start | None, data: Sequence[Data]
    ) -> Start | None:
        if given is None or isinstance(given, tuple):
            return given
        field, found = (
            (given.mean, given.trend.mean) if isinstance(given, Posterior) else (given, ())
        )
        count = shared_count({x.covariates.shape[1] for x in data if x.covariates is not None})
        coefficients = np.asarray(found) if len(found) == count else np.zeros(count)
        return self.space.interpolate(field, "the start"), coefficients

    def _density(self, sets: Sequence[DataSet], n: float, tau: float) -> Density:
        data = self._snapshot.with_own_sd(sets, n, self.options)
        return self._snapshot.density(data, tau, self.options)

    def _condition_on_more(
        self,
        sets: Sequence[DataSet],
        n: float,
        tau: float,
        more: GivenData,
        more_n: float | None,
        start: Posterior,
    ) -> Posterior:
        earlier = self._snapshot.with_own_sd(sets, n, self.options)
        added = more if isinstance(more, list | tuple) else [more]
        return self.condition([*earlier, *added], n=more_n, tau=tau, start=start)

    def _warn_of_doubts(self, sets: Sequence[DataSet], posterior: Posterior, check: bool) -> None:
        for each in sets:
            if isinstance(each, Data):
                model = self.views.model_of(each.of)
                if model.has_state:
                    warn_of_readings_on_boundary(each, model.range)
        warn_if_too_coarse(posterior.equations)
        if not posterior.is_gaussian:
            if check:
                logger.info("%s", error := posterior.laplace_error())
                if error.verdict != "good":
                    warnings.warn(str(error), ModelWarning, stacklevel=3)
        elif (
            self.A is not None
            and posterior.equations.structure
            and any(isinstance(x, ObservedField) for x in sets)
        ):
            try:
                Exponents.of(self).require_rate()
            except OutsideTheory as reason:
                warnings.warn(f"{reason}; the posterior is valid all the same", ModelWarning, 3)


def _trends(sets: Sequence[Data], coefficients: ArrayLike) -> list[Array | float]:
    """What a user's coefficients add to this rank's readings of each data set."""
    count = shared_count({x.covariates.shape[1] for x in sets if x.covariates is not None})
    requirement = f"`coefficients` must be a finite number for each of the {count} covariate(s)"
    numbers = real_array(coefficients, requirement).ravel()
    if len(numbers) != count or not np.isfinite(numbers).all():
        raise InputError(requirement)
    return [
        0 if x.covariates is None else x.covariates[x.observation.owned] @ numbers for x in sets
    ]


def _precision(n: float | None, sets: Sequence[DataSet]) -> float:
    """The n of the normal equations: the one given, or 1 if all data have their own errors."""
    if any(each.needs_precision for each in sets):
        if n is None:
            raise InputError("n, the precision of the noise, is missing")
        return positive(n, "n")
    if n is not None and sets:
        raise InputError("the sensors have their own sd, so n must be left out")
    return 1.0
