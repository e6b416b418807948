"""The evidence as a function of the hyperparameters, with the values that are known so far.

θ holds the logarithms of the parameters that change the problem. The common scale of τ and the
noise is profiled in closed form, which leaves θ and log λ to be searched.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import compress

import numpy as np

from bayes_fem.learning.interpolant import Interpolant, Node
from bayes_fem.learning.marginal_likelihood import LowRankEvidence, MarginalLikelihood
from bayes_fem.learning.unit_problem import UnitProblem
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.evidence import EvidenceTerms, NoiseShares
from bayes_fem.progress import Task

# An error of this much moves the end of a 95% interval by 0.3% of its distance from the maximum.
_ROUGH = 0.01
# The curvature at a maximum comes from parameters within this distance, in their logarithms.
_NEAR, _LEAST_BLENDING = 0.3, 1e-6


@dataclass(frozen=True)
class Score:
    """The slopes in log λ at a point, estimated from the factors that gave its evidence.

    Attributes:
        of_objective, error: The slope of the log evidence, and its standard error.
        of_log_tau: The slope of log τ.
        information: Fisher's, which is about minus the curvature near the best λ.
        imbalance: The logarithm of the factor by which Fellner and Schall's iteration would change
            λ. It is nearly linear in log λ, and zero where the slope is.
    """

    of_objective: float
    error: float
    of_log_tau: float
    information: float
    imbalance: float

    @classmethod
    def of(
        cls, shares: NoiseShares, square: float, count: float, n: float, fitted: tuple[bool, bool]
    ) -> "Score":
        """For Q, m and n as in `posterior.evidence`, and whether τ and the noise are fitted."""
        misfit, penalty = n * shares.misfit, n * (square - shares.misfit)
        # At the maximum, each part of the square equals its own degrees of freedom.
        parts = [(count - shares.trace, penalty), (misfit, shares.trace)]
        imbalance = sum(
            math.log(max(a, 1e-300) / max(b, 1e-300)) for a, b in compress(parts, fitted)
        )
        above, below = parts[fitted[1]]
        spread = max(shares.trace_of_square - shares.trace**2 / count, 0) / 2
        of_tau = -shares.misfit / square / 2 if all(fitted) else -fitted[0] / 2
        return cls(
            (above - below) / 2, math.sqrt(spread / shares.probes), of_tau, spread, imbalance
        )


@dataclass(frozen=True)
class Point:
    """Values of the hyperparameters, with the log evidence that they have.

    Attributes:
        objective: The log evidence; for a field, up to a constant.
        end: 1 at the largest λ that is tried, −1 at the smallest, and 0 between them.
        score: The slopes in log λ, if the method of the evidence gives them.
    """

    theta: tuple[float, ...]
    log_lam: float
    log_n: float
    objective: float
    end: int = 0
    score: Score | None = None

    @property
    def logs(self) -> Array:
        """The logarithms of the parameters, of τ and of the noise level."""
        return np.array([*self.theta, -(self.log_lam + self.log_n) / 2, -self.log_n / 2])


class Surface:
    """Evaluates the evidence at any θ and λ, once for each. It and its methods are collective.

    Args:
        problem_at: Gives the problem for a θ.
        method: Gives the evidence of the first problem. The later ones get the same method.
        start: The first θ.
        limits: A row (lower, upper) for each entry of θ.
        tau, n: Their known values, or None if they are to be fitted.
        task: Counts the evaluations for the user.

    Attributes:
        evaluations: The number of models that were set up, or of λ that were solved for.
    """

    def __init__(
        self,
        problem_at: Callable[[tuple[float, ...]], UnitProblem],
        method: Callable[[UnitProblem], MarginalLikelihood],
        start: Array,
        limits: Array,
        tau: float | None,
        n: float | None,
        task: Task,
    ) -> None:
        self._problem_at, self._method = problem_at, method
        self._start, self._limits, self._tau, self._n = tuple(start), limits, tau, n
        self._first: MarginalLikelihood | None = None
        self._points: dict[tuple[tuple[float, ...], float], Point] = {}
        self._bests: dict[tuple[float, ...], Point] = {}
        self._origins: dict[tuple[float, ...], Array] = {}
        # Only the last two and the best are kept, since each holds matrices on the mesh.
        self._recent = lru_cache(maxsize=2)(self._new_evidence)
        self._highest: tuple[Point, MarginalLikelihood] | None = None
        self._nodes: dict[float, Node] = {}
        self._blends: dict[tuple[float, ...], float] = {}
        self._task, self.evaluations, self._modes = task, 0, 0.0
        first = self.evidence(self._start)
        self._is_cheap, self._comm = first.is_cheap, first.problem.space.comm
        self._uses_scores = bool(self._start) and self._known_log_lam is None

    def evidence(self, theta: tuple[float, ...]) -> MarginalLikelihood:
        """That of the model for a θ."""
        if self._highest and self._highest[0].theta == theta:
            return self._highest[1]
        return self._recent(theta)

    def rough_objective(
        self, theta: tuple[float, ...], near: Point
    ) -> Callable[[float, float], float]:
        """The log evidence for a θ, from log λ and log n. It is good to 0.01 near those of a point.

        Where it can, it interpolates between known models, and so saves setting up another.
        """

        def interpolated(each: Interpolant, log_lam: float, log_n: float) -> float:
            terms = each.terms(theta[0], log_lam)
            return self._comm.bcast(float(each.log_density(terms, log_n)))

        pair = Interpolant.pair(self._nodes, theta[0]) if self._nodes else []
        if pair and np.ptp([interpolated(x, near.log_lam, near.log_n) for x in pair]) < _ROUGH:
            return partial(interpolated, pair[0])
        evidence = self.evidence(theta)
        density = evidence.problem.log_density
        return lambda log_lam, log_n: self._comm.bcast(
            float(density(evidence.terms(log_lam), log_n))
        )

    def blending_parameter(self, theta: tuple[float, ...]) -> int | None:
        """The parameter that changes the prior's `blend` most near a θ; None if none does."""
        offsets, blends = np.array(list(self._blends)) - theta, np.array([*self._blends.values()])
        is_near = np.abs(offsets).max(axis=1, initial=0) < _NEAR
        if np.ptp(blends[is_near]) < _LEAST_BLENDING:
            return None
        centred = offsets[is_near] - offsets[is_near].mean(axis=0)
        return self._comm.bcast(int(np.abs(blends[is_near] @ centred).argmax()))

    def _new_evidence(self, theta: tuple[float, ...]) -> MarginalLikelihood:
        problem = self._problem_at(theta)
        self._blends[theta] = problem.equations.prior.blend
        if self._first:
            evidence = self._first.for_other(problem)
        else:
            evidence = self._first = self._method(problem)
        if evidence.is_cheap:
            self._count_evaluation()
        if isinstance(evidence, LowRankEvidence) and len(theta) == 1:
            self._nodes[theta[0]] = Node(evidence.spectrum, problem.log_density)
        origins = [problem.log_lam_for(modes) for modes in self._mode_counts]
        self._origins[theta] = np.array(problem.space.comm.bcast(origins))
        return evidence

    def _point(self, theta: tuple[float, ...], log_lam: float) -> Point:
        if (theta, log_lam) not in self._points:
            evidence = self.evidence(theta)
            shares = evidence.shares(log_lam) if self._uses_scores else None
            problem, terms = evidence.problem, evidence.terms(log_lam)
            log_n = self._best_log_n(log_lam, terms, problem.count)
            objective = problem.space.comm.bcast(float(problem.log_density(terms, log_n)))
            fitted = self._tau is None, self._n is None
            score = shares and Score.of(
                shares, float(terms.square), problem.count, math.exp(log_n), fitted
            )
            point = self._points[theta, log_lam] = Point(theta, log_lam, log_n, objective, 0, score)
            if self._highest is None or objective > self._highest[0].objective:
                self._highest = point, evidence
            if not evidence.is_cheap:
                self._count_evaluation()
        return self._points[theta, log_lam]

    def _best_log_n(self, log_lam: float, terms: EvidenceTerms, count: int) -> float:
        if self._n is not None:
            return math.log(self._n)
        if self._tau is not None:
            return -log_lam - 2 * math.log(self._tau)
        return math.log(count / terms.square)

    def _count_evaluation(self) -> None:
        self.evaluations += 1
        best = self._highest and f"log evidence {self._highest[0].objective:.3f}"
        self._task.advance(note=best)

    @property
    def _known_log_lam(self) -> float | None:
        return -math.log(self._n * self._tau**2) if self._n and self._tau else None

    def lam_limits(self, theta: tuple[float, ...]) -> tuple[float, float]:
        """The least and the largest log λ worth trying for a θ."""
        return self.evidence(theta).limits(self._tau, self._n)

    # The data fix the number of modes that they determine far better than they fix λ or θ.
    # Counting log λ from where that number is reached straightens the ridge of the evidence.

    @cached_property
    def _mode_counts(self) -> Array:
        """The numbers of modes, from all down to one, for which the origins are tabulated."""
        assert self._first is not None
        return np.geomspace(self._first.problem.count, 1, 30)

    def _origins_of(self, theta: tuple[float, ...]) -> Array:
        if theta not in self._origins:
            self.evidence(theta)
        return self._origins[theta]

    def _modes_at(self, point: Point) -> float:
        return float(np.interp(point.log_lam, self._origins_of(point.theta), self._mode_counts))

    def _origin(self, theta: tuple[float, ...]) -> float:
        return float(np.interp(-self._modes, -self._mode_counts, self._origins_of(theta)))

    def coordinates(self, point: Point) -> tuple[Array, Array]:
        """The coordinates of a point, and their limits. It also sets the origin of log λ."""
        self._modes = self._modes_at(point)
        origin = self._origin(point.theta)
        low, high = self.lam_limits(point.theta)
        ends = np.array([min(low, point.log_lam), max(high, point.log_lam)]) - origin
        return np.append(point.theta, point.log_lam - origin), np.vstack([self._limits, ends])

    def located(self, coordinates: Array) -> Point:
        """The point that has these `coordinates`."""
        theta, known = tuple(coordinates[:-1]), self._known_log_lam
        log_lam = self._origin(theta) + coordinates[-1] if known is None else known
        # A point that comes back from its coordinates is not solved for again.
        near = (key[1] for key in self._points if key[0] == theta and abs(key[1] - log_lam) < 1e-12)
        return self._point(theta, next(near, log_lam))
