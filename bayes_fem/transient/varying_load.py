"""What readings see of a u that is a coefficient, in an equation with constant matrices.

A change of u loads the equation by L(t) = −∂F/∂u, which is linear in the state z and in its rate.
In a *reduced basis* of a few dozen fields, z(t) − z(0) = Σ c_k(t) V_k, and so
L(t) = L(0) + Σ c_k(t) A_k + Σ c_k′(t) E_k. The reading at the time t then sees
∫ ψ(t − s)·L(s) ds, for the adjoint solution ψ of its site. Only functions of time are convolved.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from numpy.polynomial import legendre

from bayes_fem.linalg.matrix import Array, Matrix, global_norms
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd, without_components
from bayes_fem.transient import panels
from bayes_fem.transient.events import resolution
from bayes_fem.transient.evolution import Evolution, Stretch
from bayes_fem.transient.krylov import Window
from bayes_fem.transient.nonlinear_equation import EquationAt
from bayes_fem.transient.responses import Factors, compressed

# Panels halve toward a rough start until they are this share of the shortest lag.
_FINEST, _EVEN_PANELS = 2.0**-14, 8
# The reduced basis gets these further digits, since the load takes the gradient of the state.
_BASIS = 1e-2
_POINTS, _WEIGHTS = legendre.leggauss(8)
# The bytes of a sparse matrix for each node, roughly.
_BYTES_PER_NODE = 400


class ReducedHistory:
    """z(t) − z(0), from windows that are each dropped once they have been read. Collective.

    Args:
        shortest: A part of the state that lasts for less than this time counts for less.

    Attributes:
        basis: Orthonormal vectors, with the most important first.
        edges, values: Panels, and the coefficients at their nodes. These are continuous, so a jump
            of the state is spread over one tiny panel.
        size: The largest norm of z(t) − z(0), about.
    """

    def __init__(
        self,
        evolution: Evolution,
        stretches: Iterable[Stretch],
        initial: Array,
        shortest: float,
        rtol: float,
    ) -> None:
        comm, basis, self.size = evolution.comm, np.zeros((0, len(initial))), 0.0
        edges, blocks, weights = [np.zeros(1)], [], []
        for stretch in stretches:
            own, values, vectors = _tabulated(evolution, stretch, initial, _FINEST * shortest)
            weights.append(
                np.repeat(np.minimum(np.diff(own) / shortest, 1), panels.POINTS)[:, None]
            )
            root = comm.bcast(np.linalg.qr(weights[-1] * values, mode="r")) / math.sqrt(len(values))
            rest = root @ vectors
            self.size = max(self.size, float(global_norms(comm, rest).max()))
            _, sizes, new = thin_svd(
                without_components(rest, basis, np.asarray, comm), np.asarray, comm
            )
            new = without_components(new[sizes > rtol * self.size], basis, np.asarray, comm)
            basis = np.vstack([basis, new])
            edges.append(stretch.piece.start + own[1:])
            blocks.append(values @ comm.allreduce(vectors @ basis.T))
        values = np.vstack([np.pad(x, [(0, 0), (0, len(basis) - x.shape[1])]) for x in blocks])
        values[0], values[panels.POINTS :: panels.POINTS] = (
            0,
            values[panels.POINTS - 1 : -1 : panels.POINTS],
        )
        turn = comm.bcast(np.linalg.svd(np.vstack(weights) * values, full_matrices=False)[2])
        self.edges, self.values, self.basis = np.concatenate(edges), values @ turn.T, turn @ basis


class StateLoad:
    """The `VaryingLoad` L(t) − L(0). Creating it and all its methods are collective.

    Args:
        starts: The times at which an input may jump or bend, from t = 0.
        times: The positive times of the readings.
        stretches: The solution up to the last of those.
    """

    def __init__(
        self,
        given: EquationAt,
        evolution: Evolution,
        stretches: Iterable[Stretch],
        starts: Array,
        times: Array,
        rtol: float,
    ) -> None:
        self._given, self._starts, self._comm = given, starts, evolution.comm
        self._shortest = self.shortest_lag(times)
        self._history = history = ReducedHistory(
            evolution, stretches, given.initial_state, self._shortest, _BASIS * rtol
        )
        # Each A_k and E_k is a difference of two loads, so its vector gets about the size of z.
        self._scales = np.array([1.0, 1 / self._shortest]) * history.size
        rates = panels.derivatives(history.edges, history.values)
        self._kinds = [kind for kind, has in enumerate(given.equation.load_has) if has]
        self._table = np.hstack([(history.values, rates)[k] / self._scales[k] for k in self._kinds])
        room = SolverOptions().budget(self._comm).optional_factors
        self._most_kept = room / (_BYTES_PER_NODE * given.equation.space.size)
        self._kept: dict[tuple[int, int], Matrix] = {}

    def shortest_lag(self, times: Array) -> float:
        """The least time from a change of the inputs to a reading."""
        before = np.searchsorted(self._starts, times - resolution(times)) - 1
        return float((times - self._starts[before]).min())

    def factors(
        self, adjoint: Evolution, window: Window, span: Array, times: list[Array], rtol: float
    ) -> Iterator[tuple[int, Factors]]:
        """What a window of ψ, whose `span` is its start and length, adds at each place."""
        if not len(self._history.basis):
            return
        for place, convolved in enumerate(self._convolved(window, span[0], span[1], times)):
            basis = window.bases[place]
            for kind, weights in zip(
                self._kinds, np.split(convolved, len(self._kinds), 2), strict=True
            ):
                if weights.any():
                    yield place, self._contracted(adjoint, weights, basis, kind, rtol)

    def _convolved(
        self, window: Window, start: float, length: float, times: list[Array]
    ) -> list[Array]:
        """For each place, ∫ ψ_j(t − s) c_k(s) ds, of the shape (readings, j, k)."""
        lags = _graded(length * window.reach, max(start, _FINEST * self._shortest))
        # The slope of the integral of ψ keeps the weight of the modes that no panel resolves.
        integrals = length * window.coefficients(panels.nodes_of(lags) / length, integrals=1)
        table, edges = panels.derivatives(lags, integrals), self._history.edges
        found = [
            np.zeros((len(own), len(basis), self._table.shape[1]))
            for own, basis in zip(times, window.bases, strict=True)
        ]
        everyones = np.unique(np.concatenate(times))
        for time in everyones[everyones > start]:
            end = min(time - start, lags[-1])
            cuts = np.union1d(np.minimum(lags, end), np.clip(time - edges - start, 0, end))
            halves = np.diff(cuts)[:, None] / 2
            points = (cuts[:-1, None] + halves * (1 + _POINTS)).ravel()
            values = panels.interpolation(edges - time, -start - points) @ self._table
            moments = panels.interpolation(lags, points).T @ (
                (halves * _WEIGHTS).reshape(-1, 1) * values
            )
            for own, sums, psi in zip(times, found, table, strict=True):
                if (is_read := own == time).any():
                    sums[is_read] = psi[:, : sums.shape[1]].T @ moments
        return found

    def _contracted(
        self, adjoint: Evolution, weights: Array, basis: Array, kind: int, rtol: float
    ) -> Factors:
        """The readings Σ weights[:, j, k] L_kᵀ basis[j], without the pairs that do not count."""
        readings, *shape = weights.shape
        sizes = np.linalg.norm(weights, axis=(1, 2), keepdims=True)
        balanced = weights / np.maximum(sizes, 1e-3 * sizes.max())
        turn = self._comm.bcast(
            np.linalg.svd(np.linalg.qr(balanced.mT.reshape(-1, shape[0]), mode="r"))[2]
        )
        counts = self._comm.bcast(np.linalg.norm(turn @ balanced, axis=0) > rtol / 10)
        weights, mixing = compressed((turn @ weights).reshape(readings, 1, -1), rtol / 10, adjoint)
        mixing = mixing.reshape(len(mixing), *counts.shape)
        vectors = adjoint.extended(turn[: np.flatnonzero(counts.any(axis=1))[-1] + 1] @ basis)
        rows = np.zeros((len(mixing), len(self._given.equation.fields.root_volumes)))
        for index in np.flatnonzero(counts.any(axis=0)).tolist():
            used = np.flatnonzero(counts[:, index])[-1] + 1
            rows += mixing[:, :used, index] @ (self._transposed(kind, index) @ vectors[:used])
        return weights, rows

    def _transposed(self, kind: int, index: int) -> Matrix:
        """That of A_k (the kind 0) or of E_k (the kind 1), times its scale."""
        if (found := self._kept.get((kind, index))) is None:
            point = np.array([self._given.initial_state, 0 * self._given.initial_state])
            point[kind] += self._scales[kind] * self._history.basis[index]
            load = self._given.matrices(0.0, *point).load
            assert load is not None
            found = (load + self._less_first).transposed()
            if len(self._kept) < self._most_kept:
                self._kept[kind, index] = found
        return found

    @cached_property
    def _less_first(self) -> Matrix:
        """−L(0)."""
        start = self._given.initial_state
        load = self._given.matrices(0.0, start, 0 * start).load
        assert load is not None
        return load.scaled(np.full(len(start), -1.0))


def _graded(length: float, finest: float) -> Array:
    """The edges of panels from 0 to a length, which halve toward 0 until they are `finest` long."""
    halvings = max(math.ceil(math.log2(length / finest)), 0)
    return length * np.union1d(0.5 ** np.arange(halvings + 1), np.linspace(0, 1, _EVEN_PANELS + 1))


def _tabulated(
    evolution: Evolution, stretch: Stretch, initial: Array, finest: float
) -> tuple[Array, Array, Array]:
    """Panels in the time of a window's piece, and z − z(0) there in terms of some vectors."""
    window, piece = stretch.window, stretch.piece
    finest = max(finest, stretch.start, resolution(piece.start))
    edges = _graded(stretch.length * window.reach, finest)
    nodes, basis = panels.nodes_of(edges), window.bases[0]
    values = [
        window.coefficients(np.minimum(nodes / stretch.length, 1))[0, :, : len(basis)],
        -np.ones((len(nodes), 1)),
    ]
    vectors = [evolution.extended(basis), initial[None]]
    if piece.walls is not None:
        shares = (stretch.start + nodes) / (piece.end - piece.start)
        values.append(shares[:, None] ** np.arange(len(piece.walls)))
        vectors.append(piece.walls[:, 0])
    return stretch.start + edges, np.hstack(values), np.vstack(vectors)
