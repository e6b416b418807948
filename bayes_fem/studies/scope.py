"""Which models the theory, and the sine basis, cover."""

from typing import NamedTuple

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.fem.space import Space
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.theory import OutsideTheory


class PaperModel(NamedTuple):
    """The operators of y = A⁻¹u + ξ/√n, with u ~ N(0, τ²C0) and ξ ~ N(0, C1), built from one A0."""

    A: Operator
    C0: Operator
    C1: Operator


def is_in_theory(problem: InverseProblem) -> bool:
    """Whether A, C0 and C1 are built from one A0, and the prior has the mean zero."""
    A, C0 = problem.A, problem.prior.operator
    if not isinstance(A, Operator) or C0 is None:
        return False
    return A.laplacian is C0.laplacian and problem.prior.mean is None


def paper_model(problem: InverseProblem, study: str) -> PaperModel:
    """The operators of a problem that the theory covers. `study` names the caller in the error.

    Raises:
        OutsideTheory: For any other problem, such as one with a user's forward model or prior.
    """
    if not is_in_theory(problem):
        raise OutsideTheory(
            f"{study} needs a prior of mean zero whose covariance is built from a Laplacian A0, "
            "and an A built from the same A0"
        )
    return PaperModel(problem.A, prior_covariance(problem, study), problem.noise.covariance)


def prior_covariance(problem: InverseProblem, study: str) -> Operator:
    """C0, for a study that needs its powers but takes any forward model.

    Raises:
        OutsideTheory: For a user's own prior. `study` names the caller in the message.
    """
    if (C0 := problem.prior.operator) is None:
        raise OutsideTheory(f"{study} needs a prior whose covariance is built from a Laplacian A0")
    return C0


def require_sine_basis(problem: InverseProblem, space: Space) -> None:
    """Raise an `InputError` unless the model is built from the space's Dirichlet Laplacian."""
    if paper_model(problem, "the sine basis").C0.laplacian is not space.laplacian().laplacian:
        raise InputError("the sine basis needs the plain Laplacian, with zero boundary values")


def field_equations(problem: InverseProblem, n: float | None, tau: float) -> NormalEquations:
    """The normal equations for an observed field, which do not depend on its values. Collective."""
    space = problem.space
    zero = space.function(np.zeros(len(space.root_volumes)), "data")
    return problem.linear_problem(zero, n=n, tau=tau).equations
