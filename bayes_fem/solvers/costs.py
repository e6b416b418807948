"""The rough costs, in seconds, by which solvers are compared. Only their ratios matter."""

import math

from bayes_fem.linalg.costs import factor_seconds
from bayes_fem.solvers.equations import NormalEquations

# Sparse factors lose about 1e-17 times the sensors' strength, and iterations stall before that.
LARGEST_SENSOR_STRENGTH = 1e11
# A fractional power takes a shifted solve for each pole of its rational approximation.
POLES = 15


def is_past_double_precision(equations: NormalEquations) -> bool:
    """Whether the sensors are so precise that only their singular values keep enough digits."""
    structure = equations.structure
    return structure is not None and structure.sensor_strength >= LARGEST_SENSOR_STRENGTH


def pins_the_mesh(equations: NormalEquations) -> bool:
    """Whether sensors are too precise for any coarse level, so that multigrid ends in factorising.

    The limits were measured for 300 to 10,000 sensors on 59,000 nodes in 3D.
    """
    structure, count = equations.structure, equations.misfit.noise_space.size
    if structure is None or not structure.has_precise_sensors:
        return False
    strength = structure.sensor_strength
    coarse_nodes = (1.3 + math.log10(strength)) * count
    return strength > (1000 if 4 * coarse_nodes < equations.space.size else 10)


def elliptic_seconds(equations: NormalEquations) -> float:
    """Applying the forward map and the root of the prior to one vector, with whole powers."""
    space = max(equations.space, equations.misfit.space, key=lambda each: each.size)
    return 1e-3 + space.size * (3e-7 if space.dimension < 3 else 1e-6)


def whitened_seconds(equations: NormalEquations) -> float:
    """Applying the forward map and the root of the prior to one vector, with their real powers."""
    operators = equations.forward.operator, equations.prior.operator
    is_fractional = any(each is not None and each.order % 1 for each in operators)
    return elliptic_seconds(equations) * (POLES if is_fractional else 1)


def product_seconds(equations: NormalEquations) -> float:
    """Applying the forward map, its adjoint and the prior to a single vector, not in a block."""
    return 5 * whitened_seconds(equations)


def decomposition_seconds(equations: NormalEquations, rank: float) -> float:
    """Setting up the scalar solvers, solving for `rank` vectors, and making those orthogonal."""
    size = equations.space.size
    orthogonalising = 5e-10 * rank**2 * size + 2e-9 * rank**3
    return 2 * factor_seconds(size, 1, 2) + rank * whitened_seconds(equations) + orthogonalising


def projection_seconds(equations: NormalEquations, rank: float) -> float:
    """Applying a preconditioner of this rank on both sides of one vector."""
    return 3e-9 * rank * equations.space.size
