"""The sparsity pattern of a Jacobian, on which a matrix is just the array of its entries."""

import numpy as np
from dolfinx import fem, la
from scipy import sparse

from bayes_fem.fem import forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.matrix import Array, Matrix


class Pattern:
    """All pairs of nodes that share a cell, or that a given form couples. All is collective.

    Attributes:
        rows: This rank's rows, with columns numbered globally, and zeros for entries.
    """

    def __init__(self, space: FiniteElements, form: fem.Form | None = None) -> None:
        self._comm = space.comm
        pattern = fem.create_sparsity_pattern(forms.compiled(forms.mass_form(space.V), space.comm))
        if form is not None:
            fem.build_sparsity_pattern(pattern, form)
        pattern.finalize()
        self._whole = whole = la.matrix_csr(pattern, la.BlockMode.expanded)
        starts = whole.indptr[: whole.index_map(0).size_local + 1].astype(np.int32)
        columns = whole.index_map(1).local_to_global(whole.indices[: starts[-1]]).astype(np.int32)
        places = np.arange(len(columns), dtype=np.int32)
        self.rows = sparse.csr_array((places, columns, starts), (len(starts) - 1, space.dofs))
        self.rows.sort_indices()
        self._order = self.rows.data if space.comm.size > 1 else None
        self.rows.data = np.broadcast_to(0.0, len(columns))

    def assemble(self, form: fem.Form) -> Array:
        """The entries of a compiled bilinear form that couples no other nodes."""
        whole = self._whole
        whole.set_value(0.0)
        fem.assemble_matrix(whole, form)
        if self._order is None:
            return whole.data.copy()
        whole.scatter_reverse()
        return whole.data[self._order]

    def matrix(self, entries: Array) -> Matrix:
        """The matrix with these entries."""
        rows = sparse.csr_array((entries, self.rows.indices, self.rows.indptr), self.rows.shape)
        return Matrix.from_rows(rows, rows.shape[0], self._comm)
