"""A nonlinear weak form for fixed values of its coefficients, and its tangents, as models."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fingerprints import checksum
from bayes_fem.fem.recipes import require_unchanged
from bayes_fem.linalg.matrix import Array, Matrix, as_rows, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.types import Field
from bayes_fem.pde.assembled import FreeEquation, state_map
from bayes_fem.pde.equations import Equations
from bayes_fem.pde.inputs import Inputs
from bayes_fem.pde.jacobian import Jacobian, Jacobians
from bayes_fem.pde.newton import System, continued, newton
from bayes_fem.pde.nonlinear_residual import NonlinearResidual
from bayes_fem.pde.nonlinear_walls import NonlinearWalls
from bayes_fem.pde.state_solver import SingularEquation
from bayes_fem.pde.statement import Statement
from bayes_fem.pde.views import Interpolated


class NonlinearPDE(ForwardModel):
    """What `PDE.frozen` gives for an equation that is not linear. All is collective.

    Attributes:
        solves: How many states it has solved for.
    """

    is_verified = True
    range: FiniteElements

    def __init__(self, statement: Statement) -> None:
        self.domain, self.statement, space = statement.unknowns.space, statement, statement.space
        self._seen, self._last, self.solves = statement.fingerprint(), None, 0
        space.geometry.require_unmoved()
        with statement.holding_values(), space.setup_time.running():
            self._residual, bcs = residual, _ = statement.nonlinear_residual()
            own = [residual.state, *residual.variables.functions]
            self._inputs = Inputs(residual.form, without=own)
            self.walls = walls = NonlinearWalls(space, statement.unknowns, bcs)
            self._guess = space.vector(statement.guess, "the guess")
            self._jacobians = statement.once(
                ("jacobians", id(residual.pattern), checksum(space.comm, [walls.free.free])),
                lambda: Jacobians(space, residual.pattern, walls.free, statement.null_space),
            )
        fixed = np.setdiff1d(np.flatnonzero(~walls.moving), walls.free.free).astype(np.int32)
        self.range = statement.once(
            ("range", checksum(space.comm, [fixed])),
            lambda: FiniteElements(space.coefficients, fixed, space.is_lumped, space),
        )

    def __repr__(self) -> str:
        return "a nonlinear PDE"

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.range.whole.function(self.linearised(u, options).z, "state")

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self.linearised(0.0 if u is None else u, options).linearise(None, options)

    def linearised(self, u: Field, options: SolverOptions) -> "Tangent":
        return self.at(self.domain.vector(u, "u"), options)

    def at(self, u: Array, options: SolverOptions) -> "Tangent":
        """The tangent at a vector of the domain. Asking for the last one again costs nothing.

        Raises:
            ConvergenceError: If no state is found.
        """
        last: Tangent | None = self._last
        if last is not None and last.rtol <= options.rtol and last.is_at(u):
            return last
        self.solves += 1
        with np.errstate(all="ignore"):
            if self._residual.is_linear_in_state:
                z, jacobian = self._by_one_solve(u, options)
            else:
                z, jacobian = self._by_newton(u, options), None
        self._last = tangent = Tangent(self, u.copy(), z, jacobian, options.rtol)  # type: ignore[assignment]
        return tangent

    def assembled[T](self, part: Callable[[NonlinearResidual], T], z: Array | None, u: Array) -> T:
        """A part of the residual at a point, for this model's Constants and Functions."""
        with self._inputs.restored():
            self._residual.set(z, u)
            return part(self._residual)

    def jacobian(self, u: Array, z: Array | None) -> Jacobian:
        """∂F/∂z at a point."""
        entries = self.assembled(NonlinearResidual.entries, z, u)
        return self._jacobians.of(
            entries, lambda of_columns: self.assembled(lambda F: F.sums(of_columns), z, u)
        )

    def load(self, u: Array, z: Array) -> Matrix:
        """−∂F/∂u at a point."""
        load = self.assembled(NonlinearResidual.load, z, u)
        _require_finite(load.comm, load.row_sums())
        return load

    @cached_property
    def reactions(self) -> ForwardModel:
        """The view whose vector is the residual, which the Dirichlet conditions balance."""
        return Interpolated(self, _Reactions(self))

    def carried(self, carrier: Any) -> "NonlinearPDE":
        """The same model on a finer mesh."""
        require_unchanged(self.statement.fingerprint(), self._seen)
        return NonlinearPDE(carrier(self.statement))

    def _by_one_solve(self, u: Array, options: SolverOptions) -> tuple[Array, Jacobian]:
        u, walls = u.copy(), self.walls.values(u)
        jacobian = self.jacobian(u, None)
        if self._residual.source_varies:
            source = self.assembled(NonlinearResidual.source, None, u)
        else:
            source = self._known_source
        duals = source - jacobian.times(walls)
        if not global_norm(self.range.comm, duals) < 1e150:
            raise ConvergenceError("a source or a wall's value is NaN or infinite somewhere")
        return walls + jacobian.solve(duals, options), jacobian

    @cached_property
    def _known_source(self) -> Array:
        with self._inputs.restored():
            return self._residual.source()

    def _by_newton(self, u: Array, options: SolverOptions) -> Array:
        causes = []
        for attempt in self._attempts(u, options):
            try:
                return attempt()
            except ConvergenceError as failure:
                is_singular = isinstance(failure.__cause__, SingularEquation)
                causes.append("∂F/∂z is singular" if is_singular else str(failure))
        raise ConvergenceError(
            f"no state was found that solves the equation for this u: from a cold start, "
            f"{causes[-2]}, and {causes[-1]}. If there is one, give the PDE a `guess` near it"
        )

    def _attempts(self, u: Array, options: SolverOptions) -> Iterator[Callable[[], Array]]:
        """Ways to the state, with the likeliest first."""
        system, last, cold = self._system(u), self._last, self._guess
        if last is not None:
            yield partial(newton, system, last.z, options)
            between = lambda share: self._system(last.u + share * (u - last.u))  # noqa: E731
            yield partial(continued, between, last.z, options)
        yield partial(newton, system, cold, options)
        yield partial(continued, partial(system.part_way, cold), cold, options)

    def _system(self, u: Array) -> System:
        residual = partial(self.assembled, NonlinearResidual.vector, u=u)
        return System(residual, partial(self.jacobian, u), self.walls.free, self.walls.values(u))


