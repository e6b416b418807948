"""A weighted integral of the mesh-free process, as a sum over points that suit the weight."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
from dolfinx import fem

from bayes_fem.fem.coefficients import isotropic_axes
from bayes_fem.fem.points import Indices
from bayes_fem.linalg.matrix import Array

LEAST_POINTS = {1: 256, 2: 1024, 3: 2048}
"""By dimension: so many give the sd of the mean over a plot to 1%, even if the field is rough."""
_POINTS_PER_READING = 8


@dataclass(frozen=True, eq=False)
class PointSum:
    """The functional Σ weight × value, for a `MeshFreeSpace` that holds the points.

    Attributes:
        points: Of shape (count, dimension), the same on all ranks.
        density: The number of points in a unit of volume, where the weights are large.
    """

    points: Array
    weights: Array
    density: float

    @classmethod
    def condensing(cls, V: fem.FunctionSpace, atoms: Array, sensors: Array, most: int) -> Self:
        """A rule with fewer points than a fine one, which agrees with it on quadratics. Collective.

        It is at least as dense as the nodes, and has several points for each sensor among them.

        Args:
            V: The space of the nodes.
            atoms: This rank's `IntegratedWeight.atoms`.
            sensors: Their places, of shape (count, dimension).
            most: About the most points that it may have.
        """
        comm, dim = V.mesh.comm, sensors.shape[1]
        atoms = np.vstack(comm.allgather(atoms))
        if not len(atoms):
            return cls(np.zeros((0, dim)), np.zeros(0), 1.0)
        places, terms, masses = atoms[:, :dim], atoms[:, 3], np.abs(atoms[:, 3])
        volume = masses.sum() / np.average(np.abs(atoms[:, 4]), weights=masses)
        # A made mesh is stretched like the prior, so its edges tell which points are near.
        axes = isotropic_axes(_mean_square_edge(V, dim))
        nodes = volume * abs(np.linalg.det(axes)) / dim ** (dim / 2)
        is_among = ((sensors >= places.min(axis=0)) & (sensors <= places.max(axis=0))).all(axis=1)
        count = min(max(LEAST_POINTS[dim], nodes, _POINTS_PER_READING * is_among.sum()), most)
        origin = places[0]
        places = (places - origin) @ axes
        groups = _groups(places, masses, (terms < 0).astype(np.intp), int(count) // 2**dim)
        points, shares = _gauss_points(places, masses, groups)
        weights = (np.bincount(groups, terms) * shares).ravel()
        points = origin + points.reshape(-1, dim) @ np.linalg.inv(axes)
        return cls(points, weights, len(weights) / volume)


def _mean_square_edge(V: fem.FunctionSpace, dim: int) -> Array:
    """The mean of e eᵀ over the edges e of the cells."""
    mesh = V.mesh
    count = mesh.topology.index_map(mesh.topology.dim).size_local
    corners = mesh.geometry.x[mesh.geometry.dofmaps[0][:count], :dim]
    edges = (corners - corners.mean(axis=1, keepdims=True)).reshape(-1, dim)
    scale = 2 * corners.shape[1] / (corners.shape[1] - 1)
    return scale * mesh.comm.allreduce(edges.T @ edges) / mesh.comm.allreduce(len(edges))


def _means(values: Array, masses: Array, groups: Indices) -> Array:
    """The mean of each column in each group."""
    sums = [np.bincount(groups, masses * column) for column in values.T]
    return np.column_stack(sums) / np.bincount(groups, masses)[:, None]


def _groups(places: Array, masses: Array, groups: Indices, count: int) -> Indices:
    """Halve the heaviest and widest groups of points until there are so many."""
    rows, before = np.arange(len(places)), 0
    while True:
        groups = (np.cumsum(np.bincount(groups) > 0) - 1)[groups]
        if not before < (found := int(groups.max()) + 1) < count:
            return groups
        offsets = places - _means(places, masses, groups)[groups]
        spreads = _means(offsets**2, masses, groups)
        scores = np.bincount(groups, masses) * np.sqrt(spreads.sum(axis=1))
        is_halved = scores >= max(scores.max() / 3, np.sort(scores)[-min(count - found, found)])
        is_beyond = offsets[rows, spreads.argmax(axis=1)[groups]] > 0
        groups, before = groups + found * (is_halved[groups] & is_beyond), found


def _gauss_points(places: Array, masses: Array, groups: Indices) -> tuple[Array, Array]:
    """For each group, the product of the two-point Gauss rules along its principal axes.

    The points have the shape (2^dimension, groups, dimension), and their shares add up to 1.
    """
    dim, centres = places.shape[1], _means(places, masses, groups)
    offsets = places - centres[groups]
    covariances = np.stack([_means(offsets * x[:, None], masses, groups) for x in offsets.T], 1)
    axes = np.linalg.eigh(covariances).eigenvectors
    along = np.column_stack([np.vecdot(offsets, axes[groups, :, i]) for i in range(dim)])
    squares, cubes = (_means(each, masses, groups) for each in (along**2, along**2 * along))
    middles = cubes / (2 * squares + 1e-300)
    reaches = np.sqrt(squares + middles**2)
    sides = np.array(list(product((-1, 1), repeat=dim)))[:, None]
    shares = ((1 - sides * middles / (reaches + 1e-300)) / 2).prod(axis=2)
    return centres + np.einsum("gij,sgj->sgi", axes, middles + sides * reaches), shares
