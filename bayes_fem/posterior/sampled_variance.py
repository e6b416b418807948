"""The posterior variance at every node, from samples.

Plain sampling needs 1 / (2 rtol²) draws. For an observed field, the covariance with q and r
replaced by their means is a function of A0, whose kernel is known exactly. Samples of that
posterior and of the true one, from the same random numbers, are nearly proportional. So with the
former as a control variate, few are needed to find the ratio of the variances.
"""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.solvers.equations import NormalEquations, Quantity

_FIRST_DRAWS = 32


def draws_for(rtol: float) -> int:
    """How many independent draws give an sd with the relative standard error rtol."""
    return math.ceil(0.5 / rtol**2)


def sampled_variance(
    equations: NormalEquations,
    n: float,
    of: Quantity,
    options: SolverOptions,
    rtol: float,
    seed: int,
) -> Estimate[Array]:
    """The variance at this rank's free nodes, with the sd to a share rtol at each. Collective."""
    # The solver's error need only be small next to that of sampling.
    loose = options.with_rtol(max(options.rtol, rtol / 30))
    if estimate := _with_control_variate(equations, n, of, loose, rtol, seed):
        return estimate
    space, draws = equations.space_of(of), draws_for(rtol)
    covariance = Covariance(equations, n, loose.for_solves(draws))
    squares = sum(
        (space.nodal_values(covariance.fluctuations(seed, batch).of(of)) ** 2).sum(axis=0)
        for batch in batches(space, 0, draws, "samples")
    )
    variance = np.asarray(squares) / draws
    return Estimate(variance, variance * math.sqrt(2 / draws), False)


def _with_control_variate(
    equations: NormalEquations,
    n: float,
    of: Quantity,
    options: SolverOptions,
    rtol: float,
    seed: int,
) -> Estimate[Array] | None:
    """None if there is no control variate, or it is so poor that plain sampling is quicker."""
    space, averaged = equations.space, equations.averaged()
    if averaged is None or (structure := averaged.structure) is None or equations.is_diagonal:
        return None
    kernel = structure.laplacian.kernel_diagonal(
        lambda mu: structure.inverse_symbol(mu, of_state=of == "state"),
        options.with_rtol(options.rtol / 10),
    )
    if kernel is None or space.comm.allreduce((kernel[1] > rtol / 10 * kernel[0]).any(), MPI.LOR):
        return None
    control = kernel[0] / n
    pair = [Covariance(each, n, options.for_solves(_FIRST_DRAWS)) for each in (equations, averaged)]
    products, drawn, wanted = np.zeros((3, len(control))), 0, _FIRST_DRAWS
    while 2 * wanted <= max(draws_for(rtol), 2 * _FIRST_DRAWS):
        for batch in batches(space, drawn, wanted, "pairs of samples"):
            true, known = (
                space.nodal_values(each.fluctuations(seed, batch).of(of)) for each in pair
            )
            products += [
                (a * b).sum(axis=0) for a, b in ((true, true), (true, known), (known, known))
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
