"""The scaling that gives all fields and equations of a chain the same size."""

import math

import numpy as np
from scipy.optimize import brentq

from bayes_fem.inference.equations import NormalEquations
from bayes_fem.linalg.matrix import Array


class Balance:
    """Fields have the same size at the wavelength where the data and the prior weigh the same.

    Attributes:
        shift: The eigenvalue of A0 there.
        gains: The g_k of E_k x_k = g_k x_(k+1).
        units: What each field is multiplied by to give the value at its node.
        row_scales: What each equation is multiplied by.
        closing: The weight of the data in the last equation.
        mixing: Divides the equations by their gains and reverses them, which makes them symmetric.
    """

    def __init__(self, equations: NormalEquations) -> None:
        self.shift, self.gains = crossover(equations, equations.density)
        scales = [factor.scale for factor in equations.penalty]
        self.units = np.cumprod([1.0, *(self.gains * scales)])
        self.row_scales = self.gains / self.units[1:]
        self.closing = self.row_scales[-1] / equations.lam
        self.mixing = np.diag(1 / self.gains)[::-1]


def crossover(equations: NormalEquations, density: float) -> tuple[float, Array]:
    """The eigenvalue of A0 at which the penalty equals the data's weight, and the gains there."""
    space = equations.space

    def gains(log_square: float) -> Array:
        square = math.exp(log_square)
        return np.array(
            [each.space.eigenvalue_at(square) + each.minimum for each in equations.penalty]
        )

    def excess(log_square: float) -> float:
        sizes = gains(log_square) * [each.scale for each in equations.penalty]
        return np.log(sizes).sum() + math.log(equations.lam / density)

    # Below the spectrum nothing changes, and the fields would only differ more in size.
    offset, slope = space.dispersion
    longest = max((space.pencil.lowest - offset) / slope, space.volume ** (-2 / space.dimension))
    floor = math.log(longest)
    root = floor if excess(floor) >= 0 else brentq(excess, floor, 600, xtol=1e-6)
    return space.eigenvalue_at(math.exp(root)), gains(root)
