"""Seeded random models against dense answers: each is right to the tolerance, or raises.

Set BAYES_FEM_SWEEP to the number of models for a longer sweep.
"""

import os

import numpy as np
import pytest
from dense import CELLS, Dense
from models import Model

import bayes_fem as bf

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


def random_field(rng, largest):
    size, waves, kind = largest ** rng.uniform(), rng.normal(size=3) * 5, rng.integers(4)
    if kind == 0:
        return size * rng.integers(2)
    if kind == 1:
        return lambda x: size * (np.sin(waves @ x + 1) > 0)
    return lambda x: size * (1 + np.sin(waves @ x + 1)) / 2


def in_units(field, width, order):
    return (lambda x: field(x / width) / width**order) if callable(field) else field / width**order


def random_model(seed):
    rng = np.random.default_rng(seed)
    cell, degree = rng.choice(list(CELLS)), int(rng.integers(1, 4))
    dimension = CELLS[cell][0]
    count = {1: 240, 2: 21, 3: 9}[dimension] // degree
    width, grading = 10.0 ** rng.choice([-6, 0, 0, 6]), rng.choice([1.2, 1.2, 2])
    lumped = degree == 1 and rng.uniform() < 0.3
    dense = Dense(cell, count, degree, lumped, width=width, warp=lambda x: x**grading)
    model = Model(dense, lam=10 ** rng.uniform(-26, 2), q=random_field(rng, 1000))
    if rng.uniform() < 0.35:
        model.alpha = int(rng.integers(dimension // 2 + 1, 4))
    else:
        model.alpha = dimension / 2 + rng.uniform(0.05, 1.5)
        setattr(model, rng.choice(["power", "power", "outer"]), rng.uniform(0, 1.5))
    if rng.uniform() < 0.3:
        model.sensors = int(10 ** rng.uniform(0, 2.5))
    elif rng.uniform() < 0.6:
        model.noise_power, model.r = rng.uniform(0, 0.6), random_field(rng, 10)
    # The same model in these units: each field is added to a power of A0, and scales as it does.
    model.q = in_units(model.q, width, 2 * model.power)
    model.r = in_units(model.r, width, 2 * (model.noise_power or 0))
    model.data = in_units(model.data, width, 0)
    orders = 2 * model.power * model.outer + model.alpha - 2 * (model.noise_power or 0)
    model.lam *= width ** (2 * orders - dimension * bool(model.sensors))
    # Without factors, a fractional solve for each sensor would take too long here.
    is_slow = model.sensors and not isinstance(model.alpha, int)
    return model, "auto" if is_slow else rng.choice(["auto", "iterative"])


@pytest.mark.parametrize("seed", range(int(os.environ.get("BAYES_FEM_SWEEP", 24))))
def test_a_random_model(seed):
    model, method = random_model(seed)
    try:
        model.check_mean(method=method)
    except bf.ConvergenceError:
        # Only sensors so precise that double precision runs out may be refused.
        assert model.sensors
        assert model.lam < 1e-14 * model.svd[1][0] ** 2
