"""A problem file on one mesh, with everything read and checked but nothing inferred."""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.data import Dataset, build_data
from bayes_fem.app.building.functionals import Functional, build_functionals
from bayes_fem.app.building.georeference import grid_layout, is_finer_than_mesh
from bayes_fem.app.building.model import MeshSpace, ModelBuilder, space_on
from bayes_fem.app.building.point_inputs import PointInputs
from bayes_fem.app.building.probes import Probes, build_probes
from bayes_fem.app.building.unknowns import Unknown
from bayes_fem.app.problem_file.output import OutputTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.app.reporting.console import Console
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.grid_output import GridLayout
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.results import check_sample_count
from bayes_fem.model.forward import Of

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedProblem:
    """A problem file on one mesh, with all inputs read and checked but nothing inferred yet.

    Attributes:
        file: The problem file.
        point_inputs: Its sensors and output points.
        tagged: The mesh and its groups.
        space: The space on the whole mesh: that of the state, and in a plain model that of u.
        model: Builds the inverse problem for other values of the prior's parameters.
        problem: The inverse problem, with first guesses for parameters that are to be fitted.
        data: The observations.
        functionals: The integrals that the file asks for.
        probes_of: Sensors at the output points, for "state" and the unknowns that live there.
        grid: The cells on which `output.grid` maps the results, if it is given.
    """

    file: ProblemFile
    point_inputs: PointInputs
    tagged: TaggedMesh
    space: MeshSpace
    model: ModelBuilder
    problem: bf.InverseProblem
    data: Dataset
    functionals: list[Functional]
    probes_of: dict[str, Probes]
    grid: GridLayout | None

    @property
    def is_plain(self) -> bool:
        """Whether u is one steady field, and the data are A⁻¹u or u at points or on cells."""
        return self.file.problem.is_plain

    @property
    def unknowns(self) -> dict[str, Unknown]:
        """Each of them, by its name."""
        return self.model.unknowns

    @property
    def is_joint(self) -> bool:
        """Whether there are several unknowns, so that a field of the posterior is a dict."""
        return len(self.unknowns) > 1

    @property
    def is_timed(self) -> bool:
        """Whether the state or an unknown varies in time."""
        return self.file.problem.is_timed

    @property
    def times(self) -> NDArray[np.float64]:
        """The rising times at which fields are reported; none in a steady problem."""
        return self.point_inputs.times

    def view(
        self, name: str, time: float | list[float] | None = None, experiment: str | None = None
    ) -> Of:
        """The `of` for results about an unknown or "state". See `ModelBuilder.view`."""
        return self.model.view(self.problem.prior, name, time, experiment)

    def explaining_failure(self) -> AbstractContextManager[None]:
        """A block to whose `ConvergenceError` a likely cause in the file is added. Collective."""
        if not self.file.problem.nonlinear_terms:
            return nullcontext()
        return self.model.term_checks.explaining_failure()

    @property
    def precision(self) -> float | None:
        """The n to condition with if no noise level is fitted."""
        if not self.data.sets:
            return self.file.problem.noise.precision
        return n if isinstance(n := self.data.precisions, float) else None

    @property
    def scale(self) -> float:
        """The tau to condition with if it is not fitted."""
        return fixed(self.file.problem.scale)

    @property
    def probes(self) -> Any:
        """The sensors of the state in `probes_of`, or None."""
        return self.probes_of["state"].data if "state" in self.probes_of else None

    @property
    def output(self) -> OutputTable:
        """The `[output]` table of the problem file."""
        return self.file.problem.output

    @property
    def seed(self) -> int:
        """The seed of all random numbers in the run."""
        return self.file.problem.data.seed

    @property
    def sensors(self) -> bf.Sensors | None:
        """The data if they are one set of steady values of the state at points, or else None."""
        is_state = [(each.kind, each.reads) for each in self.data.sets] == [("sensors", "state")]
        return self.data.observed if is_state and not self.is_timed else None

    @property
    def predicts(self) -> bool:
        """Whether the results describe u plus the trend, as in universal kriging.

        That is so if there is a trend and no forward operator. The data then determine the sum far
        better than either part, and u is only the residual about the trend.
        """
        return bool(self.file.problem.prior.trend) and not self.file.problem.forward

    @property
    def covariate_fields(self) -> list[fem.Function] | None:
        """The trend's covariates as Functions, or None unless known everywhere. Collective."""
        if (expressions := self.point_inputs.trend_fields) is None:
            return None
        try:
            return [self.space.interpolate(each, repr(each.text)) for each in expressions]
        except InputError as cause:
            warnings.warn(f"the prediction is not mapped, since {cause}", ModelWarning, 1)
            return None

    @property
    def has_padding(self) -> bool:
        """Whether the mesh was generated with a layer of cells around the domain of interest."""
        return _has_padding(self.file, self.tagged)

    @property
    def cells_of_interest(self) -> NDArray[np.int32] | None:
        """This rank's cells outside the padding, or None if there is no padding. Collective."""
        return self.tagged.cells_in("domain") if self.has_padding else None


