"""The anisotropy of a Matérn field on a curve or surface.

The matrix H measures lengths in space, and the field on the mesh has the ranges that a field in
space would have along it. So they agree with those of the mesh-free process.
"""

import numpy as np
import ufl
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from bayes_fem.fem import manifolds
from bayes_fem.fem.coefficients import Expression, positive_definite
from bayes_fem.linalg.matrix import Array


def anisotropy_size(mesh: Mesh) -> int:
    """The number of rows of a user's anisotropy. Collective."""
    return 2 if manifolds.globe_of(mesh) else manifolds.axis_count(mesh)


def anisotropy_in_space(mesh: Mesh, anisotropy: ArrayLike | None) -> Array:
    """A user's anisotropy, checked, with a row for each axis of the mesh. Collective.

    On the globe it acts east and north at the middle. The third axis is stretched like the first,
    so that a diagonal matrix treats all longitudes of the whole globe alike.
    """
    size = anisotropy_size(mesh)
    H = (
        np.eye(size)
        if anisotropy is None
        else positive_definite(anisotropy, size, "the anisotropy")
    )
    return block_diag(H, H[0, 0]) if manifolds.globe_of(mesh) else H


def restricted(mesh: Mesh, squares: Array) -> Expression:
    """A matrix of squared lengths in space, as the diffusivity along the mesh. Collective."""
    if not _varies(mesh, squares):
        return fem.Constant(mesh, squares)
    frame = manifolds.tangents(mesh)
    return frame * ufl.inv(_metric(mesh, squares)) * frame.T


def evening_factor(mesh: Mesh, squares: Array, alpha: float) -> tuple[Expression | float, float]:
    """The factor on A0 that gives A0^−α one variance everywhere, however the cells are turned.

    Returns:
        That factor, and the determinant of the diffusivity for which it is 1.
    """
    typical = float(np.linalg.det(squares)) ** (mesh.topology.dim / len(squares))
    if not _varies(mesh, squares):
        return 1.0, typical
    ratio = fem.Constant(mesh, typical) * ufl.det(_metric(mesh, squares))
    return ufl.exp(fem.Constant(mesh, 0.5 / alpha) * ufl.ln(ratio)), typical


def _varies(mesh: Mesh, squares: Array) -> bool:
    is_isotropic = np.array_equal(squares, squares[0, 0] * np.eye(len(squares)))
    return manifolds.is_embedded(mesh) and not is_isotropic


def _metric(mesh: Mesh, squares: Array) -> Expression:
    return manifolds.tangential(fem.Constant(mesh, np.linalg.inv(squares)), mesh)
