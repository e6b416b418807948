"""The solver for very many sparse readings of u, as in tomography.

Rays couple all the nodes that they pass, and determine about as many modes as there are rays or
nodes. So B is neither sparse nor near the prior's precision, and a dense Cholesky factor is the
quickest way to the mean, and above all to the exact variances. It is that of B on the nodes, or
that of the covariance of the readings, whichever is quicker.
"""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI
from scipy import sparse

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.dense_factor import SECONDS_PER_OPERATION, DenseFactor
from bayes_fem.linalg.direct import Factorisation, Symmetry
from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array, Map, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.refinement import refine
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Stream
from bayes_fem.solvers.costs import LARGEST_SENSOR_STRENGTH, whitened_seconds
from bayes_fem.solvers.decompositions import Decompositions
from bayes_fem.solvers.equations import NormalEquations, Quantity, RightHandSide, Solution
from bayes_fem.solvers.factored import (
    TOO_PRECISE,
    FactoredSolver,
    has_factor,
    kept_factor,
    relative_size,
)
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.solver import SelectedInverse, Solver, Task
from bayes_fem.solvers.whitened import largest_eigenvalue, needed_rank

# A prior whose variances span more than this leaves the factor of B too few digits.
_WIDEST_SPAN = 1e11
# Decomposing so many readings takes less time than the solves for them.
_FEW_READINGS = 500
# For a few right-hand sides, the general solver takes about half so many solves for each mode that
# matters. It has to be twice as quick, because the factor also serves the results that follow.
_FEW_SOLVES, _SOLVES_PER_MODE = 16, 12
# What the readings explain is subtracted from the prior's entries, so those need this many digits.
_PRIOR_RTOL = 1e-10
# A row of the covariance of the readings takes so long for each entry of G.
_SECONDS_PER_ENTRY = 3e-10
# The modes at the nodes of so many entries fit in the processor's cache.
_ENTRIES_AT_ONCE = 256
# The log determinant of a prior is kept for as long as the problem keeps its decompositions.
_of_priors: WeakKeyDictionary[Decompositions, float] = WeakKeyDictionary()
# The last G C0 Gᵀ serves any λ and any weights. It is kept for as long as G is.
_of_readings: WeakKeyDictionary[Matrix, tuple[Operator, list[Array]]] = WeakKeyDictionary()


class DenseSolver(Solver):
    """A dense Cholesky factor, which the first rank holds. Creating one gives a subclass."""

    name, tasks = "dense", ("solve", "selected inverse", "determinant")

    def __new__(cls, equations: NormalEquations, options: SolverOptions) -> "DenseSolver":
        return object.__new__(_form(equations, options))

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        readings, C0, space = equations.readings, equations.prior.operator, equations.space
        if not readings or C0 is None or space.mass is None or not equations.forward.is_identity:
            return "it needs readings of u itself, and a prior that is an operator"
        if equations.structure is not None and options.solver is None:
            return "the readings are at points"
        if readings.observation.sparse_matrix is None:
            return "it needs an observation that is a sparse matrix, with independent errors"
        form = _form(equations, options)
        if not _fits(form.order(equations), equations, options):
            return "a dense matrix is past the memory budget"
        if options.solver is not None or has_factor(equations, form.__name__):
            return None
        can_decompose = not LowRankSolver.obstacle(equations, options, "solve")
        if can_decompose and min(len(readings), space.size) <= _FEW_READINGS:
            return "so few readings or unknowns are better decomposed"
        if can_decompose and form is _OnNodes:
            return None
        if can_decompose:
            strength = largest_eigenvalue(equations, options.for_solves(8)) / equations.lam
            return "the readings are too precise" if strength > LARGEST_SENSOR_STRENGTH else None
        # No right-hand side stands for the variances, which need every mode of the data.
        if task == "solve" and 0 < options.solves < _FEW_SOLVES:
            iterating = _SOLVES_PER_MODE * needed_rank(equations, options) * _each(equations)
            if space.comm.bcast(iterating < cls.cost(equations, options, task)):
                return "a few solves are quicker by iterating"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        form = _form(equations, options)
        factor, inverse = form.seconds(equations)
        each = _each(equations) + SECONDS_PER_OPERATION * 2 * form.order(equations) ** 2
        rest = inverse if task == "selected inverse" else options.solves * each
        return (not has_factor(equations, form.__name__)) * factor + rest


