"""Fields that vary in time: a field at each of some knots, and linear in time between them."""

import inspect
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.fem.fields import is_python_function
from bayes_fem.fem.mesh_free import MeshFreeSpace
from bayes_fem.linalg.embedding import Embedding
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.model.arrays import real_array
from bayes_fem.model.types import Field, GivenField
from bayes_fem.posterior.mesh_error import MeshError, MeshErrorRequest

_ONE_TIME = "ask for one time, with of=prior.at_time(time)"
# A time within this share of a step from a knot is that knot.
_AT_KNOT = 1e-6


@dataclass(frozen=True, eq=False)
class History:
    """A field that varies in time, such as the posterior mean under `space_time_matern`.

    Attributes:
        values: Of shape (knots, this rank's entries at one time).
        is_linear: Whether it is linear in time between the knots. An sd, the end of a band and a
            probability are not, and are known only at the knots.
    """

    space: "SpaceTime"
    values: Array
    name: str = ""
    is_linear: bool = True

    def __repr__(self) -> str:
        return f"History({self.name!r} on {self.space})"

    @property
    def times(self) -> Array:
        """The knots, between which the field is linear in time."""
        return self.space.knots

    def at(self, time: float) -> Field:
        """The field at one time. Collective."""
        hats = self.space.hats(np.array([time], float))[0]
        if not self.is_linear and hats.max() < 1 - _AT_KNOT:
            raise InputError(
                f"{self.name!r} is known only at the knots of the prior, and t = {time:g} is "
                f"none: {_ONE_TIME}"
            )
        return self.space.fields.function(hats @ self.values, self.name)

    def over(self, start: float, end: float) -> Field:
        """The integral of the field over a period. Collective."""
        if not self.is_linear:
            raise InputError(
                f"{self.name!r} does not add up over time: give of=prior.over(start, end)"
            )
        return self.space.fields.function(
            self.space.hat_integrals(start, end) @ self.values, self.name
        )


