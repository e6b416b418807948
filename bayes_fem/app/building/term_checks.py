"""What the expressions of the equation do as an unknown varies, and the faults that this shows.

The expressions are evaluated with NumPy at some places where they apply, so nothing is solved.
Everything here is collective.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from dolfinx.mesh import compute_midpoints, entities_to_geometry
from mpi4py import MPI
from numpy.typing import NDArray

from bayes_fem.app.building.unknowns import entities_of
from bayes_fem.app.problem_file.forward import POSITIVE_KEYS, STATE, Term
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import ConvergenceError, InputError, ModelWarning
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.io.meshes import TaggedMesh

type Values = NDArray[np.float64]

# The state, and the time, are given this value, at which no usual formula is special.
_GENERIC = 0.618
_STEP, _LEAST_CHANGE = 1e-6, 1e-3
_PLACES_IN_SCAN, _VALUES_IN_SCAN = 500, 101
_ALL_CHANGES = np.sinh(np.linspace(-30, 30, 2 * _VALUES_IN_SCAN + 1)) * 1e-6


class Profile:
    """One expression at this rank's places, for values of the unknowns near their prior means."""

    def __init__(self, file: ProblemFile, tagged: TaggedMesh, experiment: str, term: Term) -> None:
        problem, mesh = file.problem, tagged.mesh
        self.term, self.key, self._comm = term, problem.key_of_term(experiment, term), mesh.comm
        self.formula = problem.expression(term.formula)
        self.names = [name for name in problem.priors if name in self.formula.names]
        means: dict[str, Any] = {name: problem.priors[name].mean or 0.0 for name in self.names}
        formulas = {k: problem.expression(x) for k, x in means.items() if not isinstance(x, list)}
        varies = any(x.names & set("xyz") for x in (self.formula, *formulas.values()))
        entities = entities_of(tagged, problem.equations[experiment], term)
        entities = entities if varies else entities[:1]
        dim = mesh.topology.dim - (term.groups == "facets")
        mesh.topology.create_connectivity(dim, mesh.topology.dim)
        centres = compute_midpoints(mesh, dim, entities)
        corners = mesh.geometry.x[np.unique(entities_to_geometry(mesh, dim, entities))]
        self._centres = len(centres)
        places = user_coordinates(mesh, np.vstack([centres, corners]).T)
        # The axes are the values that are scanned, the zones and the places.
        self._at: dict[str, Any] = dict(zip("xyz", places, strict=False))
        self._at |= {"t": _GENERIC, STATE: _GENERIC}
        for name, mean in means.items():
            is_list = name not in formulas
            self._at[name] = np.c_[mean] if is_list else formulas[name].evaluate(self._at)
        if sum(name not in formulas for name in means) > 1:
            self._at |= {name: np.median(means[name]) for name in means if name not in formulas}

    def values(self, changes: Mapping[str, Any], corners: bool = False) -> Values:
        """Its values with some unknowns moved from their means, at the centres or everywhere."""
        at = self._at | {
            name: self._at[name] + changes[name] for name in self.names if name in changes
        }
        return self.formula.evaluate(at)[..., : None if corners else self._centres]

    def faults(self, name: str, changes: Values) -> tuple[bool, bool]:
        """Whether it leaves its bounds, and whether it turns, over rising changes of an unknown."""
        count = max(self._centres // _PLACES_IN_SCAN, 1)
        at = {
            key: x[..., : self._centres : count] if np.shape(x)[-1:] > (1,) else x
            for key, x in self._at.items()
        }
        values = self.formula.evaluate(at | {name: at[name] + changes[:, None, None]})
        with np.errstate(all="ignore"):
            steps, rounding = np.diff(values, axis=0), 1e-12 * np.abs(values[1:])
        turns = (steps > rounding).any(axis=0) & (steps < -rounding).any(axis=0)
        # An exponential that underflows is no fault of the model.
        return self.is_out_of_bounds(np.where(values == 0, 1.0, values)), self.anywhere(turns)

    def anywhere(self, condition: NDArray[np.bool_]) -> bool:
        """Whether a condition holds at any place of any rank."""
        return self._comm.allreduce(bool(condition.any()), op=MPI.LOR)

    def has_slope(self, name: str, others: float) -> bool:
        """Whether it changes at first order in an unknown, with the others moved by so much."""
        rest = dict.fromkeys(self.names, others)
        step = _STEP * (1 + np.abs(self._at[name]))
        low, middle, high = (self.values(rest | {name: side * step}) for side in (-1, 0, 1))
        wide = self.values(rest | {name: step / _LEAST_CHANGE})
        # A slope shows in proportion to the step, and a curvature far less.
        is_first_order = np.abs(high - low) > _LEAST_CHANGE * np.abs(wide - middle) / 100
        return self.anywhere(is_first_order)

    def doubling_change(self, name: str) -> float:
        """About the change of an unknown that would double it at its slope; 0 if none does."""
        step = _STEP * (1 + np.abs(self._at[name]))
        low, middle, high = (self.values({name: side * step}) for side in (-1, 0, 1))
        sums = np.abs(middle).sum() * np.mean(2 * step), np.abs(high - low).sum()
        size, change = self._comm.allreduce(np.nan_to_num(sums))
        return float(size / change) if change else 0.0

    def has_weight(self, name: str) -> bool:
        """Whether an expression that is linear in an unknown depends on it anywhere."""
        if np.isfinite(slope := self.formula.slope(name)) or "t" in self.formula.names:
            return slope != 0
        # A large value shows through the rounding of any known term.
        return self.anywhere(self.values({name: 1e100}, True) != self.values({}, True))

    def is_out_of_bounds(self, values: Values) -> bool:
        """Whether some values are not those of a physical coefficient, or are no numbers."""
        if STATE in self.formula.names or "t" in self.formula.names:
            return False
        is_signed = self.term.key in (*POSITIVE_KEYS, "q") or self.term.role == "robin"
        is_zero = (values == 0) & (self.term.key in POSITIVE_KEYS)
        return self.anywhere(np.isnan(values) | is_zero | ((values < 0) & is_signed))

    def __str__(self) -> str:
        return f"{self.key} = {self.formula.text!r:.60}"


class TermChecks:
    """The checks of all the expressions that hold an unknown."""

    def __init__(self, file: ProblemFile, tagged: TaggedMesh) -> None:
        self._file, problem = file, file.problem
        self._profiles = [
            Profile(file, tagged, experiment, term)
            for experiment, equation in problem.equations.items()
            for term in equation.terms()
            if problem.expression(term.formula).names.intersection(problem.priors)
        ]
        self._nonlinear = [each for each in self._profiles if problem.is_nonlinear(each.term)]

    def require_start(self) -> None:
        """Refuse an equation that fails at the prior mean, or does not change with an unknown."""
        problem = self._file.problem
        for each in self._nonlinear:
            values, name = each.values({}), each.names[0]
            if each.is_out_of_bounds(np.where(np.isinf(values), np.nan, values)):
                wanted = "positive" if each.term.key in POSITIVE_KEYS else "at least 0"
                self._refuse(
                    f"{each} must be finite{f' and {wanted}' * each.term.is_coefficient}, but is "
                    f"not at the prior mean, where the search begins. Set "
                    f'{problem.prior_key(name)}.mean, or write "exp({name})" for a positive '
                    "quantity"
                )
        for name in problem.priors:
            own = [each for each in self._profiles if name in each.names]
            if own and not any(self._depends(each, name, _GENERIC) for each in own):
                self._refuse(self._why_flat(own[0], name))
        pairs = [(each, name) for each in self._profiles for name in each.names]
        is_added = not all(map(problem.terms_with, problem.priors))
        if pairs and not is_added and not any(self._depends(*pair, 0.0) for pair in pairs):
            self._refuse(self._why_flat(*pairs[0]))

    def natural_scale(self, name: str) -> float | None:
        """The least `doubling_change` of the nonlinear expressions in an unknown, if any."""
        found = [each.doubling_change(name) for each in self._nonlinear if name in each.names]
        return min(filter(None, found), default=None)

    def warn_within(self, reach: Callable[[str], float]) -> None:
        """Warn of what goes wrong while an unknown is within its `reach` of its prior mean."""
        for each in self._nonlinear:
            for name in each.names:
                if not any(each.faults(name, _ALL_CHANGES)):
                    continue
                changes = np.linspace(-1, 1, _VALUES_IN_SCAN) * reach(name)
                is_out_of_bounds, turns = each.faults(name, changes)
                if is_out_of_bounds:
                    _warn(f"{self._why_bounded(each, name)}. {self._effect_of_bound(each)}")
                if turns:
                    _warn(
                        f"{each} rises and falls among the values of {name} that the prior allows, "
                        "so the posterior may have several modes, of which the results may show "
                        f"only one; a formula that only rises, as exp({name}) does, avoids that"
                    )

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Add to a `ConvergenceError` of the block that a coefficient can lose its sign."""
        try:
            yield
        except ConvergenceError as error:
            for each in self._nonlinear:
                for name in (x for x in each.names if each.faults(x, _ALL_CHANGES)[0]):
                    cause = self._why_bounded(each, name)
                    raise ConvergenceError(f"{error}. The cause may be that {cause}") from error
            raise

    def _depends(self, profile: Profile, name: str, others: float) -> bool:
        if profile not in self._nonlinear:
            return profile.has_weight(name)
        return "t" in profile.formula.names or profile.has_slope(name, others)

    def _why_flat(self, profile: Profile, name: str) -> str:
        if profile not in self._nonlinear:
            return (
                f"forward: {name} appears nowhere in the equation, since its weight in "
                f"{profile.formula.text!r:.60} is zero on the whole mesh"
            )
        return (
            f"{profile} has no slope in {name} at the prior mean, so the search for the mode could "
            f"not leave it. Set {self._file.problem.prior_key(name)}.mean to a value with a slope, "
            f'or write "exp({name})" for a positive quantity'
        )

    def _why_bounded(self, profile: Profile, name: str) -> str:
        fault = "is negative or undefined" if profile.term.is_coefficient else "is undefined"
        return (
            f"{profile} {fault} for some values of {name} that the prior allows, which a formula "
            f"such as exp({name}) would avoid"
        )

    def _effect_of_bound(self, profile: Profile) -> str:
        if profile.term.is_coefficient and profile.term.key not in POSITIVE_KEYS:
            return "The results include its negative values"
        if self._file.problem.is_sampled:
            return "The chains keep away from those, so the prior is cut off there"
        return "The mode keeps away from those, but Laplace's intervals and samples do not"

    def _refuse(self, message: str) -> None:
        with self._file.blaming():
            raise InputError(message)


def _warn(message: str) -> None:
    warnings.warn(message, ModelWarning, stacklevel=1)
