"""A problem with its data at n = τ = 1, from which the evidence for other values follows."""

import copy
import math

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import has_own_sd
from bayes_fem.learning.whitened_readings import SharedSignal
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.model.laplacian import eigenvalue_at
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.evidence import LogDensity
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData
from bayes_fem.solvers.whitened import lam_for_modes

# Linear elements lose about as much variance as lies beyond this wavenumber, times the spacing.
_FINEST_WAVE = 2.2


def checked_problem(problem: object) -> InverseProblem:
    """The problem that a user has given, or that a user's function has returned."""
    if not isinstance(problem, InverseProblem):
        raise InputError(f"the model must give an InverseProblem, not {type(problem).__name__}")
    return problem


def _first_linearisation(problem: InverseProblem, data: list[Data]) -> LinearProblem:
    """The tangents at the prior mean, with Gaussian data that need no search. Collective."""
    base, options = problem.fields.base, problem.options
    u = problem.space.interpolate(0.0 if base is None else base, "u")
    views, gaussian = problem.views.linearised(u, options.tighter(1e-4)), []
    for each in data:
        if not each.is_gaussian:
            likelihood, values = each.likelihood, np.asarray(each.values)
            # Errors with a scale lie around the prediction, so the values are a guess at that.
            guess = values if likelihood.has_scale else likelihood.first_guess(values)
            if guess is None:
                guess = each.observation.gathered(views.noiseless([each], u, options)[0])
            values, errors = likelihood.gaussian_at(values, guess)
            each = each.with_likelihood(errors).with_values(values)
        gaussian.append(each)
    return problem.linear_problem(gaussian, views=views)


class UnitProblem:
    """A problem with its data, for n = τ = 1. Creating it is collective.

    m and Q are as in `posterior.evidence`.

    Attributes:
        shared: Where problems that differ only in their noise levels keep their solves.
        linear: The equations and the weighted data.
        exact: If the posterior is not Gaussian, the problem and its data. All else then concerns
            a first linearisation, which gives a search its scales.
        log_density: The log evidence as a function of its terms.
        count: m, the number of data less that of covariates.
        total: The weighted sum of the squares of the detrended data, which is Q for λ → ∞.
    """

    def __init__(
        self, problem: InverseProblem, data: GivenData, shared: SharedSignal | None = None
    ) -> None:
        self.shared = shared
        problem = checked_problem(problem).frozen()
        self.exact: tuple[InverseProblem, list[Data]] | None = None
        if problem.is_gaussian(data):
            self.linear = problem.linear_problem(data, n=None if has_own_sd(data) else 1.0)
        else:
            self.exact = problem, problem.with_own_sd(data, 1.0)
            self.linear = _first_linearisation(*self.exact)
        self.equations, self.options = self.linear.equations, self.linear.options
        self.space, self._noise = problem.space, problem.noise
        detrended = self.linear.detrended
        self.count, self.total = detrended.count, detrended.total
        if self.total <= 1e-26 * (self.total + np.sum(detrended.least_squares**2)):
            raise InputError(
                "the trend and the prior mean explain the data exactly: nothing can be learned"
            )
        self.log_density = LogDensity(self.linear)
        self._lam_for_modes = lam_for_modes(self.equations, self.options)

    def linearised(self) -> "UnitProblem":
        """The same, with its `linear` problem taken as the whole truth."""
        changed = copy.copy(self)
        changed.exact = None
        return changed

    def log_lam_for(self, modes: float) -> float:
        """About the log λ at which the data determine so many modes, and at least the first."""
        return math.log(self._lam_for_modes(modes))

    def noise_response(self) -> Array:
        """C1^(1/2) times a fixed vector, by which to compare noises; empty for white noise.

        Collective.
        """
        C1 = None if self._noise is None else self._noise.covariance
        if C1 is None or not (C1**-1).factors():
            return np.zeros(0)
        root = (C1**0.5).action(self.options.tighter(1e-3))
        return root(C1.space.white_noise(0, Stream.PROBE, [0])[0])

    def unresolved_variance(self, log_lam: float) -> float:
        """What the mesh leaves out of the prior variance of a reading, over that of its noise.

        It is 0 for a model whose operators do not tell.
        """
        structure = self.equations.with_lam(math.exp(log_lam)).structure
        if structure is None or structure.readings is None:
            return 0.0
        if (spacing := structure.readings.observation.node_spacing) is None:
            return 0.0
        edges = (np.geomspace(1, 1e4, 201) * _FINEST_WAVE / spacing) ** 2
        modes = np.diff(structure.modes_below(eigenvalue_at(structure.laplacian, edges)))
        with np.errstate(over="ignore"):
            needed = structure.density_needed(np.sqrt(edges[1:] * edges[:-1]))
        return float(structure.mean_density / len(structure.readings) * (modes / needed).sum())
