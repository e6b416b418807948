"""The Matérn prior, as the solution of (κ² − ∇·H∇)^(α/2) u = white noise."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError, positive
from bayes_fem.fem.boundary_conditions import Dirichlet, Neumann, Robin, Wall, entries_of_facets
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.matern_surfaces import anisotropy_in_space, evening_factor, restricted
from bayes_fem.fem.matern_walls import WallCoefficients, across, stationary_walls
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.fem.mesh_free_prior import MeshFreeMatern
from bayes_fem.fem.space import Space
from bayes_fem.model.briefs import keywords
from bayes_fem.posterior.gaussian import Gaussian, Prior

type Boundary = Literal["robin", "neumann", "dirichlet"] | Wall
type Boundaries = Boundary | dict[int | str, Boundary]

_FIXED: dict[object, Wall] = {"neumann": Neumann(), "dirichlet": Dirichlet()}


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
    """A Gaussian field with this range and standard deviation. Collective.

    Args:
        range: √(8ν)/κ, the distance at which the correlation has fallen to about 0.13.
        smoothness: ν > 0. The solvers are quickest if α = ν + d/2 is whole.
        boundary: "robin" keeps the sd and the range nearly as given up to a wall, also in a narrow
            channel or a domain that is smaller than the range. "neumann" doubles the variance at a
            wall, and "dirichlet" pins it to zero. A mapping gives these by facet tag, and for
            "others".
        anisotropy: A symmetric matrix H. Along an eigenvector, the range is multiplied by the
            root of the eigenvalue. On a curve or surface it has a row for each axis of space, and
            on the globe one for east and one for north.
        mean: A field; zero by default.
    """
    nu, d = positive(smoothness, "the smoothness"), space.dimension
    kappa, alpha = math.sqrt(8 * nu) / positive(range, "the range"), nu + d / 2
    H = anisotropy_in_space(space.mesh, anisotropy)
    given = keywords(range=range, sd=sd, smoothness=smoothness, anisotropy=anisotropy, mean=mean)
    stated = f"matern({given}{'' if boundary == 'robin' else f', boundary={boundary!r}'})"
    if isinstance(space, MeshFreeSpace):
        if boundary != "robin":
            raise InputError("a MeshFreeSpace has no walls: use a Space to give the prior any")
        prior = MeshFreeMatern(space, H / kappa**2, nu, positive(sd, "sd") ** 2, mean)
        prior.stated = stated
        return prior
    # Dividing the operator by κ² keeps every power of it near 1, in any units.
    diffusivity = H / kappa**2
    by_tag = _by_tag(boundary)
    facets, entries = entries_of_facets(space.coefficients, by_tag, warn=False)
    facets = facets[np.array([wall == "robin" for wall in by_tag.values()])[entries]]
    local = WallCoefficients()
    if space.comm.allreduce(len(facets)):
        local = stationary_walls(space.component, facets, nu, range**2 * H)
    factor, determinant = evening_factor(space.mesh, diffusivity, alpha)
    named = {**_FIXED, "robin": Robin(factor * local.robin * across(space, diffusivity))}
    A0 = space.laplacian(
        walls={tag: named[wall] if isinstance(wall, str) else wall for tag, wall in by_tag.items()},
        diffusivity=factor * local.diffusivity * restricted(space.mesh, diffusivity),
        reaction=factor * local.reaction,
    )
    volume = (4 * math.pi) ** (d / 2) * math.sqrt(determinant)
    scale = positive(sd, "sd") ** 2 * volume * math.exp(math.lgamma(alpha) - math.lgamma(nu))
    shortest = range * math.sqrt(np.linalg.eigvalsh(H)[0])
    return Gaussian(scale * A0**-alpha, mean, range=shortest, blend=local.thin_share, stated=stated)


def _by_tag(boundary: Boundaries) -> dict[int | str, Boundary]:
    by_tag: dict[int | str, Boundary] = (
        boundary if isinstance(boundary, dict) else {"others": boundary}
    )
    for wall in by_tag.values():
        if isinstance(wall, str) and wall not in (names := ["robin", *_FIXED]):
            raise InputError(f"the boundary must be one of {names}, not {wall!r}")
    return {"others": "robin", **by_tag}
