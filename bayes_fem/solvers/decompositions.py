"""The cache of the one low-rank decomposition that a problem last needed."""

import math
from dataclasses import dataclass, replace

import numpy as np

from bayes_fem.linalg.orthonormal import SVD
from bayes_fem.model.misfit_terms import MisfitTerm, ReadingsTerm


@dataclass(frozen=True)
class Decomposition:
    """Singular values and vectors of the whitened map from the prior to the data.

    Attributes:
        rtol: The accuracy of the solves that it was made with.
        cutoff: Singular values below about this are missing. It is 0 if none is.
        bound: About the most that a missing singular value can be.
        shortfall: About by what factor all that was missing exceeded the last modes added.
        probes: If some are missing, how many random vectors it was made from.
    """

    svd: SVD
    rtol: float
    cutoff: float = 0.0
    bound: float = 0.0
    shortfall: float = 1.0
    probes: int = 0


class Decompositions:
    """An `InverseProblem` owns one, for as long as its forward model and prior stay the same."""

    def __init__(self) -> None:
        self._last: tuple[MisfitTerm, Decomposition] | None = None
        self._of_own_parts: tuple[object, Decompositions] | None = None

    def for_checksum(self, checksum: object) -> "Decompositions":
        """The cache for a user's own parts, which is replaced when their checksum changes."""
        if self._of_own_parts is None or self._of_own_parts[0] != checksum:
            self._of_own_parts = checksum, Decompositions()
        return self._of_own_parts[1]

    def find(self, misfit: MisfitTerm, rtol: float, cutoff: float = 0.0) -> Decomposition | None:
        """The decomposition for these data, if the one kept is good enough. Collective.

        If it is not, it is dropped, to make room for its successor.
        """
        if self._last is not None and (ratio := misfit.ratio_to(self._last[0])) is not None:
            # A common factor in the weights only scales the singular values.
            kept, scale = self._last[1], math.sqrt(ratio)
            if kept.rtol <= rtol and scale * kept.cutoff <= cutoff:
                svd = kept.svd._replace(values=scale * kept.svd.values)
                return replace(kept, svd=svd, cutoff=scale * kept.cutoff, bound=scale * kept.bound)
        self._last = None
        return None

    def holds(self, misfit: MisfitTerm) -> bool:
        """Whether a whole decomposition for these data is kept. Collective."""
        last = self._last
        return last is not None and not last[1].cutoff and misfit.ratio_to(last[0]) is not None

    def reweighted(self, old: ReadingsTerm, new: ReadingsTerm) -> "Decompositions":
        """Another cache, for the same readings with other weights. Collective.

        If the whole decomposition for the old weights is kept, it gives the new one with no solve.
        """
        other = Decompositions()
        if self._last is not None and not self._last[1].cutoff and old.ratio_to(self._last[0]):
            earlier, kept = self._last
            assert isinstance(earlier, ReadingsTerm)
            factors = old.observation.gathered(new.weights / earlier.weights)
            scaled = np.sqrt(factors)[:, None] * kept.svd.left * kept.svd.values
            left, values, turn = np.linalg.svd(scaled, full_matrices=False)
            other.keep(new, replace(kept, svd=SVD(left, values, turn @ kept.svd.right)))
        return other

    def keep(self, misfit: MisfitTerm, decomposition: Decomposition) -> Decomposition:
        """Keep a decomposition for these data, and return it."""
        self._last = misfit, decomposition
        return decomposition
