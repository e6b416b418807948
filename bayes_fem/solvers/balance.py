"""The scaling that gives all fields and equations of the block system the same size."""

import math

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.laplacian import eigenvalue_at
from bayes_fem.solvers.structure import EllipticStructure


class Balance:
    """Scales that make the fields equally large on the waves where data and prior weigh the same.

    Attributes:
        crossover: The eigenvalue of A0 on those waves.
        couplings: The g_k of E_k x_k = g_k x_(k+1): the size of each factor there.
        units: What each field is multiplied by to give its value in the user's units.
        row_scales: What each equation is multiplied by.
        misfit_weight: The weight of the misfit in the last equation.
        mixing: The matrix that divides the equations by their couplings and reverses their order,
            which makes the system symmetric.
    """

    def __init__(self, structure: EllipticStructure) -> None:
        self.crossover, self.couplings = crossover(structure, structure.density)
        scales = [factor.scale for factor in structure.sparse_factors or ()]
        self.units = np.cumprod([1.0, *(self.couplings * scales)])
        self.row_scales = self.couplings / self.units[1:]
        self.misfit_weight = self.row_scales[-1] / structure.lam
        self.mixing = np.diag(1 / self.couplings)[::-1]


def crossover(structure: EllipticStructure, density: float) -> tuple[float, Array]:
    """The eigenvalue of A0 at which the penalty equals a density of data, and each factor there."""
    space, laplacian, factors = structure.space, structure.laplacian, structure.sparse_factors or ()
    # Below the spectrum nothing changes, and the fields would only differ more in size.
    offset, slope = laplacian.dispersion
    longest = max(
        (laplacian.pencil.lowest - offset) / slope, space.volume ** (-2 / space.dimension)
    )

    def sizes(squares: Array) -> Array:
        return np.array([eigenvalue_at(each.laplacian, squares) + each.minimum for each in factors])

    # In logarithms the penalty is all but a straight line, so a coarse table of it will do.
    logs = np.arange(math.log(longest), 600, 0.25)
    scale = np.log([each.scale for each in factors]).sum()
    penalties = np.log(sizes(np.exp(logs))).sum(axis=0) + scale
    square = np.exp(np.interp(math.log(density / structure.lam), penalties, logs))
    return eigenvalue_at(laplacian, square), sizes(square)
