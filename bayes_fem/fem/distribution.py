"""Sharing cells and rows of data out among the ranks, so that no rank needs all of them."""

from collections.abc import Iterator

import dolfinx
import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import Element, create_mesh_on_ranks
from bayes_fem.fem.seams import accept_seams

type Points = NDArray[np.float64]
type Indices = NDArray[np.int64]

# The cuts are quantiles of this many cells for each rank, which balances them to a few percent.
_SAMPLE_PER_RANK = 2000


def partitioned_mesh(
    comm: MPI.Comm,
    element: Element,
    cells: Indices,
    nodes: Points,
    places: Points,
) -> dolfinx.mesh.Mesh:
    """Build a mesh without ghost cells, partitioned by coordinate bisection. Collective.

    DOLFINx's graph partitioners take longer than a solve, and ParMETIS hangs on very few cells. A
    `Space` will not search this mesh for cracks; the caller must do so if there can be any.

    Args:
        comm: The ranks that share the mesh. Their arrays, joined in rank order, are the whole mesh.
        element: The coordinate element.
        cells: This rank's cells as global node indices, of shape (count, nodes per cell).
        nodes: This rank's part of the coordinates, of shape (nodes, dimension).
        places: A point in or near each of `cells`, which decides the rank that gets the cell.
    """
    destinations = None
    if comm.size > 1:
        step = 1 + comm.allreduce(len(places)) // (_SAMPLE_PER_RANK * comm.size)
        # The sample is random, since a regular one could line up with the rows of a structured
        # mesh.
        some = np.random.default_rng(0).choice(len(places), -(-len(places) // step), replace=False)
        sample = np.concatenate(comm.allgather(places[some]))
        destinations = _bisected(places, sample, comm.size)
    return accept_seams(create_mesh_on_ranks(comm, element, cells, nodes, destinations))


def _bisected(places: Points, sample: Points, parts: int) -> NDArray[np.int32]:
    """Assign each place a part, by recursive cuts that divide `sample` into equal parts."""
    numbers = np.zeros(len(places), dtype=np.int32)
    if parts > 1 and len(places) and len(sample):
        axis, lower = np.ptp(sample, axis=0).argmax(), parts // 2
        cut = np.quantile(sample[:, axis], lower / parts)
        below, sample_below = places[:, axis] <= cut, sample[:, axis] <= cut
        numbers[below] = _bisected(places[below], sample[sample_below], lower)
        numbers[~below] = lower + _bisected(places[~below], sample[~sample_below], parts - lower)
    return numbers


def share_of(count: int, comm: MPI.Comm) -> range:
    """Return this rank's contiguous share of `range(count)`. Not collective."""
    return range(count * comm.rank // comm.size, count * (comm.rank + 1) // comm.size)


def in_each_box(
    lows: Points, highs: Points, boxes: NDArray[np.float64], among: Indices | None = None
) -> Iterator[Indices]:
    """Yield, for each box, the indices of the items whose bounding boxes meet it.

    Args:
        lows: The lower corner of each item, of shape (items, dimension).
        highs: The upper corner of each item, of the same shape.
        boxes: Lower and upper corners, of shape (count, 2, dimension).
        among: The indices of the items to consider; by default all.
    """
    among = np.arange(len(lows)) if among is None else among
    low, high = boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)
    among = among[((highs[among] >= low) & (lows[among] <= high)).all(axis=1)]
    if len(boxes) == 1:
        yield among
        return
    # Ranks with close numbers have close boxes, so each half keeps about half of the items.
    for half in np.array_split(boxes, 2):
        yield from in_each_box(lows, highs, half, among)


class RowFetcher:
    """Fetches chosen rows of arrays that are split over the ranks in rank order. Collective.

    Args:
        comm: The ranks that hold the arrays.
        held: The number of rows on this rank.
        wanted: The global indices of the rows that this rank needs.
    """

    def __init__(self, comm: MPI.Comm, held: int, wanted: Indices) -> None:
        ends = np.cumsum(comm.allgather(held))
        holders = np.searchsorted(ends, wanted, side="right")
        order = np.argsort(holders, kind="stable")
        requests = np.split(wanted[order], np.bincount(holders, minlength=comm.size).cumsum()[:-1])
        self._comm, self._order, self._held = comm, order, held
        self._ends = np.cumsum(list(map(len, requests)))[:-1]
        self._asked = [rows - (ends[comm.rank] - held) for rows in comm.alltoall(requests)]

    def __call__[T: np.generic](self, held: NDArray[T]) -> NDArray[T]:
        """Return the wanted rows of the array whose part on this rank is `held`. Collective."""
        arrived = np.concatenate(self._comm.alltoall([held[rows] for rows in self._asked]))
        rows = np.empty_like(arrived)
        rows[self._order] = arrived
        return rows

    def summed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The transpose: for each held row, the sum of the values given to it. Collective."""
        arrived = self._comm.alltoall(np.split(values[self._order], self._ends))
        return np.bincount(np.concatenate(self._asked), np.concatenate(arrived), self._held) * 1.0
