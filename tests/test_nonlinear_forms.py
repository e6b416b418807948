"""Weak forms that are nonlinear in the unknown, the state or both."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem
from scipy.optimize import brentq
from ufl import dot, exp, grad, inner
from weak_forms import (
    BOTTOM,
    LEFT,
    RIGHT,
    TIGHT,
    TOP,
    WORLD,
    adjoint_gap,
    box_space,
    measures,
    random_points,
)

import bayes_fem as bf
from bayes_fem.linalg.matrix import global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.pde import Prescribed, level_set

pytestmark = pytest.mark.filterwarnings("ignore:the mesh is too coarse")


def symbols(space, unknowns=None):
    return fem.Function(space.V), fem.Function((unknowns or space).V), ufl.TestFunction(space.V)


def darcy(space):
    z, u, v = symbols(space)
    F = exp(u) * inner(grad(z), grad(v)) * ufl.dx - v * ufl.dx
    return bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(lambda x: x[1], [BOTTOM, TOP])]), z, u


def everywhere(space):
    """Unknowns of each kind, in an equation that is not linear in the state either."""
    (dx, ds), z, v = measures(space), fem.Function(space.V), ufl.TestFunction(space.V)
    spaces = [
        bf.cell_space(space, 2),
        bf.facet_space(space, TOP),
        bf.zone_space(bf.facet_space(space, [RIGHT, TOP])),
        bf.scalar_space(space, 2),
        bf.facet_space(space, LEFT),
    ]
    k, h, zones, c, g = given = [fem.Function(each.V) for each in spaces]
    F = exp(k + c[0]) * (1 + z**2) * inner(grad(z), grad(v)) * dx + exp(h * zones) * z * v * ds
    bcs = [Prescribed(exp(g * c[1]), LEFT), Prescribed(2 * c[1] + 1, BOTTOM)]
    return bf.PDE(F, state=z, unknown=given, bcs=bcs)


def built_in(space):
    u = fem.Function(space.V)
    return bf.PDE.advection_diffusion(
        space,
        unknown=u,
        diffusivity=level_set(u, 0.05, 0.2, width=0.5),
        velocity=(1 + u, 0.5),
        q=exp(u),
        source=exp(-u),
        walls={LEFT: bf.Dirichlet(ufl.sin(u)), TOP: bf.Robin(exp(u), 1.0)},
    )


def flux_view(space):
    model, z, u = darcy(space)
    return model.view(-exp(u) * grad(z))


def free_body(space):
    """A null space, with a source that cannot be balanced."""
    z, u, v = symbols(space)
    F = (
        exp(u) * inner(grad(z), grad(v)) * ufl.dx
        - ufl.SpatialCoordinate(space.mesh)[0] * v * ufl.dx
    )
    return bf.PDE(F, state=z, unknown=u, null_space=[1.0])


def cavity(space):
    """Navier–Stokes with an unknown viscosity."""
    parts = [("Lagrange", "triangle", 2), ("Lagrange", "triangle", 1)]
    parts = [basix.ufl.element(*parts[0], shape=(2,)), basix.ufl.element(*parts[1])]
    W = fem.functionspace(space.mesh, basix.ufl.mixed_element(parts))
    z, u = fem.Function(W), fem.Function(space.V)
    (w, p), (v, q) = ufl.split(z), ufl.TestFunctions(W)
    F = 0.05 * exp(u) * inner(grad(w), grad(v)) + dot(grad(w) * w, v)
    F = (F - p * ufl.div(v) - q * ufl.div(w)) * ufl.dx
    lid = Prescribed((lambda x: 4 * x[0] * (1 - x[0]) * x[1], 0.0), part=0)
    return bf.PDE(F, state=z, unknown=u, bcs=[lid], null_space=[(0, 0, 1)])


def reactions(space):
    return darcy(space)[0].frozen().reactions


MODELS = [everywhere, built_in, flux_view, reactions, free_body, cavity]


def random_vector(space, seed):
    return np.random.default_rng([seed, WORLD.rank]).uniform(-0.5, 0.5, len(space.root_volumes))


@pytest.mark.parallel
@pytest.mark.parametrize("make", MODELS)
def test_the_tangent_leaves_a_remainder_of_second_order(make):
    model = make(box_space(4)).frozen()
    domain, states = model.domain, model.range.whole
    u, step = random_vector(domain, 0), random_vector(domain, 1)
    tangent = model.linearised(domain.function(u), TIGHT)
    assert tangent.is_linear
    assert not model.is_linear

    def remainder(size):
        moved = domain.function(u + size * step)
        exact, linear = (states.vector(x.state(moved, TIGHT)) for x in (model, tangent))
        return global_norm(WORLD, exact - linear)

    assert remainder(1e-2) / remainder(1e-3) == pytest.approx(100, rel=0.03)
    assert adjoint_gap(tangent) < 1e-9
    # One vector takes another way than a block does.
    adjoint = model.linearised(domain.function(u), TIGHT).linearise(None, TIGHT).apply_adjoint
    dual = random_vector(model.range, 2)
    alone, among = adjoint(dual), adjoint(np.array([dual, dual]))[0]
    assert global_norm(WORLD, alone - among) < 1e-10 * global_norm(WORLD, alone)


def test_the_sparse_matrices_of_a_tangent_give_its_derivative():
    model = darcy(box_space(3))[0].frozen()
    tangent, step = model.at(random_vector(model.domain, 0), TIGHT), random_vector(model.domain, 1)
    equation, change = tangent.state_equation, tangent.linearise(None, TIGHT).apply(step)
    np.testing.assert_allclose(equation.matrix @ change, equation.load @ step, atol=1e-13)
    whole = tangent.equations
    gaps = whole.matrix @ tangent.z - whole.source - whole.load @ tangent.u
    np.testing.assert_allclose(whole.free.restrict(gaps), 0, atol=1e-13)


def state_error(model, u, exact, options=TIGHT):
    state, space = model.state(u, options), model.range.whole
    return space.norm(space.combined([(1.0, state), (-1.0, exact)]))


def test_a_manufactured_solution_converges_at_the_order_of_the_elements():
    def error(cells):
        space = box_space(cells, degree=2)
        (z, u, _), x = symbols(space), ufl.SpatialCoordinate(space.mesh)
        exact, field = ufl.sin(3 * x[0]) * exp(x[1]), 2 * x[0] * x[1]
        source = -ufl.div(exp(field) * (1 + exact**2) * grad(exact)) + field * exact.dx(0)
        model = bf.PDE.advection_diffusion(
            space,
            unknown=u,
            state=z,
            diffusivity=exp(u) * (1 + z**2),
            velocity=(u, 0.0),
            source=source,
            walls=bf.Dirichlet(exact),
        )
        return state_error(model, field, exact)

    assert error(8) / error(16) > 7.5


@pytest.mark.parallel
@pytest.mark.parametrize("contrast", [1e2, 1e13])
def test_layers_of_any_contrast_give_the_heads_and_the_flux_of_resistances_in_series(contrast):
    space = box_space(12)
    x, number = ufl.SpatialCoordinate(space.mesh), bf.scalar_space(space)
    z, c, v = symbols(space, number)
    u = ufl.conditional(abs(x[0] - 0.5) < 0.25, c, 0)
    F = exp(u) * inner(grad(z), grad(v)) * ufl.dx
    model = bf.PDE(F, state=z, unknown=c, bcs=[Prescribed(lambda x: x[0], [LEFT, RIGHT])])
    layers = np.log(contrast)
    flux = 2 / (1 + 1 / contrast)
    heads = [0, flux / 4, 1 - flux / 4, 1]
    assert state_error(model, layers, lambda x: np.interp(x[0], [0, 0.25, 0.75, 1], heads)) < 1e-9
    problem = bf.InverseProblem(forward=model, prior=bf.independent(number, sd=1.0), rtol=1e-9)
    gauges = problem.simulate(
        layers, sensors=bf.Integrals.fluxes(model, [LEFT, RIGHT], sd=1e-12), seed=0
    )
    np.testing.assert_allclose(gauges.values, [flux, -flux], rtol=1e-8)


def test_upwinding_follows_an_unknown_velocity():
    space = box_space(16)
    speeds = bf.scalar_space(space)
    speed, walls = fem.Function(speeds.V), {LEFT: bf.Dirichlet(0.0), RIGHT: bf.Dirichlet(1.0)}
    model = bf.PDE.advection_diffusion(space, unknown=speed, velocity=(speed, 0.0), walls=walls)
    x = np.linspace(0.1, 0.8, 15)
    for peclet in (0.5, 1e4):
        found = bf.evaluate(model.state(peclet, TIGHT), np.column_stack([x, 0 * x + 0.5]))
        exact = (np.exp(peclet * (x - 1)) - np.exp(-peclet)) / -np.expm1(-peclet)
        np.testing.assert_allclose(found, exact, atol=1e-3)


@pytest.mark.parallel
def test_newton_follows_a_solution_up_to_its_turning_point_and_survives_past_it():
    """Bratu's equation, −z″ = u exp(z), has a solution only up to u = 3.5138."""
    space = box_space(8, degree=2)
    z, u, v = symbols(space, numbers := bf.scalar_space(space))
    F = (inner(grad(z), grad(v)) - u * exp(z) * v) * ufl.dx
    model = bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(0.0, [LEFT, RIGHT])])
    assert model.domain is numbers

    def error(load):
        root = brentq(lambda t: t - np.sqrt(2 * load) * np.cosh(t / 4), 0, 4.79)
        peak = bf.evaluate(model.state(load, TIGHT), [[0.5, 0.5]])[0]
        return abs(peak - 2 * np.log(np.cosh(root / 4)))

    assert error(3.5) < 1e-3
    with pytest.raises(bf.ConvergenceError, match="no state was found"):
        model.state(3.6, TIGHT)
    assert error(1.0) < 1e-5
    assert state_error(model, 0.0, 0.0) < 1e-14


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_newton_converges_from_afar_in_any_units(scale):
    """With the diffusivity exp(u z), the function exp(u z) is linear in x."""
    space = box_space(20, degree=2)
    (z, u, v), unit = symbols(space), fem.Constant(space.mesh, scale)
    F = exp(u * z / unit) * inner(grad(z), grad(v)) * ufl.dx
    bcs = [Prescribed(lambda x: scale * x[0], [LEFT, RIGHT])]
    state = bf.PDE(F, state=z, unknown=u, bcs=bcs).state(4.0, TIGHT)
    exact = np.log1p(np.expm1(4.0) / 2) / 4
    assert bf.evaluate(state, [[0.5, 0.5]])[0] / scale == pytest.approx(exact, rel=1e-3)


