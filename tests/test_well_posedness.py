"""The constants, the growth of B⁻¹ and the Galerkin checks, against dense matrices."""

import numpy as np
import pytest
from dense import Dense, box
from models import Model, data_field, q_field
from mpi4py import MPI
from scipy import linalg

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.meshing import mesh_outline
from bayes_fem.spectral import SineSpace, TruncatedPosterior
from bayes_fem.studies import constants_study, galerkin_study, growth_study, well_posedness_study
from bayes_fem.studies.constants import constants_of
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.inverse_growth import growth_on_modes
from bayes_fem.studies.modal import ModalModel
from bayes_fem.studies.weak_form import WeakForm


def level_of(problem, n=1e8):
    return Level.of(problem, data_field, n, tau=1.0)


def example_2(space, r):
    A0 = space.laplacian()
    noise = bf.Gaussian((A0**0.25 + r) ** -2)
    return bf.InverseProblem(A=A0 + q_field, prior=bf.Gaussian(A0**-2), noise=noise, rtol=1e-10)


def on_all_modes(level):
    return constants_of(ModalModel.of(level.problem, level.problem.space.size), level.posterior)


def assert_agrees(norm, exact):
    assert norm == pytest.approx(exact, 1e-6)


def test_constants_match_dense_matrices():
    dense = Dense("triangle", 7)
    model = Model(dense, lam=1e-8, noise_power=0.25, r=lambda x: 1 + 3 * x[0])
    level = level_of(model.problem(rtol=1e-10))
    found = on_all_modes(level)
    power, forward, whiten = dense.operator, model.forward, model.observe
    spectrum = linalg.eigvalsh(power(-1) @ model.B @ power(-1))
    assert found.coercivity == pytest.approx(spectrum[0], 1e-6)
    assert found.coercivity >= model.lam
    assert found.continuity == pytest.approx(spectrum[-1], 1e-6)
    rhs = forward @ whiten @ model.y
    ratio = np.linalg.norm(power(1) @ model.mean) / np.linalg.norm(power(-1) @ rhs)
    assert WeakForm(level).stability == pytest.approx(model.lam * ratio, 1e-6)

    # Here α = 2, so the norm of X^t is that of A0^t u; and s0 = 1/2, β = 1/4, ℓ = 1/2.
    expected = {
        "(3) upper": whiten @ forward @ power(0.75),
        "(3) lower": power(-0.75) @ linalg.inv(whiten @ forward),
        "(4) ρ = -1": power(-1) @ linalg.inv(whiten) @ power(1.25),
        "(4) ρ = -0.25": power(-0.25) @ linalg.inv(whiten) @ power(0.5),
        "(5) s = 0.5": power(-0.5) @ whiten @ power(0.25),
        "(5) s = 1": power(-1) @ whiten @ power(0.75),
        "(6) s = 0.5": power(0.5) @ whiten @ forward @ power(0.25),
        "(6) s = 1": power(1) @ whiten @ forward @ power(-0.25),
        "(7) η = -0.75": power(0.75) @ forward @ whiten @ whiten @ power(-0.25),
        "(7) η = -0.25": power(0.25) @ forward @ whiten @ whiten @ power(0.25),
        "(7) η = 1": power(-1) @ forward @ whiten @ whiten @ power(1.5),
    }
    assert list(found.assumptions) == list(expected)
    for name, matrix in expected.items():
        assert_agrees(found.assumptions[name], np.linalg.norm(matrix, 2))

    # Theorem 5.1 with s = 3/4: the data lie in X^(−1/2), and the mean in X^0.
    to_mean = linalg.solve(model.B, forward @ whiten @ whiten @ power(0.5))
    assert_agrees(found.lipschitz["mean"], np.linalg.norm(to_mean, 2))
    steepest = linalg.eigvalsh(to_mean.T @ model.B @ to_mean)[-1]
    assert_agrees(found.lipschitz["hellinger"], np.sqrt(steepest / model.lam / 8))


def test_hellinger_distances_obey_the_lipschitz_constant():
    space = SineSpace(32)
    problem = example_2(space, 1.0)
    level = level_of(problem)
    constant, y = on_all_modes(level).lipschitz["hellinger"], space.vector(data_field, "")
    # In 1D, s = 5/8 and the data lie in X^(−3/8).
    changes = 1e-8 * np.eye(32)[:10] * space.eigenvalues**0.375
    others = (problem.condition(space.function(y + change), n=1e8) for change in changes)
    steepest = max(level.posterior.hellinger(other) for other in others) / 1e-8
    assert 0.9 * constant < steepest < 1.001 * constant


def test_a_constant_that_grows_is_named_and_only_then():
    def levels(r):
        return [level_of(example_2(SineSpace(modes), r)) for modes in (16, 32, 64)]

    with pytest.warns(bf.ModelWarning, match=r"\(7\) η = 1 grows"):
        sloping = constants_study(levels(lambda x: 1 + 3 * x[0]))
    assert list(sloping.growing) == ["(7) η = 1"]
    assert not constants_study(levels(lambda x: 2 + np.cos(np.pi * x[0]))).growing


@pytest.mark.parallel
def test_sensors_have_a_coercive_form_but_no_assumptions():
    model = Model(Dense("interval", 12), lam=1e-5, sensors=4)
    posterior = model.posterior(rtol=1e-10)
    found = on_all_modes(Level(model.problem(), None, posterior))
    assert found.coercivity == pytest.approx(model.lam, 1e-6)
    root = model.prior_root
    assert found.continuity == pytest.approx(linalg.eigvalsh(root @ model.B @ root)[-1])
    assert not found.assumptions
    assert not found.lipschitz


