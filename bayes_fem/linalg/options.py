"""The options that every solve is given."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal

from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.errors import InputError, positive
from bayes_fem.linalg.memory import MemoryBudget

type Method = Literal["auto", "iterative", "direct"]

_INNER_PREFIX = "bayes_fem_inner_"


@dataclass(frozen=True)
class SolverOptions:
    """How accurately, how often and by what means something is to be solved.

    Attributes:
        rtol: The relative error allowed, in the L² norm.
        method: "direct" factorises, "iterative" uses multigrid, "auto" takes the quicker.
        petsc: Options for the outer Krylov solver, which also reads PETSc's under `prefix`.
        needed: A looser tolerance that will do, where rounding keeps a solve from reaching rtol.
        solves: About how many right-hand sides there will be. Many of them pay for factors.
        memory: The budget in GB for each rank. None stands for what the machine has.
        solver: The name or class of a solver to use in place of the quickest.
        keeps_solver: A posterior keeps the solver of its mean, for its `mesh_error` to use.
        inner_share: The elliptic solves behind an operator's action may err by this share of rtol.
            A rough input is far larger than its low modes, and these decide a smoothed result.
        noise: The least sd of the data over the size of their values, if that is known. A
            nonlinear model chooses its steps in time by it.
    """

    rtol: float = 1e-6
    method: Method = "auto"
    petsc: Mapping[str, object] = field(default_factory=dict)
    prefix: str = _INNER_PREFIX
    needed: float = 0.0
    solves: float = 1
    memory: float | None = None
    solver: str | type | None = None
    keeps_solver: bool = False
    noise: float | None = None
    inner_share: float = 1e-3

    def __post_init__(self) -> None:
        if not 1e-12 <= self.rtol < 1:
            raise InputError(f"rtol must be at least 1e-12 and below 1, not {self.rtol}")
        if self.method not in ("auto", "iterative", "direct"):
            raise InputError(f"method must be 'auto', 'iterative' or 'direct', not {self.method!r}")
        if self.memory is not None:
            positive(self.memory, "memory, in GB for each rank,")

    @property
    def acceptable(self) -> float:
        """The largest relative error with which a result may be returned."""
        return max(self.needed, self.rtol)

    @property
    def rounding(self) -> float:
        """The relative error that may be left to rounding, without any effort to mend it."""
        return self.acceptable / 100

    def budget(self, comm: MPI.Intracomm) -> MemoryBudget:
        """The memory that the ranks of a communicator may use. Collective."""
        return MemoryBudget.of(self.memory, comm)

    def inner(self) -> "SolverOptions":
        """The options for a solve inside another: these, without the user's PETSc options."""
        return replace(self, petsc={}, prefix=_INNER_PREFIX)

    def tighter(self, factor: float) -> "SolverOptions":
        """The options for an inner solve with `factor` times the tolerance, if rounding allows."""
        return replace(self.inner(), rtol=max(self.rtol * factor, 1e-12), needed=self.acceptable)

    def with_rtol(self, rtol: float) -> "SolverOptions":
        """The options for an inner solve that needs this tolerance, whatever the user asked for."""
        return replace(self.inner(), rtol=max(rtol, 1e-12), needed=0.0)

    def for_solves(self, solves: float) -> "SolverOptions":
        """The same options for about so many right-hand sides."""
        return replace(self, solves=solves)


@contextmanager
def petsc_options(prefix: str, values: Mapping[str, object]) -> Iterator[None]:
    """Put options in PETSc's global database for a `with` block, and restore it afterwards."""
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
