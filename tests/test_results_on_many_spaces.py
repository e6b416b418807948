"""Results folders with several spaces and meshes, vector and joint fields, and time series."""

import tracemalloc
from dataclasses import dataclass
from xml.etree import ElementTree

import basix.ufl
import numpy as np
import pytest
from dolfinx import fem
from mpi4py import MPI
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkFiltersCore import vtkCellCenters
from vtkmodules.vtkIOXML import vtkXMLPUnstructuredGridReader

import bayes_fem as bf
from bayes_fem.errors import InputError
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.results import load_results, writing_results

WORLD, SELF = MPI.COMM_WORLD, MPI.COMM_SELF


def formula(x, width, scale):
    return scale * np.array([(1 + k) * x[0] - x[1] + 0.5 * x[2] + k for k in range(width)])


def field_in(V, scale=1.0):
    field = fem.Function(V)
    field.interpolate(lambda x: formula(x, V.value_size, scale))
    return field


def assert_loaded(field, scale=1.0):
    V = field.function_space
    expected = formula(V.tabulate_dof_coordinates().T, V.value_size, scale).T.ravel()
    assert V.mesh.comm.allreduce(np.allclose(field.x.array, expected, atol=1e-12), op=MPI.LAND)


def assert_shown(path, name, width=1, scale=1.0):
    """VTK's reader finds the formula at its points, or at the centres of its cells."""
    reader = vtkXMLPUnstructuredGridReader()
    reader.SetFileName(str(path))
    reader.Update()
    grid = reader.GetOutput()
    if not grid.GetPointData().HasArray(name):
        centres = vtkCellCenters()
        centres.SetInputData(grid)
        centres.Update()
        grid = centres.GetOutput()
    points = vtk_to_numpy(grid.GetPoints().GetData())
    values = vtk_to_numpy(grid.GetPointData().GetArray(name)).reshape(len(points), -1)
    assert len(points) and values.shape[1] == (3 if width == 2 else width)
    np.testing.assert_allclose(values[:, :width], formula(points.T, width, scale).T, atol=1e-6)


def frames_in(path):
    listed = ElementTree.parse(path).iter("DataSet")
    return [(float(each.get("timestep")), path.parent / each.get("file")) for each in listed]


def on_both_communicators(folder):
    return [load_results(folder, WORLD), load_results(folder, SELF)]


@dataclass
class Growing:
    """A field that varies in time."""

    V: fem.FunctionSpace
    scale: float
    times = np.array([0.0, 0.1, 2.0])

    def at(self, time):
        return field_in(self.V, self.scale + time)


@pytest.mark.parallel
@pytest.mark.parametrize(("dim", "cell_type"), [(2, "simplex"), (3, "simplex"), (3, "tensor")])
def test_fields_of_many_kinds_come_back(shared_tmp_path, dim, cell_type):
    space = bf.Space(box_mesh([3] * dim, cell_type=cell_type, comm=WORLD))
    # On several ranks, some have no cell of so small a wall.
    wall = bf.facet_space(space, lambda x: (x[1] > 0.99) & (x[0] < 0.4), degree=3)
    part = bf.cell_space(space, lambda x: x[0] > 0.6, shape=(dim,))
    spaces = {"mean": wall.V, "state": space.V, "load": part.V}
    for name, element in {"zones": ("DG", 0), "broken": ("DG", 1), "flow": ("P", 2, (2,))}.items():
        spaces[name] = fem.functionspace(space.mesh, element)
    fields = {name: field_in(V) for name, V in spaces.items()} | {"std": field_in(wall.V, 2)}
    with writing_results(shared_tmp_path, fields, {}, [field_in(part.V, k) for k in range(2)]):
        pass
    for results in on_both_communicators(shared_tmp_path):
        assert list(results.fields) == list(fields)
        for name, field in results.fields.items():
            assert_loaded(field, 2 if name == "std" else 1)
        meshes = {name: each.function_space.mesh for name, each in results.fields.items()}
        assert meshes["mean"] is results.mesh and results.mesh.topology.dim == dim - 1
        assert meshes["state"] is meshes["zones"] is meshes["flow"] is not meshes["load"]
        assert_loaded(results.samples[1], 1)
    assert_shown(shared_tmp_path / "fields.pvtu", "std", scale=2)
    assert_shown(shared_tmp_path / "samples.pvtu", "sample_1", dim)
    for name, V in list(spaces.items())[1:]:
        assert_shown(shared_tmp_path / f"fields_{name}.pvtu", name, V.value_size)


