"""Mesh tags whose groups may overlap, as the physical groups of a mesh file do."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dolfinx.mesh import Mesh, MeshTags, meshtags
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.dolfinx_private import wrapped_tags
from bayes_fem.errors import InputError, ModelWarning

type Entities = NDArray[np.int32]


class GroupTags(MeshTags):
    """`MeshTags` in which a cell or facet may have several tags.

    `find` gives a whole group, and so does a UFL measure, since DOLFINx builds it with `find`.
    `indices` and `values` list a facet once for each of its groups. They list a cell once, with
    its first tag, so that they can fill a cellwise array. DOLFINx's compiled functions, such as
    `write_meshtags`, allow one tag for each entity and see only the first.

    Args:
        entities: Local cells or facets, each as often as it has tags.
        values: The tag of each entry.
        names: The name of each tag that has one.
    """

    def __init__(
        self,
        mesh: Mesh,
        dim: int,
        entities: Entities,
        values: NDArray[np.int32],
        names: Mapping[int, str],
    ) -> None:
        order = np.argsort(entities, kind="stable")
        self._entities, self._values = entities[order], values[order]
        first = np.diff(self._entities, prepend=-1) > 0
        single = meshtags(mesh, dim, self._entities[first], self._values[first])
        super().__init__(wrapped_tags(single))
        self._listed = single if dim == mesh.topology.dim else None
        self.names = names

    @property
    def indices(self) -> Entities:
        """This rank's tagged entities: a facet once for each of its groups, and a cell once."""
        return self._entities if self._listed is None else self._listed.indices

    @property
    def values(self) -> NDArray[np.int32]:
        """The tag of each of the `indices`."""
        return self._values if self._listed is None else self._listed.values

    def find(self, value: int) -> Entities:
        """This rank's entities that have the tag `value`, in ascending order."""
        return np.unique(self._entities[self._values == value])

    def local_tags(self) -> NDArray[np.int32]:
        """Every tag that an entity of this rank has."""
        return np.unique(self._values)


class UnchosenTags(GroupTags):
    """Stands for a file's several sets of tags, none of which was chosen. Using it says so."""

    def __init__(self, mesh: Mesh, dim: int, message: str) -> None:
        super().__init__(mesh, dim, np.empty(0, np.int32), np.empty(0, np.int32), {})
        self.message = message

    @property
    def values(self) -> NDArray[np.int32]:
        # Code that only lists what a mesh holds may carry on.
        warnings.warn(self.message, ModelWarning, stacklevel=2)
        return self._values

    def find(self, value: int) -> Entities:
        raise InputError(self.message)

    def local_tags(self) -> NDArray[np.int32]:
        raise InputError(self.message)


def known_tags(tags: MeshTags, comm: MPI.Comm) -> list[int]:
    """The tags that an entity has on any rank, in ascending order. Collective."""
    local = tags.local_tags() if isinstance(tags, GroupTags) else np.unique(tags.values)
    return sorted(set().union(*comm.allgather(local.tolist())))


def entry_of_each(
    table: Mapping[Any, object],
    members: Callable[[Any], NDArray[np.integer]],
    count: int,
    comm: MPI.Comm,
    what: str,
) -> NDArray[np.int32]:
    """For each of `count` local entities, the position of its entry in a table, or −1. Collective.

    Args:
        table: A value for each of some groups, and perhaps one for the "others".
        members: Gives a group's entities, as numbers below `count`.
        what: What the table gives, for messages.

    Raises:
        InputError: If two groups give one entity different values.
    """
    groups, values = list(table), list(table.values())
    entries = np.full(count, -1, dtype=np.int32)
    for position, group in enumerate(groups):
        if group == "others":
            continue
        entities = members(group)
        earlier = np.unique(entries[entities])
        for other in sorted(set(comm.allreduce(earlier[earlier >= 0].tolist()))):
            if not _same(values[other], values[position]):
                raise InputError(
                    f"the groups {groups[other]!r} and {group!r} overlap, and differ in {what}; "
                    'name the smaller one, and call the rest "others"'
                )
        entries[entities] = position
    if "others" in groups:
        entries[entries < 0] = groups.index("others")
    return entries


def _same(first: object, second: object) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(np.asarray(first), np.asarray(second))
    return bool(first == second)
