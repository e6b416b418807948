"""The evidence between the models that a search has set up, where it has only one parameter.

Q and D are smooth in that parameter at a fixed λ, even where the best noise level is not. Most of
their change is a common factor on the prior variances, so λ is counted from the sum of those.
Nothing here communicates, or is as large as the mesh.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bayes_fem.learning.marginal_likelihood import Spectrum
from bayes_fem.linalg.matrix import Array
from bayes_fem.posterior.evidence import EvidenceTerms, LogDensity

_MOST_NODES = 6
LEAST_GAP = 0.02
"""Nodes that are closer than this would magnify the errors of their solves."""


class Node(NamedTuple):
    """What is kept of one model."""

    spectrum: Spectrum
    log_density: LogDensity


class Interpolant:
    """Polynomials through the models at some places, which are logarithms of the parameter.

    Attributes:
        log_density: The one for which `terms` are meant.
    """

    def __init__(self, nodes: Mapping[float, Node]) -> None:
        self._nodes, self._places = list(nodes.values()), list(nodes)
        self._origins = np.log([each.spectrum.variances.sum() for each in self._nodes])
        self.log_density = self._nodes[0].log_density
        # A parameter that is a noise level also changes the constant, which is put into D.
        constants = np.array([x.log_density(EvidenceTerms(0.0, 0.0), 0.0) for x in self._nodes])
        self._offsets = 2 * (constants[0] - constants)

    @classmethod
    def pair(cls, nodes: Mapping[float, Node], place: float) -> list["Interpolant"]:
        """One through the nodes near a place, and one with a node less, which shows its error.

        The list is empty if there are too few nodes, or none on one side.
        """
        near: list[float] = []
        for node in sorted(nodes, key=lambda node: abs(node - place)):
            if len(near) < _MOST_NODES and all(abs(node - each) > LEAST_GAP for each in near):
                near.append(node)
        if len(near) < 3 or not min(nodes) < place < max(nodes):
            return []
        return [cls({each: nodes[each] for each in some}) for some in (near, near[:-1])]

    def origin(self, place: float) -> float:
        """The logarithm of the sum of the prior variances."""
        return float(self._weights(place) @ self._origins)

    def terms(self, place: float, log_lam: float) -> EvidenceTerms:
        """Q and D."""
        weights = self._weights(place)
        shifted = zip(self._nodes, log_lam + self._origins - weights @ self._origins, strict=True)
        squares, determinants = np.transpose([node.spectrum.terms(x) for node, x in shifted])
        logs = np.log(squares)
        # If the model jumps between close nodes, the polynomial could overflow far from them.
        square = np.exp(np.clip(weights @ logs, logs.min() - 5, logs.max() + 5))
        return EvidenceTerms(square, weights @ (determinants + self._offsets))

    def _weights(self, place: float) -> Array:
        known = self._places
        return np.array([math.prod((place - y) / (x - y) for y in known if y != x) for x in known])
