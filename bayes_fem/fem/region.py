"""Field data on a part of the domain."""

from typing import TYPE_CHECKING, Self

import basix
import numpy as np

from bayes_fem.fem.coefficients import Entities
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.points import Located
from bayes_fem.fem.sensors import PointReadings
from bayes_fem.linalg.matrix import Array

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
        everywhere = np.sort(np.concatenate(space.comm.allgather(original)))
        first = len(weights) * np.searchsorted(everywhere, original)
        self._count = len(weights) * len(everywhere)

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

    def __len__(self) -> int:
        return self._count

    def __repr__(self) -> str:
        return f"Region({len(self)} quadrature points)"

    @property
    def weights(self) -> Array:
        return self._weights

    def observing(self, field: FieldLike) -> Self:
        """The same region with data. What the field is outside it does not matter."""
        return self.with_values(self.gathered(self.read_field(field)))
