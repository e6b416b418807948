"""The time and the memory that a sparse factorisation would take."""

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError

FACTOR_BYTES_PER_RANK = 2.5e9


def factor_seconds(nodes: int, fields: int, dimension: int) -> float:
    """A rough cost of factorising. Only its ratios to other such estimates are used."""
    operations = fields**3 * {1: 0, 2: 36 * nodes**1.5, 3: 30 * nodes**2}[dimension]
    return 2e-6 * nodes * fields * min(dimension, 2) + operations / 25e9


def factor_bytes(nodes: int, fields: float, dimension: int) -> float:
    """A rough size of the factors, from the fill of nested dissection."""
    fill = {1: 4, 2: 5.5 * np.log2(nodes + 1), 3: 20 * nodes ** (1 / 3)}[dimension]
    return 10 * fields**2 * nodes * fill


def require_room(nodes: int, fields: int, dimension: int, comm: MPI.Comm, what: str) -> None:
    needed, limit = factor_bytes(nodes, fields, dimension), 6 * FACTOR_BYTES_PER_RANK
    if needed > limit * comm.size:
        raise InputError(
            f"{what} is solved by factorisation, which for {nodes:,} unknowns takes about "
            f"{needed / 1e9:.0f} GB: the limit is {limit / 1e9:.0f} GB a rank"
        )
