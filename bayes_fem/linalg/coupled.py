"""Elliptic equations that share one stiffness matrix and are coupled through mass terms.

The system is I⊗K + C⊗M for a small matrix C, plus a reaction matrix in each equation and perhaps a
misfit block. With one field it is a shifted solve, and with two a complex shift. With m fields it
is the mixed form of an operator of order 2m, and has no inverse in it.

The preconditioner changes the last row of C so that its eigenvalues become given positive shifts.
In a Krylov basis that C is bidiagonal, so the changed system is solved by one multigrid cycle for
each field. An exact solve on a coarse level comes first. It takes care of the low modes, which are
the ones affected by jumps in the reactions and by gaps between sensors.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.krylov import Progress, conjugate_gradients
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.two_level import Tolerance, TwoLevelSystem


@dataclass(frozen=True)
class Field:
    """One field of a `CoupledSystem`, and how its equation is preconditioned.

    Attributes:
        shift: The σ of its multigrid cycle, which inverts K + reaction + σM.
        reaction: A matrix that is added to its equation.
        reaction_is_small: Whether the multigrid cycle leaves the reaction out.
        reaction_is_negligible: Whether the coarse solve leaves it out too.
    """

    shift: float
    reaction: Matrix | None = None
    reaction_is_small: bool = False
    reaction_is_negligible: bool = False

    @property
    def inverted(self) -> tuple[float, Matrix | None]:
        """The shift and the reaction of K + reaction + shift M, which the cycle inverts."""
        return self.shift, None if self.reaction_is_small else self.reaction


class CoupledSystem(TwoLevelSystem):
    """The system I⊗K + C⊗M plus reactions, on one multigrid hierarchy. All is collective.

    `TwoLevelSystem` describes `options`, `mixing` and the misfit block.

    Args:
        grid: The hierarchy of K and M.
        coupling: C, of shape (fields, fields).
        fields: The reaction and the preconditioner's shift of each equation.
        factorise: Whether to factorise the whole system from the start, and not iterate.
        finest_shift: The largest eigenvalue of M⁻¹K that the coarse solve should resolve. With 0,
            the iteration starts without a coarse solve.
    """

    def __init__(
        self,
        grid: Multigrid,
        coupling: Array,
        fields: Sequence[Field],
        options: SolverOptions,
        *,
        factorise: bool,
        mixing: Array | None = None,
        misfit_block: Matrix | None = None,
        finest_shift: float = 0.0,
    ) -> None:
        symmetry = Symmetry.DEFINITE if len(fields) == 1 else Symmetry.INDEFINITE
        super().__init__(grid, len(fields), options, symmetry, mixing, misfit_block)
        self._coupling, self._fields, self.root_volumes = coupling, fields, grid.root_volumes
        self._basis, self._superdiagonal = _bidiagonalise(
            coupling, [field.shift for field in fields]
        )
        self._inverse_basis = np.linalg.inv(self._basis)
        self._level = 0 if factorise else self._first_coarse_level(finest_shift)

    def _terms_without_misfit(self, coarse: bool) -> list[Term]:
        terms = [(np.eye(self._count), self._grid.stiffness), (self._coupling, self._grid.mass)]
        for reaction in dict.fromkeys(
            field.reaction
            for field in self._fields
            if not (coarse and field.reaction_is_negligible)
        ):
            if reaction is not None:
                where = [float(field.reaction is reaction) for field in self._fields]
                terms.append((np.diag(where), reaction))
        return terms

    def without_misfit(self, unknowns: Array) -> Array:
        first, stiffness, rounding = self._fields[0], self._grid.stiffness, self.options.rounding
        if (
            self._coupling.shape == (1, 1)
            and not self.is_factorised
            and stiffness.rounding <= rounding
            and (self._coupling[0, 0], first.reaction) == first.inverted
        ):
            return self._grid.cycle(*first.inverted).matrices[0] @ unknowns
        duals = self._grid.mass @ np.tensordot(self._coupling, unknowns, 1)
        duals += stiffness.times(unknowns, rounding)
        for field, unknown, dual in zip(self._fields, unknowns, duals, strict=True):
            if field.reaction is not None:
                dual += field.reaction @ unknown
        return duals

    def _krylov(
        self, duals: Array, allowed: Tolerance, budget: int, last_resort: bool
    ) -> tuple[Array, Progress]:
        is_plain = self._count == 1 and self._level is None and self._misfit_block is None
        if not is_plain or self.options.petsc:
            return super()._krylov(duals, allowed, budget, last_resort)
        cycle, comm = self._grid.cycle(*self._fields[0].inverted), self._grid.comm
        progress = Progress(amplification=self._amplification)
        return conjugate_gradients(
            self.without_misfit, cycle, duals, allowed, self.root_volumes, comm, budget, progress
        )

    def _sweep(self, duals: Array) -> Array:
        parts = self._basis @ duals
        for index, field in reversed(list(enumerate(self._fields))):
            if index < len(self._superdiagonal):
                parts[index] += self._superdiagonal[index] * (self._grid.mass @ parts[index + 1])
            slot = [each.inverted for each in self._fields].index(field.inverted)
            parts[index] = self._grid.cycle(*field.inverted, slot)(parts[index])
        return np.matmul(self._inverse_basis, parts, out=duals)

    def _coarse_factors(self, level: int) -> Factorisation:
        terms = self.terms(coarse=True)
        return self._factorised(
            [(small, self._grid.projected(each, level)) for small, each in terms]
        )

    def _coarse_solution(self, duals: Array, level: int) -> Array:
        coarse_duals = self._grid.restrict(duals, level)
        return self._grid.prolong(self.factors.solve(coarse_duals[:, None])[:, 0], level)

    def _first_coarse_level(self, shift: float) -> int | None:
        """The coarsest level that resolves the shift well, else the finest cheap one, or None."""
        if not shift:
            return None
        grid, chosen, margin = self._grid, None, 1.0
        if self._misfit_block is None and all(each.inverted[1] is None for each in self._fields):
            # Without sensors or a large q, a level that barely helps costs more than it saves.
            margin = 1.4 if grid.dimension < 3 else 3.0
        for level in reversed(range(1, len(grid.sizes))):
            if not self._is_cheap(level):
                break
            chosen = level if self._helps(level, margin) else None
            if grid.resolutions[level][0] >= 10 * shift:
                break
        return chosen

    def _helps(self, level: int, margin: float) -> bool:
        """Whether a level resolves the least shift of the cycles. A coarser one would do harm."""
        return self._grid.resolutions[level][0] >= margin * min(each.shift for each in self._fields)

    def _may_move_to(self, level: int) -> bool:
        return self._helps(level, margin=1.4) if level else self.options.method != "iterative"


def _bidiagonalise(coupling: Array, shifts: Sequence[float]) -> tuple[Array, list[float]]:
    """Rows b_k and numbers g_k with b_k C = shift_k b_k − g_k b_(k+1), for all k but the last."""
    rows, superdiagonal = [np.eye(len(shifts))[0]], []
    for shift in shifts[:-1]:
        following = shift * rows[-1] - rows[-1] @ coupling
        superdiagonal.append(float(np.linalg.norm(following)))
        rows.append(following / superdiagonal[-1])
    return np.array(rows), superdiagonal
