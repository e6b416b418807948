"""log det(I + C0 H / λ): twice the information that the data are expected to give."""

import math
from dataclasses import replace

import numpy as np

from bayes_fem.model.batches import blocks, orthonormal_basis, paired
from bayes_fem.solvers.equations import Forcing, NormalEquations, Solver
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.solvers.low_rank import LowRankSolver, thin_svd
from bayes_fem.posterior.traces import FIRST_PROBES, Probes, estimate_traces
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions

_LARGEST_DENSE = 1000
# The integrand is analytic within π of the real axis, so this rule errs by less than 1e-4.
_PANEL_LENGTH, _NODES_PER_PANEL, _QUADRATURE_ERROR = 5.0, 4, 1e-4


def log_determinant(
    equations: NormalEquations,
    options: SolverOptions,
    rtol: float,
    seed: int,
    solver: Solver | None = None,
) -> Estimate[float]:
    """A solver that has solved these equations may lend its factors."""
    exact = equations.space.exact_log_determinant(equations, solver)
    if exact is None and LowRankSolver.fits(equations):
        exact = LowRankSolver(equations, options, solves=0).log_determinant
    if (
        exact is None
        and equations.sensors is None
        and equations.space.pencil.size <= _LARGEST_DENSE
    ):
        exact = _from_basis(equations, options)
    return (
        _by_quadrature(equations, options, rtol, seed)
        if exact is None
        else Estimate(exact, 0.0, True)
    )


def _from_basis(equations: NormalEquations, options: SolverOptions) -> float:
    space, pencil = equations.space, equations.space.pencil
    vectors = np.vstack(
        [orthonormal_basis(space, each) for each in blocks(space, 0, pencil.size, "modes")]
    )
    for operator in (equations.C1**-0.5, equations.A**-1, equations.C0**0.5):
        vectors = operator.action(options.tighter(1e-4), pencil.size)(vectors)
    gains = thin_svd(space, vectors)[1]
    return float(np.log1p(gains**2 / equations.lam).sum())


def _by_quadrature(
    equations: NormalEquations, options: SolverOptions, rtol: float, seed: int
) -> Estimate[float]:
    """Integrate the degrees of freedom tr(B⁻¹H), its derivative, over log λ up to infinity."""
    # Beyond this the data determine no mode, and the integrand falls like 1/λ.
    length = max(math.log(equations.mean_density / equations.weight_for_modes(0.25)), 0) + 5
    panels = math.ceil(length / _PANEL_LENGTH)
    nodes, weights = np.polynomial.legendre.leggauss(_NODES_PER_PANEL)
    offsets = (np.arange(panels)[:, None] + (nodes + 1) / 2).ravel() * length / panels
    total, variance = 0.0, 0.0
    rule = zip(
        [*offsets, length], [*np.tile(weights, panels) * length / panels / 2, 1.0], strict=True
    )
    for index, (offset, weight) in enumerate(rule):
        weaker = replace(equations, lam=equations.lam * math.exp(offset))
        share = rtol * total / (2 * weight * math.sqrt(len(offsets)))
        freedom = degrees_of_freedom(weaker, options, rtol, share, seed * 1000 + index)
        total += weight * freedom.value
        variance += (weight * freedom.error) ** 2
    return Estimate(total, math.hypot(math.sqrt(variance), _QUADRATURE_ERROR * total), False)


def degrees_of_freedom(
    equations: NormalEquations, options: SolverOptions, rtol: float, atol: float, seed: int
) -> Estimate[float]:
    """tr(B⁻¹H): the number of modes that the data determine."""
    space, sensors = equations.space, equations.sensors
    loose = SolverOptions(max(options.rtol, rtol / 100), options.method)
    solver = space.solver(equations, loose, FIRST_PROBES)
    whiten = (equations.C1**-0.5).action(loose, FIRST_PROBES)
    probes = Probes.of_fields(space, seed) if sensors is None else Probes.of_readings(sensors, seed)

    def form(block: Array) -> tuple[Array, Array]:
        if sensors is None:
            image = whiten(solver.solve(Forcing(noise=block)).state)
        else:
            roots = np.sqrt(equations.weights)
            image = roots * sensors.read(solver.solve(Forcing(data=block / roots)).state)
        return paired(space, probes.load(block), image)[:, None], image

    return estimate_traces(probes, form, rtol, atol)[0]
