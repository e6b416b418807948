"""The mesh-free Matérn process, against dense kriging."""

import numpy as np
import pytest
import ufl
from dense_kriging import Kriging, clustered, level, matern, maximum_likelihood
from hypothesis import given, settings
from hypothesis import strategies as st
from manual import blocks_of
from mpi4py import MPI
from problem_files import WELLS, solved, summary_in, write_csv, write_problem

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.meshing import mesh_around, mesh_outline
from bayes_fem.io.results import load_results
from bayes_fem.linalg.cluster_tree import ClusterTree
from bayes_fem.model.matern_correlation import matern_correlation

WORLD = MPI.COMM_WORLD
pytestmark = pytest.mark.parallel


def space_of(*points, cells=6, comm=WORLD):
    points = np.vstack(points)
    mesh = box_mesh([cells] * points.shape[1], None, "simplex", comm)
    return bf.MeshFreeSpace(bf.Space(mesh), points)


def errors(found, mean, covariance):
    """The rms error of the mean in sd, and the largest relative error of the sd."""
    sd = np.sqrt(covariance.diagonal())
    return np.sqrt(np.mean(((found.mean - mean) / sd) ** 2)), np.abs(found.sd / sd - 1).max()


def kriged(folder, points, values, targets, prior, noise, **tables):
    write_csv(folder / "wells.csv", **dict(zip("xyz", points.T, strict=False)), value=values)
    output = f"points = {targets.tolist()}\nplots = false\n{tables.pop('output', '')}"
    tables = {"mesh": None, "forward": None, "data": WELLS, "output": output} | tables
    summary = solved(folder, prior=prior, noise=noise, **tables)
    return summary, bf.Normal(*(np.array(summary["points"][key]) for key in ("mean", "std")))


@pytest.mark.parametrize("smoothness", [0.25, 0.5, 1, 1.3, 2, 8])
def test_the_table_of_correlations_is_the_bessel_function(smoothness):
    s = np.r_[0, np.geomspace(1e-25, 1e3, 5000)]
    exact = matern(np.zeros((1, 1)), s[:, None], np.sqrt(8 * smoothness), smoothness=smoothness)
    assert np.abs(matern_correlation(s**2, smoothness) - exact[0]).max() < 3e-14


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 700), st.integers(1, 3), st.integers(4, 60), st.integers(0, 99))
def test_a_cut_holds_each_earlier_point_once(count, dimension, most, seed):
    rng = np.random.default_rng(seed)
    points = rng.uniform(size=(count, dimension)).round(seed % 3 + 1)
    tree, before = ClusterTree(points), rng.integers(count + 1)
    amounts = np.zeros((tree.size, 1))
    amounts[tree.cut(points[: 1 + seed % 5], most, before)] = 1
    assert (tree.spread(amounts, slice(0, count))[:, 0] == (np.arange(count) < before)).all()
    values = rng.normal(size=(count, 1))
    assert np.vdot(tree.sums(values), amounts) == pytest.approx(values[:before].sum())


@pytest.mark.parametrize(
    ("dimension", "smoothness", "noise"),
    [(1, 0.5, 1e-5), (1, 2, 0.01), (2, 0.5, 0.3), (2, 2, 1e-4), (3, 0.5, 0.05), (3, 1.3, 1e-3)],
)
def test_a_made_mesh_gives_the_mesh_free_posterior(folder, dimension, smoothness, noise):
    rng = np.random.default_rng(dimension)
    points = 5e6 + 1000 * clustered(rng, 80, dimension)
    targets = np.vstack([points[:5] + 0.5, 5e6 + rng.uniform(-100, 1100, (120, dimension))])
    prior = {"range": 400, "sd": 3, "smoothness": smoothness}
    dense = Kriging(points, noise**2 * np.eye(80), level, **prior)
    values = 20 + dense.draw(rng)
    keys = "".join(f"{key} = {value}\n" for key, value in prior.items()) + 'trend = ["1"]'
    compute = 'compute = ["std", "evidence"]'
    summary, found = kriged(folder, points, values, targets, keys, f"sd = {noise}", output=compute)
    assert max(errors(found, *dense.predict(values, targets))) < 1e-4
    assert summary["solver"] == "kriging"
    assert summary["log_evidence"] == pytest.approx(dense.log_evidence(values), abs=1e-4)
    results = load_results(folder / "out")
    nodes = results.fields["std"].function_space.tabulate_dof_coordinates()[:40, :dimension]
    at_nodes = bf.Normal(*(results.fields[name].x.array[:40] for name in ("mean", "std")))
    assert max(errors(at_nodes, *dense.predict(values, nodes))) < 1e-4


