"""The solver for a moderate number of sensors, however precise, and any exponents.

It decomposes the X of `whitened`. The singular values of X span half as many decades as the
eigenvalues of the sensors' covariance matrix, which is never formed.
"""

import math

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.model.batches import blocks, paired, unit_vectors
from bayes_fem.model.spaces import Discretisation
from bayes_fem.solvers.equations import Forcing, NormalEquations, Quantity, Solution
from bayes_fem.model.data import Readings
from bayes_fem.solvers.whitened import Whitened
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

_BYTES_PER_RANK = 1e9
_MOST_SENSORS = 3000
# Below this share of the largest, a singular value is rounding error: a sensor is repeated.
_RANK_TOLERANCE = 1e-13
# Each pass over the rows resolves seven decades of singular values, and one more mends the last.
_MOST_PASSES = 6
_COLUMNS_AT_ONCE, _ROWS_AT_ONCE = 4096, 256


class LowRankSolver:
    """Xᵀ = patterns · diag(gains) · modes, none of which depends on λ.

    So the readings have the covariance W^(−1/2) (I + patterns · diag(gains² / λ) · patternsᵀ)
    W^(−1/2) / n.
    """

    @staticmethod
    def fits(equations: NormalEquations) -> bool:
        space, count = equations.space, len(equations.sensors or ())
        needed = 8 * count * space.pencil.size
        return 0 < count <= _MOST_SENSORS and needed < _BYTES_PER_RANK * space.comm.size

    def __init__(self, equations: NormalEquations, options: SolverOptions, solves: int) -> None:
        sensors, space = equations.sensors, equations.space
        assert sensors is not None
        self._space, self._sensors = space, sensors
        self._lam, self._options = equations.lam, options
        self._maps = Whitened(equations, options, 2 * solves + len(sensors))
        # The decomposition is kept with the sensors. A common factor in W only scales the gains.
        size = math.sqrt(equations.mean_density)
        shape = sensors.gathered(equations.weights) / size**2
        memory = {} if sensors.memory is None else sensors.memory
        rtol, known_shape, factors = memory.get((equations.A, equations.C0), (1.0, 0.0, None))
        if rtol > self._maps.rtol or not np.allclose(shape, known_shape, 1e-13, 0):
            memory.clear()
            units = unit_vectors(range(len(sensors)), sensors.owned)
            factors = thin_svd(space, self._maps.from_many_readings(units / size))
            memory[equations.A, equations.C0] = self._maps.rtol, shape, factors
        self.patterns, self.gains, self._modes = factors[0], size * factors[1], factors[2]

    @property
    def log_determinant(self) -> float:
        """log det(I + C0 H / λ)."""
        return float(np.log1p(self.gains**2 / self._lam).sum())

    def solve(self, forcing: Forcing) -> Solution:
        lam, gains = self._lam, self.gains
        span = gains.max(initial=0) / np.hypot(gains, lam**0.5).min(initial=np.inf)
        if span * 1e-15 > self._options.acceptable:
            raise ConvergenceError(
                "the sensors are too precise and too close, next to the prior, for double "
                "precision: use a larger noise level or a larger rtol"
            )
        seen, unseen = self._split(self._maps.right_hand_side(forcing, lam))
        # Once more, or rounding errors along the modes would be divided by λ.
        unseen = self._split(unseen)[1]
        loads = self._space.pencil.load(unseen)
        amplitudes = seen / (gains**2 + lam)
        work = np.vecdot(seen, amplitudes) + paired(self._space, loads, unseen) / lam
        if forcing.data is not None:
            readings = self._sensors.gathered(self._maps.root_weights * forcing.data)
            amplitudes += readings @ self.patterns * (gains / (gains**2 + lam))
        u, state = self._maps.fields(amplitudes @ self._modes + unseen / lam)
        penalty = amplitudes @ amplitudes.T if forcing.is_data_alone else None
        return Solution(u, state, iterations=1, work=work, penalty=penalty)

    def explained_variances(self, probes: Readings, of: Quantity) -> Array:
        """n times what the sensors take from the prior variance at each point, on all ranks."""
        shares = self.gains**2 / (self.gains**2 + self._lam) / self._lam
        total = np.zeros(len(probes.owned))
        for block in blocks(self._space, 0, len(shares), "modes"):
            u, state = self._maps.fields(self._modes[block])
            total += shares[block] @ probes.read(u if of == "u" else state) ** 2
        return probes.gathered(total)

    def _split(self, rows: Array) -> tuple[Array, Array]:
        along = self._space.comm.allreduce(self._space.pencil.load(rows) @ self._modes.T)
        return along, rows - along @ self._modes


def thin_svd(space: Discretisation, rows: Array) -> tuple[Array, Array, Array]:
    """rows = left · diag(values) · right, where `right` is orthonormal in L² and replaces `rows`.

    Diagonalising the Gram matrix of the rows, again and again, is as accurate as a QR
    factorisation. It needs no root of the mass matrix, and the ranks share only that small matrix.
    """
    mixing, largest = np.eye(len(rows)), 0.0
    for _ in range(_MOST_PASSES):
        squares, rotation = np.linalg.eigh(_gram(space, rows))
        sizes = np.sqrt(np.maximum(squares, 1e-15 * squares[-1]))
        mixing, largest = mixing @ (rotation * sizes), largest or sizes[-1]
        kept = np.linalg.norm(mixing, axis=0) > _RANK_TOLERANCE * largest / 10
        mixing, step = mixing[:, kept], (rotation[:, kept] / sizes[kept]).T
        if (sizes[kept] > sizes[-1] / 10).all():
            left, values, turn = np.linalg.svd(mixing, full_matrices=False)
            kept = values > _RANK_TOLERANCE * largest
            return left[:, kept], values[kept], _mixed_in_place(turn[kept] @ step, rows)
        rows = _mixed_in_place(step, rows)
    raise ConvergenceError("the responses to the sensors could not be made orthogonal")


def left_svd(space: Discretisation, rows: Array) -> tuple[Array, Array]:
    """`thin_svd` without its last factor, and with five digits or more of each value."""
    squares, left = np.linalg.eigh(_gram(space, rows))
    if squares[0] > 1e-10 * squares[-1]:
        return left, np.sqrt(squares)
    return thin_svd(space, rows)[:2]


def _gram(space: Discretisation, rows: Array) -> Array:
    """Only its lower triangle, which is all that `eigh` reads."""
    lower = np.zeros((len(rows), len(rows)))
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        stop = start + _ROWS_AT_ONCE
        lower[start:stop, :stop] = space.pencil.load(rows[start:stop]) @ rows[:stop].T
    return space.comm.allreduce(lower)


def _mixed_in_place(weights: Array, rows: Array) -> Array:
    for start in range(0, rows.shape[1], _COLUMNS_AT_ONCE):
        some = rows[:, start : start + _COLUMNS_AT_ONCE]
        some[: len(weights)] = weights @ some
    return rows[: len(weights)]
