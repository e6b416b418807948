"""log det(C0 B / λ): twice the information that the data are expected to give.

Where no solver gives it exactly, it is the integral over log λ of the *degrees of freedom*
tr(B⁻¹H), the number of modes that the data determine. Here H = B − λC0⁻¹.
"""

import math

import numpy as np
from numpy.polynomial import Polynomial
from scipy.special import roots_legendre

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.model.batches import batches, orthonormal_basis, paired
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import FIRST_PROBES, estimate_traces
from bayes_fem.solvers.equations import NormalEquations, RightHandSide
from bayes_fem.solvers.plan import exact_solver_for, plan, solver_for
from bayes_fem.solvers.solver import Solver
from bayes_fem.solvers.whitened import WhitenedMaps, lam_for_modes

_LARGEST_DENSE = 1000
# The integrand is analytic within π of the real axis. With this spacing in log λ, cubics in its
# logarithm integrate it to the relative error beside it.
_SPACING, _QUADRATURE_ERROR = 2.5, 1e-3


def log_determinant(
    equations: NormalEquations,
    options: SolverOptions,
    rtol: float | None,
    seed: int,
    solver: Solver | None = None,
) -> Estimate[float]:
    """The log determinant: exact where that is affordable, and else to a share rtol. Collective.

    Args:
        rtol: None gives an estimate from fixed probes, as for `IntegratedDeterminant`.
        solver: One that has just solved these equations, and may still have its factors.
    """
    chosen = plan(equations, options.for_solves(0), "determinant").solver
    if solver is None or chosen is None or solver.name != chosen.name:
        solver = exact_solver_for(equations, options, "determinant")
    if solver is not None and (value := solver.log_determinant()) is not None:
        return Estimate(value, solver.determinant_error, not solver.determinant_error)
    if equations.space.size <= _LARGEST_DENSE:
        return Estimate(_from_basis(equations, options), 0.0, True)
    return IntegratedDeterminant(equations, options, seed, rtol)(math.log(equations.lam))


class IntegratedDeterminant:
    """The log determinant as a function of log λ, from degrees of freedom on a lattice.

    Args:
        rtol: The standard error allowed, as a share of the result. Without it, every estimate uses
            the same few probes. The result is then smooth in λ and in the parameters of the model,
            and its error is nearly the same at neighbouring values, as a search needs.

    All its methods are collective.
    """

    def __init__(
        self,
        equations: NormalEquations,
        options: SolverOptions,
        seed: int,
        rtol: float | None = None,
    ) -> None:
        self._equations, self._options, self._seed, self._rtol = equations, options, seed, rtol
        # The rule's error falls like the fourth power of the spacing, and must be well below rtol.
        finer = 1.0 if rtol is None else min(rtol / 4 / _QUADRATURE_ERROR, 1) ** 0.25
        self._spacing, self._quadrature_error = finer * _SPACING, finer**4 * _QUADRATURE_ERROR
        self._top = math.log(lam_for_modes(equations, options)(0)) + 2 * _SPACING
        self._lattice: list[Estimate[float]] = []

    def __call__(self, log_lam: float) -> Estimate[float]:
        place = (self._top - log_lam) / self._spacing
        while (index := len(self._lattice)) < max(place + 2, 1):
            seed = self._seed if self._rtol is None else 1000 * self._seed + index
            self._lattice.append(self.degrees_of_freedom(self._top - self._spacing * index, seed))
        value = self._integral([each.value for each in self._lattice], place)
        errors = [each.error for each in self._lattice]
        if self._rtol is None:
            # Errors that come from the same probes add up.
            error = self._integral(errors, place) if all(errors) else 0.0
        else:
            weights = self._spacing * np.clip(place + 1 - np.arange(len(errors)), 0, 1)
            weights[0] = weights[0] / 2 + math.exp(self._spacing * min(place, 0))
            error = float(np.linalg.norm(weights * errors))
        return Estimate(value, math.hypot(error, self._quadrature_error * value), False)

    def degrees_of_freedom(self, log_lam: float, seed: int) -> Estimate[float]:
        """tr(B⁻¹H) at one λ, from the probes of a seed."""
        equations, rtol = self._equations.with_lam(math.exp(log_lam)), self._rtol or 1e-3
        probes = equations.misfit.noise_space
        loose = self._options.with_rtol(max(self._options.rtol, rtol / 100)).for_solves(
            FIRST_PROBES
        )
        solver, whiten = solver_for(equations, loose), equations.misfit.whitening(loose)

        def form(noise: Array) -> tuple[Array, Array]:
            images = whiten(solver.solve(RightHandSide(noise=noise)).state)
            return paired(probes, probes.apply_mass(noise), images)[:, None], images

        # A value may also err by a small share of those before it, to which it is added.
        before = rtol * sum(each.value for each in self._lattice) / (2 * len(self._lattice) + 1)
        atol = math.inf if self._rtol is None else before
        return estimate_traces(probes, form, loose, rtol, seed, atol)[0]

    def _integral(self, values: list[float], place: float) -> float:
        """Up to a place on the lattice. Before the lattice, the values fall like 1/λ."""
        logs = np.log(np.maximum([values[0] * math.exp(-self._spacing), *values], 1e-300))
        total, (nodes, weights) = values[0] * math.exp(self._spacing * min(place, 0)), _GAUSS_RULE
        for node in range(math.ceil(place)):
            cubic = Polynomial.fit(np.arange(-1, 3), logs[node : node + 4], 3)
            half = min(place - node, 1) / 2
            total += self._spacing * half * weights @ np.exp(cubic(half * (nodes + 1)))
        return float(total)


_GAUSS_RULE = roots_legendre(5)


def _from_basis(equations: NormalEquations, options: SolverOptions) -> float:
    """From the singular values of the whitened map, which is applied to a whole basis."""
    space, noise = equations.space, equations.misfit.noise_space
    maps = WhitenedMaps(equations, options.for_solves(space.size))
    whiten = equations.misfit.whitening(maps.options)
    basis = (orthonormal_basis(space, each) for each in batches(space, 0, space.size, "modes"))
    rows = np.vstack([whiten(maps.fields(each)[1]) for each in basis])
    values = thin_svd(rows, noise.apply_mass, space.comm).values
    return float(np.log1p(values**2 / equations.lam).sum())
