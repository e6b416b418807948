"""The kinds of data, and their noise level as one number, whether or not they have their own sd."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

from bayes_fem.errors import InputError, positive
from bayes_fem.model.data import Data
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.snapshot import GivenData

if TYPE_CHECKING:
    from bayes_fem.fem.sensors import Sensors
    from bayes_fem.spectral import SineSensors

type PointSensors = Sensors | SineSensors


def sets_of(data: GivenData) -> list[Any]:
    """One data set or several, as a list."""
    return list(data) if isinstance(data, list | tuple) else [data]


def like(data: GivenData, sets: list[Data]) -> GivenData:
    """Some data sets as a list if `data` is one, and else the only one of them."""
    return sets if isinstance(data, list | tuple) else sets[0]


def are_measurements(data: object) -> TypeGuard[Data | Sequence[Data]]:
    """Whether all the data are finitely many measurements, and not a field or a region of one."""
    sets = sets_of(data)
    return bool(sets) and all(isinstance(each, Data) and not each.is_field for each in sets)


def are_sensors(data: object) -> TypeGuard[PointSensors]:
    """Whether the data are one set of measurements, each at a point."""
    is_one_set = isinstance(data, Data) and not data.is_field
    return is_one_set and len(getattr(data, "points", ())) == len(data)  # type: ignore[arg-type]


def has_own_sd(data: object) -> bool:
    """Whether all the data give the size of their errors."""
    return all(isinstance(each, Data) and not each.needs_precision for each in sets_of(data))


def frozen_data(data: GivenData, problem: InverseProblem) -> GivenData:
    """A copy of the data, which later changes to the user's arrays do not reach. Collective."""
    if isinstance(data, list | tuple):
        return [frozen_data(each, problem) for each in data]
    if isinstance(data, Data):
        return data.with_owned_values(data.owned_values).reading(problem.views.frozen(data.of))
    return problem.forward_model.range.interpolate(data, "the observed field")


def noise_name(data: GivenData) -> str:
    """The name of 1/√n in results: a factor on the data's own sd, or else the sd or scale."""
    if has_own_sd(data):
        return "noise_factor"
    return "noise_scale" if isinstance(data, Data) and not data.is_gaussian else "noise_sd"


def known_precision(data: GivenData, n: float | None, learn: bool) -> float | None:
    """The precision of the noise, or None if it is to be learned. It is 1 for data with their sd.

    Args:
        n: The precision that the user has given, if any.
        learn: Whether the user has asked to learn it. It is also learned if nothing gives it.
    """
    if isinstance(data, Data) and not data.likelihood.has_scale and (learn or n is not None):
        kind = type(data.likelihood).__name__
        raise InputError(f"a {kind} likelihood has no noise level, so n must be left out")
    if n is not None:
        if has_own_sd(data):
            raise InputError("the sensors have their own sd, so n must be left out")
        if learn:
            raise InputError("n fixes the noise level, so that cannot be learned as well")
        return positive(n, "n")
    if has_own_sd(data) and not learn:
        return 1.0
    if not are_measurements(data):
        raise InputError(
            "field data need a number for n: in the continuum a field fixes its noise level "
            "exactly, and on a mesh an estimate of it would only reflect the mesh"
        )
    return None


def with_precision(data: GivenData, n: float) -> tuple[GivenData, float | None]:
    """The data and the n to condition on. Sensors' own sd are divided by √n, and leave no n."""
    if not has_own_sd(data):
        return data, n
    scaled = [each if n == 1 else each.with_sd_times(n**-0.5) for each in sets_of(data)]
    return like(data, scaled), None
