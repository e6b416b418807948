"""Vector-valued and mixed states, vector unknowns, null spaces and several experiments."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem
from weak_forms import (
    BOTTOM,
    LEFT,
    RIGHT,
    TIGHT,
    TOP,
    WORLD,
    adjoint_gap,
    assert_matches,
    box,
    box_space,
    dense_posterior,
    gathered,
    measures,
    random_points,
)

import bayes_fem as bf
from bayes_fem.fem.carrying import Carrier
from bayes_fem.fem.refinement import subdivided
from bayes_fem.linalg import copies
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.pde import Prescribed

pytestmark = pytest.mark.filterwarnings("ignore:the mesh is too coarse")


def elastic(space, young=1.0):
    """The state, the test function and the internal work, for Poisson's ratio 1/4."""
    z, v = fem.Function(space.V), ufl.TestFunction(space.V)
    shear = fem.Constant(space.mesh, 0.4 * young)
    stress = shear * (2 * ufl.sym(ufl.grad(z)) + ufl.div(z) * ufl.Identity(len(z)))
    return z, v, stress, ufl.inner(stress, ufl.grad(v)) * measures(space)[0]


def loaded_plate(space, young=1.0):
    edge = bf.facet_space(space, RIGHT, shape=space.shape)
    u, (z, v, stress, F) = fem.Function(edge.V), elastic(space, young)
    weight = fem.Constant(space.mesh, np.zeros(space.shape))
    F -= ufl.dot(u, v) * edge.measure + ufl.dot(weight, v) * measures(space)[0]
    return bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(0.0, LEFT)]), edge, weight, stress


def stokes(viscosity=1.0, size=1.0):
    domain, tags = box(4, size=size)
    parts = basix.ufl.element("P", "triangle", 2, shape=(2,)), basix.ufl.element("P", "triangle", 1)
    space = bf.Space(fem.functionspace(domain, basix.ufl.mixed_element(list(parts))), **tags)
    z, (v, q) = fem.Function(space.V), ufl.TestFunctions(space.V)
    w, p = ufl.split(z)
    friction = fem.Constant(domain, viscosity) * ufl.inner(ufl.grad(w), ufl.grad(v))
    return space, z, (friction - p * ufl.div(v) - q * ufl.div(w)) * measures(space)[0]


@pytest.mark.parallel
@pytest.mark.parametrize("young", [1.0, 2e11])
def test_a_free_plate_under_tension_has_a_uniform_stress(young):
    space = box_space(4, shape=(2,))
    edges = bf.facet_space(space, [LEFT, RIGHT], shape=(2,))
    u, (z, v, stress, F) = fem.Function(edges.V), elastic(space, young)
    F -= ufl.dot(u, v) * edges.measure
    with pytest.raises(bf.InputError, match=r"singular.*component 0.*\(1, 0\) in null_space"):
        bf.PDE(F, state=z, unknown=u).state(1.0, TIGHT)
    rigid = [(1, 0), (0, 1), lambda x: (-x[1], x[0])]
    with pytest.raises(bf.InputError, match=r"singular.*free to move"):
        bf.PDE(F, state=z, unknown=u, null_space=rigid[:2]).state(1.0, TIGHT)
    model, pull = bf.PDE(F, state=z, unknown=u, null_space=rigid), (lambda x: 2 * x[0] - 1, 0.0)
    points = random_points(5)
    # In plane strain, the strains are (1 − ν²) / E and −ν (1 + ν) / E.
    expected = (points - 0.5) * [15 / 16, -5 / 16]
    np.testing.assert_allclose(young * bf.evaluate(model.state(pull, TIGHT), points), expected)
    found = bf.evaluate(model.view(stress).state(pull, TIGHT), points)
    np.testing.assert_allclose(found, np.tile(np.diag([1, 0]), (5, 1, 1)), atol=1e-9)
    assert adjoint_gap(model) < 1e-9


