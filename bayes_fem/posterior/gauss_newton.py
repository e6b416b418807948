"""The mode of a posterior that is not Gaussian, by a sequence of linear Gaussian problems.

Each step linearises the forward model, and replaces each likelihood by a Gaussian one with the same
gradient. The posterior of the last such problem is the Laplace approximation.
"""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.model.likelihood import GaussianLikelihood
from bayes_fem.model.types import Field
from bayes_fem.model.views import Views
from bayes_fem.posterior.density import Density, Point
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.newton_step import QuadraticModel, Step
from bayes_fem.posterior.plateau import require_effect, small_moves
from bayes_fem.posterior.secants import prior_product
from bayes_fem.posterior.stepping import Continuation, IteratedSteps, SolvedSteps, Widening
from bayes_fem.progress import DETAIL, Task, progress_bar
from bayes_fem.solvers.factored import TOO_PRECISE
from bayes_fem.solvers.whitened import WhitenedMaps

logger = logging.getLogger("bayes_fem")

type Start = tuple[Field, Array]
"""A field u and the coefficients of the trend, from which a search begins."""

_MOST_STEPS, _MOST_TRIALS, _FEW_TRIALS, _MOST_RETREATS = 300, 40, 6, 5
# A step must gain this share of what its slope promises.
_LEAST_GAIN = 1e-2
# A step that is shorter than this, and than half the last, is taken whatever it gains.
_SURE_LENGTH = 0.01
# If rounding errors stop the search, it may end so many sd from the mode. Past the first, it warns.
_QUIET_STALL, _LARGEST_STALL = 1e-3, 0.1
# Steps are taken to shrink at least so fast, where the last few do not show it.
_SLOWEST_RATE = 0.95
# A reading whose misfit is concave keeps at least this share of its weight in a step.
_LEAST_DAMPING = 0.03


