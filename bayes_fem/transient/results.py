"""Results over many times, and the error of the discretisation in time."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import batches, orthonormal_basis
from bayes_fem.model.composite_observations import slices_of
from bayes_fem.model.data import Data
from bayes_fem.model.spaces import Stream
from bayes_fem.model.types import Field, GivenField
from bayes_fem.posterior.covariance import Covariance
from bayes_fem.posterior.estimate import Estimate, checked_rtol
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.posterior.sampled_variance import draws_for
from bayes_fem.progress import tracked
from bayes_fem.solvers.data_space import factored
from bayes_fem.transient.history import SpaceTime, at_time, checked_times, parameters_of
from bayes_fem.transient.model import Evolving, Transient
from bayes_fem.transient.prior import SpaceTimeMatern
from bayes_fem.transient.readings import Propagator
from bayes_fem.transient.sensors import HistoryReadings, TimeObservation

# Solving for a state takes the memory of about so many vectors, and so many are solved for at once.
_VECTORS_PER_STATE, _MOST_AT_ONCE = 30, 128
# The errors in time are measured on so many draws.
_DRAWS = 3
# The tolerance of the solutions that they are measured against, as a share of the noise. Readings
# may be a faint part of the state, so it is never looser than the second number.
_FINE, _FINE_AT_LEAST = 1e-4, 1e-9


@dataclass(frozen=True)
class Frame:
    """The posterior of a field at one time.

    Attributes:
        std: None if it was not asked for.
        prediction: The frame of the field plus the trend, if `covariates` were given.
    """

    time: float
    mean: Field
    std: Estimate[Field] | None
    prediction: "Frame | None" = None


def series(
    posterior: Posterior,
    times: ArrayLike,
    *,
    of: Literal["state", "u"] | Transient = "state",
    with_std: bool = True,
    rtol: float = 0.03,
    seed: int = 0,
    covariates: Sequence[GivenField] = (),
) -> Iterator[Frame]:
    """The mean and the sd of a field at each of some times, one frame after the other. Collective.

    One solution in time serves all the frames, so they cost little more than the last alone.

    Args:
        times: They are taken in rising order, and each once.
        of: The "state" of the problem's `Transient` or that of another, or a "u" that varies in
            time. Without a forward model the state is u.
        rtol: The standard error allowed in an sd that has to be sampled, as a share of it.
        covariates: For the state of a `Transient`, each covariate of the data's trend, as a field
            or a function of (x, t) or of (t). The frames then have a `prediction`.
    """
    wanted, problem = np.unique(checked_times(times, "the times")), posterior.problem
    checked_rtol(rtol)
    model, prior = problem.views.model_of(of), problem.equations.prior
    count = len(posterior.trend.mean) * isinstance(model, Evolving)
    if len(covariates) not in (0, count):
        raise InputError(f"the trend of this field has {count} covariate(s), not {len(covariates)}")
    if isinstance(model, Evolving):
        model.require_times(wanted, lambda _: "a frame")
        return _state_frames(
            posterior, model.propagator, wanted, rtol if with_std else None, seed, covariates
        )
    if not model.is_identity or not isinstance(prior, SpaceTimeMatern):
        raise InputError("a series needs the state of a Transient, or u under space_time_matern")
    views = [prior.at_time(time) for time in wanted]
    return (
        Frame(
            view.time,
            posterior.mean_of(view),
            posterior.std(of=view, rtol=rtol, seed=seed) if with_std else None,
        )
        for view in tracked(views, "frames")
    )


def _state_frames(
    posterior: Posterior,
    propagator: Propagator,
    times: Array,
    rtol: float | None,
    seed: int,
    covariates: Sequence[GivenField],
) -> Iterator[Frame]:
    space, trend = propagator.equation.space, posterior.trend
    accuracy = propagator.rtol(posterior.problem.options.acceptable / 10)
    mean = propagator.equation.domain.vector(posterior.mean, "u")[None]
    means = propagator.states(mean, times, accuracy, known=True)
    effects = propagator.states(posterior.space.embedding.extend(trend.effects.u), times, accuracy)
    variances = None if rtol is None else _state_variances(posterior, propagator, times, rtol, seed)

    def frame(
        name: str, time: float, mean: Array, std: tuple[Estimate[Array], Array] | None
    ) -> Frame:
        if std is None:
            return Frame(time, space.function(mean, name), None)
        sd = np.sqrt(std[0].value + (std[1] ** 2).sum(axis=0))
        error = std[0].error / (2 * sd + 1e-300)
        fields = space.function(sd, f"{name}_std"), space.function(error, f"{name}_std_error")
        return Frame(time, space.function(mean, name), Estimate(*fields, std[0].exact))

    for time, (state,) in zip(tracked(times.tolist(), "frames"), means, strict=True):
        std = None if variances is None else (next(variances), next(effects))
        found = frame("state", time, state, std)
        if len(covariates):
            now = [
                at_time(each, time) if "t" in parameters_of(each) else each for each in covariates
            ]
            terms = np.array([space.vector(each, "a covariate") for each in now])
            std = std and (std[0], std[1] + trend.root @ terms)
            found = replace(
                found, prediction=frame("prediction", time, state + trend.mean @ terms, std)
            )
        yield found


def _state_variances(
    posterior: Posterior, propagator: Propagator, times: Array, rtol: float, seed: int
) -> Iterator[Estimate[Array]]:
    """Those at the nodes at each time, for known coefficients of the trend."""
    space, domain, options = propagator.equation.space, posterior.space, posterior.problem.options
    room, draws = options.budget(space.comm).dense_vectors / 8, draws_for(rtol)
    at_once = int(
        np.clip(room / max(_VECTORS_PER_STATE * space.size, 8 * domain.size), 1, _MOST_AT_ONCE)
    )
    is_exact = domain.size <= draws
    covariance = Covariance(posterior.equations, posterior.n, options.for_solves(draws))
    accuracy = propagator.rtol(options.acceptable if is_exact else rtol / 30)

    def rows() -> Iterator[Array]:
        """Vectors u whose outer products add up to the posterior covariance."""
        if is_exact:
            root = _covariance_root(covariance)
            yield from np.array_split(root, math.ceil(len(root) / at_once))
            return
        for first in range(0, draws, at_once):
            yield covariance.fluctuations(
                seed, range(first, min(first + at_once, draws))
            ).u / math.sqrt(draws)

    for some in np.array_split(times, math.ceil(len(times) * space.size / room) or 1):
        squares = np.zeros((len(some), len(space.root_volumes)))
        for block in rows():
            states = propagator.states(domain.embedding.extend(block), some, accuracy)
            for total, each in zip(squares, states, strict=True):
                total += (each**2).sum(axis=0)
        for total in squares:
            yield Estimate(total, total * (0.0 if is_exact else (2 / draws) ** 0.5), is_exact)


def _covariance_root(covariance: Covariance) -> Array:
    """The eigenvectors of the covariance of a u with few entries, times their sd."""
    space = covariance.equations.space
    basis = orthonormal_basis(space, range(space.size))
    duals = space.apply_mass(basis)
    images = np.vstack(
        [
            covariance.respond(duals[b.start : b.stop]).u
            for b in batches(space, 0, space.size, "columns")
        ]
    )
    squares, axes = space.comm.bcast(np.linalg.eigh(space.comm.allreduce(duals @ images.T)))
    return (axes * np.sqrt(np.maximum(squares, 0))).T @ basis


@dataclass(frozen=True)
class TimeError:
    """The errors of the readings that are due to time, each over the sd of its noise, as an rms.

    Attributes:
        solution: From solving the equation in time. The `tolerance` of a `Transient` lowers it.
        knots: From taking a u that varies in time to be linear between the knots of its prior.
            More `times` in the prior lower it. It is the size of what the prior leaves out, so it
            does little harm below about 0.5.
    """

    solution: float
    knots: float


def time_error(posterior: Posterior, *, seed: int = 0) -> TimeError:
    """Measure the errors in time that a posterior rests on, for about four forward solutions.

    The readings of the mean and of a few samples are compared with those of a solution forward in
    time that is far more accurate. Collective.
    """
    problem, given = posterior.problem, posterior.conditioning
    if given is None or (term := problem.equations.readings) is None:
        raise InputError("the error in time is that of readings, and this posterior has none")
    views, space, prior = problem.views, posterior.space, problem.equations.prior
    readings = views.readings([each for each in given.data if isinstance(each, Data)])
    pulled = views.joined(readings, problem.options, through_state=False).observation
    samples = posterior.sample(_DRAWS, seed)
    vectors = np.vstack([posterior.trend.means.u, samples.vectors])
    seen = (factored(problem.equations, problem.options) or pulled).apply(vectors)
    seen += problem.fields.known_readings(pulled)
    base = space.whole.vector(problem.fields.field(0 * vectors[0], "u"), "u")
    signal = (
        1 + space.comm.allreduce(posterior.n * (seen**2 @ term.weights).max() / len(term)) ** 0.5
    )
    sums, slices = np.zeros(3), slices_of([each.observation for each in readings])
    for (model, observation), own in zip(readings, slices, strict=True):
        precisions, missed = posterior.n * term.weights[own], None
        if isinstance(model, Evolving) and isinstance(observation, TimeObservation):
            finer = model.propagator.finer(float(np.clip(_FINE / signal, 1e-11, _FINE_AT_LEAST)))
            exact = finer.readings(observation, problem.options).marched(
                base + space.embedding.extend(vectors), finer.rtol(0.0), known=True
            )
            sums[0] += ((seen[:, own] - exact) ** 2).mean(axis=0) @ precisions
            if isinstance(prior, SpaceTimeMatern):
                missed = _missed_in_state(prior, model.propagator, observation, seed)
        elif isinstance(prior, SpaceTimeMatern) and isinstance(observation, HistoryReadings):
            missed = _missed_in_u(prior, observation.original, seed)
        else:
            continue
        sums[1] += 0 if missed is None else posterior.tau**2 * missed @ precisions
        sums[2] += len(precisions)
    solution, knots, count = space.comm.allreduce(sums)
    return TimeError(math.sqrt(solution / max(count, 1)), math.sqrt(knots / max(count, 1)))


def _missed_in_u(prior: SpaceTimeMatern, observation: TimeObservation, seed: int) -> Array:
    """The variance of this rank's readings of u that lies between the knots of the prior."""
    sites = observation.sites
    variances = sites.gathered((sites.apply(_draws(prior, 10 * _DRAWS, seed)) ** 2).mean(axis=0))
    missed = variances[observation.site_of] * prior.missed_variance(observation.times)
    return missed[observation.owned]


