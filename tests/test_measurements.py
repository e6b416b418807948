"""Forms, averages, fluxes, expressions at points and fields on facets."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dense import CELLS, Dense, box, relative_error
from dense_views import DensePosterior
from dolfinx import fem, mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.fem import form_rows
from bayes_fem.io.meshes import box_mesh

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
WORLD = MPI.COMM_WORLD
LEFT, RIGHT, BOTTOM, TOP, MIDDLE = range(1, 6)


def tagged_square(count, degree=1, cell="triangle", comm=WORLD, **options):
    """With tags on its walls and on the line x = 1/2, and the cell tags 1 and 2 beside that."""
    domain = box(cell, count, comm, warp=lambda x: x)
    lines = [(0, 0), (0, 1), (1, 0), (1, 1), (0, 0.5)]
    groups = [
        mesh.locate_entities(domain, 1, lambda x, i=i, at=at: np.isclose(x[i], at))
        for i, at in lines
    ]
    facets, tags = (
        np.concatenate(groups),
        np.repeat(np.arange(1, 6, dtype="i4"), [len(x) for x in groups]),
    )
    facet_tags = mesh.meshtags(domain, 1, np.sort(facets), tags[np.argsort(facets)])
    cells = mesh.locate_entities(domain, 2, lambda x: x[0] > -1)
    halves = 1 + (mesh.compute_midpoints(domain, 2, cells)[:, 0] > 0.5).astype("i4")
    return bf.Space(
        domain,
        degree,
        cell_tags=mesh.meshtags(domain, 2, cells, halves),
        facet_tags=facet_tags,
        **options,
    )


def read(data, field):
    return data.observation.gathered(data.observation.apply_to_field(field)).reshape(
        data.observation.shape
    )


def quadratic(x):
    return 1 + x[0] ** 2 + 3 * x[0] * x[1]


def measures(space):
    tags = space.coefficients.tags
    kinds = ("dx", "cell"), ("ds", "facet"), ("dS", "facet")
    return (ufl.Measure(name, space.mesh, subdomain_data=tags[kind]) for name, kind in kinds)


@pytest.mark.parallel
def test_any_linear_forms_are_read():
    space = tagged_square(4, 2)
    (dx, ds, dS), x, n = (
        measures(space),
        ufl.SpatialCoordinate(space.mesh),
        ufl.FacetNormal(space.mesh),
    )
    v, z = ufl.TestFunction(space.V), fem.Function(space.V)
    forms = [
        v * dx(1),
        2.5 * x[1] ** 2 * ufl.TrialFunction(space.V) * ds(LEFT),
        ufl.dot(ufl.grad(z), n) * ds((RIGHT, TOP)) + z * dx,
        ufl.avg(v) * dS(MIDDLE),
    ]
    expected = [1 / 2 + 1 / 24 + 3 / 16, 2.5 / 3, 3.5 + 1.5 + 1 + 1 / 3 + 3 / 4, 2]
    for data in (bf.Integrals(space, forms), bf.Observations(space, forms)):
        np.testing.assert_allclose(read(data, quadratic), expected, rtol=1e-12)
    for form, message in (
        (v * v * dx, "form 2 must be linear"),
        ((z + 1) * dx, "form 2 must be linear"),
        (x[0] * dx, "form 2 must be a UFL form"),
        (v * dx(7), r"form 2 integrates over dx\(7\), but nothing has that tag"),
        (ufl.sqrt(x[0] - 2) * v * dx, "form 2 is NaN"),
    ):
        with pytest.raises(bf.InputError, match=message):
            bf.Integrals(space, [v * dx(1), form])


def test_forms_that_differ_in_numbers_and_tags_share_their_code(monkeypatch):
    space, signatures, make = tagged_square(4), set(), fem.form
    (dx, _, _), x, v = measures(space), ufl.SpatialCoordinate(space.mesh), ufl.TestFunction(space.V)
    centres = np.random.default_rng(0).uniform(0.1, 0.9, (60, 2))
    weights = [ufl.exp(-((x[0] - a) ** 2 + (x[1] - b) ** 2) / 0.07) for a, b in centres]
    forms = [w * v * dx(1 + k % 2) for k, w in enumerate(weights)]
    monkeypatch.setattr(
        form_rows.fem, "form", lambda form: signatures.add(form.signature()) or make(form)
    )
    data = bf.Integrals(space, forms)
    monkeypatch.undo()
    assert len(signatures) <= 2
    expected = space.functional_of(forms[7], space.interpolate(quadratic))
    assert read(data, quadratic)[7] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parallel
@pytest.mark.parametrize("cell", ["triangle", "quadrilateral"])
def test_averages_over_cells_and_facets(cell):
    space = tagged_square(4, 2, cell)
    cells = bf.Integrals.averages(space, cells=[1, (1, 2), lambda x: x[1] > 0.5])
    np.testing.assert_allclose(read(cells, quadratic), [1 + 1 / 12 + 3 / 8, 25 / 12, 4 / 3 + 9 / 8])
    facets = bf.Integrals.averages(space, facets=[(LEFT, MIDDLE), lambda x: x[1] > 0.99])
    np.testing.assert_allclose(read(facets, quadratic), [1.5, 4 / 3 + 1.5])
    slopes = bf.Integrals.averages(
        space, facets=space.coefficients.tags["facet"], expression=lambda z: z.dx(1)
    )
    np.testing.assert_allclose(read(slopes, quadratic), [0, 3, 1.5, 1.5, 1.5], atol=1e-12)
    with pytest.raises(bf.InputError, match="average 2: no cell has been chosen"):
        bf.Integrals.averages(space, cells=[1, lambda x: x[0] > 2])


@pytest.mark.parametrize("cell", CELLS)
def test_gradients_at_points(cell):
    d, domain = CELLS[cell][0], box(cell, 2)
    if d > 1:
        domain.geometry.x[:, 0] *= 1 + 0.2 * domain.geometry.x[:, 1]
    points = np.vstack([np.random.default_rng(0).uniform(size=(5, d)), np.zeros(d)])
    sensors = bf.Sensors(bf.Space(domain, 2), points, expression=ufl.grad)
    expected = 2 * (1 + points.sum(axis=1, keepdims=True)) * np.ones(d)
    np.testing.assert_allclose(
        read(sensors, lambda x: (1 + x.sum(axis=0)) ** 2), expected, rtol=1e-6
    )


@pytest.mark.parallel
def test_a_gradient_on_the_border_of_cells_is_their_mean():
    space = bf.Space(mesh.create_unit_interval(WORLD, 6))
    sensors = bf.Sensors(space, np.arange(1, 6) / 6, expression=lambda z: z.dx(0))
    np.testing.assert_allclose(read(sensors, lambda x: x[0] ** 2), np.arange(1, 6) / 3)


@pytest.mark.parallel
def test_components_and_strains_of_vector_and_mixed_states():
    domain, rng = box("triangle", 3), np.random.default_rng(0)
    points, axes = rng.uniform(size=(4, 2)), rng.normal(size=(4, 2))
    (x, y), vector = points.T, bf.Space(domain, 2, shape=(2,))
    parts = [
        basix.ufl.element("P", "triangle", 2, shape=(2,)),
        basix.ufl.element("P", "triangle", 1),
    ]
    mixed = bf.Space(fem.functionspace(domain, basix.ufl.mixed_element(parts)))
    field = [lambda x: x[0] * x[1], lambda x: x[0] ** 2, lambda x: 2 - x[1]]
    values = np.column_stack([x * y, x**2, 2 - y])
    strains = y * axes[:, 0] ** 2 + 3 * x * axes[:, 0] * axes[:, 1]
    for space, count in ((vector, 2), (mixed, 3)):
        z = space.interpolate(field[:count])
        np.testing.assert_allclose(read(bf.Sensors(space, points), z), values[:, :count])
        np.testing.assert_allclose(
            read(bf.Sensors(space, points, component=count - 1), z), values[:, count - 1]
        )
        gauges = bf.Sensors(
            space,
            points,
            expression=lambda z: ufl.sym(ufl.grad(ufl.as_vector([z[0], z[1]]))),
            directions=axes,
        )
        np.testing.assert_allclose(read(gauges, z), strains)
    np.testing.assert_allclose(
        read(bf.Sensors(vector, points, directions=axes), field[:2]), np.vecdot(values[:, :2], axes)
    )
    for options, message in (
        ({"component": 2}, "no component 2"),
        ({"expression": lambda z: z[0] * z[1]}, "must be linear"),
        ({"expression": lambda z: z[0] + 1}, "must be linear"),
        ({"directions": axes[:2]}, "directions must be"),
        ({"values": np.full((4, 2), np.nan)}, "sensor 1, component 0"),
    ):
        with pytest.raises(bf.InputError, match=message):
            bf.Sensors(vector, points, **options)


def noiseless(problem, data, u):
    return problem.simulate(u, sensors=data.with_sd(1e-14), seed=0).values


@pytest.mark.parallel
def test_fluxes_balance_the_sources_and_converge_twice_as_fast():
    # The state is z = eˣ cos(2y) + x², with the diffusivity 2.
    def z(x):
        return np.exp(x[0]) * np.cos(2 * x[1]) + x[0] ** 2

    def u(x):
        return 6 * np.exp(x[0]) * np.cos(2 * x[1]) - 5

    s = np.sin(2)
    exact = [s, -np.e * s - 4, 4 * (np.e - 1) * s, -(np.e**0.5) * s - 2]
    errors = []
    for count in (8, 16):
        space = tagged_square(count)
        robin = bf.Robin(3.0, lambda x: 3 * z(x) - 4 * np.exp(x[0]) * s)
        walls = {TOP: robin, BOTTOM: bf.Neumann(), "others": bf.Dirichlet(z)}
        A = space.advection_diffusion(diffusivity=2.0, walls=walls, source=1.0)
        problem = bf.InverseProblem(A=A, prior=bf.matern(space, range=0.5))
        outer = noiseless(problem, bf.Integrals.fluxes(A, [LEFT, RIGHT, TOP, None]), u)
        inner = noiseless(problem, bf.Integrals.fluxes(A, [MIDDLE], out_of=1), u)
        total = 1 + space.functional_of(ufl.TestFunction(space.V) * ufl.dx, space.interpolate(u))
        assert outer[3] == pytest.approx(total, rel=1e-9)
        errors.append(np.abs([*outer[:3], *inner] - np.array(exact)))
    assert errors[1].max() < 0.01 and (errors[0] > 3.5 * errors[1]).all()
    with pytest.raises(bf.InputError, match="flux 1: some of its facets are not on the border"):
        bf.Integrals.fluxes(A, [MIDDLE])
    with pytest.raises(bf.InputError, match="second order"):
        bf.Integrals.fluxes(space.laplacian() ** 2, [LEFT])


@pytest.mark.parallel
def test_the_supports_of_an_elastic_part_carry_its_load():
    space = tagged_square(3, 2, shape=(2,))
    z, u, v = fem.Function(space.V), fem.Function(space.V), ufl.TestFunction(space.V)
    F = (ufl.inner(ufl.sym(ufl.grad(z)), ufl.grad(v)) - ufl.inner(u, v)) * ufl.dx
    wall = fem.locate_dofs_topological(space.V, 1, space.coefficients.tags["facet"].find(LEFT))
    model = bf.PDE(F, state=z, unknown=u, bcs=[fem.dirichletbc(np.zeros(2), wall, space.V)])
    problem = bf.InverseProblem(
        forward=model, prior=bf.Gaussian(covariance=space.laplacian() ** -2)
    )
    support = bf.Integrals.fluxes(model, [LEFT], component=1)
    assert noiseless(problem, support, [1.0, lambda x: 3 * x[0]]) == pytest.approx([1.5])
    with pytest.raises(bf.InputError, match="no Dirichlet condition"):
        bf.Integrals.fluxes(model, [TOP], component=0)


@pytest.mark.parallel
def test_several_kinds_in_one_inversion_give_the_dense_posterior():
    dense, rng = Dense("triangle", 6, warp=lambda x: x), np.random.default_rng(0)
    A0, points = dense.space.laplacian(), rng.uniform(0.17, 0.83, (3, 4, 2))

    def kinds(space, A):
        return [
            bf.Rays(space, points[0], points[1], sd=1e-5),
            bf.Integrals.averages(space, cells=[lambda x: x[0] < 0.4], sd=1e-3, of="u"),
            bf.Sensors(space, points[2], sd=1e-4, expression=ufl.grad),
            bf.Integrals.fluxes(A, [lambda x: x[0] < 0.01, lambda x: x[1] > 0.99], sd=1e-4),
        ]

    alone = bf.Space(dense.V)
    problem, serial = (
        bf.InverseProblem(A=2 * A + 3, prior=bf.Gaussian(covariance=A**-2))
        for A in (A0, alone.laplacian())
    )
    blank, columns = [each.with_sd(1e-20) for each in kinds(alone, serial.A)], []
    for mode in dense.modes.T:
        u = fem.Function(dense.V)
        u.x.array[dense.free] = mode
        columns.append(
            np.concatenate([x.values for x in serial.simulate(u, sensors=blank, seed=0)])
        )
    sets = problem.simulate(
        problem.sample_prior(1, 0)[0], sensors=kinds(dense.space, problem.A), seed=0
    )
    sd, values = (np.concatenate([getattr(x, name) for x in sets]) for name in ("sd", "values"))
    C, H = dense.operator(1, outer=-2), np.transpose(columns)
    expected, posterior = (
        DensePosterior(0 * C[0], C, H, np.diag(sd**2), values),
        problem.condition(sets),
    )
    expected.check(posterior.at(points[0]), dense.readings(points[0]))
    expected.check(posterior.predict(sets), H)
    assert posterior.predict(sets[2]).sd.shape == (4, 2)
    assert 0 < posterior.mesh_error().mean < 2


@pytest.mark.parametrize(
    "solver", [pytest.param("block-factors", marks=pytest.mark.parallel), "low-rank"]
)
def test_a_field_on_facets_gives_the_dense_posterior(solver):
    space, alone = tagged_square(4, 2), tagged_square(4, 2, comm=MPI.COMM_SELF)
    A0 = space.laplacian(walls=bf.Neumann(), reaction=5.0)
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(covariance=A0**-2), solver=solver)
    posterior = problem.condition(bf.facet_region(space, [TOP, MIDDLE]).observing(quadratic), n=1e5)
    (dx, ds, dS), u, v = measures(alone), ufl.TrialFunction(alone.V), ufl.TestFunction(alone.V)
    forms = (
        u * v * dx,
        (ufl.inner(ufl.grad(u), ufl.grad(v)) + 5 * u * v) * dx,
        u * v * ds(TOP) + u("+") * v("+") * dS(MIDDLE),
    )
    M, K, S = (fem.assemble_matrix(fem.form(each)).to_dense() for each in forms)
    F, nodes = np.linalg.solve(K, M), alone.V.tabulate_dof_coordinates()
    C = np.linalg.inv(1e5 * F.T @ S @ F + K @ np.linalg.solve(M, K))
    assert (
        relative_error(bf.evaluate(posterior.mean, nodes), 1e5 * C @ F.T @ S @ quadratic(nodes.T))
        < 1e-6
    )
    assert relative_error(bf.evaluate(posterior.std().value, nodes), C.diagonal() ** 0.5) < 1e-6


@pytest.mark.parametrize(
    "cell", ["interval", pytest.param("triangle", marks=pytest.mark.parallel), "hexahedron"]
)
def test_a_region_of_facets_has_their_area_and_the_same_noise_on_any_ranks(cell):
    d, sums = CELLS[cell][0], []
    for comm in (WORLD, MPI.COMM_SELF):
        space = bf.Space(box(cell, 3, comm, width=2.0), shape=(2,))
        region, problem = (
            bf.facet_region(space),
            bf.InverseProblem(
                prior=bf.Gaussian(
                    covariance=space.laplacian(walls=bf.Neumann(), reaction=1.0) ** -2
                )
            ),
        )
        assert comm.allreduce(region.observation.volumes.sum()) == pytest.approx(
            2 * 2 * d * 2 ** (d - 1)
        )
        sums.append(problem.simulate([1.0, 0.0], n=10.0, sensors=region, seed=0).values)
    np.testing.assert_allclose(*sums)


def test_every_kind_of_data_is_carried_to_a_finer_mesh():
    def posterior_on(count):
        space, points = tagged_square(count), np.random.default_rng(0).uniform(size=(2, 3, 2))
        A = space.advection_diffusion(walls={TOP: bf.Neumann(), "others": bf.Dirichlet()})
        (dx, _, _), v = measures(space), ufl.TestFunction(space.V)
        sets = [
            bf.Rays(space, *points, [0.01, 0.02, 0.0], 0.003),
            bf.Integrals(space, [v * dx(2)], [0.2], 0.05, of="u"),
            bf.Integrals.averages(space, facets=[MIDDLE], values=[0.03], sd=0.003),
            bf.Integrals.fluxes(A, [LEFT], values=[0.1], sd=0.02),
            bf.Sensors(space, points[0], [0.1, 0, 0.05], 0.05, expression=lambda z: z.dx(0), of=A),
            bf.facet_region(space, TOP).observing(lambda x: 0.1 * x[0] * (1 - x[0])).with_sd(0.01),
        ]
        prior = bf.Gaussian(covariance=space.laplacian(walls=bf.Neumann(), reaction=10.0) ** -2)
        return bf.InverseProblem(A=A, prior=prior).condition(sets, tau=10.0)

    coarse = posterior_on(4)
    adapted = bf.adapt(coarse, 0.2, max_unknowns=400)
    assert adapted.is_within_tolerance and len(adapted.unknowns) > 1
    points = np.random.default_rng(1).uniform(size=(400, 2))
    best = posterior_on(40).at(points)
    for posterior, error in ((coarse, coarse.mesh_error()), (adapted.posterior, adapted.error)):
        true = np.linalg.norm(bf.evaluate(posterior.mean, points) - best.mean) / np.linalg.norm(
            best.sd
        )
        assert 0.5 < error.mean / true < 2


def test_fluxes_follow_their_equation_and_no_other():
    space = tagged_square(4)
    diffusivity = fem.Constant(space.mesh, 1.0)
    walls = {LEFT: bf.Dirichlet(0.0), RIGHT: bf.Dirichlet(1.0)}
    A = space.advection_diffusion(diffusivity=diffusivity, walls=walls)
    problem = bf.InverseProblem(A=A, prior=bf.matern(space, range=0.5))
    flux = bf.Integrals.fluxes(A, [LEFT])
    for value in (1.0, 3.0):
        diffusivity.value = value
        assert noiseless(problem, flux, 0.0) == pytest.approx([value])
    with pytest.raises(bf.InputError, match="belong to the steady equation"):
        noiseless(problem, flux.reading("state"), 0.0)
    in_time = bf.InverseProblem(forward=bf.Transient(space, walls=walls), prior=problem.prior)
    with pytest.raises(bf.InputError, match="belong to the steady equation"):
        noiseless(in_time, bf.TimeSensors.repeating(flux, [0.1]), 0.0)


def test_the_flux_of_a_nonlinear_equation_gives_its_diffusivity():
    space = tagged_square(4)
    number = bf.scalar_space(space)
    u, walls = fem.Function(number.V), {LEFT: bf.Dirichlet(0.0), RIGHT: bf.Dirichlet(1.0)}
    model = bf.PDE.advection_diffusion(space, unknown=u, diffusivity=ufl.exp(u), walls=walls)
    problem = bf.InverseProblem(forward=model, prior=bf.independent(number, 10.0))
    found = problem.condition(bf.Integrals.fluxes(model, [LEFT], values=[3.0], sd=1e-3))
    assert number.values(found.mean) == pytest.approx([np.log(3)], rel=1e-5)
    assert number.values(found.std().value) == pytest.approx([1e-3 / 3], rel=1e-3)


@pytest.mark.parallel
def test_inner_facets_need_no_ghost_cells():
    domain = box_mesh([8, 8])
    middle = mesh.locate_entities(domain, 1, lambda x: np.isclose(x[0], 0.5))
    tags = mesh.meshtags(domain, 1, middle, np.full(len(middle), 7, np.int32))
    space = bf.Space(domain, facet_tags=tags)
    facets, z, v = bf.facet_space(space, 7), fem.Function(space.V), ufl.TestFunction(space.V)
    u, y = fem.Function(facets.V), ufl.SpatialCoordinate(domain)[1]
    F = ufl.inner(ufl.grad(z), ufl.grad(v)) * ufl.dx - u("+") * v("+") * facets.measure
    ends = bf.Prescribed(0.0, lambda x: np.isclose(x[0] * (1 - x[0]), 0))
    model = bf.PDE(F, state=z, unknown=u, bcs=[ends])
    problem = bf.InverseProblem(forward=model, prior=bf.matern(facets, range=1.0))
    data = bf.Integrals(space, [ufl.avg(y * v) * facets.measure + v * ufl.ds])
    assert noiseless(problem, data, 4.0) == pytest.approx([0.5 + 1.0])
