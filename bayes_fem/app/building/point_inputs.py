"""The sensors and the output points of a problem file, which are known before any mesh is."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from bayes_fem.app.building.geography import globe_for, is_in_doubt
from bayes_fem.app.building.repeats import screen_repeats
from bayes_fem.app.building.strays import screen_strays
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.globe import Globe, require_degrees
from bayes_fem.io.expressions import Expression
from bayes_fem.io.files import listed_lines
from bayes_fem.io.sources import InputRecord
from bayes_fem.io.tables import PointTable, select_points
from bayes_fem.io.tabular.columns import Columns, headings_in, in_coordinates, spelling
from bayes_fem.io.tabular.delimited import Table, load_matrix, load_table
from bayes_fem.io.tabular.roles import dimension_of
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
    """

    points: NDArray[np.float64]
    label: Callable[[int], str]
    covariates: NDArray[np.float64] | None = None
    measured: NDArray[np.float64] | None = None
    sd: NDArray[np.float64] | None = None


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
        self._columns = file.problem.data.columns.named
        if globe or file.problem.data.globe:
            dimension = 2
        elif dimension is None:
            with file.blaming("data.sensors"):
                dimension = on_root(comm, self._dimension_of_sensors)
        self.dimension, self.globe = dimension, globe
        if dimension == 2 and not globe:
            self.globe = on_root(comm, lambda: globe_for(file))

    def read(self) -> None:
        """Read the sensors and the output points now, so that faults in them show early."""
        _ = self._problem.data.sensors and self.sensors, self.targets
        if self.globe and on_root(self.comm, lambda: is_in_doubt(self._file)):
            warnings.warn(
                "x and y are longitude and latitude, so the problem is solved on the globe and the "
                "range is in km; set data.globe = true to say so, or data.plane = true for degrees",
                ModelWarning,
                stacklevel=1,
            )

    @cached_property
    def sensors(self) -> PointTable:
        """The rows of the sensor file that are complete, with each copied row once."""
        problem = self._problem

        def read() -> PointTable:
            table = self._select(
                self._sensor_file,
                self._columns,
                problem.prior.trend,
                values=problem.needs_sensor_values,
                errors=problem.data.truth is None,
            )
            table = screen_repeats(table, are_replicates=problem.data.replicates)
            return screen_strays(table, origin_is_code=problem.data.missing != []).without_text()

        with self._file.blaming("data.sensors"):
            return self._recorded("data.sensors", on_root(self.comm, read))

    @cached_property
    def correlation(self) -> NDArray[np.float64] | None:
        """The correlation matrix of the sensors' errors, (J, J), or None if independent."""
        noise, sensors = self._problem.noise, self.sensors
        if not (keys := noise.given("correlation_length", "correlation_matrix")):
            return None
        with self._file.blaming(f"noise.{keys[0]}"):
            if len(sensors.points) > MOST_CORRELATED:
                raise InputError(f"at most {MOST_CORRELATED:,} sensors can have correlated errors")
            if noise.correlation_length:
                if len(np.unique(places := sensors.positions, axis=0)) < len(places):
                    raise InputError("two sensors at one place would have the very same error")
                with np.errstate(over="ignore"):
                    return np.exp(-cdist(places, places) / noise.correlation_length)
            lines = np.union1d(sensors.rows, sensors.skipped)
            path = self._file.locate(noise.correlation_matrix or "")
            kept = np.isin(lines, sensors.rows)
            matrix = on_root(self.comm, lambda: load_matrix(path, len(lines)))
        self._file.sources["noise.correlation_matrix"] = InputRecord(path, len(sensors.rows))
        return matrix[np.ix_(kept, kept)]

    @cached_property
    def targets(self) -> TargetPoints:
        """The points of `output.points`, of which there may be none."""
        output = self._problem.output
        with self._file.blaming("output.points"):
            if isinstance(output.points, str):
                path = self._file.locate(output.points)
                return self._targets_in("output.points", path, output.columns.named)
            for entry, point in enumerate(output.points, 1):
                if len(point) != self.dimension:
                    raise InputError(
                        f"entry {entry} should be a list of {self.dimension} coordinate(s): {point}"
                    )
            points = np.array(output.points, dtype=float).reshape(-1, self.dimension)
            if self.globe:
                require_degrees(points)
            return self.targets_at(points, lambda i: f"entry {i + 1}")

    def candidates(self, path: Path) -> TargetPoints:
        """Read a table of possible places for new sensors, with their noise sd if it has one."""
        return self._targets_in("candidates", path, {}, errors=True)

    def targets_at(self, points: NDArray[np.float64], label: Callable[[int], str]) -> TargetPoints:
        """Attach the trend's covariates to points of shape (J, dimension).

        `label` names point i in messages.

        Raises:
            InputError: If the trend is not a finite function of the coordinates there.
        """
        if not (self._problem.prior.trend and len(points)):
            return TargetPoints(points, label)
        if self.trend_fields is None:
            raise InputError(
                "the trend needs more than coordinates, so give a file with its columns"
            )
        covariates = np.column_stack(
            [field(self._as_in_trend(points)) for field in self.trend_fields]
        )
        if (bad := np.flatnonzero(~np.isfinite(covariates).all(axis=1))).size:
            raise InputError(f"{label(int(bad[0]))}: the trend has no finite value there")
        return TargetPoints(points, label, covariates)

    def _targets_in(
        self, key: str, path: Path, columns: dict[str, str], errors: bool = False
    ) -> TargetPoints:
        """Read a table of points. Roles that `columns` lacks are taken from the sensor file."""
        sensors = self.sensors.source if self._problem.data.sensors else None
        inherited = sensors.roles if sensors else {}
        trend = sensors.trend if sensors else self._problem.prior.trend
        fields = self.trend_fields if sensors else None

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
        return TargetPoints(table.points, table.label, table.covariates, measured, table.sd)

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
            like=like,
        )

    def _as_in_trend(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """A row for each coordinate. On the globe, the longitude does not jump in the region."""
        return (self.globe.wrapped(points) if self.globe else points).T

    def _recorded(self, key: str, table: PointTable) -> PointTable:
        table.source.warn()
        self._file.sources[key] = table.source
        return table

    @cached_property
    def trend_fields(self) -> list[Expression] | None:
        """The trend's terms as functions of x, y and z; None without a trend of that kind."""
        if not self._problem.prior.trend or self.sensors.covariates is None:
            return None
        source, covariates = self.sensors.source, self.sensors.covariates
        axes = {axis: source.roles[axis] for axis in "xyz"[: self.dimension]}
        terms = on_root(
            self.comm,
            lambda: [in_coordinates(self._sensor_file, term, axes) for term in source.trend],
        )
        try:
            fields = [Expression(term, axes) for term in terms]
        except InputError:
            return None
        # A column can have the name of a constant, such as e.
        at_sensors = np.column_stack(
            [field(self._as_in_trend(self.sensors.points)) for field in fields]
        )
        rounding = 1e-9 * np.abs(covariates).max(axis=0)
        return fields if np.allclose(at_sensors, covariates, atol=rounding) else None

    @property
    def _sensor_file(self) -> Table:
        """The parsed sensor file. Only rank 0 uses this."""
        return self._file.table(self._problem.data.sensors or "")

    def _dimension_of_sensors(self) -> int:
        table, points = self._sensor_file, self._problem.output.points
        if "z" in self._columns or "y" in self._columns:
            return 3 if "z" in self._columns else 2
        if points and not isinstance(points, str):
            return min(max(len(points[0]), 1), 3)
        problem = self._problem
        values = problem.needs_sensor_values or (None if problem.data.truth is None else False)
        numbers = Columns(table, problem.data.missing)
        return dimension_of(numbers, self._columns, problem.prior.trend, values=values)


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
