"""The verdict of a refinement study, against closed forms and made-up sequences of errors."""

import math

import numpy as np
import pytest
from test_refinement import boxes, bump, example

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.studies import refinement_study
from bayes_fem.studies.orders import Convergence, Rates
from bayes_fem.studies.verdict import ErrorShare


def continuum_sd(points, n, tau, alpha, q):
    """The posterior sd of Example 1 on the unit box, from its sine series."""
    dimension = points.shape[1]
    k = np.pi * np.arange(1, {1: 4000, 2: 600}[dimension])
    mu = k**2 if dimension == 1 else np.add.outer(k**2, k**2)
    variances = 1 / (n / (mu + q) ** 2 + mu**alpha / tau**2)
    squares = [2 * np.sin(np.outer(x, k)) ** 2 for x in points.T]
    partly = squares[0] @ variances
    return np.sqrt(partly if dimension == 1 else (partly * squares[1]).sum(axis=1))


@pytest.mark.parametrize(
    ("dimension", "counts", "degree", "mass", "alpha", "n"),
    [
        (1, (16, 32, 64, 128), 1, "consistent", 2, 1e8),
        (1, (40, 80, 160, 320), 1, "consistent", 1, 1e5),
        (1, (16, 32, 64, 128), 2, "consistent", 2, 1e13),
        (1, (16, 32, 64, 128), 1, "lumped", 2, 1e8),
        pytest.param(2, (8, 16, 32, 64), 1, "consistent", 2, 1e6, marks=pytest.mark.parallel),
        (2, (6, 12, 24, 48), 1, "consistent", 3, 1e8),
    ],
)
def test_the_error_of_the_sd_against_the_continuum(dimension, counts, degree, mass, alpha, n):
    def model(space):
        A0 = space.laplacian()
        return bf.InverseProblem(A=A0 + 3, prior=bf.Gaussian(A0**-alpha))

    spaces = [bf.Space(box_mesh([count] * dimension), degree, mass) for count in counts]
    study = refinement_study(spaces, model, data=bump, n=n, tau=5, etas=[])
    points = np.random.default_rng(0).random((1000, dimension))
    exact = continuum_sd(points, n, 5, alpha, 3)
    for level in (0, 1):
        found = study.levels[level].posterior.at(points).sd
        share = np.linalg.norm(found - exact) / np.linalg.norm(exact)
        assert study.verdict(level).std.share == pytest.approx(share, 0.2)
    assert study.verdict().sd == pytest.approx(np.sqrt(np.mean(exact**2)), 0.03)


@pytest.mark.parametrize(("counts", "mass"), [((8, 16), "consistent"), ((7, 16), "lumped")])
def test_a_trace_from_shared_probes_is_within_its_error(counts, mass):
    spaces = [bf.Space(box_mesh([count] * 2), mass=mass) for count in counts]
    study = refinement_study(spaces, example(2), data=bump, n=1e7, tau=5, etas=[])
    found, exact = study.trace.values[1], study.levels[1].posterior.trace(rtol=1e-5)
    assert found.value == pytest.approx(exact.value, abs=3 * found.error + 1e-4 * exact.value)
    assert found.error <= 0.02 * found.value


@pytest.mark.parallel
def test_a_level_that_is_added_later_shares_the_noise_and_is_reported():
    *first, last = boxes(1, (32, 64, 128))
    reports = []
    study = refinement_study(
        first,
        example(2),
        truth=bump,
        n=1e6,
        tau=30,
        on_level=reports.append,
        further=lambda so_far: last if len(so_far.levels) == 2 else None,
    )
    assert [each.dofs for each in reports] == [33, 65, 129]
    assert study.l2.order == pytest.approx(2, abs=0.15)
    assert reports[1].changes[0] / reports[2].changes[0] == pytest.approx(4, 0.15)


def judged(error, sizes, tolerance, expected=2.0):
    errors = [error(h) for h in sizes]
    gaps, steps = np.subtract(errors[:-1], errors[-1]), -np.diff(errors)
    found = Convergence.of(sizes, gaps, [0] * len(sizes), Rates(expected, 1.0), steps)
    return ErrorShare.of(0, sizes, found, 1.0, tolerance)


@pytest.mark.parametrize("seed", range(20))
def test_the_bounds_hold_the_true_error_and_the_true_limit(seed):
    random = np.random.default_rng(seed)
    order, knee = random.choice([1, 4 / 3, 2]), 10 ** random.uniform(-4, 2)

    def error(h):
        # It levels off on coarse meshes, as the error of a mesh that resolves nothing does.
        return 1 / (1 + (knee / h) ** order)

    sizes = knee * 2.0 ** (random.uniform(-5, -2) - np.arange(random.integers(3, 6)))
    found, limit = judged(error, sizes, 0.01), knee * 99 ** (-1 / order)
    assert 0.95 * found.least <= error(sizes[0]) <= 1.05 * found.most
    assert 0.85 * found.limit[0] <= limit <= 1.15 * found.limit[1]


def test_nothing_is_extrapolated_from_orders_that_have_not_settled():
    errors = {8: 1.0, 4: 0.7, 2: 0.5, 1: 0.42}
    found = judged(errors.get, list(errors), 0.01)
    assert found.status == "fails"
    assert found.limit == (0, 2)
    growing = judged({4: 3e-3, 2: 2.9e-3, 1: 1e-3}.get, [4, 2, 1], 0.01)
    assert (growing.status, growing.most) == ("undecided", math.inf)
