"""The first contract: a Gaussian prior."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Self

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.briefs import keywords
from bayes_fem.model.covariance_function import CovarianceFunction
from bayes_fem.model.observation import Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import GivenField


class GaussianMeasure(ABC):
    """A Gaussian measure N(mean, C0) on a space, given by the symmetric square root of C0.

    Users subclass it as `Prior`, which adds the methods of a posterior.

    A subclass sets `space` and implements the two roots. Both take a block of vectors, of shape
    (..., this rank's entries), to one of the same shape, and both are self-adjoint in L².

    Attributes:
        space: A `Space`, whose vectors hold the values at the nodes that a rank owns.
        mean: A field; None stands for zero.
        range: The shortest distance over which it varies, if known. The mesh should resolve it.
        is_verified: Whether its maps are known to be right, and never to change, as the package's
            own are. Other priors are probed.
        blend: For a prior that passes from one rule to another as its parameters change, how far
            it has gone, from 0 to 1. Where that changes, the evidence is far from quadratic.
        stated: How the user made it, such as "matern(range=0.3, sd=2)", for its repr.
    """

    space: Discretisation
    mean: GivenField | None = None
    range: float | None = None
    blend: float = 0.0
    is_verified: bool = False
    stated: str | None = None

    def __repr__(self) -> str:
        return f"{self.in_brief()} on {getattr(self, 'space', 'no space')}"

    def in_brief(self) -> str:
        """Its kind and its parameters in a few words, for a repr. Not collective."""
        covariance = self.operator and repr(self.operator)
        given = keywords(covariance=covariance, mean=self.mean, range=self.range)
        return self.stated or f"{type(self).__name__}({given})"

    @abstractmethod
    def covariance_root(self, options: SolverOptions) -> Map:
        """C0^(1/2), accurate to `options.rtol`. It turns white noise into a draw. Collective."""

    @abstractmethod
    def precision_root(self, options: SolverOptions) -> Map:
        """C0^(−1/2), accurate to `options.rtol`. Collective."""

    def covariance_root_of_duals(self, options: SolverOptions) -> Map:
        """`covariance_root` for dual vectors. A prior may override it to save a mass solve."""
        root = self.covariance_root(options)
        return lambda duals: root(self.space.solve_mass(duals))

    def covariance_of_duals(self, options: SolverOptions) -> Map:
        """C0 as a map from dual vectors to vectors: the covariance matrix of the coefficients."""
        first, second = self.covariance_root_of_duals(options), self.covariance_root(options)
        return lambda duals: second(first(duals))

    def precision_to_duals(self, options: SolverOptions) -> Map:
        """C0⁻¹ as a map from vectors to dual vectors: the precision matrix of the coefficients."""
        root = self.precision_root(options)
        return lambda vectors: self.space.apply_mass(root(root(vectors)))

    def variances(
        self, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        """A capability: the variances to `options.rtol`, and a bound on their errors. Collective.

        They are those at this rank's free nodes, or at its points of an `evaluation`. The result is
        None if they are not known, or would take too much memory.
        """
        return None

    def require_finite_trace(self) -> None:
        """Refuse a covariance that is known to give no prior on L²."""
        if (C0 := self.operator) is not None and -C0.order <= (d := C0.space.dimension) / 2:
            raise InputError(
                f"alpha = {-C0.order:g} gives no prior on L² in {d}D: its draws "
                f"would have infinite variance; alpha must be above d/2 = {d / 2:g}"
            )

    @property
    def operator(self) -> Operator | None:
        """A capability: C0 as a power of an elliptic operator, which the fast solvers need."""
        return None

    @property
    def covariance_function(self) -> CovarianceFunction | None:
        """A capability: C0 as a function of pairs of points, which the kriging solver needs.

        That solver alone serves such a prior, whose roots therefore need not be symmetric.
        """
        return None

    def current(self) -> Self:
        """The prior for the values that its inputs have now; itself if they have not changed."""
        return self

    def frozen(self) -> Self:
        """The same prior, with a covariance that no longer follows its inputs."""
        return self

    def support(self) -> Affine:
        """The possible fields: a copy of the mean as it is now, plus a vector. Collective."""
        mean = None if self.mean is None else self.space.interpolate(self.mean, "the prior mean")
        return Affine(self.space, mean)


@dataclass(frozen=True, repr=False)
class OperatorPrior(GaussianMeasure):
    """A Gaussian measure whose covariance is an `Operator`. It also describes a field's noise."""

    covariance: Operator
    mean: GivenField | None = None
    range: float | None = None
    blend: float = field(default=0.0, compare=False, kw_only=True)
    stated: str | None = field(default=None, compare=False, kw_only=True)
    is_verified = True

    def __post_init__(self) -> None:
        if not isinstance(self.covariance, Operator):
            raise InputError("a covariance must be built from space.laplacian(), such as A0**-2")
        if self.covariance.order > 0:
            raise InputError(
                f"the covariance {self.covariance} is unbounded: give the covariance, which has "
                "a negative power, not the precision"
            )
        self.covariance.check("the covariance of the prior or the noise")
        (self.covariance**0.5).check("the square root of the covariance")
        object.__setattr__(self, "space", self.covariance.space)

    def covariance_root(self, options: SolverOptions) -> Map:
        return (self.covariance**0.5).action(options)

    def precision_root(self, options: SolverOptions) -> Map:
        return (self.covariance**-0.5).action(options)

    def covariance_root_of_duals(self, options: SolverOptions) -> Map:
        return (self.covariance**0.5).action(options, of_duals=True)

    def covariance_of_duals(self, options: SolverOptions) -> Map:
        return self.covariance.action(options, of_duals=True)

    def precision_to_duals(self, options: SolverOptions) -> Map:
        action = (self.covariance**-1).action(options)
        return lambda vectors: self.space.apply_mass(action(vectors))

    def variances(
        self, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        if (C0 := self.covariance).variable is not None:
            return None
        return C0.laplacian.kernel_diagonal(C0.symbol, options, evaluation)

    @property
    def operator(self) -> Operator:
        return self.covariance

    def current(self) -> Self:
        covariance = self.covariance.current()
        return self if covariance == self.covariance else replace(self, covariance=covariance)

    def frozen(self) -> Self:
        is_frozen = self.covariance.live is None
        return self if is_frozen else replace(self, covariance=self.covariance.frozen())
