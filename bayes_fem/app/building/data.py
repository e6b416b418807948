"""The observations that a problem file describes. Everything here is collective."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building import outlines
from bayes_fem.app.building.boreholes import warn_of_two_scales
from bayes_fem.app.building.coefficients import coefficient, expression_in
from bayes_fem.app.building.model import MeshSpace
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.evaluation import Quadrature
from bayes_fem.io.fields import field_and_source
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.model.data import FieldData

_READINGS_PER_PARAMETER = 3


@dataclass(frozen=True)
class Dataset:
    """The data of a problem file.

    Attributes:
        observed: A field, sensors with readings, a field on a region, or None if there are no data.
        truth: The field u that the data were simulated from, or None for real data.
    """

    observed: fem.Function | bf.Sensors | FieldData | None
    truth: fem.Function | None = None


def build_data(
    file: ProblemFile,
    space: MeshSpace,
    problem: bf.InverseProblem,
    point_inputs: PointInputs | None = None,
    tagged: TaggedMesh | None = None,
) -> Dataset:
    """Read, evaluate or simulate the data that `[data]` describes. Collective.

    Args:
        file: The problem file.
        space: The space of u.
        problem: Simulates the data if the file gives a truth.
        point_inputs: The file's sensors, if they have been read already.
        tagged: The mesh's groups, which are needed if `data.region` names any.
    """
    table, noise = file.problem.data, file.problem.noise
    if not table.is_given:
        return Dataset(None)
    sensors = cells = region = None
    if table.sensors:
        sensors = _sensors(
            file, space, point_inputs or PointInputs(file, space.comm, space.dimension)
        )
    elif noise.sd is not None:
        warnings.warn(
            "noise.sd sets n = 1/sd^2; for a field it is not the error of each nodal value",
            ModelWarning,
            stacklevel=2,
        )
    if table.region:
        with file.blaming("data.region"):
            cells = _cells_of(table.region, space, tagged or TaggedMesh(space.mesh, None, None, {}))
            region = FieldData(Quadrature(space, cells))
    if table.truth is not None:
        n = noise.precision if table.noise_sd is None else table.noise_sd**-2
        with file.blaming("data.truth"):
            truth = space.interpolate(coefficient(table.truth, space))
            simulated = problem.simulate(truth, n=n, seed=table.seed, sensors=sensors or region)
        return Dataset(simulated, truth)
    if sensors is not None:
        return Dataset(sensors)
    if table.expression is not None:
        with file.blaming("data.expression"):
            field = space.interpolate(coefficient(table.expression, space))
    else:
        with file.blaming("data.field"):
            path, columns = file.locate(table.field or ""), table.columns.named
            field, source = field_and_source(
                path, space.V, table.field_name, columns, cells, table.missing, table.plane
            )
        file.sources["data.field"] = source
    return Dataset(field if region is None else region.observing(field))


def _sensors(file: ProblemFile, space: MeshSpace, point_inputs: PointInputs) -> bf.Sensors:
    name, noise = file.problem.data.sensors, file.problem.noise
    table, correlation = point_inputs.sensors, point_inputs.correlation
    with file.blaming("data.sensors"):
        _check_count(file.problem, len(table.points), space.dimension)
    warn_of_two_scales(file.problem.prior, table.points)
    with _compared_with_outline(file, point_inputs), file.blaming("data.sensors"):
        if table.sd is None and not noise.has_level:
            raise InputError('the error of the readings is missing; give noise.sd, or "fit" it')
        if table.sd is not None and noise.precision is not None:
            raise InputError(f"{name} has a column sd, so leave out noise.sd and noise.n")
        return bf.Sensors(
            space,
            table.points,
            values=table.values,
            sd=table.sd,
            labels=table.label,
            correlation=correlation,
            covariates=table.covariates,
        )


def _check_count(problem: ProblemSpec, count: int, dimension: int) -> None:
    """Refuse, or warn, if there are too few readings for the values that are to be fitted."""
    fitted, terms = problem.fitted, len(problem.prior.trend)
    if problem.hyperprior:
        fitted = [f"prior.{key}" for key in problem.prior.fitted if key != problem.prior.scale_key]
    unknowns = len(fitted) + (dimension - 1) * (problem.prior.anisotropy == FIT)
    if not fitted or count - terms >= _READINGS_PER_PARAMETER * unknowns:
        return
    trend = f" besides {terms} coefficient(s) of the trend" if terms else ""
    task = f"to fit {', '.join(fitted)}{trend}; give values, or more readings"
    if count - terms < unknowns:
        raise InputError(f"{count} reading(s) are too few {task}")
    warnings.warn(f"{count} readings are very few {task}", ModelWarning, stacklevel=2)


@contextmanager
def _compared_with_outline(file: ProblemFile, point_inputs: PointInputs) -> Iterator[None]:
    """Warn if the outline misses the sensors, and add that to an "outside the mesh" error."""
    if not file.problem.mesh.outline:
        yield
        return
    mismatch = outlines.mismatch(
        outlines.read_outline(file, point_inputs.comm), point_inputs.sensors.points
    )
    try:
        yield
    except InputError as error:
        if "outside the mesh" not in str(error):
            raise
        remedy = "if it is rightly outside the outline, set a mesh.padding that reaches it"
        raise InputError(f"{error}; {mismatch or remedy}") from error
    if mismatch:
        warnings.warn(mismatch, ModelWarning, stacklevel=3)


def _cells_of(region: list[int | str], space: MeshSpace, tagged: TaggedMesh) -> NDArray[np.int32]:
    """Return the cells of the named groups, or those at whose centres a condition holds."""
    first = region[0]
    if len(region) > 1 or isinstance(first, int) or first in tagged.names or first.isalnum():
        return tagged.cells_in(*region)
    return space.coefficients.cells(expression_in(first, space.mesh.geometry.dim))
