"""The scaling that gives all fields and equations of a chain the same size."""

import math

import numpy as np

from bayes_fem.solvers.equations import NormalEquations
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
    space, factors = equations.space, equations.penalty
    # Below the spectrum nothing changes, and the fields would only differ more in size.
    offset, slope = space.dispersion
    longest = max((space.pencil.lowest - offset) / slope, space.volume ** (-2 / space.dimension))

    def gains(squares: Array) -> Array:
        return np.array([each.space.eigenvalue_at(squares) + each.minimum for each in factors])

    # In logarithms the penalty is all but a straight line, so a coarse table of it will do.
    logs = np.arange(math.log(longest), 600, 0.25)
    penalties = (
        np.log(gains(np.exp(logs))).sum(axis=0) + np.log([each.scale for each in factors]).sum()
    )
    square = np.exp(np.interp(math.log(density / equations.lam), penalties, logs))
    return space.eigenvalue_at(square), gains(square)
