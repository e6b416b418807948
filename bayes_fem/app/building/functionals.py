"""The linear functionals of a problem file: integrals with a weight, over cells or facets."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.app.building.groups import owned_cells
from bayes_fem.app.building.model import ModelBuilder
from bayes_fem.app.building.symbolic import as_ufl
from bayes_fem.app.building.weights import on_mesh, weight_of
from bayes_fem.app.problem_file.nonlinear_rules import linear_functionals
from bayes_fem.app.problem_file.output import FunctionalTable
from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem.facets import SideFinder, Sides, chosen_facets
from bayes_fem.fem.fields import sampled
from bayes_fem.fem.globe import RADIUS
from bayes_fem.fem.manifolds import globe_of, is_embedded, user_coordinates
from bayes_fem.fem.point_sums import LEAST_POINTS, PointSum
from bayes_fem.fem.weights import IntegratedWeight
from bayes_fem.io.breaks import breaks_of
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import Kind, TaggedMesh, box_mesh
from bayes_fem.model.forward import Of
from bayes_fem.parallel import bounding_box

# The points that all the mesh-free functionals may have together, and the limits on each one's
# share. With more, its variance would no longer be summed exactly.
_MOST_POINTS, _POINTS_OF_EACH = 100_000, (256, 24_000)
# A plot is bounded if it avoids the outermost cells of a grid of so many boxes like the mesh's.
_WIDER = 7
# The variance contains the square of the weight, which must not overflow.
_LARGEST_WEIGHT = 1e100


@dataclass(frozen=True)
class Functional:
    """A weighted integral of u or of the state.

    Attributes:
        name: The user's name for it.
        key: Its full key in the problem file, for messages.
        quantity: The name of the unknown that is integrated, or "state".
        of: That field as a view, at its time and in its experiment.
        V: The DOLFINx space of that field.
        weight: The weight, as a function of the coordinates.
        cells: This rank's cells to integrate over.
        sides: Facets to integrate over in place of those, or None.
        at_points: For the mesh-free process, what `integral` returns.
    """

    name: str
    key: str
    quantity: str
    of: Of
    V: fem.FunctionSpace
    weight: Expression
    cells: NDArray[np.int32]
    sides: Sides | None = None
    at_points: tuple[PointSum, float] | None = None

    def form(self, V: fem.FunctionSpace) -> ufl.Form | PointSum:
        """Return the integral, as `Posterior.functional` takes it for the space `V`. Collective."""
        return self.integral(V)[0]

    def integral(self, V: fem.FunctionSpace) -> tuple[ufl.Form | PointSum, float]:
        """Return the `form`, and about its error for a field of size 1. Collective."""
        if self.at_points:
            return self.at_points
        if self.sides is not None:
            return self._over(self.sides, V, 2 * V.ufl_element().degree + 2), 0.0
        integrated = self._integrated(V)
        return integrated.form(), integrated.error

    def mesh_free(
        self, V: fem.FunctionSpace, sensors: NDArray, among: int, may_overhang: bool
    ) -> "Functional":
        """Return it with points of its own, as one `among` so many functionals. Collective.

        If it `may_overhang`, a bounded plot counts in full, also where it leaves the mesh.
        """
        most = int(np.clip(_MOST_POINTS // among, *_POINTS_OF_EACH))
        parts = min(LEAST_POINTS[V.mesh.topology.dim], most)
        if self.sides is None and may_overhang and globe_of(V.mesh):
            return replace(self, at_points=self._plot_on_globe(V.mesh, sensors, parts, most))
        # On facets and on curved surfaces the integral stays a sum over the nodes.
        if self.sides is not None or is_embedded(V.mesh):
            return self
        whole = self._whole_plot(V.mesh, parts) if may_overhang else None
        integrated = whole or self._integrated(V, parts)
        rule = PointSum.condensing(V, integrated.atoms, sensors, most)
        return replace(self, at_points=(rule, integrated.error))

    def _plot_on_globe(
        self, mesh: Mesh, sensors: NDArray, parts: int, most: int
    ) -> tuple[PointSum, float] | None:
        """Its rule in longitude and latitude, however those are counted; None if it goes round."""
        comm, area = mesh.comm, np.radians(RADIUS) ** 2
        chart = box_mesh([36, 9], [[-360, -90], [360, 90]], "simplex", comm)
        V = fem.functionspace(chart, ("Lagrange", 1))
        weight = Expression(f"({self.weight.text}) * cos(y*pi/180) * {area}")
        try:
            found = replace(self, weight=weight, cells=owned_cells(chart))._integrated(V, parts)
        except (InputError, ConvergenceError):
            return None
        east = np.concatenate(comm.allgather(found.atoms[:, 0]))
        if not len(east) or np.ptp(east) > 360 or np.abs(east).max() > 359:
            return None
        rule = PointSum.condensing(V, found.atoms, sensors, most)
        points = rule.points.clip([-360, -90], [360, 90])
        return PointSum(points, rule.weights, rule.density / area), found.error

    def _whole_plot(self, mesh: Mesh, parts: int) -> IntegratedWeight | None:
        """The weight on a box far larger than the mesh; None unless it ends inside that box."""
        comm, x = mesh.comm, mesh.geometry.x[:, : mesh.topology.dim]
        low, high = bounding_box(comm, x)
        centre, reach, dim = (low + high) / 2, _WIDER * (high - low) / 2, len(low)
        far = np.random.default_rng(0).uniform(-1, 1, (1000, dim))
        if self.weight((centre + reach * far / np.abs(far).max(axis=1, keepdims=True)).T).any():
            return None
        wider = box_mesh([_WIDER] * dim, [centre - reach, centre + reach], "simplex", comm)
        cells = np.arange(wider.topology.index_map(dim).size_local, dtype=np.int32)
        V = fem.functionspace(wider, ("Lagrange", 1))
        try:
            found = replace(self, cells=cells)._integrated(V, parts)
        except (InputError, ConvergenceError):
            # A weight need not be defined beyond the domain.
            return None
        is_far = np.abs(found.atoms[:, :dim] - centre) > (1 - 2 / _WIDER) * reach
        return None if comm.allreduce(int(is_far.sum())) else found

    def _integrated(self, V: fem.FunctionSpace, least_parts: int = 0) -> IntegratedWeight:
        def at_positions(function: Any, x: NDArray[np.float64]) -> NDArray[np.float64]:
            return function(user_coordinates(V.mesh, x))

        formula = on_mesh(self.weight, V.mesh)
        weight = partial(at_positions, partial(_limited, formula))
        breaks = [
            replace(each, function=partial(at_positions, each.function))
            for each in breaks_of(formula)
        ]
        return IntegratedWeight(V, weight, self.cells, breaks, least_parts)

    def _over(self, sides: Sides, V: fem.FunctionSpace, degree: int) -> ufl.Form:
        """The integral over facets, to which an inner one adds half from each of its sides."""
        pairs = np.column_stack([sides.cells, sides.indices]).astype(np.int32)
        parts = [(1, pairs[sides.shares == 1].ravel()), (2, pairs[sides.shares < 1].ravel())]
        ds = ufl.Measure("ds", V.mesh, subdomain_data=parts, metadata={"quadrature_degree": degree})
        integrand = as_ufl(on_mesh(self.weight, V.mesh), V.mesh, {}) * ufl.TestFunction(V)
        return integrand * ds(1) + integrand / 2 * ds(2)


def _limited(weight: Expression, x: NDArray[np.float64]) -> NDArray[np.float64]:
    values = sampled(weight, x, "the weight")
    if np.abs(values).max() > _LARGEST_WEIGHT:
        raise InputError(f"the weight is past the limit of {_LARGEST_WEIGHT:g}")
    return values


def build_functionals(model: ModelBuilder, prior: Any) -> list[Functional]:
    """Build a `Functional` for each linear entry of `output.functionals`, in order. Collective.

    `prior` is that of any problem of the `model`.
    """
    tables = linear_functionals(model.file.problem)
    return [build_functional(model, prior, name, table) for name, table in tables.items()]


def build_functional(
    model: ModelBuilder, prior: Any, name: str, table: FunctionalTable
) -> Functional:
    """One of `build_functionals`, from its name and its table. Collective."""
    key, space = f"output.functionals.{name}", model.space_of(table.of)
    assert model.tagged is not None
    with model.file.blaming(key):
        weight = weight_of(table, model.tagged.mesh)
        place = place_of(model, table)
        of = model.view(prior, table.of, table.time, table.experiment)
    return Functional(name, key, table.of, of, space.V, weight, *place)


def place_of(model: ModelBuilder, table: FunctionalTable) -> tuple[NDArray[np.int32], Sides | None]:
    """The `cells` and the `sides` of a functional. A tag that only facets have names those."""
    tagged, space, kind = model.tagged, model.space_of(table.of), model.groups_of(table.of)
    assert tagged is not None
    every, groups = owned_cells(space.mesh), table.facets or table.tag
    if groups is None:
        return every, None
    if kind == "cells" and (table.facets or _are_only_facets(tagged, groups)):
        tags = [tagged.tag_of(each, "facets") for each in groups]
        if space.mesh is not tagged.mesh:
            raise InputError(f"{table.of} lives in a subdomain, and has no integral over facets")
        return every, SideFinder(space.mesh)(chosen_facets(model.space, tags))
    if space.mesh is tagged.mesh:
        return tagged.cells_in(*groups), None
    return space.coefficients.cells([tagged.tag_of(each, kind) for each in groups]), None


def _are_only_facets(tagged: TaggedMesh, groups: list[int | str]) -> bool:
    def are_known(kind: Kind) -> bool:
        try:
            return bool([tagged.tag_of(each, kind) for each in groups])
        except InputError:
            return False

    return not are_known("cells") and are_known("facets")
