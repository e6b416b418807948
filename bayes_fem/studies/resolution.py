"""Which modes the data inform at a given λ, and which of them a discretisation resolves.

A mode with the eigenvalue μ of the Laplacian has the *wavenumber* k = √μ / π here: on a box, that
is the number of half-waves in a unit of length. The *crossover* k* is the wavenumber at which the
data and the prior weigh the same.
"""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.laplacian import eigenvalue_at
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.low_modes import lowest_eigenvalue
from bayes_fem.studies.scope import field_equations

# These are multiples of the lowest wavenumber. Below the first, no power law has set in.
_LEAST_CROSSOVER, _LARGEST_CROSSOVER = 2.0, 32.0
# These bound the ratio of the last crossover of a range to its first.
_SHORTEST_SPAN, _LONGEST_SPAN = 1.75, 4.0
# The highest wavenumber is this many times the crossover: in a chosen range, and at least in a fit.
_AMPLE_MARGIN, _LEAST_MARGIN = 4.0, 2.0


def mesh_size(space: FiniteElements) -> float:
    """The largest diameter h of a cell. Collective."""
    cells = np.arange(space.mesh.topology.index_map(space.dimension).size_local, dtype=np.int32)
    diameters = space.mesh.h(space.dimension, cells)
    return space.comm.allreduce(float(diameters.max(initial=0)), op=MPI.MAX)


def highest_wavenumber(space: Discretisation) -> float:
    """The wavenumber up to which a space has modes everywhere and in all directions. Collective."""
    if isinstance(space, SineSpace):
        return float(min(np.divide(space.modes, space.box.sides)))
    assert isinstance(space, FiniteElements)
    return space.degree * math.sqrt(space.dimension) / mesh_size(space)


class Resolution:
    """Relates λ to the crossover wavenumber, for an observed field. Creating it is collective.

    The fields q and r are replaced by their means.

    Args:
        problem: One that the theory covers.

    Attributes:
        lowest: The wavenumber of the first mode, scaled so that it is 1 on a unit box.
        highest: The `highest_wavenumber` of the space.
        lowest_eigenvalue: That of A0.
    """

    def __init__(self, problem: InverseProblem) -> None:
        structure = field_equations(problem, n=1.0, tau=1.0).structure
        assert structure is not None
        self._structure, self.highest = structure, highest_wavenumber(problem.space)
        self.lowest_eigenvalue = lowest_eigenvalue(structure.laplacian)
        square = self.lowest_eigenvalue / structure.laplacian.dispersion[1]
        self.lowest = math.sqrt(square / problem.space.dimension) / math.pi

    def lam(self, crossovers: Array) -> Array:
        """The λ that gives each of these crossovers."""
        return 1 / self._structure.density_needed((math.pi * crossovers) ** 2)

    def crossovers(self, lam: Array) -> Array:
        """The crossover for each λ."""
        table = np.geomspace(1e3 * self.highest, 1e-2 * self.lowest, 1000)
        with np.errstate(divide="ignore", over="ignore"):
            log_lams = np.maximum.accumulate(np.log(self.lam(table)))
        return np.exp(np.interp(np.log(lam), log_lams, np.log(table)))

    def modes_below(self, wavenumber: float) -> float:
        """About how many modes have a lower wavenumber."""
        eigenvalue = eigenvalue_at(self._structure.laplacian, np.array(math.pi * wavenumber) ** 2)
        return float(self._structure.modes_below(eigenvalue))

    def resolves(self, crossover: float) -> bool:
        """Whether the space is fine enough for a fit to use a result with this crossover."""
        return _LEAST_MARGIN * crossover <= 1.01 * self.highest

    def is_preasymptotic(self, crossover: float) -> bool:
        """Whether the data inform too few modes for a power law to hold."""
        return 1.01 * crossover < _LEAST_CROSSOVER * self.lowest

    def crossover_range(self, count: int, limit: float = math.inf) -> Array:
        """`count` crossovers for fitting a power law: as high as is well resolved, up to `limit`.

        On a mesh that is too coarse for any such range, the last of them are not resolved.
        """
        least = _LEAST_CROSSOVER * self.lowest
        top = min(self.highest / _AMPLE_MARGIN, _LARGEST_CROSSOVER * self.lowest, limit)
        top = max(top, _SHORTEST_SPAN * least)
        return np.geomspace(max(least, top / _LONGEST_SPAN), top, count)
