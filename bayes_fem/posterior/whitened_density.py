"""The exact posterior as the sampler's target, in coordinates in which the prior is white noise.

A position holds a vector v, with u = mean + τ C0^(1/2) v. On rank 0 it ends with numbers b that
give the trend's coefficients, and that are standard normal under the Laplace approximation. Their
prior is flat, so the potential takes back the ‖b‖² / 2 that the sampler adds.
"""

import math
from collections.abc import Iterable

import numpy as np

from bayes_fem.errors import BayesFemError
from bayes_fem.linalg import random
from bayes_fem.linalg.matrix import Array, Map
from bayes_fem.model.batches import batches, in_batches, paired
from bayes_fem.model.forward import ForwardModel, copied_state, linear_part
from bayes_fem.model.spaces import Stream
from bayes_fem.posterior.density import Density
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.tilt import Tilt
from bayes_fem.posterior.trend import Trend
from bayes_fem.sampling.reference import Reference, laplace_reference, most_rank
from bayes_fem.sampling.target import Point, Purpose

_MANY_SOLVES = 1000


class WhitenedDensity:
    """A `Target`. Creating it is collective.

    Its records hold u, the state if that is another field, the coefficients, the misfit and the
    logarithm of the weight. The fields are vectors of their whole spaces.

    Args:
        problem, trend: Those of the Laplace approximation, or of a Gaussian posterior.

    Attributes:
        mode: Its position.
        columns: The places of "u", the "state", the "coefficients" and the "misfit" in a record.
    """

    def __init__(
        self, density: Density, problem: LinearProblem, trend: Trend, tilt: Tilt | None
    ) -> None:
        self.density, self._problem, self._trend = density, problem, trend
        self._space, prior, tau = density.space, density.prior, density.tau
        self.comm, self.size = self._space.comm, self._space.size + density.trend_size
        self.solves, self._entries = 0, len(self._space.root_volumes)
        self._own_trend = density.trend_size if self.comm.rank == 0 else 0
        many = density.options.for_solves(_MANY_SOLVES)
        root, adjoint = prior.covariance_root(many), prior.covariance_root_of_duals(many)
        self._root, self._adjoint = lambda v: tau * root(v), lambda duals: tau * adjoint(duals)
        self.mode = np.append(density.whitening(trend.means.u[0]), np.zeros(self._own_trend))
        self._tilt = tilt
        self.usual_sizes: Array | None = None
        model = density.views.model
        self._state_space = model.range.whole if model.has_state and not model.is_identity else None
        widths = {"u": self._space.embedding.owned}
        self._linear_states: Map | None = None
        if self._state_space is not None:
            widths["state"] = self._state_space.embedding.owned
            self._linear_states = linear_states(model, density) if model.is_linear else None
        widths |= {"coefficients": density.trend_size, "misfit": 1}
        ends = zip(widths.items(), np.cumsum([*widths.values()]), strict=True)
        self.columns = {name: range(end - width, end) for (name, width), end in ends}

    def apply_mass(self, vectors: Array) -> Array:
        if not self.density.trend_size:
            return self._space.apply_mass(vectors)
        v, b = np.split(vectors, [self._entries], axis=-1)
        return np.concatenate([self._space.apply_mass(v), b], axis=-1)

    def white_noise(self, seed: int, purpose: Purpose, draws: Iterable[int]) -> Array:
        seed, draws = purpose.seed(seed), list(draws)
        v = self._space.white_noise(seed, Stream.DRAW, draws)
        if not self._own_trend:
            return v
        keys = random.keys_of(np.arange(self._own_trend))
        return np.hstack([v, random.normals(keys, seed, Stream.SAMPLE_TREND, draws)])

    def at(self, position: Array) -> Point | None:
        (vector, b), trend = self._unknowns(position), self._trend
        self.solves += 1
        if (point := self.density.trial(vector, trend.mean + b @ trend.root)) is None:
            return None
        self.solves += 1
        with np.errstate(all="ignore"):
            try:
                on_u, on_trend = point.misfit_gradient
            except BayesFemError:
                return None
            tilt, on_b = 0.0, trend.root @ on_trend - b
            if self._tilt is not None and self.usual_sizes is not None:
                tilt, slope = self._tilt.logarithm(vector, self.usual_sizes)
                on_u = on_u - slope
            if not math.isfinite(self.comm.allreduce(on_u @ on_u + on_b @ on_b)):
                return None
        gradient = np.append(self._adjoint(on_u), on_b[: self._own_trend])
        return Point(position, point.misfit - tilt - float(b @ b) / 2, gradient, (point, -tilt))

    def sizes(self, position: Array) -> Array | None:
        return None if self._tilt is None else self._tilt.sizes(self._unknowns(position)[0])

    def record(self, point: Point) -> Array:
        solved, log_weight = point.solved
        parts = [self._space.whole.vector(solved.field, "u")]
        if self._linear_states is not None:
            # The misfit of a linear model needs only its readings.
            self.solves += 1
            parts.append(self._linear_states(solved.vector))
        elif self._state_space is not None:
            state = solved.views.model.state(solved.field, self.density.options)
            parts.append(self._state_space.vector(state, "the state"))
        return np.concatenate([*parts, solved.coefficients, [solved.misfit, log_weight]])

    def _unknowns(self, positions: Array) -> tuple[Array, Array]:
        """For a block of positions, the vectors of u, and on every rank the numbers b."""
        v, b = positions[..., : self._entries], positions[..., self._entries :]
        return self._root(v), self.comm.bcast(b) if self.density.trend_size else b

    def laplace(self, memory: float) -> Reference:
        """The Gaussian that has the Gauss–Newton Hessian at the mode.

        Args:
            memory: The bytes that a block of vectors may take on all ranks together.
        """
        equations, space, root_n = self._problem.equations, self._space, self._problem.n**0.5
        misfit, count = equations.misfit, self.density.trend_size
        options = self.density.options.for_solves(min(misfit.noise_space.size, _MANY_SOLVES))
        forward, weigh = equations.forward_map(options), misfit.weighting(options)
        colour, slopes = misfit.colouring(options), self._trend.root @ self._problem.data.covariates

        def adjoint(data: Array) -> Array:
            self.solves += len(data)
            return self._adjoint(forward.apply_adjoint(misfit.apply_adjoint(weigh(data))))

        def probes(draws: range) -> Array:
            noise = misfit.noise_space.white_noise(Purpose.PROBE.seed(0), Stream.PROBE, draws)
            v = root_n * in_batches(misfit.space, adjoint, colour(noise))
            return np.pad(v, [(0, 0), (0, self._own_trend)])

        def curvature(basis: Array) -> Array:
            self.solves += len(basis)
            data, along_trend = [], []
            for batch in batches(
                max(space, misfit.space, key=lambda x: x.size), 0, len(basis), "modes"
            ):
                u, b = self._unknowns(basis[batch])
                data.append(root_n * (misfit.apply(forward.apply(u)) + b @ slopes))
                along_trend.append(b)
            rows, b = np.vstack(data), np.vstack(along_trend)
            return self.comm.allreduce(weigh(rows) @ rows.T) - b @ b.T

        known = np.eye(count, self._entries + self._own_trend, self._entries)
        # The readings of a field are many, and `curvature` holds them for each direction.
        most = count + most_rank(max(self.size, misfit.noise_space.size), memory)
        return laplace_reference(self, self.mode, known, probes, curvature, most)

    def fingerprint(self) -> Array:
        """Numbers that tell one problem from another, and one split of its mesh from another."""
        noise = self.white_noise(0, Purpose.PROBE, [0])[0]
        order = np.cos(np.arange(len(noise)) + self.comm.rank)
        found = [self.size, self.comm.size, float(paired(self._space, order, noise))]
        # A trend can take up a change of the data, and leave hardly a trace of it below.
        found += [self.comm.allreduce(np.abs(x.owned_values).sum()) for x in self.density.data]
        if (tilted := self.sizes(self.mode)) is not None:
            found.append(self.comm.allreduce(tilted.sum()))
        for share in (0.0, 1e-3, 0.3):
            if (point := self.at(self.mode + share * noise)) is not None:
                sizes = np.abs(self.record(point)[:-2]).sum()
                found += [point.potential, self.comm.allreduce(sizes)]
        return np.array(found, float)


def linear_states(model: ForwardModel, density: Density) -> Map:
    """From u less the prior mean to a linear model's whole state, as vectors. Collective."""
    options = density.options.for_solves(_MANY_SOLVES)
    base = copied_state(model, density.fields.base, options)
    known = 0.0 if base is None else model.range.whole.vector(base, "the state")
    forward = linear_part(model, density.space, options)
    return lambda vectors: known + model.range.embedding.extend(forward.apply(vectors))