@pytest.mark.parallel
@pytest.mark.parametrize(("viscosity", "size"), [(1.0, 1.0), (1e21, 1e6), (1e-5, 1e-4)])
def test_poiseuille_flow_follows_from_its_wall_values_in_any_units(viscosity, size):
    space, z, F = stokes(viscosity, size)
    ends = bf.facet_space(space, [LEFT, RIGHT])
    u = fem.Function(ends.V)
    bcs = [Prescribed(0.0, part=0), Prescribed(u, part=(0, 0))]

    def profile(x):
        return x[1] / size * (1 - x[1] / size)

    with pytest.raises(bf.InputError, match=r"singular.*put \(0, 0, 1\) in null_space"):
        bf.PDE(F, state=z, unknown=u, bcs=bcs).state(profile, TIGHT)
    with pytest.raises(bf.InputError, match="field 1 of null_space must"):
        bf.PDE(F, state=z, unknown=u, bcs=bcs, null_space=[(0, 1, 0)]).state(profile, TIGHT)
    model, points = bf.PDE(F, state=z, unknown=u, bcs=bcs, null_space=[(0, 0, 1)]), random_points(5)
    state = model.state(profile, TIGHT)
    velocity, pressure = (bf.evaluate(state.sub(i).collapse(), size * points) for i in (0, 1))
    np.testing.assert_allclose(velocity, np.outer(profile(size * points.T), [1, 0]), atol=1e-9)
    np.testing.assert_allclose(pressure * size / viscosity, 1 - 2 * points[:, 0], atol=1e-8)
    assert adjoint_gap(model) < 1e-8


def helmholtz(cells, degree, wavenumber, absorbing=True):
    """Waves enter on the left, where the unknown is their flux, and leave on the right."""
    space = box_space(cells, degree=degree, shape=(2,))
    left, (dx, ds) = bf.facet_space(space, LEFT, shape=(2,)), measures(space)
    z, u, v = fem.Function(space.V), fem.Function(left.V), ufl.TestFunction(space.V)
    k, damping = (fem.Constant(space.mesh, each) for each in (wavenumber, wavenumber * absorbing))
    F = (ufl.inner(ufl.grad(z), ufl.grad(v)) - k**2 * ufl.dot(z, v)) * dx - ufl.dot(u, v) * ds
    return (
        space,
        left,
        bf.PDE(F + damping * (z[1] * v[0] - z[0] * v[1]) * ds(RIGHT), state=z, unknown=u),
    )


@pytest.mark.parallel
@pytest.mark.parametrize("copied_bytes", [0, 1e8])
def test_a_plane_wave_solves_helmholtz_as_a_real_system(copied_bytes, monkeypatch):
    # With over 3,000 unknowns, the transposed solves are those of MUMPS, distributed or copied.
    monkeypatch.setattr(copies, "_MOST_BYTES", copied_bytes)
    _, _, model = helmholtz(20, 2, 9.0)
    points = random_points(7)
    found = bf.evaluate(model.state((0.0, -9.0), TIGHT), points) @ [1, 1j]
    np.testing.assert_allclose(found, np.exp(9j * points[:, 0]), atol=2e-3)
    assert adjoint_gap(model) < 1e-9


def test_a_resonance_is_refused():
    with pytest.raises(bf.InputError, match="singular"):
        helmholtz(3, 2, 0.0, absorbing=False)[2].state(1.0, TIGHT)


def elastic_case():
    space = box_space(5, shape=(2,))
    model, edge, weight, _ = loaded_plate(space)
    weight.value = 0, -1
    return (
        space,
        model,
        bf.matern(edge, range=0.8, smoothness=1.5, boundary="neumann", mean=(0.5, lambda x: x[1])),
    )


def stokes_case():
    space, z, F = stokes()
    lid = bf.facet_space(space, TOP)
    u = fem.Function(lid.V)
    bcs = [Prescribed(0.0, part=0), Prescribed((u, 0.0), part=0)]
    model = bf.PDE(F, state=z, unknown=u, bcs=bcs, null_space=[(0, 0, 1)])
    return space, model, bf.Gaussian(10 * lid.laplacian() ** -1)


def helmholtz_case():
    space, left, model = helmholtz(4, 2, 5.0)
    return space, model, bf.Gaussian((left.laplacian() + (lambda x: 9 * x[1])) ** -1)


