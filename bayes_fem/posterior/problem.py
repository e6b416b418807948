"""The model y = A⁻¹u + ξ/√n, and conditioning it on data."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from bayes_fem.errors import InputError, ModelWarning, positive
from bayes_fem.model.affine import Affine
from bayes_fem.posterior.contraction import Contraction, contraction
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.solvers.equations import Forcing, NormalEquations
from bayes_fem.model.forward import Differential
from bayes_fem.posterior.gaussian import Gaussian, Stream
from bayes_fem.model.data import Readings
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.resolution import warn_if_too_coarse, warn_of_readings_on_walls
from bayes_fem.posterior.samples import Samples
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.model.types import Field, GivenField
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import Method, SolverOptions
from bayes_fem.theory.exponents import Exponents, OutsideTheory


class InverseProblem:
    """Recover u ~ N(0, τ²C0) from y = A⁻¹u + ξ/√n with ξ ~ N(0, C1), or from sensors.

    Args:
        A: The differential operator, built from `space.laplacian()`, or a PDE from `space.operator`
            or `space.advection_diffusion`. The data see its inverse. None means they see u itself.
        prior: N(mean, C0).
        noise: N(0, C1), for field data. None means white noise.
        rtol: The relative L² error allowed in the posterior mean, against exact arithmetic.
        method: "direct" factorises, "iterative" uses multigrid, "auto" takes the quicker.
        petsc_options: For the outer Krylov solver, such as {"ksp_monitor": None}.
        petsc_options_prefix: That solver also reads PETSc's global options with this prefix.
    """

    def __init__(
        self,
        *,
        A: Differential | None = None,
        prior: Gaussian,
        noise: Gaussian | None = None,
        rtol: float = 1e-6,
        method: Method = "auto",
        petsc_options: Mapping[str, object] | None = None,
        petsc_options_prefix: str = "bayes_fem_",
    ) -> None:
        if not isinstance(prior, Gaussian) or not isinstance(noise, Gaussian | None):
            raise InputError(
                "prior and noise must be Gaussians, such as Gaussian(covariance=A0**-2)"
            )
        self.options = SolverOptions(rtol, method, dict(petsc_options or {}), petsc_options_prefix)
        if not hasattr(A, "current") and A is not None:
            raise InputError("A must be built from space.laplacian(), or be a PDE of the space")
        self._given: tuple[Differential | None, Gaussian, Gaussian | None] | None = A, prior, noise
        self._seen: object = None
        self.refresh()

    def refresh(self) -> object:
        """Take over the values that the model's Constants and Functions have now. Collective.

        Every method does this first. So must a function that works with the attributes. What is
        returned compares equal for as long as the model stays the same.
        """
        if self._given is None:
            return self._seen
        A, prior, noise = self._given
        A, prior, noise = A and A.current(), prior.current(), noise and noise.current()
        mean = prior.covariance.space.fingerprint(prior.mean)
        seen = A and A.frozen(), prior.covariance, mean, noise and noise.covariance
        if seen != self._seen:
            self._adopt(A, prior, noise)
            self._seen = seen
        return seen

    def frozen(self) -> "InverseProblem":
        """The problem as it is now, unaffected by later changes to its inputs. Collective."""
        self.refresh()
        fixed = copy.copy(self)
        fixed._given, fixed.A = None, self.A.frozen()
        fixed.prior = Gaussian(self.prior.covariance.frozen(), self.fields.base, self.prior.range)
        fixed.noise = Gaussian(self.noise.covariance.frozen())
        return fixed

    def _adopt(self, A: Differential | None, prior: Gaussian, noise: Gaussian | None) -> None:
        self.space, self.prior = prior.covariance.space, prior
        self.fields = prior.affine()
        """The possible fields u: the prior mean, plus a vector."""
        self.__dict__.pop("states", None)
        identity = Operator(self.space, power=0.0)
        self.A: Any = self._checked(identity if A is None else A)
        self.noise = Gaussian(self._checked(identity if noise is None else noise.covariance))
        if self.A.order < 0:
            raise InputError(
                f"A = {self.A} has a negative power: the data see A⁻¹u, so give A itself"
            )
        if self._is_coloured and not (self.A.space is self.noise.covariance.space is self.space):
            raise InputError("for coloured noise, build A, the prior and the noise from one A0")
        if noise is not None and noise.mean is not None:
            raise InputError("the noise must have the mean zero: subtract it from the data")
        alpha, least = -prior.covariance.order, self.space.dimension / 2
        if alpha <= least:
            raise InputError(
                f"alpha = {alpha:g} gives no prior on L² in {self.space.dimension}D: its draws "
                f"would have infinite variance; alpha must be above d/2 = {least:g}"
            )

    def __repr__(self) -> str:
        return (
            f"InverseProblem(A={self.A}, C0={self.prior.covariance}, "
            f"C1={self.noise.covariance}, on {self.space})"
        )

    def condition(
        self, data: GivenField | Readings, *, n: float | None = None, tau: float = 1.0
    ) -> Posterior:
        """The posterior, with its mean solved for. Collective.

        Args:
            data: The observed field (a Function, UFL expression or function of x), or `Sensors`.
            n: The precision of the noise. Leave it out for sensors that have their own sd.
            tau: The scale of the prior.
        """
        self.refresh()
        if not isinstance(data, Readings):
            self._warn_without_rate()
            if self.A.space is not self.space:
                data = self.space.everywhere().observing(data)
        if isinstance(data, Readings):
            equations, n = self.equations(n, tau, self.less_known_state(data))
            assert equations.sensors is not None
            warn_of_readings_on_walls(data.on(self.A.space))
            forcing = Forcing(data=equations.sensors.owned_values[None])
        else:
            equations, n = self.equations(n, tau)
            field = self.states.less(self.space.interpolate(data, "the observed field"))
            load, vector = self.space.load(field, ""), self.space.vector(field, "")
            forcing = Forcing(data=load[None], likely_state=vector[None])
        warn_if_too_coarse(equations, self.prior.range)
        return Posterior(
            equations, forcing, n, self.options, {"u": self.fields, "state": self.states}
        )

    def spc(
        self,
        truth: GivenField,
        *,
        n: float | None = None,
        tau: float = 1.0,
        sensors: Readings | None = None,
        rtol: float = 0.005,
        seed: int = 0,
    ) -> Contraction:
        """As `Posterior.spc`, which needs no data."""
        self.refresh()
        equations, n = self.equations(n, tau, sensors)
        return contraction(
            Covariance(equations, n, self.options, USUAL_PROBES), truth, rtol, seed, self.prior.mean
        )

    def sample_prior(self, count: int, seed: int | None = None, *, tau: float = 1.0) -> Samples:
        """Exact, independent samples of N(mean, τ²C0); fresh ones without a seed."""
        self.refresh()
        covariance = positive(tau, "tau") ** 2 * self.prior.covariance
        return Gaussian(covariance, self.prior.mean).sample(count, seed)

    def forward(self, u: GivenField) -> Field:
        """The state A⁻¹u, with any known source and boundary values."""
        self.refresh()
        return self.states.field(self._response(self.fields.less(u)), "state")

    @cached_property
    def states(self) -> Affine:
        """The possible states: that of the prior mean, plus a vector."""
        known, mean = Affine(self.A.space, self.A.particular), self.fields.base
        if mean is None:
            return known
        if not self.A.factors():
            return Affine(self.space, mean)
        return Affine(self.A.space, known.field(self._response(mean), "state"))

    def simulate(
        self,
        truth: GivenField,
        *,
        n: float | None = None,
        seed: int | None = None,
        sensors: Readings | None = None,
    ) -> Any:
        """Noisy data from a true u: a field, or the given sensors with values.

        One seed gives the same noise on any number of ranks. Without one the noise is fresh.
        """
        self.refresh()
        n, space = self._precision(n, sensors), self.A.space
        seed = random.chosen_seed(seed, space.comm)
        state = self._response(self.fields.less(truth))
        if sensors is None:
            noise = space.white_noise(seed, Stream.DATA_NOISE, [0])[0]
            if self._is_coloured:
                noise = (self.noise.covariance**0.5).action(self.options)(noise)
            return self.states.field(state + noise / math.sqrt(n), "data")
        exact = self.states.owned_readings(sensors.on(space), state)
        return sensors.with_owned_values(exact + sensors.errors(n, seed, Stream.DATA_NOISE))

    def less_known_state(self, sensors: Readings) -> Readings:
        """The readings without what the prior mean, known sources and boundary values explain."""
        values = sensors.owned_values
        if self.states.base is None:
            return sensors
        known = sensors.on(self.A.space).read_field(self.states.base)
        return sensors.with_owned_values(values - known)

    def equations(
        self, n: float | None, tau: float, sensors: Readings | None = None
    ) -> tuple[NormalEquations, float]:
        """What the solvers are given, and n, which is 1 for sensors that have their own sd."""
        n, tau = self._precision(n, sensors), positive(tau, "tau")
        if not 1e-200 < n * tau * tau < 1e200:
            raise InputError(f"n·tau² = {n * tau * tau:g} is outside the limits 1e-200 to 1e200")
        if sensors is not None:
            sensors = sensors.on(self.A.space).decorrelated()
        elif self.A.space is not self.space:
            sensors = self.space.everywhere().on(self.A.space)
        operators = self.A.frozen(), self.prior.covariance.frozen(), self.noise.covariance.frozen()
        return NormalEquations(*operators, 1 / (n * tau**2), sensors), n

    @property
    def _is_coloured(self) -> bool:
        return bool((self.noise.covariance**-1).factors())

    def _checked(self, operator: Any) -> Any:
        if not self.space.has_nodes_of(operator.space):
            raise InputError("A, the prior and the noise must be built on the same space")
        if not isinstance(operator, Operator):
            return operator
        operator.check("A")
        # A multiple of the identity has no walls of its own.
        is_multiple = operator.order == 0 and operator.variable is None
        return replace(operator.frozen(), space=self.space) if is_multiple else operator

    def _response(self, u: GivenField) -> Array:
        # Inversion amplifies errors in simulated data, so they get more digits than the mean.
        inverse = self.A.frozen().inverse(self.options.tighter(1e-4), 1)
        return inverse.solve(self.A.space.load(u, "the truth"))

    def _precision(self, n: float | None, sensors: Readings | None) -> float:
        if sensors is not None:
            if self._is_coloured:
                raise InputError("coloured noise is for fields; sensors take a correlation matrix")
            if sensors.sd is not None:
                if n is not None:
                    raise InputError("the sensors have their own sd, so n must be left out")
                return 1.0
        if n is None:
            raise InputError("n, the precision of the noise, is missing")
        return positive(n, "n")

    def _warn_without_rate(self) -> None:
        try:
            Exponents.of(self).require_rate()
        except OutsideTheory as reason:
            warnings.warn(f"{reason}; the posterior is valid all the same", ModelWarning, 3)
