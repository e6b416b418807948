"""The L² norms of products of operators, without their matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.orthonormal import without_components
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.studies.scale import gram, l2_norms

STEPS = 8
# A norm is given up if the operator and its transpose disagree by more than this share of it.
_LOST_IN_ROUNDING = 0.05


@dataclass(frozen=True)
class Product:
    """The operator left · shared · right, where `product_norms` supplies the shared factor.

    Attributes:
        left, right: Self-adjoint maps between vectors. As in a formula, the last acts first.
    """

    left: Sequence[Map] = ()
    right: Sequence[Map] = ()


@dataclass(frozen=True)
class Norm:
    """An estimate of an operator norm, from below.

    Attributes:
        value: NaN if rounding errors hide it.
        error: What the last third of the Lanczos steps added, plus the error of the operators.
    """

    value: float
    error: float

    def power(self, exponent: float, factor: float = 1.0) -> "Norm":
        """factor · norm^exponent, with its error."""
        value = factor * self.value**exponent
        return Norm(value, abs(exponent) * value * self.error / self.value)


def product_norms(
    space: Discretisation,
    products: Sequence[Product],
    shared: Map | None = None,
    steps: int = STEPS,
) -> list[Norm]:
    """Estimate the L² norm of each product T by Lanczos's method on TᵀT. Collective.

    All products advance in step, so that the shared operator, a posterior solve, works on one
    block for all of them. SLEPc takes one operator at a time, and would stop on the residual of a
    vector, which converges far later than the value where the spectrum is continuous.

    Args:
        space: The space that all operators act on.
        products: The outer factors of each T.
        shared: The self-adjoint middle factor of all of them; by default the identity.
        steps: The number of Lanczos steps.
    """

    def apply(block: Array, transposed: bool) -> Array:
        before = [each.left if transposed else each.right[::-1] for each in products]
        after = [each.right if transposed else each.left[::-1] for each in products]
        block = _in_turn(before, block)
        if shared is not None:
            # A block is solved to one tolerance, so its rows must be alike in size.
            sizes = l2_norms(space, block)[:, None] + 1e-300
            block = sizes * shared(block / sizes)
        return _in_turn(after, block)

    steps = min(steps, space.size)
    block = np.repeat(space.white_noise(0, Stream.DRAW, [0]), len(products), axis=0)
    bases, images, round_trips = (
        np.zeros((len(products), steps, block.shape[1])) for _ in range(3)
    )
    for step in range(steps):
        bases[:, step] = [
            _new_direction(space, basis[:step], vector)
            for basis, vector in zip(bases, block, strict=True)
        ]
        images[:, step] = apply(bases[:, step], transposed=False)
        round_trips[:, step] = block = apply(images[:, step], transposed=True)
    return [_ritz_norm(space, *each) for each in zip(bases, images, round_trips, strict=True)]


def _in_turn(actions: Sequence[Sequence[Map]], block: Array) -> Array:
    """Apply to each row of a block its own sequence of maps."""
    rows = []
    for maps, row in zip(actions, block, strict=True):
        for action in maps:
            row = action(row)
        rows.append(row)
    return np.array(rows)


def _new_direction(space: Discretisation, basis: Array, vector: Array) -> Array:
    """The next Lanczos vector, or zero if the vector adds nothing to the orthonormal basis."""
    size = l2_norms(space, vector)
    # The second pass removes what rounding left of the basis.
    for _ in range(2):
        vector = without_components(vector, basis, space.apply_mass, space.comm)
    rest = l2_norms(space, vector)
    return vector / rest if rest > 1e-12 * size else 0 * vector


def _ritz_norm(space: Discretisation, basis: Array, images: Array, round_trips: Array) -> Norm:
    """The norm of T on the span of a basis, from the basis's images under T and under TᵀT."""
    squares = gram(space, images, space.apply_mass(images))
    early, last = (
        float(np.sqrt(linalg.eigvalsh(squares[:count, :count])[-1]))
        for count in (max(2 * len(basis) // 3, 1), len(basis))
    )
    by_transpose = gram(space, basis, space.apply_mass(round_trips))
    mismatch = float(np.abs(by_transpose - squares).max()) / last
    if mismatch > _LOST_IN_ROUNDING * last:
        return Norm(np.nan, np.nan)
    return Norm(last, last - early + mismatch)
