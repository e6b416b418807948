"""The measured rate of contraction, beside the predicted one."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.fem import fields
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.posterior.contraction import Contraction, contraction
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.traces import FIRST_PROBES
from bayes_fem.progress import tracked
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.distances import finely_interpolated, sobolev_norms
from bayes_fem.studies.journal import Journal, no_journal
from bayes_fem.studies.resolution import Resolution
from bayes_fem.studies.scale import Scale, check_indices
from bayes_fem.studies.scope import field_equations, paper_model
from bayes_fem.studies.slopes import LEAST_POINTS, Slope, decay
from bayes_fem.studies.truth import truth_of_regularity
from bayes_fem.theory import Exponents, GeneralRate, OutsideTheory, Rate

logger = logging.getLogger("bayes_fem")

_NOISE_DRAWS, _LEAST_PROBES = 4, 4
_CHEAP_UNKNOWNS = 10_000
# No part of the contraction is a difference of large terms, so four digits suffice for a slope.
_SOLVER_RTOL = 1e-4
# An error below this share of the truth's norm would be lost in rounding.
_SMALLEST_ERROR = 1e-7
# Interpolating the truth may cause an error of this share of √SPC.
_TRUTH_ERROR_SHARE = 0.5


@dataclass(frozen=True)
class Point:
    """The squared posterior contraction (SPC) at one noise level, for the truth u†.

    Attributes:
        n: The precision of the noise.
        tau: The scale of the prior.
        crossover: The wavenumber k* up to which the data inform u.
        is_resolved: Whether the space resolves the crossover and the truth. Fits use only these.
        bias_squared: ‖E m − u†‖².
        noise_variance: E‖m − E m‖².
        spread: tr C.
        spc: The sum of those three.
        mean_errors: E‖m − u†‖²_η for each η.
    """

    n: float
    tau: float
    crossover: float
    is_resolved: bool
    bias_squared: float
    noise_variance: Estimate[float]
    spread: Estimate[float]
    spc: Estimate[float]
    mean_errors: dict[float, Estimate[float]]


@dataclass(frozen=True)
class Exponent:
    """The exponent of a power law in n.

    Attributes:
        predicted: By the theory; None outside its range.
        fitted: To the resolved points; None if they are too few.
    """

    predicted: float | None
    fitted: Slope | None


@dataclass(frozen=True)
class ContractionStudy:
    """The result of `contraction_study`.

    Attributes:
        points: The results at each noise level, in the order of n.
        exponent: The e in √SPC ≈ n^−e.
        mean_errors: The h in E‖m − u†‖²_η ≈ n^−h, for each η.
        rate: The source of τ(n) and of the predictions.
        truth: The field u† that was used.
    """

    points: list[Point]
    exponent: Exponent
    mean_errors: dict[float, Exponent]
    rate: Rate
    truth: FieldLike


def contraction_study(
    problem: InverseProblem,
    gamma: float,
    *,
    truth: FieldLike | None = None,
    n: int | Sequence[float] = 8,
    rate: Rate | None = None,
    etas: Sequence[float] | None = None,
    rtol: float = 0.05,
    seed: int = 0,
    journal: Journal = no_journal,
) -> ContractionStudy:
    """Measure the contraction over a range of n, with τ(n) from the theory. Collective.

    Args:
        problem: The paper's model, on a `Space` or a `SineSpace`.
        gamma: The regularity of the truth.
        truth: A field in X^γ. By default, `truth_of_regularity`.
        n: The noise levels, or how many of them to choose within what the space resolves.
        rate: By default that of Theorems 2.2 and 2.3; a `DiagonalRate` is the alternative.
        etas: Other norms X^η for the error of the mean. By default the weakest that the theory
            covers and one halfway to the strongest. The error in L² is always given.
        rtol: The standard error allowed in each trace. It hardly affects an exponent, since n
            spans many decades.
        seed: For the built-in truth, the noise and the probes of the traces.
        journal: Keeps each noise level's results, for a run that is resumed.

    Raises:
        OutsideTheory: If the theory does not cover the model, or gives no rate for it.
    """
    positive(gamma, "gamma")
    checked_rtol(rtol)
    problem = problem.frozen()
    alpha = -paper_model(problem, "a study of contraction").C0.order
    exponents, resolution = Exponents.of(problem), Resolution(problem)
    rate = rate or GeneralRate.for_truth(exponents, gamma)
    if etas is None:
        etas = [exponents.weakest_index, (max(exponents.weakest_index, 0) + min(gamma, 1)) / 2]
    check_indices(etas)

    size, truth_error, tau_factor = 1.0, 0.0, 1.0
    # With the built-in truth and τ = n^−p exactly, √SPC falls like this power of the crossover.
    steepness = 2 * alpha * exponents.delta * rate.exponent / rate.lam_exponent
    if truth is None:
        logger.info("making a truth of regularity %g", gamma)
        truth = truth_of_regularity(problem, gamma, seed)
    else:
        size, truth_error = problem.space.norm(truth), _interpolation_error(problem.space, truth)
        if size == 0:
            raise InputError("the truth is zero")
        # A constant factor changes no exponent. This one balances the variance against the bias.
        usual_size = resolution.lowest_eigenvalue ** (-steepness / 2 - alpha * exponents.s0 / 2)
        tau_factor = (size / usual_size) ** rate.lam_exponent
    if isinstance(n, int):
        smallest = max(_SMALLEST_ERROR, truth_error / _TRUTH_ERROR_SHARE / size)
        crossovers = resolution.crossover_range(
            max(n, 0), resolution.lowest * smallest ** (-1 / steepness)
        )
        levels = (resolution.lam(crossovers) * tau_factor**2) ** (-1 / rate.lam_exponent)
        n = [float(f"{level:.2e}") for level in levels]
    if len(set(n)) < max(len(n), LEAST_POINTS) or not all(0 < level < math.inf for level in n):
        raise InputError(f"a fit needs {LEAST_POINTS} or more different, positive values of n")

    scale = Scale(problem, _SOLVER_RTOL, solves=len(n) * (_NOISE_DRAWS + 1))
    options = problem.options.with_rtol(_SOLVER_RTOL)
    white = problem.space.white_noise(seed, Stream.DATA_NOISE, range(_NOISE_DRAWS))

    def measure(level: float) -> Point:
        logger.info("n = %.3g", level)
        tau = tau_factor * rate.tau(level)
        equations = field_equations(problem, level, tau)
        crossover = float(resolution.crossovers(np.array(equations.lam)))
        probes = _first_probes(problem.space, resolution.modes_below(crossover), rtol)
        covariance = Covariance(equations, level, options.for_solves(probes + _NOISE_DRAWS + 1))
        parts = contraction(covariance, truth, rtol, seed, first_probes=probes)
        resolves_truth = truth_error <= _TRUTH_ERROR_SHARE * math.sqrt(parts.total.value)
        return Point(
            level,
            tau,
            crossover,
            resolution.resolves(crossover) and resolves_truth,
            parts.bias_squared,
            parts.noise_variance,
            parts.spread,
            parts.total,
            _mean_errors(covariance, parts, scale, etas, white),
        )

    points = [
        journal(f"n = {level:.12g}", Point, partial(measure, level))
        for level in tracked(sorted(n), "noise levels")
    ]
    _warn_of_range(points, resolution)
    resolved = [point for point in points if point.is_resolved]
    levels = np.array([point.n for point in resolved])
    return ContractionStudy(
        points,
        Exponent(rate.exponent, _fit(levels**2, [point.spc for point in resolved])),
        {
            eta: Exponent(
                _predicted(rate, eta), _fit(levels, [point.mean_errors[eta] for point in resolved])
            )
            for eta in points[0].mean_errors
        },
        rate,
        truth,
    )


def _first_probes(space: Discretisation, informed: float, rtol: float) -> int:
    """How many probes a trace starts with, if the data inform N = `informed` modes.

    One probe has a relative error of about √(2/N). Small spaces get more than that calls for.
    """
    if space.size <= _CHEAP_UNKNOWNS:
        return FIRST_PROBES
    return int(np.clip(2 / (informed * rtol**2), _LEAST_PROBES, FIRST_PROBES))


def _mean_errors(
    covariance: Covariance, parts: Contraction, scale: Scale, etas: Sequence[float], white: Array
) -> dict[float, Estimate[float]]:
    """E‖m − u†‖²_η for each η. The noise's part comes from the same few draws at every n."""
    space, noise = scale.space, parts.noise_variance
    found = {0.0: Estimate(parts.bias_squared + noise.value, noise.error, noise.exact)}
    if others := [eta for eta in etas if eta != 0]:
        draws = covariance.solver.solve(RightHandSide(noise=white / math.sqrt(covariance.n))).u
        bias = space.solve_mass(space.dual(parts.bias, "the bias"))
        for eta in others:
            of_bias, *of_noise = scale.norms(np.vstack([bias, draws]), eta) ** 2
            error = np.std(of_noise, ddof=1) / math.sqrt(len(of_noise))
            found[eta] = Estimate(float(of_bias + np.mean(of_noise)), float(error), False)
    return dict(sorted(found.items()))


