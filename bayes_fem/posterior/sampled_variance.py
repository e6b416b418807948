"""The posterior variance at every node, from samples.

Plain sampling needs 1 / (2 rtol²) draws. For an observed field, `controlled_variance` needs fewer.
For readings on a large mesh, those of `rough_variance` are far cheaper than the solver's.

A smooth field, such as a state, has most of its variance in a few modes. What some functionals of
it explain is then found exactly, by a solve for each, and only the rest is sampled.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import further_basis
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.differential import LinearMap
from bayes_fem.posterior.controlled_variance import controlled_variance
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.rough_estimates import rough_variance
from bayes_fem.posterior.view import View
from bayes_fem.solvers.equations import NormalEquations, Quantity

_FIRST_DRAWS = 32
# Modes are worth solving for if a few samples explain this share of the variance of another.
_LEAST_EXPLAINED = 0.25
# A mode with less than this share of the largest variance would show the solver's errors.
_LEAST_MODE, _MODE_RTOL = 1e-4, 1e-7


def draws_for(rtol: float) -> int:
    """How many independent draws give an sd with the relative standard error rtol."""
    return math.ceil(0.5 / rtol**2)


def sampled_variance(
    equations: NormalEquations,
    n: float,
    of: Quantity | View,
    options: SolverOptions,
    rtol: float,
    seed: int,
) -> Estimate[Array]:
    """The variance at this rank's free nodes, with the sd to a share rtol at each. Collective."""
    # The solver's error need only be small next to that of sampling.
    loose = options.with_rtol(max(options.rtol, rtol / 30))
    view, draws = of if isinstance(of, View) else View(of), draws_for(rtol)
    if view.model is None and (
        estimate := controlled_variance(equations, n, view.block, loose, rtol, seed)
    ):
        return estimate
    if estimate := rough_variance(equations, n, view, loose.for_solves(draws), rtol, seed):
        return estimate
    sampler = _Sampler(equations, n, view, loose.for_solves(draws), seed)
    first = sampler.drawn(min(draws, _FIRST_DRAWS))
    if (
        draws > 4 * _FIRST_DRAWS
        and _explained_share(first, equations.space.comm) > _LEAST_EXPLAINED
    ):
        # The first solver is dropped before the next is set up, which needs more digits.
        tight = options.with_rtol(_MODE_RTOL).for_solves(draws / 4)
        sampler = _Sampler(equations, n, view, tight, seed, len(first))
        return _with_modes(sampler, first, draws)
    variance = ((first**2).sum(axis=0) + sampler.squares(draws - len(first))) / draws
    return Estimate(variance, variance * math.sqrt(2 / draws), False)


class _Sampler:
    """Samples of a field's nodal values, less what some functionals of it explain. Collective.

    Attributes:
        explained: The exact variance, at each node, of what the functionals explain.
    """

    def __init__(
        self,
        equations: NormalEquations,
        n: float,
        view: View,
        options: SolverOptions,
        seed: int,
        first: int = 0,
    ) -> None:
        self.space, self._block, self._seed, self._next = (
            view.space(equations),
            view.block,
            seed,
            first,
        )
        self._covariance, self._equations, self._view = (
            Covariance(equations, n, options),
            equations,
            view,
        )
        # The functionals are independent with variance 1, and the modes are their covariances.
        self._functionals, self._modes = np.zeros((2, 0, len(self.space.root_volumes)))
        self.explained = np.zeros(len(self.space.root_volumes))

    def drawn(self, count: int) -> Array:
        """So many further samples, as rows."""
        return np.vstack(list(self._batches(count)))

    def squares(self, count: int) -> Array:
        """The sum of the squares of so many further samples."""
        return sum(((each**2).sum(axis=0) for each in self._batches(count)), 0 * self.explained)

    def explain(self, functionals: Array) -> None:
        """Take out what further functionals of the nodal values explain."""
        comm, parts = self.space.comm, batches(self.space, 0, len(functionals), "modes")
        functionals = functionals - comm.allreduce(functionals @ self._modes.T) @ self._functionals
        found = (self._covariance.respond(self._pulled(functionals[x]), self._block) for x in parts)
        modes = self._rest(np.vstack([self._pushed(each.of(self._block)) for each in found]))
        products = comm.allreduce(functionals @ modes.T)
        variances, axes = comm.bcast(np.linalg.eigh((products + products.T) / 2))
        is_kept = variances > _LEAST_MODE * variances[-1]
        mixing = (axes[:, is_kept] / np.sqrt(variances[is_kept])).T
        self._functionals = np.vstack([self._functionals, mixing @ functionals])
        self._modes = np.vstack([self._modes, mixing @ modes])
        self.explained = (self._modes**2).sum(axis=0)

    def solved(self, is_wanted: NDArray[np.bool_]) -> Array:
        """The exact variances at some of this rank's nodes, from a solve for each."""
        comm, count = self.space.comm, int(is_wanted.sum())
        numbers = np.full(len(is_wanted), -1)
        numbers[is_wanted] = comm.scan(count) - count + np.arange(count)
        return self._covariance.variances(
            lambda batch: self._pulled(unit_vectors(batch, numbers)),
            comm.allreduce(count),
            self._block,
        )[numbers[is_wanted]]

    @cached_property
    def _map(self) -> LinearMap:
        return self._view.map(self._equations, self._covariance.options)

    def _batches(self, count: int) -> Iterator[Array]:
        first, self._next = self._next, self._next + count
        larger = max(self.space, self._equations.space, key=lambda space: space.size)
        for batch in batches(larger, first, first + count, "samples"):
            found = self._covariance.fluctuations(self._seed, batch)
            yield self._rest(self._pushed(found.of(self._block)))

    def _pushed(self, vectors: Array) -> Array:
        return self.space.nodal_values(self._map.apply(vectors))

    def _pulled(self, functionals: Array) -> Array:
        # The map to the nodal values is symmetric, so it also gives the duals of point values.
        return self._map.apply_adjoint(self.space.nodal_values(functionals))

    def _rest(self, values: Array) -> Array:
        return values - self.space.comm.allreduce(values @ self._functionals.T) @ self._modes


