"""Working through many vectors a block at a time, in bounded memory."""

import itertools
import logging
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.model.spaces import Discretisation
from bayes_fem.linalg.matrix import Array

logger = logging.getLogger("bayes_fem")

MOST_DRAWS = 1_000_000
# A solver holds some dozens of arrays of a block's size.
_BLOCK_BYTES_PER_RANK = 2e7
_SECONDS_BETWEEN_REPORTS = 3.0


def blocks(space: Discretisation, start: int, stop: int, what: str) -> Iterator[range]:
    """Split range(start, stop) evenly, and report progress on `what` while it is gone through."""
    if stop > MOST_DRAWS:
        raise InputError(f"{stop:,} {what} are past the limit of {MOST_DRAWS:,}")
    most = int(np.clip(_BLOCK_BYTES_PER_RANK * space.comm.size / (8 * space.pencil.size), 1, 512))
    edges = np.linspace(start, stop, -((start - stop) // most) + 1).round().astype(int)
    reported_at = time.monotonic()
    for first, last in itertools.pairwise(edges):
        yield range(first, last)
        if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
            reported_at = time.monotonic()
            logger.info("%d of %d %s", last, stop, what)


def unit_vectors(indices: ArrayLike, owned: NDArray[np.integer]) -> Array:
    """This rank's part of some unit vectors, given the global indices that it owns."""
    return np.equal.outer(indices, owned).astype(np.float64)


def orthonormal_basis(space: Discretisation, indices: range) -> Array:
    """Some of the vectors of one orthonormal basis of the space."""
    count = len(space.pencil.root_volumes)
    owned = space.comm.scan(count) - count + np.arange(count)
    return space.pencil.whiten(unit_vectors(indices, owned))


def paired(space: Discretisation, loads: Array, vectors: Array) -> Array:
    """The inner product of each load with the vector in the same row."""
    return space.comm.allreduce(np.vecdot(loads, vectors))
