"""Refusing a nonlinear model whose readings do not change with the unknowns."""

import numpy as np
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.solving.prepared import PreparedProblem
from bayes_fem.errors import InputError

# The search has not left the prior mean if the prior's penalty is below this.
_LEAST_PENALTY = 1e-6
# A smaller share of the readings is the rounding error of a solve.
_LEAST_CHANGE = 1e-9


def require_sensitivity(prepared: PreparedProblem, posterior: bf.Posterior) -> None:
    """Refuse a posterior that is the prior only because the model has no slope. Collective."""
    assert posterior.mode is not None
    if (point := posterior.mode.point).penalty > _LEAST_PENALTY:
        return
    assert posterior.conditioning is not None
    density, scale = point.density, max(posterior.tau, 1.0)
    (draw,) = posterior.conditioning.problem.sample_prior(1, prepared.seed, tau=scale)
    before, after = (
        np.concatenate(point.views.noiseless(density.data, u, density.options))
        for u in (point.field, draw)
    )
    size, change = (
        posterior.space.comm.allreduce(np.abs(x).max(initial=0), op=MPI.MAX)
        for x in (before, after - before)
    )
    if change <= _LEAST_CHANGE * size:
        raise insensitive(prepared)


def insensitive(prepared: PreparedProblem) -> InputError:
    """The error for readings that do not change with the unknowns."""
    names = " or ".join(prepared.unknowns)
    return InputError(
        f"{prepared.file.path}: forward: the readings do not change with {names} at the prior "
        "mean, so they can say nothing of it. A coefficient acts only on a state that something "
        "drives, and u is not added to the source once it is written: give a source, an initial "
        "state or walls that make the state vary"
    )
