"""Scalar weak forms with the unknown on facets, in subdomains, in zones and as a few numbers."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from weak_forms import (
    BOTTOM,
    LEFT,
    RIGHT,
    TIGHT,
    TOP,
    WORLD,
    adjoint_gap,
    assert_matches,
    box_space,
    dense_posterior,
    measures,
    random_points,
)

import bayes_fem as bf
from bayes_fem.pde import Prescribed

pytestmark = pytest.mark.filterwarnings("ignore:the mesh is too coarse")


def diffusion(space):
    z, v = fem.Function(space.V), ufl.TestFunction(space.V)
    return z, v, ufl.inner(ufl.grad(z), ufl.grad(v)) * measures(space)[0]


def state_error(model, u, exact):
    state, space = model.state(u, TIGHT), model.range.whole
    return space.norm(space.combined([(1.0, state), (-1.0, exact)]))


@pytest.mark.parallel
@pytest.mark.parametrize(
    ("dimension", "degree", "cell_type"),
    [(2, 3, None), (3, 2, None), (3, 3, mesh.CellType.hexahedron)],
)
def test_a_flux_and_a_wall_value_reproduce_a_harmonic_polynomial(dimension, degree, cell_type):
    space = box_space(2, dimension, degree, cell_type=cell_type)
    (z, v, F), ds = diffusion(space), measures(space)[1]
    flux, value = bf.facet_space(space, [RIGHT]), bf.facet_space(space, [LEFT, BOTTOM, TOP])
    g, h = fem.Function(flux.V), fem.Function(value.V)
    # The measure covers more than the facets of the flux, which is zero on the rest.
    model = bf.PDE(F - g * v * ds, state=z, unknown=[g, h], bcs=[Prescribed(2 * h + 1)])

    def exact(x):
        return x[0] ** 2 - x[1] ** 2 + 3 * x[0] * x[1]

    given = lambda x: 2 + 3 * x[1], lambda x: (exact(x) - 1) / 2
    assert state_error(model, given, exact) < 1e-10
    assert adjoint_gap(model) < 1e-9


def flux_on_top(space):
    facets = bf.facet_space(space, TOP)
    u = fem.Function(facets.V)
    walls = {TOP: bf.Neumann(u + 1), BOTTOM: bf.Dirichlet(2.0)}
    prior = bf.Gaussian(50 * facets.laplacian() ** -1.5, mean=lambda x: x[0])
    return bf.PDE.advection_diffusion(space, unknown=u, walls=walls), prior


def wall_value_with_flow(space):
    facets = bf.facet_space(space, LEFT)
    u = fem.Function(facets.V)
    walls = {BOTTOM: bf.Dirichlet(1.0), LEFT: bf.Dirichlet(u), TOP: bf.Robin(2.0, 1.0)}
    model = bf.PDE.advection_diffusion(
        space, unknown=u, diffusivity=0.05, velocity=(1.0, 0.3), walls=walls
    )
    return model, bf.Gaussian(facets.laplacian(walls=bf.Neumann(), reaction=4.0) ** -2)


def source_in_a_half(space):
    half = bf.cell_space(space, 2)
    u, (z, v, F), x = fem.Function(half.V), diffusion(space), ufl.SpatialCoordinate(space.mesh)
    F -= u * ufl.exp(-x[0]) * v * half.measure + v * measures(space)[0](1)
    return bf.PDE(F, state=z, unknown=u, bcs=[Prescribed()]), bf.matern(half, range=0.9, sd=9)


def zones_of_walls(space):
    zones = bf.zone_space(bf.facet_space(space), [TOP, [LEFT, RIGHT]])
    u = fem.Function(zones.V)
    walls = {BOTTOM: bf.Dirichlet(), "others": bf.Neumann(u)}
    model = bf.PDE.advection_diffusion(space, unknown=u, walls=walls)
    return model, bf.independent(zones, [1, 3], mean=[0.5, 0])


def several_together(space):
    facets, zones, numbers = (
        bf.facet_space(space, TOP),
        bf.zone_space(space),
        bf.scalar_space(space, 2),
    )
    flux, source, ambient = (fem.Function(each.V) for each in (facets, zones, numbers))
    model = bf.PDE.advection_diffusion(
        space,
        unknown={"source": source, "flux": flux, "ambient": ambient},
        source=source,
        walls={
            TOP: bf.Neumann(flux),
            LEFT: bf.Robin(2.0, ambient[0]),
            BOTTOM: bf.Dirichlet(ambient[1]),
        },
    )
    priors = {
        "flux": bf.Gaussian(10 * facets.laplacian() ** -1),
        "ambient": bf.independent(numbers, 0.5, mean=[2, 1]),
        "source": bf.independent(zones, 4.0),
    }
    return model, bf.Joint(priors)


CASES = flux_on_top, wall_value_with_flow, source_in_a_half, zones_of_walls, several_together


@pytest.mark.parallel
@pytest.mark.parametrize("case", CASES)
def test_posteriors_agree_with_dense_algebra(case):
    space, points = box_space(6), random_points(9)
    model, prior = case(space)
    assert adjoint_gap(model) < 1e-9
    problem = bf.InverseProblem(forward=model, prior=prior)
    sensors = bf.Sensors(space, points, sd=0.01)
    sensors = problem.simulate(prior.sample(1, 1)[0], sensors=sensors, seed=2)
    dense = dense_posterior(
        prior, lambda u: bf.evaluate(problem.forward(u), points), sensors.values, 0.01
    )
    assert_matches(problem.condition(sensors), dense)


@pytest.mark.parallel
def test_the_built_in_equation_is_the_one_that_a_space_has():
    space = box_space(6, degree=2)
    u, x = fem.Function(space.V), ufl.SpatialCoordinate(space.mesh)
    terms = {"diffusivity": {1: 0.01, 2: 0.1}, "velocity": (1.0, 0.5), "q": 2.0}
    terms["walls"] = {LEFT: bf.Dirichlet(lambda x: x[1]), TOP: bf.Robin(1.0, 3.0)}
    model = bf.PDE.advection_diffusion(space, unknown=u, source=u + x[0], **terms)
    known = bf.InverseProblem(
        A=space.advection_diffusion(source=x[0], **terms), prior=bf.matern(space, range=1.0)
    )

    def field(x):
        return np.cos(3 * x[0] + x[1])

    assert state_error(model, field, known.forward(field)) < 1e-9


@pytest.mark.parallel
def test_zones_subdomains_and_numbers_load_only_where_they_live():
    space = box_space(4)
    (z, v, F), (dx, ds) = diffusion(space), measures(space)
    half, zones = bf.cell_space(space, 2), bf.zone_space(space, [1])
    inner = bf.zone_space(half)
    walls, number = bf.zone_space(bf.facet_space(space), [TOP, LEFT]), bf.scalar_space(space)
    unknowns = [fem.Function(each.V) for each in (half, zones, inner, walls, number)]
    a, b, c, d, e = unknowns
    F -= (
        (a + b + c) * v * dx
        + d * v * ds((TOP, LEFT, RIGHT))
        + a * v * ds(BOTTOM)
        + e * v * ds(LEFT)
    )
    model = bf.PDE(F, state=z, unknown=unknowns, bcs=[Prescribed(0.0, BOTTOM)])
    load, parts = model.equations().load, [lambda x: x[0], [3], [5], [7, 11], 13]
    totals = [3 / 8 + 3 / 8, 3 / 2, 5 / 2, 7 + 11, 13]
    for index, total in enumerate(totals):
        vector = model.domain.vector([each if i == index else 0 for i, each in enumerate(parts)])
        assert WORLD.allreduce((load @ vector).sum()) == pytest.approx(total)


@pytest.mark.parallel
def test_a_source_on_an_interface_makes_a_kink():
    domain = mesh.create_unit_square(WORLD, 4, 4)
    middle = mesh.locate_entities(domain, 1, lambda x: np.isclose(x[0], 0.5))
    space = bf.Space(domain, facet_tags=mesh.meshtags(domain, 1, middle, np.full(len(middle), 7)))
    facets, (z, v, F) = bf.facet_space(space, 7), diffusion(space)
    u, ends = fem.Function(facets.V), Prescribed(0.0, lambda x: np.isclose(x[0] * (1 - x[0]), 0))
    model = bf.PDE(F - u("+") * v("+") * facets.measure, state=z, unknown=u, bcs=[ends])
    assert state_error(model, 2.0, lambda x: 0.5 - abs(x[0] - 0.5)) < 1e-10


@pytest.mark.parallel
def test_a_dolfinx_condition_may_take_the_unknown_as_its_value():
    space = box_space(4)
    u, (z, _, F) = fem.Function(space.V), diffusion(space)
    space.mesh.topology.create_connectivity(1, 2)
    nodes = fem.locate_dofs_topological(
        space.V, 1, mesh.exterior_facet_indices(space.mesh.topology)
    )
    model = bf.PDE(F, state=z, unknown=u, bcs=[fem.dirichletbc(u, nodes)])
    assert (
        state_error(model, lambda x: x[0] + 50 * np.prod(x[:2] * (1 - x[:2]), 0), lambda x: x[0])
        < 1e-10
    )
    assert not u.x.array.any() and not z.x.array.any()
