"""Learning, design and the studies, each at one size and with ten times the unknowns and sensors.

A time is also given in *means*: posterior means of the same model and data, with their assembly
and set-up, from the same run. For a command that is `solve` with known values and no other output.
"""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

import bayes_fem as bf
from bayes_fem import studies
from bayes_fem.app import cli
from bayes_fem.io.meshes import box_mesh
from bayes_fem.spectral import SineSpace
from benchmarks.cases import WORLD, Case, Grid, heading, report, timed, truth
from benchmarks.survey import NOISE, RANGE, Survey

PRECISION, FIELD_PRECISION, GAMMA = NOISE**-2, 1e9, 1.5

type Work = Callable[[], object]


@dataclass(frozen=True)
class Row:
    """`prepare` takes the grid and the number of sensors, and gives the job and one mean."""

    job: str
    inputs: str
    grid: Grid
    sensors: int
    prepare: Callable[[Grid, int], tuple[Work, Work]]

    def times(self, factor: int) -> "Row":
        grid = replace(self.grid, unknowns=factor * self.grid.unknowns)
        return replace(self, grid=grid, sensors=factor * self.sensors)

    def measure(self) -> tuple[float, float]:
        """The seconds, and the means that they are worth. The first mean compiles the forms."""
        job, mean = self.prepare(self.grid, self.sensors)
        unit = min(timed(mean)[0] for _ in range(2))
        seconds = timed(job)[0]
        return seconds, seconds / unit


def learning(large: bool) -> None:
    columns = "Job", "Input", "Unknowns", "Sensors", "Seconds", "Means", "Seconds × 10", "Means"
    heading("Learning, design and studies at two sizes", *columns, "Growth")
    for row in (*_fits(), *_studies(), *_commands()):
        row = row.times(3 if large else 1)
        small, big = row.measure(), row.times(10).measure()
        sizes = (f"{count:,}" if count else "" for count in (row.grid.unknowns, row.sensors))
        report(row.job, row.inputs, *sizes, *small, *big, big[0] / small[0])


def _fits() -> Iterator[Row]:
    def fit_range(_: bf.InverseProblem, sensors: bf.Sensors) -> object:
        return bf.fit_matern(sensors.space, sensors, smoothness=2 - sensors.space.dimension / 2)

    def fit_smoothness(_: bf.InverseProblem, sensors: bf.Sensors) -> object:
        return bf.fit_matern(sensors.space, sensors, smoothness="fit")

    def hierarchical(problem: bf.InverseProblem, sensors: bf.Sensors) -> object:
        return bf.hierarchical(problem, sensors).std()

    def evidence(problem: bf.InverseProblem, sensors: bf.Sensors) -> object:
        return problem.condition(sensors, n=PRECISION).log_evidence()

    def design(problem: bf.InverseProblem, sensors: bf.Sensors) -> object:
        points = np.random.default_rng(1).uniform(size=(400, 2))
        candidates = bf.Sensors(sensors.space, points, covariates=np.ones(len(points)))
        return bf.design(problem, candidates, 10, data=sensors, n=PRECISION)

    leave_one_out = partial(bf.leave_one_out, n=PRECISION)
    for job, inputs, grid, sensors, work in [
        ("Fit range, sd, noise", "graded", Grid(2, 2000, graded=True), 1000, fit_range),
        ("The same", "hexahedra", Grid(3, 400, tensor_cells=True), 200, fit_range),
        ("The same", "triangles", Grid(2, 3000), 10, fit_range),
        ("Also the smoothness", "unstructured", Grid(2, 200, True), 15, fit_smoothness),
        ("Fit sd, noise", "degree 3", Grid(2, 2000, degree=3), 40, bf.fit),
        ("Hierarchical, sd field", "unstructured", Grid(2, 2000, True), 1000, hierarchical),
        ("Evidence", "degree 2", Grid(2, 3000, degree=2), 3000, evidence),
        ("Leave one out", "graded", Grid(2, 3000, graded=True), 3000, leave_one_out),
        ("The same", "triangles", Grid(2, 3000), 30, leave_one_out),
        ("Design 10 of 400", "unstructured", Grid(2, 2000, True), 100, design),
    ]:
        yield Row(job, inputs, grid, sensors, partial(_on_sensors, work))
    for job, inputs, grid, fit in [
        ("Fit τ to a field", "degree 2", Grid(2, 1000, degree=2), bf.fit),
        ("Fit α and τ", "triangles", Grid(2, 200), bf.fit_alpha),
    ]:
        yield Row(job, inputs, grid, 0, partial(_on_field, partial(fit, n=FIELD_PRECISION)))


def _studies() -> Iterator[Row]:
    contraction = partial(_on_field, lambda problem, _: studies.contraction_study(problem, GAMMA))
    yield Row("Refinement, 3 levels", "degree 2", Grid(2, 2000), 0, _refinement)
    yield Row("Contraction, 8 levels", "unstructured", Grid(2, 2000, True), 0, contraction)
    yield Row("The same", "hexahedra", Grid(3, 500, tensor_cells=True), 0, contraction)
    yield Row("The same", "sines, varying q", Grid(2, 1000), 0, _in_sines)