def test_correlated_errors_a_prior_mean_and_repeated_places():
    rng = np.random.default_rng(0)
    points, targets = (
        rng.uniform(size=(30, 2)).repeat([2] * 5 + [1] * 25, axis=0),
        rng.uniform(size=(9, 2)),
    )
    sd, correlation = rng.uniform(0.01, 0.5, 35), 0.6 ** np.abs(np.subtract.outer(*2 * [range(35)]))
    prior = {"range": 0.5, "sd": 2, "anisotropy": [[2, 0.7], [0.7, 0.5]]}
    dense, space = (
        Kriging(points, np.outer(sd, sd) * correlation, **prior),
        space_of(points, targets),
    )
    values = dense.draw(rng)
    problem = bf.InverseProblem(prior=bf.matern(space, mean=lambda x: np.sin(20 * x[0]), **prior))
    shifted = values + np.sin(20 * points[:, 0])
    posterior = problem.condition(bf.Sensors(space, points, shifted, sd, correlation=correlation))
    mean, covariance = dense.predict(values, targets)
    assert max(errors(posterior.at(targets), mean + np.sin(20 * targets[:, 0]), covariance)) < 1e-9
    assert posterior.log_evidence().value == pytest.approx(dense.log_evidence(values))


def test_data_in_two_steps_and_no_data():
    rng = np.random.default_rng(1)
    points, targets = rng.uniform(size=(40, 2)), rng.uniform(size=(9, 2))
    dense, space = Kriging(points, 0.01 * np.eye(40), range=0.5, sd=2), space_of(points, targets)
    values, prior = dense.draw(rng), bf.matern(space, range=0.5, sd=2)
    first, second = (bf.Sensors(space, points[i::2], values[i::2], 0.1) for i in (0, 1))
    posterior = bf.InverseProblem(prior=prior).condition(first).condition(second)
    assert max(errors(posterior.at(targets), *dense.predict(values, targets))) < 1e-9
    assert prior.at(targets).sd == pytest.approx(2)
    assert prior.std().value.x.array == pytest.approx(2)


@pytest.mark.parametrize("count", [60, 450])
def test_leaving_out_nearly_noiseless_readings(count):
    rng = np.random.default_rng(2)
    points = rng.uniform(size=(count, 2))
    dense, space = Kriging(points, 1e-12 * np.eye(count), range=0.3), space_of(points)
    values, precision = (
        dense.draw(rng),
        np.linalg.inv(matern(points, points, 0.3) + 1e-12 * np.eye(count)),
    )
    problem, sensors = (
        bf.InverseProblem(prior=bf.matern(space, range=0.3)),
        bf.Sensors(space, points, values, 1e-6),
    )
    found = bf.leave_one_out(problem, sensors)
    assert found.sd == pytest.approx(precision.diagonal() ** -0.5, rel=1e-5)
    assert found.residuals == pytest.approx(precision @ values / precision.diagonal(), abs=1e-5)
    assert problem.condition(sensors).at(points).sd == pytest.approx(1e-6, rel=1e-3)


def test_samples_and_integrals_on_more_points_than_the_exact_root_takes():
    rng = np.random.default_rng(3)
    points, targets = clustered(rng, 40, 2), rng.uniform(size=(30, 2))
    prior = {"range": 0.6, "smoothness": 1.5}
    dense, space = Kriging(points, 1e-6 * np.eye(40), **prior), space_of(points, targets, cells=48)
    values = dense.draw(rng)
    posterior = bf.InverseProblem(prior=bf.matern(space, **prior)).condition(
        bf.Sensors(space, points, values, 1e-3)
    )
    mean, covariance = dense.predict(values, targets)
    drawn = np.linalg.solve(
        np.linalg.cholesky(covariance), (posterior.sample(1500, 0).at(targets) - mean).T
    )
    assert np.abs(drawn @ drawn.T / 1500 - np.eye(30)).max() < 4 * np.sqrt(2 / 1500)
    nodes, weights = np.polynomial.legendre.leggauss(30)
    grid, weights = (
        np.dstack(np.meshgrid(*2 * [(nodes + 1) / 2])).reshape(-1, 2),
        np.outer(weights, weights).ravel() / 4,
    )
    mean, covariance = dense.predict(values, grid)
    total = posterior.functional(ufl.TestFunction(space.V) * ufl.dx)
    assert total.sd == pytest.approx(np.sqrt(weights @ covariance @ weights), rel=0.005)
    assert total.mean == pytest.approx(weights @ mean, abs=0.03 * total.sd)
    assert posterior.trace().value == pytest.approx(weights @ covariance.diagonal(), rel=0.005)
    function = posterior.equations.prior.covariance_function
    block = rng.normal(size=(space.size, 2)) + np.array([0, 5])
    squares = np.square(function.root.transposed_times(block)).sum(axis=0)
    assert squares == pytest.approx(np.vecdot(block.T, function.times(block).T), rel=0.03)
    assert function.root.solve(function.root.times(block)) == pytest.approx(block, abs=1e-5)


