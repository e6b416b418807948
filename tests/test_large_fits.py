"""Fits in which each value of the evidence costs a factorisation, or a pass over many readings."""

import numpy as np
import pytest
from dense import box
from scipy import sparse
from scipy.linalg import cho_solve_banded, cholesky_banded
from scipy.optimize import brentq, minimize
from scipy.spatial.distance import cdist

import bayes_fem as bf
from bayes_fem.io.meshes import box_mesh
from bayes_fem.learning.local_model import LocalModel, surrounding
from bayes_fem.model.matern_correlation import matern_correlation

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


@pytest.mark.parametrize("counts", [(5, 400), (30, 1e5, 2000)])
def test_the_local_model_finds_the_maximum_and_curvature_of_a_skewed_likelihood(counts):
    """Each row of `mixing` gives the logarithm of a variance, which so many data have at 1."""
    size = len(counts)
    mixing, limits = np.eye(size) + 0.4 * np.eye(size, k=-1), np.tile([-4.0, 4.0], (size, 1))

    def likelihood(place):
        return -(mixing @ place + np.exp(-mixing @ place)) @ counts / 2

    start = np.linspace(0.9, -0.5, size)
    places = [start, *surrounding(start[None], start, limits, np.full(size, 0.25))]
    for _ in range(30):
        model = LocalModel(np.array(places), np.array([[likelihood(x)] for x in places]), limits)
        if (place := model.next_place()) is None:
            break
        places.append(place)
    assert place is None
    deviations = np.linalg.inv(mixing.T * counts @ mixing / 2).diagonal() ** 0.5
    assert (np.abs(model.centre) < 0.1 * deviations).all()
    assert np.linalg.inv(model.curvature).diagonal() ** 0.5 == pytest.approx(deviations, rel=0.05)


def markov_log_likelihood(times, values, length, sd, noise):
    """For ν = ½ on a line, where the precision matrix of the field is tridiagonal."""
    near = np.exp(-2 * np.diff(times) / length)
    roots = 1 / (sd * np.sqrt(np.append(1, 1 - near**2)))
    whitening = sparse.diags_array([roots, -near * roots[1:]], offsets=[0, -1])
    # The whitened readings have a tridiagonal covariance, even without any noise.
    among = noise**2 * (whitening @ whitening.T)
    factor = cholesky_banded([np.append(0, among.diagonal(1)), 1 + among.diagonal()])
    whitened = whitening @ values
    square = whitened @ cho_solve_banded((factor, False), whitened)
    return np.log(roots / factor[1]).sum() - square / 2


@pytest.mark.parallel
@pytest.mark.parametrize(("noise", "smoothing"), [(0.3, 0), (0.03, 0), (0, 0.03)])
def test_a_fit_to_many_readings_has_the_exact_maximum_and_profile_of_the_noise(noise, smoothing):
    rng, count = np.random.default_rng(2), 6500
    times = (np.arange(count) + rng.uniform(0, 0.5, count)) / count
    near, field = np.exp(-2 * np.diff(times) / 0.01), rng.normal(size=count)
    for index, each in enumerate(near):
        field[index + 1] = each * field[index] + (1 - each**2) ** 0.5 * field[index + 1]
    values = field + smoothing * np.roll(field, 1) + rng.normal(0, noise, count)
    space = bf.MeshFreeSpace(bf.Space(box_mesh([10])), times[:, None])
    fit = bf.fit_matern(space, bf.Sensors(space, times[:, None], values), smoothness=0.5)

    def profile(level):
        def loss(logs):
            return -markov_log_likelihood(times, values, *np.exp(logs), level)

        return minimize(loss, np.log([0.01, 1]), method="L-BFGS-B", options={"eps": 1e-6})

    level, (low, high) = fit.values["noise_sd"], fit.intervals["noise_sd"]
    best = profile(level)
    assert [fit.values["range"], fit.values["sd"]] == pytest.approx(np.exp(best.x), rel=0.01)
    assert best.fun < 0.01 + min(profile(level + step * (high - level)).fun for step in (-0.1, 0.1))
    end = brentq(lambda x: profile(x).fun - best.fun - 1.92, level, 2 * high, rtol=1e-3)
    assert high - level == pytest.approx(end - level, rel=0.1)
    assert (low == 0) == (profile(0).fun - best.fun < 1.92)
    assert fit.at_boundary == ("noise_sd",) * (smoothing > 0)
    assert fit.evaluations < 20


@pytest.mark.parallel
def test_sparse_factors_give_the_fit_of_the_decomposed_readings_in_few_evaluations():
    space, rng = bf.Space(box_mesh([14, 14])), np.random.default_rng(0)
    A, points = space.laplacian(), rng.uniform(size=(180, 2))
    problem = bf.InverseProblem(A=A, prior=bf.matern(space, range=0.4, sd=50))
    truth = problem.sample_prior(1, seed=1)[0]
    values = problem.simulate(truth, sensors=bf.Sensors(space, points, sd=0.003), seed=0).values
    dense, factored = (
        bf.fit_matern(space, bf.Sensors(space, points, values), A=A, solver=solver)
        for solver in ("low-rank", "block-factors")
    )
    assert factored.values == pytest.approx(dense.values, rel=0.01)
    for name, interval in dense.intervals.items():
        assert factored.intervals[name] == pytest.approx(interval, rel=0.03)
    assert factored.evaluations < 14


@pytest.mark.parametrize(("count", "seed"), [(150, 3), (500, 2)])
def test_an_interval_follows_the_profile_where_the_walls_change_their_rule(count, seed):
    space, random = bf.Space(box("triangle", 30, warp=lambda x: x)), np.random.default_rng(seed)
    points = random.uniform(size=(count, 2))
    covariance = matern_correlation(8 * cdist(points, points, "sqeuclidean") / 1.2**2, 1.0)
    values = np.linalg.cholesky(covariance + 0.05**2 * np.eye(count)) @ random.normal(size=count)
    data = bf.Sensors(space, points, values)
    fit = bf.fit_matern(space, data)
    assert 1 < fit.values["range"] < 1.45
    assert fit.interval_methods["range"] == fit.interval_methods["sd"] == "profile"
    for end in fit.intervals["range"]:
        held = bf.fit_matern(space, data, range=end)
        drop = fit.log_evidence.value - held.log_evidence.value
        assert np.sqrt(2 * drop) == pytest.approx(1.96, rel=0.1)
        assert fit.intervals["sd"][0] < held.values["sd"] < fit.intervals["sd"][1]
