"""Check that the problem is well posed, and that its mesh is fine enough."""

import argparse
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mpi4py import MPI

from bayes_fem import studies
from bayes_fem.app.building import model
from bayes_fem.app.building.data import build_data
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.problem_file.keys import StudySpec
from bayes_fem.app.problem_file.reader import ProblemFile, read_problem_file
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.app.reporting import tables
from bayes_fem.app.study.mesh_hierarchy import mesh_hierarchy
from bayes_fem.app.study.run import running_study
from bayes_fem.errors import ModelWarning
from bayes_fem.fem.space import Space
from bayes_fem.studies.constants import Constants
from bayes_fem.studies.journal import Journal
from bayes_fem.studies.orders import Convergence
from bayes_fem.studies.scope import is_in_theory
from bayes_fem.theory import Exponents

# The constants take thousands of solves, so they are left out on levels with more unknowns.
_LARGEST_FOR_CONSTANTS = {1: 600, 2: 5000, 3: 1000}
# The growth of B⁻¹ is measured on the first level with so many unknowns.
_ENOUGH_FOR_GROWTH = 700
_HEADINGS = {
    "constants": "Constants of well-posedness, by the number of unknowns (Lax–Milgram needs "
    "coercivity/lambda ≥ 1 and stability ≤ 1)",
    "inverse_growth": "The norms of B⁻¹ grow like lambda^-a, with a (Propositions 6.1 and 6.2)",
    "galerkin": "Galerkin orthogonality and Céa's bound in X^1, for subspaces of one mesh. They do "
    "not hold\nbetween meshes: B is a mixed discretisation, not the continuous form on a subspace",
    "refinement": "Errors under refinement",
}


