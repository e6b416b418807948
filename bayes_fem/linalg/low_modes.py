"""The low modes of A0, approximated by the eigenvectors of a coarse multigrid level."""

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.multigrid import Multigrid

# Of a larger coarse level only the lower half of the modes is kept: the others are far from true.
_ALWAYS_KEPT = 320


def modes_kept(grid: Multigrid, level: int) -> int:
    """The number of `LowModes` on a level. Those of the mesh itself are exact, and all kept."""
    nodes = grid.sizes[level]
    return min(nodes, max(nodes // 2, _ALWAYS_KEPT)) if level else nodes


class LowModes:
    """The low eigenpairs of M⁻¹K on one level, of which every rank has a copy. All is collective.

    Args:
        grid: The hierarchy of K and M.
        torsion: The solution of K w = M 1 on the mesh, to about a tenth.

    Attributes:
        eigenvalues: In rising order. Rounding may spoil the least, if the contrast is extreme.
    """

    def __init__(self, grid: Multigrid, level: int, torsion: Array) -> None:
        self._grid, self._level = grid, level
        stiffness, mass = (
            grid.gathered(each, level).toarray() for each in (grid.stiffness, grid.mass)
        )
        eigenvalues, vectors = linalg.eigh(stiffness, mass, check_finite=False)
        count = modes_kept(grid, level)
        eigenvalues, self._vectors = np.abs(eigenvalues[:count]), vectors[:, :count].copy()
        # Algebraic interpolation adds ripples to smooth functions, which raise all low eigenvalues
        # by about the same factor. The energy of one smooth solution shows that factor.
        load = grid.mass.row_sums()
        energy = grid.comm.allreduce(torsion @ (2 * load - grid.stiffness.times(torsion, 1e-3)))
        coarse_energy = self.amplitudes(load) ** 2 @ (1 / eigenvalues)
        self.eigenvalues = eigenvalues * np.clip(coarse_energy / energy, 0.5, 1)

    def amplitudes(self, duals: Array) -> Array:
        """The amplitudes of the modes, of shape (..., modes), in dual vectors (..., nodes)."""
        return self._grid.restrict_to_all(duals, self._level) @ self._vectors

    def vectors(self, amplitudes: Array) -> Array:
        """The vectors, of shape (..., nodes), that have these amplitudes (..., modes)."""
        return self._grid.prolong_from_all(amplitudes @ self._vectors.T, self._level)

    def matrix(self, matrix: Matrix) -> Array:
        """A matrix on the mesh, in the basis of the modes."""
        return self._vectors.T @ (self._grid.gathered(matrix, self._level) @ self._vectors)
