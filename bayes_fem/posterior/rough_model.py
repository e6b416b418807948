"""The prior, the forward map and the readings to two or three digits, on blocks of columns.

Sampling needs no more, as long as the maps are linear and have exact transposes. They then make a
Gaussian model of their own, whose posterior is near the true one. Only very precise readings need
more digits, since they would tell from the pattern of multigrid's errors what lies far from them.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.column_functions import ColumnFunction, FallingFunction
from bayes_fem.linalg.column_matrix import COLUMNS, ColumnMatrix
from bayes_fem.linalg.column_solves import ColumnLevels
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.probes import WhiteNoise, in_blocks, probe_signs
from bayes_fem.solvers.equations import NormalEquations

# A forward model that has no rough form is solved to this tolerance, in each precision.
_FORWARD_RTOL = {np.float32: 1e-6, np.float64: 1e-12}
# The solves gain a digit for each one by which the norm of a prior draw's readings exceeds this.
_MILD_SIGNAL = 3000


def prior_root(equations: NormalEquations) -> FallingFunction | None:
    """C0^(1/2), if `RoughModel` can take the model."""
    C0, readings = equations.prior.operator, equations.readings
    if C0 is None or readings is None or not len(readings) or equations.forward.operator is None:
        return None
    return (C0**0.5).falling_function()


def inverse_of_A(equations: NormalEquations) -> FallingFunction | None:
    """A⁻¹, if it has a rough form."""
    A = equations.forward.operator
    is_alike = isinstance(A, Operator) and A.space.whole == equations.space.whole
    return (A**-1).falling_function() if isinstance(A, Operator) and is_alike else None


class RoughModel:
    """The maps from signs to u, to the state and to the readings. All is collective.

    Blocks of u and of the state are in units that keep them within the range of their precision.
    Readings are rows with this rank's entries, in units of their noise.

    Args:
        rtol: About the relative error allowed in all the maps together.
        kind: The precision of the blocks.

    Attributes:
        size: The unit of u, for the covariance B⁻¹.
        state_size: That of the state.

    Raises:
        ConvergenceError: If multigrid solves poorly, or the precision is too low for the spectrum.
    """

    def __init__(
        self,
        equations: NormalEquations,
        options: SolverOptions,
        rtol: float,
        kind: type[np.floating],
    ) -> None:
        root, inverse, readings = prior_root(equations), inverse_of_A(equations), equations.readings
        assert root is not None and readings is not None
        functions = [root] if inverse is None else [root, inverse]
        if any(each.rounding(kind) > rtol for each in functions):
            raise ConvergenceError("the spectrum is too wide for rough solves")
        self.space, self.readings, self.kind = equations.space, readings, kind
        share = rtol / sum(each.factors for each in functions)
        levels = ColumnLevels(root.grid, kind)
        self._noise = WhiteNoise(self.space, levels, 0.5, rtol / 4)
        self._root = ColumnFunction(root, levels, share)
        self.size = self.state_size = self._root.size * math.sqrt(levels.unit / equations.lam)
        made = [self._root]
        self._rough = self._exact = LinearMap(np.asarray, np.asarray)
        if inverse is not None:
            levels = levels if inverse.grid is root.grid else ColumnLevels(inverse.grid, kind)
            made.append(solve := ColumnFunction(inverse, levels, share))
            load, spread = _loads(self.space, readings.space, levels)
            self._rough = LinearMap(
                lambda u: solve(load @ u), lambda x: spread @ solve.transposed(x)
            )
            self.state_size *= solve.size
        elif not equations.forward.is_identity:
            exact = replace(options.with_rtol(_FORWARD_RTOL[kind]), inner_share=1, needed=rtol)
            self._exact = equations.forward_map(exact)
        self._gains = self.state_size * np.sqrt(readings.weights)
        self._trial = in_blocks(probe_signs(self.space, 0, 0), kind)[0]
        signal = global_norm(self.space.comm, self.read(self._trial)) / math.sqrt(COLUMNS)
        for each in made:
            each.rtol = max(share / max(signal / _MILD_SIGNAL, 1), 1e-13)

    def u(self, signs: NDArray) -> NDArray:
        """Draws of the prior, for a block whose entries are uncorrelated and of variance 1."""
        return self._root(self._noise(signs))

    def state(self, u: NDArray) -> NDArray:
        """The states of a block of u."""
        return self._exact.apply(as_double_rows(self._rough.apply(u))).T

    def read(self, signs: NDArray) -> Array:
        """The readings of the states of `u(signs)`."""
        return self._gains * self.readings.apply(self.state(self.u(signs)).T)

    def read_transposed(self, values: Array) -> NDArray:
        """The transpose of `read`."""
        duals = self._exact.apply_adjoint(self.readings.apply_adjoint(self._gains * values))
        on_u = self._rough.apply_adjoint(np.ascontiguousarray(duals.T, self.kind))
        return self._noise.transposed(self._root.transposed(on_u))

    def nonlinearity(self) -> float:
        """The worst sd of the errors in `read` that are not linear, as those of rounding are."""
        mixing = np.linalg.qr(np.random.default_rng(0).normal(size=(COLUMNS, COLUMNS))).Q
        of_mixtures = self.read(self._trial @ mixing.astype(self.kind))
        errors = of_mixtures - mixing.T @ self.read(self._trial)
        worst = np.nan_to_num(errors**2, nan=np.inf).mean(axis=0).max(initial=0)
        return math.sqrt(self.space.comm.allreduce(worst, op=MPI.MAX))


def as_double_rows(block: NDArray) -> Array:
    """A block of columns, in the form that the other solvers take."""
    return np.ascontiguousarray(block.T, float)


def _loads(domain: Any, states: Any, levels: ColumnLevels) -> tuple[ColumnMatrix, ColumnMatrix]:
    """The mass matrix from one subspace of some `FiniteElements` to another, and its transpose."""
    if domain == states:
        return levels.mass, levels.mass
    on_whole = domain.whole.mass.composed(domain.embedding.matrix)
    load = states.embedding.matrix.transposed().composed(on_whole)
    there, back = (ColumnMatrix.of(x, levels.kind, levels.unit) for x in (load, load.transposed()))
    return there, back
