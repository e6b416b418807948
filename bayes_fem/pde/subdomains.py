"""Spaces on some facets or cells of a mesh, for an unknown that lives only there."""

import numpy as np
import ufl
from dolfinx.mesh import Mesh, meshtags

from bayes_fem.errors import InputError
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.coefficients import Cells
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.facets import Facets, chosen_facets
from bayes_fem.fem.space import Space
from bayes_fem.fem.submeshes import origin_of, submesh
from bayes_fem.fem.tags import Entities, GroupTags, known_tags


class SubmeshSpace(Space):
    """A `Space` on some facets or cells of another's mesh: a `facet_space` or a `cell_space`.

    Its cell tags are those that these facets or cells have in the other mesh.

    Attributes:
        measure: The `ds`, `dS` or `dx` of the other mesh that covers them, for use in a weak form.
    """

    def __init__(
        self,
        parent: FiniteElements,
        dimension: int,
        entities: Entities,
        degree: int | None,
        shape: tuple[int, ...],
    ) -> None:
        mesh, is_facets = submesh(parent.mesh, dimension, entities), dimension < parent.dimension
        origin = origin_of(mesh)
        assert origin is not None
        tags = parent.coefficients.tags["facet" if is_facets else "cell"]
        degree = min(max(parent.degree, 1), 3) if degree is None else degree
        own_tags = None if tags is None else _inherited(tags, mesh, origin.entities)
        super().__init__(mesh, degree, shape=shape, cell_tags=own_tags, cracks=True)
        chosen = np.sort(origin.entities)
        marks = meshtags(parent.mesh, dimension, chosen, np.ones(len(chosen), np.int32))
        kind = "dx"
        if is_facets:
            outside = len(np.intersect1d(chosen, boundary_facets(parent.mesh)))
            kind = "ds" if self.comm.allreduce(outside) else "dS"
        self.measure = ufl.Measure(kind, domain=parent.mesh, subdomain_data=marks)(1)


def facet_space(
    space: Space, facets: Facets = None, *, degree: int | None = None, shape: tuple[int, ...] = ()
) -> SubmeshSpace:
    """The `Space` of an unknown that lives on facets, such as a flux or a load. Collective.

    Its mesh is the curve or surface that the facets make, so its `laplacian()` is zero at their
    rim, and `matern` measures distances along them.

    Args:
        space: Any space on the mesh of the state.
        facets: Facet tags, or a function of x that is true at the vertices of the boundary facets
            that are meant. By default, the whole boundary.
        degree: By default, that of `space`.
        shape: (components,) for a vector.
    """
    _require_elements(space, "facet_space")
    if space.dimension == 1:
        raise InputError("the ends of an interval are points: use scalar_space for a value there")
    return SubmeshSpace(space, space.dimension - 1, chosen_facets(space, facets), degree, shape)


def cell_space(
    space: Space, cells: Cells, *, degree: int | None = None, shape: tuple[int, ...] = ()
) -> SubmeshSpace:
    """The `Space` of an unknown that lives in a subdomain, and is zero outside it. Collective.

    Args:
        space: Any space on the mesh of the state.
        cells: Cell tags, or a function of x that is true at the centres of the cells.
        degree, shape: As for `facet_space`.
    """
    _require_elements(space, "cell_space")
    return SubmeshSpace(space, space.dimension, space.coefficients.cells(cells), degree, shape)


def _inherited(tags: GroupTags, mesh: Mesh, entities: Entities) -> GroupTags | None:
    """The tags of the parent's `entities`, as cell tags of their submesh."""
    try:
        values = known_tags(tags, mesh.comm)
    except InputError:
        # The mesh file had several sets of tags, and none was chosen.
        return None
    groups = [np.flatnonzero(np.isin(entities, tags.find(value))) for value in values]
    return GroupTags(
        mesh,
        mesh.topology.dim,
        np.concatenate([np.zeros(0), *groups]).astype(np.int32),
        np.repeat(np.array(values, np.int32), list(map(len, groups))),
        getattr(tags, "names", {}),
    )


def _require_elements(space: object, name: str) -> None:
    if not isinstance(space, FiniteElements):
        raise InputError(f"{name} needs a Space, not {type(space).__name__}")
