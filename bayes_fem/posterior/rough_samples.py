"""Many rough samples of the posterior for readings, from which its sd field and trace follow.

With the maps of a `RoughModel`, the readings of the signs s are y = Z s + noise. What those
readings leave unexplained of the signs, s − Zᵀ (Z Zᵀ + I)⁻¹ y, gives a sample of the posterior.
Z is stored for some thousands of readings. For more, CG solves with Z Zᵀ + I.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, islice

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from scipy import linalg

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.column_functions import FallingFunction
from bayes_fem.linalg.column_matrix import COLUMNS
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import unit_vectors
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.probes import in_blocks, probe_signs
from bayes_fem.posterior.rough_model import RoughModel, inverse_of_A, prior_root
from bayes_fem.progress import progress_bar
from bayes_fem.solvers.costs import whitened_seconds
from bayes_fem.solvers.equations import NormalEquations
from bayes_fem.solvers.plan import plan
from bayes_fem.solvers.sensor_covariance import SensorWhitening

type Field = Callable[[NDArray], NDArray]
"""From a block of signs to the block of a field that they give."""

# Loading the compiled loops and setting up the solves take about so many seconds.
_SETTING_UP = 2.0
# On smaller meshes factors are about as quick, and their samples do not depend on the ranks.
_FEWEST_NODES = 4000
_MOST_ITERATIONS = 300
# A direction with less than this share of the largest energy is lost in rounding errors.
_LEAST = 1e-8
# So many entries of Z are held in double precision at a time.
_SLAB = 4_000_000


class RoughSamples:
    """Samples of N(0, B⁻¹), whose sd errs by about a share rtol. All is collective.

    Args:
        is_stored: Whether to store Z, and not to iterate.

    Raises:
        ConvergenceError: If multigrid solves poorly, or the readings are too precise.
    """

    def __init__(
        self, equations: NormalEquations, options: SolverOptions, rtol: float, is_stored: bool
    ) -> None:
        self._equations, self._rtol, self._is_stored = equations, rtol, is_stored
        for kind in (np.float32, np.float64):
            with suppress(ConvergenceError):
                self.model = RoughModel(equations, options, rtol, kind)
                if self.model.nonlinearity() <= rtol / 10:
                    return
        raise ConvergenceError("the model has no rough form that is linear to within the noise")

    @classmethod
    def if_quicker(
        cls, equations: NormalEquations, options: SolverOptions, rtol: float, draws: float
    ) -> "RoughSamples | None":
        """Those for so many draws, if they take less time than `options.solves` planned solves."""
        is_wanted = options.solver is None and equations.space.size >= _FEWEST_NODES
        if not is_wanted or (root := prior_root(equations)) is None:
            return None
        stored, iterated = _seconds(equations, options, root, draws)
        if _SETTING_UP + min(stored, iterated) < plan(equations, options).cost:
            with suppress(ConvergenceError):
                solves = equations.misfit.noise_space.size
                return cls(equations, options.for_solves(solves), rtol, stored < iterated)
        return None

    def blocks(self, field: Field, seed: int) -> Iterator[NDArray]:
        """An endless series of blocks of samples of a field. It may raise `ConvergenceError`."""
        model, observation = self.model, self.model.readings.observation
        posterior = (
            _Stored(model)
            if self._is_stored
            else _Iterated(model, self._equations, field, self._rtol)
        )
        for draw in count():
            signs = probe_signs(model.space, seed, draw)
            numbers = range(draw * signs.shape[1], (draw + 1) * signs.shape[1])
            noise = observation.normals(seed, Stream.SAMPLE_NOISE, numbers)
            yield from map(field, posterior.unexplained(signs, noise))


def _seconds(
    equations: NormalEquations, options: SolverOptions, root: FallingFunction, draws: float
) -> tuple[float, float]:
    """The rough times of so many draws with Z stored and by CG; infinite if that is ruled out."""
    space, readings = equations.space, equations.misfit.noise_space.size
    is_direct, poles = equations.forward.is_identity, 2 * (root.order % 1 > 0)
    product = 2e-8 * space.size * (root.factors + poles + (not is_direct))
    if not is_direct and inverse_of_A(equations) is None:
        product += whitened_seconds(equations) / 4
    dense = 2e-11 * readings * (space.size * (readings + 2 * draws) + readings**2 / 3)
    # Beside its part of Z, every rank holds a few matrices with a row and a column for a reading.
    needed = 8 * readings * (space.size + 4 * readings * space.comm.size)
    fits = needed < options.budget(space.comm).necessary_factors
    steps = math.inf if SensorWhitening.obstacle(equations.structure) else 8 if is_direct else 20
    return (readings + draws) * product + dense if fits else math.inf, 2 * steps * draws * product


class _Stored:
    """Conditions on the readings with Z as a dense matrix."""

    def __init__(self, model: RoughModel) -> None:
        self._model, self._comm = model, model.space.comm
        observation, nodes = model.readings.observation, len(model.space.root_volumes)
        readings = len(observation)
        self._columns, self._noise = np.empty((nodes, readings), model.kind), np.eye(readings)
        with progress_bar("sensors", readings) as task:
            for first in range(0, readings, COLUMNS):
                units = unit_vectors(range(first, first + COLUMNS), observation.owned)
                part = self._columns[:, first : first + COLUMNS]
                part[:] = model.read_transposed(units)[:, : part.shape[1]]
                task.advance(part.shape[1])
        self._slabs = np.array_split(self._columns, self._columns.size // _SLAB + 1)
        squares = self._comm.allreduce(float(np.vecdot(self._columns, self._columns).sum()))
        # Precise readings of nearly the same thing would cancel in the products with Z, so they
        # are first replaced by combinations that are far less correlated.
        if (rounding := np.finfo(model.kind).eps * squares) > 0.5:
            covariance = self._gram(model.kind) + (1 + 10 * rounding) * self._noise
            inverse = linalg.lapack.dtrtri(np.linalg.cholesky(covariance), lower=True)[0]
            self._noise = inverse.astype(model.kind)
            multiply = linalg.get_blas_funcs("trmm", [self._noise])
            for slab in self._slabs:
                slab[:] = multiply(1.0, self._noise, slab.T, lower=True, overwrite_b=True).T
        self._noise = self._noise.astype(float)
        covariance = self._gram(np.float64) + self._noise @ self._noise.T
        self._factor = linalg.cho_factor(covariance, overwrite_a=True, check_finite=False)

    def unexplained(self, signs: NDArray, noise: Array) -> Iterator[NDArray]:
        """What their readings with this noise leave of some columns, block by block."""
        kind, errors = self._model.kind, self._model.readings.observation.gathered(noise).T
        readings = self._comm.allreduce((signs := signs.astype(kind)).T @ self._columns).T
        forces = linalg.cho_solve(self._factor, readings + self._noise @ errors, check_finite=False)
        signs -= self._columns @ forces.astype(kind)
        return iter(in_blocks(signs, kind))

    def _gram(self, kind: type[np.floating]) -> Array:
        """Z Zᵀ, from products in a given precision."""
        total = np.zeros(self._noise.shape)
        for slab in self._slabs:
            total += (part := slab.astype(kind, copy=False)).T @ part
        self._comm.Allreduce(MPI.IN_PLACE, total)
        return total


class _Iterated:
    """Conditions on the readings by as many steps of block CG as the first block needs.

    An unfinished solve errs by a function of the readings, of which the posterior's sample is
    independent. So it only adds the variance of that error, and two digits are usually enough.
    """

    def __init__(
        self, model: RoughModel, equations: NormalEquations, field: Field, rtol: float
    ) -> None:
        assert equations.structure is not None
        self._model, self._whitening = model, SensorWhitening(equations.structure)
        self._comm, self._field, self._rtol, self._steps = model.space.comm, field, rtol, 0

    def unexplained(self, signs: NDArray, noise: Array) -> Iterator[NDArray]:
        """What their readings with this noise leave of some columns, block by block."""
        blocks = in_blocks(signs, self._model.kind)
        for block, errors in zip(blocks, np.split(noise, len(blocks)), strict=True):
            iterates = self._iterates(block, errors)
            if self._steps:
                yield next(islice(iterates, self._steps - 1, None))[0]
            else:
                yield self._converged(iterates)

    def _converged(self, iterates: Iterator[tuple[NDArray, float]]) -> NDArray:
        """Iterate until the field has settled at every node, and note how many steps that took."""
        earlier: list[tuple[int, NDArray, float]] = []
        for steps, (signs, energy) in enumerate(islice(iterates, _MOST_ITERATIONS), 1):
            earlier.append((steps, now := self._field(signs), energy))
            # An iterate with a tenth of the residual's energy stands for the solution.
            while earlier and energy <= earlier[0][2] / 10:
                needed, then, _ = earlier.pop(0)
                changes, squares = (
                    np.square(x, dtype=float).sum(axis=1) for x in (now - then, now)
                )
                # Of so few samples, the worst node shows several times its true share.
                if self._comm.allreduce((changes <= 4 * self._rtol * squares).all(), op=MPI.LAND):
                    self._steps = needed
                    return signs
        raise ConvergenceError("the solves for the variance did not converge")

    def _iterates(self, signs: NDArray, noise: Array) -> Iterator[tuple[NDArray, float]]:
        """What each step leaves of the signs, with the energy of the residual before it."""
        model, whitening, roots = self._model, self._whitening, self._model.readings.weights**0.5
        residual, direction, image = model.read(signs) + noise, 0 * noise, 0 * noise
        while True:
            guess = whitening.transposed(whitening(residual / roots)) / roots
            direction = guess - self._products(guess, image) @ direction
            sources = model.read_transposed(direction)
            image = model.read(sources) + direction
            # The columns share their directions, which are made orthonormal in the energy.
            curvatures = self._products(direction, image)
            values, axes = self._comm.bcast(np.linalg.eigh(curvatures + curvatures.T))
            values = np.where(values > _LEAST * values[-1], values / 2, np.inf)
            mixing = (axes / np.sqrt(values)).T
            direction, image = mixing @ direction, mixing @ image
            lengths, energy = self._products(residual, direction), self._products(residual, guess)
            residual = residual - lengths @ image
            signs = signs - sources @ (lengths @ mixing).T.astype(model.kind)
            yield signs, float(energy.trace())

    def _products(self, left: Array, right: Array) -> Array:
        return self._comm.allreduce(left @ right.T)
