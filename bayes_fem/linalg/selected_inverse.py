"""The entries of a sparse inverse on the matrix's own pattern, by Takahashi's recurrence.

Fronts are eliminated from the leaves to the root, and the inverse on each front then follows from
that on its border. This costs about three factorisations, all in dense BLAS. MUMPS gives the same
entries by sparse solves, and takes ten times as long; CHOLMOD takes no indefinite systems.

Each rank works on its own fronts, and passes only what lies on their borders to others.
"""

from collections.abc import Sequence

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.linalg.dissection import Dissection, Front
from bayes_fem.linalg.factor_costs import FACTOR_BYTES_PER_RANK, factor_bytes
from bayes_fem.linalg.matrix import Array, Matrix

_LEAF_UNKNOWNS = 128
# With so many subtrees, the factors of the fronts above them are a small share of the whole.
_SUBTREES_WHEN_LARGE = 16


class SelectedInverses:
    """For symmetric sums of small matrices ⊗ the given sparse ones.

    No pivots are exchanged between fronts, so the system must stay solvable on every subset of
    the nodes. An elliptic problem does: it is the same problem on a smaller domain.
    """

    def __init__(self, matrices: Sequence[Matrix], fields: int, dimension: int) -> None:
        self._comm = comm = matrices[0].comm
        rows = [each.rows() for each in matrices]
        pattern = sum(
            sparse.csr_array((np.ones(m.nnz), m.indices, m.indptr), m.shape) for m in rows
        )
        self._tree = Dissection(pattern, comm, min(_LEAF_UNKNOWNS // fields, 64))
        self._values = np.stack([self._tree.entries_of(each) for each in rows], axis=1)
        all_fit = (
            factor_bytes(matrices[0].size, fields, dimension) < FACTOR_BYTES_PER_RANK * comm.size
        )
        self._largest_dropped = 0 if all_fit else 1.1 * pattern.shape[0] / _SUBTREES_WHEN_LARGE

    @staticmethod
    def fits(nodes: int, fields: float, dimension: int) -> bool:
        """In 3D the top fronts, which cannot be dropped, are most of the factors."""
        room = 6 if dimension < 3 else 0.5
        return factor_bytes(nodes, fields, dimension) < room * FACTOR_BYTES_PER_RANK

    def __call__(self, smalls: NDArray, fields: Sequence[int]) -> list[Matrix]:
        """The real parts of some fields' own blocks of the inverse, on the pattern."""
        comm, root, parent = self._comm, self._tree.root, self._tree.parent
        sweep = _Sweep(self._values, smalls, list(fields), comm)
        on_border = sweep.eliminate(root, self._largest_dropped)
        if parent is not None:
            comm.send(on_border, parent)
            on_border = comm.recv(source=parent)
        # A stack, as recursion would keep the dense inverse of every front above the current one.
        # Another rank's front comes last among the children, and so does not wait for this rank.
        pending: list[tuple[Front | int, NDArray]] = [(root, on_border)]
        while pending:
            pending += sweep.invert(*pending.pop())
        return [self._tree.matrix_of(values) for values in sweep.selected.T]


class _Sweep:
    """One matrix on its way up and down the tree."""

    def __init__(
        self, values: Array, smalls: NDArray, wanted: list[int], comm: MPI.Intracomm
    ) -> None:
        self._values, self._wanted, self._fields = values, wanted, smalls.shape[1]
        self._smalls, self._comm = smalls.reshape(len(smalls), -1), comm
        self._factors: dict[Front, tuple[NDArray, NDArray]] = {}
        self.selected = np.zeros((len(values), len(wanted)))

    def eliminate(self, front: Front | int, largest_dropped: float) -> NDArray:
        """The Schur complement that the subtree leaves on its border.

        The factors of subtrees up to a size are dropped, and made again on the way down.
        """
        if isinstance(front, int):
            return self._comm.recv(source=front)
        m, size, entries = self._fields, front.size, front.entries
        updates = [(self.eliminate(child, largest_dropped), at) for child, at in front.children]
        blocks = np.zeros((size, m, size, m), self._smalls.dtype)
        couplings = (self._values[entries.span] @ self._smalls).reshape(-1, m, m)
        blocks[entries.columns, :, entries.rows] = couplings.mT
        blocks[entries.rows, :, entries.columns] = couplings
        while updates:
            update, places = updates.pop()
            # Two moves along one axis each are far quicker than one along both.
            widened = np.zeros((len(update), size, m), update.dtype)
            _by_node(widened)[:, places] = _by_node(update.reshape(len(update), len(places), m))
            blocks[places] += widened.reshape(len(places), m, size, m)
        dense, p = blocks.reshape(size * m, size * m), front.pivots * m
        inverse = np.linalg.inv(dense[:p, :p])
        multipliers = inverse @ dense[:p, p:]
        if front.descendants > largest_dropped or not largest_dropped:
            self._factors[front] = inverse, multipliers
        update = dense[p:, :p] @ multipliers
        return np.subtract(dense[p:, p:], update, out=update)

    def invert(self, front: Front | int, on_border: NDArray) -> list[tuple[Front | int, NDArray]]:
        """From the inverse on a front's border to that on the border of each child."""
        if isinstance(front, int):
            self._comm.send(on_border, front)
            return []
        if front not in self._factors:
            self.eliminate(front, largest_dropped=0)
        m, size, entries = self._fields, front.size, front.entries
        (inverse, multipliers), p = self._factors.pop(front), front.pivots * m
        dense = np.empty((size * m, size * m), inverse.dtype)
        across = multipliers @ on_border
        dense[:p, :p] = inverse + across @ multipliers.T
        np.negative(across, out=dense[:p, p:])
        if front.children or not p:
            dense[p:, :p], dense[p:, p:] = dense[:p, p:].T, on_border
        blocks = dense.reshape(size, m, size, m)
        rows, columns = entries.rows[:, None], entries.columns[:, None]
        self.selected[entries.span] = blocks[rows, self._wanted, columns, self._wanted].real
        return [
            (child, blocks.take(at, axis=0).take(at, axis=2).reshape(len(at) * m, len(at) * m))
            for child, at in front.children
        ]


def _by_node(array: NDArray) -> NDArray:
    """View the last axis, the fields of a node, as one item."""
    return array.view(np.dtype((np.void, array.shape[-1] * array.itemsize)))[..., 0]
