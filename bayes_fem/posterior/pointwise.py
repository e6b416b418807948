"""Fields that summarise the distribution at each node, of a field or of a transform of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import checked_level
from bayes_fem.model.forward import Of
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field, GivenField
from bayes_fem.parallel import failing_together
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.transform import GivenTransform, Transform, Transformed

type Covariates = Sequence[GivenField] | None

# A field has many nodes, so a jump in a transform is integrated to 0.3% of its height only.
_FINEST_STEP = 2.0**-6


@dataclass(frozen=True)
class Nodal:
    """The distributions of a field at this rank's nodes, each a `Normal` or a mixture of such.

    Attributes:
        free: Those at the free nodes.
        fixed: Those of the space's `boundary_values`.
        wider: `free` with each sd larger by its standard error; None if the sd is exact.
    """

    space: Discretisation
    free: Any
    fixed: Any
    wider: Any | None

    def field(
        self, name: str, summary: Callable[[Any], Array], transform: GivenTransform | None
    ) -> Estimate[Field]:
        """One number from each distribution, or from that of its transform. Collective."""
        space, free, fixed, wider = self.space, self.free, self.fixed, self.wider
        if transform is not None:
            inside, outside = at_nodes(Transform.of(transform), space)
            free, fixed = (
                Transformed(free, inside, _FINEST_STEP),
                Transformed(fixed, outside, _FINEST_STEP),
            )
            wider = wider and Transformed(wider, inside, _FINEST_STEP)
        with failing_together(space.comm):
            values, on_boundary = summary(free), summary(fixed)
            errors = np.zeros(len(values)) if wider is None else np.abs(summary(wider) - values)
        error = space.nodal_function(errors, f"{name}_error", 0.0)
        return Estimate(space.nodal_function(values, name, on_boundary), error, wider is None)


def at_nodes(transform: Transform, space: Discretisation) -> tuple[Callable[..., Array], ...]:
    """A transform for the values at the free nodes, and for the `boundary_values`. Collective."""
    name = "a field of the transform"
    return (
        transform.bound(lambda field: space.nodal_values(space.vector(field, name))),
        transform.bound(lambda field: space.boundary_values(space.interpolate(field, name))),
    )


def at_points(
    found: Any, transform: GivenTransform | None, space: Discretisation, points: ArrayLike
) -> Any:
    """The distribution of a transform of values at points, given theirs. Collective."""
    if transform is None:
        return found

    def read(field: GivenField) -> Array:
        evaluation = space.whole.evaluation(points)
        return evaluation.gathered(evaluation.apply_to_field(field))

    return Transformed(found, Transform.of(transform).bound(read))


class PointwiseResults(ABC):
    """The fields that a posterior makes from its distribution at each node. All are collective.

    Their keywords are:

    - `of`: The field, such as "u" or the "state".
    - `covariates`: A field for each of the trend's, to add the trend to that field.
    - `transform`: A function such as `np.exp`, or a `Transform`, to be applied to their sum.
    - `rtol`, `seed`: For the sd, if that has to be estimated.
    """

    @abstractmethod
    def nodal(self, of: Of, covariates: Covariates, rtol: float, seed: int) -> Nodal:
        """The distributions behind all those fields."""

    def median_of(
        self,
        of: Of,
        *,
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> Field:
        """The pointwise median. That of a monotone transform is the transform of the median."""
        nodal = self.nodal(of, covariates, rtol, seed)
        return nodal.field("median", lambda each: each.median, transform).value

    def band(
        self,
        level: float = 0.95,
        *,
        of: Of = "u",
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> tuple[Estimate[Field], Estimate[Field]]:
        """The lower and upper ends of the pointwise credible intervals, as two `Estimate`s."""
        tail = (1 - checked_level(level)) / 2
        field = partial(self.nodal(of, covariates, rtol, seed).field, transform=transform)
        lower = field("lower", lambda each: each.quantile(tail))
        return lower, field("upper", lambda each: each.quantile(1 - tail))

    def exceedance(
        self,
        threshold: float,
        *,
        of: Of = "u",
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> Estimate[Field]:
        """The pointwise probability of a value above the threshold, as an `Estimate` of a field."""
        nodal = self.nodal(of, covariates, rtol, seed)
        return nodal.field("exceedance", lambda each: each.exceedance(threshold), transform)
