"""The solver for point sensors with any powers, however precise the sensors are.

The solution is what it would be without readings, plus the response C0 Fᵀ Gᵀ a / λ to a *force* a
at each sensor. The forces solve Γ a = y, where Γ = G F C0 Fᵀ Gᵀ / λ + W⁻¹ is the covariance of the
readings. A Krylov method finds about two digits of them at a time, from rough products with Γ. Only
the response to each such step is accurate, and it needs fewer digits the smaller it is.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.krylov import MOST_ITERATIONS
from bayes_fem.linalg.matrix import Array, global_norm
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.linalg.recycling import RecyclingSolver
from bayes_fem.model.operators import Operator
from bayes_fem.solvers import costs
from bayes_fem.solvers.equations import NormalEquations, RightHandSide, Solution
from bayes_fem.solvers.handover import HandingOver
from bayes_fem.solvers.low_rank import LowRankSolver
from bayes_fem.solvers.sensor_covariance import SensorWhitening
from bayes_fem.solvers.solver import Task

# The rough products have this accuracy, and a step is to leave this share of the residual.
_ROUGH, _GAIN = 5e-2, 2e-2
# The estimated error, and that of each response, stay this many times below the tolerance.
_MARGIN = 3
_MOST_STEPS, _MOST_RESTARTS = 40, 3
# A decomposition that costs less than this is worth having for the results that follow the mean.
_CHEAP_DECOMPOSITION = 5.0
_BYTES_PER_SENSOR = 6000
_TOO_PRECISE = (
    "the posterior solve has stalled, as the sensors are too precise next to the prior or to the "
    "contrast of the coefficients: use a larger noise level, a larger rtol or another solver"
)


class _Responses:
    """The map from sources to u and its state, to a given accuracy. Using it is collective.

    Args:
        options: With that accuracy, and the number of products.
        leaks: The solves of the prior and of the forward model are more accurate by these factors.
            Their errors in long waves would otherwise drown the short waves that sensors resolve.
    """

    def __init__(
        self, equations: NormalEquations, options: SolverOptions, leaks: tuple[float, float]
    ) -> None:
        C0, self._lam = equations.prior.operator, equations.lam
        assert C0 is not None
        of_prior, of_forward = (replace(options, inner_share=min(each, 1)) for each in leaks)
        # The terms of a fractional power are all positive, so their errors are not amplified.
        of_poles = replace(options, inner_share=0.5, solves=options.solves / 8)
        self._stages = [
            stage.action(of_poles if stage.order > -1 else of_prior, of_duals=index == 0)
            for index, stage in enumerate(_stages(C0))
        ]
        self._forward = equations.forward_map(of_forward)

    def __call__(self, on_state: Array, on_u: Array | float = 0.0) -> Array:
        """u, for dual vectors on the state and on u."""
        u = (self._forward.apply_adjoint(on_state) + on_u) / self._lam
        for stage in self._stages:
            u = stage(u)
        return u

    def state(self, u: Array) -> Array:
        """F u."""
        return self._forward.apply(u)


def _stages(C0: Operator) -> list[Operator]:
    """Operators whose product is C0, with the fractional part of its power in a middle one."""
    whole, fraction = divmod(-C0.order, 1)
    if C0.variable is not None or C0.constant or not whole or not 1e-3 < fraction < 1 - 1e-3:
        return [C0]
    first = Operator(C0.laplacian, -math.ceil(whole / 2), scale=C0.scale)
    last = [Operator(C0.laplacian, -(whole // 2))] if whole > 1 else []
    return [first, Operator(C0.laplacian, -fraction), *last]


@dataclass
class _Iterate:
    """One solution in the making.

    Attributes:
        drift: About the error in u that inexact responses have left, and that no step can see.
        is_afresh: Whether it began with forces that were already about right.
    """

    u: Array
    state: Array
    forces: Array
    drift: float = 0.0
    is_afresh: bool = False


class SensorSpaceSolver(HandingOver):
    """Iterative refinement of the forces, around a preconditioned Krylov method.

    Its preconditioner knows nothing of jumps in the coefficients. So once it has iterated for as
    long as the plan's `runner_up` would have taken, it hands over to that.
    """

    name, is_impatient = "sensor-space", True

    @classmethod
    def obstacle(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> str | None:
        if lacking := SensorWhitening.obstacle(equations.structure):
            return lacking
        if options.petsc:
            return "it takes no PETSc options"
        room = options.budget(equations.space.comm).necessary_factors
        if _BYTES_PER_SENSOR * equations.misfit.noise_space.size > room:
            return "its preconditioner is past the memory budget"
        if options.solver is not None:
            return None
        is_sparse = equations.structure is not None and equations.structure.sparse_factors
        if is_sparse and not equations.forward.is_identity and not costs.pins_the_mesh(equations):
            return "a coarse level resolves the sensors"
        if not LowRankSolver.obstacle(equations, options, task):
            # No right-hand side stands for the variances, which need every mode of the data.
            is_cheap = LowRankSolver.cost(equations, options, task) < _CHEAP_DECOMPOSITION
            if is_cheap or not options.solves or equations.decompositions.holds(equations.misfit):
                return "the sensors are few enough to be decomposed"
        return None

    @classmethod
    def cost(cls, equations: NormalEquations, options: SolverOptions, task: Task) -> float:
        if costs.is_past_double_precision(equations):
            return math.inf
        plain, whole = costs.elliptic_seconds(equations), costs.whitened_seconds(equations)
        rough = (
            _usual_iterations(equations)
            * plain
            * (2 if whole > plain or equations.space.dimension < 3 else 1)
        )
        digits = max(-math.log10(options.rtol), 3) / 6
        setting_up = 0.3 + 2e-5 * equations.misfit.noise_space.size
        return setting_up + options.solves * digits * (rough + whole)

    def __init__(self, equations: NormalEquations, options: SolverOptions) -> None:
        super().__init__(equations, options)
        structure, readings = equations.structure, equations.readings
        assert structure is not None and readings is not None
        self._readings, self._whitening = readings, SensorWhitening(structure)
        self._comm, self._leak = equations.space.comm, self._whitening.resolution
        self._accurate: dict[int, _Responses] = {}
        self._restarts = self._columns = self._products = 0
        self._krylov = self._new_krylov()

    def attempt(self, rhs: RightHandSide) -> Solution:
        readings, equations, columns = self._readings, self.equations, rhs.columns

        def given(block: Array | None, length: int) -> Array:
            return np.zeros((columns, length)) if block is None else block

        length, draws = len(equations.space.root_volumes), None
        if rhs.prior is not None:
            draws = equations.prior.covariance_root(self.options.tighter(0.1))(rhs.prior)
        parts = (
            given(rhs.noisy_data(readings, self.options), len(readings.weights)),
            given(rhs.on_state, len(readings.space.root_volumes)),
            given(rhs.on_u, length),
            given(draws, length),
        )
        found, iterations = [], 0
        for column in zip(*parts, strict=True):
            before, self._columns = self._products, self._columns + 1
            found.append(self._refined(*column))
            iterations = max(iterations, self._products - before)
        u, state = np.array([each.u for each in found]), np.array([each.state for each in found])
        penalty = None
        if rhs.is_data_alone:
            forces = np.array([each.forces for each in found])
            products = self._comm.allreduce(readings.apply_adjoint(forces) @ state.T)
            penalty = (products + products.T) / (2 * equations.lam)
        return Solution(u, state, iterations, penalty=penalty)

    def _refined(self, data: Array, on_state: Array, on_u: Array, draw: Array) -> _Iterate:
        """The solution for one right-hand side, whose prior part gives this draw of the prior."""
        readings, share = self._readings, self.options.rtol / _MARGIN

        def afresh(forces: Array, rtol: float) -> _Iterate:
            responses = self._responses(rtol)
            u = responses(on_state + readings.apply_adjoint(forces), on_u)
            return _Iterate(u + draw, responses.state(u + draw), forces, rtol * self._norm(u))

        def residual_of(found: _Iterate) -> Array:
            errors = data - readings.apply(found.state) - found.forces / readings.weights
            return self._whitening(errors)

        def finished(found: _Iterate, expected: float) -> _Iterate:
            residual, error = residual_of(found), expected
            for _ in range(_MOST_STEPS):
                if not (old := global_norm(self._comm, residual)):
                    return found
                step = self._krylov_step(residual, float(np.clip(share / error / 2, _GAIN, 0.3)))
                size = self._add(found, self._whitening.transposed(step), expected)
                new = global_norm(self._comm, residual := residual_of(found))
                # The next step is smaller by the gain, unless it is amplified more than this one.
                expected = size * max(new / old, _GAIN / 3) + 1e-300
                surprise = self._krylov.amplification * old / global_norm(self._comm, step)
                error, has_stalled = expected * max(surprise, 1), new > old / 2
                if error <= (self.options.acceptable / _MARGIN if has_stalled else share):
                    return found
                if has_stalled:
                    self._restart()
            raise ConvergenceError(_TOO_PRECISE)

        found, rtol = _Iterate(0 * draw, 0 * on_state, 0 * data), share
        if self._comm.allreduce(sum(int(each.any()) for each in (on_state, on_u, draw))):
            found = afresh(found.forces, rtol)
        found = finished(found, 1.0)
        # Beside a precise sensor the responses cancel and leave their errors, so they are made
        # again from the sum of their sources.
        while found.drift > (allowed := self.options.rtol * self._norm(found.u)) and rtol > 1e-12:
            if found.is_afresh:
                rtol *= allowed / found.drift / _MARGIN
            found = finished(replace(afresh(found.forces, rtol), is_afresh=True), 10 * share)
        return found

    def _add(self, found: _Iterate, forces: Array, expected: float) -> float:
        """Add forces and their response, and return its size next to that of the new u."""
        sources, share = self._readings.apply_adjoint(forces), self.options.rtol / _MARGIN
        while True:
            responses = self._responses(rtol := min(share / expected, _ROUGH))
            change = self._norm(u := responses(sources))
            size = change / (self._norm(found.u + u) or math.inf)
            if rtol * min(size, 1) <= 2 * share:
                break
            expected = min(size, 1)
        found.u += u
        found.state += responses.state(u)
        found.forces += forces
        found.drift = max(found.drift, rtol * change)
        return size

    def _krylov_step(self, residual: Array, gain: float) -> Array:
        """The whitened forces that leave about this share of a whitened residual."""
        most = float(MOST_ITERATIONS * self._columns)
        if self.runner_up is not None:
            usual = _usual_iterations(self.equations) * max(self.options.solves, self._columns)
            most = min(most, usual * max(self.runner_up[1], 3))
        before = self._krylov.products
        step = self._krylov.solve(residual, gain, before + most - self._products)
        self._products += self._krylov.products - before
        if step is None:
            raise ConvergenceError(
                f"the posterior solve did not converge in {self._products} iterations"
            )
        return step

    def _restart(self) -> None:
        """Go on with more accurate products, as the rough ones have misled the Krylov method."""
        if self._restarts == _MOST_RESTARTS:
            raise ConvergenceError(_TOO_PRECISE)
        self._restarts, self._leak, self._accurate = self._restarts + 1, self._leak / 100, {}
        self._krylov = self._new_krylov()

    def _new_krylov(self) -> RecyclingSolver:
        readings, whitening, leak = self._readings, self._whitening, self._leak
        options = self._asking(_ROUGH / 10**self._restarts)
        # A rough solve takes so few cycles that factors seldom pay, however many there are.
        solves = min(5 * self.options.solves, 20)
        rough = _Responses(self.equations, options.for_solves(solves), (leak**0.5 / 4, 2 * leak))

        def product(whitened: Array) -> Array:
            forces = whitening.transposed(whitened)
            state = rough.state(rough(readings.apply_adjoint(forces)))
            return whitening(readings.apply(state) + forces / readings.weights)

        room = np.clip(self.options.budget(self._comm).dense_vectors / 32 / len(readings), 40, 1000)
        length = len(whitening(np.zeros(len(readings.weights))))
        return RecyclingSolver(product, length, int(room), self._comm)

    def _responses(self, rtol: float) -> _Responses:
        """Those for a tolerance that is rounded down to half a decade. They are kept."""
        # A response is a chain of up to three approximations, whose errors add up.
        halves = math.ceil(-2 * math.log10(max(rtol / 2, 1e-12)))
        if halves not in self._accurate:
            leaks = min(3 * self._leak**0.5, 0.1), self._leak / 10
            options = self._asking(10 ** (-halves / 2)).for_solves(1)
            self._accurate[halves] = _Responses(self.equations, options, leaks)
        return self._accurate[halves]

    def _asking(self, rtol: float) -> SolverOptions:
        # Where rounding keeps a solve from this tolerance, that of the posterior will do.
        return replace(self.options.with_rtol(rtol), needed=self.options.acceptable)

    def _norm(self, u: Array) -> float:
        return global_norm(self._comm, u * self.equations.space.root_volumes)


def _usual_iterations(equations: NormalEquations) -> int:
    """The preconditioner is far closer to a stationary field than to the solution of a PDE."""
    return 12 if equations.forward.is_identity else 50
