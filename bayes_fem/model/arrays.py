"""Users' numbers as arrays, with nothing dropped on the way."""

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array


def real_array(numbers: object, requirement: str) -> Array:
    """A new array of doubles, or an `InputError` that states the requirement.

    A masked entry becomes NaN, for the caller to refuse, rather than the number under the mask.
    """
    try:
        if np.iscomplexobj(numbers):  # type: ignore[arg-type]
            raise TypeError("complex numbers")
        return np.ma.array(numbers, dtype=np.float64, copy=True).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(requirement) from error


def checked_level(level: float) -> float:
    """A user's probability of an interval, refused unless it lies between 0 and 1."""
    if not 0 < level < 1:
        raise InputError(f"the level of an interval must lie between 0 and 1, not {level}")
    return level


def checked_threshold(threshold: ArrayLike) -> Array:
    """A user's threshold, refused unless it is real and finite."""
    if np.iscomplexobj(threshold) or not np.isfinite(threshold).all():
        raise InputError(f"the threshold must be real and finite, not {threshold!r}")
    return np.asarray(threshold, float)
