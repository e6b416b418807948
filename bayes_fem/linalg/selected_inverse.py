"""The entries of a sparse inverse on the matrix's own pattern, by Takahashi's recurrence.

Fronts are eliminated from the leaves to the root, and the inverse on each front then follows from
that on its border. This costs about three factorisations, all in dense BLAS. MUMPS gives the same
entries by sparse solves, and takes ten times as long; CHOLMOD takes no indefinite systems.

Each rank works on its own fronts, and passes only what lies on their borders to others.

Each node carries the size of the terms that were summed into its diagonal block, from which the
rounding error follows. Where a stiffness matrix is in flux form it also carries its row sum, and
the diagonal block is formed from that, as in the algorithm of Grassmann, Taksar and Heyman.
"""

import math
from collections.abc import Sequence

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.linalg.costs import factor_bytes
from bayes_fem.linalg.dissection import Dissection, Front, Indices
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.memory import MemoryBudget

_LEAF_UNKNOWNS = 128
# If memory is short, the factors of about so many subtrees on each rank are dropped and made again.
# Those of the fronts above them are kept, and are a small share of the whole.
_SUBTREES_WHEN_LARGE = 16
_ROUNDING = np.finfo(float).eps
# True errors were up to so many times the estimate, on systems that were badly scaled on purpose.
_MARGIN = 10

type Update = tuple[NDArray, NDArray]
"""What eliminating a subtree adds on its border: to the matrix, and to what each node carries.

The latter has the shape (nodes, 2, fields, fields), for the row sum and the size.
"""


