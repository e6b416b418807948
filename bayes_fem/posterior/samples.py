"""Samples of a field."""

from collections.abc import Iterable, Sequence
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import batches
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Stream
from bayes_fem.model.types import Field
from bayes_fem.parallel import failing_together
from bayes_fem.posterior.pointwise import at_nodes
from bayes_fem.posterior.transform import GivenTransform, Transform

_MOST_BYTES_PER_RANK = 8e9


class Samples(Sequence[Field]):
    """A sequence of fields. They are kept in one array, and each becomes a Function when asked for.

    Indexing is collective.

    Args:
        affine: The known part that all the fields share, and their space.
        blocks: Blocks of vectors, `count` in all.

    Attributes:
        vectors: Of shape (count, this rank's entries), without the known part.
    """

    def __init__(self, affine: Affine, count: int, blocks: Iterable[Array]) -> None:
        space = affine.space
        if 8 * count * space.size > _MOST_BYTES_PER_RANK * space.comm.size:
            raise InputError(
                f"{count:,} samples of {space.size:,} unknowns are past the limit of "
                f"{_MOST_BYTES_PER_RANK / 1e9:g} GB a rank: draw them in parts, with `first`"
            )
        self.affine, self.vectors = affine, np.empty((count, len(space.root_volumes)))
        filled = 0
        for block in blocks:
            self.vectors[filled : filled + len(block)] = block
            filled += len(block)

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, index: int | slice) -> Field:
        if isinstance(index, slice):
            return Samples(self.affine, len(self.vectors[index]), [self.vectors[index]])
        return self.affine.field(self.vectors[index], f"sample_{index % max(len(self), 1)}")

    def __repr__(self) -> str:
        return f"Samples({len(self)} on {self.affine.space})"

    def at(self, points: ArrayLike) -> Array:
        """The values of all samples at points of shape (count, dimension). Collective.

        The result has the shape (samples, count), and is the same on every rank.
        """
        evaluation = self.affine.space.evaluation(points)
        return self.affine.readings(evaluation, self.vectors).reshape(len(self), *evaluation.shape)

    def transformed(self, transform: GivenTransform | None) -> "Samples":
        """The samples with a transform, such as `np.exp`, applied at each node. Collective."""
        if transform is None:
            return self
        space, whole = self.affine.space, self.affine.space.whole
        inside, outside = at_nodes(Transform.of(transform), space)

        def changed(field: Field) -> Array:
            free, fixed = space.nodal_values(space.vector(field, "")), space.boundary_values(field)
            with failing_together(space.comm):
                free, fixed = inside(free), outside(np.ravel(fixed)).reshape(np.shape(fixed))
            return whole.vector(space.nodal_function(free, "", fixed), "the transform")[None]

        return Samples(Affine(whole), len(self), map(changed, self))


def prior_samples(
    prior: GaussianMeasure,
    count: int,
    seed: int | None,
    first: int,
    tau: float,
    options: SolverOptions,
) -> Samples:
    """Samples of N(mean, τ²C0): those of the seed's series from number `first` on. Collective."""
    check_count(count, "the number of samples")
    check_count(first, "first")
    space, seed = prior.space, random.chosen_seed(seed, prior.space.comm)
    root = prior.covariance_root(options.with_rtol(1e-8).for_solves(count))
    draws = batches(space, first, first + count, "samples")
    blocks = (tau * root(space.white_noise(seed, Stream.DRAW, each)) for each in draws)
    return Samples(prior.support(), count, blocks)


def check_count(count: object, name: str) -> None:
    """Refuse anything but a whole number that is not negative. `name` is for the message."""
    if not isinstance(count, Integral) or int(count) < 0:
        raise InputError(f"{name} must be a whole number, at least 0, not {count!r}")
