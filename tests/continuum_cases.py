"""Random problems whose continuum posterior is known, and the true error of a mesh on them."""

import warnings
from dataclasses import dataclass

import dolfinx
import numpy as np
import ufl
from mpi4py import MPI
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

import bayes_fem as bf
from bayes_fem.fem.refinement import bisected
from bayes_fem.io.mesh_files.mesh_arrays import MeshArrays
from bayes_fem.io.meshes import box_mesh, distribute

WORLD = MPI.COMM_WORLD
POINTS = 1500


@dataclass
class Case:
    """A posterior on a mesh, and the continuum's mean and sd at evenly spread points."""

    name: str
    posterior: bf.Posterior
    points: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    cells: object = None

    def true_errors(self):
        """Those of the mean and of the sd field; NaN for a sampled field of a field's posterior."""
        posterior, norm = self.posterior, np.linalg.norm(self.sd)
        mean = np.linalg.norm(bf.evaluate(posterior.mean, self.points) - self.mean) / norm
        field = (std := posterior.std(rtol=0.1)).value
        if not std.exact:
            if posterior.problem.data.is_field:
                return mean, np.nan
            nodes = WORLD.allgather(field.function_space.tabulate_dof_coordinates())
            first, field = sum(map(len, nodes[: WORLD.rank])), field.copy()
            field.x.array[:] = posterior.at(np.vstack(nodes)).sd[first:][: len(field.x.array)]
        return mean, np.linalg.norm(bf.evaluate(field, self.points) - self.sd) / norm

    def true_point_error(self):
        """That of the sd which `Posterior.at` gives."""
        found, true = self.posterior.at(self.points[:300]).sd, self.sd[:300]
        return np.linalg.norm(found - true) / np.linalg.norm(true)


def spread(rng, dimension, count=POINTS):
    """Points of a low-discrepancy sequence in the unit box."""
    steps = np.sqrt([2.0, 3.0, 5.0])[:dimension]
    return (rng.uniform(size=dimension) + np.outer(np.arange(count), steps)) % 1


def random_space(rng, dimension, nodes, low=0.0, high=1.0):
    degree = int(rng.choice([1, 1, 1, 2, 3]))
    kind = str(rng.choice(["simplex", "tensor"]))
    mass = "lumped" if degree == 1 and rng.uniform() < 0.25 else "consistent"
    count = max(round(nodes ** (1 / dimension) / degree), 2)
    if low:
        # The cells must end where the unit box does.
        count = 4 * max(round(count / 4), 1)
    mesh = box_mesh([count] * dimension, [[low] * dimension, [high] * dimension], kind)
    name = f"{dimension}D {count} {kind} P{degree} {mass}"
    if rng.uniform() < 0.4:
        # The shift depends on the place alone, so that it is the same on every rank.
        x, size = mesh.geometry.x[:, :dimension], (high - low) / count
        waves = np.sin(x @ rng.uniform(1e3, 1e4, (dimension, dimension)))
        x += 0.3 / dimension * size * waves * ((x > low + size / 2) & (x < high - size / 2))
        name += " shaken"
    return bf.Space(mesh, degree, mass), name


def random_nodes(rng, dimension):
    low, high = {1: (6, 400), 2: (30, 6000), 3: (60, 3500)}[dimension]
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def random_sensors(rng, dimension):
    """Few and precise, or many and noisy: their places, and their noise over the signal."""
    is_few = rng.uniform() < 0.5
    count = int(rng.integers(3, 15) if is_few else rng.integers(50, 300))
    noise = 10 ** (rng.uniform(-3, -1.5) if is_few else rng.uniform(-1.2, -0.2))
    return rng.uniform(0.05, 0.95, (count, dimension)), noise


def kriged(rng, among, across, variances, noise):
    """Readings drawn from the prior, and the mean and sd given them."""
    factor = cho_factor(among + noise**2 * np.eye(len(among)), lower=True)
    values = np.tril(factor[0]) @ rng.standard_normal(len(among))
    explained = (solve_triangular(factor[0], across.T, lower=True) ** 2).sum(axis=0)
    return values, across @ cho_solve(factor, values), np.sqrt(variances - explained)


