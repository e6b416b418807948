"""A problem file on one mesh, with everything read and checked but nothing inferred."""

import logging
import warnings
from dataclasses import dataclass, replace

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.data import Data, build_data
from bayes_fem.app.building.functionals import Functional, build_functionals
from bayes_fem.app.building.model import Model, space_on
from bayes_fem.app.building.point_inputs import Survey, Targets
from bayes_fem.app.problem_file.keys import OutputTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.reporting.console import Reporter
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.results import check_sample_count

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setting:
    """`problem` has first guesses for the keys of the prior that are to be fitted.

    `probes` are noiseless sensors at the output points, if there are any.
    """

    file: ProblemFile
    survey: Survey
    tagged: TaggedMesh
    space: bf.Space
    model: Model
    problem: bf.InverseProblem
    data: Data
    functionals: list[Functional]
    probes: bf.Sensors | None

    @property
    def output(self) -> OutputTable:
        return self.file.problem.output

    @property
    def seed(self) -> int:
        return self.file.problem.data.seed

    @property
    def sensors(self) -> bf.Sensors | None:
        return self.data.observed if isinstance(self.data.observed, bf.Sensors) else None

    @property
    def predicts(self) -> bool:
        """Whether the unknown is the prediction: u plus a trend, seen without a forward operator.

        The data then determine that sum far better than either part, and u is only its residual.
        """
        return bool(self.file.problem.prior.trend) and not self.file.problem.forward

    @property
    def covariate_fields(self) -> list[fem.Function] | None:
        """Those of the trend, if it has any and they are known everywhere. Collective."""
        if (expressions := self.survey.trend_fields) is None:
            return None
        try:
            return [self.space.interpolate(each, repr(each.text)) for each in expressions]
        except InputError as cause:
            warnings.warn(f"the prediction is not mapped, since {cause}", ModelWarning, 1)
            return None

    @property
    def has_padding(self) -> bool:
        return _has_padding(self.file, self.tagged)

    @property
    def cells_of_interest(self) -> NDArray[np.int32] | None:
        """This rank's cells without the padding of a mesh that was made here. Collective."""
        return self.tagged.cells_in("domain") if self.has_padding else None


def set_up(
    file: ProblemFile,
    survey: Survey,
    tagged: TaggedMesh,
    likely_range: float | None,
    reporter: Reporter,
) -> Setting:
    """What the output needs is checked too, so that a slip there wastes no solve. Collective."""
    with reporter.stage("space"):
        space = space_on(file, tagged)
    reporter.expect(space.dofs)
    _log.info("setting up the model and the data for %s unknowns", f"{space.dofs:,}")
    with file.blaming("output.samples"):
        check_sample_count(file.problem.output.samples, space.dofs)
    functionals = _functionals(file, tagged)
    start = {"smoothness": 1.0, "alpha": 2.0}
    if "range" in (fitted := file.problem.prior.fitted):
        start["range"] = likely_range or space.volume ** (1 / space.dimension) / 3
    with reporter.stage("model"):
        model = Model(file, space, tagged)
        problem = model.problem(**{key: start[key] for key in start if key in fitted})
    with reporter.stage("tables"):
        survey.read()
    with reporter.stage("data"):
        data = build_data(file, space, problem, survey, tagged)
    with reporter.stage("points"), file.blaming("output.points"):
        probes = _probes(space, survey.targets)
    return Setting(file, survey, tagged, space, model, problem, data, functionals, probes)


def _has_padding(file: ProblemFile, tagged: TaggedMesh) -> bool:
    table = file.problem.mesh
    return bool(table.outline or table.is_around_points) and "padding" in tagged.names


def _functionals(file: ProblemFile, tagged: TaggedMesh) -> list[Functional]:
    """Those without a tag leave out any padding, unless an equation is solved there too."""
    functionals, tables = build_functionals(file, tagged), file.problem.output.functionals
    if not functionals or file.problem.forward or not _has_padding(file, tagged):
        return functionals
    inside = tagged.cells_in("domain")
    return [replace(f, cells=inside) if tables[f.name].tag is None else f for f in functionals]


def _probes(space: bf.Space, targets: Targets) -> bf.Sensors | None:
    if not len(targets.points):
        return None
    # Locating them is output, which `seconds.mean` leaves out.
    with space.setup_time.paused():
        return bf.Sensors(space, targets.points, labels=targets.label)
