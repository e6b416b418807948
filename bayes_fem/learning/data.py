"""The kinds of data, and their noise level as one number, whether or not they have their own sd."""

from typing import TYPE_CHECKING, TypeGuard

from bayes_fem.errors import InputError, positive
from bayes_fem.model.data import Data
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData

if TYPE_CHECKING:
    from bayes_fem.fem.sensors import Sensors
    from bayes_fem.spectral import SineSensors

type PointSensors = Sensors | SineSensors


def are_measurements(data: object) -> TypeGuard[Data]:
    """Whether the data are finitely many measurements, and not a field or a region of one."""
    return isinstance(data, Data) and not data.is_field


def are_sensors(data: object) -> TypeGuard[PointSensors]:
    """Whether the data are measurements at points."""
    return are_measurements(data) and hasattr(data, "points")


def require_one_set(data: GivenData) -> None:
    """Refuse a list of data sets, whose noise levels are not one number."""
    if isinstance(data, list | tuple):
        raise InputError("this takes one data set, not a list of them")


def has_own_sd(data: object) -> bool:
    """Whether the data give the standard deviation of each of their errors."""
    return isinstance(data, Data) and data.sd is not None


def frozen_data(data: GivenData, problem: InverseProblem) -> GivenData:
    """A copy of the data, which later changes to the user's arrays do not reach. Collective."""
    if isinstance(data, Data):
        return data.with_owned_values(data.owned_values)
    return problem.forward_model.range.interpolate(data, "the observed field")


def noise_name(data: GivenData) -> str:
    """The name of 1/√n in results: a factor on the data's own sd, or else the sd itself."""
    return "noise_factor" if has_own_sd(data) else "noise_sd"


def known_precision(data: GivenData, n: float | None, learn: bool) -> float | None:
    """The precision of the noise, or None if it is to be learned. It is 1 for data with their sd.

    Args:
        n: The precision that the user has given, if any.
        learn: Whether the user has asked to learn it. It is also learned if nothing gives it.
    """
    require_one_set(data)
    if n is not None:
        if has_own_sd(data):
            raise InputError("the sensors have their own sd, so n must be left out")
        if learn:
            raise InputError("n fixes the noise level, so that cannot be learned as well")
        return positive(n, "n")
    if not are_measurements(data):
        raise InputError(
            "field data need a number for n: in the continuum a field fixes its noise level "
            "exactly, and on a mesh an estimate of it would only reflect the mesh"
        )
    return 1.0 if has_own_sd(data) and not learn else None


def with_precision(data: GivenData, n: float) -> tuple[GivenData, float | None]:
    """The data and the n to condition on. Sensors' own sd are divided by √n, and leave no n."""
    if isinstance(data, Data) and data.sd is not None:
        return data.with_sd(data.sd / n**0.5), None
    return data, n
