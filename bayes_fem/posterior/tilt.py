"""Sending the chains more often into the tails on which the mean of a transform of u depends.

If u has an sd of 2, half the mean of exp(u) comes from one draw in 44, and half its mean square
from one in 30,000. Plain draws then give neither the mean nor its error. So the chains sample the
posterior times a power of the transform's size, and each draw is weighted by the inverse of that.
"""

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.types import GivenField
from bayes_fem.parallel import failing_together
from bayes_fem.posterior.transform import GivenTransform, Transform

# The factor is a power of this norm of the relative deviations, to which one node can matter.
_NORM = 6
# Independent draws would do best with the power 1, but chains then linger in the tails.
_POWER = 0.7
# It levels off, so that no weight is below a thousandth of another.
_LARGEST = 1000.0 ** (_NORM / _POWER)


class Tilt:
    """The factor on the density. Its methods are collective, and take u less the prior mean."""

    def __init__(self, transform: GivenTransform, fields: Affine) -> None:
        self._space = space = fields.space

        def read(field: GivenField) -> Array:
            return space.nodal_values(space.vector(field, "a known field"))

        self._function, volumes = Transform.of(transform).bound(read), space.root_volumes**2
        self._known = 0.0 if fields.base is None else read(fields.base)
        self._shares = volumes / space.comm.allreduce(volumes.sum())

    def sizes(self, vector: Array) -> Array:
        """The absolute value of the transform at this rank's free nodes."""
        with failing_together(self._space.comm):
            return np.abs(self._function(self._known + self._space.nodal_values(vector)))

    def logarithm(self, vector: Array, usual: Array) -> tuple[float, Array]:
        """That of the factor, and its gradient as a dual vector, given the mean of the `sizes`."""
        space, deviations = self._space, self._space.nodal_values(vector)
        values = self._known + deviations
        step = 1e-6 * (np.abs(values) + np.abs(deviations)) + 1e-300
        with failing_together(space.comm):
            ratios = np.abs(self._function(np.array([values, values + step]))) / usual - 1
        # Where the transform overflows or has always been 0, a ratio may not be a number.
        here, beside = self._shares * np.fmin(np.fmax(ratios**_NORM, 0), 1e100)
        mean = space.comm.allreduce(here.sum())
        levelled = 1 + mean / (1 + mean / _LARGEST)
        slope = _POWER / _NORM / levelled / (1 + mean / _LARGEST) ** 2
        # The map to the values at the nodes is its own transpose.
        gradient = space.nodal_values(slope * (beside - here) / step)
        return _POWER / _NORM * np.log(levelled), gradient
