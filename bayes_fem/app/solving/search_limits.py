"""Where the search for each fitted key starts and ends, for priors without a fit of their own."""

from typing import Any

import numpy as np

from bayes_fem.app.building.unknowns import Unknown
from bayes_fem.app.solving.prepared import PreparedProblem
from bayes_fem.errors import InputError
from bayes_fem.learning import Parameter
from bayes_fem.model.operators import LARGEST_ORDER

# The scale of one of several unknowns is sought between these multiples of the one at which that
# unknown alone would account for the data.
_LEAST_SHARE, _MOST_SHARE = 1e-5, 1e3
# That of one in a nonlinear expression ends at so many times the change that doubles this.
_MOST_CHANGES = 30
_DRAWS = 3


def search_limits(prepared: PreparedProblem) -> dict[str, Parameter]:
    """Those of each fitted argument of `ModelBuilder.problem`, by its name. Collective."""
    return {
        prepared.model.parameter_name(each, key): _limits(prepared, each, key)
        for each in prepared.unknowns.values()
        for key in each.table.fitted
        if prepared.is_joint or key != each.table.scale_key
    }


def _limits(prepared: PreparedProblem, unknown: Unknown, key: str) -> Parameter:
    space, knots = unknown.space, prepared.model.knots
    match key:
        case "smoothness":
            return Parameter(1.0, 0.25, 4.0)
        case "alpha":
            return Parameter(2.0, space.dimension / 2 + 0.1, LARGEST_ORDER - 0.01)
        case "range":
            extent = space.volume ** (1 / space.dimension)
            spacing = extent / space.dofs ** (1 / space.dimension)
            return Parameter(max(extent / 5, 3 * spacing), 2 * spacing, 10 * extent)
        case "time_range":
            assert knots is not None
            span, step = float(np.ptp(knots)), float(np.median(np.diff(knots)))
            # Kriging is exact at its knots, whereas an equation also feels u between them.
            shortest = 2 * step if prepared.file.problem.forward else step / 4
            return Parameter(max(span / 3, 1.5 * shortest), shortest, 20 * span)
    if prepared.file.problem.nonlinear_terms and (
        change := prepared.model.term_checks.natural_scale(unknown.name)
    ):
        # The readings do not grow in proportion to such an unknown, so they do not give its scale.
        scale = change / (1.0 if key == "sd" else _size_of_draws(prepared, unknown))
        return Parameter(scale / 2, scale / _MOST_SHARE, _MOST_CHANGES * scale)
    scale = _explaining_scale(prepared, unknown)
    return Parameter(scale / 2, _LEAST_SHARE * scale, _MOST_SHARE * scale)


def _size_of_draws(prepared: PreparedProblem, unknown: Unknown) -> float:
    """The typical sd of an unknown's prior, for the scale 1."""
    first, second = (x[unknown.name] for x in prepared.problem.sample_prior(2, prepared.seed))
    space = unknown.space
    return space.norm(space.combined([(1, first), (-1, second)])) / (2 * space.volume) ** 0.5


def _like_readings(data: Any) -> np.ndarray:
    """This rank's values, or for counts the log rates or logits that they suggest."""
    if not data.likelihood.is_discrete:
        return data.owned_values
    return data.likelihood.first_guess(data.values)[data.observation.owned]


def _explaining_scale(prepared: PreparedProblem, unknown: Unknown) -> float:
    """The least scale at which draws of one unknown are as large as some set of the data."""
    problem, sets = prepared.problem, [each.data for each in prepared.data.sets]
    comm = problem.space.comm
    mean = problem.fields.base
    base: Any = problem.space.interpolate(0.0 if mean is None else mean, "the mean")

    def squares(first: list[np.ndarray], second: list[np.ndarray]) -> np.ndarray:
        return comm.allreduce(
            np.array([np.sum((a - b) ** 2) for a, b in zip(first, second, strict=True)])
        )

    known = problem.views.noiseless(sets, base, problem.options)
    effects = np.zeros(len(sets))
    for draw in problem.sample_prior(_DRAWS, prepared.seed):
        u = base | {unknown.name: draw[unknown.name]}
        effects += squares(problem.views.noiseless(sets, u, problem.options), known) / _DRAWS
    sizes = squares(list(map(_like_readings, sets)), known)
    if not (is_seen := (effects > 0) & (sizes > 0)).any():
        raise InputError(f"no data depend on {unknown.name}, so its scale cannot be fitted")
    return float(np.sqrt((sizes[is_seen] / effects[is_seen]).min()))
