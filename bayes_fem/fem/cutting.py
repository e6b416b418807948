"""Simplices inside the cells of a mesh, which are halved, or cut where a function breaks.

A cut follows the linear function that is nearest in the mean square. It is exact along a flat
break, and along a curved one its errors have either sign and largely cancel. Nothing here
communicates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import Literal, Self

import basix
import numpy as np
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.fem.points import Indices
from bayes_fem.linalg.matrix import Array

type BreakKind = Literal["zero", "whole", "steep"]
type Mask = NDArray[np.bool_]

SIMPLICES = {1: basix.CellType.interval, 2: basix.CellType.triangle, 3: basix.CellType.tetrahedron}
# Each corner of a half is the midpoint of two corners. In this order, from Freudenthal's
# triangulation, repeated halving gives only a few shapes.
_HALVES = {
    1: "00 01, 01 11",
    2: "00 01 02, 01 11 12, 02 12 22, 01 02 12",
    3: "00 01 02 03, 01 11 12 13, 02 12 22 23, 03 13 23 33, "
    "01 02 03 13, 01 02 12 13, 02 03 13 23, 02 12 13 23",
}
# Cuts at these values of an exponent leave little variation where the exponential matters.
_STEEP_LEVELS, _STEEP_SPAN = (-24, -12, -6, -2, 2, 6, 12, 24), 8
# A function is flat, or too bent to cut along, if it is this far from linear next to its span.
# The last limit holds if it only grazes the level, as at the tip of a cone around a small plot.
_FLAT, _BENT, _BENT_IF_GRAZING = 1e-6, 0.1, 0.005
# Samples just inside the corners are on the simplex's own side of an earlier cut.
_INSET = 1e-3
_NEGLIGIBLE_SHARE = 1e-4


@dataclass(frozen=True)
class Break:
    """A function of x, of shape (3, count), that tells where another is not smooth.

    Attributes:
        kind: The other jumps or has a kink where this is "zero", or a "whole" number. With
            "steep", this is an exponent in the other.
    """

    function: Callable[[Array], Array]
    kind: BreakKind = "zero"


@dataclass(frozen=True)
class Simplices:
    """Parts of cells.

    Attributes:
        cells: The cell of each.
        corners: In the reference cell, of shape (count, dimension + 1, dimension).
        origins: For each, the index of the simplex that it was cut from.
    """

    cells: Indices
    corners: Array
    origins: Indices

    @classmethod
    def filling(cls, mesh: Mesh, cells: Indices) -> Self:
        """The fewest that fill some cells."""
        dim = mesh.topology.dim
        if mesh.ufl_cell().is_simplex:
            corners = basix.geometry(SIMPLICES[dim])[None]
        else:
            steps = np.array(list(permutations(np.eye(dim))))
            corners = np.pad(steps.cumsum(axis=1), [(0, 0), (1, 0), (0, 0)])
        return cls.of(cells.repeat(len(corners)), np.tile(corners, (len(cells), 1, 1)))

    @classmethod
    def of(cls, cells: Indices, corners: Array) -> Self:
        """Simplices that are their own origins."""
        return cls(cells, corners, np.arange(len(cells)))

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, which: Indices | Mask | slice) -> "Simplices":
        return Simplices(self.cells[which], self.corners[which], self.origins[which])

    @property
    def sizes(self) -> Array:
        """Their volumes over that of the reference simplex."""
        return np.abs(np.linalg.det(self.corners[:, 1:] - self.corners[:, :1]))

    def halved(self) -> "Simplices":
        """The 2^dimension simplices of half the size in each, one simplex after another."""
        dim = self.corners.shape[2]
        ends = np.array([[list(map(int, c)) for c in s.split()] for s in _HALVES[dim].split(",")])
        corners = (self.corners[:, ends[..., 0]] + self.corners[:, ends[..., 1]]) / 2
        return Simplices.of(self.cells.repeat(2**dim), corners.reshape(-1, dim + 1, dim))

    def at(self, points: Array) -> Array:
        """From points of the reference simplex to those of the reference cell, in each."""
        return np.column_stack([1 - points.sum(axis=1), points]) @ self.corners

    def split(self, values: Array) -> "Simplices":
        """Cut along the zero of the linear function with these values at the corners."""
        parts, rest = [], self
        while True:
            is_cut = (values.min(axis=1) < 0) & (values.max(axis=1) > 0)
            parts.append(rest[~is_cut])
            if not is_cut.any():
                break
            rest, values = rest[is_cut], values[is_cut]
            rows, low, high = np.arange(len(rest)), values.argmin(axis=1), values.argmax(axis=1)
            share = values[rows, low] / (values[rows, low] - values[rows, high])
            start, end = rest.corners[rows, low], rest.corners[rows, high]
            rest, values = rest[np.tile(rows, 2)], np.tile(values, (2, 1))
            moved = np.arange(len(rest)), np.append(low, high)
            rest.corners[moved] = np.tile(start + share[:, None] * (end - start), (2, 1))
            values[moved] = 0
        if len(parts) == 1:
            return self
        names = "cells", "corners", "origins"
        return Simplices(*(np.concatenate([getattr(p, name) for p in parts]) for name in names))


def inner_rule(shape: basix.CellType, degree: int) -> tuple[Array, Array]:
    """Quadrature points and positive weights. No point is on a facet, where a jump may lie."""
    kinds, is_simplex = basix.QuadratureType, shape in (SIMPLICES[2], SIMPLICES[3])
    kind = kinds.xiao_gimbutas if is_simplex else kinds.gauss_jacobi
    return basix.make_quadrature(shape, degree, kind)


def mapped(mesh: Mesh, cells: Indices, reference: Array) -> tuple[Array, Array]:
    """The places of points of the reference cell, and the factor on volumes at each.

    `reference` has the shape (cells, points, dimension), or (1, points, dimension) if all cells
    have the same. The places have the shape (cells, points, 3).
    """
    element = mesh.ufl_domain().ufl_coordinate_element().basix_element
    nodes, dim = mesh.geometry.x[mesh.geometry.dofmaps[0][cells]], reference.shape[2]
    origin, nodes = nodes[:, :1], nodes - nodes[:, :1]
    if element.dim == dim + 1:
        offsets, tangents = reference @ nodes[:, 1:], nodes[:, None, 1:]
    else:
        table = element.tabulate(1, reference.reshape(-1, dim))
        table = table.reshape(dim + 1, *reference.shape[:2], element.dim)
        offsets, tangents = table[0] @ nodes, np.moveaxis(table[1:] @ nodes, 0, 2)
    first, last = tangents[..., 0, :], tangents[..., -1, :]
    if dim == 3:
        factors = np.abs(np.vecdot(np.cross(first, tangents[..., 1, :]), last))
    else:
        factors = np.linalg.norm(np.cross(first, last) if dim == 2 else first, axis=-1)
    return origin + offsets, np.broadcast_to(factors, offsets.shape[:2])


def may_break(mesh: Mesh, cells: Indices, breaks: list[Break]) -> Mask:
    """Whether a break may pass through each of some cells."""
    found = np.zeros(len(cells), dtype=bool)
    if breaks:
        places = mapped(mesh, cells, _samples(mesh.basix_cell())[0][None])[0]
        for each in breaks:
            fit = _Fit(each, places, mesh.basix_cell())
            for level in fit.levels:
                found |= fit.may_reach(level)
    return found


def cut(
    mesh: Mesh, simplices: Simplices, breaks: list[Break], only_flat: bool = False
) -> tuple[Simplices, Array]:
    """Cut along each break in turn.

    Returns:
        The parts, and for each of the simplices the share of it that may be on the wrong side.
        That is given as zero once it is small enough to show the course of the breaks.
    """
    shape, sizes = SIMPLICES[mesh.topology.dim], simplices.sizes
    parts, places = Simplices.of(simplices.cells, simplices.corners), None
    doubts = np.zeros(len(simplices))
    for each in breaks:
        fit = None
        for number in range(len(_STEEP_LEVELS) if each.kind == "steep" else 1):
            if places is None:
                places, fit = mapped(mesh, parts.cells, parts.at(_samples(shape)[0]))[0], None
            fit = fit or _Fit(each, places, shape)
            level = fit.levels[number]
            doubt = fit.doubt(level)
            doubted = parts[doubt > 0]
            shares = doubted.sizes / (sizes[doubted.origins] + 1e-300)
            shares[shares < _NEGLIGIBLE_SHARE] = 0
            np.add.at(doubts, doubted.origins, shares * doubt[doubt > 0])
            if (divided := parts.split(fit.above(level, only_flat))) is not parts:
                parts, places = divided, None
    return parts, doubts


class _Fit:
    """A break's function on some cells or simplices, as a linear one and a bound on the rest."""

    def __init__(self, of: Break, places: Array, shape: basix.CellType) -> None:
        _, to_corners, to_rest = _samples(shape)
        # Moving one point by a rounding error along each axis shows the noise in the values.
        nudged = places[:, :1] * (1 + 1e-15 * np.eye(3))
        x = np.concatenate([places, nudged], axis=1)
        values = of.function(x.reshape(-1, 3).T).reshape(x.shape[:2])
        # Where the function is undefined, the formula takes another branch or is refused.
        self._is_defined = (np.abs(values) < 1e150).all(axis=1)
        values[~self._is_defined] = 0
        first, changes = values[:, :1], values - values[:, :1]
        self._corners = first + changes[:, :-3] @ to_corners
        self._low, self._high = self._corners.min(axis=1), self._corners.max(axis=1)
        self._span, self._kind = self._high - self._low, of.kind
        self._noise = np.abs(changes[:, -3:]).sum(axis=1) + 1e-15 * np.abs(values).max(axis=1)
        rest = np.abs(changes[:, :-3] @ to_rest).max(axis=1)
        self._rest = np.where(rest > 4 * self._noise, rest, 0)
        self.levels: list[Array] = [np.zeros(len(values))]
        if of.kind == "whole":
            self.levels = [np.rint((self._low + self._high) / 2)]
        elif of.kind == "steep":
            self.levels = [np.full(len(values), float(level)) for level in _STEEP_LEVELS]
            self._is_defined &= self._span + 3 * self._rest > _STEEP_SPAN

    def may_reach(self, level: Array) -> Mask:
        return self._is_defined & (self._depth(level) > self._noise - 3 * self._rest)

    def doubt(self, level: Array) -> Array:
        is_grazing = self._depth(level) < 3 * self._rest
        is_bent = self._rest > np.where(is_grazing, _BENT_IF_GRAZING, _BENT) * self._span
        has_several = (self._kind == "whole") & (self._span > 1.001)
        share = np.where(has_several, 1, self._rest / (self._rest + self._span + 1e-300))
        return share * (self.may_reach(level) & (is_bent | has_several))

    def above(self, level: Array, only_flat: bool) -> Array:
        """The linear function less the level, at the corners; zero where no cut is to be made."""
        values = self._corners - level[:, None]
        is_cut = self._is_defined & (self._rest <= (_FLAT if only_flat else 1) * self._span)
        return np.where(is_cut[:, None] & (np.abs(values) > self._noise[:, None]), values, 0)

    def _depth(self, level: Array) -> Array:
        """How far the linear function gets on both sides of the level; negative if it does not."""
        return np.minimum(self._high - level, level - self._low)


@cache
def _samples(shape: basix.CellType) -> tuple[Array, Array, Array]:
    """Points of a cell, and matrices from values there to a linear fit's corners and residuals."""
    corners = basix.geometry(shape)
    inner, weights = inner_rule(shape, 4)
    points = np.vstack([inner, corners + _INSET * (corners.mean(axis=0) - corners)])
    linear, at_corners = (np.column_stack([np.ones(len(x)), x]) for x in (points, corners))
    weighted = linear.T * np.pad(weights, (0, len(corners)))
    fit = np.linalg.solve(weighted @ linear, weighted)
    return points, (at_corners @ fit).T, (np.eye(len(points)) - linear @ fit).T
