"""The problem files of `growth`. Each function writes any tables, and returns the file's text."""

from pathlib import Path

import numpy as np

from bayes_fem.linalg.matrix import Array
from benchmarks.growth_inputs import (
    SENSORS,
    TRUTH,
    cells,
    extent,
    noisy,
    on_globe,
    places,
    ray_ends,
    series,
)

_MATERN = "prior = {range = 1.2, sd = 0.8}\n"
_FITTED = 'prior = {range = "fit", sd = "fit", trend = ["1"]}\nnoise.sd = "fit"\n'
_HEADS = "forward.walls = {left = {dirichlet = 1}, right = {dirichlet = 0}}\n"
_HEAT = "forward = {capacity = 1, diffusivity = 0.1, %s}\n"


def _table(folder: Path, header: str, *columns: Array, key: str = "sensors") -> str:
    rows = np.column_stack(columns)
    np.savetxt(folder / f"{key}.csv", rows, "%.10g", ",", header=header, comments="")
    return f'data.{key} = "{key}.csv"\n'


def _plate(nodes: int, sd: float = 0.002, dimension: int = 2, truth: str = f'"{TRUTH}"') -> str:
    return (
        f"mesh.cells = {cells(nodes, dimension)}\nmesh.extent = {extent(dimension)}\n"
        f"noise.sd = {sd}\ndata.truth = {truth}\n"
    )


def _sensed(folder: Path, nodes: int, sd: float = 0.002) -> str:
    return _plate(nodes, sd) + _MATERN + _table(folder, "x,y", places())


def _series(folder: Path, count: int, times: int) -> str:
    points, when = series(count, times)
    return _table(folder, "x,y,t", np.tile(points, (times, 1)), np.repeat(when, count))


def _samples(folder: Path, count: int, kind: str = "gaussian") -> str:
    return _table(folder, "x,y,value", places(count), noisy(places(count), kind))


def mesh_error(folder: Path, nodes: int) -> str:
    return _sensed(folder, nodes) + "forward.q = 2\n"


def adaptation(folder: Path, nodes: int) -> str:
    return mesh_error(folder, 150) + f"mesh.tolerance = 1e-4\nmesh.max_unknowns = {nodes}\n"


def refinement(folder: Path, nodes: int) -> str:
    return _plate(nodes).replace("noise.sd = 0.002", "noise.n = 1e7") + "forward.q = 2\n"


def advection(folder: Path, nodes: int) -> str:
    return _sensed(folder, nodes) + 'forward = {diffusivity = 0.002, velocity = [1, "sin(x)/3"]}\n'


def boreholes(folder: Path, count: int) -> str:
    points = places(count, 3)
    fitted = _FITTED.replace("trend", 'anisotropy = "fit vertical", trend')
    return fitted + _table(folder, "x,y,z,value", points, noisy(points))


def rasters(folder: Path, count: int) -> str:
    output = f'output.grid = "tif"\noutput.grid_size = {(6 / count) ** 0.5}\n'
    return _MATERN + "noise.sd = 0.1\n" + _samples(folder, 400) + output


def rays(folder: Path, count: int, nodes: int = 6000) -> str:
    table = _table(folder, "x1,y1,x2,y2", *ray_ends(count), key="rays")
    return _plate(nodes, 0.01) + _MATERN + table


def rays_by_nodes(folder: Path, nodes: int) -> str:
    return rays(folder, 800, nodes)


def several_kinds(folder: Path, nodes: int) -> str:
    return (
        mesh_error(folder, nodes)
        + _table(folder, "x,y", places(20, seed=3), key="gradients")
        + 'data.direction = "x"\ndata.fluxes = ["left", "top"]\ndata.averages = ["x < 1"]\n'
    )


def facet_field(folder: Path, nodes: int) -> str:
    keys = 'forward.walls = {robin = 1}\ndata.facets = "top"\n'
    return _plate(nodes).replace("noise.sd = 0.002", "noise.n = 1e6") + _MATERN + keys


def experiments(folder: Path, nodes: int) -> str:
    tables = "".join(f"experiments.e{k} = {{velocity = [{2 * k - 3}, 1]}}\n" for k in range(4))
    rows = [f"{x},{y},e{k % 4}\n" for k, (x, y) in enumerate(places())]
    (folder / "runs.csv").write_text("x,y,experiment\n" + "".join(rows))
    return _plate(nodes) + _MATERN + 'forward.q = 1\ndata.sensors = "runs.csv"\n' + tables


