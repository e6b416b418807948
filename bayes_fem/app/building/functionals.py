"""The linear functionals of a problem file: integrals with a weight, over tagged cells."""

from dataclasses import dataclass
from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.app.building.coefficients import expression_in
from bayes_fem.app.building.groups import owned_cells
from bayes_fem.app.building.model import ModelBuilder
from bayes_fem.errors import InputError
from bayes_fem.fem.fields import sampled
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.io.expressions import Expression
from bayes_fem.model.forward import Of
from bayes_fem.parallel import failing_together

_CELLS_AT_ONCE = 20_000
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
    """

    name: str
    key: str
    quantity: str
    of: Of
    V: fem.FunctionSpace
    weight: Expression
    cells: NDArray[np.int32]

    def form(self, V: fem.FunctionSpace) -> ufl.Form:
        """Return the integral as a UFL form in the test function of `V`. Collective."""
        # At quadrature points a jump in the weight along facets stays sharp; at nodes it would not.
        degree = 2 * V.ufl_element().degree + 2
        element = basix.ufl.quadrature_element(V.mesh.basix_cell(), degree=degree)
        weight = fem.Function(fem.functionspace(V.mesh, element))
        with failing_together(V.mesh.comm):
            for start in range(0, len(self.cells), _CELLS_AT_ONCE):
                cells = self.cells[start : start + _CELLS_AT_ONCE]
                weight.interpolate(lambda x: self._weight_at(user_coordinates(V.mesh, x)), cells)
        return weight * ufl.TestFunction(V) * ufl.dx(degree=degree)

    def _weight_at(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        values = sampled(self.weight, x, "the weight")
        if np.abs(values).max() > _LARGEST_WEIGHT:
            raise InputError(f"the weight is past the limit of {_LARGEST_WEIGHT:g}")
        return values


def build_functionals(model: ModelBuilder, prior: Any) -> list[Functional]:
    """Build a `Functional` for each entry of `output.functionals`, in order. Collective.

    `prior` is that of any problem of the `model`.
    """
    file, tagged, functionals = model.file, model.tagged, []
    assert tagged is not None
    for name, table in file.problem.output.functionals.items():
        key, space = f"output.functionals.{name}", model.space_of(table.of)
        with file.blaming(key):
            weight = expression_in(table.weight, tagged.mesh.geometry.dim)
            if table.tag is None:
                cells = owned_cells(space.mesh)
            elif space.mesh is tagged.mesh:
                cells = tagged.cells_in(*table.tag)
            else:
                kind = model.groups_of(table.of)
                cells = space.coefficients.cells([tagged.tag_of(each, kind) for each in table.tag])
            of = model.view(prior, table.of, table.time, table.experiment)
        functionals.append(Functional(name, key, table.of, of, space.V, weight, cells))
    return functionals
