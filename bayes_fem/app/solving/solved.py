"""A problem file carried as far as its posterior."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.app.reporting.console import Reporter
from bayes_fem.app.solving.preparation import prepare
from bayes_fem.app.solving.prepared import Setting
from bayes_fem.inference.prediction import Prediction

# Most runs learn nothing, and are spared the import.
if TYPE_CHECKING:
    from bayes_fem.app.solving.hyperparameters import Settled
    from bayes_fem.learning import HierarchicalPosterior


@dataclass(frozen=True)
class Case(Setting):
    fit: "bf.Fit | None"
    posterior: "bf.Posterior | HierarchicalPosterior"

    @cached_property
    def settled(self) -> "Settled":
        from bayes_fem.app.solving.hyperparameters import Settled

        if isinstance(self.posterior, bf.Posterior):
            return Settled.of(self, self.fit)
        return Settled.at_medians(self, (self.fit or self).problem, self.posterior)

    @property
    def gaussian(self) -> bf.Posterior | None:
        """The posterior, unless it is hierarchical."""
        return self.posterior if isinstance(self.posterior, bf.Posterior) else None

    @cached_property
    def prediction(self) -> Prediction | None:
        """The state plus the trend, if there is one and its covariates are known everywhere."""
        covariates = self.covariate_fields
        return Prediction(self.posterior, covariates) if covariates else None

    @property
    def maps_residual_only(self) -> bool:
        """Whether the unknown is a prediction that is known only where its covariates are given."""
        return self.predicts and self.prediction is None

    @property
    def mapped(self) -> Any:
        """What the maps and the integrals are of: the `prediction`, or else the `posterior`."""
        return (self.prediction if self.predicts else None) or self.posterior

    def key(self, name: str) -> str:
        """What a result of `mapped` is called, so that the residual never passes for more."""
        return f"residual_{name}" if self.maps_residual_only else name

    @property
    def std_options(self) -> dict[str, Any]:
        """The same for every field that depends on the sd, so that they share one estimate."""
        return {"rtol": self.output.rtol.std, "seed": self.seed}


def solve_case(file: ProblemFile, comm: MPI.Comm, reporter: Reporter) -> Case:
    """Collective."""
    setting, fit = prepare(file, comm, reporter)
    with reporter.stage("posterior"):
        return Case(**vars(setting), fit=fit, posterior=_posterior(setting, fit))


def _posterior(setting: Setting, fit: "bf.Fit | None") -> "bf.Posterior | HierarchicalPosterior":
    given, problem = setting.file.problem, (fit or setting).problem
    if given.hyperprior:
        from bayes_fem.app.solving.hyperparameters import integrate

        return integrate(setting, problem)
    with setting.file.blaming():
        if fit:
            return problem.condition(fit.data, n=fit.n, tau=fit.tau)
        tau = fixed(given.prior.scale)
        return problem.condition(setting.data.observed, n=given.noise.precision, tau=tau)
