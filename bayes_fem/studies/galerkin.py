"""Galerkin orthogonality and Céa's bound, for subspaces of one discretisation.

They hold when the same form b is restricted to a subspace: to the first eigenfunctions, as in
Lemma 5.4, or to the functions of a coarser mesh. They do not hold between the posteriors of two
meshes, since each mesh has a form of its own (see `WeakForm`), so that is not tested.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayes_fem.linalg.matrix import Array
from bayes_fem.studies.constants import constants_of
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.modal import ModalModel
from bayes_fem.studies.scale import gram, l2_norms
from bayes_fem.studies.weak_form import WeakForm

_DIMENSIONS = (2, 8, 32)


@dataclass(frozen=True)
class GalerkinStep:
    """The solution m_N of b(m_N, v) = ⟨f, v⟩ in a subspace, against the posterior mean m.

    Attributes:
        dimension: That of the subspace.
        orthogonality: The largest size of b(m − m_N, v) in the subspace, divided by the energy
            norms of m and v. It should be zero, to the solver's accuracy.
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
    form, modal = WeakForm(level), ModalModel.of(level.problem)
    continuity = constants_of(modal, level.posterior).continuity
    if bases is None:
        return in_first_modes(form, continuity, modal)
    return [step for basis in bases for step in _nested(form, continuity, basis, [len(basis)])]


def in_first_modes(form: WeakForm, continuity: float, modal: ModalModel) -> list[GalerkinStep]:
    """`galerkin_study` in its default subspaces, given the continuity constant M. Collective."""
    dimensions = sorted({min(size, len(modal)) for size in _DIMENSIONS})
    return _nested(form, continuity, modal.modes[: dimensions[-1]], dimensions)


def _nested(
    form: WeakForm, continuity: float, basis: Array, dimensions: Sequence[int]
) -> list[GalerkinStep]:
    """The steps for the spans of the first vectors of a basis."""
    space, factor = form.space, math.sqrt(continuity / form.level.posterior.lam)
    # The mean comes last in these blocks, so that each operator is applied only once.
    vectors = np.vstack([basis, form.level.mean])
    energies, weighted = gram(space, vectors, form.apply(vectors)), form.scale.weight(1)(vectors)
    products = gram(space, weighted, space.apply_mass(weighted))
    rhs, steps = gram(space, basis, space.apply_mass(form.rhs)), []
    for size in dimensions:
        matrix, residuals = energies[:size, :size], energies[-1, :size] - rhs[:size]
        defect = abs(residuals @ np.linalg.solve(matrix, residuals)) / (energies[-1, -1] or 1)
        found = np.linalg.solve(matrix, rhs[:size])
        best = np.linalg.solve(products[:size, :size], products[-1, :size])
        gaps = weighted[-1] - np.array([found, best]) @ weighted[:size]
        error, least = l2_norms(space, gaps).tolist()
        steps.append(GalerkinStep(size, math.sqrt(defect), error, least, factor * least))
    return steps
