"""The Hilbert scale of spaces X^t, with the norms ‖u‖_t = ‖C0^(−t/2) u‖, on a discretisation."""

from collections.abc import Sequence

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.model.batches import paired
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.studies.scope import prior_covariance

_LARGEST_ORDER = 20


def l2_norms(space: Discretisation, vectors: Array) -> Array:
    """The L² norm of a vector, or of each vector of a block. Collective."""
    return np.sqrt(paired(space, space.apply_mass(vectors), vectors))


def gram(space: Discretisation, vectors: Array, duals: Array) -> Array:
    """The product of each vector with each dual vector, of shape (vectors, duals). Collective."""
    return space.comm.allreduce(vectors @ duals.T)


def check_indices(etas: Sequence[float]) -> None:
    """Raise an `InputError` unless each index η of a space X^η is finite."""
    if not np.isfinite(etas).all():
        raise InputError(f"each eta must be a finite number: {list(etas)}")


class Scale:
    """The norms of the spaces X^t of a problem's prior. Its methods are collective.

    Args:
        problem: Its prior covariance C0 must be built from a Laplacian.
        rtol: The relative error allowed in applying an operator.
        solves: About how many vectors each operator will act on.
    """

    def __init__(self, problem: InverseProblem, rtol: float, solves: float) -> None:
        self.space, self._covariance = problem.space, prior_covariance(problem, "the norm of X^η")
        self._options = problem.options.with_rtol(rtol).for_solves(solves)
        self._weights: dict[float, Map] = {}

    def action(self, operator: Operator) -> Map:
        """An operator as a map between blocks of vectors, with this scale's accuracy."""
        if operator.variable is not None:
            operator.check("this study")
        if abs(operator.order) > _LARGEST_ORDER:
            raise InputError(f"gamma or eta is too large: the study would need {operator}")
        return operator.action(self._options)

    def weight(self, index: float) -> Map:
        """C0^(−index/2), the isometry from X^index to L². It is set up once for each index."""
        index = round(index, 12)
        if index not in self._weights:
            self._weights[index] = self.action(self._covariance ** (-index / 2))
        return self._weights[index]

    def norms(self, vectors: Array, index: float) -> Array:
        """The norm in X^index of a vector, or of each vector of a block."""
        return l2_norms(self.space, self.weight(index)(vectors))
