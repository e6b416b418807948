import signal
from pathlib import Path

import dolfinx
import gmsh
import meshio
import numpy as np
import pytest
import ufl
from mpi4py import MPI
from scipy.spatial.distance import cdist

from bayes_fem.errors import InputError
from bayes_fem.fem.refinement import subdivided
from bayes_fem.io.mesh_files.mesh_arrays import MeshArrays
from bayes_fem.io.meshes import box_mesh, distribute, read_mesh
from bayes_fem.parallel import on_root

pytestmark = pytest.mark.parallel

WORLD = MPI.COMM_WORLD
MESHES = Path(__file__).parents[1] / "meshes"
SQUARE = {1: (0, 0, 0), 2: (1, 0, 0), 3: (1, 1, 0), 4: (0, 1, 0)}
LINE, TRIANGLE, QUADRILATERAL = 1, 2, 3
HALVES = [(TRIANGLE, 1, 1, 2, 3), (TRIANGLE, 1, 1, 3, 4)]


def cell_count(mesh):
    return mesh.topology.index_map(mesh.topology.dim).size_global


def volume(mesh):
    form = dolfinx.fem.form(1 * ufl.dx(mesh, degree=6))
    return mesh.comm.allreduce(dolfinx.fem.assemble_scalar(form))


def tagged_midpoints(mesh, tags, value):
    entities = tags.find(value)
    owned = entities[entities < mesh.topology.index_map(tags.dim).size_local]
    return np.concatenate(WORLD.allgather(dolfinx.mesh.compute_midpoints(mesh, tags.dim, owned)))


def msh(nodes, elements):
    """The text of a gmsh 2.2 file; an element is its type, its group and its nodes."""
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat", "$Nodes", len(nodes)]
    lines += [f"{number} {x} {y} {z}" for number, (x, y, z) in nodes.items()]
    lines += ["$EndNodes", "$Elements", len(elements)]
    for number, (kind, group, *corners) in enumerate(elements, 1):
        lines.append(" ".join(map(str, [number, kind, 2, group, group + 1, *corners])))
    return "\n".join(map(str, [*lines, "$EndElements", ""]))


def xdmf(cells="0 1 2", storage="XML"):
    return f"""<Xdmf><Domain><Grid Name="any"><Geometry GeometryType="XY">
    <DataItem Dimensions="3 2">0 0 1 0 0 1</DataItem></Geometry><Topology TopologyType="Triangle">
    <DataItem Dimensions="1 3" Format="{storage}">{cells}</DataItem></Topology>
    </Grid></Domain></Xdmf>"""


@pytest.fixture
def read(shared_tmp_path):
    def write_and_read(text, name="part.msh"):
        on_root(WORLD, lambda: (shared_tmp_path / name).write_text(text))
        return read_mesh(shared_tmp_path / name)

    return write_and_read


@pytest.mark.parametrize(
    ("cells", "cell_type", "count"),
    [([1], "simplex", 1), ([1, 1], "tensor", 1), ([20, 9], "simplex", 360), ([1] * 3, "tensor", 1)],
)
def test_box(cells, cell_type, count):
    dim = len(cells)
    mesh = box_mesh(cells, [[3e-7] * dim, [-1e-7] * dim], cell_type)
    x = np.concatenate(WORLD.allgather(mesh.geometry.x[:, :dim]))
    assert (cell_count(mesh), mesh.geometry.dim) == (count, dim)
    assert mesh.topology.index_map(dim).num_ghosts == 0
    assert (x.min(axis=0) == -1e-7).all() and (x.max(axis=0) == 3e-7).all()


@pytest.mark.parametrize("cell_type", ["simplex", "tensor"])
@pytest.mark.parametrize("cells", [[7], [5, 3], [4, 2, 3]])
def test_a_box_is_numbered_as_that_of_dolfinx(cells, cell_type):
    def corners_by_cell(mesh):
        corners = mesh.geometry.x[mesh.geometry.dofmaps[0]]
        parts = mesh.comm.allgather((mesh.topology.original_cell_index, corners))
        numbers, corners = map(np.concatenate, zip(*parts, strict=True))
        return corners[np.argsort(numbers)]

    ours, kind = (
        box_mesh(cells, cell_type=cell_type),
        ("interval", "square", "cube")[len(cells) - 1],
    )
    shape = [ours.topology.cell_type] * (len(cells) > 1)
    theirs = getattr(dolfinx.mesh, f"create_unit_{kind}")(MPI.COMM_SELF, *cells, *shape)
    np.testing.assert_allclose(corners_by_cell(ours), corners_by_cell(theirs), atol=1e-15)


