"""The built-in equation of advection and diffusion as a residual, with u anywhere in it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import ufl
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem.advection_diffusion import advection_diffusion_forms
from bayes_fem.fem.assembly import boundary_facets
from bayes_fem.fem.boundary_conditions import Dirichlet, Neumann, Robin
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.pde.linearity import depends_on
from bayes_fem.pde.prescribed import Condition, Prescribed
from bayes_fem.pde.unknowns import Unknowns


def advection_diffusion_residual(
    space: FiniteElements, state: fem.Function, unknowns: Unknowns, terms: Mapping[str, Any]
) -> tuple[ufl.Form, list[Condition]]:
    """The residual and the bcs for the arguments of `PDE.advection_diffusion`. Collective."""
    functions, walls = [each.function for each in unknowns.parts], terms["walls"]
    walls = dict(walls) if isinstance(walls, Mapping) else {"others": walls}

    def moved(term: Any) -> Any:
        if isinstance(term, Mapping):
            return {key: moved(value) for key, value in term.items()}
        if isinstance(term, list | tuple):
            return [moved(each) for each in term]
        if isinstance(term, Dirichlet | Neumann | Robin):
            return replace(term, **moved(vars(term)))
        return unknowns.on_mesh_of_state(term, space.mesh)

    fixed = [(tag, wall) for tag, wall in walls.items() if isinstance(wall, Dirichlet)]
    if depends_on([wall.value for _, wall in fixed], [state]):
        raise InputError("the value of a Dirichlet wall cannot depend on the state")
    # A value such as log(u) need not be finite for the stand-in, which is zero.
    known = walls | {tag: Dirichlet() for tag, wall in fixed if depends_on(wall.value, functions)}
    varies = depends_on(
        [terms[name] for name in ("diffusivity", "velocity", "q")], [state, *functions]
    )
    diffusivity = positive_or_nan(terms["diffusivity"], [state, *functions])
    given = moved({**terms, "diffusivity": diffusivity, "walls": known})
    a, bcs, right_side = advection_diffusion_forms(space, **given, varies=varies)
    conditions: list[Condition] = [
        Prescribed(wall.value, _facets_of(space, tag, walls))
        if depends_on(wall.value, functions)
        else condition
        for (tag, wall), condition in zip(fixed, bcs, strict=True)
    ]
    F = ufl.action(a, state)
    return (F if right_side.known is None else F - right_side.known), conditions


def positive_or_nan(coefficient: Any, variables: Sequence[fem.Function]) -> Any:
    """A scalar coefficient that is NaN where the variables make it negative, so the solve fails."""
    if isinstance(coefficient, Mapping):
        return {tag: positive_or_nan(each, variables) for tag, each in coefficient.items()}
    if getattr(coefficient, "ufl_shape", None) != () or not depends_on(coefficient, variables):
        return coefficient
    if isinstance(coefficient, ufl.classes.Exp):
        return coefficient
    return ufl.conditional(coefficient < 0, ufl.sqrt(coefficient), coefficient)


def _facets_of(space: FiniteElements, tag: Any, walls: Mapping[Any, Any]) -> np.ndarray:
    """The boundary facets of one of the walls."""
    facets, tagged = boundary_facets(space.mesh), space.coefficients.tagged
    if tag != "others":
        return np.intersect1d(facets, tagged("facet", tag))
    named = [tagged("facet", each) for each in walls if each != "others"]
    return np.setdiff1d(facets, np.concatenate([facets[:0], *named]))
