"""The entries of a vector by the quantity that they hold, since each may have its own unit."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from dolfinx import fem
from mpi4py import MPI
from scipy import sparse

from bayes_fem.fem.components import local_size, owned_size
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.observation import Indices
from bayes_fem.pde.few_values import FewValues
from bayes_fem.pde.joint_space import JointSpace


@dataclass(frozen=True)
class Quantities:
    """The parts of a joint unknown, the components of a field, and single zones or scalars.

    A norm that adds them up loses the ones that happen to be small numbers.

    Attributes:
        labels: For each of this rank's entries, the index of its quantity.
    """

    labels: Indices
    count: int
    comm: MPI.Intracomm

    @classmethod
    def of(cls, space: Any) -> Self:
        """Those of a whole space."""
        if isinstance(space, JointSpace):
            parts = [cls.of(each) for each in space.parts.values()]
            firsts = np.cumsum([0, *(each.count for each in parts)])
            labels = [first + each.labels for first, each in zip(firsts, parts, strict=False)]
            return cls(np.concatenate(labels), int(firsts[-1]), space.comm)
        if isinstance(space, FewValues):
            return cls(np.arange(len(space.root_volumes)), space.size, space.comm)
        found, leaves = np.zeros(local_size(space.V), int), _leaves(space.V)
        for index, leaf in enumerate(leaves[1:], 1):
            found[leaf.dofmap.list] = index
        return cls(found[: owned_size(space.V)], len(leaves), space.comm)

    def at(self, entries: Indices) -> Self:
        """Those of some of the entries."""
        return type(self)(self.labels[entries], self.count, self.comm)

    def norms(self, rows: Array) -> Array:
        """The Euclidean norm of each quantity in each row, of shape (rows, count). Collective."""
        size = len(self.labels)
        sums = sparse.csr_array(
            (np.ones(size), self.labels, np.arange(size + 1)), (size, self.count)
        )
        return np.sqrt(self.comm.allreduce(np.square(rows, dtype=float) @ sums))


def _leaves(V: fem.FunctionSpace) -> list[fem.FunctionSpace]:
    return [leaf for index in range(V.num_sub_spaces) for leaf in _leaves(V.sub(index))] or [V]
