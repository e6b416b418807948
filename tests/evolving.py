"""Problems in time, and their answers from dense matrices and exponentials."""

from itertools import pairwise

import numpy as np
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.linalg import expm

import bayes_fem as bf

WORLD = MPI.COMM_WORLD


def square(cells, degree=1, comm=WORLD):
    """The unit square, with the facet tags 1 at x = 0 and 2 at x = 1."""
    domain = mesh.create_unit_square(comm, cells, cells)
    return with_end_tags(domain, degree)


def interval(cells, degree=2):
    """The unit interval, with the facet tags 1 at x = 0 and 2 at x = 1."""
    return with_end_tags(mesh.create_unit_interval(WORLD, cells), degree)


def with_end_tags(domain, degree):
    dim = domain.topology.dim - 1
    facets = mesh.locate_entities(domain, dim, lambda x: np.isclose(x[0] * (1 - x[0]), 0))
    domain.topology.create_connectivity(dim, dim + 1)
    tags = 1 + (mesh.compute_midpoints(domain, dim, facets)[:, 0] > 0.5).astype(np.int32)
    return bf.Space(domain, degree, facet_tags=mesh.meshtags(domain, dim, facets, tags))


def dense(matrix):
    """All of a distributed matrix, on every rank."""
    return np.vstack(WORLD.allgather(matrix.rows().toarray()))


def joined(block):
    """All entries of a block of vectors, on every rank."""
    return np.concatenate(WORLD.allgather(block), axis=-1)


def units(count):
    """This rank's part of the identity, given how many entries it owns."""
    first = WORLD.scan(count) - count
    return np.eye(WORLD.allreduce(count))[:, first : first + count].copy()


def dense_states(model, times):
    """The matrix from u, by knot, to the state at each time, by one exponential for each piece.

    u and its slope are further unknowns, so this shares nothing with the program but the matrices.
    """
    equation = model.frozen().propagator.equation
    parts, width = equation.matrices(0.0), equation.fields.size
    E, A = dense(parts.capacity), dense(parts.operator)
    L, T, start = (
        np.zeros((len(E), width)) if each is None else dense(each)
        for each in (parts.load, parts.wall, equation.impulse.matrix)
    )
    free = joined(equation.free.extend(np.ones(len(equation.free.free)))) > 0
    inner, count = E[free][:, free], free.sum()
    rates = np.zeros((count + 2 * width,) * 2)
    rates[:count] = np.linalg.solve(inner, np.hstack([-A[:, free], L - A @ T, -E @ T])[free])
    rates[count:-width, -width:] = np.eye(width)
    knots = np.array([0, 1e300]) if equation.history is None else equation.history.knots
    fields = np.eye(len(knots) * width).reshape(len(knots), width, -1)
    if equation.history is None:
        fields = [np.eye(width)] * 2
    states = {}
    z = np.linalg.solve(inner, (start - E @ T)[free]) @ fields[0]
    for k, (first, last) in enumerate(pairwise(knots)):
        now = np.vstack([z, fields[k], (fields[k + 1] - fields[k]) / (last - first)])
        for time in {t for t in times if first < t <= last}:
            later = expm((time - first) * rates) @ now
            states[time] = T @ later[count:-width]
            states[time][free] = later[:count]
        if last < max(times):
            z = (expm((last - first) * rates) @ now)[:count]
    return [states[time] for time in times]


def dense_prior(prior):
    """The covariance of all the entries of u, by knot."""
    steady = getattr(prior, "in_space", prior)
    space, options = steady.space, bf.InverseProblem(prior=steady, rtol=1e-12).options
    duals = space.embedding.restrict(units(space.embedding.owned))
    covariance = joined(space.embedding.extend(steady.covariance_of_duals(options)(duals)))
    return np.kron(getattr(prior, "in_time", np.eye(1)), covariance)


def entries(space, field):
    """All the entries of a field or a `History`, by knot."""
    return joined(
        field.values if hasattr(field, "times") else space.whole.vector(field, "")
    ).ravel()


def reading_matrix(space, points):
    """The values at points, as a dense matrix."""
    evaluation = space.whole.evaluation(points)
    return joined(evaluation.apply_adjoint(np.eye(len(points))[:, evaluation.owned]))


def conditioned(covariance, G, values, sd):
    """The mean, the covariance and the log evidence, for the prior mean zero."""
    data = G @ covariance @ G.T + np.diag(np.broadcast_to(sd, len(G)) ** 2)
    gain = np.linalg.solve(data, G @ covariance).T
    evidence = (
        -(values @ np.linalg.solve(data, values) + np.linalg.slogdet(2 * np.pi * data)[1]) / 2
    )
    return gain @ values, covariance - gain @ G @ covariance, evidence


def case(name, space):
    """A model with advection and mixed walls, and a prior, for one place of the unknown."""
    where, _, varies = name.partition(" ")
    if where in ("flux", "wall"):
        home = bf.facet_space(space, 1)
    else:
        home = bf.scalar_space(space) if where == "scalar" else space
    u, x = fem.Function(home.V), ufl.SpatialCoordinate(space.mesh)
    terms = {"walls": {1: bf.Neumann(), 2: bf.Dirichlet(), "others": bf.Robin(0.5)}}
    if where in ("flux", "wall"):
        terms["walls"][1] = bf.Neumann(u) if where == "flux" else bf.Dirichlet(u)
    else:
        terms |= {
            "initial": {"initial": u},
            "both": {"initial": (1 + x[0]) * u, "source": -u},
            "source": {"source": u},
            "scalar": {"source": u * (1 + x[0])},
        }[where]
    if where == "scalar":
        prior = bf.independent(home, 1.0)
    else:
        prior = bf.Gaussian(
            home.laplacian(walls=bf.Neumann(), diffusivity=0.05, reaction=1.0) ** -2
        )
    if varies:
        prior = bf.space_time_matern(prior, time_range=0.5, times=[0, 0.1, 0.25, 0.3, 0.6, 1])
    model = bf.Transient(
        space,
        unknown=u,
        times=prior.times if varies else None,
        capacity=2.0,
        diffusivity=0.1,
        velocity=[1.0, 0.3][: space.dimension],
        q=0.2,
        **terms,
    )
    return model, prior
