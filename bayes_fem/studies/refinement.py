"""How the posterior converges as the mesh is refined."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.inference.contraction import trace
from bayes_fem.inference.covariance import Covariance
from bayes_fem.inference.estimate import Estimate
from bayes_fem.inference.traces import USUAL_PROBES
from bayes_fem.linalg.matrix import Array
from bayes_fem.spectral.box import PointFunction
from bayes_fem.studies.distances import FieldOnMesh
from bayes_fem.studies.levels import RTOL, Ladder, Level, Model
from bayes_fem.studies.orders import Convergence, Verdict
from bayes_fem.studies.scale import Scale, inner, with_rtol
from bayes_fem.studies.spectral_reference import SpectralReference

logger = logging.getLogger("bayes_fem")

type Reference = Literal["finest", "spectral", "manufactured"] | PointFunction

_STANDARD_ERRORS = 3.0
_LARGEST_EXACT_TRACE = {1: 1_000_000, 2: 80_000, 3: 6_000}


@dataclass(frozen=True)
class RefinementStudy:
    levels: list[Level]
    sizes: list[float]
    """h on each level."""
    l2: Convergence
    h1: Convergence
    """In the L² norm of the gradient."""
    scale: dict[float, Convergence]
    """In X^η: the distance from the reference's L² projection, in each level's own norm."""
    traces: list[Estimate[float]]
    trace: Convergence
    reference_trace: Estimate[float]

    def verdict(self, level: int = -1) -> Verdict:
        sd = math.sqrt(self.reference_trace.value)
        return Verdict.of(level, self.sizes[level], self.l2, self.trace, sd)


def refinement_study(
    spaces: Sequence[Space],
    model: Model,
    *,
    data: Any = None,
    truth: Any = None,
    n: float | None = None,
    tau: float = 1.0,
    reference: Reference = "finest",
    etas: Sequence[float] = (-0.5, 0.25),
    trace_rtol: float = 0.01,
    seed: int = 0,
) -> RefinementStudy:
    """The errors of the mean and of the trace on each of the spaces. Collective.

    Args:
        spaces: On ever finer meshes of one domain.
        model: Builds the problem on a space. For the sine basis, q and r must be functions of x.
        data: A function of x, or a Function or `Sensors` on any of the meshes.
        truth: In place of the data, or of the sensors' values: simulate them from this u, with
            the same realisation of the noise on all levels.
        reference: What the errors are measured from. On a box, "spectral" is the continuum
            posterior, and "manufactured" replaces the data by those with a known, smooth mean.
            A function of x is taken to be the exact mean.
        etas: The norms X^η to measure in, besides L² and H¹.
        trace_rtol: The standard error allowed in a trace that is not computed exactly.
    """
    if not callable(reference) and reference not in ("finest", "spectral", "manufactured"):
        raise InputError(f"reference must be finest, spectral or manufactured, not {reference!r}")
    if not np.isfinite(etas).all():
        raise InputError(f"each eta must be a finite number: {list(etas)}")
    has_sensors = isinstance(data, Sensors)
    if reference == "manufactured" and has_sensors:
        raise InputError("a manufactured solution is for field data, not for sensors")
    if reference != "manufactured" and not has_sensors and (data is None) == (truth is None):
        raise InputError("give either the data or a truth to simulate them from")
    ladder = Ladder(spaces, model)
    on_sines = reference in ("spectral", "manufactured")
    sines = SpectralReference(spaces[-1], model, n, tau) if on_sines else None
    exact, finest = reference if callable(reference) else None, ladder.problems[-1]

    if sines and reference == "manufactured":
        (data, exact), truth = sines.manufactured(), None
    if truth is not None and has_sensors:
        sensors = ladder.shared(data)[-1]
        data, truth = (
            finest.simulate(ladder.shared(truth)[-1], n=n, seed=seed, sensors=sensors),
            None,
        )
    if truth is None:
        observed = ladder.shared(data)
    elif sines:
        data, noise = sines.simulated(truth, seed)
        observed = ladder.simulated(truth, noise)
    else:
        observed = ladder.simulated(truth, finest.simulate(0.0, n=n, seed=seed))
    levels = ladder.conditioned(observed, n, tau)
    if sines and exact is None:
        logger.info("solving in the sine basis")
        exact = sines.mean(data)

    logger.info("measuring the errors")
    l2, h1, *others = _mean_convergence(ladder, levels, exact, etas)
    if l2.order is None:
        reason = "the errors are at the solver's accuracy, or the levels too few"
        warnings.warn(f"no order of convergence can be observed: {reason}", ModelWarning, 2)
    traces = [_trace(level, trace_rtol, seed) for level in levels]
    limit = sines.trace(data, trace_rtol) if sines else None
    return RefinementStudy(
        levels,
        ladder.sizes,
        l2,
        h1,
        dict(zip(etas, others, strict=True)),
        traces,
        _trace_convergence(ladder.sizes, traces, limit),
        limit or traces[-1],
    )


def _mean_convergence(
    ladder: Ladder, levels: Sequence[Level], exact: PointFunction | None, etas: Sequence[float]
) -> list[Convergence]:
    """In L², in H¹ and in each X^η."""
    scales = [Scale(level.problem, rtol=1e-4, solves=3) for level in levels]
    means, last = [level.mean for level in levels], len(levels) - 1

    def in_scale(index: int, vector: Array) -> list[float]:
        return [float(scales[index].norms(vector, eta)) for eta in etas]

    def plain(index: int, vector: Array) -> list[float]:
        space = ladder.spaces[index]
        images = np.array([vector, scales[index].action(space.laplacian())(vector)])
        return np.sqrt(inner(space, images, vector)).tolist()

    def distances(coarse: int, fine: int, projection: Array) -> list[float]:
        prolonged = means[coarse]
        for transfer in ladder.transfers[coarse:fine]:
            prolonged = transfer.prolong(prolonged)
        return plain(fine, prolonged - means[fine]) + in_scale(coarse, means[coarse] - projection)

    errors, steps = [], None
    if exact is None:
        projections = ladder.projections(means[last])
        errors = [distances(index, last, projections[index]) for index in range(last)]
        steps = [
            distances(index, index + 1, transfer.project(means[index + 1]))
            for index, transfer in enumerate(ladder.transfers[:-1])
        ] + errors[-1:]
    else:
        for index, level in enumerate(levels):
            field = FieldOnMesh(ladder.spaces[index], exact, "the exact mean")
            in_others = in_scale(index, means[index] - field.projection()) if etas else []
            errors.append([*field.distances(level.posterior.mean), *in_others])
    sizes_of_mean = plain(0, means[0]) + in_scale(0, means[0])
    return [
        Convergence.of(
            ladder.sizes,
            [row[norm] for row in errors],
            [10 * RTOL * size] * len(levels),
            steps and [row[norm] for row in steps],
        )
        for norm, size in enumerate(sizes_of_mean)
    ]


def _trace(level: Level, rtol: float, seed: int) -> Estimate[float]:
    """Exact where that is affordable, since sampling errors would hide those of the mesh."""
    posterior, space = level.posterior, level.problem.space
    logger.info("the trace on %s unknowns", f"{space.pencil.size:,}")
    if space.pencil.size <= _LARGEST_EXACT_TRACE[space.dimension] and (
        exact := space.exact_variances(posterior.equations)
    ):
        return Estimate(float(exact.trace / posterior.n), 0.0, True)
    loose = with_rtol(level.problem, 1e-5).options
    return trace(Covariance(posterior.equations, posterior.n, loose, USUAL_PROBES), rtol, seed)


def _trace_convergence(
    sizes: Sequence[float], traces: Sequence[Estimate[float]], limit: Estimate[float] | None
) -> Convergence:
    pairs = [(each, limit) for each in traces] if limit else list(pairwise(traces))
    gaps = [abs(first.value - second.value) for first, second in pairs]
    floors = [
        _STANDARD_ERRORS * math.hypot(first.error, second.error) + 1e-5 * second.value
        for first, second in pairs
    ]
    if limit:
        return Convergence.of(sizes, gaps, floors)
    errors = [abs(each.value - traces[-1].value) for each in traces[:-1]]
    return Convergence.of(sizes, errors, floors, gaps)
