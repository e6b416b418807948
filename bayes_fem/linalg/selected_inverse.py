"""The entries of a sparse inverse on the matrix's own pattern, by Takahashi's recurrence.

Fronts are eliminated from the leaves to the root, and the inverse on each front then follows from
that on its border. This costs about three factorisations, all in dense BLAS. MUMPS gives the same
entries by sparse solves, and takes ten times as long; CHOLMOD takes no indefinite systems.

Every rank holds the matrix and the top of the tree; the subtrees are shared out.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.linalg.direct import FACTOR_BYTES_PER_RANK, factor_bytes
from bayes_fem.linalg.dissection import Dissection, Front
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
        self._comm, self._fields = matrices[0].comm, fields
        whole = [sparse.vstack(self._comm.allgather(each.rows()), "csr") for each in matrices]
        pattern = sum(
            sparse.csr_array((np.ones(m.nnz), m.indices, m.indptr), m.shape) for m in whole
        )
        self._tree = Dissection(pattern + pattern.T, min(_LEAF_UNKNOWNS // fields, 64))
        self._values = np.stack([self._tree.entries_of(each) for each in whole], axis=1)

        nodes, ranks = matrices[0].size, self._comm.size
        # Factors that would not fit are dropped on the way up, and made again on the way down.
        self._keep = factor_bytes(nodes, fields, dimension) < FACTOR_BYTES_PER_RANK * ranks
        parts = ranks if self._keep else max(ranks, _SUBTREES_WHEN_LARGE)
        shares: list[list[Front]] = [[] for _ in range(ranks)]
        self._subtrees = self._tree.subtrees(1.1 * nodes / parts)
        for front in sorted(self._subtrees, key=lambda front: -front.descendants):
            min(shares, key=lambda share: sum(each.descendants for each in share)).append(front)
        self._mine = shares[self._comm.rank]

    @staticmethod
    def fits(nodes: int, fields: float, dimension: int) -> bool:
        """In 3D the top fronts, which cannot be dropped, are most of the factors."""
        room = 6 if dimension < 3 else 0.5
        return factor_bytes(nodes, fields, dimension) < room * FACTOR_BYTES_PER_RANK

    def __call__(self, smalls: NDArray, fields: Sequence[int]) -> list[sparse.csr_array]:
        """Some fields' own blocks of the inverse, on the pattern, and whole on every rank."""
        comm, sweep = self._comm, _Sweep(self._values, smalls, list(fields))
        mine = {
            self._subtrees.index(front): sweep.eliminate(front, keep=self._keep)
            for front in self._mine
        }
        for share in comm.allgather(mine):
            sweep.finished |= {self._subtrees[index]: update for index, update in share.items()}
        for root in self._tree.roots:
            sweep.eliminate(root, keep=True)
        sweep.finished = dict.fromkeys(self._subtrees)
        for root in self._tree.roots:
            sweep.invert(root, np.zeros((0, 0)))
        borders, sweep.finished = sweep.finished, {}
        if comm.rank > 0:
            sweep.selected[:] = 0
        for front in self._mine:
            if not self._keep:
                sweep.eliminate(front, keep=True)
            sweep.invert(front, borders.pop(front))

        return [self._tree.matrix_of(values) for values in comm.allreduce(sweep.selected).T]


class _Sweep:
    """One matrix on its way up and down the tree. Both ways stop at the `finished` fronts."""

    def __init__(self, values: Array, smalls: NDArray, wanted: list[int]) -> None:
        self._values, self._wanted, self._fields = values, wanted, smalls.shape[1]
        self._smalls = smalls.reshape(len(smalls), -1)
        self._factors: dict[Front, tuple[NDArray, NDArray]] = {}
        self.finished: dict[Front, Any] = {}
        self.selected = np.zeros((len(values), len(wanted)), smalls.dtype)

    def eliminate(self, front: Front, keep: bool) -> NDArray:
        """The Schur complement that the subtree leaves on its border."""
        if (known := self.finished.get(front)) is not None:
            return known
        m, size = self._fields, front.size
        updates = [(self.eliminate(child, keep), places) for child, places in front.children]
        blocks = np.zeros((size, m, size, m), self._smalls.dtype)
        entries = (self._values[front.entries] @ self._smalls).reshape(-1, m, m)
        blocks[front.columns, :, front.rows] = entries.mT
        blocks[front.rows, :, front.columns] = entries
        while updates:
            update, places = updates.pop()
            # Two moves along one axis each are far quicker than one along both.
            widened = np.zeros((len(update), size, m), update.dtype)
            _by_node(widened)[:, places] = _by_node(update.reshape(len(update), len(places), m))
            blocks[places] += widened.reshape(len(places), m, size, m)
        dense, p = blocks.reshape(size * m, size * m), front.pivots * m
        inverse = np.linalg.inv(dense[:p, :p])
        multipliers = inverse @ dense[:p, p:]
        if keep:
            self._factors[front] = inverse, multipliers
        update = dense[p:, :p] @ multipliers
        return np.subtract(dense[p:, p:], update, out=update)

    def invert(self, front: Front, on_border: NDArray) -> None:
        if front in self.finished:
            self.finished[front] = on_border
            return
        m, size = self._fields, front.size
        (inverse, multipliers), p = self._factors.pop(front), front.pivots * m
        dense = np.empty((size * m, size * m), inverse.dtype)
        across = multipliers @ on_border
        dense[:p, :p] = inverse + across @ multipliers.T
        np.negative(across, out=dense[:p, p:])
        blocks = dense.reshape(size, m, size, m)
        rows, columns = front.rows[:, None], front.columns[:, None]
        self.selected[front.entries] = blocks[rows, self._wanted, columns, self._wanted]
        if front.children:
            dense[p:, :p], dense[p:, p:] = dense[:p, p:].T, on_border
        for child, places in front.children:
            part = blocks.take(places, axis=0).take(places, axis=2)
            self.invert(child, part.reshape(len(places) * m, len(places) * m))


def _by_node(array: NDArray) -> NDArray:
    """View the last axis, the fields of a node, as one item."""
    return array.view(np.dtype((np.void, array.shape[-1] * array.itemsize)))[..., 0]
