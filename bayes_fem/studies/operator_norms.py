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
    """left · shared · right, of self-adjoint maps that are written as in a formula."""

    left: Sequence[Map] = ()
    right: Sequence[Map] = ()


@dataclass(frozen=True)
class Norm:
    """A norm approached from below. NaN stands for one that double precision cannot give."""

    value: float
    error: float
    """What the last third of the steps added, plus the error of applying the operators."""

    def power(self, exponent: float, factor: float = 1.0) -> "Norm":
        """factor · norm^exponent."""
        value = factor * self.value**exponent
        return Norm(value, abs(exponent) * value * self.error / self.value)


def product_norms(
    space: Discretisation,
    products: Sequence[Product],
    shared: Map | None = None,
    steps: int = STEPS,
) -> list[Norm]:
    """By Lanczos's method on TᵀT.

    All products advance in step, so that the shared operator, a posterior solve, works on one
    block for all of them. SLEPc takes one operator at a time, and would stop on the residual of a
    vector, which converges far later than the value where the spectrum is continuous.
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
    rows = []
    for maps, row in zip(actions, block, strict=True):
        for action in maps:
            row = action(row)
        rows.append(row)
    return np.array(rows)


def _new_direction(space: Discretisation, basis: Array, vector: Array) -> Array:
    """Orthonormal to the basis, or zero if the vector adds nothing to it."""
    size = l2_norms(space, vector)
    # The second pass removes what rounding left of the basis.
    for _ in range(2):
        vector = without_components(vector, basis, space.apply_mass, space.comm)
    rest = l2_norms(space, vector)
    return vector / rest if rest > 1e-12 * size else 0 * vector


def _ritz_norm(space: Discretisation, basis: Array, images: Array, round_trips: Array) -> Norm:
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