def _missed_in_state(
    prior: SpaceTimeMatern, propagator: Propagator, observation: TimeObservation, seed: int
) -> Array:
    """`_missed_in_u` for readings of a state, from draws that vanish at the knots."""
    middles, equation = (prior.times[1:] + prior.times[:-1]) / 2, copy.copy(propagator.equation)
    equation.domain = equation.history = SpaceTime(
        equation.fields, np.union1d(prior.times, middles)
    )
    u = np.zeros((_DRAWS, 2 * len(middles) + 1, len(equation.fields.root_volumes)))
    u[:, 1::2] = _draws(prior, _DRAWS * len(middles), seed).reshape(u[:, 1::2].shape)
    u[:, 1::2] *= np.sqrt(prior.missed_variance(middles))[:, None]
    finer = propagator.on(equation).readings(observation, SolverOptions())
    return (finer.marched(equation.history.flat(u), 1e-2) ** 2).mean(axis=0)


def _draws(prior: SpaceTimeMatern, count: int, seed: int) -> Array:
    """Independent draws of the field at one time, on its whole space."""
    fields, root = (
        prior.in_space.space,
        prior.in_space.covariance_root(SolverOptions(1e-3, solves=count)),
    )
    return fields.embedding.extend(root(fields.white_noise(seed, Stream.PROBE, range(count))))
