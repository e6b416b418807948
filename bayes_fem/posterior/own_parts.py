"""Checks of a prior, forward model or observation that a user has written. All are collective.

A wrong adjoint or derivative, or a part that has changed unseen, would spoil results silently.
"""

import math
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from bayes_fem.errors import BayesFemError, InputError
from bayes_fem.linalg.matrix import Array, Map, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.batches import paired
from bayes_fem.model.forward import ForwardModel, copied_state, linear_part
from bayes_fem.model.prior import GaussianMeasure
from bayes_fem.model.spaces import Stream
from bayes_fem.model.types import Field
from bayes_fem.solvers.equations import NormalEquations

# Finite differences take steps of these shares of a draw from the prior, until one of them agrees.
_STEPS = 1e-5, 1e-3, 1e-7, 1e-1
_DIFFERENCE_RTOL = 1e-3
# Two solves by different methods may differ by this much.
_SOLVES_DIFFER = 1e-6


@dataclass(frozen=True, eq=False)
class Probe:
    """One fixed draw from the prior, its state and its noiseless data, as blocks of one row."""

    noise: Array
    u: Array
    state: Array
    data: Array

    @classmethod
    def of(cls, equations: NormalEquations, options: SolverOptions) -> "Probe":
        """What the parts of these equations give now."""
        tight, noise = options.tighter(1e-4), equations.space.white_noise(0, Stream.PROBE, [0])
        u = equations.prior.covariance_root(tight)(noise)
        state = equations.forward_map(tight).apply(u)
        return cls(noise, u, state, equations.misfit.apply(state))

    def checksum(self, equations: NormalEquations) -> tuple[float, ...]:
        """Numbers, the same on all ranks, that change if one of the parts does."""
        sums = [x.ravel() @ np.cos(np.arange(x.size)) for x in (self.u, self.state, self.data)]
        return tuple(equations.space.comm.allreduce(np.array(sums)))

    def require_unchanged(self, equations: NormalEquations, options: SolverOptions) -> None:
        """Refuse to go on if the parts no longer give what they gave for this probe."""
        now, comm = Probe.of(equations, options), equations.space.comm
        rtol = max(options.acceptable, _SOLVES_DIFFER)
        for name, before, after in (
            ("prior", self.u, now.u),
            ("forward model", self.state, now.state),
            ("observation", self.data, now.data),
        ):
            if not global_norm(comm, after - before) <= rtol * global_norm(comm, before):
                raise InputError(
                    f"the {name} has changed since this posterior was made: condition again"
                )

    def require_linear_maps(self, equations: NormalEquations, options: SolverOptions) -> None:
        """Refuse a part whose maps are not linear on blocks, or share memory between calls."""
        misfit, tight = equations.misfit, options.tighter(1e-4)
        forward, comm = equations.forward_map(tight), equations.space.comm
        if not math.isfinite(global_norm(comm, self.data)):
            raise InputError(
                "the prior, the forward model or the observation gives NaN or infinity"
            )
        for name, apply, row in (
            ("the prior's covariance_root", equations.prior.covariance_root(tight), self.noise),
            ("the forward model's apply", forward.apply, self.u),
            ("the forward model's apply_adjoint", forward.apply_adjoint, self.state),
            ("the observation's apply", misfit.apply, self.state),
            ("the observation's apply_adjoint", misfit.apply_adjoint, self.data),
        ):
            if not _is_linear_on_blocks(apply, row, 10 * options.acceptable, comm):
                raise InputError(
                    f"{name} must be linear in each vector of a block, leave its argument as it "
                    "is, and return a new array each time"
                )

    def require_adjoints(self, equations: NormalEquations, options: SolverOptions) -> None:
        """Refuse a part for which ⟨Ax, y⟩ is not ⟨x, A*y⟩."""
        space, misfit, tight = equations.space, equations.misfit, options.tighter(1e-4)
        on_state = misfit.apply_adjoint(weighted := misfit.weighting(tight)(self.data))
        on_u = equations.forward_map(tight).apply_adjoint(on_state)
        on_noise = space.apply_mass(equations.prior.covariance_root_of_duals(tight)(on_u))
        pairs = (
            (weighted, self.data),
            (on_state, self.state),
            (on_u, self.u),
            (on_noise, self.noise),
        )
        square, *products = (float(paired(space, *pair)[0]) for pair in pairs)
        names = "the observation", "the forward model", "the prior's covariance_root"
        for name, product in zip(names, products, strict=True):
            _require_adjoint(name, square, product, options)


