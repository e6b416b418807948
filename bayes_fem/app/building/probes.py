"""Noiseless sensors of the state and of each unknown, at the output points. All collective."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.model import ModelBuilder
from bayes_fem.app.building.point_inputs import TargetPoints
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.points import are_on


@dataclass(frozen=True)
class Probes:
    """Sensors at those output points at which a field has a value.

    Attributes:
        rows: The indices of these points among all the output points.
        data: `Sensors` or `TimeSensors` with their `of` set, for `posterior.predict`.
    """

    rows: NDArray[np.intp]
    data: Any


def sensors_at(
    model: ModelBuilder,
    prior: Any,
    name: str,
    places: TargetPoints,
    rows: NDArray[np.intp],
    **keywords: Any,
) -> Any:
    """Sensors without values, of "state" or an unknown, at some rows of `places`."""
    space, points = model.space_of(name), places.points[rows]
    keywords |= {
        "labels": lambda index: places.label(int(rows[index])),
        "of": model.view(prior, name),
    }
    if not model.file.problem.varies(name):
        return bf.Sensors(space, points, **keywords)
    assert places.times is not None
    return bf.TimeSensors(space, points, places.times[rows], **keywords)


def build_probes(model: ModelBuilder, prior: Any, targets: TargetPoints) -> dict[str, Probes]:
    """The probes of "state", and of each unknown that has a value at any of the points."""
    if not len(every := np.arange(len(targets.points))):
        return {}
    whole = model.space.mesh
    rows = {
        name: every if each.space.mesh is whole else every[are_on(each.space.mesh, targets.points)]
        for name, each in model.unknowns.items()
    }
    rows["state"] = every
    if on_walls := [rows[name] for name in rows if model.groups_of(name) == "facets"]:
        # A point on a curved wall lies a little outside the mesh, whose cells cut the corners.
        rows["state"] = every[
            are_on(whole, targets.points) | ~np.isin(every, np.concatenate(on_walls))
        ]
    # Locating the output points is not part of the solve, so `seconds.mean` does not count it.
    with model.space.setup_time.paused():
        if model.file.problem.has_plain_model:
            state = sensors_at(model, prior, "state", targets, every)
            return {"state": Probes(every, state), "u": Probes(every, state.reading("u"))}
        found = {
            k: Probes(x, sensors_at(model, prior, k, targets, x)) for k, x in rows.items() if len(x)
        }
    unknowns = [name for name in rows if name != "state"]
    if unknowns and len(off := np.setdiff1d(every, np.concatenate([rows[k] for k in unknowns]))):
        others = f" and {len(off) - 1:,} more" * (len(off) > 1)
        warnings.warn(
            f"output.points, {targets.label(int(off[0]))}{others}: not on the part of the mesh "
            f"where {' or '.join(unknowns)} lives, so only the state is reported there",
            ModelWarning,
            stacklevel=1,
        )
    return found
