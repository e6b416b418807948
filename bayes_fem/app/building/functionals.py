"""The linear functionals of a problem file: integrals with a weight, over tagged cells."""

from dataclasses import dataclass, replace

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.app.building.coefficients import expression_in
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.fields import sampled
from bayes_fem.fem.point_sums import LEAST_POINTS, PointSum
from bayes_fem.fem.weights import IntegratedWeight
from bayes_fem.io.breaks import breaks_of
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.solvers.equations import Quantity

# The points that all the mesh-free functionals may have together, and that each may have anyway.
_MOST_POINTS, _POINTS_OF_EACH = 100_000, 256
# The variance contains the square of the weight, which must not overflow.
_LARGEST_WEIGHT = 1e100


@dataclass(frozen=True)
class Functional:
    """A weighted integral of u or of the state.

    Attributes:
        name: The user's name for it.
        key: Its full key in the problem file, for messages.
        of: Whether u or the state is integrated.
        weight: The weight, as a function of the coordinates.
        cells: This rank's cells to integrate over.
        at_points: For the mesh-free process, what `integral` returns.
    """

    name: str
    key: str
    of: Quantity
    weight: Expression
    cells: NDArray[np.int32]
    at_points: tuple[PointSum, float] | None = None

    def form(self, V: fem.FunctionSpace) -> ufl.Form | PointSum:
        """Return the integral, as `Posterior.functional` takes it for the space `V`. Collective."""
        return self.integral(V)[0]

    def integral(self, V: fem.FunctionSpace) -> tuple[ufl.Form | PointSum, float]:
        """Return the `form`, and about its error for a field of size 1. Collective."""
        if self.at_points:
            return self.at_points
        integrated = self._integrated(V)
        return integrated.form(), integrated.error

    def mesh_free(self, V: fem.FunctionSpace, sensors: NDArray, among: int) -> "Functional":
        """Return it with points of its own, as one `among` so many functionals. Collective."""
        most = max(_MOST_POINTS // among, _POINTS_OF_EACH)
        integrated = self._integrated(V, min(LEAST_POINTS[V.mesh.topology.dim], most))
        rule = PointSum.condensing(V, integrated.atoms, sensors, most)
        return replace(self, at_points=(rule, integrated.error))

    def _integrated(self, V: fem.FunctionSpace, least_parts: int = 0) -> IntegratedWeight:
        return IntegratedWeight(V, self._weight_at, self.cells, breaks_of(self.weight), least_parts)

    def _weight_at(self, x: NDArray[np.float64]) -> NDArray[np.float64]:
        values = sampled(self.weight, x, "the weight")
        if np.abs(values).max() > _LARGEST_WEIGHT:
            raise InputError(f"the weight is past the limit of {_LARGEST_WEIGHT:g}")
        return values


def build_functionals(file: ProblemFile, tagged: TaggedMesh) -> list[Functional]:
    """Build a `Functional` for each entry of `output.functionals`, in order. Collective."""
    topology, functionals = tagged.mesh.topology, []
    all_cells = np.arange(topology.index_map(topology.dim).size_local, dtype=np.int32)
    for name, table in file.problem.output.functionals.items():
        key = f"output.functionals.{name}"
        with file.blaming(key):
            weight = expression_in(table.weight, tagged.mesh.geometry.dim)
            cells = all_cells if table.tag is None else tagged.cells_in(*table.tag)
        functionals.append(Functional(name, key, table.of, weight, cells))
    return functionals
