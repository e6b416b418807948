"""The Matérn prior, as the solution of (κ² − ∇·H∇)^(α/2) u = white noise."""

import math
from functools import cache
from typing import Literal

import numpy as np
import ufl
from dolfinx import fem
from numpy.typing import ArrayLike
from scipy.special import hyp2f1

from bayes_fem.errors import InputError, positive
from bayes_fem.fem.boundary_conditions import Dirichlet, Neumann, Robin, Wall
from bayes_fem.fem.coefficients import positive_definite
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.forms import along_mesh
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.fem.mesh_free_prior import MeshFreeMatern
from bayes_fem.fem.space import Space
from bayes_fem.posterior.gaussian import Gaussian, Prior

type Boundary = Literal["robin", "neumann", "dirichlet"] | Wall
type Boundaries = Boundary | dict[int | str, Boundary]


def matern(
    space: Space | MeshFreeSpace,
    *,
    range: float,
    sd: float = 1.0,
    smoothness: float = 1.0,
    boundary: Boundaries = "robin",
    anisotropy: ArrayLike | None = None,
    mean: FieldLike | None = None,
) -> Prior:
    """A Gaussian field with this standard deviation, away from the walls.

    Args:
        range: √(8ν)/κ, the distance at which the correlation has fallen to about 0.13.
        smoothness: ν > 0. The solvers are quickest if α = ν + d/2 is whole.
        boundary: "robin" keeps the variance near sd² up to a wall, "neumann" doubles it there,
            and "dirichlet" pins it to zero. A mapping gives these by facet tag, and for "others".
        anisotropy: A symmetric matrix H. Along an eigenvector, the range is multiplied by the
            root of the eigenvalue.
        mean: A field; zero by default.
    """
    nu, d = positive(smoothness, "the smoothness"), space.dimension
    kappa, alpha = math.sqrt(8 * nu) / positive(range, "the range"), nu + d / 2
    H = np.eye(d) if anisotropy is None else positive_definite(anisotropy, d, "the anisotropy")
    if isinstance(space, MeshFreeSpace):
        if boundary != "robin":
            raise InputError("a MeshFreeSpace has no walls: use a Space to give the prior any")
        return MeshFreeMatern(space, H / kappa**2, nu, positive(sd, "sd") ** 2, mean)
    # Dividing the operator by κ² keeps every power of it near 1, in any units.
    diffusivity = H / kappa**2
    normal = along_mesh(ufl.FacetNormal(space.mesh), space.mesh)
    across = ufl.sqrt(ufl.dot(normal, fem.Constant(space.mesh, diffusivity) * normal))
    named: dict[object, Wall] = {
        "robin": Robin(fem.Constant(space.mesh, _variance_keeping_coefficient(nu)) * across),
        "neumann": Neumann(),
        "dirichlet": Dirichlet(),
    }
    walls: dict[int | str, Wall] = {"others": named["robin"]}
    for tag, wall in (boundary if isinstance(boundary, dict) else {"others": boundary}).items():
        if isinstance(wall, str) and wall not in named:
            raise InputError(f"the boundary must be one of {list(named)}, not {wall!r}")
        walls[tag] = named[wall] if isinstance(wall, str) else wall
    A0 = space.laplacian(walls=walls, diffusivity=diffusivity, reaction=1.0)
    volume = (4 * math.pi) ** (d / 2) * math.sqrt(np.linalg.det(diffusivity))
    scale = positive(sd, "sd") ** 2 * volume * math.exp(math.lgamma(alpha) - math.lgamma(nu))
    shortest = range * math.sqrt(np.linalg.eigvalsh(H)[0])
    return Gaussian(scale * A0**-alpha, mean, range=shortest)


@cache
def _variance_keeping_coefficient(nu: float) -> float:
    """The β/κ with which the variance on a flat wall equals that far from it.

    There a wave with the normal wavenumber κk counts 2k² / (k² + β²/κ²) times, and these waves
    have the spectrum (1 + k²)^(−ν − 1/2). The ratio of the two integrals is hypergeometric.
    """
    # Every command would pay for this import at the top.
    from scipy.optimize import brentq

    def excess(beta: float) -> float:
        return hyp2f1(1, nu, nu + 1.5, 1 - beta**2) / (nu + 0.5) - 1

    return brentq(excess, 1e-3, 1e6)
