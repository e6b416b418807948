"""One problem, with one realisation of the noise, on a hierarchy of meshes."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

from dolfinx import fem

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.data import Data
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.studies.resolution import mesh_size
from bayes_fem.studies.transfer import interpolated, projections

logger = logging.getLogger("bayes_fem")

type Observed = Data | FieldLike
"""The data of one level: readings, or a field that is observed everywhere."""
type ProblemFactory = Callable[[Any], InverseProblem]
"""Builds the same problem on any space that it is given: a `Space`, or a `SineSpace`."""

RTOL = 1e-10
"""The solver's tolerance, which keeps its error far below that of the finest mesh."""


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
        problems: The frozen problem of each level, with a tolerance of at most `RTOL`.
        states: The space of the state on each level. Its Dirichlet nodes may not be those of u.
    """

    def __init__(self, spaces: Sequence[Space], model: ProblemFactory) -> None:
        self.spaces, self.sizes = list(spaces), [mesh_size(space) for space in spaces]
        if len(spaces) < 2 or any(fine >= coarse for coarse, fine in pairwise(self.sizes)):
            raise InputError("a study needs two or more meshes, each finer than the last")
        if not all(math.isclose(space.volume, spaces[0].volume, rel_tol=1e-6) for space in spaces):
            raise InputError("the meshes of a refinement study must cover the same domain")
        self.problems = [
            problem.with_options(rtol=min(problem.options.rtol, RTOL))
            for problem in map(model, spaces)
        ]
        self.states = [cast(FiniteElements, each.forward_model.range) for each in self.problems]

    def sensors(self, data: object) -> list[Sensors]:
        """The same `Sensors` on each level. Any other kind of data is refused."""
        if not isinstance(data, Sensors) or data.covariates is not None:
            raise InputError("a refinement study takes a field, or sensors without a trend")
        root = data.errors.correlation_root
        correlation = None if root is None else root @ root.T
        return [
            Sensors(space, data.points, data.values, data.sd, correlation=correlation)
            for space in self.spaces
        ]

    def fields(self, data: FieldLike) -> list[FieldLike]:
        """The same field on each level. A Function is projected onto any coarser mesh."""
        if not isinstance(data, fem.Function):
            return [data] * len(self.spaces)
        # Interpolation on a coarser mesh would alias the noise in measured data.
        dual = self.states[-1].dual(interpolated(data, self.spaces[-1]), "the observed field")
        own_dofs = data.function_space.dofmap.index_map.size_global
        return [
            interpolated(data, space) if space.dofs >= own_dofs else space.function(vector, "data")
            for space, vector in zip(self.states, projections(self.states, dual), strict=True)
        ]

    def noise(self, n: float | None, seed: int) -> Array:
        """One realisation of a field's noise, as a dual vector of the finest space of the state."""
        finest, space = self.problems[-1], self.states[-1]
        terms = [(1.0, finest.simulate(0.0, n=n, seed=seed)), (-1.0, finest.forward(0.0))]
        return space.dual(space.combined(terms), "the noise")

    def simulated(self, truth: FieldLike, noise: Array) -> list[fem.Function]:
        """The data on each level: its own state of the truth, plus its projection of `noise`."""
        parts = projections(self.states, noise)
        return [
            space.combined([(1.0, problem.forward(field)), (1.0, space.function(part, ""))], "data")
            for space, problem, field, part in zip(
                self.states, self.problems, self.fields(truth), parts, strict=True
            )
        ]

    def conditioned(self, data: Sequence[Observed], n: float | None, tau: float) -> list[Level]:
        """Condition the problem of each level on that level's data."""
        levels = []
        for space, problem, observed in zip(self.spaces, self.problems, data, strict=True):
            logger.info("the level with %s unknowns", f"{space.dofs:,}")
            levels.append(Level.of(problem, observed, n, tau))
        return levels
