"""Longitude and latitude, which must not be taken for lengths."""

from collections.abc import Mapping

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.io.tabular.columns import Column, headings_in
from bayes_fem.io.tabular.delimited import Table
from bayes_fem.io.tabular.headings import words_of

_NAMES = {
    "x": {"lon", "long", "lng", "longitude", "longitud", "londd", "longdd", "xlon", "xlong"},
    "y": {"lat", "latitude", "latitud", "latdd", "xlat", "ylat"},
}
_DEGREES = {"°", "º", "deg", "degree", "degrees", "dd", "decdeg", "wgs"}
_LENGTHS = {"m", "km", "cm", "mm", "ft", "feet", "mi", "meters", "metres", "utm"}
_KILOMETRES_PER_DEGREE = 111.2


def geographic_axes(table: Table) -> dict[str, str]:
    """Map x and y to the headings of longitude and latitude; empty if the table has an x."""
    found = {
        axis: [heading for heading in table.names if names & set(words_of(heading))]
        for axis, names in _NAMES.items()
    }
    if "x" in table or not all(found.values()):
        return {}
    return {axis: headings[0] for axis, headings in found.items()}


def refuse_degrees(
    table: Table, roles: Mapping[str, str], coordinates: Mapping[str, Column]
) -> None:
    """Raise an `InputError` if a coordinate is a column of degrees that was not made a length.

    Args:
        roles: The heading or the expression that each coordinate was read from.
        coordinates: The numbers of x, y and z, as far as there are such.
    """
    for heading in table.names:
        if not _is_in_degrees(table, heading):
            continue
        for axis, numbers in coordinates.items():
            is_source = headings_in(table, roles[axis]) == {heading}
            if roles[axis] == heading or _repeats(table, heading, numbers, shifted=is_source):
                raise InputError(
                    f"{table.path}: {axis} would be {heading!r}, but degrees of longitude and "
                    "latitude are not lengths: a degree east is shorter than a degree north. "
                    f"Project the coordinates{_projection(table)}; "
                    "or set data.plane = true if they are plane"
                )


def _is_in_degrees(table: Table, heading: str) -> bool:
    words = {*words_of(heading), *words_of(table.unit(heading))}
    return bool(words & (_NAMES["x"] | _NAMES["y"] | _DEGREES)) and not words & _LENGTHS


def _repeats(table: Table, heading: str, numbers: Column, shifted: bool) -> bool:
    """Return whether `numbers` equal that column or, if `shifted`, do so up to sign and offset."""
    try:
        degrees = table.column(heading)
    except InputError:
        return False
    is_known = ~np.isnan(degrees + numbers)
    degrees, numbers = degrees[is_known], numbers[is_known]
    if not is_known.any() or not np.ptp(degrees):
        return False
    if not shifted:
        return np.allclose(numbers, degrees, rtol=0, atol=1e-3 * np.ptp(degrees))
    turns = (np.exp(1j * np.radians(numbers + sign * degrees)) for sign in (1, -1))
    return any(np.allclose(each, each[0], rtol=0, atol=1e-12) for each in turns)


def _projection(table: Table) -> str:
    """An example of columns in kilometres, about the table's middle latitude, if it has both."""
    found = [
        next((heading for heading in table.numeric_names if names & set(words_of(heading))), None)
        for names in _NAMES.values()
    ]
    longitude, latitude = found
    if not (longitude and latitude):
        return ""
    shrinkage = np.cos(np.radians(np.nanmedian(table.column(latitude))))
    x, y = (name if name.isidentifier() else f"`{name}`" for name in (longitude, latitude))
    return (
        f', for a small area as in columns = {{x = "{_KILOMETRES_PER_DEGREE * shrinkage:.4g}*{x}", '
        f'y = "{_KILOMETRES_PER_DEGREE}*{y}"}}, and give the range and inline points in km too'
    )
