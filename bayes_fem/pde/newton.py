"""Newton's method for the state, damped and continued so that it converges from afar."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.pde.jacobian import Jacobian

_MOST_STEPS, _LEAST_DAMPING = 50, 1e-8
_MOST_STAGES, _STEPS_OF_STAGE = 40, 12
# While each correction is below this share of the last, the same factors serve the next.
_QUICK = 0.05


@dataclass(frozen=True)
class System:
    """The equations residual(z) = 0 at the `free` nodes, and z = walls at the others.

    Attributes:
        residual, jacobian: Functions of the owned entries of the state.
    """

    residual: Callable[[Array], Array]
    jacobian: Callable[[Array], Jacobian]
    free: Embedding
    walls: Array

    def correction(self, z: Array, jacobian: Jacobian, options: SolverOptions) -> Array:
        """Newton's step from z with a given Jacobian; NaN where z has no finite residual."""
        gaps = self.walls - z
        gaps[self.free.free] = 0
        duals = -self.residual(z) - jacobian.times(gaps)
        if not global_norm(self.free.comm, self.free.restrict(duals)) < 1e150:
            return np.full(len(z), np.nan)
        return gaps + jacobian.solve(duals, options)

    def part_way(self, start: Array, share: float) -> "System":
        """A system that `start` solves for a share of 0, and that is this one for a share of 1."""
        rest = (1 - share) * self.residual(start)
        walls = start + share * (self.walls - start)
        return replace(self, residual=lambda z: self.residual(z) - rest, walls=walls)


def newton(
    system: System, start: Array, options: SolverOptions, most_steps: int = _MOST_STEPS
) -> Array:
    """The solution, to `options.rtol`. Collective.

    A step is shortened until the next correction, with the same Jacobian, is smaller than it. That
    test does not depend on the units of the equations (Deuflhard's natural monotonicity).

    Raises:
        ConvergenceError: If none is found from this start.
    """
    comm, z, damping = system.free.comm, start, 1.0
    inner = replace(options.inner(), rtol=max(options.rtol, 1e-6), needed=1e-3, solves=2)

    def is_within(rtol: float, change: Array, state: Array) -> bool:
        # A solution of zero can be approached only relative to the start.
        sizes = np.abs(state) + np.abs(change) + 1e-8 * np.abs(start)
        weights = jacobian.weights(sizes)
        return global_norm(comm, weights * change) <= rtol * global_norm(comm, weights * sizes)

    for _ in range(most_steps):
        jacobian = system.jacobian(z)
        step = system.correction(z, jacobian, inner)
        if not np.isfinite(global_norm(comm, step)):
            raise ConvergenceError("the residual is NaN or infinite")
        weights = jacobian.weights(np.abs(z) + np.abs(step))
        length = global_norm(comm, weights * step)
        while True:
            trial = z + damping * step
            following = system.correction(trial, jacobian, inner)
            if (rest := global_norm(comm, weights * following)) <= (1 - damping / 4) * length:
                break
            if np.isfinite(rest) and is_within(options.acceptable, step, z):
                # Rounding errors keep the corrections from shrinking any further.
                return trial
            bend = global_norm(comm, weights * (following - (1 - damping) * step))
            best = length * damping**2 / (2 * bend) if 0 < bend < np.inf else 0.0
            if (damping := min(max(best, damping / 10), damping / 2)) < _LEAST_DAMPING:
                raise ConvergenceError("no damped step of Newton's method comes closer")
        while damping == 1:
            if is_within(options.rtol, following, trial):
                return trial + following
            if not rest < _QUICK * length:
                break
            again = system.correction(trial + following, jacobian, inner)
            length, rest = rest, global_norm(comm, weights * again)
            if not rest < length:
                break
            trial, following = trial + following, again
        z, damping = trial, min(4 * damping, 1.0)
    raise ConvergenceError(f"Newton's method takes more than {most_steps} steps")


def continued(path: Callable[[float], System], start: Array, options: SolverOptions) -> Array:
    """The solution of path(1), in stages from that of path(0), which is `start`. Collective.

    Raises:
        ConvergenceError: If the path cannot be followed, as past a turning point.
    """
    z, reached, stride = start, 0.0, 0.25
    for _ in range(_MOST_STAGES):
        share = min(reached + stride, 1.0)
        try:
            own = options if share == 1 else options.with_rtol(1e-4)
            z = newton(path(share), z, own, _STEPS_OF_STAGE)
        except ConvergenceError:
            if (stride := (share - reached) / 4) < max(reached / 100, 1e-6):
                break
            continue
        if share == 1:
            return z
        reached, stride = share, 2 * stride
    raise ConvergenceError(f"continuation stops {reached:.0%} of the way")
