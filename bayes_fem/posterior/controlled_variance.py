"""The posterior variance for an observed field, from samples with a control variate.

With q and r replaced by their means the covariance is a function of A0, whose kernel comes from
scalar factors or from probes. Samples of that posterior and of the true one, from the same random
numbers, are nearly proportional. So few pairs of them are needed to correct the kernel.
"""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.probed_kernel import probed_kernel, probing_is_quicker
from bayes_fem.posterior.probes import smoothed
from bayes_fem.solvers.equations import NormalEquations, Quantity

# A few pairs show a small difference. A regression at each node needs more.
_FEWEST_PAIRS, _REGRESSED_PAIRS = 4, 32
# A kernel to four digits costs about as much as this many real factorisations.
_FACTORISATIONS = 7
# Of pairs and probes, whichever have the easier task get at most this share of the error.
_LESSER_SHARE = 0.6


class _Pairs:
    """Sums over pairs of samples, of the true posterior and of the averaged one. Collective.

    Attributes:
        products: At each node, the sums of true², of true · averaged and of averaged².
    """

    def __init__(self, covariances: list[Covariance], of: Quantity, seed: int) -> None:
        self._covariances, self._of, self._seed = covariances, of, seed
        self._space = covariances[0].equations.space
        self.products, self.count = np.zeros((3, len(self._space.root_volumes))), 0

    def extend_to(self, count: int) -> None:
        """Draw until there are so many pairs."""
        for batch in batches(self._space, self.count, count, "pairs of samples"):
            true, known = (
                self._space.nodal_values(each.fluctuations(self._seed, batch).of(self._of))
                for each in self._covariances
            )
            factors = (true, true), (true, known), (known, known)
            self.products += [(a * b).sum(axis=0) for a, b in factors]
        self.count = count

    def difference(self) -> tuple[Array, Array]:
        """The true variance less the averaged, and a bound on its error as a share of either."""
        true, mixed, known = self.products
        apart, size = smoothed(self._space, np.array([true - 2 * mixed + known, known]))
        return (true - known) / self.count, np.sqrt(8 * np.abs(apart) / size / self.count)

    def regressed(self, control: Estimate[Array]) -> Estimate[Array]:
        """The true variance, given the averaged one."""
        # Regress one sample on the other: the slope and what is left give an unbiased variance.
        (true, mixed, known), spare = self.products, self.count - 1
        slope = mixed / known
        left = np.maximum(true - slope * mixed, 0) / spare
        variance = slope**2 * control.value + left * (1 - control.value / known)
        squares = 4 * slope**2 * control.value**2 * left / known + 2 * left**2 / spare
        return Estimate(variance, np.sqrt(squares + (slope**2 * control.error) ** 2), False)


def controlled_variance(
    equations: NormalEquations,
    n: float,
    of: Quantity,
    options: SolverOptions,
    rtol: float,
    seed: int,
) -> Estimate[Array] | None:
    """The variance at this rank's free nodes, with the sd to a share rtol at each. Collective.

    It is None if there is no control variate, or it is so poor that plain sampling is quicker.
    """
    space, averaged = equations.space, equations.averaged()
    if averaged is None or (structure := averaged.structure) is None or equations.is_diagonal:
        return None

    def symbol(mu: Array) -> Array:
        return structure.inverse_symbol(mu, of_state=of == "state") / n

    def worst(shares: Array) -> float:
        return float(space.comm.allreduce(shares.max(initial=0), op=MPI.MAX))

    def by_factors() -> Estimate[Array] | None:
        kernel = structure.laplacian.kernel_diagonal(symbol, options.with_rtol(options.rtol / 10))
        is_sharp = kernel is not None and worst(kernel[1] - rtol / 10 * kernel[0]) == 0
        return Estimate(kernel[0], 0 * kernel[0], True) if kernel and is_sharp else None

    prefers_probes = space.mass is not None and probing_is_quicker(space, rtol, _FACTORISATIONS)
    control = None if prefers_probes else by_factors()
    if control is None and space.mass is None:
        return None
    solving = options.for_solves(_REGRESSED_PAIRS if control else 2 * _FEWEST_PAIRS)
    pairs = _Pairs([Covariance(each, n, solving) for each in (equations, averaged)], of, seed)
    if control is None:
        pairs.extend_to(_FEWEST_PAIRS)
        needed = math.ceil(pairs.count * (worst(pairs.difference()[1]) / 2 / rtol / 0.5) ** 2)
        if pairs.count < needed < _REGRESSED_PAIRS:
            pairs.extend_to(needed)
        change, shares = pairs.difference()
        is_small = (spent := worst(shares) / 2 / rtol) <= _LESSER_SHARE
        left = math.sqrt(1 - spent**2) if is_small else _LESSER_SHARE
        control = probed_kernel(structure.laplacian, symbol, left * rtol, seed)
        if (control := control or (by_factors() if prefers_probes else None)) is None:
            return None
        if is_small and not control.exact:
            variance = control.value + change
            return Estimate(
                variance, variance * np.hypot(control.error / control.value, shares), False
            )
    wanted = _REGRESSED_PAIRS
    # Past this many pairs, plain samples would be fewer.
    while wanted <= max(0.25 / rtol**2, _REGRESSED_PAIRS):
        pairs.extend_to(wanted)
        found = pairs.regressed(control)
        if (excess := worst(found.error / (2 * rtol * found.value))) <= 1:
            return found
        known = 0.0 if control.exact else _LESSER_SHARE**2
        wanted = math.ceil(1.1 * wanted * (excess**2 - known) / (1 - known)) + 4
    return None
