"""Weak forms that are nonlinear in the unknown, the state or both."""

import numpy as np
import pytest
import ufl
from dolfinx import fem
from ufl import dot, exp, grad, inner
from weak_forms import (
    BOTTOM,
    LEFT,
    RIGHT,
    TIGHT,
    TOP,
    WORLD,
    adjoint_gap,
    box_space,
    measures,
)

import bayes_fem as bf
from bayes_fem.linalg.matrix import global_norm
from bayes_fem.pde import Prescribed, level_set

pytestmark = pytest.mark.filterwarnings("ignore:the mesh is too coarse")


def symbols(space, unknowns=None):
    return fem.Function(space.V), fem.Function((unknowns or space).V), ufl.TestFunction(space.V)


def darcy(space):
    z, u, v = symbols(space)
    F = exp(u) * inner(grad(z), grad(v)) * ufl.dx - v * ufl.dx
    return bf.PDE(F, state=z, unknown=u, bcs=[Prescribed(lambda x: x[1], [BOTTOM, TOP])]), z, u


def everywhere(space):
    """Unknowns of each kind, in an equation that is not linear in the state either."""
    (dx, ds), z, v = measures(space), fem.Function(space.V), ufl.TestFunction(space.V)
    spaces = [
        bf.cell_space(space, 2),
        bf.facet_space(space, TOP),
        bf.zone_space(bf.facet_space(space, [RIGHT, TOP])),
        bf.scalar_space(space, 2),
        bf.facet_space(space, LEFT),
    ]
    k, h, zones, c, g = given = [fem.Function(each.V) for each in spaces]
    F = exp(k + c[0]) * (1 + z**2) * inner(grad(z), grad(v)) * dx + exp(h * zones) * z * v * ds
    bcs = [Prescribed(exp(g * c[1]), LEFT), Prescribed(2 * c[1] + 1, BOTTOM)]
    return bf.PDE(F, state=z, unknown=given, bcs=bcs)


def built_in(space):
    u = fem.Function(space.V)
    return bf.PDE.advection_diffusion(
        space,
        unknown=u,
        diffusivity=level_set(u, 0.05, 0.2, width=0.5),
        velocity=(1 + u, 0.5),
        q=exp(u),
        source=exp(-u),
        walls={LEFT: bf.Dirichlet(ufl.sin(u)), TOP: bf.Robin(exp(u), 1.0)},
    )


def flux_view(space):
    model, z, u = darcy(space)
    return model.view(-exp(u) * grad(z))


def free_body(space):
    """A null space, with a source that cannot be balanced."""
    z, u, v = symbols(space)
    F = (
        exp(u) * inner(grad(z), grad(v)) * ufl.dx
        - ufl.SpatialCoordinate(space.mesh)[0] * v * ufl.dx
    )
    return bf.PDE(F, state=z, unknown=u, null_space=[1.0])


def cavity(space):
    """Navier–Stokes with an unknown viscosity."""
    import basix.ufl

    parts = [("Lagrange", "triangle", 2), ("Lagrange", "triangle", 1)]
    parts = [basix.ufl.element(*parts[0], shape=(2,)), basix.ufl.element(*parts[1])]
    W = fem.functionspace(space.mesh, basix.ufl.mixed_element(parts))
    z, u = fem.Function(W), fem.Function(space.V)
    (w, p), (v, q) = ufl.split(z), ufl.TestFunctions(W)
    F = 0.05 * exp(u) * inner(grad(w), grad(v)) + dot(grad(w) * w, v)
    F = (F - p * ufl.div(v) - q * ufl.div(w)) * ufl.dx
    lid = Prescribed((lambda x: 4 * x[0] * (1 - x[0]) * x[1], 0.0), part=0)
    return bf.PDE(F, state=z, unknown=u, bcs=[lid], null_space=[(0, 0, 1)])


MODELS = [lambda s: darcy(s)[0], everywhere, built_in, flux_view, free_body, cavity]


def random_vector(space, seed):
    return np.random.default_rng([seed, WORLD.rank]).uniform(-0.5, 0.5, len(space.root_volumes))


@pytest.mark.parallel
@pytest.mark.parametrize("make", MODELS)
def test_the_tangent_leaves_a_remainder_of_second_order(make):
    model = make(box_space(4)).frozen()
    domain, states = model.domain, model.range.whole
    u, step = random_vector(domain, 0), random_vector(domain, 1)
    tangent = model.linearised(domain.function(u), TIGHT)
    assert tangent.is_linear
    assert not model.is_linear

    def remainder(size):
        moved = domain.function(u + size * step)
        exact, linear = (states.vector(x.state(moved, TIGHT)) for x in (model, tangent))
        return global_norm(WORLD, exact - linear)

    assert remainder(1e-2) / remainder(1e-3) == pytest.approx(100, rel=0.03)
    assert adjoint_gap(tangent) < 1e-9
    # One vector takes another way than a block does.
    adjoint = model.linearised(domain.function(u), TIGHT).linearise(None, TIGHT).apply_adjoint
    dual = random_vector(model.range, 2)
    alone, among = adjoint(dual), adjoint(np.array([dual, dual]))[0]
    assert global_norm(WORLD, alone - among) < 1e-10 * global_norm(WORLD, alone)
