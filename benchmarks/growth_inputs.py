"""What the problem files and the programs of `growth` share: a plate of 3 × 2, and its readings."""

import numpy as np

from bayes_fem.linalg.matrix import Array

SIDES = np.array([3.0, 2.0, 1.0])
SENSORS = 80
TRUTH = "sin(2*x + y)*cos(x - 2*y)"


def truth(x: Array) -> Array:
    return np.sin(2 * x[0] + x[1]) * np.cos(x[0] - 2 * x[1])


def cells(nodes: float, dimension: int = 2) -> list[int]:
    """The divisions that give the plate, or a block of height 1, about so many nodes."""
    sides = SIDES[:dimension]
    return [max(2, round(n) - 1) for n in sides * (nodes / sides.prod()) ** (1 / dimension)]


def extent(dimension: int = 2) -> list[list[float]]:
    return [[0.0] * dimension, SIDES[:dimension].tolist()]


def places(count: int = SENSORS, dimension: int = 2, seed: int = 17) -> Array:
    """Random points that crowd toward one corner."""
    return np.random.default_rng(seed).beta(1.3, 2, (count, dimension)) * SIDES[:dimension]


def ray_ends(count: int) -> tuple[Array, Array]:
    return places(count), SIDES[:2] - places(count, seed=18)


def series(count: int, times: int) -> tuple[Array, Array]:
    """The places of sensors, and the times at which all are read."""
    return places(count), np.linspace(0, 1, times + 1)[1:]


def noisy(points: Array, kind: str = "gaussian") -> Array:
    """Readings of the truth with errors of 0.1, or counts with an exposure or trials of 5."""
    rng, field = np.random.default_rng(19), truth(points.T)
    if points.shape[1] == 3:
        field = field * np.cos(9 * points[:, 2])
    return {
        "gaussian": field + rng.normal(0, 0.1, len(field)),
        "student": field + 0.1 * rng.standard_t(3, len(field)),
        "poisson": rng.poisson(5 * np.exp(field)),
        "binomial": rng.binomial(5, 1 / (1 + np.exp(-field))),
    }[kind]


def on_globe(points: Array) -> Array:
    """Longitudes and latitudes in the South Pacific, across the date line."""
    return (points * [30, 25] + [140 + 180, -70 + 180]) % 360 - 180
