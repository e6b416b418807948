"""Laying a curve or surface out on a line or a plane, so that its fields can be drawn."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from dolfinx import fem
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.fem import manifolds
from bayes_fem.fem.globe import Globe
from bayes_fem.fem.nearest_points import NearestPoints
from bayes_fem.parallel import bounding_box
from bayes_fem.plot.view import Layout

# A body is seen from here, and a bent surface from the far side too. No face of a box is edge-on.
EYE = np.array([0.48, -0.64, 0.6])


@dataclass(frozen=True)
class Chart:
    """Where some of this rank's cells are drawn.

    Attributes:
        dofs: A row with the nodes of each cell, or of each triangle of a solid's surface. A cell
            may be drawn twice.
        nodes: The drawn coordinates of their nodes, of shape (cells, nodes of a cell, dimension).
        layout: The axes' labels, and where the sensors are drawn.
        heights: How near each of those nodes is to the viewer, if cells may hide each other.
        limits: The lowest and the highest coordinate to show, for the axes that have such.
        poles: On a map of the globe, whether the cells cover the south and the north pole.
    """

    dofs: NDArray
    nodes: NDArray
    layout: Layout
    heights: NDArray | None = None
    limits: dict[int, tuple[float, float]] = field(default_factory=dict)
    poles: tuple[bool, ...] = ()


def charts_of(
    V: fem.FunctionSpace, cells: NDArray | None, sensors: NDArray | None, polar: bool = True
) -> list[Chart]:
    """The charts that show some cells of an embedded mesh, or all for None. Collective.

    With `polar`, a region around a pole of the globe is seen from above.
    """
    mesh, width = V.mesh, V.mesh.geometry.dim
    if cells is None:
        cells = np.arange(mesh.topology.index_map(mesh.topology.dim).size_local)
    dofs = V.dofmap.list[cells]
    nodes = V.tabulate_dof_coordinates()[dofs, :width]
    marks = np.empty((0, width)) if sensors is None else manifolds.positions(mesh, sensors)
    if globe := manifolds.globe_of(mesh):
        return [_map(globe, dofs, nodes, marks, mesh.comm, polar)]
    if (frame := manifolds.flat_frame(mesh)) is not None:
        layout = Layout(tuple(map(_name_of, frame)), marks @ frame.T)
        return [Chart(dofs, nodes @ frame.T, layout)]
    if mesh.topology.dim == 1:
        starts, lengths = _unrolled(mesh)
        along = starts[cells, None] + lengths[cells, None] * V.element.interpolation_points.T
        owners, holders, reference = NearestPoints(mesh).find(marks)
        mine, places = owners == mesh.comm.rank, np.where(owners < mesh.comm.size, 0.0, np.nan)
        places[mine] = starts[holders[mine]] + lengths[holders[mine]] * reference[mine, 0]
        layout = Layout(("distance along the curve",), mesh.comm.allreduce(places)[:, None])
        return [Chart(dofs, along[..., None], layout)]
    return [_seen_from(eye, dofs, nodes, marks, mesh.comm) for eye in (EYE, -EYE)]


def _name_of(direction: NDArray) -> str:
    axis, rounded = int(direction.argmax()), tuple((direction.round(2) + 0.0).tolist())
    return "xyz"[axis] if direction[axis] > 1 - 1e-9 else f"along {rounded}"


def frame_of(eye: NDArray) -> NDArray:
    """The directions to the right, upwards and towards a viewer at `eye`, as rows."""
    right = np.cross([0, 0, 1], eye) / np.hypot(*eye[:2])
    return np.array([right, np.cross(eye, right), eye])


def axes_triad(frame: NDArray, low: NDArray, high: NDArray) -> dict[str, NDArray]:
    """The `Layout.lines` that show the three axes, in the corner of a view from `low` to `high`."""
    length = 0.09 * (high - low)[:2].max()
    steps = length * np.array([1.35, 0, 1])[:, None]
    origin = low[:2] + length * np.array([0, 0.2])
    return {axis: origin + steps * along for axis, along in zip("xyz", frame[:2].T, strict=True)}


def _seen_from(
    eye: NDArray, dofs: NDArray, nodes: NDArray, marks: NDArray, comm: MPI.Comm
) -> Chart:
    frame, side = frame_of(eye), "above" if eye[2] > 0 else "below, behind"
    turned = nodes @ frame.T
    lines = axes_triad(frame, *bounding_box(comm, turned))
    layout = Layout(("", ""), marks @ frame.T, caption=f"from {side}", lines=lines)
    return Chart(dofs, turned[..., :2], layout, turned[..., 2])


def _map(
    globe: Globe, dofs: NDArray, nodes: NDArray, marks: NDArray, comm: MPI.Comm, polar: bool
) -> Chart:
    """A map in longitude and latitude or, for a region around a pole, one with their lines."""
    places = globe.places(nodes.reshape(-1, 3)).reshape(*nodes.shape[:2], 2)
    middles = globe.places(nodes.mean(axis=1))[:, :1]
    # Each cell stays in one piece at the edge of the map, and a pole has any longitude.
    offsets = (places[..., 0] - middles + 180) % 360 - 180
    places[..., 0] = middles + offsets * (np.abs(places[..., 1]) < 90 - 1e-9)
    low, high = bounding_box(comm, places)
    goes_round = high[0] - low[0] > 180 and (low[1] > -30 or high[1] < 30)
    if polar and goes_round and abs(globe.latitude) > 45:
        flat = globe.chart(nodes.reshape(-1, 3)).reshape(places.shape)
        layout = Layout(("km", "km"), globe.chart(marks), lines=_graticule(globe, low[1], high[1]))
        return Chart(dofs, flat, layout)
    shrinkage = float(np.cos(np.radians(low[1] + high[1]) / 2))
    layout = Layout(
        ("longitude (°)", "latitude (°)"), globe.places(marks), shrinkage=shrinkage, globe=globe
    )
    if high[0] - low[0] < 360:
        return Chart(dofs, places, layout)
    cut = np.flatnonzero((np.abs(places[..., 0] - globe.longitude) > 180).any(axis=1))
    twins = places[cut] - np.sign(middles[cut, None] - globe.longitude) * [360, 0]
    limits = {0: (globe.longitude - 180, globe.longitude + 180)}
    # The longitudes of a cell around a pole leave no gap of half a turn.
    turns = np.sort(places[..., 0], axis=1)
    is_polar = np.diff(turns, append=turns[:, :1] + 360).max(axis=1) <= 180 + 1e-6
    is_polar |= (np.abs(places[..., 1]) >= 90 - 1e-9).any(axis=1)
    poles = tuple(comm.allreduce(sum(places[is_polar, 0, 1] * x > 0)) > 0 for x in (-1, 1))
    limits[1] = tuple(np.where(poles, [-90, 90], [low[1], high[1]]))
    drawn = np.vstack([dofs, dofs[cut]]), np.vstack([places, twins])
    return Chart(*drawn, layout, None, limits, poles)


def _graticule(globe: Globe, south: float, north: float) -> dict[str, NDArray]:
    """Meridians and parallels on the chart, by their labels, each of which is at its start."""
    pole = np.copysign(90, globe.latitude)
    reach = abs(pole - (south if pole > 0 else north))
    step = next(s for s in (30, 20, 10, 5, 2, 1, 0.5, 0.1, reach / 4) if s <= reach / 3)
    shares, lines = np.linspace(0, 1, 181), {}
    for east in range(-150, 181, 30):
        away = reach * np.append(0.6, shares)
        lines[f"{east}°E" if east >= 0 else f"{-east}°W"] = east + 0 * away, away
    for away in np.arange(step, reach, step):
        lines[f"{90 - away:g}°{'N' if pole > 0 else 'S'}"] = 45 + 360 * shares, away + 0 * shares
    return {
        label: globe.chart(globe.positions(np.column_stack([east, pole - np.sign(pole) * away])))
        for label, (east, away) in lines.items()
    }


def _unrolled(mesh: Mesh) -> tuple[NDArray, NDArray]:
    """Where each owned cell of a curve starts on a line, and its length, with the sign of its way.

    The walk begins at an end if there is one. Branches and further pieces follow one another.
    """
    corners = mesh.geometry.dofmaps[0][: mesh.topology.index_map(1).size_local, :2]
    parts = mesh.comm.allgather(mesh.geometry.x[corners])
    ends = np.concatenate(parts)
    vertices = np.unique(ends.reshape(-1, 3), axis=0, return_inverse=True)[1].reshape(-1, 2)
    lengths, starts = np.linalg.norm(ends[:, 1] - ends[:, 0], axis=1), np.full(len(ends), np.nan)
    leaving = defaultdict(list)
    for cell, (first, second) in enumerate(vertices.tolist()):
        leaving[first].append((second, cell))
        leaving[second].append((first, cell))
    walked = 0.0
    # A walk may stop short of some branches, so each vertex gets as many turns as it has cells.
    for vertex in sorted(vertices.ravel().tolist(), key=lambda at: (len(leaving[at]) == 2, at)):
        while onward := [way for way in leaving[vertex] if np.isnan(starts[way[1]])]:
            vertex, cell = min(onward)
            starts[cell], walked = walked, walked + lengths[cell]
            if vertices[cell, 0] == vertex:
                starts[cell], lengths[cell] = walked, -lengths[cell]
    own = np.arange(len(corners)) + sum(map(len, parts[: mesh.comm.rank]))
    return starts[own], lengths[own]
