"""From a problem file to a mesh that suits it, and to the values that it leaves to the data."""

import logging
import warnings
from collections.abc import Callable, Sequence

from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.auto_mesh import MeshPlan
from bayes_fem.app.building.given_mesh import build_mesh
from bayes_fem.app.building.point_inputs import Survey
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.reporting.console import Reporter
from bayes_fem.app.solving.prepared import Setting, set_up
from bayes_fem.errors import ModelWarning

_log = logging.getLogger(__name__)

_MOST_MESHES = 3


def prepare(
    file: ProblemFile,
    comm: MPI.Comm,
    reporter: Reporter,
    further_points: Callable[[Survey], Sequence[NDArray]] = lambda _: (),
) -> "tuple[Setting, bf.Fit | None]":
    """A mesh that is made here also holds the `further_points`. Collective."""
    _log.info("building the mesh")
    table = file.problem.mesh
    if not table.follows_range:
        with reporter.stage("mesh"):
            tagged = build_mesh(file, comm)
        survey = Survey(file, comm, tagged.mesh.geometry.dim)
        setting = set_up(file, survey, tagged, None, reporter)
        return setting, _fit(setting, reporter)

    with reporter.stage("tables"):
        survey = Survey(file, comm, 2 if table.outline else None)
        plan = MeshPlan.first(file, survey, further_points(survey))
    lasting = reporter.mark()
    for _ in range(_MOST_MESHES):
        reporter.forget_since(lasting)
        with reporter.stage("mesh"):
            tagged = plan.mesh(comm)
        setting = set_up(file, survey, tagged, plan.range, reporter)
        fit = _fit(setting, reporter)
        if not fit or "range" not in fit.values or "range" in fit.flat:
            break
        if not (better := plan.improved(fit.values["range"])):
            break
        _log.info("the range is about %.3g, which calls for another mesh", better.range)
        plan = better
    else:
        warnings.warn(
            f"the fitted range kept changing over {_MOST_MESHES} meshes, and the last does not "
            "suit it; set mesh.size and mesh.padding",
            ModelWarning,
            stacklevel=1,
        )
    return setting, fit


def _fit(setting: Setting, reporter: Reporter) -> "bf.Fit | None":
    if not setting.file.problem.fitted:
        return None
    from bayes_fem.app.solving.hyperparameters import maximise_evidence

    with reporter.stage("fit"):
        return maximise_evidence(setting)
