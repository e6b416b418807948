"""The integrals of the basis functions along straight segments, from cell to cell.

All rays walk at once. Each leaves its cell by the facet that it meets first, and goes on in the
cell beyond. Where this rank has no such cell, or a ray circles a vertex, all ranks search for a
point a little farther on. So every part of a ray counts once, even along a facet.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI
from scipy import sparse
from scipy.special import roots_sh_legendre

from bayes_fem.fem.cell_rows import Indices, column_numbers, summed_rows
from bayes_fem.fem.points import found_by, searches
from bayes_fem.linalg.matrix import Array
from bayes_fem.measurements.cell_maps import CellMaps

# So many rays walk together, which keeps their arrays in the processor's cache.
_RAYS_AT_ONCE = 4096
_MOST_IDLE_STEPS = 40
# A search looks this share of a cell ahead, and ten times as far each time that it gains nothing.
_LOOK_AHEAD = 1e-6
# In a bent cell the integrand is no polynomial, so its rule gets this many points more.
_EXTRA_POINTS = 3
_NEWTON_STEPS, _NEWTON_TOLERANCE = 12, 1e-7


@dataclass(frozen=True)
class Traced:
    """The result of `trace`.

    Attributes:
        terms: This rank's term of the matrix, as `SparseObservation` takes it.
        left_at: For each ray, the share of its length after which it leaves the mesh, or NaN.
    """

    terms: sparse.csr_array
    left_at: Array


def trace(space: Any, starts: Array, ends: Array) -> Traced:
    """Follow segments, whose ends are the same on all ranks, through a space's mesh. Collective."""
    mesh, comm, count = space.mesh, space.comm, len(starts)
    walk, all_searches = _Walk(space, starts, ends), list(searches(mesh))
    terms = sparse.csr_array((count, space.whole.size))
    # `done` is the share of each ray that has been integrated, and `ahead` where to look for it.
    done, ahead, left_at = np.zeros(count), np.zeros(count), np.full(count, np.nan)
    while len(rays := np.flatnonzero((done < 1) & np.isnan(left_at))):
        places = np.minimum(done[rays] + ahead[rays], 1)
        points = starts[rays] + places[:, None] * (ends - starts)[rays]
        owners, cells = np.full(len(rays), comm.size), np.zeros(len(rays), np.int32)
        for search in all_searches:
            if len(missing := np.flatnonzero(owners == comm.size)):
                which, found, _ = found_by(search, mesh, points[missing])
                owners[missing[which]], cells[missing[which]] = comm.rank, found
                comm.Allreduce(MPI.IN_PLACE, owners, op=MPI.MIN)
        left_at[rays[owners == comm.size]] = done[rays[owners == comm.size]]
        mine, reached, looks = np.flatnonzero(owners == comm.rank), done.copy(), np.zeros(count)
        parts = [sparse.csr_array((0, space.whole.size))]
        for start in range(0, len(mine), _RAYS_AT_ONCE):
            some = mine[start : start + _RAYS_AT_ONCE]
            own = rays[some]
            rows, reached[own], last = walk(own, cells[some], done[own], places[some])
            parts.append(rows)
            looks[own] = _LOOK_AHEAD * walk.maps.sizes[last] / walk.lengths[own]
        added = _at_rows(sparse.vstack(parts, format="csr"), rays[mine], count)
        terms = terms + added if terms.nnz else added
        for each in (reached, looks):
            comm.Allreduce(MPI.IN_PLACE, each, op=MPI.MAX)
        is_stuck = reached - done <= 2 * ahead
        done, ahead = (
            reached,
            np.maximum(np.where(is_stuck, 10 * ahead, 0), np.maximum(looks, 1e-15)),
        )
    return Traced(terms, left_at)


def _at_rows(rows: sparse.csr_array, places: Indices, count: int) -> sparse.csr_array:
    """A matrix with `count` rows, which has these at some rising places."""
    sizes = np.zeros(count + 1, np.int64)
    sizes[places + 1] = np.diff(rows.indptr)
    return sparse.csr_array((rows.data, rows.indices, sizes.cumsum()), (count, rows.shape[1]))