def _commands() -> Iterator[Row]:
    for dimension, sensors in ((2, 100), (3, 20)):
        grid, solve = Grid(dimension, 0), partial(_command, "solve")
        yield Row("`solve` with a fit", f"no mesh, {dimension}D", grid, sensors, solve)
    for job, sensors, prepare in [
        ("`solve`, hierarchical", 100, partial(_command, "solve", hierarchical=True)),
        ("`design` with a fit", 100, partial(_command, "design --add 10")),
        ("`refine`", 0, partial(_command, "refine --finer 0")),
        ("`contraction`", 0, partial(_command, f"contraction --gamma {GAMMA}")),
        ("`rates`", 0, partial(_command, f"rates --gamma {GAMMA}")),
    ]:
        yield Row(job, "triangles", Grid(2, 1000), sensors, prepare)


def _on_sensors(
    work: Callable[[bf.InverseProblem, bf.Sensors], object], grid: Grid, count: int
) -> tuple[Work, Work]:
    survey = Survey.simulated(count, grid.dimension)

    def on_new_space(run: Callable[[bf.InverseProblem, bf.Sensors], object]) -> object:
        space = grid.space()
        prior = bf.matern(space, range=RANGE, smoothness=2 - grid.dimension / 2)
        return run(bf.InverseProblem(prior=prior), survey.sensors(space))

    mean = partial(bf.InverseProblem.condition, n=PRECISION)
    return partial(on_new_space, work), partial(on_new_space, mean)


def _on_field(
    work: Callable[[bf.InverseProblem, object], object], grid: Grid, _: int
) -> tuple[Work, Work]:
    case = Case(grid, 1 / FIELD_PRECISION)
    data = case.data()
    return lambda: work(case.problem(grid.space()), data), partial(case.posterior, data)


def _example_1(space: bf.Space | SineSpace) -> bf.InverseProblem:
    A0 = space.laplacian()
    return bf.InverseProblem(A=A0 + (lambda x: 10 + 8 * x[0]), prior=bf.Gaussian(A0**-2))


def _refinement(grid: Grid, _: int) -> tuple[Work, Work]:
    meshes = [box_mesh([round(grid.unknowns**0.5 / 8) * step] * 2) for step in (1, 2, 4)]
    study = partial(studies.refinement_study, model=_example_1, truth=truth, n=FIELD_PRECISION)
    return (
        lambda: study([bf.Space(each, 2) for each in meshes]),
        lambda: _example_1(bf.Space(meshes[-1], 2)).condition(truth, n=FIELD_PRECISION),
    )


def _in_sines(grid: Grid, _: int) -> tuple[Work, Work]:
    modes = [round(grid.unknowns**0.5)] * 2
    return (
        lambda: studies.contraction_study(_example_1(SineSpace(modes)), GAMMA),
        lambda: _example_1(SineSpace(modes)).condition(truth, n=FIELD_PRECISION),
    )


def _command(line: str, grid: Grid, count: int, hierarchical: bool = False) -> tuple[Work, Work]:
    """With its files read and written and its plots drawn, but without starting Python."""
    d, survey = grid.dimension, Survey.simulated(count, grid.dimension)
    mesh = f"mesh.cells = {[round(grid.unknowns ** (1 / d))] * d}\n" if grid.unknowns else ""

    def tables(length: object, sd: object, noise: object) -> str:
        if not count:
            return f'{mesh}forward.q = "10 + 8*x"\nnoise.n = 1e9\ndata.truth = "x*(1 - x)*y"\n'
        prior = f'range = {length}, sd = {sd}, smoothness = {2 - d / 2}, trend = ["1"]'
        return f'{mesh}prior = {{{prior}}}\nnoise.sd = {noise}\ndata.sensors = "wells.csv"\n'

    def run(line: str, text: str) -> None:
        name, *options = line.split()
        with tempfile.TemporaryDirectory() as own, contextlib.chdir(WORLD.bcast(own)):
            if WORLD.rank == 0:
                Path("p.toml").write_text(text)
                rows, names = np.c_[survey.points, survey.values], [*"xyz"[:d], "value"]
                np.savetxt("wells.csv", rows, delimiter=",", header=",".join(names), comments="")
            printed = io.StringIO()
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                status = cli.main([name, "p.toml", *options, *["--out", "out"] * (name != "rates")])
            assert status == 0, printed.getvalue()
            WORLD.barrier()

    fitted = tables(*['"fit"'] * 3) + "[hyperprior]" * hierarchical
    bare = tables(RANGE, 1, NOISE) + "output = {compute = [], plots = false}"
    return partial(run, line, fitted), partial(run, "solve", bare)
