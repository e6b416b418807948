"""The eigenfunctions of the Dirichlet Laplacian on a box, as a discretisation."""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc
from scipy import fft

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Map, require_real_double_petsc
from bayes_fem.linalg.shell import shell
from bayes_fem.model.operators import Operator
from bayes_fem.spectral.box import Box, PointFunction
from bayes_fem.spectral.laplacian import SineLaplacian, point_function
from bayes_fem.spectral.sensors import SineEvaluation
from bayes_fem.spectral.series import SineSeries
from bayes_fem.stopwatch import Stopwatch

type SineField = float | PointFunction
"""A number, a `SineSeries`, or any other function of coordinates of shape (3, count)."""

MOST_MODES = 30_000_000


class SineSpace:
    """Products of sines on an interval, rectangle or box. It takes the place of a `Space`.

    Args:
        modes: The number of sines along each axis.
        extent: Two opposite corners; by default those of the unit box.

    It is a `Discretisation`, whose vectors are the coefficients of the orthonormal sines.
    Under MPI every rank holds all the modes and does the same work, without communication.
    """

    def __init__(self, modes: int | Sequence[int], extent: ArrayLike | None = None) -> None:
        require_real_double_petsc()
        counts = np.atleast_1d(modes)
        if counts.shape not in ((1,), (2,), (3,)) or counts.dtype.kind != "i" or counts.min() < 1:
            raise InputError(f"modes must be one to three positive whole numbers, not {modes!r}")
        self.modes: tuple[int, ...] = tuple(counts.tolist())
        self.dimension, self.dofs = len(self.modes), math.prod(self.modes)
        if self.dofs > MOST_MODES:
            raise InputError(f"that makes {self.dofs:,} modes; the limit is {MOST_MODES:,}")
        self.box = Box.between(extent, self.dimension)
        self.volume = math.prod(self.box.sides)
        self.comm, self.setup_time, self.size = MPI.COMM_SELF, Stopwatch(), self.dofs
        along_axes = (
            (math.pi / side * np.arange(1, count + 1)) ** 2
            for count, side in zip(self.modes, self.box.sides, strict=True)
        )
        self.eigenvalues: Array = np.asarray(
            functools.reduce(np.add.outer, along_axes), float
        ).ravel()
        """Of A0, in the order of a vector."""
        self._laplacian = SineLaplacian(self)

    def __repr__(self) -> str:
        return f"SineSpace({' × '.join(map(str, self.modes))} modes)"

    def laplacian(self) -> Operator:
        """A0: minus the Laplacian, with zero boundary values."""
        return Operator(self._laplacian, power=1.0)

    def identity(self) -> Operator:
        """The identity, as an operator."""
        return self.laplacian() ** 0

    def interpolate(self, field: SineField, name: str = "the field") -> SineSeries:
        """The L² projection, which is what stands for interpolation in this basis."""
        return self.function(self.vector(field, name), name)

    def norm(self, field: SineField) -> float:
        """The L² norm of the projection."""
        return float(np.linalg.norm(self.vector(field, "the field")))

    # The rest is documented in `Discretisation`. The basis is orthonormal, so duals are vectors.

    mass = None

    @property
    def whole(self) -> "SineSpace":
        return self

    @functools.cached_property
    def embedding(self) -> Embedding:
        return Embedding(np.arange(self.size), self.size, self.comm)

    @functools.cached_property
    def root_volumes(self) -> Array:
        return np.ones(self.size)

    def apply_mass(self, vectors: Array) -> Array:
        return vectors.copy()

    solve_mass = from_orthonormal = to_orthonormal = apply_mass

    def vector(self, field: SineField, name: str) -> Array:
        if isinstance(field, SineSeries) and field.box == self.box:
            return field.resized(self.modes).ravel()
        averages = self.box.moments(point_function(field, name), self.modes, "sin")
        scale = math.sqrt(2**self.dimension * self.volume)
        return scale * averages[(slice(1, None),) * self.dimension].ravel()

    dual = vector

    def function(self, vector: Array, name: str = "") -> SineSeries:
        return SineSeries(self.box, np.array(vector, dtype=float).reshape(self.modes))

    def duals_from(self, other: object, vectors: Array) -> Array:
        return vectors

    def combined(self, terms: Sequence[tuple[float, SineField]], name: str = "") -> SineSeries:
        return self.function(np.sum([weight * self.vector(f, name) for weight, f in terms], axis=0))

    def quadrature(self) -> None:
        return None

    def fingerprint(self, *inputs: object) -> None:
        return None

    def has_domain_of(self, other: object) -> bool:
        return other is self

    def boundary_values(self, field: SineField) -> float:
        return 0.0

    def functional_of(self, form: SineField, field: SineField) -> float:
        return float(self.functional(form) @ self.vector(field, "the field"))

    def nodal_values(self, vectors: Array) -> Array:
        """The nodes are equally spaced, and as many as the modes."""
        block = vectors.reshape(-1, *self.modes)
        values = fft.dstn(block, 1, axes=range(1, block.ndim))
        return values.reshape(vectors.shape) / math.sqrt(2**self.dimension * self.volume)

    def nodal_function(self, values: Array, name: str, on_boundary: float) -> PointFunction:
        """Linear between the nodes: a standard deviation is no smooth function at a wall."""
        # Every command would pay for this import at the top.
        from scipy.interpolate import RegularGridInterpolator

        axes = [
            np.linspace(start, start + side, count + 2)
            for start, side, count in zip(self.box.corner, self.box.sides, self.modes, strict=True)
        ]
        grid = np.pad(values.reshape(self.modes), 1, constant_values=on_boundary)
        interpolant = RegularGridInterpolator(
            axes, grid, bounds_error=False, fill_value=on_boundary
        )
        return lambda x: interpolant(np.asarray(x)[: self.dimension].T)

    def evaluation(self, points: ArrayLike) -> SineEvaluation:
        return SineEvaluation(self, points)

    def functional(self, form: SineField) -> Array:
        """Here a functional is given by its weight w, and is the integral of w u."""
        return self.vector(form, "the weight of a functional")

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        """A mode gets the same number however many modes there are."""
        return random.normals(self._keys, seed, stream, draws)

    def petsc_matrix(self, action: Map, fixed_diagonal: float = 1.0) -> PETSc.Mat:
        return shell(self.comm, self.size, self.size, action)

    @functools.cached_property
    def _keys(self) -> random.Keys:
        return random.keys_of(*np.indices(self.modes).reshape(self.dimension, -1))
