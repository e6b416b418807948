"""Which solver a finite-element problem gets, and which results its factors give exactly."""

from bayes_fem.fem.chain import ChainSolver
from bayes_fem.inference.equations import Diagonals, NormalEquations, Solver
from bayes_fem.inference.low_rank import LowRankSolver
from bayes_fem.inference.solvers import general_solver
from bayes_fem.linalg.direct import FACTOR_BYTES_PER_RANK, factor_bytes, factor_seconds
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.selected_inverse import SelectedInverses

_DIRECT = SolverOptions(method="direct")
# Factors lose about 1e-17 times this ratio of the sensors' weight to the prior's between them.
_LARGEST_SENSOR_STRENGTH = 1e11


def solver(
    pencil: SparsePencil, equations: NormalEquations, options: SolverOptions, solves: int
) -> Solver:
    # With precise sensors, an iteration on the chain would end in factorising it.
    low_rank = equations.has_precise_sensors and _low_rank_is_better(equations)
    if _is_chain(equations) and not low_rank:
        return ChainSolver(pencil, equations, options, solves)
    return general_solver(equations, options, solves)


def exact_variances(pencil: SparsePencil, equations: NormalEquations) -> Diagonals | None:
    if _has_accurate_factors(equations) and SelectedInverses.fits(*_size(equations)):
        return ChainSolver(pencil, equations, _DIRECT, 0).diagonals()
    return None


def exact_log_determinant(pencil: SparsePencil, equations: NormalEquations) -> float | None:
    # The factors are dropped as they are made.
    affordable = factor_bytes(*_size(equations)) < 6 * FACTOR_BYTES_PER_RANK * pencil.comm.size
    if _has_accurate_factors(equations) and affordable and not _low_rank_is_better(equations):
        return ChainSolver(pencil, equations, _DIRECT, 0).log_determinant()
    return None


def _is_chain(equations: NormalEquations) -> bool:
    return not equations.noise and all(each.is_second_order for each in equations.penalty)


def _has_accurate_factors(equations: NormalEquations) -> bool:
    strength = equations.mean_density / equations.density
    return _is_chain(equations) and strength < _LARGEST_SENSOR_STRENGTH


def _low_rank_is_better(equations: NormalEquations) -> bool:
    """Whether elliptic solves for each sensor are quicker, or safer, than the chain's factors."""
    if not LowRankSolver.fits(equations):
        return False
    seconds = len(equations.sensors or ()) * (2e-6 * equations.space.pencil.size + 1e-2)
    return seconds < factor_seconds(*_size(equations)) or not _has_accurate_factors(equations)


def _size(equations: NormalEquations) -> tuple[int, int, int]:
    return equations.space.pencil.size, len(equations.penalty), equations.space.dimension
