"""The stationary Matérn process itself, on a `MeshFreeSpace`."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from bayes_fem.errors import InputError
from bayes_fem.fem.coefficients import isotropic_axes
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.matern_surfaces import anisotropy_in_space
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.linalg.matrix import Array, Map, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.covariance_function import CovarianceFunction
from bayes_fem.model.operators import LARGEST_ORDER
from bayes_fem.posterior.gaussian import Prior


class MeshFreeMatern(Prior):
    """What `matern` gives for a `MeshFreeSpace`. `GaussianMeasure` documents its members.

    Args:
        diffusivity: H / κ², for the anisotropy H.
    """

    space: MeshFreeSpace

    def __init__(
        self,
        space: MeshFreeSpace,
        diffusivity: Array,
        smoothness: float,
        variance: float,
        mean: FieldLike | None,
    ) -> None:
        if smoothness > LARGEST_ORDER:
            raise InputError(f"the smoothness is past the limit of {LARGEST_ORDER}")
        self.space, self.mean, to_unit = space, mean, isotropic_axes(diffusivity)
        metric = to_unit / to_unit[0, 0]
        self._function = CovarianceFunction(space, to_unit, smoothness, variance, metric)

    def with_neighbours_for(self, anisotropy: Array) -> Self:
        """The same prior, whose approximations choose neighbours as for another anisotropy.

        A fit needs one choice for all its priors, or the evidence would not be smooth.
        """
        changed = copy.copy(self)
        metric = isotropic_axes(anisotropy_in_space(self.space.mesh, anisotropy))
        changed._function = replace(self._function, metric=metric)
        return changed

    @property
    def covariance_function(self) -> CovarianceFunction:
        return self._function

    def covariance_root(self, options: SolverOptions) -> Map:
        apply = self._on_vectors(self._function.root.times)
        return lambda noise: apply(self.space.to_orthonormal(noise))

    def covariance_root_of_duals(self, options: SolverOptions) -> Map:
        """The transpose of `covariance_root`, which is not symmetric here."""
        apply = self._on_vectors(self._function.root.transposed_times)
        return lambda duals: self.space.from_orthonormal(apply(duals))

    def precision_root(self, options: SolverOptions) -> Map:
        apply = self._on_vectors(self._function.root.solve)
        return lambda vectors: self.space.from_orthonormal(apply(vectors))

    def covariance_of_duals(self, options: SolverOptions) -> Map:
        return self._on_vectors(self._function.times)

    def precision_to_duals(self, options: SolverOptions) -> Map:
        raise InputError("the precision of the mesh-free process is not available: use a Space")

    def _on_vectors(self, apply: Callable[[Array], Array]) -> Map:
        """From a map of values at all the points to one of blocks of this rank's entries."""
        space = self.space
        return lambda block: apply(space.gathered(as_rows(block)))[space.owned].T.reshape(
            block.shape
        )
