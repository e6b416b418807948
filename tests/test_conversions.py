"""The priors of docs/hippylib-and-inla.md, against the matrices that those programs define."""

import math

import numpy as np
import pytest
import ufl
from dolfinx import fem
from manual import run_page
from scipy.special import gamma

import bayes_fem as bf
from bayes_fem import backend
from bayes_fem.io.meshes import box_mesh


def dense(form):
    return fem.assemble_matrix(fem.form(form)).to_dense()


def assert_has_precision(prior, expected):
    found = backend.as_linear_operator(backend.precision_matrix(prior))
    vectors = np.random.default_rng(0).normal(size=(len(expected), 3))
    assert np.abs(found @ vectors - expected @ vectors).max() < 1e-5 * np.abs(expected).max()


def test_the_examples_have_the_precision_matrices_of_both_programs(folder):
    page = run_page("hippylib-and-inla.md", folder)
    u, v = ufl.TrialFunction(page["space"].V), ufl.TestFunction(page["space"].V)
    M, boundary = dense(u * v * ufl.dx), dense(u * v * ufl.ds)
    K, stretched = (
        dense(ufl.inner(ufl.as_matrix(H) * ufl.grad(u), ufl.grad(v)) * ufl.dx)
        for H in (np.eye(2), page["Theta"])
    )
    A = page["gamma"] * stretched + page["delta"] * M
    assert_has_precision(page["converted"], A @ np.linalg.solve(M, A))
    A += math.sqrt(page["gamma"] * page["delta"]) / 1.42 * boundary
    assert_has_precision(page["with_robin_bc"], A @ np.linalg.solve(M, A))

    C, kappa = np.diag(M.sum(axis=1)), page["kappa"]
    Q = kappa**4 * C + 2 * kappa**2 * K + K @ np.linalg.solve(C, K)
    assert_has_precision(page["spde"], page["tau"] ** 2 * Q)


@pytest.mark.parametrize("d", [1, 3])
def test_the_formulas_hold_in_other_dimensions(d):
    space, nu, g, delta = bf.Space(box_mesh([3] * d)), 2 - d / 2, 0.3, 7.0
    u, v = ufl.TrialFunction(space.V), ufl.TestFunction(space.V)
    M = dense(u * v * ufl.dx)
    A = g * dense(ufl.inner(ufl.grad(u), ufl.grad(v)) * ufl.dx) + delta * M
    kappa, tau = math.sqrt(delta / g), g
    variances = (
        gamma(nu) / ((4 * np.pi) ** (d / 2) * delta**nu * g ** (d / 2)),
        gamma(nu) / (gamma(2) * (4 * np.pi) ** (d / 2) * kappa ** (2 * nu) * tau**2),
    )
    for variance in variances:
        shape = {"range": math.sqrt(8 * nu) / kappa, "smoothness": nu, "boundary": "neumann"}
        prior = bf.matern(space, sd=math.sqrt(variance), **shape)
        assert_has_precision(prior, A @ np.linalg.solve(M, A))


def test_students_scale_gives_the_variance_of_r_inla():
    k, precision = 5, 16.0
    likelihood = bf.Student(math.sqrt((k - 2) / (k * precision)), dof=k)
    _, variance = likelihood.moments(np.zeros(1))
    assert variance == pytest.approx(1 / precision)
