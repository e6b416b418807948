"""One algebraic multigrid hierarchy that serves K + Q + σM for every shift σ and reaction Q.

BoomerAMG chooses the interpolation once, from K. A new shift then costs one sum of matrices on
each level, where a set-up of its own would cost as much as ten cycles.
"""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from mpi4py import MPI
from petsc4py import PETSc
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from bayes_fem.linalg import coarsening
from bayes_fem.linalg.matrix import Array, Matrix, borrowing_vector
from bayes_fem.stopwatch import Stopwatch

_SHARE_PATTERN = 2
_SOR = PETSc.Mat.SORType
_SAME_PATTERN = PETSc.Mat.Structure.SAME_NONZERO_PATTERN


class Multigrid:
    """The multigrid hierarchy of a stiffness matrix K and a mass matrix M. All is collective.

    Level 0 is the finest. The others are built on first use. K, M and every reaction matrix must
    share one sparsity pattern.

    Args:
        dimension: That of the domain.
        setup_time: Counts the time that building the levels takes.
        like: The hierarchy of a similar matrix on the same nodes, whose interpolations will do.

    Attributes:
        root_volumes: Weights that make a vector's Euclidean norm about its L² norm.
    """

    def __init__(
        self,
        stiffness: Matrix,
        mass: Matrix,
        dimension: int,
        setup_time: Stopwatch,
        like: "Multigrid | None" = None,
    ) -> None:
        self._setup_time, self._like = setup_time, like
        self.stiffness, self.mass, self.dimension = stiffness, mass, dimension
        self.comm = mass.comm
        self.root_volumes = np.sqrt(mass.diagonal)
        self._projections: WeakKeyDictionary[Matrix, list[Matrix]] = WeakKeyDictionary()
        self._dense: WeakKeyDictionary[Matrix, Array] = WeakKeyDictionary()
        self._cycles: dict[int, _Cycle] = {}

    @cached_property
    def interpolations(self) -> list[Matrix]:
        """The interpolation matrices. Entry l carries vectors from level l + 1 to level l."""
        if self._like is not None:
            return self._like.interpolations
        with self._setup_time.running():
            return coarsening.interpolations(self.stiffness, self.dimension)

    @cached_property
    def sizes(self) -> list[int]:
        """The number of nodes on each level, on all ranks together."""
        return [self.mass.size, *(step.petsc.size[1] for step in self.interpolations)]

    @cached_property
    def resolutions(self) -> list[tuple[float, float]]:
        """`resolution_of` for each level."""
        return [self.resolution_of(level) for level in range(len(self.sizes))]

    def resolution_of(self, level: int) -> tuple[float, float]:
        """The harmonic mean and the largest of K_ii / M_ii on a level.

        These are about 1 / h², the largest eigenvalue that the level resolves. Asking for level 0
        does not build the other levels.
        """
        volumes = self.projected(self.mass, level).diagonal
        ratios = self.projected(self.stiffness, level).diagonal / volumes
        sums = self.comm.allreduce(np.array([volumes.sum(), (volumes / ratios).sum()]))
        largest = self.comm.allreduce(ratios.max(initial=0), op=MPI.MAX)
        return float(sums[0] / sums[1]), float(largest)

    def projected(self, matrix: Matrix, level: int) -> Matrix:
        """The Galerkin projection of a matrix on a level. It is kept while the matrix lives."""
        if level == 0:
            return matrix
        if len(self._projections.get(matrix, ())) < level:
            # K and M are always needed together, and the second product reuses the first's pattern.
            pair = self.stiffness, self.mass
            matrices = pair if matrix in pair else (matrix,)
            finer = [self.projected(each, level - 1).petsc for each in matrices]
            step, product = self.interpolations[level - 1].petsc, None
            with self._setup_time.running():
                for each, fine in zip(matrices, finer, strict=True):
                    product = fine.ptap(step, product)
                    self._projections.setdefault(each, []).append(Matrix(product.copy(), self.comm))
                assert product is not None
                product.destroy()
        return self._projections[matrix][level - 1]

    def gathered(self, matrix: Matrix, level: int) -> sparse.csr_array:
        """All rows of the `projected` matrix, on every rank."""
        return sparse.vstack(self.comm.allgather(self.projected(matrix, level).rows()), "csr")

    def restrict_to_all(self, duals: Array, level: int) -> Array:
        """`restrict`, but every rank gets all entries."""
        return np.concatenate(self.comm.allgather(self.restrict(duals, level)), axis=-1)

    def prolong_from_all(self, vectors: Array, level: int) -> Array:
        """`prolong`, for vectors of which every rank has all entries."""
        start, stop = self.projected(self.mass, level).petsc.getOwnershipRange()
        return self.prolong(np.ascontiguousarray(vectors[..., start:stop]), level)

    def restrict(self, duals: Array, level: int) -> Array:
        """Carry a block of dual vectors from level 0 to a coarser level."""
        for step in self.interpolations[:level]:
            duals = step.transposed_times(duals)
        return duals

    def prolong(self, vectors: Array, level: int) -> Array:
        """Carry a block of vectors from a coarser level to level 0."""
        for step in reversed(self.interpolations[:level]):
            vectors = step @ vectors
        return vectors

    def cycle(self, shift: float, reaction: Matrix | None, slot: int = 0) -> "_Cycle":
        """A V-cycle: an approximate inverse of K + reaction + shift M, for one dual vector a call.

        It is valid until another is asked for in the same slot. The slot's matrices are reused, so
        that memory does not grow with the number of shifts.
        """
        if slot not in self._cycles:
            masses = [self.projected(self.mass, level) for level in range(len(self.sizes))]
            self._cycles[slot] = _Cycle(masses, self.interpolations)
        cycle = self._cycles[slot]
        if cycle.formed_for != (shift, reaction):
            self._form(cycle, shift, reaction)
        return cycle

    def _form(self, cycle: "_Cycle", shift: float, reaction: Matrix | None) -> None:
        added = [(shift, self.mass)] + ([] if reaction is None else [(1.0, reaction)])
        cycle.formed_for, cycle.coarsest_factor = (shift, reaction), None
        cycle.mass_dominates = shift > self.resolutions[0][0] / 10
        for level, total in enumerate(cycle.matrices):
            cycle.depth = level
            self.projected(self.stiffness, level).petsc.copy(total.petsc, _SAME_PATTERN)
            for weight, matrix in added:
                total.add(weight, self.projected(matrix, level))
            # Where the mass term dominates, smoothing alone is a good solver.
            if shift > self.resolutions[level][1]:
                return
        if self.sizes[-1] <= 4 * coarsening.COARSEST_SIZE:
            terms = [(1.0, self.stiffness), *added]
            dense = sum(weight * self._coarsest(matrix) for weight, matrix in terms)
            cycle.coarsest_factor = cho_factor(dense, check_finite=False)

    def _coarsest(self, matrix: Matrix) -> Array:
        if matrix not in self._dense:
            self._dense[matrix] = self.gathered(matrix, len(self.interpolations)).toarray()
        return self._dense[matrix]


