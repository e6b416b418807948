"""Groups of cells and facets: those that overlap, and the ways in which files store them."""

import dolfinx
import meshio
import numpy as np
import pytest
import ufl
from mesh_files import WORLD, write_with_gmsh
from problem_files import SOLVE, solved, write, write_problem

import bayes_fem as bf
from bayes_fem.app.cli import main
from bayes_fem.errors import InputError, ModelWarning
from bayes_fem.io.meshes import box_mesh, read_mesh
from bayes_fem.parallel import on_root

pytestmark = pytest.mark.parallel

POINTS = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0.0]])
# The triangles have the areas 0.5 and 1.5; the lines have the lengths 1 and 3.
KITE = POINTS * [[1], [1], [1], [3]]
KITE_CELLS = [("line", [[0, 1], [3, 0]]), ("triangle", [[0, 1, 2], [0, 2, 3]])]


def square(path, partitions=0, **options):
    """The unit square in two halves. Every group overlaps another."""

    def make(model):
        geo = model.geo
        for x, y in [(0, 0), (0.5, 0), (1, 0), (1, 1), (0.5, 1), (0, 1)]:
            geo.addPoint(x, y, 0, 0.25)
        for start, end in [(1, 2), (2, 3), (3, 4), (4, 5), (5, 6), (6, 1), (2, 5)]:
            geo.addLine(start, end)
        for loop in ([1, 7, 5, 6], [2, 3, 4, -7]):
            geo.addPlaneSurface([geo.addCurveLoop(loop)])
        geo.synchronize()
        model.addPhysicalGroup(1, [-6], 1, "left")
        model.addPhysicalGroup(1, [1, 2, 3, 4, 5, 6], 2, "plate")
        model.addPhysicalGroup(1, [3, -3], 3, "right")
        model.addPhysicalGroup(1, [3, 7], 4, "uprights")
        model.addPhysicalGroup(2, [1, 2], 1, "plate")
        model.addPhysicalGroup(2, [-1], 2, "west")
        model.mesh.generate(2)
        if partitions:
            model.mesh.partition(partitions)

    return write_with_gmsh(path, make, **options)


def sizes(tagged, kind, *groups):
    """The length or area of each group, through a measure of the user's own."""
    name, tags = ("dx", tagged.cell_tags) if kind == "cells" else ("ds", tagged.facet_tags)
    measure = ufl.Measure(name, domain=tagged.mesh, subdomain_data=tags)
    forms = [dolfinx.fem.form(1 * measure(tagged.tag_of(group, kind))) for group in groups]
    return pytest.approx([WORLD.allreduce(dolfinx.fem.assemble_scalar(form)) for form in forms])


def owned(tagged, facets):
    return WORLD.allreduce((facets < tagged.mesh.topology.index_map(1).size_local).sum())


@pytest.mark.parametrize("partitions", [0, 3])
@pytest.mark.parametrize("binary", [0, 1])
@pytest.mark.parametrize("version", [2.2, 4.1])
def test_groups_that_overlap_are_whole(folder, version, binary, partitions):
    options = {"MshFileVersion": version, "Binary": binary, "PartitionCreateGhostCells": 1}
    tagged = read_mesh(square(folder / "mesh.msh", partitions, **options))
    assert sizes(tagged, "facets", "left", "plate", "right") == [1, 4, 1]
    assert sizes(tagged, "cells", "plate", "west") == [1, 0.5]
    tags = tagged.facet_tags
    for tag, count in ((1, 4), (2, 16), (3, 4)):
        assert owned(tagged, tags.find(tag)) == count
        assert tags.indices[tags.values == tag].tolist() == tags.find(tag).tolist()


def test_a_facet_that_xdmf_lists_twice_is_in_both_groups(folder):
    cells = [("line", [[0, 1], [3, 0], [1, 0]]), KITE_CELLS[1]]
    mesh = meshio.Mesh(KITE, cells, cell_data={"group": [[1, 2, 2], [1, 1]]})
    on_root(WORLD, lambda: mesh.write("mesh.xdmf"))
    assert sizes(read_mesh("mesh.xdmf"), "facets", 1, 2) == [1, 4]


