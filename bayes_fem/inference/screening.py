"""A search for readings that may be outliers, which costs no solve.

With P the precision matrix of the readings y, the leave-one-out residual of reading i over its sd
is (P y)ᵢ / √Pᵢᵢ. The posterior mean gives P y for free: it is the weighted residual. The diagonal
of P would cost a solve for each reading, so here the data stand in for it. Pᵢᵢ depends mostly on
how near the next sensor is, and the size of P y among sensors with a like spacing estimates √Pᵢᵢ.

Throughout, each reading is in units of the sd of its own error.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import solve_triangular
from scipy.spatial import KDTree

from bayes_fem.inference.posterior import Posterior
from bayes_fem.linalg.matrix import Array

type Indices = NDArray[np.intp]

_NEIGHBOURS = 12
_READINGS_PER_GROUP, _MOST_GROUPS = 25, 20
_MEDIAN_OF_NORMAL_SIZE = 0.6745
# Scores are rough, so a reading is suspected well before it would be called an outlier.
_SUSPICIOUS = 4.5


class Screen:
    """Rough outlier scores for the point sensors that a posterior was conditioned on. Collective.

    Attributes:
        residuals: The readings less their posterior means, whitened if the errors are correlated.
        weighted: P y.
        root_precisions: One over the sd of each reading's error.
    """

    def __init__(self, posterior: Posterior, sensors: Any) -> None:
        whitened, trend = posterior.equations.sensors, posterior.trend
        assert whitened is not None
        self._correlation_root, self._points = sensors.correlation_root, sensors.points
        self._tree = KDTree(self._points, balanced_tree=False)
        self.root_precisions = np.sqrt(posterior.n * whitened.gathered(whitened.weights))
        owned = trend.residuals - whitened.read(trend.means.state[0])
        self.residuals = self.root_precisions * whitened.gathered(owned)
        self.weighted = self.whitened(self.residuals, transposed=True)
        spacings = self._tree.query(self._points, [2])[0][:, 0]
        groups = int(np.clip(len(spacings) // _READINGS_PER_GROUP, 1, _MOST_GROUPS))
        # Ties, as on a grid, are broken by the precision, on which Pᵢᵢ also depends.
        self._groups = np.array_split(np.lexsort([self.root_precisions, spacings]), groups)

    def whitened(self, columns: Array, transposed: bool = False) -> Array:
        """L⁻¹, or its transpose, times the columns, where LLᵀ is the correlation of the errors."""
        if self._correlation_root is None:
            return columns
        return solve_triangular(self._correlation_root, columns, trans=int(transposed), lower=True)

    def typical_sizes(self, weighted: Array) -> Array:
        """For each reading, a robust sd of P y among the sensors with a like spacing."""
        sizes = np.empty(len(weighted))
        for group in self._groups:
            sizes[group] = np.median(np.abs(weighted[group])) / _MEDIAN_OF_NORMAL_SIZE
        return np.maximum(sizes, 1e-12 * np.abs(weighted).max() or 1.0)

    def neighbours(self, indices: Indices) -> Indices:
        """A row for each of these sensors, with the nearest ones, itself among them."""
        ranks = np.arange(1, min(_NEIGHBOURS + 1, len(self._points)) + 1)
        return self._tree.query(self._points[indices], ranks)[1]

    def suspects(self, weighted: Array, least: float = _SUSPICIOUS) -> Indices:
        """The readings whose entry of P y stands out, overall and locally, the worst first."""
        scores = np.abs(weighted) / self.typical_sizes(weighted)
        high = np.flatnonzero(scores > least)
        # An outlier also raises its neighbours' scores, hence their lower quartile.
        around = np.quantile(scores[self.neighbours(high)], 0.25, axis=1) if len(high) else 0
        high = high[scores[high] > 2 * least * around]
        return high[np.argsort(-scores[high], kind="stable")]
