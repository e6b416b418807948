"""The groups of cells and facets that a problem file names, as the tags that a Space takes."""

from collections.abc import Callable, Mapping

import dolfinx
import numpy as np
from dolfinx.mesh import Mesh
from numpy.typing import NDArray

from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.errors import InputError
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.tags import GroupTags, entry_of_each
from bayes_fem.io.meshes import Kind, TaggedMesh
from bayes_fem.parallel import bounding_box

OTHERS = "others"

_SIDES = {
    1: ("left", "right"),
    2: ("left", "right", "bottom", "top"),
    3: ("left", "right", "front", "back", "bottom", "top"),
}


def by_tag[T, U](
    value: T | Mapping[str, T], tagged: TaggedMesh | None, kind: Kind, convert: Callable[[T], U]
) -> U | dict[int | str, U]:
    """Convert a value that may differ between groups of cells or facets. Collective.

    Args:
        value: One value, or a table of them by the name or number of a group, or by "others".
        tagged: The mesh and its groups.
        kind: Whether the groups are of cells or of facets.
        convert: Turns one value from the file into what the library takes.

    Returns:
        The converted value, or a table of converted values by tag number and "others".
    """
    if tagged is None or not isinstance(value, Mapping):
        return convert(value)  # type: ignore[arg-type]
    tags: list[int | str] = [OTHERS if key == OTHERS else tagged.tag_of(key, kind) for key in value]
    if len(set(tags)) < len(tags):
        raise InputError("a group is given both by its name and by its number")
    values = list(value.values())
    if tags != [OTHERS]:
        # The Space would refuse a clash as well, but knows the groups only by their numbers.
        found, numbers = tagged.tags(kind), dict(zip(value, tags, strict=True))
        entities = tagged.mesh.topology.index_map(found.dim)
        count, what = entities.size_local + entities.num_ghosts, f"what they give their {kind}"
        entry_of_each(
            value, lambda key: found.find(int(numbers[key])), count, tagged.mesh.comm, what
        )
    # Equal entries become one object, by which the Space sees that overlapping groups agree.
    converted = list(map(convert, values))
    return {tag: converted[values.index(each)] for tag, each in zip(tags, values, strict=True)}


def names_boundary_groups(problem: ProblemSpec) -> bool:
    """Return whether the file may name a part of the boundary."""
    if not problem.is_plain or any(x.facets or x.tag for x in problem.output.functionals.values()):
        return True
    tables = problem.prior.boundary, problem.forward and problem.forward.walls
    return any(isinstance(table, dict) and set(table) != {OTHERS} for table in tables)


def with_sides(box: Mesh) -> TaggedMesh:
    """Tag a box's sides "left", "right" and so on, numbered from 1 axis by axis. Collective."""
    dim, facets = box.topology.dim, boundary_facets(box)
    centres = dolfinx.mesh.compute_midpoints(box, dim - 1, facets)[:, :dim]
    x = box.geometry.x[:, :dim]
    low, high = bounding_box(box.comm, x)
    gaps = np.stack([centres - low, high - centres], axis=2) / (high - low)[:, None]
    sides = 1 + gaps.reshape(-1, 2 * dim).argmin(axis=1).astype(np.int32)
    tags = GroupTags(box, dim - 1, facets, sides, dict(enumerate(_SIDES[dim], 1)))
    return TaggedMesh(box, None, tags, {name: (dim - 1, tag) for tag, name in tags.names.items()})


def owned_cells(mesh: Mesh) -> NDArray[np.int32]:
    """All of this rank's cells, without ghosts."""
    return np.arange(mesh.topology.index_map(mesh.topology.dim).size_local, dtype=np.int32)