def test_norms_of_the_inverse_grow_as_proved():
    model = Model(Dense("interval", 128))
    study = growth_study(model.problem())
    for name, case in study.cases.items():
        assert case.fitted.value == pytest.approx(case.bound, abs=0.03), name
        assert case.share_of_bound <= 1 + 1e-9, name
    # In high modes B is λC0⁻¹, so this bound is reached.
    assert study.cases["X^-1 to X^1"].share_of_bound == pytest.approx(1, 1e-4)
    study = growth_on_modes(ModalModel.of(model.problem(), 127))
    inverse = linalg.inv(model.H + study.lams[1] * model.dense.operator(2))
    assert_agrees(study.cases["X^0 to X^0"].norms[1], np.linalg.norm(inverse, 2))
    rough = inverse @ model.dense.operator(1)
    assert_agrees(study.cases["X^-1 to X^0"].norms[1], np.linalg.norm(rough, 2))


@pytest.mark.parametrize("seed", range(6))
def test_no_norm_of_the_inverse_passes_its_bound_whatever_its_slope(seed):
    random = np.random.default_rng(seed)
    q, r, scale = 10 ** random.uniform([0, 0, -3], [5, 2, 3])
    A0 = SineSpace([[60], [12, 12]][seed % 2]).laplacian()
    problem = bf.InverseProblem(
        A=A0 ** random.uniform(0.9, 1.5) + (lambda x: q * (x[0] > 0.3)),
        prior=bf.Gaussian(scale * A0 ** -random.uniform(1.8, 3)),
        noise=bf.Gaussian((A0**0.2 + (lambda x: r * x[0])) ** -2),
    )
    for name, case in growth_study(problem).cases.items():
        assert 0 < case.share_of_bound <= 1 + 1e-6, name


@pytest.mark.parallel
def test_the_modes_of_a_mesh_give_the_constants_of_the_continuum():
    def constants(space):
        return well_posedness_study([level_of(example_2(space, lambda x: 2 + x[0]))]).constants

    mesh = mesh_outline(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), 0.035, MPI.COMM_WORLD).mesh
    found, exact = constants(bf.Space(mesh)), constants(SineSpace([24, 24]))
    for name, value in exact.levels[-1].assumptions.items():
        share = 0.15 if name == "(7) η = 1" else 0.03
        assert found.levels[-1].assumptions[name] == pytest.approx(value, share), name
    assert found.levels[-1].lipschitz == pytest.approx(exact.levels[-1].lipschitz, 0.02)


def statuses(study):
    return {each.name: each.status for each in study.checks if each.status != "holds"}


def test_a_failure_that_nothing_rests_on_leaves_the_problem_well_posed():
    study = well_posedness_study([level_of(example_2(SineSpace(64), lambda x: 1 + 3 * x[0]))])
    assert statuses(study) == {"The adjoint map takes rough data (Assumption 7)": "fails"}
    assert str(study).startswith("Is the problem well posed? Yes.")


def test_a_rough_field_and_a_model_without_a_rate_are_undecided():
    A0 = SineSpace(128).laplacian()
    rough = bf.InverseProblem(A=A0 + (lambda x: 1e3 * (x[0] > 0.3)), prior=bf.Gaussian(A0**-5))
    study = well_posedness_study([level_of(rough)])
    assert study.status == "undecided"
    assert "Assumption 3.1 (6)" in study.answer

    direct = bf.InverseProblem(prior=bf.Gaussian(bf.Space(box_mesh([8, 8])).laplacian() ** -2))
    with pytest.warns(bf.ModelWarning, match="no rate"):
        study = well_posedness_study([level_of(direct, n=1e4)])
    assert statuses(study) == {"The posterior depends continuously on the data": "undecided"}


def test_noise_that_is_too_smooth_is_not_well_posed():
    A0 = SineSpace(64).laplacian()
    problem = bf.InverseProblem(prior=bf.Gaussian(A0**-1), noise=bf.Gaussian(A0**-2))
    with pytest.warns(bf.ModelWarning, match="no rate"):
        study = well_posedness_study([level_of(problem, n=1.0)])
    assert study.status == "fails"
    first, _, last = study.constants.levels
    assert last.continuity > 10 * first.continuity


def test_galerkin_solution_in_the_sine_basis_is_the_truncated_mean():
    space = SineSpace([12, 12])
    level = level_of(example_2(space, lambda x: 1 + x[1]))
    for step in galerkin_study(level):
        gap = (
            level.mean
            - TruncatedPosterior(level.posterior, step.dimension).mean.coefficients.ravel()
        )
        beyond = np.argsort(space.eigenvalues, kind="stable")[step.dimension :]
        assert step.orthogonality < 1e-8
        assert step.error == pytest.approx(np.linalg.norm(space.eigenvalues * gap))
        assert step.best_error == pytest.approx(
            np.linalg.norm((space.eigenvalues * level.mean)[beyond])
        )
        assert step.best_error < step.error < step.bound


def test_galerkin_orthogonality_for_coarser_meshes_under_one_form():
    def hat(cells, node):
        return interior.vector(lambda x: np.maximum(1 - np.abs(cells * x[0] - node), 0), "a hat")

    fine = bf.Space(box("interval", 32, warp=lambda x: x))
    interior = fine.laplacian().space
    hats = [np.array([hat(cells, node) for node in range(1, cells)]) for cells in (4, 8, 16)]
    level = level_of(example_2(fine, lambda x: 1 + x[0]))
    for step in galerkin_study(level, hats):
        assert step.orthogonality < 1e-7
        assert step.best_error < step.error < step.bound


def test_galerkin_check_notices_a_wrong_mean():
    problem = example_2(SineSpace(16), 1.0)
    other = problem.condition(lambda x: 1.01 * data_field(x), n=1e8)
    assert galerkin_study(Level(problem, data_field, other))[-1].orthogonality > 0.009
