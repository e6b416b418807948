"""Any linear scalar PDE as the operator A."""

import copy
import warnings
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI
from numpy.typing import NDArray
from petsc4py import PETSc

from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.fem import forms
from bayes_fem.fem.assembly import Assembler
from bayes_fem.fem.coefficients import Expression, Scalar, Tensor
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.boundary_conditions import Walls, WallTerms
from bayes_fem.model.forward import Inverse
from bayes_fem.model.live import Live
from bayes_fem.linalg.determinants import log_determinant
from bayes_fem.linalg.direct import Symmetry
from bayes_fem.linalg.costs import require_room
from bayes_fem.linalg.flux_form import FluxMatrix, in_flux_form
from bayes_fem.linalg.matrix import Array, Matrix, as_rows, global_norm
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.triangular import Link, TriangularSystem
from bayes_fem.linalg.two_level import prefers_factors

# Past this condition number, rounding errors alone change the solution in its third digit.
_SINGULAR = 1e13
_ROUGH, _EXACT = SolverOptions(1e-3), SolverOptions(1e-12, needed=1e-8)


class PDE:
    """The operator of `Space.operator` and `Space.advection_diffusion`.

    Attributes:
        space: The elements of the state: those of the Space, less the nodes that are prescribed.
        matrix: The form on those nodes.
        particular: The state for u = 0, from the known source and the boundary values.
    """

    order, minimum, is_second_order = 1.0, 0.0, True

    def __init__(
        self,
        space: FiniteElements,
        a: ufl.Form,
        bcs: Sequence[fem.DirichletBC],
        source: ufl.Form | None,
    ) -> None:
        V = space.V
        forms.require_arguments(a, V, 2, "the form of A")
        self.space = space.variant(pinned_nodes(V, bcs), forms.stiffness_form(V))
        compiled = forms.compiled(a, space.comm)
        self.live: Live[PDE] | None = None
        self._original: PDE | None = None
        self._systems: dict[bool, TriangularSystem] = {}
        with space.setup_time.running():
            matrix, wall = Assembler(self.space.nodes, compiled).assemble(compiled)
            row_sums = partial(self.space.row_sums, a, wall)
            mass = self.space.pencil.grid.mass
            self.matrix = in_flux_form(matrix, mass, space.dimension, row_sums)
            # The form may have changed by the time that the transpose is needed.
            self._column_sums = row_sums(transposed=True) if self.matrix.rounding else None
            self._require_inverse()
        self.particular = fem.Function(V, name="state")
        for condition in bcs:
            condition.set(self.particular.x.array)
        self.particular.x.scatter_forward()
        loads = -(wall @ self.particular)[self.space.nodes.owned]
        if source is not None:
            loads += self.space.functional(source)
        self.particular.x.array[self.space.nodes.owned] = self._solve(loads, _EXACT, 1, False)
        self.particular.x.scatter_forward()

    def __repr__(self) -> str:
        return "a PDE"

    def following(self, live: "Live[PDE]") -> "PDE":
        """The same operator, which `current` renews from `live`."""
        follower = copy.copy(self)
        follower.live, follower._original = live, self
        return follower

    def current(self) -> "PDE":
        return self if self.live is None else self.live.current().following(self.live)

    def frozen(self) -> "PDE":
        return self._original or self

    @cached_property
    def scale(self) -> float:
        """About the ratio of A to minus the Laplacian, on the shortest waves."""
        grid, dimension = self.space.pencil.grid, self.space.dimension
        ratios = np.abs(self.matrix.diagonal) / grid.stiffness.diagonal
        # As in Weyl's law, the places where the diffusivity is least hold most of the long waves.
        volumes = grid.mass.diagonal[ratios > 0]
        sums = np.array([volumes @ ratios[ratios > 0] ** (-dimension / 2), volumes.sum()])
        crowding, volume = self.space.comm.allreduce(sums)
        return float(crowding / volume) ** (-2 / dimension)

    def symbol(self, eigenvalues: Array) -> Array:
        """A rough picture of A, good only for choosing scales and solvers."""
        return self.scale * eigenvalues

    @cached_property
    def transposed(self) -> Matrix:
        matrix, sums = self.matrix.transposed(), self._column_sums
        return matrix if sums is None else FluxMatrix(matrix, sums, self.matrix.rounding)

    def factors(self) -> tuple["PDE"]:
        return (self,)

    def inverse(self, options: SolverOptions, solves: float) -> Inverse:
        solve = partial(self._solve, options=options.tighter(1e-2), solves=solves)
        return Inverse(partial(solve, transposed=False), partial(solve, transposed=True))

    @cached_property
    def log_determinant(self) -> float | None:
        """Of the matrix divided by the scale; None if rounding errors spoil it."""
        # Together with its transpose the matrix makes a symmetric system.
        first, second = np.diag([1 / self.scale, 0]), np.diag([0, 1 / self.scale])
        terms = [(first, self.matrix), (second, self.transposed)]
        both = log_determinant(terms, self.space.dimension, Symmetry.INDEFINITE, np.eye(2)[::-1])
        return None if both is None else both / 2

    @cached_property
    def grid(self) -> Multigrid | None:
        """For the symmetric part of the matrix over the scale; None if that is unlike diffusion."""
        space, mass = self.space, self.space.pencil.grid.mass
        part = Matrix(mass.petsc.duplicate(), space.comm)
        for each in (self.matrix, self.transposed):
            part.petsc.axpy(0.5 / self.scale, each.petsc)
        # An inflow wall or a negative reaction could make it indefinite.
        deficit, ones = part.petsc.createVecLeft(), np.ones(len(mass.diagonal))
        deficit.array_w[:] = np.maximum(-(part @ ones), 0)
        is_negative = (part.diagonal <= 0).any()
        is_wider = part.petsc.getInfo()["nz_used"] != mass.petsc.getInfo()["nz_used"]
        if space.comm.allreduce(is_negative or is_wider, op=MPI.LOR):
            return None
        part.petsc.setDiagonal(deficit, PETSc.InsertMode.ADD)
        return Multigrid(Matrix(part.petsc, space.comm), mass, space.dimension, space.setup_time)

    def _solve(
        self, loads: Array, options: SolverOptions, solves: float, transposed: bool
    ) -> Array:
        system = self._system(options, solves, transposed)
        solution = system.solve(as_rows(loads)[None] / self.scale, rtol=options.rtol)
        return solution.reshape(loads.shape)

    def _system(self, options: SolverOptions, solves: float, transposed: bool) -> TriangularSystem:
        """The one that is kept, unless it iterates and factors would now be quicker."""
        space, known = self.space, self._systems.get(transposed)
        laplacian = space.pencil.grid
        factorise = prefers_factors(laplacian, 1, solves, options)
        if known is None or (factorise and not known.is_factorised):
            grid = None if factorise else self.grid
            if grid is None:
                require_room(self.matrix.size, 1, space.dimension, space.comm, "this operator")
            # The coarse level should resolve a few dozen of the longest waves.
            shift = 100 * space.volume ** (-2 / space.dimension)
            terms = [(np.eye(1) / self.scale, self.transposed if transposed else self.matrix)]
            links, volumes = [Link(grid, shift / 2)], laplacian.root_volumes
            self._systems[transposed] = TriangularSystem(
                grid or laplacian, shift, terms, links, volumes, options, solves
            )
        self._systems[transposed].options = options
        return self._systems[transposed]

    def _require_inverse(self) -> None:
        """Solvers report success on a singular matrix, so look at what they return."""
        comm, sizes = self.space.comm, abs(self.matrix.rows()).sum(axis=1)
        if comm.allreduce(not np.isfinite(sizes).all(), op=MPI.LOR):
            raise InputError("the form of A is NaN or infinite somewhere")
        if not global_norm(comm, self.matrix.diagonal):
            raise InputError("the form of A has a zero diagonal, so it is not elliptic")
        vector = np.random.default_rng(comm.rank).uniform(size=len(sizes))
        try:
            for _ in range(2):
                loads = sizes * vector / global_norm(comm, vector)
                vector = self._solve(loads, _ROUGH, 1, False)
            is_regular = global_norm(comm, vector) < _SINGULAR
            if not is_regular and self.matrix.rounding:
                # A high contrast gives such growth too, but there the flux form confirms the solve.
                work = comm.allreduce(np.array([self.matrix.times(vector, 0), loads]) @ vector)
                is_regular = abs(work[0] - work[1]) < 0.1 * abs(work[1])
        except ConvergenceError:
            is_regular = False
        if not is_regular:
            raise InputError(
                "the operator A is singular, so u does not determine the state: every piece of "
                "the domain needs a Dirichlet or Robin wall, or a positive q"
            )


