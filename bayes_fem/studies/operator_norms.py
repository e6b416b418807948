"""The L² norms of products of operators, without their matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.operators import Action
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.gaussian import Stream
from bayes_fem.studies.scale import gram, inner

STEPS = 8
# The operator and its transpose may disagree by this share of the norm.
_LOST_IN_ROUNDING = 0.05


@dataclass(frozen=True)
class Product:
    """left · shared · right, of self-adjoint maps that are written as in a formula."""

    left: Sequence[Action] = ()
    right: Sequence[Action] = ()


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
    shared: Action | None = None,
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
            sizes = np.sqrt(inner(space, block, block))[:, None] + 1e-300
            block = sizes * shared(block / sizes)
        return _in_turn(after, block)

    steps = min(steps, space.pencil.size)
    block = np.repeat(space.white_noise(0, Stream.DRAW, [0]), len(products), axis=0)
    bases, images, returns = (np.zeros((len(products), steps, block.shape[1])) for _ in range(3))
    for step in range(steps):
        bases[:, step] = [
            _new_direction(space, basis[:step], vector)
            for basis, vector in zip(bases, block, strict=True)
        ]
        images[:, step] = apply(bases[:, step], transposed=False)
        returns[:, step] = block = apply(images[:, step], transposed=True)
    return [_ritz_norm(space, *each) for each in zip(bases, images, returns, strict=True)]


def _in_turn(actions: Sequence[Sequence[Action]], block: Array) -> Array:
    rows = []
    for chain, row in zip(actions, block, strict=True):
        for action in chain:
            row = action(row)
        rows.append(row)
    return np.array(rows)


def _new_direction(space: Discretisation, basis: Array, vector: Array) -> Array:
    """Orthonormal to the basis, or zero if the vector adds nothing to it."""
    size = np.sqrt(inner(space, vector, vector))
    for _ in range(2):
        vector = vector - gram(space, basis, space.pencil.load(vector)) @ basis
    rest = np.sqrt(inner(space, vector, vector))
    return vector / rest if rest > 1e-12 * size else 0 * vector


def _ritz_norm(space: Discretisation, basis: Array, images: Array, returns: Array) -> Norm:
    squares = gram(space, images, space.pencil.load(images))
    early, last = (
        float(np.sqrt(linalg.eigvalsh(squares[:count, :count])[-1]))
        for count in (max(2 * len(basis) // 3, 1), len(basis))
    )
    by_transpose = gram(space, basis, space.pencil.load(returns))
    mismatch = float(np.abs(by_transpose - squares).max()) / last
    if mismatch > _LOST_IN_ROUNDING * last:
        return Norm(np.nan, np.nan)
    return Norm(last, last - early + mismatch)
