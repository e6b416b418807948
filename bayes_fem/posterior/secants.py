"""What Gauss–Newton leaves out of the Hessian, learned from the steps that were taken.

The full Hessian is JᵀWJ + R + S, with the prior's precision R and the model's second derivatives S.
The first term is known, and changes quickly with u. So only R + S is approximated, by BFGS updates
of R, as sequential quadratic programming does for the Hessian of a Lagrangian.

A *pair* is an array of two rows: a vector v, and the dual vector R v. All steps are combinations of
pairs that began as a dual vector, so the search never applies R, which some priors lack.
"""

from mpi4py import MPI

from bayes_fem.linalg.matrix import Array

_KEPT = 15
# Updates cost iterations, so they wait until S is past this share of the Hessian along some step.
_NEGLIGIBLE = 0.2
# Along one step, R + S is taken to be at least this share of R, which keeps it positive.
_LEAST_CURVATURE = 0.3


def prior_product(comm: MPI.Comm, first: Array, second: Array) -> float:
    """⟨v, R v′⟩ for two pairs. Collective."""
    return comm.allreduce(float(first[0] @ second[1]))


class Secants:
    """The limited-memory BFGS approximation of (R + S)⁻¹ R. Its methods are collective.

    Attributes:
        steepest: About the largest factor by which R + S exceeds R, and at least 1.
        matters: Whether the updates are applied.
    """

    def __init__(self, comm: MPI.Comm) -> None:
        self._comm, self.steepest, self.matters = comm, 1.0, False
        self._kept: list[tuple[Array, Array, float, float]] = []

    def add(self, step: Array, bend: Array, length: float) -> None:
        """Learn that S takes the vector of one pair to the dual vector of another.

        `length` is that of the step, in posterior standard deviations.
        """
        square, added = (prior_product(self._comm, step, each) for each in (step, bend))
        if not square > 0:
            return
        self.matters |= abs(added) > _NEGLIGIBLE * length**2
        if added < (least := (_LEAST_CURVATURE - 1) * square):
            bend, added = least / added * bend, least
        image, product = step + bend, square + added
        factor = product / square
        self._kept = [*self._kept[1 - _KEPT :], (step, image, product, factor)]
        if self.matters:
            self.steepest = max(1.0, *(each[-1] for each in self._kept[-3:]))

    def __call__(self, pair: Array) -> Array:
        """The pair of (R + S)⁻¹ times the dual vector of a pair."""
        if not self.matters:
            return pair
        amounts = []
        for step, image, product, _ in reversed(self._kept):
            amounts.append(prior_product(self._comm, step, pair) / product)
            pair = pair - amounts[-1] * image
        for step, image, product, _ in self._kept:
            pair = pair + (amounts.pop() - prior_product(self._comm, pair, image) / product) * step
        return pair