def test_ranks_get_even_shares_and_few_ghosts():
    for mesh in (box_mesh([120, 90]), read_mesh(MESHES / "plate_with_holes.msh").mesh):
        cells, nodes = mesh.topology.index_map(2), mesh.topology.index_map(0)
        assert cells.size_local == pytest.approx(cells.size_global / WORLD.size, rel=0.1)
        assert nodes.num_ghosts < 2 * nodes.size_global**0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([100_000, 100_000],), "limit"),
        (([0, 2],), "positive whole"),
        (([2.5],), "positive whole"),
        (([2] * 4,), "one to three"),
        (([2, 2], [[0, 0], [1]]), "two corners"),
        (([2, 2], [[0, 0], [1, np.nan]]), "finite"),
        (([2, 2], [[0, 1], [1, 1]]), "no width in y"),
        (([2, 2], None, "prism"), "simplex"),
    ],
)
def test_bad_box(arguments, message):
    with pytest.raises(InputError, match=message):
        box_mesh(*arguments)


@pytest.mark.parametrize(
    ("name", "dim", "groups"),
    [
        ("interval", 1, {"left", "right"}),
        ("disc", 2, {"rim"}),
        ("l_shape", 2, {"outer", "notch"}),
        ("plate_with_holes", 2, {"outer", "holes"}),
        ("bracket", 3, {"base", "bores", "faces"}),
    ],
)
def test_our_meshes_keep_their_groups_and_cell_order(name, dim, groups, capfd):
    tagged = read_mesh(MESHES / f"{name}.msh")
    assert capfd.readouterr() == ("", "")
    mesh = tagged.mesh
    assert mesh.geometry.dim == mesh.topology.dim == dim
    assert set(tagged.names) == groups | {"domain"}
    file = meshio.read(MESHES / f"{name}.msh", "gmsh")
    facet_type = ["vertex", "line", "triangle"][dim - 1]
    for group in sorted(groups):
        facets = file.get_cells_type(facet_type)[file.cell_sets_dict[group][facet_type]]
        midpoints = tagged_midpoints(mesh, tagged.facet_tags, tagged.names[group][1])
        np.testing.assert_allclose(
            np.sort(midpoints, axis=0), np.sort(file.points[facets].mean(1), axis=0), atol=1e-14
        )
    cells = file.get_cells_type(["line", "triangle", "tetra"][dim - 1])
    np.testing.assert_allclose(
        mesh.geometry.x[mesh.geometry.dofmaps[0]].mean(axis=1),
        file.points[cells[mesh.topology.original_cell_index]].mean(axis=1),
        atol=1e-14,
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "gmsh-3d-ascii-64.msh": 364,
        "mesh-3d-box-innersphere_bin.msh": 577,
        "square_bin_physnames.msh": 242,
        "square_quad.msh": 196,
        "annulus.msh": 98,
        "tagged_gmsh4.msh": 80,
        "quadratic_tri.msh": 119,
        "cooks_tri_mesh.xdmf": 104,
        "circle.xdmf": 6402,
        "texas.msh": "no nodes",
    }.items(),
)
def test_public_meshes(shared_data, name, expected):
    path = shared_data / "data/meshes" / name
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_mesh(path)
    else:
        assert cell_count(read_mesh(path).mesh) == expected


@pytest.mark.parametrize(
    ("version", "binary", "order", "quadrilaterals"),
    [(2.2, 0, 2, 0), (2.2, 1, 3, 0), (4.1, 0, 2, 1), (4.1, 1, 2, 0)],
)
def test_curved_disc_saved_whole(shared_tmp_path, version, binary, order, quadrilaterals):
    """Only the rim has a group, and a stray point and line are saved too."""

    def write():
        gmsh.initialize(readConfigFiles=False, interruptible=False)
        options = {"MshFileVersion": version, "Binary": binary, "ElementOrder": order}
        options |= {"SaveAll": 1, "MeshSizeMax": 0.4, "SubdivisionAlgorithm": quadrilaterals}
        gmsh.option.setNumber("General.Terminal", 0)
        for option, value in options.items():
            gmsh.option.setNumber(f"Mesh.{option}", value)
        occ = gmsh.model.occ
        occ.addDisk(0, 0, 0, 1, 1)
        stray = occ.addLine(occ.addPoint(2, 0, 1), occ.addPoint(3, 0, 1))
        occ.synchronize()
        gmsh.model.addPhysicalGroup(1, [1, stray], name="rim")
        gmsh.model.mesh.generate(2)
        gmsh.write(str(shared_tmp_path / "disc.msh"))
        gmsh.finalize()

    on_root(WORLD, write)
    assert volume(read_mesh(shared_tmp_path / "disc.msh").mesh) == pytest.approx(np.pi, rel=2e-4)


