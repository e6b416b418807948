"""Priors, PDEs and sensors on curves and surfaces, against series and against flat meshes."""

import numpy as np
import pytest
import ufl
from curved_meshes import TURN, circle, moved, on_circle, on_sphere, rolled, sides, turned
from mesh_files import write_with_gmsh
from numpy.polynomial.legendre import legval
from problem_files import solved, write_csv
from scipy.linalg import block_diag

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.geography import sphere_mesh
from bayes_fem.io.meshes import box_mesh, read_mesh
from bayes_fem.plot import plot_fields

pytestmark = [pytest.mark.parallel, pytest.mark.filterwarnings("ignore:.*mesh is too coarse")]

NOISE = 0.1


def kriged(covariance, points, values, targets, across=None, of_state=None):
    """The mean and sd at targets. The last two covariances are (u, state) and (state, state)."""
    weights = (across or covariance)(targets, points)
    system = (of_state or covariance)(points, points) + NOISE**2 * np.eye(len(points))
    explained = np.vecdot(weights, np.linalg.solve(system, weights.T).T)
    variances = np.diag(covariance(targets, targets)) - explained
    return weights @ np.linalg.solve(system, values), np.sqrt(variances)


def assert_agrees(found, mean, sd):
    assert np.abs((found.mean - mean) / sd).max() < 0.05
    assert found.sd == pytest.approx(sd, rel=0.03)


def harmonics(spectrum):
    """The covariance on the unit sphere with these variances of the spherical harmonics."""
    degrees = np.arange(400)
    weights = spectrum(degrees * (degrees + 1.0)) * (2 * degrees + 1) / (4 * np.pi)
    return lambda first, second: legval(first @ second.T, weights)


def matern_spectrum(length, nu):
    kappa = np.sqrt(8 * nu) / length
    return lambda squares: 4 * np.pi * nu / kappa**2 * (1 + squares / kappa**2) ** -(nu + 1)


@pytest.mark.parametrize(("radius", "has_pde"), [(1.0, False), (1e-5, True), (6e6, True)])
def test_the_sphere_agrees_with_spherical_harmonics(radius, has_pde):
    space = bf.Space(sphere_mesh(0.12 * radius, radius=radius).mesh, 2)
    points, targets = on_sphere(25), on_sphere(12, seed=1)
    values, prior = np.sin(3 * points[:, 0]) + points[:, 2], matern_spectrum(1.2, 2.0)
    A = space.advection_diffusion(diffusivity=0.05 * radius**2, q=1.0) if has_pde else None
    problem = bf.InverseProblem(A=A, prior=bf.matern(space, range=1.2 * radius, smoothness=2))
    posterior = problem.condition(bf.Sensors(space, radius * points, values, NOISE))
    series = (harmonics(lambda s, k=k: prior(s) / (1 + 0.05 * has_pde * s) ** k) for k in range(3))
    mean, sd = kriged(next(series), points, values, targets, *series)
    assert_agrees(posterior.at(radius * targets), mean, sd)


@pytest.mark.parametrize(("degree", "move"), [(1, lambda x: x), (2, turned)])
def test_flow_round_a_circle_agrees_with_fourier_series(degree, move):
    space = bf.Space(circle(400 // degree**2, degree=degree, move=move), degree)
    x = ufl.SpatialCoordinate(space.mesh)
    frame = move(np.eye(2)) - move(np.zeros((1, 2)))
    a, b = (ufl.dot(x - ufl.as_vector(move(np.zeros((1, 2)))[0]), ufl.as_vector(e)) for e in frame)
    # The part across the circle must have no effect.
    velocity = (5 * a - 2 * b) * ufl.as_vector(frame[0]) + (2 * a + 5 * b) * ufl.as_vector(frame[1])
    A = space.advection_diffusion(diffusivity=0.1, velocity=velocity, q=1.0)
    prior = bf.Gaussian(space.laplacian(diffusivity=0.2, reaction=1.0) ** -1.5)
    angles, targets = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 9))
    sensors = bf.Sensors(space, move(on_circle(angles)), np.cos(angles) / 3, NOISE)
    posterior = bf.InverseProblem(A=A, prior=prior).condition(sensors)

    n = np.arange(-2000, 2001)
    of_u, gain = (1 + 0.2 * n**2) ** -1.5 / (2 * np.pi), 1 / (1 + 2j * n + 0.1 * n**2)
    covariance, *others = (
        lambda s, t, w=w: (np.exp(1j * np.subtract.outer(s, t)[..., None] * n) @ w).real
        for w in (of_u, of_u * gain.conj(), of_u * abs(gain) ** 2)
    )
    mean, sd = kriged(covariance, angles, sensors.values, targets, *others)
    assert_agrees(posterior.at(move(on_circle(targets))), mean, sd)