def _interpolation_error(space: Discretisation, truth: FieldLike) -> float:
    """The L² distance of a user's truth from its interpolant in the space."""
    if isinstance(space, SineSpace):
        # The last octave of modes is taken as a measure of those beyond it.
        series = space.interpolate(truth, "the truth")
        beyond = series.coefficients.copy()
        beyond[tuple(slice(-(-count // 2)) for count in space.modes)] = 0
        return float(np.linalg.norm(beyond))
    assert isinstance(space, FiniteElements)
    if not fields.is_python_function(truth):
        return 0.0
    return sobolev_norms(
        space, finely_interpolated(space, truth, "the truth") - space.interpolate(truth)
    )[0]


def _fit(x: Array, estimates: Sequence[Estimate[float]]) -> Slope | None:
    values, errors = np.reshape([(each.value, each.error) for each in estimates], (-1, 2)).T
    return decay(x, values, errors)


def _predicted(rate: Rate, eta: float) -> float | None:
    try:
        return rate.mean_error_exponent(eta)
    except OutsideTheory:
        return None


def _warn_of_range(points: Sequence[Point], resolution: Resolution) -> None:
    caveats, left = [], sum(point.is_resolved for point in points)
    if left < len(points):
        outcome = "they are left out of the fit" if left >= LEAST_POINTS else "there is no fit"
        caveats.append(
            f"the mesh or basis is too coarse for {len(points) - left} of the {len(points)} "
            f"noise levels, so {outcome}"
        )
    if resolution.is_preasymptotic(points[0].crossover):
        caveats.append(
            f"at n = {points[0].n:g} the data inform only the lowest modes, where no power law "
            "has set in: the fitted exponent may be off"
        )
    for caveat in caveats:
        warnings.warn(caveat, ModelWarning, stacklevel=3)
