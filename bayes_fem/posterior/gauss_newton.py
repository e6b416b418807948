"""The mode of a posterior that is not Gaussian, by a sequence of linear Gaussian problems.

Each step linearises the forward model, and replaces each likelihood by the Gaussian one with the
same gradient and weights. The last of these posteriors is the Laplace approximation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Data
from bayes_fem.model.types import Field
from bayes_fem.model.views import Views
from bayes_fem.posterior.density import Density, Point
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.trend import Trend
from bayes_fem.solvers.plan import solver_for

type Start = tuple[Field, Array]
"""A field u and the coefficients of the trend, from which a search begins."""

_MOST_STEPS, _MOST_HALVINGS = 200, 30
# The last step may move the mode by this many posterior standard deviations.
_TOLERANCE = 1e-4
# Shorter steps than this, in the same unit, change the objective by about its rounding error.
_SURE_STEP = 1e-2


@dataclass(frozen=True, eq=False)
class Mode:
    """The most probable point of a posterior.

    Attributes:
        problem: The linear Gaussian problem there, whose posterior is the Laplace approximation.
        steps: The number of Newton steps that led to it.
        error: About its distance from the exact mode, in posterior standard deviations.
    """

    point: Point
    problem: LinearProblem
    steps: int
    error: float

    @property
    def density(self) -> Density:
        """The negative log posterior."""
        return self.point.density

    @property
    def start(self) -> Start:
        """Where the search for the mode of a similar posterior should begin."""
        return self.point.field, self.point.coefficients


class GaussNewton:
    """Minimises misfit plus penalty. Its methods are collective.

    Args:
        linear_problem: Gives that of linearised views and data with Gaussian errors.
    """

    def __init__(
        self, density: Density, linear_problem: Callable[[Views, Sequence[Data]], LinearProblem]
    ) -> None:
        self._density, self._linear_problem, self._space = density, linear_problem, density.space

    def mode(self, start: Start | None = None) -> Mode:
        """The mode, from a start or the prior mean. Raises `ConvergenceError` if none is found."""
        density, point = self._density, self._first_point(start)
        for steps in range(_MOST_STEPS):
            data = list(map(_gaussian_at, density.data, point.predictions))
            problem = self._linear_problem(point.views, data)
            options = density.options.for_solves(density.trend_size + 1)
            found = Trend.fit(solver_for(problem.equations, options), problem.detrended, 1.0)
            step = found.means.u[0] - point.vector, found.mean - point.coefficients
            moved = point.views.noiseless(data, density.field(found.means.u[0]), options)
            predictions = [
                own + term.covariates @ found.mean
                for own, term in zip(moved, density.terms, strict=True)
            ]
            changes = list(map(np.subtract, predictions, point.predictions))
            length = self._length(data, changes, step[0])
            size = self._length(data, predictions, found.means.u[0])
            if length <= _TOLERANCE + options.acceptable * size:
                return Mode(point, problem, steps, length)
            point = self._line_search(point, step, length)
        raise ConvergenceError(f"the mode was not found in {_MOST_STEPS} Gauss–Newton steps")

    def _first_point(self, start: Start | None) -> Point:
        density, space = self._density, self._space
        if start is not None:
            given = density.trial(space.vector(density.fields.less(start[0]), "u"), start[1])
            if given is not None:
                return given
        point = density.at(np.zeros(len(space.root_volumes)))
        if not math.isfinite(point.misfit):
            raise InputError("the data are impossible at the prior mean, where the search starts")
        return point

    def _line_search(self, point: Point, step: tuple[Array, Array], length: float) -> Point:
        for share in 0.5 ** np.arange(_MOST_HALVINGS):
            trial = self._density.trial(
                point.vector + share * step[0], point.coefficients + share * step[1]
            )
            if trial and (
                length < _SURE_STEP or point.value - trial.value >= 1e-4 * share * length**2
            ):
                return trial
        raise ConvergenceError(
            "no Gauss–Newton step lowers the misfit plus penalty: check the derivatives of the "
            "forward model and the likelihood"
        )

    def _length(self, data: Sequence[Data], readings: Sequence[Array], vector: Array) -> float:
        """The size, in posterior standard deviations, of a vector with these readings."""
        space, whitened = self._space, self._density.whitening(vector)
        pairs = zip(data, readings, strict=True)
        of_data = sum(paired(space, each.weights(1.0) * x, x) for each, x in pairs)
        return space.comm.bcast(
            math.sqrt(of_data + paired(space, space.apply_mass(whitened), whitened))
        )


def _gaussian_at(data: Data, predicted: Array) -> Data:
    """Data with Gaussian errors that stand for these data near this rank's predicted readings."""
    if data.is_field:
        return data
    values, predicted = data.observation.gathered(np.array([data.owned_values, predicted]))
    with np.errstate(all="ignore"):
        values, errors = data.likelihood.gaussian_at(values, predicted)
    if errors.sd is None or not (np.isfinite([values, errors.sd]).all() and errors.sd.all()):
        raise InputError("a likelihood must give a finite gradient and finite, positive weights")
    return data.with_values(values).with_likelihood(errors)
