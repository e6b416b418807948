"""A Constant, Function or mesh that is changed after use never gives the old answer."""

import numpy as np
import pytest
import ufl
from dense import box
from dolfinx import fem

import bayes_fem as bf
from bayes_fem import backend

pytestmark = [pytest.mark.parallel, pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")]
POINTS = np.linspace(0.1, 0.9, 7)


@pytest.fixture(scope="module")
def space():
    return bf.Space(box("interval", 24))


def own_form(space, c, value=0.0, source=1.0):
    u, v = ufl.TrialFunction(space.V), ufl.TestFunction(space.V)
    left = fem.locate_dofs_geometrical(space.V, lambda x: x[0] < 1e-9)
    where = (left,) if isinstance(value, fem.Function) else (left, space.V)
    a = c * u.dx(0) * v.dx(0) * ufl.dx
    return space.operator(a, [fem.dirichletbc(value, *where)], source * v * ufl.dx)


def plain_prior(space, **more):
    return bf.Gaussian(space.laplacian() ** -2, **more)


def shared(A0):
    return {"A": A0 + 1, "prior": bf.Gaussian(2 * A0**-2), "noise": bf.Gaussian(A0**-0.5)}


MODELS = {
    "q": lambda s, c: {"A": (s.laplacian() + (c - 1)) ** 2},
    "r": lambda s, c: {"noise": bf.Gaussian((s.laplacian() ** 0.25 + c) ** -2)},
    "diffusivity": lambda s, c: shared(s.laplacian(diffusivity=c)),
    "reaction": lambda s, c: shared(s.laplacian(walls=bf.Neumann(), reaction=c**2)),
    "Robin wall": lambda s, c: {
        "prior": bf.matern(s, range=1, smoothness=1.5, boundary=bf.Robin(c))
    },
    "prior mean": lambda s, c: {"A": s.laplacian(), "prior": plain_prior(s, mean=c)},
    "velocity": lambda s, c: {"A": s.advection_diffusion(velocity=[c])},
    "wall value": lambda s, c: {"A": s.advection_diffusion(walls={"others": bf.Dirichlet(c)})},
    "form": lambda s, c: {"A": own_form(s, c)},
    "condition": lambda s, c: {"A": own_form(s, 1.0, value=c)},
    "source": lambda s, c: {"A": own_form(s, 1.0, source=c)},
}


def problem_of(space, name, c):
    return bf.InverseProblem(**{"prior": plain_prior(space)} | MODELS[name](space, c))


def answers(problem):
    posterior = problem.condition(lambda x: x[0] * (1 - x[0]), n=1e4)
    fields = posterior.mean, problem.forward(1.0), problem.simulate(1.0, n=1e4, seed=0)
    fields += (problem.sample_prior(1, 0)[0], problem.prior.sample(1, 0)[0])
    return np.concatenate([posterior.at(POINTS).sd, *(bf.evaluate(f, POINTS) for f in fields)])


@pytest.mark.parametrize("name", MODELS)
def test_a_changed_constant_gives_the_new_answer(space, name):
    c = fem.Constant(space.mesh, 1.0)
    problem = problem_of(space, name, c)
    old = answers(problem)
    c.value = 7.0
    expected = answers(problem_of(space, name, fem.Constant(space.mesh, 7.0)))
    assert expected != pytest.approx(old, 1e-3)
    assert answers(problem) == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("name", ["diffusivity", "prior mean", "condition"])
def test_so_does_a_function_that_changes_on_one_rank_only(space, name):
    c = space.interpolate(1.0)
    parts = {"prior": plain_prior(space)} | MODELS[name](space, c)
    old = answers(bf.InverseProblem(**parts))
    c.interpolate(lambda x: 1 + 5 * (x[0] < 0.1))
    expected = answers(problem_of(space, name, c.copy()))
    assert expected != pytest.approx(old, 1e-3)
    assert answers(bf.InverseProblem(**parts)) == pytest.approx(expected, 1e-6)


def test_results_keep_the_inputs_that_they_were_made_from(space):
    c, y = fem.Constant(space.mesh, 1.0), space.interpolate(lambda x: x[0] * (1 - x[0]))

    def results():
        problem = problem_of(space, "form", c)
        made = problem.condition(y, n=1e4), bf.fit(problem, y, n=1e4)
        return *made, bf.hierarchical(problem, y, n=1e4)

    def values(posterior, fit, mixed):
        found = [each.at(POINTS) for each in (posterior, fit.posterior, mixed)]
        return np.ravel([[each.mean, each.sd] for each in found])

    expected, kept = values(*results()), results()
    c.value, y.x.array[:] = 7.0, 0.0
    assert values(*kept) == pytest.approx(expected, 1e-6)


def test_learning_and_the_backend_follow_a_change(space):
    c, sensors = fem.Constant(space.mesh, 1.0), bf.Sensors(space, POINTS, np.sin(POINTS), 0.1)

    def values(problem, evidence):
        forward = backend.forward_matrix(problem)
        ones, image = forward.createVecs()
        ones.set(1.0)
        forward.mult(ones, image)
        return [image.norm(), evidence().value, bf.leave_one_out(problem, sensors).rmse]

    problem = problem_of(space, "form", c)
    evidence = bf.Evidence(problem, sensors)
    c.value = 7.0
    fresh = problem_of(space, "form", 7.0)
    assert values(problem, evidence) == pytest.approx(values(fresh, bf.Evidence(fresh, sensors)))


def test_a_mesh_may_move_before_it_is_used_but_not_after():
    space = bf.Space(box("interval", 8))
    space.mesh.geometry.x[:] *= 2
    assert space.norm(1.0) == pytest.approx(2**0.5)
    problem, sensors = problem_of(space, "q", 1.0), bf.Sensors(space, [0.5], [1.0], 0.1)
    posterior = problem.condition(sensors)
    space.mesh.geometry.x[:] *= 2
    renewed = problem_of(bf.Space(space.V), "q", 1.0)
    for use in (
        lambda: space.norm(1.0),
        lambda: problem.condition(1.0, n=1.0),
        lambda: problem.forward(1.0),
        lambda: problem.sample_prior(1),
        lambda: posterior.at([0.5]),
        posterior.std,
        lambda: space.laplacian(diffusivity=2.0),
        space.advection_diffusion,
        lambda: renewed.condition(sensors),
    ):
        with pytest.raises(bf.InputError, match="mesh has moved"):
            use()


def test_the_hellinger_distance_takes_only_posteriors_that_differ_in_their_data(space):
    problem, values = bf.InverseProblem(prior=plain_prior(space)), np.sin(POINTS)

    def posterior(problem=problem, points=POINTS, values=values, sd=0.1, **more):
        return problem.condition(bf.Sensors(space, points, values, sd, **more))

    first = posterior()
    assert 0 < first.hellinger(posterior(values=1.1 * values)) < 1
    for other in (
        posterior(sd=10.0),
        posterior(points=POINTS + 0.001),
        posterior(correlation=0.5 + 0.5 * np.eye(7)),
        posterior(covariates=np.ones(7)),
        posterior(bf.InverseProblem(prior=plain_prior(space, mean=50.0)), values=values + 50),
        first.mean,
    ):
        with pytest.raises(bf.InputError, match="only the data may differ"):
            first.hellinger(other)


@pytest.mark.parametrize("r", [lambda p, x: p * x[0], lambda p, x: 1 + np.sin(p * x[0]) ** 2])
def test_a_fit_refuses_a_parameter_inside_the_noise(space, r):
    def model(p, is_in_noise=True):
        A0 = space.laplacian()
        noise = bf.Gaussian((A0**0.25 + (lambda x: r(p if is_in_noise else 1, x))) ** -2)
        return bf.InverseProblem(A=A0 + p, prior=plain_prior(space), noise=noise)

    with pytest.raises(bf.InputError, match="must not depend on the parameters"):
        bf.fit(model, lambda x: x[0], n=1e3, parameters={"p": bf.Parameter(2, 1, 4)})