@dataclass(frozen=True, eq=False)
class Mode:
    """The most probable point of a posterior.

    Attributes:
        point: The density there. Under a mesh-free prior its u has values only at the points that
            are read; the mean of the `problem` has them all.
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


class _Trial(NamedTuple):
    """A change of u and of the coefficients, and by how much it lowers misfit plus penalty."""

    point: Point | None
    pair: Array
    coefficients: Array
    gain: float


class GaussNewton:
    """One search for the least misfit plus penalty. Its methods are collective.

    Args:
        linear_problem: Gives that of linearised views and data with Gaussian errors.
        tolerance: The error allowed, in posterior standard deviations.

    Attributes:
        point: The best so far.
    """

    point: Point

    def __init__(
        self,
        density: Density,
        linear_problem: Callable[[Views, Sequence[Data]], LinearProblem],
        tolerance: float,
    ) -> None:
        self._density, self._linear_problem, self._tolerance = density, linear_problem, tolerance
        self._comm, self._damping, self._noise = density.space.comm, 1.0, Continuation()
        self._last_move: tuple[Array, Array] | None = None
        self._first_steps = 0
        self._is_linear = all(group.model.is_linear for group in density.groups)
        self._steps = SolvedSteps() if self._is_linear else IteratedSteps(density)

    def mode(self) -> Mode:
        """Search from where `begin` has led. Raises `ConvergenceError` if no mode is found."""
        with progress_bar("Newton steps") as task:
            return self._search(task)

    def _search(self, task: Task) -> Mode:
        lengths: list[float] = []
        for count in range(self._first_steps, _MOST_STEPS):
            model, step = self._next_step(self._tolerance * (1 - _rate(lengths)) / 4)
            is_inflated = self._noise.inflation > 1
            lengths = [] if is_inflated else [*lengths[-3:], step.length]
            error = self._steps.steepest * step.length / (1 - _rate(lengths))
            message = "Newton step %d: misfit %.8g, about %.2g sd from the mode; %d iterations"
            logger.info(message, count, self.point.misfit, error, model.iterations, extra=DETAIL)
            task.advance(note=f"about {error:.2g} sd from the mode")
            if error <= self._tolerance and not is_inflated:
                if not self._leaves_plateau():
                    return self._result(count, error)
                lengths = []
                continue
            # The models' own solves may leave errors of this size in the predictions.
            size, options = model.size(), self._density.options
            if len(lengths) > 1 and lengths[-2] < step.length <= options.rtol * size:
                return self._stalled(count, step.length)
            may_inflate = not self._is_linear and self._noise.may_rise(step.seen_length)
            # A model with adaptive steps is too rough for gains so small, but its tangents hold.
            is_sure = len(lengths) > 1 and step.length < min(_SURE_LENGTH, lengths[-2] / 2)
            trials = 2 if may_inflate else _MOST_TRIALS
            share = self._advance(model, step, math.inf if is_sure else options.rtol * size, trials)
            if may_inflate and not share:
                self._noise.rise(step.seen_length)
                self._steps.forget()
            elif share or is_inflated:
                self._noise.fall(step.length, share)
            elif step.length <= min(options.acceptable * size, _LARGEST_STALL):
                return self._stalled(count, step.length)
            elif not self._steps.forget():
                raise ConvergenceError(
                    f"no step lowers the misfit plus penalty, about {step.length:.2g} sd from the "
                    "mode: the forward model or the likelihood has a kink or a wrong derivative, "
                    "or the model has no solution beyond this u"
                )
        raise ConvergenceError(
            f"the mode was not found in {_MOST_STEPS} Newton steps, and is about {error:.2g} sd "
            "away: make the model less abrupt, as by a wider level set, or give a nearer `start`"
        )

    def begin(self, start: Start | None) -> None:
        """Go to a start, or to the prior mean if there is none or the model fails there."""
        density, space, given = self._density, self._density.space, None
        if start is not None:
            given = density.trial(space.vector(density.fields.less(start[0]), "u"), start[1])
            self._damping = _LEAST_DAMPING if given else 1.0
        self._position = np.zeros((2, len(space.root_volumes)))
        may_stay = given is not None and not WhitenedMaps.obstacle(density.prior)
        # For linear models the predictions of a start say all that matters, without the precision.
        if self._is_linear or not may_stay:
            try:
                self.point = density.at(self._position[0])
            except ConvergenceError as error:
                raise ConvergenceError(
                    "the model fails at the prior mean, where the search for the mode starts, so "
                    f"the prior may need another `mean`: {error}"
                ) from error
        if given and may_stay and not (self._is_linear and math.isfinite(self.point.misfit)):
            self.point = given
            self._position = np.array([given.vector, density.precision(given.vector)])
            return
        if not math.isfinite(self.point.misfit):
            raise InputError(
                "the data are impossible at the prior mean, where the search starts: give a `start`"
            )
        if given is None:
            # This refuses parts of a user's own whose adjoints are wrong, before they mislead.
            self._problem()
            self._narrow_scales()
        guesses = given.predictions if given else list(map(_first_guess, density.data))
        if any(each is not None for each in guesses) and (self._is_linear or given is None):
            pairs = zip(guesses, self.point.predictions, strict=True)
            model = self._model([own if guess is None else guess for guess, own in pairs])
            step = self._steps.next(model, self._tolerance)
            if (trial := self._trial(step.pair, step.coefficients)).gain > 0:
                self._move(trial)

    def _narrow_scales(self) -> None:
        """Take a step for each of ever smaller scales of the errors that discount outliers."""
        widening = Widening(self._density)
        while (wider := widening.next(self.point)) is not None:
            self._use(wider)
            self._advance(*self._next_step(self._tolerance), 0.0, _FEW_TRIALS)
            self._first_steps += 1
        if self._first_steps:
            self._use(widening.density)

    def _use(self, density: Density) -> None:
        self._density, self.point = density, density.at(self.point.vector, self.point.coefficients)

    def _leaves_plateau(self) -> bool:
        """Move off the prior mean if it only seems the mode, as where a model in u² is flat.

        Raises:
            InputError: If the search has stayed there because u has no effect on the readings.
        """
        is_convex = self._is_linear and not Widening(self._density).is_needed
        distance = math.sqrt(abs(prior_product(self._comm, self._position, self._position)))
        if is_convex or distance > self._tolerance:
            return False
        moves = small_moves(self._density)
        for pair in moves:
            if (trial := self._trial(pair, 0 * self.point.coefficients)).gain > 0:
                self._move(trial)
                return True
        if not self._is_linear:
            require_effect(self.point, moves[:, 0])
        return False

    def _next_step(self, accuracy: float) -> tuple[QuadraticModel, Step]:
        """If the derivative fails at the present point, this first retreats toward the last."""
        retreats = 0
        while True:
            try:
                model = self._model(self.point.predictions)
                return model, self._steps.next(model, accuracy)
            except ConvergenceError:
                if self._last_move is None or (retreats := retreats + 1) > _MOST_RETREATS:
                    raise
                pair, coefficients = self._last_move
                if (nearer := self._trial(-0.75 * pair, -0.75 * coefficients)).point is None:
                    raise
                self._move(nearer)
                self._last_move = pair / 4, coefficients / 4
                self._steps.forget()

    def _model(self, near: Sequence[Array]) -> QuadraticModel:
        """That at the present point, with likelihoods expanded about some predictions."""
        residuals = [
            _stand_in(data, at, self._damping, less=own)
            for data, at, own in zip(self._density.data, near, self.point.predictions, strict=True)
        ]
        return QuadraticModel(self.point, self._position, residuals, self._noise.inflation)

    def _advance(self, model: QuadraticModel, step: Step, noise: float, trials: int) -> float:
        """Move along a step, and give the share of it that was taken: 0 if none would do.

        `noise` is the error of the predictions, in sds of the data.
        """
        share, slope = 1.0, step.length**2
        misfit = abs(self.point.misfit) / self._noise.inflation
        rounding = noise * (1 + math.sqrt(misfit)) + 1e-14 * misfit
        for _ in range(trials):
            trial = self._trial(share * step.pair, share * step.coefficients)
            needed = _LEAST_GAIN * share * slope - (rounding if share == 1 else 0)
            # This is the least point of the parabola through both ends.
            best = share**2 * slope / max(2 * (share * slope - trial.gain), 1e-300)
            if trial.point and trial.gain < needed:
                back = self._steps.correction(model, step, share, trial.point)
                # It must be large enough to mend the trial, and small enough to be trusted.
                helps = back is not None and back.seen_length**2 > needed - trial.gain
                if back and helps and back.prior_length < share * step.prior_length / 2:
                    coefficients = share * step.coefficients + back.coefficients
                    trial = self._trial(share * step.pair + back.pair, coefficients)
            if trial.point and trial.gain >= needed:
                break
            if (share := float(np.clip(best, share / 4, share / 2))) * slope < rounding:
                return 0.0
        else:
            return 0.0
        self._damping = min(5 * self._damping, 1) if share < 1 else self._damping / 2
        self._damping = max(self._damping, _LEAST_DAMPING)
        if share == 1 and best > 1.5 and slope > 100 * rounding and self._is_linear:
            further = self._trial(min(best, 4) * step.pair, min(best, 4) * step.coefficients)
            trial = max(trial, further, key=lambda each: each.gain)
        self._move(trial)
        self._steps.taken(step, trial.pair, share == 1)
        return share

    def _trial(self, pair: Array, coefficients: Array) -> _Trial:
        """What comes of changing u and the trend's coefficients by so much."""
        now = self.point
        point = self._density.trial(now.vector + pair[0], now.coefficients + coefficients)
        if point is None:
            return _Trial(None, pair, coefficients, -math.inf)
        added = prior_product(self._comm, pair, self._position + pair / 2)
        gain = (now.misfit - point.misfit) / self._noise.inflation - added
        return _Trial(point, pair, coefficients, gain)

    def _move(self, trial: _Trial) -> None:
        assert trial.point is not None
        self.point, self._position = trial.point, self._position + trial.pair
        self._last_move = trial.pair, trial.coefficients

    def _problem(self) -> LinearProblem:
        point = self.point
        data = list(map(_stand_in, self._density.data, point.predictions))
        return self._linear_problem(point.views, data)

    def _stalled(self, steps: int, error: float) -> Mode:
        """The result if rounding errors keep the search from its tolerance."""
        if error > _LARGEST_STALL:
            raise ConvergenceError(f"the mode is found only to {error:.2g} sd: {TOO_PRECISE}")
        if error > max(self._tolerance, _QUIET_STALL):
            warnings.warn(
                f"the search for the mode stalled about {error:.1g} sd from it, since the model's "
                "readings are not accurate or smooth enough for data so precise",
                ModelWarning,
                stacklevel=1,
            )
        return self._result(steps, error)

    def _result(self, steps: int, error: float) -> Mode:
        return Mode(self.point, self._steps.handed_over(self._problem()), steps, error)


