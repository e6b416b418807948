"""Results folders: exact reloading, ParaView files, pictures, and faults while writing."""

import json
from pathlib import Path

import basix.ufl
import meshio
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOXML import vtkXMLPUnstructuredGridReader

from bayes_fem.errors import InputError
from bayes_fem.fem.points import evaluate
from bayes_fem.io.meshes import box_mesh
from bayes_fem.io.results import load_results, writing_results
from bayes_fem.parallel import failing_together
from bayes_fem.plot import plot_fields
from bayes_fem.plot.raster import Raster
from bayes_fem.posterior.estimate import Estimate

WORLD, SELF = MPI.COMM_WORLD, MPI.COMM_SELF
BOXES = [
    ([2], "simplex"),
    ([3, 2], "simplex"),
    ([3, 2], "tensor"),
    ([2, 2, 1], "simplex"),
    ([2, 2, 1], "tensor"),
]


def wavy(x):
    return np.sin(3 * x[0] + 5 * x[1] ** 2 - 2 * x[2])


def field_on(domain, degree=1, formula=wavy):
    field = fem.Function(fem.functionspace(domain, ("Lagrange", degree)))
    field.interpolate(formula)
    return field


def save(folder, field, extra="table.csv"):
    with writing_results(folder, {"mean": field}, {}) as staging:
        (staging / extra).write_text(extra)


def all_values(field):
    V = field.function_space
    owned = field.x.array[: V.dofmap.index_map.size_local]
    return np.sort(np.concatenate(V.mesh.comm.allgather(owned)))


def read_as_paraview(path):
    reader = vtkXMLPUnstructuredGridReader()
    reader.SetFileName(str(path))
    reader.Update()
    return reader.GetOutput()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def field():
    return field_on(box_mesh([4], comm=SELF))


@pytest.mark.parallel
@pytest.mark.parametrize(("cells", "cell_type"), BOXES)
def test_fields_load_exactly_on_any_number_of_ranks(shared_tmp_path, cells, cell_type):
    saved = field_on(box_mesh(cells, cell_type=cell_type, comm=WORLD), degree=3)
    save(shared_tmp_path / "out", saved)
    for comm in (WORLD, SELF):
        loaded = load_results(shared_tmp_path / "out", comm).fields["mean"]
        assert np.array_equal(all_values(loaded), all_values(saved))
        nodes = loaded.function_space.tabulate_dof_coordinates()
        assert loaded.x.array == pytest.approx(wavy(nodes.T), abs=1e-13)


@pytest.mark.parallel
def test_samples_load_on_any_number_of_ranks_and_open_in_paraview(shared_tmp_path):
    domain = box_mesh([2, 1], comm=WORLD)
    V = field_on(domain, 2).function_space
    samples = [fem.Function(V) for _ in range(3)]
    for factor, sample in enumerate(samples):
        sample.interpolate(lambda x, factor=factor: factor * wavy(x))
    with writing_results(shared_tmp_path, {"mean": samples[0]}, {}, iter(samples)):
        pass
    for comm in (WORLD, SELF):
        loaded = load_results(shared_tmp_path, comm).samples
        assert len(loaded) == 3
        for factor, sample in enumerate(loaded):
            nodes = sample.function_space.tabulate_dof_coordinates()
            assert sample.x.array == pytest.approx(factor * wavy(nodes.T), abs=1e-13)
    grid = read_as_paraview(shared_tmp_path / "samples.pvtu")
    values = vtk_to_numpy(grid.GetPointData().GetArray("sample_2"))
    assert values == pytest.approx(2 * wavy(vtk_to_numpy(grid.GetPoints().GetData()).T))


@pytest.mark.parallel
def test_a_folder_from_the_first_release_opens_whole():
    results = load_results(Path(__file__).parent / "format_1", WORLD)
    assert (results.summary["ranks"], results.summary["versions"]["bayes_fem"]) == (2, "0.1.0")
    assert list(results.fields) == results.summary["fields"]
    x, y, _ = results.fields["truth"].function_space.tabulate_dof_coordinates().T
    assert results.fields["truth"].x.array == pytest.approx(x * y**2, abs=1e-14)
    saved = [np.fromfile(path) for path in Path(__file__).parent.glob("format_1/pieces/*.bin")]
    second = np.concatenate([values.reshape(2, -1)[1] for values in saved])
    assert np.array_equal(all_values(results.samples[1]), np.sort(second))


