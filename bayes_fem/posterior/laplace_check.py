"""Estimating the error of a Laplace approximation N(m, C), from the exact model and likelihood.

The ratio of the exact density to the approximate one at whole draws is of no use here. It scatters
ever more with the number of data, and with their precision, even where every single mean and sd is
right. So the terms that the approximation drops are turned into *forces* f, which move u by C f:

- Each reading's exact likelihood is integrated against its prediction by all the other readings.
  That shows by how much its mean and variance should change, as in expectation propagation.
- At a pair of opposite draws, a nonlinear model misses the readings of its tangent, and the misfit
  pulls in other directions. Moving the draws back onto the data shifts them and scales them.
- Where the data determine less, the posterior is wider and holds more mass. The force towards such
  places is the gradient of −log det(Hessian) / 2, which random probes estimate.

Together these give the leading term of the error of the mean, and about that of the sd.
"""

import contextlib
import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from mpi4py import MPI
from scipy.special import softmax

from bayes_fem.errors import BayesFemError, ConvergenceError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import orthonormal_basis
from bayes_fem.model.composite_observations import Decorrelated, slices_of
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.density import Point
from bayes_fem.posterior.estimate import Normal
from bayes_fem.posterior.gauss_newton import Mode
from bayes_fem.posterior.laplace_error import LaplaceError
from bayes_fem.posterior.predictive import graded_rule
from bayes_fem.posterior.trend import Trend
from bayes_fem.progress import tracked
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.plan import solver_for

# Draws of the approximation give the sds that errors are measured in. Small problems get more.
_FEWEST_DRAWS, _MOST_DRAWS, _ENTRIES_OF_DRAWS = 12, 64, 50_000
_DRAWS_FOR_SD = 4
# A round solves a nonlinear model at a pair of draws, and at random probes; or at a whole basis.
_PROBES, _MOST_PROBED_EXACTLY = 2, 6
# A quick check has one round. Its noise adds to the errors that it finds, so it is believed only if
# they are within this share of what is still good.
_CLEARLY_GOOD = 0.75
# A careful check has at least this effort, and so many rounds for each unit of it.
_CAREFUL, _ROUNDS = 3, 3
# After one round for each unit, it ends once the errors are clearly good, or this many times more.
_HOPELESS = 9.0
_RULE_STEP, _LOOSE_RTOL = 0.3, 1e-3
_UNKNOWN = LaplaceError(math.inf, math.inf, math.inf, math.inf)
# This takes the values at opposite draws to their even and odd parts.
_PARTS = np.array([[0.5, 0.5], [0.5, -0.5]])
# A probe moves u by this share of a draw's size, which leaves the model's own errors harmless.
_STEP = 0.1
# A reading's prediction by the others is taken to have at most this many times its own variance.
_MOST_LEVERAGE = 1e8


class _Changes(NamedTuple):
    """Rows of changes to u, to the coefficients, and to this rank's readings with the trend."""

    u: Array
    coefficients: Array
    readings: Array


def estimate_laplace_error(mode: Mode, trend: Trend, effort: int, seed: int) -> LaplaceError:
    """The error of the Laplace approximation at a mode, with the trend fitted there. Collective.

    With an `effort` of 1, a quick check comes first, and a careful one follows unless that finds
    the approximation good. A higher effort gives the careful check more draws and rounds.
    """
    if not mode.density.data:
        return LaplaceError()
    try:
        if effort == 1:
            quick = _Check(mode, trend, 1, seed).error(1)
            if quick.excess < _CLEARLY_GOOD or quick == _UNKNOWN:
                return quick
        effort = max(effort, _CAREFUL)
        # Without a state, as in time, each gradient costs the derivative of all the readings.
        is_dear = not all(group.model.has_state for group in mode.density.groups)
        return _Check(mode, trend, effort, seed).error(effort if is_dear else _ROUNDS * effort)
    except ConvergenceError:
        return _UNKNOWN