def _each(equations: NormalEquations) -> float:
    """The seconds for one product with the prior, in a block of many."""
    return whitened_seconds(equations) / 4


def _fits(order: int, equations: NormalEquations, options: SolverOptions) -> bool:
    """Whether a dense matrix with so many rows is within the memory budget."""
    return 8 * order**2 <= options.budget(equations.space.comm).optional_factors


def _form(equations: NormalEquations, options: SolverOptions) -> "type[_OnNodes | _OnReadings]":
    """The quicker of the two subclasses, unless only the other can serve. Collective."""
    C0 = equations.prior.operator
    assert C0 is not None
    is_quicker = sum(_OnNodes.seconds(equations)) <= sum(_OnReadings.seconds(equations))
    if not _fits(_OnNodes.order(equations), equations, options):
        return _OnReadings
    if not is_quicker and _fits(_OnReadings.order(equations), equations, options):
        return _OnReadings
    ends = np.array([C0.laplacian.pencil.lowest, C0.laplacian.pencil.highest])
    return _OnNodes if np.divide(*C0.symbol(ends)) <= _WIDEST_SPAN else _OnReadings


class _OnNodes(FactoredSolver, DenseSolver):
    """With the factor of B."""

    _factor: DenseFactor

    @staticmethod
    def order(equations: NormalEquations) -> int:
        """The number of rows of the dense matrix."""
        return equations.space.size

    @classmethod
    def seconds(cls, equations: NormalEquations) -> tuple[float, float]:
        """About those for the factor, and then for the selected inverse."""
        order, C0 = cls.order(equations), equations.prior.operator
        assert C0 is not None
        cubic = SECONDS_PER_OPERATION * order**3 / 3
        return order * _each(equations) * (4 if C0.order % 1 else 0.5) + cubic, cubic

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        self._factor = kept_factor(
            equations, type(self).__name__, partial(_factor_of, equations, options, True)
        )

    def quadratic_forms(self, duals: Array, of: Quantity) -> Array:
        if self._error > self.options.acceptable:
            return super().quadratic_forms(duals, of)
        return self._factor.quadratic_forms(duals)

    def selected_inverse(self) -> SelectedInverse:
        rows = self._factor.inverse_on(_pattern(self.equations))
        return _selected(self.equations, rows, self._error * abs(rows))

    def log_determinant(self) -> float:
        equations, key = self.equations, self.equations.decompositions
        if key not in _of_priors:
            _of_priors[key] = _factor_of(
                equations.with_lam(1.0), self.options, False
            ).log_determinant
        of_prior = _of_priors[key] + equations.space.size * math.log(equations.lam)
        return self._factor.log_determinant - of_prior


