"""Where each unknown of a problem file lives. Everything here is collective."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.building.coefficients import coefficient, expression_in
from bayes_fem.app.building.groups import OTHERS, owned_cells
from bayes_fem.app.problem_file.forward import ForwardTable, Term
from bayes_fem.app.problem_file.prior import PriorTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.tags import known_tags
from bayes_fem.io.meshes import Kind, TaggedMesh
from bayes_fem.pde.subdomains import SubmeshSpace


@dataclass(frozen=True)
class Unknown:
    """One unknown of a problem file.

    Attributes:
        table: The keys of its prior.
        kind: A field on the whole mesh, on some facets or on some cells; a value for each zone;
            or one number.
        space: Its space at one time.
        groups: Whether the cells of that space's mesh are "cells" or "facets" of the whole mesh.
        labels: For zones or a scalar, a name for each of `space.values(field)`.
        zones: The tags that make up each zone.
    """

    name: str
    table: PriorTable
    kind: Literal["field", "facets", "cells", "zones", "scalar"]
    space: Any
    groups: Kind = "cells"
    labels: tuple[str, ...] = ()
    zones: Sequence[list[int]] = ()

    @property
    def varies(self) -> bool:
        """Whether it varies in time."""
        return self.table.varies

    def field(self, given: float | str | list[float]) -> Any:
        """A value of it that the file gives, such as its mean, as the library takes fields."""
        if isinstance(given, list):
            if len(given) != len(self.labels):
                raise InputError(
                    f"give a number for each of the {len(self.labels)} zones, not {len(given)}"
                )
            return np.array(given)
        found = coefficient(given, self.space, self.varies)
        if self.kind == "scalar" and expression_in(given, 3, "t").names - {"t"}:
            raise InputError(f"{self.name} is one number, so this cannot depend on the place")
        return found


def build_unknowns(file: ProblemFile, space: Any, tagged: TaggedMesh | None) -> dict[str, Unknown]:
    """Build the space of each unknown, given the `space` on the whole mesh.

    An unknown that is written only in walls lives on their facets, and one that is written only for
    some groups of cells lives on those. Any other lives on the whole mesh.
    """
    problem = file.problem
    if problem.has_plain_model:
        return {"u": Unknown("u", problem.prior, "field", space)}
    assert tagged is not None
    found = {}
    for name in problem.priors:
        with file.blaming(problem.prior_key(name)):
            found[name] = _unknown(file, name, space, tagged)
    return found


def _unknown(file: ProblemFile, name: str, space: bf.Space, tagged: TaggedMesh) -> Unknown:
    table, terms = file.problem.priors[name], file.problem.terms_with(name)
    kinds = {term.groups if term.group else "" for _, term in terms}
    groups: Kind = "facets" if kinds == {"facets"} else "cells"
    entities = None
    if kinds in ({"facets"}, {"cells"}):
        parts = []
        for equation, term in terms:
            with file.blaming(f"forward.{term.key}"):
                parts.append(entities_of(tagged, equation, term))
        entities = np.unique(np.concatenate(parts))
        if not space.comm.allreduce(len(entities)):
            raise InputError(
                f'{name} appears nowhere in the equation: no {groups} are left for "others"'
            )
    if table.scalar:
        return Unknown(name, table, "scalar", bf.scalar_space(space), labels=(name,))
    home: Any = space
    if groups == "facets":
        if space.dimension == 1:
            raise InputError(
                f"{name} is one number at an end of an interval: set scalar = true and sd"
            )
        home = bf.facet_space(space, cast(Any, entities))
    elif entities is not None and not _are_all_cells(tagged, entities):
        home = SubmeshSpace(space, space.dimension, entities, None, ())
    if table.zones:
        return _zoned(name, table, home, groups, tagged)
    if home is not space and isinstance(table.boundary, dict):
        raise InputError(
            f"{name} lives on a part of the mesh, whose rim takes one boundary for all"
        )
    return Unknown(name, table, "field" if home is space else groups, home, groups)


def entities_of(tagged: TaggedMesh, equation: ForwardTable, term: Term) -> NDArray[np.int32]:
    """This rank's cells, or boundary facets, to which one expression of an equation applies."""
    kind, group, table = term.groups, term.group, getattr(equation, term.key)
    every = boundary_facets(tagged.mesh) if kind == "facets" else owned_cells(tagged.mesh)
    if group is None:
        return every
    named = [each for each in table if each != OTHERS] if group == OTHERS else [group]
    found = np.concatenate(
        [every[:0], *(tagged.tags(kind).find(tagged.tag_of(x, kind)) for x in named)]
    )
    return every[np.isin(every, found, invert=group == OTHERS)]


def _are_all_cells(tagged: TaggedMesh, cells: NDArray[np.int32]) -> bool:
    return tagged.mesh.comm.allreduce(len(cells) == len(owned_cells(tagged.mesh)), op=MPI.LAND)


def _zoned(
    name: str, table: PriorTable, home: bf.Space, groups: Kind, tagged: TaggedMesh
) -> Unknown:
    names = tagged.tags(groups).names
    own = home.coefficients.tags["cell"]
    present = [] if own is None else known_tags(own, home.comm)
    if isinstance(table.zones, list):
        zones = [[tagged.tag_of(group, groups) for group in zone] for zone in table.zones]
    else:
        zones = [[tag] for tag in present]
    for tag in (tag for zone in zones for tag in zone if tag not in present):
        raise InputError(
            f"zones: {name} is not written where the group {names.get(tag, tag)!r} lies"
        )
    labels = tuple(" + ".join(names.get(tag, str(tag)) for tag in zone) for zone in zones)
    return Unknown(name, table, "zones", bf.zone_space(home, zones), groups, labels, zones)
