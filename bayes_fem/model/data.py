"""Data: an observation, the values that were measured, and their likelihood."""

import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.arrays import real_array
from bayes_fem.model.briefs import span
from bayes_fem.model.forward import Of, checked_view
from bayes_fem.model.likelihood import GaussianLikelihood, Labels, Likelihood
from bayes_fem.model.observation import Indices, Observation
from bayes_fem.model.spaces import Discretisation, Stream
from bayes_fem.model.types import Field

MOST_CORRELATED = 3000
_MOST_NAMED = 5


def sensor_label(index: int) -> str:
    """The name of a sensor in messages, unless the user gives another."""
    return f"sensor {index + 1}"


class Data:
    """Measured values of the readings of an observation. All ranks pass the same arguments.

    Args:
        observation: The linear map from the state to the readings.
        values: One for each reading. Leave them out to simulate them.
        sd: The standard deviation of the Gaussian errors: one number, or one for each reading.
            Without it, the precision n is given when conditioning.
        labels: Names a reading, by its index, in messages.
        correlation: Of the errors, as a matrix of shape (count, count). By default there is none.
        covariates: Of shape (count, p). The readings are those of the state plus `covariates @ β`,
            and the coefficients β of this *trend* are inferred under a flat prior.
        likelihood: Such as `Student`, `Poisson` or `Binomial`, in place of `sd` and `correlation`.
        of: The field that is read: the problem's "state", "u", or the state of a linear
            `ForwardModel` on the space of u. An operator A stands for the model A⁻¹u.
    """

    of: Of = "state"

    def __init__(
        self,
        observation: Observation,
        values: ArrayLike | None = None,
        sd: ArrayLike | None = None,
        labels: Labels | None = None,
        *,
        correlation: ArrayLike | None = None,
        covariates: ArrayLike | None = None,
        likelihood: Likelihood | None = None,
        of: Of = "state",
    ) -> None:
        self.observation, self.of = observation, checked_view(of)
        self.label = labels or sensor_label
        if len(self) == 0:
            raise InputError("there are no sensors")
        self.values = None if values is None else self._one_each(values, "value")
        self.covariates: Array | None = None
        if covariates is not None:
            self.covariates = checked_covariates(covariates, len(self), self.label)
        root = None if correlation is None else _correlation_root(correlation, len(self))
        self.likelihood: Likelihood = GaussianLikelihood(self._checked_sd(sd), root)
        if likelihood is not None:
            if not isinstance(likelihood, Likelihood) or sd is not None or root is not None:
                raise InputError(
                    "give either a Likelihood, or the sd and correlation of the errors"
                )
            self.likelihood = likelihood.checked(len(self), self.label)
        self.require_possible_values()
        arrays = self.values, self.likelihood.scale, self.covariates
        self._require_same_on_all_ranks(*(each for each in arrays if each is not None))

    def __len__(self) -> int:
        return len(self.observation)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} readings, {self.in_brief()})"

    def in_brief(self) -> str:
        """The values, the errors and any trend in a few words, for a repr. Not collective."""
        parts = ["no values" if self.values is None else f"values {span(self.values)}"]
        if not self.is_gaussian:
            parts.append(f"likelihood={self.likelihood!r}")
        elif self.sd is not None:
            parts.append(
                f"sd {span(self.sd)}" + ", correlated" * (self.correlation_root is not None)
            )
        if self.covariates is not None:
            parts.append(f"{self.covariates.shape[1]} covariate(s)")
        if not isinstance(self.of, str) or self.of != "state":
            parts.append(f"of {self.of}")
        return ", ".join(parts)

    @property
    def space(self) -> Discretisation:
        """The space of the state that is observed."""
        return self.observation.space

    @property
    def is_field(self) -> bool:
        """Whether the readings sample a field, and are no measurements of their own."""
        return self.observation.volumes is not None

    @property
    def is_gaussian(self) -> bool:
        """Whether the errors are Gaussian."""
        return isinstance(self.likelihood, GaussianLikelihood)

    @property
    def errors(self) -> GaussianLikelihood:
        """The likelihood, for work that needs Gaussian errors; any other is refused."""
        if not isinstance(self.likelihood, GaussianLikelihood):
            raise InputError("this needs data with Gaussian errors, not another likelihood")
        return self.likelihood

    @property
    def sd(self) -> Array | None:
        """The standard deviation of each Gaussian error, if the data have their own."""
        return self.likelihood.sd if isinstance(self.likelihood, GaussianLikelihood) else None

    @property
    def correlation_root(self) -> Array | None:
        """The lower Cholesky factor of the errors' correlation; None if they are independent."""
        return self.errors.correlation_root if self.is_gaussian else None

    @property
    def needs_precision(self) -> bool:
        """Whether the size of the errors is left to the precision n."""
        return self.likelihood.has_scale and self.likelihood.scale is None

    @property
    def owned_values(self) -> Array:
        """This rank's part of the values."""
        if self.values is None:
            raise InputError("the sensors have no values")
        return self.values[self.observation.owned]

    def weights(self, n: float) -> Array:
        """The precision of each of this rank's readings, divided by n."""
        observation, sd = self.observation, self.errors.sd
        weights = np.ones(len(observation.owned)) if sd is None else sd[observation.owned] ** -2 / n
        return weights if observation.volumes is None else weights * observation.volumes

    def with_values(self, values: ArrayLike) -> Self:
        """The same sensors with other values, without locating them again."""
        changed = copy.copy(self)
        changed.values = self._one_each(values, "value")
        return changed

    def with_owned_values(self, values: Array) -> Self:
        """The same sensors with other values, of which each rank gives its own. Collective."""
        return self.with_values(self.observation.gathered(values))

    def with_zeros(self) -> Self:
        """The same sensors with the values 0, for results that do not depend on the values."""
        return self.with_owned_values(np.zeros(len(self.observation.owned)))

    def with_sd(self, sd: ArrayLike) -> Self:
        """The same sensors with another sd, or Student's scale: one number, or one for each."""
        return self.with_likelihood(self.likelihood.with_scale(self._checked_sd(sd)))

    def with_sd_times(self, factor: float) -> Self:
        """A copy whose own sd is multiplied by a factor."""
        scale = self.likelihood.scale
        return self.with_sd(factor if scale is None else factor * scale)

    def with_likelihood(self, likelihood: Likelihood) -> Self:
        """The same sensors and values with another likelihood."""
        if not isinstance(likelihood, Likelihood) or self.is_field:
            raise InputError("a Likelihood is for measurements; a field has Gaussian noise")
        changed = copy.copy(self)
        changed.likelihood = likelihood.checked(len(self), self.label)
        return changed

    def require_possible_values(self) -> None:
        """Refuse a value that the likelihood rules out, such as a negative count."""
        if not self.is_gaussian and self.values is not None:
            self.likelihood.require_possible(self.values, self.label)

    def reading(self, of: Of) -> Self:
        """The same sensors or region, as readings of another field: see the argument `of`."""
        changed = copy.copy(self)
        changed.of = checked_view(of)
        return changed

    def through(self, observation: Observation) -> Self:
        """The same data for another observation of the same readings, as on a finer mesh."""
        changed = copy.copy(self)
        changed.observation = observation
        return changed

    def simulated(self, predicted: Array, n: float, seed: int, draw: int) -> Self:
        """The same sensors with a numbered draw of their values. Collective.

        Args:
            predicted: This rank's noiseless readings.
            n: The precision of the noise, if the data need one.
        """
        if self.is_gaussian:
            errors = self.draw_errors(n, seed, Stream.DATA_NOISE, draw)
            return self.with_owned_values(predicted + errors)
        generator = np.random.default_rng(random.sequence_of(seed, Stream.DATA_NOISE, draw))
        likelihood = (self.with_sd(n**-0.5) if self.needs_precision else self).likelihood
        return self.with_values(likelihood.draw(self.observation.gathered(predicted), generator))

    def draw_errors(self, n: float, seed: int, stream: int, draw: int) -> Array:
        """A numbered draw of the Gaussian errors of this rank's readings. Collective."""
        observation, root = self.observation, self.errors.correlation_root
        normals = observation.normals(seed, stream, [draw])[0]
        if root is not None:
            normals = root[observation.owned] @ observation.gathered(normals)
        return normals / np.sqrt(n * self.weights(n))

    def listed(self, indices: Indices) -> str:
        """The names of some readings, for a message."""
        names = "; ".join(self.label(int(index)) for index in indices[:_MOST_NAMED])
        more = len(indices) - _MOST_NAMED
        return f"{names} and {more} more" if more > 0 else names

    def on_dirichlet_boundary(self, space: Discretisation) -> Indices:
        """The indices of the measurements that see only values fixed in a space. Collective."""
        observation = self.observation.on(space)
        matrices = [observation.matrix, self.observation.matrix]
        if self.is_field or None in matrices:
            return np.zeros(0, np.intp)
        free, whole = (
            observation.gathered(abs(each.rows()).sum(axis=1)) for each in filter(None, matrices)
        )
        return np.flatnonzero((free <= 1e-7 * whole) & (whole > 0))

    def off_boundary(self, indices: Indices) -> Indices:
        """Those of some measurements that are known to lie inside the domain. Collective."""
        return indices[:0]

    def _require_same_on_all_ranks(self, *arrays: Array) -> None:
        summary = [(each.shape, each.sum()) for each in arrays]
        if any(other != summary for other in self.space.comm.allgather(summary)):
            raise InputError("all ranks must pass the same sensors")

    def _checked_sd(self, sd: ArrayLike | None) -> Array | None:
        if sd is None:
            return None
        sizes = self._one_each(np.full(len(self), sd) if np.ndim(sd) == 0 else sd, "sd")
        if (sizes <= 0).any():
            first = int(np.argmax(sizes <= 0))
            raise InputError(f"{self.label(first)}: sd must be positive, not {sizes[first]:g}")
        # Results keep their data, and would not notice a change in place.
        sizes.flags.writeable = False
        return sizes

    def _one_each(self, numbers: ArrayLike, name: str) -> Array:
        array = real_array(numbers, f"each sensor's {name} must be a real number")
        flat = array.ravel() if array.shape == self.observation.shape else array
        return _one_each(flat, name, len(self), self.label)


