"""Problems in time: the heat and advection–diffusion equations, and priors in space and time."""

from bayes_fem.transient.history import History
from bayes_fem.transient.model import Transient
from bayes_fem.transient.prior import space_time_matern
from bayes_fem.transient.results import Frame, TimeError, series, time_error
from bayes_fem.transient.sensors import TimeSensors

__all__ = [
    "Frame",
    "History",
    "TimeError",
    "TimeSensors",
    "Transient",
    "series",
    "space_time_matern",
    "time_error",
]