def _is_linear_on_blocks(apply: Map, row: Array, rtol: float, comm: MPI.Intracomm) -> bool:
    block = np.vstack([row, -2 * row])
    first = apply(given := block.copy())
    kept, second = first.copy(), apply(block[::-1].copy())
    is_sound = np.array_equal(given, block) and np.array_equal(first, kept) and len(first) == 2
    if not comm.allreduce(is_sound, op=MPI.LAND):
        return False
    errors = np.array([first[1] + 2 * first[0], *(second[::-1] - first)])
    return global_norm(comm, errors) <= rtol * global_norm(comm, first)


def require_sound_view(
    model: ForwardModel, prior: GaussianMeasure, at: Field | None, options: SolverOptions
) -> None:
    """Refuse a model that is not linear, or a user's that disagrees with its adjoint or `state`."""
    if not model.is_linear:
        raise InputError(
            "the model that `of` names must be linear for a posterior that is Gaussian: apply it "
            "to samples of u instead"
        )
    if model.is_verified or not model.has_state:
        return
    space, tight = prior.space, options.tighter(1e-4)
    forward = linear_part(model, space, tight)
    u = prior.covariance_root(tight)(space.white_noise(0, Stream.PROBE, [0]))
    state = np.array(forward.apply(u))
    square, product = (
        float(paired(space, *pair)[0])
        for pair in ((state, state), (forward.apply_adjoint(state.copy()), u))
    )
    _require_adjoint("the forward model", square, product, options)
    require_derivative(
        model, prior, 1.0, space.interpolate(0.0 if at is None else at, "u"), options
    )


def _require_adjoint(name: str, square: float, product: float, options: SolverOptions) -> None:
    if not abs(product - square) <= 10 * options.acceptable * square:
        raise InputError(
            f"{name} does not agree with its adjoint: ⟨Ax, y⟩ = {square:.8g} but "
            f"⟨x, A*y⟩ = {product:.8g}"
        )


def require_derivative(
    model: ForwardModel, prior: GaussianMeasure, tau: float, at: Field, options: SolverOptions
) -> None:
    """Refuse a model whose `linearise` at a field disagrees with differences of its `state`."""
    space, states, tight = prior.space, model.range, options.tighter(1e-4)
    direction = tau * prior.covariance_root(tight)(space.white_noise(0, Stream.PROBE, [0]))[0]
    point = None if model.is_linear else at
    slope = states.function(linear_part(model, space, tight, point).apply(direction), "slope")
    start, towards, errors = (
        copied_state(model, at, tight),
        space.function(direction, "u"),
        [math.inf],
    )
    for step in (1.0,) if model.is_linear else _STEPS:
        try:
            end = model.state(space.combined([(1.0, at), (step, towards)], "u"), tight)
            error = states.norm(states.combined([(1 / step, end), (-1 / step, start), (-1, slope)]))
        except BayesFemError:
            # The model may have no solution so far away.
            continue
        allowed = _DIFFERENCE_RTOL * states.norm(slope)
        if model.is_linear:
            allowed = 10 * (
                options.acceptable * states.norm(slope) + tight.rtol * states.norm(start)
            )
        if error <= allowed:
            return
        errors.append(error / (states.norm(slope) or 1e-300))
    if not states.norm(slope):
        raise InputError(
            "the forward model's `linearise` is zero although its `state` changes: if the model is "
            "flat at the prior mean, where the search starts, give the prior another mean"
        )
    cause = "it is not linear, or " if model.is_linear else ""
    raise InputError(
        f"the forward model's `linearise` differs from differences of its `state` by a share "
        f"{min(errors):.2g}: {cause}the derivative is wrong"
    )
