"""The model y = A⁻¹u + ξ/√n, and conditioning it on data."""

import math
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any

from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.inference.contraction import Contraction, contraction
from bayes_fem.inference.covariance import Covariance
from bayes_fem.inference.equations import Forcing, NormalEquations
from bayes_fem.inference.gaussian import Gaussian, Stream
from bayes_fem.inference.observations import Readings
from bayes_fem.inference.operators import Operator
from bayes_fem.inference.posterior import Posterior
from bayes_fem.inference.samples import Samples
from bayes_fem.inference.traces import USUAL_PROBES
from bayes_fem.linalg.options import Method, SolverOptions
from bayes_fem.theory.exponents import Exponents, OutsideTheory


class InverseProblem:
    """Recover u ~ N(0, τ²C0) from y = A⁻¹u + ξ/√n with ξ ~ N(0, C1), or from sensors.

    Args:
        A: The differential operator; the data see its inverse. None means that they see u itself.
        prior: N(0, C0).
        noise: N(0, C1), for field data. None means white noise.
        rtol: The relative L² error allowed in the posterior mean, against exact arithmetic.
        method: "direct" factorises, "iterative" uses multigrid, "auto" takes the quicker.
        petsc_options: For the outer Krylov solver, such as {"ksp_monitor": None}.
        petsc_options_prefix: That solver also reads PETSc's global options with this prefix.
    """

    def __init__(
        self,
        *,
        A: Operator | None = None,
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
        if not isinstance(A, Operator | None):
            raise InputError("A must be built from space.laplacian(), such as A0 + q")
        self.space = prior.covariance.space
        identity = Operator(self.space, power=0.0)
        self.A, self.prior, self.noise = A or identity, prior, noise or Gaussian(identity)
        self.options = SolverOptions(rtol, method, dict(petsc_options or {}), petsc_options_prefix)
        if self.A.space is not self.space or self.noise.covariance.space is not self.space:
            raise InputError("A, the prior and the noise must be built on the same space")
        if self.A.order < 0:
            raise InputError(
                f"A = {self.A} has a negative power: the data see A⁻¹u, so give A itself"
            )
        self.A.check("A")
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

    def condition(self, data: Any, *, n: float | None = None, tau: float = 1.0) -> Posterior:
        """The posterior, with its mean solved for. Collective.

        Args:
            data: The observed field (a Function, UFL expression or function of x), or `Sensors`.
            n: The precision of the noise. Leave it out for sensors that have their own sd.
            tau: The scale of the prior.
        """
        sensors = data if isinstance(data, Readings) else None
        equations, n = self.equations(n, tau, sensors)
        if sensors is None:
            self._warn_without_rate()
            name = "the observed field"
            load, vector = self.space.load(data, name), self.space.vector(data, name)
            forcing = Forcing(data=load[None], likely_state=vector[None])
        elif sensors.values is None:
            raise InputError("the sensors have no values")
        else:
            forcing = Forcing(data=sensors.values[None, sensors.owned])
        return Posterior(equations, forcing, n, self.options)

    def spc(
        self,
        truth: Any,
        *,
        n: float | None = None,
        tau: float = 1.0,
        sensors: Readings | None = None,
        rtol: float = 0.005,
        seed: int = 0,
    ) -> Contraction:
        """As `Posterior.spc`, which needs no data."""
        equations, n = self.equations(n, tau, sensors)
        return contraction(Covariance(equations, n, self.options, USUAL_PROBES), truth, rtol, seed)

    def sample_prior(self, count: int, seed: int = 0, *, tau: float = 1.0) -> Samples:
        """Exact, independent samples of N(0, τ²C0)."""
        return Gaussian(_positive(tau, "tau") ** 2 * self.prior.covariance).sample(count, seed)

    def forward(self, u: Any) -> Any:
        """The state A⁻¹u."""
        # Inversion amplifies errors in simulated data, so they get more digits than the mean.
        inverse = (self.A**-1).action(self.options.tighter(1e-4))
        vector = self.space.pencil.unload(self.space.load(u, "the truth"))
        return self.space.function(inverse(vector), "state")

    def simulate(
        self, truth: Any, *, n: float | None = None, seed: int = 0, sensors: Readings | None = None
    ) -> Any:
        """Noisy data from a true u: a field, or the given sensors with values.

        One seed gives the same noise on any number of ranks.
        """
        n = self._precision(n, sensors)
        state = self.space.vector(self.forward(truth), "the state")
        if sensors is None:
            white = self.space.white_noise(seed, Stream.DATA_NOISE, [0])[0]
            noise = (self.noise.covariance**0.5).action(self.options)(white)
            return self.space.function(state + noise / math.sqrt(n), "data")
        noise = sensors.gathered(sensors.normals(seed, Stream.DATA_NOISE, range(1))[0])
        sd = n**-0.5 if sensors.sd is None else sensors.sd
        return sensors.with_values(sensors.gathered(sensors.read(state)) + sd * noise)

    def equations(
        self, n: float | None, tau: float, sensors: Readings | None = None
    ) -> tuple[NormalEquations, float]:
        """What the solvers are given, and n, which is 1 for sensors that have their own sd."""
        n, tau = self._precision(n, sensors), _positive(tau, "tau")
        if not 1e-200 < n * tau * tau < 1e200:
            raise InputError(f"n·tau² = {n * tau * tau:g} is outside the limits 1e-200 to 1e200")
        covariances = self.prior.covariance, self.noise.covariance
        return NormalEquations(self.A, *covariances, 1 / (n * tau**2), sensors), n

    def _precision(self, n: float | None, sensors: Readings | None) -> float:
        if sensors is not None:
            if sensors.space is not self.space:
                raise InputError("the sensors belong to another space than the problem")
            if (self.noise.covariance**-1).factors():
                raise InputError("sensors have independent errors: coloured noise is for fields")
            if sensors.sd is not None:
                if n is not None:
                    raise InputError("the sensors have their own sd, so n must be left out")
                return 1.0
        if n is None:
            raise InputError("n, the precision of the noise, is missing")
        return _positive(n, "n")

    def _warn_without_rate(self) -> None:
        try:
            Exponents.of(self).require_rate()
        except OutsideTheory as reason:
            warnings.warn(f"{reason}; the posterior is valid all the same", ModelWarning, 3)


def _positive(number: object, name: str) -> float:
    if not isinstance(number, Real) or not 0 < float(number) < math.inf:
        raise InputError(f"{name} must be a positive, finite number, not {number!r}")
    return float(number)
