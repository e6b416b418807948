"""Any linear scalar PDE as the operator A."""

import copy
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI
from petsc4py import PETSc

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem import forms
from bayes_fem.fem.assembly import Assembler
from bayes_fem.fem.laplacian import FiniteElementLaplacian
from bayes_fem.fem.loads import FormLoad, RightSide
from bayes_fem.linalg.costs import require_room
from bayes_fem.linalg.determinants import log_determinant
from bayes_fem.linalg.direct import Symmetry
from bayes_fem.linalg.flux_form import FluxMatrix, in_flux_form
from bayes_fem.linalg.matrix import Array, Matrix, as_rows, global_norm
from bayes_fem.linalg.memory import MemoryBudget
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.triangular import FieldEquation, TriangularSystem
from bayes_fem.linalg.two_level import prefers_factors
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.live import Live

# Past this condition number, rounding errors alone change the solution in its third digit.
_SINGULAR = 1e13
# A random vector has so much of any null vector that one solve would enlarge it more than this.
_PLAINLY_REGULAR = 1e7
_ROUGH, _EXACT = SolverOptions(1e-3), SolverOptions(1e-12, needed=1e-8)


class PDE:
    """The operator A of `Space.operator` and `Space.advection_diffusion`.

    It implements `DifferentialOperator`, and is its own only `SparseFactor`; those document its
    members. Creating it and calling its methods is collective.

    Args:
        laplacian: The plain Laplacian on the functions that vanish where `bcs` prescribe a value.
        a, bcs, source: The state z solves a(z, v) = ⟨u, v⟩ + source(v), with these conditions.
            A `RightSide` in place of `source` may also add a form in u.

    Attributes:
        matrix: That of the form, on the free degrees of freedom.
        load: How u enters, if not by the mass matrix.
    """

    order, minimum, excess = 1.0, 0.0, None

    def __init__(
        self,
        laplacian: FiniteElementLaplacian,
        a: ufl.Form,
        bcs: Sequence[fem.DirichletBC],
        source: ufl.Form | RightSide | None,
    ) -> None:
        self.laplacian, self.space, space = laplacian, laplacian.space, laplacian.space
        compiled = forms.compiled(a, space.comm)
        right = source if isinstance(source, RightSide) else RightSide(source)
        self.load = None if right.added_load is None else FormLoad(space, right.added_load)
        self._determinant: list[float | None] = []
        self.live: Live[PDE] | None = None
        self._original: PDE | None = None
        self._systems: dict[bool, TriangularSystem] = {}
        space.geometry.require_unmoved()
        with space.setup_time.running():
            # Only terms on interior facets reach beyond the pattern of the space's own assembler.
            is_wide = any(each.integral_type() == "interior_facet" for each in a.integrals())
            assembler = Assembler(space.embedding, compiled) if is_wide else space
            matrix, rest = assembler.assemble(compiled)
            self._plain = laplacian.pencil.grid
            space.drop_assembler()
            row_sums = partial(self.space.row_sums, a, rest)
            self.matrix = in_flux_form(matrix, space.mass, space.dimension, row_sums)
            # The form may have changed by the time that the transpose is needed.
            self._column_sums = row_sums(transposed=True) if self.matrix.rounding else None
            self._require_inverse()
        known, free = fem.Function(space.V, name="state"), space.embedding.free
        for condition in bcs:
            condition.set(known.x.array)
        known.x.scatter_forward()
        duals = -(rest @ known)[free]
        if right.known is not None:
            duals += space.functional(right.known)
        known.x.array[free] = self._solve(duals, _EXACT, transposed=False)
        known.x.scatter_forward()
        self.particular_solution = known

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
        grid, dimension = self._plain, self.space.dimension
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
        """The matrix of the adjoint operator. Collective."""
        matrix, sums = self.matrix.transposed(), self._column_sums
        return matrix if sums is None else FluxMatrix(matrix, sums, self.matrix.rounding)

    @cached_property
    def slowdown(self) -> float:
        """See `slowdown_of`. The `hierarchy` leaves out the skew part, which grows with a flow."""
        skew = abs(self.matrix.rows() - self.transposed.rows()).sum(axis=1) / 2
        shares = skew / np.maximum(np.abs(self.matrix.diagonal), skew / 10 + np.finfo(float).tiny)
        # The factor was measured for cell Péclet numbers from 2 to 100.
        return 1 + 7 * (self.space.comm.allreduce(shares.sum()) / self.space.size) ** 2

    def sparse_factors(self) -> tuple["PDE"]:
        return (self,)

    def matrices(self, transposed: bool) -> list[tuple[float, Matrix]]:
        return [(1 / self.scale, self.transposed if transposed else self.matrix)]

    def inverse(self, options: SolverOptions) -> LinearMap:
        solve = partial(self._solve, options=options.tighter(min(10 * options.inner_share, 1)))
        return LinearMap(partial(solve, transposed=False), partial(solve, transposed=True))

    def log_determinant(self, budget: MemoryBudget) -> float | None:
        if not self._determinant:
            # Together with its transpose the matrix makes a symmetric system.
            first, second = np.diag([1 / self.scale, 0]), np.diag([0, 1 / self.scale])
            terms = [(first, self.matrix), (second, self.transposed)]
            symmetric = Symmetry.INDEFINITE, np.eye(2)[::-1]
            both = log_determinant(terms, self.space.dimension, budget, *symmetric)
            self._determinant.append(None if both is None else both / 2)
        return self._determinant[0]

    @cached_property
    def hierarchy(self) -> Multigrid | None:
        """For the symmetric part of the matrix over the scale; None if that is unlike diffusion."""
        space, mass = self.space, self.space.mass
        part = Matrix(mass.petsc.duplicate(), space.comm)
        for each in (self.matrix, self.transposed):
            part.petsc.axpy(0.5 / self.scale, each.petsc)
        # An inflow rest or a negative reaction could make it indefinite.
        deficit, ones = part.petsc.createVecLeft(), np.ones(len(mass.diagonal))
        deficit.array_w[:] = np.maximum(-(part @ ones), 0)
        is_negative = (part.diagonal <= 0).any()
        is_wider = part.petsc.getInfo()["nz_used"] != mass.petsc.getInfo()["nz_used"]
        if space.comm.allreduce(is_negative or is_wider, op=MPI.LOR):
            return None
        part.petsc.setDiagonal(deficit, PETSc.InsertMode.ADD)
        # Choosing interpolations is the costliest step, and the prior often needs the Laplacian's.
        part, plain = Matrix(part.petsc, space.comm), self._plain.stiffness
        gaps = abs(part.rows() - plain.rows()).sum(axis=1)
        is_alike = space.comm.allreduce((gaps <= 0.2 * plain.diagonal).all(), op=MPI.LAND)
        like = self._plain if is_alike else None
        return Multigrid(part, mass, space.dimension, space.setup_time, like)

    def _solve(self, duals: Array, options: SolverOptions, transposed: bool) -> Array:
        system = self._system(options, transposed)
        solution = system.solve(as_rows(duals)[None] / self.scale, rtol=options.rtol)
        return solution.reshape(duals.shape)

    def _system(self, options: SolverOptions, transposed: bool) -> TriangularSystem:
        """The one that is kept, unless it iterates and factors would now be quicker."""
        space, known = self.space, self._systems.get(transposed)
        laplacian = self._plain
        factorise = prefers_factors(
            laplacian, 1, options.for_solves(options.solves * self.slowdown)
        )
        if known is None or (factorise and not known.is_factorised):
            grid = None if factorise else self.hierarchy
            if grid is None:
                require_room(
                    space.size, space.dimension, options.budget(space.comm), "this operator"
                )
            # The coarse level should resolve a few dozen of the longest waves.
            shift = 100 * space.volume ** (-2 / space.dimension)
            terms = [(weight * np.eye(1), matrix) for weight, matrix in self.matrices(transposed)]
            equations = [FieldEquation(grid, shift / 2, originals={x: x for _, x in terms})]
            volumes = laplacian.root_volumes
            self._systems[transposed] = TriangularSystem(
                grid or laplacian, shift, terms, equations, volumes, options, factorise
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
                duals = sizes * vector / global_norm(comm, vector)
                vector = self._solve(duals, _ROUGH, transposed=False)
                if global_norm(comm, vector) < _PLAINLY_REGULAR:
                    return
            is_regular = global_norm(comm, vector) < _SINGULAR
            if not is_regular and self.matrix.rounding:
                # A high contrast gives such growth too, but there the flux form confirms the solve.
                work = comm.allreduce(np.array([self.matrix.times(vector, 0), duals]) @ vector)
                is_regular = abs(work[0] - work[1]) < 0.1 * abs(work[1])
        except ConvergenceError:
            is_regular = False
        if not is_regular:
            raise InputError(
                "the operator A is singular, so u does not determine the state: every piece of "
                "the domain needs a Dirichlet or Robin wall, or a positive q"
            )
