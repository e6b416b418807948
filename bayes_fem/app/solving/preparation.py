"""Choosing the mesh and fitting hyperparameters, in turns if the mesh depends on the range."""

import logging
import warnings
from collections.abc import Callable, Sequence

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

_log = logging.getLogger(__name__)

_MOST_MESHES = 3


def prepare(
    file: ProblemFile,
    comm: MPI.Comm,
    console: Console,
    further_points: Callable[[PointInputs], Sequence[NDArray]] = lambda _: (),
) -> "tuple[PreparedProblem, bf.Fit | None]":
    """Build the mesh and the model, and fit the values that the file marks "fit". Collective.

    An automatic mesh is made again if the fitted range shows that it is unsuitable. Three meshes
    are tried at most.

    Args:
        file: The problem file.
        comm: The ranks that share the mesh.
        console: Times the stages and collects the warnings.
        further_points: Gives arrays of shape (count, dimension), with points that an automatic mesh
            must cover besides the sensors and the output points.

    Returns:
        The problem on its final mesh, and the fit, which is None if nothing was fitted.
    """
    _log.info("building the mesh")
    table = file.problem.mesh
    if not table.follows_range:
        with console.stage("mesh"):
            tagged = build_mesh(file, comm)
        point_inputs = PointInputs(file, comm, tagged.mesh.geometry.dim)
        prepared = set_up(file, point_inputs, tagged, None, console)
        return prepared, _fit(prepared, console)

    with console.stage("tables"):
        point_inputs = PointInputs(file, comm, 2 if table.outline else None)
        auto_mesh = AutoMesh.first(file, point_inputs, further_points(point_inputs))
    lasting = console.mark()
    for _ in range(_MOST_MESHES):
        console.forget_since(lasting)
        with console.stage("mesh"):
            tagged = auto_mesh.mesh(comm)
        prepared = set_up(file, point_inputs, tagged, auto_mesh.range, console)
        fit = _fit(prepared, console)
        if not fit or "range" not in fit.values or "range" in fit.flat:
            break
        if not (better := auto_mesh.improved(fit.values["range"])):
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


def _fit(prepared: PreparedProblem, console: Console) -> "bf.Fit | None":
    if not prepared.file.problem.fitted:
        return None
    from bayes_fem.app.solving.hyperparameters import maximise_evidence

    with console.stage("fit"):
        return maximise_evidence(prepared)
