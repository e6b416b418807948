"""What every reader says about a file that it cannot use."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.formats import split_choice

_LINES_SHOWN = 10


@contextmanager
def reading(path: Path, kind: str, *damage: type[Exception]) -> Iterator[None]:
    """Check that `path` is a file with content, and turn the block's failures into `InputError`s.

    Args:
        path: The file that the block reads.
        kind: What it should be, for the message, such as "a table".
        *damage: The exceptions, besides `OSError`, by which the parser reports a bad file.
    """
    failures: tuple[type[Exception], ...] = (OSError, *damage)
    path = split_choice(path)[0]
    try:
        if not path.exists():
            raise InputError(f"{path}: no such file")
        if not path.is_file():
            raise InputError(f"{path}: not a file")
        if path.stat().st_size == 0:
            raise InputError(f"{path}: the file is empty")
        yield
    except InputError:
        raise
    except failures as error:
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        raise InputError(f"{path}: cannot be read as {kind}: {cause[:200]}") from error


def place(point: Iterable[float]) -> str:
    """Format coordinates for a message, with enough digits for map coordinates."""
    return "(" + ", ".join(f"{coordinate:.10g}" for coordinate in point) + ")"


def listed_lines(lines: Sequence[int] | NDArray) -> str:
    """Format line numbers for a message, as "line 9, 25, 43". A long list is cut short."""
    more = ", ..." if len(lines) > _LINES_SHOWN else ""
    return f"line {', '.join(map(str, lines[:_LINES_SHOWN]))}{more}"


def listed_names(names: Iterable[str]) -> str:
    """Format names for a message, each in quotes and separated by commas."""
    return ", ".join(map(repr, names))


def choose_field(path: Path, name: str | None, nodal: Iterable[str], others: Iterable[str]) -> str:
    """Return the name of the field to read from a file, or raise an `InputError`.

    Args:
        path: The file, for messages.
        name: The field that the user asks for. With None the file must have exactly one.
        nodal: The names of the file's fields at nodes.
        others: The names of its other fields, such as those on cells, which cannot be read.
    """
    names, others = list(dict.fromkeys(nodal)), list(others)
    if name in names or (name is None and len(names) == 1):
        return names[0] if name is None else name
    if name in others or (others and not names):
        raise InputError(
            f"{path}: {name or others[0]!r} is not given at the nodes; convert it to point data"
        )
    if not names:
        raise InputError(f"{path}: the file holds no field")
    problem = "a name must say which field to read" if name is None else f"no field is {name!r}"
    raise InputError(f"{path}: {problem}; it has {listed_names(names)}")
