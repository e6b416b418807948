"""Reading `.msh` files through gmsh itself."""

import mmap
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TYPE_CHECKING

import dolfinx
import numpy as np
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.io.files import reading
from bayes_fem.io.mesh_files import gmsh_version_2
from bayes_fem.io.mesh_files.mesh_arrays import Block, MeshFile

if TYPE_CHECKING:
    import gmsh

_SHAPES = {"line": "interval"}
_PREAMBLE = re.compile(rb"(\xef\xbb\xbf)?(\s|\$Comments\b.*?\$EndComments)*", re.DOTALL)
_PHYSICAL_NAME = re.compile(r'^\s*(\d)\s+(\d+)\s+"(.+)"', re.MULTILINE)


def load_gmsh(path: Path) -> MeshFile:
    """Read all the elements of a `.msh` file on this process alone."""
    # gmsh raises nothing more specific than Exception.
    with reading(path, "a gmsh mesh", Exception):
        head, start = _checked_head(path)
        with scratch_model({}) as gmsh:
            _merge(gmsh, path, start)
            numbers, points = _nodes(gmsh.model)
            if gmsh_version_2.is_version_2(head):
                blocks = list(_version_2_blocks(gmsh.model, path.read_bytes()[start:], numbers))
            else:
                blocks = list(_blocks(gmsh.model, numbers))
        return MeshFile(path, points, blocks, dolfinx.io.utils.cell_perm_gmsh, _names(path))


def contents_of(model: "type[gmsh.model]", path: Path) -> MeshFile:
    """Return the mesh of an open gmsh model. `path` only names it in messages."""
    numbers, points = _nodes(model)
    names = {
        (int(dim), int(tag)): name
        for dim, tag in model.getPhysicalGroups()
        if (name := model.getPhysicalName(dim, tag))
    }
    blocks = list(_blocks(model, numbers))
    return MeshFile(path, points, blocks, dolfinx.io.utils.cell_perm_gmsh, names)


def _nodes(model: "type[gmsh.model]") -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    """The numbers of the nodes in ascending order, and their coordinates."""
    numbers, coordinates, _ = model.mesh.getNodes()
    order = np.argsort(numbers)
    return numbers[order], coordinates.reshape(-1, 3)[order]


def _names(path: Path) -> dict[tuple[int, int], str]:
    """The name of each (dimension, tag). gmsh would drop a name that a second group repeats."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        section = content[content.find(b"$PhysicalNames") : content.find(b"$EndPhysicalNames")]
    found = _PHYSICAL_NAME.findall(section.decode(errors="replace"))
    return {(int(dim), int(tag)): name for dim, tag, name in found}


def _checked_head(path: Path) -> tuple[bytes, int]:
    """The start of the mesh after any comments, and its offset, if the file looks like a mesh."""
    with path.open("rb") as file:
        preamble = _PREAMBLE.match(file.read(1_000_000))
        start = file.seek(preamble.end() if preamble else 0)
        head = file.read(65_536)
        file.seek(max(0, path.stat().st_size - 256))
        tail = file.read().split()
    # gmsh runs as a script whatever does not start like a mesh.
    if not head.startswith(b"$MeshFormat"):
        raise InputError(f"{path}, line 1: not a gmsh mesh, which starts with $MeshFormat")
    if not tail or not tail[-1].startswith(b"$End"):
        raise InputError(f"{path}: the file is truncated: its last section has no $End line")
    if b"$Nodes$EndNodes" in b"".join(head.split()):
        raise InputError(f"{path}: the mesh has no nodes")
    return head, start


@contextmanager
def scratch_model(options: Mapping[str, float]) -> Iterator[ModuleType]:
    """Yield the gmsh module with an empty, silent model and these numeric options set.

    The caller's own gmsh session, and the handling of Ctrl-C, are left as they were. Not
    collective.
    """
    import gmsh

    with ExitStack() as undo:
        if gmsh.isInitialized():
            undo.callback(gmsh.model.setCurrent, gmsh.model.getCurrent())
        else:
            gmsh.initialize(readConfigFiles=False, interruptible=False)
            undo.callback(gmsh.finalize)
        for option, value in {"General.Terminal": 0, "General.AbortOnError": 2, **options}.items():
            undo.callback(gmsh.option.setNumber, option, gmsh.option.getNumber(option))
            gmsh.option.setNumber(option, value)
        gmsh.model.add("bayes_fem")
        undo.callback(gmsh.model.remove)
        yield gmsh


def _merge(gmsh: ModuleType, path: Path, start: int) -> None:
    """Load a mesh from byte `start`, in an empty folder, or gmsh would run any NAME.msh.opt."""
    with TemporaryDirectory() as folder:
        link = Path(folder, "mesh.msh")
        if start:
            link.write_bytes(path.read_bytes()[start:])
        else:
            link.symlink_to(path.resolve())
        try:
            gmsh.merge(str(link))
        except Exception as error:
            raise ValueError(str(error).replace(str(link), path.name)) from None


def _blocks(model: "type[gmsh.model]", node_numbers: NDArray[np.uint64]) -> Iterator[Block]:
    """Yield a block for each element type in file order, and more for overlapping groups."""
    parts = defaultdict(list)
    for dim, entity in model.getEntities():
        # The cuts between partitions inherit the tags of the entities that they cut through.
        if model.getParent(dim, entity)[0] > dim:
            continue
        groups = np.unique(np.abs(model.getPhysicalGroupsForEntity(dim, entity))).tolist()
        for kind, numbers, nodes in zip(*model.mesh.getElements(dim, entity), strict=True):
            for position, tag in enumerate(groups or [0]):
                parts[kind, position].append((numbers, nodes, np.full(len(numbers), tag, np.int32)))
    for (kind, _), pieces in parts.items():
        numbers, nodes, tags = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
        indices = _node_indices(node_numbers, nodes).reshape(len(numbers), -1)
        # gmsh keeps the file's order within an entity; ascending numbers restore it across them.
        if all((piece[0][1:] > piece[0][:-1]).all() for piece in pieces):
            order = np.argsort(numbers, kind="stable")
            indices, tags = indices[order], tags[order]
        yield Block(_shape(model, kind), indices, np.ma.masked_equal(tags, 0))


def _version_2_blocks(
    model: "type[gmsh.model]", content: bytes, node_numbers: NDArray[np.uint64]
) -> Iterator[Block]:
    """For each type of element a block in the file's order."""
    node_count = cache(lambda kind: model.mesh.getElementProperties(kind)[3])
    for kind, nodes, tags in gmsh_version_2.elements(content, node_count):
        indices = _node_indices(node_numbers, nodes.astype(np.uint64))
        yield Block(_shape(model, kind), indices, np.ma.masked_equal(tags.astype(np.int32), 0))


def _shape(model: "type[gmsh.model]", kind: int) -> str:
    shape = model.mesh.getElementProperties(kind)[0].split()[0].lower()
    return _SHAPES.get(shape, shape)


def _node_indices(node_numbers: NDArray[np.uint64], nodes: NDArray[np.uint64]) -> NDArray[np.int64]:
    first, last = node_numbers[[0, -1]]
    if last - first + 1 == len(node_numbers):
        return (nodes - first).astype(np.int64)
    return np.searchsorted(node_numbers, nodes)