@pytest.mark.parallel
@pytest.mark.parametrize("case", [elastic_case, stokes_case, helmholtz_case])
def test_posteriors_agree_with_dense_algebra(case):
    (space, model, prior), points = case(), random_points(4)
    problem, shape = bf.InverseProblem(forward=model, prior=prior), (4, *space.shape)

    def read(u):
        state = problem.forward(u)
        parts = [state.sub(i).collapse() for i in range(space.V.num_sub_spaces)]
        return np.column_stack([bf.evaluate(each, points) for each in parts]).ravel()

    values = read(prior.sample(1, 3)[0])
    posterior = problem.condition(bf.Sensors(space, points, values.reshape(shape), sd=0.01))
    assert_matches(posterior, dense_posterior(prior, read, values, 0.01))
    states = posterior.std(of="state")
    nodes = np.array([[0.0, 0.0], [1.0, 1.0], [1.0, 0.0]])
    expected = posterior.at(nodes, of="state").sd[:, 0]
    assert states.exact
    np.testing.assert_allclose(
        bf.evaluate(states.value.sub(0).collapse(), nodes).reshape(3, -1)[:, 0],
        expected,
        1e-5,
        1e-9,
    )


@pytest.mark.parallel
def test_each_component_of_a_vector_has_the_scalar_prior_and_noise_of_its_own():
    vector = box_space(18, shape=(2,))
    scalar, points = bf.Space(vector.mesh), random_points(30)
    priors = [bf.matern(each, range=0.5, sd=2.0, smoothness=0.7) for each in (scalar, vector)]
    values = np.column_stack([np.sin(4 * points[:, 0]), points[:, 1]])
    both = bf.InverseProblem(prior=priors[1]).condition(bf.Sensors(vector, points, values, sd=0.1))
    places, sd = random_points(5, seed=1), both.std()
    for index, column in enumerate(values.T):
        one = bf.InverseProblem(prior=priors[0]).condition(bf.Sensors(scalar, points, column, 0.1))
        at, known = both.at(places), one.at(places)
        np.testing.assert_allclose(
            [at.mean[:, index], at.sd[:, index]], [known.mean, known.sd], 1e-4
        )
    nodes = np.array([[0.0, 0.0], [0.5, 0.5], [1.0, 0.5]])
    np.testing.assert_allclose(bf.evaluate(sd.value, nodes).T, [one.at(nodes).sd] * 2, 0.1)
    exact = bf.evaluate(priors[1].std().value, nodes)
    np.testing.assert_allclose(exact.T, [priors[0].at(nodes).sd] * 2, 1e-5)
    noise = gathered(vector, vector.to_orthonormal(vector.white_noise(0, 0, range(50))))
    np.testing.assert_allclose(np.cov(noise.reshape(-1, 2).T), np.eye(2), atol=0.04)


def test_a_field_of_displacements_is_observed_like_each_component():
    vector = box_space(8, shape=(2,))
    scalar, fields = bf.Space(vector.mesh), (lambda x: np.sin(3 * x[0]), lambda x: x[1] ** 2)

    def posterior(space, data):
        A0 = space.laplacian()
        problem = bf.InverseProblem(A=A0 + (lambda x: x[0]), prior=bf.Gaussian(A0**-2))
        return problem.condition(space.interpolate(data), n=1e6)

    points = random_points(4)
    expected = [bf.evaluate(posterior(scalar, each).mean, points) for each in fields]
    np.testing.assert_allclose(
        bf.evaluate(posterior(vector, fields).mean, points).T, expected, 1e-4
    )


