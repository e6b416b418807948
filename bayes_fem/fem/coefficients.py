"""From the forms in which users give a coefficient to a UFL expression."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, cast

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, forms, manifolds
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.tags import entry_of_each, known_tags
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array
from bayes_fem.parallel import failing_together

type Expression = ufl.core.expr.Expr
type Entities = NDArray[np.int32]
type Tag = int | str
type Scalar = FieldLike | Mapping[Tag, FieldLike]
"""A field, or one for each cell tag."""
type Entries = Sequence[FieldLike] | Sequence[Sequence[float]] | Array
type Tensor = FieldLike | Entries | Mapping[Tag, FieldLike | Entries]
"""A scalar, a vector or a matrix, as its entries or a UFL expression; perhaps by tag."""
type Cells = Tag | Sequence[Tag] | Callable[[Array], ArrayLike] | None
"""Cell tags, or a function of x that is true at the centres of the cells; None for all."""


class Coefficients:
    """Numbers become Constants and Python functions become values, so no form is compiled anew."""

    def __init__(
        self,
        V: fem.FunctionSpace,
        cell_tags: mesh.MeshTags | None,
        facet_tags: mesh.MeshTags | None,
    ) -> None:
        self.V, self.mesh, self.tags = V, V.mesh, {"cell": cell_tags, "facet": facet_tags}
        self._cell_count = V.mesh.topology.index_map(V.mesh.topology.dim).size_local

    def scalar(self, field: Scalar, name: str, above: float = -np.inf) -> Expression:
        """A number, UFL expression or function of x, or a mapping from cell tags to these."""
        if isinstance(field, Mapping):
            return self._by_tag(field, lambda each: self.scalar(each, name, above), name)
        if isinstance(field, Real):
            if not above < float(field) < np.inf:
                raise InputError(f"{name} cannot be {field}")
            return fem.Constant(self.mesh, float(field))
        if not fields.is_python_function(field):
            return fields.checked_expression(field, self.mesh, name)
        element = basix.ufl.quadrature_element(self.mesh.basix_cell(), **forms.quadrature(self.V))
        values = fem.Function(fem.functionspace(self.mesh, element))
        with failing_together(self.mesh.comm):
            values.interpolate(lambda x: self.sampled(field, x, name))
            if values.x.array.min(initial=np.inf) <= above:
                raise InputError(f"{name} falls to {values.x.array.min():.6g}")
        return values

    def sampled(self, field: Any, x: Array, name: str) -> Array:
        """The values of a user's function of x, at positions of shape (3, count)."""
        return fields.sampled(field, manifolds.user_coordinates(self.mesh, x), name)

    def diffusivity(self, field: Tensor) -> Expression:
        """A matrix, from a positive scalar or a positive definite matrix, perhaps by tag."""
        name, sizes = "the diffusivity", self._sizes()
        if isinstance(field, Mapping):
            return self._by_tag(field, self.diffusivity, name)
        if isinstance(field, ufl.core.expr.Expr) and field.ufl_shape in [(n, n) for n in sizes]:
            return self._along_mesh(field)
        if isinstance(field, Sequence | np.ndarray):
            size = len(field) if len(field) in sizes else sizes[0]
            return self._along_mesh(fem.Constant(self.mesh, positive_definite(field, size, name)))
        return self.scalar(field, name, above=0) * ufl.Identity(manifolds.axis_count(self.mesh))

    def vector(self, field: Tensor, name: str) -> Expression:
        """A vector field, given whole, by component or by cell tag, along the mesh. Collective."""
        sizes = self._sizes()
        if isinstance(field, Mapping):
            return self._by_tag(field, lambda each: self.vector(each, name), name)
        if isinstance(field, ufl.core.expr.Expr) and field.ufl_shape in [(n,) for n in sizes]:
            return self._along_mesh(field)
        if not isinstance(field, Sequence | np.ndarray) or len(field) not in sizes:
            raise InputError(f"{name} must have {sizes[0]} component(s), one for each axis")
        return self._along_mesh(
            ufl.as_vector([self.scalar(cast(FieldLike, each), name) for each in field])
        )

    def _sizes(self) -> range:
        """The numbers of components that a vector may have, with the usual one first."""
        least = 2 if manifolds.globe_of(self.mesh) else manifolds.axis_count(self.mesh)
        return range(least, self.mesh.geometry.dim + 1)

    def _along_mesh(self, tensor: Expression) -> Expression:
        """In the mesh's axes. On the globe, two components are those to the east and the north."""
        if (globe := manifolds.globe_of(self.mesh)) and tensor.ufl_shape[0] == 2:
            frame = manifolds.east_and_north(self.mesh, globe)
            return frame * tensor if len(tensor.ufl_shape) == 1 else frame * tensor * frame.T
        return forms.along_mesh(tensor, self.mesh)

    def tagged(self, kind: str, tag: object) -> Entities:
        """The local cells or facets with a tag that some rank has."""
        tags = self.tags[kind]
        if tags is None:
            raise InputError(f"{kind} tag {tag!r} is unknown: the space has no {kind} tags")
        known = known_tags(tags, self.mesh.comm)
        if tag not in known:
            raise InputError(f"the mesh has no {kind} tag {tag!r}, only {known}")
        return tags.find(tag)

    def cells(self, where: Cells) -> Entities:
        """The owned cells that have these tags, or at whose centres a function is true."""
        cells = np.arange(self._cell_count, dtype=np.int32)
        if callable(where):
            centres = mesh.compute_midpoints(self.mesh, self.mesh.topology.dim, cells)
            with failing_together(self.mesh.comm):
                cells = cells[self.sampled(where, centres.T, "the region") != 0]
        elif where is not None:
            tags = [where] if isinstance(where, int | np.integer | str) else where
            cells = np.intersect1d(cells, np.concatenate([self.tagged("cell", t) for t in tags]))
        if self.mesh.comm.allreduce(len(cells)) == 0:
            raise InputError("the region has no cells")
        return cells

    def _by_tag(
        self, table: Mapping[Any, Any], convert: Callable[[Any], Expression], name: str
    ) -> Expression:
        first, *rest = map(convert, table.values())
        cellwise = fem.functionspace(self.mesh, ("DG", 0))
        choice = fem.Function(cellwise)
        dofs = cellwise.dofmap.list[:, 0]
        choice.x.array[dofs] = entry_of_each(
            table, lambda tag: self.tagged("cell", tag), len(dofs), self.mesh.comm, name
        )
        choice.x.scatter_forward()
        if self.mesh.comm.allreduce((choice.x.array < 0).any(), op=MPI.LOR):
            raise InputError(f'{name} is not given on all cells: add their tags, or "others"')
        for index, part in enumerate(rest, 1):
            first = ufl.conditional(ufl.eq(choice, index), part, first)
        return first


def isotropic_axes(anisotropy: Array) -> Array:
    """The matrix that takes rows of coordinates to ones in which an anisotropy H has vanished."""
    squares, axes = np.linalg.eigh(anisotropy)
    return axes / np.sqrt(squares) @ axes.T


def positive_definite(values: Any, size: int, name: str) -> NDArray[np.float64]:
    """A user's matrix of shape (size, size), refused unless symmetric and positive definite."""
    try:
        matrix = real_array(values, "")
        np.linalg.cholesky(matrix)
        is_valid = matrix.shape == (size, size) and np.allclose(matrix, matrix.T, 1e-12, 0)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise InputError(f"{name} must be a symmetric, positive definite {size} × {size} matrix")
    return matrix
