"""The L² norms of the parts of an unknown, each of which may have its own unit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.mesh_error.cells import Cells, unit_mass
from bayes_fem.fem.submeshes import origin_of
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.types import Field


def is_scalar_field(space: Any) -> bool:
    """Whether the unknown is one scalar field on the whole mesh."""
    return isinstance(space, FiniteElements) and not space.shape and not origin_of(space.mesh)


class PartNorms:
    """Called with a field, it gives the squared L² norm of each of its parts. All is collective.

    Args:
        cells: This rank's cells on which a scalar field is measured; None for all.

    Attributes:
        places: Those of each part's entries in a vector of the space.
    """

    def __init__(self, space: Any, cells: NDArray[np.integer] | None) -> None:
        self._space, self._chosen = space, cells
        self._cells = Cells(space) if is_scalar_field(space) else None
        self.places = list(space.places.values()) if hasattr(space, "parts") else [slice(None)]

    def __call__(self, field: Field) -> Array:
        space = self._space
        if self._cells is not None:
            return np.array([self._cells.total(self.in_cells(field))])
        if not hasattr(space, "parts"):
            return np.array([space.norm(field) ** 2])
        pairs = zip(space.parts.values(), space.split(field), strict=True)
        return np.array([part.norm(each) ** 2 for part, each in pairs])

    def in_cells(self, field: Field) -> Array:
        """The squared norm of a scalar field in each owned cell, or 0 if that is not chosen."""
        assert self._cells is not None
        return self._cells.squares(self._space.V, field.x.array) * self.is_chosen

    @property
    def is_chosen(self) -> NDArray[np.bool_]:
        """For a scalar field, whether it is measured on each owned cell."""
        assert self._cells is not None
        if self._chosen is None:
            return np.ones(self._cells.count, bool)
        return np.isin(np.arange(self._cells.count), self._chosen)

    def basis_integrals(self) -> Array:
        """The integral of the basis function of each entry of a vector."""
        space, cells = self._space, self._cells
        if cells is None:
            return space.embedding.restrict(space.whole.apply_mass(np.ones(space.embedding.owned)))
        rows = np.outer(cells.volumes * self.is_chosen, unit_mass(space.V).sum(axis=1))
        return cells.summed(space.V, rows)[space.embedding.free]

    def summed(self, values: Array) -> Array:
        """The sum over the entries of each part, on all ranks."""
        return self._space.comm.allreduce(np.array([values[own].sum() for own in self.places]))
