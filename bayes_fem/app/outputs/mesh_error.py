"""What `solve` reports of the error that the mesh causes."""

import warnings

from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import Refined, SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.posterior.mesh_error import FINE_MEAN, FINE_STD, MeshError


def mesh_error(solved: SolvedProblem, report: Report) -> None:
    """Report the estimate, and warn if the mesh is too coarse. Collective."""
    if (error := solved.mesh_error) is None:
        return
    if (refined := solved.refined) is not None:
        _put_refinement(refined, report)
    needed = error.size_for()
    for key in ("mean", "std", "point_std", "cell_size"):
        report.put(f"mesh_error.{key}", getattr(error, key))
    report.put("mesh_error.cell_size_needed", needed)
    report.put_accuracy("mesh_error", "estimated")

    sizes = f"about {error.mean:.2g} sd in the mean and {_percent(error.std)} in the sd"
    if not error.mean and not error.std:
        report.lines.append("Error due to the mesh: none at its nodes and at the points.")
        return
    if solved.fit_may_hide_error:
        report.lines.append(f"Error due to the mesh: {sizes}, if the fitted values are right.")
        warnings.warn(
            "the fit finds little but noise, and the mesh may be the cause, since it has too few "
            "nodes to tell the sensors apart; use a finer one, or set mesh.tolerance",
            ModelWarning,
            stacklevel=1,
        )
        return
    advice = _advice(solved, error, needed)
    report.lines.append(f"Error due to the mesh: {sizes}; {advice}.")
    if refined is not None and not refined.goal.is_met(error):
        shortfall = refined.goal.shortfall(error, refined.unknowns[-1], len(refined.unknowns) - 1)
        warnings.warn(f"{shortfall}; {_remedy(solved, error)}", ModelWarning, 1)
    elif not error.is_fine_enough and refined is None:
        warnings.warn(f"the mesh is too coarse: its error is {sizes}; {advice}", ModelWarning, 1)


def _put_refinement(refined: Refined, report: Report) -> None:
    goal, unknowns = refined.goal, refined.unknowns
    report.put("mesh_error.tolerance", {"mean": goal.mean, "std": goal.std})
    report.put("mesh_error.within_tolerance", goal.is_met(refined.error))
    report.put("mesh_error.max_unknowns", goal.max_unknowns)
    report.put("mesh_error.unknowns", unknowns)
    if len(unknowns) > 1:
        report.lines.append(
            f"Refined the mesh in {len(unknowns) - 1} step(s), "
            f"from {unknowns[0]:,} to {unknowns[-1]:,} unknowns."
        )


def _advice(solved: SolvedProblem, error: MeshError, needed: float | None) -> str:
    if error.is_fine_enough:
        return "the mesh is fine enough"
    if needed is None or error.cell_size is None:
        return "it comes from the approximation for very many readings"
    if solved.refined is not None:
        is_met = solved.refined.goal.is_met(error)
        return "that is within mesh.tolerance" if is_met else _remedy(solved, error)
    aims = [f"that in the mean to {FINE_MEAN:g} sd"] * (error.mean > FINE_MEAN)
    aims += [f"that in the sd to {FINE_STD:.0%}"] * (error.std > FINE_STD)
    return (
        f"mesh.tolerance = {FINE_STD:g} would lower {' and '.join(aims)}, and so might cells "
        f"{error.cell_size / needed:.2g} times smaller, of size {needed:.2g}"
    )


def _remedy(solved: SolvedProblem, error: MeshError) -> str:
    """What to do if refinement has stopped short of its goal."""
    if error.is_stretched:
        return "start from cells that are less long and thin"
    table = solved.file.problem.mesh
    can_rise = table.degree < 3 and table.mass == "consistent"
    return "raise mesh.max_unknowns" + " or mesh.degree" * can_rise


def _percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 0.995 else f"{share:.0%}"
