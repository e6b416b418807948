"""What readings at any times see of u, from one adjoint solution for each of their places.

Let ψ solve the adjoint equation from the dual vector γ of a place. With the state d = T u on the
Dirichlet nodes, and the load L u, the reading at the time t is

    γ·d(t) + ψ(t)·(impulse u(0) − E d(0)) + ∫ ψ(t − s)·(L u − A d − E d′)(s) ds.

So one ψ serves all times, and its Krylov spaces hold all that the place can see.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import sparse

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.transient.evolution import Evolution
from bayes_fem.transient.history import SpaceTime
from bayes_fem.transient.krylov import Window
from bayes_fem.transient.panels import interpolation, nodes_of
from bayes_fem.transient.quantities import Quantities

# A window is tabulated for interpolation, if more times are asked of it.
_MOST_DIRECT_TIMES, _EVEN_PANELS = 300, 8
# A reading that sees less than this share of the most at its place keeps that absolute accuracy.
_FAINT = 1e-3

type Factors = tuple[Array, Array]
"""Weights of shape (readings, knots, rows), and as many rows: dual vectors of u at one time."""


class VaryingLoad(Protocol):
    """A load of a steady u that changes with time. Its methods are collective."""

    def shortest_lag(self, times: Array) -> float:
        """The least time over which ψ must be accurate, for readings at some positive times."""

    def factors(
        self, adjoint: Evolution, window: Window, span: Array, times: list[Array], rtol: float
    ) -> Iterator[tuple[int, Factors]]:
        """What a window of ψ, whose `span` is its start and length, adds at each place."""


@dataclass(frozen=True)
class Inputs:
    """The transposes of the maps by which u enters. Each takes a block of the whole state space.

    Attributes:
        load: Of the sources and fluxes; like the next three, None if u has no part in it.
        wall: Of the values at the Dirichlet nodes.
        impulse: Of E z(0).
        initial: Of z(0).
        root_volumes: Those of the space of u at one time.
        quantities: Those of that space.
        history: The space of u, if u varies in time.
        varying: What is added to the load, in the tangent of a nonlinear equation.
    """

    load: Map | None
    wall: Map | None
    impulse: Map | None
    initial: Map | None
    root_volumes: Array
    quantities: Quantities
    history: SpaceTime | None
    varying: VaryingLoad | None = None


def responses(
    adjoint: Evolution, inputs: Inputs, duals: Array, times: list[Array], rtol: float
) -> list[Factors]:
    """The factors of the readings at each place. Collective.

    Args:
        adjoint: The transposed equation.
        duals: One dual vector of the whole state space for each place.
        times: Those of the readings at each place.
    """
    parts = [list(_at_once(inputs, dual, own)) for dual, own in zip(duals, times, strict=True)]
    needed = np.unique(np.concatenate(times))
    if len(needed := needed[needed > 0]):
        if inputs.history is not None and (inputs.load or inputs.wall):
            # A reading also sees the knots just before it.
            shortest = min(np.diff(inputs.history.knots).min(), needed[0])
            needed = np.union1d(needed, np.geomspace(shortest, needed[-1], 30)[:-1])
        if inputs.varying is not None:
            shortest = inputs.varying.shortest_lag(needed)
            needed = np.union1d(needed, np.geomspace(shortest, needed[-1], 30)[:-1])
        for start, length, window in adjoint.windows(adjoint.free.restrict(duals), needed, rtol):
            lags = [_lags(inputs, own) - start for own in times]
            response = _Response(window, length, lags)
            for place, own in enumerate(parts):
                own += _of_window(adjoint, inputs, response, place, rtol)
            if inputs.varying is not None:
                span = np.array([start, length])
                for place, added in inputs.varying.factors(adjoint, window, span, times, rtol):
                    parts[place].append(added)
            del window, response
    return [
        _joined(own, len(each), inputs, adjoint, rtol)
        for own, each in zip(parts, times, strict=True)
    ]


def _lags(inputs: Inputs, times: Array) -> Array:
    """The time from each knot of u to each reading, of shape (readings, knots)."""
    is_steady = inputs.history is None
    return times[:, None] - (np.zeros(1) if is_steady else inputs.history.knots)  # type: ignore[union-attr]


def _at_once(inputs: Inputs, dual: Array, times: Array) -> Iterator[Factors]:
    """What a place sees with no delay: the initial state at t = 0, and later the walls."""
    history = inputs.history
    hats = np.ones((len(times), 1)) if history is None else history.hats(times)
    for entry, is_seen in ((inputs.initial, times == 0), (inputs.wall, times > 0)):
        if entry is not None and is_seen.any():
            yield (hats * is_seen[:, None])[..., None], entry(dual[None])


class _Response:
    """ψ within one window, and zero outside it, as coefficients of the window's bases.

    Args:
        lags: For each place, the times since the window's start at which ψ will be asked for.
    """

    def __init__(self, window: Window, length: float, lags: list[Array]) -> None:
        self.window, self._length, self.lags = window, length, lags
        # Rounding makes equal lags, as evenly spaced readings have, count once.
        self._times = [np.clip(each / length, 0, window.reach).round(14) for each in lags]
        self._nodes, self._edges = np.unique(np.concatenate([t.ravel() for t in self._times])), None
        if len(self._nodes) > _MOST_DIRECT_TIMES:
            least = max(self._nodes[self._nodes > 0][0] / window.reach, 1e-9)
            early = 0.5 ** np.arange(-np.log2(least) + 1)
            self._edges = window.reach * np.union1d(early, np.linspace(0, 1, _EVEN_PANELS + 1))
            self._nodes = nodes_of(self._edges)
        self._tables: dict[int, Array] = {}
        # Places are often read at the same times, and then share the matrix that interpolates.
        self._last: tuple[Array, sparse.csr_array] | None = None

    def __call__(self, place: int, integrals: int) -> Array:
        """ψ at a place's lags, integrated so many times: of shape (readings, knots, rows)."""
        if integrals not in self._tables:
            table = self.window.coefficients(self._nodes, integrals)
            self._tables[integrals] = table * self._length**integrals
        times, table = self._times[place], self._tables[integrals][place]
        table = table[:, : len(self.window.bases[place])]
        if self._edges is None:
            values = table[np.searchsorted(self._nodes, times)]
        else:
            if self._last is None or not np.array_equal(self._last[0], times):
                self._last = times, interpolation(self._edges, times.ravel())
            values = (self._last[1] @ table).reshape(*times.shape, table.shape[1])
        lags, end = self.lags[place][..., None], self._length * self.window.reach
        if integrals == 0:
            slack = 1e-12 * end
            return values * ((lags > slack) & (lags <= end + slack))
        if integrals == 2 and (lags > end).any():
            values = values + np.maximum(lags - end, 0) * self(place, 1)
        return values


