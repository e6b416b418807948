"""Fields on grids, from GeoTIFF, ESRI ASCII and NetCDF files, as functions of the coordinates."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike, NDArray
from scipy.spatial import KDTree

from bayes_fem.errors import InputError
from bayes_fem.io.crs import crs_named, described, is_geographic, transformed
from bayes_fem.io.files import place, reading
from bayes_fem.io.formats import GRIDS, NETCDF, refuse_other_formats, split_choice
from bayes_fem.io.grid_files import GridFile, load_netcdf, load_raster
from bayes_fem.io.sources import InputRecord
from bayes_fem.io.tabular.missing import without_codes
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import on_root

type Interpolation = Literal["linear", "nearest"]

# Coordinates in single precision, or with few digits, are off by up to this share of a cell.
_SLACK = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class Grid:
    """Values at the centres of a grid's cells. Call it with coordinates of shape (3, count).

    So it serves wherever a function of x does: as a coefficient, a prior mean or a covariate.
    Nothing here is collective.

    Attributes:
        lines: The rising coordinates of the centres along x, y and z, as far as it has those.
        values: With an axis for each of `lines`, and NaN where the file has no value.
        crs: The file's coordinate reference system, if it states one.
        source: How the file was read. Its `crs` is that of the points at which the grid is called.
        interpolation: "linear" between the centres, or "nearest" for classes such as land use.
    """

    lines: list[Array]
    values: Array
    crs: str | None
    source: InputRecord
    interpolation: Interpolation = "linear"

    def __repr__(self) -> str:
        size = " x ".join(map(str, self.values.shape))
        return f"<Grid {self.source.path.name}: {size} cells {self.extent}>"

    @property
    def dimension(self) -> int:
        """The number of coordinates that it depends on."""
        return len(self.lines)

    @property
    def extent(self) -> str:
        """Its corners in its own coordinates, and their system, for a message."""
        low, high = np.transpose([_edges(each) for each in self.lines])
        return f"from {place(low)} to {place(high)}" + (
            f" in {described(self.crs)}" if self.crs else ""
        )

    def __call__(self, x: ArrayLike) -> Array:
        """Interpolate between the centres of the nearest cells that have a value.

        The result is NaN beyond the grid's edge, and a whole cell or more from any such centre.
        """
        return self._at(self.own_points(x))

    def extended(self, x: ArrayLike) -> Array:
        """As a call, but a point that the grid does not cover gets the nearest cell's value."""
        values = self._at(points := self.own_points(x))
        if (gaps := np.isnan(values) & np.isfinite(points).all(axis=1)).any():
            tree, known = self._rim
            values[gaps] = known[tree.query(points[gaps])[1]]
        return values

    def cells(self, most: int) -> tuple[Array, Array]:
        """Return the centres and the values of the cells that have one, thinned to `most`."""
        indices = np.flatnonzero(~np.isnan(self.values))
        indices = indices[:: math.ceil(len(indices) / most)]
        points = self._centres(np.unravel_index(indices, self.values.shape))
        points[:, :2] = transformed(points[:, :2], self.crs, self.source.crs)
        return points, self.values.ravel()[indices]

    def _centres(self, indices: Sequence[NDArray[np.intp]]) -> Array:
        return np.column_stack([line[each] for line, each in zip(self.lines, indices, strict=True)])

    @cached_property
    def _rim(self) -> tuple[KDTree, Array]:
        """The cells that have a value and lie beside a gap or the edge, and their values."""
        from scipy.ndimage import binary_erosion

        is_known = ~np.isnan(self.values)
        rim = np.nonzero(is_known & ~binary_erosion(is_known))
        return KDTree(self._centres(rim)), self.values[rim]

    @cached_property
    def _is_in_degrees(self) -> bool:
        return is_geographic(self.crs)

    def own_points(self, x: ArrayLike) -> Array:
        """Return coordinates of shape (3, count) as rows of those in the grid's own system."""
        given = np.asarray(x, dtype=float)
        if given.ndim != 2 or not self.dimension <= len(given) <= 3:
            raise InputError(
                f"{self.source.path}: a grid takes coordinates of shape ({self.dimension}, count), "
                f"not {given.shape}"
            )
        points = given[: self.dimension].T.copy()
        points[:, :2] = transformed(points[:, :2], self.source.crs, self.crs)
        if self._is_in_degrees:
            west = self.lines[0][[0, -1]].mean() - 180
            points[:, 0] = west + (points[:, 0] - west) % 360
        return points

    def _at(self, points: Array) -> Array:
        brackets = [self._bracket(axis, x) for axis, x in enumerate(points.T)]
        total, weights = np.zeros((2, len(points)))
        best, nearest = np.zeros((2, len(points)))
        for corner in itertools.product(*brackets):
            value = self.values[tuple(index for index, _ in corner)]
            weight = np.where(np.isnan(value), 0, math.prod(weight for _, weight in corner))
            total += np.where(weight > 0, weight * value, 0)
            weights += weight
            best, nearest = np.maximum(weight, best), np.where(weight > best, value, nearest)
        found = nearest if self.interpolation == "nearest" else total / weights.clip(min=_SLACK)
        return np.where(weights > _SLACK, found, np.nan)

    def _bracket(self, axis: int, x: Array) -> tuple[tuple[NDArray[np.intp], Array], ...]:
        """The cells on either side of each x, and their weights, which are 0 beyond the edge."""
        line, count = self.lines[axis], len(self.lines[axis])
        low, high = _edges(line)
        slack = _SLACK * (high - low) / count
        if axis == 0 and self._is_in_degrees and abs(high - low - 360) < slack:
            # The last meridian is the neighbour of the first.
            line = np.r_[line[-1] - 360, line, line[0] + 360]
        position = np.interp(np.nan_to_num(x), line, np.arange(len(line))) - (len(line) > count)
        left = np.floor(position).astype(np.intp)
        is_inside = (x >= low - slack) & (x <= high + slack)
        share = position - left
        return (left % count, is_inside * (1 - share)), ((left + 1) % count, is_inside * share)


