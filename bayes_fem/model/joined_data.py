"""Several sets of measurements as one, for results that have an entry for each reading."""

import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.model.likelihood import Likelihood

# Places are scaled to the unit box, so this gap keeps each reading's neighbours in its own set.
_GAP_BETWEEN_SETS = 100.0


def data_list(data: object, start: str) -> list[Data]:
    """One data set or several, as a list. `start` begins the message that refuses anything else."""
    sets: list[Any] = list(data) if isinstance(data, list | tuple) else [data]
    if not sets or not all(isinstance(each, Data) for each in sets):
        raise InputError(f"{start} Sensors, Rays, Observations, a region, or a list of these")
    return sets


class JoinedData:
    """The readings of some data sets, one after the other. All arrays are alike on all ranks.

    Attributes:
        slices: The place of each set's readings among all.
    """

    def __init__(self, sets: Sequence[Data]) -> None:
        self.sets, ends = sets, np.cumsum([0, *map(len, sets)])
        self.slices = [slice(int(start), int(stop)) for start, stop in itertools.pairwise(ends)]

    def __len__(self) -> int:
        return self.slices[-1].stop

    @property
    def values(self) -> Array:
        """The measured values."""
        if any(each.values is None for each in self.sets):
            raise InputError("the sensors have no values")
        return np.concatenate([np.asarray(each.values) for each in self.sets])

    @cached_property
    def covariates(self) -> Array | None:
        """A row for each reading, which is zero in a set without any; None if no set has any."""
        counts = {x.covariates.shape[1] for x in self.sets if x.covariates is not None}
        if (count := shared_count(counts)) == 0:
            return None
        return np.vstack(
            [np.zeros((len(x), count)) if x.covariates is None else x.covariates for x in self.sets]
        )

    @property
    def is_correlated(self) -> bool:
        """Whether the errors of any set are correlated."""
        return any(each.correlation_root is not None for each in self.sets)

    def decorrelated(self, columns: Array, transposed: bool = False) -> Array:
        """L⁻¹, or its transpose, times some columns, where LLᵀ is the correlation of the errors.

        Any rows past those of the readings stay as they are.
        """
        pairs = zip(self.sets, self.slices, strict=True)
        parts = [
            x.errors.decorrelated(columns[own], transposed) if x.is_gaussian else columns[own]
            for x, own in pairs
        ]
        return np.concatenate([*parts, columns[len(self) :]])

    def likelihoods(self, n: float | None, problem: str) -> list[Likelihood]:
        """That of each set, with its own noise level or that of the precision n; else `problem`."""
        if any(x.is_field or (x.needs_precision and n is None) for x in self.sets):
            raise InputError(problem)
        common = (n or 1.0) ** -0.5
        return [(x.with_sd(common) if x.needs_precision else x).likelihood for x in self.sets]

    def sd(self, n: float | None, problem: str, predicted: Array | None = None) -> Array:
        """That of each error, or of a Gaussian one with as much information near a prediction.

        The other arguments are those of `likelihoods`.
        """
        at = np.zeros(len(self)) if predicted is None else predicted
        pairs = zip(self.likelihoods(n, problem), self.slices, strict=True)
        return np.concatenate([each.information(at[own]) for each, own in pairs]) ** -0.5

    @cached_property
    def places(self) -> Array:
        """Coordinates in which near readings are alike; their order, if they have no others."""
        given = [x.observation.places for x in self.sets]
        own = [
            np.arange(len(x))[:, None] * 1.0 if p is None else p
            for x, p in zip(self.sets, given, strict=True)
        ]
        if len(own) == 1:
            return np.asarray(own[0], float)
        places = np.zeros((len(self), 1 + max(each.shape[1] for each in own)))
        for index, (each, rows) in enumerate(zip(own, self.slices, strict=True)):
            places[rows, : each.shape[1]] = (each - each.min(axis=0)) / (
                np.ptp(each, axis=0).max() or 1
            )
            places[rows, -1] = _GAP_BETWEEN_SETS * index
        return places

    def label(self, index: int) -> str:
        """The name of a reading in messages."""
        number = next(k for k, own in enumerate(self.slices) if index < own.stop)
        name = self.sets[number].label(index - self.slices[number].start)
        return name if len(self.sets) == 1 else f"{name} of data set {number + 1}"


def shared_count(counts: set[int]) -> int:
    """The number of covariates of the trend, from those of the data sets that have any."""
    if len(counts) > 1:
        raise InputError(
            f"data with covariates share their coefficients, so all need equally many, not "
            f"{sorted(counts)}: give a column of zeros for a covariate that does not apply"
        )
    return max(counts, default=0)
