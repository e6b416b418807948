from pathlib import Path

import dolfinx
import meshio
import numpy as np
import pytest
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.io import fields
from bayes_fem.io.fields import read_field
from bayes_fem.io.interpolants import GridField
from bayes_fem.io.meshes import box_mesh, read_mesh
from bayes_fem.parallel import on_root

pytestmark = pytest.mark.parallel

WORLD = MPI.COMM_WORLD


def linear(x):
    return 1 + 2 * x[0] - 3 * x[1] + x[2]


def quadratic(x):
    return x[0] ** 2 - x[0] * x[1] + x[2]


def space(cells=(5, 4), degree=1, cell_type="simplex", extent=None):
    return dolfinx.fem.functionspace(box_mesh(cells, extent, cell_type), ("Lagrange", degree))


def irregular_space(degree=1, scale=1.0, offset=0.0):
    mesh = box_mesh([5, 4])
    x = mesh.geometry.x
    x[:, :2] = offset + scale * (x[:, :2] + 0.1 * np.sin(3 * x[:, [1, 0]] + x[:, :2]))
    return dolfinx.fem.functionspace(mesh, ("Lagrange", degree))


def function(V, formula, name="u"):
    u = dolfinx.fem.Function(V, name=name)
    u.interpolate(formula)
    return u


def all_nodes(V):
    owned = V.tabulate_dof_coordinates()[: V.dofmap.index_map.size_local]
    return np.random.default_rng(0).permutation(np.concatenate(WORLD.allgather(owned)))


def grid(*axes):
    points = np.stack([x.ravel() for x in np.meshgrid(*axes)], axis=1)
    return np.pad(points, ((0, 0), (0, 3 - len(axes))))


def assert_is(field, formula):
    expected = function(field.function_space, formula)
    np.testing.assert_allclose(field.x.array, expected.x.array, atol=1e-10)


@pytest.fixture
def table(shared_tmp_path):
    def write(points, formula, digits="%.17g"):
        path, rows = shared_tmp_path / "field.csv", np.column_stack([points, formula(points.T)])
        formats = [digits] * 3 + ["%.17g"]
        on_root(WORLD, lambda: np.savetxt(path, rows, formats, ",", header="x,y,z,u"))
        return path

    return write


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize(
    ("scale", "offset", "digits"),
    [(1, 0, "%.17g"), (1, 0, "%.3f"), (1e-6, 0, "%.4g"), (1e3, 5e6, "%.0f"), (1, 5e6, "%.10g")],
)
def test_values_at_rounded_nodes_in_any_order(table, degree, scale, offset, digits):
    V = irregular_space(degree, scale, offset)

    def formula(x):
        return np.sin(5 * (x[0] - offset) / scale) + (x[1] - offset) / scale

    field = read_field(table(all_nodes(V), formula, digits), V)
    expected = function(V, formula).x.array
    np.testing.assert_allclose(field.x.array, expected, atol=1e-10 + 1e-14 * offset / scale)


def test_rounded_nodes_of_a_box_are_not_interpolated(table):
    V = space([3, 7])
    assert_is(read_field(table(all_nodes(V), quadratic, "%.3f"), V), quadratic)


def test_vertices_serve_a_higher_degree(table):
    assert_is(read_field(table(all_nodes(irregular_space()), linear), irregular_space(3)), linear)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_uneven_grid_is_interpolated(table, dim):
    def multilinear(x):
        return (1 + x[0]) * (2 - x[1]) * (3 + x[2])

    points = grid(*[[1.2, 0.51, 0.3, 0]] * dim)
    assert_is(read_field(table(points, multilinear), space([2] * dim, 2)), multilinear)


@pytest.mark.filterwarnings("ignore:.*skipped 25 row")
def test_grid_may_lack_points_outside_the_mesh(table):
    mesh = read_mesh(Path(__file__).parents[1] / "meshes/l_shape.msh").mesh
    path = table(
        grid(*[np.linspace(0, 1, 11)] * 2),
        lambda x: np.where(np.minimum(x[0], x[1]) > 0.55, np.nan, linear(x)),
    )
    assert_is(read_field(path, dolfinx.fem.functionspace(mesh, ("Lagrange", 1))), linear)
    with pytest.raises(InputError, match="no value for the node"):
        read_field(path, space())


def test_tables_that_do_not_give_every_node_are_refused(table):
    V = irregular_space(2)
    nodes = all_nodes(V)
    with pytest.raises(InputError, match=r"field\.csv: no value for the node at .*1 of 99"):
        read_field(table(nodes[1:], linear), V)
    with pytest.raises(InputError, match="no value for the node"):
        read_field(table(nodes + np.array([1e-3, 0, 0]), linear), V)
    with pytest.raises(InputError, match=r"node at \(1, "):
        read_field(table(grid([0, 0.5, 0.99], [0, 1]), linear), space())
    with pytest.raises(InputError, match="line 101: a second, different value"):
        read_field(table(nodes[[*range(99), 0]], lambda x: np.arange(100)), V)


def write_with_dolfinx(path, *functions):
    writer = dolfinx.io.XDMFFile if path.suffix == ".xdmf" else dolfinx.io.VTKFile
    with writer(WORLD, path, "w") as file:
        if path.suffix == ".xdmf":
            file.write_mesh(functions[0].function_space.mesh)
        for u in functions:
            file.write_function(u)
    WORLD.barrier()
    return path


