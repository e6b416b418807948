"""Boundary conditions, and what they add to a weak form. n is the outward normal."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

import numpy as np
import ufl
from dolfinx import fem, mesh

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.assembly import wall_facets
from bayes_fem.fem.coefficients import Coefficients, Expression
from bayes_fem.fem.fields import FieldLike


@dataclass(frozen=True)
class Dirichlet:
    """z = value."""

    value: FieldLike = 0.0


@dataclass(frozen=True)
class Neumann:
    """n · diffusivity ∇z = value: the diffusive flux into the domain."""

    value: FieldLike = 0.0


@dataclass(frozen=True)
class Robin:
    """n · diffusivity ∇z + coefficient z = value."""

    coefficient: FieldLike
    value: FieldLike = 0.0


type Wall = Dirichlet | Neumann | Robin
type Walls = Wall | Mapping[int | str, Wall]
"""One condition for the whole boundary, or one for each facet tag and for the "others"."""


class WallTerms:
    """Boundary facets that are not named are Neumann walls without flux."""

    def __init__(self, coefficients: Coefficients, walls: Walls) -> None:
        self._coefficients, V = coefficients, coefficients.V
        by_tag = dict(walls) if isinstance(walls, Mapping) else {"others": walls}
        if not all(isinstance(wall, Dirichlet | Neumann | Robin) for wall in by_tag.values()):
            raise InputError("a wall must be Dirichlet(...), Neumann(...) or Robin(...)")
        self.has_values = any(not _is_zero(wall.value) for wall in by_tag.values())
        self.bcs: list[fem.DirichletBC] = []
        self.bilinear: ufl.Form | int = 0
        self.linear: ufl.Form | int = 0

        facets, facet_dim = wall_facets(V.mesh), V.mesh.topology.dim - 1
        numbers = np.full(len(facets), list(by_tag).index("others") if "others" in by_tag else -1)
        for number, tag in enumerate(by_tag):
            if tag != "others":
                named = np.isin(facets, coefficients.tagged("facet", tag))
                if not V.mesh.comm.allreduce(named.sum()):
                    raise InputError(f"the facets with the tag {tag} are not on the boundary")
                numbers[named] = number
        tags = mesh.meshtags(V.mesh, facet_dim, facets, numbers.astype(np.int32))
        ds = ufl.Measure("ds", domain=V.mesh, subdomain_data=tags)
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


def _is_zero(value: object) -> bool:
    return isinstance(value, Real) and value == 0
