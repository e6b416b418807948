"""The border of a region, and the parts of a weak form that give the fluxes through it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from numpy.typing import NDArray
from scipy import sparse

from bayes_fem.errors import InputError
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.cell_rows import column_numbers
from bayes_fem.fem.components import components
from bayes_fem.fem.facets import SideFinder
from bayes_fem.fem.form_rows import entities_of, form_rows, over
from bayes_fem.fem.refinement import cell_count, facets_of_cells
from bayes_fem.fem.submeshes import shared
from bayes_fem.fem.tags import Entities
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array


class Border:
    """The border of a region, as sides of its cells. Creating it and its methods are collective.

    On an *open* side, which has a Dirichlet condition or lies inside the mesh, the residual gives
    the flux. On any other, the boundary condition does.
    """

    def __init__(
        self, space: Any, free: Embedding, cells: Entities | None, component: int | None
    ) -> None:
        mesh, parts, d = space.mesh, components(space.V), space.dimension - 1
        if component not in (range(len(parts)) if space.shape else [None]):
            wanted = f"one of 0 to {len(parts) - 1}" if space.shape else "left out for a scalar"
            raise InputError(f"the component of a flux must be {wanted}, not {component!r}")
        self._space, self._part = space, parts[component or 0]
        self._find, facets, V = SideFinder(mesh), facets_of_cells(mesh), self._part.V
        is_inside = cell_mask(space, cells)
        counts = la.vector(mesh.topology.index_map(d), dtype=np.int32)
        counts.array[:] = np.bincount(facets[is_inside].ravel(), minlength=len(counts.array))
        self._is_border = is_inside[:, None] & (_summed(counts)[facets] == 1)
        is_free = fem.Function(space.V).x
        is_free.array[free.free] = 1
        is_free.scatter_forward()
        self._closures = np.array(V.element.basix_element.entity_closure_dofs[d])
        cell, index = np.nonzero(self._is_border)
        is_fixed = ~is_free.array[self._part.dofs[self._nodes(cell, index)]].any(axis=1)
        is_outer = np.isin(facets[cell, index], shared(mesh, d, boundary_facets(mesh)))
        self._is_open = np.zeros(facets.shape, bool)
        self._is_open[cell, index] = is_fixed | ~is_outer
        self._sizes = np.ones(facets.shape)
        if d:
            self._sizes[cell, index] = mesh.h(d, facets[cell, index]) ** d
        # A node between two open sides shares its residual out by their sizes.
        around = la.vector(V.dofmap.index_map)
        cell, index = np.nonzero(self._is_open)
        np.add.at(around.array, self._nodes(cell, index), self._sizes[cell, index, None])
        self._around = _summed(around)

    def tests(self, sets: Sequence[Entities]) -> sparse.csr_array:
        """This rank's term of the test functions, which are 1 on the open sides of each set."""
        columns, entries = column_numbers(self._space)[self._part.dofs], []
        for row, facets in enumerate(sets):
            cell, index = self._sides(facets, row)
            cell, index = (each[self._is_open[cell, index]] for each in (cell, index))
            nodes = self._nodes(cell, index)
            shares = self._sizes[cell, index, None] / self._around[nodes]
            entries.append((shares.ravel(), np.full(nodes.size, row), columns[nodes].ravel()))
        values, rows, places = map(np.concatenate, zip(*entries, strict=True))
        return sparse.csr_array((values, (rows, places)), (len(sets), self._space.size))

    def natural_terms(
        self, sets: Sequence[Entities], bilinear: ufl.Form | None, sources: ufl.Form | None
    ) -> tuple[sparse.csr_array, Array]:
        """What boundary conditions give: this rank's term of the rows, and all the constants."""
        space, rows, constants = self._space, [], np.zeros(len(sets))
        one, v = fem.Constant(space.mesh, 1.0), ufl.TestFunction(space.V)
        for row, facets in enumerate(sets):
            cell, index = self._sides(facets, row)
            if bilinear is None and space.comm.allreduce((~self._is_open[cell, index]).sum()):
                raise InputError(
                    f"flux {row + 1}: some of its facets have no Dirichlet condition, so the weak "
                    "form itself states the flux there: give that term to Integrals as a form"
                )
            is_chosen = np.zeros(self._is_open.shape, bool)
            is_chosen[cell, index] = True
            a, known = (restricted(x, space, None, is_chosen) for x in (bilinear, sources))
            rows.append(a and ufl.replace(a, dict(zip(a.arguments(), (one, v), strict=True))))
            if known:
                constants[row] = -space.functional_of(known, space.interpolate(1.0))
        return form_rows(space, [each or ufl.Form([]) for each in rows]), constants

    def _sides(self, facets: Entities, row: int) -> tuple[Entities, Entities]:
        sides = self._find(facets)
        is_own = self._is_border[sides.cells, sides.indices]
        found, wanted = self._space.comm.allreduce(np.array([is_own.sum(), sides.shares.sum()]))
        if found < wanted:
            raise InputError(
                f"flux {row + 1}: some of its facets are not on the border of the domain, or of "
                "the cells `out_of`, which say in which direction a flux inside the mesh counts"
            )
        return sides.cells[is_own], sides.indices[is_own]  # type: ignore[return-value]

    def _nodes(self, cells: Any, indices: Any) -> Entities:
        return self._part.V.dofmap.list[cells[:, None], self._closures[indices]]


def cell_mask(space: Any, cells: Entities | None) -> NDArray[np.bool_]:
    """Whether each owned cell is among some cells; None stands for all."""
    owned = np.arange(cell_count(space.mesh))
    return np.isin(owned, owned if cells is None else cells)


def _summed(vector: la.Vector) -> Array:
    vector.scatter_reverse(la.InsertMode.add)
    vector.scatter_forward()
    return vector.array.copy()


def restricted(form: ufl.Form | None, space: Any, cells: Any, sides: Any) -> ufl.Form | None:
    """The integrals of a form over some owned cells and some sides of them, given as masks."""
    mesh, kept = space.mesh, []
    for integral in form.integrals() if isinstance(form, ufl.Form) else ():
        kind, own = integral.integral_type(), entities_of(integral, mesh)
        if kind == "cell" and cells is not None:
            own = np.arange(len(cells)) if own is None else own
            kept.append(over(integral, own[cells[own]]))
        elif kind == "exterior_facet":
            if own is None:
                outer = SideFinder(mesh)(shared(mesh, space.dimension - 1, boundary_facets(mesh)))
                own = np.column_stack([outer.cells, outer.indices])
            own = own.reshape(-1, 2)
            kept.append(over(integral, own[sides[own[:, 0], own[:, 1]]]))
        elif kind != "cell":
            raise InputError("fluxes need an equation with integrals over cells and walls only")
    kept = [each for each in kept if space.comm.allreduce(len(each.subdomain_data()[0][1]))]
    # DOLFINx takes one list for each kind of integral, in which each must have a number of its own.
    lists: dict[str, list[Any]] = {}
    for number, each in enumerate(kept):
        lists.setdefault(each.integral_type(), []).append((number, each.subdomain_data()[0][1]))
    numbered = [
        each.reconstruct(subdomain_id=number, subdomain_data=lists[each.integral_type()])
        for number, each in enumerate(kept)
    ]
    return ufl.Form(numbered) if numbered else None
