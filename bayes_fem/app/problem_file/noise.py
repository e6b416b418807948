"""The table `[noise]` of a problem file."""

from typing import Self

from pydantic import model_validator

from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import (
    FIT,
    FileName,
    Fittable,
    Formula,
    Length,
    Power,
    Scale,
)
from bayes_fem.io.expressions import Expression

CORRELATION_KEYS = ("correlation_length", "correlation_matrix")


class ErrorsTable(TomlTable):
    """The level and the correlation of the errors: in `[noise]`, or in one set of data."""

    n: Fittable | None = None
    sd: Scale | None = None
    correlation_length: Length | None = None
    correlation_matrix: FileName | None = None

    @model_validator(mode="after")
    def _one_level(self) -> Self:
        for keys in (("n", "sd"), CORRELATION_KEYS):
            if len(self.given(*keys)) > 1:
                raise ValueError(f"give {' or '.join(keys)}, not both")
        return self

    @property
    def has_level(self) -> bool:
        """Whether the file gives `n` or `sd`, as a number or as "fit"."""
        return bool(self.given("n", "sd"))

    @property
    def precision(self) -> float | None:
        """The noise precision n = 1/sd², or None if it is not given or is to be fitted."""
        if self.n == FIT or self.sd == FIT:
            return None
        return self.n if self.sd is None else self.sd**-2


class NoiseTable(ErrorsTable):
    """`[noise]`: the level of the observation noise, and its colour or correlation."""

    power: Power = 0
    r: Formula = 0.0

    @property
    def is_white(self) -> bool:
        """Whether `power` and `r` are both zero, so that the noise on a field is white."""
        return self.power == 0 and Expression(self.r).constant == 0
