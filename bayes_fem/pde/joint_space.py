"""The space of several unknowns together."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, reduce
from numbers import Real
from operator import add
from typing import Any, NoReturn

import numpy as np
from petsc4py import PETSc

from bayes_fem.errors import InputError
from bayes_fem.linalg.embedding import Embedding, selection
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.shell import shell_on_subset
from bayes_fem.model.spaces import Stream
from bayes_fem.model.types import Field, GivenField
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest

type Key = str | int


def keyed[T](parts: Mapping[str, T] | Sequence[T], what: str) -> dict[Key, T]:
    """A user's parts by their positions, or by their names in alphabetical order."""
    is_named = isinstance(parts, Mapping) and all(isinstance(key, str) for key in parts)
    if not (is_named or isinstance(parts, list | tuple)) or not parts:
        raise InputError(f"{what} must be a list, or a mapping from names, and not empty")
    if isinstance(parts, Mapping):
        return {key: parts[key] for key in sorted(parts)}
    return dict(enumerate(parts))


class JointSpace:
    """The product of some spaces. A rank's vector holds its entries of each part in turn.

    Its fields are dicts of fields if the parts have names, and tuples otherwise. `Discretisation`
    documents the methods that have no docstring here. All are collective.

    Attributes:
        parts: The `Discretisation` of each part, by its name or position.
        places: Those of each part's entries in a vector.
    """

    def __init__(self, parts: Mapping[Key, Any]) -> None:
        self.parts, largest = dict(parts), max(parts.values(), key=lambda part: part.size)
        self.comm, self.setup_time, self._largest = largest.comm, largest.setup_time, largest
        self.dimension, self.size = largest.dimension, sum(each.size for each in parts.values())
        inner = [part.embedding for part in parts.values()]
        ends = np.cumsum([0, *(len(each.free) for each in inner)])
        self.places = {key: slice(*ends[i : i + 2]) for i, key in enumerate(parts)}
        starts = np.cumsum([0, *(each.owned for each in inner)])
        free = np.concatenate([each.free + at for each, at in zip(inner, starts, strict=False)])
        self.embedding = Embedding(free, int(starts[-1]), self.comm)

    def __repr__(self) -> str:
        return f"Joint({self.field(self.parts.values())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, JointSpace) and self.parts == other.parts

    def __hash__(self) -> int:
        return hash(tuple(self.parts.items()))

    def field(self, parts: Iterable[Any]) -> Any:
        """The dict or tuple that has these parts."""
        return tuple(parts) if 0 in self.parts else dict(zip(self.parts, parts, strict=True))

    def split(self, field: GivenField, name: str = "the field") -> list[Any]:
        """The parts of a user's field. A number serves all of them."""
        if isinstance(field, Real):
            return [field] * len(self.parts)
        if isinstance(field, Mapping | list | tuple):
            given = field if isinstance(field, Mapping) else dict(enumerate(field))
            if given.keys() == self.parts.keys():
                return [given[key] for key in self.parts]
        kind = f"a list of {len(self.parts)}" if 0 in self.parts else f"a dict of {[*self.parts]}"
        raise InputError(f"{name} must have an entry for each part of the unknown: give {kind}")

    def by_part(self, maps: Iterable[Map], block: Array) -> Array:
        """Apply a map to each part of a block."""
        pairs = zip(maps, self.places.values(), strict=True)
        return np.concatenate([apply(block[..., places]) for apply, places in pairs], axis=-1)

    def selection(self, key: Key) -> Matrix:
        """The matrix that takes a vector to one of its parts."""
        owned = len(self.embedding.free)
        return selection(np.arange(owned)[self.places[key]], owned, self.comm)

    @cached_property
    def whole(self) -> "JointSpace":
        return JointSpace({key: part.whole for key, part in self.parts.items()})

    @property
    def volume(self) -> float:
        return self._largest.volume

    @cached_property
    def mass(self) -> Matrix:
        picks = {key: self.selection(key) for key in self.parts}
        blocks = (x.transposed().composed(self.parts[k].mass).composed(x) for k, x in picks.items())
        return reduce(add, blocks)

    @cached_property
    def root_volumes(self) -> Array:
        return np.concatenate([part.root_volumes for part in self.parts.values()])

    def apply_mass(self, vectors: Array) -> Array:
        return self.by_part((part.apply_mass for part in self.parts.values()), vectors)

    def solve_mass(self, duals: Array) -> Array:
        return self.by_part((part.solve_mass for part in self.parts.values()), duals)

    def from_orthonormal(self, coordinates: Array) -> Array:
        return self.by_part((part.from_orthonormal for part in self.parts.values()), coordinates)

    def to_orthonormal(self, vectors: Array) -> Array:
        return self.by_part((part.to_orthonormal for part in self.parts.values()), vectors)

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        # Parts may share their nodes, so each takes streams of its own.
        draws, parts = list(draws), enumerate(self.parts.values())
        noise = [part.white_noise(seed, stream + i * len(Stream), draws) for i, part in parts]
        return np.concatenate(noise, axis=-1)

    def has_domain_of(self, other: object) -> bool:
        return isinstance(other, JointSpace) and other.whole == self.whole

    def duals_from(self, other: "JointSpace", vectors: Array) -> Array:
        return self.embedding.restrict(self.whole.apply_mass(other.embedding.extend(vectors)))

    def interpolate(self, field: GivenField, name: str = "the field") -> Field:
        return self.field(self._each(lambda part, x: part.interpolate(x, name), field, name))

    def vector(self, field: GivenField, name: str = "the field") -> Array:
        return np.concatenate(self._each(lambda part, x: part.vector(x, name), field, name))

    def dual(self, field: GivenField, name: str) -> Array:
        return np.concatenate(self._each(lambda part, x: part.dual(x, name), field, name))

    def function(self, vector: Array, name: str = "") -> Field:
        return self.nodal_function(vector, name, 0.0)

    def norm(self, field: GivenField) -> float:
        return math.hypot(*self._each(lambda part, x: part.norm(x), field))

    def combined(self, terms: Sequence[tuple[float, GivenField]], name: str = "") -> Field:
        split = [(weight, self.split(field)) for weight, field in terms]
        return self.field(
            part.combined([(weight, fields[i]) for weight, fields in split], name)
            for i, part in enumerate(self.parts.values())
        )

    def fingerprint(self, *inputs: object) -> int | None:
        return self._largest.fingerprint(*inputs)

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def boundary_values(self, field: Field) -> Array:
        return np.concatenate(self._each(lambda part, x: part.boundary_values(x), field))

    def nodal_function(self, values: Array, name: str, on_boundary: Array | float) -> Field:
        walls: Any = [on_boundary] * len(self.parts)
        if isinstance(on_boundary, np.ndarray) and on_boundary.ndim:
            lengths = self._each(lambda part, x: len(part.boundary_values(x)), self.interpolate(0))
            walls = np.split(on_boundary, np.cumsum(lengths)[:-1])
        return self.field(
            part.nodal_function(values[self.places[key]], name, wall)
            for (key, part), wall in zip(self.parts.items(), walls, strict=True)
        )

    def functional(self, form: Any) -> Array:
        """The dual vector of a sum of functionals: one for each part, or None for no term."""
        return np.concatenate(
            self._each(
                lambda part, x: (
                    np.zeros(len(part.root_volumes)) if x is None else part.functional(x)
                ),
                form,
                "the functional",
            )
        )

    def functional_of(self, form: Any, field: GivenField) -> float:
        parts = zip(self.parts.values(), self.split(form), self.split(field), strict=True)
        return sum(part.functional_of(own, x) for part, own, x in parts if own is not None)

    def evaluation(self, points: Any, labels: Any = None) -> NoReturn:
        raise InputError(
            "a joint unknown has values at points only part by part: give "
            f"of=prior.part({next(iter(self.parts))!r}), for example"
        )

    def quadrature(self) -> None:
        return None

    def petsc_matrix(self, action: Map, fixed_diagonal: float = 1.0) -> PETSc.Mat:
        return shell_on_subset(self.embedding, action, fixed_diagonal)

    def mesh_error(self, posterior: Any, request: MeshErrorRequest) -> MeshError:
        """That of a `Posterior` on this space; `InputError` if it cannot be had."""
        return self._largest.mesh_error(posterior, request)

    @property
    def mesh(self) -> Any:
        """That of the largest part."""
        return self._largest.mesh

    def carried(self, carrier: Any) -> "JointSpace":
        """The whole space on a finer mesh."""
        return JointSpace({key: carrier(part).whole for key, part in self.parts.items()})

    def carried_field(self, field: Field, carrier: Any) -> Field:
        """The same field on the finer mesh."""
        return self.field(self._each(carrier.field, field))

    def _each[T](
        self, work: Callable[[Any, Any], T], field: GivenField, name: str = "the field"
    ) -> list[T]:
        pairs = zip(self.parts.values(), self.split(field, name), strict=True)
        return [work(*pair) for pair in pairs]
