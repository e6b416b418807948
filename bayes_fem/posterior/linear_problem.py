"""A linear Gaussian problem with its data: what every posterior, evidence and fit starts from."""

from dataclasses import dataclass
from functools import cached_property

from bayes_fem.errors import InputError
from bayes_fem.linalg.options import SolverOptions
from bayes_fem.model.affine import Affine
from bayes_fem.model.misfit_terms import WeightedData
from bayes_fem.posterior.own_parts import Probe
from bayes_fem.posterior.trend import DetrendedData
from bayes_fem.solvers.equations import NormalEquations, Quantity


@dataclass(frozen=True, eq=False)
class LinearProblem:
    """From `InverseProblem.linear_problem`. It does not follow later changes to the inputs.

    Attributes:
        n: The precision of the noise, or 1 if all data have their own sd.
        fields, states: The possible u and states: their known parts, plus what is solved for.
        probe: What the parts gave when this was made, if any of them is a user's own.
    """

    equations: NormalEquations
    data: WeightedData
    n: float
    fields: Affine
    states: Affine
    options: SolverOptions
    probe: Probe | None = None

    @cached_property
    def detrended(self) -> DetrendedData:
        """The data, split into their least-squares trend and the rest. Collective."""
        return DetrendedData(self.data, self.options)

    def require_unchanged(self) -> None:
        """Refuse to go on if a user's own part, which cannot be copied, has changed. Collective."""
        if self.probe is not None:
            self.probe.require_unchanged(self.equations, self.options)

    def affine(self, of: Quantity) -> Affine:
        """The possible values of u or of the state."""
        if of not in ("u", "state"):
            raise InputError(f"`of` must be 'u' or 'state', not {of!r}")
        return self.fields if of == "u" else self.states
