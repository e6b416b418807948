"""The tree of dense fronts into which nested dissection breaks a distributed sparse matrix.

Each rank dissects its own nodes, except those with a neighbour on a lower rank. The remaining nodes
are merged between pairs of neighbouring ranks, then between groups of ranks, and a node is
eliminated as soon as all ranks that touch it have been merged. So a rank sees no more of the others
than their borders.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import sparse
from sksparse.cholmod import nesdis

from bayes_fem.linalg.matrix import Array, Matrix

type Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Entries:
    """The entries of a sparse matrix that belong to one front.

    Attributes:
        span: Their positions in the array from `Dissection.entries_of`.
        rows, columns: Their places in the front's dense matrix.
    """

    span: slice = field(default_factory=lambda: slice(0))
    rows: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    columns: Indices = field(default_factory=lambda: np.zeros(0, np.intp))


@dataclass(frozen=True, eq=False)
class Front:
    """A separator or a leaf, whose nodes are eliminated together, and the later nodes it touches.

    Its own nodes come first. The later ones follow, and are its *border*.

    Attributes:
        pivots: The number of its own nodes.
        size: The number of its nodes, with the border.
    """

    pivots: int
    size: int
    children: list[tuple["Front | int", Indices]]
    """Each child, or the rank that holds it, with the places of its border in this front."""
    entries: Entries = field(default_factory=Entries)
    """The entries of the matrix that are added in at this front."""
    descendants: float = math.inf
    """How many nodes it and the fronts below it eliminate; infinite if other ranks need it."""


class Dissection:
    """The elimination tree of a symmetric sparsity pattern. Creating it is collective.

    Args:
        pattern: This rank's rows, with columns numbered globally.
        leaf_size: Sets of up to about so many nodes are not dissected further.

    Attributes:
        root: This rank's last front.
        parent: The rank that has that front as a child; None for the root of the whole tree.
    """

    def __init__(self, pattern: sparse.csr_array, comm: MPI.Intracomm, leaf_size: int) -> None:
        self._comm, self._shape, owned = comm, pattern.shape, pattern.shape[0]
        stops = np.cumsum(comm.allgather(owned))
        self._first = first = stops[comm.rank] - owned
        rows, columns = (index.astype(np.intp) for index in pattern.tocoo().coords)
        # An entry between two ranks is left to the lower one.
        lower = columns < first
        pairs = rows[lower] * comm.size + stops.searchsorted(columns[lower], "right")
        shared, sharers = np.unique(np.unique(pairs) // comm.size, return_counts=True)
        foreign = np.unique(columns[columns >= first + owned])
        inner = np.setdiff1d(np.arange(owned), shared)
        components, parents = _components(pattern[inner][:, first + inner], leaf_size)

        border = np.concatenate([first + shared, foreign])
        order = np.concatenate([first + inner[np.argsort(components, kind="stable")], border])
        upper = sparse.triu(pattern[order[:owned] - first][:, order], format="coo")
        self._entries = order[upper.row] - first, order[upper.col]
        self.root = _local_fronts(upper, np.bincount(components, minlength=len(parents)), parents)
        self.parent: int | None = None
        # The counts of a node add up to zero once its owner and all who share it are joined.
        counts = np.concatenate([-sharers, np.ones(len(foreign))])
        touched = np.bincount(stops.searchsorted(foreign, "right"), minlength=comm.size)
        for receiver, sender in _joins(np.array(comm.allgather(touched))):
            if comm.rank == sender:
                comm.send((border, counts), receiver)
                self.parent = receiver
            elif comm.rank == receiver:
                border, counts = self._join(border, counts, sender)

    def entries_of(self, rows: sparse.csr_array) -> Array:
        """From this rank's rows of a matrix, its values in the order that the fronts refer to."""
        return rows[self._entries] if len(self._entries[0]) else np.zeros(0)

    def entries_of_diagonal(self, diagonal: Array) -> Array:
        """`entries_of` for a diagonal matrix, given by this rank's part of its diagonal."""
        rows, columns = self._entries
        return np.where(self._first + rows == columns, diagonal[rows], 0.0)

    def matrix_of(self, values: Array) -> Matrix:
        """The inverse of `entries_of`: the symmetric matrix with these values. Collective."""
        rows, columns = self._entries
        halves = values / (1 + (self._first + rows == columns))
        half = sparse.csr_array((halves, self._entries), self._shape)
        triangle = Matrix.from_rows(half, self._shape[0], self._comm)
        whole = triangle.transposed()
        whole.petsc.axpy(1.0, triangle.petsc)
        return whole

    def _join(self, border: Indices, counts: Array, sender: int) -> tuple[Indices, Array]:
        """Make a new root of this rank's and the sender's, and give its border and its counts."""
        their_border, their_counts = self._comm.recv(source=sender)
        nodes, places = np.unique(np.concatenate([border, their_border]), return_inverse=True)
        sums = np.bincount(places, np.concatenate([counts, their_counts]), len(nodes))
        order, pivots = np.argsort(sums != 0, kind="stable"), int(np.count_nonzero(sums == 0))
        ours, theirs = np.split(np.argsort(order)[places], [len(border)])
        self.root = Front(pivots, len(nodes), [(self.root, ours), (sender, theirs)])
        return nodes[order[pivots:]], sums[order[pivots:]]


