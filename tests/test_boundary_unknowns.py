"""Unknowns on a wall against sine series, over draws from the prior, and with many readings."""

import numpy as np
import pytest
import ufl
from dolfinx import fem
from weak_forms import (
    BOTTOM,
    LEFT,
    TIGHT,
    TOP,
    adjoint_gap,
    assert_matches,
    box_space,
    dense_posterior,
    gathered,
    measures,
    random_points,
)

import bayes_fem as bf
from bayes_fem.learning import Parameter
from bayes_fem.linalg.options import SolverOptions

pytestmark = pytest.mark.filterwarnings("ignore:the mesh is too coarse")


def top_wall(space, wall=bf.Neumann, **terms):
    """The unknown on the top of the square, whose other sides are at zero."""
    top = bf.facet_space(space, TOP)
    u = fem.Function(top.V)
    walls = {TOP: wall(u), "others": bf.Dirichlet()}
    return top, bf.PDE.advection_diffusion(space, unknown=u, walls=walls, **terms)


def series_posterior(wall, points, sd, places, alpha=1.5, tau=10.0):
    """Readings, and the mean and sd at places on the top, from sines and no mesh."""
    k, (x, y) = np.pi * np.arange(1, 2001), points.T[:, :, None]
    rising = np.exp(k * (y - 1)) - np.exp(-k * (y + 1))
    scale = k * (1 + np.exp(-2 * k)) if wall is bf.Neumann else 1 - np.exp(-2 * k)
    roots = tau * k**-alpha * np.sqrt(2)
    seen, shown = roots * np.sin(k * x) * rising / scale, roots * np.sin(np.outer(places, k))
    generator = np.random.default_rng(1)
    values = seen @ generator.standard_normal(len(k)) + sd * generator.standard_normal(len(points))
    across = shown @ seen.T
    gain = np.linalg.solve(seen @ seen.T + sd**2 * np.eye(len(points)), across.T).T
    return values, gain @ values, np.sqrt((shown**2).sum(axis=1) - np.vecdot(gain, across))


@pytest.mark.parametrize(("wall", "sd"), [(bf.Neumann, 1e-3), (bf.Dirichlet, 1e-2)])
def test_a_flux_and_a_wall_value_agree_with_a_sine_series(wall, sd):
    space, places = box_space(32, degree=2), np.linspace(0.03, 0.97, 25)
    points = random_points(30) * [1, 0.4] + [0, 0.5]
    values, mean, deviation = series_posterior(wall, points, sd, places)
    top, model = top_wall(space, wall)
    problem = bf.InverseProblem(forward=model, prior=bf.Gaussian(top.laplacian() ** -1.5))
    posterior = problem.condition(bf.Sensors(space, points, values, sd), tau=10.0)
    on_top = np.column_stack([places, np.ones(25)])
    assert np.abs((bf.evaluate(posterior.mean, on_top) - mean) / deviation).max() < 0.05
    np.testing.assert_allclose(posterior.at(on_top).sd, deviation, rtol=0.03)
    np.testing.assert_allclose(bf.evaluate(posterior.std().value, on_top), deviation, rtol=0.03)


def flux_and_level(space):
    top, level = bf.facet_space(space, TOP), bf.scalar_space(space)
    unknowns = {"flux": fem.Function(top.V), "level": fem.Function(level.V)}
    walls = {TOP: bf.Neumann(unknowns["flux"]), BOTTOM: bf.Dirichlet(unknowns["level"])}
    model = bf.PDE.advection_diffusion(space, unknown=unknowns, walls=walls)
    flux = bf.Gaussian(20 * top.laplacian(walls=bf.Neumann(), reaction=9.0) ** -1)
    return model, bf.Joint({"flux": flux, "level": bf.independent(level, 2.0, mean=1.0)})


def test_intervals_cover_as_they_should_over_draws_from_the_prior():
    space = box_space(6)
    (model, prior), sensors = flux_and_level(space), bf.Sensors(space, random_points(6), sd=0.02)
    problem, scores = bf.InverseProblem(forward=model, prior=prior), []
    sd = prior.space.vector(problem.condition(sensors.with_zeros()).std().value)
    for seed, truth in enumerate(prior.sample(200, 0)):
        posterior = problem.condition(problem.simulate(truth, sensors=sensors, seed=seed))
        scores.append((prior.space.vector(posterior.mean) - prior.space.vector(truth)) / sd)
    # The mean square of 200 standard normals has the sd 0.1.
    np.testing.assert_allclose(np.mean(np.square(scores), axis=0), 1, atol=0.3)
    assert 0.93 < np.mean(np.abs(scores) < 1.96) < 0.97


