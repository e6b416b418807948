"""Points that lie far from the sensors, as after a lost digit, swapped axes or a (0, 0)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from bayes_fem.io.files import place
from bayes_fem.io.sources import SkipReason
from bayes_fem.io.tables import PointTable
from bayes_fem.io.tabular.missing import KEEPING_CODES

type Points = NDArray[np.float64]

# A point is stray if it is _FAR times as far from the middle as the next nearer point, and is one
# of a few among many. Networks are often denser in one part, so any other point must be _VERY_FAR
# times as far.
_FAR, _VERY_FAR = 5, 100
_MANY, _FEW_SHARE, _FEWEST = 10, 0.1, 3
_STRAYS_SHOWN = 10


def find_strays(sensors: Points, others: Points | None = None) -> NDArray[np.bool_]:
    """Find the points that a wide gap separates from a cluster of at least half the sensors.

    Args:
        sensors: Coordinates of shape (J, dimension).
        others: Further points to judge, of shape (K, dimension).

    Returns:
        A mask of length J + K, with the sensors first, that is true for the stray points.
    """
    points = sensors if others is None else np.concatenate([sensors, others])
    middle = np.quantile(sensors, 0.5, axis=0, method="lower")
    # Between two clusters of one size, the medians of the axes may be near neither.
    middle = sensors[np.abs(sensors - middle).max(axis=1).argmin()]
    distances = np.linalg.norm(points - middle, axis=1)
    of_sensors, radii = np.sort(distances[: len(sensors)]), np.unique(distances)
    for index in np.flatnonzero(radii[1:] > _FAR * radii[:-1]):
        inner, outer = radii[index : index + 2]
        held = np.searchsorted(of_sensors, inner, side="right")
        places = len(np.unique(of_sensors[:held]))
        are_few = places >= _MANY and len(sensors) - held <= _FEW_SHARE * len(sensors)
        if (
            places >= _FEWEST
            and 2 * held >= len(sensors)
            and (are_few or outer > _VERY_FAR * inner)
        ):
            return distances > inner
    return np.zeros(len(points), dtype=bool)


def screen_strays(sensors: PointTable, *, origin_is_code: bool) -> PointTable:
    """Return the table with a warning that names any sensors far from all the others.

    With `origin_is_code`, a row at (0, 0) among map coordinates is left out: programs write
    that where they have no position.
    """
    is_origin = ~sensors.points.any(axis=1)
    rest = sensors.points[~is_origin]
    if origin_is_code and is_origin.any() and len(rest) >= _FEWEST and rest.shape[1] > 1:
        extent = np.linalg.norm(np.ptp(rest, axis=0))
        if np.linalg.norm(rest, axis=1).min() > _VERY_FAR * extent > 0:
            what = f"the stray position {place(np.zeros(rest.shape[1]))}, far from all the others"
            sensors = sensors.without_rows({SkipReason(what, KEEPING_CODES): is_origin})
    if not (is_stray := find_strays(sensors.chart)).any():
        return sensors
    return sensors.with_caveats(describe_strays(sensors.points, is_stray, sensors.label))


def describe_strays(
    points: Points, is_stray: NDArray[np.bool_], label: Callable[[int], str]
) -> str:
    """Return a message that names the points marked `is_stray`, and says where the rest are.

    `points` has the shape (count, dimension), and `label(i)` names point i.
    """
    strays, rest = np.flatnonzero(is_stray), points[~is_stray]
    named = [f"{label(int(index))} at {place(points[index])}" for index in strays[:_STRAYS_SHOWN]]
    named += [f"{len(strays) - _STRAYS_SHOWN} more"] * (len(strays) > _STRAYS_SHOWN)
    return (
        f"{'; '.join(named)}: far from the other points, which lie between "
        f"{place(rest.min(axis=0))} and {place(rest.max(axis=0))}. "
        "Look for a lost digit, swapped coordinates or other units"
    )