class _OnReadings(DenseSolver):
    """With the factor L of λ + W^(1/2) G C0 Gᵀ W^(1/2), which takes a solve for each reading."""

    @staticmethod
    def order(equations: NormalEquations) -> int:
        """The number of rows of the dense matrix."""
        return equations.misfit.noise_space.size

    @classmethod
    def seconds(cls, equations: NormalEquations) -> tuple[float, float]:
        """About those for the factor, and then for the selected inverse. Collective."""
        order, entries = cls.order(equations), _matrix(equations).petsc.getInfo()["nz_used"]
        row = _each(equations) / 2 + _SECONDS_PER_ENTRY * entries
        either = order * row + SECONDS_PER_OPERATION * order**3 / 3
        return either, either

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        assert equations.readings is not None and equations.prior.operator is not None
        self._readings, self._C0 = equations.readings, equations.prior.operator
        self._space, self._roots = equations.space, np.sqrt(self._readings.weights)
        self._factor = kept_factor(equations, type(self).__name__, self._factorised)

    def solve(self, rhs: RightHandSide) -> Solution:
        equations, options = self.equations, self.options
        u = np.zeros((rhs.columns, len(self._space.root_volumes)))
        if rhs.prior is not None:
            u += equations.prior.covariance_root(self._tight)(rhs.prior)
        if duals := [each for each in (rhs.on_u, rhs.on_state) if each is not None]:
            u += self._covariance(np.sum(duals, axis=0)) / equations.lam
        data = rhs.noisy_data(self._readings, options)
        correction = self._corrections(0.0 if data is None else self._roots * data)
        if (
            not refine(u, correction, partial(relative_size, self._space), options.rtol)
            <= options.acceptable
        ):
            raise ConvergenceError(TOO_PRECISE)
        return Solution(u, u, 1)

    def selected_inverse(self) -> SelectedInverse | None:
        equations, C0, pencil = self.equations, self._C0, self._C0.laplacian.pencil
        if C0.variable is not None or not isinstance(pencil, SparsePencil):
            return None
        if (prior := pencil.kernel(C0.symbol, self.options.with_rtol(_PRIOR_RTOL))) is None:
            return None
        left = prior.values.rows() - self._explained(_pattern(equations))
        errors = prior.errors.rows() + self._error * abs(left)
        return _selected(equations, left / equations.lam, errors / equations.lam)

    def log_determinant(self) -> float:
        return self._factor.log_determinant - len(self._readings) * math.log(self.equations.lam)

    def _corrections(self, whitened: Array | float) -> Map:
        """The steps of iterative refinement, for data times the roots of their weights."""
        # u is what it would be without readings, plus the response to a force at each of them.
        forces: Array | float = 0.0

        def correction(u: Array) -> Array:
            nonlocal forces
            misses = whitened - self._roots * self._readings.apply(u)
            step = self._factor.solve(misses - self.equations.lam * forces)
            forces = forces + step
            return self._covariance(self._readings.apply_adjoint(self._roots * step))

        return correction

    def _explained(self, pattern: sparse.csr_array) -> sparse.csr_array:
        """The entries of C0 Gᵀ W^(1/2) (L Lᵀ)⁻¹ W^(1/2) G C0 in this rank's rows of a pattern."""
        space, nodes, entries = self._space, _own_nodes(self.equations), pattern.tocoo()
        transposed = _whole(self.equations, self._roots)[:, nodes].T.tocsr()
        rows, sums = nodes.start + entries.row, np.zeros(entries.nnz)
        for batch in batches(space, 0, len(self._readings), "modes"):
            duals = transposed[:, : batch.stop] @ self._factor.rows_of_inverse(batch).T
            modes = np.ascontiguousarray(self._covariance(duals.T).T)
            everywhere = np.vstack(space.comm.allgather(modes)) if space.comm.size > 1 else modes
            for start in range(0, entries.nnz, _ENTRIES_AT_ONCE):
                some = slice(start, start + _ENTRIES_AT_ONCE)
                sums[some] += np.vecdot(everywhere[rows[some]], everywhere[entries.col[some]])
        return sparse.csr_array((sums, entries.coords), pattern.shape)

    def _factorised(self) -> DenseFactor:
        comm, count, lam = self._space.comm, len(self._roots), self.equations.lam
        last, roots = comm.scan(count), np.concatenate(comm.allgather(self._roots))

        def rows() -> Iterator[Array]:
            start = 0
            for block in self._prior_covariances(last - count, last):
                batch, start = range(start, start + len(block)), start + len(block)
                padded = np.pad(block, [(0, 0), (count - block.shape[1], 0)])
                padded *= np.outer(roots[batch], self._roots)
                yield padded + lam * unit_vectors(batch, np.arange(last - count, last))

        return DenseFactor(comm, count, rows(), TOO_PRECISE)

    def _prior_covariances(self, first: int, last: int) -> list[Array]:
        """Blocks of the rows of G C0 Gᵀ, from the diagonal on, in the columns first to last."""
        key, space = _matrix(self.equations), self._space
        if key not in _of_readings or _of_readings[key][0] != self._C0:
            _of_readings.clear()
            G = _whole(self.equations, np.ones(last - first))[:, _own_nodes(self.equations)]
            blocks = []
            for batch in batches(space, 0, len(self._readings), "readings"):
                images = self._covariance(G[batch.start : batch.stop].toarray())
                later = space.comm.allreduce(G[batch.start :] @ images.T)
                blocks.append(
                    later[max(first - batch.start, 0) : max(last - batch.start, 0)].T.copy()
                )
            _of_readings[key] = self._C0, blocks
        return _of_readings[key][1]

    @property
    def _error(self) -> float:
        """A cautious estimate of the relative error of one solve with the factor."""
        correction = self._corrections(self._readings.noise_space.white_noise(0, Stream.PROBE, [0]))
        u = correction(np.zeros((1, len(self._space.root_volumes))))
        return 10 * relative_size(self._space, correction(u), u)

    @cached_property
    def _tight(self) -> SolverOptions:
        # The factor is kept for later solves, so it gets all the digits that there are.
        options = self.options.with_rtol(self.options.acceptable).tighter(1e-12)
        return options.for_solves(len(self._readings))

    @cached_property
    def _covariance(self) -> Map:
        return self.equations.prior.covariance_of_duals(self._tight)


