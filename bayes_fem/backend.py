"""The operators of a model as PETSc matrices and SciPy operators, for other programs to use.

All act on the nodal values of a Function, in the layout of `function.x.petsc_vec`. Each holds its
own solvers, set up for many products. Creating and applying them is collective. Like an
assembled matrix, each keeps the coefficients that it was made with.
"""

from functools import partial
from typing import Any

import numpy as np
from petsc4py import PETSc
from scipy.sparse.linalg import LinearOperator

from bayes_fem.errors import InputError
from bayes_fem.fem.shell import Map
from bayes_fem.inference.gaussian import Gaussian
from bayes_fem.inference.posterior import Posterior
from bayes_fem.inference.problem import InverseProblem
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions

_PRODUCTS = 1000
_OPTIONS = SolverOptions(rtol=1e-10)


def forward_matrix(problem: InverseProblem) -> PETSc.Mat:
    """F, from u to the state. A known source and boundary values add `problem.forward(0)`."""
    space, load, solve, solve_transposed = _pieces(problem)
    return space.shell(lambda u: solve(load(u)), lambda force: load(solve_transposed(force)))


def adjoint_matrix(problem: InverseProblem) -> PETSc.Mat:
    """The adjoint of F in L², M⁻¹FᵀM. For the transpose, use `multTranspose` of F."""
    space, load, solve, solve_transposed = _pieces(problem)
    return space.shell(lambda z: solve_transposed(load(z)), lambda force: load(solve(force)))


def covariance_matrix(measure: Gaussian | Posterior) -> PETSc.Mat:
    """The covariance of the nodal values. It is zero where they are pinned."""
    if isinstance(measure, Posterior):
        return measure.space.petsc_matrix(measure.covariance_action(_PRODUCTS), pinned_diagonal=0)
    covariance = measure.covariance.current().frozen()
    inverse = (covariance**-1).inverse(_OPTIONS, _PRODUCTS)
    return covariance.space.petsc_matrix(inverse.solve, pinned_diagonal=0)


def precision_matrix(measure: Gaussian | Posterior) -> PETSc.Mat:
    """The inverse of that covariance. As in DOLFINx, pinned nodes get rows of the identity."""
    if isinstance(measure, Posterior):
        return measure.space.petsc_matrix(measure.precision_action(_PRODUCTS))
    covariance = measure.covariance.current().frozen()
    space, action = covariance.space, (covariance**-1).action(_OPTIONS, _PRODUCTS)
    return space.petsc_matrix(lambda values: space.pencil.load(action(values)))


def as_linear_operator(matrix: PETSc.Mat) -> LinearOperator:
    """Any of these for SciPy, on one rank."""
    if matrix.comm.size > 1:
        raise InputError("a SciPy operator needs the whole mesh on one rank: use the PETSc matrix")
    wrapped = Matrix(matrix, matrix.comm.tompi4py())
    return LinearOperator(
        matrix.size,
        matvec=partial(_on_each_part, wrapped.__matmul__),
        rmatvec=partial(_on_each_part, wrapped.transposed_times),
        dtype=np.float64,
    )


def _on_each_part(multiply: Map, vector: np.ndarray) -> np.ndarray:
    """A real matrix times a vector that may be complex."""
    real = multiply(np.ravel(vector).real)
    return real + 1j * multiply(np.ravel(vector).imag) if np.iscomplexobj(vector) else real


def _pieces(problem: InverseProblem) -> tuple[Any, Map, Map, Map]:
    problem = problem.frozen()
    space: Any = problem.A.space
    inverse = problem.A.inverse(_OPTIONS, _PRODUCTS)

    def on_all_nodes(solve: Map) -> Map:
        def apply(loads: Array) -> Array:
            return space.nodes.padded(solve(loads[space.nodes.owned]))

        return apply

    solves = on_all_nodes(inverse.solve), on_all_nodes(inverse.solve_transposed)
    return space, space.unpinned.pencil.load, *solves
