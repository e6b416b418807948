"""Which waves the data inform at a given λ, and which of them a discretisation can hold.

A wave with the eigenvalue μ of A0 has the wave number k = √μ / π: on a box, the number of
half-waves in a unit of length.
"""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.long_waves import lowest_eigenvalue

# In units of the domain's longest wave. Below the first no power law has set in.
_LEAST_KNEE, _LARGEST_KNEE = 2.0, 32.0
_SHORTEST_SPAN, _LONGEST_SPAN = 1.75, 4.0
# The finest wave over the knee: what a range is chosen for, and what a fit still accepts.
_AMPLE, _ENOUGH = 4.0, 2.0


def mesh_size(space: FiniteElements) -> float:
    """h: the largest diameter of a cell."""
    cells = np.arange(space.mesh.topology.index_map(space.dimension).size_local, dtype=np.int32)
    diameters = space.mesh.h(space.dimension, cells)
    return space.comm.allreduce(float(diameters.max(initial=0)), op=MPI.MAX)


def finest_wave(space: Discretisation) -> float:
    """The wave number up to which a discretisation has modes in every part and direction."""
    if isinstance(space, SineSpace):
        return float(min(np.divide(space.modes, space.box.sides)))
    assert isinstance(space, FiniteElements)
    return space.degree * math.sqrt(space.dimension) / mesh_size(space)


class Resolution:
    """The *knee* k* is the wave number at which the data and the prior weigh the same."""

    def __init__(self, problem: InverseProblem) -> None:
        self._problem, self.finest = problem, finest_wave(problem.space)
        self.lowest_eigenvalue = lowest_eigenvalue(problem.space)
        square = self.lowest_eigenvalue / problem.space.dispersion[1]
        self.longest = math.sqrt(square / problem.space.dimension) / math.pi
        """The unit of wave numbers for this domain: 1 on a unit box."""

    def lam(self, knees: Array) -> Array:
        """The λ that gives these knees, with q and r replaced by their means."""
        equations, _ = self._problem.equations(n=1.0, tau=1.0)
        return 1 / equations.weight_needed((math.pi * knees) ** 2)

    def knees(self, lam: Array) -> Array:
        """The inverse of `lam`."""
        knees = np.geomspace(1e3 * self.finest, 1e-2 * self.longest, 1000)
        with np.errstate(divide="ignore", over="ignore"):
            weights = np.maximum.accumulate(np.log(self.lam(knees)))
        return np.exp(np.interp(np.log(lam), weights, np.log(knees)))

    def resolves(self, knee: float) -> bool:
        return _ENOUGH * knee <= 1.01 * self.finest

    def is_early(self, knee: float) -> bool:
        """Whether the data inform too few modes for a power law."""
        return 1.01 * knee < _LEAST_KNEE * self.longest

    def knee_range(self, count: int, limit: float = math.inf) -> Array:
        """Knees over which a power law can show: as high as is amply resolved, up to `limit`.

        On a mesh too coarse for any such range, the last of them are not resolved.
        """
        least = _LEAST_KNEE * self.longest
        top = min(self.finest / _AMPLE, _LARGEST_KNEE * self.longest, limit)
        top = max(top, _SHORTEST_SPAN * least)
        return np.geomspace(max(least, top / _LONGEST_SPAN), top, count)
