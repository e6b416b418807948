"""Normal random numbers that depend on a key, not on the order in which they are drawn.

NumPy's generators give streams. A rank that owns a scattered set of nodes cannot jump to their
places in a stream, so each number is a hash (SplitMix64) of its node's key and its draw's key.
"""

import secrets
from collections.abc import Iterable

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.special import ndtri

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array

type Keys = NDArray[np.uint64]


def keys_of(*columns: NDArray[np.integer]) -> Keys:
    """One key for each row of whole numbers."""
    keys = np.zeros(len(columns[0]), dtype=np.uint64)
    for column in columns:
        keys = _mix(keys ^ column.astype(np.uint64))
    return keys


def chosen_seed(seed: int | None, comm: MPI.Comm) -> int:
    """The given seed, or without one a fresh seed that all ranks share. Collective."""
    return comm.bcast(secrets.randbits(63)) if seed is None else seed


def sequence_of(seed: int, stream: int, draw: int) -> np.random.SeedSequence:
    """The source of the random numbers of one draw, for a user's seed."""
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number, at least 0, not {seed!r}")
    return np.random.SeedSequence(int(seed), spawn_key=(stream, draw))


def normals(keys: Keys, seed: int, stream: int, draws: Iterable[int]) -> Array:
    """Independent standard normals of shape (draws, keys)."""
    rows = []
    for draw in draws:
        salt = sequence_of(seed, stream, draw)
        bits = _mix(keys ^ salt.generate_state(1, np.uint64)) >> np.uint64(12)
        rows.append(ndtri((bits + 0.5) * 2.0**-52))
    return np.array(rows)


def signs(keys: Keys, seed: int, stream: int, draw: int) -> NDArray[np.int8]:
    """Independent signs ±1 of shape (keys, 64), one for each bit of a hash."""
    hashes = _mix(keys ^ sequence_of(seed, stream, draw).generate_state(1, np.uint64))
    bits = np.unpackbits(hashes.astype("<u8").view(np.uint8)).view(np.int8)
    return (2 * bits - 1).reshape(len(keys), 64)


def _mix(state: Keys) -> Keys:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state ^= state >> np.uint64(30)
    state *= np.uint64(0xBF58476D1CE4E5B9)
    state ^= state >> np.uint64(27)
    state *= np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return state
