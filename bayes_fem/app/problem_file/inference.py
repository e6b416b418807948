"""The table `[inference]` of a problem file."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from bayes_fem.app.problem_file.table import TomlTable

LIMITS = ("effective_draws", "max_solves", "max_seconds")
"""The keys that say only when sampling ends."""


def _whole(value: object) -> object:
    """TOML reads 1e6 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _enough(draws: int) -> int:
    from bayes_fem.sampling.run import Goal

    return Goal(draws).effective_draws


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1, lt=2**53)]


class InferenceTable(TomlTable):
    """`[inference]`: how a posterior that is not Gaussian is found."""

    method: Literal["laplace", "mcmc"] = "laplace"
    effective_draws: Annotated[Count, AfterValidator(_enough)] = 400
    max_solves: Count | None = None
    max_seconds: Annotated[float, Field(gt=0)] | None = None
    chains: Annotated[int, Field(ge=2, le=1024)] | None = None
    ranks_per_chain: Count = 1

    @model_validator(mode="after")
    def _sampler_is_named(self) -> Self:
        # Beside method = "laplace" they may stay, so that one word switches between the methods.
        if self.model_fields_set and not self.given("method"):
            raise ValueError(f'{min(self.model_fields_set)} goes with method = "mcmc"')
        return self
