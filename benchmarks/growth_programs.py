"""The programs of `growth`. Each states a problem, simulates data, and finds the mean and sd."""

from typing import Any

import basix.ufl
import numpy as np
import ufl
from dolfinx import fem, mesh

import bayes_fem as bf
from bayes_fem import studies
from bayes_fem.io.geography import mesh_on_globe, sphere_mesh
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.meshing import mesh_around
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import WORLD
from benchmarks.growth_inputs import (
    SENSORS,
    cells,
    extent,
    noisy,
    on_globe,
    places,
    ray_ends,
    series,
    truth,
)


def _plate(nodes: float, dimension: int = 2, comm: Any = WORLD, **element: Any) -> bf.Space:
    return bf.Space(box_mesh(cells(nodes, dimension), extent(dimension), comm=comm), **element)


def _side(axis: int, at: float) -> Any:
    return lambda x: np.isclose(x[axis], at)


def _matern(space: Any) -> Any:
    return bf.matern(space, range=1.2, sd=0.8)


def _mesh_free(points: Array) -> bf.MeshFreeSpace:
    return bf.MeshFreeSpace(bf.Space(mesh_around(points, range=1.2, padding=0).mesh), points)


def _solved(problem: bf.InverseProblem, sensors: Any, u: Any = truth) -> bf.Posterior:
    posterior = problem.condition(problem.simulate(u, sensors=sensors, seed=0))
    posterior.std()
    return posterior


def _weak(model: Any, space: Any, of_u: Any = None, sd: float = 0.002) -> bf.Posterior:
    sensors = bf.Sensors(space, places(SENSORS, space.dimension), sd=sd)
    return _solved(bf.InverseProblem(forward=model, prior=_matern(of_u or space)), sensors)


def _source(nodes: int) -> bf.Posterior:
    space = _plate(nodes)
    problem = bf.InverseProblem(A=space.laplacian() + 2, prior=_matern(space))
    return _solved(problem, bf.Sensors(space, places(), sd=0.002))


def mesh_error(nodes: int) -> None:
    _source(nodes).mesh_error()


def adaptation(nodes: int) -> None:
    bf.adapt(_source(150), 1e-4, max_unknowns=nodes).posterior.std()


def refinement(nodes: int) -> None:
    def model(space: Any) -> bf.InverseProblem:
        A0 = space.laplacian()
        return bf.InverseProblem(A=A0 + 2, prior=bf.Gaussian(A0**-2))

    counts = np.array(cells(nodes / 4))
    spaces = [bf.Space(box_mesh((k * counts).tolist(), extent())) for k in (1, 2, 4)]
    studies.refinement_study(spaces, model, truth=truth, n=1e7, tau=1)


def advection(nodes: int) -> None:
    space, flow = _plate(nodes), [1.0, lambda x: np.sin(x[0]) / 3]
    A = space.advection_diffusion(diffusivity=0.002, velocity=flow)
    _solved(bf.InverseProblem(A=A, prior=_matern(space)), bf.Sensors(space, places(), sd=0.002))


def boreholes(count: int) -> None:
    points = places(count, 3)
    sensors = bf.Sensors(space := _mesh_free(points), points, noisy(points))
    bf.fit_matern(space, sensors, anisotropy="fit vertical").posterior.std()


def rays(count: int, nodes: int = 6000) -> None:
    space = _plate(nodes)
    _solved(bf.InverseProblem(prior=_matern(space)), bf.Rays(space, *ray_ends(count), sd=0.01))


def rays_by_nodes(nodes: int) -> None:
    rays(800, nodes)


def several_kinds(nodes: int) -> None:
    space = _plate(nodes)
    A = space.advection_diffusion(q=2.0)
    survey = [
        bf.Sensors(space, places(), sd=0.002),
        bf.Sensors(space, places(20, seed=3), sd=0.002, expression=lambda z: z.dx(0)),
        bf.Integrals.fluxes(A, [_side(0, 0), _side(1, 2)], sd=0.002),
        bf.Integrals.averages(space, cells=[lambda x: x[0] < 1], sd=0.002),
    ]
    _solved(bf.InverseProblem(A=A, prior=_matern(space)), survey)


def facet_field(nodes: int) -> None:
    space = _plate(nodes)
    problem = bf.InverseProblem(A=space.laplacian(walls=bf.Robin(1.0)), prior=_matern(space))
    camera = bf.facet_region(space, _side(1, 2)).observing(problem.forward(truth))
    problem.condition(camera, n=1e6).std()


def experiments(nodes: int) -> None:
    space = _plate(nodes)
    u = fem.Function(space.V)
    model = bf.PDE.advection_diffusion(space, unknown=u, source=u, q=1.0)
    runs = [model.experiment(velocity=[2.0 * k - 3, 1.0]) for k in range(4)]
    survey = [bf.Sensors(space, places()[k::4], sd=0.002, of=x) for k, x in enumerate(runs)]
    _solved(bf.InverseProblem(forward=model, prior=_matern(space)), survey)