class _Cycle:
    """A symmetric V-cycle with Gauss–Seidel smoothing."""

    def __init__(self, patterns: list[Matrix], interpolations: list[Matrix]) -> None:
        self.matrices = [
            Matrix(each.petsc.duplicate(_SHARE_PATTERN), each.comm) for each in patterns
        ]
        self.formed_for: tuple[float, Matrix | None] | None = None
        self.depth = 0
        self.mass_dominates = False
        """Whether the mass term dominates parts of the mesh, where smoothing does all the work."""
        self.coarsest_factor: tuple[Array, bool] | None = None
        self._interpolations = interpolations
        self._work = [
            [borrowing_vector(each.petsc.sizes[0], each.comm) for _ in range(3)]
            for each in patterns
        ]

    def __call__(self, rhs: Array, is_light: bool = False) -> Array:
        """Apply it to a dual vector. A light cycle sweeps all levels one way, which pays in CG."""
        rhs, solution = np.require(rhs, requirements=["C", "W"]), np.empty(rhs.shape)
        b, x, _ = self._work[0]
        b.placeArray(rhs)
        x.placeArray(solution)
        self._visit(0, is_light)
        b.resetArray()
        x.resetArray()
        return solution

    def _visit(self, level: int, is_light: bool) -> None:
        matrix, (b, x, residual) = self.matrices[level].petsc, self._work[level]
        if level == self.depth and self.coarsest_factor is not None:
            whole = np.concatenate(self.matrices[level].comm.allgather(b.array_r))
            solution = cho_solve(self.coarsest_factor, whole, check_finite=False)
            x.array_w[:] = solution[slice(*x.getOwnershipRange())]
            return
        if level == self.depth:
            sweeps = 2 if level == 0 else 1
            matrix.SOR(
                b, x, sortype=_SOR.LOCAL_SYMMETRIC_SWEEP | _SOR.ZERO_INITIAL_GUESS, its=sweeps
            )
            return
        # Coarse levels are cheap, and sweeping them both ways makes up for aggressive coarsening.
        one_way = (level == 0 or is_light) and not self.mass_dominates
        down = _SOR.LOCAL_FORWARD_SWEEP if one_way else _SOR.LOCAL_SYMMETRIC_SWEEP
        up = _SOR.LOCAL_BACKWARD_SWEEP if one_way else _SOR.LOCAL_SYMMETRIC_SWEEP
        matrix.SOR(b, x, sortype=down | _SOR.ZERO_INITIAL_GUESS)
        matrix.mult(x, residual)
        residual.aypx(-1, b)
        step, (coarse_b, coarse_x, _) = self._interpolations[level].petsc, self._work[level + 1]
        step.multTranspose(residual, coarse_b)
        self._visit(level + 1, is_light)
        step.multAdd(coarse_x, x, x)
        matrix.SOR(b, x, sortype=up)
