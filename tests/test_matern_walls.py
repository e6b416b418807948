"""The default walls of a Matérn prior, against the covariance of the stationary field."""

import numpy as np
import pytest
from dolfinx import fem, mesh
from mapped_meshes import box_arrays, cracked, mesh_of, renumbered
from mpi4py import MPI
from scipy.special import gamma, kv

import bayes_fem as bf
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.wall_surface import WallSurface
from bayes_fem.linalg.options import SolverOptions

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
WORLD = MPI.COMM_WORLD


def grid(*axes, keep=None):
    """The nodes and cells of a product of grids, without the cells whose centres `keep` refuses."""
    d, shape = len(axes), [len(axis) for axis in axes]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, d)
    firsts = np.arange(len(nodes)).reshape(shape)[(slice(-1),) * d].ravel()
    cells = firsts[:, None] + [np.ravel_multi_index(c[::-1], shape) for c in np.ndindex((2,) * d)]
    if keep is not None:
        cells = cells[keep(*nodes[cells].mean(axis=1).T)]
    used, numbers = np.unique(cells, return_inverse=True)
    return nodes[used], numbers.reshape(cells.shape)


def space_of(nodes, cells, degree=2, comm=WORLD):
    cell = ["interval", "quadrilateral", "hexahedron"][nodes.shape[1] - 1]
    return bf.Space(mesh_of(cell, nodes, cells, comm), degree)


def box_space(sides, counts, **more):
    axes = (np.linspace(0, side, count + 1) for side, count in zip(sides, counts, strict=True))
    return space_of(*grid(*axes), **more)


def covariance(space, points, range=1.0, **options):
    prior = bf.matern(space, range=range, **options)
    evaluation, comm = prior.space.evaluation(np.array(points, float)), space.comm
    unit = np.eye(len(points))[:, evaluation.owned]
    columns = prior.covariance_of_duals(SolverOptions(1e-4, "direct"))
    return comm.allreduce(evaluation.apply(columns(evaluation.apply_adjoint(unit))) @ unit.T)


def stationary(points, nu):
    r = np.sqrt(8 * nu) * np.linalg.norm(points[:, None] - points, axis=2) + 1e-12
    return 2 * (r / 2) ** nu * kv(nu, r) / gamma(nu)


def errors(space, points, nu, straightened=None):
    """The largest error of the sd, and that of the correlation, for a range and an sd of 1."""
    found = covariance(space, points, smoothness=nu)
    sd, exact = (
        np.diag(found) ** 0.5,
        stationary(points if straightened is None else straightened, nu),
    )
    return np.abs(sd - 1).max(), np.abs(found / np.outer(sd, sd) - exact).max()


@pytest.mark.parametrize(("nu", "allowed"), [(0.5, 0.11), (1, 0.06), (2, 0.04)])
@pytest.mark.parametrize("width", [1e-3, 0.03])
def test_a_channel_has_the_sd_and_the_range(width, nu, allowed):
    """It smooths the field by half a derivative, which matters most to a rough one."""
    points = np.column_stack([np.linspace(2, 4, 21), np.linspace(0, width, 21)])
    sd, correlation = errors(box_space([6, width], [60, 1]), points, nu)
    assert sd < 0.04 and correlation < allowed


# The sides in ranges, the cells, and the errors allowed in the sd and in the correlation.
BOXES = {
    "short interval": ([0.01], [4], 0.01, 0.01),
    "interval": ([0.5], [20], 0.03, 0.12),
    "small square": ([0.01, 0.01], [4, 4], 0.01, 0.01),
    "square": ([0.6, 0.6], [10, 10], 0.04, 0.1),
    "large square": ([3, 3], [24, 24], 0.07, 0.11),
    "channel with its ends": ([3, 0.002], [40, 1], 0.05, 0.11),
    "wide channel": ([3, 0.5], [30, 6], 0.05, 0.17),
    "small cube": ([0.01] * 3, [2] * 3, 0.01, 0.01),
    "rod": ([3, 0.002, 0.002], [30, 1, 1], 0.04, 0.12),
    "ribbon": ([3, 0.1, 0.002], [30, 2, 1], 0.05, 0.13),
    "plate": ([2, 2, 0.002], [12, 12, 1], 0.12, 0.16),
}


@pytest.mark.parametrize("name", BOXES)
def test_boxes_up_to_their_corners(name):
    sides, counts, allowed_sd, allowed_correlation = BOXES[name]
    shares = np.stack(np.meshgrid(*[[0, 0.1, 0.5]] * len(sides)), axis=-1).reshape(-1, len(sides))
    sd, correlation = errors(box_space(sides, counts), shares * sides, 1.0)
    assert sd < allowed_sd and correlation < allowed_correlation


@pytest.mark.parametrize("length", [0.01, 0.5, 3])
def test_the_exponential_covariance_in_1d_stays_exact(length):
    points = np.linspace(0, length, 7)[:, None]
    assert max(errors(box_space([length], [60], degree=3), points, 0.5)) < 0.005


@pytest.mark.parametrize("nu", [0.25, 4])
def test_a_smoothness_far_from_the_usual_ones(nu):
    points = np.column_stack([np.linspace(0, 2, 11), np.zeros(11)])
    assert errors(box_space([4, 0.01], [40, 1]), points, nu)[0] < 0.17


def test_a_bent_channel_measures_distance_along_its_water():
    """Its two ends are a seventh of a range apart over land, and three ranges by water."""
    polar, cells = grid(np.array([0.5, 0.502]), np.linspace(0, 6, 61))

    def bent(polar):
        return polar[:, :1] * np.column_stack([np.cos(polar[:, 1]), np.sin(polar[:, 1])])

    at = np.column_stack([np.full(21, 0.501), np.linspace(0, 6, 21)])
    sd, correlation = errors(space_of(bent(polar), cells), bent(at), 1.0, at * [0, 0.5])
    assert sd < 0.06 and correlation < 0.1