def test_gaps_unused_nodes_overlapping_groups_and_pieces(read):
    nodes = {**SQUARE, 7: (9, 9, 9), 20: (5, 0, 0), 30: (6, 0, 0), 40: (5, 1, 0)}
    first, second = (TRIANGLE, 5, 1, 2, 3), (TRIANGLE, 5, 1, 3, 4)
    elements = [(LINE, 8, 20, 30), first, (TRIANGLE, 6, 1, 2, 3), (TRIANGLE, 2, 20, 30, 40), second]
    tagged = read(msh(nodes, elements))
    mesh = tagged.mesh
    assert volume(mesh) == pytest.approx(1.5)
    assert tagged.cell_tags.values.tolist() == [
        [5, 2, 5][position] for position in mesh.topology.original_cell_index
    ]
    assert tagged_midpoints(mesh, tagged.facet_tags, 8).tolist() == [[5.5, 0, 0]]


def test_one_cell_without_groups(read):
    tagged = read(msh(SQUARE, [(QUADRILATERAL, 0, 1, 2, 3, 4)]))
    assert (cell_count(tagged.mesh), tagged.cell_tags, tagged.facet_tags) == (1, None, None)
    assert volume(read(xdmf(), "part.xdmf").mesh) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("cells", "cell_type"), [([4], "simplex"), ([2, 2], "tensor"), ([2, 2, 2], "tensor")]
)
def test_xdmf_with_tags_from_dolfinx(shared_tmp_path, cells, cell_type):
    mesh, dim = box_mesh(cells, cell_type=cell_type), len(cells)
    facets = dolfinx.mesh.locate_entities_boundary(mesh, dim - 1, lambda x: x[0] > 0.99)
    left = dolfinx.mesh.locate_entities(mesh, dim, lambda x: x[0] < 0.51)
    with dolfinx.io.XDMFFile(WORLD, shared_tmp_path / "box.xdmf", "w") as file:
        file.write_mesh(mesh)
        for codim, entities, value in ((1, facets, 7), (0, left, 3)):
            tags = dolfinx.mesh.meshtags(mesh, dim - codim, entities, value)
            tags.name = f"codimension_{codim}"
            file.write_meshtags(tags, mesh.geometry)
    tagged = read_mesh(shared_tmp_path / "box.xdmf")
    assert (cell_count(tagged.mesh), tagged.mesh.geometry.dim) == (np.prod(cells), dim)
    assert tagged_midpoints(tagged.mesh, tagged.facet_tags, 7)[:, 0].tolist() == [1] * 2 ** (
        dim - 1
    )
    assert tagged_midpoints(tagged.mesh, tagged.cell_tags, 3)[:, 0].mean() == 0.25


def test_xdmf_converted_from_gmsh_by_meshio(shared_tmp_path):
    cells = [("line", [[0, 1]]), ("triangle", [[0, 1, 2], [0, 2, 3]])]
    points = np.array(list(SQUARE.values()), dtype=float)
    square = meshio.Mesh(points, cells, cell_data={"group": [[4], [1, 1]]})
    on_root(WORLD, lambda: square.write(shared_tmp_path / "square.xdmf"))
    tagged = read_mesh(shared_tmp_path / "square.xdmf")
    assert volume(tagged.mesh) == pytest.approx(1)
    assert tagged_midpoints(tagged.mesh, tagged.facet_tags, 4).tolist() == [[0.5, 0, 0]]


