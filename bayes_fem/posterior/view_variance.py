"""The posterior variance at the nodes of a view that is neither block of the solutions."""

import logging

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import batches, orthonormal_basis, unit_vectors
from bayes_fem.model.factored import AtOneTime, Separable
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.sampled_variance import draws_for, sampled_variance
from bayes_fem.posterior.view import View
from bayes_fem.solvers.data_space import DataSpaceSolver
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.plan import plan

logger = logging.getLogger("bayes_fem")

# What the data explain is subtracted from the prior's variance, so that needs this many digits.
_PRIOR_RTOL = 1e-10
# A difference counts as exact if it errs by less than this share.
_EXACT = 1e-5
# So many solves take little longer than setting up their solver.
_FEW_SOLVES = 100


def view_variance(problem: LinearProblem, view: View, rtol: float, seed: int) -> Estimate[Array]:
    """At this rank's free nodes, for known trend coefficients. Collective.

    It is exact if that takes no more solves than sampling would, and else has its sd to `rtol`.
    """
    logger.info("computing the standard deviation of a view")
    equations, draws = problem.equations, max(draws_for(rtol), _FEW_SOLVES)
    nodes = view.space(equations).size
    sources = equations.space.size + equations.misfit.noise_space.size
    exact = _at_one_time(problem, view)
    if exact is None and min(nodes, sources) <= draws:
        exact = (
            _node_by_node(problem, view) if nodes <= sources else _source_by_source(problem, view)
        )
    elif exact is None:
        exact = _prior_less_explained(problem, view, draws)
    if exact is not None:
        return Estimate(exact, np.zeros(len(exact)), True)
    return sampled_variance(equations, problem.n, view, problem.options, rtol, seed)


def _at_one_time(problem: LinearProblem, view: View) -> Array | None:
    """For u at one time, the prior's variance less what the data explain; None unless exact."""
    equations, options, prior = problem.equations, problem.options.inner(), problem.equations.prior
    if not isinstance(view.model, AtOneTime) or not isinstance(prior, Separable):
        return None
    if plan(equations, options).solver is not DataSpaceSolver:
        return None
    if (steady := prior.variances_in_space(options.with_rtol(_PRIOR_RTOL))) is None:
        return None
    hats, space = view.model.hats, prior.in_space.space
    left = hats @ prior.in_time @ hats * steady[0] / equations.lam
    left -= DataSpaceSolver(equations, options).explained_at_times(hats[None])[0]
    is_exact = (steady[1] + _PRIOR_RTOL * steady[0] <= _EXACT * equations.lam * left).all()
    is_exact = space.comm.allreduce(is_exact, op=MPI.LAND)
    return space.embedding.extend(left) / problem.n if is_exact else None


def _node_by_node(problem: LinearProblem, view: View) -> Array:
    space = view.space(problem.equations)
    options, count = problem.options.tighter(1e-2).for_solves(space.size), len(space.root_volumes)
    owned = space.comm.scan(count) - count + np.arange(count)
    pull = view.map(problem.equations, options).apply_adjoint
    variances = Covariance(problem.equations, problem.n, options).variances(
        lambda batch: pull(space.nodal_values(unit_vectors(batch, owned))), space.size, view.block
    )
    return variances[owned]


def _source_by_source(problem: LinearProblem, view: View) -> Array:
    """The sum of the squared responses to each direction of the prior's and the data's noise."""
    equations, space = problem.equations, view.space(problem.equations)
    sources = {
        "prior": (equations.space, equations.lam**-0.5),
        "noise": (equations.misfit.noise_space, 1.0),
    }
    options = problem.options.tighter(1e-2).for_solves(sum(x.size for x, _ in sources.values()))
    solver = Covariance(equations, problem.n, options).solver
    push, total = view.map(equations, options).apply, np.zeros(len(space.root_volumes))
    for name, (source, scale) in sources.items():
        for batch in batches(space, 0, source.size, "directions"):
            found = solver.solve(RightHandSide(**{name: scale * orthonormal_basis(source, batch)}))
            total += (space.nodal_values(push(found.of(view.block))) ** 2).sum(axis=0)
    return total / problem.n


def _prior_less_explained(problem: LinearProblem, view: View, most: int) -> Array | None:
    """For a function of the prior's A0 and at `most` so many readings; None if it is not exact."""
    equations, options = problem.equations, problem.options
    A, C0, readings = (
        view.model and view.model.operator,
        equations.prior.operator,
        equations.readings,
    )
    if not isinstance(A, Operator) or C0 is None or readings is None or len(readings) > most:
        return None
    if A.laplacian is not C0.laplacian or A.variable or C0.variable:
        return None
    if (decomposing := plan(equations, options, "contrasts").solver) is None:
        return None
    prior = C0.laplacian.kernel_diagonal(
        lambda mu: C0.symbol(mu) / A.symbol(mu) ** 2, options.with_rtol(_PRIOR_RTOL)
    )
    if prior is None:
        return None
    space, left = view.space(equations), prior[0].copy()
    if len(readings):
        vectors, values = decomposing.contrasts(equations, options, np.eye(len(readings)), None)
        # The mean for each independent contrast is the one direction in which it removes variance.
        rows = (vectors[readings.observation.owned] * np.hypot(values, equations.lam**0.5)).T
        solver = decomposing(equations, options.inner().for_solves(len(rows)))
        push = view.map(equations, options.with_rtol(_PRIOR_RTOL).for_solves(len(rows))).apply
        for batch in batches(space, 0, len(rows), "modes"):
            modes = solver.solve(RightHandSide(data=rows[batch] / np.sqrt(readings.weights))).u
            left -= (space.nodal_values(push(modes)) ** 2).sum(axis=0)
    is_exact = (prior[1] + _PRIOR_RTOL * prior[0] <= _EXACT * left).all()
    return left / equations.lam / problem.n if space.comm.allreduce(is_exact, op=MPI.LAND) else None