def test_newton_converges_in_each_field_whatever_their_sizes():
    space = box_space(2, shape=(3,))
    (z, u, v), tiny = symbols(space, number := bf.scalar_space(space)), 1e-12
    F = ((z[0] - 1 / tiny) * v[0] + (exp(z[1] / tiny) - u) * v[1] + z[2] * v[2]) * ufl.dx
    model = bf.PDE(F, state=z, unknown=u)
    found = model.state(number.interpolate(1e3), TIGHT).x.array.reshape(-1, 3)
    np.testing.assert_allclose(found, [[1 / tiny, tiny * np.log(1e3), 0]] * len(found), rtol=1e-9)


def test_vectors_may_have_constant_components():
    space = box_space(2, shape=(2,))
    z, u, v = symbols(space, number := bf.scalar_space(space))
    for value in (u, exp(u)):
        wall = Prescribed(ufl.as_vector([value, 0]))
        model = bf.PDE(inner(grad(z), grad(v)) * ufl.dx, state=z, unknown=u, bcs=[wall])
        view, size = model.view(ufl.as_vector([0, z[0] * u, 2])), 1.0 if value is u else np.e
        found = view.linearised(number.interpolate(1.0), TIGHT).state(1.5, TIGHT)
        np.testing.assert_allclose(bf.evaluate(found, [[0.5, 0.5]]), [[0, 2 * size, 2]])


