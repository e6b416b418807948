"""What the search for the mode keeps from one step to the next."""

import logging
import math
from dataclasses import replace

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.posterior.density import Density, Point
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.newton_step import QuadraticModel, Step
from bayes_fem.posterior.secants import Secants
from bayes_fem.progress import DETAIL
from bayes_fem.solvers.costs import product_seconds
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.plan import Plan, planned

logger = logging.getLogger("bayes_fem")

_MOST_ITERATIONS = 60
# A preconditioner serves about so many iterations.
_USES = 10
# After a step that is within this factor of the accuracy, too few are left to pay for a new one.
_NEAR_END = 300
# The noise is inflated until steps are about so many sd long, and then lowered by this factor.
_USUAL_LENGTH, _FALL = 5.0, 30.0
# A widened scale falls at least by this factor in a step, from at most so many times the true one.
_NARROWING, _WIDEST = 5.0, 1e12


class SolvedSteps:
    """Steps by the planned solver, for linear models, where only the weights change. Collective.

    Attributes:
        steepest: About the most by which a Gauss–Newton step may be longer than one of these.
    """

    steepest = 1.0

    def __init__(self) -> None:
        self._last: NormalEquations | None = None

    def next(self, model: QuadraticModel, accuracy: float) -> Step:
        """The step to the least point of a model, to an `accuracy` in sd or better."""
        self._last = self._reweighted(model.equations)
        # The misfit, and the penalty as a product with the forces, see no other entry of u.
        return model.solved_step(replace(self._last, only_where_read=True))

    def correction(
        self, model: QuadraticModel, step: Step, share: float, trial: Point
    ) -> Step | None:
        """A further step from a trial point back into the valley of the density, if that bends."""
        return None

    def taken(self, step: Step, move: Array, is_whole: bool) -> None:
        """Learn from a step, which has led to this change of the pair of u."""

    def forget(self) -> bool:
        """Drop what was learned, and tell whether the next step will then be another."""
        return False

    def handed_over(self, problem: LinearProblem) -> LinearProblem:
        """The problem at the mode, with the decomposition that the steps have found, if any."""
        return replace(problem, equations=self._reweighted(problem.equations))

    def _reweighted(self, equations: NormalEquations) -> NormalEquations:
        if (old := self._last) is None or old.readings is None or equations.readings is None:
            return equations
        known = old.decompositions.reweighted(old.readings, equations.readings)
        return replace(equations, decompositions=known)


class IteratedSteps(SolvedSteps):
    """Quasi-Newton steps by iteration, for models that are not linear. Collective.

    The preconditioner is renewed when the iterations since the last have cost as much as it would.
    """

    def __init__(self, density: Density) -> None:
        super().__init__()
        self._space, self._options = density.space, density.options.for_solves(_USES)
        self._secants, self._spent = Secants(self._space.comm), 0
        self._precision: Map | None = None
        self._budget: int | None = None
        self._taken: tuple[Step, Array, bool] | None = None

    def next(self, model: QuadraticModel, accuracy: float) -> Step:
        equations, secants = model.equations, self._secants
        if self._taken is None:
            forces = np.zeros(len(model.term.noise_space.root_volumes))
            start = forces, np.zeros((2, len(self._space.root_volumes)))
        else:
            last, move, is_whole = self._taken
            start = last.forces, model.response(last.forces)
            if last.length < _NEAR_END * accuracy:
                self._spent = 0
            secants.add(move, last.response - start[1], is_whole * last.length)
        if self._budget is None:
            self._budget = _budget(planned(equations, self._options), equations, 0.0)
        most, self.steepest = max(self._budget - self._spent, 3), secants.steepest
        accuracy /= self.steepest
        step = model.iterated_step(start, secants, self._precision, most, accuracy)
        self._spent += max(model.iterations - 2, 0)
        if step is None:
            chosen = planned(equations, self._options)
            assert chosen.solver is not None
            logger.info("renewing the preconditioner by %s", chosen.solver.name, extra=DETAIL)
            self._precision, self._spent, self._budget = (
                None,
                0,
                _budget(chosen, equations, chosen.solver.precision_products),
            )
            self._precision = precision = chosen.solver.data_precision(equations, self._options)
            step = model.iterated_step(start, secants, precision, _MOST_ITERATIONS, accuracy)
        step, self._taken = step or model.solved_step(equations), None
        return step

    def correction(
        self, model: QuadraticModel, step: Step, share: float, trial: Point
    ) -> Step | None:
        start, bend = (0 * step.forces, 0 * step.response), model.of_bend(step, share, trial)
        accuracy = share * step.length / 10
        return bend.iterated_step(start, self._secants, self._precision, _MOST_ITERATIONS, accuracy)

    def taken(self, step: Step, move: Array, is_whole: bool) -> None:
        self._taken = step, move, is_whole

    def forget(self) -> bool:
        knew, self._secants = self._secants.matters, Secants(self._space.comm)
        self._taken = None
        return knew


