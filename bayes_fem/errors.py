"""The failures a caller can act on. Each is raised on every rank, so none can hang a job."""


class BayesFemError(Exception):
    """Base of the errors that this package raises on purpose."""


class InputError(BayesFemError, ValueError):
    """A file, value or model cannot be used; the message names the cause."""


class ConvergenceError(BayesFemError, RuntimeError):
    """A computation did not reach its tolerance."""


class ModelWarning(UserWarning):
    """The result is right for the model as given, but the model deserves a second look."""
