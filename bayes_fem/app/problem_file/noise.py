"""The table `[noise]` of a problem file."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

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
LIKELIHOOD_KEYS = {"dof": "student", "exposure": "poisson", "trials": "binomial"}
"""The key of each likelihood's own number, and that likelihood."""

type LikelihoodName = Literal["gaussian", "student", "poisson", "binomial"]


def _no_heading(value: object) -> object:
    if isinstance(value, str):
        raise ValueError(
            f"should be a number; name a column in data.columns, not {value!r:.60} here"
        )
    return value


class ErrorsTable(TomlTable):
    """The distribution of the errors: in `[noise]`, or in one set of data."""

    likelihood: LikelihoodName | None = None
    dof: Annotated[float, Field(gt=0)] | None = None
    exposure: Annotated[Length, BeforeValidator(_no_heading)] | None = None
    trials: Annotated[int, Field(ge=1, lt=2**53), BeforeValidator(_no_heading)] | None = None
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

    def check_likelihood(self, name: str | None) -> None:
        """Refuse the keys of this table that the likelihood of that name does not take."""
        for key in self.given(*LIKELIHOOD_KEYS):
            if LIKELIHOOD_KEYS[key] != name:
                raise ValueError(f'{key} goes with likelihood = "{LIKELIHOOD_KEYS[key]}"')
        if name in ("poisson", "binomial") and (keys := self.given("n", "sd")):
            raise ValueError(
                f'likelihood = "{name}" takes no {keys[0]}: counts have the scatter that their '
                "expected values give them"
            )
        if name != "gaussian" and (keys := self.given(*CORRELATION_KEYS)):
            raise ValueError(f'{keys[0]} is for Gaussian errors, not for likelihood = "{name}"')

    @property
    def size_key(self) -> Literal["exposure", "trials"] | None:
        """For counts, the key and the column that say how large each can be expected to be."""
        if self.likelihood == "poisson":
            return "exposure"
        return "trials" if self.likelihood == "binomial" else None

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

    likelihood: LikelihoodName = "gaussian"
    power: Power = 0
    r: Formula = 0.0

    @model_validator(mode="after")
    def _keys_suit_likelihood(self) -> Self:
        self.check_likelihood(self.likelihood)
        return self

    @property
    def is_white(self) -> bool:
        """Whether `power` and `r` are both zero, so that the noise on a field is white."""
        return self.power == 0 and Expression(self.r).constant == 0
