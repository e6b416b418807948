"""The cells and nodes of a box, of which each rank generates only its own share.

DOLFINx's built-in intervals and rectangles are generated whole on rank 0. The numbering here is the
same as theirs, so that a seed gives the same noise on both.
"""

from collections.abc import Sequence

import basix.ufl
import numpy as np
from dolfinx.mesh import Mesh
from mpi4py import MPI

from bayes_fem.fem.distribution import Indices, Points, partitioned_mesh, share_of

# The shape of the cells in 1D, 2D and 3D, and the corners of those that fill one step of the grid.
FILLINGS = {
    "simplex": (
        ("interval", [[0, 1]]),
        ("triangle", [[0, 1, 3], [0, 2, 3]]),
        (
            "tetrahedron",
            [[0, 1, 3, 7], [0, 1, 7, 5], [0, 5, 7, 4], [0, 3, 2, 7], [0, 6, 4, 7], [0, 2, 6, 7]],
        ),
    ),
    "tensor": (
        ("interval", [[0, 1]]),
        ("quadrilateral", [[0, 1, 2, 3]]),
        ("hexahedron", [[0, 1, 2, 3, 4, 5, 6, 7]]),
    ),
}


def mesh_of_grid(lines: Sequence[Points], cell_type: str, comm: MPI.Comm) -> Mesh:
    """Build the distributed mesh of a rectilinear grid. Collective.

    Args:
        lines: For each axis, the ascending coordinates of the nodes along it.
        cell_type: "simplex", or "tensor" for quadrilaterals and hexahedra.
        comm: The ranks that share the mesh.
    """
    dim, sizes = len(lines), np.array([len(line) for line in lines])
    shape, filling = FILLINGS[cell_type][dim - 1]
    quickest_first = [1, 0] if shape == "quadrilateral" else list(range(dim))

    def own_indices(counts: Indices) -> Indices:
        run = share_of(int(counts.prod()), comm)
        indices = np.unravel_index(np.arange(run.start, run.stop), counts[quickest_first], "F")
        return np.array(indices)[quickest_first]

    nodes = np.column_stack([line[i] for line, i in zip(lines, own_indices(sizes), strict=True)])
    strides = np.cumprod([1, *sizes[quickest_first][:-1]])
    corners = np.array(list(np.ndindex(*[2] * dim)))[:, ::-1] @ strides
    steps = own_indices(sizes - 1).T
    first_nodes = steps @ strides[quickest_first]
    cells = np.add.outer(first_nodes, corners[filling]).reshape(-1, len(filling[0]))
    element = basix.ufl.element("Lagrange", shape, 1, shape=(dim,))
    return partitioned_mesh(comm, element, cells, nodes, np.repeat(steps, len(filling), axis=0))
