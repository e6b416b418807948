"""Putting loaded Functions together again as the fields of a user's space."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.errors import InputError
from bayes_fem.fem.points import evaluate
from bayes_fem.model.types import Field
from bayes_fem.parallel import failing_together
from bayes_fem.pde.few_values import FewValues
from bayes_fem.pde.joint_space import JointSpace
from bayes_fem.plot.functions import Varying, largest_values
from bayes_fem.posterior.field_summary import Frames
from bayes_fem.spectral.space import SineSpace
from bayes_fem.transient.history import History, SpaceTime


def function_spaces(space: Any) -> Iterator[fem.FunctionSpace]:
    """The DOLFINx spaces in a user's space of any kind, or in a list of spaces."""
    if isinstance(space, JointSpace | list | tuple):
        for part in space.parts.values() if isinstance(space, JointSpace) else space:
            yield from function_spaces(part)
    elif isinstance(space, SpaceTime):
        yield from function_spaces(space.fields)
    elif isinstance(V := getattr(space, "V", space), fem.FunctionSpace):
        yield V
    elif not isinstance(space, SineSpace):
        raise InputError(
            f"`space` must be a space, such as prior.space, not {type(space).__name__}"
        )


def restored(field: Any, space: Any, is_linear: bool) -> Field:
    """A loaded field in the form that results on a space have. Collective.

    Args:
        field: A Function that `load_results` has put on the space's mesh, its frames in time, or a
            dict of either.
        space: The space, or None if it is not known.
        is_linear: Whether the field is a mean or a sample, and so linear between nodes and knots.
    """
    if isinstance(field, Mapping):
        return _joined(field, space, is_linear)
    if space is None or isinstance(space, fem.FunctionSpace):
        return field
    if isinstance(space, JointSpace):
        raise InputError("the space has several parts, but the saved unknown is one field")
    if isinstance(space, SpaceTime):
        times, whole = field.times if isinstance(field, Varying) else np.zeros(0), space.whole
        if len(times) != len(space.knots) or not np.allclose(times, space.knots, 1e-9, 0):
            raise InputError("the field was not saved at the knots of this space")
        frames = [restored(field.at(time), space.fields, is_linear) for time in times]
        values = np.array([whole.fields.vector(frame, "the saved field") for frame in frames])
        return History(whole, values, frames[0].name, is_linear)
    if isinstance(field, Varying):
        return Frames(field.times, lambda time: restored(field.at(time), space, is_linear))
    if isinstance(space, SineSpace):
        return _in_sine_basis(field, space, is_linear)
    if isinstance(space, FewValues) and space.zones is None:
        return space.interpolate(largest_values(field), field.name)
    if field.function_space != space.V:
        field = space.interpolate(field, field.name)
    return field


def combined(function: Callable[..., NDArray], name: str, *fields: Any) -> Any:
    """A function of the nodal values of some loaded fields, which are all alike. Collective."""
    first = fields[0]
    if isinstance(first, Mapping):
        return {key: combined(function, name, *(x[key] for x in fields)) for key in first}
    if isinstance(first, Varying):
        return Frames(first.times, lambda t: combined(function, name, *(x.at(t) for x in fields)))
    found = fem.Function(first.function_space, name=name)
    with failing_together(first.function_space.mesh.comm):
        found.x.array[:] = function(*(each.x.array for each in fields))
    return found


def _joined(parts: Mapping[str, Any], space: Any, is_linear: bool) -> Field:
    """Parts that were saved by their positions, as "part0" and so on, make a tuple again."""
    is_tuple = list(parts) == [f"part{index}" for index in range(len(parts))]
    named: Mapping[Any, Any] = dict(enumerate(parts.values())) if is_tuple else parts
    if space is None:
        return tuple(parts.values()) if is_tuple else dict(parts)
    if not isinstance(space, JointSpace) or named.keys() != space.parts.keys():
        raise InputError(f"the saved unknown has the parts {[*named]}, and the space does not")
    return space.field(restored(named[key], own, is_linear) for key, own in space.parts.items())


def _in_sine_basis(field: fem.Function, space: SineSpace, is_linear: bool) -> Field:
    """The sine basis has as many nodes as modes, and the saved grid has all those nodes."""
    axes = [
        start + side * np.arange(1, count + 1) / (count + 1)
        for start, side, count in zip(space.box.corner, space.box.sides, space.modes, strict=True)
    ]
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, space.dimension)
    values = evaluate(field, nodes)
    if not is_linear:
        return space.nodal_function(values, field.name, 0.0)
    # The sine transform is its own inverse, but for a factor.
    factor = space.volume / np.prod(np.add(space.modes, 1))
    return space.function(factor * space.nodal_values(values))