@pytest.mark.parallel
def test_the_parts_of_a_joint_unknown_are_views():
    space = box_space(6)
    model, prior = flux_and_level(space)
    flux, level, place = prior.part("flux"), prior.part("level"), [[0.5, 1.0]]
    data = [
        bf.Sensors(space, random_points(6), np.arange(6.0) / 10, sd=0.05),
        bf.Sensors(flux.range, [[0.2, 1.0]], [0.7], sd=1e-4, of=flux),
    ]
    posterior = bf.InverseProblem(forward=model, prior=prior).condition(data)
    assert posterior.at([[0.2, 1.0]], of=flux).mean == pytest.approx(0.7, abs=1e-3)
    both, draws = posterior.std().value, posterior.sample(500, 1)
    for name, part in (("flux", flux), ("level", level)):
        own, at = posterior.std(of=part), posterior.at(place, of=part)
        assert own.exact
        np.testing.assert_allclose(own.value.x.array, both[name].x.array)
        np.testing.assert_allclose(posterior.mean_of(part).x.array, posterior.mean[name].x.array)
    assert level.range.values(both["level"]) == pytest.approx(at.sd)
    drawn = gathered(prior.space, draws.vectors[:, prior.space.places["level"]])
    assert level.range.values(draws[7]["level"]) == pytest.approx(1 + drawn[7])
    assert np.std(drawn) == pytest.approx(at.sd[0], rel=0.12)
    lower, _ = posterior.band()
    assert level.range.values(lower.value["level"]) == pytest.approx(at.interval(0.95)[0])
    assert posterior.functional({"flux": None, "level": [2.0]}).sd == pytest.approx(2 * at.sd[0])
    with pytest.raises(bf.InputError, match=r"of=prior.part\('flux'\)"):
        posterior.at(place)


@pytest.mark.parallel
def test_thousands_of_readings_give_what_their_averages_do():
    space, points = box_space(12), random_points(40)
    top, model = top_wall(space)
    prior = bf.Gaussian(100 * top.laplacian() ** -1.5)
    values = np.random.default_rng(0).normal(0.1 * points[:, 1], 0.01, (100, 40))
    few, many = (
        bf.InverseProblem(forward=model, prior=prior).condition(sensors)
        for sensors in (
            bf.Sensors(space, points, values.mean(axis=0), sd=0.001),
            bf.Sensors(space, np.tile(points, (100, 1)), values.ravel(), sd=0.01),
        )
    )
    assert many.solver == "low-rank"
    for of in ("u", "state"):
        np.testing.assert_allclose(
            many.std(of=of).value.x.array, few.std(of=of).value.x.array, 1e-6
        )
    np.testing.assert_allclose(many.mean.x.array, few.mean.x.array, atol=1e-6)


@pytest.mark.parametrize("sd", [1e-2, 1e-5])
def test_the_general_solver_bounds_the_error_of_its_sd(sd):
    space, points = box_space(14), random_points(150)
    u, x = fem.Function(space.V), ufl.SpatialCoordinate(space.mesh)
    model = bf.PDE.advection_diffusion(space, unknown=u, source=u * ufl.exp(-9 * x[0]))
    prior, sensors = (
        bf.matern(space, range=0.5, sd=10),
        bf.Sensors(space, points, 0 * points[:, 0], sd),
    )
    exact, found = (
        bf.InverseProblem(forward=model, prior=prior, solver=name).condition(sensors).std(rtol=0.05)
        for name in ("low-rank", "general")
    )
    assert exact.exact
    gaps = np.abs(found.value.x.array - exact.value.x.array)
    assert (gaps <= found.error.x.array + 1e-5 * exact.value.x.array).all()
    assert (found.error.x.array <= 0.05 * found.value.x.array).all()


