"""Check that the problem is well posed, and that its mesh is fine enough."""

import argparse
import itertools
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from mpi4py import MPI

from bayes_fem import studies
from bayes_fem.app.building import model
from bayes_fem.app.building.data import build_data
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.problem_file.keys import StudySpec
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.app.study.mesh_hierarchy import MeshHierarchy
from bayes_fem.app.study.refine_report import RefineReport, is_open, progress_line
from bayes_fem.app.study.run import StudyRun, running_study
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.space import Space
from bayes_fem.studies.journal import Journal, no_journal
from bayes_fem.studies.refinement import LevelReport
from bayes_fem.studies.scope import is_in_theory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem refine`."""
    shared.add_problem(parser)
    shared.add_output(parser)
    shared.add_etas(parser)
    parser.add_argument("--finer", type=int, metavar="K", help="how often to halve h")
    parser.add_argument("--coarser", type=int, metavar="K", help="how often to double h, on a box")
    against = parser.add_mutually_exclusive_group()
    against.add_argument(
        "--reference",
        choices=["finest", "spectral", "manufactured"],
        default="finest",
        help="what errors are measured from; the last two need a box",
    )
    against.add_argument("--exact", metavar="EXPRESSION", help="the posterior mean, if it is known")
    parser.add_argument(
        "--trace-rtol",
        type=shared.positive,
        default=0.02,
        metavar="R",
        help="the relative standard error allowed in a trace that is estimated (default 0.02)",
    )
    parser.add_argument(
        "--skip-constants", action="store_true", help="leave out the checks of well-posedness"
    )


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Run the refinement study, save it in `arguments.out` and print its answers. Collective."""
    file = read_problem_file(arguments.problem, comm, StudySpec)
    with running_study(file, arguments, comm) as job:
        space = model.build_space(file, comm)
        meshes = MeshHierarchy(space, file.problem, arguments.coarser, arguments.finer)
        job.console.expect(meshes.spaces[-1].dofs)
        study = judged = _study(job, meshes, arguments, job.journal)
        if is_open(study.verdict(meshes.given)) and (more := meshes.open_ended()).may_refine:
            # The tables keep to the levels that were asked for, but the advice need not.
            job.console.say("These levels leave the answer open, so finer ones follow.")
            judged = _study(job, more, arguments, no_journal, shown_from=len(meshes.spaces))
        posed: studies.WellPosedness | str
        if arguments.skip_constants:
            posed = "Its checks were left out by --skip-constants."
        elif not is_in_theory(study.levels[0].problem):
            posed = "The theory does not cover this model."
        else:
            work = partial(studies.well_posedness_study, study.levels)
            posed = job.journal("well-posedness", studies.WellPosedness, work)
        report = RefineReport(study, posed, meshes, judged, file.problem.mesh)
        posterior = study.levels[meshes.given].posterior
        summary = {"lambda": posterior.lam, "reference": arguments.exact or arguments.reference}
        job.publish(
            summary | report.summary(),
            report.tables(),
            {"mean": posterior.mean},
            partial(_plot, study, meshes.given, posed),
            opening=report.text(),
        )
    print(f"Details are in {arguments.out.resolve()}")


def _study(
    job: StudyRun,
    meshes: MeshHierarchy,
    arguments: argparse.Namespace,
    journal: Journal,
    shown_from: int = 0,
) -> studies.RefinementStudy:
    levels = itertools.count()

    def show(level: LevelReport) -> None:
        if next(levels) >= shown_from:
            job.console.say(progress_line(level, job.console.seconds))

    def further(study: studies.RefinementStudy) -> Space | None:
        return meshes.refine() if meshes.may_refine and is_open(study.verdict(given)) else None

    file, given, space = job.file, meshes.given, meshes.spaces[meshes.given]
    table, build = file.problem.data, partial(model.build_inverse_problem, file)
    inputs: dict[str, Any] = {
        "trace_rtol": arguments.trace_rtol,
        "journal": journal,
        "on_level": show,
        "further": further,
    }
    if arguments.eta is not None:
        inputs["etas"] = arguments.eta
    # This also checks the data, and names the key that is at fault.
    observed = build_data(model.ModelBuilder(file, space), build(space)).observed
    if table.sensors or table.field:
        inputs["data"] = observed
    elif table.truth is not None:
        inputs["truth"] = model.coefficient(table.truth_of("u"), space)
    elif table.expression is not None:
        inputs["data"] = model.coefficient(table.expression, space)
    reference = arguments.reference
    if arguments.exact is not None:
        exact = model.coefficient(arguments.exact, space)
        reference = exact if callable(exact) else lambda _: exact
    n, tau = file.problem.noise.precision, fixed(file.problem.prior.tau)
    with warnings.catch_warnings():
        # The verdict says this where it matters.
        warnings.filterwarnings("ignore", "the order in L2 has not settled", ModelWarning)
        return studies.refinement_study(
            meshes.spaces, build, n=n, tau=tau, reference=reference, seed=table.seed, **inputs
        )


def _plot(
    study: studies.RefinementStudy, given: int, posed: studies.WellPosedness | str, folder: Path
) -> None:
    from bayes_fem.plot import figures
    from bayes_fem.plot import studies as plots

    figures.save_png(plots.refinement(study, given), folder / "refinement.png")
    if not isinstance(posed, str) and posed.constants.levels[0].assumptions:
        figure = plots.well_posedness(posed.constants, posed.growth)
        figures.save_png(figure, folder / "well_posedness.png")
