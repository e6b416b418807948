"""A Lagrange space, and the operators and observations that are built on it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import basix
import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh, MeshTags
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem import forms, manifolds
from bayes_fem.fem.advection_diffusion import advection_diffusion_forms
from bayes_fem.fem.assembly import boundary_dofs, boundary_facets
from bayes_fem.fem.boundary_conditions import BoundaryTerms, Dirichlet, Walls, dirichlet_dofs
from bayes_fem.fem.coefficients import Cells, Coefficients, Scalar, Tensor
from bayes_fem.fem.components import components
from bayes_fem.fem.componentwise import ComponentwiseLaplacian, componentwise
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.evaluation import Quadrature
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.laplacian import FiniteElementLaplacian, GeneralLaplacian
from bayes_fem.fem.loads import RightSide
from bayes_fem.fem.mesh_error.estimate import estimate_mesh_error
from bayes_fem.fem.pde import PDE
from bayes_fem.fem.recipes import Recipe, remember
from bayes_fem.fem.seams import warn_of_seams
from bayes_fem.linalg.matrix import require_real_double_petsc
from bayes_fem.model.data import FieldData
from bayes_fem.model.live import Live
from bayes_fem.model.operators import Operator

_CELLS = "interval", "triangle", "quadrilateral", "tetrahedron", "hexahedron"
_NO_NODES = np.zeros(0, np.int32)


class Space(FiniteElements):
    """Continuous Lagrange elements on a mesh, with the L² inner product.

    Creating it and calling its methods is collective.

    Args:
        domain: A DOLFINx mesh, or a Lagrange space to use as it is. The mesh may be a curve or a
            surface in space, closed or with a rim. For the state of a `PDE`, any vector-valued or
            mixed DOLFINx space will do.
        degree: 1, 2 or 3. By default 1, or the degree of the given space.
        mass: "lumped" makes the inner product diagonal; for degree 1 only.
        shape: (components,) for a vector field. Operators act on each component alike, so the
            components of a prior are independent.
        cell_tags: Needed to give a coefficient or a region by tag.
        facet_tags: Needed to give walls by tag.
        cracks: Parts of the mesh are meant to touch without sharing nodes, so give no warning.

    Attributes:
        V: The DOLFINx function space, for Functions and forms of your own.
        mesh: The DOLFINx mesh.
        comm: The mesh's MPI communicator.
        dimension: The dimension of the cells, which is 2 on a surface in space.
    """

    def __init__(
        self,
        domain: Mesh | fem.FunctionSpace,
        degree: int | None = None,
        mass: Literal["consistent", "lumped"] = "consistent",
        *,
        shape: tuple[int, ...] = (),
        cell_tags: MeshTags | None = None,
        facet_tags: MeshTags | None = None,
        cracks: bool = False,
    ) -> None:
        V = _lagrange_space(domain, degree, shape)
        if mass not in ("consistent", "lumped"):
            raise InputError(f"mass must be 'consistent' or 'lumped', not {mass!r}")
        if mass == "lumped" and V.ufl_element().degree != 1:
            raise InputError(f"lumped mass needs degree 1, not degree {V.ufl_element().degree}")
        if not cracks:
            warn_of_seams(V.mesh)
        # Subspaces refer to a twin of this object, so that no reference cycle keeps matrices alive.
        whole = FiniteElements(Coefficients(V, cell_tags, facet_tags), _NO_NODES, mass == "lumped")
        super().__init__(whole.coefficients, _NO_NODES, whole.is_lumped, whole)
        whole.error_estimator = partial(estimate_mesh_error, make_space=Space)
        if self.shape:
            # Its operators are those of one component.
            return
        self._subspaces = {whole: whole}
        self._plain_laplacians: dict[FiniteElements, FiniteElementLaplacian] = {}
        self._is_closed = not self.comm.allreduce(len(boundary_facets(V.mesh)))
        on_rim = _NO_NODES if self._is_closed else boundary_dofs(V)
        # A mesh one cell thick has no interior node, and serves only models with other walls.
        owned_on_rim = self.comm.allreduce(int((on_rim < V.dofmap.index_map.size_local).sum()))
        self._is_all_rim = owned_on_rim == self.dofs
        fixed = _NO_NODES if self._is_all_rim else on_rim
        self._default = self._plain_laplacian(self._subspace(fixed))
        remember(self._default, Recipe("laplacian", {}, forms.stiffness_form(V)))

    @property
    def component(self) -> "Space":
        """The scalar space of each component of a vector field; itself if it is scalar."""
        return self._component if self.shape else self

    def norm(self, field: FieldLike) -> float:
        """The L² norm of a number, UFL expression, Function or function of x, once interpolated."""
        # Most models assemble the mass matrix of this subspace anyway.
        return (self.whole if self.shape else self._default.space).norm(field)

    def laplacian(
        self,
        *,
        walls: Walls | None = None,
        diffusivity: Tensor | None = None,
        reaction: FieldLike | None = None,
    ) -> Operator:
        """A0 = −∇·(diffusivity ∇) + reaction; by default minus the Laplacian, with zero walls.

        A call with arguments makes a new A0. Solves are quickest if A and the prior are built from
        the same one. On a curve or surface, ∇ is the gradient along it and the walls are its rim.

        Args:
            walls: `Dirichlet()`, `Neumann()` or `Robin(coefficient)`, or a mapping from facet
                tags to these. The key "others" stands for the rest of the boundary.
            diffusivity: A field, a symmetric matrix, or a mapping from cell tags to these.
            reaction: A field that is not negative. Neumann walls need it to be positive somewhere.
        """
        if self.shape:
            scalar = self._component.laplacian(
                walls=walls, diffusivity=diffusivity, reaction=reaction
            )
            return componentwise(self._default_of_components, scalar)
        if self._is_closed and reaction is None:
            raise InputError(
                f"the mesh is a closed {manifolds.kind_of(self.mesh)}, so it has no boundary and "
                "the Laplacian has no inverse on it: use a Matérn prior, or give A0 a reaction. If "
                "the mesh is meant to be filled, save the cells of its interior too"
            )
        if walls is None and diffusivity is None and reaction is None and not self._is_all_rim:
            if manifolds.is_embedded(self.mesh):
                # One piece may have a rim while another is closed.
                self._default.require_inverse()
            return Operator(self._default, power=1.0)

        def build() -> Operator:
            terms = BoundaryTerms(self.coefficients, Dirichlet() if walls is None else walls)
            if terms.has_values:
                raise InputError(
                    "A0 is linear, so its walls take no values: use advection_diffusion"
                )
            tensor = self.coefficients.diffusivity(1.0 if diffusivity is None else diffusivity)
            stiffness = forms.stiffness_form(self.V, tensor) + terms.bilinear
            subspace = self._subspace(dirichlet_dofs(self.V, terms.bcs))
            added = 0.0 if reaction is None else reaction
            given = {"walls": walls, "diffusivity": diffusivity, "reaction": reaction}
            A0 = GeneralLaplacian(subspace, stiffness, tensor, added)
            return Operator(remember(A0, Recipe("laplacian", given, stiffness)), power=1.0)

        return self._following(build, walls, diffusivity, reaction)

    def identity(self) -> Operator:
        """The identity, as an operator."""
        return Operator(self._default_of_components if self.shape else self._default, power=0.0)

    def operator(
        self, a: ufl.Form, bcs: Sequence[fem.DirichletBC] = (), source: ufl.Form | None = None
    ) -> PDE:
        """Make the operator A of a PDE from its weak form a(z, v) = ⟨u, v⟩ + source(v).

        Args:
            a: A bilinear UFL form on `V`.
            bcs: DOLFINx Dirichlet conditions for the state z.
            source: A linear UFL form, for known sources and boundary fluxes.
        """
        self._require_scalar("operator", "write the weak form for bf.PDE")
        given = {"a": a, "bcs": bcs, "source": source}
        build = partial(self._pde, "operator", given, a, bcs, RightSide(source))
        return self._following(build, given)

    def advection_diffusion(
        self,
        *,
        diffusivity: Tensor = 1.0,
        velocity: Tensor | None = None,
        q: Scalar = 0.0,
        walls: Walls | None = None,
        source: Scalar | None = None,
    ) -> PDE:
        """The A of −∇·(diffusivity ∇z) + velocity·∇z + q z = u + source.

        Coefficients take the forms that `laplacian` lists. `velocity` is a UFL vector, or has one
        entry for each axis. Walls may have values, and are `Dirichlet(0)` by default. On a curve or
        surface, only the parts of the velocity and the diffusivity along it count.
        Advection is stabilised by streamline upwinding (SUPG).
        """
        self._require_scalar("advection_diffusion", "write the weak form for bf.PDE")
        given: dict[str, Any] = {"diffusivity": diffusivity, "velocity": velocity, "q": q}
        given |= {"walls": Dirichlet() if walls is None else walls, "source": source}

        def build() -> PDE:
            weak_form = advection_diffusion_forms(self, **given)
            return self._pde("advection_diffusion", given, *weak_form)

        return self._following(build, given)

    def region(self, where: Cells = None) -> FieldData:
        """A part of the domain on which the state is observed, with white noise.

        Args:
            where: Cell tags, or a function of x that is true at the centres of its cells.
        """
        return FieldData(Quadrature(self.whole, self.coefficients.cells(where)))

    @cached_property
    def _component(self) -> "Space":
        """The scalar space that all components of a vector field share."""
        first, *others = components(self.V)
        if self.V.ufl_element().is_mixed or any(each.V is not first.V for each in others):
            raise InputError(
                "a mixed space has no operators: give each unknown a Space, under Joint"
            )
        tags: Any = {f"{kind}_tags": each for kind, each in self.coefficients.tags.items()}
        return Space(
            first.V, None, "lumped" if self.is_lumped else "consistent", cracks=True, **tags
        )

    @cached_property
    def _default_of_components(self) -> ComponentwiseLaplacian:
        return ComponentwiseLaplacian(self.whole, self._component._default)

    def _require_scalar(self, method: str, remedy: str) -> None:
        if self.shape:
            raise InputError(
                f"{method} needs a scalar Space: for a vector or mixed state, {remedy}"
            )

    def _subspace(self, fixed: NDArray[np.int32]) -> FiniteElements:
        """The functions that vanish at these nodes. Equal subspaces share their mass matrix."""
        subspace = FiniteElements(self.coefficients, fixed, self.is_lumped, self.whole)
        return self._subspaces.setdefault(subspace, subspace)

    def _plain_laplacian(self, subspace: FiniteElements) -> FiniteElementLaplacian:
        if subspace not in self._plain_laplacians:
            self._plain_laplacians[subspace] = FiniteElementLaplacian(subspace)
        return self._plain_laplacians[subspace]

    def _pde(
        self,
        method: str,
        given: dict[str, Any],
        a: ufl.Form,
        bcs: Sequence[fem.DirichletBC],
        right_side: RightSide,
    ) -> PDE:
        forms.require_arguments(a, self.V, 2, "the form of A")
        laplacian = self._plain_laplacian(self._subspace(dirichlet_dofs(self.V, bcs)))
        return remember(PDE(laplacian, a, bcs, right_side), Recipe(method, given, a, right_side))

    def _following[T: (Operator, PDE)](self, build: Callable[[], T], *inputs: object) -> T:
        """An operator that is built again whenever a Constant or Function in the inputs changes."""
        operator, look = build(), partial(self.fingerprint, *inputs)
        if (seen := look()) is None:
            return operator
        return operator.following(Live(operator, seen, build, look))


def _lagrange_space(
    domain: Mesh | fem.FunctionSpace, degree: int | None, shape: tuple[int, ...]
) -> fem.FunctionSpace:
    require_real_double_petsc()
    if not isinstance(domain, Mesh | fem.FunctionSpace):
        raise InputError(f"a Space needs a DOLFINx mesh or space, not {type(domain).__name__}")
    _require_usable(domain if isinstance(domain, Mesh) else domain.mesh)
    if isinstance(domain, Mesh):
        if degree not in (None, 1, 2, 3):
            raise InputError(f"degree must be 1, 2 or 3, not {degree!r}")
        if not isinstance(shape, tuple) or not all(isinstance(n, int) and n > 0 for n in shape):
            raise InputError(f"shape must be a tuple such as (2,), not {shape!r}")
        return fem.functionspace(domain, ("Lagrange", int(degree or 1), shape))
    if len(domain.component()):
        raise InputError("the space is a view into another: give V.sub(i).collapse()[0]")
    element = domain.ufl_element()
    if shape not in ((), domain.value_shape):
        raise InputError(f"the space has values of the shape {domain.value_shape}, not {shape}")
    if domain.value_shape and degree in (None, element.degree) and not element.is_real:
        return domain
    if (
        element.element_family != basix.ElementFamily.P
        or element.discontinuous
        or element.reference_value_shape != ()
        or element.degree not in ((1, 2, 3) if degree is None else (degree,))
    ):
        wanted = "1 to 3" if degree is None else degree
        raise InputError(f"the space must be continuous Lagrange of degree {wanted}")
    if not element.basix_element.interpolation_is_identity:
        raise InputError(
            f"the unknowns of the space must be values at nodes, unlike those of the "
            f"{element.lagrange_variant.name} variant"
        )
    return domain


def _require_usable(domain: Mesh) -> None:
    if domain.geometry.x.dtype != np.float64:
        raise InputError("the mesh must have double-precision coordinates")
    if (cell := domain.topology.cell_name()) not in _CELLS:
        raise InputError(f"the cells must be one of {', '.join(_CELLS)}, not {cell}")
