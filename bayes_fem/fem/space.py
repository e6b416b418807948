"""A Lagrange space whose functions vanish on the boundary."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from numbers import Real
from typing import Literal

import basix
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, forms, shortcuts
from bayes_fem.fem.assembly import Assembler, FreeNodes, WallEntries
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.multiplier import MatrixMultiplier
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.shell import symmetric_shell
from bayes_fem.inference.equations import Diagonals, NormalEquations, Solver
from bayes_fem.inference.operators import Operator
from bayes_fem.linalg import random
from bayes_fem.linalg.mass import MassPowers
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil, Symbol
from bayes_fem.parallel import failing_together
from bayes_fem.stopwatch import Stopwatch


class Space:
    """Continuous Lagrange elements on a mesh, with the L² inner product and Dirichlet walls.

    Args:
        domain: A DOLFINx mesh, or a scalar Lagrange space to use as it is.
        degree: 1, 2 or 3. By default 1, or the degree of the given space.
        mass: "lumped" makes the inner product diagonal; for degree 1 only.

    Creating it and calling its methods is collective.
    """

    def __init__(
        self,
        domain: Mesh | fem.FunctionSpace,
        degree: int | None = None,
        mass: Literal["consistent", "lumped"] = "consistent",
    ) -> None:
        self.V = _lagrange_space(domain, degree)
        self.mesh, self.degree = self.V.mesh, self.V.ufl_element().degree
        self.dimension = self.mesh.topology.dim
        if mass not in ("consistent", "lumped"):
            raise InputError(f"mass must be 'consistent' or 'lumped', not {mass!r}")
        if mass == "lumped" and self.degree != 1:
            raise InputError(f"lumped mass needs degree 1, not degree {self.degree}")
        self.is_lumped = mass == "lumped"
        self.nodes = FreeNodes(self.V)
        self.comm = self.nodes.comm
        self.setup_time = Stopwatch()
        self._forms = fem.form([forms.stiffness_form(self.V), forms.mass_form(self.V)])
        PETSc.garbage_cleanup(self.comm)

    def __repr__(self) -> str:
        lumped = ", lumped" if self.is_lumped else ""
        return f"Space({self.mesh.topology.cell_name()}, degree {self.degree}, {self.dofs} dofs{lumped})"

    @property
    def dofs(self) -> int:
        """The number of nodes on all ranks, with those on the boundary."""
        return self.V.dofmap.index_map.size_global

    def laplacian(self) -> Operator:
        """A0: minus the Laplacian, with zero boundary values."""
        return Operator(self, power=1.0)

    def identity(self) -> Operator:
        return Operator(self, power=0.0)

    def interpolate(self, field: FieldLike, name: str = "the field") -> fem.Function:
        """A new Function from a number, UFL expression, Function or function of x."""
        result = fem.Function(self.V)
        if isinstance(field, Real):
            result.x.array[:] = field
        elif fields.is_python_function(field):
            with failing_together(self.comm):
                result.x.array[:] = fields.sampled(field, self._coordinates.T.copy(), name)
        else:
            fields.interpolate_expression(fields.checked_expression(field, self.mesh, name), result)
        with failing_together(self.comm):
            fields.require_finite(result.x.array, lambda: self._coordinates, name)
        return result

    def norm(self, field: FieldLike) -> float:
        """The L² norm."""
        function = self.interpolate(field)
        inside, wall = self._load_parts(function)
        square = function.x.array[self.nodes.owned] @ inside + function.x.array[: len(wall)] @ wall
        return math.sqrt(self.comm.allreduce(square))

    # The rest is the `Discretisation` that the inference code works with.

    @cached_property
    def pencil(self) -> SparsePencil:
        with self.setup_time.running():
            stiffness, mass = self._assembler.assemble(self._forms[0])[0], self._mass[0]
            usable = np.isfinite(stiffness.diagonal).all() and (mass.diagonal > 0).all()
            if self.comm.allreduce(not usable, op=MPI.LOR):
                raise InputError("the mesh has degenerate cells")
            grid = Multigrid(stiffness, mass, self.dimension, self.degree, self.setup_time)
            # Most models have no more forms to assemble, and it is as large as two matrices.
            del self._assembler
            return SparsePencil(grid, MassPowers(mass, self.is_lumped))

    @cached_property
    def volume(self) -> float:
        return self.norm(1.0) ** 2

    def vector(self, field: FieldLike, name: str) -> Array:
        return self.interpolate(field, name).x.array[self.nodes.owned]

    def load(self, field: FieldLike, name: str) -> Array:
        inside, wall = self._load_parts(self.interpolate(field, name))
        return inside + wall[self.nodes.owned]

    def function(self, vector: Array, name: str) -> fem.Function:
        return self.nodal_function(vector, name, 0.0)

    def difference(self, vector: Array, field: FieldLike, name: str) -> fem.Function:
        result = self.function(vector, name)
        result.x.array[:] -= self.interpolate(field).x.array
        return result

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def nodal_function(self, values: Array, name: str, on_wall: float) -> fem.Function:
        function = fem.Function(self.V, name=name)
        function.x.array[:] = on_wall
        function.x.array[self.nodes.owned] = values
        function.x.scatter_forward()
        return function

    def probes(self, points: ArrayLike) -> Sensors:
        return Sensors(self, points, labels=lambda index: f"point {index + 1}")

    def functional(self, form: ufl.Form) -> Array:
        arguments = form.arguments() if isinstance(form, ufl.Form) else ()
        if len(arguments) != 1 or arguments[0].ufl_function_space() != self.V:
            raise InputError(
                "a functional must be a UFL form that is linear in the test function of the "
                "space, such as ufl.TestFunction(space.V) * ufl.dx"
            )
        load = fem.assemble_vector(fem.form(form))
        load.scatter_reverse(la.InsertMode.add)
        if self.comm.allreduce(not np.isfinite(load.array).all(), op=MPI.LOR):
            raise InputError("the functional is NaN or infinite somewhere")
        return load.array[self.nodes.owned]

    def multiplier(self, field: FieldLike) -> MatrixMultiplier:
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
            expression = fields.checked_expression(field, self.mesh, name)
            form = fem.form(forms.reaction_form(self.V, expression))
        with self.setup_time.running():
            weighted = self._assembler.assemble(form, self.is_lumped)[0]
            return MatrixMultiplier.of(weighted, self._mass[0], min(least))

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        return self.pencil.whiten(random.normals(self._node_keys, seed, stream, draws))

    def solver(self, equations: NormalEquations, options: SolverOptions, solves: int) -> Solver:
        PETSc.garbage_cleanup(self.comm)
        return shortcuts.solver(self.pencil, equations, options, solves)

    def exact_variances(self, equations: NormalEquations) -> Diagonals | None:
        return shortcuts.exact_variances(self.pencil, equations)

    def exact_traces(self, equations: NormalEquations) -> None:
        return None

    def exact_log_determinant(self, equations: NormalEquations) -> float | None:
        return shortcuts.exact_log_determinant(self.pencil, equations)

    def exact_diagonal(self, symbol: Symbol, knee: float, rtol: float) -> Array | None:
        return self.pencil.diagonal(symbol, knee, rtol)

    def petsc_matrix(self, action: Callable[[Array], Array]) -> PETSc.Mat:
        return symmetric_shell(self.nodes, self.V.dofmap.index_map.size_local, action)

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.nodes, self._forms[0])

    @cached_property
    def _mass(self) -> tuple[Matrix, WallEntries]:
        with self.setup_time.running():
            return self._assembler.assemble(self._forms[1], self.is_lumped)

    def _load_parts(self, function: fem.Function) -> tuple[Array, Array]:
        """M times a function: from the entries among the unknowns, and from all the others."""
        inside, wall = self._mass
        values = function.x.array[self.nodes.owned]
        return inside @ values, wall @ function

    @cached_property
    def _coordinates(self) -> Array:
        places, corners = self.V.tabulate_dof_coordinates(), self.mesh.geometry.x
        # Rounding puts some nodes just outside the box of the mesh, where sqrt(x) has no value.
        boxed = places.clip(
            corners.min(axis=0, initial=np.inf), corners.max(axis=0, initial=-np.inf)
        )
        return np.where(
            np.abs(boxed - places) < 1e-14 * np.abs(corners).max(initial=0), boxed, places
        )

    @cached_property
    def _node_keys(self) -> random.Keys:
        """Keys from the nodes' places, since no numbering is the same on every number of ranks."""
        places, grid = self._coordinates[self.nodes.owned], self.pencil.grid
        corner = self.comm.allreduce(places.min(axis=0, initial=np.inf), op=np.minimum)
        steepest = (grid.stiffness.diagonal / grid.mass.diagonal).max(initial=0)
        # Boxes far smaller than any cell, at an odd size and offset, so that no node of a regular
        # mesh lies on the edge of one, where rounding would decide.
        box = 0.0618 / math.sqrt(self.comm.allreduce(steepest, op=MPI.MAX))
        size = float(f"{box / self.volume ** (1 / self.dimension):.2e}")
        boxes = np.floor(
            (places - corner) / (size * self.volume ** (1 / self.dimension)) + 0.41421356
        )
        return random.keys_of(*boxes.astype(np.int64).T)


def _lagrange_space(domain: Mesh | fem.FunctionSpace, degree: int | None) -> fem.FunctionSpace:
    if isinstance(domain, Mesh):
        if degree not in (None, 1, 2, 3):
            raise InputError(f"degree must be 1, 2 or 3, not {degree!r}")
        if domain.geometry.x.dtype != np.float64:
            raise InputError("the mesh must have double-precision coordinates")
        return fem.functionspace(domain, ("Lagrange", int(degree or 1)))
    if not isinstance(domain, fem.FunctionSpace):
        raise InputError(f"a Space needs a DOLFINx mesh or space, not {type(domain).__name__}")
    element = domain.ufl_element()
    if (
        element.element_family != basix.ElementFamily.P
        or element.discontinuous
        or element.reference_value_shape != ()
        or element.degree not in ((1, 2, 3) if degree is None else (degree,))
    ):
        wanted = "1 to 3" if degree is None else degree
        raise InputError(f"the space must be scalar, continuous Lagrange of degree {wanted}")
    return domain
