"""Writing maps as grids, for GIS programs."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.errors import InputError, positive
from bayes_fem.fem import manifolds
from bayes_fem.fem.points import Located, are_on, checked_points, locate
from bayes_fem.io.crs import WGS84, crs_named, transformed
from bayes_fem.io.formats import GRIDS, NETCDF
from bayes_fem.io.grid_files import save_grids
from bayes_fem.io.grids import Grid
from bayes_fem.linalg.matrix import Array
from bayes_fem.parallel import bounding_box, on_root

MOST_CELLS = 10_000_000
# By default a grid has about so many cells, in 1D to 3D.
_USUAL_CELLS = {1: 1000, 2: 100_000, 3: 100_000}


def write_grid(
    path: str | Path,
    fields: fem.Function | Mapping[str, fem.Function],
    size: float | Grid | None = None,
    *,
    crs: str | None = None,
    cells: NDArray[np.int32] | None = None,
) -> None:
    """Write scalar fields of one mesh as a grid of their values at its cells' centres. Collective.

    Args:
        path: Its suffix gives the format: .tif, .nc, or .asc for a single field. Only NetCDF can
            hold a grid in 1D or 3D.
        fields: A Function, or several by name, which become the bands or the variables.
        size: The width of the grid's cells, in degrees on the globe; or a `Grid` whose cells to
            take. By default it is a round number that gives about 100,000 cells.
        crs: The coordinate reference system of the mesh, such as "EPSG:32633".
        cells: This rank's cells of the mesh that are to be shown; by default all. Elsewhere the
            grid has no value.
    """
    path, named = Path(path), fields if isinstance(fields, Mapping) else {"value": fields}
    if not named or not all(
        isinstance(x, fem.Function) and not x.ufl_shape for x in named.values()
    ):
        raise InputError("write_grid needs a scalar DOLFINx Function, or several by their names")
    mesh = next(iter(named.values())).function_space.mesh
    if any(each.function_space.mesh is not mesh for each in named.values()):
        raise InputError("the fields in one grid must be on the same mesh")
    if path.suffix.lower() == ".asc" and len(named) > 1:
        raise InputError(f"{path}: ESRI ASCII holds one field; write several to .tif or .nc")
    layout = GridLayout(mesh, path.suffix, size, crs and crs_named(crs), cells)
    layout.write(path, {name: layout.sampled(each) for name, each in named.items()})


def _check_format(mesh: Mesh, suffix: str) -> None:
    """Raise an `InputError` unless a file with this suffix can hold a grid over the mesh."""
    if suffix.lower() not in GRIDS:
        raise InputError(f"a grid is written as .tif, .asc or .nc, not as {suffix!r}")
    if manifolds.is_embedded(mesh) and not manifolds.globe_of(mesh):
        raise InputError("a curve or a surface in space cannot be written as a grid")
    if mesh.topology.dim != 2 and suffix.lower() not in NETCDF:
        raise InputError(f"a grid in {mesh.topology.dim}D can be written only as NetCDF")


class GridLayout:
    """The cells of a grid over a mesh. Its arguments are those of `write_grid`; all is collective.

    Attributes:
        lines: The coordinates of the cells' centres along each axis.
        crs: Their coordinate reference system, if it is known.
    """

    def __init__(
        self,
        mesh: Mesh,
        suffix: str,
        size: float | Grid | None,
        crs: str | None,
        cells: NDArray[np.int32] | None,
    ) -> None:
        _check_format(mesh, suffix)
        self._mesh, self._cells, dim = mesh, cells, mesh.topology.dim
        self.crs = own = WGS84 if manifolds.globe_of(mesh) else crs
        nodes = mesh.geometry.dofmaps[0][slice(None) if cells is None else cells]
        places = manifolds.user_coordinates(mesh, mesh.geometry.x[np.unique(nodes)].T).T[:, :dim]
        if isinstance(size, Grid):
            if size.dimension != dim:
                raise InputError(f"{size.source.path} is {size.dimension}D, unlike the mesh")
            self.crs, own = size.crs or own, own or size.source.crs
            self.lines = _lines_like(size, *bounding_box(mesh.comm, size.own_points(places.T)))
        else:
            self.lines = _round_lines(size, *bounding_box(mesh.comm, places))
        self._own_crs = own
        self._located: dict[int, tuple[fem.FunctionSpace, Located]] = {}

    @cached_property
    def points(self) -> Array:
        """The centres in the mesh's coordinates, of shape (count, dimension)."""
        points = np.column_stack([x.ravel() for x in np.meshgrid(*self.lines, indexing="ij")])
        points[:, :2] = transformed(points[:, :2], self.crs, self._own_crs)
        return points

    @cached_property
    def inside(self) -> NDArray[np.intp]:
        """The indices of the `points` that lie on the mesh."""
        pole = 90 if manifolds.globe_of(self._mesh) else np.inf
        places = np.flatnonzero(np.abs(self.points[:, -1]) <= pole)
        return places[are_on(self._mesh, self.points[places])]

    def sampled(self, field: fem.Function) -> Array:
        """Return a field's value at each of the `points`; NaN outside the mesh's chosen cells."""
        V = field.function_space
        if id(V) not in self._located:
            self._located[id(V)] = V, locate(V, checked_points(V.mesh, self.points[self.inside]))
        found = self._located[id(V)][1]
        own = np.vecdot(found.basis, field.x.array[V.dofmap.list[found.cells]])
        if self._cells is not None:
            own[~np.isin(found.cells, self._cells)] = np.nan
        inside, values = np.zeros(len(self.inside)), np.full(len(self.points), np.nan)
        inside[found.indices] = own
        values[self.inside] = V.mesh.comm.allreduce(inside)
        return values

    def write(self, path: Path, values: Mapping[str, Array]) -> None:
        """Save the results of `sampled`, by their names, in one file."""
        shaped = {name: each.reshape(list(map(len, self.lines))) for name, each in values.items()}

        def save() -> None:
            try:
                save_grids(path, self.lines, shaped, self.crs)
            except OSError as error:
                raise InputError(f"cannot write {path}: {error}") from error

        on_root(self._mesh.comm, save)


