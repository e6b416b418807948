"""The Gaussian measures that users build: priors, and the noise of a field."""

from dataclasses import dataclass

from numpy.typing import ArrayLike

from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.prior import GaussianMeasure, OperatorPrior
from bayes_fem.model.types import Field, Functional
from bayes_fem.posterior.estimate import Estimate, Normal
from bayes_fem.posterior.field_summary import FieldSummary, Request
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.presentation import Presentable
from bayes_fem.posterior.problem import InverseProblem
from bayes_fem.posterior.samples import Samples, prior_samples


class Prior(GaussianMeasure, Presentable):
    """A Gaussian prior, which can be sampled, evaluated, drawn and saved as a `Posterior` can.

    For a prior of your own, a subclass sets `space`, and `mean` if it has one, and implements
    `covariance_root` and `precision_root`. All methods are collective.
    """

    def sample(self, count: int, seed: int | None = None, *, first: int = 0) -> Samples:
        """Draw `count` exact and independent samples.

        A seed fixes an endless series of samples, the same on any number of ranks, and `first` is
        the number of the first one to return. Without a seed, each call gives fresh samples.
        """
        return prior_samples(self.current().frozen(), count, seed, first, 1.0, SolverOptions())

    def std(self, *, rtol: float = 0.03, seed: int = 0) -> Estimate[Field]:
        """The standard deviation, as a field; to a share rtol if it has to be estimated."""
        return self._without_data().std(rtol=rtol, seed=seed)

    def at(self, points: ArrayLike) -> Normal:
        """The exact distribution of the values at the points, of shape (count, dimension)."""
        return self._without_data().at(points)

    def functional(self, form: Functional) -> Normal:
        """The exact distribution of a linear functional, such as `ufl.TestFunction(V) * dx`."""
        return self._without_data().functional(form)

    def summarised(self, request: Request) -> FieldSummary:
        summary = self._without_data().summarised(request)
        summary.description = repr(self)
        return summary

    def _without_data(self) -> Posterior:
        return InverseProblem(prior=self).condition([])


@dataclass(frozen=True, repr=False)
class Gaussian(OperatorPrior, Prior):
    """A prior, or the noise of a field, such as `Gaussian(covariance=A0**-2)`.

    `matern` makes one from a range and an sd. All its methods are collective.

    Args:
        covariance: An operator with a negative power, built from `space.laplacian()`.
        mean: A field, for a prior; None stands for zero.
        range: The shortest distance over which it varies, if known. The mesh should resolve it.
        blend: How far `matern` has passed from its rule for wide domains to that for thin ones.
        stated: The call that made it, such as "matern(range=0.3, sd=2)", for its repr.
    """
