"""The eigenfunctions of the Dirichlet Laplacian on a box, as a discretisation."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Real

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc
from scipy import fft

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.shell import shell
from bayes_fem.model.spaces import Symbol
from bayes_fem.solvers.equations import Diagonals, NormalEquations, Solver
from bayes_fem.model.data import Readings
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.solvers import general_solver
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, require_real_double_petsc
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.spectral.box import Box, PointFunction
from bayes_fem.spectral.multiplier import SineMultiplier
from bayes_fem.spectral.pencil import DiagonalPencil
from bayes_fem.spectral.sensors import SineSensors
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
        self.comm, self.setup_time, self.dispersion = MPI.COMM_SELF, Stopwatch(), (0.0, 1.0)
        along_axes = (
            (math.pi / side * np.arange(1, count + 1)) ** 2
            for count, side in zip(self.modes, self.box.sides, strict=True)
        )
        self.eigenvalues: Array = np.asarray(
            functools.reduce(np.add.outer, along_axes), float
        ).ravel()
        """Of A0, in the order of a vector."""
        self.pencil = DiagonalPencil(self.eigenvalues)

    def __repr__(self) -> str:
        return f"SineSpace({' × '.join(map(str, self.modes))} modes)"

    def laplacian(self) -> Operator:
        """A0: minus the Laplacian, with zero boundary values."""
        return Operator(self, power=1.0)

    def identity(self) -> Operator:
        return self.laplacian() ** 0

    def interpolate(self, field: SineField, name: str = "the field") -> SineSeries:
        """The L² projection, which is what stands for interpolation in this basis."""
        return self.function(self.vector(field, name), name)

    def norm(self, field: SineField) -> float:
        """The L² norm of the projection."""
        return float(np.linalg.norm(self.vector(field, "the field")))

    # The rest is the `Discretisation` that the inference code works with.

    def vector(self, field: SineField, name: str) -> Array:
        if isinstance(field, SineSeries) and field.box == self.box:
            return field.resized(self.modes).ravel()
        averages = self.box.moments(_checked(field, name), self.modes, "sin")
        scale = math.sqrt(2**self.dimension * self.volume)
        return scale * averages[(slice(1, None),) * self.dimension].ravel()

    load = vector

    def function(self, vector: Array, name: str = "") -> SineSeries:
        return SineSeries(self.box, np.array(vector, dtype=float).reshape(self.modes))

    def multiplier(self, field: SineField) -> SineMultiplier:
        with self.setup_time.running():
            checked = _checked(field, "the field added to an operator")
            return SineMultiplier.of(checked, self.box, self.modes)

    def load_from(self, other: object, vectors: Array) -> Array:
        return vectors

    def eigenvalue_at(self, squared_wavenumber: Array) -> Array:
        return squared_wavenumber

    def combined(self, terms: Sequence[tuple[float, SineField]], name: str = "") -> SineSeries:
        return self.function(np.sum([weight * self.vector(f, name) for weight, f in terms], axis=0))

    def everywhere(self) -> None:
        raise InputError("in the sine basis, A and the prior must be built on one SineSpace")

    def fingerprint(self, *inputs: object) -> None:
        return None

    def has_nodes_of(self, other: object) -> bool:
        return other is self

    def wall_values(self, field: SineField) -> float:
        return 0.0

    def functional_of(self, form: SineField, field: SineField) -> float:
        return float(self.functional(form) @ self.vector(field, "the field"))

    def nodal_values(self, vectors: Array) -> Array:
        """The nodes are equally spaced, and as many as the modes."""
        block = vectors.reshape(-1, *self.modes)
        values = fft.dstn(block, 1, axes=range(1, block.ndim))
        return values.reshape(vectors.shape) / math.sqrt(2**self.dimension * self.volume)

    def nodal_function(self, values: Array, name: str, on_wall: float) -> PointFunction:
        """Linear between the nodes: a standard deviation is no smooth function at a wall."""
        # Every command would pay for this import at the top.
        from scipy.interpolate import RegularGridInterpolator

        axes = [
            np.linspace(start, start + side, count + 2)
            for start, side, count in zip(self.box.corner, self.box.sides, self.modes, strict=True)
        ]
        grid = np.pad(values.reshape(self.modes), 1, constant_values=on_wall)
        interpolant = RegularGridInterpolator(axes, grid, bounds_error=False, fill_value=on_wall)
        return lambda x: interpolant(np.asarray(x)[: self.dimension].T)

    def probes(self, points: ArrayLike) -> SineSensors:
        return SineSensors(self, points)

    def functional(self, form: SineField) -> Array:
        """Here a functional is given by its weight w, and is the integral of w u."""
        return self.vector(form, "the weight of a functional")

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        """A mode gets the same number however many modes there are."""
        return random.normals(self._keys, seed, stream, draws)

    def solver(self, equations: NormalEquations, options: SolverOptions, solves: int) -> Solver:
        return general_solver(equations, options, solves)

    def exact_variances(self, equations: NormalEquations) -> Diagonals | None:
        if not equations.is_diagonal:
            return None
        inverse = 1 / np.add(*self._weights(equations))
        state = inverse / equations.A.symbol(self.eigenvalues) ** 2
        return Diagonals(
            self._kernel_at_nodes(inverse), self._kernel_at_nodes(state), inverse.sum()
        )

    def exact_traces(self, equations: NormalEquations) -> tuple[float, float] | None:
        if not equations.is_diagonal:
            return None
        data, prior = self._weights(equations)
        inverse = 1 / (data + prior)
        return float(inverse.sum()), float((data * inverse) @ inverse)

    def exact_log_determinant(
        self, equations: NormalEquations, solver: Solver | None = None
    ) -> float | None:
        if not equations.is_diagonal:
            return None
        return float(np.log1p(np.divide(*self._weights(equations))).sum())

    def exact_diagonal(
        self, symbol: Symbol, rtol: float, probes: Readings | None = None
    ) -> tuple[Array, Array] | None:
        if probes is not None:
            return None
        values = self._kernel_at_nodes(symbol(self.eigenvalues))
        return values, np.zeros(len(values))

    def petsc_matrix(
        self, action: Callable[[Array], Array], pinned_diagonal: float = 1.0
    ) -> PETSc.Mat:
        return shell(self.comm, self.dofs, action)

    def _weights(self, equations: NormalEquations) -> tuple[Array, Array]:
        """The eigenvalues of H and of λC0⁻¹, whose sum is B."""
        mu = self.eigenvalues
        data = 1 / (equations.C1.symbol(mu) * equations.A.symbol(mu) ** 2)
        return data, equations.lam / equations.C0.symbol(mu)

    def _kernel_at_nodes(self, eigenvalues: Array) -> Array:
        """Σ eigenvalue · φ(x)² over the modes, by 2 sin² = 1 − cos."""
        values = np.pad(eigenvalues.reshape(self.modes), [(1, 0)] * self.dimension)
        for axis in range(self.dimension):
            cosines = fft.fft(values, axis=axis).real
            values = cosines.take([0], axis) - cosines
        return values[(slice(1, None),) * self.dimension].ravel() / self.volume

    @functools.cached_property
    def _keys(self) -> random.Keys:
        return random.keys_of(*np.indices(self.modes).reshape(self.dimension, -1))


def _checked(field: SineField, name: str) -> PointFunction:
    if isinstance(field, Real):
        return lambda x: fields.sampled(lambda _: np.array(field), x, name)
    if not fields.is_python_function(field):
        raise InputError(
            f"in the sine basis {name} must be a number or a function of x, "
            f"not {type(field).__name__}"
        )
    return lambda x: fields.sampled(field, x, name)  # type: ignore[arg-type]