def _matrix(equations: NormalEquations) -> Matrix:
    """G, with a row for each reading."""
    matrix = equations.readings and equations.readings.observation.sparse_matrix
    assert isinstance(matrix, Matrix)
    return matrix


def _whole(equations: NormalEquations, factors: Array) -> sparse.csr_array:
    """All of G on every rank, with each rank's rows times its `factors`. Collective."""
    rows = sparse.diags_array(factors) @ _matrix(equations).rows()
    return sparse.vstack(equations.space.comm.allgather(rows), format="csr")


def _own_nodes(equations: NormalEquations) -> slice:
    """The global numbers of this rank's entries of u. Collective."""
    count = len(equations.space.root_volumes)
    last = equations.space.comm.scan(count)
    return slice(last - count, last)


def _pattern(equations: NormalEquations) -> sparse.csr_array:
    """This rank's rows of the mass matrix."""
    assert equations.space.mass is not None
    return equations.space.mass.rows()


def _selected(
    equations: NormalEquations, rows: sparse.csr_array, errors: sparse.csr_array
) -> SelectedInverse:
    """From this rank's rows of B⁻¹ on the mass matrix's pattern, and their errors. Collective."""
    comm = equations.space.comm
    kernel = Kernel(*(Matrix.from_rows(each, rows.shape[0], comm) for each in (rows, errors)))
    trace = float(comm.allreduce((rows * _pattern(equations)).sum()))
    values, bounds = kernel.variances()
    error = comm.allreduce((bounds / np.abs(values)).max(initial=0), op=MPI.MAX)
    return SelectedInverse({"u": kernel, "state": kernel}, trace, float(error))


def _factor_of(equations: NormalEquations, options: SolverOptions, with_data: bool) -> DenseFactor:
    """That of B, or of λ times the prior's precision. Collective."""
    space, nodes = equations.space, _own_nodes(equations)
    assert equations.readings is not None
    G = _whole(equations, np.sqrt(equations.readings.weights))
    transposed, own, precision = G.T.tocsr(), G[:, nodes], _precision_for_all(equations, options)

    def rows() -> Iterator[Array]:
        for batch in batches(space, 0, space.size, "columns"):
            units = unit_vectors(batch, np.arange(nodes.start, nodes.stop))
            block = equations.lam * precision(units)
            if with_data:
                block += (transposed[batch.start : batch.stop] @ own).toarray()
            yield block

    return DenseFactor(space.comm, len(space.root_volumes), rows(), TOO_PRECISE)


def _precision_for_all(equations: NormalEquations, options: SolverOptions) -> Map:
    """The prior's precision, set up for a whole basis."""
    space, C0 = equations.space, equations.prior.operator
    assert C0 is not None and space.mass is not None
    factors = (C0**-1).sparse_factors()
    if not factors:
        return equations.prior.precision_to_duals(options.with_rtol(1e-12).for_solves(space.size))
    mass = Factorisation([(np.eye(1), space.mass)], space.dimension, Symmetry.DEFINITE)

    def apply(block: Array) -> Array:
        for index, factor in enumerate(factors):
            vectors = mass.solve_one_field(block) if index else block
            terms = (
                factor.scale * w * (matrix @ vectors) for w, matrix in factor.matrices(False) if w
            )
            block = sum(terms, np.zeros(block.shape))
        return block

    return apply
