"""Reading the table of one set of data. Nothing here communicates: call it on rank 0."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from bayes_fem.app.building.likelihoods import screen_counts, sizes_of
from bayes_fem.app.building.repeats import screen_repeated_counts, screen_repeats
from bayes_fem.app.building.strays import screen_strays
from bayes_fem.app.problem_file.data import SetTable
from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.noise import ErrorsTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.globe import Globe
from bayes_fem.io.tables import PointTable, names_in, select_points, select_rays
from bayes_fem.io.tabular.delimited import Table


@dataclass(frozen=True, eq=False)
class SetRows:
    """The complete rows of the table of a set of data.

    Attributes:
        table: Their points or ends, with any values, times and experiments.
        directions: For gradients, a unit vector for each row.
        groups: For averages and fluxes, the group of each row.
    """

    table: PointTable
    directions: NDArray[np.float64] | None = None
    groups: NDArray[np.str_] | None = None


def has_time_column(problem: ProblemSpec, keys: SetTable) -> bool:
    """Whether the table of a set must give the time of each reading."""
    return problem.varies(keys.of) and keys.time is None


def has_experiment_column(problem: ProblemSpec, keys: SetTable) -> bool:
    """Whether the table of a set may give the experiment of each reading."""
    return bool(problem.experiments) and keys.experiment is None and keys.of not in problem.priors


def trend_of(problem: ProblemSpec, name: str) -> list[str]:
    """The covariates of a set. Only `data.sensors` has any."""
    return problem.prior.trend if name == "sensors" and problem.data.sensors else []


def read_set(file: ProblemFile, name: str, dimension: int, globe: Globe | None) -> SetRows:
    """Read and screen the table of a set, whose points have so many coordinates."""
    problem, keys = file.problem, file.problem.data.sets[name]
    text, columns = file.table(keys.file_name or ""), keys.columns.named
    errors = problem.likelihood_of(name)
    options: dict[str, Any] = {
        "values": problem.needs_sensor_values,
        "errors": problem.data.truth is None,
        "sizes": errors.size_key,
        "missing": keys.missing,
        "plane": keys.plane,
        "timed": has_time_column(problem, keys),
        "experiments": has_experiment_column(problem, keys),
    }
    if keys.kind in ("averages", "fluxes"):
        found = _of_groups(text, columns, partial(_selected, errors, select_points, **options))
    else:
        select: Callable[..., PointTable] = select_rays if keys.kind == "rays" else select_points
        extra = (
            _direction_terms(keys, text, dimension) if keys.gradients else trend_of(problem, name)
        )
        table = _selected(
            errors, select, text, dimension, columns, covariates=extra, globe=globe, **options
        )
        table = _without_copies(table, errors, keys.replicates)
        if keys.kind != "rays":
            table = screen_strays(table, origin_is_code=keys.missing != [])
        found = _with_directions(table) if keys.gradients else SetRows(table)
    table = found.table
    if keys.time is not None:
        table = replace(table, times=np.full(len(table.points), keys.time))
    require_after_start(problem, table.times, table.label)
    _check_experiments(problem, table)
    return replace(found, table=table.without_text())


def _selected(
    errors: ErrorsTable, select: Callable[..., PointTable], /, *given: Any, **options: Any
) -> PointTable:
    table = select(*given, **options)
    return screen_counts(table, errors) if errors.size_key else table


def _without_copies(table: PointTable, errors: ErrorsTable, are_replicates: bool) -> PointTable:
    if (counts := table.values) is None or not errors.size_key:
        return screen_repeats(table, are_replicates=are_replicates)
    shares = counts / sizes_of(errors, table.sizes) * (errors.likelihood == "binomial")
    return screen_repeated_counts(table, counts * (1 - shares), are_replicates=are_replicates)


def require_after_start(
    problem: ProblemSpec, times: NDArray[np.float64] | None, label: Callable[[int], str]
) -> None:
    """Refuse times before the start of an equation in time. `label` names one by its index."""
    if times is not None and problem.is_transient and len(early := np.flatnonzero(times < 0)):
        others = f", as are {len(early) - 1:,} more" * (len(early) > 1)
        raise InputError(
            f"{label(int(early[0]))}: the time {times[early[0]]:g} is before the start, t = 0"
            f"{others}. Count the times from the moment of the initial state"
        )


def correlation_at(table: PointTable, length: float) -> NDArray[np.float64]:
    """The correlation exp(−distance / length) of errors at one time, in one experiment."""
    places = table.positions
    with np.errstate(over="ignore"):
        distances = cdist(places, places)
        for each in (table.times, table.experiments):
            if each is not None:
                distances[each[:, None] != each] = np.inf
        if np.count_nonzero(distances == 0) > len(places):
            raise InputError("two sensors at one place would have the very same error")
        return np.exp(-distances / length)


def _check_experiments(problem: ProblemSpec, table: PointTable) -> None:
    if table.experiments is None:
        return
    if len(wrong := np.flatnonzero(~np.isin(table.experiments, list(problem.experiments)))):
        raise InputError(
            f"{table.label(int(wrong[0]))}: {str(table.experiments[wrong[0]])!r} is not in "
            f"[experiments], which has {', '.join(map(repr, problem.experiments))}"
        )


def _direction_terms(keys: SetTable, text: Table, dimension: int) -> list[str]:
    axes = "xyz"[:dimension]
    if keys.direction is None:
        if all(f"d{axis}" in text for axis in axes):
            return [text.heading(f"d{axis}") for axis in axes]
        if dimension > 1:
            headings = ", ".join(f"d{axis}" for axis in axes)
            raise InputError(f'{text.path}: give it the columns {headings}, or set direction = "x"')
    direction = keys.direction or "x"
    if isinstance(direction, str) and direction in axes:
        return ["1" if axis == direction else "0" for axis in axes]
    if isinstance(direction, str) or len(direction) != dimension:
        raise InputError(f"the mesh is {dimension}D, unlike the direction {direction}")
    return direction


def _with_directions(table: PointTable) -> SetRows:
    """Take the directions out of the covariates, as which they were read."""
    assert table.covariates is not None
    lengths = np.linalg.norm(table.covariates, axis=1, keepdims=True)
    if not lengths.all():
        raise InputError(f"{table.label(int(lengths.argmin()))}: the direction is zero")
    roles = {f"d{axis}": term for axis, term in zip("xyz", table.source.trend, strict=False)}
    source = replace(table.source, trend=(), roles={**table.source.roles, **roles})
    return SetRows(replace(table, covariates=None, source=source), table.covariates / lengths)


def _of_groups(text: Table, columns: dict[str, str], select: Callable[..., PointTable]) -> SetRows:
    if (heading := columns.pop("group", "group")) not in text:
        raise InputError(
            f'{text.path}: it needs a column group; name another by columns = {{group = "..."}}'
        )
    table, heading = select(text, 0, columns, plane=True), text.heading(heading)
    roles = {"group": heading, **table.source.roles}
    unused = tuple(each for each in table.source.unused if each != heading)
    table = replace(table, source=replace(table.source, roles=roles, unused=unused))
    return SetRows(table, groups=names_in(table.table, heading))
