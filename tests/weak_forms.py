"""Meshes with tags, and dense posteriors of forward models, for the tests of weak forms."""

import numpy as np
import ufl
from dolfinx import mesh
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.linalg.options import SolverOptions

WORLD = MPI.COMM_WORLD
TIGHT = SolverOptions(1e-11)
LEFT, RIGHT, BOTTOM, TOP, FRONT, BACK = range(1, 7)


def box(cells, dimension=2, comm=WORLD, size=1.0, cell_type=None):
    """The mesh of a box, and tags for its sides and for its halves x < 1/2 (1) and x > 1/2 (2)."""
    create = mesh.create_unit_square if dimension == 2 else mesh.create_unit_cube
    domain = create(comm, *[cells] * dimension, *[cell_type] * (cell_type is not None))
    sides = [
        mesh.locate_entities_boundary(domain, dimension - 1, lambda x, a=a, b=b: x[a] == b)
        for a in range(dimension)
        for b in (0, 1)
    ]
    facets, values = np.concatenate(sides), np.repeat(1 + np.arange(len(sides)), [*map(len, sides)])
    order = np.argsort(facets)
    facet_tags = mesh.meshtags(domain, dimension - 1, facets[order], values[order].astype("i4"))
    count = domain.topology.index_map(dimension)
    every = np.arange(count.size_local + count.num_ghosts, dtype="i4")
    halves = 1 + (mesh.compute_midpoints(domain, dimension, every)[:, 0] > 0.5).astype("i4")
    domain.geometry.x[:] *= size
    return domain, {
        "facet_tags": facet_tags,
        "cell_tags": mesh.meshtags(domain, dimension, every, halves),
    }


def box_space(cells, dimension=2, degree=1, shape=(), **options):
    domain, tags = box(cells, dimension, **options)
    return bf.Space(domain, degree, shape=shape, **tags)


def measures(space):
    """dx and ds with the tags of a space."""
    tags = space.coefficients.tags
    return (
        ufl.Measure("dx", domain=space.mesh, subdomain_data=tags["cell"]),
        ufl.Measure("ds", domain=space.mesh, subdomain_data=tags["facet"]),
    )


def random_points(count, dimension=2, seed=0):
    return np.random.default_rng(seed).uniform(0.05, 0.95, (count, dimension))


def gathered(space, block):
    """All ranks' entries of a block of vectors."""
    return np.concatenate(space.comm.allgather(block), axis=-1)


def identity(space):
    """This rank's entries of all the unit vectors."""
    count = len(space.root_volumes)
    first = space.comm.scan(count) - count
    return np.eye(space.size)[:, first : first + count].copy()


def adjoint_gap(model, options=TIGHT):
    """|⟨Fx, y⟩ − ⟨x, Fᵀy⟩| as a share, for random blocks."""
    generator, linear = np.random.default_rng(WORLD.rank), model.linearise(None, options)
    x, y = (
        generator.standard_normal((3, len(space.root_volumes)))
        for space in (model.domain, model.range)
    )
    comm = model.domain.comm
    left, right = (
        comm.allreduce(p) for p in (linear.apply(x) @ y.T, x @ linear.apply_adjoint(y).T)
    )
    return np.abs(left - right).max() / np.abs(left).max()


def dense_posterior(prior, read, values, sd):
    """The mean vector, the covariance and the log evidence, where `read(u)` gives all readings."""
    space, units = prior.space, identity(prior.space)
    covariance = gathered(space, prior.covariance_of_duals(TIGHT)(units))
    base = prior.support()
    at_mean = read(base.field(0 * units[0], "u"))
    matrix = np.array([read(base.field(unit, "u")) - at_mean for unit in units]).T
    total = matrix @ covariance @ matrix.T + np.diag(np.broadcast_to(sd, len(values)) ** 2)
    gain, rest = np.linalg.solve(total, matrix @ covariance).T, values - at_mean
    start = gathered(space, space.vector(base.field(0 * units[0], "u"), "u"))
    evidence = -(rest @ np.linalg.solve(total, rest) + np.linalg.slogdet(2 * np.pi * total)[1]) / 2
    return start + gain @ rest, covariance - gain @ matrix @ covariance, evidence


def assert_matches(posterior, dense):
    mean, covariance, evidence = dense
    space, sd = posterior.space, np.sqrt(covariance.diagonal())
    found = posterior.std()
    assert found.exact
    np.testing.assert_allclose(gathered(space, space.vector(found.value, "sd")), sd, rtol=1e-5)
    found = gathered(space, space.vector(posterior.mean, "mean"))
    np.testing.assert_allclose(found / sd, mean / sd, atol=1e-4)
    np.testing.assert_allclose(posterior.log_evidence().value, evidence, atol=1e-4)
