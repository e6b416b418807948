"""One step toward the mode: the least point of a quadratic model of misfit plus penalty.

With the derivative J of the readings, their weights W and residuals r, the covariates X and the
prior's covariance C, a step (d, b) and the *forces* α that the data exert at its end satisfy

    u + d = C Jᵀα,      α = W (r − J d − X b),      Xᵀα = 0.

An iteration finds α, from a system with the covariance Γ = J C Jᵀ + W⁻¹ of the readings. Unlike
the Hessian, Γ changes little with u however precise the data, so an earlier Γ preconditions it.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.linalg import solve_triangular

from bayes_fem.linalg.matrix import Array, Map, global_norm
from bayes_fem.model.batches import paired
from bayes_fem.model.data import Data
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.misfit_terms import WeightedData
from bayes_fem.posterior.density import Point
from bayes_fem.posterior.secants import Secants, prior_product
from bayes_fem.posterior.trend import DetrendedData, Trend
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.plan import solver_for

# About so many products with J and its transpose are made at one point.
_PRODUCTS = 20
# The iteration ends when the error of the step is within this share of its length. The second is
# for the first steps, which have no preconditioner.
_FORCING, _FIRST_FORCING = 0.05, 0.1


@dataclass(frozen=True)
class Step:
    """A change of u and of the trend's coefficients.

    Attributes:
        pair: The change of u, with its dual vector under the prior's precision.
        forces: α at its end, for this rank's readings.
        response: The pair of C Jᵀα.
        change: That of this rank's readings, to first order.
        seen_length, prior_length: Its norms in the data's weights and in the prior's precision.
    """

    pair: Array
    coefficients: Array
    forces: Array
    response: Array
    change: Array
    seen_length: float
    prior_length: float

    @property
    def length(self) -> float:
        """In posterior standard deviations."""
        return math.hypot(self.seen_length, self.prior_length)


class QuadraticModel:
    """Misfit plus penalty near a point, for the tangents there. All is collective.

    Args:
        position: The pair of u less the prior mean.
        residuals: Data with Gaussian errors, whose values are the residuals r.
        inflation: A factor on the variances of their errors.

    Attributes:
        iterations: Those that `iterated_step` has taken.
    """

    def __init__(
        self, point: Point, position: Array, residuals: Sequence[Data], inflation: float
    ) -> None:
        density, views = point.density, point.views
        self._point, self._position, self._space = point, position, density.space
        self._options, self.iterations = density.options.for_solves(_PRODUCTS), 0
        model, whole = views.joined(views.readings(residuals), self._options)
        self._residuals, self._weighted = (
            residuals,
            partial(WeightedData.of_differences, n=inflation, whole=whole),
        )
        self._data = self._weighted(residuals)
        self.term, self._weights = self._data.term, self._data.term.weights  # type: ignore[attr-defined]
        self.equations = NormalEquations(model, density.prior, self.term, density.tau**-2)

    def solved_step(self, equations: NormalEquations) -> Step:
        """The Gauss–Newton step by the planned solver, for its `equations` with any cache."""
        position, options = self._position, self._options
        now = self._read(position[0])
        solver = solver_for(equations, options.for_solves(len(self._data.covariates) + 1))
        from_mean = replace(self._data, values=self._data.values + now)
        found = Trend.fit(solver, DetrendedData(from_mean, options), 1.0)
        rest = found.residuals - self.term.apply(found.means.state[0])
        forces = self._weights * rest
        response = np.array([found.means.u[0], self._spread(forces)])
        return self._step(response - position, found.mean, forces, response, rest)

    def response(self, forces: Array) -> Array:
        """The pair of C Jᵀ times some forces."""
        dual = self._spread(forces)
        return np.array([self._point.density.covariance(dual), dual])

    def iterated_step(
        self,
        start: tuple[Array, Array],
        secants: Secants,
        precision: Map | None,
        most: int,
        accuracy: float,
    ) -> Step | None:
        """The quasi-Newton step; None if it takes more than the `most` iterations.

        They minimise the residual in the norm of W, which bounds the step's error in posterior sd.

        Args:
            start: Forces that are orthogonal to the covariates, and their `response`.
            precision: About Γ⁻¹. Without it, W stands in.
            accuracy: An error in posterior sd that is small enough for a step of any length.
        """
        comm, roots, detrended = self._space.comm, np.sqrt(self._weights), self._detrended
        (forces, response), trend = start, detrended.basis * roots
        pair = secants(response - self._position)
        whole = roots * (self._data.values - forces / self._weights - self._read(pair[0]))
        along = comm.allreduce(trend @ whole)
        residual, precondition = whole - along @ trend, self._constrained(precision)
        # The images of the directions are made orthonormal, to the trend and to each other.
        count, basis = len(trend), np.empty((len(trend) + most, len(roots)))
        basis[:count], triangle, amounts = trend, np.eye(len(basis)), list(along)
        directions: list[tuple[Array, Array, Array]] = []
        longest, sizes, forcing = math.inf, [], _FORCING if precision else _FIRST_FORCING
        while True:
            sizes.append(size := global_norm(comm, residual))
            if size <= max(forcing * longest, accuracy):
                found = solve_triangular(triangle[:count, :count], amounts) if count else along
                ends = [forces.copy(), response.copy(), pair.copy()]
                for amount, parts in zip(found[len(trend) :], directions, strict=True):
                    for end, part in zip(ends, parts, strict=True):
                        end += amount * part
                coefficients = found[: len(trend)] @ detrended.to_coefficients
                rest = ends[0] / self._weights + residual / roots
                step = self._step(ends[2], coefficients, ends[0], ends[1], rest)
                if size <= max(1.2 * forcing * step.length, accuracy):
                    return step
                longest = step.length + size
            if _is_too_slow(sizes, max(forcing * longest, accuracy), most):
                return None
            direction = precondition(residual / roots)
            own = self.response(direction)
            directions.append((direction, own, secants(own)))
            image = roots * self._read(directions[-1][2][0]) + direction / roots
            for _ in range(2):
                overlaps = comm.allreduce(basis[:count] @ image)
                image -= overlaps @ basis[:count]
                triangle[:count, count] += overlaps
                triangle[count, count] = left = global_norm(comm, image)
                if left > 1e-3 * np.linalg.norm(overlaps):
                    break
            if not left > 0:
                return None
            basis[count] = image / left
            amounts.append(comm.allreduce(float(basis[count] @ residual)))
            residual = residual - amounts[-1] * basis[count]
            count, self.iterations = count + 1, self.iterations + 1

    def of_bend(self, step: Step, share: float, trial: Point) -> "QuadraticModel":
        """The model whose step undoes what the tangents have missed on the way to a trial point."""
        changes = map(np.subtract, trial.predictions, self._point.predictions)
        data = [x.with_owned_values(y) for x, y in zip(self._residuals, changes, strict=True)]
        other = copy.copy(self)
        missed = self._weighted(data).values - share * step.change
        other._data, other._position = replace(self._data, values=-missed), 0 * self._position
        return other

    def size(self) -> float:
        """That of the predictions in sds of the noise, by which rounding errors are magnified."""
        predicted = np.concatenate([[], *self._point.predictions])
        return math.sqrt(paired(self._space, self._weights * predicted, predicted))

    def _constrained(self, precision: Map | None) -> Map:
        """The preconditioner, changed so that its results are orthogonal to the covariates."""
        basis, comm = self._detrended.basis, self._space.comm
        apply = precision or (lambda rows: self._weights * rows)
        if not len(basis):
            return apply
        images = apply(basis)
        projection = np.linalg.solve(comm.allreduce(images @ basis.T), images)

        def constrained(residual: Array) -> Array:
            forces = apply(residual)
            return forces - comm.allreduce(basis @ forces) @ projection

        return constrained

    def _step(
        self, pair: Array, coefficients: Array, forces: Array, response: Array, rest: Array
    ) -> Step:
        """`rest` is what the step leaves of the residuals."""
        comm, change = self._space.comm, self._data.values - rest
        seen = math.sqrt(paired(self._space, self._weights * change, change))
        of_prior = math.sqrt(abs(prior_product(comm, pair, pair)))
        return Step(pair, coefficients, forces, response, change, seen, of_prior)

    def _read(self, vector: Array) -> Array:
        return self.term.apply(self._forward.apply(vector))

    def _spread(self, forces: Array) -> Array:
        return self._forward.apply_adjoint(self.term.apply_adjoint(forces))

    @cached_property
    def _forward(self) -> LinearMap:
        return self.equations.forward_map(self._options)

    @cached_property
    def _detrended(self) -> DetrendedData:
        return DetrendedData(self._data, self._options)


def _is_too_slow(sizes: Sequence[float], aim: float, most: int) -> bool:
    """Whether residuals that fall as these have will clearly miss an aim in the most iterations."""
    done = len(sizes) - 1
    if done < 4 or done >= most:
        return done >= most
    rate = (sizes[-1] / sizes[done // 2]) ** (1 / (done - done // 2))
    return bool(sizes[-1] * rate ** (1.5 * (most - done)) > aim)
