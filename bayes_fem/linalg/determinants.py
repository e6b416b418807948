"""Log determinants of sparse systems, checked for the accuracy that rounding has left."""

import contextlib
from collections.abc import Sequence

import numpy as np

from bayes_fem.errors import ConvergenceError
from bayes_fem.linalg.costs import factor_bytes
from bayes_fem.linalg.direct import Factorisation, Symmetry, Term
from bayes_fem.linalg.memory import MemoryBudget
from bayes_fem.linalg.selected_inverse import SelectedInverses

# A log determinant errs by some ten times as much as a solve with the same factors.
_SOLVE_TOLERANCE = 1e-6
# An error of this much in a log evidence changes no comparison of models.
_TOLERANCE = 1e-3


def log_determinant(
    terms: Sequence[Term],
    dimension: int,
    budget: MemoryBudget,
    symmetry: Symmetry,
    mixing: np.ndarray | None = None,
    factors: Factorisation | None = None,
) -> float | None:
    """log |det| of a sum of Kronecker products, or None if rounding spoils it. Collective.

    It comes from sparse factors. Where those are inexact or too large to keep, the system is
    eliminated front by front instead.

    Args:
        dimension: That of the domain.
        symmetry: That of the system, once its equations are multiplied by `mixing`.
        mixing: A matrix of shape (fields, fields); None stands for the identity.
        factors: Those of the system, if they have been made already.
    """
    matrices, fields = [matrix for _, matrix in terms], len(terms[0][0])
    nodes = matrices[0].size
    factors_fit = factors or factor_bytes(nodes, fields, dimension) < budget.optional_factors
    if factors_fit:
        with contextlib.suppress(ConvergenceError):
            factors = factors or Factorisation(
                terms, dimension, symmetry, mixing, is_for_solves=False
            )
            if factors.error <= _SOLVE_TOLERANCE:
                return factors.log_determinant()
    mixing = np.eye(fields) if mixing is None else mixing
    smalls = np.array([mixing @ small for small, _ in terms])
    fronts = SelectedInverses(matrices, fields, dimension, budget)
    value, error = fronts.log_determinant(smalls)
    if factors_fit:
        # The factors were inexact, so this may be too. Rescaling the fields changes the pivots,
        # and the difference between the two results shows the rounding error.
        scales = 7.0 ** (np.arange(fields) - (fields - 1) / 2)
        error += 10 * abs(value - fronts.log_determinant(smalls * np.outer(scales, scales))[0])
    return value - nodes * np.linalg.slogdet(mixing).logabsdet if error <= _TOLERANCE else None
