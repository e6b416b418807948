"""Integrals over inner facets on a distributed mesh without ghost cells.

There a rank may have only one of the two cells of a facet. If the integrand is the same on both
sides, each cell can contribute half of the integral on its own.
"""

import numpy as np
import ufl
from dolfinx.mesh import Mesh, exterior_facet_indices
from numpy.typing import NDArray
from ufl.algorithms import expand_derivatives, extract_type
from ufl.classes import FormArgument, GeometricQuantity, Grad, Restricted, SpatialCoordinate
from ufl.corealg.map_dag import map_expr_dag
from ufl.corealg.multifunction import MultiFunction

from bayes_fem.errors import InputError
from bayes_fem.fem.submeshes import shared

_INNER, _OUTER = "interior_facet", "exterior_facet"


def without_need_of_ghosts(form: ufl.Form) -> ufl.Form:
    """The same form, with one-sided integrals in place of dS if its mesh needs that. Collective."""
    if not form.integrals_by_type(_INNER):
        return form
    mesh = (*form.arguments(), *form.coefficients())[0].ufl_function_space().mesh
    ghosts = mesh.comm.allreduce(mesh.topology.index_map(mesh.topology.dim).num_ghosts)
    if ghosts or mesh.comm.size == 1:
        return form
    on_facets = [*form.integrals_by_type(_INNER), *form.integrals_by_type(_OUTER)]
    # DOLFINx takes one list for all these integrals, in which each has a number of its own.
    listed = [(number, _sides(each, mesh)) for number, each in enumerate(on_facets)]
    one_sided = [
        each.reconstruct(_share(each), _OUTER, subdomain_id=number, subdomain_data=listed)
        for number, each in enumerate(on_facets)
    ]
    others = [each for each in form.integrals() if each.integral_type() not in (_INNER, _OUTER)]
    return ufl.Form(others + one_sided)


def _sides(integral: ufl.Integral, mesh: Mesh) -> NDArray[np.int32]:
    """Each of this rank's sides of an integral's facets, as a cell and the facet's index in it."""
    data, dimension = integral.subdomain_data(), mesh.topology.dim
    tags, is_inner = np.atleast_1d(integral.subdomain_id()), integral.integral_type() == _INNER
    if isinstance(data, list):
        pairs = [np.ravel(each) for tag, each in data if tag in tags]
        return np.concatenate([[], *pairs]).astype(np.int32)
    mesh.topology.create_connectivity(dimension - 1, dimension)
    facets = mesh.topology.connectivity(dimension, dimension - 1).array
    outer = shared(mesh, dimension - 1, exterior_facet_indices(mesh.topology))
    is_chosen = np.isin(facets, outer, invert=is_inner)
    if integral.subdomain_id() != "everywhere":
        tagged = np.concatenate([data.find(tag) for tag in tags])
        is_chosen &= np.isin(facets, shared(mesh, dimension - 1, tagged))
    sides = np.argwhere(is_chosen.reshape(-1, mesh.ufl_cell().num_facets))
    return sides.ravel().astype(np.int32)


def _share(integral: ufl.Integral) -> ufl.core.expr.Expr:
    """What one side of a facet contributes to an integral."""
    if integral.integral_type() == _OUTER:
        return integral.integrand()
    integrand = expand_derivatives(integral.integrand())
    may_jump = (
        extract_type(integrand, Grad)
        or extract_type(integrand, GeometricQuantity) - extract_type(integrand, SpatialCoordinate)
        or any(each.ufl_element() not in ufl.H1 for each in extract_type(integrand, FormArgument))
    )
    if may_jump:
        raise InputError(
            "on several ranks, an integral over inner facets (dS) of something that can jump needs "
            "ghost cells: make the mesh with DOLFINx's GhostMode.shared_facet, or use one rank"
        )
    return map_expr_dag(_Unrestricted(), integrand) / 2


class _Unrestricted(MultiFunction):
    expr = MultiFunction.reuse_if_untouched

    def restricted(self, original: Restricted, operand: ufl.core.expr.Expr) -> ufl.core.expr.Expr:
        return operand
