"""Which models the theory, and the sine basis, cover."""

from bayes_fem.errors import InputError
from bayes_fem.posterior.problem import InverseProblem


def is_in_theory(problem: InverseProblem) -> bool:
    """Whether A, C0 and C1 are built from one A0, and the prior is centred."""
    return problem.A.space is problem.space and problem.prior.mean is None


def require_in_theory(problem: InverseProblem, study: str) -> None:
    if not is_in_theory(problem):
        raise InputError(f"{study} needs a prior of mean zero, and an A built from the prior's A0")


def require_plain(problem: InverseProblem, space: object) -> None:
    """Refuse a model that is not made of the space's own Dirichlet Laplacian."""
    require_in_theory(problem, "the sine basis")
    if problem.space is not space:
        raise InputError("the sine basis needs the plain Laplacian, with zero values on the walls")
