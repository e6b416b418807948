"""A mesh that the problem file specifies completely. `auto_mesh` chooses the others."""

import json
import re
from typing import Any

import numpy as np
from mpi4py import MPI

from bayes_fem.app.building import groups
from bayes_fem.app.building.geography import globe_for
from bayes_fem.app.building.outlines import filled_outline
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.io.geography import onto_globe
from bayes_fem.io.meshes import TaggedMesh, box_mesh, read_mesh
from bayes_fem.io.tabular.roles import coordinate_roles
from bayes_fem.parallel import on_root


def build_mesh(file: ProblemFile, comm: MPI.Comm) -> TaggedMesh:
    """Build the box, read the mesh file or fill the outline that `[mesh]` gives. Collective."""
    table = file.problem.mesh
    if table.outline and table.size:
        return filled_outline(file, comm, table.size, table.padding or 0)
    globe, tagged = on_root(comm, lambda: globe_for(file)), _box_or_file(file, comm)
    if not (globe or file.problem.data.globe):
        return tagged
    with file.blaming("mesh.extent"):
        _require_west_first(table.extent)
    with file.blaming("mesh"):
        # A plane mesh counts its longitudes in its own way.
        return onto_globe(tagged, globe if tagged.mesh.geometry.dim == 3 else None)


def _require_west_first(extent: Any) -> None:
    """Refuse a box in degrees that may be meant to cross the date line, or the meridian of 0°."""
    if np.shape(extent) == (2, 2) and (west := extent[0][0]) - (east := extent[1][0]) > 180:
        raise InputError(
            f"longitudes must rise from the first corner to the second: write {east + 360:g} for "
            f"{east:g} to go east from {west:g}, or put {east:g} first for the wide box"
        )


def _has_three_coordinates(file: ProblemFile) -> bool:
    """Whether the problem is stated in x, y and z, so that a flat mesh is a surface in space."""
    problem = file.problem
    if (points := problem.output.points) and not isinstance(points, str) and not problem.is_timed:
        return len(points[0]) == 3
    for name, keys in problem.data.sets.items():
        if keys.kind in ("sensors", "gradients", "rays"):
            with file.blaming(problem.data.key_of(name)):
                table, columns = file.table(keys.file_name or ""), keys.columns.named
            ends = coordinate_roles(3, keys.kind == "rays")
            has_all = all(axis in columns or axis in table for axis in ends)
            # In a table of just x, y and z, the last holds the values.
            is_value = columns.get("value") == "z" or len(table.numeric_names) == 3
            return has_all and not (is_value and problem.needs_sensor_values)
    formulas = json.dumps(
        problem.model_dump(include={"forward", "prior", "data"}, exclude_unset=True)
    )
    return re.search(r"\bz\b", formulas) is not None


def _box_or_file(file: ProblemFile, comm: MPI.Comm) -> TaggedMesh:
    table = file.problem.mesh
    with file.blaming("mesh"):
        if table.file:
            return read_mesh(
                file.locate(table.file),
                comm,
                cell_tags=table.cell_tags,
                facet_tags=table.facet_tags,
                cracks=bool(table.cracks),
                flatten=not on_root(comm, lambda: _has_three_coordinates(file)),
            )
        mesh = box_mesh(table.cells or [], table.extent, table.cell_type or "simplex", comm)
    if groups.names_boundary_groups(file.problem):
        return groups.with_sides(mesh)
    return TaggedMesh(mesh, None, None, {})
