"""Solutions of E z′ + A z = f over one window of time, from shift-and-invert Arnoldi.

With Z = (σE + A)⁻¹E, the solution that starts from the dual vector w = E z(0) has the Laplace
transform (I + (s − σ) Z)⁻¹ (σE + A)⁻¹ w. Projecting Z on a Krylov space of that last vector leaves
a small system, which is solved exactly at any time. The size of the space does not depend on the
mesh, so a rough start costs no more than a smooth one, and E may be singular.

Each vector of a block has a space of its own, and all share the sparse solves. A polynomial f is
the solution of a further small system, whose unknowns are appended to z.
"""

import math
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import linalg

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.model.observation import Indices
from bayes_fem.transient.exponentials import decayed

_MOST_STEPS, _FIRST_CHECK, _CHECK_EVERY = 64, 4, 2
# A new direction that is below so many roundings of its vector is nothing else.
_EXHAUSTED = 30
# A solution that has decayed below this share of its largest size keeps that absolute accuracy.
_DECAYED = 1e-2
# Below this tolerance, one pass of Gram–Schmidt would leave the vectors too far from orthogonal.
_SECOND_PASS = 1e-8
# Above this one, the vectors are kept in single precision, which halves the memory and its traffic.
_SINGLE_PRECISION = 3e-5
# Rounding may keep the error above a smaller tolerance than this, which the last steps accept.
_ROUNDING, _LAST_STEPS = 1e-9, 8
# If E is singular, modes that are this many times quicker than the shift take no time at all.
_INSTANT = 1e3


@dataclass(frozen=True)
class ShiftedSystem:
    """The maps that Arnoldi's method needs, on blocks. Time is measured in lengths of the window.

    The Euclidean norm of a vector should be about the L² norm of its function.

    Attributes:
        solve: (σE + A)⁻¹.
        capacity, resolvent: E and Z.
        weights: For each column, a factor on each entry in that norm; None for 1.
        is_singular: Whether a quantity, such as a pressure, has no rate.
    """

    shift: float
    solve: Map
    capacity: Map
    resolvent: Map
    comm: MPI.Intracomm
    weights: Array | None = None
    is_singular: bool = False


@dataclass(frozen=True)
class Window:
    """The solution of column c at the time τ is `coefficients(τ)[c] @ bases[c]`.

    Attributes:
        bases: For each column, rows that are orthonormal in its norm. Coefficients beyond their
            number are zero.
        rates, starts: The coefficients are exp(−τ rates[c]) @ starts[c].
        impulses: Those of δ(τ) and of its derivative, which a singular E adds to them.
        reach: The time up to which all columns are accurate: at most 1, and 0 if there is none.
    """

    bases: list[Array]
    rates: Array
    starts: Array
    impulses: Array
    reach: float = 1.0

    def coefficients(self, times: Array, integrals: int = 0) -> Array:
        """Of shape (columns, times, size); integrated from 0 so many times, if asked."""
        found = _integrated(self.rates, self.starts, times, integrals)
        for power in range(integrals):
            if (order := integrals - 1 - power) < 2 and self.impulses[order].any():
                ramp = (times > 0) * times**power / math.factorial(power)
                found = found + ramp[..., None] * self.impulses[order][:, None]
        return found

    @property
    def was_easy(self) -> bool:
        """Whether a window twice as long would probably have converged too."""
        return self.reach == 1 and self.starts.shape[1] <= _MOST_STEPS / 2

    def states(self, time: float) -> Array:
        """The block of solutions at one time."""
        rows = self.coefficients(np.array([time]))[:, 0]
        return np.array(
            [row[: len(basis)] @ basis for row, basis in zip(rows, self.bases, strict=True)]
        )


