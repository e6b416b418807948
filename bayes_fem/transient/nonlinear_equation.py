"""A weak form in time that is not linear: its residual and derivatives at any time, state and u."""

from functools import cached_property

import numpy as np
import ufl

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem import forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.model.differential import LinearMap
from bayes_fem.pde.equations import Residual
from bayes_fem.pde.linearity import depends_on, is_linear, is_linear_expression
from bayes_fem.pde.nonlinear_residual import NonlinearResidual, derivative
from bayes_fem.pde.nonlinear_walls import NonlinearWalls
from bayes_fem.pde.prescribed import Prescribed, is_linear_condition
from bayes_fem.pde.unknowns import Unknowns
from bayes_fem.pde.variables import assign
from bayes_fem.transient.events import with_others
from bayes_fem.transient.quantities import Quantities
from bayes_fem.transient.semidiscrete import Matrices, TimeEquation, WeakForm
from bayes_fem.transient.survey import Slab

# Newton's method asks for the walls at the same few times again and again.
_WALLS_KEPT = 3


def is_linear_form(space: FiniteElements, form: WeakForm, unknowns: Unknowns) -> bool:
    """Whether an equation is linear in the rate, the state and u together. Collective."""
    given = Residual(form.F, form.bcs, form.state, space, unknowns)
    stand_ins = [each.stand_in for each in unknowns.parts]
    capacity = derivative(given.at_zero, form.rate)
    return (
        given.is_linear
        and is_linear(given.at_zero, capacity, [form.rate, given.zero, *stand_ins])
        and all(is_linear_condition(space, unknowns, each) for each in form.bcs)
        and is_linear_expression(unknowns.on_mesh_of_state(form.initial, space.mesh), stand_ins)
    )


class NonlinearEquation(TimeEquation):
    """The compiled forms of F(∂z/∂t, z, u, t) = 0, which all u share. All is collective.

    Attributes:
        is_linear_in_state: Whether F is so in the state and its rate together, for each u.
        has_constant_matrices: Whether it is, with matrices that are the same at all times.
        is_autonomous: Whether it has those, a scalar state, and a ∂F/∂u that changes only through
            the state and its rate.
        is_driven: Whether any known input depends on time.
        load_has: Whether ∂F/∂u depends on the state, and whether on its rate.
    """

    def _set_up(self) -> None:
        space, form, unknowns, clock = self.space, self._form, self._unknowns, self._clock
        given = Residual(form.F, form.bcs, form.state, space, unknowns)
        self._require_rate(given.at_zero)
        self.residual = residual = NonlinearResidual(given)
        capacity, own = derivative(residual.form, form.rate), [residual.state, form.rate]
        self._capacity, matrices = (
            forms.compiled(capacity, space.comm),
            [capacity, residual.bilinear],
        )
        functions = [each.function for each in unknowns.parts]
        values = [each.value for each in form.bcs if isinstance(each, Prescribed)]
        self.walls_move = form.walls_move or clock.moves(values)
        self.is_driven = self.walls_move or clock.moves(residual.form)
        self.is_linear_in_state = is_linear(residual.form, matrices, own)
        has_history = self.history and depends_on(matrices, residual.variables.functions)
        self.has_constant_matrices = self.is_linear_in_state and not (
            has_history or clock.moves(matrices)
        )
        weights = [*given.loads, *(each for each in values if depends_on(each, functions))]
        # One reduced basis would not serve quantities that have different units.
        parts = Quantities.of(space)
        is_plain = parts.count == 1 and not (self.history or clock.moves(weights))
        self.is_autonomous = self.has_constant_matrices and is_plain
        self.load_has = [depends_on(given.loads, [each]) for each in (given.zero, form.rate)]
        self._walls = NonlinearWalls(space, unknowns, form.bcs, will_change=self.walls_move)
        self.free = self._walls.free
        self.is_free = self.free.extend(np.ones(len(self.free.free))) > 0
        self._start = self._initial()
        self.has_unknown_start = not isinstance(self._start, np.ndarray)
        if not (
            depends_on(residual.form, residual.variables.functions)
            or self.has_unknown_start
            or space.comm.allreduce(int(self._walls.moving.any()))
        ):
            raise InputError("the unknown appears nowhere in the equation or in its initial state")
        self._parts = np.equal.outer(parts.labels, np.arange(parts.count)).astype(float)
        self._counts = np.maximum(space.comm.allreduce(self._parts.sum(axis=0)), 1)
        # Copies of the equation share its forms, and so this record of the u in them.
        self._holding: list[Array | None] = [None]

    def norms(self, vectors: Array) -> Array:
        """The root mean square of each component of the state, along a new last axis."""
        with np.errstate(over="ignore", invalid="ignore"):
            return np.sqrt(self.space.comm.allreduce(vectors**2 @ self._parts) / self._counts)

    def stops(self, end: float) -> Array:
        """The times from 0 to an end that no step may cross: the breaks, and the knots of u."""
        knots = np.zeros(0) if self.history is None else self.history.knots
        return self.with_breaks(with_others(np.array([0, end]), knots))

    def walls(self, time: float, slab: Slab | None) -> NonlinearWalls:
        """The Dirichlet conditions at a time, until this is called again."""
        if self.walls_move:
            self._clock.set(time, slab)
            self._walls.refresh()
        return self._walls

    def move_to(
        self, time: float, state: Array, rate: Array, u: Array, slab: Slab | None = None
    ) -> None:
        """Put a point into the forms. The array of u must not be changed afterwards."""
        self._clock.set(time, slab)
        self.residual.set(state, None if u is self._holding[0] else u)
        self._holding[0] = u
        assign(self._form.rate, rate)

    def operators(self) -> tuple[Matrix, Matrix]:
        """The derivatives by the rate and by the state, at the present point."""
        pattern = self.residual.pattern
        capacity, operator = pattern.assemble(self._capacity), self.residual.entries()
        self.require_finite(capacity + operator)
        return pattern.matrix(capacity), pattern.matrix(operator)

    def initial_state(self, u: Array) -> Array:
        """z(0), for u at that time."""
        if not isinstance(self._start, NonlinearResidual):
            return u if self._start is None else self._start
        self._clock.set(0.0)
        self._start.set(None, u)
        self.require_finite(dual := self._start.source())
        return self.space.solve_mass(dual)

    def initial_derivative(self, u: Array) -> LinearMap:
        """That of the `initial_state`."""
        if self._start is None:
            return LinearMap(np.copy, np.copy)
        if isinstance(self._start, np.ndarray):
            return LinearMap(_zeros_of(len(self.volumes)), _zeros_of(len(u)))
        self._clock.set(0.0)
        self._start.set(None, u)
        load, solve = self._start.load(), self.space.solve_mass
        return LinearMap(lambda x: solve(load @ x), lambda x: load.transposed_times(solve(x)))

    def require_finite(self, values: Array) -> None:
        """Raise `ConvergenceError` unless some assembled values are finite on all ranks."""
        if self.space.comm.allreduce(int(not np.isfinite(values).all())):
            raise ConvergenceError(
                f"at t = {float(self._clock.time.value):g} the equation is NaN or infinite "
                "somewhere, or its capacity or diffusivity is negative"
            )

    def _initial(self) -> Array | NonlinearResidual | None:
        """A known initial state; or the residual of its projection; or None if it is u itself."""
        space, initial = self.space, self._given_start()
        if initial is None or isinstance(initial, np.ndarray):
            return initial
        z, v = self._form.state, ufl.TestFunction(space.V)
        F = ufl.inner(z - initial, v) * ufl.dx(space.mesh)
        return NonlinearResidual(Residual(F, [], z, space, self._unknowns), self.residual.pattern)


