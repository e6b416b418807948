"""A weak form whose unknown is a source everywhere, as an operator for the block solvers."""

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.fem import forms
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.laplacian import FiniteElementLaplacian
from bayes_fem.fem.loads import RightSide
from bayes_fem.fem.pde import PDE
from bayes_fem.pde.equations import Equations
from bayes_fem.pde.statement import Statement

# The block solvers are tuned to an even weight of u, and bear one that varies by this factor.
_WIDEST_SPAN = 100.0


def as_operator(statement: Statement, equations: Equations, states: FiniteElements) -> PDE | None:
    """The A and the load with which the linear part of the state is A⁻¹ L u, or None. Collective.

    Both are divided by the typical weight of u, so that the load is near the mass matrix.

    Args:
        states: The elements that vanish on the Dirichlet walls.
    """
    space, comm = statement.space, states.comm
    if statement.unknowns.space != space or space.shape or space.is_lumped:
        return None
    if equations.wall_load is not None or statement.null_space:
        return None
    weights = equations.free.restrict(equations.load.diagonal) / states.mass.diagonal
    least = comm.allreduce(weights.min(initial=np.inf), op=MPI.MIN)
    most = comm.allreduce(weights.max(initial=-np.inf), op=MPI.MAX)
    if not 0 < most <= _WIDEST_SPAN * least:
        return None
    factor = fem.Constant(space.mesh, (least * most) ** -0.5)
    with statement.holding_values():
        residual = statement.residual()
        added = -(factor * residual.loads[0]) - forms.mass_form(space.V)
        a, laplacian = factor * residual.bilinear, FiniteElementLaplacian(states)
        return PDE(laplacian, a, (), RightSide(added_load=added))
