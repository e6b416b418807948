"""Factors of which every rank keeps a whole copy, so that the ranks share the right-hand sides.

A solve with distributed factors passes a message for each front. On a mesh of moderate size that
makes it several times slower than on one rank, whereas whole solves run side by side.
"""

import numpy as np
from mpi4py import MPI
from scipy import sparse

from bayes_fem.linalg.costs import factor_bytes
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.parallel import failing_together

# This is about 130,000 unknowns in 2D, and 20,000 in 3D.
_MOST_BYTES = 1.2e8


def are_copied(unknowns: int, dimension: int, comm: MPI.Intracomm) -> bool:
    """Whether each rank should hold all the factors of one equation, as a single rank does."""
    return comm.size == 1 or factor_bytes(unknowns, 1, dimension) <= _MOST_BYTES


class Copies:
    """Moves between distributed vectors and whole ones. Creating and using it is collective.

    Args:
        count: The number of entries of a vector that this rank owns.
    """

    def __init__(self, count: int, comm: MPI.Intracomm) -> None:
        self._comm, self._counts = comm, np.array(comm.allgather(count))

    def whole_matrix(self, rows: sparse.csr_array) -> sparse.csr_array:
        """The matrix of which each rank gives its own rows, with columns numbered globally."""
        comm = self._comm
        return rows if comm.size == 1 else sparse.vstack(comm.allgather(rows), format="csr")

    def applied(self, apply: Map, rows: Array) -> Array:
        """The images of distributed vectors under a map of whole ones, which each rank has.

        Each vector goes to one rank. So it does no harm if the ranks' maps round differently.
        """
        comm, counts = self._comm, self._counts
        if comm.size == 1:
            return apply(rows)
        shares = np.diff(-(-len(rows) * np.arange(comm.size + 1) // comm.size))
        own = shares[comm.rank]
        of_parts, of_wholes, ends = shares * rows.shape[1], own * counts, np.cumsum(counts)[:-1]
        pieces = np.empty(of_wholes.sum())
        comm.Alltoallv((np.ascontiguousarray(rows, float), of_parts), (pieces, of_wholes))
        with failing_together(comm):
            if own:
                places = [each.reshape(own, -1) for each in np.split(pieces, own * ends)]
                parts = np.split(apply(np.hstack(places)), ends, axis=1)
                for place, part in zip(places, parts, strict=True):
                    place[:] = part
        images = np.empty(rows.shape)
        comm.Alltoallv((pieces, of_wholes), (images, of_parts))
        return images
