"""Whether a problem is well posed: the studies of its constants, judged and put into words."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bayes_fem.studies.checks import ANSWERS, Check, Status, worst
from bayes_fem.studies.constants import ConstantsStudy, constants_on_modes
from bayes_fem.studies.galerkin import GalerkinStep, in_first_modes
from bayes_fem.studies.hierarchy import Level
from bayes_fem.studies.inverse_growth import GrowthStudy, growth_on_modes
from bayes_fem.studies.modal import ModalModel, level_for_modes
from bayes_fem.studies.weak_form import WeakForm
from bayes_fem.theory import Exponents, Inequality, inequalities
from bayes_fem.theory.assumptions import needs_boundary_conditions

logger = logging.getLogger("bayes_fem")

# A ratio that is at most 1 in exact arithmetic, or a defect that is zero, may be off by so much.
_SLACK = 1e-4
# What each of the items 3 to 7 of Assumptions 3.1 says, in plain words.
_ITEM_NAMES = {
    3: "The forward map damps fine detail at the assumed rate",
    4: "The noise is as smooth as assumed",
    5: "The noise is no smoother than assumed",
    6: "The forward map keeps smooth fields smooth",
    7: "The adjoint map takes rough data",
}
# The theorems on continuity and on rates do without this case.
_NOT_NEEDED = "(7) η = 1"


@dataclass(frozen=True)
class WellPosedness:
    """The result of `well_posedness_study`.

    Attributes:
        status: Whether the problem is well posed.
        answer: That, in a word and a sentence or two.
        checks: The findings behind the answer.
        dofs: The number of unknowns of the level that was studied.
        stability: λ ‖m‖₁ / ‖f‖₋₁ on that level. By Lax–Milgram it is at most 1.
        constants: The constants on ever more of its modes.
        growth: How B⁻¹ grows as λ falls; None for sensors, without a rate, or with too few modes.
        galerkin: The Galerkin solutions in its first modes.
    """

    status: Status
    answer: str
    checks: list[Check]
    dofs: int
    stability: float
    constants: ConstantsStudy
    growth: GrowthStudy | None
    galerkin: list[GalerkinStep]

    def __str__(self) -> str:
        return f"Is the problem well posed? {self.answer}"


def well_posedness_study(levels: Sequence[Level]) -> WellPosedness:
    """Run all checks of well-posedness, and say what they mean. Collective.

    Args:
        levels: Those of a `RefinementStudy`. One of them is studied.

    Raises:
        OutsideTheory: If the theory does not cover the model.
    """
    level = level_for_modes(levels)
    logger.info("the checks of well-posedness")
    modal, form = ModalModel.of(level.problem), WeakForm(level)
    constants, stability = constants_on_modes(modal, level.posterior), form.stability
    galerkin = in_first_modes(form, constants.levels[-1].continuity, modal)
    exponents = modal.exponents if level.posterior.equations.readings is None else None
    growth = growth_on_modes(modal) if exponents and exponents.has_rate else None

    cases = inequalities(exponents) if exponents else []
    doubted = {*constants.growing, *constants.unsettled} - {_NOT_NEEDED}
    essential = [
        _uniqueness(constants, exponents),
        _continuity(exponents, [each for each in cases if each.name in doubted]),
    ]
    status = worst(each.status for each in essential)
    reason = next(each.meaning for each in essential if each.status == status)
    if status == "holds":
        reason = "The posterior exists, is unique, and changes little when the data change little."
    checks = essential + [
        _assumption(item, modal, constants, cases) for item in _ITEM_NAMES if cases
    ]
    checks += [_growth(growth)] if growth else []
    return WellPosedness(
        status,
        f"{ANSWERS[status]}. {reason}",
        [*checks, _stability(stability), _weak_form(galerkin)],
        modal.space.whole.size,
        stability,
        constants,
        growth if growth and growth.lams else None,
        galerkin,
    )


def _uniqueness(constants: ConstantsStudy, exponents: Exponents | None) -> Check:
    name, found = "The posterior mean exists and is unique", constants.levels[-1]
    if exponents and exponents.delta < 0:
        meaning = (
            f"The noise is so much smoother than the signal (Δ = {exponents.delta:.3g} is "
            "negative) that the data outweigh the prior in all fine detail, and the weak form is "
            "unbounded. Lower noise.power."
        )
        return Check(name, "fails", meaning)
    meaning = (
        f"The weak form is coercive ({found.coercivity / found.lam:.3g} λ) and bounded "
        f"({found.continuity / found.lam:.3g} λ), so it has exactly one solution."
    )
    return Check(name, "holds", meaning)


def _stability(ratio: float) -> Check:
    name = "The posterior mean is bounded by the data"
    if ratio <= 1 + _SLACK:
        return Check(name, "holds", f"Its norm is {ratio:.2g} of the Lax–Milgram bound.")
    meaning = (
        f"Its norm seems to be {ratio:.2g} times the Lax–Milgram bound. That bound is proved, but "
        "with a very smooth prior this check is lost in rounding errors."
    )
    return Check(name, "undecided", meaning)


def _continuity(exponents: Exponents | None, doubted: Sequence[Inequality]) -> Check:
    name = "The posterior depends continuously on the data"
    if exponents is None:
        return Check(name, "holds", "The readings are finitely many, and each has noise.")
    if not exponents.has_rate:
        cause = f"needs Δ > 2 s0, but Δ = {exponents.delta:.3g} and s0 = {exponents.s0:.3g}"
    elif doubted:
        items = ", ".join(sorted({f"({each.item})" for each in doubted}))
        cause = f"rests on Assumption 3.1 {items}, which could not be confirmed"
    else:
        return Check(name, "holds", "A small change in the data moves it little (Theorem 5.1).")
    meaning = (
        f"The proof that the posterior depends continuously on the data {cause}. The posterior "
        "on each mesh is valid all the same, but no rate of contraction is guaranteed."
    )
    return Check(name, "undecided", meaning)


def _assumption(
    item: int, modal: ModalModel, constants: ConstantsStudy, cases: Sequence[Inequality]
) -> Check:
    """The check of one item of Assumptions 3.1, given the cases of all items."""
    name, last = f"{_ITEM_NAMES[item]} (Assumption {item})", constants.levels[-1]
    own = [each for each in cases if each.item == item]
    doubted = [each for each in own if each.name in [*constants.growing, *constants.unsettled]]
    if not doubted:
        largest = max(last.assumptions[each.name] for each in own)
        return Check(name, "holds", f"Its constant is {largest:.3g} on {last.modes} modes.")
    effect = "The proved rates may not apply."
    if [each.name for each in doubted] == [_NOT_NEEDED]:
        effect = "Nothing here rests on that case, and the proved rates still apply."
    # Growth on few modes is conclusive only where the theory gives a cause for it, and where the
    # other cases show that the modes resolve q and r.
    for each in doubted if len(doubted) < len(own) else []:
        if each.name in constants.growing and (fields := _fields_at_fault(each, modal)):
            meaning = (
                f"At {each.case} its constant grows like h^-{constants.growing[each.name]:.2f}, as "
                f"it does if {fields} is rough or has a slope across the boundary. {effect}"
            )
            return Check(name, "fails", meaning)
    found = f"has not settled on {last.modes} modes: q or r is rough, or the modes are too few"
    if math.isnan(last.assumptions[doubted[0].name]):
        found = "is lost in rounding errors"
    return Check(name, "undecided", f"Its constant ({doubted[0].case}) {found}. {effect}")


def _fields_at_fault(case: Inequality, modal: ModalModel) -> str:
    """Which of q and r vary, and must meet boundary conditions for a case to hold."""
    A, C0, C1 = modal.operators
    needed = needs_boundary_conditions(case, modal.exponents, -C0.order)
    fields = (("q", "A", A), ("r", "C1", C1))
    return " or ".join(name for name, key, each in fields if key in needed and each.variable)


def _growth(growth: GrowthStudy) -> Check:
    name = "Less noise makes the inversion no less stable than proved"
    if not growth.lams:
        return Check(name, "undecided", "The meshes have too few modes; add a finer level.")
    share = max(each.share_of_bound for each in growth.cases.values())
    if share <= 1 + _SLACK:
        meaning = f"The norms of B⁻¹ reach {share:.2g} of the bounds of Propositions 6.1 and 6.2."
        return Check(name, "holds", meaning)
    return Check(name, "undecided", "Rounding errors hide the norms of B⁻¹ or their bounds.")


def _weak_form(steps: Sequence[GalerkinStep]) -> Check:
    name, defect = "The computed mean solves the weak form", max(x.orthogonality for x in steps)
    if defect <= _SLACK:
        return Check(name, "holds", f"Galerkin orthogonality is met to {defect:.0e}.")
    meaning = (
        f"Galerkin orthogonality is met only to {defect:.0e}. With very precise data or a very "
        "smooth prior, that may be the rounding error of this check."
    )
    return Check(name, "undecided", meaning)
