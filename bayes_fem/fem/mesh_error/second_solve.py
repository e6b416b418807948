"""The mesh's error of any model that can be carried to a finer mesh, by solving it there.

The distance between the two posteriors is most of the error. The rest is extrapolated, with the
order of convergence that a third mesh shows if it is cheap, or else with a cautious one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dolfinx.mesh import Mesh

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.mesh_error.cells import Cells
from bayes_fem.fem.mesh_error.requests import carried, mean_with_trend, std_with_trend
from bayes_fem.fem.refinement import cell_count, subdivided
from bayes_fem.fem.submeshes import origin_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.types import Field
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior

_USUAL_ORDER, _LEAST_ORDER, _HIGHEST_ORDER = 1.5, 1.0, 3.0
# By dimension, the most cells that a third mesh may have.
_MOST_CELLS = {1: 5000, 2: 5000, 3: 6000}
# The search for a mode costs about as much as so many linear posteriors.
_SOLVES_FOR_MODE = 10
# Without the sd field, its norm comes from a trace with this standard error.
_TRACE_RTOL = 0.02


@dataclass(frozen=True)
class _Change:
    """How a posterior changes on a finer mesh, as shares of the norm of the sd there.

    Attributes:
        sizes: The changes of the mean, of the sd field, and of the sd at points.
        causes: For the first two, their squares in each coarse cell; None unless u fills the mesh.
        is_exact: Whether no sampling enters.
    """

    sizes: Array
    causes: Array | None
    is_exact: bool


def by_solving_again(
    posterior: Posterior, request: MeshErrorRequest, make_space: Callable[..., Any]
) -> MeshError:
    """The `MeshError` for a checked request; `make_space` is `Space`. Collective."""
    mesh = _root_mesh(posterior.space)
    carry, comm, dimension = Carrier(subdivided(mesh), make_space), mesh.comm, mesh.topology.dim
    try:
        fine = carry(posterior)
    except InputError as error:
        raise InputError(
            f"the mesh's error cannot be estimated, since {error}. For a matrix or a class of your "
            "own, build the problem on a finer mesh, and compare"
        ) from error
    change, orders, parts = _change(posterior, request, [carry]), np.full(3, _USUAL_ORDER), 2.0
    most = _MOST_CELLS[dimension] / (1 if posterior.is_gaussian else _SOLVES_FOR_MODE)
    if mesh.topology.index_map(dimension).size_global * 4**dimension <= most:
        further = Carrier(subdivided(carry.mesh), make_space)
        second = _change(fine, carried(request, carry), [further])
        seen = np.log2((change.sizes + 1e-12) / (second.sizes + 1e-12))
        # Sampled sds, and sds at points, change by too little to show an order.
        known = slice(2 if change.is_exact and second.is_exact and request.with_std else 1)
        orders[known] = np.clip(seen, _LEAST_ORDER, _HIGHEST_ORDER)[known]
        change, parts = _change(posterior, request, [carry, further]), 4.0
    if not np.isfinite(errors := change.sizes / (1 - parts**-orders)).all():
        raise ConvergenceError("the estimate of the mesh's error is not finite")
    # An error of the state may show far from its cause, so every cell gets a share.
    diameters = mesh.h(dimension, np.arange(cell_count(mesh), dtype=np.int32))
    causes = np.tile(_shares(diameters ** (dimension + 4), comm), (2, 1))
    if change.causes is not None:
        causes = (causes + [_shares(each, comm) for each in change.causes]) / 2
    size = math.exp(comm.allreduce(_shares(causes.sum(axis=0), comm) @ np.log(diameters)))
    if request.at_points:
        errors[1] = errors[1:].max()
    mean, std, at_points = map(float, errors)
    return MeshError(
        mean,
        std,
        max(at_points, std),
        size / dimension**0.5,
        (float(orders[0]), float(orders[1])),
        errors[:2, None] * causes,
        not request.with_std,
    )


def is_scalar_field(space: Any) -> bool:
    """Whether the unknown is one scalar field on the whole mesh."""
    return isinstance(space, FiniteElements) and not space.shape and not origin_of(space.mesh)


def _change(coarse: Posterior, request: MeshErrorRequest, steps: Sequence[Carrier]) -> _Change:
    """That from a posterior to the one on the mesh that some refinements lead to."""
    fine, on_fine, spaces = coarse, request, []
    for carry in steps:
        spaces.append(fine.space)
        fine, on_fine = carry(fine), carried(on_fine, carry)
    space, squares = fine.space, _Squares(fine.space, on_fine.cells)

    def moved(field: Field) -> Field:
        for carry, own in zip(steps, spaces, strict=True):
            field = carry.field(own, field)
        return field

    def difference(old: Field, new: Field) -> Field:
        return space.combined([(1.0, moved(old)), (-1.0, new)])

    def in_coarse_cells(field: Field) -> Array:
        values = squares.in_cells(field)
        for carry in reversed(steps):
            values = carry.refinement.to_parents(values)
        return values

    means = mean_with_trend(coarse, request.covariates), mean_with_trend(fine, on_fine.covariates)
    fields = [difference(*means)] * 2
    is_whole = request.cells is None and not request.covariates and squares.is_one_part
    traces = [x.trace(rtol=_TRACE_RTOL, seed=request.seed) for x in (coarse, fine) if is_whole]
    at_points = _change_of_root(*traces) if traces else 0.0
    if traces and not request.with_std:
        of_sd, is_exact = np.array([traces[1].value]), traces[1].exact
        of_change = at_points**2 * of_sd
    else:
        old, new = std_with_trend(coarse, request), std_with_trend(fine, on_fine)
        fields[1], is_exact = difference(old.value, new.value), old.exact and new.exact
        # The noise of two sampled fields adds to the square of their difference.
        noise = squares(moved(old.error)) + squares(new.error)
        of_sd, of_change = squares(new.value), np.maximum(squares(fields[1]) - noise, 0)
    # The parts of a joint unknown have units of their own, so the worst of them counts.
    sizes = np.sqrt((np.array([squares(fields[0]), of_change]) / of_sd).max(axis=1))
    causes = np.array(list(map(in_coarse_cells, fields))) if is_scalar_field(space) else None
    return _Change(np.append(sizes, at_points), causes, is_exact)


def _change_of_root(old: Estimate[float], new: Estimate[float]) -> float:
    """The relative change of the root of a trace, beyond what its errors explain."""
    square = max((old.value - new.value) ** 2 - old.error**2 - new.error**2, 0)
    return math.sqrt(square) / (new.value + math.sqrt(old.value * new.value))


class _Squares:
    """The squared L² norm of each part of a field, on some cells or all. Collective."""

    def __init__(self, space: Any, cells: Any) -> None:
        self._space, self._chosen, self.is_one_part = space, cells, not hasattr(space, "parts")
        self._cells = Cells(space) if is_scalar_field(space) else None

    def __call__(self, field: Field) -> Array:
        space = self._space
        if self._chosen is not None:
            return np.array([space.comm.allreduce(self.in_cells(field).sum())])
        if self.is_one_part:
            return np.array([space.norm(field) ** 2])
        pairs = zip(space.parts.values(), space.split(field), strict=True)
        return np.array([part.norm(each) ** 2 for part, each in pairs])

    def in_cells(self, field: Field) -> Array:
        """That of a scalar field in each owned cell, or 0 if the cell is not chosen."""
        assert self._cells is not None
        squares = self._cells.squares(self._space.V, field.x.array)
        is_chosen = self._chosen is None or np.isin(np.arange(len(squares)), self._chosen)
        return squares * is_chosen


def _shares(values: Array, comm: Any) -> Array:
    return values / (comm.allreduce(values.sum()) or 1.0)


def _root_mesh(space: Any) -> Mesh:
    """The mesh of the state, of which that of the unknown may be a part."""
    mesh = space.mesh
    while (origin := origin_of(mesh)) is not None:
        mesh = origin.mesh
    return mesh
