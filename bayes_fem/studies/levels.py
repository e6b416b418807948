"""One problem, with one realisation of the noise, on a ladder of meshes."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem.sensors import Sensors
from bayes_fem.fem.space import Space
from bayes_fem.inference.posterior import Posterior
from bayes_fem.inference.problem import InverseProblem
from bayes_fem.linalg.matrix import Array
from bayes_fem.studies.resolution import mesh_size
from bayes_fem.studies.scale import with_rtol
from bayes_fem.studies.transfer import Transfer, interpolated

logger = logging.getLogger("bayes_fem")

type Model = Callable[[Any], InverseProblem]
"""Builds the same problem on any space that it is given."""

RTOL = 1e-10
"""The solver's error must stay far below that of the finest mesh."""


@dataclass(frozen=True)
class Level:
    """A posterior, and what it was made from."""

    problem: InverseProblem
    data: Any
    posterior: Posterior

    @cached_property
    def mean(self) -> Array:
        return self.problem.space.vector(self.posterior.mean, "the mean")


class Ladder:
    """Spaces on one domain, from the coarsest to the finest, and the problem on each."""

    def __init__(self, spaces: Sequence[Space], model: Model) -> None:
        self.spaces, self.sizes = list(spaces), [mesh_size(space) for space in spaces]
        if len(spaces) < 2 or any(fine >= coarse for coarse, fine in pairwise(self.sizes)):
            raise InputError(
                "a refinement study needs two or more meshes, each finer than the last"
            )
        if not all(math.isclose(space.volume, spaces[0].volume, rel_tol=1e-6) for space in spaces):
            raise InputError("the meshes of a refinement study must cover the same domain")
        problems = [model(space) for space in spaces]
        self.problems = [with_rtol(each, min(each.options.rtol, RTOL)) for each in problems]

    @cached_property
    def transfers(self) -> list[Transfer]:
        """From each level to the next."""
        return [Transfer(coarse, fine) for coarse, fine in pairwise(self.spaces)]

    def projections(self, finest: Array) -> list[Array]:
        """Of a vector of the finest level, on every level."""
        vectors = [finest]
        for transfer in reversed(self.transfers):
            vectors.insert(0, transfer.project(vectors[0]))
        return vectors

    def shared(self, data: Any) -> list[Any]:
        """The same data in the form that each level takes."""
        if isinstance(data, Sensors):
            return [Sensors(space, data.points, data.values, data.sd) for space in self.spaces]
        if not isinstance(data, fem.Function):
            return [data] * len(self.spaces)
        # Interpolation on a coarser mesh would alias the noise in measured data.
        finest = self.spaces[-1]
        load = finest.load(interpolated(data, finest), "the observed field")
        vectors = self.projections(finest.pencil.unload(load))
        return [
            interpolated(data, space)
            if space.dofs >= data.function_space.dofmap.index_map.size_global
            else space.function(vector, "data")
            for space, vector in zip(self.spaces, vectors, strict=True)
        ]

    def simulated(self, truth: Any, noise: Array) -> list[Any]:
        """Each level's own A⁻¹u†, plus its projection of one vector of noise on the finest."""
        parts = self.projections(noise)
        return [
            space.function(space.vector(problem.forward(field), "the state") + part, "data")
            for space, problem, field, part in zip(
                self.spaces, self.problems, self.shared(truth), parts, strict=True
            )
        ]

    def conditioned(self, data: Sequence[Any], n: float | None, tau: float) -> list[Level]:
        levels = []
        for space, problem, observed in zip(self.spaces, self.problems, data, strict=True):
            logger.info("the level with %s unknowns", f"{space.dofs:,}")
            levels.append(Level(problem, observed, problem.condition(observed, n=n, tau=tau)))
        return levels