def _of_window(
    adjoint: Evolution, inputs: Inputs, response: _Response, place: int, rtol: float
) -> Iterator[Factors]:
    """What one window of ψ adds to the readings of a place."""
    basis = response.window.bases[place]

    def convolved(integrals: int) -> Array:
        """With the hat function of each knot, or for 0 with its derivative."""
        lower = response(place, integrals)
        if inputs.history is None:
            return lower
        higher, steps = response(place, integrals + 1), np.diff(inputs.history.knots)
        means = -np.diff(higher, axis=1) / steps[:, None]
        return -np.diff(means, axis=1, prepend=lower[:, :1], append=0 * lower[:, :1])

    def factors(weights: Array) -> Iterator[tuple[Array, Array]]:
        weights, mixing = compressed(weights, rtol / 10, adjoint)
        if len(mixing):
            yield weights, adjoint.extended(mixing.astype(basis.dtype) @ basis)

    if inputs.impulse is not None:
        at_start = response(place, 0)
        at_start[:, 1:] = 0
        for weights, rows in factors(at_start):
            yield weights, inputs.impulse(rows)
    if inputs.load or inputs.wall:
        for weights, rows in factors(convolved(1)):
            duals = [inputs.load(rows)] if inputs.load else []
            duals += [-inputs.wall(adjoint.operator @ rows)] if inputs.wall else []
            yield weights, np.sum(duals, axis=0)
    if inputs.wall is not None:
        for weights, rows in factors(convolved(0)):
            yield weights, -inputs.wall(adjoint.capacity @ rows)


def compressed(weights: Array, rtol: float, adjoint: Evolution) -> tuple[Array, Array]:
    """Weights on fewer orthonormal combinations of orthonormal rows, and those combinations."""
    mixing = None
    if adjoint.comm.rank == 0:
        values, turn = _principal_axes(_balanced(weights), rtol)
        mixing = turn[values > rtol]
    mixing = adjoint.comm.bcast(mixing)
    return weights @ mixing.T, mixing


def _principal_axes(rows: Array, rtol: float) -> tuple[Array, Array]:
    """The singular values above rtol, and the right singular vectors."""
    if rtol < 1e-6 * np.linalg.norm(rows) / 4:
        return np.linalg.svd(np.linalg.qr(rows, mode="r"), full_matrices=False)[1:]
    squares, axes = np.linalg.eigh(rows.T @ rows)
    return np.sqrt(np.maximum(squares[::-1], 0)), axes.T[::-1]


def _balanced(weights: Array) -> Array:
    """The weights as a matrix, once every reading has about the size 1."""
    count, knots, rows = weights.shape
    sizes = np.sqrt((weights**2).sum(axis=(1, 2), keepdims=True))
    sizes = np.maximum(sizes, _FAINT * sizes.max() + 1e-300)
    return (weights / sizes).reshape(count * knots, rows)


def _joined(
    parts: list[Factors], count: int, inputs: Inputs, adjoint: Evolution, rtol: float
) -> Factors:
    """The sum of the parts, with as few rows as it needs."""
    knots, entries = (
        1 if inputs.history is None else len(inputs.history.knots),
        len(inputs.root_volumes),
    )
    weights = np.concatenate([np.zeros((count, knots, 0)), *(part[0] for part in parts)], axis=2)
    rows = np.vstack([np.zeros((0, entries)), *(part[1] for part in parts)])
    is_on_volume = adjoint.comm.allreduce(entries) >= adjoint.free.size
    if not len(rows) or (len(parts) == 1 and is_on_volume):
        return weights, rows
    # Each quantity keeps its own relative accuracy, since the prior may make any of them matter.
    amounts = np.sqrt((weights**2).sum(axis=(0, 1))) + 1e-300
    rows = amounts[:, None] * rows / inputs.root_volumes
    sizes = np.linalg.norm(inputs.quantities.norms(rows), axis=0)
    sizes = np.where(sizes > 0, sizes, 1)[inputs.quantities.labels]
    left, values, rows = thin_svd(rows / sizes, np.asarray, adjoint.comm)
    weights, mixing = compressed(weights / amounts @ (left * values), rtol / 10, adjoint)
    return weights, (mixing @ rows) * (sizes * inputs.root_volumes)
