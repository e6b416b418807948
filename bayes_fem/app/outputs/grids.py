"""The maps of `solve` as grids, for GIS programs."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from dolfinx import fem

from bayes_fem.app.building.georeference import is_finer_than_mesh, is_mapped
from bayes_fem.app.outputs.formulas import quantities_of
from bayes_fem.app.outputs.predictions import point_statistics
from bayes_fem.app.outputs.subjects import STATE
from bayes_fem.app.reporting.report import Report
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
    if (layout := solved.grid) is None:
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
    is_known = is_mapped(file, layout.points)
    maps = {name: np.where(is_known, layout.sampled(each), np.nan) for name, each in fields.items()}
    if "mean" in maps and not file.problem.forward:
        # The state and the prediction are then the same as u.
        maps = {k: x for k, x in maps.items() if not k.startswith((STATE, "prediction"))}
    if is_finer_than_mesh(file) and (not file.problem.forward or "prediction" in maps):
        _evaluate_in_each_cell(solved, layout, maps)
    if output.grid == "nc":
        layout.write(folder / "maps.nc", {file_stem(name): each for name, each in maps.items()})
    else:
        for name, values in maps.items():
            layout.write(folder / f"{file_stem(name)}.{output.grid}", {name: values})


def _evaluate_in_each_cell(
    solved: SolvedProblem, layout: GridLayout, maps: dict[str, Array]
) -> None:
    """Replace values that were interpolated from the mesh by those of output points."""
    cells = np.flatnonzero(~np.isnan(next(iter(maps.values()))))
    for start in range(0, len(cells), _CELLS_AT_ONCE):
        part = cells[start : start + _CELLS_AT_ONCE]
        found = {} if solved.maps_residual_only else _predictions(solved, layout.points[part])
        if "residual" in maps:
            residual = solved.posterior.at(layout.points[part])
            found |= {"residual": residual.mean, "residual_std": residual.sd}
        for name in maps.keys() & found.keys():
            maps[name][part] = found[name]


def _predictions(solved: SolvedProblem, points: Array) -> dict[str, Array]:
    """The statistics of the state plus any trend, and of its rate, under the names of fields."""
    inputs, problem = solved.point_inputs, solved.file.problem
    given: dict[str, Any] = {"of": solved.view(STATE)}
    if inputs.trend_fields:
        places = inputs.globe.wrapped(points) if inputs.globe else points
        terms = [np.broadcast_to(term(places.T), len(points)) for term in inputs.trend_fields]
        given["covariates"] = np.column_stack(terms)
    found, mode = solved.posterior.at(points, **given), None
    if not problem.is_gaussian:
        mode = (found if solved.gaussian else solved.representative.at(points, **given)).mean
    quantities = [each for each in quantities_of(solved) if each.has_trend or not problem.forward]
    own, physical = point_statistics(solved, found, quantities, points, mode=mode)
    if problem.forward:
        own = {f"prediction_{key}".removesuffix("_mean"): x for key, x in own.items()}
    return own | physical