@dataclass(frozen=True)
class _WellPosedness:
    constants: studies.ConstantsStudy
    growth: studies.GrowthStudy | None
    galerkin: list[studies.GalerkinStep]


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
        default=0.01,
        metavar="R",
        help="the relative standard error allowed in a trace that is estimated (default 0.01)",
    )
    parser.add_argument(
        "--skip-constants", action="store_true", help="leave out the checks of well-posedness"
    )


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Run the refinement study, save it in `arguments.out` and print its tables. Collective."""
    file = read_problem_file(arguments.problem, comm, StudySpec)
    with running_study(file, arguments, comm) as job:
        space = model.build_space(file, comm)
        spaces, given = mesh_hierarchy(space, file.problem, arguments.coarser, arguments.finer)
        job.console.expect(spaces[-1].dofs)
        study = _study(file, spaces, space, arguments, job.journal)
        checks = None if arguments.skip_constants else _well_posedness(study, spaces, job.journal)
        rows = dict(_check_tables(checks, spaces)) if checks else {}
        rows["refinement"] = _refinement_table(study, spaces)
        verdict, posterior = study.verdict(given), study.levels[given].posterior
        summary: dict[str, Any] = {
            "lambda": posterior.lam,
            "reference": arguments.exact or arguments.reference,
            "orders": {name: each.order for name, each in _quantities(study).items()},
            "verdict": asdict(verdict)
            | {"fine_enough": verdict.is_fine_enough, "text": str(verdict)},
            **({"growing": checks.constants.growing} if checks else {}),
        }
        job.publish(summary, rows, {"mean": posterior.mean}, partial(_plot, study, given, checks))
    for name, table in rows.items():
        against = f" (reference: {summary['reference']})" if name == "refinement" else ""
        print(f"{_HEADINGS[name]}{against}\n\n{tables.text(_abridged(name, table))}\n")
    print(verdict)
    print(f"Results are in {arguments.out.resolve()}")


def _study(
    file: ProblemFile,
    spaces: list[Space],
    space: Space,
    arguments: argparse.Namespace,
    journal: Journal,
) -> studies.RefinementStudy:
    table, build = file.problem.data, partial(model.build_inverse_problem, file)
    inputs: dict[str, Any] = {"trace_rtol": arguments.trace_rtol, "journal": journal}
    if arguments.eta is not None:
        inputs["etas"] = arguments.eta
    # This also checks the data, and names the key that is at fault.
    observed = build_data(file, space, build(space)).observed
    if table.sensors or table.field:
        inputs["data"] = observed
    elif table.truth is not None:
        inputs["truth"] = model.coefficient(table.truth, space)
    elif table.expression is not None:
        inputs["data"] = model.coefficient(table.expression, space)
    reference = arguments.reference
    if arguments.exact is not None:
        exact = model.coefficient(arguments.exact, space)
        reference = exact if callable(exact) else lambda _: exact
    n, tau = file.problem.noise.precision, fixed(file.problem.prior.tau)
    return studies.refinement_study(
        spaces, build, n=n, tau=tau, reference=reference, seed=table.seed, **inputs
    )


def _well_posedness(
    study: studies.RefinementStudy, spaces: list[Space], journal: Journal
) -> _WellPosedness | None:
    if not is_in_theory(study.levels[0].problem):
        caveat = "the theory does not cover this model, so its constants are left out"
        warnings.warn(caveat, ModelWarning, stacklevel=1)
        return None
    small = sum(space.dofs <= _LARGEST_FOR_CONSTANTS[space.dimension] for space in spaces)
    levels = study.levels[: max(small, 2)]
    large = (level for level in levels if level.problem.space.size >= _ENOUGH_FOR_GROWTH)
    level, growth = next(large, levels[-1]), None
    if level.posterior.equations.readings is None and Exponents.of(level.problem).has_rate:
        work = partial(studies.growth_study, level.problem)
        growth = journal("the growth of the inverse", studies.GrowthStudy, work)
    return _WellPosedness(
        studies.constants_study(levels, journal),
        growth if growth and growth.lams else None,
        studies.galerkin_study(level),
    )


def _check_tables(
    checks: _WellPosedness, spaces: list[Space]
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    yield (
        "constants",
        [
            {"dofs": space.dofs} | _constants_row(constants)
            for space, constants in zip(spaces, checks.constants.levels, strict=False)
        ],
    )
    if checks.growth:
        cases = checks.growth.cases.items()
        yield (
            "inverse_growth",
            [{"norm": k, "bound": v.bound, "fitted": v.fitted} for k, v in cases],
        )
    yield "galerkin", [asdict(step) for step in checks.galerkin]


def _constants_row(constants: Constants) -> dict[str, float]:
    norms = {
        "coercivity": constants.coercivity,
        "coercivity/lambda": constants.coercivity.power(1, 1 / constants.lam),
        "continuity": constants.continuity,
        **constants.assumptions,
        **{f"lipschitz_{name}": norm for name, norm in constants.lipschitz.items()},
    }
    row = {"stability": constants.stability}
    for name, norm in norms.items():
        row |= {name: norm.value, f"{name}_error": norm.error}
    return row


def _quantities(study: studies.RefinementStudy) -> dict[str, Convergence]:
    assert study.trace is not None
    in_scale = {f"x^{eta:g}": each for eta, each in study.scale.items()}
    return {"l2": study.l2, "h1": study.h1, **in_scale, "trace": study.trace.convergence}


def _refinement_table(study: studies.RefinementStudy, spaces: list[Space]) -> list[dict[str, Any]]:
    assert study.trace is not None
    rows = []
    for level, (space, h) in enumerate(zip(spaces, study.sizes, strict=True)):
        trace = study.trace.values[level]
        row: dict[str, Any] = {"dofs": space.dofs, "h": h}
        row |= {"trace": trace.value, "trace_error": trace.error}
        for name, each in _quantities(study).items():
            row |= {f"{name}_gap": each.errors[level], f"{name}_order": each.orders[level]}
        rows.append(row)
    return rows


def _abridged(name: str, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Shorten a table for the terminal: one column for each mesh, and no errors of constants."""
    if name not in ("constants", "refinement"):
        return rows
    keys = [key for key in rows[0] if name == "refinement" or not key.endswith("_error")]
    return [{"dofs": key} | {str(row["dofs"]): row[key] for row in rows} for key in keys[1:]]


def _plot(
    study: studies.RefinementStudy, given: int, checks: _WellPosedness | None, folder: Path
) -> None:
    from bayes_fem.plot import figures
    from bayes_fem.plot import studies as plots

    figures.save_png(plots.refinement(study, given), folder / "refinement.png")
    if checks and checks.constants.levels[0].assumptions:
        figure = plots.well_posedness(study.sizes, checks.constants, checks.growth)
        figures.save_png(figure, folder / "well_posedness.png")
