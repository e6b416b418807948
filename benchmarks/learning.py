"""Learning, design and the studies, each at one size and at ten times that size.

A job is given the number of unknowns. Its time is also stated in *means*: posterior means of the
same model and data, with their assembly and set-up, from the same run.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from dolfinx import mesh

import bayes_fem as bf
from bayes_fem import cli, studies
from bayes_fem.io.meshes import box_mesh
from bayes_fem.spectral import SineSpace
from benchmarks.cases import WORLD, Case, Grid, heading, report, timed, truth
from benchmarks.survey import NOISE, RANGE, Survey

PRECISION, GAMMA = NOISE**-2, 1.5


@dataclass(frozen=True)
class Job:
    work: Callable[[], object]
    mean: Callable[[], object]


def graded(unknowns: int) -> bf.Space:
    """Cells at the walls are a fifth of those in the middle."""
    cells = round(unknowns**0.5)
    domain = mesh.create_unit_square(WORLD, cells, cells)
    domain.geometry.x[:] -= np.sin(2 * np.pi * domain.geometry.x) / (3 * np.pi) * [1, 1, 0]
    return bf.Space(domain)


def plain(unknowns: int, dimension: int = 2, **kind: int) -> bf.Space:
    return Grid(dimension, unknowns, **kind).space()


unstructured = partial(plain, unstructured=True)
hexahedra = partial(plain, dimension=3, tensor_cells=True)


def kriging(
    work: Callable[[bf.InverseProblem, bf.Sensors], object],
    make_space: Callable[[int], bf.Space],
    sensors_per_unknown: float,
    unknowns: int,
) -> Job:
    dimension = make_space(unknowns).dimension
    survey = Survey.simulated(round(sensors_per_unknown * unknowns), dimension)

    def on_new_space(run: Callable[[bf.InverseProblem, bf.Sensors], object]) -> object:
        space = make_space(unknowns)
        prior = bf.matern(space, range=RANGE, smoothness=2 - dimension / 2)
        return run(bf.InverseProblem(prior=prior), survey.sensors(space))

    mean = partial(bf.InverseProblem.condition, n=PRECISION)
    return Job(partial(on_new_space, work), partial(on_new_space, mean))


def fit_range(_: bf.InverseProblem, sensors: bf.Sensors) -> bf.Fit:
    return bf.fit_matern(sensors.space, sensors, smoothness=2 - sensors.space.dimension / 2)


def fit_smoothness(_: bf.InverseProblem, sensors: bf.Sensors) -> bf.Fit:
    return bf.fit_matern(sensors.space, sensors, smoothness="fit")


def evidence(problem: bf.InverseProblem, sensors: bf.Sensors) -> object:
    return problem.condition(sensors, n=PRECISION).log_evidence()


def hierarchical(problem: bf.InverseProblem, sensors: bf.Sensors) -> object:
    posterior = bf.hierarchical(problem, sensors)
    return posterior.mean, posterior.std()


def design(problem: bf.InverseProblem, sensors: bf.Sensors) -> object:
    points = np.random.default_rng(1).uniform(size=(400, problem.space.dimension))
    candidates = bf.Sensors(sensors.space, points, covariates=np.ones(len(points)))
    return bf.design(problem, candidates, 10, data=sensors, n=PRECISION)


def field(
    work: Callable[[bf.InverseProblem, object, Case], object], kind: dict[str, int], unknowns: int
) -> Job:
    """Example 1, with data that inform about 5 half-waves along a side."""
    case = Case(Grid(kind.get("dimension", 2), unknowns, **_without(kind, "dimension")), 1e-9)
    data = case.data()
    return Job(
        lambda: work(case.problem(case.grid.space()), data, case), partial(case.posterior, data)
    )


def _without(kind: dict[str, int], key: str) -> dict[str, int]:
    return {name: value for name, value in kind.items() if name != key}


def example_1(space: bf.Space | SineSpace) -> bf.InverseProblem:
    A0 = space.laplacian()
    return bf.InverseProblem(A=A0 + (lambda x: 10 + 8 * x[0]), prior=bf.Gaussian(A0**-2))


def refinement(unknowns: int) -> Job:
    meshes = [box_mesh([round(unknowns**0.5 / 2 / step)] * 2) for step in (4, 2, 1)]
    return Job(
        lambda: studies.refinement_study(
            [bf.Space(each, 2) for each in meshes], example_1, truth=truth, n=1e9
        ),
        lambda: example_1(bf.Space(meshes[-1], 2)).condition(truth, n=1e9),
    )


def sines(unknowns: int) -> Job:
    modes = [round(unknowns**0.5)] * 2
    return Job(
        lambda: studies.contraction_study(example_1(SineSpace(modes)), GAMMA),
        lambda: example_1(SineSpace(modes)).condition(truth, n=1e9),
    )


def command(arguments: str, tables: str, sensors_per_unknown: float, unknowns: int) -> Job:
    """With its files read and written and its plots drawn, but without starting Python."""
    dimension = 3 if "# 3D" in tables else 2
    survey = Survey.simulated(round(sensors_per_unknown * unknowns), dimension)
    cells = [round(unknowns ** (1 / dimension))] * dimension

    def run(arguments: str, text: str) -> None:
        with tempfile.TemporaryDirectory() as own, contextlib.chdir(WORLD.bcast(own)):
            if WORLD.rank == 0:
                Path("p.toml").write_text(text)
                rows, names = np.c_[survey.points, survey.values], [*"xyz"[:dimension], "value"]
                np.savetxt("wells.csv", rows, delimiter=",", header=",".join(names), comments="")
            name, *options = arguments.split()
            with (
                contextlib.redirect_stdout(io.StringIO()),
                contextlib.redirect_stderr(io.StringIO()) as errors,
            ):
                status = cli.main([name, "p.toml", *options])
            assert status == 0, errors.getvalue()
            WORLD.barrier()

    known = {"range": RANGE, "sd": 1, "noise": NOISE}
    bare = (
        tables.format(cells=cells, **known).removesuffix("[hyperprior]")
        + "\n[output]\ncompute = []\nplots = false"
    )
    fitted = tables.format(cells=cells, **dict.fromkeys(known, '"fit"'))
    return Job(partial(run, arguments, fitted), partial(run, "solve --out out", bare))


WELLS = """prior = {{range = {range}, sd = {sd}, smoothness = SMOOTHNESS, trend = ["1"]}}
noise.sd = {noise}
data.sensors = "wells.csv"
"""
WELLS_2D, WELLS_3D = WELLS.replace("SMOOTHNESS", "1"), WELLS.replace("SMOOTHNESS", "0.5") + "# 3D"
BOX = "mesh.cells = {cells}\n"
EXAMPLE_1 = BOX + 'forward.q = "10 + 8*x"\nnoise.n = 1e9\ndata.truth = "x*(1 - x)*sin(pi*y)"'

# What is done, on what, the smaller number of unknowns, and the job.
JOBS: list[tuple[str, str, int, Callable[[int], Job]]] = [
    (
        "Fit range, sd and noise",
        "graded, a sensor for 2 unknowns",
        2000,
        partial(kriging, fit_range, graded, 0.5),
    ),
    (
        "Fit range, sd and noise",
        "hexahedra, a sensor for 2",
        400,
        partial(kriging, fit_range, hexahedra, 0.5),
    ),
    (
        "Fit the smoothness too",
        "unstructured, a sensor for 20",
        400,
        partial(kriging, fit_smoothness, unstructured, 0.05),
    ),
    (
        "Fit sd and noise",
        "degree 3, a sensor for 50",
        2000,
        partial(kriging, bf.fit, partial(plain, degree=3), 0.02),
    ),
    (
        "Fit τ to a field",
        "degree 2",
        1000,
        partial(field, lambda p, y, c: bf.fit(p, y, n=c.n), {"degree": 2}),
    ),
    (
        "Fit α and τ to a field",
        "triangles",
        200,
        partial(field, lambda p, y, c: bf.fit_alpha(p, y, n=c.n), {}),
    ),
    (
        "Hierarchical mean and sd",
        "unstructured, a sensor for 2",
        2000,
        partial(kriging, hierarchical, unstructured, 0.5),
    ),
    (
        "Evidence",
        "degree 2, a sensor for 1",
        3000,
        partial(kriging, evidence, partial(plain, degree=2), 1),
    ),
    (
        "Leave one out",
        "graded, a sensor for 1",
        3000,
        partial(kriging, partial(bf.leave_one_out, n=PRECISION), graded, 1),
    ),
    (
        "Leave one out",
        "triangles, a sensor for 100",
        3000,
        partial(kriging, partial(bf.leave_one_out, n=PRECISION), plain, 0.01),
    ),
    (
        "Design 10 of 400",
        "unstructured, a sensor for 20",
        2000,
        partial(kriging, design, unstructured, 0.05),
    ),
    ("Refinement, 3 levels", "degree 2", 2000, refinement),
    (
        "Contraction, 8 levels",
        "unstructured",
        2000,
        partial(field, lambda p, *_: studies.contraction_study(p, GAMMA), {"unstructured": True}),
    ),
    (
        "Contraction, 8 levels",
        "hexahedra",
        500,
        partial(
            field,
            lambda p, *_: studies.contraction_study(p, GAMMA),
            {"dimension": 3, "tensor_cells": True},
        ),
    ),
    ("Contraction, 8 levels", "sines, varying q", 1000, sines),
    (
        "`solve`, fitted",
        "no mesh, 2D, a sensor for 10",
        1000,
        partial(command, "solve --out out", WELLS_2D, 0.1),
    ),
    (
        "`solve`, fitted",
        "no mesh, 3D, a sensor for 10",
        500,
        partial(command, "solve --out out", WELLS_3D, 0.1),
    ),
    (
        "`solve`, hierarchical",
        "a sensor for 10",
        1000,
        partial(command, "solve --out out", BOX + WELLS_2D + "[hyperprior]", 0.1),
    ),
    (
        "`design --add 10`",
        "fitted, a sensor for 10",
        1000,
        partial(command, "design --add 10 --out out", BOX + WELLS_2D, 0.1),
    ),
    (
        "`refine --finer 0`",
        "triangles",
        1000,
        partial(command, "refine --finer 0 --out out", EXAMPLE_1, 0),
    ),
    (
        "`contraction`",
        "triangles",
        1000,
        partial(command, "contraction --gamma 1.5 --out out", EXAMPLE_1, 0),
    ),
    ("`rates`", "triangles", 1000, partial(command, "rates --gamma 1.5", EXAMPLE_1, 0)),
]


def learning(large: bool) -> None:
    columns = "Job", "Input", "Unknowns", "Seconds", "Means", "× 10: seconds", "Means", "Growth"
    heading("Learning, design and studies at two sizes", *columns)
    for name, inputs, unknowns, make in JOBS:
        small = unknowns * (3 if large else 1)
        first, second = (_measured(make(size)) for size in (small, 10 * small))
        report(name, inputs, f"{small:,}", *first, *second, second[0] / first[0])


def _measured(job: Job) -> tuple[float, float]:
    """The seconds, and the means that they are worth. The first mean compiles the forms."""
    mean = min(timed(job.mean)[0] for _ in range(2))
    seconds = timed(job.work)[0]
    return seconds, seconds / mean
