"""The sine basis on a box: the reference for finite elements, and fast studies of rates."""

from bayes_fem.spectral.sensors import SineSensors
from bayes_fem.spectral.series import SineSeries
from bayes_fem.spectral.space import SineSpace
from bayes_fem.spectral.truncation import TruncatedPosterior

__all__ = ["SineSensors", "SineSeries", "SineSpace", "TruncatedPosterior"]
