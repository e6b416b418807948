"""The operators of a model as PETSc matrices and SciPy operators, for other programs to use.

All act on the nodal values of a Function, in the layout of `function.x.petsc_vec`. Each holds its
own solvers, set up for many products. Creating and applying them is collective. Like an
assembled matrix, each keeps the coefficients that it was made with.
"""

from functools import partial

import numpy as np
from petsc4py import PETSc
from scipy.sparse.linalg import LinearOperator

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Map, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.shell import shell
from bayes_fem.model.affine import Affine
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import InverseOperator, linear_part
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem

_PRODUCTS = 1000
_OPTIONS = SolverOptions(rtol=1e-10, solves=_PRODUCTS)


def forward_matrix(problem: InverseProblem) -> PETSc.Mat:
    """The forward map F as a matrix, from the nodal values of u to those of the state. Collective.

    It is the linear part: a known source and boundary values add `problem.forward(0)`.
    """
    unknowns, states, forward = _on_whole_spaces(problem)
    sizes = states.embedding.owned, unknowns.embedding.owned
    return shell(states.comm, *sizes, forward.apply, forward.apply_adjoint)


def adjoint_matrix(problem: InverseProblem) -> PETSc.Mat:
    """The adjoint in L² of the `forward_matrix` F, which is M⁻¹FᵀM. Collective.

    For the plain transpose, use `multTranspose` of F.
    """
    unknowns, states, forward = _on_whole_spaces(problem)
    return shell(
        states.comm,
        unknowns.embedding.owned,
        states.embedding.owned,
        lambda z: unknowns.solve_mass(forward.apply_adjoint(states.apply_mass(z))),
        lambda dual: states.apply_mass(forward.apply(unknowns.solve_mass(dual))),
    )


def covariance_matrix(measure: GaussianMeasure | Posterior) -> PETSc.Mat:
    """The covariance matrix of the nodal values of a prior or a posterior. Collective.

    Its rows and columns are zero at the nodes that a Dirichlet condition fixes.
    """
    if isinstance(measure, Posterior):
        return measure.space.petsc_matrix(measure.covariance_action(_PRODUCTS), fixed_diagonal=0)
    prior = measure.current().frozen()
    return prior.space.petsc_matrix(prior.covariance_of_duals(_OPTIONS), fixed_diagonal=0)


def precision_matrix(measure: GaussianMeasure | Posterior) -> PETSc.Mat:
    """The precision matrix of the nodal values of a prior or a posterior. Collective.

    As in DOLFINx, the nodes that a Dirichlet condition fixes get rows of the identity.
    """
    if isinstance(measure, Posterior):
        return measure.space.petsc_matrix(measure.precision_action(_PRODUCTS))
    prior = measure.current().frozen()
    return prior.space.petsc_matrix(prior.precision_to_duals(_OPTIONS))


def as_linear_operator(matrix: PETSc.Mat) -> LinearOperator:
    """Wrap a PETSc matrix, such as the `forward_matrix`, for SciPy. It needs a single rank."""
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


def _on_whole_spaces(problem: InverseProblem) -> tuple[Discretisation, Discretisation, LinearMap]:
    """The spaces of u and the state with no node fixed, and the linear forward map between them."""
    problem = problem.frozen()
    model, unknowns = problem.forward_model, problem.space.whole
    if not model.is_linear:
        raise InputError("a forward model that is not linear has no matrix")
    if isinstance(model, InverseOperator):
        # The values of u where the prior fixes them are sources too.
        model = InverseOperator(model.operator, Affine(unknowns))
    inner, states = linear_part(model, unknowns, _OPTIONS), model.range.embedding
    forward = LinearMap(
        lambda u: states.extend(inner.apply(u)),
        lambda dual: inner.apply_adjoint(states.restrict(dual)),
    )
    return unknowns, model.range.whole, forward
