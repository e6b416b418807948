"""Multigrid cycles for the symmetric part of a matrix that has not been built from a Laplacian."""

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.linalg.matrix import Array, Map, Matrix, borrowing_vector
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import petsc_options
from bayes_fem.stopwatch import Stopwatch


def diffusion_cycle(symmetric: Matrix, dimension: int, setup_time: Stopwatch) -> Map | None:
    """A classical cycle for a scalar equation; None if that is unlike diffusion. Collective.

    It changes the matrix.
    """
    if not make_dominant(symmetric):
        return None
    # The cycle has no shift, so any positive diagonal serves as its mass matrix.
    mass = symmetric.petsc.duplicate()
    mass.shift(1.0)
    grid = Multigrid(symmetric, Matrix(mass, symmetric.comm), dimension, setup_time)
    try:
        return grid.cycle(0.0, None) if grid.interpolations else None
    except np.linalg.LinAlgError:
        return None


def make_dominant(symmetric: Matrix) -> bool:
    """Raise the diagonal until no row sum is negative; False if it is not positive. Collective.

    An inflow or a negative reaction could otherwise make the matrix indefinite.
    """
    if symmetric.comm.allreduce((symmetric.diagonal <= 0).any(), op=MPI.LOR):
        return False
    deficit = symmetric.petsc.createVecLeft()
    deficit.array_w[:] = np.maximum(-symmetric.row_sums(), 0)
    symmetric.petsc.setDiagonal(deficit, PETSc.InsertMode.ADD)
    del symmetric.diagonal
    return True


def aggregation_cycle(symmetric: Matrix, motions: Array, width: int) -> Map | None:
    """A smoothed-aggregation cycle for a system such as elasticity, or None. Collective.

    Args:
        motions: Vectors that cost little energy away from the walls, such as rigid motions.
        width: The number of entries, next to each other, that each node has.
    """
    comm, matrix = symmetric.comm, symmetric.petsc
    if comm.allreduce((symmetric.diagonal <= 0).any(), op=MPI.LOR):
        return None
    sizes = matrix.sizes[0]
    matrix = PETSc.Mat().createAIJ(matrix.sizes, width, csr=matrix.getValuesCSR(), comm=comm)
    vectors = [PETSc.Vec().createWithArray(each, sizes, comm=comm) for each in motions]
    matrix.setNearNullSpace(PETSc.NullSpace().create(vectors=vectors, comm=comm))
    pc = PETSc.PC().create(comm)
    pc.setOptionsPrefix("bayes_fem_aggregation_")
    pc.setOperators(matrix)
    with petsc_options(pc.getOptionsPrefix(), {"pc_type": "gamg", "pc_gamg_threshold": 0.01}):
        pc.setFromOptions()
        pc.setUp()
    source, image = borrowing_vector(sizes, comm), borrowing_vector(sizes, comm)

    def cycle(duals: Array) -> Array:
        source.array_w[:] = duals
        pc.apply(source, image)
        return image.array_r.copy()

    return cycle