def lake(width):
    along = np.r_[np.linspace(-2, 0, 17), np.linspace(0, 2, 25)[1:]]
    bank = np.linspace(width / 2, 1, 9)
    return grid(along, np.r_[-bank[::-1], bank], keep=lambda x, y: (x < 0) | (abs(y) < width / 2))


@pytest.mark.parametrize("width", [0.002, 0.1])
def test_a_lake_and_its_inlet_both_have_the_sd(width):
    space, points = space_of(*lake(width)), np.column_stack([np.linspace(-2, 2, 41), np.zeros(41)])
    assert errors(space, points, 1.0)[0] < 0.09
    for away_from_the_mouth in (points[5:16], points[27:36]):
        assert errors(space, away_from_the_mouth, 1.0)[1] < 0.1


@pytest.mark.parametrize("side", [0.02, 0.5])
def test_islands_do_not_count_as_a_narrow_domain(side):
    axis = np.linspace(0, side, 17)
    nodes, cells = grid(axis, axis, keep=lambda *x: (np.array(x) // axis[1] % 3 != 1).any(axis=0))
    assert errors(space_of(nodes, cells), nodes[::17], 1.0)[0] < 0.1


def test_the_two_sides_of_a_cut_are_independent_and_have_the_sd():
    nodes, cells = grid(np.linspace(0, 4, 41), np.array([0, 0.01]))
    wider = nodes * [1, -30]
    domain = mesh_of("quadrilateral", np.vstack([nodes, wider]), np.vstack([cells, cells + 82]))
    found = covariance(bf.Space(domain, 2, cracks=True), [[2, 0.001], [2, -0.001]])
    assert found[0, 1] == pytest.approx(0, abs=1e-9)
    assert np.diag(found) ** 0.5 == pytest.approx(1, 0.05)


@pytest.mark.parallel
def test_tagged_walls_keep_their_meaning_in_a_channel():
    domain = mesh_of("quadrilateral", *grid(np.linspace(0, 5, 61), np.array([0, 0.01])))
    ends = mesh.locate_entities_boundary(domain, 1, lambda x: abs(x[0] - 2.5) > 2.499)
    marks = 1 + (mesh.compute_midpoints(domain, 1, ends)[:, 0] > 1).astype(np.int32)
    space = bf.Space(domain, 2, facet_tags=mesh.meshtags(domain, 1, ends, marks))
    points = [[0, 0], [2.5, 0], [5, 0]]
    found = covariance(space, points, boundary={1: "dirichlet", 2: "neumann"})
    assert np.diag(found) == pytest.approx([0, 1, 2], 0.06, 1e-12)
    # Mirrors on all sides put the variance of the whole plane into the channel.
    mirrored = covariance(space, points, boundary="neumann")
    assert mirrored[1, 1] == pytest.approx(np.pi / (np.sqrt(8) * 0.01), 0.01)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("cell", "range"), [("triangle", 0.5), ("triangle", 1.2), ("triangle", 30), ("tetrahedron", 2)]
)
def test_ranks_numbering_units_and_anisotropy_change_nothing(cell, range):
    rng, d = np.random.default_rng(0), 2 if cell == "triangle" else 3
    nodes, cells = cracked(*box_arrays(cell, 12 if d == 2 else 4))
    points, linear = rng.uniform(size=(6, d)), 1e4 * rng.normal(size=(d, d))
    options = {"range": range, "smoothness": 2 - d / 2}
    alone = bf.Space(mesh_of(cell, nodes, cells, MPI.COMM_SELF), cracks=True)
    mapped = bf.Space(mesh_of(cell, *renumbered(nodes @ linear, cells, rng)), cracks=True)
    found = covariance(mapped, points @ linear, anisotropy=linear.T @ linear, **options)
    assert found == pytest.approx(covariance(alone, points, **options), abs=1e-6)


def test_finer_meshes_and_other_elements_converge_to_one_prior():
    sides, points = np.array([2, 0.3]), [[0, 0], [0.5, 0.15], [1, 0.3]]
    linear = bf.Space(mesh.create_rectangle(WORLD, [[0, 0], sides], [120, 18]))
    found = covariance(linear, points, smoothness=2)
    assert found == pytest.approx(
        covariance(box_space(sides, [30, 6], degree=3), points, smoothness=2), abs=0.01
    )


def test_the_prior_has_no_jump_or_kink_where_the_domain_becomes_thin():
    space, points = box_space([1, 1], [12, 12], degree=1), [[0, 0], [0.5, 0], [0.5, 0.5]]
    found = [covariance(space, points, range) for range in np.arange(0.98, 1.46, 0.02)]
    assert np.abs(np.diff(found, 2, axis=0)).max() < 0.01


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("holes", "turning"),
    [(lambda x, y, z: x > 0, 6), (lambda x, y, z: np.hypot(x - 0.5, y - 0.5) > 0.1, 4.8)],
    ids=["cube", "tunnel"],
)
def test_the_curvatures_add_up_to_the_edges_and_to_one_solid(holes, turning):
    domain = mesh_of("hexahedron", *grid(*[np.linspace(0, 1, 6)] * 3, keep=holes))
    surface = WallSurface.of(
        fem.functionspace(domain, ("P", 1)), boundary_facets(domain), np.eye(3)
    )
    totals = surface.curvatures(1e3, count=2) * surface.areas.sum() / np.pi
    assert totals[0] == pytest.approx(turning, 1e-4)
    assert totals[1] == pytest.approx(4, 1e-4)
