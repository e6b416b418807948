"""The kinds of data, and their noise level as one number, whether or not they have their own sd."""

from typing import TYPE_CHECKING, TypeGuard

from bayes_fem.errors import InputError, positive
from bayes_fem.model.data import Readings
from bayes_fem.model.spaces import Discretisation

if TYPE_CHECKING:
    from bayes_fem.fem.fields import FieldLike
    from bayes_fem.fem.sensors import Sensors
    from bayes_fem.spectral import SineSensors

type Data = Readings | FieldLike
"""What `InverseProblem.condition` takes."""
type PointSensors = Sensors | SineSensors


def are_sensors(data: object) -> TypeGuard[PointSensors]:
    return isinstance(data, Readings) and not data.is_field


def has_own_sd(data: object) -> bool:
    return isinstance(data, Readings) and data.sd is not None


def frozen_data(data: Data, space: Discretisation) -> Data:
    """The data as they are now, unaffected by later changes to the user's arrays. Collective."""
    if isinstance(data, Readings):
        return data.with_owned_values(data.owned_values)
    return space.interpolate(data, "the observed field")


def noise_name(data: Data) -> str:
    """What 1/√n is called in results."""
    return "noise_factor" if has_own_sd(data) else "noise_sd"


def known_precision(data: Data, n: float | None, learn: bool) -> float | None:
    """n, or None if it is to be learned: on request, or because nothing else gives it."""
    if n is not None:
        if has_own_sd(data):
            raise InputError("the sensors have their own sd, so n must be left out")
        if learn:
            raise InputError("n fixes the noise level, so that cannot be learned as well")
        return positive(n, "n")
    if not are_sensors(data):
        raise InputError(
            "field data need a number for n: in the continuum a field fixes its noise level "
            "exactly, and on a mesh an estimate of it would only reflect the mesh"
        )
    return 1.0 if has_own_sd(data) and not learn else None


def with_precision(data: Data, n: float) -> tuple[Data, float | None]:
    """The data and the n to condition on. Sensors' own sd are divided by √n."""
    if isinstance(data, Readings) and data.sd is not None:
        return data.with_sd(data.sd / n**0.5), None
    return data, n
