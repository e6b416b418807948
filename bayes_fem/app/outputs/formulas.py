"""The physical quantities behind the unknowns, such as a diffusivity exp(u) or a rate."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from dolfinx import fem, la
from numpy.typing import NDArray
from scipy.special import expit

import bayes_fem as bf
from bayes_fem.app.building.groups import OTHERS
from bayes_fem.app.outputs.subjects import Subject, subjects_of
from bayes_fem.app.problem_file.forward import STATE, Term
from bayes_fem.app.problem_file.nonlinear_rules import COUNTED
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.io.expressions import Expression
from bayes_fem.io.results_folder.writer import file_stem

_INVERSE_LINKS = {"poisson": np.exp, "binomial": expit}
_KNOWN = frozenset("xyzt")
ENTRY = "(entry)"
"""The variable that tells which entry of a table by tag applies; no unknown can have this name."""


@dataclass(frozen=True)
class Formula:
    """What the equation has for one key, in one expression or in one for each of some groups.

    Attributes:
        name: Starts the names of its results, as in "diffusivity_median".
        places: The terms that have it, each with its experiment.
        expressions: The only one; or that of "others", and then one for each of the `tags`.
    """

    name: str
    places: Sequence[tuple[str, Term]]
    expressions: Sequence[Expression]
    tags: Sequence[int] = ()

    @property
    def names(self) -> frozenset[str]:
        """All the variables in it."""
        return frozenset().union(*(each.names for each in self.expressions))

    @property
    def fields(self) -> list[str]:
        """The unknowns in it, and the state."""
        return sorted(self.names - _KNOWN)

    def __call__(self, known: Mapping[str, Any]) -> NDArray:
        """Its values for those of its variables."""
        first, *others = (each.evaluate(known) for each in self.expressions)
        for entry, values in enumerate(others, 1):
            first = np.where(known[ENTRY] == entry, values, first)
        return first


@dataclass(frozen=True)
class Quantity:
    """A function of one unknown, or of the field that counts depend on. Methods are collective.

    Attributes:
        name: As for a `Formula`.
        subject: That field.
        function: It takes values of that field, and a mapping with the other `variables`.
        variables: Those of x, y, z and t that it depends on.
        has_trend: Whether the trend is added to the field first.
        zones: For zones and scalars, the name of its value in each to which it applies, by index.
        groups: If it has an expression for each of some groups of cells, those as zones.
    """

    name: str
    subject: Subject
    function: Callable[[NDArray, Mapping[str, Any]], NDArray]
    variables: tuple[str, ...] = ()
    has_trend: bool = False
    zones: Mapping[int, str] | None = None
    groups: Any = None

    def at(self, points: NDArray, times: NDArray | None) -> Callable[[NDArray], NDArray]:
        """The function of values at some points and times, which run along their last axis."""
        known = dict(zip("xyz", points.T, strict=False)) | {"t": times}
        known = {name: known[name] for name in self.variables}
        if self.groups is not None:
            known[ENTRY] = np.zeros(0)
            if len(points):
                evaluation, entries = self.groups.evaluation(points), self._entries()
                known[ENTRY] = evaluation.gathered(evaluation.apply_to_field(entries)).round()
        return lambda values: self.function(values, known)

    def in_zones(self) -> Callable[[NDArray], NDArray]:
        """The function of the values of zones or a scalar, if it has no other `variables`."""
        return self.transform().bound(self.subject.space.values)

    def transform(self, time: float | None = None) -> bf.Transform:
        """The function for the library's methods on fields, at one time."""
        known: dict[str, Any] = {x: time if x == "t" else Expression(x) for x in self.variables}
        if self.groups is not None:
            known[ENTRY] = self._entries_at_nodes()

        def apply(values: NDArray, *others: NDArray) -> NDArray:
            given = dict(zip(known, others, strict=True))
            return self.function(
                values, given | {k: given[k].round() for k in given.keys() & {ENTRY}}
            )

        return bf.Transform(apply, *known.values())

    def _entries(self) -> NDArray:
        return 1.0 + np.arange(self.groups.size)

    def _entries_at_nodes(self) -> Any:
        """Where groups meet, a node takes the last of them."""
        space, tags = self.subject.space, self.groups.zones
        if self.subject.labels:
            return np.array([tags.index(x[0]) + 1.0 if x[0] in tags else 0 for x in space.zones])
        entries, touched = fem.Function(space.V), fem.Function(space.V)
        for entry, tag in enumerate(tags, 1):
            touched.x.array[:] = 0
            touched.x.array[space.V.dofmap.list[space.coefficients.tags["cell"].find(tag)]] = 1
            touched.x.scatter_reverse(la.InsertMode.add)
            touched.x.scatter_forward()
            entries.x.array[touched.x.array > 0] = entry
        return entries