class FieldData(Data):
    """A field with white noise, sampled at quadrature points. Each rank keeps only its own values.

    The misfit of a field is an integral, and a quadrature rule that is exact for it makes it a
    weighted sum of squared readings.
    """

    def __init__(self, observation: Observation) -> None:
        self.observation, self.covariates = observation, None
        self.label = lambda index: f"quadrature point {index + 1}"
        self.likelihood = GaussianLikelihood()
        self._owned_values: Array | None = None
        self._precision: float | None = None
        self._field: Field | None = None

    def __repr__(self) -> str:
        state = "no values" if self._owned_values is None else "with values"
        noise = "" if self._precision is None else f", n={self._precision:g}"
        return f"FieldData({len(self):,} quadrature points, {state}{noise})"

    @property
    def values(self) -> Array | None:  # type: ignore[override]
        """All the values, of which there are as many as the mesh is large. Collective."""
        return None if self._owned_values is None else self.observation.gathered(self._owned_values)

    @property
    def owned_values(self) -> Array:
        if self._owned_values is None:
            raise InputError("the region has no values: pass region.observing(field)")
        return self._owned_values

    @property
    def needs_precision(self) -> bool:
        return self._precision is None

    def weights(self, n: float) -> Array:
        return super().weights(n) * (1.0 if self._precision is None else self._precision / n)

    def with_values(self, values: ArrayLike) -> Self:
        return self.with_owned_values(self._one_each(values, "value")[self.observation.owned])

    def with_owned_values(self, values: Array) -> Self:
        changed = copy.copy(self)
        changed._owned_values = values
        return changed

    def with_sd(self, sd: ArrayLike) -> Self:
        """The same data with a noise level of their own: one number, 1/√n."""
        if np.ndim(sd) or not 0 < (size := float(real_array(sd, "sd must be real"))) < np.inf:
            raise InputError("the noise level of a field is one positive number")
        changed = copy.copy(self)
        changed._precision = size**-2
        return changed

    def with_sd_times(self, factor: float) -> Self:
        assert self._precision is not None
        return self.with_sd(factor * self._precision**-0.5)

    def observing(self, field: Field) -> Self:
        """The same region with the values that a field has there now. Collective."""
        field = self.space.interpolate(field, "the field")
        changed = self.with_owned_values(self.observation.apply_to_field(field))
        changed._field = field
        return changed

    def observed_field(self) -> Field | None:
        """The field that `observing` was given, unless the values are others by now. Collective."""
        if self._field is None:
            return None
        is_same = np.array_equal(self.observation.apply_to_field(self._field), self.owned_values)
        return self._field if all(self.space.comm.allgather(is_same)) else None

    def through(self, observation: Observation) -> Self:
        """Data with the same noise level, for another observation and as yet without values."""
        changed = type(self)(observation)
        changed._precision, changed.of = self._precision, self.of
        return changed