def set_up(
    file: ProblemFile,
    point_inputs: PointInputs,
    tagged: TaggedMesh,
    likely_range: float | None,
    console: Console,
    further_points: Sequence[NDArray] = (),
    data_on: Callable[[Any], Dataset] | None = None,
    earlier: Dataset | None = None,
) -> PreparedProblem:
    """Build the space, the model and the data on a mesh. Collective.

    The requested outputs are checked too, so that a mistake in them does not waste a solve.

    Args:
        file: The problem file.
        point_inputs: Its sensors and output points.
        tagged: The mesh.
        likely_range: The first guess of a range that is to be fitted. With None it is a third of
            the domain's size.
        console: Times the stages.
        further_points: Where results will be asked for, besides the sensors and output points.
        data_on: Gives the data of an earlier mesh on the new space, in place of the file's.
        earlier: In place of `data_on`, data of an earlier mesh whose simulated readings are kept.
    """
    functionals: list[Functional] = []
    grid = None
    with console.stage("space"):
        space: MeshSpace = space_on(file, tagged)
        if isinstance(space, bf.Space) and file.problem.is_mesh_free:
            asked = point_inputs.targets.points
            sensors = point_inputs.sensors.points if file.problem.data.sensors else asked[:0]
            points = [sensors, asked, *further_points]
            if is_finer_than_mesh(file) and (grid := grid_layout(file, tagged)):
                points.append(grid.points[grid.inside])
            if not file.problem.varies("u"):
                functionals = _mesh_free_functionals(file, space, tagged, sensors)
            points += [each.at_points[0].points for each in functionals if each.at_points]
            space = bf.MeshFreeSpace(space, np.vstack(points))
    console.expect(space.dofs)
    _log.info("setting up the model and the data for %s unknowns", f"{space.dofs:,}")
    with console.stage("tables"):
        timeline = point_inputs.timeline
    with console.stage("model"):
        model = ModelBuilder(file, space, tagged, timeline)
        problem = model.problem(**model.first_guesses(likely_range))
    with file.blaming("output.samples"):
        size = space.dofs if file.problem.has_plain_model else problem.space.whole.size
        check_sample_count(file.problem.output.samples, size)
    functionals = functionals or _functionals(model, problem.prior, tagged)
    with console.stage("tables"):
        point_inputs.read()
    with console.stage("data"):
        data = data_on(space) if data_on else build_data(model, problem, point_inputs, earlier)
    targets = point_inputs.targets
    with console.stage("points"), file.blaming("output.points"):
        probes = build_probes(model, problem.prior, targets)
    grid = grid or grid_layout(file, tagged)
    return PreparedProblem(
        file, point_inputs, tagged, space, model, problem, data, functionals, probes, grid
    )


def _has_padding(file: ProblemFile, tagged: TaggedMesh) -> bool:
    table = file.problem.mesh
    return bool(table.outline or table.is_around_points) and "padding" in tagged.names


def _functionals(model: ModelBuilder, prior: object, tagged: TaggedMesh) -> list[Functional]:
    """Build the functionals. Untagged ones leave out the padding if there is no forward model."""
    file = model.file
    functionals, tables = build_functionals(model, prior), file.problem.output.functionals
    if not functionals or file.problem.forward or not _has_padding(file, tagged):
        return functionals
    inside = tagged.cells_in("domain")
    return [replace(f, cells=inside) if tables[f.name].tag is None else f for f in functionals]


def _mesh_free_functionals(
    file: ProblemFile, space: bf.Space, tagged: TaggedMesh, sensors: NDArray
) -> list[Functional]:
    """Build the functionals with points of their own, which the mesh-free space must hold."""
    functionals, found = _functionals(ModelBuilder(file, space, tagged, None), None, tagged), []
    for each in functionals:
        tag = file.problem.output.functionals[each.name].tag
        may_overhang = file.problem.mesh.is_around_points and tag is None
        with file.blaming(each.key):
            found.append(each.mesh_free(space.V, sensors, len(functionals), may_overhang))
    return found
