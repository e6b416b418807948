"""Approximations to the first eigenfunctions of a Laplacian A0, on any discretisation."""

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.model.batches import orthonormal_basis, paired, unit_vectors
from bayes_fem.model.laplacian import Laplacian
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Stream
from bayes_fem.studies.scale import gram, l2_norms

_STEPS, _STEPS_WITHIN_SPAN = 4, 60
# The last modes of a block converge slowly, so it has this share of spare ones.
_SPARE = 0.25


def low_modes(laplacian: Laplacian, count: int, seed: int = 0) -> Array:
    """Orthonormal vectors whose first k span about the first k eigenfunctions. Collective.

    They come from orthogonal iteration. An eigenvalue solver would be free to choose the signs, and
    the basis of each eigenspace, so its result would depend on the number of ranks.

    Returns:
        A block of shape (count, this rank's entries).
    """
    space = laplacian.space
    inverse = Operator(laplacian, power=-1.0).action(SolverOptions(solves=_STEPS * count))
    modes = space.white_noise(seed, Stream.DRAW, range(1, count + 1))
    for _ in range(_STEPS):
        left, values, right = thin_svd(inverse(modes), space.apply_mass, space.comm)
        # The singular vectors mix all rows. This rotation restores the span of each first k.
        modes = _gram_schmidt((left * values).T).T @ right
    # Within the span of the modes, further steps need no solves.
    projected, rotation = gram(space, inverse(modes), space.apply_mass(modes)), np.eye(len(modes))
    for _ in range(_STEPS_WITHIN_SPAN):
        rotation = _gram_schmidt(projected @ rotation)
    return rotation.T @ modes


def ritz_pairs(laplacian: Laplacian, count: int, steps: int) -> tuple[Array, Array]:
    """About the first eigenvalues, rising, and their orthonormal eigenfunctions. Collective.

    They come from `steps` inverse iterations on a block, which make the low modes very accurate
    and leave the last ones a few percent off. On a small space they are exact.
    """
    space, wanted = laplacian.space, round((1 + _SPARE) * count)
    if (known := laplacian.pencil.eigenvalues) is not None:
        first = np.argsort(known, kind="stable")[:count]
        return known[first], unit_vectors(first, np.arange(len(known)))
    if space.size < 2 * wanted:
        modes, steps = orthonormal_basis(space, range(space.size)), 1
    else:
        modes = space.white_noise(0, Stream.DRAW, range(1, wanted + 1))
    options = SolverOptions(1e-9, solves=steps * len(modes))
    inverse = Operator(laplacian, power=-1.0).action(options)
    for _ in range(steps):
        images = inverse(modes)
        duals = space.apply_mass(images)
        # The stiffness matrix times the images is the mass matrix times the modes.
        inverses, mixing = linalg.eigh(gram(space, images, duals), gram(space, modes, duals))
        modes = (mixing / np.sqrt(inverses)).T[::-1].copy() @ images
    return 1 / inverses[::-1][:count], modes[:count]


def lowest_eigenvalue(laplacian: Laplacian) -> float:
    """The least eigenvalue, to about a percent, by inverse iteration. Collective."""
    space = laplacian.space
    inverse = Operator(laplacian, power=-1.0).action(SolverOptions(1e-3, solves=_STEPS))
    mode = space.vector(1.0, "one")
    for _ in range(_STEPS):
        previous = mode / l2_norms(space, mode)
        mode = inverse(previous)
    return float(1 / paired(space, space.apply_mass(mode), previous))


def _gram_schmidt(columns: Array) -> Array:
    """The Q of a small matrix's QR factorisation, made unique by a positive diagonal of R."""
    orthogonal, triangle = np.linalg.qr(columns)
    return orthogonal * np.sign(triangle.diagonal())
