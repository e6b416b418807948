"""The covariance K, under the prior, of weighted series of readings; and the inverse of K + λ.

The readings of one place are first reduced to the few *combinations* that depend on u. Their
covariance then takes one product with the prior for each row of the observation's basis, in space
alone. So the work on the mesh follows neither the number of readings nor the times of u.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from mpi4py import MPI
from scipy import linalg, sparse

from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.model.batches import batches
from bayes_fem.model.factored import FactoredObservation, Separable
from bayes_fem.model.prior import GaussianMeasure

# From so many combinations on, eigenvectors cost far more than all else, and are avoided.
_MANY = 1000
# After so many values of λ, a search is under way, which one decomposition serves for less.
_MOST_FACTORISATIONS = 2
# K is sketched from so many combinations on, unless the tolerance is too fine for its rounding.
_FEWEST_SKETCHED, _FINEST_SKETCH, _BLOCK = 400, 1e-4, 48
# What is left out of K has these shares of the tolerance as its size, next to that of the readings.
_OF_SKETCH, _OF_PLACE = 1 / 30, 1 / 5


@dataclass(frozen=True)
class Modes:
    """K + λ in its eigenvectors. The methods of `Cholesky` are the same.

    Attributes:
        rotation: The eigenvectors, as columns, in terms of the combinations.
        squares: The eigenvalues of K, falling.
    """

    rotation: Array
    squares: Array
    lam: float

    def amplitudes(self, combinations: Array) -> Array:
        """The coordinates in which the other methods work."""
        return combinations @ self.rotation

    def combinations(self, amplitudes: Array) -> Array:
        """The transpose of `amplitudes`."""
        return amplitudes @ self.rotation.T

    def solve(self, amplitudes: Array) -> Array:
        """(K + λ)⁻¹ times each row."""
        return amplitudes / (self.squares + self.lam)

    def covariances(self, amplitudes: Array) -> Array:
        """Those between all pairs of rows, under K."""
        return amplitudes * self.squares @ amplitudes.T

    def log_determinant(self) -> float:
        """That of 1 + K/λ."""
        return float(np.log1p(self.squares / self.lam).sum())

    def inverse_root(self, rtol: float) -> Array:
        """Rows R with RᵀR = (K + λ)⁻¹, without those in which K is too faint to matter."""
        count = np.count_nonzero(np.cumsum(self.squares[::-1]) > rtol * self.lam)
        return np.eye(count, len(self.squares)) / np.sqrt(self.squares + self.lam)


@dataclass(frozen=True)
class Cholesky:
    """K + λ by its `lower` factor. `Modes` documents the methods."""

    lower: Array
    lam: float

    def amplitudes(self, combinations: Array) -> Array:
        """They are the combinations."""
        return combinations

    combinations = amplitudes

    def solve(self, amplitudes: Array) -> Array:
        """(K + λ)⁻¹ times each row."""
        return linalg.cho_solve((self.lower, True), amplitudes.T, check_finite=False).T

    def covariances(self, amplitudes: Array) -> Array:
        """Those between all pairs of rows, under K."""
        roots = amplitudes @ self.lower
        return roots @ roots.T - self.lam * amplitudes @ amplitudes.T

    def log_determinant(self) -> float:
        """That of 1 + K/λ."""
        return float(np.log(self.lower.diagonal() ** 2 / self.lam).sum())

    def inverse_root(self, rtol: float) -> Array:
        """Rows R with RᵀR = (K + λ)⁻¹."""
        return linalg.lapack.dtrtri(self.lower, lower=True)[0]


class ReadingCovariance:
    """K, for the readings times `roots`. Creating it and its methods are collective.

    Args:
        roots: Those of the weights of all readings.
        rtol: The share of the size of the readings that may be left out.
        in_space: The covariance of u at one time, on dual vectors.

    Attributes:
        combinations: Orthonormal columns, each of which combines readings of one place.
        images: The covariance of u at one time with each row of the basis, or of a sketch.
        sketch: Rows F with K = FᵀF, whose images those are; or None.
        is_refined: Whether the small eigenvalues have been computed anew, among themselves.
    """

    def __init__(
        self,
        observation: FactoredObservation,
        prior: GaussianMeasure,
        roots: Array,
        rtol: float,
        in_space: Map,
    ) -> None:
        self.prior, self.roots, self._rtol, self.is_refined = prior, roots, rtol, False
        self._comm, self._rows = observation.space.comm, [x.rows for x in observation.series]
        self._in_time = prior.in_time if isinstance(prior, Separable) else np.eye(1)
        self._last: tuple[tuple[float, float], Cholesky] | None = None
        self._factorisations, self.sketch = 0, None
        blocks, self._weights = _reduced(observation, roots)
        count, basis = sum(map(len, self._weights)), observation.basis
        self._row_count = len(basis)
        if observation.times == 1 and count >= _FEWEST_SKETCHED and rtol >= _FINEST_SKETCH:
            self.sketch, self.images = self._sketched(basis, in_space)
        else:
            space = (prior.in_space if isinstance(prior, Separable) else prior).space
            self.images = np.empty(basis.shape)
            for batch in batches(space, 0, len(basis), "responses"):
                self.images[batch.start : batch.stop] = in_space(basis[batch.start : batch.stop])
            self._products = _products(self.images, basis, self._comm)
            if count >= _MANY and observation.times > 1 and len(basis) > len(blocks):
                turns = self._comm.bcast(self._principal_axes() if self._comm.rank == 0 else None)
                blocks = list(map(np.matmul, blocks, turns))
                pairs = zip(turns, self._weights, strict=True)
                self._weights = [np.tensordot(turn.T, own, 1) for turn, own in pairs]
        self._is_whole = self.sketch is None and count == sum(map(len, self._weights))
        order = np.argsort(np.concatenate([each.readings for each in observation.series]))
        self.combinations = sparse.block_diag(list(map(sparse.csr_array, blocks)), "csr")[order]

    def serves(self, rtol: float) -> bool:
        """Whether it leaves out no more than this tolerance allows."""
        return self._is_whole or self._rtol <= rtol

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """The eigenvectors, as columns, and the falling eigenvalues."""
        found = None
        if self._comm.rank == 0 and self.sketch is not None:
            rotation, values, _ = np.linalg.svd(self.sketch.T, full_matrices=False)
            found = rotation, values**2
        elif self._comm.rank == 0:
            squares, rotation = linalg.eigh(self._matrix, driver="evd", overwrite_a=True)
            found = rotation[:, ::-1].copy(), np.maximum(squares[::-1], 0)
            del self._matrix
        self._last = None
        return self._comm.bcast(found)

    def cholesky(self, factor: float, lam: float, most: float) -> Cholesky | None:
        """That of factor K + λ; None if the `spectrum` is better, or K exceeds `most` times λ."""
        if self._last is not None and self._last[0] == (factor, lam):
            return self._last[1]
        is_served = "spectrum" in vars(self) or self.sketch is not None
        is_large = self.combinations.shape[1] >= _MANY
        if is_served or not is_large or self._factorisations >= _MOST_FACTORISATIONS:
            return None
        found, self._last = None, None
        if self._comm.rank == 0 and factor * self._matrix.trace() <= most * lam:
            shifted = factor * self._matrix
            shifted[np.diag_indices_from(shifted)] += lam
            lower, failure = linalg.lapack.dpotrf(shifted, lower=True, overwrite_a=True)
            found = None if failure else Cholesky(lower, lam)
        if (found := self._comm.bcast(found) if self._comm.size > 1 else found) is not None:
            self._last, self._factorisations = ((factor, lam), found), self._factorisations + 1
        return found

    @cached_property
    def _matrix(self) -> Array:
        """At least the lower triangle of K."""
        weights, rows, products = self._weights, self._rows, self._products
        if len(self._in_time) == 1:
            return self._to_rows @ (self._to_rows @ products).T
        if all(each.shape[2] == 1 for each in weights):
            firsts = np.repeat([each.start for each in rows], list(map(len, weights)))
            hats = np.concatenate(weights)[..., 0]
            return hats @ self._in_time @ hats.T * products[np.ix_(firsts, firsts)]
        ends = np.cumsum([0, *map(len, weights)])
        matrix, places = np.zeros((ends[-1],) * 2, order="F"), list(map(slice, ends[:-1], ends[1:]))
        for i, own in enumerate(weights):
            timed = self._in_time @ own
            for j in range(i, len(weights)):
                matrix[places[j], places[i]] = _block(weights[j], products[rows[j], rows[i]], timed)
        return matrix

    @cached_property
    def _to_rows(self) -> sparse.csr_array:
        """From the rows of the basis to the combinations, for a steady u."""
        blocks = sparse.block_diag([sparse.csr_array(each[:, 0]) for each in self._weights], "csr")
        columns = np.concatenate([np.arange(each.start, each.stop) for each in self._rows])
        entries = blocks.data, columns[blocks.indices], blocks.indptr
        return sparse.csr_array(entries, (blocks.shape[0], self._row_count))

    def _principal_axes(self) -> list[Array]:
        """For each place, the mixtures of its combinations whose variance is not negligible."""
        found = [
            np.linalg.eigh(_block(own, self._products[rows, rows], self._in_time @ own))
            for own, rows in zip(self._weights, self._rows, strict=True)
        ]
        allowed = (_OF_PLACE * self._rtol) ** 2 * np.mean([squares.sum() for squares, _ in found])
        return [
            axes[:, np.cumsum(squares + 1e-15 * squares.sum()) >= allowed]
            for squares, axes in found
        ]

    def _sketched(self, basis: Array, in_space: Map) -> tuple[Array, Array]:
        """Nyström's approximation from random combinations, which is that for a projection of u.

        Each combination, given the others, measures the trace of what is still missing.
        """
        comm, to_rows, random = self._comm, self._to_rows, np.random.default_rng(0)
        sketch, images, allowed = np.zeros((0, to_rows.shape[0])), basis[:0], None
        while True:
            probes = random.normal(size=(_BLOCK, to_rows.shape[0]))
            added = in_space(probes @ to_rows @ basis)
            seen = comm.allreduce(added @ basis.T) @ to_rows.T
            allowed = allowed or (_OF_SKETCH * self._rtol) ** 2 * np.vecdot(probes, seen).mean()
            known = probes @ sketch.T
            added, seen = added - known @ images, seen - known @ sketch
            squares, axes = comm.bcast(np.linalg.eigh((seen @ probes.T + probes @ seen.T) / 2))
            kept = squares > (allowed := comm.bcast(allowed)) / 10
            step = (axes[:, kept] / np.sqrt(squares[kept])).T
            sketch, images = np.vstack([sketch, step @ seen]), np.vstack([images, step @ added])
            if not kept.all() or comm.bcast(np.mean(1 / (step**2).sum(axis=0)) <= allowed):
                return sketch, images


def _reduced(observation: FactoredObservation, roots: Array) -> tuple[Sequence[Array], list[Array]]:
    """For each place, orthonormal combinations of its readings that hold all of u, with weights."""
    blocks, reduced = [], []
    for each in observation.series:
        count, times, rows = each.weights.shape
        weighted = roots[each.readings, None] * each.weights.reshape(count, times * rows)
        block, rest = np.linalg.qr(weighted) if count > times * rows else (np.eye(count), weighted)
        blocks.append(block)
        reduced.append(rest.reshape(len(rest), times, rows))
    return blocks, reduced


def _products(images: Array, basis: Array, comm: MPI.Comm) -> Array:
    """The covariance between the rows of the basis, at one time."""
    products = np.zeros((len(basis),) * 2)
    for start in range(0, len(basis), 256):
        stop = start + 256
        products[start:stop, :stop] = images[start:stop] @ basis[:stop].T
    comm.Allreduce(MPI.IN_PLACE, products)
    return np.tril(products) + np.tril(products, -1).T


def _block(left: Array, products: Array, right: Array) -> Array:
    """The covariance between two places, of which the `right` has been correlated in time."""
    count, times, rows = left.shape
    across = (left.reshape(count * times, rows) @ products).reshape(count, times * right.shape[2])
    return across @ right.reshape(len(right), across.shape[1]).T