def wall_flux(folder: Path, nodes: int) -> str:
    walls = 'forward.walls = {top = {neumann = "u"}, bottom = "dirichlet"}\n'
    return (
        _plate(nodes, dimension=3) + _MATERN + walls + _table(folder, "x,y,z", places(SENSORS, 3))
    )


def several_unknowns(folder: Path, nodes: int) -> str:
    return (
        _plate(nodes, truth=f'{{heat = "{TRUTH}", leak = [1, -1], level = 0.5}}')
        + _table(folder, "x,y", places())
        + 'forward.source = "heat"\n'
        + 'forward.walls = {left = {neumann = "leak"}, top = {neumann = "leak"}, '
        + 'others = {dirichlet = "level"}}\n'
        + 'unknowns.heat = {range = 1.2, sd = 0.8}\nunknowns.leak = {zones = ["left", "top"], '
        + "sd = 1}\nunknowns.level = {scalar = true, sd = 1}\n"
    )


def globe(folder: Path, count: int) -> str:
    points = places(count)
    return _FITTED + _table(folder, "longitude,latitude,value", on_globe(points), noisy(points))


def initial_state(folder: Path, nodes: int, times: int = 10) -> str:
    model = _HEAT % 'initial = "u", velocity = [0.5, 0]'
    return _plate(nodes, 0.01) + _MATERN + model + _series(folder, 20, times)


def reading_times(folder: Path, times: int) -> str:
    return initial_state(folder, 3000, times)


def flux_in_time(folder: Path, nodes: int) -> str:
    return (
        _plate(nodes, 0.01, truth='"sin(2*x + 3*t)"')
        + "prior = {range = 1.2, sd = 0.8, time_range = 0.7}\n"
        + _HEAT % 'walls = {bottom = {neumann = "u"}}'
        + _series(folder, 20, 10)
    )


def kriging_in_time(folder: Path, count: int) -> str:
    points, when = series(count // 10, 10)
    rows = np.column_stack([np.tile(points, (10, 1)), np.repeat(when / 3, len(points))])
    prior = "prior = {range = 1.2, sd = 0.8, time_range = 0.3}\nnoise.sd = 0.1\n"
    return prior + _table(folder, "x,y,t,value", rows, noisy(rows))


def learning(folder: Path, nodes: int) -> str:
    text = _sensed(folder, nodes).replace("sd = 0.8", 'sd = "fit"')
    model = 'forward.walls = {bottom = {neumann = "u"}, others = "dirichlet"}\n'
    return text + model + 'output.compute = ["std", "loo", "evidence"]\noutput.samples = 8\n'


def design(folder: Path, nodes: int) -> str:
    return coefficient(folder, nodes)


def coefficient(folder: Path, nodes: int, law: str = "exp(u)") -> str:
    return _sensed(folder, nodes, 0.005) + _HEADS + f'forward.diffusivity = "{law}"\n'


def level_set(folder: Path, nodes: int) -> str:
    return coefficient(folder, nodes, "level_set(u, 1, 5, 0.3)")


def nonlinear_state(folder: Path, nodes: int) -> str:
    return coefficient(folder, nodes, "exp(u)*(1 + state**2)")


def positive_source(folder: Path, nodes: int) -> str:
    return _sensed(folder, nodes) + 'forward.source = "exp(u)"\n'


def coefficient_in_time(folder: Path, nodes: int) -> str:
    model = 'forward = {capacity = 1, diffusivity = "exp(u)", source = 1}\n'
    return _plate(nodes, 0.005) + _MATERN + model + _series(folder, 10, 5)


def student(folder: Path, count: int) -> str:
    errors = 'noise = {likelihood = "student", sd = 0.1}\n'
    return _MATERN + errors + _samples(folder, count, "student")


def poisson(folder: Path, count: int) -> str:
    errors = 'noise = {likelihood = "poisson", exposure = 5}\n'
    return _MATERN + errors + _samples(folder, count, "poisson")


def binomial(folder: Path, count: int) -> str:
    return (
        f"mesh = {{cells = {cells(3000)}, extent = {extent()}}}\n"
        + 'prior = {range = "fit", sd = "fit"}\nnoise = {likelihood = "binomial", trials = 5}\n'
        + _samples(folder, count, "binomial")
    )


def mcmc(folder: Path, nodes: int) -> str:
    text = coefficient(folder, nodes).replace("0.005", "0.03")
    return text + 'inference = {method = "mcmc", effective_draws = 100}\n'