def _round_lines(size: float | None, low: Array, high: Array) -> list[Array]:
    """The centres of square cells that cover a box, with their edges at multiples of their size."""
    if size is None:
        wanted = (np.prod(high - low) / _USUAL_CELLS[len(low)]) ** (1 / len(low))
        sizes = np.array([1, 2, 5, 10]) * 10.0 ** math.floor(math.log10(wanted))
        size = float(sizes[np.abs(np.log(sizes / wanted)).argmin()])
    size = positive(size, "the size of a grid's cells")
    first = np.floor(low / size + 1e-9)
    counts = np.maximum(np.ceil(high / size - 1e-9) - first, 2)
    _check_count(np.prod(counts))
    return [(start + np.arange(n) + 0.5) * size for start, n in zip(first, counts, strict=True)]


def _lines_like(grid: Grid, low: Array, high: Array) -> list[Array]:
    """The part of a grid's lines that covers a box."""
    lines = []
    for line, start, end in zip(grid.lines, low, high, strict=True):
        if np.ptp(steps := np.diff(line)) > 0.01 * steps.min():
            raise InputError(f"{grid.source.path}: its cells differ in size, so give a size")
        first = np.clip(np.searchsorted(line, start) - 1, 0, len(line) - 2)
        lines.append(line[first : max(np.searchsorted(line, end) + 1, first + 2)])
    _check_count(math.prod(map(len, lines)))
    return lines


def _check_count(count: float) -> None:
    if count > MOST_CELLS:
        raise InputError(f"the grid would have {count:,.0f} cells; the limit is {MOST_CELLS:,}")
