"""The prior of several independent unknowns, and each of them as a view."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.differential import LinearMap
from bayes_fem.model.forward import ForwardModel
from bayes_fem.model.observation import Observation
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.types import Field
from bayes_fem.pde.joint_space import JointSpace, Key, keyed
from bayes_fem.posterior.gaussian import Prior


class Joint(Prior):
    """The prior of several unknowns that are independent of each other, each with its own prior.

    Its fields, such as the posterior mean, the sd and each sample, are dicts or tuples with a field
    for each part. Creating it and calling its methods is collective.

    Args:
        priors: A mapping from names to priors, or a list of priors. A `PDE` takes its unknowns in
            the same way.

    Attributes:
        priors: Those of the parts, by name or by position.
    """

    space: JointSpace

    def __init__(self, priors: Mapping[str, GaussianMeasure] | Sequence[GaussianMeasure]) -> None:
        self.priors = keyed(priors, "the priors of a Joint")
        for key, prior in self.priors.items():
            if not isinstance(prior, GaussianMeasure) or isinstance(prior, Joint):
                raise InputError(f"the part {key!r} of a Joint must be the prior of one unknown")
            if prior.covariance_function is not None:
                raise InputError(f"the part {key!r} of a Joint needs a mesh: it is mesh-free")
            prior.require_finite_trace()
        self.space = JointSpace({key: prior.space for key, prior in self.priors.items()})
        means = [prior.mean for prior in self.priors.values()]
        if any(mean is not None for mean in means):
            self.mean = self.space.field(0.0 if mean is None else mean for mean in means)
        self.is_verified = all(prior.is_verified for prior in self.priors.values())

    def __repr__(self) -> str:
        return f"Joint({self.space.field(self.priors.values())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Joint) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def part(self, key: Key) -> ForwardModel:
        """One of the unknowns as a view, for the `of` of results and of data."""
        if key not in self.priors:
            raise InputError(f"the unknown has no part {key!r}, only {list(self.priors)}")
        return _Part(self.space.whole, key)

    def covariance_root(self, options: SolverOptions) -> Map:
        return self._by_part(lambda prior: prior.covariance_root(options))

    def precision_root(self, options: SolverOptions) -> Map:
        return self._by_part(lambda prior: prior.precision_root(options))

    def covariance_root_of_duals(self, options: SolverOptions) -> Map:
        return self._by_part(lambda prior: prior.covariance_root_of_duals(options))

    def covariance_of_duals(self, options: SolverOptions) -> Map:
        return self._by_part(lambda prior: prior.covariance_of_duals(options))

    def precision_to_duals(self, options: SolverOptions) -> Map:
        return self._by_part(lambda prior: prior.precision_to_duals(options))

    def variances(
        self, options: SolverOptions, evaluation: Observation | None = None
    ) -> tuple[Array, Array] | None:
        if evaluation is not None:
            return None
        found = [prior.variances(options) for prior in self.priors.values()]
        if any(each is None for each in found):
            return None
        values, errors = np.hstack(found)  # type: ignore[arg-type]
        return values, errors

    def current(self) -> "Joint":
        return self._with(lambda prior: prior.current())

    def frozen(self) -> "Joint":
        return self._with(lambda prior: prior.frozen())

    def carried(self, carrier: Any) -> "Joint":
        """The same prior on a finer mesh."""
        return self._with(carrier)

    @property
    def _identity(self) -> tuple[object, ...]:
        """Means are left out, since they are fields, which a problem follows by their values."""
        return tuple((key, prior.operator or id(prior)) for key, prior in self.priors.items())

    def _with(self, change: Callable[[GaussianMeasure], GaussianMeasure]) -> "Joint":
        changed = [change(prior) for prior in self.priors.values()]
        is_same = all(new is old for new, old in zip(changed, self.priors.values(), strict=True))
        return self if is_same else Joint(self.space.field(changed))

    def _by_part(self, make: Callable[[GaussianMeasure], Map]) -> Map:
        return partial(self.space.by_part, [make(prior) for prior in self.priors.values()])


class _Part(ForwardModel):
    """The model whose state is one part of a joint unknown."""

    is_linear = is_verified = True
    domain: JointSpace

    def __init__(self, domain: JointSpace, key: Key) -> None:
        self.domain, self.range, self._key = domain, domain.parts[key], key

    def __repr__(self) -> str:
        return f"the part {self._key!r}"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Part) and (self.domain, self._key) == (other.domain, other._key)

    def __hash__(self) -> int:
        return hash((self.domain, self._key))

    @property
    def entries_of_u(self) -> slice:
        return self.domain.places[self._key]

    def state(self, u: Field, options: SolverOptions) -> Field:
        parts = dict(zip(self.domain.parts, self.domain.split(u, "u"), strict=True))
        return self.range.interpolate(parts[self._key], "u")

    def state_at_zero(self, options: SolverOptions) -> None:
        return None

    def linearise(self, u: Field | None, options: SolverOptions) -> LinearMap:
        places, owned = self.entries_of_u, self.domain.embedding.owned

        def extended(duals: Array) -> Array:
            whole = np.zeros((*duals.shape[:-1], owned))
            whole[..., places] = duals
            return whole

        return LinearMap(lambda vectors: vectors[..., places].copy(), extended)

    def carried(self, carrier: Any) -> "_Part":
        return _Part(carrier(self.domain), self._key)
