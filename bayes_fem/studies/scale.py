"""The scale of spaces X^t, with the norms ‖u‖_t = ‖C0^(−t/2) u‖, on a discretisation."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.operators import Action, Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.problem import InverseProblem

_LARGEST_ORDER = 20


def inner(space: Discretisation, first: Array, second: Array) -> Array:
    """The L² inner products of two blocks, row with row."""
    return paired(space, space.pencil.load(first), second)


def gram(space: Discretisation, vectors: Array, loads: Array) -> Array:
    """The products of each vector with each load."""
    return space.comm.allreduce(vectors @ loads.T)


def check_indices(etas: Sequence[float]) -> None:
    if not np.isfinite(etas).all():
        raise InputError(f"each eta must be a finite number: {list(etas)}")


def with_rtol(problem: InverseProblem, rtol: float) -> InverseProblem:
    """The same problem, solved to another accuracy."""
    other = copy.copy(problem)
    other.options = replace(problem.options, rtol=rtol)
    return other


class Scale:
    """Keeps what it sets up for a power, which is expected to act on `solves` columns in all."""

    def __init__(self, problem: InverseProblem, rtol: float, solves: float) -> None:
        self.space, self._covariance = problem.space, problem.prior.covariance
        self._options, self._solves = SolverOptions(rtol, problem.options.method), solves
        self._weights: dict[float, Action] = {}

    def action(self, operator: Operator) -> Action:
        if operator.variable is not None:
            operator.check("this study")
        if abs(operator.order) > _LARGEST_ORDER:
            raise InputError(f"gamma or eta is too large: the study would need {operator}")
        return operator.action(self._options, self._solves)

    def weight(self, index: float) -> Action:
        """C0^(−index/2), which maps X^index on to L² and keeps the norm."""
        index = round(index, 12)
        if index not in self._weights:
            self._weights[index] = self.action(self._covariance ** (-index / 2))
        return self._weights[index]

    def norms(self, vectors: Array, index: float) -> Array:
        weighted = self.weight(index)(vectors)
        return np.sqrt(inner(self.space, weighted, weighted))
