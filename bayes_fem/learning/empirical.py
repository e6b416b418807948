"""Empirical Bayes: the hyperparameters with the largest marginal likelihood."""

import contextlib
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.learning.cross_validation import LeaveOneOut, leave_one_out
from bayes_fem.learning.data import (
    frozen_data,
    known_precision,
    like,
    noise_name,
    sets_of,
    with_precision,
)
from bayes_fem.learning.diagnostics import Diagnostics, Maximum
from bayes_fem.learning.marginal_likelihood import (
    AveragingMisleads,
    MarginalLikelihood,
    marginal_likelihood,
)
from bayes_fem.learning.noise_levels import (
    Fitted,
    NoiseLevels,
    Precisions,
    precision_of_each,
    single_if_one,
)
from bayes_fem.learning.pilot import pilot_sample
from bayes_fem.learning.search import Search
from bayes_fem.learning.ties import without_ties
from bayes_fem.learning.unit_problem import UnitProblem, checked_problem
from bayes_fem.learning.whitened_readings import SharedSignal
from bayes_fem.linalg.direct import reusing_analyses
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.model.data import Data
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.operators import Operator
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.posterior.estimate import Estimate, quantile_of
from bayes_fem.posterior.gauss_newton import Start
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData
from bayes_fem.progress import progress_bar

type ProblemOrFactory = InverseProblem | Callable[..., InverseProblem]

# The optimiser needs only one or two λ for each value of the parameters. Their sparse factors cost
# as much as solves for so many sensors, by dimension.
_FEW_SENSORS_WITH_PARAMETERS = {1: 100, 2: 200, 3: 500}


