"""Greedy sensor design against dense covariances."""

import numpy as np
import pytest
import ufl
from survey import Survey

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")
TAU = 300.0
GRID = np.stack(np.meshgrid(*[np.linspace(0.07, 0.93, 9)] * 2), axis=-1).reshape(-1, 2)


def remaining(root, target, rows, sd):
    """The variance of a target after more readings, from a square root of the covariance."""
    _, gains, right = np.linalg.svd(rows @ root / sd)
    shrinkage = np.hypot(1, np.pad(gains, (0, len(right) - len(gains))))
    return ((target @ root @ right.T / shrinkage) ** 2).sum()


@pytest.mark.parametrize(
    ("target", "has_sensors", "sd"),
    [
        pytest.param("total", True, 0.01, marks=pytest.mark.parallel),
        ("u", True, 0.01),
        ("state", False, 0.01),
        ("points", True, 0.01),
        ("total", False, 1e-6),
    ],
)
def test_each_choice_removes_the_most_variance(target, has_sensors, sd):
    survey = Survey(count=6, trend=has_sensors)
    space, rows, points = survey.dense.space, survey.u_at(), GRID[::3]
    root = TAU * np.eye(rows.shape[1])
    if has_sensors:
        root = np.linalg.cholesky(survey.posterior(TAU, sd)[1])
    options = {"data": survey.sensors, "n": sd**-2} if has_sensors else {}
    if target == "points":
        over = bf.Sensors(space, GRID[:20], covariates=survey.covariates(GRID[:20]))
        rows, options = (
            survey.readings_at(GRID[:20]) / 20**0.5,
            options | {"over": over, "of": "state"},
        )
    elif target != "total":
        weights = survey.dense.coefficients(lambda x: x[0])
        rows = weights @ (rows if target == "u" else survey.to_state)
        form = ufl.SpatialCoordinate(space.mesh)[0] * ufl.TestFunction(space.V) * ufl.dx
        options |= {"functional": form, "of": target}
    covariates = survey.covariates(points) if has_sensors else None
    candidates = bf.Sensors(space, points, sd=None if has_sensors else sd, covariates=covariates)
    found = bf.design(survey.problem, candidates, 8, tau=TAU, **options)

    seen, before = survey.readings_at(points), ((rows @ root) ** 2).sum()
    assert found.variance.value == pytest.approx(before, 1e-6)
    for step, index in enumerate(found.indices):
        taken = list(found.indices[:step])
        after = np.array([remaining(root, rows, seen[[*taken, c]], sd) for c in range(len(seen))])
        if step == 0:
            assert found.first_gains == pytest.approx(before - after, 1e-5, 1e-9 * before)
        after[taken] = np.inf
        assert found.gains[step] == pytest.approx(before - after[index], 1e-5)
        assert after[index] == pytest.approx(after.min(), 1e-6)
        before = after[index]
    assert found.remaining[-1] == pytest.approx(before, 1e-4)
    after = [remaining(root, rows, seen[[*found.indices, c]], sd) for c in range(len(seen))]
    assert found.last_gains == pytest.approx(before - np.array(after), abs=1e-4 * found.gains[-1])


def test_designed_sensors_beat_the_best_of_100_random_layouts():
    survey, rng = Survey(count=1, trend=False), np.random.default_rng(0)
    candidates = bf.Sensors(survey.dense.space, GRID, sd=1e-3)
    found = bf.design(survey.problem, candidates, 15, tau=TAU)
    root, seen = TAU * np.eye(len(survey.to_state)), survey.readings_at(GRID)
    layouts = [found.indices, *(rng.choice(len(GRID), 15, replace=False) for _ in range(100))]
    designed, *random = (remaining(root, survey.u_at(), seen[each], 1e-3) for each in layouts)
    assert designed < min(random)


def test_a_list_of_data_gives_the_design_of_them_all():
    survey = Survey(count=6)
    candidates = bf.Sensors(survey.dense.space, GRID, covariates=survey.covariates(GRID))
    halves = [survey.sensors.subset(each) for each in np.split(np.arange(6), 2)]
    whole, split = (
        bf.design(survey.problem, candidates, 3, data=data, n=1e4, tau=TAU)
        for data in (survey.sensors, halves)
    )
    assert split.indices.tolist() == whole.indices.tolist()
    assert split.gains == pytest.approx(whole.gains, rel=1e-5)


def test_bad_designs_name_their_cause():
    survey = Survey(count=6)
    plain, unknown = (bf.Sensors(survey.dense.space, GRID, sd=sd) for sd in (1, None))
    for cause, (candidates, count, options) in {
        "must be Sensors": (GRID, 1, {}),
        "cannot choose 99 of 81": (plain, 99, {}),
        "give them an sd": (unknown, 1, {}),
        "need the covariates": (plain, 1, {"data": survey.sensors, "n": 1.0}),
    }.items():
        with pytest.raises(bf.InputError, match=cause):
            bf.design(survey.problem, candidates, count, **options)
