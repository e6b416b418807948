"""How far the posterior is from a truth, on average over the noise."""

from dataclasses import dataclass

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import paired
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.solvers.equations import Forcing
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import FIRST_PROBES, Probes, estimate_traces
from bayes_fem.model.types import Field, GivenField
from bayes_fem.linalg.matrix import Array


@dataclass(frozen=True)
class Contraction:
    """The three parts of the squared posterior contraction E‖m − u†‖² + tr C."""

    bias: Field
    """The field E m − u†."""
    bias_squared: float
    """Exact."""
    noise_variance: Estimate[float]
    """E‖m − E m‖²."""
    spread: Estimate[float]
    """tr C."""
    total: Estimate[float]


def trace(covariance: Covariance, rtol: float, seed: int) -> Estimate[float]:
    equations, n = covariance.equations, covariance.n
    if exact := equations.space.exact_traces(equations):
        return Estimate(exact[0] / n, 0.0, True)

    def form(probes: Array) -> tuple[Array, Array]:
        found = covariance.respond(equations.space.pencil.load(probes))
        return np.transpose([found.work]), found.u

    return estimate_traces(Probes.of_fields(equations.space, seed), form, rtol)[0]


def contraction(
    covariance: Covariance,
    truth: GivenField,
    rtol: float,
    seed: int,
    prior_mean: GivenField = None,
    first_probes: int = FIRST_PROBES,
) -> Contraction:
    equations, n, options = covariance.equations, covariance.n, covariance.options
    space, pencil, sensors = equations.space, equations.space.pencil, equations.sensors
    if sensors is not None and sensors.covariates is not None:
        raise InputError(
            "the squared posterior contraction is not defined for sensors with a trend"
        )
    exact, prior = space.exact_traces(equations), Affine(space, prior_mean)

    # The bias is −λ B⁻¹ C0⁻¹ u†. Unlike E m − u†, this keeps its digits when it is small.
    loads = space.load(prior.less(truth), "the truth")[None]
    projection = pencil.unload(loads)
    whitened = (equations.C0**-0.5).action(options.tighter(1e-4))(projection)
    within = covariance.solver.solve(Forcing(prior=-whitened)).u
    # Boundary values of the truth are beyond any function of the space.
    bias = space.combined(
        [(1.0, prior.field(within[0] + projection[0], "")), (-1.0, truth)], "bias"
    )
    bias_squared = space.norm(bias) ** 2

    if exact:
        parts = [Estimate(value / n, 0.0, True) for value in (*exact, sum(exact))]
    else:
        whiten = (equations.C1**-0.5).action(options, covariance.solves)

        def forms(probes: Array) -> tuple[Array, Array]:
            found = covariance.respond(pencil.load(probes))
            if sensors is None:
                seen = whiten(found.state)
                noise = n * paired(space, pencil.load(seen), seen)
            else:
                seen = sensors.read(found.state)
                noise = n * paired(space, equations.weights * seen, seen)
            return np.transpose([found.work, noise, found.work + noise]), found.u

        parts = list(estimate_traces(Probes.of_fields(space, seed), forms, rtol, 0.0, first_probes))
    spread, noise_variance, both = parts
    total = Estimate(bias_squared + both.value, both.error, both.exact)
    return Contraction(bias, bias_squared, noise_variance, spread, total)
