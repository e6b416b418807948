"""What VTK interpolates from a results folder, and what reading it back as data gives."""

import basix
import numpy as np
import pytest
from dolfinx import fem
from mpi4py import MPI
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkCommonCore import reference
from vtkmodules.vtkIOXML import vtkXMLPUnstructuredGridReader

from bayes_fem.io.fields import read_field
from bayes_fem.io.mesh_files.mesh_arrays import MeshArrays
from bayes_fem.io.meshes import box_mesh, distribute
from bayes_fem.io.results import load_results, writing_results

WORLD = MPI.COMM_WORLD
KINDS = [(1, "simplex"), (2, "simplex"), (2, "tensor"), (3, "simplex"), (3, "tensor")]


def bent(x, order):
    """Adds to the last coordinate a polynomial in the first; `unbent` undoes it."""
    return x + np.outer(0.2 * x[:, 0] ** order * (order > 1), np.eye(x.shape[1])[-1])


def unbent(x, order):
    return 2 * x - bent(x, order)


def bent_box(dim, cell_type, order):
    """With its nodes numbered at random, so that neighbouring cells are oriented differently."""
    box = box_mesh([2] * dim, cell_type=cell_type, comm=MPI.COMM_SELF)
    shape, even = box.topology.cell_name(), basix.LagrangeVariant.equispaced
    V = fem.functionspace(box, basix.ufl.element("P", shape, order, even))
    nodes = bent(V.tabulate_dof_coordinates()[:, :dim], order)
    numbers = np.random.default_rng(0).permutation(len(nodes))
    arrays = MeshArrays(
        shape, order, nodes[numbers.argsort()], numbers[V.dofmap.list], numbers, None, None
    )
    return distribute(arrays if WORLD.rank == 0 else None, WORLD)


def shown_between_nodes(path, name, dim):
    """A random point in each cell, and the value that VTK shows there."""
    reader = vtkXMLPUnstructuredGridReader()
    reader.SetFileName(str(path))
    reader.Update()
    grid, rng, points, shown = reader.GetOutput(), np.random.default_rng(0), [], []
    values = vtk_to_numpy(grid.GetPointData().GetArray(name))
    for cell in map(grid.GetCell, range(grid.GetNumberOfCells())):
        within = np.pad(rng.dirichlet(np.ones(dim + 1))[:dim], (0, 3 - dim))
        point, weights = [0.0] * 3, [0.0] * cell.GetNumberOfPoints()
        cell.EvaluateLocation(reference(0), within, point, weights)
        points.append(point[:dim])
        shown.append(weights @ values[[cell.GetPointId(i) for i in range(len(weights))]])
    return np.array(points), np.array(shown)


@pytest.mark.parametrize(
    ("dim", "cell_type", "order", "degree"),
    [pytest.param(*kind, 1, 3, marks=pytest.mark.parallel) for kind in KINDS]
    + [pytest.param(2, "simplex", 3, 1, marks=pytest.mark.parallel)]
    + [(*kind, *pair) for kind in KINDS[1:] for pair in [(2, 3), (3, 3), (2, 1), (3, 2)]],
)
def test_paraview_shows_the_field_between_nodes(shared_tmp_path, dim, cell_type, order, degree):
    def exact(points):
        """A polynomial on each reference cell, so the space holds it exactly."""
        return (unbent(points[:, :dim], order) @ [1.0, -2.0, 1.5][:dim] - 0.3) ** degree

    V = fem.functionspace(bent_box(dim, cell_type, order), ("P", degree))
    field = fem.Function(V)
    field.x.array[:] = exact(V.tabulate_dof_coordinates())
    with writing_results(shared_tmp_path, {"mean": field}, {}, [field, field]):
        pass
    for file, name in (("fields", "mean"), ("samples", "sample_0"), ("samples", "sample_1")):
        points, shown = shown_between_nodes(shared_tmp_path / f"{file}.pvtu", name, dim)
        assert shown == pytest.approx(exact(points), abs=1e-12)

    read = read_field(shared_tmp_path / "fields.pvtu", V)
    assert read.x.array == pytest.approx(field.x.array, abs=1e-9)
    loaded = load_results(shared_tmp_path).fields["mean"]
    nodes = loaded.function_space.tabulate_dof_coordinates()
    assert loaded.x.array == pytest.approx(exact(nodes), abs=1e-12)


def test_thirds_with_few_digits_do_not_pass_for_rounded_nodes(shared_tmp_path):
    V = fem.functionspace(box_mesh([3], [0, 9]), ("P", 3))
    field = fem.Function(V)
    field.interpolate(lambda x: x[0] ** 3)
    with writing_results(shared_tmp_path, {"mean": field}, {}):
        pass
    assert read_field(shared_tmp_path / "fields.pvtu", V).x.array == pytest.approx(field.x.array)
