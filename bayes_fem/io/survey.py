"""The sensors and the output points of a problem file, which are known before any mesh is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from bayes_fem.errors import InputError
from bayes_fem.inference.observations import MOST_CORRELATED
from bayes_fem.io.columns import column_of, headings_in
from bayes_fem.io.delimited import Table, load_matrix, load_table
from bayes_fem.io.expressions import Expression
from bayes_fem.io.problem_file import ProblemFile
from bayes_fem.io.tables import PointTable, select_points
from bayes_fem.parallel import on_root


@dataclass(frozen=True)
class Targets:
    """The output points.

    Attributes:
        covariates: Those of the trend, if there is one.
        measured: The values in their file, if it has any; NaN where one is missing.
        sd: The errors in their file, if they are places for sensors and it has any.
    """

    points: NDArray[np.float64]
    label: Callable[[int], str]
    covariates: NDArray[np.float64] | None = None
    measured: NDArray[np.float64] | None = None
    sd: NDArray[np.float64] | None = None


class Survey:
    """Each file is read once, when it is first needed. Collective.

    Without `dimension`, the columns of the sensor file decide it.
    """

    def __init__(self, file: ProblemFile, comm: MPI.Comm, dimension: int | None = None) -> None:
        self._file, self.comm, self._problem = file, comm, file.problem
        self._columns = file.problem.data.columns.named
        if dimension is None:
            with file.blaming("data.sensors"):
                dimension = on_root(comm, self._dimension_of_sensors)
        self.dimension = dimension

    def read(self) -> None:
        """Read the tables now."""
        _ = self._problem.data.sensors and self.sensors, self.targets

    @cached_property
    def sensors(self) -> PointTable:
        measured, trend = self._problem.needs_readings, self._problem.prior.trend
        with self._file.blaming("data.sensors"):
            table = on_root(
                self.comm,
                lambda: select_points(
                    self._sensor_file,
                    self.dimension,
                    self._columns,
                    values=measured,
                    errors=self._problem.data.truth is None,
                    covariates=trend,
                ).without_text(),
            )
        table.warn_of_skipped_rows()
        return table

    @cached_property
    def correlation(self) -> NDArray[np.float64] | None:
        """Of the sensors' errors."""
        noise, sensors = self._problem.noise, self.sensors
        if not (keys := noise.given("correlation_length", "correlation_matrix")):
            return None
        with self._file.blaming(f"noise.{keys[0]}"):
            if len(sensors.points) > MOST_CORRELATED:
                raise InputError(f"at most {MOST_CORRELATED:,} sensors can have correlated errors")
            if noise.correlation_length:
                if len(np.unique(sensors.points, axis=0)) < len(sensors.points):
                    raise InputError("two sensors at one place would have the very same error")
                with np.errstate(over="ignore"):
                    return np.exp(-cdist(sensors.points, sensors.points) / noise.correlation_length)
            lines = np.union1d(sensors.rows, sensors.skipped)
            path = self._file.locate(noise.correlation_matrix or "")
            kept = np.isin(lines, sensors.rows)
            return on_root(self.comm, lambda: load_matrix(path, len(lines)))[np.ix_(kept, kept)]

    @cached_property
    def targets(self) -> Targets:
        output = self._problem.output
        with self._file.blaming("output.points"):
            if isinstance(output.points, str):
                return self._targets_in(self._file.locate(output.points), output.columns.named)
            for entry, point in enumerate(output.points, 1):
                if len(point) != self.dimension:
                    raise InputError(
                        f"entry {entry} should be a list of {self.dimension} coordinate(s): {point}"
                    )
            points = np.array(output.points, dtype=float).reshape(-1, self.dimension)
            return self.targets_at(points, lambda i: f"entry {i + 1}")

    def candidates(self, path: Path) -> Targets:
        return self._targets_in(path, {}, errors=True)

    def targets_at(self, points: NDArray[np.float64], label: Callable[[int], str]) -> Targets:
        if not (self._problem.prior.trend and len(points)):
            return Targets(points, label)
        if self.trend_fields is None:
            raise InputError(
                "the trend needs more than coordinates, so give a file with its columns"
            )
        covariates = np.column_stack([field(points.T) for field in self.trend_fields])
        if (bad := np.flatnonzero(~np.isfinite(covariates).all(axis=1))).size:
            raise InputError(f"{label(int(bad[0]))}: the trend has no finite value there")
        return Targets(points, label, covariates)

    def _targets_in(self, path: Path, columns: dict[str, str], errors: bool = False) -> Targets:
        """Where `columns` is silent, the file is read as the sensor file is."""
        inherited = self.sensors.roles if self._problem.data.sensors else {}
        trend = self._problem.prior.trend

        def read() -> tuple[PointTable, NDArray[np.float64] | None]:
            table = load_table(path)
            roles = {role: text for role, text in inherited.items() if headings_in(table, text)}
            roles |= columns
            found = select_points(
                table, self.dimension, roles, values=False, errors=errors, covariates=trend
            )
            if errors or "value" not in roles:
                return found.without_text(), None
            measured = column_of(found.table, roles["value"])
            return found.without_text(), None if np.isnan(measured).all() else measured

        table, measured = on_root(self.comm, read)
        table.warn_of_skipped_rows()
        return Targets(table.points, table.label, table.covariates, measured, table.sd)

    @cached_property
    def trend_fields(self) -> list[Expression] | None:
        """The covariates as functions of the place, or None if there are none or they are not."""
        try:
            fields = [
                Expression(term, "xyz"[: self.dimension]) for term in self._problem.prior.trend
            ]
        except InputError:
            return None
        if not fields or self.sensors.covariates is None:
            return None
        # A column can have the name of a constant, such as e.
        at_sensors = np.column_stack([field(self.sensors.points.T) for field in fields])
        return fields if np.allclose(at_sensors, self.sensors.covariates, atol=0) else None

    @cached_property
    def _sensor_file(self) -> Table:
        """On rank 0 only."""
        return load_table(self._file.locate(self._problem.data.sensors or ""))

    def _dimension_of_sensors(self) -> int:
        table, points = self._sensor_file, self._problem.output.points
        if "z" in self._columns or "y" in self._columns:
            return 3 if "z" in self._columns else 2
        if points and not isinstance(points, str):
            return min(max(len(points[0]), 1), 3)
        if "y" not in table:
            return 1
        most = 3 if "z" in table else 2
        last = table.heading("xyz"[most - 1])
        if (value := self._columns.get("value")) is not None:
            is_value = last in headings_in(table, value)
        else:
            # In a table of x, y and z alone, z is the value.
            numeric = [name for name in table.numeric_names if name.lower() != "sd"]
            is_value = self._problem.needs_readings and len(numeric) <= most
            if len(numeric) == most == 3 and not (is_value or self._problem.data.truth):
                raise InputError('say what z is: columns = {z = "z"}, or columns = {value = "z"}')
        # Programs that think in 3D pad the coordinates with a constant.
        heights = table.column(last)
        is_padding = most == 3 and len(np.unique(heights[~np.isnan(heights)])) <= 1
        return most - (is_value or is_padding)
