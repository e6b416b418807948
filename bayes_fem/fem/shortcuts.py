"""Which solver a finite-element problem gets, and which results its factors give exactly."""

import math

from bayes_fem.fem.chain import ChainSolver
from bayes_fem.inference.equations import Diagonals, NormalEquations, Solver
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.solvers import general_solver
from bayes_fem.linalg.factor_costs import (
    FACTOR_BYTES_PER_RANK,
    factor_bytes,
    factor_seconds,
    iteration_seconds,
)
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.selected_inverse import SelectedInverses

_DIRECT = SolverOptions(method="direct")
# Factors lose about 1e-17 times the sensors' strength.
_LARGEST_SENSOR_STRENGTH = 1e11


def solver(
    pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
) -> Solver:
    # Some forms have no multigrid, and then the chain could only be factorised.
    too_large = not _factors_fit(equations, room=3) and getattr(equations.A, "grid", True) is None
    if not _is_chain(equations) or too_large:
        return general_solver(equations, options, solves)
    may_factorise = equations.is_mixed or equations.has_precise_sensors
    if may_factorise and _low_rank_is_better(equations, solves):
        return LowRankSolver(equations, options, solves)
    return ChainSolver(pencil, equations, options, solves)


def exact_variances(pencil: SparsePencil, equations: NormalEquations) -> Diagonals | None:
    if _has_accurate_factors(equations) and SelectedInverses.fits(*_size(equations)):
        return ChainSolver(pencil, equations, _DIRECT, 0).diagonals()
    return None


def exact_log_determinant(
    pencil: SparsePencil, equations: NormalEquations, used: Solver | None
) -> float | None:
    if isinstance(used, ChainSolver) and used.has_factors and _has_accurate_factors(equations):
        return used.log_determinant()
    # The factors are dropped as they are made.
    affordable = _factors_fit(equations, room=6)
    if (
        _has_accurate_factors(equations)
        and affordable
        and not _low_rank_is_better(equations, math.inf)
    ):
        return ChainSolver(pencil, equations, _DIRECT, 0).log_determinant()
    return None


def _is_chain(equations: NormalEquations) -> bool:
    is_sparse = not equations.noise and (equations.sensors is None or equations.sensors.is_local)
    return is_sparse and all(each.is_second_order for each in equations.penalty)


def _has_accurate_factors(equations: NormalEquations) -> bool:
    return _is_chain(equations) and equations.sensor_strength < _LARGEST_SENSOR_STRENGTH


def _factors_fit(equations: NormalEquations, room: float) -> bool:
    return (
        factor_bytes(*_size(equations)) < room * FACTOR_BYTES_PER_RANK * equations.space.comm.size
    )


def _low_rank_is_better(equations: NormalEquations, solves: float) -> bool:
    """Whether elliptic solves for each sensor are quicker, or safer, than the chain."""
    if not LowRankSolver.fits(equations):
        return False
    nodes, fields, dimension = _size(equations)
    chain = factor_seconds(nodes, fields, dimension)
    # With precise sensors, an iteration on the chain would end in factorising it.
    if not equations.has_precise_sensors:
        chain = min(chain, solves * iteration_seconds(nodes, fields, dimension))
    count = len(equations.sensors or ())
    # The solves, and then making their results orthogonal.
    low_rank = count * (1e-3 + nodes * (3e-7 if dimension < 3 else 1e-6) + 5e-10 * count * nodes)
    low_rank += 2 * factor_seconds(nodes, 1, 2) + 2e-9 * count**3
    return low_rank < chain or not _has_accurate_factors(equations)


def _size(equations: NormalEquations) -> tuple[int, int, int]:
    return equations.space.pencil.size, len(equations.penalty), equations.space.dimension
