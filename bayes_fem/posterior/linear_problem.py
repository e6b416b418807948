"""A linear Gaussian problem with its data: what every posterior, evidence and fit starts from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.forward import ForwardModel, Of
from bayes_fem.model.misfit_terms import WeightedData
from bayes_fem.model.observation import Observation
from bayes_fem.model.views import Reading, Views
from bayes_fem.posterior.own_parts import Probe, require_sound_view
from bayes_fem.posterior.trend import DetrendedData
from bayes_fem.posterior.view import View
from bayes_fem.solvers.equations import NormalEquations, Quantity


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """From `InverseProblem.linear_problem`. It does not follow later changes to the inputs.

    Attributes:
        n: The precision of the noise, or 1 if all data have their own sd.
        fields, states: The possible u and states: their known parts, plus what is solved for.
        views: All the fields that depend on u. If some data read another than the problem's
            state, all are pulled back to u, and u is also the state of the `equations`.
        probe: What the parts gave when this was made, if any of them is a user's own.
    """

    equations: NormalEquations
    data: WeightedData
    n: float
    fields: Affine
    states: Affine
    options: SolverOptions
    views: Views
    probe: Probe | None = None

    @cached_property
    def detrended(self) -> DetrendedData:
        """The data, split into their least-squares trend and the rest. Collective."""
        return DetrendedData(self.data, self.options)

    def require_unchanged(self) -> None:
        """Refuse to go on if a user's own part, which cannot be copied, has changed. Collective."""
        if self.probe is not None:
            self.probe.require_unchanged(self.equations, self.options)

    @property
    def reads_own_state(self) -> bool:
        """Whether all data read the problem's own state, which is then that of the equations."""
        return self.equations.forward is self.views.model

    def affine(self, block: Quantity) -> Affine:
        """The possible values of u or of the state of the equations."""
        return self.fields if block == "u" else self.states

    def view(self, of: Of) -> View:
        """The field that a user's `of` names. Collective."""
        model = self.views.model_of(of)
        if model is self.views.model and self.reads_own_state and of != "u":
            return View("state")
        if model is self.views.identity:
            return View("u")
        self._require_sound([model])
        return View("u", model)

    def joined(self, readings: Sequence[Reading]) -> tuple[Quantity, Observation]:
        """Readings of any views, as one observation of a block of the solutions. Collective."""
        self._require_sound([each.model for each in readings])
        model, observation = self.views.joined(readings, self.options, self.reads_own_state)
        return "u" if model is self.views.identity else "state", observation

    def _require_sound(self, models: Sequence[ForwardModel]) -> None:
        """Check each view that is not part of the equations."""
        for index, model in enumerate(models):
            if model is not self.equations.forward and model not in models[:index]:
                require_sound_view(model, self.equations.prior, self.fields.base, self.options)
