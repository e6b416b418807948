"""Fields that are a known part plus a vector: the solvers see only the vector."""

from dataclasses import dataclass

from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.data import Readings
from bayes_fem.model.types import Field, GivenField
from bayes_fem.linalg.matrix import Array


@dataclass(frozen=True)
class Affine:
    space: Discretisation
    base: Field | None = None
    """A field, such as the prior mean or the state that it causes; None stands for zero."""

    def field(self, vector: Array, name: str) -> Field:
        if self.base is None:
            return self.space.function(vector, name)
        return self.space.combined(
            [(1.0, self.space.function(vector, name)), (1.0, self.base)], name
        )

    def less(self, field: GivenField) -> GivenField:
        """A user's field minus the base."""
        return (
            field if self.base is None else self.space.combined([(1.0, field), (-1.0, self.base)])
        )

    def has_base_of(self, other: "Affine") -> bool:
        """Whether both have the same known part. Collective."""
        return not self.space.norm(self.less(0.0 if other.base is None else other.base))

    def readings(self, sensors: Readings, vectors: Array) -> Array:
        """All the readings, on every rank."""
        return sensors.gathered(self.owned_readings(sensors, vectors))

    def owned_readings(self, sensors: Readings, vectors: Array) -> Array:
        return sensors.read(vectors) + (0.0 if self.base is None else sensors.read_field(self.base))