def _posterior_at(mesh, points, model):
    space = bf.Space(mesh, 2)
    sensors = bf.Sensors(space, points[:5], np.linspace(-1, 1, 5), NOISE)
    return bf.InverseProblem(**model(space)).condition(sensors).at(points[5:])


@pytest.mark.parametrize(
    ("cells", "extent", "length"),
    [([10, 10], [1, 1], 0.5), ([20, 2], [2, 0.1], 0.8), ([30], [1], 2.0)],
    ids=["square", "channel", "short line"],
)
@pytest.mark.parametrize("move", [turned, rolled])
def test_a_matern_prior_keeps_its_walls_on_a_turned_or_rolled_mesh(cells, extent, length, move):
    flat = box_mesh(cells, [[0] * len(cells), extent])
    points = np.random.default_rng(1).uniform(size=(12, len(cells))) * extent
    points[-1] = 0

    def model(space):
        return {"prior": bf.matern(space, range=length, smoothness=1 + len(cells) % 2 / 2)}

    expected = _posterior_at(flat, points, model)
    found = _posterior_at(moved(flat, move), move(points), model)
    # The cells of a rolled mesh are a little shorter than the arcs that they span.
    tolerance = 1e-4 if move is turned else 0.01
    assert found.mean == pytest.approx(expected.mean, abs=tolerance)
    assert found.sd == pytest.approx(expected.sd, rel=tolerance)


@pytest.mark.parametrize("cell_type", ["simplex", "tensor"])
def test_coefficients_act_along_a_tilted_plane(cell_type):
    flat, points = box_mesh([8, 8], cell_type=cell_type), np.random.default_rng(2).random((9, 2))
    H = np.array([[2.0, 0.5, 0.6], [0.5, 0.7, -0.2], [0.6, -0.2, 3.0]])
    D, velocity = block_diag([[0.02, 0.01], [0.01, 0.03]], 7.0), np.array([1.0, 0.5, 9.0])

    def model(space):
        if space.mesh is flat:
            given = np.linalg.inv(np.linalg.inv(H)[:2, :2]), D[:2, :2], velocity[:2]
        else:
            given = TURN @ H @ TURN.T, TURN @ D @ TURN.T, TURN @ velocity
        walls = bf.Robin(0.5, 0.2)
        A = space.advection_diffusion(diffusivity=given[1], velocity=given[2], walls=walls)
        return {"A": A, "prior": bf.matern(space, range=0.5, anisotropy=given[0])}

    expected = _posterior_at(flat, points, model)
    found = _posterior_at(moved(flat, turned), turned(points), model)
    assert found.mean == pytest.approx(expected.mean, abs=1e-3)
    assert found.sd == pytest.approx(expected.sd, rel=1e-3)


def test_an_anisotropic_prior_has_one_sd_all_over_a_sphere():
    space = bf.Space(sphere_mesh(0.1).mesh, 2)
    prior = bf.matern(space, range=0.4, sd=2.0, anisotropy=np.diag([1.0, 1.0, 9.0]))
    hardly = bf.Sensors(space, [[0, 1, 0]], [0.0], 1e6)
    sd = (
        bf.InverseProblem(prior=prior)
        .condition(hardly)
        .at([[0, 0, 1], [1, 0, 0], [0.6, 0, 0.8]])
        .sd
    )
    assert sd == pytest.approx(2.0, rel=0.06)


