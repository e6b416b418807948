"""Make the meshes in this folder: `python meshes/make_meshes.py`."""

from collections.abc import Callable
from pathlib import Path

import gmsh

occ = gmsh.model.occ

# Names a piece of the boundary from its centre of mass.
type Namer = Callable[[float, float, float], str]


def near(a: float, b: float) -> bool:
    return abs(a - b) < 1e-6


def interval() -> Namer:
    """[0, 1]."""
    occ.addLine(occ.addPoint(0, 0, 0), occ.addPoint(1, 0, 0))
    return lambda x, y, z: "left" if x < 0.5 else "right"


def disc() -> Namer:
    """Radius 1, about the origin."""
    occ.addDisk(0, 0, 0, 1, 1)
    return lambda x, y, z: "rim"


def l_shape() -> Namer:
    """The unit square without its upper right quarter."""
    occ.cut([(2, occ.addRectangle(0, 0, 0, 1, 1))], [(2, occ.addRectangle(0.5, 0.5, 0, 1, 1))])
    return lambda x, y, z: "notch" if min(x, y) > 0.49 else "outer"


def plate_with_holes() -> Namer:
    """[0, 2] × [0, 1], with three round holes."""
    holes = [(0.5, 0.5, 0.18), (1.2, 0.3, 0.12), (1.55, 0.68, 0.14)]
    plate = occ.addRectangle(0, 0, 0, 2, 1)
    occ.cut([(2, plate)], [(2, occ.addDisk(x, y, 0, r, r)) for x, y, r in holes])
    return lambda x, y, z: "holes" if 0.01 < x < 1.99 and 0.01 < y < 0.99 else "outer"


def bracket() -> Namer:
    """An angle bracket in [0, 1] × [0, 0.6] × [0, 0.8], 0.2 thick, with a bore in each leg."""
    legs, _ = occ.fuse(
        [(3, occ.addBox(0, 0, 0, 1, 0.6, 0.2))], [(3, occ.addBox(0, 0, 0, 0.2, 0.6, 0.8))]
    )
    bores = [
        occ.addCylinder(0.7, 0.3, -1, 0, 0, 2, 0.12),
        occ.addCylinder(-1, 0.3, 0.55, 2, 0, 0, 0.1),
    ]
    occ.cut(legs, [(3, bore) for bore in bores])

    def name(x: float, y: float, z: float) -> str:
        if (near(x, 0.7) and near(z, 0.1)) or (near(x, 0.1) and near(z, 0.55)):
            return "bores"
        return "base" if near(z, 0) else "faces"

    return name


def write(shape: Callable[[], Namer], size: float) -> None:
    gmsh.clear()
    name_of = shape()
    occ.synchronize()
    dim = gmsh.model.getDimension()
    gmsh.model.addPhysicalGroup(dim, [tag for _, tag in occ.getEntities(dim)], name="domain")
    groups: dict[str, list[int]] = {}
    for _, tag in gmsh.model.getBoundary(occ.getEntities(dim), oriented=False):
        centre = gmsh.model.getValue(0, tag, []) if dim == 1 else occ.getCenterOfMass(dim - 1, tag)
        groups.setdefault(name_of(*centre), []).append(tag)
    for name, tags in groups.items():
        gmsh.model.addPhysicalGroup(dim - 1, tags, name=name)
    gmsh.option.setNumber("Mesh.MeshSizeMin", size)
    gmsh.option.setNumber("Mesh.MeshSizeMax", size)
    gmsh.model.mesh.generate(dim)
    gmsh.write(str(Path(__file__).with_name(f"{shape.__name__}.msh")))


if __name__ == "__main__":
    gmsh.initialize(readConfigFiles=False)
    gmsh.option.setNumber("General.Terminal", 0)
    write(interval, 0.005)
    write(disc, 0.035)
    write(l_shape, 0.017)
    write(plate_with_holes, 0.026)
    write(bracket, 0.056)
    gmsh.finalize()
