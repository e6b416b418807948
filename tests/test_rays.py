"""Integrals along segments, and the posteriors that they give."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dense import CELLS, Dense, box
from dense_views import DensePosterior
from dolfinx import fem, mesh
from mapped_meshes import box_arrays, cracked, mesh_of, renumbered
from mpi4py import MPI
from scipy.special import roots_sh_legendre

import bayes_fem as bf
from bayes_fem.solvers.plan import exact_solver_for, plan

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
WORLD = MPI.COMM_WORLD


def integrals(rays, field):
    return rays.observation.gathered(rays.observation.apply_to_field(field))


def along(starts, ends, function, pieces=1, order=6):
    """By composite Gauss rules, for a function of points of shape (count, dimension)."""
    nodes, weights = roots_sh_legendre(order)
    shares = np.add.outer(np.arange(pieces), nodes).ravel() / pieces
    points = starts[:, None] + shares[:, None] * (ends - starts)[:, None]
    values = function(points.reshape(-1, starts.shape[1])).reshape(len(starts), -1)
    return values @ np.tile(weights, pieces) / pieces * np.linalg.norm(ends - starts, axis=1)


def awkward_rays(dimension, cells, count=150):
    """Random ones, and ones between vertices, which run along facets, edges and walls."""
    rng = np.random.default_rng(1)
    ends = np.hstack(
        [
            rng.uniform(size=(2, count, dimension)),
            rng.integers(0, cells + 1, (2, 3 * count, dimension)) / cells,
        ]
    )
    return ends[:, (ends[0] != ends[1]).any(axis=1)]


@pytest.mark.parametrize(
    ("cell", "degree"),
    [
        *((x, 3) for x in CELLS),
        *(pytest.param(x, 1, marks=pytest.mark.parallel) for x in ("interval", "hexahedron")),
    ],
)
def test_polynomials_are_integrated_exactly_along_any_ray(cell, degree):
    d = CELLS[cell][0]
    space, (starts, ends) = bf.Space(box(cell, 4, warp=lambda x: x), degree), awkward_rays(d, 4)

    def polynomial(x):
        return (1 + x[0] - 0.5 * x[d - 1] + 0.3 * x[d // 2]) ** degree

    expected = along(starts, ends, lambda points: polynomial(points.T))
    np.testing.assert_allclose(
        integrals(bf.Rays(space, starts, ends), polynomial), expected, rtol=1e-10
    )


def bent(cell, count, degree):
    """A unit box whose inner cells are distorted, and for a higher degree curved."""
    straight = box(cell, count, MPI.COMM_SELF, warp=lambda x: x)
    d = straight.geometry.dim
    element = basix.ufl.element("Lagrange", cell, degree, shape=(d,))
    V = fem.functionspace(straight, element)
    x = V.tabulate_dof_coordinates()[:, :d]
    x = x + 0.09 * np.prod(np.sin(np.pi * x), axis=1, keepdims=True) * np.cos(4 * x[:, ::-1])
    own = slice(None if WORLD.rank == 0 else 0)
    return mesh.create_mesh(WORLD, V.dofmap.list[own].astype(np.int64), ufl.Mesh(element), x[own])


@pytest.mark.parametrize(
    ("cell", "degree"),
    [
        ("triangle", 1),
        pytest.param("triangle", 2, marks=pytest.mark.parallel),
        ("quadrilateral", 1),
        ("quadrilateral", 2),
        ("tetrahedron", 2),
        ("hexahedron", 1),
    ],
)
def test_rough_functions_are_integrated_in_curved_and_distorted_cells(cell, degree):
    space, d = bf.Space(bent(cell, 3, degree), 2), CELLS[cell][0]
    starts, ends = awkward_rays(d, 3, 60)
    rays = bf.Rays(space, starts, ends)
    expected = along(starts, ends, lambda points: 2 + points[:, 0] - points[:, 1])
    np.testing.assert_allclose(integrals(rays, lambda x: 2 + x[0] - x[1]), expected, rtol=1e-7)
    rough = space.interpolate(lambda x: np.sin(40 * x[0] + 27 * x[1] ** 2 + 13 * x[2]))
    some = np.r_[:6, -6:0]
    expected = along(starts[some], ends[some], lambda points: bf.evaluate(rough, points), 400, 2)
    np.testing.assert_allclose(integrals(rays, rough)[some], expected, atol=1e-5)


@pytest.mark.parallel
@pytest.mark.parametrize("cell", ["triangle", "tetrahedron"])
def test_rays_cross_cracks_in_thin_cells_far_from_the_origin(cell):
    d = CELLS[cell][0]
    scales, origin = np.array([3e3, 0.02, 50.0])[:d], np.array([5e5, 4e3, -7.0])[:d]
    nodes, cells = renumbered(*cracked(*box_arrays(cell, 4)), np.random.default_rng(0))
    space = bf.Space(mesh_of(cell, origin + scales * nodes, cells), cracks=True)
    starts, ends = origin + scales * awkward_rays(d, 4)

    def plane(x):
        return 1 + ((x[:d].T - origin) / scales).sum(axis=1)

    expected = along(starts, ends, lambda points: plane(points.T))
    np.testing.assert_allclose(integrals(bf.Rays(space, starts, ends), plane), expected, rtol=1e-7)


@pytest.mark.parallel
def test_a_ray_that_is_not_inside_the_mesh_is_named():
    nodes, cells = box_arrays("triangle", 4)
    cells = cells[(nodes[cells].mean(axis=1) < 0.5).any(axis=1)]
    used, cells = np.unique(cells, return_inverse=True)
    space = bf.Space(mesh_of("triangle", nodes[used], cells))
    # These touch the inner corner of the L, and run along its walls.
    starts, ends = np.array([[0, 1], [0.5, 1], [1, 0.5]]), np.array([[1, 0], [0.5, 0], [0, 0.5]])
    np.testing.assert_allclose(integrals(bf.Rays(space, starts, ends), 1.0), [2**0.5, 1, 1])
    for start, end, message in (
        (
            [0.25, 1],
            [1, 0.25],
            r"ray 4: the segment from \(0.25, 1\) .* leaves the mesh at \(0.5, 0.75\)",
        ),
        ([0.1, 0.1], [-0.001, 0.1], r"ray 4: .* leaves the mesh at \(.*, 0.1\)"),
        ([2, 2], [0.1, 0.1], "ray 4: .* starts outside the mesh"),
        ([0.1, 0.1], [0.1, 0.1], "ray 4: .* has no length"),
        ([0.1, np.nan], [0.1, 0.1], "finite coordinates"),
    ):
        with pytest.raises(bf.InputError, match=message):
            bf.Rays(space, [*starts, start], [*ends, end])
    with pytest.raises(bf.InputError, match="3 starts and 2 ends"):
        bf.Rays(space, starts, ends[:2])
    with pytest.raises(bf.InputError, match="scalar field"):
        bf.Rays(bf.Space(space.mesh, shape=(2,)), starts, ends)


@pytest.mark.parametrize(
    ("solver", "count", "sd"),
    [
        pytest.param("dense", 150, 1e-3, marks=pytest.mark.parallel),
        ("dense", 20, 2e-5),
        pytest.param("dense", 22, 1e-3, marks=pytest.mark.parallel),
        ("low-rank", 20, 1e-3),
        ("general", 150, 1e-3),
    ],
)
def test_each_solver_gives_the_dense_posterior(solver, count, sd):
    dense, rng = Dense("triangle", 8), np.random.default_rng(0)
    space, A0, (starts, ends) = (
        dense.space,
        dense.space.laplacian(),
        rng.uniform(size=(2, count, 2)),
    )
    problem = bf.InverseProblem(prior=bf.Gaussian(covariance=3 * (A0 + 9) ** -2), solver=solver)
    blank = bf.Rays(space, starts, ends, sd=sd, covariates=np.ones(count))
    rays = problem.simulate(problem.sample_prior(1, 0)[0], sensors=blank, seed=0)
    own = bf.Rays(bf.Space(dense.V), starts, ends).observation
    H, C = (
        own.apply(np.eye(len(dense.all_nodes)))[dense.free].T @ dense.modes,
        3 * dense.operator(1, 9.0, -2),
    )
    expected = DensePosterior(
        0 * C[0], 4 * C, H, sd**2 * np.eye(count), rays.values, np.ones((count, 1))
    )
    # What is kept from another prior, or from other weights, must not change the answer.
    for other in (bf.InverseProblem(prior=bf.Gaussian(A0**-2), solver=solver), problem):
        other.condition(rays.with_sd(rng.uniform(0.1, 1, count)))
    posterior, points = problem.condition(rays, tau=2.0), rng.uniform(0.2, 0.8, (120, 2))
    assert posterior.solver == solver
    fields = (bf.evaluate(each, dense.nodes) for each in (posterior.mean, posterior.std().value))
    expected.check(bf.Normal(*fields), dense.modes)
    expected.check(posterior.at(points), dense.readings(points))
    if solver == "dense":
        linear = posterior.problem
        inverse = exact_solver_for(linear.equations, linear.options, "selected inverse")
        assert inverse.order(linear.equations) == min(count, linear.equations.space.size)
        B = H.T @ H / sd**2 + np.linalg.inv(4 * C)
        assert inverse.selected_inverse().trace / linear.n == pytest.approx(
            np.trace(np.linalg.inv(B))
        )
    expected.check(posterior.predict(rays), H, np.ones((count, 1)), rtol=1e-4)
    assert posterior.log_evidence().value == pytest.approx(expected.log_evidence, abs=1e-3)
    normal = posterior.at(points[:5])
    scores = (posterior.sample(200, 0).at(points[:5]) - normal.mean) / normal.sd
    assert np.abs(scores.std(axis=0) - 1).max() < 0.2


def test_the_plan_for_many_rays_follows_their_noise_and_the_memory():
    space = bf.Space(mesh.create_unit_square(WORLD, 60, 60))
    prior = bf.matern(space, range=0.3)
    many, fewer = (bf.Rays(space, *crossing_rays(count), np.zeros(count)) for count in (3100, 600))
    for rays, sd, memory, solves, name in (
        (many, 1e-3, 8, 1, "dense"),
        (many, 1e-3, 0.5, 1, "general"),
        (many, 0.1, 8, 1, "general"),
        (many, 0.1, 8, 500, "dense"),
        (fewer, 1e-3, 8, 1, "dense"),
        (fewer, 1e-8, 8, 1, "low-rank"),
    ):
        linear = bf.InverseProblem(prior=prior, memory=memory / WORLD.size).linear_problem(
            rays.with_sd(sd)
        )
        assert plan(linear.equations, linear.options.for_solves(solves)).solver.name == name


def sine_series_posterior(starts, ends, values, sd, points, terms=90):
    """For the prior A0⁻² on the unit square, from the exact line integrals of its modes."""
    j, k = (np.pi * each.ravel() for each in np.mgrid[1 : terms + 1, 1 : terms + 1])
    middles, steps = (starts + ends) / 2, ends - starts

    def mean_of_cosine(a, b):
        phases, turns = (np.outer(x[:, 0], a) + np.outer(x[:, 1], b) for x in (middles, steps))
        return np.cos(phases) * np.sinc(turns / (2 * np.pi))

    H = np.linalg.norm(steps, axis=1)[:, None] * (mean_of_cosine(j, -k) - mean_of_cosine(j, k))
    at_points, C = (
        2 * np.sin(np.outer(points[:, 0], j)) * np.sin(np.outer(points[:, 1], k)),
        (j**2 + k**2) ** -2,
    )
    cross = at_points * C @ H.T
    gain = np.linalg.solve(H * C @ H.T + sd**2 * np.eye(len(H)), cross.T).T
    # The modes past the last add this much to the variance of every inner point.
    tail = (1 + 2 / np.pi) / (8 * np.pi * (np.pi * (terms + 0.5)) ** 2)
    return gain @ values, np.sqrt(at_points**2 @ C + tail - np.vecdot(gain, cross))


def crossing_rays(count, seed=0):
    """From wall to opposite wall of the unit square."""
    starts, ends = (
        np.column_stack([np.full(count, x), y])
        for x, y in enumerate(np.random.default_rng(seed).uniform(size=(2, count)))
    )
    starts[::2], ends[::2] = starts[::2, ::-1].copy(), ends[::2, ::-1].copy()
    return starts, ends


def tomography(cells, degree, count=40):
    space = bf.Space(mesh.create_unit_square(WORLD, cells, cells), degree)
    starts, ends = crossing_rays(count)
    values = along(
        starts,
        ends,
        lambda x: 0.1 * np.sin(np.pi * x[:, 0]) * np.sin(7 * x[:, 1]) * x[:, 1] * (1 - x[:, 1]),
        4,
    )
    rays = bf.Rays(
        space, starts, ends, values + 1e-3 * np.random.default_rng(1).normal(size=count), 1e-3
    )
    return bf.InverseProblem(prior=bf.Gaussian(covariance=space.laplacian() ** -2)).condition(
        rays
    ), rays


def test_rays_against_a_sine_series():
    (posterior, rays), points = (
        tomography(24, 3),
        np.random.default_rng(2).uniform(0.1, 0.9, (25, 2)),
    )
    mean, sd = sine_series_posterior(rays.starts, rays.ends, rays.values, 1e-3, points)
    found = posterior.at(points)
    assert np.abs((found.mean - mean) / sd).max() < 0.05
    assert np.abs(found.sd / sd - 1).max() < 0.03


def test_the_mesh_error_of_rays_is_that_against_the_series():
    posterior, rays = tomography(10, 1)
    points = np.stack(np.mgrid[0.5:45, 0.5:45], axis=-1).reshape(-1, 2) / 45
    mean, sd = sine_series_posterior(rays.starts, rays.ends, rays.values, 1e-3, points, 45)
    true = [
        np.linalg.norm(bf.evaluate(field, points) - exact) / np.linalg.norm(sd)
        for field, exact in ((posterior.mean, mean), (posterior.std().value, sd))
    ]
    found = posterior.mesh_error()
    assert 0.7 < found.mean / true[0] < 1.4 and 0.6 < found.std / true[1] < 1.6


def test_intervals_cover_draws_from_the_prior():
    space = bf.Space(mesh.create_unit_square(WORLD, 12, 12))
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.4))
    blank = [
        bf.Rays(space, *crossing_rays(30), sd=0.02),
        bf.Integrals.averages(space, facets=[None], sd=0.1),
    ]
    points, scores = np.random.default_rng(0).uniform(size=(6, 2)), []
    for seed, truth in enumerate(problem.sample_prior(60, 0)):
        found = problem.condition(problem.simulate(truth, sensors=blank, seed=seed)).at(points)
        scores.append((bf.evaluate(truth, points) - found.mean) / found.sd)
    assert 0.91 < np.mean(np.abs(scores) < 1.96) < 0.985 and abs(np.std(scores) - 1) < 0.12


@pytest.mark.parallel
def test_rays_see_the_values_of_zones():
    domain = mesh.create_unit_square(WORLD, 4, 4)
    cells = np.arange(
        domain.topology.index_map(2).size_local + domain.topology.index_map(2).num_ghosts,
        dtype="i4",
    )
    tags = mesh.meshtags(
        domain, 2, cells, 1 + (mesh.compute_midpoints(domain, 2, cells)[:, 0] > 0.25).astype("i4")
    )
    zones = bf.zone_space(bf.Space(domain, cell_tags=tags))
    rays = bf.Rays(
        zones, [[0, 0.5], [0.5, 0]], [[1, 0.5], [0.5, 1]], [0.25 * 2 + 0.75 * 3, 3], 1e-6
    )
    found = bf.InverseProblem(prior=bf.independent(zones, 10.0)).condition(rays)
    np.testing.assert_allclose(zones.values(found.mean), [2, 3], rtol=1e-6)


@pytest.mark.parallel
def test_rays_see_one_number_times_their_lengths():
    number = bf.scalar_space(bf.Space(mesh.create_unit_square(WORLD, 4, 4)))
    rays = bf.Rays(number, [[0, 0], [0, 0.5]], [[0.6, 0.8], [0.5, 0.5]], [2, 1], 1e-6)
    found = bf.InverseProblem(prior=bf.independent(number, 10.0)).condition(rays)
    np.testing.assert_allclose(number.values(found.mean), [2], rtol=1e-6)


@pytest.mark.parallel
def test_rays_keep_out_of_ghost_cells():
    space = bf.Space(mesh.create_unit_cube(WORLD, 3, 3, 3, mesh.CellType.hexahedron))
    rays = bf.Rays(space, *np.random.default_rng(0).uniform(size=(2, 60, 3)))
    np.testing.assert_allclose(integrals(rays, 1.0), rays.lengths)
