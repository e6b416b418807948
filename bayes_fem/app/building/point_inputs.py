"""The sensors and the output points of a problem file, which are known before any mesh is."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.app.building.geography import globe_for, is_in_doubt
from bayes_fem.app.building.set_tables import (
    SetRows,
    correlation_at,
    has_experiment_column,
    has_time_column,
    read_set,
    require_after_start,
    trend_of,
)
from bayes_fem.app.building.timeline import Timeline, output_times
from bayes_fem.app.problem_file.keys import DesignSpec
from bayes_fem.app.problem_file.noise import CORRELATION_KEYS
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.globe import Globe, require_degrees
from bayes_fem.io.expressions import Expression
from bayes_fem.io.files import listed_lines
from bayes_fem.io.sources import InputRecord
from bayes_fem.io.tables import PointTable, select_points, select_rays
from bayes_fem.io.tabular.columns import Columns, headings_in, in_coordinates, spelling
from bayes_fem.io.tabular.delimited import Table, load_matrix, load_table
from bayes_fem.io.tabular.roles import dimension_of, further_roles, has_times, ray_dimension
from bayes_fem.model.data import MOST_CORRELATED
from bayes_fem.parallel import on_root


@dataclass(frozen=True)
class TargetPoints:
    """Points at which results are wanted, or at which new sensors could be placed.

    Attributes:
        points: The coordinates, of shape (J, dimension).
        label: Names point i for a message, for example by its file and line.
        covariates: The trend's covariates, of shape (J, terms), or None without a trend.
        measured: Values to compare the predictions with, NaN where one is missing; or None.
        sd: The noise sd of a sensor at each point, if the table of candidates gives it.
        times: The time of each point, or None in a steady problem.
        ends: For candidates that are rays, their two ends in a row. `points` are their middles.
    """

    points: NDArray[np.float64]
    label: Callable[[int], str]
    covariates: NDArray[np.float64] | None = None
    measured: NDArray[np.float64] | None = None
    sd: NDArray[np.float64] | None = None
    times: NDArray[np.float64] | None = None
    ends: NDArray[np.float64] | None = None

    def at_each(self, times: NDArray[np.float64]) -> "TargetPoints":
        """Each of these points at each of some times, point after point."""
        count = len(times)
        points, covariates, sd, ends = (
            None if each is None else np.repeat(each, count, axis=0)
            for each in (self.points, self.covariates, self.sd, self.ends)
        )
        assert points is not None
        every, measured = np.tile(times, len(self.points)), self.measured if count == 1 else None
        return TargetPoints(
            points, lambda index: self.label(index // count), covariates, measured, sd, every, ends
        )


class PointInputs:
    """The sensors and output points of a problem file, which can be read before a mesh exists.

    Each table is read on rank 0 when it is first needed, and then kept on every rank. The
    constructor, the methods and the first use of each property are collective.

    Args:
        file: The problem file.
        comm: The ranks of the job.
        dimension: The number of coordinates. By default the sensor file's columns decide it.
        globe: That of a given mesh. By default the tables decide it.

    Attributes:
        globe: The globe, if points are longitudes and latitudes on it, and otherwise None.
    """

    def __init__(
        self,
        file: ProblemFile,
        comm: MPI.Comm,
        dimension: int | None = None,
        globe: Globe | None = None,
    ) -> None:
        self._file, self.comm, self._problem = file, comm, file.problem
        self._rows: dict[str, SetRows] = {}
        if globe or file.problem.data.globe:
            dimension = 2
        elif dimension is None:
            with file.blaming(file.problem.data.key_of(self._located[0])):
                dimension = on_root(comm, self._dimension_of_data)
        self.dimension, self.globe = dimension, globe
        if dimension == 2 and not globe:
            self.globe = on_root(comm, lambda: globe_for(file))

    def read(self) -> None:
        """Read the sensors and the output points now, so that faults in them show early."""
        _ = self.reading_times, self.targets
        if self.globe and on_root(self.comm, lambda: is_in_doubt(self._file)):
            warnings.warn(
                "x and y are longitude and latitude, so the problem is solved on the globe and the "
                "range is in km; set data.globe = true to say so, or data.plane = true for degrees",
                ModelWarning,
                stacklevel=1,
            )

    def rows_of(self, name: str) -> SetRows:
        """The rows of a set's table that are complete, with each copied row once."""
        if name not in self._rows:
            with self._file.blaming(key := self._problem.data.key_of(name)):
                found = on_root(
                    self.comm, lambda: read_set(self._file, name, self.dimension, self.globe)
                )
            self._rows[name] = found
            self._recorded(key, found.table)
        return self._rows[name]

    @property
    def sensors(self) -> PointTable:
        """The rows of `data.sensors`."""
        return self.rows_of("sensors").table

    @cached_property
    def sites(self) -> PointTable | None:
        """The places of all sensors and the ends of all rays; None if there are none.

        Only the steady readings of a single table of sensors come with their values.
        """
        tables = [self.rows_of(name).table for name in self._located]
        if not tables or self._problem.is_plain:
            return next(iter(tables), None)
        points = np.vstack([each.points.reshape(-1, self.dimension) for each in tables])
        labels = [
            (each, i)
            for each in tables
            for i in range(len(each.points))
            for _ in range(each.points.shape[1] // self.dimension)
        ]
        firsts = np.sort(np.unique(points, return_index=True, axis=0)[1])
        return _Sites(
            points[firsts],
            None,
            None,
            None,
            tables[0].table,
            tables[0].source,
            globe=self.globe,
            origins=[labels[i] for i in firsts],
        )

    def correlation_of(self, name: str) -> NDArray[np.float64] | None:
        """The correlation of the errors in a set's table, or None if they are independent."""
        own, table = self._problem.data.sets[name], self.rows_of(name).table
        errors, place = (
            (own, f"data.{name}")
            if own.given(*CORRELATION_KEYS)
            else (self._problem.noise, "noise")
        )
        if not (keys := errors.given(*CORRELATION_KEYS)):
            return None
        with self._file.blaming(key := f"{place}.{keys[0]}"):
            if len(table.points) > MOST_CORRELATED:
                raise InputError(f"at most {MOST_CORRELATED:,} sensors can have correlated errors")
            if errors.correlation_length:
                return correlation_at(table, errors.correlation_length)
            lines = np.union1d(table.rows, table.skipped)
            path = self._file.locate(errors.correlation_matrix or "")
            kept = np.isin(lines, table.rows)
            matrix = on_root(self.comm, lambda: load_matrix(path, len(lines)))
            matrix, names = matrix[np.ix_(kept, kept)], table.experiments
            if names is not None and matrix[names[:, None] != names].any():
                raise InputError("the errors of different experiments must be independent")
        self._file.sources[key] = InputRecord(path, len(table.rows))
        return matrix

    @cached_property
    def reading_times(self) -> NDArray[np.float64]:
        """The distinct times of all the data, in rising order."""
        found: list[Any] = [[]]
        for name, keys in self._problem.data.sets.items():
            times = (
                self.rows_of(name).table.times
                if keys.file_name and keys.kind != "field"
                else keys.time
            )
            found += [] if times is None else [np.ravel(times)]
        return np.unique(np.concatenate(found))

    @cached_property
    def times(self) -> NDArray[np.float64]:
        """The rising times at which fields are reported; none in a steady problem."""
        with self._file.blaming("output.times"):
            return output_times(
                self._problem, self.reading_times if self._problem.is_timed else np.zeros(0)
            )

    @cached_property
    def timeline(self) -> Timeline | None:
        """The times that the model has to cover, or None if it is steady."""
        problem = self._problem
        if not problem.is_timed:
            return None
        asked = [each.time for each in problem.output.functionals.values() if each.time is not None]
        at_points = np.zeros(0) if self.targets.times is None else self.targets.times
        used = np.unique(np.concatenate([self.reading_times, self.times, asked, at_points]))
        return Timeline(self.reading_times, used)

    @cached_property
    def targets(self) -> TargetPoints:
        """The points of `output.points`, of which there may be none."""
        output, dim = self._problem.output, self.dimension
        with self._file.blaming("output.points"):
            if isinstance(output.points, str):
                path = self._file.locate(output.points)
                return self._targets_in("output.points", path, output.columns.named)
            is_timed = self._problem.is_timed and any(len(x) == dim + 1 for x in output.points[:1])
            for entry, point in enumerate(output.points, 1):
                if len(point) != dim + is_timed:
                    raise InputError(
                        f"entry {entry} should be a list of {dim} coordinate(s)"
                        f"{' and a time' * is_timed}: {point}"
                    )
            rows = np.array(output.points, dtype=float).reshape(-1, dim + is_timed)
            if self.globe:
                require_degrees(rows[:, :dim])
            times = rows[:, dim] if is_timed else None
            return self.targets_at(rows[:, :dim], lambda i: f"entry {i + 1}", times)

    def candidates(self, path: Path) -> TargetPoints:
        """Read a table of possible new sensors or rays, with their noise sd if it has one."""
        if not on_root(self.comm, lambda: "x1" in load_table(path)):
            return self._targets_in("candidates", path, {}, errors=True)

        def read() -> PointTable:
            table, data = load_table(path), self._problem.data
            options: dict[str, Any] = {
                "missing": data.missing,
                "plane": data.plane,
                "globe": self.globe,
            }
            timed = self._problem.is_timed and has_times(table, {})
            return select_rays(
                table, self.dimension, values=False, errors=True, timed=timed, **options
            ).without_text()

        rays = self._recorded("candidates", on_root(self.comm, read))
        middles = np.mean(np.hsplit(rays.points, 2), axis=0)
        return self._in_time(
            TargetPoints(middles, rays.label, sd=rays.sd, times=rays.times, ends=rays.points)
        )

    def targets_at(
        self,
        points: NDArray[np.float64],
        label: Callable[[int], str],
        times: NDArray[np.float64] | None = None,
    ) -> TargetPoints:
        """Attach times and the trend's covariates to points of shape (J, dimension).

        `label` names point i in messages. Without `times`, a problem in time takes its usual ones.

        Raises:
            InputError: If the trend is not a finite function of the coordinates there.
        """
        found = self._in_time(TargetPoints(points, label, times=times))
        if not (self._problem.prior.trend and len(points)):
            return found
        if self.trend_terms is None:
            raise InputError(
                "the trend needs more than coordinates, so give a file with its columns"
            )
        covariates = self._trend_at(self.trend_terms, found.points, found.times)
        if (bad := np.flatnonzero(~np.isfinite(covariates).all(axis=1))).size:
            raise InputError(f"{found.label(int(bad[0]))}: the trend has no finite value there")
        return replace(found, covariates=covariates)

    def _in_time(self, targets: TargetPoints) -> TargetPoints:
        """In a problem in time, give times to points that have none."""
        problem = self._problem
        require_after_start(problem, targets.times, targets.label)
        if targets.times is not None or not problem.is_timed:
            return targets
        # A steady unknown has one value at a point, so by default that point has one row.
        is_series = problem.output.times or any(each.varies for each in problem.priors.values())
        is_series = is_series or isinstance(problem, DesignSpec)
        return targets.at_each(self.times if is_series else self.times[-1:])

    def _targets_in(
        self, key: str, path: Path, columns: dict[str, str], errors: bool = False
    ) -> TargetPoints:
        """Read a table of points. Roles that `columns` lacks are taken from the sensor file."""
        sensors = self.sensors.source if self._problem.data.sensors else None
        inherited = {k: x for k, x in sensors.roles.items() if k != "experiment"} if sensors else {}
        trend = sensors.trend if sensors else self._problem.prior.trend
        fields = self.trend_terms if sensors else None

        def read() -> tuple[PointTable, NDArray[np.float64] | None]:
            table = load_table(path)
            roles = {role: text for role, text in inherited.items() if headings_in(table, text)}
            roles |= columns
            terms = list(trend)
            for index, field in enumerate(fields or ()):
                if not headings_in(table, terms[index]):
                    terms[index] = field.text
            like = Columns(self._sensor_file, self._problem.data.missing) if sensors else None
            found = self._select(table, roles, terms, values=False, errors=errors, like=like)
            if errors or "value" not in roles:
                return found.without_text(), None
            reader = Columns(found.table, self._problem.data.missing, like)
            found, measured = _with_measured(found, roles["value"], reader)
            return found.without_text(), None if np.isnan(measured).all() else measured

        table, measured = on_root(self.comm, read)
        self._recorded(key, table)
        found = TargetPoints(
            table.points, table.label, table.covariates, measured, table.sd, table.times
        )
        return self._in_time(found)

    def _select(
        self,
        table: Table,
        columns: Mapping[str, str],
        trend: Sequence[str],
        *,
        values: bool,
        errors: bool,
        like: Columns | None = None,
    ) -> PointTable:
        data = self._problem.data
        return select_points(
            table,
            self.dimension,
            columns,
            values=values,
            errors=errors,
            covariates=trend,
            missing=data.missing,
            plane=data.plane,
            globe=self.globe,
            timed=self._problem.is_timed and has_times(table, columns),
            like=like,
        )

    def _trend_at(
        self,
        terms: list[Expression],
        points: NDArray[np.float64],
        times: NDArray[np.float64] | None,
    ) -> NDArray[np.float64]:
        """A column for each term. On the globe, the longitude does not jump in the region."""
        known = dict(
            zip("xyz", (self.globe.wrapped(points) if self.globe else points).T, strict=False)
        )
        known |= {} if times is None else {"t": times}
        return np.column_stack([term.evaluate(known) for term in terms])

    def _recorded(self, key: str, table: PointTable) -> PointTable:
        table.source.warn()
        self._file.sources[key] = table.source
        return table

    @property
    def trend_fields(self) -> list[Expression] | None:
        """The trend's terms as functions of x, y and z; None without a trend of that kind."""
        terms = self.trend_terms
        return None if terms is None or any("t" in each.names for each in terms) else terms

    @cached_property
    def trend_terms(self) -> list[Expression] | None:
        """As `trend_fields`, but they may also use the time."""
        if not self._problem.prior.trend or self.sensors.covariates is None:
            return None
        source, covariates = self.sensors.source, self.sensors.covariates
        axes = {axis: source.roles[axis] for axis in "xyzt" if axis in source.roles}
        terms = on_root(
            self.comm,
            lambda: [in_coordinates(self._sensor_file, term, axes) for term in source.trend],
        )
        try:
            fields = [Expression(term, axes) for term in terms]
        except InputError:
            return None
        # A column can have the name of a constant, such as e.
        at_sensors = self._trend_at(fields, self.sensors.points, self.sensors.times)
        rounding = 1e-9 * np.abs(covariates).max(axis=0)
        return fields if np.allclose(at_sensors, covariates, atol=rounding) else None

    @property
    def _sensor_file(self) -> Table:
        """The parsed sensor file. Only rank 0 uses this."""
        return self._file.table(self._problem.data.sensors or "")

    @property
    def _located(self) -> list[str]:
        """The names of the sets whose tables have coordinates."""
        sets = self._problem.data.sets
        return [
            name for name, each in sets.items() if each.kind in ("sensors", "gradients", "rays")
        ]

    def _dimension_of_data(self) -> int:
        problem, name = self._problem, self._located[0]
        keys, points = problem.data.sets[name], problem.output.points
        table, columns = self._file.table(keys.file_name or ""), keys.columns.named
        if keys.rays:
            return ray_dimension(table, columns)
        if "z" in columns or "y" in columns:
            return 3 if "z" in columns else 2
        if points and not isinstance(points, str) and not problem.is_timed:
            return min(max(len(points[0]), 1), 3)
        values = problem.needs_sensor_values or (None if problem.data.truth is None else False)
        wanted = {
            "timed": has_time_column(problem, keys),
            "experiments": has_experiment_column(problem, keys),
        }
        besides = further_roles(table, columns, **wanted).values()
        numbers = Columns(table, keys.missing)
        return dimension_of(
            numbers, columns, trend_of(problem, name), values=values, besides=besides
        )


@dataclass(frozen=True, eq=False)
class _Sites(PointTable):
    """Places from several tables. `origins` has the table and the row of each."""

    origins: Sequence[tuple[PointTable, int]] = ()

    def label(self, index: int) -> str:
        table, row = self.origins[index]
        return table.label(row)


def _with_measured(
    points: PointTable, value: str, reader: Columns
) -> tuple[PointTable, NDArray[np.float64]]:
    """Read the measured values of output points. A point that lacks one stays, with NaN."""
    table, source = points.table, points.source
    text = spelling(table, value)
    measured = reader.evaluate(text, kind="reading")
    unused = tuple(name for name in source.unused if name not in reader.used)
    source = replace(source, roles={**source.roles, "value": text}, unused=unused)
    left_out = (
        f"{table.path}, {listed_lines(table.rows[rows])}: {code.what} is left out of the RMSE"
        for code, rows in reader.coded.items()
    )
    return replace(points, source=source).with_caveats(*left_out, *reader.caveats), measured
