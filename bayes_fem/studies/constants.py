"""The constants of well-posedness on each level of a mesh hierarchy, and their growth."""

import logging
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from bayes_fem.errors import ModelWarning
from bayes_fem.model.operators import Operator
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.journal import Journal, no_journal
from bayes_fem.studies.operator_norms import Norm, Product, product_norms
from bayes_fem.studies.orders import observed_order
from bayes_fem.studies.resolution import highest_wavenumber
from bayes_fem.studies.scale import Scale
from bayes_fem.studies.scope import PaperModel, paper_model
from bayes_fem.studies.weak_form import WeakForm
from bayes_fem.theory import Exponents, Inequality, inequalities, lipschitz_indices

logger = logging.getLogger("bayes_fem")

# A constant ∝ h^−a counts as growing above the first a on two levels, or above the second on three
# levels over which it keeps rising.
_CLEAR_GROWTH, _STEADY_GROWTH = 0.15, 0.03


@dataclass(frozen=True)
class Constants:
    """The constants of well-posedness of one discretisation. b is the form of B, and Bm = f.

    Attributes:
        lam: λ = 1 / (nτ²).
        coercivity: The largest c with b(u, u) ≥ c ‖u‖₁². Proposition 4.2 says that c ≥ λ.
        continuity: The least M with b(u, v) ≤ M ‖u‖₁ ‖v‖₁.
        stability: λ ‖m‖₁ / ‖f‖₋₁ for the posterior mean m. By Lax–Milgram it is at most 1.
        assumptions: The best constant in each case of Assumptions 3.1 (3) to (7), by the name of
            the case. Empty for sensors.
        lipschitz: The constants of Theorem 5.1 for data in X^(β−s): of the "mean" in X^(s+β−2ℓ),
            and in the "hellinger" distance. Empty where the theorem does not apply.
    """

    lam: float
    coercivity: Norm
    continuity: Norm
    stability: float
    assumptions: dict[str, Norm]
    lipschitz: dict[str, Norm]


@dataclass(frozen=True)
class ConstantsStudy:
    """The result of `constants_study`.

    Attributes:
        levels: The constants of each level, from coarse to fine.
        growing: The cases of the assumptions whose constant grows like h^−a, with their a.
    """

    levels: list[Constants]
    growing: dict[str, float]


def constants_study(levels: Sequence[Level], journal: Journal = no_journal) -> ConstantsStudy:
    """Compute the constants of well-posedness on each level, and warn of any that grow. Collective.

    Args:
        levels: Those of a `RefinementStudy`, or the first few of them.
        journal: Keeps each level's constants, for a run that is resumed.

    Raises:
        OutsideTheory: If the theory does not cover the model.
    """
    problem = levels[0].problem
    model = paper_model(problem, "a study of the constants")
    found = [
        journal(f"the constants of level {index}", Constants, partial(constants_of, level))
        for index, level in enumerate(levels)
    ]
    sizes, growing = [1 / highest_wavenumber(level.problem.space) for level in levels], {}
    for inequality in inequalities(Exponents.of(problem)) if found[0].assumptions else []:
        name, limit = inequality.name, _high_mode_limit(model, inequality)
        if growth := _growth(sizes, [each.assumptions[name] for each in found], limit):
            growing[name] = growth
            warnings.warn(
                f"the constant of Assumption 3.1 {name} grows under refinement, like "
                f"h^-{growth:.2f} on the finest levels: that case seems not to hold for this model",
                ModelWarning,
                stacklevel=2,
            )
    return ConstantsStudy(found, growing)


def constants_of(level: Level) -> Constants:
    """Compute the constants of well-posedness of one level. Collective."""
    logger.info("the constants on %s unknowns", f"{level.problem.space.size:,}")
    form, posterior, exponents = WeakForm(level), level.posterior, Exponents.of(level.problem)
    weight, model = form.scale.weight, form.model
    is_field = posterior.equations.readings is None
    products = [Product([weight(1)], [weight(1)])]
    if is_field and exponents.has_rate:
        data_index, mean_index = lipschitz_indices(exponents)
        to_rhs = [form.scale.action(each**-1) for each in (model.A, model.C1)]
        to_rhs.append(weight(-data_index))
        products += [Product([weight(mean_index)], to_rhs), Product(to_rhs[::-1], to_rhs)]
    inverse, *by_data = product_norms(form.space, products, form.inverse)
    lipschitz = {}
    if by_data:
        # The squared distance is at most, and for close data equal to, (n/8) ⟨δf, B⁻¹δf⟩.
        hellinger = by_data[1].power(0.5, math.sqrt(posterior.n / 8))
        lipschitz = {"mean": by_data[0], "hellinger": hellinger}
    mean_norm, rhs_norm = form.scale.norms(level.mean, 1), form.scale.norms(form.rhs, -1)
    return Constants(
        posterior.lam,
        inverse.power(-1),
        form.continuity,
        float(posterior.lam * mean_norm / rhs_norm) if rhs_norm else 0.0,
        _assumption_constants(level, model, exponents) if is_field else {},
        lipschitz,
    )


def _assumption_constants(level: Level, model: PaperModel, exponents: Exponents) -> dict[str, Norm]:
    problem, found = level.problem, {}
    for each in inequalities(exponents):
        # The loose tolerance nearly always suffices, but a large power of C0 amplifies the errors.
        for rtol in (1e-4, 1e-10):
            # Each inequality gets its own scale, so that its factorisations are freed after it.
            scale = Scale(problem, rtol, solves=200)
            factors = [scale.action(factor) for factor in _factors(model, each)]
            product = Product([scale.weight(each.target), *factors, scale.weight(-each.source)])
            found[each.name] = product_norms(problem.space, [product])[0]
            if not math.isnan(found[each.name].value):
                break
    return found


def _factors(model: PaperModel, inequality: Inequality) -> list[Operator]:
    operators = {"A": model.A, "C1": model.C1}
    return [operators[name] ** power for name, power in inequality.factors]


def _high_mode_limit(model: PaperModel, inequality: Inequality) -> float:
    """The ratio of the two sides in high modes, where q and r no longer count."""
    weight = model.C0.scale ** ((inequality.source - inequality.target) / 2)
    return math.prod((factor.scale for factor in _factors(model, inequality)), start=weight)


def _growth(sizes: Sequence[float], constants: Sequence[Norm], limit: float) -> float | None:
    """The a with which a constant grows like h^−a; None if it is settling down.

    A bounded constant may rise towards its `limit` in high modes, so only growth past that counts.
    """
    known = [(h, each.value) for h, each in zip(sizes, constants, strict=True) if each.value > 0]
    if len(known) < 2 or known[-1][1] < 1.02 * limit:
        return None
    spacings, values = zip(*known[-3:], strict=True)
    growth = -observed_order(spacings[-2:], values[-2:])
    if len(values) == 2:
        return growth if growth > _CLEAR_GROWTH else None
    keeps_rising = values[2] - values[1] > 0.95 * (values[1] - values[0])
    return growth if growth > _STEADY_GROWTH and keeps_rising else None
