"""The constants of well-posedness on ever more modes, and whether they stay bounded."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from bayes_fem.errors import ModelWarning
from bayes_fem.linalg.matrix import Array
from bayes_fem.model.operators import Operator
from bayes_fem.posterior.posterior import Posterior
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.modal import ModalModel, in_full, level_for_modes, norm, product
from bayes_fem.studies.scale import gram
from bayes_fem.studies.scope import PaperModel
from bayes_fem.theory import Inequality, inequalities, lipschitz_indices

# The modes are cut off at so many wavenumbers, each half the next.
_CUT_OFFS = 3
# A constant ∝ k^a has settled below the first a, and grows above the second if it keeps rising.
_SETTLED, _GROWING = 0.03, 0.1
# It has also settled if its last rise is at most this share of the one before.
_SLOWING = 0.7
# A norm is given up if its weights would amplify rounding errors by more than this factor.
_LOST_IN_ROUNDING = 1e12


@dataclass(frozen=True)
class Constants:
    """The constants of well-posedness on some modes. b is the form of B.

    Attributes:
        modes: The number of modes.
        wavenumber: That of the last mode, in half-waves per unit length.
        lam: λ = 1 / (nτ²).
        coercivity: The largest c with b(u, u) ≥ c ‖u‖₁². Proposition 4.2 says that c ≥ λ.
        continuity: The least M with b(u, v) ≤ M ‖u‖₁ ‖v‖₁.
        assumptions: The best constant in each case of Assumptions 3.1 (3) to (7), by the name of
            the case; NaN if rounding errors hide it. Empty for sensors.
        lipschitz: The constants of Theorem 5.1 for data in X^(β−s): of the "mean" in X^(s+β−2ℓ),
            and in the "hellinger" distance. Empty where the theorem does not apply.
    """

    modes: int
    wavenumber: float
    lam: float
    coercivity: float
    continuity: float
    assumptions: dict[str, float]
    lipschitz: dict[str, float]


@dataclass(frozen=True)
class ConstantsStudy:
    """The result of `constants_study`.

    Attributes:
        levels: The constants on ever more modes.
        growing: The cases of the assumptions whose constant grows like k^a with the wavenumber k
            of the last mode, and so like h^−a under refinement, with their a.
        unsettled: The cases whose constant is not seen either to grow or to settle.
    """

    levels: list[Constants]
    growing: dict[str, float]
    unsettled: list[str]


def constants_study(levels: Sequence[Level]) -> ConstantsStudy:
    """Compute the constants of well-posedness, and warn of any that grow. Collective.

    Args:
        levels: Those of a `RefinementStudy`. The modes are taken from one of them.

    Raises:
        OutsideTheory: If the theory does not cover the model.
    """
    level = level_for_modes(levels)
    study = constants_on_modes(ModalModel.of(level.problem), level.posterior)
    for name, growth in study.growing.items():
        warnings.warn(
            f"the constant of Assumption 3.1 {name} grows under refinement, like "
            f"h^-{growth:.2f}: that case seems not to hold for this model",
            ModelWarning,
            stacklevel=2,
        )
    return study


def constants_on_modes(modal: ModalModel, posterior: Posterior) -> ConstantsStudy:
    """The constants on all of the modes and on fewer, for a posterior on their mesh. Collective."""
    shares = 0.5 ** (modal.space.dimension * np.arange(_CUT_OFFS))
    counts = sorted({math.ceil(share * len(modal)) for share in shares})
    found = [constants_of(modal.first(count), posterior) for count in counts]
    growing, unsettled = {}, []
    for each in inequalities(modal.exponents) if found[0].assumptions else []:
        if not _varies(modal.operators, each):
            # Operators that commute meet the assumptions by the definition of the exponents.
            continue
        values = [constants.assumptions[each.name] for constants in found]
        if len(values) < _CUT_OFFS or np.isnan(values).any():
            unsettled.append(each.name)
            continue
        # A bounded constant may rise towards its limit in high modes.
        if values[-1] < 1.02 * _high_mode_limit(modal.operators, each):
            continue
        (before, last), ratio = np.diff(values), found[-1].wavenumber / found[-2].wavenumber
        growth = math.log(values[-1] / values[-2]) / math.log(max(ratio, 1.01))
        if growth > _GROWING and last > before:
            growing[each.name] = growth
        elif growth > _SETTLED and last > _SLOWING * before:
            unsettled.append(each.name)
    return ConstantsStudy(found, growing, unsettled)


def constants_of(modal: ModalModel, posterior: Posterior) -> Constants:
    """The constants on some modes, for a posterior on their mesh. Collective."""
    lam, root = posterior.lam, modal.weight(-1)
    of_data = linalg.eigvalsh(product(root, _data_term(modal, posterior), root))
    least = of_data[0] if of_data[0] > 1e-14 * of_data[-1] else 0.0
    is_field, lipschitz = posterior.equations.readings is None, {}
    if is_field and modal.exponents.has_rate:
        data_index, mean_index = lipschitz_indices(modal.exponents)
        whitening = modal.matrix(modal.operators.C1**-0.5)
        to_rhs = product(modal.whitened_forward.T, whitening, modal.weight(-data_index))
        to_mean = product(modal.inverse_of_B(lam), to_rhs)
        lipschitz["mean"] = norm(modal.weight(mean_index), to_mean)
        # The squared distance is at most, and for close data equal to, (n/8) ⟨δf, B⁻¹δf⟩.
        lipschitz["hellinger"] = math.sqrt(posterior.n / 8 * norm(to_rhs.T, to_mean))
    cases = inequalities(modal.exponents) if is_field else []
    return Constants(
        len(modal),
        math.sqrt(modal.eigenvalues[-1]) / math.pi,
        lam,
        lam + float(least),
        lam + float(of_data[-1]),
        {each.name: best_constant(modal, each) for each in cases},
        lipschitz,
    )


def best_constant(modal: ModalModel, inequality: Inequality) -> float:
    """The least constant with which an inequality holds on the modes; NaN if rounding hides it."""
    alpha, spread = -modal.operators.C0.order, modal.eigenvalues[-1] / modal.eigenvalues[0]
    power = alpha / 2 * max(abs(inequality.source), abs(inequality.target))
    if _varies(modal.operators, inequality) and spread**power > _LOST_IN_ROUNDING:
        return math.nan
    factors = map(modal.matrix, _factors(modal.operators, inequality))
    return norm(modal.weight(inequality.target), *factors, modal.weight(-inequality.source))


def _data_term(modal: ModalModel, posterior: Posterior) -> Array:
    """B − λC0⁻¹ on the modes."""
    if (readings := posterior.equations.readings) is None:
        whitened = in_full(modal.whitened_forward)
        return whitened.T @ whitened
    seen = readings.apply(modal.modes)
    forward = modal.matrix(modal.operators.A**-1)
    return product(forward, gram(modal.space, seen, readings.weights * seen), forward)


def _factors(model: PaperModel, inequality: Inequality) -> list[Operator]:
    operators = {"A": model.A, "C1": model.C1}
    return [operators[name] ** power for name, power in inequality.factors]


def _varies(model: PaperModel, inequality: Inequality) -> bool:
    return any(each.variable is not None for each in (model.C0, *_factors(model, inequality)))


def _high_mode_limit(model: PaperModel, inequality: Inequality) -> float:
    """The ratio of the two sides in high modes, where q and r no longer count."""
    weight = model.C0.scale ** ((inequality.source - inequality.target) / 2)
    return math.prod((factor.scale for factor in _factors(model, inequality)), start=weight)
