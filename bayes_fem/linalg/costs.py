"""Rough costs of factorising a system of elliptic equations, and of iterating on it.

A system has `fields` unknown functions on `nodes` nodes, in a domain of the given `dimension`.
"""

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.memory import MemoryBudget


def factor_seconds(nodes: int, fields: int, dimension: int) -> float:
    """The rough time to factorise a system. Only its ratios to other such estimates matter."""
    operations = fields**3 * {1: 0, 2: 36 * nodes**1.5, 3: 8 * nodes**2}[dimension]
    return {1: 2e-6, 2: 4e-6, 3: 2e-5}[dimension] * nodes * fields + operations / 25e9


def iteration_seconds(nodes: int, fields: int, dimension: int) -> float:
    """The rough time of one multigrid solve with a system, comparable to `factor_seconds`."""
    iterations = 6 * fields
    return iterations * fields * (4e-4 + (6e-8 if dimension < 3 else 1.5e-7) * nodes)


def factor_bytes(nodes: int, fields: float, dimension: int) -> float:
    """The rough size of a system's sparse factors, from the fill of nested dissection."""
    fill = {1: 4, 2: 5.5 * np.log2(nodes + 1), 3: 20 * nodes ** (1 / 3)}[dimension]
    return 10 * fields**2 * nodes * fill


def require_room(
    nodes: int, dimension: int, budget: MemoryBudget, what: str, fields: int = 1
) -> None:
    """Raise `InputError` if the factors of an operator, named `what`, exceed the budget."""
    needed = factor_bytes(nodes, fields, dimension)
    if needed > budget.largest_factors:
        raise InputError(
            f"{what} is solved by factorisation, which for {fields * nodes:,} unknowns takes "
            f"about {needed / 1e9:.2g} GB: the memory budget allows "
            f"{budget.largest_factors / 1e9:.2g} GB"
        )
