"""The truncated posterior of Lemma 5.4."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.precision import precision_action
from bayes_fem.spectral.prior_tail import whole_variance
from bayes_fem.spectral.space import SineSpace

_MOST_COUPLED_MODES = 5000
_NUMBERS_AT_ONCE = 100_000


class TruncatedPosterior:
    """The posterior if the data see only Pu, the part of u in the first `count` eigenfunctions.

        m_N = (PBP)⁻¹ P A⁻¹C1⁻¹y,        C_N = (nPBP)⁻¹ + τ² Q C0 Q,        Q = I − P.

    All other modes keep their prior variance, including those beyond the space. So as `count`
    grows, the trace and the variances tend quickly to those of the continuum, which the posterior
    on the space alone does not reach.

    B is that of the space. If q or r varies, the space should have some modes to spare, and PBP
    is a dense matrix. Nothing here is collective.

    Args:
        posterior: On a `SineSpace`, with a prior covariance that is a function of the Laplacian.
        count: How many modes the data see; by default all those of the space.

    Attributes:
        mean: m_N, as a `SineSeries`.
    """

    def __init__(self, posterior: Posterior, count: int | None = None) -> None:
        if not isinstance(posterior.space, SineSpace):
            raise InputError("only a posterior on a SineSpace can be truncated")
        equations = posterior.equations
        self._posterior, self._space, self._prior = posterior, posterior.space, _prior_of(posterior)
        self._apply = precision_action(equations, SolverOptions(1e-11, solves=100))
        self.count = self._space.dofs if count is None else count
        if not isinstance(self.count, int | np.integer) or not 1 <= self.count <= self._space.dofs:
            raise InputError(f"count must be from 1 to {self._space.dofs}, not {count!r}")
        self._is_diagonal = equations.is_diagonal
        if not self._is_diagonal and self.count > _MOST_COUPLED_MODES:
            raise InputError(f"unless B is diagonal, count must be at most {_MOST_COUPLED_MODES}")
        self._kept = np.argsort(self._space.eigenvalues, kind="stable")[: self.count]
        mean = np.zeros(self._space.dofs)
        rhs = self._apply(posterior.mean.coefficients.ravel())
        mean[self._kept] = self._solve(rhs[self._kept])
        self.mean = self._space.function(mean)

    def __repr__(self) -> str:
        return f"TruncatedPosterior({self.count:,} modes of {self._posterior})"

    def trace(self) -> float:
        """tr C_N: the integral of the variance of u."""
        inverse = self._inverse if self._is_diagonal else self._inverse.diagonal()
        unresolved = unresolved_trace(self._posterior, self._kept)
        return float(inverse.sum()) / self._posterior.n + unresolved

    def variance(self, points: ArrayLike) -> Array:
        """The variance of u at each of the points, which have the shape (count, dimension)."""
        space, posterior = self._space, self._posterior
        evaluation = space.evaluation(points)
        values = evaluation.apply_adjoint(np.eye(len(evaluation)))[:, self._kept]
        whole = whole_variance(self._prior, space.box, evaluation.points)
        unresolved = whole - values**2 @ self._prior.symbol(space.eigenvalues[self._kept])
        resolved = (values * self._solve(values)).sum(axis=1) / posterior.n
        return resolved + posterior.tau**2 * np.maximum(unresolved, 0)

    def _solve(self, duals: Array) -> Array:
        return duals * self._inverse if self._is_diagonal else duals @ self._inverse

    @cached_property
    def _inverse(self) -> Array:
        """(PBP)⁻¹, or its diagonal if that is all of it."""
        apply, size = self._apply, self._space.dofs
        if self._is_diagonal:
            return 1 / apply(np.ones(size))[self._kept]
        rows = []
        for modes in np.array_split(
            self._kept, min(self.count, 1 + self.count * size // _NUMBERS_AT_ONCE)
        ):
            units = np.zeros((len(modes), size))
            units[np.arange(len(modes)), modes] = 1
            rows.append(apply(units)[:, self._kept])
        matrix = np.concatenate(rows)
        return linalg.cho_solve(linalg.cho_factor((matrix + matrix.T) / 2), np.eye(self.count))


def unresolved_trace(posterior: Posterior, kept: np.ndarray | slice = slice(None)) -> float:
    """τ² tr QC0Q: the prior variance in all modes but the kept ones, integrated over the box.

    Args:
        posterior: On a `SineSpace`.
        kept: The indices of modes of that space; by default all of them.
    """
    space, prior = posterior.space, _prior_of(posterior)
    assert isinstance(space, SineSpace)
    rest = whole_variance(prior, space.box) - prior.symbol(space.eigenvalues[kept]).sum()
    return posterior.tau**2 * max(float(rest), 0.0)


def _prior_of(posterior: Posterior) -> Operator:
    """The prior covariance C0, which must have the sines as its eigenfunctions."""
    if (C0 := posterior.equations.prior.operator) is None:
        raise InputError("truncation needs a prior whose covariance is built from the Laplacian")
    if C0.variable is not None:
        raise InputError("the sines are not the eigenfunctions of a prior with a varying field")
    return C0
