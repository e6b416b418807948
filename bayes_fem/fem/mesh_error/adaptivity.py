"""Refining a mesh where its error is caused, until that is within a tolerance."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.mesh_error.estimate import (
    MAX_UNKNOWNS,
    checked_request,
    most_if_stretched,
)
from bayes_fem.fem.mesh_error.requests import carried
from bayes_fem.fem.refinement import Refinement, bisected, can_bisect, subdivided
from bayes_fem.fem.space import Space
from bayes_fem.fem.submeshes import origin_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.types import GivenField
from bayes_fem.posterior.mesh_error import KnowsMeshError, MeshError, MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.progress import DETAIL, progress_bar

logger = logging.getLogger("bayes_fem")

_MOST_STEPS = 60
# A step refines the cells that cause at least, and at most, these shares of an error.
_LEAST_SHARE, _MOST_SHARE = 0.15, 0.6
# A cell that causes this many times what the last chosen one does has all its edges cut.
_URGENT = 30.0
# A step that can add less than this share of unknowns is not worth its solve.
_LEAST_ROOM = 0.15
_ATTEMPTS = 4


@dataclass(frozen=True)
class Goal:
    """When to stop refining.

    Attributes:
        mean, std: The tolerances of the two errors.
        max_unknowns: No mesh has more nodes.
    """

    mean: float
    std: float
    max_unknowns: int

    def is_met(self, error: MeshError) -> bool:
        """Whether both errors are within their tolerances."""
        return error.is_within(self.mean, self.std)

    def is_near(self, error: MeshError) -> bool:
        """Whether a better estimate might find it met."""
        return error.is_within(2 * self.mean, 2 * self.std)

    def reachable(self, error: MeshError, dimension: int) -> "Goal":
        """The goal with a limit up to which the error of such a mesh can be estimated."""
        most = most_if_stretched(dimension) if error.is_stretched else self.max_unknowns
        return replace(self, max_unknowns=min(most, self.max_unknowns))

    def shortfall(self, error: MeshError, unknowns: int, steps: int) -> str:
        """How far refinement got, for a goal that it has not met."""
        limit = (
            f"{_MOST_STEPS} steps" if steps >= _MOST_STEPS else f"{self.max_unknowns:,} unknowns"
        )
        aim = f"{self.mean:g}" + f" and {self.std:g}" * (self.std != self.mean)
        return (
            f"refinement stopped at {unknowns:,} unknowns, for its limit is {limit}: the mesh's "
            f"error is still about {error.mean:.2g} sd in the mean and {error.std:.1%} in the sd, "
            f"where the aim was {aim}"
        )


@dataclass(frozen=True)
class Adaptation:
    """The result of `adapt`.

    Attributes:
        posterior: That of the same problem and data on the last mesh.
        space: The `Space` of u there, or that of the state if u does not fill the mesh. Its
            `coefficients.tags` hold the groups.
        error: The estimate for that mesh.
        is_within_tolerance: False if a limit stopped the refinement.
        unknowns: The number of nodes of each mesh, from the first to the last.
    """

    posterior: Posterior
    space: FiniteElements
    error: MeshError
    is_within_tolerance: bool
    unknowns: list[int]


def adapt(
    posterior: Posterior,
    tolerance: float,
    *,
    max_unknowns: int | None = None,
    cells: object = None,
    covariates: Sequence[GivenField] | None = None,
    at_points: bool = False,
    seed: int = 0,
) -> Adaptation:
    """Refine the mesh until both errors of `Posterior.mesh_error` are within a share. Collective.

    Straight simplices are refined where the error is caused, and other or stretched cells
    everywhere. If a limit is reached first, a `ModelWarning` says how far it got.

    Args:
        max_unknowns: The limit; by default 300,000 in 2D, and otherwise 100,000.
        cells, covariates, at_points, seed: As for `Posterior.mesh_error`.
    """
    space, model = posterior.space.whole, posterior.problem.views.model
    fills_mesh = isinstance(space, FiniteElements) and origin_of(space.mesh) is None
    if not fills_mesh:
        space = (model.range if model.has_state else getattr(model, "space", space)).whole
    if not isinstance(space, FiniteElements) or origin_of(space.mesh):
        raise InputError(f"adapt needs a posterior on finite elements, not on {space}")
    limit = MAX_UNKNOWNS[space.dimension] if max_unknowns is None else max_unknowns
    if not isinstance(limit, Integral) or limit < 1:
        raise InputError(f"max_unknowns must be a positive whole number, not {max_unknowns!r}")
    goal = Goal(positive(tolerance, "the tolerance"), tolerance, limit)
    request = checked_request(
        posterior, MeshErrorRequest(cells, covariates, seed=seed, at_points=at_points)
    )
    unknowns = [space.dofs]
    error = guiding_error(posterior, request, goal)
    with progress_bar("refinements") as task:
        while refinement := next_refinement(space, error, goal, len(unknowns) - 1):
            carry = Carrier(refinement, Space)
            posterior, space, request = carry(posterior), carry(space), carried(request, carry)
            unknowns.append(space.dofs)
            error = guiding_error(posterior, request, goal)
            task.advance(note=f"{space.dofs:,} unknowns")
    if not goal.is_met(error):
        goal = goal.reachable(error, space.dimension)
        warnings.warn(goal.shortfall(error, space.dofs, len(unknowns) - 1), ModelWarning, 2)
    return Adaptation(posterior, space, error, goal.is_met(error), unknowns)


def guiding_error(posterior: Posterior, request: MeshErrorRequest, goal: Goal) -> MeshError:
    """The estimate with its causes. The sd field is computed only near the goal. Collective."""
    space, request = posterior.space, replace(request, with_causes=True)
    assert isinstance(space, KnowsMeshError)
    error = space.mesh_error(posterior, replace(request, with_std=False))
    if request.with_std and error.is_rough and goal.is_near(error):
        error = space.mesh_error(posterior, request)
    logger.info("%s unknowns: %s", f"{posterior.space.whole.size:,}", error, extra=DETAIL)
    return error


def next_refinement(
    space: FiniteElements, error: MeshError, goal: Goal, steps: int
) -> Refinement | None:
    """The step towards a goal, after so many; None if that is met or at its limit. Collective."""
    goal = goal.reachable(error, space.dimension)
    mesh, room = space.mesh, goal.max_unknowns / space.dofs - 1
    if goal.is_met(error) or steps >= _MOST_STEPS or room < _LEAST_ROOM:
        return None
    # Bisecting a stretched cell makes angles near 180°, which gain no accuracy.
    if error.is_stretched or not can_bisect(mesh):
        return uniform_refinement(space, goal)
    assert error.causes is not None
    urgency = np.zeros(error.causes.shape[1])
    for causes, size, tolerance in zip(
        error.causes, (error.mean, error.std), (goal.mean, goal.std), strict=True
    ):
        if size > tolerance:
            share = np.clip(2.2 * (1 - 0.97 * tolerance / size), _LEAST_SHARE, _MOST_SHARE)
            urgency = np.maximum(urgency, causes / _threshold(space.comm, causes, causes, share))
    count = mesh.topology.index_map(space.dimension).size_global
    share = min(room / 1.5, space.comm.allreduce((urgency >= 1).sum()) / count)
    for _ in range(_ATTEMPTS):
        least = max(_threshold(space.comm, urgency, np.ones(len(urgency)), share), 1)
        halved, cut_once = (
            np.flatnonzero(urgency >= each * least).astype(np.int32) for each in (_URGENT, 1)
        )
        refinement = bisected(mesh, halved, cut_once)
        if _fits(refinement, space, goal):
            return refinement
        share *= 0.6
    return None


def uniform_refinement(space: FiniteElements, goal: Goal) -> Refinement | None:
    """Every edge halved; None if that would pass the goal's limit. Collective."""
    if space.dofs * 1.5**space.dimension > goal.max_unknowns:
        return None
    refinement = subdivided(space.mesh)
    return refinement if _fits(refinement, space, goal) else None


def _fits(refinement: Refinement, space: FiniteElements, goal: Goal) -> bool:
    nodes = fem.functionspace(refinement.fine, space.V.ufl_element()).dofmap.index_map
    return nodes.size_global <= goal.max_unknowns


def _threshold(comm: MPI.Comm, values: Array, weights: Array, share: float) -> float:
    """About the largest value such that those from it on have a share of all weights."""
    largest = comm.allreduce(values.max(initial=0), op=MPI.MAX)
    per_octave, octaves = 32, 60
    steps = -per_octave * np.log2(np.maximum(values / largest, 2.0**-octaves))
    bins = np.bincount((steps + 0.5).astype(int), weights, per_octave * octaves + 1)
    sums = comm.allreduce(bins).cumsum()
    last = int(np.argmax(sums >= share * sums[-1] * (1 - 1e-9)))
    return largest * math.pow(2, -(last + 0.5) / per_octave)
