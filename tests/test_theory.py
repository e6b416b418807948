"""The theory against the paper's printed formulas, and against sums over the modes."""

import numpy as np
import pytest

from bayes_fem import InputError
from bayes_fem.theory import (
    DiagonalRate,
    Exponents,
    GeneralRate,
    OutsideTheory,
    Poster,
    assumptions,
    inverse_growth,
    lipschitz_indices,
    trace_growth,
)

FIGURE_1 = Exponents(s0=0.5, ell=0.5, beta=0.5)


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("gamma", [1, 1.5, 2.9, 7])
@pytest.mark.parametrize(("noise_power", "cap", "base"), [(0, 3, 4), (0.25, 2.75, 3)])
def test_theorems_8_2_and_8_4(d, gamma, noise_power, cap, base):
    rate = GeneralRate.for_truth(Exponents.of_powers(d, 2, 1, noise_power), gamma)
    g = min(gamma, cap)
    assert rate.saturation == cap
    assert rate.tau(1e9) == pytest.approx(1e9 ** -((4 * g - 4 + d) / (8 * g + 2 * base + 2 * d)))
    assert rate.radius(1e9) == pytest.approx(1e9 ** -(2 * g / (base + d + 4 * g)))
    assert rate.lam(1e9) == pytest.approx(1 / (1e9 * rate.tau(1e9) ** 2))
    for t in (2 - cap, 0.3, 1):
        assert rate.mean_error_exponent(t) == pytest.approx(4 * (g - t) / (base + d + 4 * g))


def test_theorem_2_3_when_the_noise_is_smoother_than_the_forward_map():
    exponents, gamma, epsilon = Exponents(s0=0.2, ell=0.1, beta=0.5), 1.4, 0.01
    expected = (0.7 + gamma - 1) / (2 * (0.7 + gamma - 1 + 0.2 + epsilon))
    assert GeneralRate.for_truth(exponents, gamma, epsilon).exponent == pytest.approx(expected)


def test_theorem_7_2_for_a_choice_that_is_not_the_best():
    rate = GeneralRate(FIGURE_1, theta1=0.9, theta2=0.6)
    assert rate.tau_exponent == pytest.approx((1 + 0.9 - 0.6) / (2 * 2.3))
    assert rate.exponent == pytest.approx((2 - 1 / 3 - 0.6) / (2 * 2.3))


def test_figure_1_levels_off():
    assert GeneralRate.for_truth(FIGURE_1, 9).exponent == pytest.approx(5 / 14)
    assert DiagonalRate(FIGURE_1, 9).exponent == pytest.approx(3 / 8)
    assert DiagonalRate(FIGURE_1, 0.4).exponent == pytest.approx(0.4 / 2.8)


@pytest.mark.parametrize(
    ("exponents", "gamma", "fixed_tau", "eta"),
    [
        (FIGURE_1, 0.6, False, 0),
        (FIGURE_1, 5.0, False, 0),
        (FIGURE_1, 2.0, False, -0.4),
        (FIGURE_1, 1.5, False, 0.5),
        (FIGURE_1, 0.3, True, 0),
        (FIGURE_1, 2.0, True, 0),
        (Exponents(s0=0.15, ell=0, beta=0.5), 0.7, False, 0),
    ],
)
def test_diagonal_rates_match_sums_over_the_modes(exponents, gamma, fixed_tau, eta):
    rate, delta = DiagonalRate(exponents, gamma, fixed_tau), exponents.delta
    k = np.arange(1.0, 300_000)
    c = k ** (-1 / exponents.s0)
    h = c ** (delta - 1)
    n = (c[[100, 400]] ** delta)[:, None] ** (-1 / rate.lam_exponent)
    b = h + rate.lam(n) / c
    worst_bias = ((rate.lam(n) / (c * b)) ** 2 * c ** (gamma - eta)).max(axis=1)
    error = np.maximum(worst_bias, (h / (n * b**2) * c**-eta).sum(axis=1))
    slope = -np.log(error[1] / error[0]) / np.log(n[1, 0] / n[0, 0])
    assert slope == pytest.approx(rate.mean_error_exponent(eta), abs=0.01)