def quantities_of(solved: SolvedProblem) -> list[Quantity]:
    """Those of the `formulas_of` in one unknown, and then rates and probabilities. Collective."""
    problem, found = solved.file.problem, []
    subjects = {each.name: each for each in subjects_of(solved)}
    for formula in formulas_of(solved):
        if len(formula.fields) == 1:
            subject, variables = subjects[formula.fields[0]], tuple(sorted(formula.names & _KNOWN))
            function = partial(_evaluated, formula, subject.name)
            groups = bf.zone_space(solved.model.space, formula.tags) if formula.tags else None
            zones = zones_of(solved, subject, formula)
            found.append(Quantity(formula.name, subject, function, variables, False, zones, groups))
    for name, table in problem.data.sets.items():
        likelihood = problem.likelihood_of(name).likelihood or ""
        if likelihood not in _INVERSE_LINKS or table.kind != "sensors":
            continue
        link, title = _INVERSE_LINKS[likelihood], COUNTED[likelihood]
        subject = subjects[table.of or STATE] if problem.forward else subjects["u"]
        is_usual = subject.is_state or not problem.forward
        title = _free(solved, title if is_usual else f"{subject.name}_{title}")
        labels = subject.labels
        zones = {i: title + f"_{x}" * (x != subject.name) for i, x in enumerate(labels)} or None
        has_trend = bool(problem.prior.trend) and name == "sensors"
        if title not in [each.name for each in found]:
            found.append(Quantity(title, subject, partial(_linked, link), (), has_trend, zones))
    return found


def formulas_of(solved: SolvedProblem) -> list[Formula]:
    """Each distinct formula that is not linear and holds an unknown, but is not that alone."""
    problem = solved.file.problem
    places: dict[tuple[str, str], list[tuple[str, Term]]] = {}
    for experiment, term in problem.nonlinear_terms:
        text = "".join(str(term.formula).split())
        if text not in problem.priors and problem.expression(text).names & problem.priors.keys():
            table = _whole_table(solved, experiment, term)
            places.setdefault((term.title, str(table or text)), []).append((experiment, term))
    counts, found = Counter(title for title, _ in places), {}
    for (title, _), terms in places.items():
        experiment, term = terms[0]
        table = _whole_table(solved, experiment, term) or {OTHERS: term.formula}
        is_own = problem.key_of_term(experiment, term).startswith("experiments")
        details = [experiment * is_own, len(table) == 1 and term.group] * (counts[title] > 1)
        name = _free(solved, file_stem("_".join([title, *(x for x in details if x)])))
        while name in found:
            name += "_"
        named = [each for each in table if each != OTHERS]
        texts = [table.get(OTHERS, term.formula), *(table[each] for each in named)]
        tags = [solved.tagged.tag_of(each, "cells") for each in named]
        found[name] = Formula(name, terms, list(map(problem.expression, texts)), tags)
    return list(found.values())


def zones_of(solved: SolvedProblem, subject: Subject, formula: Formula) -> dict[int, str] | None:
    """The `zones` of a `Quantity` with this formula; None if the subject is a field."""
    if not subject.labels:
        return None
    if (unknown := solved.unknowns[subject.name]).kind == "scalar":
        return {0: formula.name}

    def applies(experiment: str, term: Term, tags: list[int]) -> bool:
        if term.group is None or formula.tags or term.groups != unknown.groups:
            return True
        table = getattr(solved.file.problem.equations[experiment], term.key)
        named = [x for x in table if x != OTHERS] if term.group == OTHERS else [term.group]
        numbers = {solved.tagged.tag_of(each, term.groups) for each in named}
        return any((tag in numbers) != (term.group == OTHERS) for tag in tags)

    return {
        index: formula.name + f"_{label}" * (not formula.name.endswith(f"_{label}"))
        for index, (label, tags) in enumerate(zip(unknown.labels, unknown.zones, strict=True))
        if any(applies(*each, tags) for each in formula.places)
    }


def _whole_table(solved: SolvedProblem, experiment: str, term: Term) -> dict[str, Any] | None:
    """The table by tag that holds a term, if its entries together are a field of one unknown."""
    problem = solved.file.problem
    table = getattr(problem.equations[experiment], term.key)
    if term.group is None or not all(isinstance(x, str | float | int) for x in table.values()):
        return None
    first, *others = (
        frozenset().union(*(problem.expression(x).names for x in table.values())) - _KNOWN
    )
    if others or (unknown := solved.unknowns[first]).kind == "scalar":
        return None
    return None if any(len(tags) > 1 for tags in unknown.zones) else table


def _free(solved: SolvedProblem, name: str) -> str:
    """A name whose results cannot be taken for those of an unknown."""
    return _free(solved, f"physical_{name}") if name in solved.unknowns else name


def _evaluated(formula: Formula, name: str, values: NDArray, known: Mapping[str, Any]) -> NDArray:
    return formula({**known, name: values})


def _linked(link: Callable[[NDArray], NDArray], values: NDArray, _: object) -> NDArray:
    return link(values)
