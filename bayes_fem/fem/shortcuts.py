"""Which solver a finite-element problem gets, and which results its factors give exactly."""

from bayes_fem.fem.chain import ChainSolver
from bayes_fem.inference.equations import Diagonals, NormalEquations, Solver
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.solvers import general_solver
from bayes_fem.linalg.factor_costs import FACTOR_BYTES_PER_RANK, factor_bytes, factor_seconds
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.selected_inverse import SelectedInverses

_DIRECT = SolverOptions(method="direct")
# Factors lose about 1e-17 times the sensors' strength.
_LARGEST_SENSOR_STRENGTH = 1e11


def solver(
    pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
) -> Solver:
    # With precise sensors, an iteration on the chain would end in factorising it.
    factorises = equations.is_mixed or equations.has_precise_sensors
    too_large = equations.is_mixed and not _factors_fit(equations, room=3)
    if not _is_chain(equations) or too_large or (factorises and _low_rank_is_better(equations)):
        return general_solver(equations, options, solves)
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
    if _has_accurate_factors(equations) and affordable and not _low_rank_is_better(equations):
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


def _low_rank_is_better(equations: NormalEquations) -> bool:
    """Whether elliptic solves for each sensor are quicker, or safer, than the chain's factors."""
    if not LowRankSolver.fits(equations):
        return False
    seconds = len(equations.sensors or ()) * (2e-6 * equations.space.pencil.size + 1e-2)
    return seconds < factor_seconds(*_size(equations)) or not _has_accurate_factors(equations)


def _size(equations: NormalEquations) -> tuple[int, int, int]:
    return equations.space.pencil.size, len(equations.penalty), equations.space.dimension
