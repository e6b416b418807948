"""The Gaussian that the dynamics are split about: the prior, except where the data inform it.

It starts as the Laplace approximation. The warm-up then fits it to the draws and their gradients,
by the least Fisher divergence. That fit is exact for a Gaussian with few draws, and elsewhere it
balances the width of the posterior against its mean curvature.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.orthonormal import further_basis, thin_svd, without_components
from bayes_fem.sampling.target import Target, components, inner

# The subspace grows until the eigenvalues of the misfit's Hessian outside it sum to less than this.
_LEFT_OUT = 0.5
# A direction joins the subspace if the mean square of the force along it exceeds this.
_FELT = 0.1
# A direction leaves the subspace if its scale is within this share of the prior's.
_LIKE_THE_PRIOR = 0.01
# In a fit, the old reference counts as so many draws, and so many more for each direction.
_OLD_DRAWS, _OLD_DRAWS_PER_DIRECTION = 4, 0.1
_MOST_RANK = 1000


@dataclass(frozen=True)
class Reference:
    """The distribution of x = centre + R z for white noise z. All its methods are collective.

    Attributes:
        basis: Orthonormal rows. R stretches each by its entry of `scales`, and changes no other.
    """

    centre: Array
    basis: Array
    scales: Array

    def stretched(self, target: Target, vectors: Array, power: float = 1) -> Array:
        """A power of R times a block of vectors."""
        along = components(target, vectors, self.basis)
        return vectors + (along * (self.scales**power - 1)) @ self.basis

    def whitened(self, target: Target, positions: Array) -> Array:
        """The z of a block of positions."""
        return self.stretched(target, positions - self.centre, -1)

    def fitted(
        self, target: Target, positions: Array, gradients: Array, memory: float
    ) -> tuple["Reference", float]:
        """The reference that fits some draws, and about the target's widest sd in its units.

        Args:
            positions, gradients: Those of the draws, of shape (draws, chains, entries).
            memory: The bytes that the basis may take on all ranks together.
        """
        draws, chains, entries = positions.shape
        count = draws * chains
        x, slopes = (each.reshape(count, entries) for each in (positions, positions + gradients))
        z, g = self.whitened(target, x), self.stretched(target, slopes)
        # The gradient has the mean zero, and in a Gaussian it takes all the noise out of this mean.
        centre = self.centre + self.stretched(target, (z - g).mean(axis=0))
        most = min(count // 4, most_rank(target.size, memory) - len(self.basis))
        forces = g - z - (g - z).mean(axis=0)
        basis = np.vstack([self.basis, _directions(target, forces, self.basis, _FELT, most)])
        rank = len(basis)
        # Chains in different modes would make the target look wide, so each has its own mean.
        own = [components(target, x, basis).reshape(draws, chains, rank) for x in (z, g)]
        z, g = ((each - each.mean(axis=0)).reshape(count, rank) for each in own)
        old = (_OLD_DRAWS + _OLD_DRAWS_PER_DIRECTION * rank) * np.eye(rank)
        root, inverse = (_power(g.T @ g + old, exponent) for exponent in (0.5, -0.5))
        change = inverse @ _power(root @ (z.T @ z + old) @ root, 0.25)
        scales = np.append(self.scales, np.ones(rank - len(self.scales)))
        rotation, scales, turn = np.linalg.svd(scales[:, None] * change)
        # Position and gradient have the covariance 1, and in a Gaussian the correlation 1 as well.
        z, g = np.linalg.solve(change, z.T).T @ turn.T, g @ change @ turn.T
        sizes = np.linalg.norm(z, axis=0) * np.linalg.norm(g, axis=0)
        correlations = (np.vecdot(z.T, g.T) + 1) / (sizes + 1)
        width = max(np.quantile(np.append(correlations, 1.0), 0.1), 0.1) ** -0.5
        return _pruned(centre, rotation.T, basis, scales), float(width)


def most_rank(size: int, memory: float) -> int:
    """The largest dimension of the subspace, for vectors of a size and so many bytes."""
    return int(np.clip(memory / (8 * size), 16, _MOST_RANK))


def laplace_reference(
    target: Target,
    mode: Array,
    known: Array,
    probes: Callable[[range], Array],
    curvature: Callable[[Array], Array],
    most: int,
) -> Reference:
    """The Laplace approximation, by a randomised eigendecomposition of the Hessian. Collective.

    Args:
        known: Orthonormal vectors that the subspace must hold.
        probes: Gives numbered random vectors whose covariance is the Hessian of the misfit.
        curvature: Gives the Hessian of Φ among some vectors, as a matrix.
        most: The largest dimension of the subspace.
    """
    basis, drawn = known, 0
    while (room := min(most, target.size) - len(basis)) > 0:
        count = min(max(8, len(basis) // 4), room)
        rest = without_components(
            probes(range(drawn, drawn + count)), basis, target.apply_mass, target.comm
        )
        drawn, left_out = drawn + count, inner(target, rest, rest) / count
        found = _directions(target, rest, basis, _LEFT_OUT / 100, room)
        basis = np.vstack([basis, found])
        if left_out < _LEFT_OUT or not len(found):
            break
    if not len(basis):
        return Reference(mode, basis, np.zeros(0))
    values, rotation = np.linalg.eigh(curvature(basis))
    # Next to very precise data, rounding may make the smallest eigenvalues negative.
    return _pruned(mode, rotation.T, basis, np.maximum(1 + values, 0.1) ** -0.5)


def _directions(target: Target, rows: Array, basis: Array, least: float, most: int) -> Array:
    """The principal directions of some vectors outside a basis, with a mean square over `least`."""
    products = target.apply_mass, target.comm
    for _ in range(2):
        rows = without_components(rows, basis, *products)
    count = len(rows)
    _, values, directions = thin_svd(rows, *products, rank_tolerance=1e-6)
    kept = min(int((values**2 > least * count).sum()), max(most, 0), target.size - len(basis))
    return further_basis(directions[:kept], basis, *products) if kept else basis[:0]


def _pruned(centre: Array, rotation: Array, basis: Array, scales: Array) -> Reference:
    kept = np.abs(scales - 1) > _LIKE_THE_PRIOR
    return Reference(centre, rotation[kept] @ basis, scales[kept])


def _power(matrix: Array, exponent: float) -> Array:
    """That of a symmetric, positive definite matrix."""
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-15 * values.max(initial=0)) ** exponent) @ vectors.T
