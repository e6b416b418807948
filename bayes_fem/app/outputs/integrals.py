"""What `solve` reports of the integrals in `[output.functionals]`."""

import logging
import math
import warnings
from typing import Any

import numpy as np
from dolfinx import fem
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.building.functionals import Functional
from bayes_fem.app.reporting.report import Report, summarise
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.model.forward import Of

_log = logging.getLogger(__name__)

# An independent error of this share of an sd widens that by 5%.
_COARSE_QUADRATURE = 0.3
# A smaller error from the integral of a weight, as a share of the sd, is not worth carrying.
_NEGLIGIBLE_ERROR = 0.05


def functional_of(solved: SolvedProblem, functional: Functional) -> tuple[Any, Any, float]:
    """Its distribution, and the results of its `integral`. Collective."""
    with solved.file.blaming(functional.key):
        form, error = functional.integral(functional.V)
        if (found := solved.kept_draws(functional.key)) is None:
            mapped = solved.mapped_at(solved.output.functionals[functional.name].time)
            found = mapped.functional(form, of=functional.of)
    return found, form, error


def functionals(solved: SolvedProblem, report: Report) -> None:
    """Report the posterior of each. Collective."""
    rows, level, is_exact = {}, solved.output.level, True
    for functional in solved.functionals:
        _log.info("computing the functional %s", functional.name)
        found, form, error = functional_of(solved, functional)
        if not (found.mean or found.sd):
            warnings.warn(
                f"the functional {functional.name!r} is zero whatever the data say: check that its "
                "weight is not zero on the whole domain",
                ModelWarning,
                stacklevel=1,
            )
        if isinstance(solved.posterior.space, bf.MeshFreeSpace) and found.sd:
            _check_quadrature(
                functional.name,
                solved.posterior.space.quadrature_sd(solved.representative, form) / found.sd,
            )
        if (
            error := error * _largest_mean(solved.laplace or solved, functional.of)
        ) > _NEGLIGIBLE_ERROR * found.sd:
            warnings.warn(
                f"the weight of the functional {functional.name!r} is hard to integrate, which "
                f"leaves an error of about {error:.2g}; its sd and interval include that",
                ModelWarning,
                stacklevel=1,
            )
            found, is_exact = bf.Normal(found.mean, math.hypot(found.sd, error)), False
        rows[functional.name] = {key: float(x) for key, x in summarise(found, level).items()}
    if rows:
        title = "Without the trend, " * solved.maps_residual_only
        report.put_named(solved.key("functionals"), rows, level, title)
    if not is_exact:
        report.put_accuracy(solved.key("functionals"), "estimated")


def _largest_mean(solved: SolvedProblem, of: Of) -> float:
    is_predicted = solved.predicts and not solved.is_timed
    mean = solved.mapped.mean if is_predicted else solved.posterior.mean_of(of)
    values = mean.x.array if isinstance(mean, fem.Function) else mean.values
    return solved.space.comm.allreduce(np.abs(values).max(initial=0), op=MPI.MAX)


def _check_quadrature(name: str, share: float) -> None:
    if share > _COARSE_QUADRATURE:
        warnings.warn(
            f"the functional {name!r} is a sum over too few points: that may move it by about "
            f"{share:.2g} of its sd, and widens its interval; set a smaller mesh.size",
            ModelWarning,
            stacklevel=1,
        )
