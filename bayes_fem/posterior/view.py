"""A field that depends on u, as it follows from the solutions of the normal equations."""

from dataclasses import dataclass

from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel, linear_part
from bayes_fem.model.spaces import Discretisation
from bayes_fem.solvers.equations import NormalEquations, Quantity


@dataclass(frozen=True)
class View:
    """One of the two blocks of a `Solution`, or the image of u under another linear model.

    Attributes:
        block: The block that the field is made from.
        model: The model that takes u to the field; None if the field is the block itself.
    """

    block: Quantity
    model: ForwardModel | None = None

    def space(self, equations: NormalEquations) -> Discretisation:
        """That of the field."""
        return equations.space_of(self.block) if self.model is None else self.model.range

    def map(self, equations: NormalEquations, options: SolverOptions) -> LinearMap:
        """From vectors of the block to those of the field, with a few extra digits. Collective."""
        if self.model is None:
            return LinearMap(lambda vectors: vectors, lambda duals: duals)
        return linear_part(self.model, equations.space, options.tighter(1e-2))
