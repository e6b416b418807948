"""How the posterior mean converges as the mesh is refined."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from dolfinx import fem

from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.matrix import Array
from bayes_fem.spectral.box import PointFunction
from bayes_fem.studies.distances import finely_interpolated, sobolev_norms
from bayes_fem.studies.hierarchy import Hierarchy, Level
from bayes_fem.studies.orders import Convergence, Rates
from bayes_fem.studies.scale import Scale


class Means:
    """Follows the posterior mean from level to level. Its methods are collective.

    Args:
        hierarchy: The meshes.
        exact: The exact mean. Without it, errors are measured from the finest level.

    Attributes:
        steps: The distance from each level's mean to the next, in L² and in the H¹ seminorm.
    """

    def __init__(self, hierarchy: Hierarchy, exact: PointFunction | None) -> None:
        self._hierarchy, self._exact = hierarchy, exact
        self._levels: list[Level] = []
        self._spaces: list[FiniteElements] = []
        self._on_finest: list[fem.Function] = []
        self._exact_on_levels: list[fem.Function] = []
        self.steps: list[list[float]] = []

    def add(self, level: Level) -> None:
        """Take the next finer level."""
        space, mean = cast(FiniteElements, level.problem.space), level.posterior.mean
        if self._levels:
            transfer = self._hierarchy.transfer(len(self._levels))
            self._on_finest = [transfer(each) for each in self._on_finest]
            self.steps.append(sobolev_norms(space, self._on_finest[-1] - mean))
        if self._exact is not None:
            self._exact_on_levels.append(finely_interpolated(space, self._exact, "the exact mean"))
        self._on_finest.append(mean)
        self._levels.append(level)
        self._spaces.append(space)

    def in_sobolev_norms(self, rates: Rates) -> tuple[Convergence, Convergence]:
        """The convergence in L², whose order has these `rates`, and in the H¹ seminorm."""
        means, finest = [level.posterior.mean for level in self._levels], self._spaces[-1]
        if self._exact is None:
            errors = [sobolev_norms(finest, each - means[-1]) for each in self._on_finest[:-2]]
            errors.append(self.steps[-1])
        else:
            pairs = zip(self._spaces, self._exact_on_levels, means, strict=True)
            errors = [sobolev_norms(space, exact - mean) for space, exact, mean in pairs]
        sizes, steps = sobolev_norms(self._spaces[0], means[0]), np.array(self.steps)
        l2, h1 = (
            self._convergence(np.array(errors)[:, norm], steps[:, norm], sizes[norm], each)
            for norm, each in enumerate([rates, Rates(rates.expected - 1, rates.slowest / 2)])
        )
        return l2, h1

    def in_scale(self, etas: Sequence[float], rates: Rates) -> dict[float, Convergence]:
        """The convergence in each X^η: of the distance from the reference's L² projection."""
        if not len(etas):
            return {}
        rows = []
        for level, space, duals in zip(self._levels, self._spaces, self._duals(), strict=False):
            gaps = level.mean - space.solve_mass(duals)
            scale = Scale(level.problem, rtol=1e-4, solves=3)
            rows.append([scale.norms(np.vstack([gaps, level.mean]), eta) for eta in etas])
        errors, steps, sizes = np.array(rows).T
        return {
            eta: self._convergence(errors[index], steps[index], sizes[index, 0], rates)
            for index, eta in enumerate(etas)
        }

    def _duals(self) -> list[Array]:
        """On each level but the reference, the dual vectors of the reference and the next mean."""
        if self._exact is not None:
            pairs = zip(self._spaces, self._exact_on_levels, strict=True)
            return [np.array([space.dual(exact, "the exact mean")] * 2) for space, exact in pairs]
        found: list[Array] = []
        for index in reversed(range(1, len(self._levels))):
            coarse, fine = self._spaces[index - 1 : index + 1]
            own = fine.dual(self._levels[index].posterior.mean, "the mean")
            duals = np.array([found[0][0] if found else own, own])
            found.insert(0, self._hierarchy.transfer(index).restrict(coarse, fine, duals))
        return found

    def _convergence(self, errors: Array, steps: Array, size: float, rates: Rates) -> Convergence:
        return Convergence.of(
            self._hierarchy.sizes[: len(self._levels)],
            errors.tolist(),
            [10 * level.problem.options.rtol * size for level in self._levels],
            rates,
            steps.tolist() if self._exact is None else None,
        )
