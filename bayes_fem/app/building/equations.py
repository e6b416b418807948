"""The equation of `[forward]`, and of each experiment. Everything here is collective."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from dolfinx import fem

import bayes_fem as bf
from bayes_fem.app.building import groups
from bayes_fem.app.building.coefficients import coefficient, expression_in
from bayes_fem.app.building.symbolic import as_ufl
from bayes_fem.app.building.timeline import Timeline
from bayes_fem.app.building.unknowns import Unknown
from bayes_fem.app.problem_file.forward import STATE, ForwardTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.fem.pde import PDE
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import TaggedMesh
from bayes_fem.parallel import bounding_box


def build_operator(file: ProblemFile, space: Any, tagged: TaggedMesh | None) -> bf.Operator | PDE:
    """The operator A of a plain model, whose state is A⁻¹u."""
    forward = file.problem.equations[""]
    terms = _terms(file, "", forward, tagged, lambda formula: coefficient(formula, space))
    if forward.is_pde:
        with file.blaming("forward"):
            return space.advection_diffusion(**terms)
    with file.blaming("forward.q"):
        return (space.laplacian() ** forward.power + terms["q"]) ** forward.outer_power


def build_models(
    file: ProblemFile,
    space: bf.Space,
    tagged: TaggedMesh,
    unknowns: Mapping[str, Unknown],
    timeline: Timeline | None,
    knots: np.ndarray | None,
) -> dict[str, bf.ForwardModel]:
    """The model of each experiment, or the only one by "", with the unknowns where they stand.

    An equation in time has a `timeline`, and an unknown that varies in it has `knots`.
    """
    problem, mesh = file.problem, space.mesh
    functions = {name: fem.Function(each.space.V, name=name) for name, each in unknowns.items()}
    symbols = {"t": fem.Constant(mesh, 0.0), **functions, STATE: fem.Function(space.V, name=STATE)}
    shared: dict[str, Any] = {"state": symbols[STATE]} if problem.terms_with(STATE) else {}
    unknown: Any = functions if len(functions) > 1 else next(iter(functions.values()))

    def field(formula: float | str) -> Any:
        expression = expression_in(formula, mesh.geometry.dim, *symbols)
        if expression.names.isdisjoint([*functions, STATE]):
            return coefficient(formula, space, timed=True)
        return as_ufl(expression, mesh, symbols)

    is_added = "u" in unknowns and not problem.terms_with("u")
    models: dict[str, Any] = {}
    for name, equation in problem.equations.items():
        terms = _terms(file, name, _with_added_u(equation) if is_added else equation, tagged, field)
        terms = {
            "diffusivity": 1.0,
            "velocity": None,
            "source": None,
            "walls": bf.Dirichlet(),
        } | terms
        with file.blaming(f"experiments.{name}" if name else "forward"):
            if timeline is not None:
                models[name] = bf.Transient(
                    space,
                    unknown=unknown,
                    time=symbols["t"],
                    times=knots,
                    tolerance=equation.time_tolerance,
                    **shared,
                    **terms,
                )
            elif models:
                models[name] = next(iter(models.values())).experiment(**terms)
            else:
                shared |= {"guess": _guess(equation, space)} if shared else {}
                models[name] = bf.PDE.advection_diffusion(space, unknown=unknown, **shared, **terms)
    return models


def _guess(equation: ForwardTable, space: bf.Space) -> Any:
    """Where Newton's method for the state begins: by default at the mean of the walls' values."""
    if equation.guess is not None:
        return coefficient(equation.guess, space)
    low, high = bounding_box(space.comm, user_coordinates(space.mesh, space.mesh.geometry.x.T).T)
    values = []
    for term in equation.terms():
        # A value that holds an unknown is passed over.
        with suppress(InputError):
            if term.role == "dirichlet":
                values += list(Expression(term.formula)(np.transpose([low, high])))
    values = list(filter(np.isfinite, values))
    return float(np.mean(values or [0.0]))


def _with_added_u(equation: ForwardTable) -> ForwardTable:
    known = equation.source
    if isinstance(known, dict):
        return equation.model_copy(update={"source": {k: f"u + ({x})" for k, x in known.items()}})
    return equation.model_copy(update={"source": "u" if known is None else f"u + ({known})"})


def _terms(
    file: ProblemFile,
    experiment: str,
    equation: ForwardTable,
    tagged: TaggedMesh | None,
    field: Callable[[float | str], Any],
) -> dict[str, Any]:
    """The keywords of the library for an equation. `field` converts one expression."""

    def wall(keys: Mapping[str, float | str]) -> bf.Dirichlet | bf.Neumann | bf.Robin:
        given = {key: field(formula) for key, formula in keys.items()}
        if "robin" in given:
            return bf.Robin(given["robin"], given.get("value", 0.0))
        if "neumann" in given:
            return bf.Neumann(given["neumann"])
        return bf.Dirichlet(given["dirichlet"])

    converters: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(["q", "source", "capacity", "initial"], field),
        "diffusivity": lambda each: each if isinstance(each, list) else field(each),
        "velocity": lambda components: list(map(field, components)),
        "walls": wall,
    }
    changed, terms = file.problem.experiments.get(experiment), {}
    for key, convert in converters.items():
        if (value := getattr(equation, key)) is not None:
            home = f"experiments.{experiment}" if changed and changed.given(key) else "forward"
            with file.blaming(f"{home}.{key}"):
                terms[key] = groups.by_tag(
                    value,
                    tagged,
                    "facets" if key == "walls" else "cells",
                    convert,
                )
    return terms