class EquationAt:
    """A `NonlinearEquation` for one u. Creating it and all its methods are collective.

    In the rows of the Dirichlet nodes, the residual is the state less its prescribed value.

    Args:
        u: A vector of the whole domain.

    Attributes:
        initial_state: z(0).
    """

    def __init__(self, equation: NonlinearEquation, u: Array) -> None:
        self.equation, self._fields = equation, equation.by_knot(u[None])[0]
        self._first, self._walls_vary = self._fields[0], equation.walls_move or equation.history
        self._kept_walls: dict[object, Array] = {}
        self.initial_state = equation.initial_state(self._first)

    @cached_property
    def initial_derivative(self) -> LinearMap:
        """From a change of u at t = 0 to that of z(0)."""
        return self.equation.initial_derivative(self._first)

    def residual(self, time: float, state: Array, rate: Array, slab: Slab | None = None) -> Array:
        """That at one time."""
        equation, u = self.equation, self._at(time)
        walls = self._wall_values(time, slab)
        equation.move_to(time, state, rate, u, slab)
        return np.where(equation.is_free, equation.residual.vector(), state - walls)

    def matrices(
        self,
        time: float,
        state: Array,
        rate: Array,
        slab: Slab | None = None,
        with_loads: bool = True,
    ) -> Matrices:
        """The derivatives at one time, with those by u only if they are asked for."""
        equation, u = self.equation, self._at(time)
        operators = self._operators if equation.has_constant_matrices else None
        if not with_loads and operators:
            return Matrices(*operators, None, None)
        wall = None
        if with_loads:
            wall = equation.walls(time, slab).load(u) if self._walls_vary else self._wall_load
        equation.move_to(time, state, rate, u, slab)
        load = equation.residual.load() if with_loads else None
        return Matrices(*(operators or equation.operators()), load, wall)

    @cached_property
    def _operators(self) -> tuple[Matrix, Matrix]:
        self.equation.move_to(0.0, self.initial_state, 0 * self.initial_state, self._first)
        return self.equation.operators()

    def _wall_values(self, time: float, slab: Slab | None) -> Array:
        key, kept = (time, slab) if self._walls_vary else None, self._kept_walls
        if key not in kept:
            values = self.equation.walls(time, slab).values(self._at(time))
            self._kept_walls = kept = dict([*kept.items(), (key, values)][-_WALLS_KEPT:])
        return kept[key]

    @cached_property
    def _wall_load(self) -> Matrix | None:
        return self.equation.walls(0.0, None).load(self._first)

    def _at(self, time: float) -> Array:
        if self.equation.history is None:
            return self._first
        return self.equation.hats(np.array([time]))[0] @ self._fields


def _zeros_of(length: int) -> Map:
    return lambda block: np.zeros((*block.shape[:-1], length))