@pytest.mark.parallel
@pytest.mark.parametrize(
    "terms", [{"diffusivity": {1: 1.0, 2: 1e9}}, {"diffusivity": 0.02, "velocity": (1.0, -0.5)}]
)
def test_multigrid_and_factors_agree(terms):
    _, model = top_wall(box_space(24), **terms)
    iterative = SolverOptions(1e-10, "iterative")
    iterated = model.range.vector(model.state(1.0, iterative))
    assert adjoint_gap(model, iterative) < 1e-8 and not model.frozen().solver.inverse.is_factorised
    direct = model.range.vector(model.state(1.0, SolverOptions(1e-10, "direct")))
    iterated, direct = (gathered(model.range, each) for each in (iterated, direct))
    np.testing.assert_allclose(iterated, direct, atol=1e-8 * direct.max())


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_a_conductive_layer_keeps_its_digits(method):
    space = box_space(24)
    number = bf.scalar_space(space)
    u = fem.Function(number.V)
    walls = {LEFT: bf.Dirichlet(), LEFT + 1: bf.Neumann(u)}
    model = bf.PDE.advection_diffusion(space, unknown=u, diffusivity={1: 1, 2: 1e10}, walls=walls)
    state = model.state(3.0, SolverOptions(1e-9, method))
    assert bf.evaluate(state, [[0.25, 0.3], [0.9, 0.7]]) == pytest.approx([0.75, 1.5], rel=1e-8)


@pytest.mark.parallel
def test_a_model_follows_its_constants_and_a_posterior_does_not():
    space = box_space(6)
    conductivity, heating = fem.Constant(space.mesh, 1.0), fem.Function(space.V)
    top, model = top_wall(space, diffusivity=conductivity, source=heating)
    problem = bf.InverseProblem(forward=model, prior=bf.Gaussian(top.laplacian() ** -1))
    sensors, place = bf.Sensors(space, random_points(4), np.ones(4), sd=0.01), [[0.5, 0.5]]
    posterior, first, solver = (
        problem.condition(sensors),
        problem.forward(1.0),
        model.frozen().solver,
    )
    before = posterior.at(place, of="state")
    heating.x.array[:] = 1
    assert bf.evaluate(problem.forward(0.0), place) > 0.05 and model.frozen().solver is solver
    heating.x.array[:], conductivity.value = 0, 4.0
    np.testing.assert_allclose(4 * problem.forward(1.0).x.array, first.x.array, atol=1e-9)
    assert posterior.at(place, of="state").sd == pytest.approx(before.sd, rel=1e-9)


def test_fits_leaving_out_and_design_work_with_an_unknown_on_a_wall():
    space, points = box_space(8), random_points(40) * [1, 0.3] + [0, 0.7]
    top, model = top_wall(space)

    def problem(range):
        return bf.InverseProblem(forward=model, prior=bf.matern(top, range=range, smoothness=1.5))

    known = problem(0.5)
    truth = known.sample_prior(1, 0, tau=3.0)[0]
    sensors = known.simulate(truth, sensors=bf.Sensors(space, points), n=1e6, seed=0)
    fitted = bf.fit(problem, sensors, parameters={"range": Parameter(0.3, 0.05, 5.0)})
    assert fitted.n**-0.5 == pytest.approx(1e-3, rel=0.3)
    left = bf.leave_one_out(known, sensors, n=1e6, tau=3.0)
    without = known.condition(sensors.subset(np.arange(1, 40)), n=1e6, tau=3.0)
    assert left.predictions[0] == pytest.approx(without.at(points[:1], of="state").mean[0])
    chosen = bf.design(known, bf.Sensors(space, points, sd=1e-3), 3, tau=3.0)
    before, after = (
        known.condition(each, tau=3.0).trace().value
        for each in ([], bf.Sensors(space, points[chosen.indices], np.zeros(3), 1e-3))
    )
    assert before - after == pytest.approx(chosen.gains.sum(), rel=1e-4)