def test_samples_are_the_same_on_any_number_of_ranks():
    points = np.random.default_rng(4).uniform(size=(20, 2))
    spaces = (space_of(points, cells=46, comm=comm) for comm in (WORLD, MPI.COMM_SELF))
    together, alone = (bf.matern(each, range=0.4).sample(2, seed=1).at(points) for each in spaces)
    assert together == pytest.approx(alone, abs=1e-6)


@pytest.mark.parametrize(("smoothness", "noise"), [(0.5, 1e-4), (1.5, 1.0)])
def test_many_readings_are_kriged_by_tiles_within_the_stated_error(smoothness, noise):
    rng, count = np.random.default_rng(5), 3200
    points, targets = clustered(rng, count, 2), rng.uniform(-0.1, 1.1, (400, 2))
    prior = {"range": 0.4, "smoothness": smoothness}
    dense, space = (
        Kriging(points, noise**2 * np.eye(count), level, **prior),
        space_of(points, targets),
    )
    values = dense.draw(rng) + 7
    posterior = bf.InverseProblem(prior=bf.matern(space, **prior)).condition(
        bf.Sensors(space, points, values, noise, covariates=level(points))
    )
    mean, covariance = dense.predict(values, targets)
    for some in (slice(None), slice(3)):
        found = posterior.at(targets[some], of="state", covariates=level(targets[some]))
        of_mean, of_sd = errors(found, mean[some], covariance[some, some])
        assert of_mean < 0.03
        assert of_sd < 0.02
    assert 0 < posterior.mesh_error().mean < 0.05
    evidence = posterior.log_evidence()
    assert not evidence.exact
    assert evidence.value == pytest.approx(dense.log_evidence(values), abs=2)
    assert abs(evidence.value - dense.log_evidence(values)) < 3 * evidence.error


@pytest.mark.parallel
def test_a_wide_gap_is_kriged_from_the_single_readings_on_its_edge():
    grid = np.stack(np.meshgrid(*2 * [np.linspace(-1, 1, 80)]), axis=-1).reshape(-1, 2)
    radii, prior = np.linalg.norm(grid, axis=1), {"range": 2, "smoothness": 0.5}
    points, targets = grid[radii > 0.8], grid[radii < 0.7][::3]
    dense, space = Kriging(points, 1e-6 * np.eye(len(points)), **prior), space_of(points, targets)
    # As on the edge of a cloud, the readings fall off towards the gap.
    values = dense.draw(np.random.default_rng(0)) - 0.5 * np.exp((0.8 - radii[radii > 0.8]) / 0.05)
    posterior = bf.InverseProblem(prior=bf.matern(space, **prior)).condition(
        bf.Sensors(space, points, values, 1e-3)
    )
    assert space.approximations(posterior)[0]
    of_mean, of_sd = errors(posterior.at(targets), *dense.predict(values, targets))
    assert of_mean < 0.03
    assert of_sd < 0.002


@pytest.mark.parametrize("count", [120, 260])
def test_a_fit_finds_the_maximum_of_the_mesh_free_likelihood(folder, count):
    rng = np.random.default_rng(6)
    points = clustered(rng, count, 2)

    def model(range, sd, noise):
        return Kriging(points, noise**2 * np.eye(count), level, range=range, sd=sd, smoothness=0.5)

    values = model(0.3, 2, 0.2).draw(rng)
    prior = 'range = "fit"\nsd = "fit"\nsmoothness = 0.5\ntrend = ["1"]'
    fitted = kriged(folder, points, values, points[:2], prior, 'sd = "fit"')[0]["fitted"]
    expected = maximum_likelihood(model, values, [0.3, 2, 0.2])
    assert [fitted[key] for key in ("range", "sd", "noise_sd")] == pytest.approx(expected, rel=0.01)


