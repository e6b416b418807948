"""The failures a caller can act on. Each is raised on every rank, so none can hang a job."""

import math
from numbers import Real


class BayesFemError(Exception):
    """Base of the errors that this package raises on purpose."""


class InputError(BayesFemError, ValueError):
    """A file, value or model cannot be used; the message names the cause."""


class ConvergenceError(BayesFemError, RuntimeError):
    """A computation did not reach its tolerance."""


class ModelWarning(UserWarning):
    """The result is right for the model as given, but the model deserves a second look."""


def positive(number: object, name: str) -> float:
    """A user's number as a float, refused under its `name` unless positive and finite."""
    if not isinstance(number, Real) or not 0 < float(number) < math.inf:
        raise InputError(f"{name} must be a positive, finite number, not {number!r}")
    return float(number)
