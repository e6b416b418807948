"""The operator A0 = −∇·(diffusivity ∇) + reaction on finite elements."""

import math
from functools import cached_property

import numpy as np
import ufl
from dolfinx import fem, la
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError, InputError
from bayes_fem.fem import fields, forms, manifolds
from bayes_fem.fem.coefficients import Expression
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.multiplier import MatrixMultiplier
from bayes_fem.linalg.flux_form import in_flux_form
from bayes_fem.linalg.matrix import Array, Matrix, free_dropped_objects
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.pencil import SparsePencil
from bayes_fem.linalg.rational import Symbol
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.parallel import failing_together


class FiniteElementLaplacian:
    """Minus the Laplacian, with zero values at the space's fixed nodes and no flux elsewhere.

    It implements `Laplacian`, which documents its members. Creating it is collective.
    """

    def __init__(self, space: FiniteElements, form: ufl.Form | None = None) -> None:
        self.space, self.dispersion = space, (0.0, 1.0)
        self._form = forms.stiffness_form(space.V) if form is None else form
        self._compiled = forms.compiled(self._form, space.comm)
        free_dropped_objects(space.comm)

    @cached_property
    def pencil(self) -> SparsePencil:
        pencil = self._assemble([], 0.0)
        self.space.note_spacing(pencil.grid.stiffness)
        return pencil

    def multiplier(self, field: FieldLike) -> MatrixMultiplier:
        space, name, least = self.space, "the field added to an operator", [np.inf]

        def q(x: Array) -> Array:
            values = space.coefficients.sampled(field, x, name)
            least.append(values.min())
            return values

        def add_cells(matrix: la.MatrixCSR) -> None:
            with failing_together(space.comm):
                kernel.add_to(matrix, q)

        if fields.is_python_function(field):
            kernel, form = forms.SampledReaction(space.V), add_cells
        else:
            expression = space.coefficients.scalar(field, name)
            form = forms.compiled(forms.reaction_form(space.V, expression), space.comm)
        with space.setup_time.running():
            weighted = space.assemble(form, space.is_lumped)[0]
            return MatrixMultiplier.of(weighted, space.mass, min(least))

    def kernel_diagonal(
        self, symbol: Symbol, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        if (kernel := self.pencil.kernel(symbol, options)) is None:
            return None
        return kernel.variances(None if evaluation is None else evaluation.matrix)

    def require_inverse(self) -> None:
        """Refuse an A0 that is singular or not positive."""
        grid = self.pencil.grid
        if self.space.comm.allreduce((grid.stiffness.diagonal <= 0).any(), op=MPI.LOR):
            raise InputError("the diffusivity and the Robin coefficients must be positive")
        try:
            is_singular = not self.pencil.lowest > 1e-13 * grid.resolution_of(0)[0]
        except (ConvergenceError, np.linalg.LinAlgError):
            is_singular = True
        if is_singular:
            raise InputError(
                "A0 is singular: every piece of the domain needs a Dirichlet or Robin wall, "
                "or a positive reaction"
            )

    def _assemble(self, added: list[tuple[float, Matrix]], floor: float) -> SparsePencil:
        """The pencil of the form plus weighted matrices, which has no eigenvalue below floor."""
        space = self.space
        with space.setup_time.running():
            # The mass matrix comes last, as it may drop the assembler.
            (stiffness, rest), mass = space.assemble(self._compiled), space.mass
            # Most models have no more forms to assemble.
            space.drop_assembler()
            if space.comm.allreduce(not np.isfinite(stiffness.diagonal).all(), op=MPI.LOR):
                raise InputError("the mesh has degenerate cells")
            for weight, matrix in added:
                stiffness.add(weight, matrix)

            def row_sums() -> Array:
                of_form = space.row_sums(self._form, rest)
                return sum((weight * matrix.row_sums() for weight, matrix in added), of_form)

            stiffness = in_flux_form(stiffness, mass, space.dimension, row_sums)
            grid = Multigrid(stiffness, mass, space.dimension, space.setup_time)
            return SparsePencil(grid, space.mass_powers, floor=floor)


class GeneralLaplacian(FiniteElementLaplacian):
    """A0 with any diffusivity, Robin terms and reaction. It is assembled and checked at once.

    Args:
        form: The bilinear form without the reaction.
        diffusivity: The matrix in that form.
    """

    def __init__(
        self, space: FiniteElements, form: ufl.Form, diffusivity: Expression, reaction: FieldLike
    ) -> None:
        super().__init__(space, form)
        with_reaction = (Operator(self, power=1.0) + reaction).frozen()
        with_reaction.check("A0")
        # By Weyl's law the modes crowd where the diffusivity is small, so its plain mean misleads.
        along = manifolds.tangential(diffusivity, space.mesh)
        crowding = ufl.det(along) ** -0.5 * ufl.dx(**forms.quadrature(space.V))
        total = space.comm.allreduce(fem.assemble_scalar(forms.compiled(crowding, space.comm)))
        if not 0 < total < math.inf:
            raise InputError("the diffusivity must be positive and finite everywhere")
        slope = (total / space.volume) ** (-2 / space.dimension)
        self.dispersion = with_reaction.averaged().constant, slope
        added = [(with_reaction.minimum, space.mass)]
        if with_reaction.excess is not None:
            added.append((1.0, with_reaction.excess))
        self.pencil = self._assemble(added, with_reaction.minimum)
        self.require_inverse()
