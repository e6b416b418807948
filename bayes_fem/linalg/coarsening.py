"""The interpolations of an algebraic multigrid hierarchy, as BoomerAMG chooses them."""

import numpy as np
from petsc4py import PETSc

from bayes_fem.linalg.matrix import Matrix
from bayes_fem.linalg.options import petsc_options

COARSEST_SIZE = 150
_ROWS_SAMPLED = 100


def interpolations(stiffness: Matrix, dimension: int) -> list[Matrix]:
    """The interpolation matrices of a multigrid hierarchy for a stiffness matrix. Collective.

    Entry l carries vectors from level l + 1 to level l, and level 0 is the finest. The list is
    empty for a matrix with at most `COARSEST_SIZE` rows. `dimension` is that of the domain.
    """
    if stiffness.size <= COARSEST_SIZE:
        return []
    is_five_point = dimension == 2 and _neighbours(stiffness) < 4.5
    # Ordinary coarsening only halves a five-point stencil's nodes, and gives wide stencils in 3D.
    aggressive = dimension == 3 or is_five_point
    boomeramg = {
        # On a five-point stencil HMIS leaves gaps between the ranks, which cost a third more steps.
        "coarsen_type": "Falgout" if is_five_point and stiffness.comm.size > 1 else "HMIS",
        "interp_type": "ext+i",
        # This must exceed 1/4, the ratio of weak to strong entries on long, thin quadrilaterals.
        "strong_threshold": 0.3 if dimension < 3 else 0.4,
        # Cutting weights by their size keeps a stencil symmetric; cutting to a count does not.
        "truncfactor": 0.3,
        "max_coarse_size": COARSEST_SIZE,
        "agg_nl": int(aggressive),
        "agg_num_paths": 2,
    }
    options = {f"hmg_inner_pc_hypre_boomeramg_{key}": value for key, value in boomeramg.items()}
    options |= {
        "hmg_inner_pc_type": "hypre",
        "mg_levels_ksp_type": "richardson",
        "mg_levels_pc_type": "none",
        "mg_coarse_pc_type": "none",
    }
    pc = PETSc.PC().create(stiffness.comm)
    pc.setOptionsPrefix("bayes_fem_levels_")
    pc.setType("hmg")
    pc.setOperators(stiffness.petsc)
    with petsc_options(pc.getOptionsPrefix(), options):
        pc.setFromOptions()
        pc.setUp()
    levels = range(pc.getMGLevels() - 1, 0, -1)
    steps = [Matrix(pc.getMGInterpolation(level), stiffness.comm) for level in levels]
    pc.destroy()
    return steps


def _neighbours(stiffness: Matrix) -> float:
    """The mean number of clearly negative entries in a row."""
    start, stop = stiffness.petsc.getOwnershipRange()
    rows = range(start, stop, (stop - start) // _ROWS_SAMPLED + 1)
    negated_rows = [-stiffness.petsc.getRow(row)[1] for row in rows]
    found = sum(np.count_nonzero(row > 0.15 * row.max()) for row in negated_rows)
    found, sampled = stiffness.comm.allreduce(np.array([found, len(rows)]))
    return found / sampled
