"""How B⁻¹ = (A⁻¹C1⁻¹A⁻¹ + λC0⁻¹)⁻¹ grows as λ → 0, and the norms in which data act continuously."""

from bayes_fem.theory.exponents import Exponents, OutsideTheory


def inverse_growth(exponents: Exponents, source: float, target: float) -> float:
    """The a in ‖B⁻¹f‖_target ≲ λ^−a ‖f‖_(−source).

    Proposition 6.1 has the targets β − 2ℓ, 0 and 1, and the others follow by interpolation. The
    bounds of Proposition 6.2 on C0^(−s/2) B⁻¹ C0^(−s/2) are the same ones; its norm on X is the
    case source = target = s.
    """
    return (exponents.theta(source) + exponents.theta(target)) / 2


def trace_growth(exponents: Exponents) -> float:
    """The a in tr B⁻¹ ≲ λ^−a: Proposition 6.2, in the limit of the least s that it allows."""
    exponents.require_prior()
    return exponents.theta(max(exponents.s0, exponents.weakest_index))


def lipschitz_indices(exponents: Exponents, epsilon: float | None = None) -> tuple[float, float]:
    """Theorem 5.1: the indices of the spaces of the data and of the mean, β − s and s + β − 2ℓ.

    Here s = s0 + ε, and ε is by default half of what the theorem allows.
    """
    exponents.require_rate()
    limit = min(exponents.delta - 2 * exponents.s0, 1 - exponents.s0)
    epsilon = limit / 2 if epsilon is None else epsilon
    if not 0 < epsilon < limit:
        raise OutsideTheory(f"Theorem 5.1 needs 0 < ε < {limit:g}, not ε = {epsilon:g}")
    s = exponents.s0 + epsilon
    return exponents.beta - s, s + exponents.weakest_index
