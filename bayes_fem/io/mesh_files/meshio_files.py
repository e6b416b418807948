"""Reading meshes through meshio, in the formats for which no other library is at hand."""

import gzip
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import reading
from bayes_fem.io.mesh_files.groups import ElementSet, TagSet, are_whole, with_attributes, with_sets
from bayes_fem.io.mesh_files.mesh_arrays import DIMENSIONS, Block, MeshFile

if TYPE_CHECKING:
    import meshio

_SHAPES = {
    "vertex": "point",
    "line": "interval",
    "quad": "quadrilateral",
    "tetra": "tetrahedron",
    "wedge": "prism",
}
# These attributes are not groups, or repeat what the named sets say.
_NOT_GROUPS = ("cell_ids", "cell_tags")
# Their readers take an open file, and some would wait for ever at the end of one that is cut short.
_STREAMS = {"ansys": "rb", "off": "r", "ply": "rb", "tecplot": "r", "mdpa": "rb"}
_READS_AT_THE_END = 1000


def format_of(path: Path) -> str | None:
    """Return the name of meshio's module for a file, judged by its suffix; None if it has none."""
    import meshio

    suffix = "".join(path.suffixes[-2:] if path.suffix == ".gz" else path.suffixes[-1:]).lower()
    names = meshio.extension_to_filetypes.get(".xml" if suffix == ".xml.gz" else suffix)
    # meshio only writes SVG, and its pattern for WKT can take for ever to fail.
    return names[0].partition("-")[0] if names and suffix not in (".svg", ".wkt") else None


def load_with_meshio(
    path: Path, module: str, cell_tags: str | None = None, facet_tags: str | None = None
) -> MeshFile:
    """Read a mesh and its groups with one of meshio's modules, on this process alone.

    `cell_tags` and `facet_tags` choose among its attributes.
    """
    # meshio prints its doubts, and its readers fail in every way on a file that is damaged.
    with (
        reading(path, f"a mesh in the format {module!r}", Exception),
        np.errstate(all="ignore"),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()),
    ):
        try:
            mesh = _read(path, module)
        except KeyError as unknown:
            raise InputError(
                f"{path}: meshio does not know its entry {unknown}, which may be a type of cell; "
                "save the mesh with linear cells, or as .msh, .inp or .vtu"
            ) from None
        file = mesh_file_of(path, mesh)
        sets = list(_sets(mesh, file))
    if module == "dolfin":
        cause = "meshio reads no groups of facets from DOLFIN XML; give the mesh it was made from"
        file = replace(file, doubts={file.dimension - 1: f"{path}: {cause}"})
    attributes = [
        TagSet(name, 0, values)
        for name, parts in mesh.cell_data.items()
        if name not in _NOT_GROUPS and parts and all(np.ndim(each) == 1 for each in parts)
        if are_whole(values := np.concatenate(parts))
    ]
    return with_sets(with_attributes(file, [file.blocks], attributes, cell_tags, facet_tags), sets)


def mesh_file_of(path: Path, mesh: "meshio.Mesh") -> MeshFile:
    """Return the nodes and the elements that meshio has read, with a block for each of its own."""
    points, blocks = np.asarray(mesh.points, dtype=float), []
    if points.ndim != 2 or not len(points):
        raise InputError(f"{path}: the mesh has no nodes")
    for cells in mesh.cells:
        name = cells.type.rstrip("0123456789")
        if (shape := _SHAPES.get(name, name)) not in DIMENSIONS:
            raise InputError(f"{path}: cells of type {cells.type!r} are not supported")
        nodes = np.asarray(cells.data, dtype=np.int64)
        if cells.type == "line3":
            nodes = _ends_first(points, nodes)
        blocks.append(Block(shape, nodes if len(nodes) else np.empty((0, 1), np.int64)))
    # Netgen's names, like gmsh's, come with a number and a dimension.
    named = {name: each for name, each in mesh.field_data.items() if np.shape(each) == (2,)}
    names = {(int(x[1]), int(x[0])): name for name, x in named.items() if are_whole(np.array(x))}
    return MeshFile(path, points, blocks, dolfinx.io.utils.cell_perm_vtk, names)


