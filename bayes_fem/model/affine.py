"""Fields that are a known part plus a vector. The solvers see only the vector."""

from dataclasses import dataclass

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field, GivenField


@dataclass(frozen=True)
class Affine:
    """The fields `base` + v for all vectors v of a space. Its methods are collective.

    Attributes:
        base: A field, such as the prior mean or the state that it causes; None stands for zero.
    """

    space: Discretisation
    base: Field | None = None

    def field(self, vector: Array, name: str) -> Field:
        """The base plus a vector, as a new field with this name."""
        function = self.space.function(vector, name)
        if self.base is None:
            return function
        return self.space.combined([(1.0, function), (1.0, self.base)], name)

    def less(self, field: GivenField) -> GivenField:
        """A user's field minus the base."""
        if self.base is None:
            return field
        return self.space.combined([(1.0, field), (-1.0, self.base)])

    def has_base_of(self, other: "Affine") -> bool:
        """Whether both have the same known part."""
        return not self.space.norm(self.less(0.0 if other.base is None else other.base))

    def known_readings(self, observation: Observation) -> Array | float:
        """This rank's readings of the base."""
        return observation.at_zero() if self.base is None else observation.apply_to_field(self.base)

    def readings(self, observation: Observation, vectors: Array) -> Array:
        """All readings of the base plus each vector of a block, on every rank."""
        return observation.gathered(observation.apply(vectors) + self.known_readings(observation))
