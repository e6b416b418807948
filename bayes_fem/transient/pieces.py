"""The known sources and wall values of an equation, as polynomials on pieces of time."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from bayes_fem.linalg.matrix import Array, global_norms
from bayes_fem.transient.events import resolution
from bayes_fem.transient.evolution import Piece
from bayes_fem.transient.semidiscrete import SemiDiscrete
from bayes_fem.transient.survey import Care

_DEGREE, _LEAST_PIECES = 7, 8
_NODES = chebyshev.chebpts2(_DEGREE + 1)
# A change that keeps this share of its size whenever its interval is halved is a jump.
_UNDIMINISHED = 0.8


def known_pieces(equation: SemiDiscrete, times: Array, rtol: float, care: Care) -> Iterator[Piece]:
    """Pieces from 0 to the last of some times, split until they are accurate there. Collective."""
    end, comm = float(times[-1]), equation.space.comm
    early = times[0] * 8.0 ** np.arange(math.log(end / _LEAST_PIECES / times[0], 8))
    edges = np.union1d(np.linspace(0, end, _LEAST_PIECES + 1), early)
    edges, survey = equation.with_breaks(edges, care.scrutiny), equation.survey(end, care.scrutiny)

    def sizes(values: Array) -> Array:
        return global_norms(comm, values).max(axis=0)

    # The largest sizes so far of the two inputs, and of their integrals over a piece.
    scales, doses, waiting = np.zeros(2), np.zeros(2), list(pairwise(edges.tolist()))[::-1]
    for start, stop in waiting:
        scales = np.maximum(scales, sizes(equation.known((start + stop) / 2)[None]) / 100)
    while waiting:
        start, stop = waiting.pop()
        length, slab = stop - start, survey.slab(start, stop, _DEGREE)
        # The ends are sampled just inside the piece, so that an input may jump there.
        blur = min(2 * resolution(stop) / length, 0.25)
        nodes = 0.5 + (0.5 - max(blur, 1e-12)) * _NODES
        values = np.array([equation.known(start + length * node, slab) for node in nodes])
        powers = np.linalg.inv(polynomial.polyvander(nodes, _DEGREE))
        last_terms = np.linalg.inv(chebyshev.chebvander(_NODES, _DEGREE))[-2:]
        own, errors = sizes(values[1:-1]), sizes(np.tensordot(last_terms, values, 1))
        scales, doses = np.maximum(scales, own), np.maximum(doses, length * own)
        # An error over a short time, long before the next reading, hardly changes that reading.
        share = min(length / (times[np.searchsorted(times, start, "right")] - start), 1)
        # No fit can be closer than the rounding of the times allows.
        is_close = share * errors <= rtol * scales + blur * sizes(values - values[0])
        if slab is not None:
            # The error of a projection has no mean and no slope, so it matters less still.
            is_close |= share**2 * length * errors <= care.crowded_rtol * doses
        if is_close.all() or blur == 0.25 or length < 1e-15 * times[0]:
            loads, walls = np.tensordot(powers, values, 1).transpose(1, 0, 2)[:, :, None]
            yield Piece(start, stop, loads, walls if scales[1] else None)
            continue
        middle = float(start + stop) / 2
        if slab is None:
            row = int(np.argmin(is_close))
            middle = _jump(equation, start + length * nodes, values[:, row], row) or middle
        waiting += [(middle, stop), (start, middle)]


def _jump(equation: SemiDiscrete, times: Array, values: Array, row: int) -> float | None:
    """The time of a jump in one row of `known` between some samples, if their largest change is."""
    comm = equation.space.comm
    changes = global_norms(comm, np.diff(values, axis=0))
    first = int(changes.argmax())
    times, values, change = times[first : first + 2], values[first : first + 2], changes[first]
    width = times[1] - times[0]
    while times[1] - times[0] > max(resolution(times[1]) / 4, 1e-15 * width):
        times = np.insert(times, 1, times.mean())
        values = np.insert(values, 1, equation.known(times[1])[row], axis=0)
        changes = global_norms(comm, np.diff(values, axis=0))
        if changes[first := int(changes.argmax())] < _UNDIMINISHED * change:
            return None
        times, values, change = times[first : first + 2], values[first : first + 2], changes[first]
    return float(times[1])
