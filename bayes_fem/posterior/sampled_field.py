"""The draws of one field, worked through in blocks so that memory stays bounded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import batches, paired
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field, Functional, GivenField
from bayes_fem.parallel import failing_together
from bayes_fem.posterior.pointwise import at_nodes
from bayes_fem.posterior.samples import Samples
from bayes_fem.posterior.transform import GivenTransform, Transform
from bayes_fem.sampling.draws import Draws, Weights
from bayes_fem.sampling.table import Table

type TrendDraws = tuple[Array, Sequence[GivenField]]
"""A row of coefficients for each draw, and a field for each covariate."""


class SampledField:
    """Some columns of a table, which hold a vector of a whole space for each draw.

    Iterating gives each draw as a field. That and all its methods are collective.
    """

    def __init__(
        self, space: Discretisation, table: Table, columns: range, weights: Weights
    ) -> None:
        self.space, self._table, self._columns, self._weights = space, table, columns, weights

    def __iter__(self) -> Iterator[Field]:
        return (self.space.function(row, "draw") for block in self.blocks() for row in block)

    def blocks(self, largest: Discretisation | None = None) -> Iterator[Array]:
        """The vectors, in blocks that are small enough for this space or a `largest` one."""
        return map(self._rows, batches(largest or self.space, 0, len(self._table), "draws"))

    def mean(self) -> Field:
        """The mean field."""
        parts = self._table.column_ranges(self._columns)
        means = [self._weights.of(self._table.columns(part)).mean for part in parts]
        return self.space.function(np.concatenate([[], *means]), "mean")

    def readings(self, observation: Observation) -> Array:
        """A row of all the readings for each draw, on every rank."""
        return np.vstack([Affine(self.space).readings(observation, x) for x in self.blocks()])

    def functional(self, form: Functional, trend: TrendDraws | None) -> Array:
        """The value of a linear functional for each draw."""
        dual, (coefficients, covariates) = self.space.functional(form), self._trend(trend)
        values = np.concatenate([paired(self.space, dual, block) for block in self.blocks()])
        return values + coefficients @ paired(self.space, dual, covariates)

    def nodal(
        self,
        statistics: Callable[[Draws], Mapping[str, Array]],
        transform: GivenTransform | None,
        trend: TrendDraws | None,
    ) -> list[Field]:
        """A field for each statistic of the draws at the nodes, after adding and transforming."""
        (table, columns), space, found = self._nodal_table, self.space, []
        coefficients, covariates = self._trend(trend)
        covariates = space.nodal_values(covariates) if trend else covariates
        physical = None if transform is None else at_nodes(Transform.of(transform), space)[0]
        with failing_together(space.comm):
            for part in table.column_ranges(columns) or [columns]:
                nodes = slice(part.start - columns.start, part.stop - columns.start)
                values = table.columns(part) + coefficients @ covariates[:, nodes]
                values = values if physical is None else physical(values, nodes)
                found.append(statistics(self._weights.of(values)))
        # Only a sine series has a boundary apart from its nodes, and it vanishes there.
        wall = np.zeros(len(table))
        if transform is not None and not np.ndim(space.boundary_values(space.interpolate(0.0, ""))):
            wall = at_nodes(Transform.of(transform), space)[1](wall[:, None])[:, 0]
        return [
            space.nodal_function(np.hstack([x[name] for x in found]), name, float(value))
            for name, value in statistics(self._weights.of(wall)).items()
        ]

    def samples(self, chosen: NDArray[np.intp], trend: TrendDraws | None) -> Samples:
        """The draws with these indices."""
        coefficients, covariates = self._trend(trend)
        rows = (self._rows(range(k, k + 1)) + coefficients[k] @ covariates for k in chosen)
        return Samples(Affine(self.space), len(chosen), rows)

    def _trend(self, trend: TrendDraws | None) -> tuple[Array, Array]:
        """The coefficients, and the covariates as vectors. Without a trend there are none."""
        if trend is None:
            return np.zeros((len(self._table), 0)), np.zeros((0, len(self._columns)))
        return trend[0], np.array([self.space.vector(each, "a covariate") for each in trend[1]])

    @cached_property
    def _nodal_table(self) -> tuple[Table, range]:
        """The table and the columns with the values at the nodes."""
        if self.space.nodal_values(first := self._rows(range(1))) is first:
            return self._table, self._columns
        table = Table(len(self._columns), self._table.memory)
        for block in self.blocks():
            table.append(self.space.nodal_values(block))
        return table, range(table.width)

    def _rows(self, which: range) -> Array:
        return self._table.rows(which, self._columns)
