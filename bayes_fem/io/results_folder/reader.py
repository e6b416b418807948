"""Reading the fields, series and samples of a results folder, on any number of ranks."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.fem.matching import require_same_cells
from bayes_fem.io.results_folder.checkpoint import SavedSpace, element_in_words
from bayes_fem.io.results_folder.writer import FIRST_SPACE, PLAIN_SAMPLES, piece

type RowReader = Callable[[int, str], fem.Function]


class OnDisk(Sequence[Any]):
    """A sequence whose items are read only when they are asked for. Indexing is collective."""

    def __init__(self, read: Callable[[int], Any], count: int) -> None:
        self._read, self._numbers = read, range(count)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self._read(number) for number in self._numbers[index]]
        return self._read(self._numbers[index])


class Series(OnDisk):
    """The frames of a time series, which stay on the disk. Indexing is collective.

    Attributes:
        times: The time of each frame.
    """

    def __init__(self, read: Callable[[int], Any], times: Sequence[float]) -> None:
        super().__init__(read, len(times))
        self.times = np.array(times, float)

    def at(self, time: float) -> Any:
        """The frame at one of the `times`. Collective."""
        nearest = int(np.abs(self.times - time).argmin())
        if not abs(self.times[nearest] - time) <= 1e-9 * np.abs(self.times).max():
            raise InputError(
                f"no frame is at t = {time:g}; the nearest is at {self.times[nearest]:g}"
            )
        return self[nearest]


class Reader:
    """The files that a `summary` describes. Creating it and its methods are collective.

    Args:
        spaces: A user's spaces, on whose meshes the fields that were saved on them are put.

    Attributes:
        mesh: That of the first space.
        fields: The steady fields of all spaces, by name.
    """

    def __init__(
        self,
        folder: Path,
        summary: Mapping[str, Any],
        comm: MPI.Comm,
        spaces: Sequence[fem.FunctionSpace] = (),
    ) -> None:
        self._folder, self._summary = folder, summary
        others = summary.get("other_spaces", {})
        elsewhere = {name for entry in others.values() for name in entry["fields"]}
        names = [name for name in summary["fields"] if name not in elsewhere]
        first = {"space": summary["space"], "mesh_of": FIRST_SPACE, "fields": names}
        self._spaces: dict[str, SavedSpace] = {}
        for stem, entry in ({FIRST_SPACE: first} | others).items():
            on = None if entry["mesh_of"] == stem else self._spaces[entry["mesh_of"]].V.mesh
            archives = self._pieces(stem, "npz")
            self._spaces[stem] = SavedSpace(archives, entry["space"], entry["fields"], comm, on)
        taken: list[SavedSpace] = []
        for V in spaces:
            taken += self._move_to(V, taken)
        self.mesh = self._spaces[FIRST_SPACE].V.mesh
        found = {name: x for space in self._spaces.values() for name, x in space.fields().items()}
        self.fields = {name: found[name] for name in summary["fields"]}

    def series(self) -> dict[str, Series]:
        """The time series by name. Each frame is a dict of Functions."""
        found = {}
        for name, entry in self._summary.get("series", {}).items():
            count = len(entry["times"])
            files = [
                (self._rows(stem, file["space"], count * len(file["fields"])), file["fields"])
                for stem, file in entry["files"].items()
            ]
            found[name] = Series(partial(_frame, files), entry["times"])
        return found

    def samples(self, prefix: str) -> OnDisk:
        """The samples, whose names start with `prefix`."""
        count, parts = self._summary.get("samples", 0), {}
        for key, part in self._summary.get("sample_parts", PLAIN_SAMPLES).items():
            rows = self._rows(part["file"], part["space"], count * len(part["times"] or [None]))
            parts[key] = partial(_sample, rows, part["times"], prefix + (key and f"{key}_"))
        if "" in parts:
            return OnDisk(parts[""], count)
        return OnDisk(lambda number: {key: read(number) for key, read in parts.items()}, count)

    def _move_to(self, V: fem.FunctionSpace, taken: Sequence[SavedSpace]) -> list[SavedSpace]:
        """Put all fields of V's mesh on that mesh. Returns the saved spaces that V stands for."""
        # Scalars are saved with degree 0, and mixed fields part by part, so only their mesh counts.
        is_plain = not (V.ufl_element().is_mixed or V.ufl_element().is_real)
        same: list[SavedSpace] = []
        others: list[SavedSpace] = []
        faults = []
        for saved in self._spaces.values():
            is_same = is_plain and element_in_words(saved.V) == element_in_words(V)
            try:
                require_same_cells(saved.V.mesh, V.mesh)
                if saved not in taken and (is_same or saved.V.mesh is not V.mesh):
                    saved.move_to(
                        V if is_same else fem.functionspace(V.mesh, saved.V.ufl_element())
                    )
            except InputError as fault:
                faults.append(str(fault))
            else:
                if saved.V.mesh is V.mesh:
                    (same if is_same else others).append(saved)
        if not same and (is_plain or not others):
            cause = faults[0] if faults else "they were loaded onto another mesh in the same call"
            if others:
                saved_as, given = element_in_words(others[0].V), element_in_words(V)
                cause = f"the saved elements are {saved_as}, and those of the space {given}"
            raise InputError(f"these results do not belong to the space: {cause}")
        return same

    def _rows(self, stem: str, space: str, count: int) -> RowReader:
        return self._spaces[space].rows(self._pieces(stem, "bin"), count)

    def _pieces(self, stem: str, extension: str) -> list[Path]:
        ranks = range(self._summary.get("pieces", self._summary["ranks"]))
        return [self._folder / piece(rank, stem, extension) for rank in ranks]


def _frame(files: Sequence[tuple[RowReader, list[str]]], index: int) -> dict[str, fem.Function]:
    return {
        name: read(index * len(names) + place, name)
        for read, names in files
        for place, name in enumerate(names)
    }


def _sample(read: RowReader, times: list[float] | None, prefix: str, number: int) -> Any:
    name = f"{prefix}sample_{number}"
    if times is None:
        return read(number, name)
    return Series(lambda index: read(number * len(times) + index, name), times)
