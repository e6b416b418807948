"""The sampled posterior of the state plus the trend."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from bayes_fem.model.forward import Of


class SampledPrediction:
    """What `Prediction` is for a Gaussian posterior, with the same arguments and methods."""

    def __init__(self, sampled: Any, covariates: Sequence[Any], of: Of) -> None:
        self._sampled, self._own = sampled, {"of": of, "covariates": covariates}

    @cached_property
    def mean(self) -> Any:
        """The mean, as a field."""
        return self._sampled.mean_of(**self._own)

    def std(self, **_: Any) -> Any:
        """The standard deviation, as a field. Several results hold it, and it is computed once."""
        return self._std

    @cached_property
    def _std(self) -> Any:
        return self._sampled.std(**self._own)

    def __getattr__(self, method: str) -> Any:
        """Any other method of the sampled posterior, for this field whatever `of` says."""
        found = getattr(self._sampled, method)
        return lambda *given, **keywords: found(*given, **keywords | self._own)
