"""The mesh's error of a posterior on finite elements.

A small problem, or one on stretched cells, is solved again on a mesh that is some times finer,
which shows most of the error. What the finest mesh still lacks is estimated without solving anew.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dolfinx import fem

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.mesh_error.cells import nodal
from bayes_fem.fem.mesh_error.deviation import StdCorrection, StdEstimator
from bayes_fem.fem.mesh_error.mean import MeanCorrection, MeanEstimator
from bayes_fem.fem.mesh_error.norms import is_scalar_field
from bayes_fem.fem.mesh_error.requests import carried, mean_with_trend, std_with_trend
from bayes_fem.fem.mesh_error.scene import Scene
from bayes_fem.fem.mesh_error.second_solve import by_solving_again
from bayes_fem.fem.refinement import cell_count, subdivided
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.plan import plan

MAX_UNKNOWNS = {1: 100_000, 2: 300_000, 3: 100_000}
"""By dimension, the limit of refinement unless the user gives one."""
# By dimension, the limits of a finer mesh that takes less time than starting the program.
_MOST_NODES = {1: 2500, 2: 4500, 3: 2500}
_MOST_PARTS = {1: 8, 2: 4, 3: 3}
_MOST_SECONDS = 0.5
# The scatter of a few draws is larger than this anyway.
_DRAWS_RTOL = 0.15
# On stretched cells the sd is compared at so many points. It converges with an order of 1 to 2.
_POINTS, _ORDER = 16, 1.5


def estimate_mesh_error(
    posterior: Posterior, request: MeshErrorRequest, make_space: Callable[..., Any]
) -> MeshError:
    """The `MeshError` of a posterior on finite elements; `make_space` is `Space`. Collective."""
    request = checked_request(posterior, request)
    if not Scene.describes(posterior):
        return by_solving_again(posterior, request, make_space)
    scene = Scene(posterior, request.cells)
    parts = _affordable_parts(scene)
    if scene.is_stretched:
        if scene.space.dofs > most_if_stretched(scene.space.dimension):
            raise ConvergenceError(
                "the cells are long and thin for this prior, and too many to check on a finer "
                "mesh; compare meshes with `bayes-fem refine`, or use cells of a rounder shape"
            )
        return replace(_by_refining(scene, request, make_space, max(parts, 2)), is_stretched=True)
    if parts > 1:
        # Some forms cannot be carried over, and a finer mesh may have no digits left.
        with contextlib.suppress(InputError, ConvergenceError):
            return _by_refining(scene, request, make_space, parts)
    level = _Level(scene, request)
    return _result(scene, level.mean_error(), level.std_error())


def most_if_stretched(dimension: int) -> int:
    """The number of unknowns up to which a mesh of stretched cells has an estimate."""
    return MAX_UNKNOWNS[dimension] // 2**dimension


@dataclass(frozen=True)
class _Error:
    """One of the two errors, in the units of u.

    Attributes:
        size: Its L² norm.
        causes: A share for each cell, up to a factor.
        sd_norm, at_points: For the sd: its norm, and that of the error of `Posterior.at`.
        is_rough: For the sd: whether it was made without the sd field.
    """

    size: float
    causes: Array
    sd_norm: float = 0.0
    at_points: float = 0.0
    is_rough: bool = False


class _Level:
    """The estimates on one mesh, which may stand in for a coarser one."""

    def __init__(self, scene: Scene, request: MeshErrorRequest) -> None:
        self._scene, self._request, self._cells = scene, request, scene.cells
        self._V, self._of_mean = scene.space.V, MeanEstimator(scene)
        self._inside = scene.inside
        self._covariates = np.array([each.x.array for each in request.covariates or []])

    def mean_error(self, coarse: fem.Function | None = None) -> _Error:
        """That of this mesh's mean, or of a coarser mesh's that has been carried over."""
        scene, found = self._scene, self._of_mean.correction()
        long, short = nodal(scene.space, found.long), found.short
        if covariates := self._request.covariates:
            long = long + found.coefficients @ self._covariates
        own = self._cells.squares(self._V, long)
        if coarse is not None:
            long = long + mean_with_trend(scene.posterior, covariates).x.array - coarse.x.array
        size = self._norm(self._cells.squares(self._V, long) + short)
        return _Error(size, self._mean_causes(found, self._norm(own)))

    def std_error(self, coarse: fem.Function | None = None, parts: int = 1) -> _Error:
        """That of this mesh's sd, or of that of a mesh with `parts` times its cell size."""
        scene, request, cells = self._scene, self._request, self._cells
        is_cheap = coarse is not None or scene.space.dofs <= _MOST_NODES[scene.space.dimension] / 2
        sd = None
        if request.with_std or (is_cheap and _has_exact_std(scene)):
            sd = std_with_trend(scene.posterior, request).value
        trend, estimator = scene.posterior.trend, StdEstimator(scene)
        effects = np.array([nodal(scene.space, each) for each in trend.effects.u])
        effects = effects.reshape(len(trend.mean), len(scene.posterior.mean.x.array))
        if request.covariates:
            effects = effects + trend.root @ self._covariates
        solver = self._of_mean.solver(scene.loose.with_rtol(_DRAWS_RTOL))
        found = estimator.correction(sd, solver, effects, request.seed)
        given = (
            found.discrete if coarse is None else coarse.x.array[self._V.dofmap.list[: cells.count]]
        )
        between = np.sqrt(np.maximum(given**2 - estimator.between_nodes(parts)[:, None], 0))
        of_field, of_points = (
            cells.squares(self._V, found.continuum - x) for x in (given, between)
        )
        size, at_points = (self._norm(each + found.short) for each in (of_field, of_points))
        norm, causes = self._norm(cells.squares(self._V, found.continuum)), self._std_causes(found)
        if request.at_points and at_points > size:
            # The dip between nodes is caused where it shows.
            dips = self._inside * np.maximum(of_points - of_field, 0)
            causes = self._mixed((size, causes), (math.sqrt(at_points**2 - size**2), dips))
            size = at_points
        return _Error(size, causes, norm, at_points, sd is None)

    def _mean_causes(self, found: MeanCorrection, long: float) -> Array:
        """The short part is caused where it shows, and the long one by the defects."""
        scene, by_sensors = self._scene, 0.0
        if self._request.with_causes and self._cells.total(found.at_sensors**2):
            solver = self._of_mean.solver(scene.loose)
            response = solver.solve(RightHandSide(data=found.at_sensors[None])).u[0]
            by_sensors = self._norm(self._cells.squares(self._V, nodal(scene.space, response)))
        short = self._inside * found.short
        return self._mixed(
            (self._norm(short), short),
            (by_sensors, self._in_cells(found.at_sensors**2)),
            (math.sqrt(max(long**2 - by_sensors**2, (0.3 * long) ** 2)), found.energies),
        )

    def _std_causes(self, found: StdCorrection) -> Array:
        whole = self._cells.squares(self._V, found.continuum - found.discrete)
        local = self._inside * (np.maximum(whole - found.from_sensors, 0) + found.short)
        shares = self._scene.unresolved
        return self._mixed(
            (self._norm(local), local), (self._norm(found.from_sensors), self._in_cells(shares))
        )

    def _in_cells(self, values: Array) -> Array:
        """The sum over the sensors in each cell, given a value for each of this rank's readings."""
        sums = np.zeros(self._cells.count)
        for part in self._scene.parts:
            if part.sensors is not None:
                sums += np.bincount(part.sensors.located.cells, values[part.rows], len(sums))
        return sums

    def _mixed(self, *parts: tuple[float, Array]) -> Array:
        """Shares for the cells, given the size of each part of an error and its own shares."""
        shares = (size**2 * each / (self._cells.total(each) or 1.0) for size, each in parts)
        return sum(shares, np.zeros(self._cells.count))

    def _norm(self, squares: Array) -> float:
        return math.sqrt(self._cells.total(self._inside * squares))