@pytest.mark.parametrize(
    ("suffix", "cells", "cell_type", "degree"),
    [
        (".xdmf", [5], "simplex", 1),
        (".xdmf", [3, 4], "tensor", 1),
        (".xdmf", [2, 2, 2], "simplex", 1),
        (".pvd", [3, 4], "simplex", 1),
        (".pvd", [3, 4], "simplex", 2),
        (".pvd", [3, 4], "simplex", 3),
        (".pvd", [2, 2, 2], "tensor", 2),
    ],
)
def test_fields_from_dolfinx_on_the_same_and_another_mesh(
    shared_tmp_path, suffix, cells, cell_type, degree
):
    V, formula = space(cells, degree, cell_type), quadratic if degree > 1 else linear
    path = write_with_dolfinx(shared_tmp_path / f"field{suffix}", function(V, formula))
    assert_is(read_field(path, V), formula)
    assert_is(read_field(path, space(cells, 3, cell_type)), formula)
    dim = len(cells)
    assert_is(read_field(path, space([3] * dim, 2, extent=[[0.1] * dim, [1] * dim])), formula)
    with pytest.raises(InputError, match=r"does not cover.*1\.1"):
        read_field(path, space([1] * dim, extent=[[0] * dim, [1.1] * dim]))


@pytest.mark.parametrize("suffix", [".vtu", ".xdmf"])
def test_fields_from_meshio(shared_tmp_path, suffix):
    points = np.vstack([[9, 9, 0], grid([0.0, 1.0], [0.0, 1.0])])
    data = {"u": linear(points.T), "v": points}
    square = meshio.Mesh(points, [("quad", [[1, 2, 4, 3]])], data, {"k": [[0.5]]})
    path, V = shared_tmp_path / f"field{suffix}", space()
    on_root(WORLD, lambda: square.write(path))
    assert_is(read_field(path, V, "u"), linear)
    refusals = {None: "which field.*'u', 'v'", "w": "no field is 'w'", "v": "scalar", "k": "nodes"}
    for name, message in refusals.items():
        with pytest.raises(InputError, match=message):
            read_field(path, V, name)
    with pytest.raises(InputError, match="not 3D"):
        read_field(path, space([1, 1, 1]), "u")


@pytest.mark.parametrize("suffix", [".vtu", ".xdmf"])
def test_truncated_file_is_refused_quietly(shared_tmp_path, suffix, capfd):
    path, V = shared_tmp_path / f"field{suffix}", space()

    def write():
        meshio.Mesh(np.eye(3), [("triangle", [[0, 1, 2]])], {"u": np.ones(3)}).write(path)
        path.write_bytes(path.read_bytes()[:-150])

    on_root(WORLD, write)
    with pytest.raises(InputError, match=f"field{suffix}"):
        read_field(path, V)
    assert capfd.readouterr() == ("", "")


def test_time_series_and_other_spaces_are_refused(shared_tmp_path):
    V = space()
    path = write_with_dolfinx(shared_tmp_path / "series.xdmf", *[function(V, linear)] * 2)
    with pytest.raises(InputError, match="2 time steps"):
        read_field(path, V)
    with pytest.raises(InputError, match="scalar, continuous"):
        read_field(path, dolfinx.fem.functionspace(V.mesh, ("DG", 1)))


def test_single_precision_vtu_as_paraview_saves_it(shared_tmp_path):
    from vtkmodules.vtkIOXML import vtkXMLUnstructuredGridReader, vtkXMLUnstructuredGridWriter

    V, path = irregular_space(scale=1e3, offset=3e5), shared_tmp_path / "field.vtu"
    nodes = all_nodes(V)

    def write():
        cells = [("vertex", np.arange(len(nodes))[:, None])]
        meshio.Mesh(nodes.astype(np.float32), cells, {"u": linear(nodes.T)}).write(path)
        reader, writer = vtkXMLUnstructuredGridReader(), vtkXMLUnstructuredGridWriter()
        reader.SetFileName(str(path))
        reader.Update()
        writer.SetInputData(reader.GetOutput())
        writer.SetFileName(str(path))
        writer.EncodeAppendedDataOff()
        writer.Write()

    on_root(WORLD, write)
    assert_is(read_field(path, V), linear)


@pytest.mark.parametrize("source", ["nodes", "grid", "mesh"])
def test_a_rank_gets_only_its_part_of_the_file(table, shared_tmp_path, monkeypatch, source):
    V, sizes = space([40, 40]), []
    if source == "mesh":
        path = write_with_dolfinx(shared_tmp_path / "u.xdmf", function(space([37, 37]), linear))
    else:
        path = table(grid(*[np.linspace(0, 1, 41 if source == "nodes" else 38)] * 2), linear)
    part_of = fields._Nodes.part_of

    def watched(*arguments):
        part = part_of(*arguments)
        sizes.append(part.table.size if isinstance(part, GridField) else len(part.values))
        return part

    monkeypatch.setattr(fields._Nodes, "part_of", watched)
    assert_is(read_field(path, V), linear)
    assert 0 < max(sizes) < 1.25 * 41**2 / WORLD.size
