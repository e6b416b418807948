"""How the posterior converges as the mesh is refined."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.posterior.estimate import checked_rtol
from bayes_fem.spectral.box import PointFunction
from bayes_fem.studies.distances import finely_interpolated, sobolev_norms
from bayes_fem.studies.hierarchy import RTOL, Hierarchy, Level, Observed, ProblemFactory
from bayes_fem.studies.journal import Journal, no_journal
from bayes_fem.studies.orders import Convergence, Verdict
from bayes_fem.studies.scale import Scale, check_indices
from bayes_fem.studies.scope import prior_covariance, require_sine_basis
from bayes_fem.studies.spectral_reference import SpectralReference
from bayes_fem.studies.trace_refinement import TraceStudy, trace_study
from bayes_fem.studies.transfer import Transfer

logger = logging.getLogger("bayes_fem")

type Reference = Literal["finest", "spectral", "manufactured"] | PointFunction


@dataclass(frozen=True)
class RefinementStudy:
    """The result of `refinement_study`.

    Attributes:
        levels: The problem, data and posterior on each mesh, from coarse to fine.
        sizes: The h of each level.
        l2: The convergence of the mean in L².
        h1: Its convergence in the L² norm of the gradient.
        scale: Its convergence in each X^η. The error is the distance from the L² projection of the
            reference, in the level's own norm.
        trace: The convergence of tr C; None if that was left out.
    """

    levels: list[Level]
    sizes: list[float]
    l2: Convergence
    h1: Convergence
    scale: dict[float, Convergence]
    trace: TraceStudy | None

    def verdict(self, level: int = -1) -> Verdict:
        """Say whether the mesh of a level, by default the finest, is fine enough."""
        if self.trace is None:
            raise InputError("a verdict needs the posterior sd, but the trace was left out")
        sd = math.sqrt(self.trace.reference.value)
        return Verdict.of(level, self.sizes, self.l2, self.trace.convergence, sd)


def refinement_study(
    spaces: Sequence[Space],
    model: ProblemFactory,
    *,
    data: Observed | None = None,
    truth: FieldLike | None = None,
    n: float | None = None,
    tau: float = 1.0,
    reference: Reference = "finest",
    etas: Sequence[float] = (-0.5, 0.25),
    trace_rtol: float | None = 0.01,
    seed: int = 0,
    journal: Journal = no_journal,
) -> RefinementStudy:
    """Measure the errors of the posterior mean and trace on each of the spaces. Collective.

    Args:
        spaces: On ever finer meshes of one domain.
        model: Builds the problem on a space. For the sine basis, q and r must be functions of x.
        data: A function of x, or a Function or `Sensors` on any of the meshes.
        truth: In place of the data, or of the sensors' values: simulate them from this u, with
            the same realisation of the noise on all levels.
        n: The precision of the noise, unless the sensors have their own sd.
        tau: The scale of the prior.
        reference: What the errors are measured from. On a box, "spectral" is the continuum
            posterior, and "manufactured" replaces the data by those with a known, smooth mean.
            A function of x is taken to be the exact mean.
        etas: The norms X^η to measure in, besides L² and H¹.
        trace_rtol: The standard error allowed in a trace that is not computed exactly. None
            leaves out the trace, and with it the verdict.
        seed: For the simulated noise and the probes of the traces.
        journal: Keeps the traces, which take longest, for a run that is resumed.
    """
    if not callable(reference) and reference not in ("finest", "spectral", "manufactured"):
        raise InputError(f"reference must be finest, spectral or manufactured, not {reference!r}")
    check_indices(etas)
    if trace_rtol is not None:
        checked_rtol(trace_rtol)
    has_sensors = isinstance(data, Sensors)
    if reference == "manufactured" and has_sensors:
        raise InputError("a manufactured solution is for field data, not for sensors")
    if reference != "manufactured" and not has_sensors and (data is None) == (truth is None):
        raise InputError("give either the data or a truth to simulate them from")
    hierarchy = Hierarchy(spaces, model)
    if len(etas):
        prior_covariance(hierarchy.problems[0], "the error in X^η, which etas=[] leaves out,")
    sines = None
    if reference in ("spectral", "manufactured"):
        require_sine_basis(hierarchy.problems[-1], spaces[-1])
        sines = SpectralReference(spaces[-1], model, n, tau)
    exact, finest = reference if callable(reference) else None, hierarchy.problems[-1]

    if sines and reference == "manufactured":
        (data, exact), truth = sines.manufactured(), None
    if truth is not None and isinstance(data, Sensors):
        sensors, field = hierarchy.sensors(data)[-1], hierarchy.fields(truth)[-1]
        data, truth = finest.simulate(field, n=n, seed=seed, sensors=sensors), None
    observed: Sequence[Observed]
    if truth is None:
        assert data is not None
        if isinstance(data, Data | list | tuple):
            observed = hierarchy.sensors(data)
        else:
            observed = hierarchy.fields(data)
    elif sines:
        data, series = sines.simulated(truth, seed)
        noise = finely_interpolated(spaces[-1], series, "the noise")
        observed = hierarchy.simulated(truth, hierarchy.states[-1].dual(noise, "the noise"))
    else:
        observed = hierarchy.simulated(truth, hierarchy.noise(n, seed))
    levels = hierarchy.conditioned(observed, n, tau)
    if sines and exact is None:
        assert data is not None
        logger.info("solving in the sine basis")
        exact = sines.mean(data)

    logger.info("measuring the errors")
    l2, h1, *others = _mean_convergence(hierarchy, levels, exact, etas)
    if l2.order is None:
        reason = "the errors are at the solver's accuracy, or the levels too few"
        warnings.warn(f"no order of convergence can be observed: {reason}", ModelWarning, 2)
    if not l2.has_settled:
        reason = "the meshes are too coarse, or the noise that each level adds makes it scatter"
        warnings.warn(f"the order in L2 has not settled: {reason}", ModelWarning, 2)
    trace = None
    if trace_rtol is not None:
        limit = (
            sines.trace(data if isinstance(data, Sensors) else None, trace_rtol) if sines else None
        )
        trace = trace_study(levels, hierarchy.sizes, limit, trace_rtol, seed, journal)
    return RefinementStudy(
        levels, hierarchy.sizes, l2, h1, dict(zip(etas, others, strict=True)), trace
    )


def _mean_convergence(
    hierarchy: Hierarchy,
    levels: Sequence[Level],
    exact: PointFunction | None,
    etas: Sequence[float],
) -> list[Convergence]:
    """The convergence of the mean in L², in H¹ and in each X^η, in that order."""
    spaces = [cast(FiniteElements, level.problem.space) for level in levels]
    scales = [Scale(level.problem, rtol=1e-4, solves=3) for level in levels if len(etas)]
    means, last = [level.posterior.mean for level in levels], len(levels) - 1

    def in_scale(index: int, dual: Array) -> list[float]:
        gap = spaces[index].solve_mass(spaces[index].dual(means[index], "the mean") - dual)
        return [float(scales[index].norms(gap, eta)) for eta in etas]

    def from_level(coarse: int, fine: int) -> list[float]:
        transfer = Transfer(spaces[coarse].V, spaces[fine].V)
        dual = spaces[fine].dual(means[fine], "the mean")
        others = in_scale(coarse, transfer.restrict(spaces[coarse], spaces[fine], dual))
        return sobolev_norms(spaces[fine], transfer(means[coarse]) - means[fine]) + others

    def from_field(index: int, field: PointFunction) -> list[float]:
        space = spaces[index]
        function = finely_interpolated(space, field, "the exact mean")
        others = in_scale(index, space.dual(function, "the exact mean")) if etas else []
        return sobolev_norms(space, function - means[index]) + others

    if exact is None:
        errors = [from_level(index, last) for index in range(last)]
        steps = [from_level(index, index + 1) for index in range(last - 1)] + errors[-1:]
    else:
        errors, steps = [from_field(index, exact) for index in range(last + 1)], None
    sizes_of_mean = sobolev_norms(spaces[0], means[0]) + in_scale(0, 0 * levels[0].mean)
    return [
        Convergence.of(
            hierarchy.sizes,
            [row[norm] for row in errors],
            [10 * RTOL * size] * len(levels),
            None if steps is None else [row[norm] for row in steps],
        )
        for norm, size in enumerate(sizes_of_mean)
    ]
