"""Solves with the matrix of a weak form among its free nodes, which experiments share."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from mpi4py import MPI
from scipy.linalg import qr

from bayes_fem.errors import InputError
from bayes_fem.fem import fields
from bayes_fem.fem.components import components, has_components
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.flux_form import FluxMatrix, in_flux_form
from bayes_fem.linalg.inverse import Preconditioner, SingularMatrix, SparseInverse
from bayes_fem.linalg.matrix import Array, Map, Matrix, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.linalg.preconditioners import aggregation_cycle, diffusion_cycle

# A vector counts as null if the terms of its product with the matrix cancel to this share.
_CANCELS = 1e-9


type Sums = Callable[[bool], Array]
"""Gives the exact sums of a whole matrix's rows, or with True of its columns."""


class SingularEquation(InputError):
    """An equation does not determine its state."""


class SolvedNodes:
    """The free nodes, less one for each field of the null space. All is collective.

    Args:
        space: The whole elements of the state.
        free: The nodes without a Dirichlet condition.
        null_space: Fields that solve the equation without any load.

    Attributes:
        solved: Those on which the matrix is regular.
    """

    def __init__(self, space: FiniteElements, free: Embedding, null_space: Sequence[Any]) -> None:
        self.space, self.free = space, free
        if not free.size:
            raise InputError("the bcs fix every node of the state: refine the mesh")
        self._given = [space.vector(each, "a field of the null space") for each in null_space]
        self._null = self._null_duals = np.zeros((0, free.owned))
        if null_space:
            self._null = thin_svd(np.array(self._given), space.apply_mass, space.comm).right
            self._null_duals = space.apply_mass(self._null)
        self.solved = self._without_pivots()

    def require_null(self, matrix: Callable[[], Matrix]) -> None:
        """Refuse the null space unless it is one of the matrix that this function gives."""
        for index, vector in enumerate(self._given):
            if not self._is_null(matrix(), vector):
                raise InputError(
                    f"field {index + 1} of null_space must be zero where the bcs hold, and solve "
                    "both the equation and its adjoint with no load"
                )

    def solve(self, inverse: Map, duals: Array) -> Array:
        """`StateSolver.solve`, given the inverse on the solved nodes."""
        comm, null, null_duals = self.space.comm, self._null, self._null_duals
        if len(null):
            duals = duals - comm.allreduce(duals @ null.T) @ null_duals
        vectors = self.solved.extend(inverse(self.solved.restrict(duals)))
        return vectors - comm.allreduce(vectors @ null_duals.T) @ null if len(null) else vectors

    def _is_null(self, matrix: Matrix, vector: Array) -> bool:
        comm, free = self.space.comm, self.free
        size, inside = global_norm(comm, vector), free.extend(free.restrict(vector))
        if not size or global_norm(comm, vector - inside) > _CANCELS * size:
            return False
        for each in (matrix, matrix.transposed()):
            terms = global_norm(comm, free.restrict(abs(each) @ np.abs(vector)))
            if global_norm(comm, free.restrict(each @ vector)) > _CANCELS * terms:
                return False
        return True

    def _without_pivots(self) -> Embedding:
        """The free nodes, less one for each null vector, so that the matrix on them is regular."""
        free, comm, count = self.free, self.space.comm, len(self._null)
        if not count:
            return free
        own = free.free[qr(free.restrict(self._null), mode="r", pivoting=True)[1][:count]]
        ranks = np.repeat(np.arange(comm.size), comm.allgather(len(own)))
        candidates = np.hstack(comm.allgather(self._null[:, own]))
        best = comm.bcast(qr(candidates, mode="r", pivoting=True)[1][:count])
        pinned = np.concatenate(comm.allgather(own))[best[ranks[best] == comm.rank]]
        return Embedding(np.setdiff1d(free.free, pinned), free.owned, comm)

    def why_singular(self, matrix: Matrix) -> str:
        """The message for a matrix that has no inverse on the solved nodes."""
        space, start = self.space, "the equation is singular, so u does not determine the state: "
        for index in range(space.V.value_size if has_components(space.V) else 0):
            field: Any = tuple(int(index == other) for other in range(space.V.value_size))
            vector = space.vector(field if space.shape else 1.0)
            rest = vector - space.comm.allreduce(self._null_duals @ vector) @ self._null
            is_new = global_norm(space.comm, rest) > 1e-6 * global_norm(space.comm, vector)
            if is_new and self._is_null(matrix, vector):
                which = f"component {index} of the state" if space.shape else "the state"
                return (
                    f"{start}any constant can be added to {which}. Add a condition that fixes it, "
                    f"or put {field if space.shape else 1} in null_space to make its mean zero"
                )
        return (
            f"{start}the bcs may leave a piece of the domain free to move, a wave may be at a "
            "resonance, or the elements of a mixed space may not be a stable pair"
        )


