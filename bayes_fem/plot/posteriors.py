"""The figure behind `plot` of every prior and posterior."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.manifolds import globe_of
from bayes_fem.fem.points import are_on
from bayes_fem.model.types import Field
from bayes_fem.parallel import on_root
from bayes_fem.pde.few_values import FewValues
from bayes_fem.plot.annotations import Annotations
from bayes_fem.plot.fields import checked_sensors, draw_views, views_of
from bayes_fem.plot.figures import Picture, Sheet, check_path, save
from bayes_fem.plot.functions import Varying, largest_values, scalar_parts
from bayes_fem.plot.sine_grid import SineGrid, description_of
from bayes_fem.plot.snapshots import MOST_CURVES, views_in_time
from bayes_fem.plot.values import draw_histories, draw_intervals
from bayes_fem.posterior.field_summary import FieldSummary, some_times

type Drawing = Callable[[Sheet], None]

# By dimension, the samples that show a prior.
_PRIOR_SAMPLES = {1: 5, 2: 2, 3: 1}
_MOST_TIMES_IN_MAP = 200


def plot_summaries(summaries: Sequence[FieldSummary], path: str | PathLike[str] | None) -> Picture:
    """Draw some fields below each other, and save the figure if there is a path. Collective."""
    comm = summaries[0].comm
    if path is not None:
        on_root(comm, partial(check_path, path))
    parts = [part for summary in summaries for part in _parts(summary)]
    if summaries[0].request.times is not None and not any(part.varies for part in parts):
        raise InputError("the field does not vary in time, so leave out `times`")
    figure = _figure([drawing for part in parts for drawing in part.drawings()])
    figure.is_copy = comm.rank > 0
    if path is not None:
        on_root(comm, partial(save, figure, path))
    return figure


def _figure(drawings: Sequence[Drawing]) -> Picture:
    sheet = Sheet()
    for draw in drawings:
        draw(sheet)
    return sheet.figure()


def _parts(summary: FieldSummary) -> list["_Part"]:
    centre = summary.field("median" if summary.is_transformed else "mean")
    if isinstance(centre, Mapping):
        return [_Part(summary, key) for key in centre]
    return [
        _Part(summary, key) for key in (range(len(centre)) if type(centre) is tuple else [None])
    ]


class _Part:
    """One part of a joint field, or else the whole field. All its methods are collective."""

    def __init__(self, summary: FieldSummary, key: str | int | None) -> None:
        self._summary, self._key, self._request = summary, key, summary.request
        self._grid = SineGrid(summary.space, False) if description_of(summary.space) else None
        self._centre_name = "median" if summary.is_transformed else "mean"
        centre = self._own(summary.field(self._centre_name))
        self._knots = np.asarray(centre.times) if isinstance(centre, Varying) else None
        self._centre = self._at(centre, None if self._knots is None else self._knots[-1])
        self.mesh: Mesh = self._centre.function_space.mesh
        self.varies = self._knots is not None

    def drawings(self) -> Iterator[Drawing]:
        """What adds its panels to a sheet. The fields are sampled here, and not in those calls."""
        names, values_of = self._numbers()
        dim, times = self.mesh.topology.dim, self._times(are_numbers=bool(names))
        is_curve = bool(names) or (dim == 1 and len(times) <= MOST_CURVES)
        fields = self._fields(is_curve, 1 if is_curve else max(dim, 2))
        frames = {t: {name: self._at(x, t) for name, x in fields.items()} for t in times}
        notes = self._notes(has_sensors=not names)
        if names:
            columns = {
                x: np.array([values_of(each[x]) for each in frames.values()]) for x in fields
            }
            if self._knots is None:
                yield partial(draw_intervals, {k: x[0] for k, x in columns.items()}, names, notes)
            else:
                yield partial(draw_histories, np.array(times), columns, names, notes)
            return
        split = {t: {k: scalar_parts(x) for k, x in each.items()} for t, each in frames.items()}
        for suffix in split[times[0]][next(iter(fields))]:
            own = {t: {k: x[suffix] for k, x in each.items()} for t, each in split.items()}
            if self._knots is None:
                views = views_of(own[None], None, notes.sensors)
            else:
                views = views_in_time(own, None, notes.sensors)  # type: ignore[arg-type]
            labels = {**notes.labels, "u": notes.labels["u"] + suffix}
            yield partial(draw_views, views, replace(notes, labels=labels))

    def _own(self, field: Field) -> Field:
        return field if self._key is None else field[self._key]

    def _at(self, field: Field, time: float | None) -> fem.Function:
        field = field if time is None else field.at(time)
        return self._grid(field) if self._grid else field

    def _times(self, are_numbers: bool) -> list[float | None]:
        if self._knots is None:
            return [None]
        if self._request.times is not None:
            gaps = np.abs(np.subtract.outer(np.asarray(self._request.times), self._knots))
            return list(self._knots[np.unique(gaps.argmin(axis=1))])
        if are_numbers or (self.mesh.topology.dim == 1 and len(self._knots) > MOST_CURVES):
            most = len(self._knots) if are_numbers else _MOST_TIMES_IN_MAP
            return list(some_times(self._knots, most))
        return list(some_times(self._knots))

    def _numbers(self) -> tuple[list[str], Callable[[fem.Function], NDArray]]:
        """For zones and scalars, their names and what reads their values; otherwise no names."""
        V, label = self._centre.function_space, self._label()
        values_of: Callable[[fem.Function], NDArray]
        if few := FewValues.made_on(V):
            if few.zones is not None:
                zones = (np.atleast_1d(each).tolist() for each in few.zones)
                return [f"zone {' + '.join(map(str, each))}" for each in zones], few.values
            count, values_of = few.size, few.values
        else:
            # A results folder holds a scalar as a field of degree 0 that is the same everywhere.
            count, values_of = V.value_size, largest_values
            is_same = not (values_of(self._centre) + largest_values(self._centre, sign=-1)).any()
            if V.ufl_element().degree or self._summary.space is not None or not is_same:
                return [], values_of
        return [f"{label}[{i}]" for i in range(count)] if V.value_shape else [label], values_of

    def _fields(self, is_curve: bool, dim: int) -> dict[str, Field]:
        """The fields to show, under the names that `Annotations` knows."""
        summary, request = self._summary, self._request
        wanted = {"mean": self._centre_name}
        if request.truth is not None:
            wanted["truth"] = "truth"
        if summary.has("lower") and (is_curve or summary.is_transformed):
            wanted |= {"lower": "lower", "upper": "upper"}
        if summary.has("std") and not summary.is_transformed:
            wanted["std"] = "std"
        if request.threshold is not None:
            wanted["exceedance"] = "exceedance"
        count = request.samples
        if count is None:
            count = _PRIOR_SAMPLES[dim] * (summary.kind == "prior" and summary.has("sample"))
        fields = {name: summary.field(statistic) for name, statistic in wanted.items()}
        fields |= {f"sample_{i}": each for i, each in enumerate(summary.samples(count))}
        if summary.kind == "prior" and count and not is_curve and self._knots is None:
            # A map of a prior mean of zero would show nothing.
            is_zero = not self.mesh.comm.allreduce(np.count_nonzero(self._centre.x.array))
            fields = {name: x for name, x in fields.items() if name != "mean" or not is_zero}
        return {name: self._own(each) for name, each in fields.items()}

    def _label(self) -> str:
        summary, given, key = self._summary, self._request.name, self._key
        if isinstance(given, str):
            return given if key is None else f"{given}, {key}"
        role = "u" if summary.is_unknown else "state"
        # A folder's JSON has only text as keys.
        for each in (role,) if key is None else (key, str(key)):
            if each in (given or {}):
                return given[each]  # type: ignore[index]
        of = self._request.of
        own = role if summary.is_unknown or isinstance(of, str) else _name_of(of)
        own = own if key is None else key if isinstance(key, str) else f"{own}[{key}]"
        return f"{summary.transform_name}({own})" if summary.is_transformed else own

    def _notes(self, has_sensors: bool) -> Annotations:
        summary, request = self._summary, self._request
        measure = "prior" if summary.kind == "prior" else "posterior"
        titles = {"mean": f"{measure} {self._centre_name}", "std": f"{measure} sd"}
        titles["sample"] = f"{measure} sample"
        if summary.kind == "laplace":
            at_mode = "posterior mode" if summary.is_unknown else "at the mode"
            titles["mean"] = "median (Laplace)" if summary.is_transformed else at_mode
            titles["std"] = "sd (Laplace)"
        if summary.lacks_trend:
            titles["mean"] += ", without the trend"
            titles["readings"] = "readings less the trend"
        given = request.name if isinstance(request.name, Mapping) else {}
        labels = {axis: given[axis] for axis in "xyzt" if axis in given} | {"u": self._label()}
        points, readings = self._marks() if has_sensors else (None, None)
        is_log = summary.is_transformed
        return Annotations(
            points, readings, labels, titles, summary.level, request.threshold, is_log
        )

    def _marks(self) -> tuple[NDArray | None, NDArray | None]:
        """The sensors to show, and their readings."""
        mesh, given = self.mesh, self._request.sensors
        if not isinstance(given, bool):
            return checked_sensors(mesh, given)
        points, readings = self._summary.sensors, self._summary.readings
        if not given or points is None:
            return None, None
        if mesh.topology.dim < points.shape[1] and not globe_of(mesh):
            # The sensors of a body say little on one of its walls, unless they lie on that.
            if not (is_on := are_on(mesh, points)).any():
                return None, None
            points, readings = points[is_on], None if readings is None else readings[is_on]
        return checked_sensors(mesh, points, readings)


def _name_of(view: object) -> str:
    """What a view says of itself, such as "state at t = 2", if that is short and in words."""
    words = str(view).removeprefix("the part ").removeprefix("the ").strip("'")
    return words if len(words) < 40 and not {*"<("} & {*words} and words[:2] != "a " else "state"
