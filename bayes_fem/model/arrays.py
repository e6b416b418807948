"""Users' numbers as arrays, with nothing dropped on the way."""

import numpy as np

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