def _flux_model(space: bf.Space, wall: Any, cold: Any) -> tuple[bf.PDE, Any]:
    face = bf.facet_space(space, wall)
    z, u, v = fem.Function(space.V), fem.Function(face.V), ufl.TestFunction(space.V)
    F = ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx - u * v * face.measure
    return bf.PDE(F, state=z, unknown=u, bcs=[bf.Prescribed(0.0, cold)]), face


def wall_flux(nodes: int) -> None:
    space = _plate(nodes, 3)
    model, top = _flux_model(space, _side(2, 1), _side(2, 0))
    _weak(model, space, top)


def several_unknowns(nodes: int) -> None:
    space = _plate(nodes)
    number, v = bf.scalar_space(space), ufl.TestFunction(space.V)
    z, heat, level = (fem.Function(each.V) for each in (space, space, number))
    F = (ufl.inner(ufl.grad(z), ufl.grad(v)) - heat * v) * ufl.dx
    unknowns, walls = {"heat": heat, "level": level}, [bf.Prescribed(level, _side(1, 0))]
    problem = bf.InverseProblem(
        forward=bf.PDE(F, state=z, unknown=unknowns, bcs=walls),
        prior=bf.Joint({"heat": _matern(space), "level": bf.independent(number, 1.0)}),
    )
    _solved(problem, bf.Sensors(space, places(), sd=0.002), {"heat": truth, "level": 0.5})


def elasticity(nodes: int) -> None:
    space = _plate(nodes / 2, shape=(2,))
    top = bf.facet_space(space, _side(1, 2))
    z, u, v = fem.Function(space.V), fem.Function(top.V), ufl.TestFunction(space.V)
    stress = 2 * ufl.sym(ufl.grad(z)) + 1.5 * ufl.div(z) * ufl.Identity(2)
    F = ufl.inner(stress, ufl.grad(v)) * ufl.dx + u * v[1] * top.measure
    _weak(bf.PDE(F, state=z, unknown=u, bcs=[bf.Prescribed(0.0, _side(0, 0))]), space, top)


def stokes(nodes: int) -> None:
    parts = [basix.ufl.element("P", "triangle", k, shape=s) for k, s in ((2, (2,)), (1, ()))]
    domain = box_mesh(cells(nodes / 9), extent())
    space = bf.Space(fem.functionspace(domain, basix.ufl.mixed_element(parts)))
    lid, z = bf.facet_space(space, _side(1, 2)), fem.Function(space.V)
    u, (w, p), (v, q) = fem.Function(lid.V), ufl.split(z), ufl.TestFunctions(space.V)
    F = (ufl.inner(ufl.grad(w), ufl.grad(v)) - p * ufl.div(v) - q * ufl.div(w)) * ufl.dx
    walls = [bf.Prescribed(0.0, _side(1, 0), part=0)]
    _weak(bf.PDE(F - u * v[0] * lid.measure, state=z, unknown=u, bcs=walls), space, lid)


def helmholtz(nodes: int) -> None:
    space = _plate(nodes / 8, degree=2, shape=(2,))
    left = bf.facet_space(space, _side(0, 0))
    z, u, v = fem.Function(space.V), fem.Function(left.V), ufl.TestFunction(space.V)
    F = (ufl.inner(ufl.grad(z), ufl.grad(v)) - 36 * ufl.dot(z, v)) * ufl.dx
    F += 6 * (z[1] * v[0] - z[0] * v[1]) * ufl.ds - u * v[0] * left.measure
    _weak(bf.PDE(F, state=z, unknown=u), space, left)


def surface(nodes: int) -> None:
    space, points = bf.Space(sphere_mesh((14.5 / nodes) ** 0.5).mesh), places(SENSORS, 3) - 0.6
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    A = space.advection_diffusion(diffusivity=0.1, q=1.0)
    _solved(bf.InverseProblem(A=A, prior=_matern(space)), bf.Sensors(space, points, sd=0.002))


def globe(count: int) -> None:
    points = on_globe(places(count))
    space = bf.MeshFreeSpace(bf.Space(mesh_on_globe(points, range=3000, padding=0).mesh), points)
    bf.fit_matern(space, bf.Sensors(space, points, noisy(places(count)))).posterior.std()


def initial_state(nodes: int, times: int = 10) -> None:
    space = _plate(nodes)
    u = fem.Function(space.V)
    model = bf.Transient(space, unknown=u, initial=u, diffusivity=0.1, velocity=[0.5, 0.0])
    sensors = bf.TimeSensors.grid(space, *series(20, times), sd=0.01)
    _solved(bf.InverseProblem(forward=model, prior=_matern(space)), sensors)


def reading_times(times: int) -> None:
    initial_state(3000, times)


