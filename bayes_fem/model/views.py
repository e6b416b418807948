"""The fields that depend on u, and the readings of any of them as one observation.

A *view* is a forward model on the space of u. Both u and the problem's state are views. Those that
are not linear are all replaced by their tangents at one u before anything is solved for.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, as_rows
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.composite_observations import Redistributed, Stack, slices_of, stacked
from bayes_fem.model.data import Data
from bayes_fem.model.differential import DifferentialOperator
from bayes_fem.model.forward import ForwardModel, InverseOperator, Of, checked_view, copied_state
from bayes_fem.model.observation import Indices, Observation
from bayes_fem.model.operators import Operator
from bayes_fem.model.spaces import Discretisation
from bayes_fem.model.types import Field, GivenField

# More readings than this are not each solved for.
_MOST_SOLVES = 3000


class Reading(NamedTuple):
    """An observation of the state of a model."""

    model: ForwardModel
    observation: Observation


@dataclass(frozen=True, eq=False)
class _Group:
    """What a model's `pull_back` gave for some observations, with solves to `rtol`."""

    model: ForwardModel
    observations: Sequence[Observation]
    rtol: float
    pulled: Observation


class PulledStack(Stack):
    """The readings of several views, one after the other, as an observation of u.

    Its `parts` stay observations of their own views.

    Attributes:
        groups: For each model, the observation of u that gives all the readings of its state.
    """

    def __init__(
        self, space: Discretisation, readings: Sequence[Reading], groups: Sequence[_Group]
    ) -> None:
        super().__init__(space, [each.observation for each in readings])
        self.reads_points, self._models = False, [each.model for each in readings]
        self.groups = [group.pulled for group in groups]
        places, slices = np.arange(len(self.owned)), slices_of(self.parts)
        pairs = list(zip(self._models, slices, strict=True))
        self._places: list[Indices] = [
            np.concatenate([places[own] for model, own in pairs if model == group.model])
            for group in groups
        ]

    def apply(self, vectors: Array) -> Array:
        return self._joined([each.apply(vectors) for each in self.groups], vectors.shape[:-1])

    def apply_adjoint(self, readings: Array) -> Array:
        duals = np.zeros((*readings.shape[:-1], len(self.space.root_volumes)))
        for group, places in zip(self.groups, self._places, strict=True):
            rows = as_rows(np.take(readings, places, axis=-1))
            # A unit vector concerns one model, and need not be solved for in all the others.
            is_used = self.space.comm.allreduce(rows.any(axis=1).astype(int)) > 0
            if is_used.any():
                as_rows(duals)[is_used] += group.apply_adjoint(rows[is_used])
        return duals

    def apply_to_field(self, field: GivenField) -> Array:
        return self._joined([each.apply_to_field(field) for each in self.groups])

    def at_zero(self) -> Array:
        return self._joined([each.at_zero() for each in self.groups])

    @property
    def is_local(self) -> bool:
        return False

    @property
    def matrix(self) -> None:
        return None

    @property
    def sparse_matrix(self) -> None:  # type: ignore[override]
        return None

    def is_same_as(self, other: Observation) -> bool:
        is_alike = isinstance(other, PulledStack) and other._models == self._models
        return is_alike and super().is_same_as(other)

    def _joined(self, values: Sequence[Array | float], shape: tuple[int, ...] = ()) -> Array:
        readings = np.empty((*shape, len(self.owned)))
        for each, places in zip(values, self._places, strict=True):
            readings[..., places] = each
        return readings


