"""One problem, with one realisation of the noise, on a hierarchy of meshes."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.space import Space
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.solvers.equations import Quantity
from bayes_fem.studies.resolution import mesh_size
from bayes_fem.studies.transfer import Transfer

type Observed = Data | FieldLike
"""The data of one level: readings, or a field that is observed everywhere."""
type ProblemFactory = Callable[[Any], InverseProblem]
"""Builds the same problem on any space that it is given: a `Space`, or a `SineSpace`."""

RTOL = 1e-10
"""The tightest tolerance of the solver, which keeps its error far below that of any mesh."""
_BELOW_MESH_ERROR = 1e-2
_NOT_A_HIERARCHY = "a study needs two or more meshes, each finer than the last"


@dataclass(frozen=True)
class Level:
    """The problem, the data and the posterior on one mesh."""

    problem: InverseProblem
    data: Observed
    posterior: Posterior

    @classmethod
    def of(cls, problem: InverseProblem, data: Observed, n: float | None, tau: float) -> "Level":
        """Condition a problem on data. Collective.

        There is no warning of a coarse mesh, since a study measures what that only estimates.
        """
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the mesh is too coarse", ModelWarning)
            warnings.filterwarnings("ignore", "the flow leaves through", ModelWarning)
            return cls(problem, data, problem.condition(data, n=n, tau=tau))

    @cached_property
    def mean(self) -> Array:
        """The posterior mean, as a vector of `problem.space`."""
        return self.problem.space.vector(self.posterior.mean, "the mean")


class Hierarchy:
    """The same problem on ever finer meshes of one domain. It and its methods are collective.

    Args:
        spaces: Two or more, from the coarsest to the finest.
        model: Builds the problem on each of them.

    Attributes:
        sizes: The h of each level.
        problems: The frozen problem of each level, with a tolerance far below the mesh's error.
        states: The space of the state on each level. Its Dirichlet nodes may not be those of u.
    """

    def __init__(self, spaces: Sequence[Space], model: ProblemFactory) -> None:
        if len(spaces) < 2:
            raise InputError(_NOT_A_HIERARCHY)
        self._model = model
        self._transfers: dict[tuple[int, int], Transfer] = {}
        self.spaces: list[Space] = []
        self.sizes: list[float] = []
        self.problems: list[InverseProblem] = []
        self.states: list[FiniteElements] = []
        for space in spaces:
            self.append(space)

    def append(self, space: Space) -> None:
        """Add a level that is finer than all so far."""
        size = mesh_size(space)
        if self.sizes and size >= self.sizes[-1]:
            raise InputError(_NOT_A_HIERARCHY)
        if self.spaces and not math.isclose(space.volume, self.spaces[0].volume, rel_tol=1e-6):
            raise InputError("the meshes of a refinement study must cover the same domain")
        problem = self._model(space)
        # No error of the mesh falls faster than h^2p.
        rtol = max(_BELOW_MESH_ERROR * space.dofs ** (-2 * space.degree / space.dimension), RTOL)
        self.problems.append(problem.with_options(rtol=min(problem.options.rtol, rtol)))
        self.states.append(cast(FiniteElements, problem.forward_model.range))
        self.spaces.append(space)
        self.sizes.append(size)

    def transfer(self, level: int, of: Quantity = "u") -> Transfer:
        """The transfer of u, or of the state, to a level from the one before."""
        spaces = self.states if of == "state" else [each.space for each in self.problems]
        coarse, fine = (cast(FiniteElements, each).V for each in spaces[level - 1 : level + 1])
        if (key := (id(coarse), id(fine))) not in self._transfers:
            self._transfers[key] = Transfer(coarse, fine)
        return self._transfers[key]

    def restricted(self, level: int, dual: Array) -> Array:
        """From a dual vector of the state on a level to that of its projection on the one before.

        The projection of white noise is white noise.
        """
        coarse, fine = self.states[level - 1 : level + 1]
        return self.transfer(level, "state").restrict(coarse, fine, dual)