def test_walls_on_groups_that_overlap(folder):
    tagged = read_mesh(square(folder / "mesh.msh"))
    space = bf.Space(tagged.mesh, 2, facet_tags=tagged.facet_tags)

    def state(walls):
        return space.advection_diffusion(source=1.0, walls=walls).particular_solution.x.array

    assert state({2: bf.Dirichlet()}) == pytest.approx(state(bf.Dirichlet()))
    assert state({1: bf.Robin(2, 1), 2: bf.Robin(2, 1)}) == pytest.approx(state(bf.Robin(2, 1)))
    x = space.V.tabulate_dof_coordinates()[:, 0]
    assert state({3: bf.Dirichlet()}) == pytest.approx((1 - x**2) / 2, abs=1e-10)
    with pytest.warns(ModelWarning, match="4 of the 8 facets with the tag 4 lie inside"):
        state({4: bf.Dirichlet()})
    clash = {1: bf.Dirichlet(1), 2: bf.Dirichlet(0)}
    for walls in (clash, dict(reversed(clash.items()))):
        with pytest.raises(InputError, match=r"groups [12] and [12] overlap"):
            state(walls)
    with pytest.raises(InputError, match="overlap"):
        bf.matern(space, range=0.5, boundary={2: "robin", 3: "neumann"})


def test_problem_files_name_groups_that_overlap(folder, capfd):
    square(folder / "mesh.msh")
    tables = {
        "mesh": 'file = "mesh.msh"\ndegree = 2',
        "output": "points = [[0, 0.5], [1, 0.5]]\ncompute = []\nplots = false",
    }
    wall = '{dirichlet = "1 + x"}'
    for walls in (f"plate = {wall}", f"2 = {wall}, left = {wall}"):
        solved(folder, forward=f"walls = {{{walls}}}", **tables)
        points = np.genfromtxt(folder / "out" / "points.csv", delimiter=",", names=True)
        assert points["state_mean"] == pytest.approx([1, 2])
    for clash in (
        {"forward": 'walls = {plate = "dirichlet", left = "neumann"}'},
        {"prior": 'range = 0.5\nsd = 1\nboundary = {plate = "robin", left = "dirichlet"}'},
    ):
        write_problem(folder, **tables, **clash)
        assert main(SOLVE) != 0
        assert WORLD.bcast("'plate' and 'left' overlap" in capfd.readouterr().err)


@pytest.mark.parametrize("binary", [False, True])
def test_in_version_2_each_element_has_its_own_tag(folder, binary):
    tags = {"gmsh:physical": [[3, 4], [1, 2]], "gmsh:geometrical": [[1, 1], [1, 1]]}
    mesh = meshio.Mesh(KITE, KITE_CELLS, cell_data=tags)
    on_root(WORLD, lambda: mesh.write("mesh.msh", "gmsh22", binary=binary))
    tagged = read_mesh("mesh.msh")
    assert sizes(tagged, "facets", 3, 4) == [1, 3]
    assert sizes(tagged, "cells", 1, 2) == [0.5, 1.5]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_version_2_as_other_programs_write_it(folder, newline):
    lines = ["$MeshFormat", "2.2 0 8", "$EndMeshFormat", "$PhysicalNames", "4", '1 3 "2"']
    lines += ['1 2 "côte ouest"', '2 1 "rock"', '2 2 "rock"', "$EndPhysicalNames", "$Nodes", "4"]
    lines += [f"{number} {x} {y} 0" for number, (x, y, _) in enumerate(KITE, 1)]
    lines += ["$EndNodes", "$Elements", "5", "9 2 1 2 1 3 4", "3 1 2 3 1 1 2", "2 1 0 2 3"]
    lines += ["7 2 4 1 0 1 1 1 2 3", "4 1 2 -2 1 4 1", "$EndElements", ""]
    write(folder / "mesh.msh", newline.join(lines))
    tagged = read_mesh("mesh.msh")
    assert sizes(tagged, "facets", "2", 2, "côte ouest") == [1, 3, 3]
    assert sizes(tagged, "cells", 1, 2) == [0.5, 1.5]
    with pytest.raises(InputError, match=r"\[1, 2\] are all called 'rock'"):
        tagged.cells_in("rock")


def test_groups_that_gmsh_emptied_are_explained(folder):
    tagged = read_mesh(square(folder / "mesh.msh", MshFileVersion=2.2, SaveAll=1))
    with pytest.raises(InputError, match=r"Mesh\.SaveAll"):
        tagged.tag_of("left", "facets")
    with pytest.raises(InputError, match="attributes of a file such as XDMF"):
        read_mesh("mesh.msh", cell_tags="material")


