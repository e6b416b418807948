"""Looking around the prior mean, when the search for the mode finds no slope there."""

import math

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.density import Density, Point
from bayes_fem.posterior.secants import prior_product

# A small move has this length, in standard deviations of the prior.
_LENGTH = 0.1
_RANDOM_MOVES = 2
# Readings that change by less than this share of their size show only the errors of the solves.
_UNCHANGED = 1e-11


def small_moves(density: Density) -> Array:
    """Some small, smooth changes of u, as an array of the pairs of `secants`. Collective.

    The first is of one sign, and the others are random, with a fixed seed.
    """
    space = density.space
    noise = space.white_noise(0, Stream.PROBE, range(_RANDOM_MOVES))
    duals = space.apply_mass(np.vstack([np.ones(noise.shape[1]), noise]))
    pairs = np.stack([density.covariance(duals), duals], axis=1)
    return np.array([_LENGTH * x / math.sqrt(prior_product(space.comm, x, x)) for x in pairs])


def require_effect(point: Point, moves: Array) -> None:
    """Refuse a model whose readings stay as they are along the `small_moves` of u. Collective."""
    density = point.density
    for move in moves * max(1, 1 / density.tau) / _LENGTH:
        if (there := density.trial(point.vector + move, point.coefficients)) is None:
            return
        for before, after in zip(point.predictions, there.predictions, strict=True):
            change, size = (
                density.space.comm.allreduce(np.abs(x).max(initial=0), MPI.MAX)
                for x in (after - before, before)
            )
            if change > _UNCHANGED * size:
                return
    raise InputError(
        "the unknown has no effect on the readings. A coefficient acts only on a state that a "
        "source, an initial state or a wall drives, and u is not added to the source unless it is "
        "written there. Or the term with u has the weight zero, or Dirichlet conditions fix all "
        "that is read"
    )
