"""Where `bayes-fem solve` spends its time around the solve, from start-up to the picture."""

import contextlib
import io
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import meshio
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import Delaunay

from bayes_fem.app.cli import main
from bayes_fem.io.mesh_files.gmsh_files import scratch_model
from bayes_fem.io.results import load_results
from bayes_fem.linalg.matrix import Array
from benchmarks.cases import WORLD, heading, report, timed, truth

type Tables = dict[str, str]
type Seconds = dict[str, float]

_COMMON = {
    "forward": 'q = "10 + 8*sin(3*x)"',
    "noise": "n = 1e12",
    "data": 'truth = "sin(pi*x)*sin(pi*y)*exp(sin(5*x + 2*y))"',
    "output": "compute = []",
}
_STAGES = "mesh", "space", "tables", "data", "points", "writing", "plots", "reopening"
_GMSH_TYPES = {"triangle": 2, "tetra": 4}


def _lattice(dimension: int, nodes: float) -> Array:
    side = np.linspace(0, 1, round(nodes ** (1 / dimension)))
    return np.stack(np.meshgrid(*[side] * dimension, indexing="ij"), -1).reshape(-1, dimension)


def _graded(points: Array) -> Array:
    """Cells at one corner get a twentieth of the size of those at the opposite one."""
    return np.expm1(3 * points) / np.expm1(3)


def _first_corners(dimension: int, nodes: int) -> tuple[NDArray, NDArray]:
    """Of each box of a lattice, and the step to the next node along each axis."""
    side = round(nodes ** (1 / dimension))
    numbers = np.arange(nodes).reshape([side] * dimension)
    return numbers[(slice(-1),) * dimension].reshape(-1, 1), side ** np.arange(dimension)[::-1]


def _simplices(dimension: int, nodes: float) -> meshio.Mesh:
    """Graded, with the nodes shaken and in random order."""
    rng, points = np.random.default_rng(0), _lattice(dimension, nodes)
    shift = rng.uniform(-1, 1, points.shape) * points[points > 0].min() * 0.7 / dimension**1.5
    points = _graded(points + shift * ((points > 0) & (points < 1)))
    if dimension == 2:
        kind, cells = "triangle", Delaunay(points).simplices
    else:
        # Delaunay's tetrahedra have slivers, which would slow the solve and so flatter the rest.
        first, steps = _first_corners(3, len(points))
        paths = [np.cumsum([0, *order]) for order in itertools.permutations(steps)]
        kind, cells = "tetra", np.concatenate([first + path for path in paths])
    order = rng.permutation(len(points))
    points = np.pad(points[order], ((0, 0), (0, 3 - dimension)))
    return meshio.Mesh(points, [(kind, np.argsort(order)[cells])])


def _state(points: Array) -> Array:
    return truth(np.pad(points, ((0, 0), (0, 3 - points.shape[1]))).T) / 30


def _write_msh(path: Path, mesh: meshio.Mesh, binary: bool) -> None:
    (block,) = mesh.cells
    with scratch_model({"Mesh.Binary": binary}) as gmsh:
        entity = gmsh.model.addDiscreteEntity(block.dim)
        numbers = np.arange(len(mesh.points)) + 1
        gmsh.model.mesh.addNodes(block.dim, entity, numbers, mesh.points.ravel())
        gmsh.model.mesh.addElementsByType(
            entity, _GMSH_TYPES[block.type], [], block.data.ravel() + 1
        )
        gmsh.model.addPhysicalGroup(block.dim, [entity], name="domain")
        gmsh.write(str(path))


def _write_table(path: Path, points: Array) -> None:
    rows = np.column_stack([points, _state(points)])
    np.savetxt(path, rows, "%.10g", ",", header="x,y,value", comments="")


def _write_field(path: Path, mesh: meshio.Mesh) -> None:
    meshio.Mesh(mesh.points, mesh.cells, {"state": _state(mesh.points)}).write(path)


def _triangles(folder: Path, unknowns: int) -> Tables:
    """Triangles, text .msh; CSV at the nodes"""
    mesh = _simplices(2, unknowns)
    _write_msh(folder / "mesh.msh", mesh, binary=False)
    _write_table(folder / "field.csv", mesh.points[:, :2])
    return {"mesh": 'file = "mesh.msh"', "data": 'field = "field.csv"'}


def _cubic_triangles(folder: Path, unknowns: int) -> Tables:
    """Triangles of degree 3, XDMF; XDMF on another mesh"""
    _simplices(2, unknowns / 9).write(folder / "mesh.xdmf")
    _write_field(folder / "field.xdmf", _simplices(2, unknowns / 4))
    return {"mesh": 'file = "mesh.xdmf"\ndegree = 3', "data": 'field = "field.xdmf"'}


