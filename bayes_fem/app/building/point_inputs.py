"""The sensors and the output points of a problem file, which are known before any mesh is."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.app.building import georeference
from bayes_fem.app.building.data_tables import DataTables
from bayes_fem.app.building.geography import is_in_doubt
from bayes_fem.app.building.set_tables import (
    require_after_start,
)
from bayes_fem.app.building.timeline import Timeline, output_times
from bayes_fem.app.problem_file.keys import DesignSpec
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.globe import require_degrees
from bayes_fem.io.expressions import Expression
from bayes_fem.io.files import listed_lines
from bayes_fem.io.tables import PointTable, select_points, select_rays
from bayes_fem.io.tabular.columns import Columns, headings_in, in_coordinates, spelling
from bayes_fem.io.tabular.delimited import Table, load_table
from bayes_fem.io.tabular.roles import has_times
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
        sizes: The exposure or the trials of a count at each point, if the table gives them.
    """

    points: NDArray[np.float64]
    label: Callable[[int], str]
    covariates: NDArray[np.float64] | None = None
    measured: NDArray[np.float64] | None = None
    sd: NDArray[np.float64] | None = None
    times: NDArray[np.float64] | None = None
    ends: NDArray[np.float64] | None = None
    sizes: NDArray[np.float64] | None = None

    def at_each(self, times: NDArray[np.float64]) -> "TargetPoints":
        """Each of these points at each of some times, point after point."""
        count = len(times)
        points, covariates, sd, ends, sizes = (
            None if each is None else np.repeat(each, count, axis=0)
            for each in (self.points, self.covariates, self.sd, self.ends, self.sizes)
        )
        assert points is not None
        every, measured = np.tile(times, len(self.points)), self.measured if count == 1 else None
        return TargetPoints(
            points,
            lambda index: self.label(index // count),
            covariates,
            measured,
            sd,
            every,
            ends,
            sizes,
        )


class PointInputs(DataTables):
    """The data's tables and the output points of a problem file, read before a mesh exists.

    The arguments are those of `DataTables`, and its rules for collective calls hold here too.
    """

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
        asked = [time for each in problem.output.functionals.values() for time in each.times]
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
            found = self.targets_at(rows[:, :dim], lambda i: f"entry {i + 1}", times)
            georeference.require_cover(self._file, found.points, found.label)
            return found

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
                "sizes": self._problem.likelihood_of_new("rays").size_key,
            }
            timed = self._problem.is_timed and has_times(table, {})
            return select_rays(
                table, self.dimension, values=False, errors=True, timed=timed, **options
            ).without_text()

        rays = self._recorded("candidates", on_root(self.comm, read))
        middles = np.mean(np.hsplit(rays.points, 2), axis=0)
        return self._in_time(
            TargetPoints(
                middles,
                rays.label,
                sd=rays.sd,
                times=rays.times,
                ends=rays.points,
                sizes=rays.sizes,
            )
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
            crs = georeference.target_crs(self._file, bool(self.globe))
            table = load_table(path, self._problem.data.below_limit, crs)
            roles = {role: text for role, text in inherited.items() if headings_in(table, text)}
            roles |= columns
            terms = list(trend)
            for index, field in enumerate(fields or ()):
                if not headings_in(table, terms[index]):
                    terms[index] = field.text
            like = Columns(self._sensor_file, self._problem.data.missing) if sensors else None
            is_measured = "value" in roles and not errors
            sizes = (
                self._problem.likelihood_of_new("sensors").size_key
                if errors or is_measured
                else None
            )
            found = self._select(table, roles, terms, sizes, errors=errors, like=like)
            if not is_measured:
                return found.without_text(), None
            reader = Columns(found.table, self._problem.data.missing, like)
            found, measured = _with_measured(found, roles["value"], reader, bool(sizes))
            return found.without_text(), None if np.isnan(measured).all() else measured

        table, measured = on_root(self.comm, read)
        self._recorded(key, table)
        found = TargetPoints(
            table.points,
            table.label,
            table.covariates,
            measured,
            table.sd,
            table.times,
            sizes=table.sizes,
        )
        return self._in_time(found)

    def _select(
        self,
        table: Table,
        columns: Mapping[str, str],
        trend: Sequence[str],
        sizes: str | None,
        *,
        errors: bool,
        like: Columns | None = None,
    ) -> PointTable:
        data = self._problem.data
        return select_points(
            table,
            self.dimension,
            columns,
            values=False,
            sizes=sizes,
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


def _with_measured(
    points: PointTable, value: str, reader: Columns, are_counts: bool
) -> tuple[PointTable, NDArray[np.float64]]:
    """Read the measured values of output points. A point that lacks one stays, with NaN."""
    table, source = points.table, points.source
    text = spelling(table, value)
    measured = reader.evaluate(text, kind="count" if are_counts else "reading")
    unused = tuple(name for name in source.unused if name not in reader.used)
    source = replace(source, roles={**source.roles, "value": text}, unused=unused)
    left_out = (
        f"{table.path}, {listed_lines(table.rows[rows])}: {code.what} is left out of the RMSE"
        for code, rows in reader.coded.items()
    )
    return replace(points, source=source).with_caveats(*left_out, *reader.caveats), measured