def _by_refining(
    scene: Scene, request: MeshErrorRequest, make_space: Callable[..., Any], parts: int
) -> MeshError:
    posterior, refinement = scene.posterior, subdivided(scene.space.mesh, parts)
    carry = Carrier(refinement, make_space)
    finer = carried(request, carry)
    fine = Scene(carry(posterior), finer.cells)
    is_exact = _has_exact_std(scene) and _has_exact_std(fine)
    level = _Level(fine, replace(finer, with_std=is_exact))

    def on_parents(error: _Error) -> _Error:
        return replace(error, causes=refinement.to_parents(error.causes))

    mean = on_parents(level.mean_error(carry(mean_with_trend(posterior, request.covariates))))
    if not is_exact:
        # The difference of two sampled fields would show only their noise.
        std = _Level(scene, request).std_error()
    else:
        std = on_parents(level.std_error(carry(std_with_trend(posterior, request).value), parts))
    if scene.is_stretched:
        seen = std.sd_norm * _change_at_points(scene, fine, request.seed) / (1 - parts**-_ORDER)
        size = max(std.size, seen) if request.at_points or not is_exact else std.size
        std = replace(std, size=size, at_points=max(std.at_points, seen))
    return _result(scene, mean, std)


def _change_at_points(coarse: Scene, fine: Scene, seed: int) -> float:
    """By what share the exact sd at a few points differs between two meshes."""
    points = coarse.cells.random_points(coarse.inside, _POINTS, seed)
    before, after = (each.posterior.at(points).sd for each in (coarse, fine))
    return float(np.linalg.norm(after - before) / np.linalg.norm(after))