def _quadrilaterals(folder: Path, unknowns: int) -> Tables:
    """Quadrilaterals of degree 2, XDMF; CSV on a grid"""
    points = _lattice(2, unknowns / 4)
    first, (side, _) = _first_corners(2, len(points))
    cells = first + np.array([0, side, side + 1, 1])
    meshio.Mesh(_graded(points), [("quad", cells)]).write(folder / "mesh.xdmf")
    _write_table(folder / "field.csv", _lattice(2, unknowns))
    return {"mesh": 'file = "mesh.xdmf"\ndegree = 2', "data": 'field = "field.csv"'}


def _tetrahedra(folder: Path, unknowns: int) -> Tables:
    """Tetrahedra, binary .msh; VTU on the same mesh"""
    mesh = _simplices(3, unknowns)
    _write_msh(folder / "mesh.msh", mesh, binary=True)
    _write_field(folder / "field.vtu", mesh)
    return {"mesh": 'file = "mesh.msh"', "data": 'field = "field.vtu"'}


def _hexahedra(folder: Path, unknowns: int) -> Tables:
    """Built-in hexahedra of degree 2; simulated"""
    cells = [round(unknowns ** (1 / 3) / 2)] * 3
    return {"mesh": f'cells = {cells}\ncell_type = "tensor"\ndegree = 2'}


def _samples(folder: Path, unknowns: int) -> Tables:
    """Built-in triangles; simulated; 4 samples"""
    return {"mesh": f"cells = {[round(unknowns**0.5)] * 2}", "output": "compute = []\nsamples = 4"}


def _sensors(folder: Path, unknowns: int) -> Tables:
    """Outline; a sensor and an output point to 3 unknowns"""
    (folder / "site.csv").write_text("x,y\n0,0\n1,0\n1.1,0.5\n1,1\n0,1\n")
    rng = np.random.default_rng(0)
    for name in ("sensors.csv", "points.csv"):
        _write_table(folder / name, rng.uniform(size=(unknowns // 3, 2)))
    return {
        "mesh": f'outline = "site.csv"\nsize = {1.13 / unknowns**0.5}',
        "noise": "sd = 1e-4",
        "data": 'sensors = "sensors.csv"',
        "output": 'compute = []\npoints = "points.csv"',
    }


CASES = _triangles, _cubic_triangles, _quadrilaterals, _tetrahedra, _hexahedra, _samples, _sensors


def write_problem(case: Callable[[Path, int], Tables], folder: Path, unknowns: int) -> Path:
    folder.mkdir(parents=True)
    tables, path = _COMMON | case(folder, unknowns), folder / "problem.toml"
    path.write_text("".join(f"[{name}]\n{keys}\n" for name, keys in tables.items()))
    return path


def _measure(problem: Path) -> Seconds:
    out, log = problem.with_name("results"), io.StringIO()
    with contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
        whole, status = timed(lambda: main(["solve", str(problem), "--out", str(out)]))
    if status:
        raise RuntimeError(log.getvalue())
    reopening, results = timed(lambda: load_results(out))
    seconds = results.summary["seconds"]
    # The summary cannot hold the time that it takes to write it.
    seconds["stages"]["writing"] += whole - seconds["total"]
    return seconds["stages"] | {"mean": seconds["mean"], "reopening": reopening}


def _job(ranks: int, problems: list[Path]) -> list[Seconds]:
    command = ["mpirun", "-n", str(ranks), sys.executable, "-m", __name__, *map(str, problems)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def _start_up(folder: Path) -> None:
    run = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    run(["bayes-fem", "init", "small"])
    heading(
        "The file from `bayes-fem init`, with its sd and picture", "Ranks", "Seconds, median of 5"
    )
    for ranks, launcher in ((1, []), (2, ["mpirun", "-n", "2"])):
        solve = partial(run, [*launcher, "bayes-fem", "solve", "small.toml", "--out", "small"])
        solve()
        report(ranks, statistics.median(timed(solve)[0] for _ in range(5)))


def stages(large: bool) -> None:
    """Each job first solves a tiny problem of the same kind, which pays for imports and forms."""
    size = 300_000 if large else 60_000
    with tempfile.TemporaryDirectory() as scratch:
        _start_up(Path(scratch))
        heading(
            f"Stages at {size:,} unknowns as shares of the mean's time; "
            "in brackets, the time over that for a tenth of the size",
            "Case",
            "Ranks",
            "Mean, seconds",
            *map(str.capitalize, _STAGES),
        )
        for case in CASES:
            problems = [
                write_problem(case, Path(scratch, case.__name__, str(unknowns)), unknowns)
                for unknowns in (500, size // 10, size)
            ]
            for ranks in (1, 2):
                _, small, whole = _job(ranks, problems)
                shares = [
                    f"{share:.2f} ({whole[stage] / small[stage]:.0f})"
                    if (share := whole[stage] / whole["mean"]) >= 0.01
                    else "-"
                    for stage in _STAGES
                ]
                growth = whole["mean"] / small["mean"]
                report(case.__doc__, ranks, f"{whole['mean']:.2f} ({growth:.0f})", *shares)


if __name__ == "__main__":
    measured = [_measure(Path(problem)) for problem in sys.argv[1:]]
    if WORLD.rank == 0:
        print(json.dumps(measured))
