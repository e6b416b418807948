"""Functions of time that are polynomials on panels, known by their values at Lobatto points."""

import numpy as np
from numpy.polynomial import chebyshev
from scipy import sparse

from bayes_fem.linalg.matrix import Array

POINTS = 17
"""The number of points on each panel, which include its ends."""

_LOBATTO = (1 + chebyshev.chebpts2(POINTS)) / 2
_TO_SERIES = np.linalg.inv(chebyshev.chebvander(2 * _LOBATTO - 1, POINTS - 1))
_TO_SLOPES = chebyshev.chebval(2 * _LOBATTO - 1, chebyshev.chebder(_TO_SERIES, scl=2)).T


def nodes_of(edges: Array) -> Array:
    """The Lobatto points of the panels with these edges, one panel after the other."""
    return (edges[:-1, None] + np.outer(np.diff(edges), _LOBATTO)).ravel()


def interpolation(edges: Array, times: Array) -> sparse.csr_array:
    """The matrix from values at the `nodes_of` some panels to those at the times."""
    panels = np.clip(np.searchsorted(edges, times) - 1, 0, len(edges) - 2)
    gaps = ((times - edges[panels]) / np.diff(edges)[panels])[:, None] - _LOBATTO
    signs = (-1.0) ** np.arange(POINTS) * np.r_[0.5, np.ones(POINTS - 2), 0.5]
    weights = signs / np.where(gaps == 0, 1e-100, gaps)
    weights /= weights.sum(axis=1, keepdims=True)
    columns = POINTS * panels[:, None] + np.arange(POINTS)
    entries = weights.ravel(), columns.ravel(), POINTS * np.arange(len(times) + 1)
    return sparse.csr_array(entries, (len(times), POINTS * (len(edges) - 1)))


def derivatives(edges: Array, values: Array) -> Array:
    """Those at the nodes, of functions whose values there have the shape (..., nodes, count)."""
    by_panel = values.reshape(*values.shape[:-2], len(edges) - 1, POINTS, values.shape[-1])
    changes = by_panel - by_panel[..., :1, :]
    return (_TO_SLOPES @ changes / np.diff(edges)[:, None, None]).reshape(values.shape)
