"""The prior under which a few unknown numbers are independent."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.observation import Observation
from bayes_fem.pde.few_values import FewValues
from bayes_fem.posterior.gaussian import Prior


@dataclass(frozen=True, eq=False)
class Independent(Prior):
    """What `independent` gives.

    Attributes:
        sd: That of each value, on every rank.
    """

    space: FewValues
    sd: Array
    mean: Array | None = None
    is_verified = True

    def covariance_root(self, options: SolverOptions) -> Map:
        roots = self._roots
        return lambda vectors: vectors * roots

    def precision_root(self, options: SolverOptions) -> Map:
        roots = self._roots
        return lambda vectors: vectors / roots

    def variances(
        self, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        variances = self.space.vector(self.sd) ** 2
        if evaluation is not None:
            if evaluation.matrix is None:
                return None
            variances = evaluation.matrix.rows() ** 2 @ self.sd**2
        return variances, np.zeros(len(variances))

    def carried(self, carrier: Any) -> "Independent":
        """The same prior on a finer mesh."""
        return replace(self, space=carrier(self.space))

    @property
    def _roots(self) -> Array:
        return self.space.vector(self.sd) * self.space.root_volumes


def independent(space: FewValues, sd: ArrayLike, mean: ArrayLike | None = None) -> Prior:
    """Independent Gaussians for the values of a `zone_space` or a `scalar_space`.

    `sd` and `mean` are one number for all values, or one for each. The mean is zero by default.
    """
    if not isinstance(space, FewValues):
        raise InputError(
            "independent needs a zone_space or a scalar_space: a field needs a prior such as "
            "matern, under which it has a meaning on every mesh"
        )
    if not ((sds := space.values(sd, "sd")) > 0).all():
        raise InputError(f"sd must be positive, not {sds.min():g}")
    return Independent(space, sds, None if mean is None else space.values(mean, "the mean"))
