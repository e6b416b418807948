"""Mode, Laplace approximation and sd field of a coefficient, beside hIPPYlibx if it is found."""

import importlib.util
import resource
from dataclasses import replace

import bayes_fem as bf
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.batches import paired
from benchmarks.cases import heading, report, timed
from benchmarks.heads import CASES, Heads


def run(case: Heads, sd_rtol: float = 0.03, **options: object) -> tuple[float, float, bf.Posterior]:
    """The seconds for the posterior and for its sd field, without compiling forms."""
    replace(case, cells=4, sd=0.1).posterior()
    assert case.data is not None
    seconds, posterior = timed(lambda: case.posterior(**options))
    return seconds, timed(lambda: posterior.std(rtol=sd_rtol))[0], posterior


def distance(posterior: bf.Posterior, nodal_values: Array) -> float:
    """That of a field from the mode, in posterior sd."""
    difference = nodal_values - posterior.mean.x.array
    dual = posterior.precision_action(1)(difference)
    return float(paired(posterior.space, dual, difference)) ** 0.5


def against_peer(large: bool) -> None:
    """On one rank. Without `large`, the peer leaves out the rows that take it minutes."""
    has_peer = importlib.util.find_spec("hippylibX") is not None
    columns = ["Newton steps", "Solver", "Mode and Laplace, s", "sd field, s"]
    of_peer = ["Its mode, s (CG steps)", "Its Laplace, s (rank)", "Its error, sd", "Ratio"]
    heading("A coefficient from heads", "State unknowns; data", *columns, *of_peer * has_peer)
    for case in CASES:
        first, second, posterior = run(case)
        cells = [case.name, posterior.mode.steps, posterior.solver, first, second]
        if has_peer and (large or case.rank < 100):
            mode, laplace, steps, values = case.by_hippylibx()
            cells += [f"{mode:.3g} ({steps})", f"{laplace:.3g} ({case.rank})"]
            error = distance(posterior, values)
            cells += [error, f"{(mode + laplace) / (first + second):.1f}×"]
            if error > 0.01:
                # The search stops at the root of rtol, in sd.
                seconds = sum(run(case, rtol=min(error**2, 0.25))[:2])
                cells[-1] += f" ({(mode + laplace) / seconds:.1f}× at its accuracy)"
        report(*cells)


def steps(large: bool) -> None:
    """How their number depends on the mesh and on the noise."""
    sds, sizes = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6), (32, 64, 128, 256)[: 3 + large]
    heading("Newton steps for 50 sensors", "Unknowns", *(f"sd {sd:g}" for sd in sds))
    for cells in sizes:
        cases = (Heads("", cells, sd, 50, degree=1) for sd in sds)
        report((cells + 1) ** 2, *(case.posterior().mode.steps for case in cases))


def largest(dimension: int) -> None:
    """The peak memory is that of the process, so each of these needs a run of its own."""
    cells, sensors, rtol = {2: (1000, 50, 0.03), 3: (62, 20, 0.15)}[dimension]
    case = Heads("", cells, 5e-3, sensors, dimension=dimension, degree=1)
    first, second, posterior = run(case, rtol, memory=12)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    columns = "Newton steps", "Mode and Laplace, s", f"sd field to {rtol:g}, s", "Peak GB"
    heading(f"{dimension}D, {sensors} sensors", "Unknowns", *columns)
    report(posterior.space.size, posterior.mode.steps, first, second, peak)


def nonlinear(large: bool) -> None:
    against_peer(large)
    steps(large)