def solve_window(
    system: ShiftedSystem,
    duals: Array,
    checks: Array,
    rtol: float,
    forcing: Array | None = None,
    expected: int = 0,
) -> Window:
    """The solutions for 0 ≤ τ ≤ 1, or as far as they converge. Collective.

    Args:
        duals: E z(0), of shape (columns, entries).
        checks: Rising times, the last of which is 1, at which the error is to be below `rtol`.
        forcing: f = Σ forcing[j] τ^j, of shape (powers, columns, entries).
        expected: About how many steps it will take. No time is spent on checks long before.
    """
    process = _Arnoldi(system, duals, forcing, rtol)
    count, size = len(duals), _MOST_STEPS
    rates, starts = np.zeros((count, size, size)), np.zeros((count, size))
    impulses = np.zeros((2, count, size))
    earlier, lengths = np.full((count, len(checks), size), np.inf), np.zeros(count, int)
    active, reached = np.flatnonzero(process.sizes > 0), np.full(count, len(checks))
    reached[active], first_check = 0, max(_FIRST_CHECK, expected - 2 * _CHECK_EVERY)
    for steps in range(1, size + 1):
        if not len(active):
            break
        is_exhausted = process.step(active, steps)
        if not is_exhausted.any() and (steps < first_check or steps % _CHECK_EVERY):
            continue
        rate, start, impulse = _small_systems(process.hessenberg[active, :steps, :steps], system)
        start, impulse = start * process.sizes[active, None], impulse * process.sizes[active, None]
        allowed = rtol if steps <= size - _LAST_STEPS else max(rtol, _ROUNDING)
        now = decayed(rate, start, checks)
        with np.errstate(over="ignore", invalid="ignore"):
            sizes = np.linalg.norm(now, axis=2)
            errors = np.linalg.norm(now - earlier[active, :, :steps], axis=2)
            floor = _DECAYED * np.maximum(
                np.maximum.accumulate(sizes, axis=1), process.sizes[active, None]
            )
            is_good = (errors <= allowed * np.maximum(sizes, floor)) | is_exhausted[:, None]
        is_good &= np.isfinite(sizes)
        # Ranks may round differently, and must agree on which columns go on.
        good = system.comm.bcast(np.logical_and.accumulate(is_good, axis=1).sum(axis=1))
        is_sound = np.isfinite(sizes).all(axis=1)
        earlier[active[is_sound]] = np.pad(now[is_sound], [(0, 0), (0, 0), (0, size - steps)])
        is_better = good >= np.maximum(reached[active], 1)
        better = active[is_better]
        rates[better, :steps, :steps], starts[better, :steps] = rate[is_better], start[is_better]
        impulses[:, better, :steps] = impulse[:, is_better]
        reached[better], lengths[better] = good[is_better], steps
        active = active[(good < len(checks)) & ~is_exhausted]
    size, least = max(lengths.max(initial=0), 1), reached.min(initial=len(checks))
    reach = float(checks[least - 1]) if least else 0.0
    return Window(
        process.bases(lengths),
        rates[:, :size, :size],
        starts[:, :size],
        impulses[..., :size],
        reach,
    )


class _Arnoldi:
    """One Arnoldi process for each column.

    The powers τ^j of a forcing are appended to each vector, and are zero but on the first rank.

    Args:
        rtol: The accuracy that is wanted of the solutions.

    Attributes:
        sizes: The norm of the first vector of each column.
    """

    def __init__(
        self, system: ShiftedSystem, duals: Array, forcing: Array | None, rtol: float
    ) -> None:
        self._system, self._forcing, self._passes = system, forcing, 1 + (rtol < _SECOND_PASS)
        count, self._entries = duals.shape
        powers = 0 if forcing is None else len(forcing)
        derivative = np.diag(np.arange(1.0, powers), -1)[:powers, :powers]
        self._resolvent = np.linalg.inv(system.shift * np.eye(powers) - derivative).T
        kind = np.float32 if rtol > _SINGLE_PRECISION and forcing is None else np.float64
        # Pages of memory that no step reaches are never touched, and so cost nothing.
        self._vectors = np.empty((_MOST_STEPS + 1, count, self._entries + powers), kind).swapaxes(
            0, 1
        )
        self.hessenberg = np.zeros((count, _MOST_STEPS + 1, _MOST_STEPS))
        self._scales = np.ones((count, 1))
        first = self._solved(np.arange(count), duals, np.tile(np.eye(1, powers), (count, 1)))
        if powers:
            # The powers are scaled to weigh as much as the solution.
            of_z, of_powers = (self._norms(each) for each in np.hsplit(first, [self._entries]))
            self._scales = (of_z / of_powers)[:, None]
            first[:, self._entries :] *= self._scales
        self.sizes = self._norms(first)
        self._vectors[:, 0] = first / np.where(self.sizes > 0, self.sizes, 1)[:, None]

    def step(self, columns: Indices, steps: int) -> NDArray[np.bool_]:
        """Add a vector to these columns' spaces, and return which of them were complete already."""
        comm, last = self._system.comm, self._vectors[columns, steps - 1]
        powers = last[:, self._entries :] / self._scales[columns]
        if self._forcing is not None:
            powers = comm.bcast(powers)
        rows, weights = last[:, : self._entries], self._system.weights
        rows = rows if weights is None else rows / weights[columns]
        if self._forcing is None:
            rows = self._weighted(columns, self._system.resolvent(rows))
        else:
            rows = self._solved(columns, self._system.capacity(rows), powers)
        rows, along = rows.astype(last.dtype, copy=False), np.zeros((len(columns), steps))
        # One rank takes a column at a time, whose vectors then stay in the processor's cache.
        for some in np.array_split(np.arange(len(columns)), len(columns) if comm.size == 1 else 1):
            # Nearly all that cancels lies along the last two vectors, so those are taken out first.
            for first in [max(steps - 2, 0)] + [0] * self._passes:
                pairs = [
                    (self._vectors[columns[index], first:steps], rows[index]) for index in some
                ]
                amounts = np.array([basis @ row for basis, row in pairs])
                amounts = amounts if comm.size == 1 else comm.allreduce(amounts)
                along[some, first:] += amounts
                for (basis, row), each in zip(pairs, amounts, strict=True):
                    row -= each @ basis
        sizes = self._norms(rows)
        self.hessenberg[columns, : steps + 1, steps - 1] = np.column_stack([along, sizes])
        for column, row, size in zip(columns, rows, sizes, strict=True):
            np.multiply(row, 1 / (size or 1.0), out=self._vectors[column, steps])
        return comm.bcast(
            sizes <= _EXHAUSTED * np.finfo(last.dtype).eps * np.linalg.norm(along, axis=1)
        )

    def bases(self, lengths: Indices) -> list[Array]:
        """The first so many vectors of each column, without the powers."""
        pairs = zip(self._vectors, lengths, strict=True)
        found = [rows[:length, : self._entries] for rows, length in pairs]
        weights = self._system.weights
        return found if weights is None else list(map(np.divide, found, weights))

    def _solved(self, columns: Indices, duals: Array, powers: Array) -> Array:
        if self._forcing is None:
            return self._weighted(columns, self._system.solve(duals))
        powers = powers @ self._resolvent
        duals = duals + np.einsum("cj,jcn->cn", powers, self._forcing[:, columns])
        appended = powers * self._scales[columns] * (self._system.comm.rank == 0)
        return np.hstack([self._weighted(columns, self._system.solve(duals)), appended])

    def _weighted(self, columns: Indices, rows: Array) -> Array:
        return rows if self._system.weights is None else rows * self._system.weights[columns]

    def _norms(self, rows: Array) -> Array:
        return np.sqrt(self._system.comm.allreduce(np.vecdot(rows, rows).astype(float)))