def _components(pattern: sparse.csr_array, leaf_size: int) -> tuple[Indices, Indices]:
    """The component of each node, and the parent of each component, which has a higher number."""
    if pattern.shape[0] == 0:
        return np.zeros(0, np.intp), np.zeros(0, np.intp)
    graph = pattern.tocsc()
    tree = nesdis(graph, return_separator=True, nd_small=leaf_size, nd_camd=0)[1]
    return tree.cmember, tree.cp


def _local_fronts(upper: sparse.coo_array, sizes: Indices, parents: Indices) -> Front:
    """The fronts of the components, under one without pivots that holds the rank's border."""
    ends = np.concatenate([[0], sizes.cumsum(), [upper.shape[1]]]).tolist()
    spans = upper.row.searchsorted(ends).tolist()
    waiting: dict[int, list[tuple[Front, Indices]]] = {}
    for index in range(len(sizes) + 1):
        start, stop, span = ends[index], ends[index + 1], slice(spans[index], spans[index + 1])
        below = waiting.pop(index if index < len(sizes) else -1, [])
        touched = [np.arange(start, stop), upper.col[span], *(border for _, border in below)]
        nodes = np.unique(np.concatenate(touched))
        entries = Entries(span, upper.row[span] - start, nodes.searchsorted(upper.col[span]))
        children: list[tuple[Front | int, Indices]]
        children = [(child, nodes.searchsorted(border)) for child, border in below]
        if index < len(sizes):
            descendants = stop - start + sum(child.descendants for child, _ in below)
            front = Front(stop - start, len(nodes), children, entries, descendants)
            waiting.setdefault(int(parents[index]), []).append((front, nodes[stop - start :]))
    return Front(0, len(nodes), children, entries)


def _joins(touched: Indices) -> list[tuple[int, int]]:
    """Pairs of ranks that stand for their groups, those with the longest common border first."""
    if len(touched) == 1:
        return []
    from scipy.cluster.hierarchy import linkage

    # Averaged over the pairs of their ranks, borders favour small groups, and so a balanced tree.
    lengths = touched[np.triu_indices(len(touched), 1)]
    leaders, joins = list(range(len(touched))), []
    for groups in linkage(1.0 + lengths.max() - lengths, "average")[:, :2].astype(int):
        receiver, sender = sorted(leaders[group] for group in groups)
        leaders.append(receiver)
        joins.append((receiver, sender))
    return joins
