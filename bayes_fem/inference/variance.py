"""The posterior variance at every node, where no sparse factorisation gives it exactly.

Plain sampling needs 1 / (2 rtol²) draws. With q and r replaced by their means, the covariance is
a function of A0, whose diagonal follows exactly from a few scalar factorisations. Samples of that
posterior and of the true one, from the same random numbers, are nearly proportional, so few of
them are needed to find the ratio of the variances.
"""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.inference.blocks import blocks, unit_vectors
from bayes_fem.inference.covariance import Covariance
from bayes_fem.inference.equations import STATE, NormalEquations, Quantity
from bayes_fem.inference.estimate import Estimate
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.responses import Responses
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

# A variance from factors counts as exact if it errs by less than this share.
EXACT_RTOL = 1e-5
_PRIOR_RTOL, _UNRESOLVED = 1e-10, 1e-8
_FIRST_DRAWS = 32


def estimate_variance(
    equations: NormalEquations,
    n: float,
    of: Quantity,
    options: SolverOptions,
    rtol: float,
    seed: int,
) -> Estimate[Array]:
    """Until the standard error of the sd, at every node, is at most rtol times the sd."""
    plain_draws = math.ceil(0.5 / rtol**2)
    space = equations.space_of(of)
    if space.pencil.size <= plain_draws:
        return _from_solves(equations, n, of, options)
    # The solver's error need only be small next to that of sampling.
    loose = SolverOptions(max(options.rtol, rtol / 30), options.method)
    control = _averaged_variance(
        equations, of, min(options.rtol, 1e-6) if equations.is_diagonal else loose.rtol / 10
    )
    if control is not None and equations.is_diagonal:
        estimate = from_factors(control[0] / n, control[1] / n, rtol, space.comm)
        if estimate is not None:
            return estimate
    elif control is not None and space.comm.allreduce(
        (control[1] <= rtol / 10 * control[0]).all(), op=MPI.LAND
    ):
        estimate = _from_ratio(equations, n, of, loose, rtol, seed, control[0] / n)
        if estimate is not None:
            return estimate
    covariance = Covariance(equations, n, loose, plain_draws)
    squares = sum(
        (space.nodal_values(covariance.fluctuations(seed, block).of(of)) ** 2).sum(axis=0)
        for block in blocks(space, 0, plain_draws, "samples")
    )
    variance = np.asarray(squares) / plain_draws
    return Estimate(variance, variance * math.sqrt(2 / plain_draws), False)


def from_factors(
    variance: Array, error: Array, rtol: float, comm: MPI.Comm
) -> Estimate[Array] | None:
    """A variance with a bound on its error: exact, an estimate, or None if it misses rtol."""
    if comm.allreduce((error <= EXACT_RTOL * variance).all(), op=MPI.LAND):
        return Estimate(variance, np.zeros(len(variance)), True)
    # Sampling would do no better where the variance is so far below its largest value.
    floor = _UNRESOLVED * comm.allreduce(variance.max(initial=0), op=MPI.MAX)
    is_useful = comm.allreduce((error <= rtol * variance + floor).all(), op=MPI.LAND)
    return Estimate(variance, error, False) if is_useful else None


def from_prior_kernel(
    equations: NormalEquations, probes: Readings, of: Quantity, options: SolverOptions
) -> tuple[Array, Array] | None:
    """n times the variance at each point, and a bound on its error, without a solve for each.

    It applies if the covariance is a function of A0, less what few sensors explain.
    """
    A, C0, space = equations.A, equations.C0, equations.space
    if equations.is_diagonal:
        found = _averaged_variance(equations, of, options.rtol / 2, probes)
        return found and (probes.gathered(found[0]), probes.gathered(found[1]))
    is_function = C0.variable is None and (of == "u" or not (equations.is_mixed or A.variable))
    # Each sensor costs half as much here as a point costs in a solve of its own.
    is_quicker = LowRankSolver.fits(equations) and 2 * len(probes) > len(equations.sensors or ())
    if not (is_function and is_quicker):
        return None

    def symbol(mu: Array) -> Array:
        return C0.symbol(mu) / equations.lam / (1.0 if of == "u" else A.symbol(mu) ** 2)

    if (found := space.exact_diagonal(symbol, _PRIOR_RTOL, probes)) is None:
        return None
    prior, error = map(probes.gathered, found)
    explained = LowRankSolver(equations, options, solves=0).explained_variances(probes, of)
    return prior - explained, error + _PRIOR_RTOL * prior


def _from_solves(
    equations: NormalEquations, n: float, of: Quantity, options: SolverOptions
) -> Estimate[Array]:
    """By a solve for each node."""
    space = equations.space_of(of)
    size, count = space.pencil.size, len(space.pencil.root_volumes)
    owned = space.comm.scan(count) - count + np.arange(count)
    # The map to the nodal values is symmetric, so it also gives the loads of point values.
    variances = Covariance(equations, n, options.tighter(1e-2), size).variances(
        lambda block: space.nodal_values(unit_vectors(block, owned)), size, of
    )
    return Estimate(variances[owned], np.zeros(count), True)


def _averaged_variance(
    equations: NormalEquations, of: Quantity, rtol: float, probes: Readings | None = None
) -> tuple[Array, Array] | None:
    if equations.sensors is not None:
        return None
    responses = Responses(equations)

    def symbol(mu: Array) -> Array:
        if of == "state":
            return responses(STATE, equations.state_source, mu)
        return responses(equations.u_node, equations.u_source, mu) / -equations.lam

    return equations.space.exact_diagonal(symbol, rtol, probes)


def _from_ratio(
    equations: NormalEquations,
    n: float,
    of: Quantity,
    options: SolverOptions,
    rtol: float,
    seed: int,
    control: Array,
) -> Estimate[Array] | None:
    """None if the two posteriors are so unlike that plain sampling is quicker."""
    space = equations.space
    pair = [
        Covariance(each, n, options, _FIRST_DRAWS) for each in (equations, equations.averaged())
    ]
    products, drawn, wanted = np.zeros((3, len(control))), 0, _FIRST_DRAWS
    while 2 * wanted <= max(0.5 / rtol**2, 2 * _FIRST_DRAWS):
        for block in blocks(space, drawn, wanted, "pairs of samples"):
            true, averaged = (
                space.nodal_values(each.fluctuations(seed, block).of(of)) for each in pair
            )
            products += [
                (a * b).sum(axis=0)
                for a, b in ((true, true), (true, averaged), (averaged, averaged))
            ]
        drawn = wanted
        # Regress one sample on the other: the slope and what is left give an unbiased variance.
        slope = products[1] / products[2]
        left = np.maximum(products[0] - slope * products[1], 0) / (drawn - 1)
        variance = slope**2 * control + left * (1 - control / products[2])
        error = np.sqrt(4 * slope**2 * control**2 * left / products[2] + 2 * left**2 / (drawn - 1))
        excess = space.comm.allreduce((error / (2 * rtol * variance)).max(initial=0), op=MPI.MAX)
        if excess <= 1:
            return Estimate(variance, error, False)
        wanted = math.ceil(1.1 * drawn * excess**2) + 4
    return None
