"""The linear functionals of a problem file: integrals with a weight, over tagged cells."""

from dataclasses import dataclass, replace

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.app.building.coefficients import expression_in
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem.fields import sampled
from bayes_fem.fem.point_sums import LEAST_POINTS, PointSum
from bayes_fem.fem.weights import IntegratedWeight
from bayes_fem.io.breaks import breaks_of
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import TaggedMesh, box_mesh
from bayes_fem.solvers.equations import Quantity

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

    def mesh_free(
        self, V: fem.FunctionSpace, sensors: NDArray, among: int, may_overhang: bool
    ) -> "Functional":
        """Return it with points of its own, as one `among` so many functionals. Collective.

        If it `may_overhang`, a bounded plot counts in full, also where it leaves the mesh.
        """
        most = int(np.clip(_MOST_POINTS // among, *_POINTS_OF_EACH))
        parts = min(LEAST_POINTS[V.mesh.topology.dim], most)
        whole = self._whole_plot(V.mesh, parts) if may_overhang else None
        integrated = whole or self._integrated(V, parts)
        rule = PointSum.condensing(V, integrated.atoms, sensors, most)
        return replace(self, at_points=(rule, integrated.error))

    def _whole_plot(self, mesh: Mesh, parts: int) -> IntegratedWeight | None:
        """The weight on a box far larger than the mesh; None unless it ends inside that box."""
        comm, x = mesh.comm, mesh.geometry.x[:, : mesh.topology.dim]
        low = comm.allreduce(x.min(axis=0, initial=np.inf), op=np.minimum)
        high = comm.allreduce(x.max(axis=0, initial=-np.inf), op=np.maximum)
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
