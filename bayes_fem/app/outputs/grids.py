"""The maps of `solve` as grids, for GIS programs."""

import warnings
from pathlib import Path

import numpy as np
from dolfinx import fem

from bayes_fem.app.building.georeference import grid_layout, has_gridded_trend, is_mapped
from bayes_fem.app.outputs.formulas import quantities_of
from bayes_fem.app.outputs.physical import statistics
from bayes_fem.app.outputs.subjects import STATE
from bayes_fem.app.reporting.report import Report, summarise
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.io.grid_output import GridLayout
from bayes_fem.io.results_folder.writer import file_stem
from bayes_fem.linalg.matrix import Array

# A sampled posterior holds all its draws for so many cells of the grid.
_CELLS_AT_ONCE = 20_000


def write_grids(folder: Path, solved: SolvedProblem, report: Report) -> None:
    """Write each steady field on the whole mesh to `folder`, if `output.grid` asks. Collective."""
    file, output, mesh = solved.file, solved.output, solved.tagged.mesh
    if output.grid is None:
        return
    fields = {
        name: each
        for name, each in report.fields.items()
        if isinstance(each, fem.Function) and each.function_space.mesh is mesh
    }
    if not fields:
        warnings.warn(
            "output.grid: no steady field covers the mesh, so no grid is written", ModelWarning, 1
        )
        return
    layout = grid_layout(file, solved.tagged)
    is_known = is_mapped(file, layout.points)
    maps = {name: np.where(is_known, layout.sampled(each), np.nan) for name, each in fields.items()}
    if has_gridded_trend(file) and "prediction" in maps:
        _evaluate_in_each_cell(solved, layout, maps)
    if output.grid == "nc":
        layout.write(folder / "maps.nc", {file_stem(name): each for name, each in maps.items()})
    else:
        for name, values in maps.items():
            layout.write(folder / f"{file_stem(name)}.{output.grid}", {name: values})


def _evaluate_in_each_cell(
    solved: SolvedProblem, layout: GridLayout, maps: dict[str, Array]
) -> None:
    """Replace the maps that hold the trend, whose grids may vary within a cell of the mesh."""
    inputs, cells = solved.point_inputs, np.flatnonzero(~np.isnan(maps["prediction"]))
    points = layout.points[cells]
    places = inputs.globe.wrapped(points) if inputs.globe else points
    covariates = np.column_stack(
        [np.broadcast_to(term(places.T), len(points)) for term in inputs.trend_fields or []]
    )
    physical = tuple(f"{each.name}_" for each in quantities_of(solved) if each.has_trend)
    for start in range(0, len(cells), _CELLS_AT_ONCE):
        part = slice(start, start + _CELLS_AT_ONCE)
        columns = _columns(solved, points[part], covariates[part])
        for key, values in columns.items():
            names = ["prediction" if key == "mean" else f"prediction_{key}"]
            # Without a forward model, u and the state stand for the prediction too.
            if solved.predicts or key.startswith(physical):
                names += [key, STATE if key == "mean" else f"state_{key}"]
            for name in maps.keys() & names:
                maps[name][cells[part]] = values


def _columns(solved: SolvedProblem, points: Array, covariates: Array) -> dict[str, Array]:
    """What points.csv would have for the prediction, and for its rate or probability."""
    output, given = solved.output, {"of": solved.view(STATE), "covariates": covariates}
    found, columns = solved.posterior.at(points, **given), {}
    functions = {x.name: x.at(points, None) for x in quantities_of(solved) if x.has_trend}
    if not solved.file.problem.is_gaussian:
        mode = (found if solved.gaussian else solved.representative.at(points, **given)).mean
        columns = {"map": mode} | {f"{name}_map": each(mode) for name, each in functions.items()}
    columns |= summarise(found, output.level)
    if output.threshold is not None:
        columns["exceedance"] = found.exceedance(output.threshold)
    for name, function in functions.items():
        own = statistics(solved, name, found, function)
        columns |= {f"{name}_{key}": values for key, values in own.items()}
    return columns
