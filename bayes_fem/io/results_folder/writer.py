"""Writing the fields, series and samples of a results folder, each as soon as it arrives."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.io.results_folder import checkpoint, paraview
from bayes_fem.io.results_folder.parts import Splitter
from bayes_fem.parallel import failing_together, on_root
from bayes_fem.plot.functions import Varying

FIRST_SPACE = "fields"
PLAIN_SAMPLES: dict[str, Any] = {"": {"file": "samples", "space": FIRST_SPACE, "times": None}}
"""The `sample_parts` of a summary that has none."""

type Frames = Iterable[tuple[float, Mapping[str, Any]]]
"""Rising times, each with its fields by name."""


def piece(rank: int, stem: str, extension: str) -> str:
    """The path in the folder of one rank's part of the files that are called `stem`."""
    return f"pieces/{rank}.{'' if stem == FIRST_SPACE else stem + '.'}{extension}"


def file_stem(name: str) -> str:
    """A user's name as part of a file's name."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80].strip("_") or "unnamed"


@dataclass
class _Space:
    """A space whose archive has been written, under the name `stem`."""

    V: fem.FunctionSpace
    stem: str

    @cached_property
    def grid(self) -> paraview.Grid:
        return paraview.Grid(self.V)


@dataclass
class _Track:
    """Fields of one space that arrive one by one: the frames of a series, or the samples.

    Attributes:
        names: Those of the fields in each frame.
        times: Those of the frames; None if there is one frame, without a time.
    """

    stem: str
    space: _Space
    names: list[str] = field(default_factory=list)
    times: list[float] | None = None

    def frame(self, index: int) -> str:
        return self.stem if self.times is None else f"{self.stem}.{index:04d}"


class Writer:
    """Writes into an empty folder, and adds what a reader needs to `summary`. All is collective."""

    def __init__(self, folder: Path, summary: dict[str, Any], splitter: Splitter) -> None:
        self._folder, self._summary, self._splitter = folder, summary, splitter
        self._spaces: list[_Space] = []
        self._stems = {FIRST_SPACE}
        for key in ("other_spaces", "series", "sample_parts", "pieces"):
            summary.pop(key, None)
        summary["fields"] = []

    def write_fields(self, functions: Mapping[str, fem.Function]) -> None:
        """Write steady fields, with one set of files for each of their spaces. Call it first."""
        self._summary["fields"] = list(functions)
        for group in _by_space(functions):
            name, first = next(iter(group.items()))
            space = self._new_space(first.function_space, name, group)
            track, comm = _Track(space.stem, space, list(group)), space.V.mesh.comm
            with failing_together(comm):
                space.grid.write(self._folder / piece(comm.rank, space.stem, "vtu"), group)
            self._write_indices(track)

    def write_series(self, name: str, frames: Frames) -> None:
        """Write a series, of which only one frame is held at a time."""
        tracks: list[_Track] = []
        times: list[float] = []
        for time, fields in frames:
            if not np.isfinite(time) or (times and time <= times[-1]):
                raise InputError(f"the times of the series {name!r} must be finite, and rise")
            named = self._splitter.named(fields).items()
            groups = _by_space({key: self._splitter.function(each, key) for key, each in named})
            given = [(list(group), next(iter(group.values())).function_space) for group in groups]
            if not times:
                for names, V in given:
                    stem = self._new_stem(f"{name}_{names[0]}" if tracks else name)
                    tracks.append(_Track(stem, self._space(V, stem), names, times))
            if given != [(track.names, track.space.V) for track in tracks]:
                raise InputError(f"all frames of the series {name!r} need the same fields")
            for track, group in zip(tracks, groups, strict=True):
                self._write_rows(track, len(times), group, is_new=True)
            times.append(float(time))
        if not times:
            raise InputError(f"the series {name!r} has no frame")
        for track in tracks:
            self._write_indices(track)
        files = {each.stem: {"space": each.space.stem, "fields": each.names} for each in tracks}
        self._summary.setdefault("series", {})[name] = {"times": times, "files": files}

    def write_samples(self, samples: Iterable[Any], prefix: str) -> None:
        """Write samples, of which only one is held at a time. `prefix` starts their names."""
        tracks: dict[str, _Track] = {}
        count = 0
        for count, sample in enumerate(samples, 1):
            parts = dict(self._splitter.parts(sample, "a sample"))
            if tracks and parts.keys() != tracks.keys():
                raise InputError("all the samples must have the same parts")
            for key, part in parts.items():
                name = f"{prefix}{key}sample_{count - 1}"
                times = list(map(float, part.times)) if isinstance(part, Varying) else None
                frames = map(part.at, times or ()) if isinstance(part, Varying) else [part]
                for index, frame in enumerate(frames):
                    function = self._splitter.function(frame, "a sample")
                    if key not in tracks:
                        stem = self._new_stem(f"{key}samples")
                        space = self._space(function.function_space, stem)
                        tracks[key] = _Track(stem, space, [], times)
                    if (function.function_space, times) != (tracks[key].space.V, tracks[key].times):
                        raise InputError("all the samples must be in one function space")
                    self._write_rows(tracks[key], index, {name: function}, is_new=count == 1)
                tracks[key].names.append(name)
        for track in tracks.values():
            self._write_indices(track)
        self._summary["samples"] = count
        described = {
            key.removesuffix("_"): {
                "file": each.stem,
                "space": each.space.stem,
                "times": each.times,
            }
            for key, each in tracks.items()
        }
        if described and described != PLAIN_SAMPLES:
            self._summary["sample_parts"] = described

    def _space(self, V: fem.FunctionSpace, name: str) -> _Space:
        known = next((space for space in self._spaces if space.V == V), None)
        return known or self._new_space(V, name, {})

    def _new_space(self, V: fem.FunctionSpace, name: str, fields: Mapping[str, Any]) -> _Space:
        stem = self._new_stem(f"{FIRST_SPACE}_{name}") if self._spaces else FIRST_SPACE
        holder = next((each.stem for each in self._spaces if each.V.mesh is V.mesh), stem)
        description, comm = checkpoint.describe_space(V), V.mesh.comm
        if self._spaces:
            entry = {"space": description, "mesh_of": holder, "fields": list(fields)}
            self._summary.setdefault("other_spaces", {})[stem] = entry
        else:
            self._summary["space"] = description
            self._summary["dofs"] = V.dofmap.index_map.size_global * V.value_size
        with failing_together(comm):
            path = self._folder / piece(comm.rank, stem, "npz")
            path.parent.mkdir(exist_ok=True)
            checkpoint.write_piece(path, V, list(fields.values()), with_mesh=holder == stem)
        self._spaces.append(_Space(V, stem))
        return self._spaces[-1]

    def _new_stem(self, name: str) -> str:
        """A name for files that no others have, also where case is ignored."""
        stem = file_stem(name)
        choices = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        chosen = next(each for each in choices if each.lower() not in self._stems)
        self._stems.add(chosen.lower())
        return chosen

    def _write_rows(
        self, track: _Track, frame: int, fields: Mapping[str, fem.Function], is_new: bool
    ) -> None:
        comm, grid = track.space.V.mesh.comm, track.space.grid
        path = self._folder / piece(comm.rank, track.frame(frame), "vtu")
        with failing_together(comm):
            if is_new:
                grid.write(path, fields)
            for name, function in fields.items():
                if not is_new:
                    grid.append(path, name, function)
                checkpoint.append_row(self._folder / piece(comm.rank, track.stem, "bin"), function)

    def _write_indices(self, track: _Track) -> None:
        comm, folder = track.space.V.mesh.comm, self._folder

        def pieces(index: int) -> list[str]:
            return [piece(rank, track.frame(index), "vtu") for rank in range(comm.size)]

        def write() -> None:
            index_of = track.space.grid.write_index
            if track.times is None:
                index_of(folder / f"{track.stem}.pvtu", pieces(0), track.names)
                return
            frames = [f"pieces/{track.frame(index)}.pvtu" for index in range(len(track.times))]
            for index, frame in enumerate(frames):
                index_of(folder / frame, [Path(each).name for each in pieces(index)], track.names)
            paraview.write_collection(folder / f"{track.stem}.pvd", track.times, frames)

        on_root(comm, write)


def frames_of(fields: Mapping[str, Varying]) -> Frames:
    """The frames of fields that vary in time, at the times of the first."""
    for time in next(iter(fields.values())).times:
        yield time, {name: each.at(time) for name, each in fields.items()}


def _by_space(functions: Mapping[str, fem.Function]) -> Sequence[dict[str, fem.Function]]:
    groups: list[dict[str, fem.Function]] = []
    for name, function in functions.items():
        V = function.function_space
        same = [group for group in groups if next(iter(group.values())).function_space == V]
        if same:
            same[0][name] = function
        else:
            groups.append({name: function})
    return groups
