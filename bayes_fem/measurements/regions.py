"""A field that is observed on facets."""

from bayes_fem.errors import InputError
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.fem.evaluation import FacetQuadrature
from bayes_fem.fem.facets import Facets, chosen_facets
from bayes_fem.model.data import FieldData
from bayes_fem.model.forward import Of


def facet_region(space: FiniteElements, facets: Facets = None, *, of: Of = "state") -> FieldData:
    """Facets on which a field is observed with white noise, as by a camera. Collective.

    Its `observing(field)` gives the data. Their precision n is per unit area of the facets.

    Args:
        space: That of the field, with scalar or vector Lagrange elements.
        facets: Facet tags, or a function of x that is true at the vertices of the boundary facets
            that are meant. By default, the whole boundary.
        of: As for `Sensors`.
    """
    if not isinstance(space, FiniteElements):
        raise InputError(f"facet_region needs a Space, not {type(space).__name__}")
    return FieldData(FacetQuadrature(space.whole, chosen_facets(space, facets))).reading(of)
