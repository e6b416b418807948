"""The heat and advection–diffusion equation in time, as a weak form."""

from collections.abc import Mapping
from typing import Any

import basix.ufl
from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.boundary_conditions import Dirichlet
from bayes_fem.fem.derived import Derived
from bayes_fem.fem.elements import FiniteElements
from bayes_fem.pde.built_in import advection_diffusion_residual, positive_or_nan
from bayes_fem.pde.unknowns import Unknowns
from bayes_fem.transient.clock import Clock, mapped, replaced, terminals
from bayes_fem.transient.history import at_time, parameters_of
from bayes_fem.transient.semidiscrete import WeakForm

# What each coefficient in the volume must stay above.
_LIMITS = {
    "capacity": 0.0,
    "diffusivity": 0.0,
    "velocity": -float("inf"),
    "q": -1e-300,
    "source": -float("inf"),
}


def heat_equation(
    space: FiniteElements, unknowns: Unknowns, clock: Clock, given: Mapping[str, Any]
) -> WeakForm:
    """The weak form for the arguments of `Transient`. Collective."""
    if space.V.value_shape:
        raise InputError(
            "the built-in equation is scalar: for other states, use Transient.from_form"
        )
    state, rate = fem.Function(space.V), fem.Function(space.V)
    if given["state"] is not None:
        given = replaced(given, {given["state"]: state})
    element = basix.ufl.quadrature_element(space.mesh.basix_cell(), **forms.quadrature(space.V))
    points = fem.functionspace(space.mesh, element)
    terms = {
        name: clock.following(given[name], points, f"the {name}", above)
        for name, above in _LIMITS.items()
    }
    walls = clock.following(given["walls"], space.V, "a wall's value")
    terms["walls"] = walls = dict(walls) if isinstance(walls, Mapping) else {"others": walls}
    scalar = space.coefficients.scalar
    variables = [state, *(each.function for each in unknowns.parts)]
    capacity, source = mapped(
        [positive_or_nan(terms.pop("capacity"), variables), terms["source"]],
        lambda each: unknowns.on_mesh_of_state(each, space.mesh),
    )
    # As a part of the source, the time derivative is in the residual that the upwinding tests.
    terms["source"] = -scalar(capacity, "the capacity", above=0) * rate
    if source is not None:
        terms["source"] += scalar(source, "the source")
    if given["added"] is not None:
        terms["source"] += unknowns.on_mesh_of_state(given["added"], space.mesh)
    F, conditions = advection_diffusion_residual(space, state, unknowns, terms)
    values = [wall.value for wall in walls.values() if isinstance(wall, Dirichlet)]
    moving = [
        (condition, value)
        for condition, value in zip(conditions, values, strict=True)
        if isinstance(condition, fem.DirichletBC) and clock.moves(value)
    ]
    for condition, value in moving:
        clock.driving(condition, value, space.V)
    if clock.moves([terms[name] for name in ("velocity", "diffusivity", "q")]):
        # The upwinding follows the flow.
        for each in terminals(F):
            if isinstance(each, Derived):
                clock.updating(each)
    initial = given["initial"]
    initial = at_time(initial, 0.0) if "t" in parameters_of(initial) else initial
    return WeakForm(state, rate, F, conditions, initial, bool(moving))
