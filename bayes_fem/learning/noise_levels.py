"""The noise levels of a list of data sets, each of which is known or is to be fitted."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.learning.data import has_own_sd, known_precision, noise_name
from bayes_fem.learning.ties import without_ties
from bayes_fem.model.data import Data
from bayes_fem.model.likelihood import GaussianLikelihood
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.screening import robust_sd
from bayes_fem.posterior.snapshot import GivenData

type Fitted = float | Literal["fit"]
type Precisions = Fitted | Sequence[Fitted | None] | None
"""The `n` of one data set, or of all in a list, or an entry for each of those."""

# The search for a level starts at, and lies between, these multiples of the data's own scatter.
_START, _LOWER, _UPPER = 0.1, 1e-6, 10.0
# Under too small a scale most readings pass for outliers, and the posterior has many modes.
_ROBUST_START = 0.4


class NoiseLevels:
    """Gives each data set of a list an sd of its own. Creating it is collective.

    Args:
        n: For each set as for `fit`. One number serves the sets that have no sd.

    Attributes:
        ranges: For the name of each level that is to be fitted, its start and its two limits.
    """

    def __init__(self, problem: InverseProblem, data: Sequence[GivenData], n: Precisions) -> None:
        self.ranges: dict[str, tuple[float, float, float]] = {}
        self._sets: list[tuple[Data, str | None]] = []
        for number, (each, own) in enumerate(zip(data, precision_of_each(data, n), strict=True), 1):
            known = known_precision(each, None if own == "fit" else own, learn=own == "fit")
            name = None if known else noise_name(each) + f"_{number}" * (len(data) > 1)
            (readings,) = problem.with_own_sd(
                each if known else without_ties(problem, each), known or 1.0
            )
            self._sets.append((readings, name))
            if name is not None:
                scatter = _scatter(problem, readings)
                share = _START if readings.is_gaussian else _ROBUST_START
                start = min(1.0, scatter) if has_own_sd(each) else share * scatter
                self.ranges[name] = start, min(_LOWER * scatter, start / 10), _UPPER * scatter

    def data(self, values: Mapping[str, float]) -> list[Data]:
        """The data sets with these values of the fitted levels."""
        return [x if name is None else x.with_sd_times(values[name]) for x, name in self._sets]


def precision_of_each(data: Sequence[GivenData], n: Precisions) -> list[Fitted | None]:
    """The `n` of each set in a list, from an entry for each or from one for all."""
    if not data:
        raise InputError("the list of data is empty, so nothing can be learned")
    if isinstance(n, list | tuple | np.ndarray):
        if len(n) != len(data):
            raise InputError(
                f"n needs one entry for each of the {len(data)} data sets, not {len(n)}"
            )
        return list(n)
    if isinstance(n, str):
        has_level = [not isinstance(x, Data) or x.likelihood.has_scale for x in data]
        return [n if own or not any(has_level) else None for own in has_level]
    is_shared = n is None or has_own_sd(data)
    return [n if is_shared or not has_own_sd(each) else None for each in data]  # type: ignore[misc]


def single_if_one(data: GivenData, n: Precisions) -> tuple[GivenData, Precisions]:
    """The data and their n, with a list of one set replaced by that set."""
    if not isinstance(data, list | tuple):
        return data, precision_of_each([data], n)[0]
    return (data[0], precision_of_each(data, n)[0]) if len(data) == 1 else (data, n)


def _scatter(problem: InverseProblem, data: Data) -> float:
    """The root mean square of the data about the readings of the prior mean, in their own sd.

    For errors with heavy tails it is a robust estimate.
    """
    base = problem.fields.base
    u = problem.space.interpolate(0.0 if base is None else base, "u")
    known = problem.views.noiseless([data], u, problem.options)[0]
    if is_robust := not data.is_gaussian:
        data = data.with_likelihood(GaussianLikelihood(data.likelihood.scale))
    rest = data.observation.gathered((data.owned_values - known) * np.sqrt(data.weights(1.0)))
    if data.covariates is not None and data.sd is not None and len(data) > data.covariates.shape[1]:
        columns = data.covariates / data.sd[:, None]
        columns = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
        rest = rest - columns @ np.linalg.lstsq(columns, rest)[0]
    typical = robust_sd(rest - np.median(rest)) if is_robust else 0
    if not (scatter := data.space.comm.bcast(float(typical or np.sqrt(np.mean(rest**2))))):
        raise InputError("the prior mean explains a data set exactly, so it shows no noise level")
    return scatter
