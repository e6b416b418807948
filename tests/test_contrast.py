"""Coefficients that jump by up to eight decades: every result is right, or carries its error."""

import numpy as np
import pytest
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
