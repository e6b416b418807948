"""Observations that are made of others, or of a whole field."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.linalg import solve_triangular

from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.observation import Indices, Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField

# This keeps the random numbers of one part apart from all streams of the other parts.
_STREAMS_PER_PART = 100


class Stack(Observation):
    """The readings of several observations on one space, one after the other; or of none."""

    def __init__(self, space: Discretisation, parts: Sequence[Observation]) -> None:
        self.space, self._parts = space, parts
        firsts = np.cumsum([0, *map(len, parts)])
        places = [first + part.owned for first, part in zip(firsts, parts, strict=False)]
        self.owned = np.concatenate([np.zeros(0, np.intp), *places])
        self.reads_points = bool(parts) and all(part.reads_points for part in parts)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def apply(self, vectors: Array) -> Array:
        return np.concatenate([vectors[..., :0], *(p.apply(vectors) for p in self.parts)], axis=-1)

    def apply_adjoint(self, readings: Array) -> Array:
        duals = np.zeros((*readings.shape[:-1], len(self.space.root_volumes)))
        for part, own in zip(self.parts, slices_of(self.parts), strict=True):
            duals += part.apply_adjoint(readings[..., own])
        return duals

    def apply_to_field(self, field: GivenField) -> Array:
        return np.concatenate([[], *(part.apply_to_field(field) for part in self.parts)])

    @property
    def parts(self) -> Sequence[Observation]:
        return self._parts

    @property
    def is_local(self) -> bool:
        return bool(self.parts) and all(part.is_local for part in self.parts)

    @property
    def matrix(self) -> Matrix | None:
        return self.sparse_matrix if all(x.matrix is not None for x in self.parts) else None

    @cached_property
    def sparse_matrix(self) -> Matrix | None:
        matrices = [part.sparse_matrix for part in self.parts if part.sparse_matrix is not None]
        if not matrices or len(matrices) < len(self.parts):
            return None
        rows = sparse.vstack([each.rows() for each in matrices], format="csr")
        return Matrix.from_rows(rows, len(self.space.root_volumes), self.space.comm)

    def is_same_as(self, other: Observation) -> bool:
        if type(other) is not type(self) or len(other.parts) != len(self.parts):
            return False
        return all(a.is_same_as(b) for a, b in zip(self.parts, other.parts, strict=True))

    def normals(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        draws = list(draws)
        parts = (
            part.normals(seed, stream + _STREAMS_PER_PART * index, draws)
            for index, part in enumerate(self.parts)
        )
        return np.hstack([np.zeros((len(draws), 0)), *parts])


def stacked(space: Discretisation, parts: Sequence[Observation]) -> Observation:
    """The readings of some observations of the functions in a space. Collective."""
    moved = [part.on(space) for part in parts]
    return moved[0] if len(moved) == 1 else Stack(space, moved)


def slices_of(parts: Sequence[Observation]) -> list[slice]:
    """The place of each among this rank's readings, if theirs follow one another."""
    ends = np.cumsum([0, *(len(part.owned) for part in parts)])
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


class Redistributed(Observation):
    """The same readings, of which this rank owns those with the indices `owned`."""

    def __init__(self, original: Observation, owned: Indices) -> None:
        self._original, self.space, self.owned = original, original.space, owned

    def __len__(self) -> int:
        return len(self._original)

    def apply(self, vectors: Array) -> Array:
        return self._moved(self._original.apply(vectors))

    def apply_adjoint(self, readings: Array) -> Array:
        return self._original.apply_adjoint(self.gathered(readings)[..., self._original.owned])

    def apply_to_field(self, field: GivenField) -> Array:
        return self._moved(self._original.apply_to_field(field))

    def at_zero(self) -> Array:
        return self._moved(np.zeros(len(self._original.owned)) + self._original.at_zero())

    def _moved(self, readings: Array) -> Array:
        return self._original.gathered(readings)[..., self.owned]


class Decorrelated(Observation):
    """Combinations of readings with correlated errors that have independent errors of like size.

    Args:
        roots: For each of the original's `parts`, the lower Cholesky factor of the correlation of
            its errors; None if they are independent.
        weights: The precisions of this rank's errors, up to a common factor.
    """

    def __init__(
        self, original: Observation, roots: Sequence[Array | None], weights: Array
    ) -> None:
        self._original, self.space, self.owned = original, original.space, original.owned
        self.reads_points = original.reads_points
        self._mixings: dict[int, Array] = {}
        self._slices = slices_of(self.parts)
        for index, root in enumerate(roots):
            if root is not None:
                sd = self.parts[index].gathered(weights[self._slices[index]]) ** -0.5
                lower = solve_triangular(root, np.diag(1 / sd), lower=True)
                self._mixings[index] = sd[:, None] * lower

    def __len__(self) -> int:
        return len(self._original)

    @property
    def parts(self) -> Sequence[Observation]:
        return self._original.parts

    def combined(self, readings: Array, transposed: bool = False) -> Array:
        """From this rank's original readings to its combinations, or the transpose. Collective."""
        result = readings.copy()
        for index, mixing in self._mixings.items():
            part, own = self.parts[index], self._slices[index]
            columns = mixing[:, part.owned] if transposed else mixing[part.owned].T
            result[..., own] = part.gathered(readings[..., own]) @ columns
        return result

    def apply(self, vectors: Array) -> Array:
        return self.combined(self._original.apply(vectors))

    def apply_adjoint(self, readings: Array) -> Array:
        return self._original.apply_adjoint(self.combined(readings, transposed=True))

    def normals(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return self._original.normals(seed, stream, draws)

    def is_same_as(self, other: Observation) -> bool:
        if not isinstance(other, Decorrelated) or not self._original.is_same_as(other._original):
            return False
        own, theirs = self._mixings, other._mixings
        return own.keys() == theirs.keys() and all(
            np.allclose(own[index], theirs[index], 1e-13, 0) for index in own
        )


class WhitenedField(Observation):
    """The coordinates of C1^(−1/2) z in an orthonormal basis, whose errors are independent.

    It turns a field with the noise N(0, C1) into readings, so that it can join other data.
    `noise` is C1, or None for white noise.
    """

    def __init__(
        self, space: Discretisation, noise: Operator | None, options: SolverOptions
    ) -> None:
        count = len(space.root_volumes)
        self.space, self.owned = space, space.comm.scan(count) - count + np.arange(count)
        self._whiten: Map = np.asarray if noise is None else (noise**-0.5).action(options)
        self.volumes, self._noise = np.ones(count), noise

    def __len__(self) -> int:
        return self.space.size

    def apply(self, vectors: Array) -> Array:
        return self.space.to_orthonormal(self._whiten(vectors))

    def apply_adjoint(self, readings: Array) -> Array:
        return self.space.apply_mass(self._whiten(self.space.from_orthonormal(readings)))

    def apply_to_field(self, field: GivenField) -> Array:
        return self.apply(self.space.solve_mass(self.space.dual(field, "the field")))

    def normals(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return self.space.to_orthonormal(self.space.white_noise(seed, stream, draws))

    def is_same_as(self, other: Observation) -> bool:
        return isinstance(other, WhitenedField) and (self.space, self._noise) == (
            other.space,
            other._noise,
        )
