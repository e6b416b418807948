"""Choosing the reader of a mesh file. Nothing here is collective."""

from pathlib import Path

from bayes_fem.errors import InputError
from bayes_fem.io.files import reading
from bayes_fem.io.formats import refuse_other_formats
from bayes_fem.io.mesh_files import vtk_files
from bayes_fem.io.mesh_files.abaqus_files import load_abaqus
from bayes_fem.io.mesh_files.gmsh_files import load_gmsh
from bayes_fem.io.mesh_files.mesh_arrays import MeshFile
from bayes_fem.io.mesh_files.meshio_files import format_of, load_with_meshio
from bayes_fem.io.mesh_files.xdmf_files import load_xdmf

# Their groups are sets, so there are no attributes to choose from.
_WITH_SETS = {
    ".msh": load_gmsh,
    ".inp": load_abaqus,
    **dict.fromkeys((".e", ".exo", ".ex2", ".exii", ".g", ".gen"), vtk_files.load_exodus),
}


def load_mesh(path: Path, cell_tags: str | None, facet_tags: str | None) -> MeshFile:
    """Read a mesh in any format, with its groups.

    `cell_tags` and `facet_tags` name the attributes that hold the groups, if the file has several.
    """
    suffix = path.suffix.lower()
    with reading(path, "a mesh"), path.open("rb") as file:
        # ANSYS uses the same suffix as gmsh.
        is_ansys = suffix == ".msh" and file.read(256).lstrip().startswith(b"(")
    if suffix in _WITH_SETS:
        if cell_tags is not None or facet_tags is not None:
            raise InputError(
                f"{path}: cell_tags and facet_tags choose among the attributes of a file such as "
                f"XDMF; the groups of a {suffix} file are all read, so leave them out"
            )
        return _load_ansys(path) if is_ansys else _WITH_SETS[suffix](path)
    if suffix in (".xdmf", ".xmf"):
        return load_xdmf(path, cell_tags, facet_tags)
    if suffix in vtk_files.SUFFIXES:
        return vtk_files.load_vtk(path, cell_tags, facet_tags)
    if module := format_of(path):
        return load_with_meshio(path, module, cell_tags, facet_tags)
    refuse_other_formats(path, "mesh")
    raise InputError(
        f"{path}: the suffix is not that of a mesh format that is read, such as .msh, .xdmf, "
        ".inp, .vtu or .exo. For a table of a polygon's vertices, use mesh.outline"
    )


def _load_ansys(path: Path) -> MeshFile:
    """Fluent lists only the faces of its cells, where meshio writes and expects their nodes."""
    with path.open("rb") as file:
        is_from_meshio = b"meshio" in file.readline()
    return load_with_meshio(path, "ansys") if is_from_meshio else vtk_files.load_fluent(path)