def boreholes(rng):
    holes = rng.uniform(0, 1000, (12, 2)).repeat(10, axis=0)
    return np.column_stack([holes, np.tile(-2.0 * np.arange(10), 12)])


def test_boreholes_get_a_vertical_range_and_a_mesh_that_follows_it(folder):
    rng = np.random.default_rng(7)
    points, targets = boreholes(rng), rng.uniform([0, 0, -18], [1000, 1000, 0], (20, 3))

    def model(range, sd, stretch):
        H = np.diag([1, 1, stretch**2])
        return Kriging(points, 0.09 * np.eye(120), level, range=range, sd=sd, anisotropy=H)

    values, prior = model(800, 3, 0.01).draw(rng), 'range = "fit"\nsd = "fit"\ntrend = ["1"]\n'
    summary, found = kriged(
        folder, points, values, targets, prior + 'anisotropy = "fit vertical"', "sd = 0.3"
    )
    fitted, expected = summary["fitted"], maximum_likelihood(model, values, [800, 3, 0.01])
    assert [fitted[key] for key in ("range", "sd", "vertical_stretch")] == pytest.approx(
        expected, rel=0.01
    )
    assert max(errors(found, *model(*expected).predict(values, targets))) < 0.02
    assert fitted["principal_axes"][2] == [0, 0, 1]
    depths = load_results(folder / "out").fields["mean"].function_space.mesh.geometry.x[:, 2]
    assert -22 < depths.min() < depths.max() < 4
    given = "range = 800\nsd = 3"
    assert (
        "two scales" in kriged(folder, points, values, targets, given, "sd = 0.3")[0]["warnings"][0]
    )


def test_a_turned_ellipse_is_fitted():
    rng, turn = np.random.default_rng(8), np.array([[0.8, -0.6], [0.6, 0.8]])
    points, H = rng.uniform(size=(150, 2)), turn @ np.diag([5, 0.2]) @ turn.T
    values = Kriging(points, 0.01 * np.eye(150), range=0.4, anisotropy=H).draw(rng)
    space = space_of(points)
    fit = bf.fit_matern(space, bf.Sensors(space, points, values, 0.1), anisotropy="fit")

    def model(sd, first, second, shear):
        root = np.array([[first, 0], [np.log(shear), second]])
        return Kriging(points, 0.01 * np.eye(150), range=1, sd=sd, anisotropy=root @ root.T)

    best = model(*maximum_likelihood(model, values, [1, 0.7, 0.2, 1.6]))
    assert fit.shape["range"] ** 2 * fit.shape["anisotropy"] == pytest.approx(
        best.prior["anisotropy"], rel=0.02
    )
    assert fit.posterior.log_evidence().value == pytest.approx(best.log_evidence(values), abs=0.01)


def test_made_meshes_are_stretched_like_the_prior():
    H, square = (
        np.array([[50.005, 49.995], [49.995, 50.005]]) / 100,
        [[0, 0], [1, 0], [1, 1], [0, 1]],
    )
    for tagged in (
        mesh_around(square, 10, padding=0, anisotropy=H),
        mesh_outline(square, 1, anisotropy=H),
    ):
        corners = tagged.mesh.geometry.x[tagged.mesh.geometry.dofmaps[0]]
        edges = np.abs((corners[:, 0] - corners[:, 1])[:, :2] @ np.array([[1, 1], [1, -1]])).sum(
            axis=0
        )
        along, across = WORLD.allreduce(edges)
        assert along > 20 * across


def test_the_next_sensor_removes_the_variance_that_dense_kriging_says(folder):
    rng = np.random.default_rng(9)
    points, places = rng.uniform(size=(15, 2)), rng.uniform(size=(12, 2))
    space, dense = space_of(points, places), Kriging(points, 0.01 * np.eye(15), range=0.5)
    covariance, over = dense.predict(np.zeros(15), places)[1], bf.Sensors(space, places)
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.5))
    design = bf.design(problem, over, 2, data=bf.Sensors(space, points), n=100, over=over)
    assert design.first_gains == pytest.approx(
        (covariance**2).mean(0) / (covariance.diagonal() + 0.01)
    )
    write_csv(folder / "wells.csv", x=points[:, 0], y=points[:, 1])
    tables = {"prior": "range = 0.5\nsd = 1", "noise": "sd = 0.1", "output": "plots = false"}
    write_problem(folder, mesh=None, forward=None, data=WELLS, **tables)
    assert main(["design", "p.toml", "--add", "2", "--out", "out"]) == 0
    assert summary_in(folder)["design"]["goal"] == "mean variance of u"


