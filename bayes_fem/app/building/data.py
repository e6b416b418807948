"""The observations that a problem file describes. Everything here is collective."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import bayes_fem as bf
from bayes_fem.app.building import georeference, outlines
from bayes_fem.app.building.boreholes import warn_of_two_scales
from bayes_fem.app.building.data_sets import DataSet, SetBuilder
from bayes_fem.app.building.model import ModelBuilder
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError, ModelWarning

_READINGS_PER_PARAMETER = 3

# The seeds of successive sets lie so far apart that those of neighbouring runs do not meet.
_SEED_STRIDE = 2**32 + 15


@dataclass(frozen=True)
class Dataset:
    """The data of a problem file.

    Attributes:
        sets: All the sets, of which there may be none. If there are several, those with a known
            noise level have it as their own sd.
        truth: The u that the data were simulated from, or None for real data.
    """

    sets: list[DataSet]
    truth: Any = None

    @property
    def observed(self) -> Any:
        """What `condition` takes: the data of the only set, a list of several, or None."""
        found = [each.data for each in self.sets]
        return found if len(found) > 1 else next(iter(found), None)

    @property
    def precisions(self) -> float | Literal["fit"] | list[Any] | None:
        """The `n` of a fit to `observed`."""
        if len(self.sets) == 1:
            return self.sets[0].precision
        return [FIT if each.precision == FIT else None for each in self.sets]

    @property
    def noise_names(self) -> dict[str, str]:
        """For the name that a fit gives to a noise level, the file's. Student's scale is its sd."""
        names = [each.name for each in self.sets]
        return {"noise_scale": "noise_sd"} | {
            f"{level}_{number}": f"{level.replace('scale', 'sd')}_{each.name}"
            + f"_{each.experiment}" * (names.count(each.name) > 1)
            for number, each in enumerate(self.sets, 1)
            for level in ("noise_sd", "noise_scale", "noise_factor")
        }

    def carried(self, carrier: Any) -> Self:
        """The same data on the fine mesh of a `Carrier`. Collective."""
        sets = [replace(each, data=carrier(each.data)) for each in self.sets]
        return replace(self, sets=sets, truth=carrier(self.truth))


def build_data(
    model: ModelBuilder,
    problem: bf.InverseProblem,
    point_inputs: PointInputs | None = None,
    earlier: Dataset | None = None,
) -> Dataset:
    """Read, evaluate or simulate the data that `[data]` describes. Collective.

    Args:
        model: That of the problem file.
        problem: Simulates the data if the file gives a truth.
        point_inputs: The file's tables, if they have been read already.
        earlier: The file's data on another mesh, whose simulated readings are kept.
    """
    file, space = model.file, model.space
    if model.tagged and file.grids:
        georeference.check_cover(file, model.tagged)
    if not (table := file.problem.data).is_given:
        return Dataset([])
    point_inputs = point_inputs or PointInputs(file, space.comm, space.dimension)
    sets: list[DataSet] = []
    for name, each in table.sets.items():
        if each.kind == "field" and file.problem.errors_of(name).sd is not None:
            warnings.warn(
                "noise.sd sets n = 1/sd^2; for a field it is not the error of each nodal value",
                ModelWarning,
                stacklevel=2,
            )
        with _compared_with_outline(file, point_inputs, name):
            sets += SetBuilder(name, model, problem.prior, point_inputs).sets()
    if all(each.kind != "field" for each in sets):
        with file.blaming(sets[0].key):
            _check_count(file.problem, sum(len(each.data) for each in sets), space.dimension)
    if table.sensors:
        warn_of_two_scales(file.problem.prior, point_inputs.sensors.points)
    truth = None
    if table.truth is not None:
        with file.blaming("data.truth"):
            truth = _truth(model, problem)
            for index, found in enumerate(sets):
                if earlier is not None and found.kind != "field":
                    data = found.data.with_values(earlier.sets[index].data.values)
                else:
                    seed = (table.seed + index * _SEED_STRIDE) % 2**63
                    n = found.table.noise_sd**-2 if found.table.noise_sd else found.precision
                    n = None if file.problem.likelihood_of(found.name).size_key else n
                    data = problem.simulate(truth, n=n, seed=seed, sensors=found.data)  # type: ignore[arg-type]
                sets[index] = replace(found, data=data)
    return Dataset(list(map(_with_own_sd, sets)) if len(sets) > 1 else sets, truth)


def _with_own_sd(found: DataSet) -> DataSet:
    if found.precision is None or found.precision == FIT:
        return found
    return replace(found, data=found.data.with_sd(found.precision**-0.5))


def _truth(model: ModelBuilder, problem: bf.InverseProblem) -> Any:
    table = model.file.problem.data
    fields = {name: each.field(table.truth_of(name)) for name, each in model.unknowns.items()}
    field: Any = fields if len(fields) > 1 else next(iter(fields.values()))
    return problem.space.whole.interpolate(field, "the field")


def _check_count(problem: ProblemSpec, count: int, dimension: int) -> None:
    """Refuse, or warn, if there are too few readings for the values that are to be fitted."""
    fitted, terms = problem.fitted, len(problem.prior.trend)
    if problem.hyperprior:
        scales = ("sd", "tau", "n") if len(problem.priors) == 1 else ()
        fitted = [key for key in fitted if key.rpartition(".")[2] not in scales]
    unknowns = len(fitted) + (dimension - 1) * (problem.prior.anisotropy == FIT)
    if not fitted or count - terms >= _READINGS_PER_PARAMETER * unknowns:
        return
    trend = f" besides {terms} coefficient(s) of the trend" if terms else ""
    task = f"to fit {', '.join(fitted)}{trend}; give values, or more readings"
    if count - terms < unknowns:
        raise InputError(f"{count} reading(s) are too few {task}")
    warnings.warn(f"{count} readings are very few {task}", ModelWarning, stacklevel=2)


@contextmanager
def _compared_with_outline(
    file: ProblemFile, point_inputs: PointInputs, name: str
) -> Iterator[None]:
    """Warn if the outline misses the sensors, and add that to an "outside the mesh" error."""
    if not file.problem.mesh.outline or not file.problem.data.sets[name].sensors:
        yield
        return
    mismatch = outlines.mismatch(
        outlines.read_outline(file, point_inputs.comm), point_inputs.rows_of(name).table.points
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
