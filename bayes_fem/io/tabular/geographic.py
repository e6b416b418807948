"""Recognising longitude and latitude in a table, so that they are not taken for lengths."""

import unicodedata
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.globe import off_the_globe
from bayes_fem.io.tabular.columns import Column, Columns, headings_in, spelling
from bayes_fem.io.tabular.delimited import Table
from bayes_fem.io.tabular.headings import words_of
from bayes_fem.io.tabular.languages import ANGLES, ANGLES_OR_SIZES, DEGREES

_LENGTHS = {"m", "km", "cm", "mm", "ft", "feet", "mi", "meters", "metres", "utm"}
_KILOMETRES_PER_DEGREE = 111.2


def geographic_axes(table: Table) -> dict[str, str]:
    """Map x and y to the headings of longitude and latitude; empty if the table has an x."""
    return {} if "x" in table else _named_pair(table)


def are_geographic(numbers: Columns, columns: Mapping[str, str]) -> bool:
    """Whether x and y are both columns of degrees, given the roles that the user sets."""
    table = numbers.table
    named = {"x": "x", "y": "y"} | geographic_axes(table) | dict(columns)
    if not all(headings_in(table, named[axis]) for axis in "xy"):
        return False
    roles = {axis: spelling(table, named[axis]) for axis in "xy"}
    coordinates = {axis: numbers.evaluate(text, kind="coordinate") for axis, text in roles.items()}
    return len(_columns_of_degrees(table, roles, coordinates)) == len(roles)


def on_globe(table: Table, columns: Mapping[str, str]) -> dict[str, str]:
    """The user's roles, with longitude and latitude for x and y even if the table has an x too."""
    return _named_pair(table) | dict(columns)


def require_places(table: Table, roles: Mapping[str, str], places: NDArray[np.float64]) -> None:
    """Raise an `InputError` unless x and y, side by side in `places`, can be on the globe."""
    for axis, other in ("xy", "yx"):
        for heading in headings_in(table, roles[axis]):
            words = _words(heading) | _words(table.unit(heading))
            is_swapped = words & ANGLES[other] or heading == _named_pair(table).get(other)
            if is_swapped or (roles[axis] == heading and words & _LENGTHS):
                raise InputError(
                    f"{table.path}: on the globe x is the longitude and y the latitude, in "
                    f"degrees, but {axis} would be {heading!r}"
                )
    if (bad := off_the_globe(places)).size:
        raise InputError(
            f"{table.path}, line {table.rows[bad[0]]}: {places[bad[0], 0]:.9g} and "
            f"{places[bad[0], 1]:.9g} in {roles['x']!r} and {roles['y']!r} are not a longitude and "
            "a latitude in degrees; if all the tables hold lengths, set data.plane = true"
        )


def refuse_degrees(
    table: Table, roles: Mapping[str, str], coordinates: Mapping[str, Column]
) -> None:
    """Raise an `InputError` if a coordinate is a column of degrees that was not made a length.

    Args:
        roles: The heading or the expression that each coordinate was read from.
        coordinates: The numbers of x, y and z, as far as there are such.
    """
    for axis, heading in _columns_of_degrees(table, roles, coordinates).items():
        raise InputError(
            f"{table.path}: {axis} would be {heading!r}, but degrees of longitude and "
            "latitude are not lengths: a degree east is shorter than a degree north. "
            "The globe takes points with just these two coordinates, in every table. "
            f"Otherwise project them{_projection(table)}; "
            "or set data.plane = true if they are plane"
        )


def _columns_of_degrees(
    table: Table, roles: Mapping[str, str], coordinates: Mapping[str, Column]
) -> dict[str, str]:
    """For each of the coordinates that is in degrees, the heading that shows it."""
    pair, found = _named_pair(table).values(), {}
    for heading in table.names:
        if not _is_in_degrees(table, heading, is_named=heading in pair):
            continue
        for axis, numbers in coordinates.items():
            is_source = headings_in(table, roles[axis]) == {heading}
            if roles[axis] == heading or _repeats(table, heading, numbers, shifted=is_source):
                found[axis] = heading
    return found


def _words(text: str) -> set[str]:
    """The words of a heading or a unit, in lower case and without accents."""
    # An 8-bit encoding loses the second letter of a word such as Länge.
    letters = unicodedata.normalize("NFD", text.replace("\N{REPLACEMENT CHARACTER}", "a"))
    return set(words_of("".join(each for each in letters if not unicodedata.combining(each))))


def _named_pair(table: Table) -> dict[str, str]:
    """Map x and y to the headings of longitude and latitude; empty unless the table has both."""
    for names in (ANGLES, ANGLES_OR_SIZES):
        found = {
            axis: next((heading for heading in table.names if words & _words(heading)), "")
            for axis, words in names.items()
        }
        if all(found.values()) and (names is ANGLES or _could_be_degrees(table, **found)):
            return found
    return {}


def _could_be_degrees(table: Table, x: str, y: str) -> bool:
    """Whether two columns have the range of a region on the globe, and not of a part's sizes."""
    try:
        reader = Columns(table)
        east, north = (np.abs(reader.evaluate(name, kind="coordinate")) for name in (x, y))
    except InputError:
        return False
    if not (is_known := ~np.isnan(east + north)).any():
        return False
    # Positions across a part start near zero, unlike the latitudes of most regions.
    low, high = np.quantile(north[is_known], [0.05, 0.95], method="nearest")
    return bool(np.median(east[is_known]) <= 360 and high / 3 < low and high <= 90)


def _is_in_degrees(table: Table, heading: str, is_named: bool) -> bool:
    words = _words(heading) | _words(table.unit(heading))
    is_angle = is_named or bool(words & (ANGLES["x"] | ANGLES["y"] | DEGREES))
    return is_angle and not words & _LENGTHS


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
    pair = _named_pair(table)
    if not pair or not set(pair.values()) <= set(table.numeric_names):
        return ""
    longitude, latitude = pair.values()
    shrinkage = np.cos(np.radians(np.nanmedian(table.column(latitude))))
    x, y = (name if name.isidentifier() else f"`{name}`" for name in (longitude, latitude))
    return (
        f', for a small area as in columns = {{x = "{_KILOMETRES_PER_DEGREE * shrinkage:.4g}*{x}", '
        f'y = "{_KILOMETRES_PER_DEGREE}*{y}"}}, and give the range and inline points in km too'
    )
