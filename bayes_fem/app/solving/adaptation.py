"""Refining the mesh of a solved problem until its error is within `mesh.tolerance`."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import bayes_fem as bf
from bayes_fem.app.building.data import Dataset
from bayes_fem.app.reporting.console import Console
from bayes_fem.app.solving.preparation import fit_marked
from bayes_fem.app.solving.prepared import set_up
from bayes_fem.app.solving.solved import Refined, SolvedProblem, conditioned
from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.mesh_error.adaptivity import (
    MAX_UNKNOWNS,
    Goal,
    guiding_error,
    next_refinement,
    uniform_refinement,
)
from bayes_fem.fem.mesh_error.estimate import carried
from bayes_fem.fem.refinement import Refinement
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.posterior.mesh_error import FINE_MEAN, FINE_STD, MeshError
from bayes_fem.progress import progress_bar

# By dimension, how far a mesh of the program's own is refined if the user has not asked for it.
_MODEST_UNKNOWNS = {1: 20_000, 2: 20_000, 3: 8000}
# These stages run again on each mesh, and repeat those of their warnings that still apply.
_REPEATED_STAGES = "space", "model", "fit", "posterior"


def refine_to_tolerance(solved: SolvedProblem, console: Console) -> SolvedProblem:
    """Solve on finer meshes until the file's goal is met or at its limit. Collective.

    The data stay those of the first mesh. Fitted values are held while the mesh changes, and are
    fitted again on each mesh that would be the last for them.
    """
    if (goal := _goal(solved)) is None:
        return solved
    last, unknowns = solved, [solved.space.dofs]
    try:
        with progress_bar("meshes") as task:
            for found, error in _solutions(solved, goal, unknowns, console):
                reachable = goal.reachable(error, found.space.dimension)
                last = replace(found, refined=Refined(reachable, error, unknowns.copy(), solved))
                task.advance(note=f"{found.space.dofs:,} unknowns")
    except (ConvergenceError, InputError) as cause:
        if solved.file.problem.mesh.tolerance is not None:
            raise
        # Nobody asked for finer meshes, so their failure must not cost the result.
        warnings.warn(f"the mesh could not be refined further, since {cause}", ModelWarning, 1)
    return last


def _solutions(
    solved: SolvedProblem, goal: Goal, unknowns: list[int], console: Console
) -> Iterator[tuple[SolvedProblem, MeshError]]:
    """The problem on each mesh on which it is solved in full. Every mesh adds to `unknowns`."""
    while True:
        tagged, data = solved.tagged, solved.data
        space: Any = solved.space
        with console.stage("mesh_error"):
            posterior, request = solved.representative, solved.mesh_error_request
            error = guiding_error(posterior, request, goal)
        yield solved, error
        with console.stage("refinement"):
            if not (refinement := _next_for(solved, error, goal, len(unknowns) - 1)):
                return
            tagged = _refined(tagged, refinement)
            while solved.is_plain and solved.file.problem.fitted and not solved.fit_may_hide_error:
                carry = Carrier(refinement, bf.Space)
                posterior, request = carry(posterior), carried(request, carry)
                error = guiding_error(posterior, replace(request, with_std=False), goal)
                if not (following := next_refinement(carry(space), error, goal, len(unknowns))):
                    break
                space, data, refinement = carry(space), data.carried(carry), following
                tagged = _refined(tagged, refinement)
                unknowns.append(space.dofs)
        solved = _solved_on(tagged, solved, data, space, refinement, console)
        unknowns.append(solved.space.dofs)


def _next_for(solved: SolvedProblem, error: MeshError, goal: Goal, steps: int) -> Refinement | None:
    assert isinstance(solved.space, bf.Space)
    if solved.fit_may_hide_error:
        return uniform_refinement(solved.space, goal)
    return next_refinement(solved.space, error, goal, steps)


def _goal(solved: SolvedProblem) -> Goal | None:
    """The file's tolerance, or that of a mesh which the program has made and so answers for."""
    table, space = solved.file.problem.mesh, solved.space
    if not isinstance(space, bf.Space) or not table.estimate_error:
        return None
    if table.tolerance is not None:
        limit = table.max_unknowns or MAX_UNKNOWNS[space.dimension]
        return Goal(table.tolerance, table.tolerance, limit)
    # In time, a finer mesh costs too much to be taken unasked.
    if table.is_left_to_program and not solved.is_timed:
        return Goal(FINE_MEAN, FINE_STD, table.max_unknowns or _MODEST_UNKNOWNS[space.dimension])
    return None


def _refined(tagged: TaggedMesh, refinement: Refinement) -> TaggedMesh:
    cell_tags, facet_tags = (
        None if tags is None else refinement.tags(tags)
        for tags in (tagged.cell_tags, tagged.facet_tags)
    )
    return TaggedMesh(refinement.fine, cell_tags, facet_tags, tagged.names)


def _solved_on(
    tagged: TaggedMesh,
    earlier: SolvedProblem,
    data: Dataset,
    space: bf.Space,
    refinement: Refinement,
    console: Console,
) -> SolvedProblem:
    """Set the problem up, fit and solve it on a refinement of the `space` that holds the `data`."""

    def data_on(fine: bf.Space) -> Dataset:
        carry = Carrier(refinement, bf.Space)
        carry.adopt(space, fine)
        return data.carried(carry)

    mark = console.mark()
    likely_range = earlier.fit.values.get("range") if earlier.fit else None
    # Data of any other view of u need the model on the new mesh, so they are built again.
    kept: dict[str, Any] = {"data_on": data_on} if earlier.is_plain else {"earlier": data}
    prepared = set_up(earlier.file, earlier.point_inputs, tagged, likely_range, console, **kept)
    solved = conditioned(prepared, fit_marked(prepared, console), console)
    console.forget_before(mark, _REPEATED_STAGES)
    return solved
