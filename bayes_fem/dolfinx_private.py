"""Every use of an interface that DOLFINx or Basix does not document as public.

These can change in any release, so this is the module to check when DOLFINx is upgraded. Each
function says why the public interface will not do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import basix.ufl
import numpy as np
import ufl
import ufl.sorting
from dolfinx import common, cpp, fem, graph, jit, mesh
from ffcx.codegeneration import jit as ffcx_jit
from mpi4py import MPI
from numpy.typing import NDArray

type Element = basix.ufl._ElementBase
"""What `basix.ufl.element` returns; Basix has no public name for the type."""

# UFL sorts the operands of a sum or product, and compares Constants by their running numbers as
# text, in which 10 comes before 9. One form would then have several signatures, and be compiled for
# each. Functions are compared by number, and no public setting does the same for Constants.
ufl.sorting._terminal_cmps[ufl.Constant._ufl_typecode_] = ufl.sorting._cmp_coefficient

_loaded_forms: dict[Path, tuple[Any, Any]] = {}


@contextmanager
def using_jit_cache_folder(folder: Path) -> Iterator[None]:
    """Make DOLFINx keep this process's compiled forms in `folder` while the block runs.

    The public option `jit_options` would not reach the forms that DOLFINx or a user compiles. So
    this changes the options that come next in rank, which DOLFINx read from the current folder.

    FFCx lists the whole folder each time that it loads a form, which takes longer than assembling
    a small one. So a form that was loaded once is then taken from memory.
    """
    _, options = jit._load_options()
    previous, load = options.copy(), ffcx_jit.get_cached_module

    def load_once(name: str, objects: list[str], cache: Path, timeout: int) -> tuple[Any, Any]:
        if _loaded_forms.get(cache / name, (None,))[0] is None:
            _loaded_forms[cache / name] = load(name, objects, cache, timeout)
        return _loaded_forms[cache / name]

    options["cache_dir"], ffcx_jit.get_cached_module = folder, load_once
    try:
        yield
    finally:
        ffcx_jit.get_cached_module = load
        options.clear()
        options.update(previous)


def is_condition_on(condition: fem.DirichletBC, V: fem.FunctionSpace) -> bool:
    """Return whether a Dirichlet condition is on `V` or on a subspace of it. Not collective.

    A condition gives its space as a C++ object, which only another C++ space can be compared with.
    """
    return V._cpp_object.contains(condition.function_space)


def kernel_form(
    compiled: fem.forms.CompiledForm, V: fem.FunctionSpace, cells: NDArray[np.int32]
) -> fem.Form:
    """Return a bilinear form on `V` that runs a compiled cell kernel on some cells only.

    The form has no coefficients of its own: pass their values to `fem.assemble_matrix` as `coeffs`.
    `fem.create_form` would need a Function with values on the whole mesh. Not collective.

    Args:
        compiled: The result of `fem.compile_form` for one real cell integral.
        V: The space of both the test and the trial function.
        cells: The local indices of the cells to integrate over.
    """
    kernel = compiled.ufcx_form.form_integrals[0].tabulate_tensor_float64
    address = int(compiled.module.ffi.cast("uintptr_t", kernel))
    integrals = {fem.IntegralType.cell: [(0, address, cells, np.zeros(0, np.int8))]}
    form = fem.form_cpp_class(np.float64)(
        [V._cpp_object] * 2, integrals, [], [], False, [], mesh=V.mesh._cpp_object
    )
    return fem.Form(form)


def wrapped_tags(tags: mesh.MeshTags) -> object:
    """Return the C++ object behind `tags`, which a subclass must pass to `MeshTags.__init__`."""
    return tags._cpp_object


def number_cells(submesh: mesh.Mesh, numbers: NDArray[np.int64]) -> None:
    """Give a submesh the `original_cell_index` that DOLFINx leaves out. It has no public setter."""
    submesh.topology._cpp_object.original_cell_index = numbers


def create_mesh_on_ranks(
    comm: MPI.Comm,
    element: Element,
    cells: NDArray[np.int64],
    nodes: NDArray[np.float64],
    destinations: NDArray[np.int32] | None,
) -> mesh.Mesh:
    """Create a mesh without ghost cells, sending each cell to a given rank. Collective.

    `dolfinx.mesh.create_mesh` spends over half its time matching the cells, row by row, to the
    wrong C++ overloads. The overload that takes lists is tried first, so it is called directly.

    Args:
        comm: The ranks that share the mesh.
        element: The coordinate element.
        cells: This rank's cells as global node indices, of shape (count, nodes per cell).
        nodes: This rank's part of the coordinates, of shape (count, dimension).
        destinations: The rank that is to own each of `cells`; None on a single rank.
    """
    partitioner = None
    if destinations is not None:
        ranks = graph.adjacencylist(destinations[:, None])

        def partitioner(*_: object) -> object:
            return ranks._cpp_object

    cell_map = fem.coordinate_element(element.basix_element)._cpp_object
    flat, nodes = cells.astype(np.int64).ravel(), np.ascontiguousarray(nodes, dtype=float)
    # With a limit of 2, a junction that has two cells on one rank is cut off from those on others.
    may_branch = nodes.shape[1] > element.cell.topological_dimension
    cells_per_facet = None if may_branch else 2
    made = cpp.mesh.create_mesh(comm, [flat], [cell_map], nodes, partitioner, cells_per_facet)
    return mesh.Mesh(made, ufl.Mesh(element))


def separate_intervals(starts: NDArray[np.float64], ends: NDArray[np.float64]) -> mesh.Mesh:
    """Return a mesh, on this process alone, whose cell i runs from `starts[i]` to `ends[i]`.

    Both arrays have the shape (count, dimension). `dolfinx.mesh.create_mesh` would reorder the
    cells, which takes quadratic time when none of them touch.
    """
    count, comm, interval = len(starts), MPI.COMM_SELF, mesh.CellType.interval
    nodes = np.stack([starts, ends], axis=1).reshape(2 * count, -1)
    cells = np.arange(2 * count, dtype=np.int32).reshape(count, 2)
    node_map, cell_map = common.IndexMap(comm, 2 * count), common.IndexMap(comm, count)
    links = graph.adjacencylist(cells)._cpp_object
    topology = cpp.mesh.Topology(interval, node_map, cell_map, links, None)
    element = fem.coordinate_element(interval, 1)
    geometry = mesh.create_geometry(node_map, cells, element, nodes, np.arange(2 * count))
    return mesh.Mesh(cpp.mesh.Mesh_float64(comm, topology, geometry._cpp_object), None)


def with_coordinates(domain: mesh.Mesh, x: NDArray[np.float64]) -> mesh.Mesh:
    """Return a mesh with the same topology, and so the same tags, whose local nodes are at `x`.

    `x` may have more columns than the mesh has coordinates. Collective.
    """
    old, element = domain.geometry, domain.ufl_domain().ufl_coordinate_element().sub_elements[0]
    geometry = mesh.create_geometry(
        old.index_map(), old.dofmaps[0], old.cmaps[0], x, old.input_global_indices
    )
    moved = cpp.mesh.Mesh_float64(domain.comm, domain.topology._cpp_object, geometry._cpp_object)
    return mesh.Mesh(moved, ufl.Mesh(basix.ufl.blocked_element(element, x.shape[1:])))
