"""Multiplication by a field q, as a matrix."""

from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Matrix


@dataclass(frozen=True, eq=False)
class MatrixMultiplier:
    """A field q = minimum + excess. The solvers keep constants apart, and treat them exactly."""

    excess: Matrix
    """The mass matrix weighted by q − minimum."""
    mass: Matrix
    minimum: float
    mean: float
    maximum: float

    @classmethod
    def of(cls, weighted: Matrix, mass: Matrix, least: float = np.inf) -> "MatrixMultiplier":
        """Take over the mass matrix weighted by q. `least` is the least value of q, if known."""
        comm, averages = mass.comm, weighted.diagonal / mass.diagonal
        if comm.allreduce(not np.isfinite(averages).all(), op=MPI.LOR):
            raise InputError("the field added to an operator is NaN or infinite somewhere")
        minimum = comm.allreduce(float(averages.min(initial=least)), op=MPI.MIN)
        maximum = comm.allreduce(float(averages.max(initial=-np.inf)), op=MPI.MAX)
        mean = comm.allreduce(weighted.diagonal.sum()) / comm.allreduce(mass.diagonal.sum())
        weighted.add(-minimum, mass)
        return cls(weighted, mass, minimum, float(mean), maximum)

    def deviation(self, vectors: Array) -> Array:
        """The dual vectors of (q − mean) times the vectors."""
        return self.excess @ vectors - (self.mean - self.minimum) * (self.mass @ vectors)

    def __add__(self, other: "MatrixMultiplier") -> "MatrixMultiplier":
        total = Matrix(self.excess.petsc.copy(), self.mass.comm)
        total.add(1.0, other.excess)
        total.add(self.minimum + other.minimum, self.mass)
        return self.of(total, self.mass)
