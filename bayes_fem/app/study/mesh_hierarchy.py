"""Coarser and finer versions of a problem file's mesh, for a refinement study."""

import basix
import basix.ufl
import dolfinx
import numpy as np
from dolfinx.mesh import Mesh
from mpi4py import MPI
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.errors import InputError
from bayes_fem.fem.distribution import partitioned_mesh
from bayes_fem.fem.seams import accept_seams
from bayes_fem.fem.space import Space
from bayes_fem.io.mesh_files.mesh_arrays import MAX_CELLS, MeshArrays
from bayes_fem.io.meshes import box_mesh, distribute

# By default a mesh is refined up to so many unknowns. In 1D rounding sets the limit, not time.
_USUAL_DOFS = {1: 600, 2: 70_000, 3: 40_000}
# Fractional powers and coloured noise cost some ten times as much.
_USUAL_DOFS_IF_FRACTIONAL = {1: 600, 2: 20_000, 3: 6000}
_MOST_REFINEMENTS, _USUAL_LEVELS, _LEAST_LEVELS = 4, 4, 3
_FEWEST_CELLS = 2


def mesh_hierarchy(
    space: Space, problem: ProblemSpec, coarser: int | None = None, finer: int | None = None
) -> tuple[list[Space], int]:
    """Build spaces on a sequence of meshes, each with half the h of the one before. Collective.

    By default there are at least three levels, and as many refinements as are quick to solve.

    Args:
        space: The space on the problem file's own mesh.
        problem: The contents of the problem file.
        coarser: The number of coarser levels. Only a built-in box can have any.
        finer: The number of finer levels.

    Returns:
        The spaces from coarse to fine, and the index of `space` among them.
    """
    table, forward = problem.mesh, problem.forward
    powers = [fixed(problem.prior.alpha)]
    powers += [forward.power, forward.outer_power] if forward else []
    is_whole = problem.noise.is_white and all(power == round(power) for power in powers)
    usual_dofs = _USUAL_DOFS if is_whole else _USUAL_DOFS_IF_FRACTIONAL
    dimension, cells = space.dimension, np.array(table.cells or [1])
    halvings = max(int(np.log2(cells.min() / _FEWEST_CELLS)), 0)
    if min(coarser or 0, finer or 0) < 0:
        raise InputError("the numbers of coarser and finer levels cannot be negative")
    if (coarser or 0) > halvings:
        raise InputError(f"this mesh has room for {halvings} coarser level(s), not {coarser}")
    if finer is None:
        quick = int(np.log2(usual_dofs[dimension] / space.dofs) / dimension + 0.1)
        needed = _LEAST_LEVELS - 1 - (halvings if coarser is None else coarser)
        finer = max(min(quick, _MOST_REFINEMENTS), needed, 0)
    if coarser is None:
        coarser = min(max(_USUAL_LEVELS - 1 - finer, 0), halvings)
    count = space.mesh.topology.index_map(dimension).size_global
    if dimension * finer > np.log2(MAX_CELLS / count):
        raise InputError(f"{finer} refinements would pass the limit of {MAX_CELLS:,} cells")

    spaces: list[Space] = []
    for level in range(-coarser, finer + 1):
        if level == 0:
            spaces.append(space)
            continue
        if table.cells:
            counts = np.ceil(cells * 2.0**level).astype(int).tolist()
            mesh = box_mesh(counts, table.extent, table.cell_type or "simplex", space.mesh.comm)
        else:
            mesh = accept_seams(refined(spaces[-1].mesh))
        spaces.append(Space(mesh, table.degree, table.mass))
    return spaces, coarser


def refined(mesh: Mesh) -> Mesh:
    """Return the mesh with every edge halved. Curved cells keep their shape. Collective."""
    if mesh.geometry.cmaps[0].degree > 1:
        return _refined_curved(mesh)
    for dimension in range(1, max(mesh.topology.dim, 2)):
        mesh.topology.create_entities(dimension)
    if mesh.topology.dim == 1:
        return dolfinx.mesh.refine(mesh)[0]
    return dolfinx.mesh.uniform_refine(mesh)


def _refined_curved(mesh: Mesh) -> Mesh:
    """Refine the reference cell and map it to each cell, since DOLFINx refines no curved ones."""
    cell_map = mesh.ufl_domain().ufl_coordinate_element()
    element, shape = cell_map.basix_element, mesh.topology.cell_name()
    tdim, gdim = mesh.topology.dim, mesh.geometry.dim
    corners = basix.geometry(element.cell_type)
    whole = np.arange(len(corners))
    children = refined(
        distribute(MeshArrays(shape, 1, corners, whole[None], whole, None, None), MPI.COMM_SELF)
    ).geometry
    straight = basix.create_element(basix.ElementFamily.P, element.cell_type, 1)

    def in_children(points: NDArray) -> NDArray:
        places = straight.tabulate(0, points)[0, :, :, 0] @ children.x[children.dofmaps[0]]
        return places.reshape(-1, 3)[:, :tdim].copy()

    # The children's nodes are those of twice the degree, so such a space numbers them on all ranks.
    once, twice = (
        basix.ufl.element("P", shape, degree, basix.LagrangeVariant.equispaced)
        for degree in (element.degree, 2 * element.degree)
    )
    dofmap = dolfinx.fem.functionspace(mesh, twice).dofmap
    among_twice = cdist(in_children(once.basix_element.points), twice.basix_element.points)
    local = dofmap.list[:, among_twice.argmin(axis=1)]
    weights = element.tabulate(0, in_children(element.points))[0, :, :, 0]
    nodes = np.empty((dofmap.index_map.size_local + dofmap.index_map.num_ghosts, gdim))
    nodes[local] = weights @ mesh.geometry.x[mesh.geometry.dofmaps[0], :gdim]
    local = local[: mesh.topology.index_map(tdim).size_local].reshape(-1, element.dim)
    cells = dofmap.index_map.local_to_global(local.ravel()).reshape(local.shape)
    owned = nodes[: dofmap.index_map.size_local]
    return partitioned_mesh(mesh.comm, cell_map, cells, owned, nodes[local].mean(axis=1))
