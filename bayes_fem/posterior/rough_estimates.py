"""The variances and the trace of a posterior for readings, from `RoughSamples`."""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.column_matrix import ColumnMatrix
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.posterior.estimate import Estimate
from bayes_fem.posterior.probes import FEWEST_PROBES, mean_squares
from bayes_fem.posterior.rough_model import as_double_rows
from bayes_fem.posterior.rough_samples import RoughSamples
from bayes_fem.posterior.view import View
from bayes_fem.progress import progress_bar
from bayes_fem.solvers.equations import NormalEquations

# The errors of the rough maps add up to at most this share of the tolerance. They differ in sign,
# so the variance is taken to err by as much, and not by twice that.
_BIAS = 0.5
# A trace to 0.5% usually takes so many samples. Past the limit a few modes hold most of it, and
# probes that deflate those are quicker.
_USUAL_DRAWS, _MOST_DRAWS = 300, 3000


def rough_variance(
    equations: NormalEquations, n: float, view: View, options: SolverOptions, rtol: float, seed: int
) -> Estimate[Array] | None:
    """The variance at this rank's free nodes, with the sd to a share rtol at each. Collective.

    It is None if `options.solves` samples by the planned solver are quicker, or rough ones fail.
    """
    space, bias = view.space(equations), _BIAS * rtol
    if space.mass is None:
        return None
    if (samples := RoughSamples.if_quicker(equations, options, bias, options.solves)) is None:
        return None
    model, push = samples.model, view.map(equations, options).apply

    def field(signs: NDArray) -> NDArray:
        if view.model is not None:
            return push(as_double_rows(model.u(signs))).T
        return model.u(signs) if view.block == "u" else model.state(model.u(signs))

    size = (model.size if view.block == "u" else model.state_size) ** 2 / n
    with suppress(ConvergenceError):
        squares = (np.square(each, dtype=float) for each in samples.blocks(field, seed))
        # The square of a weighted sum of signs scatters no more than that of a Gaussian.
        if found := mean_squares(space, squares, rtol, bias, most_scatter=2):
            return replace(found, value=size * found.value, error=size * found.error)
    return None


def rough_trace(
    equations: NormalEquations, n: float, options: SolverOptions, rtol: float, seed: int
) -> Estimate[float] | None:
    """tr C, with a standard error of at most a share rtol. Collective.

    It is None if `options.solves` probes by the planned solver are quicker, or rough samples fail.
    """
    space, bias, squares = equations.space, _BIAS * rtol, np.zeros(0)
    if (samples := RoughSamples.if_quicker(equations, options, bias, _USUAL_DRAWS)) is None:
        return None
    assert space.mass is not None
    model, unit = samples.model, space.size / space.volume
    mass = ColumnMatrix.of(space.mass, model.kind, unit)
    with suppress(ConvergenceError), progress_bar("probes") as task:
        for u in samples.blocks(model.u, seed):
            squares = np.append(squares, space.comm.allreduce(np.sum(u * (mass @ u), 0, float)))
            task.update(drawn := len(squares))
            scatter = squares.var(ddof=1) / squares.mean() ** 2
            if (needed := scatter / (rtol**2 - bias**2)) > _MOST_DRAWS * max(0.005 / rtol, 1) ** 2:
                break
            if drawn >= max(needed, FEWEST_PROBES):
                trace = float(squares.mean()) * model.size**2 / unit / n
                return Estimate(trace, trace * math.sqrt(scatter / drawn + bias**2), False)
    return None
