"""The anisotropy of a Matérn prior as positive numbers that can be fitted, all 1 if there is none.

Each is a ratio of two ranges. `stretch` is about that along x over that along y, and
`diagonal_stretch` the same for the two diagonals; `range` is then the geometric mean in that plane.
`vertical_stretch` is the range along the last axis over `range`.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np
from scipy.linalg import expm

from bayes_fem.errors import InputError
from bayes_fem.learning.empirical import Parameter
from bayes_fem.linalg.matrix import Array

type FittedAnisotropy = Literal["fit", "fit vertical"]

_LARGEST = {"stretch": 1e3, "diagonal_stretch": 30.0, "vertical_stretch": 1e4}


def stretch_names(kind: str, dimension: int) -> list[str]:
    """The numbers that one kind of fit has."""
    if kind not in ("fit", "fit vertical"):
        raise InputError(f'the anisotropy must be a matrix, "fit" or "fit vertical", not {kind!r}')
    if dimension == 1:
        raise InputError("there is no anisotropy to fit in 1D")
    return ["vertical_stretch"] if kind == "fit vertical" else list(_LARGEST)[:dimension]


def stretch_parameters(kind: str, extents: Array) -> dict[str, Parameter]:
    """Their limits, and a start at which the ranges are in proportion to the data's `extents`."""
    extents = np.where(extents > 0, extents, extents.max() or 1.0)
    limits = {name: _LARGEST[name] for name in stretch_names(kind, len(extents))}
    starts = {"stretch": extents[0] / extents[1], "diagonal_stretch": 1.0}
    starts["vertical_stretch"] = extents[-1] / np.exp(np.log(extents[:-1]).mean())
    return {
        name: Parameter(float(np.clip(starts[name], 2 / most, most / 2)), 1 / most, most)
        for name, most in limits.items()
    }


def anisotropy_of(values: Mapping[str, float], dimension: int) -> Array:
    """The matrix H that `matern` takes, from those of the numbers that are among the `values`."""
    along, across, vertical = np.log([values.get(name, 1.0) for name in _LARGEST])
    logarithm = np.zeros((dimension, dimension))
    logarithm[:2, :2] = [[along, across], [across, -along]]
    logarithm[-1, -1] += 2 * vertical
    matrix = expm(logarithm)
    return (matrix + matrix.T) / 2


def first_anisotropy(kind: str, extents: Array) -> Array:
    """The matrix H at the start of the search."""
    starts = {name: each.start for name, each in stretch_parameters(kind, extents).items()}
    return anisotropy_of(starts, len(extents))
