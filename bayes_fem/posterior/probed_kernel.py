"""The variances of a covariance f(A0) at all nodes, from probes, where factors would take too long.

A probe costs far less than a sample of a posterior: its few scalar solves need only two digits, and
are made for many probes at once. The `Bands` of f halve the number of probes or better.
"""

import math
from itertools import count

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.bands import fit_bands
from bayes_fem.linalg.column_solves import ColumnLevels, ColumnSolves
from bayes_fem.linalg.costs import factor_seconds
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.rational import Symbol, sample_points
from bayes_fem.model.laplacian import Laplacian
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.probes import WhiteNoise, in_blocks, mean_squares, probe_signs, smoothed

# The fit and the solves err in the variance by about this share of the error allowed in the sd.
_BIAS = 0.5
# Single precision holds the low modes of a spectrum this wide, and a tolerance this small.
_WIDEST_IN_SINGLE, _FINEST_IN_SINGLE = 1e5, 3e-3
_MOST_TRIALS = 5


def probing_is_quicker(space: Discretisation, rtol: float, factorisations: float) -> bool:
    """Whether `probed_kernel` takes less time than so many scalar factorisations, roughly."""
    probing = (3e-4 + 6e-8 * space.size) / rtol**2
    return probing < factorisations * factor_seconds(space.size, 1, space.dimension)


def probed_kernel(
    laplacian: Laplacian, symbol: Symbol, rtol: float, seed: int
) -> Estimate[Array] | None:
    """The kernel of a positive function of A0 at this rank's free nodes. Collective.

    Its root has a standard error of at most a share rtol at each. The result is None if the space
    is not one of finite elements, the function bends too sharply for a few solves, or rough solves
    are not right at every node.
    """
    space, pencil = laplacian.space, laplacian.pencil
    if not isinstance(pencil, SparsePencil):
        return None
    comm, d, (offset, slope) = space.comm, space.dimension, laplacian.dispersion
    mu = sample_points(pencil.lowest, pencil.highest)
    # By Weyl's law, so many modes lie below each eigenvalue.
    waves = (np.maximum(mu - offset, 0) / slope / (4 * math.pi)) ** (d / 2) / math.gamma(d / 2 + 1)
    counts = np.diff(np.clip(space.volume * waves, 1, space.size), prepend=0)
    values = symbol(mu)
    bands = fit_bands(mu, values / values.max(), counts, 0.75 * rtol) if comm.rank == 0 else None
    if (bands := comm.bcast(bands)) is None:
        return None
    is_mild = mu[-1] < _WIDEST_IN_SINGLE * bands.shift and rtol > _FINEST_IN_SINGLE
    kind = np.float32 if is_mild and bands.power < 3 else np.float64
    levels = ColumnLevels(pencil.grid, kind)
    noise = WhiteNoise(space, levels, -0.5, rtol / 20)
    try:
        solves = {shift: ColumnSolves(levels, shift, shift) for shift in (bands.shift, *bands.tail)}
    except ConvergenceError:
        return None

    def squares_of(signs: NDArray, accuracy: float) -> NDArray:
        def solve(shift: float, vectors: NDArray) -> NDArray:
            return solves[shift](levels.mass @ vectors, accuracy)

        return bands.squares(bands.basis(noise(signs), solve))

    # A solve bounds its error as a whole, which says little of a node where the field is small.
    # So a few probes compare it at every node with a far tighter one.
    trial = in_blocks(probe_signs(space, seed, 0), kind)[0]
    tight = rtol / math.sqrt(mu[-1] / bands.shift)
    fine = squares_of(trial, min(tight, rtol / 10) / 30).sum(axis=1, dtype=float)
    for accuracy in rtol / 2 / 3.0 ** np.arange(_MOST_TRIALS):
        rough = squares_of(trial, accuracy).sum(axis=1, dtype=float)
        changes = smoothed(space, (rough - fine) / (np.abs(rough) + np.abs(fine) + 1e-300))
        if comm.allreduce(2 * np.abs(changes).max(initial=0), op=MPI.MAX) <= rtol / 3:
            break
    else:
        return None
    probes = (each for draw in count() for each in in_blocks(probe_signs(space, seed, draw), kind))
    found = mean_squares(space, (squares_of(x, accuracy) for x in probes), rtol, _BIAS * rtol)
    size = values.max() * levels.unit
    return found and Estimate(size * found.value, size * found.error, False)
