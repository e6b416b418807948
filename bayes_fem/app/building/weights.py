"""The weight of a functional, as a formula in the coordinates alone."""

import re

import numpy as np
from dolfinx.mesh import Mesh

from bayes_fem.app.building.coefficients import expression_in
from bayes_fem.app.problem_file.output import FunctionalTable
from bayes_fem.errors import InputError
from bayes_fem.fem.manifolds import globe_of
from bayes_fem.io.expressions import Expression


def weight_of(table: FunctionalTable, mesh: Mesh) -> Expression:
    """The weight that a functional's table gives, at its time."""
    weight = expression_in(table.weight, mesh.geometry.dim, "t")
    if "t" in weight.names and not isinstance(table.time, float):
        raise InputError(
            "the weight may use t only with a single `time`; for the integral over a period, "
            "give time = [start, end]"
        )
    return _substituted(weight, "t", repr(table.time))


def on_mesh(weight: Expression, mesh: Mesh) -> Expression:
    """The same weight. On the globe, a bounded plot counts however its longitudes are written."""
    if not (globe_of(mesh) and _is_bounded_in_longitude(weight)):
        return weight
    turns = (_substituted(weight, "x", f"x + {shift}").text for shift in (-360, 0, 360))
    return Expression(" + ".join(f"({each})" for each in turns))


def _substituted(formula: Expression, name: str, text: str) -> Expression:
    return Expression(re.sub(rf"\b{name}\b", f"({text})", formula.text))


def _is_bounded_in_longitude(weight: Expression) -> bool:
    """Whether it depends on the longitude, and has died away a turn beyond the usual ones."""
    east, north = np.meshgrid(np.linspace(540, 900, 721), np.linspace(-90, 90, 361))
    far = weight.evaluate({"x": np.array([east, -east]), "y": north, "z": 0.0})
    return "x" in weight.names and bool((np.abs(far) < 1e-30).all())