def matern_case(rng):
    """Kriging against the mesh-free process, on a box whose walls are over a range away."""
    dimension, nu = int(rng.choice([1, 2, 2, 3])), float(rng.choice([0.5, 1, 1.5, 2]))
    length, (places, noise) = rng.uniform(0.25, 0.5), random_sensors(rng, dimension)
    space, name = random_space(rng, dimension, 2 * random_nodes(rng, dimension), -0.5, 1.5)

    def covariance(a, b):
        r = np.maximum(np.sqrt(8 * nu) / length * cdist(a, b), 1e-12)
        return 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)

    def is_inside(x):
        return (np.abs(x[:dimension] - 0.5) < 0.5 + 1e-9).all(axis=0)

    points = spread(rng, dimension)
    values, mean, sd = kriged(rng, covariance(places, places), covariance(points, places), 1, noise)
    problem = bf.InverseProblem(prior=bf.matern(space, range=length, smoothness=nu))
    posterior = problem.condition(bf.Sensors(space, places, values, noise))
    name = f"Matérn {nu:g}, {len(places)} sensors {noise:.1g}; {name}"
    return Case(name, posterior, points, mean, sd, is_inside)


class Sines:
    """The eigenfunctions of the Dirichlet Laplacian on the unit box, summed axis by axis."""

    def __init__(self, dimension):
        self.numbers = np.arange(1, {1: 1500, 2: 300, 3: 56}[dimension] + 1)
        squares = (np.pi * self.numbers) ** 2
        self.mu = sum(np.meshgrid(*[squares] * dimension, indexing="ij", sparse=True))

    def axes(self, points):
        return [np.sqrt(2) * np.sin(np.pi * np.outer(x, self.numbers)) for x in points.T]

    def series(self, coefficients, tables):
        values = tables[0] @ coefficients.reshape(len(self.numbers), -1)
        for table in tables[1:]:
            values = np.einsum("pk,pkr->pr", table, values.reshape(*table.shape, -1))
        return values[:, 0]

    def variances(self, spectrum, points):
        """The sum over the modes, with those that are left out at their mean size."""
        d, last = self.mu.ndim, np.pi * (len(self.numbers) + 0.5)
        directions = np.abs(np.random.default_rng(0).standard_normal((200, d)))
        starts = last * np.linalg.norm(directions, axis=1) / directions.max(axis=1)
        k = np.outer(starts, np.exp(np.arange(0.025, 25, 0.05)))
        tail = 0.05 * (spectrum(k**2) * k**d).sum(axis=1).mean() * [1, 1 / 2, 1 / 2 / np.pi][d - 1]
        return self.series(spectrum(self.mu), [t**2 for t in self.axes(points)]) + tail / np.pi

    def kernel(self, coefficients, points, places):
        tables, own = self.axes(points), self.axes(places)
        if self.mu.ndim == 1:
            return tables[0] * coefficients @ own[0].T
        columns = ([t * o[j] for t, o in zip(tables, own, strict=True)] for j in range(len(places)))
        return np.transpose([self.series(coefficients, each) for each in columns])


