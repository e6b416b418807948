"""The variances of a posterior for known trend coefficients: exact where affordable, or sampled.

There are four exact routes. The planned solver may give a selected inverse. A covariance that is a
function of A0 has a kernel from scalar factorisations, and what readings explain of a prior's
variance is of low rank. A u with few entries has a root of its covariance with as few vectors. And
any one variance takes one solve. Failing those, a kernel is probed, or the posterior is sampled.
"""

import logging
from functools import cached_property

import numpy as np
from mpi4py import MPI

from bayes_fem.linalg.costs import factor_seconds
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.rational import Symbol
from bayes_fem.model.batches import batches, unit_vectors
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.posterior.contraction import exact_traces
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.posterior.probed_kernel import probed_kernel, probing_is_quicker
from bayes_fem.posterior.rough_estimates import rough_trace
from bayes_fem.posterior.sampled_variance import draws_for, sampled_variance
from bayes_fem.posterior.traces import FIRST_PROBES
from bayes_fem.solvers.costs import whitened_seconds
from bayes_fem.solvers.equations import NormalEquations, Quantity
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.plan import candidates, exact_solver_for, plan
from bayes_fem.solvers.solver import SelectedInverse

logger = logging.getLogger("bayes_fem")

type Bounded = tuple[Array, Array]
"""Values, and a bound on the error of each."""

# Solves for so many points cost about as much as a route that serves all points.
_POINTS_PER_FACTORISATION = 100
# A variance from factors counts as exact if it errs by less than this share.
_EXACT = 1e-5
# Sampling cannot resolve a variance that is this far below the largest, so no route needs to.
_UNRESOLVED = 1e-8
# What readings explain is subtracted from the prior's variance, so that needs this many digits.
_PRIOR_RTOL = 1e-10
# The prior's variances to so many digits cost about as much as this many real factorisations.
_FACTORISATIONS = 30
# An exact sd field may take so many times as long as an estimate.
_WORTH_OF_EXACTNESS = 10


