"""Solves with the matrix of a weak form among its free nodes, which experiments share."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import ufl
from mpi4py import MPI
from scipy.linalg import qr

from bayes_fem.errors import InputError
from bayes_fem.fem import fields, forms
from bayes_fem.fem.components import components, has_components
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.flux_form import FluxMatrix, in_flux_form
from bayes_fem.linalg.inverse import Preconditioner, SingularMatrix, SparseInverse
from bayes_fem.linalg.matrix import Array, Map, Matrix, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.orthonormal import thin_svd
from bayes_fem.linalg.preconditioners import aggregation_cycle, diffusion_cycle
from bayes_fem.pde.equations import Equations

# A vector counts as null if the terms of its product with the matrix cancel to this share.
_CANCELS = 1e-9


class StateSolver:
    """The inverse of a weak form's matrix on the free nodes. All is collective.

    Args:
        space: The whole elements of the state.
        form: The bilinear form of the matrix.
        null_space: Fields that solve the equation without any load.

    Attributes:
        matrix: On all nodes.
    """

    def __init__(
        self,
        space: FiniteElements,
        form: ufl.Form,
        equations: Equations,
        null_space: Sequence[Any],
    ) -> None:
        self._space, self._free, self.matrix = space, equations.free, equations.matrix
        if not self._free.size:
            raise InputError("the bcs fix every node of the state: refine the mesh")
        self._null, self._null_duals = self._null_basis(null_space)
        self._solved = self._without_pivots()
        matrix, transposed = self._solved.restrict_matrix(self.matrix), None
        if not space.shape:
            sums = partial(self._exact_sums, form, transposed=False)
            mass = Matrix.from_diagonal(self._solved.restrict(space.mass.diagonal), space.comm)
            matrix = in_flux_form(matrix, mass, space.dimension, sums)
            if matrix.rounding:
                sums_of_columns = self._exact_sums(form, transposed=True)
                transposed = FluxMatrix(matrix.transposed(), sums_of_columns, matrix.rounding)
        count = space.V.value_size
        self.inverse = SparseInverse(
            matrix, space.dimension, count, self._preconditioner(), transposed
        )

    def solve(self, duals: Array, options: SolverOptions, transposed: bool = False) -> Array:
        """From dual vectors to vectors that are zero at the fixed nodes, both on all nodes.

        With a null space, the part of a load that no state can balance is left out, and the result
        is orthogonal to the null space in L².
        """
        comm, null, null_duals = self._space.comm, self._null, self._null_duals
        if len(null):
            duals = duals - comm.allreduce(duals @ null.T) @ null_duals
        try:
            found = self.inverse.solve(self._solved.restrict(duals), options, transposed)
        except SingularMatrix as singular:
            raise InputError(self._why_singular()) from singular
        vectors = self._solved.extend(found)
        return vectors - comm.allreduce(vectors @ null_duals.T) @ null if len(null) else vectors

    def _exact_sums(self, form: ufl.Form, transposed: bool) -> Array:
        """The row or column sums of the matrix that is solved with, as the flux form needs them."""
        linear, solved = forms.against_one(form, 0 if transposed else 1), self._solved
        whole = self._space.functional(linear) if linear.arguments() else 0.0
        others = 1 - solved.extend(np.ones(len(solved.free)))
        left_out = self.matrix.transposed_times(others) if transposed else self.matrix @ others
        return solved.restrict(whole - left_out)

    def _preconditioner(self) -> Preconditioner | None:
        space, element = self._space, self._space.V.ufl_element()
        if element.is_mixed or element.discontinuous or not has_components(space.V):
            return None
        if not space.shape:
            return partial(diffusion_cycle, dimension=space.dimension, setup_time=space.setup_time)
        if space.shape != (space.dimension,) or space.dimension != space.mesh.geometry.dim:
            return None
        return partial(_elastic_cycle, space, self._solved)

    def _null_basis(self, null_space: Sequence[Any]) -> tuple[Array, Array]:
        """Vectors that are orthonormal in L², and their dual vectors."""
        space = self._space
        if not null_space:
            return np.zeros((0, self._free.owned)), np.zeros((0, self._free.owned))
        given = np.array([space.vector(each, "a field of the null space") for each in null_space])
        for index, vector in enumerate(given):
            if not self._is_null(vector):
                raise InputError(
                    f"field {index + 1} of null_space must be zero where the bcs hold, and solve "
                    "both the equation and its adjoint with no load"
                )
        basis = thin_svd(given, space.apply_mass, space.comm).right
        return basis, space.apply_mass(basis)

    def _is_null(self, vector: Array) -> bool:
        comm, free = self._space.comm, self._free
        size, inside = global_norm(comm, vector), free.extend(free.restrict(vector))
        if not size or global_norm(comm, vector - inside) > _CANCELS * size:
            return False
        for matrix in (self.matrix, self.matrix.transposed()):
            terms = global_norm(comm, free.restrict(abs(matrix) @ np.abs(vector)))
            if global_norm(comm, free.restrict(matrix @ vector)) > _CANCELS * terms:
                return False
        return True

    def _without_pivots(self) -> Embedding:
        """The free nodes, less one for each null vector, so that the matrix on them is regular."""
        free, comm, count = self._free, self._space.comm, len(self._null)
        if not count:
            return free
        own = free.free[qr(free.restrict(self._null), mode="r", pivoting=True)[1][:count]]
        ranks = np.repeat(np.arange(comm.size), comm.allgather(len(own)))
        candidates = np.hstack(comm.allgather(self._null[:, own]))
        best = comm.bcast(qr(candidates, mode="r", pivoting=True)[1][:count])
        pinned = np.concatenate(comm.allgather(own))[best[ranks[best] == comm.rank]]
        return Embedding(np.setdiff1d(free.free, pinned), free.owned, comm)

    def _why_singular(self) -> str:
        space, start = self._space, "the equation is singular, so u does not determine the state: "
        for index in range(space.V.value_size if has_components(space.V) else 0):
            field: Any = tuple(int(index == other) for other in range(space.V.value_size))
            vector = space.vector(field if space.shape else 1.0)
            rest = vector - space.comm.allreduce(self._null_duals @ vector) @ self._null
            is_new = global_norm(space.comm, rest) > 1e-6 * global_norm(space.comm, vector)
            if is_new and self._is_null(vector):
                which = f"component {index} of the state" if space.shape else "the state"
                return (
                    f"{start}any constant can be added to {which}. Add a condition that fixes it, "
                    f"or put {field if space.shape else 1} in null_space to make its mean zero"
                )
        return (
            f"{start}the bcs may leave a piece of the domain free to move, a wave may be at a "
            "resonance, or the elements of a mixed space may not be a stable pair"
        )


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