def box_case(rng):
    """The paper's models with constant q and r, against sine series."""
    dimension = int(rng.choice([1, 2, 2, 3]))
    space, name = random_space(rng, dimension, random_nodes(rng, dimension))
    alpha = float(rng.choice([2, 2, 2, 3, dimension / 2 + rng.uniform(0.5, 1.5)]))
    power, q = float(rng.choice([0, 1, 1, 1, 0.6])), float(rng.choice([0, 10]))
    sines, points, A0 = Sines(dimension), spread(rng, dimension), space.laplacian()
    A, prior = A0**power + q if power else None, bf.Gaussian(A0**-alpha)
    name = f"alpha {alpha:.2g}, power {power:g}; {name}"

    def forward(mu):
        return 1 / (mu**power + q) if power else np.ones_like(mu)

    if rng.uniform() < 0.5:
        places, noise = random_sensors(rng, dimension)
        places, points = places[: [0, 100, 60, 25][dimension]], points[:600]
        among = sines.kernel(sines.mu**-alpha * forward(sines.mu) ** 2, places, places)
        if not power:
            np.fill_diagonal(among, sines.variances(lambda mu: mu**-alpha, places))
        noise *= np.sqrt(among.diagonal().mean())
        across = sines.kernel(sines.mu**-alpha * forward(sines.mu), points, places)
        variances = sines.variances(lambda mu: mu**-alpha, points)
        values, mean, sd = kriged(rng, among, across, variances, noise)
        posterior = bf.InverseProblem(A=A, prior=prior).condition(
            bf.Sensors(space, places, values, noise)
        )
        return Case(f"{len(places)} sensors, {name}", posterior, points, mean, sd)

    colour = float(rng.choice([0, 0, 0.25])) * bool(power)
    crossover = np.array((np.pi * rng.uniform(2, 12 / dimension + 3)) ** 2)

    def seen(mu):
        return forward(mu) ** 2 * (mu**colour + 1 if colour else 1) ** 2

    n = float(crossover**alpha / seen(crossover))
    low = (slice(4),) * dimension
    state = np.zeros(sines.mu.shape)
    state[low] = rng.standard_normal(state[low].shape)
    state *= sines.mu ** (-alpha / 2) * forward(sines.mu)

    def data(x):
        tables = [
            np.sqrt(2) * np.sin(np.pi * np.outer(each, range(1, 5))) for each in x[:dimension]
        ]
        axes = "ijk"[:dimension]
        return np.einsum(f"{axes},{','.join('p' + a for a in axes)}->p", state[low], *tables)

    def spectrum(mu):
        return 1 / (mu**alpha + n * seen(mu))

    gains = spectrum(sines.mu) * n * seen(sines.mu) / forward(sines.mu)
    mean, sd = sines.series(gains * state, sines.axes(points)), sines.variances(spectrum, points)
    noise = bf.Gaussian((A0**colour + 1) ** -2) if colour else None
    posterior = bf.InverseProblem(A=A, prior=prior, noise=noise).condition(data, n=n)
    name = f"field to wave {crossover**0.5 / np.pi:.0f}, colour {colour:g}, {name}"
    return Case(name, posterior, points, mean, np.sqrt(sd))


def l_shape(count):
    """The unit square without its upper right quarter, in 2 · count² · 3 / 4 triangles."""
    arrays = None
    if WORLD.rank == 0:
        side = np.linspace(0, 1, count + 1)
        points = np.stack(np.meshgrid(side, side, indexing="ij"), -1).reshape(-1, 2)
        first = np.arange(len(points)).reshape(count + 1, -1)[:-1, :-1].reshape(-1, 1)
        first = first[points[first[:, 0]].min(axis=1) < 0.5 - 1e-9]
        cells = first[:, None] + np.array([[0, 1, count + 2], [0, count + 1, count + 2]])
        used, cells = np.unique(cells, return_inverse=True)
        arrays = MeshArrays("triangle", 1, points[used], cells.reshape(-1, 3), used, None, None)
    return distribute(arrays, WORLD)


def graded_l_shape(count=16, levels=9):
    """The same domain, with cells that shrink towards the corner."""
    mesh = l_shape(count)
    for level in range(levels):
        cells = np.arange(mesh.topology.index_map(2).size_local, dtype=np.int32)
        distances = np.linalg.norm(
            dolfinx.mesh.compute_midpoints(mesh, 2, cells)[:, :2] - 0.5, axis=1
        )
        mesh = bisected(mesh, cells[distances < 1.5 / count / 2**level]).fine
    return mesh