class Views:
    """Finds the model that an `of` names, and the readings of data. All methods are collective.

    Args:
        model: The problem's own, frozen.
        fields: The possible u.
        covariance: That of the prior, if it is an operator.

    Attributes:
        identity: The model whose state is u.
    """

    def __init__(self, model: ForwardModel, fields: Affine, covariance: Operator | None) -> None:
        self._given, self.fields, self.identity = model, fields, model
        if not model.is_identity:
            self.identity = InverseOperator(covariance and covariance**0, fields)
        self._kept: list[_Group] = []
        self._at: tuple[Field, SolverOptions] | None = None
        self._tangents: list[tuple[ForwardModel, ForwardModel]] = []

    @property
    def model(self) -> ForwardModel:
        """The problem's own model, or its tangent if these views are `linearised`."""
        return self.tangent(self._given)

    def linearised(self, u: Field, options: SolverOptions) -> Self:
        """The same views, with each model replaced by its tangent at u when it is first named."""
        changed = copy.copy(self)
        changed._at, changed._tangents = (u, options), []
        return changed

    def tangent(self, model: ForwardModel) -> ForwardModel:
        """That of a frozen model; the model itself unless these views are `linearised`."""
        if model.is_linear or self._at is None:
            return model
        for known, tangent in self._tangents:
            if known == model:
                return tangent
        self._tangents.append((model, model.linearised(*self._at)))
        return self._tangents[-1][1]

    def frozen(self, of: Of) -> Of:
        """A name for the same field that no longer follows any Constants and Functions."""
        of = checked_view(of)
        if isinstance(of, str):
            return of
        return of.frozen() if isinstance(of, ForwardModel) else of.current().frozen()

    def model_of(self, of: Of) -> ForwardModel:
        """The frozen model whose state `of` names, or its `tangent`."""
        return self.tangent(self._named(of))

    def reading(self, of: Of, observation: Observation) -> Reading:
        """An observation of a view, as one of the largest model that the view is a part of."""
        model = self._named(of)
        if model.has_state:
            observation = observation.on(model.range)
        whole, lifted = model.lift(observation)
        if whole is model:
            whole, lifted = self.tangent(model), observation
        return Reading(model, observation) if whole is model else self.reading(whole, lifted)

    def readings(self, data: Sequence[Data]) -> list[Reading]:
        """The `reading` of each data set."""
        return [self.reading(each.of, each.observation) for each in data]

    def joined(
        self, readings: Sequence[Reading], options: SolverOptions, through_state: bool = True
    ) -> Reading:
        """All the readings as one observation: of the problem's state if they all read that.

        Otherwise, and always without `through_state`, it is one of the `identity`.
        """
        for model in [self.model] * (through_state and self.model.has_state) + [self.identity]:
            if all(each.model == model for each in readings):
                return Reading(model, stacked(model.range, [x.observation for x in readings]))
        models: list[ForwardModel] = []
        for each in readings:
            models += [each.model] * (each.model not in models)
        groups = [
            self._group(model, [x.observation for x in readings if x.model == model], options)
            for model in models
        ]
        # A user's own model may change unseen, so its maps are made anew each time.
        kept = [each for each in groups if each.model.is_verified]
        self._kept = kept + [each for each in self._kept if each not in kept][: len(kept)]
        return Reading(self.identity, PulledStack(self.fields.space, readings, groups))

    def noiseless(self, data: Sequence[Data], u: Field, options: SolverOptions) -> list[Array]:
        """This rank's readings of each data set for a field u."""
        tight = options.tighter(1e-4)
        views = self if self._at or self.are_linear(data) else self.linearised(u, tight)
        model, whole = views.joined(views.readings(data), options)
        values = whole.apply_to_field(copied_state(model, u, tight) if model is views.model else u)
        return [values[own] for own in slices_of([each.observation for each in data])]

    def are_linear(self, data: Sequence[Data]) -> bool:
        """Whether the problem's own model is linear, and so is every other that the data read."""
        return self._given.is_linear and all(self._named(each.of).is_linear for each in data)

    def _named(self, of: Of) -> ForwardModel:
        of, space = self.frozen(of), self.fields.space
        if isinstance(of, str):
            return self.identity if of == "u" else self._given
        if not isinstance(of, ForwardModel):
            of = InverseOperator(checked_operator(of, space), self.fields)
        if of == self._given:
            return self._given
        if of.domain.whole != space.whole:
            raise InputError("the domain of the model that `of` names must be the space of u")
        return self.identity if of.is_identity else of

    def _group(
        self, model: ForwardModel, observations: Sequence[Observation], options: SolverOptions
    ) -> _Group:
        space, layout = self.fields.space, Stack(self.fields.space, observations)
        if model is self.identity:
            return _Group(model, observations, 0.0, stacked(space, observations))
        # Precise data amplify the errors of these solves by the span of their singular values.
        tight = options.with_rtol(options.acceptable).tighter(1e-6)
        for known in self._kept:
            is_same = known.model == model and known.rtol <= tight.rtol
            is_same = is_same and layout.is_same_as(Stack(space, known.observations))
            if space.comm.allreduce(is_same, op=MPI.LAND):
                return known
        many = tight.for_solves(min(len(layout), _MOST_SOLVES) + 8)
        return _Group(
            model, observations, tight.rtol, pulled_back(model, observations, space, many)
        )


def pulled_back(
    model: ForwardModel,
    observations: Sequence[Observation],
    space: Discretisation,
    options: SolverOptions,
) -> Observation:
    """A linear model's `pull_back` to a space of u, with the owners of the given readings."""
    if model.is_identity:
        return stacked(space, observations)
    pulled, layout = model.pull_back(observations, options), Stack(space, observations)
    if len(pulled) != len(layout):
        raise InputError(
            f"the forward model's `pull_back` gives {len(pulled)} readings, not {len(layout)}"
        )
    pulled = pulled.on(space)
    is_in_order = space.comm.allreduce(np.array_equal(pulled.owned, layout.owned), op=MPI.LAND)
    return pulled if is_in_order else Redistributed(pulled, layout.owned)


def checked_operator(A: DifferentialOperator, space: Discretisation) -> DifferentialOperator:
    """A user's operator, refused unless A⁻¹ applies to the functions of a space."""
    if not space.has_domain_of(A.space):
        raise InputError(
            "A, the prior and the noise must be built on the same space, or without lumped mass "
            "on the same mesh"
        )
    if isinstance(A, Operator):
        A.check("A")
    if A.order < 0:
        raise InputError(f"A = {A} has a negative power: the data see A⁻¹u, so give A itself")
    return A