def test_the_laplacian_of_two_faces_is_zero_at_their_rim():
    bent = sides([8, 8, 8], lambda x: np.isclose(x[0], 1) | np.isclose(x[2], 1), "tensor")
    along, y = np.random.default_rng(3).uniform(size=(2, 10)) * [[2], [1]]

    def model(space):
        return {"prior": bf.Gaussian(300 * space.laplacian() ** -2.5)}

    folded = np.column_stack([np.minimum(along, 1), y, np.minimum(2 - along, 1)])
    flat = box_mesh([16, 8], [[0, 0], [2, 1]], "tensor")
    expected = _posterior_at(flat, np.column_stack([along, y]), model)
    found = _posterior_at(bent, folded, model)
    assert found.mean == pytest.approx(expected.mean, abs=1e-4)
    assert found.sd == pytest.approx(expected.sd, rel=1e-4)


SUBMESHES = {
    "top": ([6, 6, 6], lambda x: np.isclose(x[2], 1), [[0.4, 0.5, 1], [0.7, 0.2, 1]]),
    "thin side": ([6, 6, 1], lambda x: np.isclose(x[0], 0), [[0, 0.4, 0.5], [0, 0.7, 0.2]]),
    "skin": ([4, 4, 4], lambda x: x[0] > -1, [[0, 0.4, 0.5], [1, 1, 1]]),
    "two lines": ([9, 9], lambda x: np.isclose(x[0] % 1, 0), [[0, 0.4], [1, 0.7]]),
    "corner": ([9, 9], lambda x: x[0] + x[1] < 0.25, [[0, 0.1], [0.2, 0]]),
    "ring": ([9, 9], lambda x: x[0] > -1, [[0, 0.4], [0.3, 1]]),
}


@pytest.mark.parametrize("name", SUBMESHES)
def test_everything_works_on_the_sides_of_a_box(name, shared_tmp_path):
    cells, where, points = SUBMESHES[name]
    space = bf.Space(sides(cells, where))
    problem = bf.InverseProblem(A=space.identity(), prior=bf.matern(space, range=1.5, smoothness=2))
    posterior = problem.condition(bf.Sensors(space, points, [1.0, -1.0], 0.5))
    found, draws = posterior.at(points), posterior.sample(150, seed=1).at(points)
    assert np.abs(draws.mean(axis=0) - found.mean).max() < 0.3 * found.sd.min()
    assert draws.std(axis=0) == pytest.approx(found.sd, rel=0.2)
    assert bf.evaluate(posterior.mean, points) == pytest.approx(found.mean)
    fields = {"mean": posterior.mean, "std": posterior.std()}
    plot_fields(shared_tmp_path / "picture.png", fields, points, [1.0, -1.0])
    assert (shared_tmp_path / "picture.png").stat().st_size > 10_000


def test_only_asking_for_the_laplacian_of_a_closed_mesh_is_refused():
    space = bf.Space(circle(50, radius=2.0))
    assert space.norm(1.0) ** 2 == pytest.approx(4 * np.pi, rel=1e-3)
    with pytest.raises(InputError, match="closed curve"):
        space.laplacian()
    with pytest.raises(InputError, match="singular"):
        space.advection_diffusion()
    with pytest.raises(InputError, match="no interior node"):
        bf.Space(sides([4, 4, 1], lambda x: np.isclose(x[0], 0))).laplacian()


