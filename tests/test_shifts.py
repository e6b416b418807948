"""Multigrid solves with K + shift M, against sparse factors."""

import numpy as np
import pytest
from dense import box
from dolfinx import mesh
from mpi4py import MPI
from numpy.linalg import norm
from scipy.sparse.linalg import spsolve

import bayes_fem as bf
from bayes_fem.linalg import shifts
from bayes_fem.linalg.matrix import global_norm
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


@pytest.mark.parallel
@pytest.mark.parametrize("width", [1e-6, 1e6])
def test_each_of_many_solves_is_within_its_tolerance(monkeypatch, width):
    monkeypatch.setattr(shifts, "_FEWEST_NODES", 0)
    monkeypatch.setattr(ShiftedSolves, "_system", None)
    A = bf.Space(box("tetrahedron", 12, width=width)).laplacian() + (lambda x: x[0] / width**3)
    grid, shift = A.hierarchy, 40 / width**2
    parts = (grid.gathered(each, 0) for each in (grid.stiffness, grid.mass, A.excess))
    matrix = sum(weight * part for weight, part in zip((1, shift, 1), parts, strict=True))
    owned = slice(*grid.mass.petsc.getOwnershipRange())
    duals = np.random.default_rng(0).standard_normal((19, grid.mass.size))
    duals[0], duals[1], duals[2] = 0, 1e-30, np.arange(grid.mass.size) == 700
    exact = spsolve(matrix.tocsc(), duals.T).T
    solves = ShiftedSolves(grid, A.excess, SolverOptions(method="iterative"))
    for rtol in (1e-3, 1e-10):
        found = np.hstack(grid.comm.allgather(solves.solve(shift, duals[:, owned], rtol=rtol)))
        assert (norm(found - exact, axis=1) <= rtol * norm(exact, axis=1)).all()
    atol = 1e-7 * global_norm(grid.comm, exact[:, owned] * grid.root_volumes)
    errors = solves.solve(shift, duals[:, owned], atol=atol) - exact[:, owned]
    assert global_norm(grid.comm, errors * grid.root_volumes) <= atol
