"""How each kind of model grows with its size, from a problem file and in Python, on 1 and 2 ranks.

`python -m benchmarks.growth [NAME ...]` prints the seconds of some features on the ranks it has.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.parallel import on_root
from benchmarks import growth_files, growth_programs
from benchmarks.cases import WORLD, heading, report, timed


class Feature(NamedTuple):
    """A function of this name in `growth_files`, `growth_programs` or both takes the size."""

    name: str
    title: str
    size: int = 3000
    unit: str = "nodes"
    command: tuple[str, ...] = ("solve",)


FEATURES = (
    Feature("mesh_error", "A source, with the mesh's error"),
    Feature("adaptation", "Refining to a limit", 2000),
    Feature("refinement", "`refine`", 600, command=("refine",)),
    Feature("advection", "Strong advection"),
    Feature("boreholes", "Kriging in 3D, anisotropy fitted", 200, "readings"),
    Feature("rasters", "Kriging onto a raster", 10_000, "cells"),
    Feature("rays", "Rays on 6,000 nodes", 400, "rays"),
    Feature("rays_by_nodes", "800 rays"),
    Feature("several_kinds", "Values, gradients, fluxes and an average"),
    Feature("facet_field", "A field on a wall"),
    Feature("experiments", "Four experiments"),
    Feature("wall_flux", "A wall's flux in 3D", 2000),
    Feature("several_unknowns", "Several unknowns"),
    Feature("elasticity", "Elasticity", unit="unknowns"),
    Feature("stokes", "Stokes flow", unit="unknowns"),
    Feature("helmholtz", "Helmholtz", unit="unknowns"),
    Feature("surface", "A source on a sphere"),
    Feature("globe", "Kriging on the globe, fitted", 500, "readings"),
    Feature("initial_state", "An initial state", 2000),
    Feature("reading_times", "The same on 3,000 nodes", 10, "times"),
    Feature("flux_in_time", "A flux that varies in time", 2000),
    Feature("kriging_in_time", "Kriging in space and time", 400, "readings"),
    Feature("learning", "A wall's flux: fit, leave-one-out, evidence, samples"),
    Feature("coefficient", "A coefficient", 2000),
    Feature("design", "Five more sensors for it", 2000, command=("design", "--add", "5")),
    Feature("level_set", "A level set", 2000),
    Feature("nonlinear_state", "A coefficient that follows the state", 2000),
    Feature("positive_source", "A positive source", 2000),
    Feature("coefficient_in_time", "A coefficient in time", 400),
    Feature("student", "Kriging with Student errors", 400, "readings"),
    Feature("poisson", "Kriging of counts", 400, "readings"),
    Feature("binomial", "Binomial data on 3,000 nodes, fitted", 400, "readings"),
    Feature("mcmc", "MCMC for a coefficient", 300),
)


def _command_line(feature: Feature, size: int) -> float:
    with contextlib.ExitStack() as stack:

        def write() -> Path:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "problem.toml")
            text = getattr(growth_files, feature.name)(path.parent, size)
            path.write_text(text + "output.plots = false\n")
            return path

        path, log = on_root(WORLD, write), io.StringIO()
        words = [*feature.command, str(path), "--out", str(path.with_name("results"))]
        with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
            seconds, status = timed(partial(main, words))
    if status:
        raise RuntimeError(log.getvalue())
    return seconds


def _python(feature: Feature, size: int) -> float:
    with warnings.catch_warnings(action="ignore", category=bf.ModelWarning):
        return timed(partial(getattr(growth_programs, feature.name), size))[0]


def _seconds(feature: Feature) -> list[list[float]]:
    """For the file and the program, those at both sizes. A first run pays for imports and forms."""
    return [
        [run(feature, factor * feature.size) for factor in (1, 1, 10)][1:]
        if hasattr(module, feature.name)
        else []
        for module, run in ((growth_files, _command_line), (growth_programs, _python))
    ]


def _job(ranks: int, feature: Feature) -> list[list[float]]:
    command = ["mpirun", "-n", str(ranks), sys.executable, "-m", __name__, feature.name]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)[feature.name]


def row(feature: Feature, one: list[list[float]], two: list[list[float]]) -> list[str]:
    """The cells of the table, from the seconds on one rank and on two."""
    cells = [feature.title, f"{feature.size:,} {feature.unit}"]
    for alone, shared in zip(one, two, strict=True):
        cells += (
            [f"{alone[0]:.2f} → {alone[1]:.1f}", f"{alone[1] / shared[1]:.1f}"]
            if alone
            else [""] * 2
        )
    return cells


def growth(large: bool) -> None:
    heading(
        "Seconds on one rank at a size and at ten times that, and the speed-up of that on two",
        *("Feature", "Smaller size", "Problem file", "Two ranks", "Python", "Two ranks"),
    )
    for feature in FEATURES:
        report(*row(feature, _job(1, feature), _job(2, feature)))


if __name__ == "__main__":
    named = {each.name: each for each in FEATURES}
    for name in sys.argv[1:] or named:
        measured = _seconds(named[name])
        if WORLD.rank == 0:
            print(json.dumps({name: measured}), flush=True)