class _Walk:
    """Takes rays through this rank's cells. Only creating it is collective.

    A place on a ray is a share of its length. Arrays of points have a column for each ray.
    """

    def __init__(self, space: Any, starts: Array, ends: Array) -> None:
        self.maps, self._size = CellMaps(space.mesh), space.whole.size
        d, self._element = self.maps.dimension, space.V.element.basix_element
        self._starts, self._steps = starts[:, :d].T, (ends - starts)[:, :d].T
        self.lengths = np.linalg.norm(self._steps, axis=0)
        self._columns = column_numbers(space)[space.V.dofmap.list].astype(np.int32)
        degree = self._element.degree * (1 if space.mesh.ufl_cell().is_simplex else d)
        self._rule = roots_sh_legendre(math.ceil((degree + 1) / 2))
        self._bent_rule = roots_sh_legendre(len(self._rule[0]) + _EXTRA_POINTS)

    def __call__(
        self, rays: Indices, cells: Indices, done: Array, inside: Array
    ) -> tuple[sparse.csr_array, Array, Indices]:
        """The rows of some rays from `done` on, how far each has come, and its last cell.

        Args:
            cells: For each ray, the cell that holds it at the place `inside`.
        """
        maps, reached, last = self.maps, done.copy(), cells.copy()
        starts, steps, rows = self._starts[:, rays], self._steps[:, rays], np.arange(len(rays))
        idle, limits, pieces = np.zeros(len(rays), int), np.ones(len(rays)), []
        while len(rows):
            reference, rates = maps.straight(cells, starts + done * steps, steps)
            spans, facets = maps.exits(cells, reference, rates)
            ends = np.clip(done + spans, inside, 1)
            means = self._means(reference, rates * (ends - done))
            beyond = maps.neighbours[cells, facets]
            if len(bent := np.flatnonzero(~maps.is_affine[cells])):
                lines = cells[bent], starts[:, bent], steps[:, bent]
                bounds = done[bent], inside[bent], np.clip(limits[bent], inside[bent], 1)
                found = self._through_bent(*lines, reference[:, bent], *bounds)
                ends[bent], means[bent], beyond[bent], limits[bent] = found
            pieces.append((rows, cells, means * (ends - done)[:, None]))
            idle = (idle + 1) * (ends - done < 1e-9)
            done = inside = ends
            if not (goes_on := (ends < 1) & (beyond >= 0) & (idle < _MOST_IDLE_STEPS)).all():
                reached[rows], last[rows] = ends, cells
                rows, beyond, done = rows[goes_on], beyond[goes_on], done[goes_on]
                idle, limits = idle[goes_on], limits[goes_on]
                starts, steps, inside = starts[:, goes_on], steps[:, goes_on], done
            cells = beyond
        rows, cells, values = map(np.concatenate, zip(*pieces, strict=True))
        values *= self.lengths[rays][rows, None]
        columns = self._columns.take(cells, axis=0)
        return summed_rows(rows, columns, values, (len(rays), self._size)), reached, last

    def _means(self, reference: Array, change: Array) -> Array:
        """The mean of each basis function along straight lines in the reference cell."""
        nodes, weights = self._rule
        return sum(
            w * self._basis(reference + x * change) for x, w in zip(nodes, weights, strict=True)
        )

    def _basis(self, reference: Array) -> Array:
        return self._element.tabulate(0, np.ascontiguousarray(reference.T))[0, :, :, 0]

    def _through_bent(
        self,
        cells: Indices,
        starts: Array,
        steps: Array,
        guesses: Array,
        done: Array,
        inside: Array,
        limits: Array,
    ) -> tuple[Array, Array, Indices, Array]:
        """One step in cells that are not affine, which ends between `inside` and the `limits`.

        Returns:
            Its end, the means of the basis functions, the next cell and the next limit. If a ray
            has left its cell unnoticed, it stays where it was, and its next step is half as long.
        """
        maps, slack = self.maps, self.maps.slack[cells]
        first = self._pulled_back(cells, np.clip(guesses, 0, 1), starts + done * steps)
        ends, last, facets = done.copy(), first.copy(), np.zeros(len(cells), np.intp)
        errors, some = np.zeros(len(cells)), np.arange(len(cells))
        for _ in range(_NEWTON_STEPS):
            places = starts[:, some] + ends[some] * steps[:, some]
            reference, rates = maps.corrected(cells[some], last[:, some], places, steps[:, some])
            spans, facets[some] = maps.exits(cells[some], reference, rates)
            moved = np.clip(ends[some] + spans, inside[some], limits[some])
            reference = np.clip(reference + rates * (moved - ends[some]), -0.5, 1.5)
            errors[some] = np.abs(reference - last[:, some]).max(axis=0)
            ends[some], last[:, some] = moved, reference
            if not len(some := some[errors[some] > _NEWTON_TOLERANCE]):
                break
        means, is_sound = np.zeros((len(cells), self._element.dim)), errors <= _NEWTON_TOLERANCE
        for node, weight in zip(*self._bent_rule, strict=True):
            places = starts + (done + node * (ends - done)) * steps
            reference = self._pulled_back(cells, first + node * (last - first), places)
            is_sound &= maps.depths(reference).min(axis=0) > -100 * slack - _NEWTON_TOLERANCE
            means += weight * self._basis(reference)
        # The search has found the ray in this cell, so it gets at least that far.
        is_sound |= ends <= inside
        is_through = is_sound & (ends < limits)
        beyond = np.where(is_through, maps.neighbours[cells, facets], cells)
        limits = np.where(is_sound, 1.0, (done + ends) / 2)
        return np.where(is_sound, ends, done), means, beyond, limits

    def _pulled_back(self, cells: Indices, reference: Array, places: Array) -> Array:
        """The reference coordinates of places in their cells, from a guess that is overwritten."""
        some = np.arange(len(cells))
        for _ in range(_NEWTON_STEPS):
            own, guess = places[:, some], reference[:, some]
            reference[:, some] = np.clip(
                self.maps.corrected(cells[some], guess, own, own)[0], -0.5, 1.5
            )
            if not len(
                some := some[np.abs(reference[:, some] - guess).max(axis=0) > _NEWTON_TOLERANCE]
            ):
                break
        return reference
