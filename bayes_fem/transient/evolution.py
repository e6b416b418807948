"""The equation E z′ + A z = f with matrices that are constant in time, solved window by window."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy.special import comb

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.copies import Copies, are_copied
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix, global_norm
from bayes_fem.linalg.sweeps import Sweeps
from bayes_fem.parallel import failing_together
from bayes_fem.transient.events import resolution
from bayes_fem.transient.krylov import ShiftedSystem, Window, solve_window
from bayes_fem.transient.quantities import Quantities

# A window ends at most this many times later than the first time in it that is needed.
_SPAN = 32.0
# The shift, in units of one over the window's length, is within a factor √2 of this.
_SHIFT = 24.0
_FACTORS_KEPT, _MOST_CHECKS = 4, 8
# Windows below this share of the time to be reached would be too many to wait for.
_SHORTEST = 1e-4
# `Sweeps` pay off for so many columns, in 2D, at these sizes and down to this tolerance.
_MANY_COLUMNS, _SWEPT_SIZES, _FINEST_SWEPT = 24, range(2000, 400_000), 1e-9
# The error of a solve grows by about this factor over a window.
_AMPLIFICATION = 100
# So many solves carry a start into all the quantities that are coupled to it.
_MOST_PROBES = 4
# A quantity without a rate, such as a pressure, would make the small system unstable if it counted.
_WITHOUT_RATE = 1e-4
# Times that differ by less than this share are one time.
_SAME_TIME = 1e-13


@dataclass(frozen=True)
class Piece:
    """The inputs from one time to another, as polynomials in a θ that runs from 0 to 1.

    Attributes:
        loads: Dual vectors of the whole space, of shape (powers, columns, entries); None for zero.
        walls: The values at the Dirichlet nodes, as whole vectors in that shape; None for zero.
    """

    start: float
    end: float
    loads: Array | None = None
    walls: Array | None = None


@dataclass(frozen=True)
class Stretch:
    """One window of the solution within a piece.

    Attributes:
        start, length: Those of the window, with times counted from the start of the piece.
        asked: The times within it at which the state was asked for, counted in the same way.
    """

    piece: Piece
    start: float
    length: float
    window: Window
    asked: Array


class Evolution:
    """E and A on the nodes without a Dirichlet condition. All methods are collective.

    Args:
        capacity, operator: E and A on the whole space.
        free: The nodes without a Dirichlet condition.
        volumes: The weights of all nodes in an inner product.
        quantities: Those of the whole space.
    """

    def __init__(
        self,
        capacity: Matrix,
        operator: Matrix,
        free: Embedding,
        volumes: Array,
        quantities: Quantities,
        dimension: int,
    ) -> None:
        self.capacity, self.operator, self.free, self.comm = capacity, operator, free, free.comm
        self._volumes, self._quantities, self._dimension = volumes, quantities, dimension
        # With entries times the roots of their volumes, the Euclidean norm is about that of L².
        self._scales = scales = free.restrict(volumes) ** -0.5
        self._inner = [free.restrict_matrix(x).scaled(scales, scales) for x in (capacity, operator)]
        self._copies = Copies(len(scales), self.comm)
        self._factors: dict[float, Factorisation] = {}
        self._sweeps: tuple[float, float, Sweeps | None] = 0.0, 0.0, None

    @cached_property
    def adjoint(self) -> "Evolution":
        """The equation with the transposed matrices."""
        if self._may_be_definite:
            # A copy shares the factors so far, and makes no circle of references.
            same = copy.copy(self)
            same._factors = dict(self._factors)
            return same
        parts = self.capacity.transposed(), self.operator.transposed()
        return Evolution(*parts, self.free, self._volumes, self._quantities, self._dimension)

    def extended(self, rows: Array) -> Array:
        """From combinations of a window's basis to vectors of the whole space."""
        return self.free.extend(rows * self._scales)

    def windows(
        self,
        duals: Array,
        needed: Array,
        rtol: float,
        forcing: Array | None = None,
        expected: int = 0,
    ) -> Iterator[tuple[float, float, Window]]:
        """Solve from E z(0) = `duals`, on the free nodes, and yield each start, length and window.

        A window holds from its start to start + length · reach.

        Args:
            needed: Rising, positive times at which the solution is to be accurate.
            forcing: f as a polynomial in t / needed[-1], of shape (powers, columns, entries).
            expected: About how many steps the first window will take.
        """
        start, end, longest = 0.0, float(needed[-1]), math.inf
        duals, forcing = duals * self._scales, None if forcing is None else forcing * self._scales
        while start < end * (1 - _SAME_TIME):
            ahead = needed[needed > start * (1 + _SAME_TIME)] - start
            length = min(end - start, _SPAN * max(ahead[0], start), longest)
            moved = None if forcing is None else _rescaled(forcing, start / end, length / end)
            moved = None if moved is None else length * moved
            system = self._shifted(length, len(duals), rtol)
            window = solve_window(
                self._balanced(system, duals, moved),
                duals,
                _checks(ahead / length),
                rtol,
                moved,
                expected if start == 0 else 0,
            )
            if window.reach < 1:
                # Advection has carried the solution further than one Krylov space can follow.
                longest = length * max(window.reach, 1 / 4)
            longest *= 2 if window.was_easy else 1
            if longest < _SHORTEST * (start + ahead[0]):
                raise ConvergenceError(
                    f"the solution in time did not converge after t = {start:g}: the equation may "
                    "be unstable, or oscillate too often within the record"
                )
            if window.reach:
                yield start, length, window
                start += length * window.reach
                duals = self._inner[0] @ window.states(window.reach)
            # Its vectors must be freed before the next window makes its own.
            del window

    def march(
        self, impulses: Array, pieces: Iterable[Piece], times: Array, rtol: float
    ) -> Iterator[Array]:
        """The block of states, on the whole space, at each of some rising, positive times.

        Args:
            impulses: E z(0), as dual vectors of the whole space.
            pieces: They follow each other, from 0 to the last time or beyond.
        """
        for stretch in self.stretches(impulses, pieces, times, rtol):
            yield from (self.states(stretch, time) for time in stretch.asked)

    def states(self, stretch: Stretch, time: float) -> Array:
        """The block of states, on the whole space, at a time since the start of the piece."""
        piece, share = stretch.piece, min((time - stretch.start) / stretch.length, 1.0)
        states = self.extended(stretch.window.states(share))
        if piece.walls is not None:
            states += np.polynomial.polynomial.polyval(
                time / (piece.end - piece.start), piece.walls
            )
        return states

    def stretches(
        self, impulses: Array, pieces: Iterable[Piece], times: Array, rtol: float
    ) -> Iterator[Stretch]:
        """The whole solution up to the last of the times. The arguments are those of `march`."""
        free, done, steps = self.free, 0, 0
        for piece in pieces:
            if done == len(times):
                return
            span = piece.end - piece.start
            own = times[done : np.searchsorted(times, piece.end + resolution(piece.end), "right")]
            done += len(own)
            own = np.minimum(own - piece.start, span)
            needed = own if done == len(times) else np.append(own, span)
            forcing, walls = piece.loads, piece.walls
            if walls is not None:
                # E z is continuous in time, even where the values on the walls jump.
                impulses = impulses - self.capacity @ walls[0]
                slopes = np.roll(np.arange(len(walls))[:, None, None] * walls, -1, axis=0) / span
                from_walls = -(self.operator @ walls) - self.capacity @ slopes
                forcing = from_walls if forcing is None else forcing + from_walls
            if forcing is not None:
                forcing = _rescaled(free.restrict(forcing), 0.0, needed[-1] / span)
            count = 0
            for start, length, window in self.windows(
                free.restrict(impulses), needed, rtol, forcing, steps
            ):
                last = np.searchsorted(
                    needed, (start + length * window.reach) * (1 + 4 * _SAME_TIME), "right"
                )
                stretch = Stretch(piece, start, length, window, own[count:last])
                yield stretch
                count, steps = int(last), window.starts.shape[1]
            if done < len(times):
                impulses = self.capacity @ self.states(stretch, span)

    def _shifted(self, length: float, columns: int, rtol: float) -> ShiftedSystem:
        rate = 2.0 ** round(math.log2(_SHIFT / length))
        capacity, shift = self._inner[0], rate * length
        if columns >= _MANY_COLUMNS and (sweeps := self._swept(rate, rtol)):
            shared = self._copies.applied
            return ShiftedSystem(
                shift,
                lambda duals: shared(sweeps.solve, duals) / length,
                capacity.__matmul__,
                lambda rows: shared(sweeps.solve_product, rows) * (1 / shift),
                self.comm,
            )
        factors = self._factors.pop(rate, None) or self._factorised(rate)
        self._factors = dict([*self._factors.items(), (rate, factors)][-_FACTORS_KEPT:])

        def solve(duals: Array) -> Array:
            solutions = factors.solve_one_field(duals)
            solutions /= length
            return solutions

        return ShiftedSystem(
            shift, solve, capacity.__matmul__, lambda rows: solve(capacity @ rows), self.comm
        )

    def _swept(self, rate: float, rtol: float) -> Sweeps | None:
        """Factors for many columns, if they are quicker than the usual ones. The last are kept."""
        size, whole = self.free.size, self._copies.whole_matrix
        is_plain = self._dimension == 2 and self._quantities.count == 1 and size in _SWEPT_SIZES
        if not is_plain or rtol < _FINEST_SWEPT or not are_copied(size, 2, self.comm):
            return None
        if self._sweeps[:2] != (rate, rtol):
            self._sweeps = rate, rtol, None
            capacity, operator = rate * whole(self._inner[0].rows()), whole(self._inner[1].rows())
            with suppress(ConvergenceError):
                with failing_together(self.comm):
                    found = Sweeps(capacity + operator, capacity, rtol / _AMPLIFICATION)
                self._sweeps = rate, rtol, found
        return self._sweeps[2]

    def _balanced(
        self, system: ShiftedSystem, duals: Array, forcing: Array | None
    ) -> ShiftedSystem:
        """With a norm in which all the quantities of a solution are about as large."""
        quantities = self._quantities.at(self.free.free)
        if quantities.count == 1:
            return system
        if forcing is not None:
            duals = duals + np.tensordot(0.6 ** np.arange(len(forcing)), forcing, 1) / system.shift
        # Disturbing the start gives a size to a quantity that symmetry would keep at zero.
        probes = system.solve(duals * (1 + np.cos(np.arange(duals.shape[1]) ** 2.0) / 2))
        sizes = np.zeros((len(duals), quantities.count))
        for _ in range(min(quantities.count, _MOST_PROBES)):
            probes = system.shift * system.resolvent(probes)
            sizes = np.maximum(sizes, quantities.norms(probes))
        weights = 1 / np.where(sizes > 0, sizes, sizes.max(axis=1, keepdims=True) + 1e-100)
        used = abs(self._inner[0]).transposed_times(np.ones((1, len(quantities.labels))))
        has_rate = quantities.norms(used) > 0
        weights = (weights * np.where(has_rate, 1, _WITHOUT_RATE))[:, quantities.labels]
        return replace(system, weights=weights, is_singular=not has_rate.all())

    def _factorised(self, rate: float) -> Factorisation:
        terms = [(rate * np.eye(1), self._inner[0]), (np.eye(1), self._inner[1])]
        if self._may_be_definite:
            try:
                return Factorisation(terms, self._dimension, Symmetry.DEFINITE)
            except ConvergenceError:
                pass
        return Factorisation(terms, self._dimension, Symmetry.NONE)

    @cached_property
    def _may_be_definite(self) -> bool:
        """Whether both matrices are symmetric, with positive diagonals."""
        probe = np.cos(np.arange(len(self.free.free)) ** 2.0)
        for matrix in self._inner:
            product = matrix @ probe
            gap = global_norm(self.comm, product - matrix.transposed_times(probe))
            is_positive = self.comm.allreduce((matrix.diagonal > 0).all(), op=MPI.LAND)
            if gap > 1e-14 * global_norm(self.comm, product) or not is_positive:
                return False
        return True


def _checks(needed: Array) -> Array:
    """A few times up to 1 that stand for the needed ones, and where a window may be cut short."""
    first = min(float(needed[0]), 1.0)
    early = np.geomspace(first, 1, 1 + math.ceil(-math.log2(first) / 1.5))
    even = np.arange(1, _MOST_CHECKS + 1) / _MOST_CHECKS
    return np.unique(np.concatenate([early[:-1], even[even >= first]]))


def _rescaled(powers: Array, offset: float, scale: float) -> Array:
    """The coefficients of the polynomial p(offset + scale · θ), along the first axis."""
    new, old = np.indices((len(powers),) * 2)
    change = comb(old, new) * offset ** np.maximum(old - new, 0) * scale**new
    return np.tensordot(change, powers, 1)
