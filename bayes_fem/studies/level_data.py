"""The same data on every level of a mesh hierarchy, even on those that are added later."""

from collections.abc import Callable

from dolfinx import fem

from bayes_fem.errors import InputError
from bayes_fem.fem.fields import FieldLike
from bayes_fem.fem.sensors import Sensors
from bayes_fem.linalg.matrix import Array
from bayes_fem.studies.distances import finely_interpolated
from bayes_fem.studies.hierarchy import Hierarchy, Observed
from bayes_fem.studies.transfer import interpolated

type OnLevels[T] = Callable[[int], T]
"""Gives the data of the level with an index. Collective."""

# All levels share the noise that is drawn, so its colour needs few digits.
_NOISE_RTOL = 1e-4


def sensors(hierarchy: Hierarchy, data: object) -> OnLevels[Observed]:
    """The same `Sensors` on each level. Any other kind of data is refused."""
    if not isinstance(data, Sensors) or data.covariates is not None:
        raise InputError("a refinement study takes a field, or sensors without a trend")
    root = data.errors.correlation_root
    correlation = None if root is None else root @ root.T
    return lambda level: Sensors(
        hierarchy.spaces[level], data.points, data.values, data.sd, correlation=correlation
    )


def simulated_sensors(
    hierarchy: Hierarchy, data: Sensors, truth: FieldLike, n: float | None, seed: int
) -> Sensors:
    """The sensors with readings that are simulated on the finest level. Collective."""
    last = len(hierarchy.spaces) - 1
    placed, on_mesh = sensors(hierarchy, data)(last), field(hierarchy, truth)(last)
    assert isinstance(placed, Sensors)
    return hierarchy.problems[last].simulate(on_mesh, n=n, seed=seed, sensors=placed)


def field(hierarchy: Hierarchy, data: FieldLike) -> OnLevels[FieldLike]:
    """The same field on each level. A Function is projected onto any coarser mesh. Collective."""
    if not isinstance(data, fem.Function):
        return lambda _: data
    # Interpolation on a coarser mesh would alias the noise in measured data.
    finest = interpolated(data, hierarchy.spaces[-1])
    duals = _restrictions(hierarchy, hierarchy.states[-1].dual(finest, "the observed field"))
    own_dofs = data.function_space.dofmap.index_map.size_global

    def on_level(level: int) -> fem.Function:
        space = hierarchy.states[level]
        if space.dofs >= own_dofs or level >= len(duals):
            return interpolated(data, space)
        return space.function(space.solve_mass(duals[level]), "data")

    return on_level


def simulated(
    hierarchy: Hierarchy, truth: FieldLike, n: float | None, seed: int, noise: FieldLike | None
) -> OnLevels[Observed]:
    """On each level, its own state of the truth plus its projection of the noise. Collective.

    The noise is the given function of x, or else is drawn on the finest level. A level that is
    added later keeps that noise, and draws only the part that the level before could not hold.
    """

    def drawn(level: int, seed: int) -> Array:
        space = hierarchy.states[level]
        if noise is not None:
            return space.dual(finely_interpolated(space, noise, "the noise"), "the noise")
        problem = hierarchy.problems[level].with_options(rtol=_NOISE_RTOL)
        terms = [(1.0, problem.simulate(0.0, n=n, seed=seed)), (-1.0, problem.forward(0.0))]
        return space.dual(space.combined(terms), "the noise")

    duals = _restrictions(hierarchy, drawn(len(hierarchy.spaces) - 1, seed))
    truths = field(hierarchy, truth)

    def on_level(level: int) -> fem.Function:
        space = hierarchy.states[level]
        if level == len(duals):
            coarse, fresh = hierarchy.states[level - 1], drawn(level, seed + level)
            missing = coarse.solve_mass(duals[-1] - hierarchy.restricted(level, fresh))
            moved = hierarchy.transfer(level, "state").prolong(coarse, space, missing)
            duals.append(fresh + space.apply_mass(moved))
        state = hierarchy.problems[level].forward(truths(level))
        own_noise = space.function(space.solve_mass(duals[level]), "")
        return space.combined([(1.0, state), (1.0, own_noise)], "data")

    return on_level


def _restrictions(hierarchy: Hierarchy, dual: Array) -> list[Array]:
    """The dual vectors of a function on all levels, from that on the finest."""
    duals = [dual]
    for level in reversed(range(1, len(hierarchy.spaces))):
        duals.insert(0, hierarchy.restricted(level, duals[0]))
    return duals
