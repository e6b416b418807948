"""A sample of very many sensors, on which a first, rough fit costs little."""

from typing import Any

import numpy as np

from bayes_fem.fem.manifolds import positions
from bayes_fem.learning.data import are_sensors
from bayes_fem.linalg.cluster_tree import ClusterTree
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData

_SHARE, _FEWEST = 16, 400
# A sample has about so many groups, unless that makes them smaller or larger than these sizes.
_GROUPS, _GROUP_SIZES = 100, (8, 64)


def pilot_sample(problem: InverseProblem, data: GivenData) -> GivenData | None:
    """A sample for a first fit; None unless fewer data make the evidence cheaper. Collective."""
    is_kriging = problem.prior.covariance_function is not None and are_sensors(data)
    if not is_kriging or (count := len(data) // _SHARE) < _FEWEST:
        return None
    return sample_of(data, count)


def sample_of(sensors: Any, count: int) -> GivenData:
    """About `count` of the sensors, less their trend. Collective.

    They are in groups of near ones, and so show short ranges as well as long ones.
    """
    size = 2 ** int(np.log2(np.clip(count / _GROUPS, *_GROUP_SIZES)))
    order = ClusterTree(positions(sensors.space.mesh, sensors.points)).order
    groups = np.random.default_rng(0).permutation(len(order) // size)[: count // size]
    some = sensors.subset(order[np.add.outer(size * groups, np.arange(size)).ravel()])
    if some.covariates is not None:
        # So few sensors may not determine every coefficient.
        trend = some.covariates @ np.linalg.lstsq(some.covariates, some.values)[0]
        some.values, some.covariates = some.values - trend, np.ones((len(some), 1))
    return some
