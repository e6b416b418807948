"""From a forcing to the sources that it puts at the nodes of the normal equations."""

from functools import cached_property

from bayes_fem.solvers.equations import DATA, Forcing, Node, NormalEquations
from bayes_fem.model.operators import Action, Operator
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions


class Sources:
    def __init__(self, equations: NormalEquations, options: SolverOptions, solves: int) -> None:
        self._equations, self._options, self._solves = equations, options, solves

    def __call__(self, forcing: Forcing) -> dict[Node, Array]:
        """All of the forcing but the readings of sensors."""
        equations, parts = self._equations, []
        if forcing.data is not None and equations.sensors is None:
            parts.append((DATA, forcing.data))
        if forcing.noise is not None:
            middle: Node = "data", (len(equations.noise) + 1) // 2
            parts.append((middle, self._noise_loads(forcing.noise)))
        if forcing.prior is not None:
            middle = "penalty", len(equations.forward) + (len(equations.prior) + 1) // 2
            parts.append((middle, -self._prior_loads(forcing.prior)))
        if forcing.on_u is not None:
            parts.append((equations.u_source, forcing.on_u / -equations.lam))
        if forcing.on_state is not None:
            parts.append((equations.state_source, forcing.on_state))
        sources: dict[Node, Array] = {}
        for node, loads in parts:
            sources[node] = sources[node] + loads if node in sources else loads
        return sources

    @cached_property
    def _noise_loads(self) -> Action:
        return self._root_of_middle(self._equations.noise)

    @cached_property
    def _prior_loads(self) -> Action:
        return self._root_of_middle(self._equations.prior)

    def _root_of_middle(self, factors: tuple[Operator, ...]) -> Action:
        """The later half of the factors is a root of their product, but for an odd one out."""
        load = self._equations.space.pencil.load
        if len(factors) % 2 == 0:
            return load
        root = (factors[0] ** 0.5).action(self._options.tighter(1e-2), self._solves)
        return lambda vectors: load(root(vectors))