class _Check:
    """Errors are arrays with an entry for each *quantity*: node, coefficient, or reading."""

    def __init__(self, mode: Mode, trend: Trend, effort: int, seed: int) -> None:
        self._point, self._density, self._trend = mode.point, mode.density, trend
        self._effort, self._seed = effort, seed
        problem, equations = mode.problem, mode.problem.equations
        assert equations.readings is not None
        self._term, self._space, self._comm = (
            equations.readings,
            equations.space,
            equations.space.comm,
        )
        self._covariates, sets = problem.data.covariates, self._density.data
        self._slices = slices_of([each.observation for each in sets])
        self._is_site = np.concatenate(
            [np.full(len(x.observation.owned), not x.is_gaussian) for x in sets]
        )
        self._has_sites = not all(each.is_gaussian for each in sets)
        self._is_linear = all(group.model.is_linear for group in self._density.groups)
        self._effects = self._covariates
        if len(trend.mean):
            self._effects = self._term.apply(trend.effects.state) + trend.root @ self._covariates
        length = max(self._space.size, self._term.space.size, len(self._term))
        count = effort * int(np.clip(_ENTRIES_OF_DRAWS // length, _FEWEST_DRAWS, _MOST_DRAWS))
        options = problem.options.inner().for_solves(count + 12 * effort)
        if not (self._has_sites or len(trend.mean)):
            # Only leverages and trends are read off residuals, which need more digits.
            options = options.with_rtol(max(options.rtol, _LOOSE_RTOL))
        self._solver = solver_for(equations, options)
        self._noise = self._term.noise_space.white_noise(seed, Stream.SAMPLE_NOISE, range(count))
        white = self._white(Stream.SAMPLE_PRIOR, range(count))
        self._draws = self._solved(RightHandSide(noise=self._noise, prior=white))
        self._values = self._quantities(self._draws)
        # With this divisor, one over the variance has no bias.
        self._sd = np.sqrt((self._values**2).sum(axis=0) / (count - 2))
        sizes = len(self._space.root_volumes), len(trend.mean), self._is_site.sum()
        self._kinds = np.repeat(range(3), sizes)
        largest = self._comm.allreduce(self._sd.max(initial=0), op=MPI.MAX)
        self._sd[self._sd <= 1e-14 * largest] = np.inf

    def error(self, most_rounds: int) -> LaplaceError:
        means, sds = self._of_likelihoods() if self._has_sites else np.zeros((2, len(self._sd)))
        if self._is_linear:
            return self._summary(means, sds)
        rounds: list[tuple[Array, ...]] = []
        for number in tracked(range(most_rounds), "rounds of the Laplace check"):
            try:
                with np.errstate(all="ignore"):
                    rounds.append(self._round(number))
            except BayesFemError:
                return _UNKNOWN
            even, stretches, drifts, leverages = map(np.concatenate, zip(*rounds, strict=True))
            ones = np.ones(len(rounds))
            shifts = self._mean_of(even, ones) + self._drift(drifts, leverages)
            # In one dimension, a skew that shifts the mean by s sd adds 1.6 s² to the sd.
            from_skew = self._typical(even) ** 2 / 2 + 1.6 * shifts**2
            # Where the two terms would cancel, higher ones decide, so their signs are not used.
            scaling = np.hypot(self._mean_of(stretches, ones), from_skew)
            found = self._summary(means + shifts, sds + scaling)
            if len(rounds) >= self._effort and not _CLEARLY_GOOD < found.excess < _HOPELESS:
                break
        return found

    def _summary(self, means: Array, sds: Array) -> LaplaceError:
        sizes = [self._typical(x) for x in (means, sds)] + [
            self._comm.allreduce(np.abs(x).max(initial=0), op=MPI.MAX) for x in (means, sds)
        ]
        sizes = self._comm.bcast(sizes)
        return LaplaceError(*map(float, sizes)) if np.isfinite(sizes).all() else _UNKNOWN

    def _of_likelihoods(self) -> tuple[Array, Array]:
        """The errors that replacing the likelihoods by Gaussians leaves in the means and sds."""
        weights, readings = self._term.weights, self._draws.readings
        # A draw splits the variance of its noise into the leverage and the rest.
        explained = weights * (readings**2).sum(axis=0)
        rest = ((self._noise - np.sqrt(weights) * readings) ** 2).sum(axis=0)
        from_others = explained / np.maximum(rest, explained / _MOST_LEVERAGE) / weights
        forces, softening = np.zeros((2, len(weights)))
        sets = zip(self._density.data, self._point.predictions, self._slices, strict=True)
        for data, predicted, own in sets:
            if not data.is_gaussian:
                given = data.owned_values, predicted, weights[own], from_others[own]
                found = _tilted(data.likelihood, *data.observation.gathered(np.array(given)))
                forces[own], softening[own] = found[:, data.observation.owned]
        some = slice(self._effort * _DRAWS_FOR_SD)
        rows = np.vstack([forces, softening * readings[some] / 2]) / weights
        if not self._comm.allreduce(np.isfinite(rows).all(), op=MPI.LAND):
            return np.full(len(self._sd), np.inf), np.full(len(self._sd), np.inf)
        found = self._quantities(self._solved(RightHandSide(data=rows)))
        # A large draw changes by much, so the size of these few draws counts beside the sd.
        changes, sizes = ((x**2).mean(axis=0) for x in (found[1:], self._values[some]))
        shares = np.sqrt(2 * changes / (sizes + self._sd**2))
        return found[0] / self._sd, np.sqrt(1 + 2 * shares) - 1

    def _slopes(self, white: Array) -> Array:
        """The misfit's slopes at the mode, and P J x for the prior's draw x from each white noise.

        P is the precision of the readings, and J their derivative. For precise data the slopes are
        huge weights times tiny residuals, so they take a step of iterative refinement.
        """
        term, trend, density = self._term, self._trend, self._density
        found = self._solved(RightHandSide(prior=white))
        u = np.vstack([trend.means.u, found.u])
        residuals = np.vstack([term.apply(trend.means.state) - trend.residuals, found.readings])
        prior = np.vstack([0 * white[0], white]) - density.tau * density.whitening(u)
        # A step as small as the rounding errors cannot be solved for, and is not needed.
        with contextlib.suppress(ConvergenceError):
            residuals += self._solved(RightHandSide(data=-residuals, prior=prior)).readings
        return term.weights * residuals

    def _round(self, number: int) -> tuple[Array, ...]:
        """What one pair of draws and a few probes show of a nonlinear model.

        Returns:
            From the pair, a row with the shift of the means in sd, and one with the relative
            change of the sds; from each probe, the shift of the means and an estimate of the sum
            of the leverages.
        """
        white = self._white(Stream.PROBE, range(number * _PROBES, (number + 1) * _PROBES))
        if (size := self._space.size) <= _MOST_PROBED_EXACTLY:
            white = (
                self._density.tau * math.sqrt(size) * orthonormal_basis(self._space, range(size))
            )
        at_mode, *probes = self._slopes(white)
        draw, misses, pulls = self._at_pair(number, at_mode)
        root = self._density.prior.covariance_root(self._solver.options)
        forces, leverages = zip(*map(self._at_probe, root(white), probes), strict=True)
        # The odd part of a miss is cubic, so draws of all sizes would show more of it than these of
        # the usual size. It changes the sd as much again through the Hessian's log determinant.
        cubic = 2 * np.mean(self._sizes**4) / np.mean(self._sizes**2) ** 2
        data = np.pad(-_PARTS * [[1], [cubic]] @ misses, [(0, len(white)), (0, 0)])
        # A change in the Hessian changes the sd by half as much as it moves a draw.
        on_u = np.vstack([-_PARTS * [[1], [0.5]] @ pulls, *forces])
        if not self._comm.allreduce(np.isfinite(np.hstack([data, on_u])).all(), op=MPI.LAND):
            raise ConvergenceError("the model has no finite readings or derivative at a draw")
        moves = self._quantities(self._solved(RightHandSide(data=data, on_u=on_u))) / self._sd
        # For the readings themselves, these moves only make up for what the tangent misses.
        moves[:, self._kinds == 2] = 0
        # Only that part of a move changes the sd which goes with the draw itself.
        return moves[:1], moves[1:2] * draw, moves[2:], np.array(leverages)

    def _at_pair(self, number: int, slopes: Array) -> tuple[Array, Array, Array]:
        """A draw in sd, and what the tangent misses of the readings and their pull on u at ±it."""
        point, draws, pull = self._point, self._draws, self._pulled(self._point, slopes)
        # Few draws of few unknowns may be far from the usual size, so all get that size.
        sizes = self._sizes
        usual, misses, pulls = math.sqrt(np.mean(sizes**2)), [], []
        index = self._comm.bcast(np.argsort(np.abs(sizes - usual))[number])
        for scale in np.array([1, -1]) * usual / sizes[index]:
            there = self._density.at(
                point.vector + scale * draws.u[index],
                point.coefficients + scale * draws.coefficients[index],
            )
            misses.append(self._moved(there) - scale * draws.readings[index])
            pulls.append(self._pulled(there, slopes) - pull)
        draw = usual / sizes[index] * self._values[index] / self._sd
        return draw, np.array(misses), np.array(pulls)

    @cached_property
    def _sizes(self) -> Array:
        """The root mean square of each draw over the nodes, in sd."""
        return np.array([self._typical(each / self._sd, 1) for each in self._values])

    def _at_probe(self, draw: Array, probe: Array) -> tuple[Array, float]:
        """−(J′x)ᵀ P J x and (J x)ᵀ P J x, for a draw x of the prior and its probe P J x.

        J′x is the change of J along x. The mean of the first is the gradient of −log det / 2.
        """
        point, values = self._point, np.zeros(len(self._sd))
        values[: len(draw)] = self._space.nodal_values(draw)
        step = _STEP / self._typical(values / self._sd, 1)
        there = self._density.at(point.vector + step * draw, point.coefficients)
        force = self._pulled(point, probe) - self._pulled(there, probe)
        return force / step, self._comm.allreduce(probe @ self._moved(there)) / step

    def _drift(self, shifts: Array, leverages: Array) -> Array:
        """The mean of the probes' shifts."""
        if self._space.size <= _MOST_PROBED_EXACTLY:
            return shifts.mean(axis=0)
        # A probe that overrates the leverages, which the draws know better, overrates its shift.
        known = self._comm.allreduce((self._draws.readings**2).mean(axis=0) @ self._term.weights)
        sizes = leverages / max(known - len(self._trend.mean), 1e-300)
        return self._mean_of(shifts, sizes.clip(0.1, 10))

    def _solved(self, rhs: RightHandSide) -> _Changes:
        """The solutions for the posterior covariance with the trend's uncertainty in it."""
        found, trend = self._solver.solve(rhs), self._trend
        readings = self._term.apply(found.state)
        if not len(trend.mean):
            return _Changes(found.u, np.zeros((len(readings), 0)), readings)
        data = rhs.noisy_data(self._term, self._solver.options)
        residuals = self._term.weights * ((0.0 if data is None else data) - readings)
        amplitudes = self._comm.allreduce(residuals @ self._covariates.T) @ trend.root.T
        return _Changes(
            found.u + amplitudes @ trend.effects.u,
            amplitudes @ trend.root,
            readings + amplitudes @ self._effects,
        )

    def _white(self, stream: int, draws: range) -> Array:
        return self._density.tau * self._space.white_noise(self._seed, stream, draws)

    def _pulled(self, point: Point, slopes: Array) -> Array:
        own = self._combined(slopes, transposed=True)
        return point.pull_back([own[each] for each in self._slices])

    def _moved(self, there: Point) -> Array:
        """The exact change of the readings from the mode to another point."""
        changes = map(np.subtract, there.predictions, self._point.predictions)
        return self._combined(np.concatenate(list(changes)))

    def _combined(self, readings: Array, transposed: bool = False) -> Array:
        """From the data's own readings to those of the equations, or the transpose."""
        observation = self._term.observation
        is_mixed = isinstance(observation, Decorrelated)
        return observation.combined(readings, transposed) if is_mixed else readings  # type: ignore[attr-defined]

    def _quantities(self, changes: _Changes) -> Array:
        nodal = self._space.nodal_values(changes.u)
        return np.hstack([nodal, changes.coefficients, changes.readings[:, self._is_site]])

    def _typical(self, errors: Array, kinds: int = 3) -> float:
        """The root mean square over the quantities of a kind, for the worst of the first kinds."""
        squares = (np.atleast_2d(errors) ** 2).mean(axis=0)
        totals = [np.bincount(self._kinds, x, 3) for x in (squares, np.isfinite(self._sd))]
        sums, counts = self._comm.allreduce(np.array(totals))
        return math.sqrt((sums / np.maximum(counts, 1))[:kinds].max())

    def _mean_of(self, samples: Array, sizes: Array) -> Array:
        """What independent samples are about `sizes` times, less what their scatter explains."""
        mean = samples.sum(axis=0) / sizes.sum()
        if len(samples) == 1 or not (size := self._typical(mean)):
            return mean
        scatter = self._typical(samples - np.outer(sizes, mean)) / sizes.mean()
        noise = scatter**2 / (len(samples) - 1)
        # What is left is itself uncertain, so some of the noise stays in.
        return mean * math.sqrt(max(1 - noise / size**2, 0.25))


def _tilted(
    likelihood: Likelihood, values: Array, predicted: Array, weights: Array, from_others: Array
) -> Array:
    """What the exact likelihood of each reading alone would change.

    Args:
        weights: Those of the Gaussians that stand in for it.
        from_others: The variance of each noiseless reading, given all the other readings.

    Returns:
        The change in the mean of each over its variance, and that in its variance over the square.
    """
    from_others = np.maximum(from_others, 1e-100 / weights)
    variances, slopes = (
        from_others / (1 + weights * from_others),
        likelihood.gradient(values, predicted),
    )
    cavity = Normal(slopes * from_others, np.sqrt(from_others))
    steps, logs = graded_rule(0 * variances, np.sqrt(variances), cavity, _RULE_STEP)
    with np.errstate(all="ignore"):
        if type(likelihood).log_densities is Likelihood.log_densities:
            dropped = _integrated(likelihood, values, predicted, steps, slopes + weights * steps)
        else:
            exact = likelihood.log_densities(values, predicted + steps)
            dropped = likelihood.log_densities(values, predicted) - exact
            dropped -= steps * (slopes + weights * steps / 2)
    logs -= steps**2 / variances / 2
    # The same rule for the Gaussian has the same errors, which many readings would add up.
    both = softmax([logs, logs - np.nan_to_num(dropped, nan=np.inf)], axis=1)
    means = (both * steps).sum(axis=1)
    spreads = (both * steps**2).sum(axis=1) - means**2
    # Where a reading's variance is next to none, these differences are rounding errors.
    is_resolved = weights * variances > 1e-10
    changes = np.array([means[1] - means[0], (spreads[1] - spreads[0]) / variances])
    return np.where(is_resolved, changes / variances, 0)


def _integrated(
    likelihood: Likelihood, values: Array, predicted: Array, steps: Array, of_gaussian: Array
) -> Array:
    """What the misfit of each reading exceeds its Gaussian's by, from their gradients at steps."""
    slopes = np.array([likelihood.gradient(values, predicted + x) for x in steps])
    excess, is_ahead = slopes - of_gaussian, steps[1:] > 0
    # Past the end of a reading's range the misfit has no value, and its formula falls outwards.
    fails = [[not math.isfinite(likelihood.misfit(values, predicted + x))] for x in steps]
    excess[fails & (slopes * steps < 0)] = np.nan
    pieces, found = (excess[1:] + excess[:-1]) / 2 * np.diff(steps, axis=0), np.zeros(steps.shape)
    # The sums run outwards from the mode, so that what fails in a tail spoils only that tail.
    found[1:] += np.cumsum(np.where(is_ahead, pieces, 0), axis=0)
    found[:-1] -= np.cumsum(np.where(is_ahead, 0, pieces)[::-1], axis=0)[::-1]
    return found
