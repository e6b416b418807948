"""What `solve` reports of how the posterior was found, and of how good that is."""

import logging
import math
import warnings
from dataclasses import asdict
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.app.outputs import predictions, values
from bayes_fem.app.outputs.formulas import quantities_of
from bayes_fem.app.outputs.integrals import functional_of
from bayes_fem.app.outputs.physical_integrals import checked_integrals
from bayes_fem.app.outputs.subjects import subjects_of, unknowns_of
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.io.results_folder.writer import file_stem

_log = logging.getLogger(__name__)

LAPLACE = "Laplace's approximation"
# The prior allows an unknown to be so many of its typical sd from its mean, which draws show.
_REACH, _PRIOR_DRAWS = 4, 16


def label(solved: SolvedProblem, report: Report) -> None:
    """Name the method, and mark the results that follow as exact or not. Collective."""
    problem = solved.file.problem
    if problem.is_gaussian:
        report.put("inference.method", "exact")
        if problem.inference.method == "mcmc":
            report.lines.append("The posterior is Gaussian, so it is found exactly, without MCMC.")
        return
    mode = solved.representative.mode
    assert mode is not None
    report.put("inference", {"method": problem.inference.method})
    report.put("inference.mode", {"steps": mode.steps, "error": float(mode.error)})
    report.exactly, report.is_approximated = f"by {LAPLACE}", True
    if solved.sampled:
        report.usual_accuracy = "estimated"


def quality(solved: SolvedProblem, report: Report) -> None:
    """Report the chains' diagnostics, or the measured error of the approximation. Collective."""
    if solved.file.problem.is_gaussian:
        return
    _check_terms(solved)
    if solved.sampled:
        diagnostics = solved.sampled.diagnostics
        text = f"the exact posterior, by MCMC: {diagnostics}"
        report.summary["inference"] |= asdict(diagnostics)
        report.draws = _draws(solved)
    else:
        _log.info("measuring the error of the Laplace approximation")
        error = solved.posterior.laplace_error()
        sizes = {key: getattr(error, key) for key in ("mean", "std", "worst_mean", "worst_std")}
        report.put("inference.quality", error.verdict)
        report.put(
            "inference.error", {k: x if math.isfinite(x) else None for k, x in sizes.items()}
        )
        text = f"a Gaussian at the mode, which is reported as the mean; {error}"
        if error.verdict != "good":
            warnings.warn(f"the results are approximate, and {error}", ModelWarning, stacklevel=1)
            text += ' (inference.method = "mcmc")'
    report.put("inference.description", text)
    report.lines.insert(0, f"Posterior: {text}.")


def reported_draws(solved: SolvedProblem) -> dict[str, Any]:
    """The draws of all that a sampled problem reports besides its fields, by key. Collective."""
    found = {x.key: functional_of(solved, x)[0] for x in solved.functionals}
    for each in subjects_of(solved):
        if each.name in solved.probes_of and (solved.file.problem.forward or each.is_state):
            found[predictions.key_of(each)] = predictions.distribution(solved, each)[1]
    return found


def transform_to_favour(solved: SolvedProblem) -> Any:
    """The first physical quantity, if the only unknown is steady and gives it. Collective."""
    # A mistake in these must not be found only after the chains have run.
    checked_integrals(solved)
    quantities = [x for x in quantities_of(solved) if not x.subject.is_state and not x.has_trend]
    if solved.is_joint or not quantities or quantities[0].subject.varies or quantities[0].variables:
        return None
    return quantities[0].transform()


def _draws(solved: SolvedProblem) -> dict[str, Any]:
    """Those for draws.nc, each of one number or of one for each output point."""
    sampled, found = solved.posterior, {}
    for each in subjects_of(solved):
        if each.name in solved.probes_of:
            rows, draws = predictions.distribution(solved, each)
            found[each.name] = predictions.at_all_points(solved, rows, draws.values)
        if each.labels and not (each.varies or each.is_state):
            columns = np.moveaxis(values.distribution_of(solved, each)[0].values, -1, 0)
            found |= dict(zip((f"value_{x}" for x in values.names_of(each)), columns, strict=True))
    columns = np.moveaxis(sampled.coefficients.values, -1, 0)
    found |= {
        f"trend_{x}": own for x, own in zip(solved.file.problem.prior.trend, columns, strict=True)
    }
    found |= {f"functional_{x.name}": sampled.quantities[x.key].values for x in solved.functionals}
    named = {"misfit": sampled.misfit.values}
    for name, own in found.items():
        name = file_stem(name)
        while name in (*named, "chain", "draw", "point"):
            name += "_"
        named[name] = own
    return named


def _check_terms(solved: SolvedProblem) -> None:
    """Warn of expressions that lose their sign, or turn, among likely values of the unknowns."""
    if not solved.file.problem.nonlinear_terms:
        return
    given, subjects = solved.conditioning, {each.name: each for each in unknowns_of(solved)}
    space, comm = given.problem.space.whole, solved.space.comm
    base = space.interpolate(
        0.0 if (mean := given.problem.fields.base) is None else mean, "the mean"
    )

    def reach(name: str) -> float:
        def changes(field: Any) -> Any:
            moved, own = space.combined([(1.0, field), (-1.0, base)]), subjects[name]
            return own.part_of(moved, solved.knots[-1] if own.varies else None).x.array

        draws = given.problem.sample_prior(_PRIOR_DRAWS, solved.seed, tau=given.tau)
        squares = sum(changes(each) ** 2 for each in draws) / _PRIOR_DRAWS
        total, count = comm.allreduce(np.array([np.sum(squares), np.count_nonzero(squares)]))
        at_mode = np.abs(changes(solved.representative.mean)).max(initial=0)
        return max(_REACH * math.sqrt(total / max(count, 1)), comm.allreduce(at_mode, op=MPI.MAX))

    solved.model.term_checks.warn_within(reach)
