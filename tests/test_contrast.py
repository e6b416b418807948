"""Coefficients that jump by up to eight decades: every result is right, or carries its error."""

import numpy as np
import pytest
import ufl
from dense import box
from dolfinx import fem
from hard_models import PATTERNS, HardModel, Medium

import bayes_fem as bf
from bayes_fem.solvers import balance

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


@pytest.mark.parametrize("kind", ["shared", "pde", "prior", "reaction"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern_in_each_place(pattern, kind):
    sensors = 30 * (list(PATTERNS).index(pattern) % 2)
    HardModel(Medium("triangle", 16, pattern, 1e8), kind, sensors=sensors).check()


@pytest.mark.parallel
@pytest.mark.parametrize(("kind", "sensors"), [("shared", 0), ("pde", 30)])
def test_a_long_conductor_whose_rounded_matrix_would_leak(kind, sensors):
    HardModel(Medium("interval", 800, "core", 1e8), kind, sensors=sensors).check()


@pytest.mark.parametrize(("alpha", "power"), [(4, 1), (3.3, 0.7)])
@pytest.mark.parametrize("sensors", [0, 30])
def test_the_evidence_of_a_smooth_prior(alpha, power, sensors):
    medium = Medium("triangle", 12, "core", 1e8)
    HardModel(medium, "shared", 1e6, sensors, power, alpha).check()


def layered_rod(cells, contrast):
    """With the exact solution of −(k z′)′ = 1, which linear elements give at their nodes."""
    space = bf.Space(box("interval", cells, warp=lambda x: x))
    k = fem.Function(fem.functionspace(space.mesh, ("DG", 0)))
    k.interpolate(lambda x: np.where(abs(x[0] - 0.5) < 0.3, contrast, 1.0))
    return space, k, 0.08 + 0.045 / contrast


@pytest.mark.parallel
@pytest.mark.parametrize("method", ["direct", "iterative"])
def test_a_layered_rod_against_its_closed_form(method):
    space, k, middle = layered_rod(10_000, 1e8)
    prior = bf.Gaussian(space.laplacian() ** -1)
    for A in (space.laplacian(diffusivity=k), space.advection_diffusion(diffusivity=k)):
        state = bf.InverseProblem(A=A, prior=prior, method=method).forward(1.0)
        assert bf.evaluate(state, [0.5]) == pytest.approx([middle], rel=1e-7)


def test_a_contrast_past_double_precision_raises():
    space, k, _ = layered_rod(10_000, 1e15)
    with pytest.raises(bf.BayesFemError):
        A, prior = space.laplacian(diffusivity=k), bf.Gaussian(space.laplacian() ** -1)
        bf.InverseProblem(A=A, prior=prior, method="direct").forward(1.0)


def test_a_conductor_without_a_wall_is_still_singular():
    space, k, _ = layered_rod(1000, 1e8)
    for build in (space.laplacian, space.advection_diffusion):
        with pytest.raises(bf.InputError, match="singular"):
            build(diffusivity=k, walls=bf.Neumann())


@pytest.mark.parametrize("slip", [1e-4, 1e-2, 1e2, 1e3, 1e4, 1e6])
def test_factors_that_have_lost_accuracy_are_noticed(slip, monkeypatch):
    """Badly scaled fields stand in for whatever else could spoil a factorisation."""
    right = balance.crossover
    monkeypatch.setattr(balance, "crossover", lambda *given: [slip * x for x in right(*given)])
    model = HardModel(Medium("triangle", 12, "inclusions", 1e6))
    try:
        model.check(method="direct")
    except bf.ConvergenceError:
        assert not 1e-2 <= slip <= 1e3


@pytest.mark.parametrize("seed", [2, 3])
@pytest.mark.parametrize("smoothness", [1, 3])
def test_sensors_whose_precisions_differ_by_ten_decades(smoothness, seed):
    space = bf.Space(box("triangle", 24, warp=lambda x: x))
    points = np.random.default_rng(seed).uniform(0.05, 0.95, (40, 2))
    problem = bf.InverseProblem(prior=bf.matern(space, range=0.5, smoothness=smoothness))
    sensors = bf.Sensors(space, points, points[:, 0], np.geomspace(1e-6, 0.1, 40))
    nodes = space.V.tabulate_dof_coordinates()
    # These few points get a solve each, which shares nothing with the selected inverse.
    solved = [problem.condition(sensors).at(some).sd for some in np.array_split(nodes, 7)]
    assert problem.condition(sensors).std().value.x.array == pytest.approx(np.hstack(solved), 1e-4)


@pytest.mark.parametrize("sensors", [0, 30])
def test_a_fractional_prior_beside_a_conductive_wall(sensors):
    HardModel(Medium("triangle", 12, "holes", 1e8), "shared", 1e6, sensors, 0.7, 1.6).check()


def test_a_fractional_prior_at_a_noise_far_below_it_against_a_closed_form():
    """With insulated walls the constant is an eigenfunction, whatever the diffusivity."""
    space, k, _ = layered_rod(400, 1e8)
    A0 = space.laplacian(diffusivity=k, walls=bf.Neumann(), reaction=1.0)
    posterior = bf.InverseProblem(A=A0, prior=bf.Gaussian(A0**-1.5)).condition(1.0, n=1e16)
    assert space.norm(posterior.mean - 1) < 1e-6
    assert posterior.functional(ufl.TestFunction(space.V) * ufl.dx).sd == pytest.approx(
        1e-8, 1e-4, 0
    )
