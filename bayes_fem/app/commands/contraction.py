"""Measure the rate of contraction, beside the one that the theory predicts."""

import argparse
import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.app.building import model
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.problem_file.keys import ModelOnlySpec
from bayes_fem.app.problem_file.reader import ProblemFile, read_problem_file
from bayes_fem.app.reporting import tables
from bayes_fem.app.study.run import running_study
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.space import Space
from bayes_fem.spectral import SineSpace
from bayes_fem.studies import ContractionStudy, contraction_study
from bayes_fem.studies.contraction import Point
from bayes_fem.studies.journal import Journal
from bayes_fem.studies.resolution import highest_wavenumber
from bayes_fem.studies.scope import field_equations, require_sine_basis
from bayes_fem.studies.slopes import LEAST_POINTS
from bayes_fem.studies.spectral_reference import sine_space_like
from bayes_fem.theory import DiagonalRate, Exponents

_MOST_LEVELS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem contraction`."""
    shared.add_problem(parser)
    shared.add_gamma(parser)
    shared.add_output(parser)
    shared.add_etas(parser)
    parser.add_argument(
        "--truth",
        nargs="?",
        const="",
        metavar="EXPRESSION",
        help="your own truth in place of the built-in one; without an expression, data.truth",
    )
    parser.add_argument("--levels", type=int, default=8, help="how many values of n (default 8)")
    parser.add_argument(
        "--n-range",
        type=shared.positive,
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="by default, the range that the mesh resolves",
    )
    parser.add_argument(
        "--spectral",
        type=int,
        nargs="?",
        const=0,
        metavar="MODES",
        help="use the sine basis, with so many modes a side; by default as many as the mesh has",
    )
    parser.add_argument(
        "--rate",
        choices=["general", "diagonal", "fixed-tau"],
        default="general",
        help="where τ(n) and the prediction come from: see `bayes-fem rates`",
    )


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Run the contraction study, save it in `arguments.out` and print its tables. Collective."""
    file = read_problem_file(arguments.problem, comm, ModelOnlySpec)
    if not LEAST_POINTS <= arguments.levels <= _MOST_LEVELS:
        raise InputError(f"--levels must be from {LEAST_POINTS} to {_MOST_LEVELS}")
    with running_study(file, arguments, comm) as job:
        space = model.build_space(file, comm)
        job.console.expect(space.dofs)
        study, dofs = _study(file, space, arguments, job.journal)
        rows = {
            "contraction": [_row(point) for point in study.points],
            "mean_errors": [
                {"eta": eta, "predicted": each.predicted, "fitted": each.fitted}
                for eta, each in study.mean_errors.items()
            ],
        }
        summary: dict[str, Any] = {
            "dofs": dofs,
            "gamma": arguments.gamma,
            "rate": arguments.rate,
            "basis": "finite elements" if arguments.spectral is None else "sines",
            "truth": "built in" if arguments.truth is None else _own_truth(file, arguments),
            "exponent": {"predicted": study.exponent.predicted}
            | tables.slope_entries("fitted", study.exponent.fitted),
        }
        job.publish(summary, rows, {"truth": space.interpolate(study.truth)}, partial(_plot, study))
    shown = ("n", "tau", "knee", "resolved", "bias_squared", "noise_variance", "spread", "spc")
    print(f"Truth: {summary['truth']}, with gamma = {arguments.gamma:g}\n")
    print(tables.text([{key: row[key] for key in shown} for row in rows["contraction"]]))
    print("\nE|m - truth|^2 in X^eta falls like n^-h, with h:\n")
    print(tables.text(rows["mean_errors"]))
    fitted, predicted = study.exponent.fitted or "not fitted", study.exponent.predicted
    print(f"\nThe posterior contracts like n^-e, with e = {fitted}; predicted {predicted:.3f}.")
    print(f"Results are in {arguments.out.resolve()}")


def _study(
    file: ProblemFile, space: Space, arguments: argparse.Namespace, journal: Journal
) -> tuple[ContractionStudy, int]:
    """Run the study, and return it with the number of unknowns in the basis that it used."""
    basis: Space | SineSpace = space
    if arguments.spectral is not None:
        require_sine_basis(model.build_inverse_problem(file, space), space)
        side = space.volume ** (1 / space.dimension)
        modes = arguments.spectral or math.ceil(highest_wavenumber(space) * side - 1e-6)
        basis = sine_space_like(space, modes)
    problem, rate, truth = model.build_inverse_problem(file, basis), None, None
    if file.problem.data.sensors:
        caveat = "the rates are for an observed field, so this study leaves out the sensors"
        warnings.warn(caveat, ModelWarning, stacklevel=1)
    if arguments.rate != "general":
        rate = DiagonalRate(Exponents.of(problem), arguments.gamma, arguments.rate == "fixed-tau")
        if not field_equations(problem, 1.0, 1.0).is_diagonal:
            caveat = "q or r varies, and the diagonal rates are proved only if neither does"
            warnings.warn(caveat, ModelWarning, stacklevel=1)
    if arguments.truth is not None:
        truth = model.coefficient(_own_truth(file, arguments), space)
    n = arguments.levels
    if arguments.n_range:
        low, high = arguments.n_range
        n = np.geomspace(low, high, n).tolist()
    study = contraction_study(
        problem,
        arguments.gamma,
        truth=truth,
        n=n,
        rate=rate,
        etas=arguments.eta,
        seed=file.problem.data.seed,
        journal=journal,
    )
    return study, basis.dofs


def _own_truth(file: ProblemFile, arguments: argparse.Namespace) -> float | str:
    formula = arguments.truth or file.problem.data.truth_of("u")
    if formula is None:
        raise InputError(f"--truth needs an expression, since {file.path} has no data.truth")
    return formula


def _row(point: Point) -> dict[str, Any]:
    row = {
        "n": point.n,
        "tau": point.tau,
        "knee": point.crossover,
        "resolved": point.is_resolved,
        "bias_squared": point.bias_squared,
    }
    estimates = {"noise_variance": point.noise_variance, "spread": point.spread, "spc": point.spc}
    estimates |= {f"mean_error_{eta:.3g}": each for eta, each in point.mean_errors.items()}
    for name, each in estimates.items():
        row |= {name: each.value, f"{name}_error": each.error}
    return row


def _plot(study: ContractionStudy, folder: Path) -> None:
    from bayes_fem.plot import figures, studies

    figures.save_png(studies.contraction(study), folder / "contraction.png")
