"""From a right-hand side to the sources that it puts at the stages of an `EllipticStructure`."""

from functools import cached_property

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.operators import Operator
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.structure import DATA, EllipticStructure, Stage


class Sources:
    """Turns right-hand sides into sources, and keeps the operators that this needs."""

    def __init__(self, structure: EllipticStructure, options: SolverOptions) -> None:
        self._structure, self._options = structure, options

    def __call__(self, rhs: RightHandSide) -> dict[Stage, Array]:
        """The dual vectors at each stage, for all but readings and their noise. Collective."""
        structure, parts = self._structure, []
        if rhs.data is not None and structure.readings is None:
            parts.append((DATA, rhs.data))
        if rhs.noise is not None and structure.readings is None:
            middle: Stage = "data", (len(structure.noise_factors) + 1) // 2
            parts.append((middle, self._noise_duals(rhs.noise)))
        if rhs.prior is not None:
            middle = "penalty", structure.forward_count + (len(structure.prior_factors) + 1) // 2
            parts.append((middle, -self._prior_duals(rhs.prior)))
        if rhs.on_u is not None:
            parts.append((structure.u_source, rhs.on_u / -structure.lam))
        if rhs.on_state is not None:
            parts.append((structure.state_source, rhs.on_state))
        sources: dict[Stage, Array] = {}
        for stage, duals in parts:
            sources[stage] = sources[stage] + duals if stage in sources else duals
        return sources

    @cached_property
    def _noise_duals(self) -> Map:
        return self._root_of_middle(self._structure.noise_factors)

    @cached_property
    def _prior_duals(self) -> Map:
        return self._root_of_middle(self._structure.prior_factors)

    def _root_of_middle(self, factors: tuple[Operator, ...]) -> Map:
        """The map from white noise to the source that enters after half of some equal factors.

        The later half applies the square root of their product. An odd factor needs its own root.
        """
        apply_mass = self._structure.space.apply_mass
        if len(factors) % 2 == 0:
            return apply_mass
        root = (factors[0] ** 0.5).action(self._options.tighter(1e-2))
        return lambda vectors: apply_mass(root(vectors))