def test_what_the_mesh_free_space_cannot_do_is_refused():
    points = np.array([[0.2, 0.3], [0.7, 0.6]])
    space = space_of(points)
    prior, sensors = bf.matern(space, range=0.5), bf.Sensors(space, points, [1, 2], 0.1)
    with pytest.raises(bf.InputError, match="point 2 is not among the points"):
        prior.at([[0.2, 0.3], [0.21, 0.3]])
    with pytest.raises(bf.InputError, match="no walls"):
        bf.matern(space, range=0.5, boundary="dirichlet")
    with pytest.raises(bf.InputError, match="takes Sensors"):
        bf.InverseProblem(prior=prior).condition(1.0, n=10)
    with pytest.raises(bf.InputError, match="same space"):
        bf.InverseProblem(A=space.elements.laplacian(), prior=prior)
    with pytest.raises(bf.InputError, match="symmetric root"):
        bf.InverseProblem(prior=prior, solver="low-rank").condition(sensors)
    with pytest.raises(bf.InputError, match='"fit" or "fit vertical"'):
        bf.fit_matern(space, sensors, anisotropy="diagonal")


def test_a_changed_field_loses_its_values_at_the_points():
    space = space_of(np.array([[0.21, 0.33]]))
    mean = space.interpolate(lambda x: np.sin(40 * x[0]))
    prior = bf.matern(space, range=1, mean=mean)
    assert prior.at([[0.21, 0.33]]).mean == pytest.approx(np.sin(8.4))
    mean.x.array[:] = 2
    assert prior.at([[0.21, 0.33]]).mean == pytest.approx(2)


def test_the_page_on_kriging():
    names = {}
    exec(blocks_of("kriging.md", "python")[0], names)
    assert names["fit"].values["stretch"] > 1.5


@pytest.mark.parametrize(("size", "is_named"), [(0.2, True), (0.01, False)])
def test_a_functional_on_too_few_points_is_named(folder, size, is_named):
    points = np.random.default_rng(10).uniform(size=(60, 2))
    tables = {
        "mesh": f"size = {size}",
        "output": 'compute = ["point_std"]\nfunctionals = {total = {}}',
    }
    prior = "range = 0.04\nsd = 1\nsmoothness = 0.5"
    summary = kriged(folder, points, points[:, 0], points[:1], prior, "sd = 0.1", **tables)[0]
    assert any("too few points" in each for each in summary["warnings"]) == is_named


@pytest.mark.parametrize(("smoothness", "mesh"), [(0.5, None), (1.5, "size = 0.2")])
def test_plots_of_any_size_get_the_mean_and_sd_of_the_process(folder, smoothness, mesh):
    rng, prior = np.random.default_rng(11), {"range": 0.5, "smoothness": smoothness}
    points = np.vstack([[0.402, 0.403], rng.uniform(size=(29, 2))])
    dense = Kriging(points, 1e-4 * np.eye(30), lambda x: x[:, :1] ** [0, 2], **prior)
    values = dense.draw(rng) + 1e6 + 1e4 * points[:, 0] ** 2
    sides = {"large": 0.3, "small": 0.02, "tiny": 0.005}
    output = 'compute = ["point_std"]\n' + "".join(
        f'functionals.{name}.weight = "(0.4 < x < 0.4 + {s} and 0.4 < y < 0.4 + {s}) / {s}**2"\n'
        for name, s in sides.items()
    )
    keys = f'range = 0.5\nsd = 1\nsmoothness = {smoothness}\ntrend = ["1", "x**2"]'
    summary = kriged(
        folder, points, values, points[:1], keys, "sd = 0.01", output=output, mesh=mesh
    )[0]
    nodes, weights = np.polynomial.legendre.leggauss(36)
    grid = np.dstack(np.meshgrid(*2 * [(nodes + 1) / 2])).reshape(-1, 2)
    weights = np.outer(weights, weights).ravel() / 4
    for name, side in sides.items():
        mean, covariance = dense.predict(values, 0.4 + side * grid)
        found, sd = summary["functionals"][name], np.sqrt(weights @ covariance @ weights)
        assert found["mean"] == pytest.approx(weights @ mean, abs=0.01 * sd)
        assert found["std"] == pytest.approx(sd, rel=0.01)
    assert summary["accuracy"]["functionals"] == "exact"


