"""From numbers for the basis functions of some cells to the rows of a sparse observation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.integer]


def column_numbers(space: Any) -> Indices:
    """The column of each entry of `function.x.array`, or −1 if it is always zero. Collective."""
    # In a space of zones, many entries share one value.
    if (numbering := getattr(space, "numbering", None)) is not None:
        return numbering
    return space.whole.embedding.numbers(space.V.dofmap.index_map)


def summed_rows(
    rows: Indices, columns: Indices, values: Array, shape: tuple[int, int]
) -> sparse.csr_array:
    """The matrix that sums values into their places. Negative columns are left out.

    Args:
        rows: One for each row of the `columns` and the `values`, which have the same shape.
    """
    (count, width), is_kept = values.shape, columns >= 0
    entries = (values * is_kept).ravel(), (columns * is_kept).ravel(), width * np.arange(count + 1)
    pieces = sparse.csr_array(entries, (count, shape[1]))
    # A product adds up what falls into one place without sorting it first, and drops zeros.
    choice = sparse.csc_array((np.ones(count), rows, np.arange(count + 1)), (shape[0], count))
    return choice.tocsr() @ pieces
