"""A problem file carried as far as its posterior."""

import logging
from dataclasses import dataclass

from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.commands.reporting import Reporter
from bayes_fem.io import model
from bayes_fem.io.functionals import Functional, build_functionals
from bayes_fem.io.problem import OutputTable
from bayes_fem.io.problem_file import ProblemFile
from bayes_fem.io.results import check_sample_count

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    file: ProblemFile
    space: bf.Space
    data: model.Data
    points: NDArray
    functionals: list[Functional]
    posterior: bf.Posterior

    @property
    def output(self) -> OutputTable:
        return self.file.problem.output

    @property
    def seed(self) -> int:
        return self.file.problem.data.seed

    @property
    def sensors(self) -> bf.Sensors | None:
        return self.data.observed if isinstance(self.data.observed, bf.Sensors) else None


def solve_case(file: ProblemFile, comm: MPI.Comm, reporter: Reporter) -> Case:
    """What the output needs is checked first, so that a slip there wastes no solve. Collective."""
    _log.info("building the mesh")
    tagged = model.build_mesh(file, comm)
    space = model.space_on(file, tagged.mesh)
    reporter.expect(space.dofs)
    _log.info("setting up the model and the data for %s unknowns", f"{space.dofs:,}")
    with file.blaming("output.samples"):
        check_sample_count(file.problem.output.samples, space.dofs)
    points = model.output_points(file, space)
    functionals = build_functionals(file, tagged)
    problem = model.build_inverse_problem(file, space)
    data = model.build_data(file, space, problem)
    with file.blaming():
        posterior = problem.condition(
            data.observed, n=file.problem.noise.precision, tau=file.problem.prior.tau
        )
    return Case(file, space, data, points, functionals, posterior)