@pytest.mark.parametrize("anisotropy", ["", "anisotropy = [[2, 1.2], [1.2, 1]]"])
def test_the_domain_and_its_total_do_not_depend_on_the_cells(folder, anisotropy):
    points = np.vstack([[0, 0], [2, 1], np.random.default_rng(12).uniform(size=(20, 2)) * [2, 1]])
    output = 'compute = ["point_std", "trace"]\nfunctionals.all = {}'
    prior = f'range = 1\nsd = 1\ntrend = ["1"]\n{anisotropy}'
    first, second = (
        kriged(
            folder,
            points,
            100 + points[:, 0],
            points[:1],
            prior,
            "sd = 0.1",
            output=output,
            mesh=mesh,
        )[0]
        for mesh in (None, "size = 0.06" if anisotropy else "size = 0.014")
    )
    for each in (first, second):
        assert np.ravel(each["domain"]["extent"]) == pytest.approx([-0.1, -0.05, 2.1, 1.05])
        assert each["domain"]["measure"] == pytest.approx(2.42)
    total = first["functionals"]["all"]
    assert second["functionals"]["all"] == pytest.approx(total, abs=0.02 * total["std"])
    assert second["trace"] == pytest.approx(first["trace"], rel=0.02)


@pytest.mark.parametrize(("length", "is_raised"), [(3000, True), (0.3, False)])
def test_a_raised_noise_is_reported_if_it_changes_the_results(folder, length, is_raised):
    points = np.linspace(0, 1, 25)[:, None]
    prior = f"range = {length}\nsd = 1\nsmoothness = 1.5"
    summary = kriged(folder, points, 1e-5 * points[:, 0], points[:1] + 0.01, prior, "sd = 1e-8")[0]
    assert any("noise was raised" in each for each in summary["warnings"]) == is_raised
    assert set(summary["accuracy"].values()) - {"estimated"} == {
        "approximated" if is_raised else "exact"
    }


def test_a_raised_noise_does_not_matter_between_readings_of_one_point():
    points = np.random.default_rng(13).uniform(size=(10, 2)).repeat(2, axis=0)
    space = space_of(points)
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.5))
    posterior = problem.condition(bf.Sensors(space, points, points[:, 0], 1e-9))
    assert space.approximations(posterior) == (False, None)


def test_nothing_that_is_kriged_by_tiles_is_called_exact(folder):
    points = np.random.default_rng(14).uniform(size=(3100, 1))
    summary = kriged(folder, points, points[:, 0], points[:1], "range = 0.3\nsd = 1", "sd = 0.1")[0]
    assert {summary["accuracy"][key] for key in ("std", "lower", "points.std")} == {"approximated"}


def test_a_quadratic_trend_in_map_coordinates_is_told_to_centre_them():
    points = 5e6 + np.random.default_rng(15).uniform(0, 10, (20, 1))
    space = space_of(points)
    sensors = bf.Sensors(space, points, np.ones(20), 0.1, covariates=points ** [0, 1, 2])
    with pytest.raises(bf.InputError, match="Centre the coordinates"):
        bf.InverseProblem(prior=bf.matern(space, range=5)).condition(sensors)


def test_a_plate_one_cell_thick_is_kriged_like_one_of_two(folder):
    points, targets = np.random.default_rng(16).uniform(0, [1, 1, 0.01], (2, 15, 3))
    prior, values = "range = 0.6\nsd = 1\nsmoothness = 0.5", np.sin(5 * points[:, 0])
    meshes = (f"cells = [16, 16, {count}]\nextent = [[0, 0, 0], [1, 1, 0.01]]" for count in (1, 2))
    one, two = (
        kriged(folder, points, values, targets, prior, "sd = 0.3", mesh=mesh)[1] for mesh in meshes
    )
    assert max(errors(one, two.mean, np.diag(two.sd**2))) < 0.02


def test_a_plot_counts_in_full_beyond_the_box_but_a_strip_does_not(folder):
    points = np.vstack([[0, 0], [1, 1], np.random.default_rng(17).uniform(size=(10, 2))])
    weights = {"plot": "hypot(x - 1, y - 1) < 0.5", "strip": "0.3 < x < 0.3001", "none": "x > 2"}
    output = "".join(f'functionals.{name}.weight = "{each}"\n' for name, each in weights.items())
    prior, values = 'range = 0.5\nsd = 1\ntrend = ["1"]', np.full(12, 100.0)
    found = kriged(folder, points, values, points[:1], prior, "sd = 0.1", output=output)[0]
    means = [found["functionals"][name]["mean"] for name in weights]
    assert means == pytest.approx([25 * np.pi, 0.011, 0])