class Tangent(ForwardModel):
    """The linear model with the state and the derivative of a `NonlinearPDE` at one u.

    Attributes:
        u, z: The vectors of that u and of its state, on the whole spaces.
        rtol: The accuracy of z.
    """

    is_linear = is_verified = True
    range: FiniteElements

    def __init__(
        self, model: NonlinearPDE, u: Array, z: Array, jacobian: Jacobian | None, rtol: float
    ) -> None:
        self._model, self.u, self.z, self.rtol, self._products = model, u, z, rtol, 0
        self.domain, self.range, self.statement = model.domain, model.range, model.statement
        if jacobian is not None:
            self.solver = jacobian

    def __repr__(self) -> str:
        return "the tangent of a nonlinear PDE"

    def is_at(self, u: Array) -> bool:
        """Whether a vector is the one at which it touches the model."""
        return not self.range.comm.allreduce(not np.array_equal(u, self.u))

    def state(self, u: Field, options: SolverOptions) -> Field:
        vector, z = self.domain.vector(u, "u"), self.z
        if not self.is_at(vector):
            change = self.linearise(None, options).apply(vector - self.u)
            z = z + self.range.embedding.extend(change)
        return self.range.whole.function(z, "state")

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        load = LinearMap(lambda vectors: self._load @ vectors, self._load_adjoint)
        return state_map(self.range.embedding, self.solver, load, self._wall_load, options)

    @cached_property
    def solver(self) -> Jacobian:
        """It holds the factors of ∂F/∂z, which other experiments may share."""
        return self._model.jacobian(self.u, self.z)

    @cached_property
    def equations(self) -> Equations:
        """Its sparse matrices."""
        model, matrix, wall_load = self._model, self.solver.matrix, self._wall_load
        residual = model.assembled(NonlinearResidual.vector, self.z, self.u)
        source = matrix @ self.z - self._load @ self.u - residual
        walls = model.walls.values(self.u) - (0 if wall_load is None else wall_load @ self.u)
        return Equations(matrix, source, self._load, model.walls.free, walls, wall_load)

    @cached_property
    def state_equation(self) -> FreeEquation | None:
        if self._wall_load is not None or self.statement.null_space:
            return None
        return FreeEquation(self.range.embedding, self.solver.matrix, self._load)

    def carried(self, carrier: Any) -> "Tangent":
        """The tangent, at the same u, of the model on a finer mesh."""
        u = carrier.field(self.domain, self.domain.function(self.u, "u"))
        return carrier(self._model).linearised(u, SolverOptions(self.rtol, needed=1e-6))

    @cached_property
    def _load(self) -> Matrix:
        return self._model.load(self.u, self.z)

    @cached_property
    def _wall_load(self) -> Matrix | None:
        return self._model.walls.load(self.u)

    def _load_adjoint(self, adjoints: Array) -> Array:
        # A gradient is one product, which is cheaper without the matrix. More will pay for it.
        self._products += len(rows := as_rows(adjoints))
        if len(rows) != 1 or self._products > 1 or "_load" in vars(self):
            return self._load.transposed_times(adjoints)
        dual = self._model.assembled(lambda F: F.load_adjoint(rows[0]), self.z, self.u)
        _require_finite(self.range.comm, dual)
        return dual.reshape(*adjoints.shape[:-1], len(dual))


class _Reactions:
    """The residual as the `Terms` of a view."""

    is_linear, holds_unknown = False, True

    def __init__(self, model: NonlinearPDE) -> None:
        self._model, self.space = model, model.range.whole

    def values(self, z: Array, u: Array) -> Array:
        return self._model.assembled(NonlinearResidual.vector, z, u)

    def derivatives(self, z: Array, u: Array) -> tuple[Matrix, Matrix]:
        by_unknown = self._model.load(u, z).scaled(np.full(len(z), -1.0))
        return self._model.jacobian(u, z).matrix, by_unknown

    def carried(self, carrier: Any) -> "_Reactions":
        return _Reactions(carrier(self._model))


def _require_finite(comm: MPI.Comm, values: Array) -> None:
    if comm.allreduce(not np.isfinite(values).all()):
        raise ConvergenceError("the equation's derivative by u is NaN or infinite somewhere")
