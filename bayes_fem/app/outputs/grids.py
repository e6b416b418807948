"""The maps of `solve` as grids, for GIS programs."""

import warnings
from pathlib import Path

import numpy as np
from dolfinx import fem
from scipy.special import ndtr

from bayes_fem.app.building.georeference import grid_layout, is_mapped
from bayes_fem.app.outputs.subjects import STATE
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.io.grid_output import GridLayout
from bayes_fem.io.results_folder.writer import file_stem
from bayes_fem.linalg.matrix import Array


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
    if (
        file.grids
        and solved.prediction
        and file.problem.is_gaussian
        and not file.problem.hyperprior
    ):
        _add_detail_of_trend(solved, layout, maps)
    if output.grid == "nc":
        layout.write(folder / "maps.nc", {file_stem(name): each for name, each in maps.items()})
    else:
        for name, values in maps.items():
            layout.write(folder / f"{file_stem(name)}.{output.grid}", {name: values})


def _add_detail_of_trend(solved: SolvedProblem, layout: GridLayout, maps: dict[str, Array]) -> None:
    """Move the prediction's maps by the part of the trend that varies within the mesh's cells.

    The posterior must be Gaussian. The sd stays that of the mesh, which leaves out what the error
    of the coefficients adds through that part.
    """
    terms, on_mesh = solved.point_inputs.trend_fields or [], solved.covariate_fields or []
    points = (
        solved.point_inputs.globe.wrapped(layout.points)
        if solved.point_inputs.globe
        else layout.points
    )
    lost = [term(points.T) - layout.sampled(x) for term, x in zip(terms, on_mesh, strict=True)]
    detail = solved.posterior.coefficients.mean @ np.array(lost)
    own = ["mean", STATE, "lower", "upper", "state_lower", "state_upper"] * solved.predicts
    for name in maps.keys() & {"prediction", *own}:
        maps[name] += detail
    for prefix in ["prediction_", *[""] * solved.predicts]:
        if (threshold := solved.output.threshold) is not None and f"{prefix}std" in maps:
            scores = (maps["prediction"] - threshold) / maps[f"{prefix}std"]
            maps[f"{prefix}exceedance"] = ndtr(scores)
