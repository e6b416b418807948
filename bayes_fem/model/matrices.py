"""A user's own PETSc matrix or SciPy operator, as a forward model or as an observation."""

from collections.abc import Sequence

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Map, Matrix, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.data import Data, Labels
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel, Of
from bayes_fem.model.likelihood import Likelihood
from bayes_fem.model.observation import Observation
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field, Functional

type UserMatrix = PETSc.Mat | LinearOperator | sparse.sparray | np.ndarray
"""A matrix with a column for each node of a space, laid out like `function.x.petsc_vec`."""


class MatrixModel(ForwardModel):
    """The forward model whose state has the nodal values `matrix` @ (nodal values of u)."""

    is_linear = True

    def __init__(self, matrix: UserMatrix, domain: Discretisation, states: Discretisation) -> None:
        self.domain, self.range = domain.whole, states.whole
        self._map, rows = _linear_map(matrix, self.domain, "the forward model")
        if self.range.comm.allreduce(rows != len(self.range.embedding.free), op=MPI.LOR):
            raise InputError(
                f"the forward model needs a row for each of the state's {self.range.size} nodes. "
                "Give state_space if the state has another Space than u; if the rows are the data "
                "themselves, condition on Observations(space, matrix, values, sd) instead"
            )

    def __repr__(self) -> str:
        return "a matrix"

    def state(self, u: Field, options: SolverOptions) -> Field:
        return self.range.function(self._map.apply(self.domain.vector(u, "u")), "state")

    def state_at_zero(self, options: SolverOptions) -> None:
        return None

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        return self._map


class MatrixObservation(Observation):
    """The observation whose readings are `matrix` @ (nodal values of the state)."""

    def __init__(self, matrix: UserMatrix, space: Discretisation) -> None:
        self.space = space.whole
        self._map, rows = _linear_map(matrix, self.space, "the observation")
        self.owned = self.space.comm.scan(rows) - rows + np.arange(rows)
        self._count: int = self.space.comm.allreduce(rows)

    def __len__(self) -> int:
        return self._count

    def apply(self, vectors: Array) -> Array:
        return self._map.apply(vectors)

    def apply_adjoint(self, readings: Array) -> Array:
        return self._map.apply_adjoint(readings)


class Observations(Data):
    """Measurements of any linear functions of the state. Collective.

    Args:
        space: The space of the state.
        operator: An `Observation`; a list of linear UFL forms, as for `Integrals`; or a matrix with
            a row for each reading and a column for each node: a PETSc matrix laid out like
            `function.x.petsc_vec` or, on one rank, an array or a SciPy matrix or `LinearOperator`.
        values: One for each reading, the same on all ranks. Leave them out to simulate them.
        sd, labels, correlation, covariates, likelihood, of: As for `Sensors`.
    """

    def __init__(
        self,
        space: Discretisation,
        operator: Observation | UserMatrix | Sequence[Functional],
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
        of: Of = "state",
    ) -> None:
        if isinstance(operator, list | tuple) and hasattr(space, "integrals"):
            operator = space.integrals(operator)
        elif not isinstance(operator, Observation):
            operator = MatrixObservation(operator, space)
        operator.require_space(space)
        _require_one_owner_each(operator)
        super().__init__(
            operator,
            values,
            sd,
            labels or (lambda index: f"reading {index + 1}"),
            correlation=correlation,
            covariates=covariates,
            likelihood=likelihood,
            of=of,
        )


def _require_one_owner_each(observation: Observation) -> None:
    observation.owned = owned = np.asarray(observation.owned, dtype=np.intp)
    everyone = np.concatenate(observation.space.comm.allgather(owned))
    if not np.array_equal(np.sort(everyone), np.arange(len(observation))):
        raise InputError(
            f"the `owned` indices of all ranks together must hold each of the observation's "
            f"{len(observation)} readings once"
        )


def _linear_map(matrix: UserMatrix, space: Discretisation, name: str) -> tuple[LinearMap, int]:
    """The matrix as a map on blocks of the space's vectors, and the number of this rank's rows."""
    comm, entries = space.comm, len(space.embedding.free)
    if isinstance(matrix, PETSc.Mat):
        if not matrix.isAssembled():
            raise InputError(f"{name} is a PETSc matrix that is not assembled: call its assemble()")
        wrapped, ((rows, _), (columns, _)) = Matrix(matrix, comm), matrix.sizes
        result = LinearMap(wrapped.times_each, wrapped.transposed_times)
    else:
        if comm.size > 1:
            raise InputError(f"on several ranks, {name} must be a PETSc matrix")
        try:
            operator = aslinearoperator(matrix)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"{name} must be a PETSc matrix, an array, or a SciPy matrix or LinearOperator, "
                f"not {type(matrix).__name__}"
            ) from error
        if np.issubdtype(operator.dtype, np.complexfloating):
            raise InputError(f"{name} must be real: give real and imaginary parts as rows")
        rows, columns = operator.shape
        result = LinearMap(
            *(_on_blocks(each, operator is matrix) for each in (operator, operator.T))
        )
    if comm.allreduce(columns != entries, op=MPI.LOR):
        raise InputError(
            f"{name} needs a column for each of the {space.size} nodes, laid out like "
            f"function.x.petsc_vec, but has {comm.allreduce(columns)}"
        )
    try:
        result.apply_adjoint(np.zeros(rows))
    except (NotImplementedError, TypeError, PETSc.Error) as error:
        raise InputError(f"{name} needs a transpose: rmatvec, or multTranspose") from error
    return result, rows


def _on_blocks(operator: LinearOperator, one_by_one: bool) -> Map:
    def apply(block: Array) -> Array:
        rows = as_rows(block)
        if one_by_one or not len(rows):
            # A user's matvec may write into its argument, or return the same array every time.
            images = [np.array(operator.matvec(row.copy())) for row in rows]
        else:
            images = operator.matmat(rows.T).T
        return np.array(images, float, order="C").reshape(*block.shape[:-1], operator.shape[0])

    return apply