def _small_systems(projections: Array, system: ShiftedSystem) -> tuple[Array, Array, Array]:
    """The rates, starts and impulses of a `Window`, for first vectors of the size 1."""
    count, size, _ = projections.shape
    impulses = np.zeros((2, count, size))
    if not system.is_singular:
        inverses = _inverted(projections)
        return inverses - system.shift * np.eye(size), inverses[:, :, 0], impulses
    # The projection puts the null modes on either side of zero, where they would grow at once.
    rates, starts, least = (
        np.zeros(projections.shape),
        np.zeros((count, size)),
        1 / (_INSTANT * system.shift),
    )
    for column, matrix in enumerate(projections):
        form, axes, slow = linalg.schur(matrix, sort=lambda x, y: math.hypot(x, y) > least)
        kept, null = form[:slow, :slow], form[slow:, slow:]
        coupling = np.zeros((slow, size - slow))
        if coupling.size:
            coupling = linalg.solve_sylvester(kept, -null, -form[:slow, slow:])
        inverse, modes = np.linalg.inv(kept), axes[:, :slow]
        rates[column] = modes @ (inverse - system.shift * np.eye(slow)) @ modes.T
        starts[column] = modes @ inverse @ (axes[0, :slow] - coupling @ axes[0, slow:])
        steady = np.linalg.inv(np.eye(size - slow) - system.shift * null)
        amounts = steady @ axes[0, slow:]
        impulses[:, column] = [amounts, -null @ steady @ amounts] @ (
            axes[:, slow:] + modes @ coupling
        ).T
    return rates, starts, impulses


def _inverted(matrices: Array) -> Array:
    """Their inverses. A singular E can make one singular, and its null mode then decays at once."""
    sizes = np.abs(matrices).max(axis=(1, 2), keepdims=True)
    return np.linalg.inv(matrices + (1e-15 * sizes + 1e-100) * np.eye(matrices.shape[1]))


def _integrated(rates: Array, starts: Array, times: Array, integrals: int) -> Array:
    """The exponentials, integrated from 0 so many times: those of matrices with a border."""
    count, size = starts.shape
    if not integrals:
        return decayed(rates, starts, times)
    scales = np.abs(starts).max(axis=1, keepdims=True) + 1e-300
    bordered = np.zeros((count, size + integrals, size + integrals))
    bordered[:, :size, :size], bordered[:, :size, size] = rates, -starts / scales
    bordered[:, size:, size:] = -np.eye(integrals, k=1)
    return decayed(bordered, scales * np.eye(size + integrals)[-1], times)[..., :size]