@pytest.mark.parallel
def test_joint_and_mixed_fields_are_saved_by_part(shared_tmp_path):
    space = bf.Space(box_mesh([3, 3], comm=WORLD))
    wall, numbers = bf.facet_space(space), bf.scalar_space(space, 2)
    elements = [basix.ufl.element("P", "triangle", 2, shape=(2,)), space.V.ufl_element()]
    mixed = fem.Function(fem.functionspace(space.mesh, basix.ufl.mixed_element(elements)))
    for index, width in enumerate((2, 1)):
        mixed.sub(index).interpolate(lambda x, width=width: formula(x, width, 1))
    joint = [{"flux": field_in(wall.V, k), "a/b": numbers.interpolate([k, 7])} for k in range(3)]
    with writing_results(shared_tmp_path, {"mean": joint[1], "state": mixed}, {}, joint):
        pass
    for results in on_both_communicators(shared_tmp_path):
        assert list(results.fields) == ["flux_mean", "a/b_mean", "part0_state", "part1_state"]
        for name in ("flux_mean", "part0_state", "part1_state"):
            assert_loaded(results.fields[name])
        assert (results.fields["a/b_mean"].x.array.reshape(-1, 2) == [1, 7]).all()
        assert (results.samples[2]["a/b"].x.array.reshape(-1, 2) == [2, 7]).all()
        assert_loaded(results.samples[2]["flux"], 2)
    assert_shown(shared_tmp_path / "flux_samples.pvtu", "flux_sample_2", scale=2)


@pytest.mark.parallel
def test_series_open_in_vtk_and_come_back(shared_tmp_path):
    space = bf.Space(box_mesh([3, 3], comm=WORLD), 2)
    wall, times = bf.facet_space(space, lambda x: x[0] < 0.01), [0.0, 1 / 3, 5.0, 6.0]
    states = ((t, {"z": field_in(space.V, t), "sd": field_in(space.V, -t)}) for t in times)
    samples = (Growing(wall.V, k) for k in range(3))
    fields = {"mean": Growing(wall.V, 4)}
    with writing_results(shared_tmp_path, fields, {}, samples, series={"state": states}):
        pass
    for results in on_both_communicators(shared_tmp_path):
        assert not results.fields and results.series["state"].times.tolist() == times
        for time, frame in zip(times, results.series["state"], strict=True):
            assert_loaded(frame["z"], time)
            assert_loaded(frame["sd"], -time)
        assert_loaded(results.series["u"].at(0.1)["mean"], 4.1)
        assert_loaded(results.samples[2][-1], 4)
        with pytest.raises(InputError, match="nearest is at 5"):
            results.series["state"].at(4)
    assert [time for time, _ in frames_in(shared_tmp_path / "state.pvd")] == times
    for time, path in frames_in(shared_tmp_path / "state.pvd"):
        assert_shown(path, "sd", scale=-time)
    for time, path in frames_in(shared_tmp_path / "samples.pvd"):
        assert_shown(path, "sample_1", scale=1 + time)


def test_memory_does_not_grow_with_the_frames(tmp_path):
    V, peaks = fem.functionspace(box_mesh([80, 80], comm=SELF), ("P", 1)), []
    # Python's own table of interned names may double during a run, but not during two in a row.
    for count in (3, 40, 40):
        frames = ((time, {"z": field_in(V, time)}) for time in range(count))
        tracemalloc.start()
        with writing_results(tmp_path / str(count), {}, {}, series={"state": frames}):
            peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert min(peaks[1:]) < 1.2 * peaks[0]


def test_bad_series_are_refused_and_leave_nothing(tmp_path):
    mesh = box_mesh([2, 2], comm=SELF)
    one, other, flux = (fem.Function(fem.functionspace(mesh, (n, 1))) for n in ("P", "DG", "RT"))
    for frames, words in [
        ([], "has no frame"),
        ([(1, {"z": one}), (1, {"z": one})], "must be finite, and rise"),
        ([(0, {"z": one}), (1, {"z": other})], "need the same fields"),
        ([(0, {"z": flux})], "Lagrange elements"),
    ]:
        with pytest.raises(InputError, match=words):
            writing_results(tmp_path / "out", {}, {}, series={"state": frames}).__enter__()
    assert not list(tmp_path.iterdir())
