"""A problem's parts as they are at one moment, and the linear problems that data make of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bayes_fem.errors import ConvergenceError, InputError, positive
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.composite_observations import WhitenedField
from bayes_fem.model.data import Data, FieldData, ObservedField
from bayes_fem.model.differential import DifferentialOperator
from bayes_fem.model.forward import ForwardModel, InverseOperator, copied_state
from bayes_fem.model.matrices import MatrixModel, Observations
from bayes_fem.model.misfit_terms import WeightedData
from bayes_fem.model.operators import Operator
from bayes_fem.model.prior import GaussianMeasure, OperatorPrior
from bayes_fem.model.types import Field, GivenField
from bayes_fem.model.views import Views, checked_operator
from bayes_fem.posterior.density import Density
from bayes_fem.posterior.gauss_newton import GaussNewton, Mode, Start
from bayes_fem.posterior.linear_problem import LinearProblem
from bayes_fem.posterior.own_parts import Probe, require_derivative, require_sound_view
from bayes_fem.posterior.traces import USUAL_PROBES
from bayes_fem.solvers.decompositions import Decompositions
from bayes_fem.solvers.equations import NormalEquations

type GivenData = GivenField | Data | Sequence[GivenField | Data]
"""An observed field, `Sensors`, `Observations`, a region with values, or a list of these."""
type DataSet = Data | ObservedField


class Snapshot:
    """The checked parts of an `InverseProblem`, with what has been computed from them alone.

    The problem replaces its snapshot when an input changes. The arguments are the problem's, at
    their current values. Creating it and calling its methods is collective.

    Attributes:
        space, fields, forward_model: As for the problem.
        views: The fields that depend on u.
        prior: It no longer follows its inputs.
        A, noise: As given, or the identity in place of None if the prior has an operator.
        C1: The covariance of a field's noise; None if that is white.
    """

    def __init__(
        self,
        A: DifferentialOperator | None,
        forward: ForwardModel | None,
        prior: GaussianMeasure,
        noise: OperatorPrior | None,
    ) -> None:
        self.space, self.prior, self.fields = prior.space, prior.frozen(), prior.support()
        self.A: Any = A
        self.noise: Any = noise
        self.prior.require_finite_trace()
        if (C0 := self.prior.operator) is not None:
            # A multiple of the identity has no boundary conditions, so it takes the prior's.
            if forward is None:
                self.A = _on_laplacian_of(C0, A or C0**0)
            self.noise = OperatorPrior(_on_laplacian_of(C0, noise.covariance if noise else C0**0))
        self._is_users_model = forward is not None and not forward.is_verified
        if forward is None:
            A = self.A and checked_operator(self.A.frozen(), self.space)
            forward = InverseOperator(A, self.fields)
        elif forward.domain.whole != self.space.whole:
            raise InputError(
                "the domain of the forward model must be the space of the prior, "
                f"{self.space.whole}, not {forward.domain.whole}"
            )
        self.forward_model, self.views = forward, Views(forward, self.fields, C0)
        self._noise_covariance = C1 = self.noise and self.noise.covariance.frozen()
        self.C1: Operator | None = C1 if C1 and (C1**-1).factors() else None
        if self.C1 and self.C1.laplacian is not self._shared_laplacian:
            raise InputError(
                "coloured noise needs A, the prior and the noise to be built from one A0"
            )
        # One observation may serve for the state and for u, so each has its own cache.
        self._of_state, self._of_u = Decompositions(), Decompositions()
        self._states: dict[float, Affine] = {}

    def states(self, options: SolverOptions) -> Affine:
        """The possible states of a linear model: that of the prior mean, plus a vector."""
        # A user's own model may have changed unseen.
        if self._is_users_model or options.rtol not in self._states:
            self._states[options.rtol] = self._states_of(self.forward_model, options)
        return self._states[options.rtol]

    @property
    def _shared_laplacian(self) -> object:
        """The A0 that both A and the prior are built from, if there is one."""
        A, C0 = self.forward_model.operator, self.prior.operator
        is_shared = isinstance(A, Operator) and C0 is not None and A.laplacian is C0.laplacian
        return C0.laplacian if C0 is not None and is_shared else None

    def _states_of(self, model: ForwardModel, options: SolverOptions) -> Affine:
        return Affine(model.range, copied_state(model, self.fields.base, options.tighter(1e-4)))

    def data_sets(self, data: GivenData) -> list[DataSet]:
        """Copies of the data, which later changes to the user's arrays do not reach."""
        sets: list[DataSet] = [
            each.with_owned_values(each.owned_values).reading(self.views.frozen(each.of))
            if isinstance(each, Data)
            else ObservedField(self.forward_model.range.interpolate(each, "the observed field"))
            for each in (data if isinstance(data, list | tuple) else [data])
        ]
        self.require_field_for_noise(sets)
        return sets

    def require_field_for_noise(self, sets: Sequence[DataSet]) -> None:
        """Refuse coloured noise if none of the data are a field that it could apply to."""
        has_field = any(
            isinstance(each, ObservedField) or isinstance(each.observation, WhitenedField)
            for each in sets
        )
        if self.C1 is not None and sets and not has_field:
            raise InputError("coloured noise is for fields; sensors take a correlation matrix")

    def _as_readings(self, data: DataSet, options: SolverOptions) -> Data:
        if isinstance(data, Data):
            return data
        space = self.forward_model.range
        observation = space.quadrature() if self.C1 is None else None
        if observation is None:
            tight = options.tighter(1e-4).for_solves(USUAL_PROBES)
            observation = WhitenedField(space, self.C1, tight)
        return FieldData(observation).observing(data.field)

    def with_own_sd(self, sets: Sequence[DataSet], n: float, options: SolverOptions) -> list[Data]:
        """The same data as readings that no longer need the precision n."""
        readings = (self._as_readings(each, options) for each in sets)
        return [each.with_sd(n**-0.5) if each.needs_precision else each for each in readings]

    def linear_problem(
        self,
        sets: Sequence[DataSet],
        n: float,
        tau: float,
        options: SolverOptions,
        views: Views | None = None,
    ) -> LinearProblem:
        """The equations for Gaussian data, with linear models or with linearised `views`."""
        if not 1e-200 < (strength := n * positive(tau, "tau") * tau) < 1e200:
            raise InputError(f"n·tau² = {strength:g} is outside the limits 1e-200 to 1e200")
        views = views or self.views
        model, others = views.model, []
        is_unchanged = model is self.forward_model
        if len(sets) == 1 and isinstance(sets[0], ObservedField) and self._shared_laplacian:
            states = self.states(options)
            data = WeightedData.of_field(sets[0].field, states, self._noise_covariance)
        else:
            given = [self._as_readings(each, options) for each in sets]
            readings = views.readings(given)
            model, whole = views.joined(readings, options)
            others = [each.model for each in readings if each.model is not model]
            if model is not views.model:
                states = self.fields
            else:
                states = self.states(options) if is_unchanged else self._states_of(model, options)
            for other in others:
                require_sound_view(other, self.prior, self.fields.base, options)
            data = WeightedData.of_readings(given, states, n, whole)
        cache = self._of_state if model is views.model else self._of_u
        cache = cache if is_unchanged else Decompositions()
        equations = NormalEquations(model, self.prior, data.term, 1 / (n * tau**2), cache)
        probe, prior = None, self.prior
        is_built_in = prior.is_verified or bool(prior.operator or prior.covariance_function)
        verified = [each.is_verified for each in (model, *others)]
        verified += [x.observation.is_verified for x in sets if isinstance(x, Observations)]
        if not is_built_in or not all(verified):
            probe = Probe.of(equations, options)
            probe.require_linear_maps(equations, options)
            probe.require_adjoints(equations, options)
            cache = cache.for_checksum(probe.checksum(equations))
            equations = replace(equations, decompositions=cache)
        if model is self.forward_model:
            self._require_derivative(model, self.fields.base, tau, options)
        return LinearProblem(equations, data, n, self.fields, states, options, views, probe)

    def is_gaussian(self, sets: Sequence[DataSet]) -> bool:
        """Whether the posterior for these data is: all errors Gaussian, and all models linear."""
        readings = [each for each in sets if isinstance(each, Data)]
        return all(each.is_gaussian for each in sets) and self.views.are_linear(readings)

    def density(self, data: Sequence[Data], tau: float, options: SolverOptions) -> Density:
        """The negative log posterior, for data that each have their own sd or likelihood."""
        return Density(self.views, self.prior, positive(tau, "tau"), data, options)

    def mode(
        self,
        data: Sequence[Data],
        tau: float,
        options: SolverOptions,
        start: Start | None = None,
        tolerance: float | None = None,
    ) -> Mode:
        """The least point of the `density`, searched for from a `start` or from the prior mean.

        The `tolerance` is in posterior standard deviations. By default it is the root of rtol.
        """

        def linear_problem(views: Views, gaussian: Sequence[Data]) -> LinearProblem:
            return self.linear_problem(gaussian, 1.0, tau, options, views)

        density = self.density(data, tau, options)
        models = [self.forward_model]
        models += [
            x.model for x in density.groups if not x.model.is_linear and x.model != models[0]
        ]

        def require_derivatives(at: Field | None) -> None:
            for model in models:
                self._require_derivative(model, at, tau, options)

        if start is None:
            require_derivatives(self.fields.base)
        search = GaussNewton(density, linear_problem, tolerance or options.rtol**0.5)
        search.begin(start)
        # A derivative may be right at the start by chance. A wrong one is the likeliest cause if no
        # mode is found, and spoils the sd if one is.
        try:
            mode = search.mode()
        except ConvergenceError:
            require_derivatives(search.point.field)
            raise
        require_derivatives(mode.point.field)
        return mode

    def _require_derivative(
        self, model: ForwardModel, at: Field | None, tau: float, options: SolverOptions
    ) -> None:
        """Check a forward model that a user has written, at a field or at zero."""
        if not model.is_verified and model.has_state and not isinstance(model, MatrixModel):
            at = self.space.interpolate(0.0 if at is None else at, "u")
            require_derivative(model, self.prior, tau, at, options)


def _on_laplacian_of(C0: Operator, operator: Any) -> Any:
    """Rebuild a multiple of the identity from the prior's A0; return other operators as given."""
    if not isinstance(operator, Operator) or operator.space.whole != C0.space.whole:
        return operator
    is_multiple = operator.is_multiple_of_identity
    return replace(operator.frozen(), laplacian=C0.laplacian) if is_multiple else operator
