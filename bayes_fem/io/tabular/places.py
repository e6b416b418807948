"""The cells of a grid, or the points of a GIS file, as the columns of a table. Not collective."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.crs import is_geographic, transformed
from bayes_fem.io.features import load_features
from bayes_fem.io.grids import load_grid

_MOST_CELLS = 5_000_000


@dataclass(frozen=True)
class Places:
    """Points with further columns.

    Attributes:
        points: Of shape (count, dimension).
        crs: Their coordinate reference system, if it is known.
        others: The further columns, by their headings.
        caveats: Sentences on what deserves a second look in the file.
    """

    points: NDArray[np.float64]
    crs: str | None
    others: dict[str, NDArray]
    caveats: tuple[str, ...] = ()

    @property
    def columns(self) -> dict[str, NDArray]:
        """All the columns. The coordinates replace any others that could be taken for them."""
        axes = ("longitude", "latitude", "z") if is_geographic(self.crs) else ("x", "y", "z")
        hidden = {"x", "y", *axes[:2]}
        others = {name: each for name, each in self.others.items() if name.lower() not in hidden}
        return dict(zip(axes, self.points.T, strict=False)) | others


def cells_in(path: Path, crs: str | None) -> Places:
    """Read the cells of a grid that have a value, with their centres converted to `crs`."""
    grid = load_grid(path, crs)
    if grid.source.count > _MOST_CELLS:
        raise InputError(f"{path}: as a table, a grid has at most {_MOST_CELLS:,} values")
    points, values = grid.cells(_MOST_CELLS)
    return Places(points, grid.source.crs, {"value": values}, grid.source.caveats)


def points_in(path: Path, crs: str | None) -> Places:
    """Read the points in GeoJSON or a shapefile, converted to `crs`, with their attributes."""
    import shapely

    features = load_features(path)
    shapes, own = features.shapes, features.likely_crs
    is_placed = ~(shapely.is_missing(shapes) | shapely.is_empty(shapes))
    if not is_placed.any() or (shapely.get_num_coordinates(shapes[is_placed]) != 1).any():
        raise InputError(f"{path}: as a table, each of its features must be a single point")
    points = np.full((len(shapes), 3), np.nan)
    points[is_placed] = shapely.get_coordinates(shapes[is_placed], include_z=True)
    points[is_placed, :2] = transformed(points[is_placed, :2], own, crs)
    # A third coordinate is more often a height above the sea than a sign of a 3D problem.
    heights = {"altitude": points[:, 2]} if np.nan_to_num(points[:, 2]).any() else {}
    return Places(points[:, :2], own and (crs or own), heights | features.attributes)
