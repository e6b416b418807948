"""Orthonormal functions close to the first eigenfunctions of A0, on any discretisation."""

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.gaussian import Stream
from bayes_fem.studies.scale import gram, inner

_STEPS, _STEPS_WITHIN_SPAN = 4, 60


def long_waves(space: Discretisation, count: int, seed: int = 0) -> Array:
    """A block whose first k rows span about the first k eigenfunctions, for every k.

    It is orthogonal iteration. An eigenvalue solver would be free to choose signs,
    and bases of multiple eigenvalues, and so would give other functions on other numbers of ranks.
    """
    inverse = Operator(space, power=-1.0).action(SolverOptions(), _STEPS * count)
    waves = space.white_noise(seed, Stream.DRAW, range(1, count + 1))
    for _ in range(_STEPS):
        # The second pass restores the digits that forming a Gram matrix loses.
        waves = _orthonormal(space, _orthonormal(space, inverse(waves)))
    # Within their span, further steps need no solves.
    projected, rotation = gram(space, inverse(waves), space.pencil.load(waves)), np.eye(count)
    for _ in range(_STEPS_WITHIN_SPAN):
        rotation, triangle = np.linalg.qr(projected @ rotation)
        rotation *= np.sign(triangle.diagonal())
    return rotation.T @ waves


def lowest_eigenvalue(space: Discretisation) -> float:
    """Of A0, to a percent or so, by inverse iteration."""
    inverse = Operator(space, power=-1.0).action(SolverOptions(1e-3), _STEPS)
    wave = space.vector(1.0, "one")
    for _ in range(_STEPS):
        previous = wave / np.sqrt(inner(space, wave, wave))
        wave = inverse(previous)
    return float(1 / inner(space, wave, previous))


def _orthonormal(space: Discretisation, vectors: Array) -> Array:
    factor = linalg.cholesky(gram(space, vectors, space.pencil.load(vectors)), lower=True)
    return linalg.inv(factor) @ vectors
