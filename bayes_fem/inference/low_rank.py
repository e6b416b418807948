"""The solver for a moderate number of sensors, however precise, and any exponents.

With u = C0^(1/2) v, the equations are (X Xᵀ + λ) v = ..., where X = C0^(1/2) A⁻¹ Gᵀ W^(1/2) has a
column for each sensor. The singular values of X span half as many decades as the eigenvalues of
the sensors' covariance matrix, which is never formed.
"""

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.inference.blocks import blocks, paired, unit_vectors
from bayes_fem.inference.equations import Forcing, NormalEquations, Solution
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

_BYTES_PER_RANK = 1e9
_MOST_SENSORS = 3000
# Below this share of the largest, a singular value is rounding error: a sensor is repeated.
_RANK_TOLERANCE = 1e-13


class LowRankSolver:
    @staticmethod
    def fits(equations: NormalEquations) -> bool:
        space, count = equations.space, len(equations.sensors or ())
        needed = 8 * count * space.pencil.size
        return 0 < count <= _MOST_SENSORS and needed < _BYTES_PER_RANK * space.comm.size

    def __init__(self, equations: NormalEquations, options: SolverOptions, solves: int) -> None:
        sensors, space = equations.sensors, equations.space
        assert sensors is not None
        self._equations, self._sensors, self._pencil = equations, sensors, space.pencil
        tight, columns = options.tighter(1e-4), len(sensors) + 2 * solves
        self._forward = (equations.A**-1).action(tight, columns)
        self._root = (equations.C0**0.5).action(tight, columns)
        self._root_weights = np.sqrt(equations.weights)
        rows = np.empty((len(sensors), len(space.pencil.root_volumes)))
        for block in blocks(space, 0, len(sensors), "sensors"):
            forces = self._root_weights * unit_vectors(block, sensors.owned)
            rows[block] = self._pulled_back(None, sensors.spread(forces))
        self._patterns, self._gains, self._modes = thin_svd(space.comm, rows)
        span = self._gains.max(initial=0) / np.hypot(self._gains, equations.lam**0.5).min(
            initial=np.inf
        )
        if span * 1e-15 > max(options.rtol, options.needed):
            raise ConvergenceError(
                "the sensors are too precise and too close, next to the prior, for double "
                "precision: use a larger noise level or a larger rtol"
            )

    @property
    def log_determinant(self) -> float:
        """log det(I + C0 H / λ)."""
        return float(np.log1p(self._gains**2 / self._equations.lam).sum())

    def solve(self, forcing: Forcing) -> Solution:
        space, pencil, lam = self._equations.space, self._pencil, self._equations.lam
        rhs = np.zeros((forcing.columns, len(pencil.root_volumes)))
        if forcing.on_u is not None or forcing.on_state is not None:
            rhs += self._pulled_back(forcing.on_u, forcing.on_state)
        if forcing.prior is not None:
            rhs += lam * pencil.coordinates(pencil.load(forcing.prior))
        seen, unseen = self._split(rhs)
        # Once more, or rounding errors along the modes would be divided by λ.
        unseen = self._split(unseen)[1]
        amplitudes = seen / (self._gains**2 + lam)
        work = np.vecdot(seen, amplitudes) + paired(space, unseen, unseen) / lam
        if forcing.data is not None:
            readings = self._sensors.gathered(self._root_weights * forcing.data)
            amplitudes += readings @ self._patterns * (self._gains / (self._gains**2 + lam))
        u = self._root(pencil.whiten(amplitudes @ self._modes + unseen / lam))
        return Solution(u, self._forward(u), iterations=1, work=work)

    def _split(self, rows: Array) -> tuple[Array, Array]:
        along = self._equations.space.comm.allreduce(rows @ self._modes.T)
        return along, rows - along @ self._modes

    def _pulled_back(self, on_u: Array | None, on_state: Array | None) -> Array:
        """The coordinates of the loads on v that loads on u and on the state amount to."""
        pencil = self._pencil
        vectors = 0.0 if on_state is None else self._forward(pencil.unload(on_state))
        vectors = vectors + (0.0 if on_u is None else pencil.unload(on_u))
        return pencil.coordinates(pencil.load(self._root(np.asarray(vectors))))


def thin_svd(comm: MPI.Comm, rows: Array) -> tuple[Array, Array, Array]:
    """rows = left · diag(values) · right, where ranks share the columns of `rows` and `right`."""
    orthonormal, triangle = np.linalg.qr(rows.T)
    stacked, values, left = np.linalg.svd(np.vstack(comm.allgather(triangle)), full_matrices=False)
    start, kept = comm.scan(len(triangle)) - len(triangle), values > _RANK_TOLERANCE * values[0]
    mine = stacked[start : start + len(triangle), kept]
    return left[kept].T, values[kept], mine.T @ orthonormal.T