def _explained_share(samples: Array, comm: MPI.Comm) -> float:
    """About the share of a sample's variance that the others explain, at a typical node."""
    sizes = np.linalg.norm(samples, axis=0)
    scaled = samples / np.where(sizes > 0, sizes, 1)
    squares = np.linalg.eigvalsh(comm.allreduce(scaled @ scaled.T))
    if not squares[-1] > 0:
        return 0.0
    # The distance of a row from the span of the others is given by the inverse Gram matrix.
    left = 1 / np.mean(1 / np.maximum(squares, 1e-14 * squares[-1]))
    return float(comm.bcast(1 - left / squares.mean()))


def _with_modes(sampler: _Sampler, samples: Array, draws: int) -> Estimate[Array]:
    """The variance to the accuracy of so many plain `draws`, given a few samples of the field."""
    comm, rest, usual = sampler.space.comm, (samples**2).mean(axis=0), float(draws)
    for _ in range(draws // (2 * _FIRST_DRAWS)):
        # In units of each node's sd, the modes favour no part of the domain.
        variance = sampler.explained + rest
        weights = (variance > 0) / np.sqrt(np.where(variance > 0, variance, 1))
        basis = further_basis(samples * weights, samples[:0], np.asarray, comm)
        if len(basis):
            sampler.explain(basis * weights)
        # Samples that chose the modes cannot also measure what those leave.
        samples = sampler.drawn(_FIRST_DRAWS)
        rest = (samples**2).mean(axis=0)
        needed = _draws_needed(sampler.explained, rest, draws)
        wanted, cost = _cheapest(needed, len(samples), comm)
        before, usual = usual, comm.allreduce(needed.sum()) / sampler.space.size
        # Another round takes two solves for each sample, so it must have that many to save.
        if cost < 4 * _FIRST_DRAWS or usual > (1 - _LEAST_EXPLAINED) * before:
            break
    rest = (len(samples) * rest + sampler.squares(wanted - len(samples))) / wanted
    variance, error = sampler.explained + rest, rest * math.sqrt(2 / wanted)
    # Next to a sensor or a wall the modes explain little, so those few nodes are solved for.
    is_left = _draws_needed(sampler.explained, rest, draws) > wanted
    variance[is_left], error[is_left] = sampler.solved(is_left), 0.0
    return Estimate(variance, error, False)


def _draws_needed(explained: Array, rest: Array, draws: int) -> Array:
    """How many samples of the rest give each node the accuracy of so many plain `draws`."""
    return draws * (rest / np.maximum(explained + rest, 1e-300)) ** 2


def _cheapest(needed: Array, least: int, comm: MPI.Comm) -> tuple[int, float]:
    """The number of samples for which they and the nodes that need more are fewest, and the sum."""
    most = comm.allreduce(int(needed.max(initial=0)), op=MPI.MAX) + 1
    counts = np.arange(least, max(most, least) + 1)
    costs = counts + comm.allreduce(len(needed) - np.searchsorted(np.sort(needed), counts, "right"))
    return int(counts[costs.argmin()]), float(costs.min())
