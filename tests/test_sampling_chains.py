"""The sampler alone, on densities that are written in NumPy."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from mpi4py import MPI
from scipy.signal import lfilter
from scipy.special import gamma

from bayes_fem.errors import ConvergenceError
from bayes_fem.sampling.chains import Chains
from bayes_fem.sampling.draws import Weights
from bayes_fem.sampling.groups import groups_of
from bayes_fem.sampling.reference import Reference
from bayes_fem.sampling.run import Goal, Run
from bayes_fem.sampling.table import Table
from bayes_fem.sampling.target import Point


class Formula:
    """The target whose negative log density and its gradient a function gives."""

    comm, solves, usual_sizes = MPI.COMM_SELF, 0, None

    def __init__(self, size, function):
        self.size, self.function = size, function

    def apply_mass(self, vectors):
        return vectors

    def white_noise(self, seed, purpose, draws):
        return np.array(
            [np.random.default_rng([seed, purpose, k]).normal(size=self.size) for k in draws]
        )

    def at(self, x):
        self.solves += 2
        value, gradient = self.function(x)
        return Point(x, value - x @ x / 2, gradient - x)

    def sizes(self, position):
        return None

    def record(self, point):
        return np.append(point.position, 0.0)


def sample(target, mode, **tuned):
    """The draws and diagnostics, from the prior as the reference. `tuned` replaces the warm-up."""
    found = []

    def keep(table, weights):
        found[:] = [weights.of(table.columns(range(target.size)))]
        return []

    with groups_of(MPI.COMM_SELF, None) as groups:
        reference = Reference(np.array(mode, float), np.zeros((0, target.size)), np.zeros(0))
        chains = Chains.started(target, reference, groups, 4, 0)
        vars(chains).update(tuned)
        run = Run(target, groups, chains, Table(target.size + 1, 1e6), keep, None)
        diagnostics = run.until(Goal(200), 0.0, 1e8)
    return found[0], diagnostics, chains


@pytest.mark.parametrize("seed", range(3))
def test_the_fit_finds_directions_and_scales_that_the_reference_lacks(seed):
    generator, scales = np.random.default_rng(seed), np.array([1e-3, 0.03, 0.3])
    basis = np.linalg.qr(generator.normal(size=(200, 3))).Q.T
    true = Reference(generator.normal(size=3) @ basis, basis, scales)
    target, reference = Formula(200, None), Reference(np.zeros(200), basis[:0], scales[:0])
    for _ in range(4):
        x = true.centre + true.stretched(target, generator.normal(size=(30, 4, 200)))
        gradients = true.stretched(target, x - true.centre, -2) - x
        reference, width = reference.fitted(target, x, gradients, 1e8)
    assert np.sort(reference.scales)[:3] == pytest.approx(scales, rel=0.05)
    assert np.linalg.norm(true.whitened(target, reference.centre)) < 0.1 and width < 1.05


def test_a_mode_without_probability_is_left_even_if_the_search_ended_there():
    def two_wells(x):
        values = ((x[0] - 1) / 0.1) ** 2 / 2 + 40, ((x[0] + 1) / 0.2) ** 2 / 2
        return min(values), (x - 1) / 0.1**2 if values[0] < values[1] else (x + 1) / 0.2**2

    draws, _, _ = sample(Formula(1, two_wells), [1.0])
    assert abs(draws.mean + 1) < 4 * draws.error and abs(draws.sd - 0.2) < 4 * draws.sd_error
    # A chain that falls into it later is moved as well.
    start = np.array([[1.0], [-1], [-1], [-1]])
    potentials = np.array([40.0, 0, 0, 0]) - 0.5
    stray = {"positions": start, "potentials": potentials, "gradients": -start}
    draws, run, _ = sample(Formula(1, two_wells), [1.0], steps=np.full(4, 0.05), **stray)
    assert run.restarts == 1 and draws.values.max() < 0.5


def test_draws_among_divergences_are_dropped_for_smaller_steps():
    target = Formula(1, lambda x: (x[0] ** 8, 8 * x**7))
    start = {
        "positions": np.zeros((4, 1)),
        "potentials": np.zeros(4),
        "gradients": np.zeros((4, 1)),
    }
    draws, run, chains = sample(target, [0.0], window=0, steps=np.full(4, 0.6), **start)
    assert chains.reductions > 0 and run.divergences <= 0.02 * run.draws
    assert abs(draws.sd - np.sqrt(gamma(3 / 8) / gamma(1 / 8))) < 4 * draws.sd_error


def test_divergences_that_small_steps_do_not_cure_are_refused():
    cliff = Formula(1, lambda x: (x @ x / 2 + 1e4 * (x[0] > 1), x))
    start = {
        "positions": np.zeros((4, 1)),
        "potentials": np.zeros(4),
        "gradients": np.zeros((4, 1)),
    }
    with pytest.raises(ConvergenceError, match="diverged"):
        sample(cliff, [0.0], window=0, steps=np.full(4, 2.0), **start)


@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_errors_allow_for_weights_and_correlation_in_any_unit(unit):
    """Each of 300 numbers has autoregressive draws of N(0, 1), which weights turn into N(½, 1)."""
    noise = np.random.default_rng(0).normal(size=(500, 4, 301))
    for now, before in zip(noise[1:], noise, strict=False):
        now[:] = 0.8 * before + 0.6 * now
    weights = Weights(noise[..., 0].T / 2)
    first, others = (weights.of(unit * noise.reshape(2000, -1)[:, k]) for k in (0, slice(1, None)))
    assert abs(first.mean - unit / 2) < 3 * first.error
    assert abs(first.median - unit / 2) < 3 * first.quantile_error(0.5)
    for value, error in (
        (others.mean, others.error),
        (others.sd - unit, others.sd_error),
        (others.quantile(0.1586553) + unit, others.quantile_error(0.1586553)),
    ):
        assert np.sqrt(np.mean((value / error) ** 2)) == pytest.approx(1, abs=0.2)


def test_the_tail_index_tells_a_power_law_from_a_gaussian():
    generator = np.random.default_rng(0)
    rows = np.c_[generator.normal(size=40_000), -generator.pareto(2, 40_000), np.ones(40_000)]
    found = Weights(np.zeros((4, 10_000))).of(rows).tail_index
    assert found[0] < 0.1 and found[1:] == pytest.approx([0.5, 0], abs=0.15)


@pytest.mark.parametrize("memory, offset", [(0.0, 0.0), (0.9, 0.0), (-0.4, 0.0), (0.5, 1.0)])
def test_errors_agree_with_those_of_arviz(memory, offset):
    noise = np.random.default_rng(0).normal(size=(601, 4, 20))
    values = lfilter([1], [1, -memory], noise, axis=0) + offset * np.arange(4)[:, None]
    draws = Weights(np.zeros((4, 601))).of(values.reshape(-1, 20))
    assert draws.error == pytest.approx(array_stats.mcse(values.T), rel=0.05)


@pytest.mark.parametrize("fault", ["none", "slow", "shifted", "wide"])
def test_the_worst_of_many_numbers_is_among_the_least_mixed(fault):
    values = np.random.default_rng(0).normal(size=(200, 4, 300))
    values[..., :40] = 7.0
    if fault == "slow":
        values[..., 99] = lfilter([1], [1, -0.6], values[..., 99], axis=0)
    values[:, 0, 99] = values[:, 0, 99] * (1 + (fault == "wide")) + (fault == "shifted")
    draws = Weights(np.zeros((4, 200))).of(1e-20 * values.reshape(800, -1))
    few = draws.least_mixed()
    assert len(few.mean) < 80 and few.r_hat.max() == draws.r_hat.max()
    assert few.effective_draws.min() == draws.effective_draws.min()
