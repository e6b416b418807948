"""A Krylov method that keeps its directions from one right-hand side to the next."""

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array, Map, global_norm


class RecyclingSolver:
    """Generalised conjugate residuals, for an operator that is costly and may be inexact.

    Vectors hold this rank's entries, and all methods are collective.

    Args:
        length: That of this rank's part of a vector.
        room: How many directions to keep. When they are that many, the later half is dropped.

    Attributes:
        products: How often the operator has been applied.
        amplification: An estimate, from below, of the norm of its inverse.
    """

    def __init__(self, operator: Map, length: int, room: int, comm: MPI.Intracomm) -> None:
        self._operator, self._comm = operator, comm
        self._directions, self._images = np.empty((2, room, length))
        self._kept, self.products, self.amplification = 0, 0, 0.0

    def solve(self, rhs: Array, rtol: float, most_products: float) -> Array | None:
        """A solution whose residual is a share rtol of `rhs`, or None at a limit on `products`."""
        comm, allowed = self._comm, rtol * global_norm(self._comm, rhs)
        along = comm.allreduce(self._images[: self._kept] @ rhs)
        solution = along @ self._directions[: self._kept]
        residual = rhs - along @ self._images[: self._kept]
        while (size := global_norm(comm, residual)) > allowed:
            if self.products >= most_products:
                return None
            direction, image = self._added(residual / size)
            length = comm.allreduce(image @ residual)
            solution += length * direction
            residual -= length * image
        return solution

    def _added(self, direction: Array) -> tuple[Array, Array]:
        """Keep a direction, changed so that the images of all that are kept are orthonormal."""
        if self._kept == len(self._images):
            self._kept //= 2
        image, comm, kept = self._operator(direction), self._comm, self._kept
        for _ in range(2):
            along = comm.allreduce(self._images[:kept] @ image)
            image = image - along @ self._images[:kept]
            direction = direction - along @ self._directions[:kept]
        size = global_norm(comm, image) or np.inf
        self._directions[kept], self._images[kept] = direction / size, image / size
        self._kept, self.products = kept + 1, self.products + 1
        self.amplification = max(self.amplification, global_norm(comm, self._directions[kept]))
        return self._directions[kept], self._images[kept]
