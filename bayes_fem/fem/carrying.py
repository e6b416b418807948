"""Carrying the parts of a problem, and so the problem and its posterior, over to a finer mesh."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Mapping
from functools import reduce
from numbers import Number
from operator import add
from typing import Any, Protocol, runtime_checkable

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, la
from dolfinx.mesh import Mesh, MeshTags
from scipy.spatial.distance import cdist
from ufl.corealg.traversal import traverse_unique_terminals

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem import fields
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.boundary_conditions import Dirichlet, Neumann, Robin
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.evaluation import Quadrature, squares_rule
from bayes_fem.fem.laplacian import FiniteElementLaplacian
from bayes_fem.fem.pde import PDE
from bayes_fem.fem.recipes import recipe_of
from bayes_fem.fem.refinement import Refinement, cell_count, facets_of_cells
from bayes_fem.fem.submeshes import origin_of, submesh_with
from bayes_fem.fem.unchanged import require_unchanged
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data, FieldData, ObservedField
from bayes_fem.model.misfit_terms import ReadingsTerm
from bayes_fem.model.operators import Operator
from bayes_fem.model.prior import OperatorPrior
from bayes_fem.model.types import Field
from bayes_fem.posterior.misfit import projection
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem


@runtime_checkable
class Carried(Protocol):
    """A capability of a part, such as an observation or a model, that has a meaning on any mesh."""

    def carried(self, carrier: "Carrier") -> Any:
        """The same part on the fine mesh, made of `carrier(x)` for each x in it. Collective."""


class Carrier:
    """`carrier(part)` is the same part on the fine mesh of a `Refinement`. It is collective.

    A formula is evaluated anew, and a field that is known only at nodes stays the same function.
    Each part is carried once, so parts that shared a space or an A0 still do. A part that lives on
    a submesh goes to the same part of the fine mesh.

    Args:
        make_space: The class `Space`.
    """

    def __init__(self, refinement: Refinement, make_space: Callable[..., Any]) -> None:
        self.refinement, self.mesh, self._make_space = refinement, refinement.fine, make_space
        self._carried: dict[int, tuple[Any, Any]] = {}
        self._function_spaces: dict[Any, fem.FunctionSpace] = {}
        self._of_submeshes: dict[Mesh, Carrier] = {}
        self._outer: weakref.ref[Carrier] | None = None

    def __call__(self, part: Any) -> Any:
        if isinstance(part, FiniteElements):
            part = part.whole
        return self.once(part, lambda: self._for(_domain_of(part))._carry(part))

    def once(self, part: Any, make: Callable[[], Any]) -> Any:
        """The counterpart of a part: what `make` gives, unless the part has been carried before."""
        if id(part) not in self._carried:
            # Keeping the part keeps its id from being used again.
            self._carried[id(part)] = part, make()
        return self._carried[id(part)][1]

    def adopt(self, space: FiniteElements, fine: FiniteElements) -> None:
        """Use a `Space` that exists on the fine mesh as the counterpart of a coarse one."""
        self._carried[id(space.whole)] = space.whole, fine
        self._function_spaces[space.V.ufl_element()] = fine.V

    def field(self, space: Any, field: Field) -> Field:
        """A field of any space, as one of the carried space.

        Unlike a part it is not kept: a history has a Function for each knot, and on several ranks
        each of those holds some of MPI's 2,048 communicators.
        """
        if (own := getattr(space, "carried_field", None)) is not None:
            return own(field, self)
        return self._for(_domain_of(field))._carry(field)

    def _for(self, domain: ufl.AbstractDomain | None) -> "Carrier":
        """The carrier of the mesh with this UFL domain. All share what they have carried."""
        if domain is None or domain is self.refinement.coarse.ufl_domain():
            return self
        if self._outer is not None and (outer := self._outer()) is not None:
            return outer._for(domain)
        if (mesh := submesh_with(domain)) is None or (origin := origin_of(mesh)) is None:
            return self
        if mesh not in self._of_submeshes:
            parent = self._for(origin.mesh.ufl_domain()).refinement
            self._of_submeshes[mesh] = inner = Carrier(parent.of_submesh(mesh), self._make_space)
            inner._carried, inner._outer = self._carried, weakref.ref(self)
        return self._of_submeshes[mesh]

    def _carry(self, part: Any) -> Any:
        match part:
            case None | Number() | str() | np.ndarray():
                return part
            case Carried():
                return part.carried(self)
            case Mapping():
                return {key: self(value) for key, value in part.items()}
            case list() | tuple():
                return [self(each) for each in part]
            case Dirichlet() | Neumann() | Robin() | ObservedField():
                return type(part)(**self(vars(part)))
            case MeshTags():
                return self.refinement.tags(part)
            case fem.Function():
                return self._function(part)
            case fem.Constant():
                return fem.Constant(self.mesh, part.value.copy())
            case ufl.Argument():
                V = self._function_space(part.ufl_element())
                return ufl.Argument(V, part.number(), part.part())
            case ufl.geometry.GeometricQuantity():
                return type(part)(self.mesh.ufl_domain())
            case ufl.core.expr.Expr():
                return self._expression(part)
            case ufl.Form():
                return ufl.Form([self._integral(each) for each in part.integrals()])
            case FiniteElements():
                return self._space(part)
            case FiniteElementLaplacian():
                return self._made_again(part).laplacian
            case PDE():
                return self._made_again(part.frozen()).frozen()
            case Operator():
                return self._operator(part)
            case OperatorPrior():
                changes = self({"covariance": part.covariance, "mean": part.mean})
                return dataclasses.replace(part, **changes)
            case FieldData():
                return self._region(part).reading(self(part.of))
            case Data():
                return part.through(self(part.observation)).reading(self(part.of))
            case InverseProblem():
                return part.with_parts(self)
            case Posterior():
                return self._posterior(part)
            case _ if callable(part):
                return part
        raise InputError(f"{type(part).__name__} is known only on this mesh, and on no finer one")

    def _function_space(self, element: Any) -> fem.FunctionSpace:
        if element not in self._function_spaces:
            self._function_spaces[element] = fem.functionspace(self.mesh, element)
        return self._function_spaces[element]

    def _space(self, space: FiniteElements) -> Any:
        V, tags = self._function_space(space.V.ufl_element()), self(space.coefficients.tags)
        mass = "lumped" if space.is_lumped else "consistent"
        return self._make_space(V, mass=mass, cell_tags=tags["cell"], facet_tags=tags["facet"])

    def _function(self, function: fem.Function) -> fem.Function:
        element = function.ufl_element()
        if (formula := fields.formula_of(function)) is not None:
            found = fields.interpolated_if_finite(self._function_space(element), self(formula))
            if found is not None:
                return found
        if element.is_quadrature:
            points = element.custom_quadrature()[0]
            nearest = [cdist(each, points).argmin(1) for each in self.refinement.places(points)]
            return self._mapped(function, np.eye(len(points))[np.array(nearest, int)])
        if element.is_mixed:
            raise InputError("a Function of a mixed space cannot be refined: collapse its parts")
        nodal = element.basix_element
        if not nodal.interpolation_is_identity or nodal.map_type != basix.MapType.identity:
            kind = "DG", element.embedded_superdegree, function.ufl_shape
            broken = fem.Function(fem.functionspace(function.function_space.mesh, kind))
            broken.interpolate(function)
            return self._function(broken)
        return self._mapped(function, self._basis_at(nodal, nodal.points))

    def _basis_at(self, element: Any, points: Array) -> Array:
        """The parent's basis functions at a child's reference points: (ways, points, functions)."""
        places = self.refinement.places(points)
        values = element.tabulate(0, places.reshape(-1, points.shape[1]))[0, :, :, 0]
        return values.reshape(*places.shape[:2], element.dim)

    def _mapped(self, function: fem.Function, tables: Array) -> fem.Function:
        old, new = function.function_space, self._function_space(function.ufl_element())
        result, width = fem.Function(new, name=function.name), old.dofmap.bs
        rows = function.x.array.reshape(-1, width)[old.dofmap.list[: cell_count(old.mesh)]]
        tables = tables.reshape(len(tables), rows.shape[1], rows.shape[1])
        result.x.array.reshape(-1, width)[new.dofmap.list] = self.refinement.mapped(tables, rows)
        result.x.scatter_forward()
        return result

    def _expression(self, expression: ufl.core.expr.Expr) -> ufl.core.expr.Expr:
        kinds = fem.Function, fem.Constant, ufl.Argument, ufl.geometry.GeometricQuantity
        expression = ufl.algorithms.expand_derivatives(expression)
        found = [each for each in traverse_unique_terminals(expression) if isinstance(each, kinds)]
        return ufl.replace(expression, {each: self(each) for each in found})

    def _integral(self, integral: ufl.Integral) -> ufl.Integral:
        tags = integral.subdomain_data()
        if not isinstance(tags, MeshTags | None):
            raise InputError("a measure that lists its entities cannot be refined: use MeshTags")
        return integral.reconstruct(
            self(integral.integrand()), domain=self.mesh.ufl_domain(), subdomain_data=self(tags)
        )

    def _made_again(self, part: FiniteElementLaplacian | PDE) -> Any:
        recipe = recipe_of(part)
        arguments = {
            key: [self.condition(each, part.space.V) for each in value]
            if key == "bcs"
            else self(value)
            for key, value in recipe.arguments.items()
        }
        return getattr(self(part.space), recipe.method)(**arguments)

    def condition(self, condition: fem.DirichletBC, V: fem.FunctionSpace) -> fem.DirichletBC:
        """A Dirichlet condition on V, on the fine mesh.

        It holds on the boundary facets whose nodes it fixes, and wherever else it fixes any.
        """
        values, fixed, dimension = fem.Function(V), fem.Function(V), V.mesh.topology.dim
        condition.set(values.x.array)
        fixed.x.array[condition.dof_indices()[0]] = 1
        for each in (values, fixed):
            each.x.array[:] *= fixed.x.array
            each.x.scatter_reverse(la.InsertMode.add)
            each.x.scatter_forward()
        values.x.array[:] /= np.maximum(fixed.x.array, 1)
        is_fixed, nodal = fixed.x.array > 0, V.element.basix_element
        of_facets = V.dofmap.list[: cell_count(V.mesh)][:, nodal.entity_closure_dofs[dimension - 1]]
        whole = facets_of_cells(V.mesh)[is_fixed[of_facets].all(axis=2)]
        walls = np.intersect1d(whole, boundary_facets(V.mesh))

        others, free = fem.Function(V), fem.Function(V)
        others.x.array[:], free.x.array[:] = is_fixed, ~is_fixed
        others.x.array[fem.locate_dofs_topological(V, dimension - 1, walls)] = 0
        support = np.abs(self._basis_at(nodal, nodal.points))
        near_others, near_free = (self._mapped(f, support).x.array > 1e-9 for f in (others, free))
        carried = self._function(values)
        on_walls = fem.locate_dofs_topological(
            carried.function_space, dimension - 1, self.refinement.facets(walls)
        )
        nodes = np.union1d(on_walls, np.flatnonzero(near_others & ~near_free))
        return fem.dirichletbc(carried, nodes.astype(np.int32))

    def _operator(self, operator: Operator) -> Operator:
        laplacian, variable = self(operator.laplacian), None
        if operator.variable is not None:
            for field, seen in operator.added:
                require_unchanged(operator.space.fingerprint(field), seen)
            variable = reduce(add, (laplacian.multiplier(self(f)) for f, _ in operator.added))
        added = tuple((self(f), laplacian.space.fingerprint(self(f))) for f, _ in operator.added)
        return dataclasses.replace(
            operator, laplacian=laplacian, variable=variable, added=added, live=None
        )

    def _region(self, region: FieldData) -> FieldData:
        rule, fine = region.observation, self(region.observation)
        moved, space = region.through(fine), fine.space
        if (field := region.observed_field()) is not None:
            return moved.observing(self(field))
        if not isinstance(rule, Quadrature) or space.shape:
            # All that this mesh sees of the values is their projection on its functions.
            vector = projection(ReadingsTerm(rule, np.asarray(rule.volumes)), region.owned_values)[
                0
            ]
            return moved.observing(self(rule.space.function(vector, "")))
        # All that this mesh sees of values at quadrature points is a polynomial in each cell.
        nodal, (points, weights) = space.V.element.basix_element, squares_rule(space)
        roots = np.sqrt(weights)
        fitting = np.linalg.pinv(roots[:, None] * nodal.tabulate(0, points)[0, :, :, 0]) * roots
        rows = np.zeros((cell_count(self.refinement.coarse), len(points), 1))
        rows[rule.cells] = region.owned_values.reshape(-1, len(points), 1)
        values = self.refinement.mapped(self._basis_at(nodal, points) @ fitting, rows)
        return moved.with_owned_values(values[fine.cells].ravel())

    def _posterior(self, posterior: Posterior) -> Posterior:
        given = posterior.conditioning
        assert given is not None
        with warnings.catch_warnings(action="ignore", category=ModelWarning):
            data = [
                self(each.field if isinstance(each, ObservedField) else each) for each in given.data
            ]
            start = None if posterior.is_gaussian else self.field(posterior.space, posterior.mean)
            problem = self(given.problem)
            return problem.condition(data, n=given.n, tau=given.tau, start=start, check=False)


def _domain_of(part: Any) -> ufl.AbstractDomain | None:
    """That of the mesh on which a part lives, if it names one."""
    if isinstance(
        part, fem.Function | fem.Constant | ufl.Argument | ufl.geometry.GeometricQuantity
    ):
        return ufl.domain.extract_unique_domain(part)
    if isinstance(part, ufl.Form):
        return part.integrals()[0].ufl_domain() if part.integrals() else None
    holder = part.observation if isinstance(part, Data) else part
    mesh = getattr(getattr(holder, "space", holder), "mesh", None)
    return mesh.ufl_domain() if isinstance(mesh, Mesh) else None