def test_a_point_a_little_off_a_surface_stands_for_the_nearest_on_it():
    space, points = bf.Space(sphere_mesh(1.2).mesh), on_sphere(300)
    nearest = np.column_stack(
        [bf.evaluate(space.interpolate(lambda x, i=i: x[i]), points) for i in range(3)]
    )
    # No node, and no nearest point of another point, is nearer.
    gaps = np.linalg.norm(points[:, None] - nearest, axis=2)
    assert np.diag(gaps) == pytest.approx(gaps.min(axis=1), abs=1e-12)
    assert 0.15 < np.diag(gaps).max() < 0.206
    fine = bf.Space(sphere_mesh(0.1).mesh)
    with pytest.raises(InputError, match=r"sensor 2: .* outside the mesh by about 0\.1.*surface"):
        bf.Sensors(fine, points[:2] * [[1], [1.1]])
    plane = bf.Space(moved(box_mesh([2, 2]), turned))
    assert len(bf.Sensors(plane, turned(np.array([[0.3, 0.6], [1, 1]])).round(4))) == 2
    with pytest.raises(InputError, match=r"by about 0\.01\b"):
        bf.Sensors(plane, turned(np.array([[0.3, 0.6, 0.01]])))


def test_the_mesh_error_on_a_sphere_is_that_against_a_higher_degree():
    mesh, points = sphere_mesh(0.2).mesh, on_sphere(30)
    posteriors = []
    for degree in (1, 3):
        space = bf.Space(mesh, degree)
        sensors = bf.Sensors(space, points, np.sin(4 * points[:, 0]), NOISE)
        posteriors.append(bf.InverseProblem(prior=bf.matern(space, range=1.0)).condition(sensors))
    coarse, fine = posteriors
    true = space.norm(fine.mean - coarse.mean) / space.norm(fine.std().value)
    assert 0.6 < coarse.mesh_error().mean / true < 1.6


def test_intervals_on_a_sphere_cover_draws_from_the_prior():
    space, points = bf.Space(sphere_mesh(0.3).mesh), on_sphere(40)
    prior = bf.matern(space, range=1.0)
    problem = bf.InverseProblem(A=space.advection_diffusion(diffusivity=0.05, q=1.0), prior=prior)
    sensors, scores = bf.Sensors(space, points[:20], sd=NOISE), []
    for seed, truth in enumerate(prior.sample(20, seed=0)):
        posterior = problem.condition(problem.simulate(truth, sensors=sensors, seed=seed))
        found = posterior.at(points[20:])
        scores.append((bf.evaluate(truth, points[20:]) - found.mean) / found.sd)
    assert np.std(scores) == pytest.approx(1, abs=0.12)
    assert np.mean(np.abs(scores) < 1.96) == pytest.approx(0.95, abs=0.035)


def test_a_mesh_free_process_on_a_sphere_depends_on_the_chord():
    points, targets = on_sphere(40), on_sphere(10, seed=1)
    space = bf.MeshFreeSpace(bf.Space(sphere_mesh(0.5).mesh), np.vstack([points, targets]))
    prior = bf.matern(space, range=1.0, smoothness=0.5, mean=lambda x: x[2])
    posterior = bf.InverseProblem(prior=prior).condition(
        bf.Sensors(space, points, points[:, 0], NOISE)
    )

    def covariance(first, second):
        return np.exp(-2 * np.linalg.norm(first[:, None] - second, axis=2))

    mean, sd = kriged(covariance, points, points[:, 0] - points[:, 2], targets)
    assert posterior.at(targets).mean == pytest.approx(mean + targets[:, 2], abs=1e-8)
    assert posterior.at(targets).sd == pytest.approx(sd, rel=1e-8)


def test_a_curved_shell_is_read_with_its_groups(shared_tmp_path):
    def dome(model):
        model.occ.addSphere(0, 0, 0, 2, angle1=0)
        model.occ.synchronize()
        model.addPhysicalGroup(2, [1], name="dome")
        model.addPhysicalGroup(1, [tag for _, tag in model.getBoundary([(2, 1)])], 7, "rim")
        model.mesh.generate(2)
        model.mesh.setOrder(2)

    tagged = read_mesh(write_with_gmsh(shared_tmp_path / "dome.msh", dome, MeshSizeMax=0.5))
    space = bf.Space(tagged.mesh, 2, facet_tags=tagged.facet_tags)
    A = space.advection_diffusion(walls={7: bf.Dirichlet(1.0)}, source=lambda x: x[2] / 2)
    points = 2 * np.abs(on_sphere(20))
    assert bf.evaluate(A.particular_solution, points) == pytest.approx(1 + points[:, 2], abs=3e-3)


