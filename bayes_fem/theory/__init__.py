"""What Agapiou, Larsson and Stuart (2013) prove about a model. Theorem numbers are theirs."""

from bayes_fem.theory.assumptions import Assumption, Inequality, assumptions, inequalities
from bayes_fem.theory.exponents import Exponents, OutsideTheory
from bayes_fem.theory.inverse_bounds import inverse_growth, lipschitz_indices, trace_growth
from bayes_fem.theory.poster import Poster
from bayes_fem.theory.rates import DiagonalRate, GeneralRate, Rate

__all__ = [
    "Assumption",
    "DiagonalRate",
    "Exponents",
    "GeneralRate",
    "Inequality",
    "OutsideTheory",
    "Poster",
    "Rate",
    "assumptions",
    "inequalities",
    "inverse_growth",
    "lipschitz_indices",
    "trace_growth",
]
