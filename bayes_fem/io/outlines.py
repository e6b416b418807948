"""The outline and holes that a problem file names, and the mesh that fills them. Collective."""

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.io.meshing import mesh_outline
from bayes_fem.io.problem_file import ProblemFile
from bayes_fem.io.tables import read_points


def filled_outline(file: ProblemFile, comm: MPI.Comm, size: float, padding: float) -> TaggedMesh:
    table = file.problem.mesh
    names = [table.outline or "", *(table.holes or [])]
    outline, *holes = (polygon(file, name, comm) for name in names)
    with file.blaming(f"mesh: {', '.join(names)}"):
        return mesh_outline(outline, size, comm, holes, padding)


def polygon(file: ProblemFile, name: str, comm: MPI.Comm) -> NDArray[np.float64]:
    with file.blaming("mesh"):
        table = read_points(file.locate(name), comm, 2, values=False)
        # R separates polygons by such rows, and skipping one would join them.
        if table.skipped:
            raise InputError(
                f"{name}, line {table.skipped[0]}: a vertex is missing; "
                "give each polygon its own file"
            )
    return table.points
