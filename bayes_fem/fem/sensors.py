"""Data at points."""

from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.fem.boundary_distance import distances_to_boundary
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.fem.point_expressions import OfState, PointExpression, linear_expression
from bayes_fem.model.data import Data, Labels, sensor_label
from bayes_fem.model.forward import Of
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Indices, Observation

# A point this near to the boundary, as a share of the nodes' mean spacing, lies on it.
_ON_BOUNDARY = 1e-3


class Sensors(Data):
    """Readings of the state at points. Collective: all ranks pass the same arguments.

    Args:
        space: The space of the state.
        points: Of shape (count, dimension), inside the mesh. A point may be repeated.
        values: One reading for each point, or of shape (count, components) if a point has several.
            Leave it out to simulate readings.
        sd: The standard deviation of the Gaussian errors: one number, or one for each reading.
            Without it, the precision n is given when conditioning.
        labels: Names a sensor, by its index, in messages.
        correlation: Of the errors, as a matrix of shape (count, count). By default there is none.
        covariates: Of shape (count, p). The sensors see the state plus `covariates @ β`, and the
            coefficients β are inferred under a flat prior.
        likelihood: Such as `Student`, `Poisson` or `Binomial`, in place of `sd` and `correlation`.
        of: The field that is read: the problem's "state", "u", or the state of a linear
            `ForwardModel` on the space of u. An operator A stands for the model A⁻¹u.
        expression: Read this linear function of the field, such as `ufl.grad`, or
            `lambda z: ufl.sym(ufl.grad(z))`; or an expression in a test function of the space.
            Where it jumps between cells, a point on their border reads the mean over them.
        component: Read only this component of the field, or of the expression.
        directions: Read only the product with these weights, of shape (count, components). For a
            square matrix E, a vector d for each point reads d·E d, as a strain gauge does.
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
        of: Of = "state",
        expression: OfState | None = None,
        component: int | tuple[int, ...] | None = None,
        directions: ArrayLike | None = None,
    ) -> None:
        if not hasattr(space, "mesh") or not hasattr(space, "evaluation"):
            raise InputError(f"Sensors need a Space, not {type(space).__name__}")
        name = labels or sensor_label
        self._is_plain = expression is None and component is None and directions is None
        with space.setup_time.running():
            if self._is_plain:
                evaluation: Any = space.whole.evaluation(points, name)
            else:
                read = _expression(space, expression, component)
                evaluation = PointExpression(space, points, name, read, directions)
        self.points, self._space = evaluation.points, space
        if (width := len(evaluation) // max(len(self.points), 1)) > 1:
            labels = partial(_component_label, name, width)
        super().__init__(
            evaluation,
            values,
            sd,
            labels,
            correlation=correlation,
            covariates=covariates,
            likelihood=likelihood,
            of=of,
        )

    @property
    def space(self) -> FiniteElements | MeshFreeSpace:
        """The `Space` that the sensors were made for."""
        return self._space

    def through(self, observation: Observation) -> "Sensors":
        changed = super().through(observation)
        changed._space = observation.space  # type: ignore[assignment]
        return changed

    def off_boundary(self, indices: Indices) -> Indices:
        """Those of some sensors that lie inside the mesh, and not on its boundary. Collective."""
        space = self._space
        spacing = (space.volume / space.dofs) ** (1 / space.dimension)
        places = self.points[indices // (len(self) // len(self.points))]
        distances = distances_to_boundary(space.mesh, places)
        return indices[distances > _ON_BOUNDARY * spacing]

    def subset(
        self, indices: Indices, space: FiniteElements | MeshFreeSpace | None = None
    ) -> "Sensors":
        """Some of the sensors with a noise level, perhaps on another space. Collective."""
        if not self._is_plain or len(self) != len(self.points):
            raise InputError("a subset needs Sensors that each read one value of a scalar field")
        values, sd, covariates, root = (
            None if each is None else each[indices]
            for each in (self.values, self.likelihood.scale, self.covariates, self.correlation_root)
        )
        some = Sensors(
            space or self._space,
            self.points[indices],
            values,
            sd,
            lambda index: self.label(int(indices[index])),
            correlation=None if root is None else root @ root.T,
            covariates=covariates,
            of=self.of,
        )
        return some if self.is_gaussian else some.with_likelihood(self.likelihood.with_scale(sd))


def _expression(
    space: object, expression: OfState | None, component: int | tuple[int, ...] | None
) -> OfState:
    if not isinstance(space, FiniteElements):
        raise InputError("an expression, a component or directions need finite elements")
    whole = linear_expression(space.V, expression)
    if component is None:
        return whole
    index = (component,) if isinstance(component, Integral) else component
    if index not in list(np.ndindex(whole.ufl_shape)) or not index:
        raise InputError(
            f"there is no component {component!r} in values of the shape {whole.ufl_shape}"
        )
    return whole[tuple(map(int, index))]  # type: ignore[arg-type]


def _component_label(name: Labels, width: int, index: int) -> str:
    return f"{name(index // width)}, component {index % width}"
