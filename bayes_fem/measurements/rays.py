"""Data that are integrals along straight segments, as in tomography."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.fem import manifolds
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.fem.points import shared_points
from bayes_fem.linalg.matrix import Array
from bayes_fem.measurements.tracing import trace
from bayes_fem.model.data import Data, Labels
from bayes_fem.model.forward import Of
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.sparse_observation import SparseObservation


class Rays(Data):
    """The integrals of the state along segments. Collective: all ranks pass the same arguments.

    They are exact for the finite-element functions, and in cells that are not affine very nearly.

    Args:
        space: The scalar space of the state.
        starts, ends: Of shape (count, dimension). Each segment must lie wholly in the mesh.
        values: One integral for each ray. Leave them out to simulate them.
        sd, labels, correlation, covariates, likelihood, of: As for `Sensors`.

    Attributes:
        lengths: That of each ray.
    """

    def __init__(
        self,
        space: FiniteElements,
        starts: ArrayLike,
        ends: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
        of: Of = "state",
    ) -> None:
        labels = labels or (lambda index: f"ray {index + 1}")
        _require_usable(space)
        with space.setup_time.running():
            integrals = RayIntegrals(space, starts, ends, labels)
        self.starts, self.ends = integrals.starts, integrals.ends
        self.lengths = np.linalg.norm(self.ends - self.starts, axis=1)
        super().__init__(
            integrals,
            values,
            sd,
            labels,
            correlation=correlation,
            covariates=covariates,
            likelihood=likelihood,
            of=of,
        )

    def __repr__(self) -> str:
        return f"Rays({len(self):,} segments, {self.in_brief()})"


class RayIntegrals(SparseObservation):
    """The observation behind `Rays`, which documents the arguments. Creating it is collective."""

    def __init__(self, space: Any, starts: ArrayLike, ends: ArrayLike, labels: Labels) -> None:
        self.starts, self.ends = (shared_points(space.mesh, each) for each in (starts, ends))
        self._labels = labels
        if len(self.starts) != len(self.ends) or not len(self.starts):
            raise InputError(
                f"there must be rays, each with a start and an end, not {len(self.starts)} starts "
                f"and {len(self.ends)} ends"
            )
        if (is_point := (self.starts == self.ends).all(axis=1)).any():
            raise InputError(f"{self._described(int(is_point.argmax()))} has no length")
        traced = trace(space, self.starts, self.ends)
        if len(outside := np.flatnonzero(~np.isnan(traced.left_at))):
            first, share = int(outside[0]), traced.left_at[outside[0]]
            place = _text(self.starts[first] + share * (self.ends - self.starts)[first])
            fault = f"leaves the mesh at {place}" if share else "starts outside the mesh"
            others = f", and {len(outside) - 1:,} more are not wholly inside" * (len(outside) > 1)
            raise InputError(
                f"{self._described(first)} {fault}{others}. A ray must not lie outside the mesh "
                "anywhere: check the coordinates and their unit, or move its ends inward"
            )
        super().__init__(space, traced.terms)

    @property
    def places(self) -> Array:
        return np.hstack([self.starts, self.ends])

    def carried(self, carrier: Any) -> "RayIntegrals":
        """The same readings on a finer mesh."""
        return RayIntegrals(carrier(self.space), self.starts, self.ends, self._labels)

    def _described(self, index: int) -> str:
        ends = f"from {_text(self.starts[index])} to {_text(self.ends[index])}"
        return f"{self._labels(index)}: the segment {ends}"


def _text(point: Array) -> str:
    return f"({', '.join(f'{coordinate:.9g}' for coordinate in point)})"


def _require_usable(space: Any) -> None:
    if not hasattr(space, "V") or isinstance(space, MeshFreeSpace):
        raise InputError(f"Rays need a Space, not {type(space).__name__}")
    if space.V.value_shape:
        raise InputError("Rays need a scalar field: for one component, give a view of it as `of`")
    if manifolds.is_embedded(space.mesh):
        raise InputError(
            f"rays are straight, so they cannot follow a mesh that is a "
            f"{manifolds.kind_of(space.mesh)} in space"
        )
