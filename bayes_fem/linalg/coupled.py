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
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.krylov import Progress, conjugate_gradients
from bayes_fem.linalg.matrix import Array, Map, Matrix, lasting_communicator
from bayes_fem.linalg.multigrid import Multigrid
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.two_level import Tolerance, TwoLevelSystem

# Up to this size in 2D, distributed factors take longer than those of one rank.
_MOST_REDUNDANT_UNKNOWNS = 30_000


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
        if self._level is not None or self._misfit_block is not None or self.options.petsc:
            return super()._krylov(duals, allowed, budget, last_resort)
        if self._count == 1:
            return self._conjugate_gradients(self.without_misfit, duals, allowed, budget)
        if not self._is_nearly_real_shift:
            return super()._krylov(duals, allowed, budget, last_resort)
        solution, progress = self._conjugate_gradients(
            lambda vector: _joined(self.without_misfit(_split(vector))),
            _joined(duals),
            (lambda vector: allowed(_split(vector))) if callable(allowed) else allowed,
            budget,
        )
        return _split(solution), progress

    @property
    def _is_nearly_real_shift(self) -> bool:
        """Whether the fields are the two parts of one complex equation, which suits CG."""
        if self._count != 2 or self._fields[0] != self._fields[1]:
            return False
        (real, upper), (imaginary, last) = self._coupling
        return real == last and upper == -imaginary and abs(imaginary) < real

    def _conjugate_gradients(
        self, product: Map, duals: NDArray, allowed: Tolerance, budget: int
    ) -> tuple[NDArray, Progress]:
        cycle, comm = self._grid.cycle(*self._fields[0].inverted), self._grid.comm

        def precondition(dual: NDArray) -> NDArray:
            if np.iscomplexobj(dual):
                return precondition(dual.real) + 1j * precondition(dual.imag)
            return cycle(dual, is_light=True)

        progress = Progress(amplification=self._amplification)
        return conjugate_gradients(
            product, precondition, duals, allowed, self.root_volumes, comm, budget, progress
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
        grid, alone = self._grid, lasting_communicator(MPI.COMM_SELF)

        def coarse(matrix: Matrix) -> Matrix:
            if self._is_redundant(level):
                return Matrix.from_rows(grid.gathered(matrix, level), grid.sizes[level], alone)
            return grid.projected(matrix, level)

        return self._factorised([(small, coarse(each)) for small, each in self.terms(coarse=True)])

    def _coarse_solution(self, duals: Array, level: int) -> Array:
        grid = self._grid
        restrict, prolong = grid.restrict, grid.prolong
        if self._is_redundant(level):
            restrict, prolong = grid.restrict_to_all, grid.prolong_from_all
        return prolong(self.factors.solve(restrict(duals, level)[:, None])[:, 0], level)

    def _is_redundant(self, level: int) -> bool:
        """Whether each of several ranks solves a level on its own, with no communication."""
        grid = self._grid
        limit = _MOST_REDUNDANT_UNKNOWNS / (1 if grid.dimension < 3 else 5)
        return grid.comm.size > 1 and self._count * grid.sizes[level] <= limit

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


def _joined(parts: Array) -> NDArray:
    return parts[0] + 1j * parts[1]


def _split(values: NDArray) -> Array:
    return np.array([values.real, values.imag])


def _bidiagonalise(coupling: Array, shifts: Sequence[float]) -> tuple[Array, list[float]]:
    """Rows b_k and numbers g_k with b_k C = shift_k b_k − g_k b_(k+1), for all k but the last."""
    rows, superdiagonal = [np.eye(len(shifts))[0]], []
    for shift in shifts[:-1]:
        following = shift * rows[-1] - rows[-1] @ coupling
        superdiagonal.append(float(np.linalg.norm(following)))
        rows.append(following / superdiagonal[-1])
    return np.array(rows), superdiagonal
