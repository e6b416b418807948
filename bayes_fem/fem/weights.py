"""The integrals of a weight against the polynomials of each cell, though it jumps inside cells.

An error in the area of a plot is multiplied by the level of the field, which may be a million
times its sd. So cells are cut along the weight's breaks, and the parts are halved until they agree
with their halves.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import basix
import basix.ufl
import numpy as np
import ufl
from dolfinx import fem
from mpi4py import MPI

from bayes_fem.errors import ConvergenceError
from bayes_fem.fem.cutting import (
    SIMPLICES,
    Break,
    Mask,
    Simplices,
    cut,
    inner_rule,
    mapped,
    may_break,
)
from bayes_fem.fem.points import Indices
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import failing_together

# The error allowed in one part, and the most in all of them, as shares of the integral of |weight|.
_TOLERANCE, _LARGEST_ERROR = 1e-10, 0.01
# The halves that may be integrated after the first ones, by dimension.
_MOST_HALVES, _MOST_ROUNDS = {1: 400_000, 2: 400_000, 3: 800_000}, 40
_AT_ONCE = 10_000
# A part with less than this share of the weight is kept as a single atom.
_LIGHT = 1e-5


@dataclass(frozen=True)
class _Sums:
    """The result of a quadrature rule on some cells or simplices.

    Attributes:
        moments: For each, the integrals of the weight times the polynomials, of which 1 is first.
        masses: For each, the integral of |weight|.
        atoms: For each point with a weight, its place, its term of the integral and the weight.
        owners: The cell or simplex of each of those.
    """

    moments: Array
    masses: Array
    atoms: Array
    owners: Indices


class IntegratedWeight:
    """A weight on some of this rank's cells, integrated adaptively. Creating it is collective.

    Args:
        V: The space whose functions it will multiply.
        weight: Gives finite values at x of shape (3, count).
        breaks: Where it is not smooth. Without them a jump costs far more, and a plot that is
            smaller than a cell may be missed.
        least_parts: If positive, `atoms` are kept, from at least so many parts.

    Attributes:
        error: About the error of the integral of the weight times a smooth function of size 1.
        atoms: This rank's quadrature points. A row has x, y, z, the point's term of the integral,
            and the weight there.

    Raises:
        ConvergenceError: If the weight is too singular or too intricate to be integrated.
    """

    def __init__(
        self,
        V: fem.FunctionSpace,
        weight: Callable[[Array], Array],
        cells: Indices,
        breaks: list[Break],
        least_parts: int = 0,
    ) -> None:
        self._V, self._mesh, self._comm = V, V.mesh, V.mesh.comm
        self._weight, self._breaks, self._least_parts = weight, breaks, least_parts
        self._degree, self._shape = V.ufl_element().degree, V.mesh.basix_cell()
        count = V.mesh.topology.index_map(V.mesh.topology.dim).size_local
        self._moments = np.zeros((count, V.element.basix_element.dim))
        self._atoms, self._mass, self._largest = [np.zeros((0, 5))], 0.0, 0.0
        # The sum of the estimated errors, and that of their squares.
        self._errors = np.zeros(2)
        self._integrate_parts(self._integrate_cells(cells))
        signed, squares = self._comm.allreduce(self._errors)
        self.error = float(abs(signed) + math.sqrt(squares))
        self.atoms = np.vstack(self._atoms)
        if self.error > _LARGEST_ERROR * self._comm.allreduce(self._mass):
            raise ConvergenceError(
                f"the weight cannot be integrated to within {_LARGEST_ERROR:.0%}: it is too "
                "singular, or has far more detail than the mesh"
            )

    def form(self) -> ufl.Form:
        """The integral of the weight times the test function."""
        # The weight is replaced by its projection on the polynomials, which this rule integrates.
        degree, mesh = 2 * self._degree + 2, self._mesh
        element = basix.ufl.quadrature_element(self._shape, degree=degree)
        weight, points = fem.Function(fem.functionspace(mesh, element)), element.custom_quadrature()
        table = self._polynomials(points[0]) / points[1].sum()
        for cells in _chunks(np.arange(len(self._moments))):
            factors = mapped(mesh, cells, points[0][None])[1]
            dofs = weight.function_space.dofmap.list[cells]
            weight.x.array[dofs] = self._moments[cells] @ table.T / factors
        return weight * ufl.TestFunction(self._V) * ufl.dx(degree=degree)

    def _integrate_cells(self, cells: Indices) -> Indices:
        """Settle the cells on which two rules agree, and return the others."""
        rules = [inner_rule(self._shape, 2 * self._degree + more) for more in (2, 3 + self._degree)]
        found, gaps, is_broken = [], [], []
        with failing_together(self._comm):
            for some in _chunks(cells):
                coarse, fine = (self._sums(some, x[None], w[None]) for x, w in rules)
                found.append(fine)
                gaps.append(fine.moments - coarse.moments)
                is_broken.append(may_break(self._mesh, some, self._breaks))
        sums, gap, is_open = _joined(found), np.vstack(gaps), np.concatenate(is_broken)
        total = self._comm.allreduce(sums.masses[~is_open].sum())
        is_open |= np.abs(gap).max(axis=1) > _TOLERANCE * total
        is_open |= sums.masses * self._least_parts > total
        self._settle(cells, sums, ~is_open, gap[~is_open, 0])
        return cells[is_open]

    def _integrate_parts(self, cells: Indices) -> None:
        comm, mesh, dim = self._comm, self._mesh, self._mesh.topology.dim
        with failing_together(comm):
            # After these cuts a plot with straight sides has parts of its own, however small it is.
            parts = cut(mesh, Simplices.filling(mesh, cells), self._breaks, only_flat=True)[0]
            coarse = (first := self._cut_sums(parts, np.inf)[0]).moments
        total = comm.allreduce(self._mass + first.masses.sum())
        allowed, each = _MOST_HALVES[dim], 2**dim
        rounding = 1e-16 * comm.allreduce(np.abs(mesh.geometry.x).max(initial=0), op=MPI.MAX)
        for rounds_left in reversed(range(_MOST_ROUNDS)):
            if not comm.allreduce(len(parts)):
                return
            with failing_together(comm):
                halves = parts.halved()
                sums, doubts = self._cut_sums(halves, _LIGHT * total)
            total = comm.allreduce(self._mass + sums.masses.sum())
            gaps = sums.moments.reshape(len(parts), each, coarse.shape[1]).sum(axis=1) - coarse
            masses = sums.masses.reshape(-1, each)
            factors = mapped(mesh, halves.cells, halves.corners[:, :1])[1][:, 0]
            volumes = halves.sizes * factors / math.factorial(dim)
            # Rounding of the coordinates moves a break, which no halving can mend.
            noise = rounding * masses.sum(axis=1) / (volumes[::each] + 1e-300) ** (1 / dim)
            largest = comm.allreduce(self._largest, op=MPI.MAX)
            doubted = largest * (doubts * volumes).reshape(-1, each).sum(axis=1)
            errors = np.abs(gaps).max(axis=1) + doubted
            urgency = errors / (_TOLERANCE * total + noise + 1e-30 * errors + 1e-300)
            urgency[(masses * self._least_parts > total).any(axis=1)] += 2
            # A part in doubt may hide a plot whose weight has not been seen yet.
            urgency[doubts.reshape(-1, each).any(axis=1)] += 2
            if not rounds_left:
                # Only a pole lasts so long, and there the halves show little of the error.
                doubted += masses.sum(axis=1) * (urgency > 1)
            limit, room = 1.0, 0.7 * allowed if rounds_left else 0
            while (needed := each**2 * comm.allreduce(int((urgency > limit).sum()))) > room:
                limit *= 1.3
            allowed -= needed
            is_open = (urgency > limit).repeat(each)
            self._settle(halves.cells, sums, ~is_open, gaps[urgency <= limit, 0])
            self._errors[1] += np.square(doubted[urgency <= limit]).sum()
            parts, coarse = halves[is_open], sums.moments[is_open]

    def _settle(self, cells: Indices, sums: _Sums, is_settled: Mask, errors: Array) -> None:
        np.add.at(self._moments, cells[is_settled], sums.moments[is_settled])
        self._atoms.append(sums.atoms[is_settled[sums.owners]])
        self._mass += sums.masses[is_settled].sum()
        self._errors += errors.sum(), errors @ errors

    def _cut_sums(self, simplices: Simplices, light: float) -> tuple[_Sums, Array]:
        """The sums over each after cutting it, and its doubt. A `light` one gets a single atom."""
        dim = self._mesh.topology.dim
        # On a quadrilateral or hexahedron, the degree holds along each axis.
        degree = self._degree * (1 if self._mesh.ufl_cell().is_simplex else dim)
        points, weights = inner_rule(SIMPLICES[dim], max(degree + 2, self._degree + 4))
        found, doubts = [], []
        for some in _chunks(np.arange(len(simplices))):
            parts, doubt = cut(self._mesh, simplices[some], self._breaks)
            sums = self._sums(parts.cells, parts.at(points), np.outer(parts.sizes, weights))
            moments = np.zeros((len(some), sums.moments.shape[1]))
            np.add.at(moments, parts.origins, sums.moments)
            masses = np.bincount(parts.origins, sums.masses, len(some))
            atoms = _merged(sums.atoms, parts.origins[sums.owners], masses < light)
            found.append(_Sums(moments, masses, *atoms))
            doubts.append(doubt)
        return _joined(found), np.concatenate(doubts)

    def _sums(self, cells: Indices, reference: Array, weights: Array) -> _Sums:
        """Apply a rule in each of the cells. Its arrays have a row for each, or one for all."""
        places, factors = mapped(self._mesh, cells, reference)
        values = np.zeros(factors.shape)
        if len(cells):
            values = self._weight(places.reshape(-1, 3).T).reshape(factors.shape)
        self._largest = max(self._largest, np.abs(values).max(initial=0))
        terms = values * factors * weights
        moments, used = np.zeros((len(cells), self._moments.shape[1])), terms.any(axis=1)
        if len(reference) == 1:
            moments = terms @ self._polynomials(reference[0])
        elif used.any():
            moments[used] = (terms[used, None] @ self._polynomials(reference[used]))[:, 0]
        kept = np.nonzero(terms if self._least_parts else terms[:0])
        atoms = np.column_stack([places[kept], terms[kept], values[kept]])
        return _Sums(moments, np.abs(terms).sum(axis=1), atoms, kept[0])

    def _polynomials(self, reference: Array) -> Array:
        """Orthogonal polynomials with a mean square of 1, along a last axis in place of x."""
        flat = np.ascontiguousarray(reference.reshape(-1, reference.shape[-1]))
        kind = basix.PolynomialType.legendre
        table = basix.tabulate_polynomials(kind, self._shape, self._degree, flat)
        return (table.T / table[0, 0]).reshape(*reference.shape[:-1], -1)


def _merged(atoms: Array, owners: Indices, is_light: Mask) -> tuple[Array, Indices]:
    """Atoms and their owners, with those of one sign in each light owner joined at their centre."""
    few = is_light[owners]
    keys, groups = np.unique(2 * owners[few] + (atoms[few, 3] < 0), return_inverse=True)
    terms = np.bincount(groups, atoms[few, 3])
    shares = atoms[few, 3] / terms[groups]
    joined = np.column_stack([np.bincount(groups, shares * column) for column in atoms[few].T])
    joined[:, 3] = terms
    return np.vstack([atoms[~few], joined]), np.append(owners[~few], keys // 2)


def _chunks(indices: Indices) -> Iterator[Indices]:
    """At least one, which may be empty."""
    yield from np.array_split(indices, 1 + len(indices) // _AT_ONCE)


def _joined(parts: list[_Sums]) -> _Sums:
    starts = np.cumsum([0, *(len(each.masses) for each in parts)])
    return _Sums(
        np.vstack([each.moments for each in parts]),
        np.concatenate([each.masses for each in parts]),
        np.vstack([each.atoms for each in parts]),
        np.concatenate([each.owners + start for each, start in zip(parts, starts, strict=False)]),
    )
