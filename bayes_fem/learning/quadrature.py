"""Rules of integration for a density that is known up to a factor."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg import eigh_tridiagonal

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.matrix import Array

DEPTH = 16.0
"""A log density is followed this far below its maximum."""
_MOST_ZOOMS = 20


def fine_rule(
    log_density: Callable[[Array], Array], low: Array, high: Array, count: int
) -> tuple[Array, Array]:
    """Midpoints that cover the bulk of each of several densities, and the logs of their masses.

    `log_density` takes places with one more axis, the last, than the limits have.
    """
    fractions, index = (np.arange(count) + 0.5) / count, np.arange(count)
    for _ in range(_MOST_ZOOMS):
        cell = (high - low) / count
        places = low[..., None] + (high - low)[..., None] * fractions
        logs = log_density(places)
        inside = logs >= logs.max(axis=-1, keepdims=True) - DEPTH
        first = np.maximum(np.where(inside, index, count).min(axis=-1) - 1, 0)
        last = np.minimum(np.where(inside, index, -1).max(axis=-1) + 2, count)
        if (last - first > 0.7 * count).all():
            with np.errstate(divide="ignore"):
                return places, logs + np.log(cell)[..., None]
        low, high = low + first * cell, low + last * cell
    raise ConvergenceError("a hyperprior is too narrow to integrate over: give a number instead")


def gauss_rule(places: Array, masses: Array, count: int) -> tuple[Array, Array]:
    """At most `count` nodes, and weights, with the first 2·count moments of the masses."""
    total = masses.sum()
    centre = masses @ places / total
    basis, diagonal = [np.sqrt(masses / total)], []
    beside: list[float] = []
    while True:
        following = (places - centre) * basis[-1]
        diagonal.append(following @ basis[-1])
        following -= np.array(basis).T @ (np.array(basis) @ following)
        size = float(np.linalg.norm(following))
        if len(basis) == count or size <= 1e-9 * np.ptp(places):
            nodes, vectors = eigh_tridiagonal(diagonal, beside)
            return centre + nodes, total * vectors[0] ** 2
        beside.append(size)
        basis.append(following / size)


def panel_rule(
    places: Array, masses: Array, shares: Array, length: float, count: int, kinks: Sequence[float]
) -> tuple[Array, Array]:
    """Gauss rules on panels of at most that length, which also end at the integrands' kinks.

    `shares` says how much of the integrals each place makes up. Panels with little of them get
    fewer nodes, and tails with next to none join their neighbours.
    """
    below = np.cumsum(shares) / shares.sum()
    low, high = places[np.searchsorted(below, [3e-4, 1 - 3e-4])]
    edges = np.linspace(low, high, max(math.ceil((high - low) / length), 1) + 1)[1:-1]
    panels = np.searchsorted(np.sort([*edges, *(x for x in kinks if low < x < high)]), places)
    rules = []
    for panel in np.unique(panels[masses > 1e-12 * masses.sum()]):
        inside = panels == panel
        is_light = shares[inside].sum() < 1e-2 * shares.sum()
        rules.append(gauss_rule(places[inside], masses[inside], count // 2 if is_light else count))
    nodes, weights = np.hstack(rules)
    return nodes, weights / weights.sum()
