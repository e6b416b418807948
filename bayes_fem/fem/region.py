"""Field data on a part of the domain."""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Self

import basix
import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy import sparse

from bayes_fem.fem.coefficients import Entities
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.points import Located
from bayes_fem.fem.random_keys import point_keys
from bayes_fem.fem.sensors import PointReadings
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, Matrix

if TYPE_CHECKING:
    from bayes_fem.fem.elements import FiniteElements


class Region(PointReadings):
    """From `Space.region`. Pass `region.observing(y)` to `condition`, or the region to `simulate`.

    The misfit is an integral, and a quadrature rule that is exact for it makes it a weighted sum:
    so the region acts as a sensor at each quadrature point.
    """

    is_field = True

    def __init__(self, space: "FiniteElements", cells: Entities) -> None:
        mesh, V = space.mesh, space.V
        rule = basix.QuadratureType[
            "xiao_gimbutas" if space.dimension > 1 and mesh.ufl_cell().is_simplex else "default"
        ]
        reference, weights = basix.make_quadrature(mesh.basix_cell(), 2 * space.degree, rule)
        # In the order of the mesh file, so that a seed gives the same noise on any number of ranks.
        original = mesh.topology.original_cell_index[cells]
        cells, original = cells[np.argsort(original)], np.sort(original)
        first = len(weights) * _places_among_all(original, space.comm)
        self._count = len(weights) * space.comm.allreduce(len(cells))
        self._owned_values: Array | None = None

        geometry = mesh.ufl_domain().ufl_coordinate_element().basix_element
        corners = mesh.geometry.x[mesh.geometry.dofmaps[0][cells]]
        tangents = np.einsum(
            "iqn,cnx->cqix", geometry.tabulate(1, reference)[1:, :, :, 0], corners - corners[:, :1]
        )
        self._weights = (weights * np.sqrt(np.linalg.det(tangents @ tangents.mT))).ravel()
        basis = V.element.basix_element.tabulate(0, reference)[0, :, :, 0]
        located = Located(
            np.add.outer(first, np.arange(len(weights))).ravel(),
            np.repeat(cells, len(weights)),
            np.tile(basis, (len(cells), 1)),
        )
        super().__init__(space, located)
        self._cells, self._reference = cells, reference

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Region({len(self)} quadrature points)"

    @property
    def weights(self) -> Array:
        return self._weights

    @property
    def values(self) -> Array | None:  # type: ignore[override]
        """Collective: there are as many as the mesh is large, so each rank keeps only its own."""
        return None if self._owned_values is None else self.gathered(self._owned_values)

    @property
    def owned_values(self) -> Array:
        return super().owned_values if self._owned_values is None else self._owned_values

    def normals(self, seed: int, stream: int, draws: range) -> Array:
        return random.normals(self._keys, seed, stream, draws)

    @cached_property
    def _keys(self) -> random.Keys:
        """From the points' places, since refining a mesh numbers its cells by the ranks."""
        space, mesh = self.space, self.space.mesh
        geometry = mesh.ufl_domain().ufl_coordinate_element().basix_element
        corners = mesh.geometry.x[mesh.geometry.dofmaps[0][self._cells]]
        places = (geometry.tabulate(0, self._reference)[0, :, :, 0] @ corners).reshape(-1, 3)
        width = space.volume ** (1 / space.dimension)
        spacing = width / len(self) ** (1 / space.dimension)
        return point_keys(places, width, spacing, lambda: (places, self.owned[:, None]), space.comm)

    def with_values(self, values: ArrayLike) -> Self:
        return self.with_owned_values(self._one_each(values, "value")[self.owned])

    def with_owned_values(self, values: Array) -> Self:
        changed = copy.copy(self)
        changed._owned_values = values
        return changed

    def observing(self, field: FieldLike) -> Self:
        """The same region with data. What the field is outside it does not matter."""
        return self.with_owned_values(self.read_field(field))


def _places_among_all(numbers: NDArray[np.int64], comm: MPI.Intracomm) -> NDArray[np.int64]:
    """The place of each in the sorted list of all ranks' numbers, which no rank needs to hold."""
    span = comm.allreduce(numbers.max(initial=0), op=MPI.MAX) + 1
    ones = np.ones(len(numbers))
    rows = sparse.csr_array((ones, numbers, np.arange(len(numbers) + 1)), (len(numbers), span))
    choice = Matrix.from_rows(rows, len(range(comm.rank, span, comm.size)), comm)
    is_taken = choice.transposed_times(ones)
    before = comm.scan(is_taken.sum()) - is_taken.sum()
    return (choice @ (before + is_taken.cumsum() - 1)).astype(np.int64)