def _ends_first(points: NDArray, nodes: NDArray) -> NDArray:
    """Some formats put the middle node of an edge second, and meshio leaves it there."""
    first, second, third = points.take(nodes.T, axis=0, mode="clip")
    is_second = np.linalg.norm(third - first, axis=1) > np.linalg.norm(second - first, axis=1)
    return np.where(is_second[:, None], nodes[:, [0, 2, 1]], nodes)


def _read(path: Path, module: str) -> "meshio.Mesh":
    """Call the module's own reader, since `meshio.read` ends the process if that fails."""
    import meshio

    read = getattr(meshio, module).read
    if module == "nastran":
        # gmsh, and files that are meant to be included, have no line BEGIN BULK.
        text = path.read_text("utf-8-sig", "replace")
        return read(io.StringIO("BEGIN BULK\n" * ("BEGIN BULK" not in text) + text))
    if module in _STREAMS:
        with _Ending(io.FileIO(path)) as file:
            is_text = _STREAMS[module] == "r"
            return read(io.TextIOWrapper(file, "utf-8-sig", "replace") if is_text else file)
    for part in map(path.with_suffix, [".node", ".ele"] * (module == "tetgen")):
        if not re.search(rb"(?m)^\s*\d", part.read_bytes()):
            raise EOFError(f"{part.name} is truncated")
    if module != "dolfin" and path.suffix.lower() != ".mesh":
        return read(str(path))
    with TemporaryDirectory() as folder:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        # meshio would round the coordinates in version 1 of Medit's text to single precision.
        content = re.sub(rb"(?<=MeshVersionFormatted)\s+\d", b" 2", content, count=1)
        Path(folder, "mesh.txt").write_bytes(content)
        if module == "dolfin":
            _link_cell_functions(path, Path(folder), b'celltype="tetrahedron"' in content[:1000])
        return read(str(Path(folder, "mesh.txt")))


def _link_cell_functions(path: Path, folder: Path, is_3d: bool) -> None:
    """meshio takes every NAME_*.xml beside NAME.xml for a function on cells, so pick those."""
    stem = path.name.partition(".xml")[0]
    for other in path.parent.iterdir():
        if found := re.fullmatch(rf"{re.escape(stem)}_([^.]+)\.xml", other.name):
            with other.open("rb") as file:
                head = file.read(1000)
            is_on_cells = re.search(rb'<mesh_function[^>]*dim="%d"' % (2 + is_3d), head)
            if is_on_cells and b"<entity" in head:
                (folder / f"mesh_{found[1]}.xml").symlink_to(other.resolve())


class _Ending(io.BufferedReader):
    """A file that raises an error if it is read again and again at its end."""

    _reads_left = _READS_AT_THE_END

    def read(self, size: int | None = -1, /) -> bytes:
        return self._counted(super().read(size))

    def read1(self, size: int = -1, /) -> bytes:
        return self._counted(super().read1(size))

    def readline(self, size: int | None = -1, /) -> bytes:
        return self._counted(super().readline(size))

    def _counted(self, content: bytes) -> bytes:
        self._reads_left -= not content
        if self._reads_left < 0:
            raise EOFError("the file is truncated")
        return content


def _sets(mesh: Any, file: MeshFile) -> Iterator[ElementSet]:
    """The named sets of elements, the groups of a MED file, and then the sets of nodes."""
    rows_by_name = dict(mesh.cell_sets)
    families = defaultdict(list)
    for number, names in getattr(mesh, "cell_tags", {}).items():
        for name in names:
            families[name].append(number)
    for name, numbers in families.items():
        rows_by_name[name] = [np.isin(each, numbers) for each in mesh.cell_data["cell_tags"]]
    for name, rows in rows_by_name.items():
        pairs = zip(file.blocks, rows, strict=False)
        blocks = [Block(x.shape, x.nodes[own]) for x, own in pairs if own is not None and len(own)]
        yield ElementSet(name, blocks)
    for name, nodes in mesh.point_sets.items():
        yield ElementSet(name, [Block("point", np.asarray(nodes, dtype=np.int64)[:, None])])
