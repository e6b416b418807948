"""How far the posterior is from a truth, on average over the noise."""

from dataclasses import dataclass, field

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.model.affine import Affine
from bayes_fem.model.batches import paired
from bayes_fem.model.types import Field, GivenField
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.traces import FIRST_PROBES, estimate_traces
from bayes_fem.solvers.equations import NormalEquations, RightHandSide


@dataclass(frozen=True)
class Contraction:
    """The three parts of the squared posterior contraction E‖m − u†‖² + tr C, for a truth u†.

    Attributes:
        bias: The field E m − u†.
        bias_squared: Its squared L² norm, which is exact.
        noise_variance: E‖m − E m‖².
        spread: tr C.
        total: The sum of the three.
    """

    bias: Field = field(repr=False)
    bias_squared: float
    noise_variance: Estimate[float]
    spread: Estimate[float]
    total: Estimate[float]


def exact_traces(equations: NormalEquations) -> tuple[float, float] | None:
    """tr B⁻¹ and tr B⁻¹HB⁻¹ with H = B − λC0⁻¹, if the basis diagonalises B."""
    parts = None if equations.structure is None else equations.structure.eigenvalues_of_parts()
    if parts is None:
        return None
    inverse = 1 / np.add(*parts)
    return float(inverse.sum()), float((parts[0] * inverse) @ inverse)


def contraction(
    covariance: Covariance,
    truth: GivenField,
    rtol: float,
    seed: int,
    prior_mean: GivenField = None,
    first_probes: int = FIRST_PROBES,
) -> Contraction:
    """The squared posterior contraction for data without a trend. Collective.

    Args:
        rtol: The standard error allowed in each trace that has to be estimated, as a share of it.
        first_probes: How many random probes to draw before that error is first looked at.
    """
    equations, n, options = covariance.equations, covariance.n, covariance.options
    space, fields = equations.space, Affine(equations.space, prior_mean)

    # The bias is −λ B⁻¹ C0⁻¹ u†. Unlike E m − u†, this keeps its digits when it is small.
    projection = space.solve_mass(space.dual(fields.less(truth), "the truth")[None])
    whitened = equations.prior.precision_root(options.tighter(1e-4).for_solves(1))(projection)
    within = covariance.solver.solve(RightHandSide(prior=-whitened)).u
    # Boundary values of the truth are beyond any function of the space.
    expected = fields.field(within[0] + projection[0], "")
    bias = space.combined([(1.0, expected), (-1.0, truth)], "bias")
    bias_squared = space.norm(bias) ** 2

    if exact := exact_traces(equations):
        parts = [Estimate(value / n, 0.0, True) for value in (*exact, sum(exact))]
    else:
        whiten, noise_space = equations.misfit.whitening(options), equations.misfit.noise_space

        def forms(probes: Array) -> tuple[Array, Array]:
            found = covariance.respond(space.apply_mass(probes))
            seen = whiten(found.state)
            noise = n * paired(space, noise_space.apply_mass(seen), seen)
            variances = found.quadratic_forms
            assert variances is not None
            return np.transpose([variances, noise, variances + noise]), found.u

        parts = list(estimate_traces(space, forms, options, rtol, seed, 0.0, first_probes))
    spread, noise_variance, both = parts
    total = Estimate(bias_squared + both.value, both.error, both.exact)
    return Contraction(bias, bias_squared, noise_variance, spread, total)