def test_curved_cells_stay_curved(tmp_path):
    nodes = np.array([[0, 0], [1, 0], [0, 1], [0.7, 0.7], [0, 0.5], [0.5, 0]])
    element = ufl.Mesh(basix.ufl.element("Lagrange", "triangle", 2, shape=(2,)))
    save(tmp_path, field_on(mesh.create_mesh(SELF, np.arange(6)[None], element, nodes)))
    geometry = load_results(tmp_path, SELF).mesh.geometry
    assert np.array_equal(geometry.x[geometry.dofmaps[0][0], :2], nodes)


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize(("cells", "cell_type"), BOXES)
def test_paraview_opens_every_degree_and_cell_type(tmp_path, cells, cell_type, degree):
    saved = field_on(box_mesh(cells, cell_type=cell_type, comm=SELF), degree)
    save(tmp_path, saved)
    grid = read_as_paraview(tmp_path / "fields.pvtu")
    points = vtk_to_numpy(grid.GetPoints().GetData())[:, : len(cells)]
    values = vtk_to_numpy(grid.GetPointData().GetArray("mean"))
    assert values == pytest.approx(evaluate(saved, points))

    # In VTK's node order a straight cell is an affine image of its reference.
    cell = grid.GetCell(0)
    nodes = vtk_to_numpy(cell.GetPoints().GetData())
    reference = np.reshape(cell.GetParametricCoords(), (-1, 3))
    affine = np.column_stack([reference, np.ones(len(nodes))])
    misfit = nodes - affine @ np.linalg.lstsq(affine, nodes)[0]
    assert np.abs(misfit).max() < 1e-12


@pytest.mark.parallel
def test_pieces_hold_each_cell_once(shared_tmp_path):
    save(shared_tmp_path, field_on(mesh.create_unit_square(WORLD, 4, 4)))
    pieces = [meshio.read(shared_tmp_path / f"pieces/{rank}.vtu") for rank in range(WORLD.size)]
    assert sum(len(piece.cells_dict["triangle"]) for piece in pieces) == 32


@pytest.mark.parallel
@pytest.mark.parametrize("degree", [1, 3])
@pytest.mark.parametrize(("cells", "cell_type"), BOXES)
def test_pixels_hold_the_field_inside_and_nothing_outside(cells, cell_type, degree):
    dim = len(cells)
    domain = box_mesh(cells, cell_type=cell_type, comm=WORLD)
    raster = Raster([field_on(domain, degree, lambda x: x[0] + 2 * x[1] + 3 * x[2])])
    axes = [np.linspace(-0.25, 1.25, 13)] * dim
    pixels = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
    inside = ((pixels >= 0) & (pixels <= 1)).all(axis=-1)
    expected = np.where(inside, pixels @ np.arange(1, dim + 1), np.nan)
    assert raster.sample(axes)[..., 0] == pytest.approx(expected, nan_ok=True, abs=1e-12)


def test_pixels_in_a_hole_stay_empty():
    square = box_mesh([3, 3], comm=SELF)
    centres = mesh.compute_midpoints(square, 2, np.arange(18, dtype=np.int32))
    ring = np.flatnonzero(np.abs(centres[:, :2] - 0.5).max(axis=1) > 1 / 6).astype(np.int32)
    raster = Raster([field_on(mesh.create_submesh(square, 2, ring)[0])])
    image = raster.sample([np.array([0.2, 0.45, 0.8])] * 2)[..., 0]
    assert np.argwhere(np.isnan(image)).tolist() == [[1, 1]]


def test_new_results_replace_ours_and_keep_the_users_files(tmp_path, field):
    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, field, extra="old.csv")
    save(tmp_path, field, extra="new.csv")
    listed = json.loads((tmp_path / "summary.json").read_text())["files"]
    assert "new.csv" in listed
    assert set(contents(tmp_path)) == {*listed, "summary.json", "notes.txt"}


@pytest.mark.parametrize("name", ["summary.json", "table.csv", "pieces"])
def test_a_users_file_is_never_overwritten(tmp_path, field, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=f"{name} was not written by bayes-fem"):
        save(tmp_path, field)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_summary_cannot_claim_files_outside_its_folder(tmp_path, field):
    save(tmp_path / "out", field)
    summary = tmp_path / "out" / "summary.json"
    summary.write_text(summary.read_text().replace("table.csv", "../notes.txt"))
    with pytest.raises(InputError, match="outside its folder"):
        save(tmp_path / "out", field)


