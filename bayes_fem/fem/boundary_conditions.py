"""Boundary conditions, and what they add to a weak form. n is the outward normal."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import ufl
from dolfinx import fem, la, mesh
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import is_condition_on
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem import fields
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.coefficients import Coefficients, Expression
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.tags import entry_of_each


@dataclass(frozen=True)
class Dirichlet:
    """The boundary condition z = value, where the value is a number or a field."""

    value: FieldLike = 0.0


@dataclass(frozen=True)
class Neumann:
    """The boundary condition n · diffusivity ∇z = value, with the outward normal n.

    The value, a number or a field, is thus the diffusive flux into the domain.
    """

    value: FieldLike = 0.0


@dataclass(frozen=True)
class Robin:
    """The boundary condition n · diffusivity ∇z + coefficient z = value, with the outward normal n.

    Heat transfer with the coefficient h to a fluid at the temperature T is `Robin(h, h * T)`.
    """

    coefficient: FieldLike
    value: FieldLike = 0.0


type Wall = Dirichlet | Neumann | Robin
type Walls = Wall | Mapping[int | str, Wall]
"""One condition for the whole boundary, or one for each facet tag and for the "others"."""


class BoundaryTerms:
    """Boundary facets that are not named are Neumann walls without flux.

    Groups that share a facet must give it the same condition, which then counts once.

    Attributes:
        dirichlet_measure: That of the Dirichlet walls; None if there are none.
    """

    def __init__(self, coefficients: Coefficients, walls: Walls) -> None:
        self._coefficients, V = coefficients, coefficients.V
        by_tag = dict(walls) if isinstance(walls, Mapping) else {"others": walls}
        if not all(isinstance(wall, Dirichlet | Neumann | Robin) for wall in by_tag.values()):
            raise InputError("a wall must be Dirichlet(...), Neumann(...) or Robin(...)")
        self.has_values = any(not _is_zero(wall.value) for wall in by_tag.values())
        self.bcs: list[fem.DirichletBC] = []
        self.bilinear: ufl.Form | int = 0
        self.linear: ufl.Form | int = 0

        facets, numbers = entries_of_facets(coefficients, by_tag)
        facet_dim = V.mesh.topology.dim - 1
        tags = mesh.meshtags(V.mesh, facet_dim, facets, numbers)
        ds = ufl.Measure("ds", domain=V.mesh, subdomain_data=tags)
        fixed = [n for n, wall in enumerate(by_tag.values()) if isinstance(wall, Dirichlet)]
        self.dirichlet_measure = ds(tuple(fixed)) if fixed else None
        u, v = ufl.TrialFunction(V), ufl.TestFunction(V)
        for number, wall in enumerate(by_tag.values()):
            if isinstance(wall, Dirichlet):
                nodes = fem.locate_dofs_topological(V, facet_dim, facets[numbers == number])
                self.bcs.append(
                    fem.dirichletbc(fields.interpolated(V, wall.value, "a wall's value"), nodes)
                )
                continue
            if isinstance(wall, Robin):
                if isinstance(wall.coefficient, Real) and float(wall.coefficient) < 0:
                    raise InputError(f"a Robin coefficient cannot be negative: {wall.coefficient}")
                self.bilinear += (
                    self._on_wall(wall.coefficient, "a Robin coefficient") * u * v * ds(number)
                )
            self.linear += self._on_wall(wall.value, "a wall's value") * v * ds(number)

    def _on_wall(self, field: FieldLike, name: str) -> Expression:
        if fields.is_python_function(field):
            return fields.interpolated(self._coefficients.V, field, name)
        return self._coefficients.scalar(field, name)


def entries_of_facets(
    coefficients: Coefficients, by_tag: Mapping[Any, object], warn: bool = True
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """The owned boundary facets, and the position of each one's entry in a table, or −1.

    With `warn`, a group that lies partly inside the domain gets a warning. Collective.
    """
    domain = coefficients.mesh
    facets = boundary_facets(domain)
    owned_count = domain.topology.index_map(domain.topology.dim - 1).size_local

    def on_boundary(tag: int | str) -> NDArray[np.intp]:
        group = coefficients.tagged("facet", tag)
        named, owned = np.flatnonzero(np.isin(facets, group)), np.count_nonzero(group < owned_count)
        outside, total = domain.comm.allreduce(np.array([len(named), owned]))
        if not outside:
            raise InputError(f"the facets with the tag {tag} are not on the boundary")
        if warn and outside < total:
            warnings.warn(
                f"{total - outside:,} of the {total:,} facets with the tag {tag} lie inside "
                "the domain, where the boundary condition does not apply",
                ModelWarning,
                stacklevel=6,
            )
        return named

    what = "their boundary conditions"
    return facets, entry_of_each(by_tag, on_boundary, len(facets), domain.comm, what)


def dirichlet_dofs(V: fem.FunctionSpace, bcs: Sequence[fem.DirichletBC]) -> NDArray[np.int32]:
    """The local degrees of freedom that any of these conditions fixes. Collective."""
    if not all(isinstance(each, fem.DirichletBC) and is_condition_on(each, V) for each in bcs):
        raise InputError("bcs must be DOLFINx Dirichlet conditions on the function space space.V")
    # A condition may name a node only on a rank that does not own it.
    named = la.vector(V.dofmap.index_map, dtype=np.int32)
    for condition in bcs:
        named.array[condition.dof_indices()[0]] = 1
    named.scatter_reverse(la.InsertMode.add)
    return np.flatnonzero(named.array).astype(np.int32)


def _is_zero(value: object) -> bool:
    return isinstance(value, Real) and value == 0