def _edges(line: Array) -> tuple[float, float]:
    return 1.5 * line[0] - line[1] / 2, 1.5 * line[-1] - line[-2] / 2


def read_grid(
    path: str | Path,
    comm: MPI.Comm = MPI.COMM_WORLD,
    *,
    interpolation: Interpolation = "linear",
    crs: str | None = None,
    missing: Sequence[float] | None = None,
) -> Grid:
    """Read a GeoTIFF, ESRI ASCII or NetCDF grid on rank 0, and give it to every rank. Collective.

    Args:
        path: The file. "scene.tif#2" chooses a band, and "era5.nc#t2m,time=2020-07-01" a variable
            and a place on each of its other axes.
        interpolation: "linear", or "nearest" for classes.
        crs: The system of the points at which the grid will be called, such as "EPSG:32633". By
            default it is the file's own.
        missing: Codes for a missing value, besides the one that the file declares.
    """
    if interpolation not in ("linear", "nearest"):
        raise InputError(f'interpolation must be "linear" or "nearest", not {interpolation!r}')
    grid = on_root(comm, lambda: load_grid(Path(path), crs and crs_named(crs), missing))
    grid.source.warn()
    return replace(grid, interpolation=interpolation)


def load_grid(
    path: Path, crs: str | None, missing: Sequence[float] | None = None, name: str | None = None
) -> Grid:
    """Read a grid as `read_grid` does, without warning or communicating.

    `name` chooses the band or the variable, as the text after a # in the path does.
    """
    file, choice = split_choice(path)
    choices = [each.strip() for each in [*(choice or "").split(","), name or ""] if each.strip()]
    with reading(file, "a grid"):
        if file.suffix.lower() not in GRIDS:
            refuse_other_formats(file, "grid")
            raise InputError(f"{file}: a grid is GeoTIFF (.tif), ESRI ASCII (.asc) or NetCDF (.nc)")
    found = (load_netcdf if file.suffix.lower() in NETCDF else load_raster)(file, choices)
    lines, values = _rising(path, found)
    values[np.isinf(values)] = np.nan
    caveats: tuple[str, ...] = ()
    if found.declares_missing:
        values[np.isin(values, np.array(missing or [], values.dtype))] = np.nan
    else:

        def point(index: int) -> list[float]:
            return [x[i] for x, i in zip(lines, np.unravel_index(index, values.shape), strict=True)]

        plain, caveats = without_codes(path, values.ravel().astype(float), missing, point)
        values = plain.reshape(values.shape).astype(values.dtype)
    if not (count := int(np.count_nonzero(~np.isnan(values)))):
        raise InputError(f"{path}: no cell of the grid has a value")
    used = found.crs and (crs or found.crs)
    source = InputRecord(path, count, {"value": found.name}, caveats=caveats, crs=used)
    return Grid(lines, values, found.crs, source)


def _rising(path: Path, file: GridFile) -> tuple[list[Array], Array]:
    """Rasters run from north to south, and longitudes may jump at the date line."""
    lines, values = list(file.lines), file.values
    if is_geographic(file.crs):
        lines[0] = np.unwrap(lines[0], period=360)
    for axis, line in enumerate(lines):
        steps = np.diff(line)
        if not len(steps) or not ((steps > 0).all() or (steps < 0).all()):
            raise InputError(
                f"{path}: along {'xyz'[axis]} a grid needs two cells or more, whose coordinates "
                "rise or fall steadily"
            )
        if steps[0] < 0:
            lines[axis], values = line[::-1], np.flip(values, axis)
    return lines, np.array(values, np.result_type(values, np.float32), order="C")
