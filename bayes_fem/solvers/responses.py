"""How each node of the averaged normal equations responds to a source, eigenvalue by eigenvalue."""

import math

import numpy as np

from bayes_fem.solvers.equations import DATA, STATE, Branch, Node, NormalEquations
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.rational import sample_points


class Responses:
    def __init__(self, equations: NormalEquations) -> None:
        self._equations, pencil = equations, equations.space.pencil
        self._mu = sample_points(pencil.lowest, pencil.highest)
        penalty, data = self._totals(self._mu).values()
        self.knee = float(self._mu[np.argmin(np.abs(np.log(penalty / data)))])
        """The eigenvalue at which the data and the prior weigh most nearly the same."""
        self.forward_at_lowest = float(
            self._product("penalty", 0, len(equations.forward), self._mu)[0]
        )

    def __call__(self, node: Node, source: Node, mu: Array) -> Array:
        """Written without differences, which would cancel where one branch dominates."""
        (branch, position), (source_branch, source_position) = node, source
        totals = self._totals(mu)
        whole = totals["penalty"] + totals["data"]
        if branch == source_branch and position >= source_position:
            other = totals["data" if branch == "penalty" else "penalty"]
            return self._product(branch, source_position, position, mu) * (other / whole)
        tail = self._product(source_branch, source_position, None, mu)
        if source_branch == "penalty":
            tail = self._equations.lam * tail
        sign = -1 if branch == source_branch else 1
        return sign * self._product(branch, 0, position, mu) * (tail / whole)

    def peak(self, node: Node, source: Node) -> float:
        return float(np.abs(self(node, source, self._mu)).max())

    def sensor_scaling(self, u: Node) -> tuple[float, Array]:
        """The effect on u of a unit force at the sensors, and the precision of each misfit."""
        equations, force = self._equations, DATA
        assert equations.sensors is not None
        modes = np.clip(equations.modes_below(self._mu), 1, equations.space.pencil.size)
        per_volume = np.diff(modes, prepend=0) / equations.space.volume
        variance = per_volume @ self(STATE, force, self._mu)
        together = self.peak(u, force) ** 2 * len(equations.sensors) / equations.space.volume
        apart = per_volume @ self(u, force, self._mu) ** 2
        return math.sqrt(together + apart), 1 / (1 / equations.weights + variance)

    def _product(self, branch: Branch, start: int, stop: int | None, mu: Array) -> Array:
        symbols = (factor.symbol(mu) for factor in self._equations.branches[branch][start:stop])
        return math.prod(symbols, start=np.ones(len(mu)))

    def _totals(self, mu: Array) -> dict[str, Array]:
        return {
            "penalty": self._equations.penalty_symbol(mu),
            "data": self._equations.density * self._product("data", 0, None, mu),
        }
