"""The few numbers at the ends of a column that a wide gap parts from all the others."""

from itertools import product

import numpy as np
from numpy.typing import NDArray

type Numbers = NDArray[np.float64]

_MOST_AT_ONE_END, _FEWEST_INSIDE = 10, 5
# A gap is wide from this many spans of the other numbers. With fewer than _MANY of those, wide gaps
# arise by chance, so the limit grows.
_SPANS, _MANY = 2, 20


def remoteness(numbers: Numbers) -> Numbers:
    """Return how far each of the distinct, sorted `numbers` lies outside the bulk of them.

    The result is 0 in the bulk. Outside, it is the distance to the bulk over the least distance
    that counts as far, and so above 1. That least distance grows with the weight of the bulk's
    tail, so numbers that range over many orders of magnitude are not remote.
    """
    result, count = np.zeros(len(numbers)), len(numbers)
    most = min(_MOST_AT_ONE_END, count // 3)
    for below, above in sorted(product(range(most + 1), repeat=2), key=sum, reverse=True):
        bulk = numbers[below : count - above]
        if len(bulk) < max(_FEWEST_INSIDE, 2 * (below + above)):
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            low = _distances(bulk[::-1], numbers[:below])
            high = _distances(bulk, numbers[count - above :])
        if (low > 1).all() and (high > 1).all():
            result[:below], result[count - above :] = low, high
            break
    return result


def _distances(bulk: Numbers, beyond: Numbers) -> Numbers:
    """How far numbers lie past the last of the ordered `bulk`, in units of a wide gap."""
    if not len(beyond):
        return beyond
    first, middle, quartile, last = (bulk[round(at * (len(bulk) - 1))] for at in (0, 0.5, 0.75, 1))
    tail = (last - middle) / (quartile - middle) / 2
    if 0 <= first < middle:
        # Positive quantities tend to spread by factors.
        tail = max(tail, 2 * last / middle - 2)
    # A negative number is the more suspect in a column that has no others.
    least = np.where((beyond < 0) & (min(first, last) >= 0), 1, max(_SPANS, tail))
    return np.abs((beyond - last) / (last - first)) / least / max(1, _MANY / len(bulk))