@pytest.mark.parallel
def test_experiments_share_factors_and_agree_with_dense_algebra():
    space, points = box_space(5, shape=(2,)), random_points(3)
    model, edge, weight, stress = loaded_plate(space)
    (F, _), u = model.statement.weak_form(), model.statement.unknowns.parts[0].function
    tilted = model.experiment(values={weight: (1, -1)})
    pushed = model.experiment(
        F - u[0] * F.arguments()[0][1] * edge.measure, bcs=[Prescribed((0.1, 0), LEFT)]
    )
    propped = model.experiment(bcs=[Prescribed(0.0, [LEFT, BOTTOM])])
    views = [model, tilted, pushed, propped]
    assert [each.frozen().solver is model.frozen().solver for each in views] == [True] * 3 + [False]
    assert not weight.value.any() and bf.evaluate(tilted.state(0.0, TIGHT), points).all()
    views.append(tilted.view(stress))

    def read(u):
        return np.concatenate([bf.evaluate(each.state(u, TIGHT), points).ravel() for each in views])

    prior = bf.matern(edge, range=0.8, smoothness=1.5, boundary="neumann")
    values = read(prior.sample(1, 3)[0])
    parts = np.split(values, [6, 12, 18, 24])
    data = [
        bf.Sensors(view.range.whole, points, own.reshape(3, *view.range.shape), 0.01, of=view)
        for view, own in zip(views, parts, strict=True)
    ]
    posterior = bf.InverseProblem(forward=model, prior=prior).condition(data)
    assert_matches(posterior, dense_posterior(prior, read, values, 0.01))


@pytest.mark.parallel
def test_multigrid_solves_elasticity_as_factors_do():
    model = loaded_plate(box_space(5, 3, shape=(3,)), 7e10)[0]
    iterated = model.state((0, 0, 1), SolverOptions(1e-9, "iterative"))
    assert not model.frozen().solver.inverse.is_factorised
    direct = model.state((0, 0, 1), SolverOptions(1e-9, "direct"))
    largest = WORLD.allreduce(np.abs(direct.x.array).max(), op=max)
    np.testing.assert_allclose(iterated.x.array, direct.x.array, atol=1e-7 * largest)


def everything_at_once(cells):
    """A view of an experiment whose unknowns are on facets, in cells, in zones and numbers."""
    space = box_space(cells, shape=(2,))
    spaces = {
        "load": bf.facet_space(space, RIGHT, shape=(2,)),
        "force": bf.cell_space(space, 2),
        "patch": bf.zone_space(bf.facet_space(space), [TOP]),
        "shift": bf.scalar_space(space),
    }
    u, (z, v, _, F) = {key: fem.Function(x.V) for key, x in spaces.items()}, elastic(space)
    dx, ds = measures(space)
    F -= (ufl.dot(u["load"], v) + u["patch"] * v[0]) * ds + u["force"] * v[0] * dx
    facets = space.coefficients.tagged("facet", BOTTOM)
    nodes = fem.locate_dofs_topological(space.V.sub(1), 1, facets)
    slide = fem.Constant(space.mesh, 0.0)
    bcs = [Prescribed([u["shift"], 0.0], LEFT), fem.dirichletbc(slide, nodes, space.V.sub(1))]
    model = bf.PDE(F, state=z, unknown=u, bcs=bcs).experiment(values={slide: 0.25})
    return model.view(z + ufl.as_vector([1.0, 2.0]))


@pytest.mark.parallel
def test_a_model_carried_to_a_finer_mesh_is_the_one_that_is_built_there():
    coarse, fine = (everything_at_once(cells) for cells in (2, 4))
    carry = Carrier(subdivided(coarse.range.mesh), bf.Space)
    u = {"load": lambda x: (x[1], 1 - x[1]), "force": lambda x: x[1], "patch": 2, "shift": 3}
    # The nodal values are carried, and not the formulas.
    nodal = coarse.domain.function(coarse.domain.vector(u))
    carried, points = carry(coarse.frozen()), random_points(9)
    found = bf.evaluate(carried.state(carry.field(coarse.domain, nodal), TIGHT), points)
    np.testing.assert_allclose(found, bf.evaluate(fine.state(u, TIGHT), points), atol=1e-9)


def test_the_error_of_the_mesh_falls_for_a_vector_load():
    def error(cells):
        space, points = box_space(cells, shape=(2,)), random_points(5)
        model, edge, _, _ = loaded_plate(space)
        problem = bf.InverseProblem(
            forward=model, prior=bf.matern(edge, range=0.8, smoothness=1.5, boundary="neumann")
        )
        return problem.condition(bf.Sensors(space, points, points**2, sd=0.1)).mesh_error().mean

    assert 0 < error(10) < error(4) / 2
