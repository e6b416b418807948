"""The Gaussian posterior, which is exact or a Laplace approximation."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from petsc4py import PETSc

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.model.batches import paired
from bayes_fem.model.briefs import keywords
from bayes_fem.model.data import Data
from bayes_fem.model.forward import Of
from bayes_fem.model.joined_data import JoinedData, data_list
from bayes_fem.model.types import Field, Functional, GivenField
from bayes_fem.posterior.contraction import Contraction, contraction
from bayes_fem.posterior.density import Density
from bayes_fem.posterior.estimate import Estimate, Normal, checked_rtol
from bayes_fem.posterior.evidence import log_evidence
from bayes_fem.posterior.field_summary import FieldSummary, Request, summarise
from bayes_fem.posterior.gauss_newton import Mode
from bayes_fem.posterior.laplace_check import estimate_laplace_error
from bayes_fem.posterior.laplace_error import LaplaceError
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.marginal import Marginal
from bayes_fem.posterior.mcmc import Quantities, sample_exactly
from bayes_fem.posterior.mesh_error import (
    Conditioning,
    KnowsMeshError,
    MeshError,
    MeshErrorRequest,
)
from bayes_fem.posterior.pointwise import Covariates, Nodal, PointwiseResults, at_points
from bayes_fem.posterior.precision import precision_action
from bayes_fem.posterior.predictive import Predictive
from bayes_fem.posterior.presentation import Presentable
from bayes_fem.posterior.sampled import SampledPosterior
from bayes_fem.posterior.samples import Samples
from bayes_fem.posterior.stand_ins import stand_ins
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.posterior.transform import GivenTransform
from bayes_fem.posterior.trend import Trend
from bayes_fem.posterior.variances import Variances
from bayes_fem.posterior.view import View
from bayes_fem.sampling.run import Goal
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.plan import solver_for

# The mean and the sd of so many fields are kept, since a band needs what `std` has found.
_KEPT_VIEWS = 6
_SETS_IN_REPR = 3


class Posterior(PointwiseResults, Presentable):
    """The Gaussian posterior of the unknown u, as `InverseProblem.condition` returns it.

    It is N(m, C) with C = (nB)⁻¹, for the data and the coefficients as they were when it was made.
    All its methods are collective, and many take these keywords:

    - `of`: The field that is meant: "u", the "state", or the state of any linear `ForwardModel` on
      the space of u. An operator A stands for the model A⁻¹u.
    - `covariates`: The values of the trend's covariates, to add the trend to the state.
    - `transform`: A function such as `np.exp`, which turns the field into a physical quantity.
    - `rtol`, `seed`: The standard error allowed in an estimate, as a share of its value, and the
      seed of its random numbers. Where an exact result is affordable, that is returned instead.

    With a nonlinear model or errors that are not Gaussian, it is the Laplace approximation: m is
    the mode, B is the Gauss–Newton Hessian there, and every nonlinear field is replaced by its
    tangent. Results that are called exact are then exact for that approximation.

    Attributes:
        mean: The posterior mean m of u.
        coefficients: The distribution of the coefficients of the sensors' covariates.
        trend: Those coefficients with their effect on the fields.
        lam: λ = 1 / (nτ²).
        solver: The name of the solver that gave the mean.
        iterations: The iterations that the outer solver took for the mean.
        seconds: The time for the mean, with all assembly and set-up on the space so far.
        is_gaussian: False if this is the Laplace approximation of another posterior.
        mode: For a Laplace approximation, the point at which it is made; otherwise None.
        problem: The equations and the weighted data.
        condition_on_more: What `condition` calls, with the further data, their n and itself.
        density_of: Makes the `density` of a Gaussian posterior.
        conditioning: The problem and the data that it was made from.
        kept_solver: That of the mean if the options ask to keep it, until `mesh_error` takes it.
    """

    condition_on_more: Callable[[Any, float | None, "Posterior"], "Posterior"]
    density_of: Callable[[], Density]
    conditioning: Conditioning | None = None

    def __init__(self, problem: LinearProblem, mode: Mode | None = None) -> None:
        self.problem, self.equations = problem, problem.equations
        self.mode, self.is_gaussian = mode, mode is None
        self.space, self.n, self.lam = self.equations.space, problem.n, self.equations.lam
        self.tau = (self.n * self.lam) ** -0.5
        start, earlier_setup = time.perf_counter(), self.space.setup_time.seconds
        options = problem.options
        if count := len(problem.data.covariates):
            # The coefficients come from small differences between the solutions for all rows.
            options = options.tighter(1e-4).for_solves(count + 1)
        solver = solver_for(self.equations, options, log=True)
        self.trend = Trend.fit(solver, problem.detrended, self.n)
        self.solver, self.iterations = solver.name, self.trend.means.iterations
        self.kept_solver = solver if options.keeps_solver else None
        self._variances = Variances(self.equations, self.n, problem.options)
        self.coefficients = Normal(self.trend.mean, np.linalg.norm(self.trend.root, axis=0))
        self._marginals: list[Marginal] = []
        self._laplace_errors: dict[tuple[int, int], LaplaceError] = {}
        self.mean, self._state = self._marginal(View("u")).mean_field("mean"), None
        if problem.views.model.has_state:
            self._state = self._marginal(problem.view("state")).mean_field("state")
        self.seconds = time.perf_counter() - start + earlier_setup

    def __repr__(self) -> str:
        return (
            f"Posterior({'' if self.is_gaussian else 'Laplace approximation, '}{self.in_brief()})"
        )

    def in_brief(self) -> str:
        """Its size, its data and its model in a few words, for a repr. Not collective."""
        unknowns = f"{self.space.size:,} unknown{'s' * (self.space.size != 1)}"
        if (given := self.conditioning) is None:
            return f"{unknowns}, {keywords(n=self.n, tau=self.tau)}, on {self.space}"
        data = " and ".join(map(repr, given.data[:_SETS_IN_REPR])) or "no data"
        if more := len(given.data[_SETS_IN_REPR:]):
            data += f" and {more:,} more sets"
        if given.n is not None:
            is_field = any(each.is_field for each in given.data)
            data += f", n={given.n:g}" + ("" if is_field else f" (noise sd {given.n**-0.5:.4g})")
        scale = "" if given.tau == 1 else f", with the prior scaled by tau={given.tau:g}"
        return f"{unknowns} given {data}, {given.problem.in_brief()}{scale}"

    @property
    def state(self) -> Field:
        """The state of the posterior mean."""
        return self.mean_of("state") if self._state is None else self._state

    @cached_property
    def density(self) -> Density:
        """The exact negative log posterior, of which a Laplace approximation is a quadratic."""
        return self.density_of() if self.mode is None else self.mode.density

    def mean_of(
        self,
        of: Of,
        *,
        transform: GivenTransform | None = None,
        covariates: Covariates = None,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> Field:
        """The posterior mean of a field, such as the state at one time or in one experiment.

        That of a `transform` depends on the sd, which is found as by `std`.
        """
        if transform is None:
            return self.marginal(of).mean_field("mean", covariates)
        nodal = self.nodal(of, covariates, rtol, seed)
        return nodal.field("mean", lambda x: x.mean, transform).value

    def predict(self, data: Data | Sequence[Data], *, noise: bool = False) -> Any:
        """The `Normal` distribution of what each reading of some data would be.

        They need no values. The readings of a list follow one another. Data with covariates include
        the trend. The reading behind a count is its log rate or its logit.

        Args:
            noise: Add the data's own errors, for the distribution of a new measurement. If those
                are not Gaussian, the result is a `Predictive`, which has the methods of a `Normal`.
        """
        self.problem.require_unchanged()
        joined, count = JoinedData(data_list(data, "`predict` takes")), len(self.trend.mean)
        if joined.covariates is not None and joined.covariates.shape[1] != count:
            raise InputError(f"the trend has {count} covariate(s), and the data need as many")
        block, observation = self.problem.joined(self.problem.views.readings(joined.sets))
        found = self._marginal(View(block)).readings(observation, joined.covariates)
        shape = data.observation.shape if isinstance(data, Data) else (-1,)
        found = Normal(found.mean.reshape(shape), found.sd.reshape(shape))
        if not noise:
            return found
        n = self.conditioning.n if self.conditioning else None
        problem = "`noise=True` needs measurements with an sd"
        if all(each.is_gaussian for each in joined.sets):
            return Normal(found.mean, np.hypot(found.sd, joined.sd(n, problem).reshape(shape)))
        return Predictive(found, joined.likelihoods(n, problem), joined.slices)

    def condition(self, data: Any, *, n: float | None = None) -> "Posterior":
        """The posterior given further data, whose errors are independent of the earlier ones.

        `data` and `n` are as for `InverseProblem.condition`; the earlier data keep their noise.
        """
        return self.condition_on_more(data, n, self)

    def mcmc(
        self,
        effective_draws: int = 400,
        *,
        seed: int | None = None,
        quantities: Quantities | None = None,
        transform: GivenTransform | None = None,
        chains: int | None = None,
        comm: MPI.Intracomm | None = None,
        max_solves: float | None = None,
        max_seconds: float | None = None,
        checkpoint: str | PathLike[str] | None = None,
    ) -> SampledPosterior:
        """The exact posterior, by Hamiltonian Monte Carlo that tunes itself.

        Args:
            effective_draws: Sample until u and the state have so many at every node, as have the
                trend's coefficients, the misfit and the `quantities`.
            seed: Without one, each call gives fresh draws.
            quantities: A function from the sampled posterior to further results by name, such as
                `lambda sampled: {"wells": sampled.at(points)}`.
            transform: A function of u whose mean is wanted, such as `np.exp`. The chains then pay
                more attention to the tails on which that mean depends.
            chains: By default 4, or one for each group of ranks if those are more.
            comm: The ranks that run chains side by side. Each of them, or each of the groups that
                `chain_ranks` makes, must hold the whole problem. The call is collective on them.
            max_solves: A limit on the forward and adjoint solves of this call, in all chains
                together. By default it is 2,500 for each effective draw.
            max_seconds: A limit on the time of this call. At a limit, chains that have mixed are
                returned with a warning.
            checkpoint: A folder in which the run is saved as it goes, and from which it resumes.

        Raises:
            ConvergenceError: If the chains have not mixed, or their paths keep diverging.
        """
        self.problem.require_unchanged()
        goal = Goal(effective_draws, max_solves, max_seconds)
        return sample_exactly(self, goal, seed, chains, comm, quantities, transform, checkpoint)

    def sample(
        self,
        count: int,
        seed: int | None = None,
        *,
        of: Of = "u",
        first: int = 0,
        covariates: Covariates = None,
        transform: GivenTransform | None = None,
    ) -> Samples:
        """Draw `count` exact and independent samples of a field.

        A seed fixes an endless series of samples, the same on any number of ranks, and `first` is
        the number of the first one to return. Without a seed, each call gives fresh samples.
        """
        seed = random.chosen_seed(seed, self.space.comm)
        return self.marginal(of).sample(count, seed, first, covariates).transformed(transform)

    def covariance(self, field: GivenField) -> Field:
        """Apply the posterior covariance operator C to a field f, and return C f as a field."""
        image = self.covariance_action(solves=1)(self.space.dual(field, "the field"))
        return self.space.function(image, "covariance")

    def at(
        self,
        points: ArrayLike,
        *,
        of: Of = "u",
        covariates: ArrayLike | None = None,
        transform: GivenTransform | None = None,
    ) -> Any:
        """The distribution of the value at each of the points, of shape (count, dimension).

        With the `covariates` at the points, of shape (count, p), the trend is added to the state.
        The result is a `Normal`, or with a `transform` a `Transformed`, which has its methods.
        """
        marginal = self.marginal(of)
        return at_points(marginal.at(points, covariates), transform, marginal.space, points)

    def functional(self, form: Functional, *, of: Of = "u") -> Normal:
        """The `Normal` of a linear functional, such as `ufl.TestFunction(V) * dx(2)`."""
        return self.marginal(of).functional(form)

    def std(
        self,
        *,
        of: Of = "u",
        rtol: float = 0.03,
        seed: int = 0,
        covariates: Covariates = None,
        transform: GivenTransform | None = None,
    ) -> Estimate[Field]:
        """The pointwise standard deviation, as an `Estimate` whose `value` is a field.

        With the `covariates`, one field for each, it is that of the state plus the trend.
        """
        if transform is None:
            return self.marginal(of).std(rtol, seed, covariates)
        return self.nodal(of, covariates, rtol, seed).field("std", lambda x: x.sd, transform)

    def nodal(self, of: Of, covariates: Covariates, rtol: float, seed: int) -> Nodal:
        return self.marginal(of).nodal(covariates, rtol, seed)

    def summarised(self, request: Request) -> FieldSummary:
        return summarise(self, self, "exact" if self.is_gaussian else "laplace", request)

    def laplace_error(self, *, effort: int = 1, seed: int = 0) -> LaplaceError:
        """Estimate how far this Laplace approximation is from the exact posterior.

        `condition` has done so for the default arguments, and the result is kept.

        Args:
            effort: Multiplies the numbers of draws and of solves, for a less random estimate.
        """
        if not isinstance(effort, Integral) or effort < 1:
            raise InputError(f"effort must be a whole number, at least 1, not {effort!r}")
        if self.mode is None:
            return LaplaceError(is_exact=True)
        if (key := (int(effort), seed)) not in self._laplace_errors:
            self.problem.require_unchanged()
            self._laplace_errors[key] = estimate_laplace_error(self.mode, self.trend, *key)
        return self._laplace_errors[key]

    def mesh_error(
        self,
        *,
        cells: Any = None,
        covariates: Sequence[GivenField] | None = None,
        with_std: bool = True,
        rtol: float = 0.03,
        seed: int = 0,
        at_points: bool = False,
    ) -> MeshError:
        """Estimate how far the mean and the sd of u are from those of the continuum posterior.

        Args:
            cells: The part of the domain to measure on: cell tags, a function of x that is true at
                the centres of its cells, or an array of this rank's cells. By default all of it.
            covariates: One field for each, to measure u plus the trend in a model without A.
            with_std: Use the field of `std(rtol=rtol, seed=seed)`, which is computed only once.
                Without it, a large mesh takes far less time, and the estimate is rougher.
            at_points: Let `std` also cover the sd that `at` gives between the nodes.

        Raises:
            InputError: If a part of the model, such as a matrix, has no meaning beyond this mesh.
            ConvergenceError: If the mesh is both large and made of stretched cells.
        """
        if not isinstance(self.space, KnowsMeshError):
            raise InputError(f"there is no estimate of the mesh's error on {self.space}")
        self.problem.require_unchanged()
        request = MeshErrorRequest(cells, covariates, with_std, checked_rtol(rtol), seed, at_points)
        return self.space.mesh_error(self, request)

    def trace(self, *, rtol: float = 0.005, seed: int = 0) -> Estimate[float]:
        """An `Estimate` of the trace of C, which is the integral of the variance of u."""
        self.problem.require_unchanged()
        found, effects = self._variances.trace(rtol, seed), self.trend.effects.u
        added = paired(self.space, self.space.apply_mass(effects), effects).sum()
        return replace(found, value=found.value + float(added))

    def spc(self, truth: GivenField, *, rtol: float = 0.005, seed: int = 0) -> Contraction:
        """The squared posterior contraction if the data came from this truth, and its parts.

        Like `potential`, `log_normaliser` and `hellinger`, it is refused for sensors with a trend.
        """
        self._require_plain("the squared posterior contraction")
        covariance = self._variances.covariance(USUAL_PROBES)
        return contraction(covariance, truth, rtol, seed, self.problem.fields.base)

    def potential(self, u: GivenField) -> float:
        """The potential Φ(u, y). Relative to the prior, the posterior has the density exp(−Φ)/Z."""
        self._require_plain("Φ")
        misfit, options = self.equations.misfit, self.problem.options.tighter(1e-4)
        vector = self.space.solve_mass(self.space.dual(self.problem.fields.less(u), "u"))
        state = self.equations.forward_map(options).apply(vector)
        halfway = misfit.apply(state) / 2 - self.problem.data.values
        return self.n * float(paired(self.space, misfit.weighted_response(options)(state), halfway))

    def log_normaliser(self, *, rtol: float = 0.01, seed: int = 0) -> Estimate[float]:
        """log Z = log ∫ exp(−Φ) d(prior). `rtol` applies to the log determinant in it."""
        self._require_plain("log Z", may_approximate=True)
        relative_to_noise = replace(self.problem, data=replace(self.problem.data, is_field=True))
        found = log_evidence(relative_to_noise, checked_rtol(rtol), seed)
        if self.mode is None:
            return found
        # Φ is 0 at the prior mean, where the linearised problem has another misfit than this one.
        point = self.mode.point
        at_mode = sum(
            x.likelihood.misfit(x.values, x.predicted) - x.misfit for x in stand_ins(point)
        )
        at_start = self.density.at(0 * point.vector).misfit - self.problem.detrended.total / 2
        return replace(found, value=found.value + at_start - at_mode, is_laplace=True)

    def log_evidence(self, *, rtol: float = 0.01, seed: int = 0) -> Estimate[float]:
        """The log marginal likelihood of the sensors' readings. `rtol` applies to its determinant.

        A trend's coefficients are integrated out with the prior density 1. For a Laplace
        approximation the error covers only the determinant, not the approximation itself.
        """
        self.problem.require_unchanged()
        if self.problem.data.is_field:
            raise InputError(
                "a field has no marginal likelihood, only one relative to pure noise: "
                "use log_normaliser"
            )
        excess = 0.0 if self.mode is None else sum(x.excess for x in stand_ins(self.mode.point))
        found = log_evidence(self.problem, checked_rtol(rtol), seed)
        return replace(found, value=found.value + excess, is_laplace=not self.is_gaussian)

    def hellinger(self, other: "Posterior") -> float:
        """The exact Hellinger distance to the posterior of the same model for other data.

        The problem, n, tau, the sensors and their errors must be the same; only the values differ.
        """
        self._require_plain("the Hellinger distance")
        if not isinstance(other, Posterior) or not self._differs_only_in_data(other):
            raise InputError(
                "the Hellinger distance needs two posteriors of one problem, with the same n, "
                "tau, prior mean, sensors and errors: only the data may differ"
            )
        # Solving for the difference keeps its digits when the data sets are close.
        difference = other.problem.data.values - self.problem.data.values
        options = self.problem.options.tighter(1e-4)
        state = (
            solver_for(self.equations, options).solve(RightHandSide(data=difference[None])).state
        )
        weighted = self.equations.misfit.weighted_response(options)(state[0])
        separation = self.n * max(float(paired(self.space, weighted, difference)), 0)
        return math.sqrt(-math.expm1(-separation / 8))

    @cached_property
    def B(self) -> PETSc.Mat:
        """B = A⁻¹C1⁻¹A⁻¹ + λC0⁻¹ as a symmetric PETSc matrix: the matrix of the form ⟨Bu, v⟩."""
        self.problem.require_unchanged()
        options = self.problem.options.for_solves(100)
        return self.space.petsc_matrix(precision_action(self.equations, options))

    def covariance_action(self, solves: int) -> Map:
        """C as a map from one dual vector to a vector, set up for about so many calls."""
        self.problem.require_unchanged()
        covariance, effects = self._variances.covariance(solves), self.trend.effects.u

        def apply(dual: Array) -> Array:
            return covariance.respond(dual[None]).u[0] + paired(self.space, dual, effects) @ effects

        return apply

    def precision_action(self, solves: int) -> Map:
        """nB as a map from a vector to a dual vector, set up for about so many calls."""
        if len(self.trend.mean):
            raise InputError("the precision is not defined for sensors with a trend")
        self.problem.require_unchanged()
        options = self.problem.options.tighter(1e-4).for_solves(solves)
        action = precision_action(self.equations, options)
        return lambda vector: self.n * action(vector)

    def marginal(self, of: Of) -> Marginal:
        """The distribution of one field, which is behind all the methods that take `of`."""
        self.problem.require_unchanged()
        return self._marginal(self.problem.view(of))

    def _marginal(self, view: View) -> Marginal:
        for known in self._marginals:
            if known.view == view:
                return known
        found = Marginal(view, self.problem, self.trend, self._variances)
        # A user's own model may change unseen, so nothing is kept for it.
        if view.model is None or view.model.is_verified:
            self._marginals = [found, *self._marginals[: _KEPT_VIEWS - 1]]
        return found

    def _differs_only_in_data(self, other: "Posterior") -> bool:
        own, theirs = self.equations, other.equations

        def parts(posterior: Posterior) -> tuple[object, ...]:
            forward, prior = posterior.equations.forward, posterior.equations.prior
            return forward.operator or forward, prior.operator or prior, posterior.n, posterior.lam

        if parts(self) != parts(other) or len(other.trend.mean) or not other.is_gaussian:
            return False
        is_alike = own.misfit.ratio_to(theirs.misfit) == 1
        return is_alike and self.problem.fields.has_base_of(other.problem.fields)

    def _require_plain(self, what: str, may_approximate: bool = False) -> None:
        if not (self.is_gaussian or may_approximate):
            raise InputError(f"{what} is not available for a Laplace approximation")
        self.problem.require_unchanged()
        if len(self.trend.mean):
            raise InputError(f"{what} is not defined for sensors with a trend")