def fine_mesh_case(rng):
    """Varying q, flows, layers and regions, on an L-shape or a square, against cubic elements."""
    is_l, model = rng.uniform() < 0.6, str(rng.choice(["q", "q", "flow", "own form", "layers"]))
    kind, is_matern = str(rng.choice(["field", "region", "sensors"])), rng.uniform() < 0.4
    degree, count = int(rng.choice([1, 1, 2])), int(rng.choice([4, 8, 12, 16, 24, 32, 48]))
    count = max(count // degree // 4 * 4, 4)
    places, noise = random_sensors(rng, 2)
    points, strength, speed = spread(rng, 2), 10 ** rng.uniform(7, 10), rng.uniform(5, 30)
    if is_l:
        places, points = (each[each.min(axis=1) < 0.5] for each in (places, points))
    waves = rng.uniform(2, 6, 2)

    def truth(x):
        return 0.1 * np.sin(waves[0] * x[0] + 0.5) * np.sin(waves[1] * x[1] + 0.5)

    def problem_on(space):
        x, u, v = (
            ufl.SpatialCoordinate(space.mesh),
            ufl.TrialFunction(space.V),
            ufl.TestFunction(space.V),
        )
        if model == "q":
            A = space.laplacian() + (lambda x: 10 + 8 * np.sin(3 * x[0] + x[1]))
        elif model == "flow":
            A = space.advection_diffusion(velocity=[speed, speed / 2], source=0.02)
        elif model == "layers":
            A = space.advection_diffusion(
                diffusivity=lambda x: np.where(x[0] < 0.25, 20.0, 1.0), walls=bf.Robin(5.0)
            )
        else:
            flow = dolfinx.fem.Constant(space.mesh, speed) * x[1] * u.dx(0) * v
            space.mesh.topology.create_connectivity(1, 2)
            wall = dolfinx.mesh.exterior_facet_indices(space.mesh.topology)
            fixed = dolfinx.fem.locate_dofs_topological(space.V, 1, wall)
            condition = dolfinx.fem.dirichletbc(0.0, fixed, space.V)
            A = space.operator((ufl.inner(ufl.grad(u), ufl.grad(v)) + flow) * ufl.dx, [condition])
        prior = (
            bf.matern(space, range=0.5, sd=0.1)
            if is_matern
            else bf.Gaussian(space.laplacian() ** -2)
        )
        return bf.InverseProblem(A=A, prior=prior)

    reference = bf.Space(graded_l_shape(24) if is_l else box_mesh([32, 32]), 3)
    exact = problem_on(reference)
    state = exact.forward(truth)
    readings = bf.evaluate(state, places)
    noise *= np.sqrt(np.mean(readings**2))
    readings = readings + noise * rng.standard_normal(len(places))

    def field(x):
        ends = np.sin(2 * np.pi * x[0]) * np.sin(2 * np.pi * x[1])
        return 2e-3 * ends * (1 + np.sin(waves[0] * x[0]))

    def posterior_of(problem, space):
        if kind == "sensors":
            return problem.condition(bf.Sensors(space, places, readings, noise))
        region = space.region(lambda x: x[0] < 0.75)
        return problem.condition(field if kind == "field" else region.observing(field), n=strength)

    space = bf.Space(l_shape(count) if is_l else box_mesh([count, count]), degree)
    at = posterior_of(exact, reference).at(points)
    name = f"{'L' if is_l else 'square'} {count} P{degree}, {model}, {kind}, Matérn {is_matern}"
    return Case(name, posterior_of(problem_on(space), space), points, at.mean, at.sd)


def fractional_case(rng):
    """Fractional powers and coloured noise on the L-shape, with q and r constant or not."""
    is_constant, n = rng.uniform() < 0.6, 10 ** rng.uniform(5.5, 7.5)
    degree, count = int(rng.choice([1, 1, 2])), int(rng.choice([4, 8, 12, 16, 24]))
    points = spread(rng, 2)
    points = points[points.min(axis=1) < 0.5]

    def data(x):
        return 0.01 * np.sin(2 * np.pi * x[0]) * np.sin(2 * np.pi * x[1]) * (1 + x[0])

    def posterior_on(space):
        A0, q = space.laplacian(), 5.0 if is_constant else lambda x: 5 + 4 * np.sin(3 * x[0])
        noise = bf.Gaussian((A0**0.175 + q) ** -2)
        problem = bf.InverseProblem(A=A0**0.875 + q, prior=bf.Gaussian(A0**-1.75), noise=noise)
        return problem.condition(data, n=n)

    exact = posterior_on(bf.Space(graded_l_shape(), 3))
    sd = exact.at(points).sd if is_constant else bf.evaluate(exact.std(rtol=0.1).value, points)
    name = f"L {count} P{degree}, Example 3, constant q and r {is_constant}"
    posterior = posterior_on(bf.Space(l_shape(count), degree))
    return Case(name, posterior, points, bf.evaluate(exact.mean, points), sd)


def family_of(seed):
    """Of every five seeds, two give sine series, two the Matérn process and one a fine mesh."""
    families = box_case, matern_case, box_case, matern_case, fine_mesh_case
    return fractional_case if seed % 20 == 19 else families[seed % 5]


def random_case(seed):
    with warnings.catch_warnings(action="ignore", category=bf.ModelWarning):
        return family_of(seed)(np.random.default_rng(seed))
