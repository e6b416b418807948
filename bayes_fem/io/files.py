"""What every reader says about a file that it cannot use."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from numpy.typing import NDArray

from bayes_fem.errors import InputError

_LINES_SHOWN = 10


@contextmanager
def reading(path: Path, kind: str, *damage: type[Exception]) -> Iterator[None]:
    """Refuse an absent or empty file, and report the `damage` a parser raises as bad input."""
    failures: tuple[type[Exception], ...] = (OSError, *damage)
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
    """Coordinates for a message, with enough digits for a map."""
    return "(" + ", ".join(f"{coordinate:.10g}" for coordinate in point) + ")"


def listed_lines(lines: Sequence[int] | NDArray) -> str:
    """Line numbers for a message, such as "line 9, 25, 43"; only the first few of many."""
    more = ", ..." if len(lines) > _LINES_SHOWN else ""
    return f"line {', '.join(map(str, lines[:_LINES_SHOWN]))}{more}"


def listed_names(names: Iterable[str]) -> str:
    """Headings for a message, each in quotes."""
    return ", ".join(map(repr, names))


def choose_field(path: Path, name: str | None, nodal: Iterable[str], others: Iterable[str]) -> str:
    """The nodal field called `name`, or the only one. `others` lie elsewhere, as on cells."""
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
