"""Multigrid solves with K + shift M, against sparse factors."""

import numpy as np
import pytest
from dolfinx import mesh
from mpi4py import MPI
from scipy.sparse.linalg import spsolve

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.shifts import ShiftedSolves


@pytest.mark.parallel
@pytest.mark.parametrize("shift", [40 + 0j, 40 + 3j, 30 + 29j, 9e3 + 8e3j, -200 + 300j])
def test_a_shifted_solve_is_within_its_tolerance(shift):
    square = mesh.create_unit_square(MPI.COMM_WORLD, 40, 40)
    grid = bf.Space(square).laplacian().hierarchy
    stiffness, mass = (grid.gathered(each, 0) for each in (grid.stiffness, grid.mass))
    owned = slice(*grid.mass.petsc.getOwnershipRange())
    # The complex squares of such a vector nearly cancel, which is the hard case for complex CG.
    real, imaginary = np.random.default_rng(0).standard_normal((2, grid.mass.size))
    duals = real + 1j * imaginary if shift.imag else real
    exact = spsolve((stiffness + shift * mass).tocsc(), duals)
    solves = ShiftedSolves(grid, None, SolverOptions(method="iterative"))
    for rtol in (1e-3, 1e-6, 1e-9):
        (found,) = solves.solve(shift, duals[None, owned], rtol=rtol)
        error = np.concatenate(grid.comm.allgather(found)) - exact
        assert np.linalg.norm(error) < 1.5 * rtol * np.linalg.norm(exact)