@dataclass(frozen=True)
class Parameter:
    """A positive number to be fitted: where the search starts, and its limits."""

    start: float
    lower: float
    upper: float

    def __post_init__(self) -> None:
        start, lower, upper = (positive(value, f"`{name}`") for name, value in vars(self).items())
        if not lower <= start <= upper or upper < 1.01 * lower:
            raise InputError(f"{self} needs lower ≤ start ≤ upper, and room between the limits")

    def starting_at(self, value: float) -> "Parameter":
        """The same limits, with the start as near to this value as they allow."""
        return Parameter(min(max(value, self.lower), self.upper), self.lower, self.upper)


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of `fit`.

    Attributes:
        values: Of everything that was fitted, by name.
        intervals: For each of them, at `level`.
        interval_methods: For each, "curvature" (of the log evidence in the logarithms), "profile"
            (where the curvature misleads, or from a maximum at a boundary), or "bounds" (those of
            the search: the data say nothing).
        log_evidence: At the maximum; for a field, log Z.
        at_boundary: The names whose best value is at a limit.
        flat: The names that the data do not determine within a factor of ten.
        other_maxima: The lower local maxima that were found.
        notes: Those three in words, and whether the mesh may have shifted the values. Each was
            also given as a `ModelWarning`.
        evaluations: The number of models set up, or of sparse solves if each λ needs one.
        problem, data, n, tau, start: What `posterior` is conditioned from.
    """

    values: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    interval_methods: dict[str, str]
    level: float
    log_evidence: Estimate[float]
    at_boundary: tuple[str, ...]
    flat: tuple[str, ...]
    other_maxima: tuple[Maximum, ...]
    notes: tuple[str, ...]
    evaluations: int
    problem: InverseProblem
    data: GivenData
    n: float | None
    tau: float
    start: Start | None

    def __repr__(self) -> str:
        parts = (
            f"{name} = {value:.4g} ({self.intervals[name][0]:.3g} to {self.intervals[name][1]:.3g})"
            for name, value in self.values.items()
        )
        return f"Fit({', '.join(parts)}; log evidence {self.log_evidence})"

    @cached_property
    def posterior(self) -> Posterior:
        """The posterior for the fitted values. Collective."""
        return self.problem.condition(self.data, n=self.n, tau=self.tau, start=self.start)

    def leave_one_out(self) -> LeaveOneOut:
        """Cross-validation with the values that were fitted to all the sensors. Collective."""
        return leave_one_out(self.problem, self.data, n=self.n, tau=self.tau, start=self.start)


class Evidence:
    """The log evidence of sensors, or log Z of a field, for any τ and noise level. Collective.

    What depends on neither is done once, and again if a Constant or Function has changed.

    Args:
        data: One data set or a list, as for `InverseProblem.condition`.
        seed: For the probes of a determinant that no factorisation gives.
    """

    def __init__(self, problem: InverseProblem, data: GivenData, *, seed: int = 0) -> None:
        self._problem, self._data, self._seed = checked_problem(problem), data, seed
        self._seen: object = None
        self._last: tuple[Array, MarginalLikelihood] | None = None
        self._shared = SharedSignal()
        self._evidence(np.ones(len(precision_of_each(sets_of(data), None))))

    def __repr__(self) -> str:
        return f"Evidence({len(sets_of(self._data))} data set(s), {self._problem.in_brief()})"

    def __call__(
        self, *, tau: float = 1.0, n: float | Sequence[float | None] | None = None
    ) -> Estimate[float]:
        """The value with its standard error. Sensors' own sd are divided by √n, if n is given.

        For a list of data, n has an entry for each set, or is one number for those without an sd.
        """
        sets, precisions = sets_of(self._data), []
        for each, own in zip(sets, precision_of_each(sets, n), strict=True):
            known = known_precision(each, None, False) if own is None else positive(own, "n")
            if known is None:
                raise InputError("n, the precision of the noise, is missing")
            precisions.append(known)
        # Only a Gaussian posterior has a common factor on the noise in closed form.
        common = precisions[0] if self._problem.is_gaussian(sets) else 1.0
        log_lam = -math.log(common * positive(tau, "tau") ** 2)
        return self._evidence(np.array(precisions) / common).estimate(log_lam, math.log(common))

    def _evidence(self, precisions: Array) -> MarginalLikelihood:
        """That for the inputs as they are now, and these relative precisions of the data sets."""
        problem, data, sets = self._problem, self._data, sets_of(self._data)
        seen = [problem.refresh()] + [
            problem.views.frozen(x.of)
            if isinstance(x, Data)
            else problem.forward_model.range.fingerprint(x)
            for x in sets
        ]
        if seen != self._seen:
            self._seen, self._last, self._shared = seen, None, SharedSignal()
        if self._last is None or not np.allclose(precisions, self._last[0], 1e-13, 0):
            if len(sets) > 1 or precisions[0] != 1:
                pairs = zip(problem.with_own_sd(sets, 1.0), precisions, strict=True)
                data = [with_precision(each, precision)[0] for each, precision in pairs]
            unit = UnitProblem(problem, data, self._shared if len(sets) > 1 else None)
            self._last = precisions, marginal_likelihood(unit, self._seed)
        return self._last[1]


def fit(
    model: ProblemOrFactory,
    data: GivenData,
    *,
    tau: Fitted = "fit",
    n: Precisions = None,
    parameters: Mapping[str, Parameter] | None = None,
    level: float = 0.95,
    seed: int = 0,
    tau_name: str = "tau",
) -> Fit:
    """Maximise the evidence, with the coefficients of any trend integrated out. Collective.

    For a nonlinear model, or errors that are not Gaussian, it is Laplace's approximation of it.

    Args:
        model: A problem, or a function that makes one from the `parameters`, as keywords.
        data: One data set or a list, as for `InverseProblem.condition`.
        tau: The scale of the prior, or "fit".
        n: The precision of the noise, which a field needs. Without it, the noise level is fitted
            unless the sensors have their own sd; "fit" then fits a common factor on those.
            In a list each set has a level of its own, named like `noise_sd_2` by its place. There n
            may have an entry for each set, and one number serves those without an sd.
        parameters: The positive keywords of `model` that are to be fitted, by name.
        level: The probability of the intervals.
        seed: For the probes of a determinant that no factorisation gives.
        tau_name: What τ is called in the results.

    Returns:
        A `Fit`, with the fitted values, their intervals and the posterior.
    """
    parameters, quantile = dict(parameters or {}), quantile_of(level)
    known_tau = None if tau == "fit" else positive(tau, f'{tau_name}, if not "fit",')
    _check(model, parameters, [*parameters, tau_name, noise_name(data)])
    (data, n), keywords, levels = single_if_one(data, n), list(parameters), None

    # Noise levels leave the problem as it is, and a search varies them about one at a time.
    @lru_cache(maxsize=2)
    def model_at(theta: tuple[float, ...]) -> tuple[InverseProblem, SharedSignal]:
        values = {name: math.exp(log) for name, log in zip(keywords, theta, strict=True)}
        problem = model(**values) if callable(model) else model
        return checked_problem(problem).frozen(), SharedSignal()

    def problem_at(theta: tuple[float, ...]) -> InverseProblem:
        return model_at(theta[: len(keywords)])[0]

    def data_at(theta: tuple[float, ...]) -> GivenData:
        values = dict(zip(parameters, np.exp(theta), strict=True))
        return data if levels is None else like(data, levels.data(values))

    first = tuple(np.log([each.start for each in parameters.values()]))
    if isinstance(data, list | tuple) or not problem_at(first).is_gaussian(data):
        levels, known_n = NoiseLevels(problem_at(first), sets_of(data), n), 1.0
        _check(model, parameters, [*parameters, *levels.ranges])
        parameters |= {name: Parameter(*each) for name, each in levels.ranges.items()}
    else:
        known_n = known_precision(data, None if n == "fit" else n, learn=n == "fit")  # type: ignore[arg-type,assignment]
        if known_n is None:
            data = without_ties(problem_at(first), data)
    names = [*parameters, tau_name, "" if levels else noise_name(data)]
    is_fitted = np.array([*[True] * len(parameters), known_tau is None, known_n is None])
    if not is_fitted.any():
        raise InputError('there is nothing to fit: set tau or n to "fit", or give parameters')
    first_noise: list[Array] = []

    def unit_problem_at(theta: tuple[float, ...]) -> UnitProblem:
        problem, shared = model_at(theta[: len(keywords)])
        unit = UnitProblem(problem, data_at(theta), shared if levels and levels.ranges else None)
        if keywords:
            noise = unit.noise_response()
            first_noise[:] = first_noise or [noise]
            _require_same_noise(first_noise[0], noise, unit)
        if unit.count < is_fitted.sum():
            raise InputError(
                f"{is_fitted.sum()} values cannot be fitted to {unit.count} reading(s), "
                "not counting one for each covariate"
            )
        return unit

    logs = np.log([[each.start, each.lower, each.upper] for each in parameters.values()])
    start, limits = logs.reshape(-1, 3)[:, 0], logs.reshape(-1, 3)[:, 1:]

    def method(first: UnitProblem, may_average: bool) -> MarginalLikelihood:
        if not keywords:
            return marginal_likelihood(first, seed)
        # One method must serve every model of the search, not only the first.
        nearby = start + 0.02 * np.ptp(limits, axis=1) * np.where(
            start < limits.mean(axis=1), 1, -1
        )
        other = problem_at(tuple(nearby))
        return marginal_likelihood(
            first,
            seed,
            few_sensors=_FEW_SENSORS_WITH_PARAMETERS[first.space.dimension],
            for_posterior=False,
            powers_vary=_powers(first.equations.forward, first.equations.prior)
            != _powers(other.forward_model, other.prior),
            may_average=may_average,
        )

    def searched(may_average: bool) -> tuple[Diagnostics, Start | None]:
        chosen = partial(method, may_average=may_average)
        settings = chosen, start, limits, known_tau, known_n, task
        search = Search(unit_problem_at, *settings)
        if not levels and (sample := pilot_sample(problem_at(first), data)):
            with contextlib.suppress(InputError):
                search.pilot = Search(lambda x: UnitProblem(problem_at(x), sample), *settings)
        found = Diagnostics(search, names, is_fitted, limits, quantile)
        return found, search.evidence(found.best.theta).start(found.best.log_lam)

    with (
        warnings.catch_warnings(action="ignore", category=ModelWarning),
        progress_bar("evaluations of the evidence") as task,
        reusing_analyses(),
    ):
        try:
            found, mode = searched(may_average=True)
        except AveragingMisleads:
            found, mode = searched(may_average=False)
    for note in found.notes:
        warnings.warn(note, ModelWarning, stacklevel=2)
    best = found.best
    problem = problem_at(best.theta).frozen()
    data = frozen_data(data_at(best.theta), problem)
    data, precision = with_precision(data, known_n or math.exp(best.log_n))
    return Fit(
        found.values,
        found.intervals,
        found.methods,
        level,
        found.log_evidence,
        tuple(found.at_boundary),
        tuple(found.flat),
        found.other_maxima,
        tuple(found.notes),
        found.evaluations,
        problem,
        data,
        precision,
        known_tau or math.exp(best.logs[-2]),
        mode,
    )


def _powers(forward: ForwardModel, prior: GaussianMeasure) -> list[tuple[float, float]]:
    """The exponents in A and in the prior, on which it depends whether they have sparse factors."""
    operators = forward.operator, prior.operator
    return [(each.power, each.outer) for each in operators if isinstance(each, Operator)]


def _require_same_noise(first: Array, other: Array, unit: UnitProblem) -> None:
    """Fields with different noises have no common reference, so their evidences do not compare."""
    comm = unit.space.comm
    if comm.allreduce(first.shape == other.shape, op=MPI.LAND):
        allowed = unit.options.rtol / 10 + 1e-10
        if global_norm(comm, first - other) <= allowed * global_norm(comm, first):
            return
    raise InputError("the covariance of the noise must not depend on the parameters")


def _check(model: ProblemOrFactory, parameters: Mapping[str, Parameter], names: list[str]) -> None:
    if parameters and not callable(model):
        raise InputError("with parameters, the model must be a function that makes a problem")
    for name, parameter in parameters.items():
        if not isinstance(parameter, Parameter):
            raise InputError(f"{name} must be a Parameter(start, lower, upper), not {parameter!r}")
        if names.count(name) > 1:
            raise InputError(f"{name} is fitted in its own right: give the parameter another name")
