"""Choosing the mesh and fitting hyperparameters, in turns if the mesh depends on the range."""

import logging
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.auto_mesh import AutoMesh
from bayes_fem.app.building.given_mesh import build_mesh
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.reporting.console import Console
from bayes_fem.app.solving.prepared import PreparedProblem, set_up
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.manifolds import globe_of
from bayes_fem.io.meshes import TaggedMesh

_log = logging.getLogger(__name__)

type FurtherPoints = Callable[[PointInputs, TaggedMesh | None], Sequence[NDArray]]
"""Gives arrays of shape (count, dimension): before there is a mesh, and then for each mesh."""

_MOST_MESHES = 3


def prepare(
    file: ProblemFile,
    comm: MPI.Comm,
    console: Console,
    further_points: FurtherPoints = lambda *_: (),
) -> "tuple[PreparedProblem, bf.Fit | None]":
    """Build the mesh and the model, and fit the values that the file marks "fit". Collective.

    An automatic mesh is made again if the fitted range shows that it is unsuitable. Three meshes
    are tried at most, and a mesh-free fit is not repeated.

    Args:
        file: The problem file.
        comm: The ranks that share the mesh.
        console: Times the stages and collects the warnings.
        further_points: Where results will be asked for, besides the sensors and the output points.

    Returns:
        The problem on its final mesh, and the fit, which is None if nothing was fitted.
    """
    _log.info("building the mesh")
    table = file.problem.mesh
    if not table.follows_range:
        with console.stage("mesh"):
            tagged = build_mesh(file, comm)
        point_inputs = PointInputs(file, comm, tagged.mesh.geometry.dim, globe_of(tagged.mesh))
        prepared = set_up(file, point_inputs, tagged, None, console)
        return prepared, fit_marked(prepared, console)

    with console.stage("tables"):
        point_inputs = PointInputs(file, comm, 2 if table.outline else None)
        auto_mesh = AutoMesh.first(file, point_inputs, further_points(point_inputs, None))
    lasting, fit = console.mark(), None
    for _ in range(_MOST_MESHES):
        is_final = fit is not None and file.problem.is_mesh_free and file.problem.is_plain
        if not is_final:
            console.forget_since(lasting)
        with console.stage("mesh"):
            tagged = auto_mesh.mesh(comm)
        points = further_points(point_inputs, tagged)
        prepared = set_up(file, point_inputs, tagged, auto_mesh.range, console, points)
        if is_final:
            return prepared, _carried_over(fit, prepared)
        if not (better := _suiting(auto_mesh, fit := fit_marked(prepared, console))):
            break
        _log.info("the range is about %.3g, which calls for another mesh", better.range)
        auto_mesh = better
    else:
        warnings.warn(
            f"the fitted range kept changing over {_MOST_MESHES} meshes, and the last does not "
            "suit it; set mesh.size and mesh.padding",
            ModelWarning,
            stacklevel=1,
        )
    return prepared, fit


def _suiting(auto_mesh: AutoMesh, fit: Any) -> AutoMesh | None:
    """The mesh that a fitted Matérn prior calls for; None if this one will do."""
    if not fit or not auto_mesh.file.problem.prior.is_matern or "range" in fit.flat:
        return None
    return auto_mesh.improved(fit.shape.get("range", auto_mesh.range), fit.shape.get("anisotropy"))


def _carried_over(fit: Any, prepared: PreparedProblem) -> "bf.Fit":
    """A mesh-free fit, with its problem and its sensors on another mesh. Collective."""
    sensors = fit.data.subset(np.arange(len(fit.data)), prepared.space)
    return replace(fit, problem=prepared.model.problem(**fit.shape), data=sensors)


def fit_marked(prepared: PreparedProblem, console: Console) -> "bf.Fit | None":
    """Fit the values that the file marks "fit"; None if there are none. Collective."""
    if not prepared.file.problem.fitted:
        return None
    from bayes_fem.app.solving.hyperparameters import maximise_evidence

    with console.stage("fit"), prepared.explaining_failure():
        return maximise_evidence(prepared)
