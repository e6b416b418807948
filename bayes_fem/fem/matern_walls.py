"""Walls that leave a Matérn field as nearly stationary as an operator of second order allows.

With lengths in units of 1/κ, the operator is A0 = m − ∇·a∇ with the Robin coefficient β. Far from
all walls m = a = 1.

In a *wide* domain only β varies. It keeps the variance on a flat wall, and grows toward a corner.

Where k directions are *thin*, with a cross-section of measure S, a field without flux through the
walls is a Matérn field in d − k dimensions with the smoothness ν + k/2. The ratio m/a sets its
range, and its variance is right if m^α is a known number over S. The density of the walls gives
1/S for a channel or plate (k = 1), and the densities of their two curvatures give it for k = 2 and
k = 3. All three are averaged by diffusion within the domain, so they never reach across land.

These limits are exact. The `_Blending` between them was fitted by least squares to the covariance
of the stationary field on intervals, boxes, channels, rods, plates and lakes with inlets.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import ufl
from dolfinx import fem, mesh
from numpy.typing import NDArray
from scipy.special import hyp2f1, kv

from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.boundary_conditions import Neumann
from bayes_fem.fem.coefficients import Expression
from bayes_fem.fem.forms import along_mesh, rectangular_matrix
from bayes_fem.fem.manifolds import is_embedded
from bayes_fem.fem.matern_surfaces import restricted
from bayes_fem.fem.space import Space
from bayes_fem.fem.wall_surface import WallSurface
from bayes_fem.linalg.matrix import Array, Matrix
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.operators import Operator

# Lengths are in ranges. Along the walls, curvature is averaged over these for β and for m.
_CORNER_LENGTH, _CURVATURE_LENGTH = 0.7, 0.07
# The densities are averaged over the first. For a it shrinks with a domain below the second.
_AVERAGING_LENGTH, _SMALL_DOMAIN = 0.09, 0.15
# A hole with a smaller radius hardly disturbs the field, however much wall it has.
_SMALL_HOLE = 0.08
# Walls that face each other across less than the first are thin, and past the second wide. Walls
# that meet count alike, at angles of 60° and 84°.
_THIN_GAP, _WIDE_GAP = 0.72, 0.95
# What the densities of the area and of the two curvatures come to, times S, for k = 1, 2 and 3.
_TOTALS = np.array([2, 2 * math.pi, 4 * math.pi])
# A thin domain makes the field smoother. Its correlation equals the true one at this value, which
# favours the short distances that kriging depends on.
_MATCHED = 0.6
_AVERAGING = SolverOptions(rtol=1e-5, needed=1e-3, solves=3)


class _Blending:
    """The fitted numbers, for one smoothness in one dimension.

    Attributes:
        flat_robin: β on a flat wall of a wide domain. It centres the sd near that wall on 1.
        corner_slope, corner_limit: How quickly and how far that grows with the curvature.
        sharpness: The p of the p-norm that joins the limits of m^α.
        concavity: How much a negative curvature, as at a junction, lowers m.
        robin_share, robin_decay: The share of m − 1 that moves into β, and the power of the
            thinness with which it falls.
        half_radius: The radius below which the size of a domain limits a more than the range does.
        compact: The densities of a domain with the radius 1 that is not thin for its size.
    """

    def __init__(self, nu: float, dimension: int) -> None:
        # This is about ν between 1/2 and 2, where the numbers were fitted, and levels off beyond.
        level = math.exp(math.log(nu) / (1 + math.log(nu) ** 8) ** (1 / 8))
        alpha = nu + dimension / 2
        self.flat_robin = variance_keeping_coefficient(nu) * (2 * level) ** 0.11
        self.corner_slope, self.corner_limit = 0.2 / level, 0.75 * level**-0.6
        # With α = 1 the plain sum and a Robin wall are exact.
        self.sharpness = 1 + 2 * (1.37 * level**0.08 - 1) * (1 - 1 / alpha)
        self.robin_share = min(1.0, alpha ** (-1.8 * level**0.56))
        self.robin_decay, self.concavity = 0.083 * level**0.14, 0.72 * level**-0.16
        self.half_radius = 0.3 * level**0.52
        self.compact = np.array([0.85 * level**0.6 * (dimension - 1) ** 0.7, 1.5])

    def wide_robin(self, curvature: Array) -> Array:
        """β in a wide domain. It grows toward a convex corner, and falls at a concave one."""
        change = self.corner_slope * abs(curvature)
        convex = 1 + change / (1 + change / self.corner_limit)
        return self.flat_robin * np.where(curvature > 0, convex, 1 / (1 + change))


@dataclass(frozen=True)
class WallCoefficients:
    """The m, a and β of A0, as numbers or UFL expressions, and the share of the thin rule."""

    robin: Expression | float = 0.0
    reaction: Expression | float = 1.0
    diffusivity: Expression | float = 1.0
    thin_share: float = 0.0


def stationary_walls(
    space: Space, facets: NDArray[np.int32], nu: float, squared_ranges: Array
) -> WallCoefficients:
    """The coefficients with which some walls disturb a Matérn field least. Collective.

    Args:
        facets: The owned facets of those walls; some rank must have one. Other walls count as
            mirrors.
        squared_ranges: The matrix whose eigenvalues are the squared ranges along its eigenvectors.
    """
    space.geometry.require_unmoved()
    walls, every = _Walls(space, facets, nu, squared_ranges), boundary_facets(space.mesh)
    surface, blending = walls.surface, walls.blending
    whole = walls.surface_of(every) if space.comm.allreduce(len(every) - len(facets)) else surface
    curvature = surface.curvatures(_CORNER_LENGTH, count=1).sum(axis=0)
    robin = walls.function(blending.wide_robin(curvature))

    gap = surface.least_gap(whole, 1 - _weight_of_holes(curvature), (_THIN_GAP, _WIDE_GAP))
    if space.dimension > 1:
        # No two faces of a tetrahedron are near to parallel, however small it is.
        gap = min(gap, 2 * whole.radii.max())
    elif is_embedded(space.mesh):
        # The ends of a bent curve need not face each other, so the mean length of a piece counts.
        length = 2 * space.volume / len(whole.points)
        gap = min(gap, length / math.sqrt(np.linalg.eigvalsh(squared_ranges)[-1]))
    step = np.clip((_WIDE_GAP - gap) / (_WIDE_GAP - _THIN_GAP), 0, 1)
    if not (share := space.comm.bcast(step**2 * (3 - 2 * step))):
        return WallCoefficients(robin)

    m, a, beta = walls.thin_coefficients()
    # Interpolated by a high degree, the logarithms still give positive coefficients.
    m, a = (ufl.exp(space.function(np.log(each))) for each in (1 + share * (m - 1), a**share))
    robin.x.array[:] *= 1 - share
    return WallCoefficients(robin + fem.Constant(space.mesh, share) * beta, m, a, share)


def across(space: Space, tensor: Array) -> Expression:
    """√(n·tensor n) on the boundary: the length that a tensor of squared lengths gives along n."""
    normal = along_mesh(ufl.FacetNormal(space.mesh), space.mesh)
    return ufl.sqrt(ufl.dot(normal, restricted(space.mesh, tensor) * normal))


class _Walls:
    """The walls of `stationary_walls`, in coordinates that make the range 1 in all directions."""

    def __init__(
        self, space: Space, facets: NDArray[np.int32], nu: float, squared_ranges: Array
    ) -> None:
        self._space, self._facets, self._nu, self._squares = space, facets, nu, squared_ranges
        self._linear = space.V if space.degree == 1 else fem.functionspace(space.mesh, ("P", 1))
        self.surface, self.blending = self.surface_of(facets), _Blending(nu, space.dimension)

    def surface_of(self, facets: NDArray[np.int32]) -> WallSurface:
        """That of any boundary facets, in the same coordinates."""
        squares, axes = np.linalg.eigh(self._squares)
        return WallSurface.of(self._linear, facets, axes / np.sqrt(squares) @ axes.T)

    def function(self, values: Array) -> fem.Function:
        """The Function of degree 1 with these values at the vertices of the surface."""
        function, owned = fem.Function(self._linear), self._at_owned_vertices(values)
        function.x.array[: len(owned)] = owned
        function.x.scatter_forward()
        return function

    def thin_coefficients(self) -> tuple[Array, Array, Expression]:
        """m and a at the owned nodes of the space, and β."""
        fitted, nu, d = self.blending, self._nu, self._space.dimension
        alpha, thin = nu + d / 2, np.arange(1, d + 1)
        ratios = np.array([_squared_ratio_of_ranges(nu, nu + k / 2) for k in thin])
        gammas = np.exp([math.lgamma(nu + k / 2) - math.lgamma(nu) for k in thin])
        # These turn 1/S, in ranges, into the m^α of a thin domain.
        limits = ratios ** ((d - thin) / 2) * (math.pi / (2 * nu)) ** (thin / 2) * gammas

        curvatures = self.surface.curvatures(_CURVATURE_LENGTH, count=d - 1)
        weights = _weight_of_holes(curvatures[:1].sum(axis=0))
        sources = np.vstack([weights, weights * curvatures]) / _TOTALS[:d, None]
        densities = self._averaged(sources, 1.0)
        terms = limits[:, None] * densities
        thinness = np.maximum(terms[0], 0)

        power = _norm_with_one(terms, fitted.sharpness)
        concave = fitted.concavity * np.maximum(-terms[1:], 0).sum(axis=0)
        m = (1 + (power - 1) / (1 + concave / power)) ** (1 / alpha)
        share = fitted.robin_share / (1 + thinness / 10) ** fitted.robin_decay
        moved = share * (m - 1)
        # On a wall the density is well above 1, unless the mesh is too coarse to give it.
        beta = self._space.function(moved * math.sqrt(8 * nu) / np.maximum(2 * densities[0], 1))

        terms = (limits / ratios**alpha)[:-1, None] * self._long_densities(sources[:-1])
        a = _norm_with_one(terms, 3) ** (1 / alpha)
        return m - moved, a, self.function(weights) * ufl.max_value(beta, 0)

    def _long_densities(self, sources: Array) -> Array:
        """The densities for k < d, as far as they come from shapes that are long and thin.

        Only there must a grow. A compact domain keeps a = 1 however small it is, and so keeps the
        true roughness of the field.
        """
        if not len(sources):
            return np.zeros((0, len(self._space.embedding.free)))
        fitted, radii, thin = self.blending, self.surface.radii, np.arange(len(sources)) + 1
        radius, offsets = radii.max(), fitted.compact[: len(thin)]
        weights = (radii / np.hypot(radii, fitted.half_radius)) ** thin[:, None]
        densities = self._averaged(weights * sources, radius / math.hypot(radius, _SMALL_DOMAIN))
        return densities - (offsets / np.hypot(radius, fitted.half_radius) ** thin)[:, None]

    def _averaged(self, sources: Array, shrinking: float) -> Array:
        """Amounts for each unit of wall, spread by diffusion into amounts for each unit of volume.

        They spread over the averaging length times `shrinking`, which is at most 1.
        """
        duals = self._wall_mass @ self._at_owned_vertices(sources)
        shift = (_AVERAGING_LENGTH * shrinking) ** -2
        operator = self._diffusion + (shift - _AVERAGING_LENGTH**-2)
        return shift * operator.inverse(_AVERAGING).apply(duals)

    def _at_owned_vertices(self, values: Array) -> Array:
        """Vectors of the space of degree 1, from values on the surface; zero elsewhere."""
        numbers, (first, last) = self.surface.numbers, self._linear.dofmap.index_map.local_range
        is_owned = (first <= numbers) & (numbers < last)
        vectors = np.zeros((*values.shape[:-1], last - first))
        vectors[..., numbers[is_owned] - first] = values[..., is_owned]
        return vectors

    @cached_property
    def _wall_mass(self) -> Matrix:
        """The integral over the walls, from the space of degree 1 to dual vectors of the space."""
        space, u, v = self._space, ufl.TrialFunction(self._linear), ufl.TestFunction(self._space.V)
        tags = mesh.meshtags(space.mesh, space.dimension - 1, self._facets, 1)
        ds = ufl.ds(1, domain=space.mesh, subdomain_data=tags)
        return rectangular_matrix(across(space, self._squares) * u * v * ds, space.comm)

    @cached_property
    def _diffusion(self) -> Operator:
        return self._space.laplacian(
            walls=Neumann(),
            diffusivity=restricted(self._space.mesh, self._squares),
            reaction=_AVERAGING_LENGTH**-2,
        )


def _norm_with_one(terms: Array, p: float) -> Array:
    """The p-norm of 1 and the positive ones among some terms, along the first axis."""
    return (1 + (np.maximum(terms, 0) ** p).sum(axis=0)) ** (1 / p)


def _weight_of_holes(curvature: Array) -> Array:
    """1 on most walls, and 0 on those of a small hole."""
    return 1 / (1 + (_SMALL_HOLE * np.maximum(-curvature, 0)) ** 4)


@cache
def _squared_ratio_of_ranges(nu: float, smoother: float) -> float:
    """The κ² that gives a smoother field the matched correlation where κ = 1 gives it for ν."""
    # Every command would pay for this import at the top.
    from scipy.optimize import brentq

    def excess(log: float, n: float) -> float:
        return 2 * (math.exp(log) / 2) ** n * kv(n, math.exp(log)) / math.gamma(n) - _MATCHED

    near, far = (brentq(excess, -1 / n - 2, 4, args=(n,)) for n in (nu, smoother))
    return math.exp(2 * (far - near))


@cache
def variance_keeping_coefficient(nu: float) -> float:
    """The β/κ with which the variance on a flat wall equals that far from it.

    There a wave with the normal wavenumber κk counts 2k² / (k² + β²/κ²) times, and these waves
    have the spectrum (1 + k²)^(−ν − 1/2). The ratio of the two integrals is hypergeometric.
    """
    # Every command would pay for this import at the top.
    from scipy.optimize import brentq

    def excess(beta: float) -> float:
        return hyp2f1(1, nu, nu + 1.5, 1 - beta**2) / (nu + 0.5) - 1

    return brentq(excess, 1e-3, 1e6)
