"""An iterative solver that leaves a problem to the plan's second choice if it cannot finish."""

import logging
from abc import abstractmethod

from bayes_fem.errors import ConvergenceError
from bayes_fem.solvers.equations import RightHandSide, Solution
from bayes_fem.solvers.solver import Solver

logger = logging.getLogger("bayes_fem")


class HandingOver(Solver):
    """After a solve that fails, the `runner_up` takes that one and all later ones.

    Attributes:
        is_impatient: It gives up once it has taken as long as the runner-up would. So if that
            fails too, it tries again with no such limit.
    """

    is_impatient = False
    _successor: Solver | None = None

    @abstractmethod
    def attempt(self, rhs: RightHandSide) -> Solution:
        """`solve`, by its own method."""

    def solve(self, rhs: RightHandSide) -> Solution:
        if self._successor is None:
            try:
                return self.attempt(rhs)
            except ConvergenceError as error:
                # A user's own limit on the iterations is meant to end the solve.
                if self.runner_up is None or self.options.petsc:
                    raise
                logger.debug("%s takes over: %s", self.runner_up[0].name, error)
                self._successor = self.runner_up[0](self.equations, self.options)
                self._successor.runner_up = (type(self), 1.0) if self.is_impatient else None
        found = self._successor.solve(rhs)
        self.name = self._successor.name
        return found

    def log_determinant(self) -> float | None:
        # After handing over it bears the name of its successor, and so may be asked for this.
        return (
            super().log_determinant()
            if self._successor is None
            else self._successor.log_determinant()
        )
