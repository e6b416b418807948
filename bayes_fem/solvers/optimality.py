"""The solver for a weak form with a field or very many readings as data, however precise.

It factorises the conditions for the least misfit plus penalty under the constraint A z = L u. They
are sparse, with an adjoint p for the state and, for a prior (M⁻¹E)⁻², a second field w for u:

    GᵀWG z + Aᵀp = GᵀW y,    −Lᵀp + E w = 0,    A z − L u = 0,    E u − M w / λ = 0.

Each two further powers of the prior add another such pair of fields. The nodes of all pairs are
numbered in one sequence, so the system has two unknowns at each node, whatever the elements are.
"""

import itertools
import math
from functools import cached_property, partial
from typing import Any

import numpy as np

from bayes_fem.linalg.costs import factor_bytes, factor_seconds
from bayes_fem.linalg.determinants import log_determinant
from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.kernel import Kernel
from bayes_fem.linalg.matrix import Array, Map, Matrix, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.selected_inverse import SelectedInverses
from bayes_fem.model.operators import Operator
from bayes_fem.solvers import costs
from bayes_fem.solvers.equations import NormalEquations, Quantity
from bayes_fem.solvers.factored import FactoredSolver, has_factor, kept_factor
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.solver import SelectedInverse, Task
from bayes_fem.solvers.whitened import needed_rank

# The costs of the other solvers of weak forms count blocks of solves at this many times their time.
_FACTOR_UNITS, _SOLVE_UNITS = 12, 6
_SETUP_SECONDS = 0.02
# Factors that cost less than this are worth their exact results, whatever else would do.
_CHEAP = 1.0
_PRIMAL, _DUAL = 0, 1


class OptimalitySolver(FactoredSolver):
    """Sparse factors of the optimality system, which also give variances and determinants."""

    name, tasks = "optimality", ("solve", "selected inverse", "determinant")
    # In 2D, new factors take as long as eight to ten iterations with old ones. This number gives
    # that ratio in the units of `cost`, which overstates the factors as it does other solvers.
    precision_products = 10.0
    _factor: "_Factor"

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        readings, forward, structure = equations.readings, equations.forward, equations.structure
        if forward.state_equation is None or forward.domain != equations.space.whole:
            return "it needs a weak form with no null space and no u in its Dirichlet values"
        if not _prior_factors(equations):
            return "it needs a prior that is a whole power"
        if readings is None or not len(readings) or readings.observation.matrix is None:
            return "it needs white noise or point sensors with independent errors"
        size, budget = _size(equations), options.budget(equations.space.comm)
        if factor_bytes(*size) > budget.necessary_factors or (
            task == "selected inverse" and not SelectedInverses.fits(*size, budget)
        ):
            return "its factors are past the memory budget"
        if options.solver is not None:
            return None
        if options.method == "iterative":
            return 'the method is "iterative"'
        if structure is not None and structure.sparse_factors is not None:
            return "the block system serves this model"
        if not LowRankSolver.obstacle(equations, options, "solve"):
            is_few = LowRankSolver.cost(equations, options, task) < 3 * _factor_cost(equations)
            return "few readings are decomposed more quickly" if is_few else None
        if (
            task == "determinant"
            or _factor_cost(equations) < _CHEAP
            or has_factor(equations, cls.name)
        ):
            return None
        # The sd field takes about twice as long again as the factors.
        room = 3 * _factor_cost(equations) - options.solves * costs.product_seconds(equations)
        is_few = 2 * costs.decomposition_seconds(equations, needed_rank(equations, options)) < room
        return "the data determine few modes, which are found more quickly" if is_few else None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        solving = _SOLVE_UNITS * options.solves * costs.elliptic_seconds(equations)
        return solving + (not has_factor(equations, cls.name)) * _factor_cost(equations)

    @classmethod
    def data_precision(cls, equations: NormalEquations, options: SolverOptions) -> Map:
        factor, misfit = _Factor(equations), equations.misfit
        weigh = misfit.weighting(options)

        def apply(data: Array) -> Array:
            states = factor.solve(as_rows(misfit.apply_adjoint(weigh(data))), "state")
            return weigh(data - misfit.apply(states).reshape(data.shape))

        return apply

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        self._factor = kept_factor(equations, self.name, partial(_Factor, equations))

    def selected_inverse(self) -> SelectedInverse:
        space, factor, (_, _, dimension) = self.equations.space, self._factor, _size(self.equations)
        smalls, matrices = map(list, zip(*factor.terms, strict=True))
        inverses = SelectedInverses(matrices, 2, dimension, self.options.budget(space.comm))
        (whole,), error = inverses(np.array(smalls), [_PRIMAL])
        kernels = {
            name: Kernel.with_relative_error(places.restrict_matrix(whole), error)
            for name, places in factor.places.items()
        }
        assert space.mass is not None
        trace = space.comm.allreduce((kernels["u"].values.rows() * space.mass.rows()).sum())
        return SelectedInverse(kernels, float(trace), error)

    def log_determinant(self) -> float | None:
        equations, factor = self.equations, self._factor
        space, factors, state = equations.space, _prior_factors(equations), equations.forward
        budget, dimension = self.options.budget(space.comm), _size(equations)[2]
        kind = Symmetry.INDEFINITE
        whole = log_determinant(factor.terms, dimension, budget, kind, None, factor.factors)
        if whole is None or (of_prior := factors[0].log_determinant(budget)) is None:
            return None
        # Without the data the system would be block triangular.
        assert state.state_equation is not None
        of_state = Factorisation(
            [(np.eye(1), state.state_equation.matrix)], dimension, Symmetry.NONE
        )
        whole -= len(factors) * (of_prior + space.size * math.log(factors[0].scale))
        odd = len(factors) % 2 * space.size * math.log(equations.lam)
        return whole - odd - 2 * of_state.log_determinant()


