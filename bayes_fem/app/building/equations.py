"""The equation of `[forward]`, and of each experiment. Everything here is collective."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dolfinx import fem
from dolfinx.mesh import compute_midpoints
from mpi4py import MPI

import bayes_fem as bf
from bayes_fem.app.building import groups
from bayes_fem.app.building.coefficients import coefficient, expression_in
from bayes_fem.app.building.symbolic import as_ufl
from bayes_fem.app.building.timeline import Timeline
from bayes_fem.app.building.unknowns import Unknown
from bayes_fem.app.problem_file.forward import ForwardTable
from bayes_fem.app.problem_file.reader import ProblemFile
from bayes_fem.errors import InputError
from bayes_fem.fem.manifolds import user_coordinates
from bayes_fem.fem.pde import PDE
from bayes_fem.io.expressions import Expression
from bayes_fem.io.meshes import TaggedMesh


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
    symbols = {"t": fem.Constant(mesh, 0.0), **functions}
    unknown: Any = functions if len(functions) > 1 else next(iter(functions.values()))

    def field(formula: float | str) -> Any:
        expression = expression_in(formula, mesh.geometry.dim, *symbols)
        if expression.names.isdisjoint(functions):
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
                    **terms,
                )
            elif models:
                models[name] = next(iter(models.values())).experiment(**terms)
            else:
                models[name] = bf.PDE.advection_diffusion(space, unknown=unknown, **terms)
    for name in unknowns:
        _require_weight(file, name, space)
    return models


def _with_added_u(equation: ForwardTable) -> ForwardTable:
    known = equation.source
    if isinstance(known, dict):
        return equation.model_copy(update={"source": {k: f"u + ({x})" for k, x in known.items()}})
    return equation.model_copy(update={"source": "u" if known is None else f"u + ({known})"})


def _require_weight(file: ProblemFile, name: str, space: bf.Space) -> None:
    """Refuse an unknown that is written in the equation, but times zero wherever it is."""
    problem, mesh = file.problem, space.mesh
    if not (written := [problem.expression(term.formula) for _, term in problem.terms_with(name)]):
        return

    def has_weight(expression: Expression) -> bool:
        if np.isfinite(slope := expression.slope(name)) or "t" in expression.names:
            return slope != 0
        centres = compute_midpoints(mesh, space.dimension, groups.owned_cells(mesh))
        places = user_coordinates(mesh, np.vstack([mesh.geometry.x, centres]).T)
        zeros = dict(zip("xyz", places, strict=False)) | dict.fromkeys(problem.priors, 0.0)
        # A large value shows through the rounding of any known term.
        return bool(
            (expression.evaluate(zeros | {name: 1e100}) != expression.evaluate(zeros)).any()
        )

    if not space.comm.allreduce(any(map(has_weight, written)), op=MPI.LOR):
        with file.blaming("forward"):
            raise InputError(
                f"{name} appears nowhere in the equation, since its weight in "
                f"{written[0].text!r:.60} is zero on the whole mesh"
            )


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
                    value, tagged, "facets" if key == "walls" else "cells", convert
                )
    return terms
