"""The log determinant for all λ at once, where no factorisation gives it."""

import math
from dataclasses import replace

import numpy as np
from numpy.polynomial import Polynomial
from scipy.integrate import fixed_quad

from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior.determinant import degrees_of_freedom
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.solvers.equations import NormalEquations

_SPACING = 2.5


class ProbedDeterminant:
    """The integral over log λ of the degrees of freedom, which are estimated on a lattice.

    Every estimate uses the same probes, as few as there can be. The result is then smooth in λ and
    in the parameters of the model, and its error is all but the same at neighbouring values.

    Args:
        first_mode: The log λ beyond which the data determine no mode.
    """

    def __init__(
        self, equations: NormalEquations, options: SolverOptions, first_mode: float, seed: int
    ) -> None:
        self._equations, self._options, self._seed = equations, options, seed
        self._top = first_mode + 2 * _SPACING
        self._freedoms: list[Estimate[float]] = []

    def __call__(self, log_lam: float) -> Estimate[float]:
        place = (self._top - log_lam) / _SPACING
        while len(self._freedoms) < max(place + 2, 1):
            self._freedoms.append(self.freedom(self._top - _SPACING * len(self._freedoms)))
        errors = [each.error for each in self._freedoms]
        # The errors at the nodes come from the same probes, so they add up.
        error = _integral(errors, place) if all(errors) else 0.0
        value = _integral([each.value for each in self._freedoms], place)
        return Estimate(value, math.hypot(error, 1e-3 * value), False)

    def freedom(self, log_lam: float) -> Estimate[float]:
        equations = replace(self._equations, lam=math.exp(log_lam))
        return degrees_of_freedom(equations, self._options, 1e-3, math.inf, self._seed)


def _integral(values: list[float], place: float) -> float:
    """Up to a place on the lattice, by cubics in the logarithm. Before it they fall like 1/λ."""
    logs = np.log([values[0] * math.exp(-_SPACING), *values])
    total = values[0] * math.exp(_SPACING * min(place, 0))
    for node in range(math.ceil(place)):
        cubic = Polynomial.fit(np.arange(-1, 3), logs[node : node + 4], 3)
        part = fixed_quad(lambda x, cubic=cubic: np.exp(cubic(x)), 0, min(place - node, 1))[0]
        total += _SPACING * part
    return float(total)
