"""What `solve` reports of the integrals of physical quantities, such as the total of exp(u).

They are not linear in u, so they are evaluated for posterior samples.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dolfinx import fem
from numpy.typing import NDArray

from bayes_fem.app.building.functionals import build_functional, place_of
from bayes_fem.app.outputs.combined import sample_statistics
from bayes_fem.app.outputs.formulas import ENTRY, formulas_of, quantities_of
from bayes_fem.app.outputs.physical import require_known_names
from bayes_fem.app.outputs.subjects import Subject, subjects_of
from bayes_fem.app.problem_file.forward import STATE
from bayes_fem.app.problem_file.nonlinear_rules import linear_functionals
from bayes_fem.app.problem_file.output import FunctionalTable
from bayes_fem.app.reporting.report import Report
from bayes_fem.app.solving.solved import SolvedProblem
from bayes_fem.errors import InputError
from bayes_fem.fem import forms
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.posterior.sampled_variance import draws_for


def physical_integrals(solved: SolvedProblem, report: Report) -> None:
    """Report each entry of `output.functionals` that names a physical quantity. Collective."""
    if not (integrals := checked_integrals(solved)):
        return
    count, effective = draws_for(solved.output.rtol.std), math.inf
    if sampled := solved.sampled:
        count = min(count, sampled.misfit.values.size)
        effective = sampled.diagnostics.effective_draws
    # One seed gives the same samples for every view, and the integrals share those of a view.
    views = {key: given for each in integrals.values() for key, given in each.views.items()}
    streams = zip(*(solved.samples(count, **given) for given in views.values()), strict=True)
    samples = (dict(zip(views, fields, strict=True)) for fields in streams)
    values = np.array([[each(sample) for each in integrals.values()] for sample in samples])
    rows = {}
    for name, column in zip(integrals, solved.space.comm.allreduce(values).T, strict=True):
        if not np.isfinite(column).all():
            with solved.file.blaming(f"output.functionals.{name}"):
                raise InputError("the quantity has no finite value for some posterior samples")
        rows[name] = {
            k: float(x) for k, x in sample_statistics(column, solved.output.level).items()
        }
        rows[name]["mean_error"] = rows[name]["std"] * math.sqrt(1 / count + 1 / effective)
    report.put_named("functionals", rows, solved.output.level)
    report.put_accuracy("functionals", "estimated")


def checked_integrals(solved: SolvedProblem) -> dict[str, "_Integral"]:
    """Those of the file by name; any key that names no physical quantity is refused. Collective."""
    require_known_names(solved)
    linear, integrals = linear_functionals(solved.file.problem), {}
    for name, table in solved.output.functionals.items():
        if name not in linear:
            with solved.file.blaming(f"output.functionals.{name}"):
                integrals[name] = _Integral(solved, name, table)
    return integrals


class _Integral:
    """Called with a sample of each of its `views`, it gives this rank's part of an integral.

    The quantity is interpolated in each cell on its own, since zones and groups make it jump.
    Creating it is collective.

    Attributes:
        views: The keywords of `Posterior.sample` for each field that it needs, by a name.
    """

    def __init__(self, solved: SolvedProblem, name: str, table: FunctionalTable) -> None:
        self._function, self._subjects, has_t, tags, has_trend = _integrand(solved, table.of)
        self._scalars = [x.name for x in self._subjects if _is_scalar(solved, x)]
        varied = [x for x in self._subjects if x.name not in self._scalars] or self._subjects[:1]
        home, mesh = varied[0], varied[0].space.mesh
        if any(each.space.mesh is not mesh for each in varied):
            raise InputError(f"{table.of} depends on fields that live on different meshes")
        self._rule = _rule_in_time(solved, table, self._subjects, has_t)

        self.views: dict[str, dict[str, Any]] = {}
        self._view_of = {}
        for each in self._subjects:
            key, given = "u", dict[str, Any]()
            if each.is_state or has_trend:
                time = table.time if solved.file.problem.is_transient else None
                given = {"of": solved.view(STATE, time, table.experiment)}
                if has_trend:
                    given["covariates"] = _covariates(solved, table.of)
                key = repr((time, table.experiment, has_trend))
            self.views[key], self._view_of[each.name] = given, key

        V = fem.functionspace(mesh, ("DG", solved.file.problem.mesh.degree))
        on_home = table.model_copy(update={"of": home.name})
        functional = build_functional(solved.model, solved.problem.prior, name, on_home)
        if home.cells is not None and table.tag is None and not solved.file.problem.forward:
            functional = replace(functional, cells=home.cells)
        form: Any = functional.form(V)
        self._weights = fem.assemble_vector(forms.compiled(form, mesh.comm)).array
        self._field, self._used = fem.Function(V), np.flatnonzero(self._weights)
        axes = user_coordinates(mesh, V.tabulate_dof_coordinates().T)
        self._known = dict(zip("xyz", axes[:, self._used], strict=False))
        entries = np.zeros(len(self._weights))
        for entry, tag in enumerate(tags, 1):
            in_group = on_home.model_copy(update={"tag": [tag], "facets": None})
            entries[V.dofmap.list[place_of(solved.model, in_group)[0]]] = entry
        self._known[ENTRY] = entries[self._used]
        if has_t:
            self._known["t"] = self._rule.hats @ np.array(self._rule.edges)[:, None]

    def __call__(self, samples: Mapping[str, Any]) -> float:
        known = dict(self._known)
        for each in self._subjects:
            sample = samples[self._view_of[each.name]]
            at_edges = [self._values(each, each.part_of(sample, time)) for time in self._rule.edges]
            known[each.name] = self._rule.hats @ at_edges
        values = np.broadcast_to(self._function(known), (len(self._rule.hats), len(self._used)))
        return float(self._rule.weights @ values @ self._weights[self._used])

    def _values(self, subject: Subject, field: fem.Function) -> NDArray:
        if subject.name in self._scalars:
            return subject.space.values(field)
        self._field.interpolate(field)
        return self._field.x.array[self._used]


class _Rule(NamedTuple):
    """A quadrature rule in time for a function of fields that are linear between some `edges`.

    Attributes:
        hats: The matrix from values at the edges to those at the rule's points.
    """

    edges: Sequence[float | None]
    hats: NDArray = np.eye(1)
    weights: NDArray = np.ones(1)


class _Integrand(NamedTuple):
    """A formula of the equation, or a rate or probability, with the fields that it depends on.

    Attributes:
        function: It takes the values of its variables by name.
        tags: As for a `Formula`.
    """

    function: Callable[[Mapping[str, Any]], NDArray]
    subjects: list[Subject]
    has_t: bool = False
    tags: Sequence[int] = ()
    has_trend: bool = False


def _integrand(solved: SolvedProblem, name: str) -> _Integrand:
    subjects = {each.name: each for each in subjects_of(solved)}
    for formula in formulas_of(solved):
        if formula.name == name:
            own = [subjects[each] for each in formula.fields]
            return _Integrand(formula, own, "t" in formula.names, formula.tags)
    link = next(each for each in quantities_of(solved) if each.name == name)
    return _Integrand(
        lambda known: link.function(known[link.subject.name], known),
        [link.subject],
        has_trend=link.has_trend,
    )


def _is_scalar(solved: SolvedProblem, subject: Subject) -> bool:
    return not subject.is_state and solved.unknowns[subject.name].kind == "scalar"


def _covariates(solved: SolvedProblem, name: str) -> list[Any]:
    if not (covariates := solved.covariates_at(None)):
        raise InputError(f"{name} includes the trend, which is not known everywhere")
    return covariates


def _rule_in_time(
    solved: SolvedProblem, table: FunctionalTable, subjects: list[Subject], has_t: bool
) -> _Rule:
    """That over the table's period, or for the value at its one time."""
    if not (has_t or any(each.varies for each in subjects)):
        if table.time is not None:
            raise InputError(f"{table.of} does not vary in time, so it takes no time")
        return _Rule([None])
    if isinstance(table.time, float):
        return _Rule([table.time])
    if any(x.is_state for x in subjects) or not len(solved.knots):
        raise InputError(f"{table.of} varies in time with the state or with t: give one time")
    start, end = table.time or solved.knots[[0, -1]]
    edges = np.unique(np.clip([start, *solved.knots, end], start, end))
    # Gauss's rule with two points follows exp(u) closely from one knot to the next.
    share = (1 - 1 / math.sqrt(3)) / 2
    early, late = np.eye(len(edges))[:-1], np.eye(len(edges))[1:]
    hats = np.vstack([early + share * (late - early), late + share * (early - late)])
    return _Rule(edges.tolist(), hats, np.tile(np.diff(edges) / 2, 2))
