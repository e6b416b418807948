"""Reading a problem file, and saying in one line what is wrong with it."""

import difflib
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_origin

from mpi4py import MPI
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bayes_fem.app.problem_file.grids import WithGrids
from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import NAMED_SETS, UNION_LABELS
from bayes_fem.errors import InputError
from bayes_fem.io.expressions import GRIDS
from bayes_fem.io.grids import Grid, load_grid
from bayes_fem.io.sources import InputRecord
from bayes_fem.io.tabular.delimited import Table, load_table
from bayes_fem.parallel import on_root

_LARGEST_BYTES = 10_000_000
_SHOWN = {
    "named": "NAME",
    "unknowns": "unknowns.NAME",
    "experiments": "experiments.NAME",
    "grids": "grids.NAME",
}
_NAMED = frozenset(_SHOWN)


class _Blamed(InputError):
    """Its message names the file and the key at fault already."""


@dataclass(frozen=True)
class ProblemFile:
    """A problem file that has been read and validated.

    Attributes:
        path: Where the file is.
        problem: Its contents.
        grids: Those of `[grids]`, on every rank.
        sources: How each table or field file that has been read so far was used, by the key or the
            option that names it. It is the same on every rank.
    """

    path: Path
    problem: ProblemSpec
    grids: dict[str, Grid] = field(default_factory=dict, compare=False)
    sources: dict[str, InputRecord] = field(default_factory=dict, compare=False)
    _tables: dict[str, Table] = field(default_factory=dict, compare=False, repr=False)

    def locate(self, name: str) -> Path:
        """Return the path of a file that the problem file names, relative to its own folder."""
        return self.path.parent / name

    def table(self, name: str) -> Table:
        """Return a table that the problem file names. It is parsed once; call this on rank 0."""
        if name not in self._tables:
            self._tables[name] = load_table(
                self.locate(name), self.problem.data.below_limit, self.problem.data.crs
            )
        return self._tables[name]

    def description(self) -> dict[str, Any]:
        """Return the entries "problem" and "problem_file" of summary.json."""
        return {"problem": self.problem.record(), "problem_file": str(self.path.resolve())}

    @contextmanager
    def blaming(self, key: str = "") -> Iterator[None]:
        """Prefix this file's path and `key` to the message of any `InputError` in the block."""
        try:
            yield
        except _Blamed:
            raise
        except InputError as error:
            raise _Blamed(_line(str(self.path), key, str(error))) from error


def read_problem_file(
    path: Path, comm: MPI.Comm, kind: type[ProblemSpec] = ProblemSpec
) -> ProblemFile:
    """Read a TOML file on rank 0, and validate it against the schema `kind`. Collective.

    Raises:
        InputError: On every rank, with one line that names the first faulty key.
    """
    try:
        document = tomllib.loads(on_root(comm, lambda: _text(path)))
        grids = _read_grids(path, document, comm)
        GRIDS.set(grids)
        return ProblemFile(path, kind.model_validate(document), grids)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not a TOML file in UTF-8: {error}") from error
    except ValidationError as error:
        # A misspelt key also counts as a missing one; the misspelling is the cause.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise InputError(_line(str(path), _place(first), _cause(first))) from error


def _read_grids(path: Path, document: dict[str, Any], comm: MPI.Comm) -> dict[str, Grid]:
    if "grids" not in document:
        return {}
    grids = {}
    for name, table in WithGrids.model_validate({"grids": document["grids"]}).grids.items():
        try:
            grid = on_root(comm, partial(load_grid, path.parent / table.file, None, table.missing))
        except InputError as error:
            raise InputError(_line(str(path), f"grids.{name}", str(error))) from error
        grids[name] = replace(grid, interpolation=table.interpolation)
    return grids


def _text(path: Path) -> str:
    if path.stat().st_size > _LARGEST_BYTES:
        raise InputError(f"{path}: a problem file has at most {_LARGEST_BYTES:,} bytes")
    return path.read_text(encoding="utf-8-sig")


def _line(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def _place(fault: ErrorDetails) -> str:
    """Return where a fault is, as "output.points, entry 3", without pydantic's union labels."""
    keys = [step for step in fault["loc"] if isinstance(step, str)]
    entries = [f", entry {step + 1}" for step in fault["loc"] if isinstance(step, int)]
    return ".".join(key for key in keys if key not in UNION_LABELS) + "".join(entries[:1])


def _cause(fault: ErrorDetails) -> str:
    match fault["type"]:
        case "extra_forbidden":
            return _unknown_key(*map(str, fault["loc"]))
        case "missing":
            return "this table is missing"
        case "model_type" if fault["loc"] == ("data",) and isinstance(fault["input"], list):
            return "give each set of data a name, as in [data.wells], in place of [[data]]"
        case "model_type" | "dict_type":
            return f"should be a table, not {fault['input']!r:.60}"
        case "value_error":
            return str(fault["ctx"]["error"])
        case _:
            return f"{fault['msg'].removeprefix('Input ')}, not {fault['input']!r:.60}"


def _unknown_key(*location: str) -> str:
    *parents, key = location
    if key in ("sheet", "sheet_name", "band", "variable"):
        return f'unknown key; write the {key} after the file\'s name, as in "data.xlsx#Wells"'
    tables = dict(_tables(ProblemSpec, ()))
    table = _table_at(parents)
    keys = [name for name, entry in table.model_fields.items() if entry.alias is None]
    homes = [place for place, other in tables.items() if key in other.model_fields]
    # The tables that the user names repeat the keys of others, so they are the last resort.
    homes = [place for place in homes if not _NAMED.intersection(place)] or homes
    if homes and homes[0]:
        named = [".".join(_SHOWN.get(step, step) for step in place) for place in homes]
        return f"unknown key here; {key} belongs in [{'] or ['.join(named)}]"
    if nearest := difflib.get_close_matches(key.lower(), keys, n=1):
        return f"unknown key; did you mean {nearest[0]}?"
    return f"unknown key; the keys here are {', '.join(keys)}"


def _table_at(location: list[str]) -> type[TomlTable]:
    """The class of the table at a location, in which a user's names for tables are passed over."""
    table: type[TomlTable] = ProblemSpec
    steps = iter(location)
    for step in steps:
        key = "named" if step == NAMED_SETS else step
        if get_origin(table.model_fields[key].annotation) is dict:
            next(steps, None)
        table = dict(_tables(table, ()))[key,]
    return table


def _tables(
    table: type[TomlTable], place: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], type[TomlTable]]]:
    yield place, table
    for key, entry in table.model_fields.items():
        for kind in (entry.annotation, *get_args(entry.annotation)):
            if isinstance(kind, type) and issubclass(kind, TomlTable):
                yield from _tables(kind, (*place, key))