def _lines(path, points, cells):
    def make(model):
        model.addDiscreteEntity(1, 1)
        model.mesh.addNodes(1, 1, np.arange(len(points)) + 1, np.ravel(points))
        model.mesh.addElementsByType(1, 1, [], np.ravel(cells) + 1)

    return write_with_gmsh(path, make)


def test_a_curve_may_branch_but_not_have_double_nodes(shared_tmp_path):
    points = [[0, 0, 0], [1, 0, 0], [0, 2, 0], [-3, 0, 0], [0, 0, 0]]
    star = read_mesh(_lines(shared_tmp_path / "star.msh", points, [[0, 1], [0, 2], [3, 0]])).mesh
    state = bf.Space(star, 2).advection_diffusion(source=1.0).particular_solution
    assert (star.geometry.dim, bf.evaluate(state, [[0, 0]])) == (2, pytest.approx(3 / (11 / 6)))
    path = _lines(shared_tmp_path / "cut.msh", points, [[0, 1], [4, 2]])
    with pytest.raises(InputError, match=r"without sharing nodes near \(0, 0\)"):
        read_mesh(path)
    with pytest.warns(ModelWarning, match="without sharing nodes"):
        bf.Space(moved(read_mesh(path, cracks=True).mesh, np.copy))


def test_a_refined_surface_keeps_the_sensors_of_the_true_one():
    space, points = bf.Space(sphere_mesh(0.6).mesh), on_sphere(8)
    sensors = bf.Sensors(space, points, points[:, 0], NOISE)
    posterior = bf.InverseProblem(prior=bf.matern(space, range=1.0)).condition(sensors)
    adapted = bf.adapt(posterior, tolerance=0.1)
    assert adapted.is_within_tolerance
    assert adapted.posterior.space.volume == pytest.approx(space.volume)
    assert adapted.posterior.at(points).mean == pytest.approx(points[:, 0], abs=0.05)


def test_a_problem_file_takes_the_mesh_of_a_shell(folder):
    def ball(model):
        model.occ.addSphere(0, 0, 0, 1)
        model.occ.synchronize()
        model.mesh.generate(2)

    write_with_gmsh(folder / "shell.msh", ball, MeshSizeMax=0.12)
    points, targets = on_sphere(25), on_sphere(4, seed=1)
    write_csv(folder / "s.csv", **dict(zip("xyz", points.T, strict=True)), value=points[:, 2])
    summary = solved(
        folder,
        mesh='file = "shell.msh"\ndegree = 2',
        forward="diffusivity = 0.05\nq = 1",
        prior="range = 1.2\nsd = 1\nsmoothness = 2",
        noise=f"sd = {NOISE}",
        data='sensors = "s.csv"',
        output=f'points = {targets.tolist()}\ncompute = ["point_std", "loo"]\nplots = false',
    )
    prior = matern_spectrum(1.2, 2.0)
    series = (harmonics(lambda s, k=k: prior(s) / (1 + 0.05 * s) ** k) for k in range(3))
    found = bf.Normal(*(np.array(summary["points"][key]) for key in ("mean", "std")))
    assert_agrees(found, *kriged(next(series), points, points[:, 2], targets, *series))
    assert main(["design", "p.toml", "--add", "1", "--candidates", "s.csv", "--out", "new"]) == 0
    chosen = np.genfromtxt(folder / "new" / "design.csv", delimiter=",", names=True)
    assert [chosen[axis] for axis in "xyz"] in points.tolist()
