"""The table `[solver]` of a problem file."""

from typing import Annotated

from pydantic import Field

from bayes_fem.app.problem_file.table import TomlTable
from bayes_fem.app.problem_file.values import (
    PetscOption,
    SolverName,
)
from bayes_fem.linalg.options import Method


class SolverTable(TomlTable):
    """`[solver]`: how accurately, by what means and in how much memory to solve."""

    rtol: float = 1e-6
    name: SolverName | None = None
    method: Method = "auto"
    memory: Annotated[float, Field(gt=0)] | None = None
    petsc: dict[str, PetscOption] = {}
