"""`plot` and the reprs of priors and posteriors of every kind."""

import numpy as np
import pytest
import ufl
from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.spectral import SineSpace

WORLD = MPI.COMM_WORLD
POINTS, VALUES = np.array([[0.2], [0.5], [0.9]]), np.array([1.0, 2.0, 0.5])


def titles(figure):
    return [title for panel in figure.axes if (title := panel.get_title("left"))]


def curves(panel):
    """Each labelled line of a panel, as a function of x."""
    return {
        line.get_label(): lambda x, line=line: np.interp(np.ravel(x), *line.get_data())
        for line in panel.lines
    }


def band_at(panel, x):
    outline = panel.collections[0].get_paths()[0].vertices
    near = outline[np.abs(outline[:, 0] - x) < 4e-4, 1]
    return near.min(), near.max()


def on_line(**keywords):
    space = bf.Space(box_mesh([40], comm=WORLD))
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.4, sd=2, smoothness=1.5))
    return problem, bf.Sensors(space, POINTS, VALUES, **keywords)


def gaussian():
    problem, sensors = on_line(sd=0.1)
    return problem.condition(sensors)


def laplace():
    problem, sensors = on_line(likelihood=bf.Student(0.1))
    return problem.condition(sensors, check=False)


def sampled():
    return gaussian().mcmc(100, seed=0)


def hierarchical():
    return bf.hierarchical(*on_line(sd=0.1))


@pytest.mark.parallel
@pytest.mark.parametrize("make", [gaussian, laplace, sampled, hierarchical])
def test_a_line_shows_the_mean_the_band_and_the_readings_of_any_posterior(make):
    posterior = make()
    main, spread = posterior.plot(name="head (m)").axes
    lines, found = curves(main), posterior.at([[0.7]])
    centre = lines["posterior mode" if make is laplace else "posterior mean"]
    assert centre(0.7) == pytest.approx(found.mean, abs=0.005)
    assert band_at(main, 0.7) == pytest.approx(np.ravel(found.interval(0.95)), abs=0.02)
    assert next(iter(curves(spread).values()))(0.7) == pytest.approx(found.sd, rel=0.01)
    assert lines["readings"](POINTS) == pytest.approx(VALUES) and main.get_ylabel() == "head (m)"


def test_a_transform_applies_to_the_band_the_truth_and_the_readings():
    posterior = gaussian()
    (panel,) = posterior.plot(transform=np.exp, truth=1.0, level=0.5).axes
    lines, found = curves(panel), posterior.at([[0.7]])
    assert lines["posterior median"](0.7) == pytest.approx(np.exp(found.mean), rel=0.005)
    assert band_at(panel, 0.7) == pytest.approx(np.exp(np.ravel(found.interval(0.5))), rel=0.01)
    assert lines["truth"](0.3) == pytest.approx(np.e) and panel.get_ylabel() == "exp(u)"
    assert lines["readings"](POINTS) == pytest.approx(np.exp(VALUES))


def test_a_constant_trend_is_added_and_any_other_is_taken_off_the_readings():
    problem, level = on_line(sd=0.01, covariates=np.ones((3, 1)))
    lines = curves(problem.condition(level.with_values(VALUES + 100)).plot().axes[0])
    assert lines["posterior mean"](POINTS) == pytest.approx(VALUES + 100, abs=0.01)
    problem, slope = on_line(sd=0.01, covariates=POINTS)
    lines = curves(problem.condition(slope.with_values(VALUES + 100 * POINTS[:, 0])).plot().axes[0])
    readings = lines["readings less the trend"](POINTS)
    assert lines["posterior mean, without the trend"](POINTS) == pytest.approx(readings, abs=0.01)


