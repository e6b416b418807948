"""How the posterior converges as the mesh is refined."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.model.data import Data
from bayes_fem.posterior.estimate import checked_rtol
from bayes_fem.posterior.mesh_error import FINE_MEAN, FINE_STD
from bayes_fem.progress import tracked
from bayes_fem.spectral.box import PointFunction
from bayes_fem.studies import level_data
from bayes_fem.studies.hierarchy import Hierarchy, Level, Observed, ProblemFactory
from bayes_fem.studies.journal import Journal, no_journal
from bayes_fem.studies.mean_refinement import Means
from bayes_fem.studies.orders import Convergence, Rates
from bayes_fem.studies.scale import check_indices
from bayes_fem.studies.scope import prior_covariance, require_sine_basis
from bayes_fem.studies.spectral_reference import SpectralReference
from bayes_fem.studies.trace_refinement import TraceStudy, Uncertainties
from bayes_fem.studies.verdict import ErrorShare, Verdict

logger = logging.getLogger("bayes_fem")

type Reference = Literal["finest", "spectral", "manufactured"] | PointFunction


@dataclass(frozen=True)
class LevelReport:
    """What is known of a level as soon as it has been solved.

    Attributes:
        dofs: The number of its nodes.
        h: The size of its mesh.
        changes: The L² distances of its mean and its sd from those of the level before, as shares
            of the posterior sd. None on the first level, or if the trace is left out.
    """

    dofs: int
    h: float
    changes: tuple[float, float] | None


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
        trace: The convergence of tr C and of the sd; None if that was left out.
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
        sd = self.trace.sd
        mean = ErrorShare.of(level, self.sizes, self.l2, sd, FINE_MEAN)
        std = ErrorShare.of(level, self.sizes, self.trace.std, sd, FINE_STD)
        return Verdict(self.sizes[level], sd, mean, std)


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
    trace_rtol: float | None = 0.02,
    seed: int = 0,
    journal: Journal = no_journal,
    on_level: Callable[[LevelReport], None] = lambda _: None,
    further: Callable[[RefinementStudy], Space | None] = lambda _: None,
) -> RefinementStudy:
    """Measure the errors of the posterior mean and sd on each of the spaces. Collective.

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
        journal: Keeps what is found of the variances, for a run that is resumed.
        on_level: Is called as each level ends.
        further: Is called after the last level with the study so far, less its `scale`. If it
            returns a finer space, that becomes the last level.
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
    exact = reference if callable(reference) else None
    if sines and reference == "manufactured":
        (data, exact), truth = sines.manufactured(), None
    if truth is not None and isinstance(data, Sensors):
        data, truth = level_data.simulated_sensors(hierarchy, data, truth, n, seed), None
    if isinstance(data, Data | list | tuple):
        observed = level_data.sensors(hierarchy, data)
    elif truth is None:
        assert data is not None
        observed = level_data.field(hierarchy, data)
    else:
        data, noise = sines.simulated(truth, seed) if sines else (None, None)
        observed = level_data.simulated(hierarchy, truth, n, seed, noise)
    limit = None
    if sines:
        logger.info("solving in the sine basis")
        assert data is not None
        exact = sines.mean(data) if exact is None else exact
        if trace_rtol is not None:
            limit = sines.trace(data if isinstance(data, Sensors) else None, trace_rtol)

    levels: list[Level] = []
    means, (of_mean, of_variance) = Means(hierarchy, exact), _rates(hierarchy)
    variances = None if trace_rtol is None else Uncertainties(hierarchy, trace_rtol, seed, journal)
    while True:
        for index in tracked(range(len(levels), len(hierarchy.spaces)), "meshes"):
            dofs, changes = hierarchy.spaces[index].dofs, None
            logger.info("the level with %s unknowns", f"{dofs:,}")
            levels.append(Level.of(hierarchy.problems[index], observed(index), n, tau))
            means.add(levels[-1])
            if variances:
                variances.add(levels[-1])
            if variances and index:
                sd = variances.sd
                changes = means.steps[-1][0] / sd, variances.sd_steps[-1].value / sd
            on_level(LevelReport(dofs, hierarchy.sizes[index], changes))
        l2, h1 = means.in_sobolev_norms(of_mean)
        trace = variances.study(of_variance, limit) if variances else None
        study = RefinementStudy(list(levels), list(hierarchy.sizes), l2, h1, {}, trace)
        if (space := further(study)) is None:
            _warn_of_orders(l2)
            return replace(study, scale=means.in_scale(etas, of_mean))
        hierarchy.append(space)


def _rates(hierarchy: Hierarchy) -> tuple[Rates, Rates]:
    """What the theory of finite elements says of the orders of the mean in L², and of the sd."""
    space, C0 = hierarchy.spaces[-1], hierarchy.problems[-1].prior.operator
    best = space.degree + 1.0
    # The prior's variance in the modes that a mesh lacks falls like h^(2α − d).
    of_tail = best if C0 is None else -2 * C0.order - space.dimension
    # No corner lowers an order in L² below 1, and the tail's order is approached from below.
    slowest = min(1.0, 0.75 * of_tail)
    return Rates(best, slowest), Rates(min(best, of_tail), slowest, fastest=min(best, of_tail))


def _warn_of_orders(l2: Convergence) -> None:
    count = sum(order is not None for order in l2.orders)
    if count == 0 and sum(error is not None for error in l2.errors) > 1:
        reason = "the errors are at the solver's accuracy"
        warnings.warn(f"no order of convergence can be observed: {reason}", ModelWarning, 3)
    if count > 1 and not l2.has_settled:
        reason = "the meshes are too coarse, or the noise that each level adds makes it scatter"
        warnings.warn(f"the order in L2 has not settled: {reason}", ModelWarning, 3)
