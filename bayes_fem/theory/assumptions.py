"""Assumptions 3.1: what they say for a model, and which are known to hold."""

import math
from dataclasses import dataclass
from typing import Literal

from bayes_fem.theory.exponents import ROUNDING, Exponents

type Factor = tuple[Literal["A", "C1"], float]
"""An operator of the model, and a power of it."""

_WHITENED_FORWARD: tuple[Factor, ...] = (("C1", -0.5), ("A", -1))
# Multiplication by a smooth field keeps the domain of A0^t for |t| below this. Beyond it the
# field must meet boundary conditions, the first being a zero normal derivative.
_FREE_OF_BOUNDARY_CONDITIONS = 1.25


@dataclass(frozen=True)
class Inequality:
    """One case of an item of Assumptions 3.1: ‖F u‖_target ≲ ‖u‖_source.

    Attributes:
        item: Its number, from 3 to 7.
        case: Says which case it is, such as "s = 1".
        factors: F is their product, in the order of a formula.
        source, target: The indices t of the two norms ‖·‖_t.
    """

    item: int
    case: str
    factors: tuple[Factor, ...]
    source: float
    target: float

    @property
    def name(self) -> str:
        """The item and the case, as results give them: "(5) s = 1"."""
        return f"({self.item}) {self.case}"


@dataclass(frozen=True)
class Assumption:
    """Whether one item of Assumptions 3.1 holds for a model.

    Attributes:
        item: Its number, from 1 to 7.
        statement: What it says.
        holds: None if that depends on q or r in ways that have not been checked.
        reason: Why, in words.
        assumed: What q and r must be like for it to hold, none of which has been checked.
    """

    item: int
    statement: str
    holds: bool | None
    reason: str
    assumed: tuple[str, ...] = ()

    @property
    def status(self) -> Literal["holds", "fails", "assumed"]:
        """Whether the assumption holds, fails or is assumed, as a word."""
        return "assumed" if self.holds is None else "holds" if self.holds else "fails"


def inequalities(exponents: Exponents) -> list[Inequality]:
    """Items 3 to 7 at the ends of their ranges, which bound the cases between by interpolation.

    Item 7 is also given at η = β − 2ℓ + s0, the only case that the rates rest on.
    """
    s0, beta, weakest = exponents.s0, exponents.beta, exponents.weakest_index
    rhos = (math.ceil(beta - s0 - 1 - ROUNDING), beta - s0)
    etas = [eta for eta in (weakest, weakest + s0) if eta < 1] + [1.0]
    return [
        Inequality(3, "upper", _WHITENED_FORWARD, weakest, 0),
        Inequality(3, "lower", (("A", 1), ("C1", 0.5)), 0, weakest),
        *(Inequality(4, f"ρ = {rho:.3g}", (("C1", 0.5),), rho - beta, rho) for rho in rhos),
        *(Inequality(5, f"s = {s:.3g}", (("C1", -0.5),), beta - s, -s) for s in (s0, 1)),
        *(Inequality(6, f"s = {s:.3g}", _WHITENED_FORWARD, s + weakest, s) for s in (s0, 1)),
        *(
            Inequality(7, f"η = {eta:.3g}", (("A", -1), ("C1", -1)), beta + weakest - eta, -eta)
            for eta in etas
        ),
    ]


_STATEMENTS = {
    3: "‖C1^(−1/2) A⁻¹u‖ ≍ ‖u‖_(β−2ℓ)",
    4: "‖C1^(1/2) u‖_ρ ≲ ‖u‖_(ρ−β)",
    5: "‖C1^(−1/2) u‖_(−s) ≲ ‖u‖_(β−s)",
    6: "‖C1^(−1/2) A⁻¹u‖_s ≲ ‖u‖_(s+β−2ℓ)",
    7: "‖A⁻¹C1⁻¹u‖_(−η) ≲ ‖u‖_(2β−2ℓ−η)",
}


def assumptions(
    exponents: Exponents, alpha: float, q_varies: bool = False, r_varies: bool = False
) -> list[Assumption]:
    """Judge all seven items of Assumptions 3.1.

    The model is C0 = A0^−alpha, A = A0^(ℓα) + q and C1 = (A0^(βα/2) + r)⁻². `q_varies` and
    `r_varies` say which of the fields are not constant. An item with such a field is never found
    to hold, since that depends on the field's smoothness.
    """
    s0, delta = exponents.s0, exponents.delta
    found = [
        Assumption(1, "tr C0^s is finite for s > s0, and s0 < 1", s0 < 1, f"s0 = {s0:g}"),
        Assumption(2, "Δ > 2 s0", delta > 2 * s0 + ROUNDING, f"Δ = {delta:g}, 2 s0 = {2 * s0:g}"),
    ]
    fields = {"A": "q" if q_varies else "", "C1": "r" if r_varies else ""}
    for item, statement in _STATEMENTS.items():
        cases = [each for each in inequalities(exponents) if each.item == item]
        assumed = [f"{fields[name]} is smooth" for name, _ in cases[0].factors if fields[name]]
        assumed += [
            f"for {each.case}, {fields[name]} meets boundary conditions, the first being a zero "
            "normal derivative"
            for each in cases
            for name in needs_boundary_conditions(each, exponents, alpha)
            if fields[name]
        ]
        reason = f"if {'; '.join(assumed)}" if assumed else "the operators in it commute"
        found.append(Assumption(item, statement, None if assumed else True, reason, tuple(assumed)))
    return found


def needs_boundary_conditions(
    inequality: Inequality, exponents: Exponents, alpha: float
) -> list[str]:
    """Which of "A" and "C1" need a field that meets boundary conditions, for C0 = A0^−alpha."""
    index, names = alpha * inequality.source / 2, []
    for name, power in reversed(inequality.factors):
        # Each step is A0^order + field, or its inverse; `index` counts powers of A0.
        order, steps = (
            (alpha * exponents.ell, power)
            if name == "A"
            else (alpha * exponents.beta / 2, -2 * power)
        )
        for _ in range(round(abs(steps))):
            rough = index - order if steps > 0 else index
            # The field maps the smoother space to the rougher, so any index between them will do.
            if max(rough, -rough - order) >= _FREE_OF_BOUNDARY_CONDITIONS - ROUNDING:
                names.append(name)
            index -= math.copysign(order, steps)
    return list(dict.fromkeys(names))