@pytest.mark.parametrize("storage", ["XML", "HDF"])
def test_xdmf_attributes_are_not_taken_by_position(folder, storage):
    def kite(attributes, **keywords):
        mesh = meshio.Mesh(KITE, KITE_CELLS[1:], cell_data=attributes)
        on_root(WORLD, lambda: mesh.write("mesh.xdmf", data_format=storage))
        return read_mesh("mesh.xdmf", **keywords)

    converted = {"gmsh:geometrical": [[2, 1]], "porosity": [[0.1, 0.3]], "gmsh:physical": [[1, 2]]}
    assert sizes(kite(converted), "cells", 1, 2) == [0.5, 1.5]
    both = {"conductivity": [[2.0, 1.0]], "material": [[1, 2]]}
    with pytest.raises(InputError, match=r"say with cell_tags .* 'conductivity', 'material'"):
        sizes(kite(both), "cells", 1, 2)
    assert sizes(kite(both, cell_tags="conductivity"), "cells", 1, 2) == [1.5, 0.5]
    with pytest.raises(InputError, match=r"'rock' names no set.*'conductivity', 'material'"):
        kite(both, cell_tags="rock")


def test_several_sets_of_xdmf_tags_are_chosen_by_name(folder, capfd):
    mesh = box_mesh([4, 4])
    with dolfinx.io.XDMFFile(WORLD, "mesh.xdmf", "w") as file:
        file.write_mesh(mesh)
        for name, reach in (("narrow", 0.26), ("wide", 0.76)):
            for dim, locate in (
                (2, dolfinx.mesh.locate_entities),
                (1, dolfinx.mesh.locate_entities_boundary),
            ):
                mesh.topology.create_connectivity(dim, 2)
                entities = locate(mesh, dim, lambda x, reach=reach: x[0] < reach)
                tags = dolfinx.mesh.meshtags(mesh, dim, entities, 1)
                tags.name = name if dim == 2 else f"{name}_rim"
                file.write_meshtags(tags, mesh.geometry)
    tagged = read_mesh("mesh.xdmf", cell_tags="wide", facet_tags="narrow_rim")
    assert sizes(tagged, "cells", 1) == [0.75]
    assert sizes(tagged, "facets", 1) == [1.5]
    unchosen = read_mesh("mesh.xdmf")
    with pytest.raises(InputError, match=r"cell_tags.*'narrow', 'wide'"):
        unchosen.cells_in(1)
    with pytest.raises(InputError, match=r"facet_tags.*'narrow_rim', 'wide_rim'"):
        dolfinx.fem.form(1 * ufl.ds(1, domain=unchosen.mesh, subdomain_data=unchosen.facet_tags))

    walls = 'walls = {1 = "dirichlet"}'
    solved(folder, mesh='file = "mesh.xdmf"')
    solved(folder, mesh='file = "mesh.xdmf"\nfacet_tags = "wide_rim"', forward=walls)
    write_problem(folder, mesh='file = "mesh.xdmf"', forward=walls)
    assert main(SOLVE) != 0
    assert WORLD.bcast("'narrow_rim', 'wide_rim'" in capfd.readouterr().err)


def test_coefficients_on_groups_that_overlap(folder):
    tagged = read_mesh(square(folder / "mesh.msh"))
    space = bf.Space(tagged.mesh, 2, cell_tags=tagged.cell_tags)

    def state(source):
        return space.advection_diffusion(source=source).particular_solution.x.array

    in_west = ufl.conditional(ufl.SpatialCoordinate(tagged.mesh)[0] < 0.5, 1.0, 0.0)
    assert state({2: 1.0, "others": 0.0}) == pytest.approx(state(in_west))
    assert state({1: 1.0, 2: 1.0}) == pytest.approx(state(1.0))
    for source in ({1: 1.0, 2: 3.0}, {2: 3.0, 1: 1.0}):
        with pytest.raises(InputError, match="overlap, and differ in the source"):
            state(source)

    def mean(forward):
        solved(folder, mesh='file = "mesh.msh"', forward=f"diffusivity = 1\n{forward}")
        return np.genfromtxt(folder / "out" / "points.csv", delimiter=",", names=True)["state_mean"]

    by_group = mean("q = {plate = 2}\nsource = {west = 1, others = 0}")
    assert by_group == pytest.approx(mean("q = 2\nsource = {west = 1, others = 0}"))