def test_a_negative_diffusivity_has_no_state():
    space = box_space(3)
    u = fem.Function(space.V)
    model = bf.PDE.advection_diffusion(space, unknown=u, diffusivity=1 + u, source=1.0)
    with pytest.raises(bf.ConvergenceError, match="diffusivity is negative"):
        model.state(lambda x: -1.5 * x[0], TIGHT)


def test_an_equation_that_is_singular_at_zero_takes_a_guess():
    """In an unconfined aquifer, the square of the head is linear in x."""
    space = box_space(8, degree=2)
    (z, u, v), bcs = symbols(space), [Prescribed(lambda x: 1 + x[0], [LEFT, RIGHT])]
    F = exp(u) * z * inner(grad(z), grad(v)) * ufl.dx
    with pytest.raises(bf.ConvergenceError, match="guess"):
        bf.PDE(F, state=z, unknown=u, bcs=bcs).state(0.0, TIGHT)
    model = bf.PDE(F, state=z, unknown=u, bcs=bcs, guess=1.0)
    assert state_error(model, 0.0, lambda x: np.sqrt(1 + 3 * x[0])) < 1e-4


@pytest.mark.parallel
def test_overflow_on_one_rank_is_a_convergence_error_on_all():
    model = darcy(box_space(4))[0]
    with pytest.raises(bf.ConvergenceError, match="NaN or infinite"):
        model.state(lambda x: 1e4 * (x[0] + x[1] < 0.1), TIGHT)
    with pytest.raises(bf.ConvergenceError, match="singular"):
        model.state(-1e4, TIGHT)


