"""The tree of dense fronts into which nested dissection breaks a sparse symmetric matrix."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

type Indices = NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class Front:
    """A separator or a leaf, whose nodes are eliminated together, and the later nodes it touches.

    Within a front its own nodes come first, then its border.
    """

    own: slice
    """In the order of elimination."""
    size: int
    entries: slice
    """The matrix entries in its own rows that no earlier front has used."""
    rows: Indices
    columns: Indices
    """The places of those entries in the front."""
    children: list[tuple["Front", Indices]]
    """Each with the places that its border has in this front."""
    descendants: int
    """The number of nodes that it and the fronts below it eliminate."""

    @property
    def pivots(self) -> int:
        return self.own.stop - self.own.start


class Dissection:
    """CHOLMOD's nested dissection of a pattern, down to leaves of about `leaf_size` nodes."""

    def __init__(self, pattern: sparse.csr_array, leaf_size: int) -> None:
        from sksparse.cholmod import nesdis

        graph = sparse.csc_array((np.ones(pattern.nnz), pattern.indices, pattern.indptr))
        tree = nesdis(graph, return_separator=True, nd_small=leaf_size, nd_camd=0)[1]
        self.order = np.argsort(tree.cmember, kind="stable")
        """The nodes in the order of elimination. A component's number is above its children's."""
        upper = sparse.triu(graph[self.order][:, self.order], format="csr")
        upper.sort_indices()
        self._rows = np.repeat(np.arange(len(self.order)), np.diff(upper.indptr))
        self._columns = upper.indices

        ends = np.bincount(tree.cmember, minlength=len(tree.cp)).cumsum()
        waiting: dict[int, list[tuple[Front, Indices]]] = {}
        for index, (start, stop) in enumerate(zip([0, *ends[:-1]], ends, strict=True)):
            entries = slice(upper.indptr[start], upper.indptr[stop])
            below = waiting.pop(index, [])
            touched = [np.arange(start, stop), upper.indices[entries], *(b for _, b in below)]
            nodes = np.unique(np.concatenate(touched))
            front = Front(
                slice(start, stop),
                len(nodes),
                entries,
                self._rows[entries] - start,
                nodes.searchsorted(upper.indices[entries]),
                [(child, nodes.searchsorted(border)) for child, border in below],
                stop - start + sum(child.descendants for child, _ in below),
            )
            waiting.setdefault(int(tree.cp[index]), []).append((front, nodes[stop - start :]))
        self.roots = [front for front, _ in waiting[-1]]

    def entries_of(self, matrix: sparse.csr_array) -> NDArray[np.float64]:
        """The values of a matrix at the entries that the fronts refer to."""
        return matrix[self.order[self._rows], self.order[self._columns]]

    def matrix_of(self, values: NDArray) -> sparse.csr_array:
        """The symmetric matrix with these values at those entries."""
        rows, columns = self.order[self._rows], self.order[self._columns]
        half = sparse.csr_array(
            (values / (1 + (rows == columns)), (rows, columns)), (len(self.order),) * 2
        )
        return sparse.csr_array(half + half.T)

    def subtrees(self, most_nodes: float) -> list[Front]:
        """The largest subtrees with at most so many nodes. Leaves count whatever their size."""
        found, pending = [], list(self.roots)
        while pending:
            front = pending.pop()
            if front.descendants <= most_nodes or not front.children:
                found.append(front)
            else:
                pending += [child for child, _ in front.children]
        return found
