"""Each kind of data in a problem file, as the library's `Data`. Everything here is collective."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building import georeference
from bayes_fem.app.building.coefficients import coefficient, expression_in
from bayes_fem.app.building.likelihoods import error_keywords
from bayes_fem.app.building.model import ModelBuilder
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.building.set_tables import SetRows, has_experiment_column
from bayes_fem.app.problem_file import data as keys
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError
from bayes_fem.fem.components import owned_size
from bayes_fem.fem.evaluation import Quadrature
from bayes_fem.fem.submeshes import extension
from bayes_fem.io.fields import field_and_source
from bayes_fem.io.meshes import Kind, TaggedMesh
from bayes_fem.io.sources import SkipReason
from bayes_fem.io.tables import PointTable
from bayes_fem.model.data import Data, FieldData, Labels


@dataclass(frozen=True)
class DataSet:
    """One set of data. A table with several experiments gives one for each, all with its name.

    Attributes:
        key: Its full key in the problem file, for messages.
        table: Its keys.
        data: The library's `Data`, or a Function for a field that is observed everywhere.
        precision: The n of its errors, "fit", or None for counts and if its table has their sd.
        rows: Its rows of its table, or None if it has no such table.
        groups: For averages and fluxes, the group of each reading.
        experiment: Its name, or None if the file has none.
    """

    name: str
    key: str
    table: keys.SetTable
    data: Any
    precision: float | Literal["fit"] | None
    rows: PointTable | None = None
    groups: tuple[str, ...] = ()
    experiment: str | None = None

    @property
    def kind(self) -> keys.Kind:
        """What was measured."""
        return self.table.kind

    @property
    def reads(self) -> str:
        """The name of the unknown that it reads, or "state"."""
        return self.table.of or "state"


class SetBuilder:
    """Builds one set of a file, with its measured values or else without any.

    Args:
        name: That of the set.
        prior: Any prior that the `model` has built.
    """

    def __init__(
        self, name: str, model: ModelBuilder, prior: Any, point_inputs: PointInputs
    ) -> None:
        self._name, self._model, self._prior, self._inputs = name, model, prior, point_inputs
        self._file, self._problem = model.file, model.file.problem
        self._table, self._key = self._problem.data.sets[name], self._problem.data.key_of(name)
        self._reads = self._table.of or "state"
        self._space = model.space_of(self._reads)
        self._tagged = model.tagged or TaggedMesh(model.space.mesh, None, None, {})

    def sets(self) -> Iterator[DataSet]:
        """The set, or its part for each experiment."""
        table = self._table
        found = (
            self._inputs.rows_of(self._name) if table.file_name and table.kind != "field" else None
        )
        correlation = self._inputs.correlation_of(self._name) if found else None
        with self._file.blaming(self._key):
            precision, parts = self._precision(found), list(self._by_experiment(found))
        for experiment, chosen in parts:
            rows, groups = (
                None,
                tuple(getattr(table, table.kind) or ())
                if not found and table.kind != "field"
                else (),
            )
            if found:
                rows = found.table.without_rows({SkipReason("another experiment"): ~chosen})
                groups = () if found.groups is None else tuple(map(str, found.groups[chosen]))
            if table.kind == "field":
                data = self._field(experiment)
            else:
                directions = (
                    None if not found or found.directions is None else found.directions[chosen]
                )
                errors = None if correlation is None else correlation[np.ix_(chosen, chosen)]
                with self._file.blaming(self._key):
                    data = self._measurements(rows, groups, directions, errors, experiment)
            yield DataSet(self._name, self._key, table, data, precision, rows, groups, experiment)

    def _precision(self, found: SetRows | None) -> float | Literal["fit"] | None:
        problem, errors = self._problem, self._problem.errors_of(self._name)
        place = "noise" if errors is problem.noise else f"data.{self._name}"
        if problem.likelihood_of(self._name).size_key:
            return None
        if found is None or found.table.sd is None:
            if not errors.has_level and problem.needs_noise_level:
                raise InputError(
                    f'the error of the readings is missing; give {place}.sd, or "fit" it'
                )
        elif errors is problem.noise and len(problem.data.sets) > 1:
            return None
        elif errors.precision is not None:
            raise InputError(
                f"{self._table.file_name} has a column sd, so leave out {place}.sd and {place}.n"
            )
        return FIT if errors.fitted else errors.precision

    def _by_experiment(
        self, found: SetRows | None
    ) -> Iterator[tuple[str | None, NDArray[np.bool_]]]:
        """Each experiment of the set, with a mask of its rows."""
        names = found and found.table.experiments
        if isinstance(names, np.ndarray):
            yield from (
                (each, names == each) for each in self._problem.experiments if each in names
            )
            return
        if has_experiment_column(self._problem, self._table) and len(self._problem.experiments) > 1:
            column = ", or give its table a column experiment" if found else ""
            raise InputError(
                f'say which experiment these data are from: set experiment = "..."{column}'
            )
        yield self._table.experiment, np.ones(len(found.table.points) if found else 0, bool)

    def _measurements(
        self,
        rows: PointTable | None,
        groups: tuple[str, ...],
        directions: NDArray[np.float64] | None,
        correlation: NDArray[np.float64] | None,
        experiment: str | None,
    ) -> Data:
        table, space = self._table, self._space
        given: dict[str, Any] = {
            "of": self._model.view(self._prior, self._reads, experiment=experiment)
        }
        errors = self._problem.likelihood_of(self._name)
        given |= error_keywords(errors, *([] if rows is None else [rows.sd, rows.sizes]))
        if rows is not None:
            given |= {"values": rows.values, "labels": rows.label}
            given |= {"correlation": correlation, "covariates": rows.covariates}
            times = rows.times
        else:
            values = list(getattr(table, table.kind).values())
            given["values"] = None if None in values else values
            given["labels"] = lambda index: f"the reading of {groups[index]!r}"
            times = None if table.time is None else np.full(len(groups), table.time)
        if table.kind == "sensors":
            assert rows is not None
            if times is None:
                return bf.Sensors(space, rows.points, **given)
            return bf.TimeSensors(space, rows.points, times, **given)
        sites = np.array(groups)
        if rows is not None and not groups:
            sites = rows.points if directions is None else np.hstack([rows.points, directions])
        if times is None:
            return self._at_sites(sites, experiment, given)
        # The cost of readings in time follows the number of distinct sites.
        distinct, firsts, site_of = np.unique(sites, True, True, axis=0)
        label = given["labels"]
        steady = self._at_sites(distinct, experiment, {"labels": lambda i: label(int(firsts[i]))})
        return bf.TimeSensors.repeating(steady, times, sites=site_of.ravel(), **given)

    def _at_sites(self, sites: NDArray, experiment: str | None, given: dict[str, Any]) -> Data:
        """Steady data. A site is a group, or a row with a point and an end or a direction."""
        space, kind = self._space, self._table.kind
        if kind == "rays":
            starts, ends = np.hsplit(sites, 2)
            return bf.Rays(space, starts, ends, **given)
        if kind == "gradients":
            points, directions = np.hsplit(sites, 2)
            return bf.Sensors(space, points, expression=ufl.grad, directions=directions, **given)
        if kind == "fluxes":
            equation = (
                self._model.A or self._model.models[experiment or next(iter(self._model.models))]
            )
            facets = _for_each(sites, partial(self._tagged.tag_of, kind="facets"), given["labels"])
            return bf.Integrals.fluxes(
                equation, facets, **{k: given[k] for k in given if k != "of"}
            )
        kinds, choices = zip(*_for_each(sites, self._group, given["labels"]), strict=True)
        if len(set(kinds)) > 1:
            raise InputError("averages over cells and over facets need a set each")
        is_cells = kinds[0] == self._model.groups_of(self._reads)
        given = given | {"cells" if is_cells else "facets": list(choices)}
        return bf.Integrals.averages(space, **given)

    def _group(self, group: str) -> tuple[Kind, Any]:
        """The kind and the tag of a group, or the condition that chooses some cells."""
        tagged, own = self._tagged, self._model.groups_of(self._reads)
        if _is_condition(group, tagged):
            return own, expression_in(group, tagged.mesh.geometry.dim)
        causes = []
        for kind in dict.fromkeys([own, "facets"]):
            try:
                return kind, tagged.tag_of(group, kind)  # type: ignore[arg-type,return-value]
            except InputError as cause:
                causes.append(str(cause))
        raise InputError(", and ".join(causes))

    def _field(self, experiment: str | None) -> fem.Function | FieldData | None:
        """The observed field or region. One that is to be simulated is None, or has no values."""
        table, space, file = self._table, self._space, self._file
        key_of, cells, region, home = self._problem.data.key_of, None, None, self._space
        if table.facets:
            with file.blaming(key_of(self._name, "facets")):
                tags = [self._tagged.tag_of(each, "facets") for each in table.facets]
                if self._model.groups_of(self._reads) == "facets":
                    cells = space.coefficients.cells(tags)
                else:
                    region = bf.facet_region(space, tags)
                    home = bf.facet_space(space, tags) if table.field else space
        elif table.region:
            with file.blaming(key_of(self._name, "region")):
                cells = self._cells(table.region)
        with file.blaming(self._key):
            if region is None and (cells is not None or not self._problem.is_plain):
                if not isinstance(space, bf.Space):
                    raise InputError("zones and scalars are no field: observe them by sensors")
                region = FieldData(
                    Quadrature(space, space.coefficients.cells(None) if cells is None else cells)
                )
            if region is not None:
                region = region.reading(
                    self._model.view(self._prior, self._reads, table.time, experiment)
                )
            if table.expression is not None:
                field = space.interpolate(coefficient(table.expression, space))
            elif table.field:
                field = self._read_field(home, cells)
            else:
                return region
        return field if region is None else region.observing(field)

    def _cells(self, region: list[int | str]) -> NDArray[np.int32]:
        """The cells of the named groups, or those at whose centres a condition holds."""
        first, tagged, choose = region[0], self._tagged, self._space.coefficients.cells
        if len(region) == 1 and isinstance(first, str) and _is_condition(first, tagged):
            return choose(expression_in(first, tagged.mesh.geometry.dim))
        if self._space.mesh is tagged.mesh:
            return tagged.cells_in(*region)
        return choose([tagged.tag_of(each, self._model.groups_of(self._reads)) for each in region])

    def _read_field(self, home: bf.Space, cells: NDArray[np.int32] | None) -> fem.Function:
        """Read the field on the mesh of `home`, which is all that its file has to cover."""
        table, V = self._table, self._space.V
        path, columns = self._file.locate(table.field or ""), table.columns.named
        options = table.missing, table.plane, self._problem.data.crs
        field, source = field_and_source(path, home.V, table.field_name, columns, cells, *options)
        georeference.record(self._file, self._key, source, bool(self._inputs.globe))
        if home is self._space:
            return field
        whole = fem.Function(V)
        whole.x.array[: owned_size(V)] = extension(home.V, V) @ field.x.array[: owned_size(home.V)]
        whole.x.scatter_forward()
        return whole


def _for_each[T](groups: NDArray, find: Callable[[str], T], label: Labels) -> list[T]:
    """Look up each group, and name the reading of one that is not found."""
    found = []
    for index, group in enumerate(groups):
        try:
            found.append(find(str(group)))
        except InputError as error:
            raise InputError(f"{label(index)}: {error}") from error
    return found


def _is_condition(group: str, tagged: TaggedMesh) -> bool:
    return not (group in tagged.names or group.isalnum())