@pytest.mark.parallel
def test_a_full_disk_on_one_rank_leaves_the_earlier_results(shared_tmp_path):
    field = field_on(box_mesh([9], comm=WORLD))
    save(shared_tmp_path / "out", field)
    before = contents(shared_tmp_path)
    for name in ("out", "new"):
        WORLD.barrier()
        with (
            pytest.raises(OSError, match="No space"),
            writing_results(shared_tmp_path / name, {"other": field}, {}),
            failing_together(WORLD),
        ):
            if WORLD.rank == WORLD.size - 1:
                raise OSError("No space left on device")
    WORLD.barrier()
    assert contents(shared_tmp_path) == before


@pytest.mark.parametrize("moves", range(6))
def test_results_survive_a_stop_between_any_two_moves(tmp_path, field, monkeypatch, moves):
    save(tmp_path, field, extra="old.csv")
    field.x.array[:] = 7
    replace, allowed = Path.replace, iter(range(moves))

    def replace_until_stopped(source, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", replace_until_stopped)
        save(tmp_path, field, extra="new.csv")
    results = load_results(tmp_path, SELF)
    assert (results.fields["mean"].x.array == 7).all()
    assert set(contents(tmp_path)) == {*results.summary["files"], "summary.json"}


def test_unusable_results_are_refused_by_cause(tmp_path, field):
    with pytest.raises(InputError, match="No such file"):
        load_results(tmp_path, SELF)
    save(tmp_path, field)
    piece, summary = tmp_path / "pieces" / "0.npz", tmp_path / "summary.json"
    piece.write_bytes(piece.read_bytes()[:100])
    with pytest.raises(InputError, match="damaged"):
        load_results(tmp_path, SELF)
    summary.write_text(summary.read_text().replace('"format_version": 2', '"format_version": 3'))
    with pytest.raises(InputError, match="has format 3"):
        load_results(tmp_path, SELF)


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml"), ("a.jpg", b"\xff\xd8")],
)
def test_a_picture_has_the_format_of_its_suffix(tmp_path, field, name, start):
    plot_fields(tmp_path / name, {"lower": Estimate(field, field, True)}, [0.5], [1.0])
    assert (tmp_path / name).read_bytes().startswith(start)


@pytest.mark.parallel
def test_what_cannot_be_drawn_or_saved_is_refused_by_cause(shared_tmp_path):
    domain, path = box_mesh([3, 3], comm=WORLD), shared_tmp_path / "a.png"
    good = {"mean": field_on(domain)}
    vector, constant = (
        fem.Function(fem.functionspace(domain, element))
        for element in (("Lagrange", 1, (2,)), ("DG", 0))
    )
    for fields, words in [
        ({}, "by name"),
        (good["mean"], "by name"),
        ({"trace": Estimate(1.0, 0.0, True)}, "must be a DOLFINx Function, not float"),
        (good | {"other": field_on(domain, 2)}, "'other' is not in the function space"),
        ({"flow": vector}, "scalar field"),
        ({"cells": constant}, "degree 1 or more"),
    ]:
        with pytest.raises(InputError, match=words):
            plot_fields(path, fields)
    for fields, words in [({}, "by name"), ({"trace": 1.0}, "DOLFINx Function, not float")]:
        with pytest.raises(InputError, match=words), writing_results(path, fields, {}):
            pass
    for arguments, words in [
        ((path.with_suffix(".txt"), good), "must end in one of"),
        ((path.with_suffix(""), good), "must end in one of"),
        ((path / "b.png", good), "folder that exists"),
        ((path, good, [0.5, 0.5]), "shape"),
        ((path, good, [[0.5, 0.5]], [1, 2]), "one sensor for each reading"),
    ]:
        with pytest.raises(InputError, match=words):
            plot_fields(*arguments)
    for summary in ({"a": np.nan}, {"a": domain}):
        with pytest.raises(InputError, match="as JSON"), writing_results(path, good, summary):
            pass
    WORLD.barrier()
    assert not list(shared_tmp_path.iterdir())
