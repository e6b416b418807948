"""A user's numbers and fields in a few characters, for reprs. Nothing here communicates."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

_MOST_LISTED = 12


def span(numbers: ArrayLike) -> str:
    """The common value of some numbers, or their range, as in "0.02 to 0.1"."""
    array = np.asarray(numbers, float)
    low, high = f"{array.min():.4g}", f"{array.max():.4g}"
    return low if low == high else f"{low} to {high}"


def brief(value: object) -> str:
    """A number, a few numbers or the range of many; for any other field, "a field"."""
    if isinstance(value, Real):
        return f"{float(value):.6g}"
    if not isinstance(value, list | tuple | np.ndarray):
        return "a field"
    if (array := np.asarray(value, object)).ndim == 0:
        return brief(array.item())
    if array.size <= _MOST_LISTED:
        return f"[{', '.join(map(brief, value))}]"
    is_numeric = all(isinstance(x, Real) for x in array.flat[:_MOST_LISTED])
    return f"[{array.size:,} values from {span(np.asarray(value))}]" if is_numeric else "a field"


def keywords(**given: object) -> str:
    """Arguments as in a call, such as "range=0.3, sd=2". Those that are None are left out."""
    shown = (
        (key, x if isinstance(x, str) else brief(x)) for key, x in given.items() if x is not None
    )
    return ", ".join(f"{key}={text}" for key, text in shown)
