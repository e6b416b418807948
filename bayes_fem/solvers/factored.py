"""What the solvers that factorise B share: the one factor that is kept, and refinement."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array, Map, global_norm
from bayes_fem.linalg.refinement import refine
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.misfit_terms import MisfitTerm
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.solvers.equations import NormalEquations, RightHandSide, Solution
from bayes_fem.solvers.solver import Solver

TOO_PRECISE = (
    "the data are too precise, next to the prior, for double precision: use a larger noise level"
)

# All results of a posterior have the same misfit, and share one factor. Only the last is kept.
_last: WeakKeyDictionary[MisfitTerm, tuple[tuple[str, float], Any]] = WeakKeyDictionary()


def has_factor(equations: NormalEquations, name: str) -> bool:
    """Whether the factor that is kept is that of the solver with this name. Collective."""
    is_kept = _last.get(equations.misfit, [None])[0] == (name, equations.lam)
    return bool(equations.space.comm.allreduce(is_kept, op=MPI.LAND))


def kept_factor[T](equations: NormalEquations, name: str, make: Callable[[], T]) -> T:
    """A solver's factor, which is made unless it is the one that is kept. Collective."""
    if not has_factor(equations, name):
        _last.clear()
        _last[equations.misfit] = (name, equations.lam), make()
    factor: T = _last[equations.misfit][1]
    return factor


def relative_size(space: Discretisation, step: Array, u: Array) -> float:
    """About the L² norm of a block of corrections, over that of the solutions. Collective."""
    change, size = (global_norm(space.comm, x * space.root_volumes) for x in (step, u))
    return change / (size or 1e-300)


class Factor(Protocol):
    """An inverse of B that is exact but for rounding.

    Attributes:
        error: The relative error of its solves, once that has been measured.
    """

    error: float | None

    def solve(self, duals: Array) -> Array:
        """B⁻¹ times a block of dual vectors. Collective."""


class FactoredSolver(Solver):
    """Solves with a `Factor`, which a subclass sets, and refines against the parts of B."""

    _factor: Factor

    def solve(self, rhs: RightHandSide) -> Solution:
        equations, options = self.equations, self.options
        data = rhs.noisy_data(equations.misfit, options)
        given = replace(rhs, data=None, noise=None)
        duals = np.zeros((rhs.columns, len(equations.space.root_volumes)))
        if not given.is_data_alone:
            duals = given.assembled(equations, options.tighter(1e-4))
        u, size = np.zeros(duals.shape), partial(relative_size, equations.space)

        def correction(found: Array) -> Array:
            return self._factor.solve(duals - self._product(found, data))

        if rhs.columns > 1 and self._error <= options.rtol:
            u = correction(u)
        elif not refine(u, correction, size, options.rtol) <= options.acceptable:
            raise ConvergenceError(TOO_PRECISE)
        return Solution(u, lambda: self._forward.apply(u), 1)

    def _product(self, u: Array, data: Array | None = None) -> Array:
        """B u, less what some data add to the right-hand side."""
        equations, misfit = self.equations, self.equations.misfit
        errors, product = None if data is None else -data, np.zeros(u.shape)
        if global_norm(equations.space.comm, u):
            # Formed from the misfit, a residual has no large terms that cancel.
            errors = misfit.apply(self._forward.apply(u)) - (0.0 if data is None else data)
            product = equations.lam * self._precision(u)
        if errors is None:
            return product
        weighted = misfit.weighting(self.options)(errors)
        return product + self._forward.apply_adjoint(misfit.apply_adjoint(weighted))

    @cached_property
    def _forward(self) -> LinearMap:
        options = self.options.tighter(1e-6)
        return self.equations.forward_map(options.for_solves(4 * options.solves))

    @cached_property
    def _precision(self) -> Map:
        return self.equations.prior.precision_to_duals(self.options.with_rtol(1e-12))

    @property
    def _error(self) -> float:
        """A cautious estimate of the relative error of one solve with the factor."""
        if self._factor.error is None:
            space = self.equations.space
            duals = space.apply_mass(space.white_noise(0, Stream.PROBE, [0]))
            u = self._factor.solve(duals)
            step = self._factor.solve(duals - self._product(u))
            self._factor.error = 10 * relative_size(space, step, u)
        return self._factor.error
