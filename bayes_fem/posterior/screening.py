"""A search for readings that may be outliers, which costs no solve.

With P the precision matrix of the readings y, the leave-one-out residual of reading i over its sd
is (P y)ᵢ / √Pᵢᵢ. The posterior mean gives P y for free: it is the weighted residual. The diagonal
of P would cost a solve for each reading, so here the data stand in for it. Pᵢᵢ depends mostly on
how near the next sensor is, and the size of P y among sensors with a like spacing estimates √Pᵢᵢ.

Throughout, each reading is in units of the sd of its own error.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.model.joined_data import JoinedData, data_list
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.stand_ins import gaussian_data

type Indices = NDArray[np.intp]

_NEIGHBOURS = 12
_READINGS_PER_GROUP, _MOST_GROUPS = 25, 20
_READINGS_FOR_SCATTER = 1000
# Only readings with a higher rough score are compared with their neighbours.
_NOTICEABLE = 2.0
# Scores are rough, so a reading is suspected at this share of the score of an outlier.
_SUSPICIOUS = 0.75
# An outlier raises its neighbours' scores too, so from this multiple on they do not excuse it.
_GLARING = 3.0


def least_outlier_score(count: int) -> float:
    """How many sd from its prediction make one of `count` readings a gross outlier.

    Real errors have heavier tails than the normal distribution, so it is 6 for up to 100 readings,
    and one more for each factor of ten.
    """
    return 4 + math.log10(max(count, 100))


def robust_sd(deviations: Array) -> Array:
    """The sd of normal deviations from zero, from their median size along the last axis."""
    return np.median(np.abs(deviations), axis=-1) / 0.6745


class Screen:
    """Rough outlier scores for measurements. Creating it is collective; its methods are not.

    Args:
        posterior: One that is conditioned on these sensors alone.
        sensors: One set of measurements, or a list of them.

    Attributes:
        data: All the readings. Gaussian ones stand in for those with another likelihood.
        posterior: That for those data. For stand-ins its mean may be known only where it is read.
        weighted: P y, with an entry for each sensor.
        root_precisions: One over the sd of each reading's error.
    """

    def __init__(self, posterior: Posterior, sensors: Data | Sequence[Data]) -> None:
        term, mode, given = posterior.equations.readings, posterior.mode, posterior.conditioning
        data = JoinedData(data_list(sensors, "outliers are sought among"))
        if term is None or posterior.problem.data.is_field or len(term) != len(data):
            raise InputError("the search for outliers needs these measurements, and no other data")
        if mode and given and not all(each.is_gaussian for each in data.sets):
            sets, views = gaussian_data(mode.point, for_outliers=True), mode.point.views
            linear = given.problem.linear_problem(sets, tau=given.tau, views=views)
            equations = replace(linear.equations, only_where_read=True)
            posterior = Posterior(replace(linear, equations=equations))
            data, term = JoinedData(sets), posterior.equations.readings
            assert term is not None
        self.posterior, self.data, trend = posterior, data, posterior.trend
        self._points = data.places
        self._tree = KDTree(self._points, balanced_tree=False)
        gathered = term.observation.gathered
        self.root_precisions = np.sqrt(posterior.n * gathered(term.weights))
        residuals = gathered(trend.residuals - term.apply(trend.means.state[0]))
        self.weighted = self.whitened(self.root_precisions * residuals, transposed=True)
        self._detrended = data.values
        if data.covariates is not None:
            self._detrended -= data.covariates @ trend.mean
        for own in data.slices[1:]:
            # Each set has a unit of its own.
            first = self.root_precisions[data.slices[0]]
            self._detrended[own] *= np.median(self.root_precisions[own]) / np.median(first)
        spacings = self._spacings = self._tree.query(self._points, [2])[0][:, 0]
        self._groups: list[list[Indices]] = []
        for own in data.slices:
            count = int(np.clip((own.stop - own.start) // _READINGS_PER_GROUP, 1, _MOST_GROUPS))
            # Ties, as on a grid, are broken by the precision, on which Pᵢᵢ also depends.
            order = own.start + np.lexsort([self.root_precisions[own], spacings[own]])
            self._groups.append(np.array_split(order, count))

    def whitened(self, columns: Array, transposed: bool = False) -> Array:
        """L⁻¹, or its transpose, times the columns, where LLᵀ is the correlation of the errors."""
        return self.data.decorrelated(columns, transposed)

    def typical_sizes(self, weighted: Array) -> Array:
        """For each reading, a robust sd of P y among the sensors with a like spacing."""
        sizes = np.empty(len(weighted))
        for groups in self._groups:
            for group in groups:
                sizes[group] = robust_sd(weighted[group])
            close, far = groups[0], groups[-1]
            if sizes[close[0]] > sizes[far[0]] > 0:
                # Between precise sensors it goes on growing, by the same power, as they close in.
                near, wide = (np.median(self._spacings[each]) for each in (close, far))
                if wide > 2 * near > 0:
                    power = math.log(sizes[close[0]] / sizes[far[0]]) / math.log(wide / near)
                    sizes[close] /= np.clip(self._spacings[close] / near, 0.1, 1) ** min(power, 2)
        return np.maximum(sizes, 1e-12 * np.abs(weighted).max() or 1.0)

    def neighbours(self, indices: Indices) -> Indices:
        """A row for each of these sensors, with the nearest ones, itself among them."""
        ranks = np.arange(1, min(_NEIGHBOURS + 1, len(self._points)) + 1)
        return self._tree.query(self._points[indices], ranks)[1]

    def suspects(self, weighted: Array, share: float = _SUSPICIOUS) -> Indices:
        """The readings that stand out, given P y, the worst first.

        Their rough scores are at least this `share` of the `least_outlier_score`.
        """
        scores = np.abs(weighted) / self.typical_sizes(weighted)
        gross, high = least_outlier_score(len(scores)), np.flatnonzero(scores > _NOTICEABLE)
        neighbours = self.neighbours(high)
        local = np.clip(share * robust_sd(scores[neighbours]), share, _GLARING)
        # Outliers that are many, or side by side, hide each other in P y but not from a median.
        distances, scatters = self._from_median(neighbours, high)
        is_apart = distances > share * gross * np.maximum(scatters, self._usual_scatter)
        high = high[(scores[high] > gross * local) | is_apart]
        return high[np.argsort(-scores[high], kind="stable")]

    def _from_median(self, neighbours: Indices, indices: Indices) -> tuple[Array, Array]:
        """How far these readings are from their neighbours' median, and how far those are."""
        around = self._detrended[neighbours]
        medians = np.median(around, axis=1)
        return np.abs(self._detrended[indices] - medians), robust_sd(around - medians[:, None])

    @cached_property
    def _usual_scatter(self) -> float:
        """A robust sd of the readings about their neighbours' median, from some of them."""
        some = np.arange(0, len(self._points), 1 + len(self._points) // _READINGS_FOR_SCATTER)
        return float(robust_sd(self._from_median(self.neighbours(some), some)[0]))
