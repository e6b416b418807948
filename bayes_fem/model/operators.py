"""The operators of the model: scale · (A0^power + q)^outer."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from bayes_fem.errors import InputError, positive
from bayes_fem.linalg.column_functions import FallingFunction
from bayes_fem.linalg.deflation import Deflation, Deviation
from bayes_fem.linalg.krylov import relaxed_gmres
from bayes_fem.linalg.low_modes import LowModes
from bayes_fem.linalg.matrix import Array, Map, Matrix, as_rows, global_norm
from bayes_fem.linalg.memory import MemoryBudget
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.rational import Symbol
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.laplacian import Laplacian, Multiplier, Pencil
from bayes_fem.model.live import Live
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField, Reaction

LARGEST_ORDER = 8


@dataclass(frozen=True)
class Operator:
    """A positive operator built from `space.laplacian()` with `**`, `+` and a constant factor.

    Powers are spectral, and a number or field that is added acts by multiplication:
    `A0 + q`, `A0**-2`, `(A0**0.25 + r) ** -2`, `3 * (A0 + q) ** 0.6`. If a Constant or Function
    in it is changed, the next solve uses the new values.
    """

    laplacian: Laplacian
    power: float
    constant: float = 0.0
    variable: Multiplier | None = None
    outer: float = 1.0
    scale: float = 1.0
    live: "Live[Operator] | None" = dataclasses.field(default=None, compare=False)
    added: tuple[tuple[GivenField, int | None], ...] = dataclasses.field(default=(), compare=False)
    """The user's fields whose sum is the `variable`, each with its fingerprint at the time."""

    particular_solution = load = None
    # NumPy's numbers must leave `2.0 * A0` to this class.
    __array_ufunc__ = None

    def __pow__(self, exponent: float) -> "Operator":
        return self._derived(lambda operator: operator._raised_to(exponent))

    def __mul__(self, factor: float) -> "Operator":
        if _finite(factor, "a factor") <= 0:
            raise InputError(f"an operator can only be multiplied by a positive number: {factor}")
        return self._derived(lambda operator: replace(operator, scale=operator.scale * factor))

    def __truediv__(self, divisor: float) -> "Operator":
        return self * (1 / positive(divisor, "the divisor of an operator"))

    def __add__(self, field: GivenField) -> "Operator":
        return self._derived(lambda operator: operator._plus(field), field)

    def __sub__(self, field: GivenField) -> "Operator":
        raise InputError("an operator must stay positive: add a field that is not negative")

    __rmul__ = __mul__
    __radd__ = __add__
    __rsub__ = __sub__

    def following(self, live: "Live[Operator]") -> "Operator":
        """The same operator, which `current` renews from `live`."""
        return replace(self, live=live)

    def current(self) -> "Operator":
        """The operator for the values that its Constants and Functions have now. Collective."""
        return self if self.live is None else self.live.current().following(self.live)

    def frozen(self) -> "Operator":
        """The same operator, but one that no longer follows its Constants and Functions."""
        return replace(self, live=None)

    def _derived(
        self, operation: Callable[["Operator"], "Operator"], *fields: object
    ) -> "Operator":
        """The result of an operation, which follows whatever this operator and the fields do."""
        result, seen = operation(self.frozen()), self.space.fingerprint(*fields)
        if self.live is None and seen is None:
            return result

        def look() -> object:
            return self.current(), self.space.fingerprint(*fields)

        return result.following(
            Live(result, (self, seen), lambda: operation(self.current().frozen()), look)
        )

    def _raised_to(self, exponent: float) -> "Operator":
        exponent = _finite(exponent, "an exponent")
        scale = self.scale**exponent
        if exponent == 0:
            return Operator(self.laplacian, 0.0)
        if self.variable is None and self.constant == 0:
            return replace(self, power=self.power * exponent, scale=scale)
        return replace(self, outer=self.outer * exponent, scale=scale)

    def _plus(self, field: GivenField) -> "Operator":
        if self.outer != 1 or self.power < 0 or isinstance(field, Operator):
            raise InputError(f"operators must have the form (A0**power + q)**outer: {self} + ...")
        if isinstance(field, Real):
            return replace(self, constant=self.constant + _finite(field, "q or r") / self.scale)
        if self.scale != 1:
            raise InputError("add the field first and multiply last, as in 2 * (A0 + q / 2)")
        added = self.laplacian.multiplier(field)
        if added.maximum - added.minimum <= 1e-14 * abs(added.mean):
            return self + added.mean
        record = ((field, self.space.fingerprint(field)),)
        if self.variable is None:
            return replace(self, variable=added, added=record)
        return replace(self, variable=self.variable + added, added=self.added + record)

    def __repr__(self) -> str:
        terms = [{0: "I", 1: "A0"}.get(self.power, f"A0**{self.power:g}")]  # type: ignore[call-overload]
        terms += [f"{self.constant:g}"] * (self.constant != 0) + ["q"] * (self.variable is not None)
        text = " + ".join(terms)
        if len(terms) > 1 and (self.outer != 1 or self.scale != 1):
            text = f"({text})" + (f"**{self.outer:g}" if self.outer != 1 else "")
        return text if self.scale == 1 else f"{self.scale:g} * {text}"

    @property
    def space(self) -> Discretisation:
        """The functions that it acts on."""
        return self.laplacian.space

    @property
    def is_multiple_of_identity(self) -> bool:
        """Whether it only multiplies by a number, and so has no boundary conditions."""
        return self.order == 0 and self.variable is None

    @property
    def order(self) -> float:
        """The power of A0 that it behaves like on short waves."""
        return self.power * self.outer

    @property
    def minimum(self) -> float:
        """The least value of the field that is added."""
        return self.constant + (0 if self.variable is None else self.variable.minimum)

    @property
    def maximum(self) -> float:
        """The largest value of the added field."""
        return self.constant + (0 if self.variable is None else self.variable.maximum)

    @property
    def excess(self) -> Reaction | None:
        """The field less its minimum, as the pencil takes it; None if it is constant."""
        return None if self.variable is None else self.variable.excess

    def check(self, name: str) -> None:
        """Refuse an operator that the solvers cannot take."""
        if self.minimum < -1e-12 * (self.maximum - self.minimum):
            raise InputError(
                f"the field q or r in {name} is negative: it falls to {self.minimum:.6g}"
            )
        if abs(self.order) > LARGEST_ORDER or abs(self.outer) > 2 * LARGEST_ORDER:
            raise InputError(f"the power of A0 in {name} is past the limit of {LARGEST_ORDER}")
        if self.variable is not None and self.power != 1 and self.outer != round(self.outer):
            raise InputError(
                f"{name} needs {self}, but with a field that varies only (A0 + q) can be raised "
                "to a power that is not whole"
            )

    def symbol(self, eigenvalues: Array) -> Array:
        """Its eigenvalues if the field is replaced by its mean."""
        mean = self.constant + (0 if self.variable is None else self.variable.mean)
        return self.scale * (eigenvalues**self.power + mean) ** self.outer

    def factors(self) -> tuple["Operator", ...]:
        """Equal operators whose product it is: second-order ones if possible. Needs order ≥ 0."""
        whole = self.order == round(self.order)
        if self.variable is not None:
            count = math.ceil(self.outer)
        elif whole and self.order > 0 and (self.power == 1 or self.constant == 0):
            count = round(self.order)
        else:
            count = 0 if self.order == 0 and self.symbol(np.ones(1)) == 1 else 2
        if count == 0:
            return ()
        root = self ** (1 / count)
        # 3 · (1/3) must be exactly 1.
        return (replace(root, power=round(root.power, 14), outer=round(root.outer, 14)),) * count

    def sparse_factors(self) -> tuple["Operator", ...] | None:
        """Its `factors`, if each is a sparse operator of second order."""
        factors = self.factors()
        is_sparse = isinstance(self.laplacian.pencil, SparsePencil)
        return factors if is_sparse and all(f.power == f.outer == 1 for f in factors) else None

    @property
    def hierarchy(self) -> Multigrid:
        """The multigrid hierarchy of A0, for a sparse factor."""
        return self._sparse_pencil.grid

    def matrices(self, transposed: bool) -> list[tuple[float, Matrix]]:
        """Weighted matrices whose sum is a sparse factor over its scale. They are symmetric."""
        return self._sparse_pencil.parts(self.minimum, self.excess)

    def log_determinant(self, budget: MemoryBudget) -> float | None:
        """That of the sum of the `matrices`; None if rounding errors spoil it. Collective."""
        return self._sparse_pencil.log_determinant(self.minimum, self.excess, budget)

    def action(self, options: SolverOptions, of_duals: bool = False) -> Map:
        """The operator as a map from vectors, or from dual vectors, to vectors. Collective."""
        space, options = self.space, options.inner()
        to_vectors = space.solve_mass if of_duals else np.asarray
        if self.is_multiple_of_identity:
            return lambda given: self.symbol(np.ones(1))[0] * to_vectors(given)
        if self.variable is None or self.power == 1:
            pencil, symbol, shift = self._as_function()
            return pencil.scalar_function(symbol, self.order, shift, options, of_duals)
        step = self._sum_action(options.for_solves(options.solves * abs(self.outer)))

        def apply(given: Array) -> Array:
            vectors = to_vectors(given)
            for _ in range(round(abs(self.outer))):
                vectors = step(vectors)
            return self.scale * vectors

        return apply

    def falling_function(self) -> FallingFunction | None:
        """The operator for rough solves on finite elements, if it smooths and has that form."""
        if self.order >= 0 or (self.variable is not None and self.power != 1):
            return None
        pencil, symbol, shift = self._as_function()
        if not isinstance(pencil, SparsePencil):
            return None
        spectrum = pencil.lowest, pencil.highest
        return FallingFunction(symbol, self.order, shift, pencil.grid, self.excess, spectrum)

    def _as_function(self) -> tuple[Pencil, Symbol, float]:
        """A pencil, the operator as a symbol of it, and the shift of that symbol's whole powers."""
        pencil, rest = self.laplacian.pencil, replace(self, constant=self.minimum, variable=None)
        if self.variable is not None:
            pencil = pencil.with_reaction(self.variable.excess)
        return pencil, rest.symbol, rest.constant if self.power == 1 else 0.0

    def inverse(self, options: SolverOptions) -> LinearMap:
        """The inverse operator, from dual vectors to vectors. Collective."""
        solve = (self**-1).action(options, of_duals=True)
        return LinearMap(solve, solve)

    def averaged(self) -> "Operator":
        """The same operator with the field replaced by its mean."""
        mean = 0 if self.variable is None else self.variable.mean
        return replace(self, constant=self.constant + mean, variable=None)

    def deviation(self, channel: int) -> Deviation:
        """The operator less its `averaged` one, as it acts on a channel of a `Deflation`."""
        field = self.variable
        assert field is not None
        size = self.scale * max(field.maximum - field.mean, field.mean - field.minimum)
        slope = self.outer * (self.laplacian.pencil.lowest + self.minimum) ** (self.outer - 1)
        return Deviation(channel, size * slope, self._deviation_among)

    def _deviation_among(self, modes: LowModes) -> Array:
        assert isinstance(self.excess, Matrix)
        mu = np.maximum(modes.eigenvalues, self.laplacian.pencil.lowest)
        matrix, plain = modes.matrix(self.excess), mu**self.power + self.minimum
        if self.outer == 1:
            mean = self.averaged().constant - self.minimum
            return self.scale * (matrix - mean * np.eye(len(mu)))
        values, vectors = np.linalg.eigh(matrix + np.diag(plain))
        powers = self.scale * np.maximum(values, plain[0]) ** self.outer
        return (vectors * powers) @ vectors.T - np.diag(self.symbol(mu))

    @property
    def _sparse_pencil(self) -> SparsePencil:
        pencil = self.laplacian.pencil
        assert isinstance(pencil, SparsePencil)
        return pencil

    def _sum_action(self, options: SolverOptions) -> Map:
        """A0^power + q, or its inverse if `outer` is negative."""
        assert self.variable is not None
        pencil, deviation = self.laplacian.pencil, self.variable.deviation
        average = replace(self.averaged(), outer=math.copysign(1, self.outer), scale=1.0)
        if self.outer > 0:
            forward = average.action(options)
            return lambda vectors: forward(vectors) + self.space.solve_mass(deviation(vectors))
        inverse, weights = average.action(options), self.space.root_volumes
        crossover, comm = 3 * pencil.lowest, self.space.comm
        peak = float(average.symbol(np.array([crossover]))[0])
        response = pencil.matrix_function(
            lambda mu: average.symbol(mu)[None, None] / peak,
            crossover,
            options.for_solves(8 * options.solves),
        )

        deflation = Deflation(
            pencil,
            lambda mu: -average.symbol(mu)[None, None],
            [replace(self, outer=1.0, scale=1.0).deviation(channel=0)],
            options.solves,
        )

        def deflated(x: Array) -> Array:
            return deflation(as_rows(x)[None]).reshape(x.shape)

        def operator(x: Array, relative: float) -> Array:
            duals = peak * deviation(as_rows(x) / weights)
            atol = relative * global_norm(comm, x) / deflation.sensitivity
            return deflated(x + weights * response(duals[None], atol).reshape(x.shape))

        def solve(vectors: Array) -> Array:
            rhs = deflated(weights * inverse(vectors))
            accuracy = options.rtol * global_norm(comm, rhs) / 10
            scaled, progress = relaxed_gmres(
                operator,
                rhs,
                accuracy,
                lambda x: options.rtol * global_norm(comm, x),
                comm,
                options,
                expected_amplification=10,
            )
            progress.require_convergence(f"the solve with {self**-1}")
            return scaled / weights

        return solve


def _finite(number: object, name: str) -> float:
    if not isinstance(number, Real) or not math.isfinite(number):
        raise InputError(f"{name} must be a finite number, not {number!r}")
    return float(number)
