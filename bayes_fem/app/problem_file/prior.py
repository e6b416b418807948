"""The tables `[prior]`, `[unknowns]` and `[hyperprior]` of a problem file."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import (
    ByTag,
    ColumnFormula,
    Fittable,
    FormulaOrList,
    Interval,
    MatrixOrFit,
    ScaleOrList,
    Zones,
    listed,
)

MATERN_KEYS = ("range", "sd", "smoothness", "boundary", "anisotropy")


class PriorTable(TomlTable):
    """`[prior]` or an entry of `[unknowns]`: N(0, tau² A0^-alpha), Matérn, or a few values."""

    alpha: Fittable = 2.0
    tau: Fittable = 1.0
    range: Fittable | None = None
    sd: ScaleOrList | None = None
    smoothness: Fittable = 1.0
    boundary: ByTag[Literal["robin", "neumann", "dirichlet"]] = "robin"
    anisotropy: MatrixOrFit | None = None
    zones: Zones | None = None
    scalar: Literal[True] | None = None
    time_range: Fittable | None = None
    time_smoothness: Annotated[float, Field(gt=0, le=10)] | None = None
    time_steps: Annotated[int, Field(ge=1, lt=4000)] | None = None
    mean: FormulaOrList | None = None
    trend: Annotated[list[ColumnFormula], BeforeValidator(listed)] = []

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if not self.varies and (keys := self.given("time_smoothness", "time_steps")):
            raise ValueError(f"{keys[0]} goes with time_range")
        if few := self.given("zones", "scalar"):
            others = self.given("alpha", "tau", *(key for key in MATERN_KEYS if key != "sd"))
            if others := few[1:] + others:
                raise ValueError(f"with {few[0]} the prior has sd and mean, and no {others[0]}")
            if self.sd is None:
                raise ValueError(f'{few[0]} needs sd, a number or "fit"')
        if self.zones is None and (
            lists := [k for k in ("sd", "mean") if isinstance(getattr(self, k), list)]
        ):
            raise ValueError(f"{lists[0]} is a list only with zones")
        if few:
            return self
        matern, spectral = self.given(*MATERN_KEYS), self.given("alpha", "tau")
        if matern and spectral:
            raise ValueError(f"{matern[0]} is for a Matérn prior, which takes no {spectral[0]}")
        if matern and len(self.given("range", "sd")) < 2:
            raise ValueError('a Matérn prior needs range and sd, each a number or "fit"')
        return self

    @property
    def is_matern(self) -> bool:
        """Whether the prior is a Matérn field, rather than a power of A0."""
        return self.range is not None

    @property
    def has_few_values(self) -> bool:
        """Whether the unknown is one number, or one for each zone, rather than a field."""
        return bool(self.zones or self.scalar)

    @property
    def varies(self) -> bool:
        """Whether the unknown varies in time."""
        return self.time_range is not None

    @property
    def scale_key(self) -> str:
        """The key that holds the prior's scale: "tau" for a power of A0, and otherwise "sd"."""
        return "tau" if self.sd is None else "sd"

    @property
    def scale(self) -> Fittable:
        """The factor that multiplies draws from the prior, or "fit"."""
        return 1.0 if isinstance(self.sd, list) else self.sd or self.tau

    @property
    def unused(self) -> set[str]:
        """The keys that belong to the other kind of prior, and so do not apply."""
        if self.has_few_values:
            return {"alpha", "tau", *MATERN_KEYS} - {"sd"}
        return {"alpha", "tau"} if self.is_matern else set(MATERN_KEYS)


class HyperpriorTable(TomlTable):
    """`[hyperprior]`: 95% prior intervals of the hyperparameters, and the number of draws."""

    tau: Interval | None = None
    sd: Interval | None = None
    noise_sd: Interval | None = None
    draws: int = Field(default=1000, ge=4, le=100_000, multiple_of=4)