def pinned_nodes(V: fem.FunctionSpace, bcs: Sequence[fem.DirichletBC]) -> NDArray[np.int32]:
    if not all(
        isinstance(each, fem.DirichletBC) and V._cpp_object.contains(each.function_space)
        for each in bcs
    ):
        raise InputError("bcs must be DOLFINx Dirichlet conditions on the function space space.V")
    # A condition may name a node only on a rank that does not own it.
    named = la.vector(V.dofmap.index_map, dtype=np.int32)
    for condition in bcs:
        named.array[condition.dof_indices()[0]] = 1
    named.scatter_reverse(la.InsertMode.add)
    return np.flatnonzero(named.array).astype(np.int32)


def advection_diffusion(
    space: FiniteElements,
    diffusivity: Tensor,
    velocity: Tensor | None,
    q: Scalar,
    walls: Walls,
    source: Scalar | None,
) -> PDE:
    V, given = space.V, space.coefficients
    u, v, dx = ufl.TrialFunction(V), ufl.TestFunction(V), ufl.dx(**forms.quadrature(V))
    terms, tensor = WallTerms(given, walls), given.diffusivity(diffusivity)
    a = forms.stiffness_form(V, tensor) + given.scalar(q, "q", above=-1e-300) * u * v * dx
    if velocity is not None:
        flow = given.vector(velocity, "the velocity")
        a += ufl.dot(flow, forms.along_mesh(ufl.grad(u), V.mesh)) * v * dx
        _warn_of_oscillations(space, flow, tensor)
    known = terms.linear + (0 if source is None else given.scalar(source, "the source") * v * dx)
    return PDE(space, a + terms.bilinear, terms.bcs, known if isinstance(known, ufl.Form) else None)


def _warn_of_oscillations(space: FiniteElements, flow: Expression, tensor: Expression) -> None:
    cellwise = fem.functionspace(space.mesh, ("DG", 0))
    v, dx = ufl.TestFunction(cellwise), ufl.dx(**forms.quadrature(space.V))
    speed_over_diffusion = ufl.sqrt(ufl.dot(flow, flow)) * space.dimension / ufl.tr(tensor)
    integral, volume = (
        fem.assemble_vector(forms.compiled(each * v * dx, space.comm)).array
        for each in (speed_over_diffusion, 1)
    )
    cells = space.coefficients.cells(None)
    places = cellwise.dofmap.list[cells, 0]
    rates = integral[places] / volume[places] / (2 * space.degree)
    peclet = rates * space.mesh.h(space.dimension, cells)
    worst, fastest = (
        space.comm.allreduce(each.max(initial=0), op=MPI.MAX) for each in (peclet, rates)
    )
    if worst > 2:
        warnings.warn(
            f"the mesh is too coarse for the flow (cell Péclet number {worst:.2g}), so the state "
            f"may oscillate: cells of size {1 / fastest:.2g} would do",
            ModelWarning,
            stacklevel=6,
        )
