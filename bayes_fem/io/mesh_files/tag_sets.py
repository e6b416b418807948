"""Choosing which of a file's whole-valued attributes holds the groups of cells, or of facets."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bayes_fem.errors import InputError

# meshio saves gmsh's numbers of geometric entities under this name, beside the physical groups.
_NOT_GROUPS = "gmsh:geometrical"


@dataclass(frozen=True)
class TagSet:
    """An XDMF attribute with a whole number for each element, which may therefore be tags.

    Attributes:
        name: The attribute's name.
        grid: The index, within the file, of the grid that it belongs to.
        values: One number for each element of that grid.
    """

    name: str
    grid: int
    values: np.ndarray


def choose_tag_set(
    path: Path, sets: Sequence[TagSet], keyword: str, wanted: str | None
) -> tuple[TagSet | None, str | None]:
    """Choose the attribute that holds the groups of cells, or of facets.

    Unless one is `wanted`, the only set is taken. Among several, none is guessed.

    Args:
        path: The file, for messages.
        sets: The candidates, all of one dimension. A repeated name is told apart as "name (2)".
        keyword: The argument through which the user gives `wanted`, for messages.
        wanted: The name that the user gave, if any.

    Returns:
        The chosen set or None, and a message if there are sets but none was chosen, or else None.
    """
    by_name: dict[str, TagSet] = {}
    for position, each in enumerate(sets):
        copy = 1 + sum(other.name == each.name for other in sets[:position])
        by_name[each.name if copy == 1 else f"{each.name} ({copy})"] = each
    listed = ", ".join(map(repr, by_name)) or "none"
    if wanted is not None:
        if wanted not in by_name:
            raise InputError(
                f"{path}: {keyword} = {wanted!r} names no set of whole numbers on the "
                f"{keyword.removesuffix('_tags')}s; the file has {listed}"
            )
        return by_name[wanted], None
    likely = [each for each in sets if each.name != _NOT_GROUPS]
    if len(likely) == 1:
        return likely[0], None
    if not sets:
        return None, None
    return None, f"{path}: say with {keyword} which set of tags holds the groups; it has {listed}"