class Variances:
    """Chooses the route to each variance, and keeps the results. Its methods are collective.

    It keeps no solver, since factors are large and use up MPI's communicators.
    """

    def __init__(self, equations: NormalEquations, n: float, options: SolverOptions) -> None:
        self._equations, self._n, self._options = equations, n, options
        self._comm = equations.space.comm
        self._at_nodes: dict[tuple[Quantity, float, int], Estimate[Array]] = {}

    def covariance(self, solves: int, pointwise: bool = False) -> Covariance:
        """A new `Covariance` for so many solves, with extra digits if single values are wanted."""
        # Solvers control the error in L², and one value of the solution may be far below its norm.
        options = self._options.tighter(1e-2) if pointwise else self._options
        return Covariance(self._equations, self._n, options.for_solves(solves))

    def at_nodes(self, of: Quantity, rtol: float, seed: int) -> Estimate[Array]:
        """The variance at this rank's free nodes, with the sd to a share rtol if it is sampled."""
        if (of, checked_rtol(rtol), seed) not in self._at_nodes:
            logger.info("computing the standard deviation of %s", "u" if of == "u" else "the state")
            self._at_nodes[of, rtol, seed] = self._nodal(of, rtol, seed)
        return self._at_nodes[of, rtol, seed]

    def at_points(self, evaluation: Observation, of: Quantity) -> Array:
        """The variance at all points, on every rank, each to the solver's tolerance."""
        variances, unknown, found = np.zeros(len(evaluation)), np.arange(len(evaluation)), None
        are_many = len(evaluation) > _POINTS_PER_FACTORISATION
        # A selected inverse that the sd field has paid for serves even a few points.
        if (are_many or "_selected_inverse" in vars(self)) and self._selected_inverse:
            found = self._selected_inverse.kernels[of].variances(evaluation.matrix)
        elif are_many:
            found = self._from_kernel(of, evaluation)
        if found is not None:
            variances, errors = (evaluation.gathered(each) / self._n for each in found)
            # Next to a precise sensor the variance is a small difference of large terms.
            unknown = np.flatnonzero(~(errors <= 2 * self._options.rtol * variances))
        variances[unknown] = self.covariance(len(unknown), pointwise=True).variances(
            lambda batch: evaluation.apply_adjoint(unit_vectors(unknown[batch], evaluation.owned)),
            len(unknown),
            of,
        )
        return variances

    def of_image(self, push: Map, space: Discretisation, rtol: float) -> Estimate[Array] | None:
        """The exact variance at the nodes of a space that `push` takes u to, if u has few entries.

        It is None if sampling to a share rtol, or a solve for each node, would take fewer solves.
        """
        equations, options = self._equations, self._options.inner().for_solves(0)
        count = equations.space.size
        if count > min(draws_for(rtol), space.size):
            return None
        if plan(equations, options).solver is not LowRankSolver:
            return None
        solver, total = LowRankSolver(equations, options), np.zeros(len(space.root_volumes))
        for batch in batches(space, 0, count, "directions"):
            total += (space.nodal_values(push(solver.covariance_root(batch))) ** 2).sum(axis=0)
        return Estimate(total / self._n, np.zeros(len(total)), True)

    def trace(self, rtol: float, seed: int) -> Estimate[float]:
        """tr C, to a share rtol if it has to be estimated."""
        if exact := exact_traces(self._equations):
            return Estimate(exact[0] / self._n, 0.0, True)
        # Where a selected inverse is affordable, it costs less than the probes would.
        if self._selected_inverse and self._selected_inverse.error <= _EXACT:
            return Estimate(self._selected_inverse.trace / self._n, 0.0, True)
        if (of_prior := self._prior_trace()) is not None:
            return Estimate(of_prior / self._n, 0.0, True)
        covariance = self.covariance(FIRST_PROBES // 2)
        rough = rough_trace(self._equations, self._n, covariance.options, checked_rtol(rtol), seed)
        return rough or covariance.estimated_trace(rtol, seed)

    def _prior_trace(self) -> float | None:
        """n times the integral of the prior's kernel, if there are no data and that is exact."""
        readings, space = self._equations.readings, self._equations.space
        if readings is None or len(readings) or space.mass is None:
            return None
        # Elements without a quadrature rule have a lumped mass, which is a rule at the nodes.
        rule = space.quadrature()
        if (found := self._from_kernel("u", rule)) is None:
            return None
        volumes = space.root_volumes**2 if rule is None else rule.volumes
        value, error = self._comm.allreduce(np.array(found) @ volumes)
        return float(value) if error <= _EXACT * value else None

    def _nodal(self, of: Quantity, rtol: float, seed: int) -> Estimate[Array]:
        space, inverse = self._equations.space_of(of), self._selected_inverse
        if inverse and (found := self._judged(inverse.kernels[of].variances(), rtol)):
            return found
        if of == "state" and self._equations.space.size < space.size:
            options = self._options.tighter(1e-2).for_solves(self._equations.space.size)
            if found := self.of_image(self._equations.forward_map(options).apply, space, rtol):
                return found
        if space.size <= draws_for(rtol):
            count = len(space.root_volumes)
            owned = self._comm.scan(count) - count + np.arange(count)
            # The map to the nodal values is symmetric, so it also gives the duals of point values.
            variances = self.covariance(space.size, pointwise=True).variances(
                lambda batch: space.nodal_values(unit_vectors(batch, owned)), space.size, of
            )
            return Estimate(variances[owned], np.zeros(count), True)
        affordable = _FACTORISATIONS / _WORTH_OF_EXACTNESS
        prefers_probes = probing_is_quicker(self._equations.space, rtol, affordable)
        if prefers_probes and (found := self._probed(of, rtol, seed)):
            return found
        if (kernel := self._from_kernel(of, None)) and (found := self._judged(kernel, rtol)):
            return found
        if not prefers_probes and (found := self._probed(of, rtol, seed)):
            return found
        is_u = of == "u" or self._equations.forward.is_identity
        if is_u and (rest := self._unexplained(rtol)) and (found := self._judged(rest, rtol)):
            return found
        return sampled_variance(self._equations, self._n, of, self._options, rtol, seed)

    def _judged(self, found: Bounded, rtol: float) -> Estimate[Array] | None:
        """Variances times n as exact, as an estimate with their errors, or None past rtol."""
        variances, errors = (each / self._n for each in found)
        if self._comm.allreduce((errors <= _EXACT * variances).all(), op=MPI.LAND):
            return Estimate(variances, np.zeros(len(variances)), True)
        floor = _UNRESOLVED * self._comm.allreduce(variances.max(initial=0), op=MPI.MAX)
        is_useful = self._comm.allreduce((errors <= rtol * variances + floor).all(), op=MPI.LAND)
        return Estimate(variances, errors, False) if is_useful else None

    def _from_kernel(self, of: Quantity, evaluation: Observation | None) -> Bounded | None:
        """n times the variances at this rank's points, or without any at its nodes, or None."""
        equations, options, C0 = self._equations, self._options, self._equations.prior.operator
        readings, symbol = equations.readings, self._kernel_symbol(of)
        if symbol is None or C0 is None:
            return None
        if readings is None or not len(readings):
            accuracy = options.with_rtol(min(options.rtol, _EXACT) / 2)
            return C0.laplacian.kernel_diagonal(symbol, accuracy, evaluation)
        # Each reading costs half as much here as a point costs in a solve of its own.
        if evaluation is None or len(readings) >= 2 * len(evaluation):
            return None
        is_allowed = LowRankSolver in candidates(options.solver)
        if not is_allowed or LowRankSolver.obstacle(equations, options, "solve"):
            return None
        prior = C0.laplacian.kernel_diagonal(symbol, options.with_rtol(_PRIOR_RTOL), evaluation)
        if prior is None:
            return None
        explained = LowRankSolver(equations, options.inner()).explained_variances(evaluation, of)
        return prior[0] - explained, prior[1] + _PRIOR_RTOL * prior[0]

    def _probed(self, of: Quantity, rtol: float, seed: int) -> Estimate[Array] | None:
        """The variances at this rank's nodes, if the covariance is a function of A0."""
        readings, C0 = self._equations.readings, self._equations.prior.operator
        symbol = self._kernel_symbol(of)
        if symbol is None or C0 is None or (readings is not None and len(readings)):
            return None
        return probed_kernel(C0.laplacian, lambda mu: symbol(mu) / self._n, rtol, seed)

    def _unexplained(self, rtol: float) -> Bounded | None:
        """n times the variances of u at its nodes, as the prior's less what the data explain.

        It is None where the elliptic structure offers quicker solvers, or if the factors for the
        prior's variances would take longer than sampling.
        """
        equations, options, space = self._equations, self._options.inner(), self._equations.space
        factoring = _FACTORISATIONS * factor_seconds(space.size, 1, space.dimension)
        if equations.structure or factoring > draws_for(rtol) * whitened_seconds(equations):
            return None
        has_data = equations.misfit.noise_space.size > 0
        chosen = plan(equations, options.for_solves(0)).solver
        if has_data and (chosen is None or "explained variances" not in chosen.tasks):
            return None
        if (prior := equations.prior.variances(options.with_rtol(_PRIOR_RTOL))) is None:
            return None
        left, errors = prior[0] / equations.lam, (prior[1] + _PRIOR_RTOL * prior[0]) / equations.lam
        if not has_data or chosen is None:
            return left, errors
        solver = chosen(equations, options.for_solves(0))
        left, share = solver.unexplained_variances(left, rtol / 2)
        return left, errors + share * np.abs(left)

    def _kernel_symbol(self, of: Quantity) -> Symbol | None:
        """n times the covariance before any readings, if that is a function of the prior's A0."""
        equations, structure = self._equations, self._equations.structure
        A, C0 = equations.forward.operator, equations.prior.operator
        if equations.readings is None:
            if structure is None or not structure.is_diagonal:
                return None
            return lambda mu: structure.inverse_symbol(mu, of_state=of == "state")
        if C0 is None or C0.variable is not None:
            return None
        if of == "u":
            return lambda mu: C0.symbol(mu) / equations.lam
        if not isinstance(A, Operator) or A.laplacian is not C0.laplacian or A.variable:
            return None
        return lambda mu: C0.symbol(mu) / equations.lam / A.symbol(mu) ** 2

    @cached_property
    def _selected_inverse(self) -> SelectedInverse | None:
        solver = exact_solver_for(self._equations, self._options, "selected inverse")
        return None if solver is None else solver.selected_inverse()
