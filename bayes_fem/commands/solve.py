"""Compute the posterior of a problem file."""

import argparse
import logging
from functools import partial
from pathlib import Path
from typing import Any

from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.commands.form_cache import exclusive_form_cache
from bayes_fem.commands.reporting import Reporter, reporting
from bayes_fem.io import model
from bayes_fem.io.folder import check_destination
from bayes_fem.io.problem_file import ProblemFile, read_problem_file
from bayes_fem.io.results import write_table, writing_results
from bayes_fem.parallel import on_root
from bayes_fem.plot import plot_fields

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("problem", type=Path, help="a TOML file; `bayes-fem init` writes one")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="the folder for the results"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="show progress from the start")


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    file = read_problem_file(arguments.problem, comm)
    on_root(comm, lambda: check_destination(arguments.out))
    with reporting(comm, arguments.verbose) as reporter, exclusive_form_cache(comm):
        summary = _solve(file, arguments.out, comm, reporter)
    print(
        f"Solved for {summary['dofs']:,} unknowns on {comm.size} rank(s) "
        f"in {summary['seconds']['total']:.1f} s."
    )
    if "mean_l2_error" in summary:
        error, norm = summary["mean_l2_error"], summary["truth_l2_norm"]
        print(f"L2 distance of the mean from the truth: {error:.3g} (the truth's norm: {norm:.3g})")
    print(f"Results are in {arguments.out.resolve()}")


def _solve(file: ProblemFile, out: Path, comm: MPI.Comm, reporter: Reporter) -> dict[str, Any]:
    _log.info("building the mesh")
    space = model.build_space(file, comm)
    reporter.expect(space.dofs)
    _log.info("setting up the model and the data for %s unknowns", f"{space.dofs:,}")
    points = model.output_points(file, space)
    problem = model.build_inverse_problem(file, space)
    data = model.build_data(file, space, problem)

    with file.blaming():
        posterior = problem.condition(
            data.observed, n=file.problem.noise.precision, tau=file.problem.prior.tau
        )
    fields = {"mean": posterior.mean, "state": posterior.state}
    reported = {"mean": posterior.mean, "state_mean": posterior.state}
    at_points = {name: bf.evaluate(f, points) for name, f in reported.items() if len(points)}
    summary: dict[str, Any] = {
        "problem": file.problem.model_dump(exclude_none=True),
        "problem_file": str(file.path.resolve()),
        "lambda": posterior.lam,
        "iterations": posterior.iterations,
        "seconds": {"mean": posterior.seconds},
        "mean_l2_norm": space.norm(posterior.mean),
        "points": {name: at_points[name].tolist() if at_points else [] for name in reported},
    }
    if data.truth is not None:
        fields["truth"] = data.truth
        error = posterior.mean.copy()
        error.x.array[:] -= data.truth.x.array
        summary |= {"truth_l2_norm": space.norm(data.truth), "mean_l2_error": space.norm(error)}

    tables = {"points.csv": (points, at_points)} if at_points else {}
    sensors = data.observed if isinstance(data.observed, bf.Sensors) else None
    if sensors is None:
        fields["data"] = data.observed
    else:
        assert sensors.values is not None
        fitted = bf.evaluate(posterior.state, sensors.points)
        tables["sensors.csv"] = (sensors.points, {"value": sensors.values, "state_mean": fitted})

    _log.info("writing the results")
    with writing_results(out, fields, summary) as staging:
        for name, table in tables.items():
            on_root(comm, partial(write_table, staging / name, *table))
        if file.problem.output.plots:
            _plot(staging / "posterior.png", fields, sensors, file.problem.forward is not None)
        summary["warnings"] = reporter.caveats()
        summary["seconds"]["total"] = reporter.seconds
    return summary


def _plot(
    path: Path, fields: dict[str, fem.Function], sensors: bf.Sensors | None, has_forward: bool
) -> None:
    # Without a forward operator the state is the mean over again.
    distinct = {name: field for name, field in fields.items() if has_forward or name != "state"}
    plot_fields(path, distinct, *([] if sensors is None else [sensors.points, sensors.values]))
