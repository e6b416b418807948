"""Solvers for sensors that need only to apply the forward map and the root of the prior.

With u = C0^(1/2) v the equations are (X Xᵀ + λ) v = ..., where X = C0^(1/2) A⁻ᵀ Gᵀ W^(1/2) has a
column for each sensor.
"""

from dataclasses import replace

import numpy as np

from bayes_fem.model.batches import blocks
from bayes_fem.solvers.equations import Forcing, NormalEquations, Solution
from bayes_fem.model.forward import ForwardMap
from bayes_fem.linalg.krylov import gmres
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions


class Whitened:
    """Its maps are accurate to `rtol`: by default, enough for a posterior with these options."""

    def __init__(
        self,
        equations: NormalEquations,
        options: SolverOptions,
        solves: int,
        rtol: float | None = None,
    ) -> None:
        assert equations.sensors is not None
        self._space, self._pencil = equations.space, equations.space.pencil
        self._sensors = equations.sensors
        # Precise sensors amplify an error in these maps by the span of the singular values of X.
        factor = 1e-6 if equations.sensor_strength > 100 else 1e-4
        tight = SolverOptions(options.needed or options.rtol, options.method).tighter(factor)
        tight = replace(tight, rtol=max(tight.rtol, rtol or 0))
        self.rtol = tight.rtol
        self._forward = ForwardMap(equations.A, equations.space, tight, solves)
        self._root = (equations.C0**0.5).action(tight, solves, of_loads=True)
        self.root_weights = np.sqrt(equations.sensors.weights)

    def fields(self, v: Array) -> tuple[Array, Array]:
        """u and the state."""
        u = self._root(self._pencil.load(v))
        return u, self._forward(u)

    def from_readings(self, values: Array) -> Array:
        """X times this rank's values."""
        return self._root(self._forward.pull_back(self._sensors.spread(self.root_weights * values)))

    def from_many_readings(self, values: Array) -> Array:
        """The same, a block at a time."""
        rows = np.empty((len(values), len(self._pencil.root_volumes)))
        for block in blocks(self._space, 0, len(values), "sensors"):
            rows[block] = self.from_readings(values[block])
        return rows

    def right_hand_side(self, forcing: Forcing, lam: float) -> Array:
        """Without the data."""
        pencil = self._pencil
        loads = np.zeros((forcing.columns, len(pencil.root_volumes)))
        if forcing.on_u is not None:
            loads += forcing.on_u
        if forcing.on_state is not None:
            loads += self._forward.pull_back(forcing.on_state)
        rhs = loads if forcing.on_u is None and forcing.on_state is None else self._root(loads)
        if forcing.prior is not None:
            rhs += lam * forcing.prior
        return rhs


class PriorPreconditionedSolver:
    """The textbook method, for models that have no structure to use and too many sensors.

    It takes about as many steps as there are modes that the data determine.
    """

    def __init__(self, equations: NormalEquations, options: SolverOptions, solves: int) -> None:
        self._equations, self._options = equations, options
        self._maps = Whitened(equations, options, 100 * solves)

    def solve(self, forcing: Forcing) -> Solution:
        equations, maps, comm = self._equations, self._maps, self._equations.space.comm
        sensors, lam = equations.sensors, equations.lam
        assert sensors is not None
        rhs = maps.right_hand_side(forcing, lam)
        if forcing.data is not None:
            rhs += maps.from_readings(maps.root_weights * forcing.data)
        # GMRES minimises a Euclidean norm, which these weights make about that of L².
        weights = equations.space.pencil.root_volumes

        def operator(scaled: Array) -> Array:
            readings = sensors.read(maps.fields(scaled / weights)[1])
            return scaled + weights * maps.from_readings(maps.root_weights * readings) / lam

        scaled, progress = gmres(
            operator,
            weights * rhs / lam,
            # u is smoother than v, so its relative error may be the larger.
            lambda v: self._options.rtol / 30 * global_norm(comm, v),
            comm,
            self._options,
        )
        progress.require_convergence("the posterior solve")
        return Solution(*maps.fields(scaled / weights), progress.iterations)