@dataclass(frozen=True, eq=False)
class ObservedField:
    """A field that is observed everywhere, with the noise of the problem.

    Attributes:
        field: A copy of the user's field, on the space of the state.
    """

    field: Field
    needs_precision = is_field = is_gaussian = True

    def __repr__(self) -> str:
        return "a field"


def checked_covariates(covariates: ArrayLike, count: int, label: Labels) -> Array:
    """A user's covariates at `count` points, as a finite array of shape (count, p)."""
    numbers = real_array(covariates, "the covariates must be real numbers, a row for each point")
    columns = np.atleast_2d(numbers.T)
    return np.transpose([_one_each(column, "covariate", count, label) for column in columns])


def _one_each(numbers: ArrayLike, name: str, count: int, label: Labels) -> Array:
    array = real_array(numbers, f"each sensor's {name} must be a real number")
    if array.shape != (count,):
        raise InputError(
            f"expected one {name} for each of the {count} sensors, not shape {array.shape}"
        )
    if not np.isfinite(array).all():
        first = int(np.argmin(np.isfinite(array)))
        raise InputError(f"{label(first)}: the {name} is {array[first]}")
    return array


def _correlation_root(correlation: ArrayLike, count: int) -> Array:
    if count > MOST_CORRELATED:
        raise InputError(f"at most {MOST_CORRELATED:,} sensors can have correlated errors")
    problem = f"the correlation must be a symmetric, positive definite {count} × {count} matrix"
    matrix = real_array(correlation, problem)
    if matrix.shape != (count, count) or not np.allclose(matrix, matrix.T):
        raise InputError(problem)
    if not np.allclose(matrix.diagonal(), 1):
        raise InputError("a correlation has ones on its diagonal: give the sizes of errors as sd")
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError as error:
        raise InputError(problem) from error
