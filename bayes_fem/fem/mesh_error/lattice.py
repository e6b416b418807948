"""The variance that elements give a stationary field on an endless lattice of equal cells.

There the discrete eigenfunctions are Bloch waves, so a small eigenproblem for each wave vector
gives the covariance within a cell, for any spectrum. That holds the waves which the mesh drops, and
those which it distorts.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import basix
import numpy as np
from scipy.special import j0

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.refinement import kuhn_simplices
from bayes_fem.linalg.matrix import Array

type Spectrum = Callable[[Array], Array]
"""The spectral density of a field, as a function of the squared wavenumber."""

# The panels of the radial rule, as shares of the way to the edge of the Brillouin zone.
_PANELS = 1e-4, 2e-3, 0.02, 0.1, 0.35, 1.0
_POINTS_PER_PANEL = 4
_REGULAR_LENGTH = 1.5
_DIRECTIONS = {1: 1, 2: 10, 3: 18}
# Integrals to infinity take the midpoint rule in log k, with these multiples of their lower limit.
_STEP = 0.2
_BEYOND = np.exp(np.arange(_STEP / 2, 24, _STEP))


class Lattice:
    """The elements of a space on the image of a grid of unit cubes under a linear map.

    A `size` scales the lattice. Only waves with a wavenumber above `least` count, since a bounded
    domain has no longer ones.

    Args:
        shape: The map, with the determinant ±1.

    Attributes:
        stretch: By how much the cells are longer than their size, beyond what regular ones are.
    """

    def __init__(self, space: FiniteElements, shape: Array) -> None:
        self._dimension = d = space.dimension
        self._degree = space.degree
        self.stretch = max(float(np.linalg.norm(shape, axis=0).max()) / _REGULAR_LENGTH, 1.0)
        directions = _directions(d)
        self._reach = math.pi / np.abs(directions @ shape).max(axis=1)
        nodes, weights = np.polynomial.legendre.leggauss(_POINTS_PER_PANEL)
        panels = np.array(list(pairwise(np.log(_PANELS))))
        halves = np.diff(panels) / 2
        shares = np.exp(panels.mean(axis=1, keepdims=True) + halves * nodes).ravel()
        self._radii = np.outer(self._reach, shares).ravel()
        self._sphere = 2 * math.pi ** (d / 2) / math.gamma(d / 2) / math.tau**d
        in_logs = np.tile((halves * weights).ravel(), len(directions))
        self._weights = self._sphere / len(directions) * in_logs * self._radii**d
        waves = self._radii[:, None] * np.repeat(directions, len(shares), axis=0)
        self._eigenvalues, self._modes = _bloch_waves(space, shape, waves @ shape)

    def covariances(self, spectrum: Spectrum, size: float, least: float) -> tuple[float, Array]:
        """The variance of the continuum field, and the elements' covariance matrix in a cell."""
        radii, weights = self._radii / size, self._weights / size**self._dimension
        counts = radii > least
        variance = (weights * counts) @ spectrum(radii**2)
        variance += self._beyond(spectrum, np.maximum(self._reach / size, least))
        densities = weights[:, None] * spectrum(self._eigenvalues / size**2)
        densities[:, 0] *= counts
        weighted = self._modes * np.sqrt(densities).ravel()
        return float(variance), (weighted @ weighted.conj().T).real

    def dropped(self, spectrum: Spectrum, size: float) -> float:
        """The variance of the waves that are too short for the mesh."""
        return self._beyond(spectrum, self._degree * self._reach / size)

    def short_wave_mean(self, values: Spectrum, size: float) -> float:
        """The mean of a function over the waves in the kinks between cells."""
        shares = _BEYOND**-3
        wavenumbers = self._degree * self._reach.mean() / size * _BEYOND
        return float(shares @ values(wavenumbers**2) / shares.sum())

    def semivariogram(self, spectrum: Spectrum, distances: Array, least: float) -> Array:
        """Half the variance of the difference of the continuum field between two points."""
        k = least * np.exp(np.arange(_STEP / 4, 36, _STEP / 2))
        phases = np.multiply.outer(distances, k)
        waves = [np.cos, j0, lambda x: np.sinc(x / math.pi)][self._dimension - 1](phases)
        # The rule cannot follow quick oscillations, whose mean is zero anyway.
        rest = 1 - waves * np.exp(-((phases / 15) ** 4))
        rest = np.where(phases < 1e-3, phases**2 / (2 * self._dimension), rest)
        return self._sphere * _STEP / 2 * rest @ (spectrum(k**2) * k**self._dimension)

    def _beyond(self, spectrum: Spectrum, starts: Array) -> float:
        """The integral of a spectrum outside a surface, given its distance in each direction."""
        k = np.outer(starts, _BEYOND)
        terms = spectrum(k**2) * k**self._dimension
        return float(self._sphere * _STEP * terms.sum(axis=1).mean())


def _directions(dimension: int) -> Array:
    """Unit vectors that cover half the sphere evenly."""
    count = _DIRECTIONS[dimension]
    shares = (np.arange(count) + 0.5) / count
    if dimension < 3:
        return np.transpose([np.sin(math.pi * shares), np.cos(math.pi * shares)][:dimension])
    turns, widths = math.pi * (3 - math.sqrt(5)) * np.arange(count), np.sqrt(1 - shares**2)
    return np.transpose([widths * np.cos(turns), widths * np.sin(turns), shares])


def _bloch_waves(space: FiniteElements, shape: Array, phases: Array) -> tuple[Array, np.ndarray]:
    """The eigenvalues, (waves, bands), and the modes in one cell, (its nodes, waves × bands).

    `phases` gives the change of each wave's phase across the unit cube, along each axis.
    """
    element, d = space.V.element.basix_element, space.dimension
    points, weights = basix.make_quadrature(element.cell_type, 2 * element.degree)
    table = element.tabulate(1, points)[..., 0]
    mass = table[0].T * weights @ table[0]
    if space.is_lumped:
        mass = np.diag(mass.sum(axis=1))
    edges = kuhn_simplices(d)[:, 1:] if space.mesh.ufl_cell().is_simplex else np.eye(d)[None]
    places = element.points @ edges
    # Nodes that differ by whole steps of the grid are one unknown.
    marks = np.round(places % 1, 8).reshape(-1, d) % 1
    unknowns = np.unique(marks, axis=0, return_inverse=True)[1].reshape(len(edges), -1)
    matrices: np.ndarray = np.zeros((2, len(phases), *[unknowns.max() + 1] * 2), complex)
    for cell, nodes, numbers in zip(edges, places, unknowns, strict=True):
        slopes = np.einsum("xi,iqn->xqn", np.linalg.inv(cell @ shape.T), table[1:])
        stiffness = (slopes.mT * weights @ slopes).sum(axis=0)
        spread = np.exp(1j * phases @ nodes.T)[:, :, None] * np.eye(matrices.shape[-1])[numbers]
        for total, own in zip(matrices, (stiffness, mass), strict=True):
            total += spread.conj().mT @ (own @ spread)
    whitening = np.linalg.inv(np.linalg.cholesky(matrices[1])).conj().mT
    eigenvalues, vectors = np.linalg.eigh(whitening.conj().mT @ matrices[0] @ whitening)
    modes = (spread @ whitening @ vectors).transpose(1, 0, 2)
    return np.maximum(eigenvalues, 1e-12), modes.reshape(len(modes), -1)
