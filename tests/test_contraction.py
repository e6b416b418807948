"""Contraction studies against the theory, and their parts against dense matrices."""

import numpy as np
import pytest
from dense import Dense
from models import Model
from mpi4py import MPI
from scipy import linalg
from test_refinement import MESHES, boxes, example

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh, read_mesh
from bayes_fem.spectral import SineSpace
from bayes_fem.studies import contraction_study, truth_of_regularity
from bayes_fem.studies.slopes import decay
from bayes_fem.theory import DiagonalRate, Exponents, OutsideTheory


@pytest.mark.parametrize(
    ("number", "dimension", "cells", "gamma", "exponent"),
    [
        (1, 1, 128, 1, 2 / 9),
        (2, 1, 128, 2, 1 / 3),
        (3, 1, 128, 1.5, 1.5 / (2 * (1.8 + 0.5 + 2 / 7))),
        (1, 2, 32, 2, 2 / 7),
        (2, 2, 20, 1.5, 3 / 11),
        (1, 3, 12, 1, 2 / 11),
    ],
)
def test_fitted_exponent_is_the_predicted_one(number, dimension, cells, gamma, exponent):
    study = contraction_study(example(number)(*boxes(dimension, [cells])), gamma, n=4, etas=[])
    assert study.exponent.predicted == pytest.approx(exponent)
    assert study.exponent.fitted.value == pytest.approx(
        exponent, abs=0.03 if dimension == 3 else 0.02
    )


def test_on_a_disc_and_in_other_norms():
    study = contraction_study(example(1)(bf.Space(read_mesh(MESHES / "disc.msh").mesh)), 1.5, n=4)
    assert study.exponent.fitted.value == pytest.approx(0.25, abs=0.02)
    for eta, each in study.mean_errors.items():
        assert each.predicted == pytest.approx((1.5 - eta) / 3)
        assert each.fitted.value == pytest.approx(each.predicted, abs=0.04)
    assert list(study.mean_errors) == [-1, 0, 0.5]


def test_with_other_boundary_conditions_and_a_diffusivity():
    A0 = boxes(1, [256])[0].laplacian(walls=bf.Neumann(), diffusivity=0.01, reaction=0.1)
    problem = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-2))
    study = contraction_study(problem, 2, n=4, etas=[])
    assert study.exponent.fitted.value == pytest.approx(4 / 13, abs=0.02)


def test_past_saturation_the_rate_is_no_worse():
    study = contraction_study(example(1)(*boxes(1, [128])), 5, etas=[])
    assert study.exponent.fitted.value > 6 / 17 - 0.02


def test_a_rougher_truth_than_claimed_is_seen():
    problem = example(1)(*boxes(1, [128]))
    rough = contraction_study(problem, 2, truth=truth_of_regularity(problem, 1), etas=[])
    assert rough.exponent.fitted.value < rough.exponent.predicted - 0.1


def test_a_users_truth_with_known_regularity():
    """The sine coefficients of x(1 − x) fall like k⁻³, which is the edge of γ = 5/4."""
    for space in (*boxes(1, [512]), SineSpace(512)):
        problem = example(1)(space)
        study = contraction_study(problem, 1.25, truth=lambda x: 70 * x[0] * (1 - x[0]), etas=[])
        assert all(point.is_resolved for point in study.points)
        assert study.exponent.fitted.value == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("gamma", "fixed_tau", "exponent"), [(0.5, False, 1 / 7), (2, True, 3 / 16)]
)
def test_diagonal_rates_outside_the_general_theory(gamma, fixed_tau, exponent):
    problem = example(1, q=1.0)(SineSpace(20_000))
    rate = DiagonalRate(Exponents.of(problem), gamma, fixed_tau)
    study = contraction_study(problem, gamma, rate=rate, etas=[])
    assert study.exponent.fitted.value == pytest.approx(exponent, abs=0.003)


@pytest.mark.parallel
def test_parts_match_dense_matrices():
    model = Model(Dense("interval", 24))
    study = contraction_study(model.problem(), 1.5, n=3, etas=[0.5])
    truth, root = model.dense.of(study.truth), model.dense.operator(0.5)
    for point in study.points:
        penalty = model.dense.operator(2) / (point.n * point.tau**2)
        inverse = linalg.inv(model.H + penalty)
        bias, noise = inverse @ penalty @ truth, inverse @ model.H @ inverse / point.n
        assert point.tau == pytest.approx(point.n ** (-3 / 22))
        assert point.bias_squared == pytest.approx(bias @ bias, 1e-3)
        assert point.noise_variance.value == pytest.approx(np.trace(noise), 1e-3)
        assert point.spread.value == pytest.approx(np.trace(inverse) / point.n, 1e-3)
        expected = np.sum((root @ bias) ** 2) + np.trace(root @ noise @ root)
        sd = np.sqrt(2 / 4) * np.linalg.norm(root @ noise @ root)
        assert point.mean_errors[0.5].value == pytest.approx(expected, abs=3 * sd)


@pytest.mark.parallel
def test_built_in_truth_has_its_regularity_on_any_ranks():
    dense = Dense("quadrilateral", 12, warp=lambda x: x)
    shared, alone = (
        truth_of_regularity(example(1)(space), 1.5) for space in (dense.space, bf.Space(dense.mesh))
    )
    assert dense.of(shared) == pytest.approx(dense.of(alone), rel=1e-4, abs=1e-10)
    squares = (dense.of(shared) * dense.eigenvalues**2) ** 2
    # The first eleven modes are whole eigenspaces; the mean of the 110 others scatters by 0.14.
    assert squares[:11].mean() == pytest.approx(1, abs=0.1)
    assert squares[11:].mean() == pytest.approx(1, abs=0.3)


def test_unresolved_points_are_marked_and_left_out():
    """32 cells hold a crossover of 16, which is reached at n = (16π)¹¹ = 5e18."""
    problem, levels = example(1)(*boxes(1, [32])), np.geomspace(1e10, 1e28, 10)
    with pytest.warns(bf.ModelWarning, match="too coarse for 5 of the 10"):
        study = contraction_study(problem, 1.5, n=levels, etas=[])
    assert [point.is_resolved for point in study.points] == [True] * 5 + [False] * 5
    assert study.exponent == contraction_study(problem, 1.5, n=levels[:5], etas=[]).exponent


def test_no_fit_on_a_mesh_that_resolves_nothing():
    with pytest.warns(bf.ModelWarning, match="no fit"):
        study = contraction_study(example(1)(bf.Space(box_mesh([3, 3], comm=MPI.COMM_SELF))), 1)
    assert study.exponent.fitted is None


def test_uncertainty_of_a_slope_shows_a_bend():
    x = np.geomspace(1, 1e4, 8)
    straight, bent = decay(x, 3 * x**-0.4), decay(x, x**-0.4 + x**-0.8)
    assert (straight.value, straight.error) == pytest.approx((0.4, 0), abs=1e-12)
    assert 0.03 < bent.value - 0.4 < bent.error


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ({"gamma": 0.5}, OutsideTheory, "γ ≥ 1"),
        ({"gamma": float("nan")}, bf.InputError, "gamma must"),
        ({"gamma": 1, "n": [1e8, 1e9]}, bf.InputError, "3 or more"),
        ({"gamma": 1, "truth": 0.0}, bf.InputError, "zero"),
    ],
)
def test_bad_input_is_named(inputs, error, cause):
    with pytest.raises(error, match=cause):
        contraction_study(example(1)(SineSpace(32)), **inputs)
