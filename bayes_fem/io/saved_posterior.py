"""A posterior that was loaded from a results folder."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.points import evaluate
from bayes_fem.io.posteriors import NORMAL_KINDS, saved_name
from bayes_fem.io.restoring import combined, restored
from bayes_fem.io.results import Results, load_results
from bayes_fem.io.results_folder.reader import OnDisk, Series
from bayes_fem.model.arrays import checked_level
from bayes_fem.model.types import Field
from bayes_fem.parallel import on_root
from bayes_fem.plot.functions import Varying
from bayes_fem.posterior.estimate import Estimate, Normal
from bayes_fem.posterior.field_summary import FieldSummary, Request
from bayes_fem.posterior.presentation import Presentable
from bayes_fem.posterior.samples import check_count
from bayes_fem.posterior.transform import GivenTransform, Transform

_NO_MODEL = "a results folder holds fields, and neither the model nor the covariance between them"


@dataclass(frozen=True)
class SavedValues:
    """What a folder knows of some numbers whose distribution is not normal.

    Attributes:
        mean, sd: Those of each number.
        level: The probability of the saved intervals.
        lower, upper: Their ends.
    """

    mean: Any
    sd: Any
    level: float
    lower: Any
    upper: Any

    def interval(self, level: float | None = None) -> tuple[Any, Any]:
        """The central interval, which is known only for the level at which it was saved."""
        if level not in (None, self.level):
            raise InputError(f"only the intervals of the level {self.level:g} were saved")
        return self.lower, self.upper


class SavedPosterior(Presentable):
    """A prior or posterior from `load_posterior`. All its methods are collective.

    It has the mean, the sd, the credible band and any samples that were saved, and `plot`. If the
    distribution is Gaussian, bands at any level, exceedances and transforms follow from these.

    It has no model and no covariance, so it cannot take more data, draw new samples, or give the sd
    of a functional. For those, keep the script or the problem file, and solve again.

    `of` is "u" or the "state". In a folder from `bayes-fem solve` it may also name an unknown, a
    physical quantity such as "diffusivity", the "prediction" or the "residual". `rtol` and `seed`
    are accepted where a `Posterior` takes them for the sd, and have no effect.

    Attributes:
        results: All that the folder holds, with its `summary` and its `fields` by name.
        space: The space that was given to `load_posterior`, or None.
        kind: "exact", "laplace", "mcmc", "hierarchical" or "prior".
        level: The probability of the saved band.
    """

    def __init__(self, folder: Path, results: Results, space: Any) -> None:
        self._folder, self.results, self.space = folder, results, space
        self._record = record = results.summary.get("posterior") or _of_command(results.summary)
        self.kind, self.level = record["kind"], record["level"]
        self._fields: dict[str, Any] = dict(results.fields)
        for name, series in results.series.items():
            for file in results.summary["series"][name]["files"].values():
                self._fields |= {key: _one_of(series, key) for key in file["fields"]}

    def __repr__(self) -> str:
        count, what = len(self.results.samples), self._record["description"]
        for of, entry in self._record["saved"].items():
            name = entry.get("transform")
            what += f"; its fields of {of} are of {name}" * bool(name)
        return f"SavedPosterior({str(self._folder)!r}, {count:,} samples: {what})"

    def __getattr__(self, name: str) -> Any:
        if name in ("condition", "covariance", "functional", "predict", "mcmc", "trace"):
            raise AttributeError(f"a loaded posterior has no `{name}`: {_NO_MODEL}")
        raise AttributeError(f"'SavedPosterior' object has no attribute {name!r}")

    @property
    def mean(self) -> Field:
        """The posterior mean of u."""
        return self.mean_of("u")

    @property
    def state(self) -> Field:
        """The posterior mean of the state."""
        return self.mean_of("state")

    @property
    def samples(self) -> Sequence[Field]:
        """The saved samples. Each is read from the disk when it is asked for."""
        return self.sample(len(self.results.samples), of=self._sampled)

    def mean_of(self, of: str, *, transform: GivenTransform | None = None) -> Field:
        """The posterior mean of a field."""
        if transform is None:
            return self._restored(self._saved(of, "mean"), of, is_linear=True)
        return self._derived(of, "mean", lambda each: each.mean, transform).value

    def median_of(self, of: str, *, transform: GivenTransform | None = None) -> Field:
        """The pointwise median of a field."""
        if transform is None and not self._is_normal(of):
            return self._estimate(of, "median").value
        return self._derived(of, "median", lambda each: each.median, transform).value

    def std(
        self,
        *,
        of: str = "u",
        transform: GivenTransform | None = None,
        rtol: float | None = None,
        seed: int | None = None,
    ) -> Estimate[Field]:
        """The standard deviation, as a field, with the error that it had when it was saved."""
        if transform is None:
            return self._estimate(of, "std")
        return self._derived(of, "std", lambda each: each.sd, transform)

    def band(
        self,
        level: float | None = None,
        *,
        of: str = "u",
        transform: GivenTransform | None = None,
        rtol: float | None = None,
        seed: int | None = None,
    ) -> tuple[Estimate[Field], Estimate[Field]]:
        """The ends of the pointwise credible intervals; by default at the saved level."""
        level = checked_level(self.level if level is None else level)
        if level == self.level and transform is None and self._find(of, "lower") is not None:
            return self._estimate(of, "lower"), self._estimate(of, "upper")
        lower = self._derived(of, "lower", lambda each: each.interval(level)[0], transform)
        return lower, self._derived(of, "upper", lambda each: each.interval(level)[1], transform)

    def exceedance(
        self,
        threshold: float,
        *,
        of: str = "u",
        transform: GivenTransform | None = None,
        rtol: float | None = None,
        seed: int | None = None,
    ) -> Estimate[Field]:
        """The probability of a value above the threshold, as a field."""
        is_saved = threshold == self._entry(of).get("threshold") and transform is None
        if is_saved and self._find(of, "exceedance") is not None:
            return self._estimate(of, "exceedance")
        return self._derived(of, "exceedance", lambda each: each.exceedance(threshold), transform)

    def at(
        self,
        points: ArrayLike,
        *,
        of: str = "u",
        time: float | None = None,
        transform: GivenTransform | None = None,
    ) -> Any:
        """The distribution at each of the points, which have the shape (count, dimension).

        The sd and any band are interpolated between the nodes, so there they differ a little from
        those of the posterior that was saved.

        Args:
            of: The field. For a joint unknown, give the name of one of its parts.
            time: One of the saved times, for a field that varies in time.
            transform: A function of the values, such as `np.exp`.

        Returns:
            A `Normal` or its transform; or `SavedValues` if the distribution is not Gaussian.
        """

        def read(statistic: str) -> NDArray:
            field = self._saved(of, statistic)
            if isinstance(field, Mapping):
                raise InputError(f"the field has several parts: give one of {[*field]} as `of`")
            if isinstance(field, Varying) != (time is not None):
                raise InputError("give a `time` if the field varies in time, and otherwise none")
            return evaluate(field if time is None else field.at(time), points)

        found = Normal(read("mean"), read("std").clip(0))
        if transform is not None:
            self._require_normal(of, "a transform")
            return found.transformed(transform)
        if self._is_normal(of):
            return found
        return SavedValues(found.mean, found.sd, self.level, read("lower"), read("upper"))

    def sample(
        self,
        count: int,
        seed: int | None = None,
        *,
        of: str = "u",
        transform: GivenTransform | None = None,
    ) -> Sequence[Field]:
        """The first of the saved samples, whatever the seed."""
        check_count(count, "the number of samples")
        if count > (saved := len(self.results.samples) * (of == self._sampled)):
            raise InputError(
                f"{self._folder} has {saved:,} sample(s) of {of}, and it cannot give new "
                "ones: ask `save` for more `samples`"
            )

        def read(index: int) -> Field:
            field = self.results.samples[index]
            if transform is not None:
                field = combined(Transform.of(transform).bound(), f"sample_{index}", field)
            return self._restored(field, of, is_linear=True)

        return OnDisk(read, count)

    def summarised(self, request: Request) -> FieldSummary:
        if request.covariates is not None or not isinstance(of := request.of, str):
            raise InputError(f"only the saved fields can be shown, by their names: {_NO_MODEL}")
        entry, comm = self._entry(of), self.results.mesh.comm
        sensors, readings = on_root(comm, partial(_read_sensors, self._folder / "sensors.csv"))
        name = request.name or (entry.get("name") if of in ("u", "state") else of)
        known = {x for x in ("mean", "median", "std", "lower") if self._find(of, x) is not None}
        known |= {"median", "lower"} if "std" in known and self._is_normal(of) else set()
        known |= {"upper", "exceedance"} if "lower" in known else set()
        known |= {"sample"} if len(self.results.samples) > 4 and of == self._sampled else set()
        return FieldSummary(
            self,
            replace(request, name=name, level=request.level or self.level),
            self.kind,
            comm,
            is_unknown=of != "state",
            description=self._record["description"],
            space=self.space if of == "u" else None,
            sensors=sensors,
            readings=readings if entry.get("is_read") else None,
            lacks_trend=entry.get("lacks_trend", False),
            transform_name=entry.get("transform"),
            statistics=known,
            has_own_state="state" in self.results.fields,
        )

    @property
    def _sampled(self) -> str:
        return self.results.summary.get("samples_of", "u")

    def _entry(self, of: str) -> Mapping[str, Any]:
        saved = self._record["saved"]
        return saved.get("u" if of in self._record["parts"] else of, {})

    def _find(self, of: str, statistic: str) -> Any:
        """A saved field, or a dict of its parts; None if there is none."""
        if not isinstance(of, str):
            raise InputError(f'`of` must be the name of a saved field, such as "u": {_NO_MODEL}')
        name = saved_name(of, statistic)
        for each in (name, f"{of}_{statistic}"):
            if each in self._fields:
                return self._fields[each]
        named = ((key, f"{key}_{name}") for key in self._record["parts"])
        return {key: self._fields[x] for key, x in named if x in self._fields} or None

    def _saved(self, of: str, statistic: str) -> Any:
        if (found := self._find(of, statistic)) is None:
            raise InputError(
                f"{self._folder} has no field {saved_name(of, statistic)!r}, only "
                f"{', '.join(x for x in self._fields if not x.endswith('_error'))}"
            )
        return found

    def _restored(self, field: Any, of: str, is_linear: bool = False) -> Field:
        return restored(field, self.space if of == "u" else None, is_linear)

    def _estimate(self, of: str, statistic: str) -> Estimate[Field]:
        value, error = self._saved(of, statistic), self._find(of, f"{statistic}_error")
        shown = combined(np.zeros_like, f"{statistic}_error", value) if error is None else error
        return Estimate(self._restored(value, of), self._restored(shown, of), error is None)

    def _is_normal(self, of: str) -> bool:
        # A transform or a physical quantity is saved with its median, or its value at the mode.
        is_unknown = of in ("u", "state", *self._record["parts"])
        marks = ("median",) if is_unknown else ("median", "map")
        return self.kind in NORMAL_KINDS and not any(self._find(of, x) is not None for x in marks)

    def _require_normal(self, of: str, what: str) -> None:
        if not self._is_normal(of):
            raise InputError(
                f"the saved distribution is not Gaussian, so {what} does not follow from its "
                f"mean and sd. Its band has the level {self.level:g}; give any other `level`, a "
                "`threshold` or a `transform` when you save it"
            )

    def _derived(
        self, of: str, name: str, summary: Callable[[Any], Any], transform: GivenTransform | None
    ) -> Estimate[Field]:
        """A number from the normal distribution at each node, or from that of its transform."""
        self._require_normal(of, "that")

        def at_nodes(mean: NDArray, sd: NDArray) -> NDArray:
            normal = Normal(mean, sd)
            return summary(normal if transform is None else normal.transformed(transform))

        def change(mean: NDArray, sd: NDArray, error: NDArray) -> NDArray:
            return np.abs(at_nodes(mean, sd + error) - at_nodes(mean, sd))

        given, error = (
            (self._saved(of, "mean"), self._saved(of, "std")),
            self._find(of, "std_error"),
        )
        value = combined(at_nodes, name, *given)
        if error is None:
            shown = combined(np.zeros_like, f"{name}_error", value)
        else:
            shown = combined(change, f"{name}_error", *given, error)
        return Estimate(self._restored(value, of), self._restored(shown, of), error is None)


def load_posterior(
    folder: str | PathLike[str], space: Any = None, *, comm: MPI.Comm | None = None
) -> SavedPosterior:
    """Load what `save` of a posterior or prior wrote, or what `bayes-fem solve` did. Collective.

    Any number of ranks can load it, however many wrote it.

    Args:
        folder: The results folder.
        space: The space of u, such as `prior.space`. The fields then belong to it, and can serve in
            your own forms, as a prior mean or as a `start`. Its mesh must have the saved cells,
            but may be numbered and partitioned otherwise. Without it, the fields lie on a copy of
            the saved mesh.
        comm: The ranks that share that copy; by default all.

    Raises:
        InputError: If the folder holds no posterior, or its fields do not belong to the space.
    """
    results = load_results(folder, comm, space=space)
    if "posterior" not in results.summary and "problem" not in results.summary:
        raise InputError(f"{folder} holds fields, but no posterior: open it with load_results")
    found = SavedPosterior(Path(folder), results, space)
    if space is not None:
        # This refuses a space whose parts or times are not those that were saved.
        found.mean_of("u" if found._find("u", "mean") is not None else found._sampled)
    return found


def _of_command(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The entry "posterior" that `save` would have written, for a folder of `bayes-fem solve`."""
    problem = summary["problem"]
    output, has_trend = problem.get("output", {}), "trend" in summary
    kind = summary.get("inference", {}).get("method", "exact")
    heading = summary.get("inputs", {}).get("data.sensors", {}).get("columns", {}).get("value")
    read = problem.get("data", {}).get("of") or ("state" if problem.get("forward") else "u")
    # Only kriging of format 2 has its trend in the fields.
    lacks_trend = has_trend and bool(problem.get("forward") or summary["format_version"] == 1)
    saved: dict[str, Any] = {"u": {"threshold": output.get("threshold")}, "state": {}}
    saved.get(read, {}).update(is_read=not lacks_trend, lacks_trend=lacks_trend)
    names = ({} if heading in (None, "value") else {read: heading}) | output.get("labels", {})
    parts = list(problem.get("unknowns") or ())
    return {
        "kind": "hierarchical" if "hyperprior" in summary and kind != "mcmc" else kind,
        "description": f"the results of {summary.get('problem_file', 'a problem file')}",
        "level": output.get("level", 0.95),
        "parts": parts,
        "saved": {of: entry | {"name": names or None} for of, entry in saved.items()},
    }


def _one_of(series: Series, name: str) -> Series:
    def read(index: int) -> fem.Function:
        return series[index][name]

    return Series(read, series.times.tolist())


def _read_sensors(path: Path) -> tuple[NDArray | None, NDArray | None]:
    """The points in a folder's table of sensors, and their values if those are the field's."""
    if not path.is_file():
        return None, None
    with path.open(newline="", encoding="utf-8") as file:
        heading, *rows = csv.reader(file)
    columns = dict(zip(heading, np.transpose(rows), strict=True))
    points = np.column_stack([columns[axis] for axis in "xyz" if axis in columns]).astype(float)
    if "value" not in columns or columns.keys() & {"t", "expected", "experiment"}:
        return np.unique(points, axis=0), None
    return points, columns["value"].astype(float)
