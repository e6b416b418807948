"""Working through many vectors a batch at a time, in bounded memory."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Map, as_rows
from bayes_fem.model.spaces import InnerProductSpace
from bayes_fem.progress import progress_bar

MOST_DRAWS = 1_000_000
# A solver holds some dozens of arrays of a batch's size, and larger ones would be no quicker.
_BATCH_BYTES_PER_RANK = 2e7


def batches(space: InnerProductSpace, start: int, stop: int, what: str) -> Iterator[range]:
    """Split range(start, stop) into batches of vectors of a space, with progress on `what`."""
    if stop > MOST_DRAWS:
        raise InputError(f"{stop:,} {what} are past the limit of {MOST_DRAWS:,}")
    most = int(np.clip(_BATCH_BYTES_PER_RANK * space.comm.size / (8 * space.size), 1, 512))
    edges = np.linspace(start, stop, -((start - stop) // most) + 1).round().astype(int)
    with progress_bar(what, stop - start) as task:
        for first, last in itertools.pairwise(edges):
            yield range(first, last)
            task.advance(last - first)


def in_batches(space: InnerProductSpace, apply: Map, block: Array) -> Array:
    """A map of a block, a batch at a time, for a map that makes vectors of a space on the way."""
    rows = as_rows(block)
    parts = [apply(rows[some.start : some.stop]) for some in batches(space, 0, len(rows), "solves")]
    images = np.concatenate(parts) if parts else apply(rows)
    return images.reshape(*block.shape[:-1], images.shape[-1])


def unit_vectors(indices: ArrayLike, owned: NDArray[np.integer]) -> Array:
    """This rank's part of the unit vectors with these indices, given the indices that it owns."""
    return np.equal.outer(indices, owned).astype(np.float64)


def orthonormal_basis(space: InnerProductSpace, indices: range) -> Array:
    """The vectors with these indices in a fixed orthonormal basis of the space. Collective."""
    count = len(space.root_volumes)
    owned = space.comm.scan(count) - count + np.arange(count)
    return space.from_orthonormal(unit_vectors(indices, owned))


def paired(space: InnerProductSpace, duals: Array, vectors: Array) -> Array:
    """The product of each dual vector with the vector in the same row, on all ranks. Collective."""
    return space.comm.allreduce(np.vecdot(duals, vectors))
