"""A field as the data of a weak form: factors of the optimality system, and a rank by tolerance."""

import numpy as np
import pytest
from rod import Reference, Rod, gaussian

from bayes_fem.solvers.plan import plan, solver_for

pytestmark = pytest.mark.filterwarnings("ignore::bayes_fem.ModelWarning")


def by_field(rod, n, **options):
    values = rod.state(rod.truth) + np.sin(np.pi * rod.x) * np.cos(50 * rod.x) / n**0.5
    field = rod.space.interpolate(lambda x: np.interp(x[0], rod.x, values))
    posterior = rod.problem(**options).condition(field, n=n, check=False)
    near = rod.at_nodes(posterior.mode.point.field), []
    return posterior, Reference(rod, np.eye(len(rod.x)), gaussian(values, n * rod.mass), near)


@pytest.mark.parametrize(
    ("alpha", "n"),
    [(1, 1e4), pytest.param(2, 1e10, marks=pytest.mark.parallel), (3, 1e7), (4, 1e12)],
)
def test_the_optimality_system_gives_exact_results(alpha, n):
    rod = Rod(alpha=alpha)
    posterior, expected = by_field(rod, n, solver="optimality")
    assert expected.distance < 1e-3
    for of, sd in (("u", expected.sd), ("state", expected.state_sd)):
        found = posterior.std(of=of)
        assert found.exact and rod.at_nodes(found.value) == pytest.approx(sd, 1e-5, 1e-12)
    assert posterior.trace().exact
    assert posterior.at(rod.x[5:8, None]).sd == pytest.approx(expected.sd[5:8], 1e-4)
    solver = solver_for(posterior.equations, posterior.problem.options)
    assert solver.log_determinant() == pytest.approx(expected.log_determinant, abs=1e-3)
    scores = posterior.sample(300, seed=0).at(rod.x[:, None]) - rod.at_nodes(posterior.mean)
    assert (scores / expected.sd).std() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("n", [1e4, 1e8])
def test_the_rank_of_the_general_solver_follows_the_tolerance(n):
    rod = Rod(cells=300)
    posterior, expected = by_field(rod, n, solver="general")
    equations, options, ranks = posterior.equations, posterior.problem.options, []
    prior = equations.prior.variances(options.with_rtol(1e-10))[0]
    for share in (1e-1, 1e-4):
        solver = solver_for(equations, options)
        left, error = solver.unexplained_variances(prior, share)
        excess = rod.at_nodes(posterior.space.function(left, "")) / expected.sd**2 - 1
        assert excess.min() > -1e-5 and excess.max() < error + 1e-5 and error <= share
        ranks.append(len(solver._known.svd.values))
    assert ranks[0] < ranks[1] < len(rod.x)


def test_the_plan_takes_factors_only_if_the_data_determine_many_modes():
    rod = Rod(cells=20_000)
    field = rod.problem().forward(0.3)
    for n, name in ((1e4, "general"), (1e20, "optimality")):
        problem = rod.problem()
        views = problem.views.linearised(rod.space.interpolate(0.3), problem.options)
        equations = problem.linear_problem(field, n=n, views=views).equations
        assert plan(equations, problem.options).solver.name == name