def refused(space):
    top, (dx, ds) = bf.facet_space(space, TOP), measures(space)
    z, u, c, v = *(fem.Function(s.V) for s in (space, top, space)), ufl.TestFunction(space.V)
    a = ufl.inner(ufl.grad(z), ufl.grad(v)) * dx + z * v * dx
    other = fem.Function(box_space(2).V)

    def solve(F, unknown=u, **more):
        return bf.PDE(F, state=z, unknown=unknown, **more).state(1.0, TIGHT)

    return {
        "appears nowhere": lambda: solve(a - v * dx),
        "only through a step": lambda: solve(a - ufl.conditional(c > 0, 1, 0) * v * dx, c),
        "over cells": lambda: solve(a - u * v * dx),
        "its gradient": lambda: solve(a - u.dx(0) * v * ds),
        "another mesh": lambda: solve(a, other),
        "no effect": lambda: solve(a - u * v * ds(BOTTOM)),
        "no trial function": lambda: solve(ufl.TrialFunction(space.V) * v * dx),
        "state appears nowhere": lambda: solve(u * v * ds),
        "any constant can be added": lambda: solve(a - z * v * dx - u * v * ds),
        "known Constant": lambda: top_wall(space)[1].experiment(values={c: 1.0}),
        "space of the prior": lambda: bf.InverseProblem(
            forward=top_wall(space)[1], prior=bf.matern(space, range=1)
        ),
        "needs a zone_space": lambda: bf.independent(space, 1.0),
        "or 2 of them": lambda: bf.independent(bf.zone_space(space), [1, 2, 3]),
        "no facet has been chosen": lambda: bf.facet_space(space, lambda x: x[0] > 2),
        "infinite variance": lambda: bf.Joint([bf.Gaussian(top.laplacian() ** -0.5)]),
    }


@pytest.mark.parallel
def test_a_model_that_cannot_be_stated_gets_one_clear_error():
    for cause, make in refused(box_space(3)).items():
        with pytest.raises(bf.InputError, match=cause):
            make()


@pytest.mark.parallel
def test_the_error_of_the_mesh_is_that_against_the_series():
    space, places = box_space(8), (np.arange(200) + 0.5) / 200
    points = random_points(30) * [1, 0.4] + [0, 0.5]
    values, mean, deviation = series_posterior(bf.Neumann, points, 1e-2, places)
    top, model = top_wall(space)
    problem = bf.InverseProblem(forward=model, prior=bf.Gaussian(top.laplacian() ** -1.5))
    posterior = problem.condition(bf.Sensors(space, points, values, 1e-2), tau=10.0)
    on_top, estimate = np.column_stack([places, np.ones(200)]), posterior.mesh_error()
    for field, exact, share in (
        (posterior.mean, mean, estimate.mean),
        (posterior.std().value, deviation, estimate.std),
    ):
        error = np.linalg.norm(bf.evaluate(field, on_top) - exact) / np.linalg.norm(deviation)
        assert error / 1.5 < share < 1.5 * error


@pytest.mark.parametrize(("rate", "solver"), [(3.0, "block-factors"), (9.0, "low-rank")])
def test_a_source_with_a_mild_weight_suits_the_block_solvers(rate, solver):
    space, points = box_space(8), random_points(60)
    u, x = fem.Function(space.V), ufl.SpatialCoordinate(space.mesh)
    source = 1e5 * u * ufl.exp(-fem.Constant(space.mesh, rate) * x[0]) + 1
    walls = {LEFT: bf.Dirichlet(2.0), TOP: bf.Robin(1.0)}
    model = bf.PDE.advection_diffusion(space, unknown=u, source=source, walls=walls)
    prior = bf.Gaussian(1e-8 * space.laplacian(walls=bf.Neumann(), reaction=9.0) ** -2, mean=1e-5)
    problem, values = bf.InverseProblem(forward=model, prior=prior), 2 + points[:, 0] / 10
    posterior = problem.condition(bf.Sensors(space, points, values, sd=0.01))
    assert posterior.solver == solver
    dense = dense_posterior(prior, lambda u: bf.evaluate(problem.forward(u), points), values, 0.01)
    assert_matches(posterior, dense)


def test_hierarchical_bayes_for_a_joint_unknown_recovers_the_level():
    space = box_space(6)
    model, prior = flux_and_level(space)
    problem, truth = bf.InverseProblem(forward=model, prior=prior), {"flux": 0.5, "level": 3.0}
    sensors = problem.simulate(truth, sensors=bf.Sensors(space, random_points(20)), n=1e4, seed=0)
    level = bf.hierarchical(problem, sensors).at([[0.5, 0.5]], of=prior.part("level"))
    assert abs(level.mean - 3) < 3 * level.sd < 0.05
