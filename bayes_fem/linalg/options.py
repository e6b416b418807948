"""What a user may say about the solvers."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from petsc4py import PETSc

from bayes_fem.errors import InputError

type Method = Literal["auto", "iterative", "direct"]


@dataclass(frozen=True)
class SolverOptions:
    """The accuracy of a solve, its method, and the PETSc options of its outer Krylov solver."""

    rtol: float = 1e-6
    method: Method = "auto"
    petsc: Mapping[str, object] = field(default_factory=dict)
    prefix: str = "bayes_fem_inner_"
    needed: float = 0.0
    """A looser tolerance that will do, where rounding errors keep a solve from reaching rtol."""

    def __post_init__(self) -> None:
        if not 1e-12 <= self.rtol < 1:
            raise InputError(f"rtol must be at least 1e-12 and below 1, not {self.rtol}")
        if self.method not in ("auto", "iterative", "direct"):
            raise InputError(f"method must be 'auto', 'iterative' or 'direct', not {self.method!r}")

    @property
    def acceptable(self) -> float:
        """The largest relative error with which a result may be returned."""
        return max(self.needed, self.rtol)

    @property
    def rounding(self) -> float:
        """The relative error that may be left to rounding, without any effort to mend it."""
        return self.acceptable / 100

    def inner(self) -> "SolverOptions":
        """The options of the solves inside an outer iteration."""
        return SolverOptions(self.rtol, self.method, needed=self.needed)

    def tighter(self, factor: float) -> "SolverOptions":
        """For inner solves whose errors will be amplified."""
        return SolverOptions(max(self.rtol * factor, 1e-12), self.method, needed=self.acceptable)


@contextmanager
def petsc_options(prefix: str, values: Mapping[str, object]) -> Iterator[None]:
    """Put options in PETSc's global database, and leave it as it was found."""
    database = PETSc.Options(prefix)
    earlier = {name: database[name] for name in values if name in database}
    for name, value in values.items():
        database[name] = value
    try:
        yield
    finally:
        for name in values:
            del database[name]
        for name, value in earlier.items():
            database[name] = value