class SpaceTime:
    """The histories of the fields of a space. A vector holds one of that space for each knot.

    `Discretisation` documents the methods that have no docstring here. All are collective. The
    inner product integrates over time by the trapezoidal rule.

    Attributes:
        fields: The space at one time.
        knots: Rising times.
        durations: The weight of each knot in an integral over time.
    """

    mass = None

    def __init__(self, fields: Any, knots: Array) -> None:
        self.fields, self.knots, self.comm = fields, knots, fields.comm
        self.dimension, self.setup_time = fields.dimension, fields.setup_time
        self.size, self._width = len(knots) * fields.size, len(fields.root_volumes)
        self.durations = np.convolve(np.diff(knots), [0.5, 0.5])

    def __repr__(self) -> str:
        return (
            f"{self.fields} at {len(self.knots)} times from {self.knots[0]:g} to {self.knots[-1]:g}"
        )

    def __eq__(self, other: object) -> bool:
        is_alike = isinstance(other, SpaceTime) and other.fields == self.fields
        return is_alike and np.array_equal(self.knots, other.knots)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash((self.fields, self.knots.tobytes()))

    def hats(self, times: Array) -> Array:
        """The weight of each knot in the field at each time, of shape (times, knots)."""
        self.require_times(times)
        knots, rows = self.knots, np.arange(len(times))
        before = np.clip(np.searchsorted(knots, times, "right") - 1, 0, len(knots) - 2)
        shares = np.clip((times - knots[before]) / np.diff(knots)[before], 0, 1)
        weights = np.zeros((len(times), len(knots)))
        weights[rows, before], weights[rows, before + 1] = 1 - shares, shares
        return weights

    def hat_integrals(self, start: float, end: float) -> Array:
        """The weight of each knot in the integral of the field over a period."""
        self.require_times(ends := checked_times([start, end], "the ends of a period"))
        if start >= end:
            raise InputError(
                f"a period must end after its start, not run from {start:g} to {end:g}"
            )
        edges = np.union1d(ends, self.knots[(self.knots > start) & (self.knots < end)])
        return np.diff(edges) @ self.hats((edges[1:] + edges[:-1]) / 2)

    def require_times(self, times: Array) -> None:
        """Refuse times at which the histories are not defined."""
        first, last = self.knots[[0, -1]]
        slack = 1e-12 * (last - first)
        if len(outside := times[~((times >= first - slack) & (times <= last + slack))]):
            raise InputError(
                f"the time {outside[0]:g} is outside the times of the prior, {first:g} to {last:g}"
            )

    def by_knot(self, vectors: Array) -> Array:
        """A block of vectors in the shape (..., knots, entries at one time)."""
        return vectors.reshape(*vectors.shape[:-1], len(self.knots), self._width)

    def flat(self, fields: Array) -> Array:
        """The inverse of `by_knot`."""
        return fields.reshape(*fields.shape[:-2], len(self.knots) * self._width)

    def product(self, in_time: Array, in_space: Map) -> Map:
        """The Kronecker product of a matrix over the knots, or its diagonal, and a map in space."""

        def apply(vectors: Array) -> Array:
            rows = self.by_knot(vectors)
            images = in_space(rows.reshape(math.prod(rows.shape[:-1]), self._width)).reshape(
                rows.shape
            )
            return self.flat(in_time @ images if in_time.ndim == 2 else in_time[:, None] * images)

        return apply

    @property
    def volume(self) -> float:
        return self.fields.volume * float(self.durations.sum())

    @property
    def whole(self) -> "SpaceTime":
        return self if self.fields == self.fields.whole else self._with_fixed_nodes

    @cached_property
    def _with_fixed_nodes(self) -> "SpaceTime":
        return SpaceTime(self.fields.whole, self.knots)

    @cached_property
    def embedding(self) -> Embedding:
        one, count = self.fields.embedding, len(self.knots)
        free = np.add.outer(one.owned * np.arange(count), one.free).ravel()
        return Embedding(free, count * one.owned, self.comm)

    @cached_property
    def root_volumes(self) -> Array:
        return np.outer(np.sqrt(self.durations), self.fields.root_volumes).ravel()

    def apply_mass(self, vectors: Array) -> Array:
        return self.product(self.durations, self.fields.apply_mass)(vectors)

    def solve_mass(self, duals: Array) -> Array:
        return self.product(1 / self.durations, self.fields.solve_mass)(duals)

    def from_orthonormal(self, coordinates: Array) -> Array:
        return self.product(self.durations**-0.5, self.fields.from_orthonormal)(coordinates)

    def to_orthonormal(self, vectors: Array) -> Array:
        return self.product(self.durations**0.5, self.fields.to_orthonormal)(vectors)

    def white_noise(self, seed: int, stream: int, draws: Iterable[int]) -> Array:
        draws, count = list(draws), len(self.knots)
        numbers = [draw * count + knot for draw in draws for knot in range(count)]
        noise = self.fields.white_noise(seed, stream, numbers).reshape(
            len(draws), count, self._width
        )
        return self.flat(noise / np.sqrt(self.durations)[:, None])

    def has_domain_of(self, other: object) -> bool:
        return isinstance(other, SpaceTime) and other.whole == self.whole

    def duals_from(self, other: "SpaceTime", vectors: Array) -> Array:
        return self.embedding.restrict(self.whole.apply_mass(other.embedding.extend(vectors)))

    def interpolate(self, field: GivenField, name: str = "the field") -> History:
        """A new `History` from one, a steady field, or a function of (x, t) or of (t)."""
        whole = self.whole
        if isinstance(field, History):
            if field.space.fields != whole.fields:
                raise InputError(f"{name} is a history on another space")
            is_alike = field.space == whole
            values = (
                field.values.copy() if is_alike else field.space.hats(self.knots) @ field.values
            )
        elif "t" in parameters_of(field):
            values = np.array([whole.fields.vector(at_time(field, t), name) for t in self.knots])
        else:
            values = np.tile(whole.fields.vector(field, name), (len(self.knots), 1))
        return History(whole, values, name)

    def vector(self, field: GivenField, name: str = "the field") -> Array:
        return self.embedding.restrict(self.interpolate(field, name).values.ravel())

    def dual(self, field: GivenField, name: str) -> Array:
        return self.embedding.restrict(self.whole.apply_mass(self.whole.vector(field, name)))

    def function(self, vector: Array, name: str = "") -> History:
        return replace(self.nodal_function(vector, name, 0.0), is_linear=True)

    def norm(self, field: GivenField) -> float:
        vector = self.whole.vector(field)
        return math.sqrt(self.comm.allreduce(vector @ self.whole.apply_mass(vector)))

    def combined(self, terms: Sequence[tuple[float, GivenField]], name: str = "") -> History:
        values = sum(weight * self.interpolate(field).values for weight, field in terms)
        return History(self.whole, np.asarray(values), name)

    def fingerprint(self, *inputs: object) -> int | None:
        return self.fields.fingerprint(*(each for each in inputs if not isinstance(each, History)))

    def nodal_values(self, vectors: Array) -> Array:
        return vectors

    def boundary_values(self, field: History) -> Array:
        return field.values.ravel()

    def nodal_function(self, values: Array, name: str, on_boundary: Array | float) -> History:
        whole = np.full(self.embedding.owned, on_boundary, float)
        whole[self.embedding.free] = values
        return History(self.whole, self.whole.by_knot(whole), name, is_linear=False)

    def functional(self, form: Any) -> Array:
        """The dual vector of the integral over time of a functional in space."""
        return np.outer(self.durations, self.fields.functional(form)).ravel()

    def functional_of(self, form: Any, field: History) -> float:
        return self.comm.allreduce(self.whole.functional(form) @ self.whole.vector(field))

    @property
    def mesh(self) -> Any:
        """That of the field at one time."""
        return self.fields.mesh

    def mesh_error(self, posterior: Any, request: MeshErrorRequest) -> MeshError:
        """That of a `Posterior` on this space, over all times."""
        if isinstance(self.fields, MeshFreeSpace):
            return MeshError(0.0, 0.0, 0.0)
        return self.fields.mesh_error(posterior, request)

    def carried(self, carrier: Any) -> "SpaceTime":
        """The whole space on the fine mesh of a `Carrier`."""
        return SpaceTime(carrier(self.fields).whole, self.knots)

    def carried_field(self, field: GivenField, carrier: Any) -> GivenField:
        """The same field on the fine mesh of a `Carrier`."""
        if field is None or "t" in parameters_of(field):
            return field
        if not isinstance(field, History):
            return carrier.field(self.fields, field)
        fine, coarse = field.space.carried(carrier), field.space.fields
        values = np.zeros((len(field.values), len(fine.fields.root_volumes)))
        # A unit vector is zero at all knots but one.
        for knot in np.flatnonzero(self.comm.allreduce(field.values.any(axis=1).astype(int))):
            moved = carrier.field(coarse, coarse.function(field.values[knot], ""))
            values[knot] = fine.fields.vector(moved, "")
        return History(fine, values, field.name)

    def evaluation(self, points: ArrayLike) -> Any:
        raise InputError(f"u varies in time, so a point alone has no value: {_ONE_TIME}")

    def quadrature(self) -> None:
        raise InputError(f"u varies in time, so a field cannot be its data: {_ONE_TIME}")

    def petsc_matrix(self, action: Map, fixed_diagonal: float = 1.0) -> Any:
        raise InputError("matrices on the nodes need a steady unknown")


def parameters_of(field: object) -> tuple[str, ...]:
    """The names of the parameters without a default, if a user's field is a Python function."""
    if not is_python_function(field):
        return ()
    try:
        found = inspect.signature(field).parameters.values()  # type: ignore[arg-type]
    except ValueError:
        return ()
    return tuple(each.name for each in found if each.default is each.empty)


def at_time(field: Callable[..., Any], time: float) -> GivenField:
    """A function of (x, t) or of (t) at one time, as a steady field."""
    if parameters_of(field) == ("t",):
        return field(time)
    return lambda x: field(x, time)


def checked_times(times: ArrayLike, name: str) -> Array:
    """A user's finite times, as a new array with one axis."""
    numbers = np.atleast_1d(real_array(times, f"{name} must be real numbers")).copy()
    if numbers.ndim > 1 or not np.isfinite(numbers).all():
        raise InputError(f"{name} must be a list of finite numbers")
    return numbers