class SelectedInverses:
    """Selected inverses and determinants of symmetric systems Σ_t smalls[t] ⊗ matrices[t].

    The sparse matrices are analysed once, and each call gives the small ones, which couple the
    fields. Creating and using it is collective.

    No pivots are exchanged between fronts, so the system must stay solvable on every subset of the
    nodes. An elliptic problem does: it is the same problem on a smaller domain.

    Args:
        fields: The number of rows of each small matrix.
        dimension: That of the domain.
        budget: If the factors exceed its share for optional ones, most are dropped and made again.
    """

    def __init__(
        self, matrices: Sequence[Matrix], fields: int, dimension: int, budget: MemoryBudget
    ) -> None:
        self._comm = comm = matrices[0].comm
        rows = [each.rows() for each in matrices]
        pattern = sum(
            sparse.csr_array((np.ones(m.nnz), m.indices, m.indptr), m.shape) for m in rows
        )
        self._tree = Dissection(pattern, comm, min(_LEAF_UNKNOWNS // fields, 64))
        self._values = np.stack([self._tree.entries_of(each) for each in rows], axis=1)
        self._row_sums = None
        if any(each.rounding for each in matrices):
            sums = [self._tree.entries_of_diagonal(each.row_sums()) for each in matrices]
            self._row_sums = np.stack(sums, axis=1)
        all_fit = factor_bytes(matrices[0].size, fields, dimension) < budget.optional_factors
        self._largest_dropped = 0 if all_fit else 1.1 * pattern.shape[0] / _SUBTREES_WHEN_LARGE

    @staticmethod
    def fits(nodes: int, fields: float, dimension: int, budget: MemoryBudget) -> bool:
        """Whether a system of so many fields on so many nodes can be inverted within a budget."""
        # In 3D the top fronts are most of the factors. One rank holds each, and cannot drop it.
        room = budget.largest_factors if dimension < 3 else budget.optional_factors / 2
        return factor_bytes(nodes, fields, dimension) < room

    def __call__(self, smalls: NDArray, fields: Sequence[int]) -> tuple[list[Matrix], float]:
        """Some diagonal blocks of the inverse, on the pattern of the sparse matrices.

        Args:
            smalls: Real or complex, of shape (matrices, fields, fields).
            fields: The indices of the fields whose blocks are wanted.

        Returns:
            The real part of each block, and the estimated largest relative error on their
                diagonals.
        """
        comm, root, parent = self._comm, self._tree.root, self._tree.parent
        sweep = self._sweep_up(smalls, list(fields), self._largest_dropped)
        on_border = np.zeros((0, 0)) if parent is None else comm.recv(source=parent)
        # A stack, as recursion would keep the dense inverse of every front above the current one.
        # Another rank's front comes last among the children, and so does not wait for this rank.
        pending: list[tuple[Front | int, NDArray]] = [(root, on_border)]
        while pending:
            pending += sweep.invert(*pending.pop())
        error = comm.allreduce(max(*sweep.errors.values(), sweep.cancellation), op=MPI.MAX)
        return [self._tree.matrix_of(values) for values in sweep.selected.T], _MARGIN * error

    def log_determinant(self, smalls: NDArray) -> tuple[float, float]:
        """log |det| for these small matrices, and its estimated error. No factors are kept."""
        sweep = self._sweep_up(smalls, [], largest_dropped=math.inf)
        squares = sum(error**2 for error in sweep.errors.values())
        value, squares = self._comm.allreduce(np.array([sweep.log_determinant, squares]))
        return float(value), math.sqrt(squares)

    def _sweep_up(self, smalls: NDArray, wanted: list[int], largest_dropped: float) -> "_Sweep":
        sweep = _Sweep(self._values, self._row_sums, smalls, wanted, self._comm)
        update = sweep.eliminate(self._tree.root, largest_dropped)
        if self._tree.parent is not None:
            self._comm.send(update, self._tree.parent)
        return sweep


class _Sweep:
    """One matrix on its way up and down the tree. With no field wanted, it gives the determinant.

    Attributes:
        errors: For each front, the relative change of its pivots' inverse by rounding errors.
        cancellation: The largest relative error of a wanted diagonal entry from the way down.
    """

    def __init__(
        self,
        values: Array,
        row_sums: Array | None,
        smalls: NDArray,
        wanted: list[int],
        comm: MPI.Intracomm,
    ) -> None:
        self._values, self._row_sums, self._wanted = values, row_sums, wanted
        self._fields, self._comm = smalls.shape[1], comm
        self._smalls = smalls.reshape(len(smalls), -1)
        self._factors: dict[Front, tuple[NDArray, NDArray]] = {}
        self.selected = np.zeros((len(values), len(wanted)))
        self.errors: dict[Front, float] = {}
        self.cancellation = self.log_determinant = 0.0

    def eliminate(self, front: Front | int, largest_dropped: float) -> Update:
        """The Schur complement that the subtree leaves on its border.

        The factors of subtrees up to a size are dropped, and made again on the way down.
        """
        if isinstance(front, int):
            return self._comm.recv(source=front)
        updates = [(self.eliminate(child, largest_dropped), at) for child, at in front.children]
        blocks, carried = self._assemble(front, updates)
        m, pivots, nodes = self._fields, front.pivots, np.arange(front.pivots)
        if self._row_sums is not None:
            blocks[nodes, :, nodes] = 0
            blocks[nodes, :, nodes] = carried[:pivots, 0] - blocks[:pivots].sum(axis=2)
        dense, p, border = blocks.reshape(2 * [front.size * m]), pivots * m, front.size - pivots
        inverse, multipliers = _solve_with_pivots(dense[:p])
        own_blocks = inverse.reshape(pivots, m, pivots, m)[nodes, :, nodes]
        error = _ROUNDING * np.linalg.norm(carried[:pivots, 1] * own_blocks)
        # Rounding errors from the fronts below show as a lack of symmetry.
        error += np.linalg.norm((dense[:p, :p] - dense[:p, :p].T) * inverse)
        self.errors[front] = error if np.isfinite(error) else math.inf
        if not self._wanted:
            self.log_determinant += np.linalg.slogdet(dense[:p, :p]).logabsdet
        elif front.descendants > largest_dropped or not largest_dropped:
            self._factors[front] = inverse, multipliers
        update, passed = dense[p:, :p] @ multipliers, carried[pivots:]
        if self._row_sums is not None:
            passed[:, 0] -= (multipliers.T @ carried[:pivots, 0].reshape(p, m)).reshape(-1, m, m)
        passed[:, 1] += np.abs(np.einsum("iaib->iab", update.reshape(border, m, border, m)))
        return np.subtract(dense[p:, p:], update, out=update), passed

    def _assemble(self, front: Front, updates: list[tuple[Update, Indices]]) -> Update:
        """The front's matrix, of shape (nodes, fields, nodes, fields), and what its nodes carry."""
        m, size, entries = self._fields, front.size, front.entries
        blocks = np.zeros((size, m, size, m), self._smalls.dtype)
        couplings = (self._values[entries.span] @ self._smalls).reshape(-1, m, m)
        blocks[entries.columns, :, entries.rows] = couplings.mT
        blocks[entries.rows, :, entries.columns] = couplings
        carried = np.zeros((size, 2, m, m), blocks.dtype)
        carried[:, 1] = np.abs(np.einsum("iaib->iab", blocks))
        if self._row_sums is not None:
            is_diagonal = entries.rows == entries.columns
            sums = self._row_sums[entries.span][is_diagonal] @ self._smalls
            carried[entries.rows[is_diagonal], 0] = sums.reshape(-1, m, m)
        while updates:
            (update, passed), places = updates.pop()
            # Scattering along one axis at a time is far quicker than along both at once.
            widened = np.zeros((len(update), size, m), update.dtype)
            _by_node(widened)[:, places] = _by_node(update.reshape(len(update), len(places), m))
            blocks[places] += widened.reshape(len(places), m, size, m)
            carried[places] += passed
        return blocks, carried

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
        wanted = (m * np.arange(front.pivots)[:, None] + self._wanted).ravel()
        terms = np.abs(inverse[wanted, wanted]) + np.abs(across[wanted] * multipliers[wanted]).sum(
            1
        )
        shares = _ROUNDING * terms / (np.abs(dense[wanted, wanted]) + 1e-300)
        self.cancellation = max(self.cancellation, shares.max(initial=0))
        for field in self._wanted:
            own = dense[field:p:m, field:p:m]
            roots = np.sqrt(np.abs(own.diagonal())) + 1e-150
            skew = np.abs(own - own.T) / np.outer(roots, roots)
            # This is an error that has really occurred, so it needs no margin.
            self.cancellation = max(self.cancellation, skew.max(initial=0) / _MARGIN)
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


def _solve_with_pivots(rows: NDArray) -> list[NDArray]:
    """The inverse of the square block that these rows begin with, and that times the rest.

    Multiplying by the inverse would square the loss of digits that a precise sensor causes. The
    block is equilibrated first, or a highly conductive node would supply all the pivots.
    """
    count = len(rows)
    scales = np.abs(rows[:, :count]).max(axis=1, initial=1e-300)[:, None] ** -0.5
    right = scales * rows
    pivots, right[:, :count] = right[:, :count] * scales.T, np.diag(scales[:, 0])
    try:
        solution = scales * np.linalg.solve(pivots, right)
    except np.linalg.LinAlgError:
        # Raising here would leave the other ranks waiting, so the error estimate tells of it.
        solution = np.full(rows.shape, np.nan)
    return np.hsplit(solution, [count])


def _by_node(array: NDArray) -> NDArray:
    """View the last axis, the fields of a node, as one item."""
    return array.view(np.dtype((np.void, array.shape[-1] * array.itemsize)))[..., 0]
