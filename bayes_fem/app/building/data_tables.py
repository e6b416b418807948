"""The tables of all the data of a problem file, on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.app.building import georeference
from bayes_fem.app.building.geography import globe_for
from bayes_fem.app.building.likelihoods import like_readings
from bayes_fem.app.building.set_tables import (
    SetRows,
    correlation_at,
    has_experiment_column,
    has_time_column,
    read_set,
    trend_of,
)
from bayes_fem.app.problem_file.noise import CORRELATION_KEYS
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.globe import Globe
from bayes_fem.io.sources import InputRecord
from bayes_fem.io.tables import PointTable
from bayes_fem.io.tabular.columns import Columns
from bayes_fem.io.tabular.delimited import load_matrix
from bayes_fem.io.tabular.roles import dimension_of, further_roles, ray_dimension
from bayes_fem.model.data import MOST_CORRELATED
from bayes_fem.parallel import on_root


class DataTables:
    """The tables of the sets of data, which can be read before a mesh exists.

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
        georeference.adopt_grids(file, bool(self.globe))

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

        Only the steady readings of a single table of sensors come with values, which are those
        of `like_readings`.
        """
        tables = [self.rows_of(name).table for name in self._located]
        if not tables:
            return None
        if self._problem.is_plain:
            own, errors = tables[0], self._problem.likelihood_of("sensors")
            if own.values is None:
                return own
            return replace(own, values=like_readings(errors, own.values, own.sizes))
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

    def _recorded(self, key: str, table: PointTable) -> PointTable:
        table.source.warn()
        georeference.record(self._file, key, table.source, bool(self.globe))
        if table.covariates is not None:
            with self._file.blaming(key):
                georeference.require_cover(self._file, table.points, table.label)
        return table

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
        besides = list(further_roles(table, columns, **wanted).values())
        if role := problem.likelihood_of(name).size_key:
            besides.append(columns.get(role, role))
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
