"""A prior, forward model, observation, likelihood and solver, each added from outside the package.

With a lumped mass matrix, all these parts act on each node alone. The posterior then factorises
into scalar problems, whose answers need none of the package.
"""

import numpy as np
import pytest
from dense import box
from dolfinx import fem
from scipy.optimize import brentq

import bayes_fem as bf

pytestmark = pytest.mark.parallel


class IndependentNodes(bf.Prior):
    """White noise times a field s(x)."""

    def __init__(self, space, s):
        self.space, self.s = space, space.vector(s, "s")

    def covariance_root(self, options):
        return lambda vectors: self.s * vectors

    def precision_root(self, options):
        return lambda vectors: vectors / self.s


class Exponential(bf.ForwardModel):
    """The state exp(u)."""

    def __init__(self, space):
        self.domain = self.range = space
        self.result = fem.Function(space.V)

    def state(self, u, options):
        self.result.x.array[:] = np.exp(u.x.array)
        return self.result

    def linearise(self, u, options):
        slopes = np.exp(self.domain.vector(u, "u"))
        return bf.LinearMap(lambda vectors: slopes * vectors, lambda duals: slopes * duals)


class EveryNode(bf.Observation):
    """The state at each node of a uniform interval, from left to right."""

    def __init__(self, space):
        self.space = space
        self.owned = np.rint(CELLS * space.vector(lambda x: x[0], "x")).astype(int)

    def __len__(self):
        return CELLS + 1

    def apply(self, vectors):
        return vectors.copy()

    def apply_adjoint(self, readings):
        return readings.copy()


class Counts(bf.Likelihood):
    """Poisson counts whose expected values are the readings."""

    def misfit(self, values, predicted):
        return np.sum(predicted - values * np.log(predicted))

    def gradient(self, values, predicted):
        return 1 - values / predicted

    def weights(self, values, predicted):
        return 1 / predicted


class Diagonal(bf.Solver):
    """Divides by the diagonal of B, which is all of B if the nodes are independent."""

    name = "diagonal"

    def solve(self, rhs):
        equations, options = self.equations, self.options
        forward, misfit = equations.forward_map(options), equations.misfit
        ones = np.ones(len(equations.space.root_volumes))
        weighted = misfit.weighted_response(options)(forward.apply(ones))
        diagonal = forward.apply_adjoint(misfit.apply_adjoint(weighted))
        diagonal += equations.lam * equations.prior.precision_to_duals(options)(ones)
        u = rhs.assembled(equations, options) / diagonal
        return bf.Solution(u, forward.apply(u), iterations=1)


CELLS = 20
X = np.linspace(0, 1, CELLS + 1)
COUNTS = np.random.default_rng(0).poisson(5 + 40 * X).astype(float)


def scale(x):
    return 0.3 + 0.2 * x[0]


# White noise has the variance 1 / volume at a node, and the nodes at the ends have half a cell.
VARIANCES = scale([X]) ** 2 * CELLS * np.where((X == 0) | (X == 1), 2, 1)


@pytest.fixture(scope="module")
def space():
    return bf.Space(box("interval", CELLS, warp=lambda x: x), 1, "lumped")


@pytest.mark.parametrize("solver", [None, "general", Diagonal])
def test_a_linear_gaussian_model(space, solver):
    problem = bf.InverseProblem(prior=IndependentNodes(space, scale), solver=solver)
    posterior = problem.condition(bf.Observations(space, EveryNode(space), COUNTS, sd=2.0))
    variances = 1 / (1 / VARIANCES + 1 / 4)
    found = posterior.at(X[:, None])
    assert found.mean == pytest.approx(variances * COUNTS / 4, 1e-6)
    assert found.sd**2 == pytest.approx(variances, 1e-6)
    assert bf.evaluate(posterior.std().value, X[:, None]) ** 2 == pytest.approx(variances, 1e-6)
    total = VARIANCES + 4
    evidence = -np.sum(COUNTS**2 / total + np.log(2 * np.pi * total)) / 2
    assert posterior.log_evidence().value == pytest.approx(evidence, 1e-7)
    scores = (posterior.sample(400, seed=0).at(X[:, None]) - found.mean) / found.sd
    assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=0.04)


@pytest.mark.parametrize("solver", [None, Diagonal])
def test_all_five_parts_together(space, solver):
    prior, forward = IndependentNodes(space, scale), Exponential(space)
    data = bf.Observations(space, EveryNode(space), COUNTS, likelihood=Counts())
    with pytest.warns(bf.ModelWarning, match="Laplace approximation is (rough|poor)"):
        posterior = bf.InverseProblem(forward=forward, prior=prior, solver=solver).condition(data)
    modes = np.array(
        [
            brentq(lambda u, y, v: np.exp(u) - y + u / v, -10, 10, args=(count, variance))
            for count, variance in zip(COUNTS, VARIANCES, strict=True)
        ]
    )
    found = posterior.at(X[:, None])
    assert posterior.solver == ("diagonal" if solver else "low-rank")
    assert found.mean == pytest.approx(modes, 1e-5)
    assert found.sd**-2 == pytest.approx(np.exp(modes) + 1 / VARIANCES, 1e-4)
    assert bf.evaluate(posterior.state, X[:, None]) == pytest.approx(np.exp(modes), 1e-4)


def test_a_wrong_adjoint_is_refused(space):
    class Careless(EveryNode):
        def apply_adjoint(self, readings):
            return self.space.apply_mass(readings)

    data = bf.Observations(space, Careless(space), COUNTS, sd=1.0)
    with pytest.raises(bf.InputError, match="the observation does not agree with its adjoint"):
        bf.InverseProblem(prior=IndependentNodes(space, scale)).condition(data)


@pytest.mark.parametrize("is_linear", [False, True])
def test_a_wrong_derivative_is_refused(space, is_linear):
    class Careless(Exponential):
        def linearise(self, u, options):
            return super().linearise(0.0, options)

    forward, data = Careless(space), bf.Observations(space, EveryNode(space), 1.2 + 0 * X, sd=0.1)
    forward.is_linear = is_linear
    with pytest.raises(bf.InputError, match="not linear" if is_linear else "derivative is wrong"):
        bf.InverseProblem(forward=forward, prior=IndependentNodes(space, scale)).condition(data)


def test_a_part_that_changes_is_noticed(space):
    prior, data = (
        IndependentNodes(space, scale),
        bf.Observations(space, EveryNode(space), COUNTS, 2),
    )
    problem = bf.InverseProblem(prior=prior)
    earlier = problem.condition(data)
    prior.s = 3 * prior.s
    assert prior.at(X[:, None]).sd ** 2 == pytest.approx(9 * VARIANCES, 1e-6)
    expected = COUNTS * 9 * VARIANCES / (9 * VARIANCES + 4)
    assert problem.condition(data).at(X[:, None]).mean == pytest.approx(expected, 1e-6)
    with pytest.raises(bf.InputError, match="the prior has changed"):
        earlier.std()


def test_an_observation_that_works_in_place_or_owns_a_reading_twice_is_refused(space):
    class InPlace(EveryNode):
        def apply(self, vectors):
            vectors *= 2
            return vectors

    with pytest.raises(bf.InputError, match="the observation's apply must be linear"):
        bf.InverseProblem(prior=IndependentNodes(space, scale)).condition(
            bf.Observations(space, InPlace(space), COUNTS, sd=1.0)
        )
    twice = EveryNode(space)
    twice.owned //= 2
    with pytest.raises(bf.InputError, match="each of the observation's 21 readings once"):
        bf.Observations(space, twice, COUNTS, sd=1.0)