BAD_FILES = [
    ("part.msh", "", "empty"),
    ("part.abc", "solid", "format"),
    ("part.msh", msh(SQUARE, HALVES)[:-20], "truncated"),
    ("part.msh", msh(SQUARE, []), "no cells"),
    ("part.msh", msh(SQUARE, [(TRIANGLE, 1, 1, 2, 9)]), "cannot be read.*9"),
    ("part.msh", msh(SQUARE | {4: (0.3, 0.3, 0)}, HALVES), "cell 2.*degenerate"),
    ("part.msh", msh(SQUARE | {4: ("nan", 1, 0)}, HALVES), "not finite"),
    ("part.msh", msh(SQUARE, [(QUADRILATERAL, 1, 1, 2, 4, 3)]), "cell 1.*folded"),
    ("part.msh", msh(SQUARE | {5: (2, 0, 0)}, [*HALVES, (TRIANGLE, 1, 1, 3, 5)]), "branches"),
    ("part.msh", msh(SQUARE, [*HALVES, (9, 1, 1, 2, 3, 1, 2, 3)]), "mixed cells"),
    ("part.msh", msh(SQUARE, [(7, 1, 1, 2, 3, 4, 1)]), "5-node pyramid"),
    ("part.msh", msh(SQUARE, [(92, 1, *[1, 2, 3, 4] * 16)]), "hexahedron cells of order 3"),
    ("part.xdmf", xdmf()[:-30], "cannot be read as XDMF"),
    ("part.xdmf", "<a/>", "no grid"),
    ("part.xdmf", xdmf("0 1 3"), "refers to node 3"),
    ("part.xdmf", xdmf("0 1"), "declares 3"),
    ("part.xdmf", xdmf("gone.h5:/cells", "HDF"), "gone.h5 is missing"),
]


@pytest.mark.parametrize(("name", "text", "message"), BAD_FILES, ids=[c[2] for c in BAD_FILES])
def test_refusals_name_the_file_and_the_cause(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}") as caught:
        read(text, name)
    assert "\n" not in str(caught.value)


def test_scripts_are_never_run(read, shared_tmp_path):
    script = f'Printf("ran") > "{shared_tmp_path / "ran.txt"}";\n'
    with pytest.raises(InputError, match="not a gmsh mesh"):
        read(script)
    on_root(WORLD, lambda: (shared_tmp_path / "part.msh.opt").write_text(script))
    read(msh(SQUARE, HALVES))
    assert not (shared_tmp_path / "ran.txt").exists()


def test_gmsh_and_ctrl_c_are_left_as_they_were(read):
    handler = signal.getsignal(signal.SIGINT)
    read(msh(SQUARE, HALVES))
    assert not gmsh.isInitialized()
    assert signal.getsignal(signal.SIGINT) is handler
    gmsh.initialize(readConfigFiles=False, interruptible=False)
    try:
        gmsh.model.add("mine")
        gmsh.model.addDiscreteEntity(2)
        assert cell_count(read(msh(SQUARE, HALVES)).mesh) == 2
        assert (gmsh.model.getCurrent(), gmsh.model.getEntities()) == ("mine", [(2, 1)])
    finally:
        gmsh.finalize()


def test_a_cell_in_two_groups_is_found_in_both(read):
    tagged = read(msh(SQUARE, [(TRIANGLE, 7, 1, 2, 3), (TRIANGLE, 7, 1, 3, 4), HALVES[0]]))
    counts = [WORLD.allreduce(len(tagged.cells_in(*tags))) for tags in ([1], [7], [1, 7])]
    assert counts == [1, 2, 2]
    with pytest.raises(InputError, match="no group of cells is 'rim'; the mesh has 1, 7"):
        tagged.cells_in("rim")


@pytest.mark.parametrize("degree", [2, 3])
@pytest.mark.parametrize("cell_type", ["simplex", "tensor"])
@pytest.mark.parametrize("dim", [2, 3])
def test_a_refined_curved_mesh_is_the_same_domain_in_one_piece(dim, cell_type, degree):
    def bent(x):
        return x + 0.1 * np.roll(x, 1, axis=-1) ** 2

    box = box_mesh([2] * dim, cell_type=cell_type, comm=MPI.COMM_SELF)
    V = dolfinx.fem.functionspace(box, ("Lagrange", degree))
    cells, nodes = V.dofmap.list.astype(np.int64), bent(V.tabulate_dof_coordinates()[:, :dim])
    arrays = MeshArrays(box.topology.cell_name(), degree, nodes, cells, np.arange(0), None, None)
    spacing = V.element.basix_element.lagrange_variant
    fine = subdivided(distribute(arrays if WORLD.rank == 0 else None, WORLD, spacing)).fine
    assert cell_count(fine) == 2**dim * len(cells)
    assert fine.topology.index_map(0).size_global == 5**dim
    vertices = fine.geometry.x[fine.geometry.dofmaps[0][:, : fine.ufl_cell().num_vertices], :dim]
    lattice = bent(np.array(list(np.ndindex(*[5] * dim))) / 4)
    assert (cdist(vertices.reshape(-1, dim), lattice).min(axis=1) < 1e-12).all()
    assert fine.geometry.index_map().size_global == (4 * degree + 1) ** dim
