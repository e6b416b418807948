"""Galerkin orthogonality and Céa's bound, for subspaces of one discretisation.

They hold when the same form b is restricted to a subspace: to the first eigenfunctions, as in
Lemma 5.4, or to the functions of a coarser mesh. They do not hold between the posteriors of two
meshes, since each mesh has a form of its own (see `WeakForm`), so that is not tested.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fem.linalg.matrix import Array
from bayes_fem.spectral import SineSpace
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.low_modes import low_modes
from bayes_fem.studies.scale import gram
from bayes_fem.studies.weak_form import WeakForm

_DIMENSIONS = (2, 8, 32)


@dataclass(frozen=True)
class GalerkinStep:
    """The solution m_N of b(m_N, v) = ⟨f, v⟩ in a subspace, against the posterior mean m.

    Attributes:
        dimension: That of the subspace.
        orthogonality: The largest |b(m − m_N, v)| in the subspace, divided by the energy norms of m
            and v. It should be zero, to the solver's accuracy.
        error: ‖m − m_N‖₁.
        best_error: The least ‖m − v‖₁ in the subspace.
        bound: Céa's bound on the error, for a symmetric form: √(M/λ) times the best error.
    """

    dimension: int
    orthogonality: float
    error: float
    best_error: float
    bound: float


def galerkin_study(level: Level, bases: Sequence[Array] | None = None) -> list[GalerkinStep]:
    """Check Galerkin orthogonality and Céa's bound in subspaces of one level. Collective.

    Args:
        level: A level of a `RefinementStudy`, with a model that the theory covers.
        bases: For each subspace, a block of vectors of `level.problem.space` that span it. By
            default, the first 2, 8 and 32 eigenfunctions of A0.

    Returns:
        One result for each subspace.
    """
    form, space, mean = WeakForm(level), level.problem.space, level.mean
    if bases is None:
        count = min(_DIMENSIONS[-1], max(space.size // 2, 1))
        if isinstance(space, SineSpace):
            first = np.argsort(space.eigenvalues, kind="stable")[:count]
            modes = np.equal.outer(first, np.arange(space.dofs)).astype(float)
        else:
            modes = low_modes(form.model.C0.laplacian, count)
        bases = [modes[:size] for size in sorted({min(size, count) for size in _DIMENSIONS})]
    factor = math.sqrt(form.continuity.value / level.posterior.lam)
    energy = math.sqrt(gram(space, mean, form.apply(mean)))
    weighted_mean, steps = form.scale.weight(1)(mean), []
    for basis in bases:
        matrix = gram(space, basis, form.apply(basis))
        error = mean - _solved(matrix, gram(space, basis, space.apply_mass(form.rhs))) @ basis
        residuals = gram(space, basis, form.apply(error))
        orthogonality = math.sqrt(abs(residuals @ _solved(matrix, residuals))) / (energy or 1)

        weighted = form.scale.weight(1)(basis)
        duals = space.apply_mass(weighted)
        best = _solved(gram(space, weighted, duals), gram(space, weighted_mean, duals)) @ basis
        found, least = form.scale.norms(np.array([error, mean - best]), 1).tolist()
        steps.append(GalerkinStep(len(basis), orthogonality, found, least, factor * least))
    return steps


def _solved(matrix: Array, rhs: Array) -> Array:
    return linalg.cho_solve(linalg.cho_factor((matrix + matrix.T) / 2), rhs)
