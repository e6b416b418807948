"""A weak form in time as matrices: E z′ + A z = source + L u, with z = values + T u on walls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI
from ufl.algorithms import expand_derivatives

from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Matrix, global_norm
from bayes_fem.pde.equations import LinearResidual
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.prescribed import Condition, Prescribed
from bayes_fem.pde.unknowns import Unknowns
from bayes_fem.transient.clock import Clock
from bayes_fem.transient.events import with_others
from bayes_fem.transient.history import SpaceTime
from bayes_fem.transient.survey import Slab, Survey


@dataclass(frozen=True)
class Matrices:
    """E, A, L and T at one time, on the whole space. L or T is None if u has no part in it."""

    capacity: Matrix
    operator: Matrix
    load: Matrix | None
    wall: Matrix | None


@dataclass(frozen=True)
class Start:
    """The vectors known + matrix @ u, where the matrix is None if u has no part in them."""

    known: Array
    matrix: Matrix | None

    def of(self, u: Array) -> Array:
        """The part that a block of u gives. Collective."""
        return np.zeros((len(u), len(self.known))) if self.matrix is None else self.matrix @ u


@dataclass(frozen=True)
class WeakForm:
    """An equation in time, as UFL.

    Attributes:
        state, rate: The Functions that stand for z and ∂z/∂t. Both are zero.
        walls_move: Whether the clock changes a DOLFINx condition.
    """

    state: fem.Function
    rate: fem.Function
    F: ufl.Form
    bcs: Sequence[Condition]
    initial: Any
    walls_move: bool = False


class TimeEquation:
    """What a linear and a nonlinear `WeakForm` share. Creating it and all methods are collective.

    Args:
        knots: Those of u, if it varies in time.
        breaks: Times at which an input may jump or bend.

    Attributes:
        space: The whole elements of the state.
        fields, history, domain: The space of u at one time; its `SpaceTime`, or None; that of u.
    """

    def __init__(
        self,
        space: FiniteElements,
        form: WeakForm,
        unknowns: Unknowns,
        clock: Clock,
        knots: Array | None,
        breaks: Array,
    ) -> None:
        self.space, self._form, self._unknowns, self._clock = space, form, unknowns, clock
        self.fields, self._breaks, self.volumes = unknowns.space, breaks, space.root_volumes**2
        self.history = None if knots is None else SpaceTime(self.fields, knots)
        self.domain: Any = self.history or self.fields
        self._set_up()

    def by_knot(self, vectors: Array) -> Array:
        """A block of u in the shape (columns, knots, entries). A steady u has one knot."""
        return vectors[:, None] if self.history is None else self.history.by_knot(vectors)

    def survey(self, end: float, scrutiny: int = 1) -> Survey:
        """That of the inputs, from t = 0 to `end`."""
        return self._clock.survey(end, scrutiny)

    def with_breaks(self, times: Array, scrutiny: int = 1) -> Array:
        """Some rising times, with the breaks that lie among them."""
        found = self.survey(float(times[-1]), scrutiny).breaks
        return with_others(times, np.append(self._breaks, found))

    def hats(self, times: Array) -> Array:
        """The weight of each knot of u at each time."""
        return np.ones((len(times), 1)) if self.history is None else self.history.hats(times)

    def _set_up(self) -> None:
        raise NotImplementedError

    def _require_rate(self, F: ufl.Form) -> None:
        if not depends_on(F, [self._form.rate]):
            raise InputError("the rate appears nowhere in F: a steady equation is a PDE")

    def _given_start(self) -> Any:
        """z(0): a known vector, an expression in the stand-ins, or None if it is u itself."""
        space, initial, parts = self.space, self._form.initial, self._unknowns.parts
        if initial is parts[0].function and self.fields == space:
            return None
        if not depends_on(initial, [each.function for each in parts]):
            return space.vector(initial, "the initial state")
        initial, z = self._unknowns.on_mesh_of_state(initial, space.mesh), self._form.state
        if getattr(initial, "ufl_shape", None) != z.ufl_shape:
            raise InputError(f"the initial state must be an expression of the shape {z.ufl_shape}")
        if any(
            each.origin and each.origin.is_facets and depends_on(initial, [each.stand_in])
            for each in parts
        ):
            raise InputError("an unknown that lives on facets cannot be the initial state")
        return initial


class SemiDiscrete(TimeEquation):
    """Assembles each part of a linear `WeakForm` at any time.

    Attributes:
        free: The nodes without a Dirichlet condition.
        operator_varies, varies: Whether E or A depends on time, and whether any matrix does.
        known_varies: Whether the source or the values on the walls do.
        impulse: E z(0).
    """

    def _set_up(self) -> None:
        space, form, unknowns, clock = self.space, self._form, self._unknowns, self._clock
        self._take_forms()
        walls = self._residual.walls()
        self.free = Embedding(np.flatnonzero(~walls.is_fixed), len(walls.is_fixed), space.comm)
        values = [
            unknowns.on_mesh_of_state(each.value, space.mesh)
            for each in self._bcs
            if isinstance(each, Prescribed)
        ]
        self._walls_move = form.walls_move or clock.moves(values)
        self._wall_load_moves = any(clock.moves(self._slopes(each)) for each in values)
        self._load_moves = clock.moves(self._residual.loads)
        self.operator_varies = clock.moves([self._capacity, self._residual.bilinear])
        self.varies = self.operator_varies or self._load_moves or self._wall_load_moves
        self.known_varies = self._walls_move or clock.moves(self._source)
        self._walls, self._first = walls, Matrices(*self._operators(), self._load(), walls.load)
        self.impulse, self._initial = self._starts()
        if not (self._first.load or self._first.wall or self.impulse.matrix):
            raise InputError(
                "the unknown appears nowhere in the equation: write it in the source, in a wall's "
                "value or in the initial state"
            )

    @cached_property
    def has_known(self) -> bool:
        """Whether the state for u = 0 may differ from zero."""
        sizes = np.vstack([self.known(0.0), self.impulse.known]) if not self.known_varies else None
        return sizes is None or global_norm(self.space.comm, sizes) > 0

    def matrices(self, time: float, slab: Slab | None = None) -> Matrices:
        """Those at a time. Only the ones that depend on it are assembled."""
        found = self._first
        if not self.varies:
            return found
        self._clock.set(time, slab)
        if self.operator_varies:
            found = Matrices(*self._operators(), found.load, found.wall)
        if self._load_moves:
            found = replace(found, load=self._load())
        if self._wall_load_moves:
            found = replace(found, wall=self._residual.walls().load)
        return found

    def known(self, time: float, slab: Slab | None = None) -> Array:
        """The source and the values on the walls at a time, as two rows."""
        self._clock.set(time, slab)
        walls, source = self._walls, np.zeros(len(self.volumes))
        if self._walls_move:
            walls = self._residual.walls()
        if self._source is not None:
            dual = fem.assemble_vector(self._compiled_source)
            dual.scatter_reverse(la.InsertMode.add)
            source = -dual.array[: len(source)]
        self._require_finite(source, "the source or a flux")
        return np.array([source, walls.known])

    def initial_states(self, u: Array, known: Array) -> Array:
        """z(0) for a block of u at t = 0, of which each has some multiple of the known part."""
        if self._initial is None:
            return u.copy()
        found = self._initial.of(u) + known[:, None] * self._initial.known
        return found if self._initial.matrix is None else self.space.solve_mass(found)

    def initial_adjoint(self, duals: Array) -> Array:
        """The transpose of `initial_states`, if u has a part in it."""
        if self._initial is None:
            return duals
        assert self._initial.matrix is not None
        return self._initial.matrix.transposed_times(self.space.solve_mass(duals))

    def _take_forms(self) -> None:
        form, stand_ins = self._form, [each.stand_in for each in self._unknowns.parts]
        F, self._bcs = form.F, form.bcs
        self._residual = residual = LinearResidual(
            F, self._bcs, form.state, self.space, self._unknowns
        )
        self._require_rate(residual.at_zero)
        self._capacity = expand_derivatives(ufl.derivative(residual.at_zero, form.rate))
        variables = [form.rate, residual.zero, *stand_ins]
        zeros = {each: ufl.zero(*each.ufl_shape) for each in variables}
        source = ufl.replace(expand_derivatives(residual.at_zero), zeros)
        self._source = source if source.integrals() else None
        self._compiled = [
            forms.compiled(x, self.space.comm) for x in (self._capacity, residual.bilinear)
        ]
        self._compiled_source = self._source and forms.compiled(source, self.space.comm)

    def _operators(self) -> tuple[Matrix, Matrix]:
        self.space.geometry.require_unmoved()
        with self.space.setup_time.running():
            capacity, operator = (
                forms.rectangular_matrix(x, self.space.comm) for x in self._compiled
            )
        self._require_finite(capacity.row_sums() + operator.row_sums(), "a coefficient")
        return capacity, operator

    def _load(self) -> Matrix | None:
        if all(each.empty() for each in self._residual.loads):
            return None
        load = self._residual.load()
        self._require_finite(load.row_sums(), "the weight of the unknown")
        return load

    def _slopes(self, value: Any) -> list[ufl.core.expr.Expr]:
        """The derivatives of a prescribed value, or of its entries, by the unknowns."""
        if isinstance(value, list | tuple):
            return [slope for each in value for slope in self._slopes(each)]
        found = [
            each.stand_in for each in self._unknowns.parts if depends_on(value, [each.stand_in])
        ]
        return [
            expand_derivatives(ufl.derivative(value, f, ufl.TestFunction(f.function_space)))
            for f in found
        ]

    def _starts(self) -> tuple[Start, Start | None]:
        """E z(0), and z(0) or with u in it its dual vector. The latter is None if z(0) is u."""
        space, initial, z = self.space, self._given_start(), self._form.state
        if initial is None:
            return Start(np.zeros(len(self.volumes)), self._first.capacity), None
        if isinstance(initial, np.ndarray):
            return Start(self._first.capacity @ initial, None), Start(initial, None)
        v, trial = self._capacity.arguments()
        dx, starts = ufl.dx(space.mesh), []
        for known in (ufl.replace(self._capacity, {trial: initial}), ufl.inner(initial, v) * dx):
            residual = LinearResidual(ufl.inner(z, v) * dx - known, [], z, space, self._unknowns)
            starts.append(Start(residual.source(), residual.load()))
        return starts[0], starts[1]

    def _require_finite(self, values: Array, name: str) -> None:
        if self.space.comm.allreduce(not np.isfinite(values).all(), op=MPI.LOR):
            raise InputError(
                f"{name} is NaN or infinite somewhere at t = {float(self._clock.time.value):g}"
            )