def _result(scene: Scene, mean: _Error, std: _Error) -> MeshError:
    cells, space = scene.cells, scene.space
    shares = np.array([mean.size, std.size, std.at_points]) / std.sd_norm
    if not np.isfinite(shares).all():
        raise ConvergenceError("the estimate of the mesh's error is not finite")
    causes = np.array(
        [
            share * each.causes / (cells.total(each.causes) or 1.0)
            for share, each in zip(shares, (mean, std), strict=False)
        ]
    )
    weights = causes.sum(axis=0) + 1e-300
    size = math.exp(cells.total(weights * np.log(cells.sizes)) / cells.total(weights))
    smoothness = scene.smoothness
    of_mean = min(space.degree + 1, 2 * smoothness + 4 * scene.A.order)
    of_std = min(2 * smoothness, 1.5 if space.size < space.dofs else 2)
    in_mean, in_std, at_points = shares.tolist()
    return MeshError(in_mean, in_std, at_points, size, (of_mean, of_std), causes, std.is_rough)


def checked_request(posterior: Posterior, request: MeshErrorRequest) -> MeshErrorRequest:
    """The request with its cells as indices, and its covariates as Functions. Collective."""
    space: Any = posterior.space
    cells, covariates = request.cells, request.covariates
    if (cells is not None or covariates is not None) and not is_scalar_field(space):
        raise InputError("`cells` and `covariates` need an unknown that is one scalar field")
    if cells is not None and not isinstance(cells, np.ndarray):
        cells = space.coefficients.cells(cells)
    if cells is not None and not space.comm.allreduce((cells < cell_count(space.mesh)).sum()):
        raise InputError("there are no cells to measure the mesh's error on")
    if covariates is not None:
        count, A = len(posterior.trend.mean), posterior.equations.forward.operator
        if A is None or A.order or not count or len(covariates) != count:
            raise InputError(
                "`covariates` measures u plus the trend, so it needs a model without A, and one "
                f"field for each of the trend's {count} covariate(s)"
            )
        covariates = [space.interpolate(each, "a covariate") for each in covariates]
    return replace(request, cells=cells, covariates=covariates)


def _affordable_parts(scene: Scene) -> int:
    """Into how many parts each edge can be cut for a second solve; 1 if that would take long."""
    equations, options, d = scene.equations, scene.posterior.problem.options, scene.space.dimension
    if equations.readings is not None and not _has_exact_std(scene):
        # With fractional powers, readings take a solve for each pole, or many iterations.
        return 1
    solver = plan(equations, options).solver
    assert solver is not None
    seconds = scene.space.comm.bcast(solver.cost(equations, options, "solve"))
    cells = scene.space.mesh.topology.index_map(d).size_global
    nodes = max(scene.space.dofs, scene.states.dofs)
    # The nodes on the boundary grow more slowly than the cells.
    inner = min(
        nodes,
        cells
        * scene.space.degree**d
        / (math.factorial(d) if scene.space.mesh.ufl_cell().is_simplex else 1),
    )
    by_nodes = (_MOST_NODES[d] ** (1 / d) - nodes ** (1 / d)) / inner ** (1 / d) + 1
    by_time = (_MOST_SECONDS / max(seconds, 1e-3)) ** (1 / d)
    most = _MOST_PARTS[d] // scene.space.mesh.geometry.cmaps[0].degree
    return max(int(min(by_nodes, by_time, max(most, 2))), 1)


def _has_exact_std(scene: Scene) -> bool:
    """Whether the sd field comes from factors, and not from samples."""
    equations, options = scene.equations, scene.posterior.problem.options.inner().for_solves(0)
    return equations.is_diagonal or plan(equations, options, "selected inverse").solver is not None
