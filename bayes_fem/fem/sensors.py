"""Data at points."""

from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.fem.boundary_distance import distances_to_boundary
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.model.data import Data, Labels, sensor_label
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Indices

# A point this near to the boundary, as a share of the nodes' mean spacing, lies on it.
_ON_BOUNDARY = 1e-3


class Sensors(Data):
    """Readings of the state at points. Collective: all ranks pass the same arguments.

    Args:
        space: The space of the state.
        points: Of shape (count, dimension), inside the mesh. A point may be repeated.
        values: One reading for each point. Leave it out to simulate readings.
        sd: The standard deviation of the Gaussian errors: one number, or one for each point.
            Without it, the precision n is given when conditioning.
        labels: Names a sensor, by its index, in messages.
        correlation: Of the errors, as a matrix of shape (count, count). By default there is none.
        covariates: Of shape (count, p). The sensors see the state plus `covariates @ β`, and the
            coefficients β are inferred under a flat prior.
        likelihood: For errors that are not Gaussian, in place of `sd` and `correlation`.
    """

    def __init__(
        self,
        space: FiniteElements | MeshFreeSpace,
        points: ArrayLike,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
    ) -> None:
        if not isinstance(space, FiniteElements | MeshFreeSpace):
            raise InputError(f"Sensors need a Space, not {type(space).__name__}")
        with space.setup_time.running():
            evaluation = space.whole.evaluation(points, labels or sensor_label)
        self.points, self._space = evaluation.points, space
        super().__init__(
            evaluation,
            values,
            sd,
            labels,
            correlation=correlation,
            covariates=covariates,
            likelihood=likelihood,
        )

    def __repr__(self) -> str:
        return f"Sensors({len(self)} points{'' if self.values is None else ', with values'})"

    @property
    def space(self) -> FiniteElements | MeshFreeSpace:
        """The `Space` that the sensors were made for."""
        return self._space

    def on_space(self, space: FiniteElements | MeshFreeSpace) -> "Sensors":
        """The same sensors, readings and errors on another space of the domain. Collective."""
        moved = Sensors(
            space, self.points, self.values, None, self.label, covariates=self.covariates
        )
        return moved.with_likelihood(self.likelihood)

    def off_boundary(self, indices: Indices) -> Indices:
        """Those of some sensors that lie inside the mesh, and not on its boundary. Collective."""
        space = self._space
        spacing = (space.volume / space.dofs) ** (1 / space.dimension)
        distances = distances_to_boundary(space.mesh, self.points[indices])
        return indices[distances > _ON_BOUNDARY * spacing]

    def subset(
        self, indices: Indices, space: FiniteElements | MeshFreeSpace | None = None
    ) -> "Sensors":
        """Some of the sensors with Gaussian errors, perhaps on another space. Collective."""
        values, sd, covariates, root = (
            None if each is None else each[indices]
            for each in (self.values, self.sd, self.covariates, self.errors.correlation_root)
        )
        return Sensors(
            space or self._space,
            self.points[indices],
            values,
            sd,
            lambda index: self.label(int(indices[index])),
            correlation=None if root is None else root @ root.T,
            covariates=covariates,
        )