def test_borderline_diagonal_case_has_a_logarithm():
    assert DiagonalRate(Exponents(s0=0.3, ell=0, beta=0.3), 1).has_log_factor
    assert not DiagonalRate(FIGURE_1, 1).has_log_factor


@pytest.mark.parametrize("gamma", [0.1, 0.25, 1.5, 2.5, 4])
def test_poster_dictionary(gamma):
    poster, g = Poster(alpha=0.25, ell=0.5, beta=0.5), min(gamma, 2.5)
    assert poster.delta == pytest.approx(5 / 8)
    assert poster.rate(gamma).mean_error_exponent(0) == pytest.approx(g / (1 + g))
    assert poster.rate(gamma).tau(1e6) == pytest.approx(1e6 ** ((0.25 - g) / (2 + 2 * g)))
    assert vars(Poster.of(poster.exponents)) == pytest.approx(vars(poster))


def test_exponents_of_propositions_6_1_and_6_2():
    exponents, theta = Exponents.of_powers(2, 2, 1, 0.25), 0.4
    eta, theta0 = -0.75 + theta * 1.75, 0.75 / 1.75
    assert inverse_growth(exponents, eta, -0.75) == pytest.approx(theta / 2)
    assert inverse_growth(exponents, eta, 1) == pytest.approx((theta + 1) / 2)
    assert inverse_growth(exponents, eta, 0) == pytest.approx((theta + theta0) / 2)
    assert trace_growth(exponents) == pytest.approx((0.75 + 0.5) / 1.75)


@pytest.mark.parametrize(
    ("ask", "reason"),
    [
        (lambda: GeneralRate.for_truth(FIGURE_1, 0.9), "γ ≥ 1"),
        (lambda: GeneralRate.for_truth(Exponents.of_powers(3, 2, 0.5), 2), "not above 2·s0"),
        (lambda: GeneralRate.for_truth(Exponents.of_powers(2, 1), 2), "finite trace"),
        (lambda: GeneralRate.for_truth(FIGURE_1, 2).mean_error_exponent(1.1), "to 1"),
        (lambda: GeneralRate.for_truth(FIGURE_1, 2).mean_error_exponent(-0.6), "from β − 2ℓ"),
        (lambda: GeneralRate(FIGURE_1, 0.2, 0.5), "θ₁"),
        (lambda: DiagonalRate(FIGURE_1, 0), "γ > 0"),
        (lambda: DiagonalRate(FIGURE_1, 0.5).mean_error_exponent(0.8), "not in X"),
        (lambda: lipschitz_indices(FIGURE_1, 0.6), "Theorem 5.1"),
    ],
)
def test_no_number_outside_a_theorem(ask, reason):
    with pytest.raises(OutsideTheory, match=reason):
        ask()


def test_negative_exponents_are_refused():
    with pytest.raises(InputError, match="not negative"):
        Exponents(s0=0.5, ell=-1, beta=0)


def test_which_assumptions_hold():
    def holds(exponents, *varying):
        return [each.holds for each in assumptions(exponents, 2, *varying)]

    example_2 = Exponents.of_powers(2, 2, 1, 0.25)
    assert holds(example_2) == [True] * 7
    assert holds(example_2, True, False) == [True, True, None, True, True, None, None]
    assert holds(example_2, False, True) == [True, True] + [None] * 5
    counts = [len(each.assumed) for each in assumptions(example_2, 2, True, True)]
    assert counts == [0, 0, 2, 1, 1, 2, 3]
    assert "η = 1, r meets boundary" in assumptions(example_2, 2, True, True)[6].assumed[2]
    assert holds(Exponents.of_powers(3, 2, 0.5))[:2] == [True, False]


def test_theory_needs_no_dolfinx(start_python):
    job = start_python(1, "-c", "import sys, bayes_fem.theory; print('dolfinx' in sys.modules)")
    assert job.communicate()[0].strip() == "False"
