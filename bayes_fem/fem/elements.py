"""Finite elements as the `Discretisation` that the inference code works with."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from petsc4py import PETSc

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem import fields, forms, shortcuts
from bayes_fem.fem.assembly import Assembler, FreeNodes, WallEntries
from bayes_fem.fem.coefficients import Coefficients, Expression
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.fingerprints import FixedGeometry, fingerprint
from bayes_fem.fem.multiplier import MatrixMultiplier
from bayes_fem.fem.random_keys import node_keys
from bayes_fem.fem.region import Region
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.shell import Map, on_all_nodes, shell
from bayes_fem.solvers.equations import Diagonals, NormalEquations, Solver
from bayes_fem.model.operators import Operator
from bayes_fem.linalg import random
from bayes_fem.linalg.flux_form import in_flux_form
from bayes_fem.linalg.mass import MassPowers
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.rational import Symbol
from bayes_fem.parallel import failing_together
from bayes_fem.stopwatch import Stopwatch


class FiniteElements:
    """The functions of a Lagrange space that vanish at some nodes, and an operator A0 on them.

    Every choice of walls or diffusivity is another instance on the same V.
    """

    def __init__(
        self,
        coefficients: Coefficients,
        pinned: NDArray[np.int32],
        stiffness: ufl.Form,
        is_lumped: bool,
        setup_time: Stopwatch | None = None,
        geometry: FixedGeometry | None = None,
    ) -> None:
        self.coefficients, self.V, self.mesh = coefficients, coefficients.V, coefficients.mesh
        self.degree, self.dimension = self.V.ufl_element().degree, self.mesh.topology.dim
        self.is_lumped, self.nodes = is_lumped, FreeNodes(self.V, pinned)
        self.comm, self.setup_time = self.nodes.comm, setup_time or Stopwatch()
        self.geometry = geometry or FixedGeometry(self.mesh)
        self.dispersion = 0.0, 1.0
        self._forms = [
            forms.compiled(each, self.comm) for each in (stiffness, forms.mass_form(self.V))
        ]
        self._stiffness = stiffness
        self._reaction: Operator | None = None
        PETSc.garbage_cleanup(self.comm)

    def variant(self, pinned: NDArray[np.int32], stiffness: ufl.Form) -> "FiniteElements":
        shared = self.is_lumped, self.setup_time, self.geometry
        return FiniteElements(self.coefficients, pinned, stiffness, *shared)

    def make_elliptic(self, diffusivity: Expression, reaction: FieldLike) -> None:
        """Add a reaction to A0, note its size on short waves, and refuse it if it is singular."""
        self._reaction = Operator(self, power=1.0) + reaction
        self._reaction.check("A0")
        offset, dx = self._reaction.averaged().constant, ufl.dx(**forms.quadrature(self.V))
        # By Weyl's law the modes crowd where the diffusivity is small, so its plain mean misleads.
        crowding = forms.compiled(ufl.det(diffusivity) ** -0.5 * dx, self.comm)
        total = self.comm.allreduce(fem.assemble_scalar(crowding))
        if not 0 < total < math.inf:
            raise InputError("the diffusivity must be positive and finite everywhere")
        self.dispersion = offset, (total / self.volume) ** (-2 / self.dimension)
        grid = self.pencil.grid
        if self.comm.allreduce((grid.stiffness.diagonal <= 0).any(), op=MPI.LOR):
            raise InputError("the diffusivity and the Robin coefficients must be positive")
        try:
            is_singular = not self.pencil.lowest > 1e-13 * grid.resolutions[0][0]
        except (ConvergenceError, np.linalg.LinAlgError):
            is_singular = True
        if is_singular:
            raise InputError(
                "A0 is singular: every piece of the domain needs a Dirichlet or Robin wall, "
                "or a positive reaction"
            )

    def __repr__(self) -> str:
        lumped = ", lumped" if self.is_lumped else ""
        cell = self.mesh.topology.cell_name()
        return f"Space({cell}, degree {self.degree}, {self.dofs} dofs{lumped})"

    @property
    def dofs(self) -> int:
        """The number of nodes on all ranks, with those on the boundary."""
        return self.V.dofmap.index_map.size_global

    def interpolate(self, field: FieldLike, name: str = "the field") -> fem.Function:
        """A new Function from a number, UFL expression, Function or function of x."""
        return fields.interpolated(self.V, field, name)

    def norm(self, field: FieldLike) -> float:
        """The L² norm."""
        function = self.interpolate(field)
        inside, wall = self._load_parts(function)
        square = function.x.array[self.nodes.owned] @ inside + function.x.array[: len(wall)] @ wall
        return math.sqrt(self.comm.allreduce(square))

    @cached_property
    def pencil(self) -> SparsePencil:
        self.geometry.require_unmoved()
        with self.setup_time.running():
            (stiffness, wall), mass = self._assembler.assemble(self._forms[0]), self._mass[0]
            usable = np.isfinite(stiffness.diagonal).all() and (mass.diagonal > 0).all()
            if self.comm.allreduce(not usable, op=MPI.LOR):
                raise InputError("the mesh has degenerate cells")
            floor, added = 0.0, []
            if (reaction := self._reaction) is not None:
                floor, self._reaction = reaction.minimum, None
                added.append((floor, mass))
                if reaction.variable is not None:
                    added.append((1.0, reaction.variable.excess))
            for weight, matrix in added:
                stiffness.add(weight, matrix)

            def row_sums() -> Array:
                of_form = self.row_sums(self._stiffness, wall)
                return sum((weight * matrix.row_sums() for weight, matrix in added), of_form)

            stiffness = in_flux_form(stiffness, mass, self.dimension, row_sums)
            grid = Multigrid(stiffness, mass, self.dimension, self.setup_time)
            # Most models have no more forms to assemble, and it is as large as two matrices.
            del self._assembler
            return SparsePencil(grid, MassPowers(mass, self.is_lumped), floor=floor)

    def row_sums(self, form: ufl.Form, wall: WallEntries, transposed: bool = False) -> Array:
        """Of a bilinear form's matrix among the unknowns, without the rounding of its diagonal."""
        linear = forms.against_one(form, 0 if transposed else 1)
        whole = self._on_all_nodes(linear) if linear.arguments() else 0.0
        return (whole - wall.sums(of_columns=transposed))[self.nodes.owned]

    @cached_property
    def volume(self) -> float:
        return self.norm(1.0) ** 2

    def eigenvalue_at(self, squared_wavenumber: Any) -> Any:
        return self.dispersion[0] + self.dispersion[1] * squared_wavenumber

    def fingerprint(self, *inputs: object) -> int | None:
        return fingerprint(self.comm, *inputs)

    def has_nodes_of(self, other: object) -> bool:
        return (
            isinstance(other, FiniteElements)
            and other.V is self.V
            and other.is_lumped == self.is_lumped
        )

    def vector(self, field: FieldLike, name: str) -> Array:
        return self.interpolate(field, name).x.array[self.nodes.owned]

    def load(self, field: FieldLike, name: str) -> Array:
        inside, wall = self._load_parts(self.interpolate(field, name))
        return inside + wall[self.nodes.owned]

    def load_from(self, other: Any, vectors: Array) -> Array:
        if other is self:
            return self.pencil.load(vectors)
        whole = other if other.nodes.count == self.dofs else self.unpinned
        return whole.pencil.load(other.nodes.padded(vectors))[..., self.nodes.owned]

    def function(self, vector: Array, name: str) -> fem.Function:
        return self.nodal_function(vector, name, 0.0)

    def combined(self, terms: Sequence[tuple[float, FieldLike]], name: str = "") -> fem.Function:
        result = fem.Function(self.V, name=name or None)
        for weight, field in terms:
            result.x.array[:] += weight * self.interpolate(field).x.array
        return result

    def wall_values(self, field: fem.Function) -> Array:
        return field.x.array

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def nodal_function(self, values: Array, name: str, on_wall: Array | float) -> fem.Function:
        function = fem.Function(self.V, name=name)
        function.x.array[:] = on_wall
        function.x.array[self.nodes.owned] = values
        function.x.scatter_forward()
        return function

    def probes(self, points: ArrayLike) -> Sensors:
        return Sensors(self, points, labels=lambda index: f"point {index + 1}")

    def everywhere(self) -> Region:
        return Region(self, self.coefficients.cells(None))

    def functional(self, form: ufl.Form) -> Array:
        return self._on_all_nodes(form)[self.nodes.owned]

    def functional_of(self, form: ufl.Form, field: fem.Function) -> float:
        load = self._on_all_nodes(form)
        return self.comm.allreduce(load @ field.x.array[: len(load)])

    def multiplier(self, field: FieldLike) -> MatrixMultiplier:
        self.geometry.require_unmoved()
        name, least = "the field added to an operator", [np.inf]

        def q(x: Array) -> Array:
            values = fields.sampled(field, x, name)
            least.append(values.min())
            return values

        def add_cells(matrix: la.MatrixCSR) -> None:
            with failing_together(self.comm):
                kernel.add_to(matrix, q)

        if fields.is_python_function(field):
            kernel, form = forms.SampledReaction(self.V), add_cells
        else:
            expression = self.coefficients.scalar(field, name)
            form = forms.compiled(forms.reaction_form(self.V, expression), self.comm)
        with self.setup_time.running():
            weighted = self._assembler.assemble(form, self.is_lumped)[0]
            return MatrixMultiplier.of(weighted, self._mass[0], min(least))

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        self.geometry.require_unmoved()
        return self.pencil.whiten(random.normals(self._node_keys, seed, stream, draws), rtol=1e-9)

    def solver(self, equations: NormalEquations, options: SolverOptions, solves: int) -> Solver:
        self.geometry.require_unmoved()
        PETSc.garbage_cleanup(self.comm)
        return shortcuts.solver(self.pencil, equations, options, solves)

    def exact_variances(self, equations: NormalEquations) -> Diagonals | None:
        self.geometry.require_unmoved()
        return shortcuts.exact_variances(self.pencil, equations)

    def exact_traces(self, equations: NormalEquations) -> None:
        return None

    def exact_log_determinant(
        self, equations: NormalEquations, solver: Solver | None = None
    ) -> float | None:
        return shortcuts.exact_log_determinant(self.pencil, equations, solver)

    def exact_diagonal(
        self, symbol: Symbol, rtol: float, probes: Any = None
    ) -> tuple[Array, Array] | None:
        kernel = self.pencil.kernel(symbol, rtol)
        return None if kernel is None else kernel.variances(probes and probes.matrix)

    def petsc_matrix(self, action: Map, pinned_diagonal: float = 1.0) -> PETSc.Mat:
        return self.shell(on_all_nodes(self.nodes, action, pinned_diagonal))

    def shell(self, apply: Map, transposed: Map | None = None) -> PETSc.Mat:
        self.geometry.require_unmoved()
        return shell(self.comm, self.V.dofmap.index_map.size_local, apply, transposed)

    @property
    def unpinned(self) -> "FiniteElements":
        """Elements on all the nodes, whose inner product joins those of different variants."""
        return self if self.nodes.count == self.dofs else self._unpinned

    @cached_property
    def _unpinned(self) -> "FiniteElements":
        return self.variant(np.zeros(0, np.int32), forms.stiffness_form(self.V))

    def _on_all_nodes(self, form: ufl.Form) -> Array:
        self.geometry.require_unmoved()
        forms.require_arguments(form, self.V, 1, "a functional or source")
        load = fem.assemble_vector(forms.compiled(form, self.comm))
        load.scatter_reverse(la.InsertMode.add)
        if self.comm.allreduce(not (np.abs(load.array) < 1e120).all(), op=MPI.LOR):
            raise InputError("the functional or source is NaN, or past 1e120, somewhere")
        return load.array[: load.index_map.size_local].copy()

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.nodes, self._forms[0])

    @cached_property
    def _mass(self) -> tuple[Matrix, WallEntries]:
        with self.setup_time.running():
            return self._assembler.assemble(self._forms[1], self.is_lumped)

    def _load_parts(self, function: fem.Function) -> tuple[Array, Array]:
        """M times a function: from the entries among the unknowns, and from all the others."""
        self.geometry.require_unmoved()
        inside, wall = self._mass
        values = function.x.array[self.nodes.owned]
        return inside @ values, wall @ function

    @cached_property
    def _node_keys(self) -> random.Keys:
        grid = self.pencil.grid
        steepest = (grid.stiffness.diagonal / grid.mass.diagonal).max(initial=0)
        spacing = math.sqrt(self.dispersion[1] / self.comm.allreduce(steepest, op=MPI.MAX))
        return node_keys(self.V, self.nodes.owned, self.volume ** (1 / self.dimension), spacing)