class StateSolver:
    """The inverse of a weak form's matrix on the free nodes. All is collective.

    Args:
        matrix: On all nodes.
        sums: For the flux form of a scalar equation; None does without that.
    """

    def __init__(self, nodes: SolvedNodes, matrix: Matrix, sums: Sums | None) -> None:
        self._nodes, self.matrix, space = nodes, matrix, nodes.space
        matrix, transposed = nodes.solved.restrict_matrix(matrix), None
        if not space.shape and sums is not None:
            mass = Matrix.from_diagonal(nodes.solved.restrict(space.mass.diagonal), space.comm)
            of_rows = partial(self._exact_sums, sums, transposed=False)
            matrix = in_flux_form(matrix, mass, space.dimension, of_rows)
            if matrix.rounding:
                of_columns = self._exact_sums(sums, transposed=True)
                transposed = FluxMatrix(matrix.transposed(), of_columns, matrix.rounding)
        count = space.V.value_size
        self.inverse = SparseInverse(
            matrix, space.dimension, count, self._preconditioner(), transposed
        )

    def solve(self, duals: Array, options: SolverOptions, transposed: bool = False) -> Array:
        """From dual vectors to vectors that are zero at the fixed nodes, both on all nodes.

        With a null space, the part of a load that no state can balance is left out, and the result
        is orthogonal to the null space in L².
        """
        try:
            return self._nodes.solve(lambda x: self.inverse.solve(x, options, transposed), duals)
        except SingularMatrix as singular:
            raise SingularEquation(self._nodes.why_singular(self.matrix)) from singular

    def _exact_sums(self, sums: Sums, transposed: bool) -> Array:
        """The row or column sums of the matrix that is solved with, as the flux form needs them."""
        solved = self._nodes.solved
        others = 1 - solved.extend(np.ones(len(solved.free)))
        left_out = self.matrix.transposed_times(others) if transposed else self.matrix @ others
        return solved.restrict(sums(transposed) - left_out)

    def _preconditioner(self) -> Preconditioner | None:
        space, element = self._nodes.space, self._nodes.space.V.ufl_element()
        if element.is_mixed or element.discontinuous or not has_components(space.V):
            return None
        if not space.shape:
            return partial(diffusion_cycle, dimension=space.dimension, setup_time=space.setup_time)
        if space.shape != (space.dimension,) or space.dimension != space.mesh.geometry.dim:
            return None
        return partial(_elastic_cycle, space, self._nodes.solved)


def _elastic_cycle(space: FiniteElements, solved: Embedding, symmetric: Matrix) -> Map | None:
    """Aggregation with the rigid motions, which a vector of displacements needs."""
    parts, comm = components(space.V), space.comm
    x = fields.node_coordinates(parts[0].V)[: len(parts[0].owned)]
    pairs = list(combinations(range(len(parts)), 2))
    motions = np.zeros((len(parts) + len(pairs), solved.owned))
    for motion, part in zip(motions, parts, strict=False):
        motion[part.owned] = 1
    for motion, (a, b) in zip(motions[len(parts) :], pairs, strict=True):
        motion[parts[a].owned], motion[parts[b].owned] = -x[:, b], x[:, a]
    basis = thin_svd(solved.restrict(motions), lambda rows: rows, comm).right
    per_node = solved.extend(np.ones(len(solved.free))).reshape(-1, len(parts)).sum(axis=1)
    are_whole = comm.allreduce(np.isin(per_node, (0, len(parts))).all(), op=MPI.LAND)
    return aggregation_cycle(symmetric, np.ascontiguousarray(basis), len(parts) if are_whole else 1)
