"""The marginal likelihood. For m data beyond those that a trend takes,

    log p(y | n, λ) = constant + (m log n − n Q(λ) − D(λ)) / 2.

Q is the least sum of misfit and penalty, over n. D is log det(C0 B / λ), plus the log determinant
that integrating out the trend leaves.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayes_fem.linalg import random
from bayes_fem.linalg.costs import factor_bytes
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.determinant import log_determinant
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.trend import DetrendedData, data_products, eliminate_trend
from bayes_fem.solvers.block import BlockFactors
from bayes_fem.solvers.equations import RightHandSide
from bayes_fem.solvers.plan import plan, solver_for
from bayes_fem.solvers.solver import Solver

type Numbers = float | Array

# These leave the slope of the evidence open by half a standard error of log λ.
_PROBES = 4


class EvidenceTerms(NamedTuple):
    """Q and D, at one λ or at each of several."""

    square: Numbers
    determinant: Numbers


def evidence_solver(problem: LinearProblem, lam: float, with_determinant: bool) -> Solver:
    """A solver for `solved_terms`. It gets extra digits, as Q is a small rest of larger terms.

    If `log_determinant` is to follow and needs the block factors, they serve the solve too.
    """
    options = problem.options.tighter(1e-4).for_solves(len(problem.data.covariates) + 1)
    equations, space = problem.equations.with_lam(lam), problem.equations.space
    structure = equations.structure
    if with_determinant and structure and structure.sparse_factors and options.method == "auto":
        needed = factor_bytes(space.size, len(structure.sparse_factors), space.dimension)
        fits = needed < options.budget(space.comm).optional_factors
        if fits and plan(equations, options.for_solves(0), "determinant").solver is BlockFactors:
            options = replace(options, solver=BlockFactors.name)
    return solver_for(equations, options)


def solved_terms(solver: Solver, data: DetrendedData) -> EvidenceTerms:
    """Q, and the trend's part of D, at the solver's λ. Collective."""
    left = eliminate_trend(data_products(solver, data.rows), len(data.basis))
    return EvidenceTerms(data.scale**2 * float(left.products[0, 0]), left.log_determinant)


class NoiseShares(NamedTuple):
    """What the noise accounts for at one λ, which gives the slopes of Q and D in log λ.

    P is the precision matrix of the weighted readings, over n, with the trend integrated out.
    The slope of Q is Q − `misfit`, and that of D is tr P − m.

    Attributes:
        misfit: The part of Q that is not penalty.
        trace, trace_of_square: tr P and tr P², estimated from so many `probes`.
    """

    misfit: float
    trace: float
    trace_of_square: float
    probes: int


def terms_and_shares(
    solver: Solver, data: DetrendedData, seed: int
) -> tuple[EvidenceTerms, NoiseShares]:
    """`solved_terms` for readings, with random probes among the right-hand sides. Collective."""
    term, count, rows = solver.equations.readings, len(data.basis), data.rows.data
    assert term is not None and rows is not None
    keys = random.keys_of(term.observation.owned)
    # One tolerance holds for all the solves, so the probes are as large as the data.
    size = math.sqrt(data.total / len(term)) / data.scale
    probes = size * np.sign(random.normals(keys, seed, Stream.PROBE, range(_PROBES)))
    rhs = RightHandSide(data=(rows := np.vstack([rows, probes / np.sqrt(term.weights)])))
    means = solver.solve(rhs)
    left = eliminate_trend(data_products(solver, rhs, means), count)
    residuals = rows - term.apply(means.state)
    residuals = residuals[count:] - left.amplitudes @ residuals[:count]
    misfits = term.space.comm.allreduce(residuals**2 @ term.weights)
    squares = left.products.diagonal()
    trace, of_square = (float(each[1:].mean()) / size**2 for each in (squares, misfits))
    shares = NoiseShares(data.scale**2 * float(misfits[0]), trace, of_square, _PROBES)
    return EvidenceTerms(data.scale**2 * float(squares[0]), left.log_determinant), shares


class LogDensity:
    """log p(y | n, λ) as a function of Q, D and log n. Only creating it is collective.

    A field has a density only relative to that of pure noise; the logarithm of that is log Z.
    """

    def __init__(self, problem: LinearProblem) -> None:
        data = problem.detrended
        self.count, self._total = data.count, data.total if problem.data.is_field else None
        of_weights = problem.data.term.log_precision - data.count * math.log(math.tau)
        self._constant = of_weights / 2 - data.log_volume

    def __call__(self, terms: EvidenceTerms, log_n: Numbers) -> Numbers:
        """For a field, this is right only up to a term that depends on n and the data alone."""
        exponent = self.count * log_n - np.exp(log_n) * terms.square - terms.determinant
        return self._constant + exponent / 2

    def estimate(self, terms: EvidenceTerms, log_n: float, error: float) -> Estimate[float]:
        """The log evidence, or log Z for a field, given the standard `error` of D."""
        value = self(terms, log_n)
        if self._total is not None:
            value = (math.exp(log_n) * (self._total - terms.square) - terms.determinant) / 2
        return Estimate(float(value), error / 2, error == 0)


def log_evidence(problem: LinearProblem, rtol: float, seed: int) -> Estimate[float]:
    """The log evidence, or log Z for a field. `rtol` is for its determinant. Collective."""
    solver = evidence_solver(problem, problem.equations.lam, with_determinant=True)
    square, of_trend = solved_terms(solver, problem.detrended)
    determinant = log_determinant(problem.equations, problem.options, rtol, seed, solver)
    terms = EvidenceTerms(square, determinant.value + of_trend)
    return LogDensity(problem).estimate(terms, math.log(problem.n), determinant.error)