@pytest.mark.parallel
def test_maps_of_u_and_the_state_are_saved_once_and_show_in_a_notebook(shared_tmp_path):
    space = bf.Space(box_mesh([8, 8], comm=WORLD))
    prior = bf.matern(space, range=0.8)
    sensors = bf.Sensors(space, [[0.3, 0.4], [0.6, 0.7]], [0.02, 0.03], 0.01)
    posterior = bf.InverseProblem(A=space.laplacian(), prior=prior).condition(sensors)
    names = {"u": "source", "state": "head"}
    figure = posterior.plot(shared_tmp_path / "a.png", of=["u", "state"], name=names, threshold=0.5)
    of_u = "posterior mean", "posterior sd", "probability above 0.5"
    assert titles(figure) == [f"source: {x}" for x in of_u] + [f"head: {x}" for x in of_u[:2]]
    assert (shared_tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    figure = prior.plot()
    assert titles(figure) == ["u: prior sd", "u: prior sample 1", "u: prior sample 2"]
    figure.savefig(own := shared_tmp_path / f"{WORLD.rank}.png", dpi=10)
    assert own.exists() == (WORLD.rank == 0) and figure._repr_png_().startswith(b"\x89PNG")


def test_the_parts_of_a_joint_prior_and_the_components_of_a_vector_follow_each_other():
    domain = box_mesh([6, 6], comm=WORLD)
    space, flow = bf.Space(domain), bf.Space(domain, shape=(2,))
    wall = bf.facet_space(space, lambda x: np.isclose(x[1], 1))
    parts = {
        "flow": bf.matern(flow, range=1),
        "flux": bf.matern(wall, range=1),
        "rate": bf.independent(bf.scalar_space(space, 2), sd=[1, 3], mean=[5, 7]),
    }
    figure = bf.Joint(parts).plot(samples=0, name={"flux": "heat flux"})
    assert titles(figure) == [
        f"flow, {a} component: prior {x}" for a in "xy" for x in ("mean", "sd")
    ]
    *_, flux, _, rate = figure.axes
    assert flux.get_ylabel() == "heat flux"
    assert [x.get_text() for x in rate.get_yticklabels()] == ["rate[0]", "rate[1]"]
    ends = np.array(rate.collections[0].get_segments())[..., 0]
    assert ends == pytest.approx(np.array([[5], [7]]) + np.outer([1, 3], [-1.96, 1.96]), abs=1e-3)


def test_the_sine_basis_and_the_mesh_free_process_are_drawn():
    A0 = SineSpace(30).laplacian()
    posterior = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2)).condition(0.01, n=1e6)
    drawn = curves(posterior.plot().axes[0])["posterior mean"](POINTS)
    assert drawn == pytest.approx(posterior.at(POINTS).mean, rel=1e-3)
    free = bf.MeshFreeSpace(bf.Space(box_mesh([20], comm=WORLD)), POINTS)
    prior = bf.matern(free, range=0.4, sd=2)
    posterior = bf.InverseProblem(prior=prior).condition(bf.Sensors(free, POINTS, VALUES, 0.01))
    assert curves(posterior.plot().axes[0])["posterior mean"](0.5) == pytest.approx(2, abs=0.01)
    assert curves(prior.plot().axes[1])["prior sd"](POINTS) == pytest.approx(2)


def test_an_unknown_and_a_state_in_time_are_drawn():
    space = bf.Space(box_mesh([12], comm=WORLD))
    prior = bf.space_time_matern(space, range=0.6, time_range=1, times=np.linspace(0, 1, 6))
    u = fem.Function(space.V)
    model = bf.Transient(space, unknown=u, source=u, times=prior.times)
    sensors = bf.TimeSensors.grid(space, POINTS, [0.5, 1], np.full((2, 3), 0.05), sd=0.01)
    posterior = bf.InverseProblem(forward=model, prior=prior).condition(sensors)
    in_x_and_t = posterior.plot()
    assert titles(in_x_and_t) == ["u: posterior mean", "u: posterior sd"]
    assert in_x_and_t.axes[0].get_ylabel() == "t"
    between_knots = curves(posterior.plot(times=0.25, truth=lambda t: 4 * t).axes[0])
    expected = posterior.at([[0.45]], of=prior.at_time(0.25)).mean
    assert between_knots["posterior mean"](0.45) == pytest.approx(expected, rel=1e-4)
    assert between_knots["truth"](0.5) == pytest.approx(1)
    panels = posterior.plot(of="state", rtol=0.2).axes[::2]
    assert [panel.get_title("right") for panel in panels] == ["t = 0.5", "t = 1"]
    expected = posterior.at([[0.5]], of=model.at(1)).mean
    assert curves(panels[1])["posterior mean"](0.5) == pytest.approx(expected, rel=0.01)


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"path": "picture.txt"}, "must end in one of"),
        ({"of": []}, "at least one field"),
        ({"level": 95}, "level"),
        ({"name": 3}, "must be text"),
        ({"sensors": [[0.1, 0.2]]}, "shape"),
        ({"times": [1.0]}, "does not vary in time"),
        ({"truth": ufl.as_vector([1, 2])}, "the truth"),
    ],
)
def test_bad_arguments_are_refused_by_cause(keywords, words):
    with pytest.raises(bf.InputError, match=words):
        gaussian().plot(**keywords)


@pytest.mark.parallel
def test_reprs_show_the_users_numbers_and_need_no_other_rank():
    problem, sensors = on_line(sd=[0.1, 0.1, 0.25])
    posterior, A0 = problem.condition(sensors, tau=3), sensors.space.laplacian()
    of_sensors = "3 readings", "values 0.5 to 2", "sd 0.1 to 0.25"
    of_prior = "range=0.4", "sd=2", "smoothness=1.5"
    expected = [
        (sensors, of_sensors),
        (problem.prior, of_prior),
        (problem, ("41 unknowns", *of_prior)),
        (posterior, ("41 unknowns", "tau=3", *of_sensors, *of_prior)),
        (bf.Gaussian(4 * A0**-2, mean=7), ("4 * A0**-2", "mean=7")),
        (bf.Normal(np.arange(2.0), np.float64(0.5)), ("mean=[0, 1], sd=0.5",)),
        (sensors.space.region(lambda x: x[0] < 0.5).observing(1.0), ("with values",)),
    ]
    if WORLD.rank == 0:
        for shown, parts in expected:
            assert all(part in repr(shown) for part in parts), repr(shown)