def test_an_unknown_counts_as_zero_outside_its_facets_and_cells():
    space = box_space(4)
    (dx, ds), wall, half = measures(space), bf.facet_space(space, RIGHT), bf.cell_space(space, 2)
    (z, k, v), h = symbols(space, half), fem.Function(wall.V)
    F = exp(k) * inner(grad(z), grad(v)) * dx + exp(h) * z * v * ds((LEFT, RIGHT)) - v * ds(LEFT)
    model = bf.PDE(F, state=z, unknown=[k, h])
    resistances = np.cumsum([0, 1, 0.5, 0.5 / 4, 1 / 3])
    heads = 1 - resistances[1:4] / resistances[-1]
    assert (
        state_error(model, np.log([4, 3]).tolist(), lambda x: np.interp(x[0], [0, 0.5, 1], heads))
        < 1e-10
    )


@pytest.mark.parallel
def test_experiments_share_their_factors_and_frozen_models_keep_their_values():
    space = box_space(4)
    (z, u, v), wall = symbols(space), fem.Constant(space.mesh, 1.0)
    inflow, (_, ds) = fem.Constant(space.mesh, 2.0), measures(space)
    F = exp(u) * inner(grad(z), grad(v)) * ufl.dx - inflow * v * ds(RIGHT)
    model = bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(wall * exp(u), LEFT)])
    other, frozen = model.experiment(values={inflow: 6.0}), model.frozen()
    inflow.value, wall.value = 4.0, 0.5
    for each, left, slope in [(frozen, 2, 1), (model, 1, 2), (other, 1, 3)]:
        assert state_error(each, np.log(2), lambda x: left + slope * x[0]) < 1e-10  # noqa: B023
    assert len({each.linearised(0.3, TIGHT).solver for each in (frozen, model, other)}) == 1
    assert not u.x.array.any()
    assert not z.x.array.any()


@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_tangents_of_a_large_problem_stay_valid_while_others_are_made(method):
    model, options = darcy(box_space(12, 3))[0].frozen(), SolverOptions(1e-10, method)
    u, step = (random_vector(model.domain, seed) for seed in (0, 1))
    first = model.at(u, options)
    change = first.linearise(None, options).apply(step)
    for size in (4.0, 3.0, 2.0):
        model.at(u + size * step, options)
    above, below = (model.at(u + size * step, options).z for size in (1e-3, -1e-3))
    np.testing.assert_allclose(first.linearise(None, options).apply(step), change, atol=1e-10)
    np.testing.assert_allclose(
        model.range.embedding.extend(change), (above - below) / 2e-3, atol=1e-6
    )


@pytest.mark.filterwarnings("ignore:.*Laplace")
def test_a_coefficient_is_recovered_with_the_error_of_its_mesh():
    space = box_space(12)
    model, z, u = darcy(space)
    problem = bf.InverseProblem(forward=model, prior=bf.matern(space, range=1.0))
    flux, truth = model.view(-exp(u) * grad(z)[1], space), lambda x: np.sin(2 * x[0]) - x[1]
    plan = [
        bf.Sensors(space, random_points(20), sd=3e-3),
        bf.Sensors(space, random_points(5, seed=1), sd=0.05, of=flux),
        bf.Integrals.fluxes(model, [BOTTOM], sd=0.01),
    ]
    posterior = problem.condition([problem.simulate(truth, sensors=x, seed=0) for x in plan])
    points = random_points(9, seed=2)
    found = posterior.at(points)
    assert (np.abs(found.mean - truth(points.T)) < 3 * found.sd).all()
    assert found.sd.mean() < 0.4
    assert 0.01 < posterior.mesh_error().mean < 0.3
