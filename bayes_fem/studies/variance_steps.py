"""How much the posterior variance changes from one mesh to the next, from a few shared probes.

Let D be the covariance on the fine mesh less that on the coarse one. For white noise w, the field
w(x) · (Dw)(x) has the change in the variance at x as its mean. Since D is small, and is spread over
many modes, a few probes find its trace better than hundreds would find each of the two traces.
"""

import math
from dataclasses import dataclass
from typing import cast

import numpy as np

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.evaluation import Quadrature
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import orthonormal_basis
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.scale import l2_norms
from bayes_fem.studies.transfer import Transfer

# Up to so many unknowns, a sum over a whole basis takes the place of the probes.
_LARGEST_BY_BASIS = {1: 600, 2: 64, 3: 64}
_FEWEST_PROBES, _MOST_PROBES = 4, 128
# Within those limits, the probes hold so many unknowns in all: at first, and at most for the size.
_FIRST_UNKNOWNS, _MOST_UNKNOWNS = 12_000, 200_000
# The standard error that is aimed at: a share of the step, or else a share of the posterior sd.
_RTOL, _ATOL = 0.04, 1e-3
# The size is usually this multiple of the integral, and its square scatters by this share.
_USUAL_SHAPE, _SHAPE_SCATTER = 1.15, 0.2
# The tolerance of the solver is this over the root of the number of unknowns. Its error is nearly
# orthogonal to a probe, and changes a step by about a thousandth.
_SOLVER_RTOL = 0.1


@dataclass(frozen=True)
class VarianceStep:
    """The posterior variance on a mesh less that on the mesh before.

    Attributes:
        integral: Its integral over the domain.
        size: Its L² norm times the root of the volume, which is at least that integral.
        is_nested: Whether coarse functions keep their L² norm on the fine mesh. Only then is the
            integral the change in tr C.
    """

    integral: Estimate[float]
    size: Estimate[float]
    is_nested: bool


def probing_covariance(level: Level) -> Covariance:
    """The covariance of a level, set up for the steps to it and from it. Collective."""
    space = level.problem.space
    is_small = space.size <= _LARGEST_BY_BASIS[space.dimension]
    rtol = 1e-7 if is_small and space.dimension == 1 else _SOLVER_RTOL / math.sqrt(space.size)
    options = level.problem.options.with_rtol(rtol)
    solves = space.size if is_small else 2 * _probes(space.size, _FIRST_UNKNOWNS)
    return Covariance(level.posterior.equations, level.posterior.n, options.for_solves(solves))


def variance_step(
    coarse: Covariance,
    fine: Covariance,
    transfer: Transfer,
    trace: float,
    trace_error: float,
    seed: int,
) -> VarianceStep:
    """Measure the change in the posterior variance between two levels. Collective.

    Args:
        coarse, fine: From `probing_covariance`.
        transfer: From the coarse space to the fine one.
        trace: About tr C, which sets the scale of a change that is too small to matter.
        trace_error: The standard error to aim at in the change of tr C.
        seed: For the probes.
    """
    source, space = (cast(FiniteElements, each.equations.space) for each in (coarse, fine))
    rule = Quadrature(space, space.coefficients.cells(None))
    assert rule.volumes is not None
    weights = np.sqrt(rule.volumes * space.volume)

    def changes(probes: Array) -> tuple[Array, bool]:
        """w · Dw at the points of the rule, weighted so that a Euclidean norm gives the `size`."""
        duals = space.apply_mass(probes)
        before = coarse.respond(transfer.restrict(source, space, duals)).u
        moved = transfer.prolong(source, space, before)
        is_nested = np.allclose(l2_norms(space, moved), l2_norms(source, before), 1e-8, 0)
        found = weights * rule.apply(probes) * rule.apply(fine.respond(duals).u - moved)
        return found, is_nested

    def integrals(fields: Array) -> Array:
        return space.comm.allreduce(fields @ weights) / space.volume

    if space.size <= _LARGEST_BY_BASIS[space.dimension]:
        fields, is_nested = changes(orthonormal_basis(space, range(space.size)))
        total = fields.sum(axis=0)
        values = float(integrals(total)), math.sqrt(space.comm.allreduce(total @ total))
        return VarianceStep(
            Estimate(values[0], 0.0, True), Estimate(values[1], 0.0, True), is_nested
        )

    # Probes that only the integral needs are not kept.
    kept, samples = np.zeros((0, len(weights))), np.zeros(0)
    count, most_kept = (_probes(space.size, each) for each in (_FIRST_UNKNOWNS, _MOST_UNKNOWNS))
    while True:
        for start in range(len(samples), count, most_kept):
            draws = range(start, min(start + most_kept, count))
            fields, is_nested = changes(space.white_noise(seed, Stream.PROBE, draws))
            kept = np.vstack([kept, fields[: most_kept - len(kept)]])
            samples = np.append(samples, integrals(fields))
        integral = Estimate(float(samples.mean()), float(samples.std(ddof=1) / count**0.5), False)
        size = _size(space.comm.allreduce(kept @ kept.T), integral)
        # A change in the variance is twice as large a share as the change in the sd.
        for_size = count * (size.error / max(_RTOL * size.value, 2 * _ATOL * trace)) ** 2
        for_trace = count * (integral.error / trace_error) ** 2 * is_nested
        wanted = max(min(for_size, most_kept), min(for_trace, _MOST_PROBES))
        if wanted <= count:
            return VarianceStep(integral, size, is_nested)
        count = min(math.ceil(1.2 * wanted), 4 * count, _MOST_PROBES)


def _probes(size: int, unknowns: int) -> int:
    return min(max(unknowns // size, _FEWEST_PROBES), _MOST_PROBES)


def _size(products: Array, integral: Estimate[float]) -> Estimate[float]:
    """The norm of the expectation of some random fields, from their inner products and integral.

    The products of different fields are free of the noise's own square, and their error is the
    jackknife's. If D has a low rank that error is large, and the integral is the better guide.
    """
    count, others = len(products), products.sum(axis=1) - products.diagonal()
    square = others.sum() / (count * (count - 1))
    without_each = (others.sum() - 2 * others) / ((count - 1) * (count - 2))
    spread = math.sqrt(count - 1) * float(without_each.std())
    usual = (_USUAL_SHAPE * integral.value) ** 2
    if square < usual + 2 * spread:
        weight = spread**2 / (spread**2 + (_SHAPE_SCATTER * usual) ** 2 or 1)
        square = weight * usual + (1 - weight) * square
        spread = min(spread, _SHAPE_SCATTER * usual)
    norm = math.sqrt(max(square, integral.value**2))
    return Estimate(norm, max(math.sqrt(norm**2 + spread) - norm, integral.error), False)
