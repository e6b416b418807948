"""Exponents of power laws, from measured points."""

from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.matrix import Array

LEAST_POINTS = 3


@dataclass(frozen=True)
class Slope:
    """A fitted exponent and its uncertainty."""

    value: float
    error: float

    def __str__(self) -> str:
        return f"{self.value:.3f} ± {self.error:.3f}"


def decay(x: Array, values: Array, errors: Array | float = 0.0) -> Slope | None:
    """The a in values ≈ c·x^−a, by least squares on the logarithms; None from too few points.

    Its uncertainty joins the standard errors of the values, the scatter about the line, and the
    change in slope from the first half of the points to the second, which is the sign that the
    power law has not quite set in.
    """
    if len(x) < LEAST_POINTS or not (values > 0).all():
        return None
    logs, heights = np.log(x), -np.log(values)
    (slope, _), covariance = np.polyfit(logs, heights, 1, cov=True)
    halves = slice((len(x) + 1) // 2), slice(len(x) // 2, None)
    first, second = (np.polyfit(logs[half], heights[half], 1)[0] for half in halves)
    centred = logs - logs.mean()
    sampling = np.linalg.norm(centred * errors / values) / (centred @ centred)
    return Slope(
        float(slope), float(np.sqrt(covariance[0, 0] + sampling**2 + (second - first) ** 2))
    )
