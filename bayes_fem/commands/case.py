"""A problem file carried as far as its posterior."""

from dataclasses import dataclass

from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem import learning
from bayes_fem.commands.learning import Settled, integrate
from bayes_fem.commands.preparation import prepare
from bayes_fem.commands.reporting import Reporter
from bayes_fem.commands.setting import Setting
from bayes_fem.inference.equations import Quantity
from bayes_fem.io.problem_file import ProblemFile


@dataclass(frozen=True)
class Case(Setting):
    fit: learning.Fit | None
    settled: Settled
    posterior: bf.Posterior | learning.HierarchicalPosterior

    @property
    def gaussian(self) -> bf.Posterior | None:
        """The posterior, unless it is hierarchical."""
        return self.posterior if isinstance(self.posterior, bf.Posterior) else None

    def std_field(self, of: Quantity) -> bf.Estimate[fem.Function]:
        return self.posterior.std(of=of, rtol=self.output.rtol.std, seed=self.seed)


def solve_case(file: ProblemFile, comm: MPI.Comm, reporter: Reporter) -> Case:
    """Collective."""
    setting, fit = prepare(file, comm, reporter)
    if file.problem.hyperprior:
        problem = fit.problem if fit else setting.problem
        with reporter.stage("posterior"):
            mixture = integrate(setting, problem)
        settled = Settled.at_medians(setting, problem, mixture)
        return Case(**vars(setting), fit=fit, settled=settled, posterior=mixture)
    settled = Settled.of(setting, fit)
    with reporter.stage("posterior"), file.blaming():
        posterior = settled.problem.condition(settled.data, n=settled.n, tau=settled.tau)
    return Case(**vars(setting), fit=fit, settled=settled, posterior=posterior)
