"""The averages of the state over many sets of cells or facets, from one compiled form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.facets import SideFinder, Sides
from bayes_fem.fem.point_expressions import OfState, linear_expression
from bayes_fem.fem.tags import Entities
from bayes_fem.fem.unchanged import require_unchanged
from bayes_fem.model.sparse_observation import SparseObservation


class Averages(SparseObservation):
    """The mean of a linear expression of the state over each of some sets. Collective.

    Args:
        sets: For each average, this rank's own cells, or its local facets with ghosts.
    """

    space: Any

    def __init__(
        self, space: Any, sets: Sequence[Entities], are_facets: bool, expression: OfState | None
    ) -> None:
        self._sets, self._are_facets, mesh = sets, are_facets, space.mesh
        self._expression = linear_expression(space.V, expression)
        self._seen = space.fingerprint(self._expression)
        if self._expression.ufl_shape:
            raise InputError(
                "an average is one number: give a scalar `expression`, such as lambda z: z[0]"
            )
        if are_facets:
            sides = list(map(SideFinder(mesh), sets))
        else:
            sides = [Sides(each, np.zeros(len(each), np.intp), np.ones(len(each))) for each in sets]
        rows = np.repeat(np.arange(len(sets)), [len(each.cells) for each in sides])
        cells, indices, shares = (
            np.concatenate([vars(x)[name] for x in sides]) for name in vars(sides[0])
        )
        # A test function that is constant in each cell keeps the cells' integrals apart.
        cellwise = fem.functionspace(mesh, ("DG", 0))
        w, numbers = ufl.TestFunction(cellwise), cellwise.dofmap.list[:, 0]
        z = ufl.replace(self._expression, {ufl.TestFunction(space.V): ufl.TrialFunction(space.V)})
        terms, sizes = sparse.csr_array((len(sets), space.whole.size)), np.zeros(len(sets))
        for index in range(mesh.ufl_cell().num_facets if are_facets else 1):
            own = indices == index
            used = np.unique(cells[own])
            listed = np.column_stack([used, np.full(len(used), index)]) if are_facets else used
            data = [(1, listed.ravel().astype(np.int32))]
            measure = ufl.Measure("ds" if are_facets else "dx", mesh, 1, subdomain_data=data)
            integrals = forms.rectangular_matrix(z * w * measure, space.comm).rows()
            entries = shares[own], (rows[own], numbers[cells[own]])
            choice = sparse.csr_array(entries, (len(sets), integrals.shape[0]))
            measures = fem.assemble_vector(forms.compiled(w * measure, space.comm)).array
            terms, sizes = terms + choice @ integrals, sizes + choice @ measures[: choice.shape[1]]
        super().__init__(
            space, (sparse.diags_array(1 / space.comm.allreduce(sizes)) @ terms).tocsr()
        )

    def carried(self, carrier: Any) -> "Averages":
        """The same readings on a finer mesh."""
        require_unchanged(self.space.fingerprint(self._expression), self._seen)
        children = carrier.refinement.facets if self._are_facets else carrier.refinement.cells
        sets = list(map(children, self._sets))
        return Averages(carrier(self.space), sets, self._are_facets, carrier(self._expression))