def _budget(chosen: Plan, equations: NormalEquations, products: float) -> int:
    """So many iterations, with some further products in each, cost as much as a preconditioner."""
    return int(min(chosen.cost / product_seconds(equations) / (1 + products), _MOST_ITERATIONS))


class Continuation:
    """A factor on the variance of the noise, which is above 1 while the data are too precise.

    Precise data make the density a narrow valley, and where that bends, only tiny steps stay in it.
    """

    def __init__(self) -> None:
        self.inflation, self._ceiling = 1.0, math.inf

    def may_rise(self, length: float) -> bool:
        """Whether a step of this length, if it fails, should be tried again with more noise."""
        return length > 2 * _USUAL_LENGTH and 4 * self.inflation < self._ceiling

    def rise(self, length: float) -> None:
        """Make the step that has failed about as long as usual."""
        self.inflation = min(self.inflation * (length / _USUAL_LENGTH) ** 2, self._ceiling)

    def fall(self, length: float, share: float) -> None:
        """Lower it if the share of a step that was taken has come near the least point."""
        is_near = length < (1.0 if share == 1 else 0.6) * _USUAL_LENGTH
        if self.inflation > 1 and (is_near or not share):
            # A later rise stays below this factor, so the search cannot go in a circle.
            self._ceiling, self.inflation = self.inflation / 2, max(self.inflation / _FALL, 1.0)


class Widening:
    """Ever smaller factors on the scales of the likelihoods that discount outliers. Collective.

    With the true scale, the search would cling to any reading that happens to be near its start,
    and discount all others. With a scale as large as the residuals, the majority decides.

    Attributes:
        density: The one with the true scales.
        is_needed: Whether it has any such likelihood.
    """

    def __init__(self, density: Density) -> None:
        self.density, self._factor = density, _WIDEST
        self._scales = {
            index: scale
            for index, data in enumerate(density.data)
            if data.likelihood.discounts_outliers and (scale := data.likelihood.scale) is not None
        }
        self.is_needed = bool(self._scales)

    def next(self, point: Point) -> Density | None:
        """The density for the step from a point; None once the true scales will do."""
        if not self.is_needed:
            return None
        data, largest = self.density.data, 0.0
        likelihoods = [each.likelihood for each in data]
        for index, scale in self._scales.items():
            residuals = np.abs(data[index].owned_values - point.predictions[index])
            residuals /= scale[data[index].observation.owned]
            # Readings that are discounted already have no say in the next scale.
            largest = residuals[residuals < 2 * self._factor].max(initial=largest)
        largest = self.density.space.comm.allreduce(largest, MPI.MAX)
        self._factor = min(self._factor / _NARROWING, largest)
        if self._factor < _NARROWING:
            return None
        for index, scale in self._scales.items():
            likelihoods[index] = likelihoods[index].with_scale(self._factor * scale)
        return self.density.with_likelihoods(likelihoods)
