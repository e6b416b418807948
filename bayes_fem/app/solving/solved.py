"""A problem file together with its posterior."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.app.reporting.console import Console
from bayes_fem.app.solving.preparation import prepare
from bayes_fem.app.solving.prepared import PreparedProblem
from bayes_fem.posterior.prediction import Prediction

# The learning package is slow to import, and most runs do not need it.
if TYPE_CHECKING:
    from bayes_fem.app.solving.hyperparameters import ConditioningInputs
    from bayes_fem.learning import HierarchicalPosterior


@dataclass(frozen=True)
class SolvedProblem(PreparedProblem):
    """A prepared problem with its posterior, from which all outputs are computed.

    Attributes:
        fit: The fitted hyperparameters, or None if none were fitted.
        posterior: Hierarchical if the file has `[hyperprior]`, and otherwise Gaussian.
    """

    fit: "bf.Fit | None"
    posterior: "bf.Posterior | HierarchicalPosterior"

    @cached_property
    def conditioning(self) -> "ConditioningInputs":
        """The data with one value for each hyperparameter: given, fitted or the median."""
        from bayes_fem.app.solving.hyperparameters import ConditioningInputs

        if isinstance(self.posterior, bf.Posterior):
            return ConditioningInputs.of(self, self.fit)
        return ConditioningInputs.at_medians(self, (self.fit or self).problem, self.posterior)

    @property
    def gaussian(self) -> bf.Posterior | None:
        """The posterior if it is Gaussian, or None if it is hierarchical."""
        return self.posterior if isinstance(self.posterior, bf.Posterior) else None

    @property
    def solver(self) -> str:
        """The name of the solver that gave the mean or, of a mixture, its heaviest component's."""
        if isinstance(posterior := self.posterior, bf.Posterior):
            return posterior.solver
        return posterior.components[int(posterior.weights.argmax())].solver

    @cached_property
    def prediction(self) -> Prediction | None:
        """The posterior of state plus trend; None unless the trend can be mapped. Collective."""
        covariates = self.covariate_fields
        return Prediction(self.posterior, covariates) if covariates else None

    @property
    def maps_residual_only(self) -> bool:
        """Whether u plus the trend is wanted, but the covariates are known only at points."""
        return self.predicts and self.prediction is None

    @property
    def mapped(self) -> Any:
        """The distribution that maps and integrals describe: `prediction` or `posterior`."""
        return (self.prediction if self.predicts else None) or self.posterior

    def key(self, name: str) -> str:
        """Return the summary's key for a result, prefixed "residual_" if it omits the trend."""
        return f"residual_{name}" if self.maps_residual_only else name

    @property
    def std_options(self) -> dict[str, Any]:
        """The arguments of `std`, `band` and `exceedance`; equal ones share one estimate."""
        return {"rtol": self.output.rtol.std, "seed": self.seed}


def solve_problem(file: ProblemFile, comm: MPI.Comm, console: Console) -> SolvedProblem:
    """Build the problem that `file` describes, fit it and condition on its data. Collective."""
    prepared, fit = prepare(file, comm, console)
    with console.stage("posterior"):
        return SolvedProblem(**vars(prepared), fit=fit, posterior=_posterior(prepared, fit))


def _posterior(
    prepared: PreparedProblem, fit: "bf.Fit | None"
) -> "bf.Posterior | HierarchicalPosterior":
    given, problem = prepared.file.problem, (fit or prepared).problem
    if given.hyperprior:
        from bayes_fem.app.solving.hyperparameters import integrate

        return integrate(prepared, problem)
    with prepared.file.blaming():
        if fit:
            return problem.condition(fit.data, n=fit.n, tau=fit.tau)
        tau = fixed(given.prior.scale)
        return problem.condition(prepared.data.observed, n=given.noise.precision, tau=tau)
