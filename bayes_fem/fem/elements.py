"""Lagrange finite elements as a `Discretisation`."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from petsc4py import PETSc

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, forms, vector_fields
from bayes_fem.fem.assembly import Assembler, BoundaryEntries, FreeDofs
from bayes_fem.fem.coefficients import Coefficients
from bayes_fem.fem.components import components, owned_size
from bayes_fem.fem.evaluation import Quadrature, at_points
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.fingerprints import FixedGeometry, fingerprint
from bayes_fem.fem.form_rows import FormIntegrals
from bayes_fem.fem.points import Labels, point_label
from bayes_fem.fem.random_keys import node_keys
from bayes_fem.linalg import random
from bayes_fem.linalg.mass import MassPowers
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.shell import shell_on_subset
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest
from bayes_fem.stopwatch import Stopwatch

_last_made: WeakValueDictionary[int, "FiniteElements"] = WeakValueDictionary()


class FiniteElements:
    """The functions of a DOLFINx space that vanish at some nodes, with the L² inner product.

    `Discretisation` documents the methods that have no docstring here. All are collective.

    Args:
        coefficients: Knows the DOLFINx space and the mesh's tags.
        fixed: The local indices of the Dirichlet degrees of freedom.
        is_lumped: Whether mass matrices are replaced by their row sums.
        whole: The elements with no fixed degree of freedom, if these are a subspace of them.

    Attributes:
        shape: That of a function's values: () for a scalar, and (count,) for a mixed space.
        geometry: Notices if the mesh has moved.
        least_spacing: About the least distance between nodes, once a stiffness matrix has shown it.
        error_estimator: What `mesh_error` calls. It builds on every operator of these elements, so
            a `Space` hands it to its whole elements.
    """

    error_estimator: Callable[[Any, MeshErrorRequest], MeshError]

    def __init__(
        self,
        coefficients: Coefficients,
        fixed: NDArray[np.int32],
        is_lumped: bool,
        whole: "FiniteElements | None" = None,
    ) -> None:
        self.coefficients, self.V, self.mesh = coefficients, coefficients.V, coefficients.mesh
        self.degree, self.dimension = self.V.ufl_element().degree, self.mesh.topology.dim
        self.shape: tuple[int, ...] = self.V.value_shape
        self.is_lumped, self.embedding, self._whole = is_lumped, FreeDofs(self.V, fixed), whole
        self.comm, self.size = self.embedding.comm, self.embedding.size
        self.setup_time: Stopwatch = whole.setup_time if whole else Stopwatch()
        self.geometry: FixedGeometry = whole.geometry if whole else FixedGeometry(self.mesh)
        self.least_spacing: float | None = None
        self._mass_form = forms.compiled(forms.mass_form(self.V), self.comm)
        if whole is None:
            _last_made[id(self.V)] = self

    @staticmethod
    def made_on(V: fem.FunctionSpace) -> "FiniteElements | None":
        """The whole elements of the last `Space` on a DOLFINx space, if they are still in use."""
        found = _last_made.get(id(V))
        return found if V.mesh.comm.allreduce(found is not None, op=MPI.LAND) else None

    def __repr__(self) -> str:
        lumped = ", lumped" if self.is_lumped else ""
        cell = self.mesh.topology.cell_name()
        shape = f", shape {self.shape}" if self.shape else ""
        return f"Space({cell}, degree {self.degree}{shape}, {self.dofs} dofs{lumped})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FiniteElements) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def dofs(self) -> int:
        """The number of degrees of freedom on all ranks, with those on the boundary."""
        return self.V.dofmap.index_map.size_global * self.V.dofmap.index_map_bs

    @property
    def whole(self) -> Any:
        return self._whole or self

    @cached_property
    def volume(self) -> float:
        if not self.shape:
            return self.norm(1.0) ** 2
        one = forms.compiled(fem.Constant(self.mesh, 1.0) * ufl.dx, self.comm)
        return self.comm.allreduce(fem.assemble_scalar(one))

    def interpolate(self, field: FieldLike, name: str = "the field") -> fem.Function:
        """A new Function from a number, UFL expression, Function or function of x.

        A vector or mixed field may also be given as a sequence with one of these for each part.
        """
        return vector_fields.interpolated(self.V, field, name)

    def norm(self, field: FieldLike) -> float:
        """The L² norm of a number, UFL expression, Function or function of x, once interpolated."""
        function = self.interpolate(field)
        dual = self._whole_dual(function)
        return math.sqrt(self.comm.allreduce(function.x.array[: len(dual)] @ dual))

    @property
    def mass(self) -> Matrix:
        return self._mass_parts[0]

    @cached_property
    def mass_powers(self) -> MassPowers:
        """The inverse and the roots of the mass matrix."""
        return MassPowers(self.mass, self.is_lumped)

    @cached_property
    def root_volumes(self) -> Array:
        return np.sqrt(self.mass.diagonal)

    def apply_mass(self, vectors: Array) -> Array:
        return self.mass @ vectors

    def solve_mass(self, duals: Array) -> Array:
        return self.mass_powers.solve(duals, rtol=1e-14)

    def from_orthonormal(self, coordinates: Array) -> Array:
        return self.mass_powers.whiten(coordinates, rtol=1e-13)

    def to_orthonormal(self, vectors: Array) -> Array:
        return self.mass_powers.unwhiten(vectors, rtol=1e-13)

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        self.geometry.require_unmoved()
        return self.mass_powers.whiten(
            random.normals(self.random_keys, seed, stream, draws), rtol=1e-9
        )

    def has_domain_of(self, other: object) -> bool:
        if not isinstance(other, FiniteElements) or other.mesh is not self.mesh:
            return False
        if other.shape != self.shape:
            return False
        # Lumping defines no product with the functions of another space.
        return other.whole == self.whole or not (self.is_lumped or other.is_lumped)

    def duals_from(self, other: "FiniteElements", vectors: Array) -> Array:
        if other == self:
            return self.apply_mass(vectors)
        extended = other.embedding.extend(vectors)
        if other.whole == self.whole:
            return self.embedding.restrict(self.whole.apply_mass(extended))
        return self.embedding.restrict(self.whole.coupling_to(other.whole) @ extended)

    def coupling_to(self, other: "FiniteElements") -> Matrix:
        """The matrix of ∫ u v, for u in another whole space on the same mesh and v in this one."""
        if other not in self._couplings:
            form = ufl.inner(ufl.TrialFunction(other.V), ufl.TestFunction(self.V)) * ufl.dx
            self._couplings[other] = forms.rectangular_matrix(form, self.comm)
        return self._couplings[other]

    def vector(self, field: FieldLike, name: str = "the field") -> Array:
        return self.interpolate(field, name).x.array[self.embedding.free]

    def dual(self, field: FieldLike, name: str) -> Array:
        if isinstance(field, fem.Function) and field.function_space != self.V and not self.shape:
            # Interpolating a field of another degree first would lose some of it.
            fields.checked_expression(field, self.mesh, name)
            return self.functional(field * ufl.TestFunction(self.V) * ufl.dx)
        return self._whole_dual(self.interpolate(field, name))[self.embedding.free]

    def function(self, vector: Array, name: str = "") -> fem.Function:
        return self.nodal_function(vector, name, 0.0)

    def combined(self, terms: Sequence[tuple[float, FieldLike]], name: str = "") -> fem.Function:
        result = fem.Function(self.V, name=name or None)
        for weight, field in terms:
            result.x.array[:] += weight * self.interpolate(field).x.array
        return result

    def fingerprint(self, *inputs: object) -> int | None:
        return fingerprint(self.comm, *inputs)

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def boundary_values(self, field: fem.Function) -> Array:
        return field.x.array

    def nodal_function(self, values: Array, name: str, on_boundary: Array | float) -> fem.Function:
        self.geometry.require_unmoved()
        function = fem.Function(self.V, name=name or None)
        function.x.array[:] = on_boundary
        function.x.array[self.embedding.free] = values
        function.x.scatter_forward()
        return function

    def functional(self, form: ufl.Form) -> Array:
        return self._assembled_vector(form)[self.embedding.free]

    def functional_of(self, form: ufl.Form, field: fem.Function) -> float:
        dual = self._assembled_vector(form)
        return self.comm.allreduce(dual @ field.x.array[: len(dual)])

    def evaluation(self, points: ArrayLike, labels: Labels = point_label) -> Any:
        return at_points(self, points, labels)

    def integrals(self, forms: Sequence[ufl.Form]) -> FormIntegrals:
        """The `Observation` of some linear forms."""
        return FormIntegrals(self, forms)

    def quadrature(self) -> Quadrature | None:
        # An exact rule would give the consistent inner product, and not the lumped one. The
        # parts of a mixed space would each need their own.
        if self.is_lumped or self.shape:
            return None
        return Quadrature(self, self.coefficients.cells(None))

    def petsc_matrix(self, action: Map, fixed_diagonal: float = 1.0) -> PETSc.Mat:
        self.geometry.require_unmoved()
        return shell_on_subset(self.embedding, action, fixed_diagonal)

    def mesh_error(self, posterior: Any, request: MeshErrorRequest) -> MeshError:
        """That of a `Posterior` on these elements; `InputError` if it cannot be had."""
        self.geometry.require_unmoved()
        return self.whole.error_estimator(posterior, request)

    def assemble(self, form: Any, lumped: bool = False) -> tuple[Matrix, BoundaryEntries]:
        """`Assembler.assemble`, for a compiled form on the pattern of the mass matrix."""
        self.geometry.require_unmoved()
        with self.setup_time.running():
            return self._assembler.assemble(form, lumped)

    def drop_assembler(self) -> None:
        """Free the assembler, which is as large as two matrices, until the next form."""
        self.__dict__.pop("_assembler", None)

    def note_spacing(self, stiffness: Matrix) -> float:
        """Find the `least_spacing` from the stiffness matrix of the plain Laplacian."""
        steepest = (stiffness.diagonal / self.mass.diagonal).max(initial=0)
        self.least_spacing = float(self.comm.allreduce(steepest, op=MPI.MAX) ** -0.5)
        return self.least_spacing

    def row_sums(self, form: ufl.Form, rest: BoundaryEntries, transposed: bool = False) -> Array:
        """The row sums of a bilinear form's matrix, without the rounding of its diagonal.

        `rest` holds the entries that `assemble` left out of the matrix.
        """
        linear = forms.against_one(form, 0 if transposed else 1)
        whole = self._assembled_vector(linear) if linear.arguments() else 0.0
        return (whole - rest.sums(of_columns=transposed))[self.embedding.free]

    @property
    def _identity(self) -> tuple[int, int, int, bool]:
        """Two Spaces on one DOLFINx space are interchangeable, so this does not name the object."""
        return id(self.V), self.size, self.embedding.checksum, self.is_lumped

    @cached_property
    def _couplings(self) -> dict["FiniteElements", Matrix]:
        return {}

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.embedding, self._mass_form)

    @cached_property
    def _mass_parts(self) -> tuple[Matrix, BoundaryEntries]:
        mass, rest = self.assemble(self._mass_form, self.is_lumped)
        if self.comm.allreduce(not (mass.diagonal > 0).all(), op=MPI.LOR):
            raise InputError("the mesh has degenerate cells")
        if self.size == self.dofs:
            self.drop_assembler()
        return mass, rest

    def _whole_dual(self, function: fem.Function) -> Array:
        """The mass matrix of the whole space times a function, at all owned nodes."""
        self.geometry.require_unmoved()
        (mass, rest), free = self._mass_parts, self.embedding.free
        dual = rest @ function
        dual[free] += mass @ function.x.array[free]
        return dual

    def _assembled_vector(self, form: ufl.Form) -> Array:
        self.geometry.require_unmoved()
        forms.require_arguments(form, self.V, 1, "a functional or source")
        dual = fem.assemble_vector(forms.compiled(form, self.comm))
        dual.scatter_reverse(la.InsertMode.add)
        if self.comm.allreduce(not (np.abs(dual.array) < 1e120).all(), op=MPI.LOR):
            raise InputError("the functional or source is NaN, or past 1e120, somewhere")
        return dual.array[: owned_size(self.V)].copy()

    @cached_property
    def random_keys(self) -> random.Keys:
        """A key for the random numbers of each entry that this rank owns, alike on any ranks."""
        if self.shape:
            return self._component_keys()
        if (spacing := self.least_spacing) is None:
            plain = forms.compiled(forms.stiffness_form(self.V), self.comm)
            spacing = self.note_spacing(self.assemble(plain)[0])
            self.drop_assembler()
        return node_keys(self.V, self.embedding.free, self.volume ** (1 / self.dimension), spacing)

    def _component_keys(self) -> random.Keys:
        """Keys that also tell the components apart, so that these get independent numbers."""
        width, keys = self.volume ** (1 / self.dimension), np.empty(owned_size(self.V), np.uint64)
        spacing = width / self.dofs ** (1 / self.dimension)
        for index, each in enumerate(components(self.V)):
            of_nodes = node_keys(each.V, np.arange(len(each.owned)), width, spacing)
            keys[each.owned] = random.keys_of(of_nodes, np.full(len(of_nodes), index))
        return keys[self.embedding.free]