def flux_in_time(nodes: int) -> None:
    domain = box_mesh(cells(nodes), extent())
    bottom = np.sort(mesh.locate_entities_boundary(domain, 1, _side(1, 0)))
    space = bf.Space(domain, facet_tags=mesh.meshtags(domain, 1, bottom, 1))
    wall, knots = bf.facet_space(space, 1), np.linspace(0, 1, 21)
    prior = bf.space_time_matern(wall, range=1.2, sd=0.8, time_range=0.7, times=knots)
    u = fem.Function(wall.V)
    model = bf.Transient(space, unknown=u, times=knots, diffusivity=0.1, walls={1: bf.Neumann(u)})
    sensors = bf.TimeSensors.grid(space, *series(20, 10), sd=0.01)
    problem = bf.InverseProblem(forward=model, prior=prior)
    _solved(problem, sensors, lambda x, t: np.sin(2 * x[0] + 3 * t))


def kriging_in_time(count: int) -> None:
    points, times = series(count // 10, 10)
    space = _mesh_free(points)
    prior = bf.space_time_matern(space, range=1.2, sd=0.8, time_range=0.9, times=times)
    sensors = bf.TimeSensors.grid(space, points, times, sd=0.1)
    _solved(bf.InverseProblem(prior=prior), sensors, lambda x, t: truth(x) * np.cos(3 * t))


def learning(nodes: int) -> None:
    space = _plate(nodes)
    model, bottom = _flux_model(space, _side(1, 0), _side(1, 2))
    problem = bf.InverseProblem(forward=model, prior=_matern(bottom))
    data = problem.simulate(truth, sensors=bf.Sensors(space, places(), sd=0.002), seed=0)
    fit = bf.fit(problem, data)
    fit.leave_one_out(), fit.posterior.std(), fit.posterior.log_evidence(), fit.posterior.sample(8)


def _heads(nodes: int, law: Any, sd: float = 0.005, comm: Any = WORLD) -> tuple[Any, bf.Sensors]:
    space = _plate(nodes, comm=comm)
    z, u, v = fem.Function(space.V), fem.Function(space.V), ufl.TestFunction(space.V)
    F = law(u, z) * ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx
    heads = [bf.Prescribed(1.0, _side(0, 0)), bf.Prescribed(0.0, _side(0, 3))]
    model = bf.PDE(F, state=z, unknown=u, bcs=heads)
    return bf.InverseProblem(forward=model, prior=_matern(space)), bf.Sensors(
        space, places(), sd=sd
    )


def design(nodes: int) -> None:
    problem, sensors = _heads(nodes, lambda u, _: ufl.exp(u))
    candidates = bf.Sensors(sensors.space, places(800, seed=5), sd=0.005)
    bf.design(problem, candidates, 5, data=problem.simulate(truth, sensors=sensors, seed=0))


def coefficient(nodes: int) -> None:
    _solved(*_heads(nodes, lambda u, _: ufl.exp(u)))


def level_set(nodes: int) -> None:
    _solved(*_heads(nodes, lambda u, _: bf.level_set(u, 1, 5, width=0.3)))


def nonlinear_state(nodes: int) -> None:
    _solved(*_heads(nodes, lambda u, z: ufl.exp(u) * (1 + z**2)))


def positive_source(nodes: int) -> None:
    space = _plate(nodes)
    u = fem.Function(space.V)
    _weak(bf.PDE.advection_diffusion(space, unknown=u, source=ufl.exp(u)), space)


def coefficient_in_time(nodes: int) -> None:
    space = _plate(nodes)
    u = fem.Function(space.V)
    model = bf.Transient(space, unknown=u, diffusivity=ufl.exp(u), source=1.0)
    sensors = bf.TimeSensors.grid(space, *series(10, 5), sd=0.005)
    _solved(bf.InverseProblem(forward=model, prior=_matern(space)), sensors)


def _kriged(count: int, kind: str, likelihood: Any) -> None:
    space = _mesh_free(points := places(count))
    data = bf.Sensors(space, points, noisy(points, kind), likelihood=likelihood)
    bf.InverseProblem(prior=_matern(space)).condition(data).std()


def student(count: int) -> None:
    _kriged(count, "student", bf.Student(scale=0.1))


def poisson(count: int) -> None:
    _kriged(count, "poisson", bf.Poisson(5))


def binomial(count: int) -> None:
    space, points = _plate(3000), places(count)
    data = bf.Sensors(space, points, noisy(points, "binomial"), likelihood=bf.Binomial(5))
    bf.fit_matern(space, data).posterior.std()


def mcmc(nodes: int) -> None:
    problem, sensors = _heads(nodes, lambda u, _: ufl.exp(u), 0.03, bf.chain_ranks())
    _solved(problem, sensors).mcmc(effective_draws=100, comm=WORLD, seed=0).std()