def _rate(lengths: Sequence[float]) -> float:
    """The factor by which further steps will shrink, judging by the lengths of the last few."""
    # A slow part of the error may hide behind one quick step, but hardly behind three.
    return min(max(np.divide(lengths[1:], lengths[:-1]), default=1), _SLOWEST_RATE)


def _first_guess(data: Data) -> Array | None:
    """This rank's part of the predictions that the likelihood would start from, if any."""
    guess = None if data.is_field else data.likelihood.first_guess(np.asarray(data.values))
    return None if guess is None else guess[data.observation.owned]


def _stand_in(
    data: Data, predicted: Array, damping: float | None = None, less: Array | None = None
) -> Data:
    """Data with Gaussian errors that stand for these data near this rank's predicted readings.

    Args:
        damping: If given, each weight is the second derivative of the misfit, but at least this
            share of the likelihood's own weight.
        less: What to subtract from this rank's values.
    """
    if not data.is_gaussian:
        likelihood, values = data.likelihood, np.asarray(data.values)
        predicted = data.observation.gathered(predicted)
        with np.errstate(all="ignore"):
            shifted, errors = likelihood.gaussian_at(values, predicted)
            if damping is not None:
                least = damping * likelihood.weights(values, predicted)
                weights = np.maximum(likelihood.curvature(values, predicted), least)
                shifted = predicted - likelihood.gradient(values, predicted) / weights
                errors = GaussianLikelihood(weights**-0.5)
        if errors.sd is None or not (np.isfinite([shifted, errors.sd]).all() and errors.sd.all()):
            raise InputError(
                "a likelihood must give a finite gradient and finite, positive weights"
            )
        data = data.with_likelihood(errors).with_values(shifted)
    return data if less is None else data.with_owned_values(data.owned_values - less)
