"""What `solve` reports of a physical quantity that depends on several unknowns, or on the state.

Such a quantity, as exp(level + u) is, has no closed form, so it is evaluated for posterior samples.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.app.outputs.formulas import Formula, formulas_of, zones_of
from bayes_fem.app.outputs.predictions import at_all_points
from bayes_fem.app.outputs.subjects import Subject, subjects_of
from bayes_fem.app.outputs.values import rows_of
from bayes_fem.app.problem_file.forward import STATE
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import ModelWarning
from bayes_fem.io.expressions import Expression
from bayes_fem.posterior.sampled_variance import draws_for

type Fields = Mapping[str, fem.Function]

_FEWEST_SAMPLES, _BYTES_PER_RANK = 100, 2e8


def combined_quantities(solved: SolvedProblem, report: Report) -> None:
    """Report each such quantity that is steady: at points, and as fields or values. Collective."""
    subjects = {each.name: each for each in subjects_of(solved)}
    for formula in formulas_of(solved):
        own = [subjects[name] for name in formula.fields]
        if len(own) == 1 or "t" in formula.names or any(each.varies for each in own):
            continue
        reader = _Reader(solved, formula, own, subjects[STATE])
        mode, truth = solved.at_mode, solved.data.truth
        found = {"map": reader.values(reader.fields(mode.posterior.mean, mode))}
        if truth is not None and STATE not in formula.fields:
            found["truth"] = reader.values(reader.fields(truth, mode))
        if solved.output.has_point_std or reader.zones:
            found |= _statistics(solved, formula.name, reader)
        reader.put(found, report)


class _Reader:
    """Evaluates a formula at the output points and at the nodes, in one array. Collective."""

    def __init__(
        self, solved: SolvedProblem, formula: Formula, subjects: list[Subject], state: Subject
    ) -> None:
        self._solved, self._formula, self._subjects = solved, formula, subjects
        varied = [each for each in subjects if not self._is_scalar(each)] or subjects[:1]
        self._home: Subject | None = varied[0]
        is_placed = bool(formula.names & set("xyz"))
        if any(x.space.V != varied[0].space.V for x in varied) or (varied[0].labels and is_placed):
            self._home = state if all(x.space.mesh is state.space.mesh for x in varied) else None
        self.zones = zones_of(solved, self._home, formula) if self._home else None
        if self._home and not (self.zones or "std" in solved.output.compute):
            self._home = None
        points = solved.point_inputs.targets.points
        self._count, self._known = len(points), {}
        for axis, column in zip("xyz", points.T, strict=False):
            if axis in formula.names:
                self._known[axis] = np.append(column, self._at_nodes(Expression(axis)))

    def fields(self, unknowns: Any, solved: SolvedProblem) -> Fields:
        """The parts of a field of all the unknowns, with the state of the posterior mean."""
        return {x.name: solved.state if x.is_state else x.part_of(unknowns) for x in self._subjects}

    def samples(self, count: int) -> Iterator[Fields]:
        """The same for posterior samples. One seed gives the same ones for every view."""
        solved, posterior = self._solved, self._solved.posterior
        drawn = [posterior.sample(count, solved.seed)]
        if STATE in self._formula.fields:
            drawn.append(posterior.sample(count, solved.seed, of=solved.view(STATE)))
        for each in zip(*drawn, strict=True):
            yield {x.name: each[1] if x.is_state else x.part_of(each[0]) for x in self._subjects}

    def values(self, fields: Fields) -> NDArray:
        """The formula at the points, with NaN where it has no value, and then at the nodes."""
        known = dict(self._known)
        for each in self._subjects:
            field = fields[each.name]
            if self._is_scalar(each):
                at_nodes = self._at_nodes(float(each.space.values(field)[0]))
            else:
                at_nodes = self._at_nodes(field)
            at_points = np.full(self._count, np.nan)
            if (probes := self._solved.probes_of.get(each.name)) is not None:
                observation = probes.data.observation
                readings = observation.gathered(observation.apply_to_field(field))
                at_points = at_all_points(self._solved, probes.rows, readings)
            known[each.name] = np.append(at_points, at_nodes)
        return self._formula(known)

    def put(self, found: Mapping[str, NDArray], report: Report) -> None:
        """Report some arrays that are laid out as `values`, by what they are."""
        name, at_nodes = self._formula.name, {k: x[self._count :] for k, x in found.items()}
        for key in (each for each in found if each != "truth"):
            report.put_at_points(f"{name}_{key}", found[key][: self._count])
        if self._home is None or not self._solved.space.comm.allreduce(_all_finite(at_nodes), min):
            return
        if self.zones:
            report.put_named("values", rows_of(self.zones, at_nodes), self._solved.output.level)
            return
        for key, values in at_nodes.items():
            report.fields[f"{name}_{key}"] = field = fem.Function(self._home.space.V)
            field.x.array[:] = values
        report.put_accuracy(f"{name}_std", "estimated")

    def _at_nodes(self, field: Any) -> NDArray:
        if self._home is None:
            return np.zeros(0)
        space = self._home.space
        return space.values(field) if self.zones else space.interpolate(field).x.array

    def _is_scalar(self, subject: Subject) -> bool:
        return not subject.is_state and self._solved.unknowns[subject.name].kind == "scalar"


def _all_finite(columns: Mapping[str, NDArray]) -> bool:
    return all(np.isfinite(each).all() for each in columns.values())


def _statistics(solved: SolvedProblem, name: str, reader: _Reader) -> dict[str, NDArray]:
    space, level = solved.space, solved.output.level
    room = _BYTES_PER_RANK * space.comm.size / (8 * max(space.dofs, solved.posterior.space.size))
    count = min(draws_for(solved.output.rtol.std), max(int(room), _FEWEST_SAMPLES))
    if solved.sampled:
        count = min(count, int(solved.sampled.diagnostics.effective_draws))
    values = np.array(list(map(reader.values, reader.samples(max(count, _FEWEST_SAMPLES)))))
    is_known = np.isfinite(values)
    if space.comm.allreduce(int((is_known.any(axis=0) != is_known.all(axis=0)).any())):
        warnings.warn(
            f"{name} has no value for some samples, so only its mode is reported", ModelWarning, 1
        )
        return {}
    found = sample_statistics(values, level)
    if name in solved.output.thresholds:
        found["exceedance"] = (values > solved.output.thresholds[name]).mean(axis=0)
    return found


def sample_statistics(values: NDArray, level: float) -> dict[str, Any]:
    """The median, mean, sd, interval and error of the mean, given a row for each sample."""
    lower, median, upper = np.quantile(values, [(1 - level) / 2, 0.5, (1 + level) / 2], axis=0)
    mean, std = values.mean(axis=0), values.std(axis=0, ddof=1)
    found = {"median": median, "mean": mean, "std": std, "lower": lower, "upper": upper}
    return found | {"mean_error": std / np.sqrt(len(values))}