class _Factor:
    """The system, and its factors once they are needed. Creating and using it is collective.

    Attributes:
        places: Those of the state and of u among the nodes.
        terms: Their sum is the system.
    """

    error: float | None = None

    def __init__(self, equations: NormalEquations) -> None:
        space, states, readings = equations.space, equations.forward.range, equations.readings
        equation, factors, comm = (
            equations.forward.state_equation,
            _prior_factors(equations),
            space.comm,
        )
        assert equation is not None and readings is not None
        counts = [len(states.root_volumes)] + [len(space.root_volumes)] * math.ceil(
            len(factors) / 2
        )
        ends, self._dimension = np.cumsum([0, *counts]), _size(equations)[2]
        parts = [Embedding(np.arange(a, b), ends[-1], comm) for a, b in itertools.pairwise(ends)]
        self.places: dict[Quantity, Embedding] = {"state": parts[0], "u": parts[1]}
        self.terms: list[Term] = []

        def add(row: tuple[int, int], column: tuple[int, int], weight: float, block: Any) -> None:
            """Put a block, and its transpose, between two fields: each a part and a side."""
            left, right = parts[row[0]].matrix, parts[column[0]].matrix.transposed()
            placed, small = left.composed(block).composed(right), np.zeros((2, 2))
            small[row[1], column[1]] = weight
            self.terms += [(small, placed)]
            self.terms += [] if row == column else [(small.T, placed.transposed())]

        add((0, _PRIMAL), (0, _PRIMAL), 1.0, readings.sparse_hessian(1.0))
        add((0, _DUAL), (0, _PRIMAL), 1.0, equation.matrix)
        add((0, _DUAL), (1, _PRIMAL), -1.0, equation.load.composed(space.embedding.matrix))
        # The variance at a point needs the inverse between all nodes of a cell.
        add((0, _PRIMAL), (0, _PRIMAL), 0.0, states.mass)
        last, scale = len(parts) - 1, factors[0].scale
        for part in range(1, len(parts)):
            is_odd = part == last and len(factors) % 2
            for weight, matrix in factors[0].matrices(False):
                side, factor = (_PRIMAL, equations.lam) if is_odd else (_DUAL, 1.0)
                if weight:
                    add((part, side), (part, _PRIMAL), factor * scale * weight, matrix)
            if is_odd:
                add(
                    (part, _DUAL),
                    (part, _DUAL),
                    -1.0,
                    Matrix.from_diagonal(np.ones(counts[1]), comm),
                )
            elif part == last:
                add((part, _DUAL), (part, _DUAL), -1 / equations.lam, space.mass)
            else:
                add((part, _DUAL), (part + 1, _PRIMAL), -1.0, space.mass)

    @cached_property
    def factors(self) -> Factorisation:
        """Those of the system."""
        return Factorisation(self.terms, self._dimension, Symmetry.INDEFINITE)

    def solve(self, duals: Array, of: Quantity = "u") -> Array:
        """The covariance of u or of the state, times n and a block of its dual vectors."""
        extended = self.places[of].extend(duals)
        found = self.factors.solve(np.array([extended, np.zeros(extended.shape)]))
        return self.places[of].restrict(found[_PRIMAL])


def _prior_factors(equations: NormalEquations) -> tuple[Operator, ...]:
    """The equal, sparse factors of the prior's precision; none if it has no such."""
    C0 = equations.prior.operator
    return () if C0 is None else (C0**-1).sparse_factors() or ()


def _size(equations: NormalEquations) -> tuple[int, int, int]:
    """The nodes, the fields and the dimension of the system."""
    space, states = equations.space, equations.forward.range
    pairs = math.ceil(len(_prior_factors(equations)) / 2)
    return states.size + pairs * space.size, 2, states.dimension


def _factor_cost(equations: NormalEquations) -> float:
    return _FACTOR_UNITS * (_SETUP_SECONDS + factor_seconds(*_size(equations)))
