"""The negative log posterior and its gradient, against a formula and against differences."""

import numpy as np
import pytest
from dense import box
from test_extending import CELLS, COUNTS, VARIANCES, Counts, EveryNode, Exponential, X
from test_extending import IndependentNodes as Nodes
from test_extending import scale as node_scale

import bayes_fem as bf

pytestmark = pytest.mark.parallel


@pytest.fixture(scope="module")
def density():
    """Counts of exp(u) plus a trend, readings of u itself, and readings of a second exp(u)."""
    space = bf.Space(box("interval", CELLS, warp=lambda x: x), 1, "lumped")
    prior, nodes = Nodes(space, node_scale), EveryNode(space)
    prior.mean = 0.5
    data = [
        bf.Observations(space, nodes, COUNTS, likelihood=Counts(), covariates=X[:, None]),
        bf.Observations(space, nodes, X, sd=2.0, of="u"),
        bf.Observations(space, nodes, 3 * X, sd=4.0, of=Exponential(space)),
    ]
    problem = bf.InverseProblem(forward=Exponential(space), prior=prior)
    return problem._snapshot.density(data, 2.0, problem.options)


def test_the_density_follows_its_formula(density):
    u = 0.5 + np.sin(3 * X)
    owned = density.data[0].observation.owned
    point = density.at(u[owned] - 0.5, np.array([0.7]))
    rates = np.exp(u) + 0.7 * X
    misfit = np.sum(rates - COUNTS * np.log(rates) + (u - X) ** 2 / 8)
    misfit += np.sum((np.exp(u) - 3 * X) ** 2) / 32
    assert point.misfit == pytest.approx(misfit, 1e-12)
    assert point.penalty == pytest.approx(np.sum((u - 0.5) ** 2 / VARIANCES) / 8, 1e-12)
    slopes = (1 - COUNTS / rates + (np.exp(u) - 3 * X) / 16) * np.exp(u) + (u - X) / 4
    assert point.gradient.u == pytest.approx((slopes + (u - 0.5) / VARIANCES / 4)[owned], 1e-10)
    assert point.gradient.coefficients == pytest.approx([X @ (1 - COUNTS / rates)], 1e-10)


def test_a_trial_survives_a_model_without_a_solution_and_impossible_data(density):
    ones = np.ones(len(density.space.root_volumes))
    assert density.trial(1000 * ones) is None
    assert density.trial(ones, np.array([-100.0])) is None
    with pytest.raises(bf.ConvergenceError, match="no solution"), np.errstate(over="ignore"):
        density.at(1000 * ones)
