"""Say what the theory predicts for a problem file, without solving it."""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from mpi4py import MPI

from bayes_fem.app.building.given_mesh import build_mesh
from bayes_fem.app.commands import arguments as shared
from bayes_fem.app.problem_file.keys import ModelOnlySpec
from bayes_fem.app.problem_file.reader import read_problem_file
from bayes_fem.app.problem_file.values import fixed
from bayes_fem.io.expressions import Expression
from bayes_fem.theory import (
    DiagonalRate,
    Exponents,
    GeneralRate,
    OutsideTheory,
    Poster,
    assumptions,
)

_TITLES = {
    "general": "For any operators (Theorems 2.2 and 2.3): upper bounds",
    "diagonal": "If the operators commute: sharp rates",
    "fixed_tau": "If the operators commute and τ is fixed",
}
_NOT_DIAGONAL = {"outside": "q or r varies, so the operators do not commute"}
_NOT_A_FIELD = {"outside": "the theory is for an observed field, not for a fixed set of sensors"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the arguments of `bayes-fem rates`."""
    shared.add_problem(parser)
    shared.add_gamma(parser)
    shared.add_etas(parser)
    parser.add_argument(
        "--n", type=shared.positive, help="the precision to give τ, λ and ε for; by default noise.n"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def run(arguments: argparse.Namespace, comm: MPI.Comm) -> None:
    """Print the theory's assumptions and rates for the problem, as text or JSON. Collective."""
    file = read_problem_file(arguments.problem, comm, ModelOnlySpec)
    forward, noise, gamma = file.problem.forward, file.problem.noise, arguments.gamma
    dimension = len(file.problem.mesh.cells or ()) or build_mesh(file, comm).mesh.topology.dim
    alpha = fixed(file.problem.prior.alpha)
    power = forward.power * forward.outer_power if forward else 0
    exponents = Exponents.of_powers(dimension, alpha, power, noise.power)
    varying = [
        isinstance(field, dict) or Expression(field).constant is None
        for field in (forward.q if forward else 0, noise.r)
    ]
    n = arguments.n or noise.precision
    etas = sorted({exponents.weakest_index, 0.0, 1.0}) if arguments.eta is None else arguments.eta
    rates: dict[str, Callable[[], GeneralRate | DiagonalRate]] = {
        "general": lambda: GeneralRate.for_truth(exponents, gamma),
        "diagonal": lambda: DiagonalRate(exponents, gamma),
        "fixed_tau": lambda: DiagonalRate(exponents, gamma, fixed_tau=True),
    }
    found = {name: _or_reason(_rate, make, n, etas) for name, make in rates.items()}
    if any(varying):
        found |= dict.fromkeys(["diagonal", "fixed_tau"], _NOT_DIAGONAL)
    if file.problem.data.sensors:
        found = dict.fromkeys(rates, _NOT_A_FIELD)
    items = assumptions(exponents, alpha, *varying)
    report = {
        "dimension": dimension,
        **asdict(exponents),
        "delta": exponents.delta,
        "gamma": gamma,
        "n": n,
        "assumptions": [asdict(each) | {"status": each.status} for each in items],
        "assumed": _unchecked(varying, gamma, is_box=bool(file.problem.mesh.cells)),
        **found,
        "poster": _or_reason(_poster, exponents, gamma),
    }
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))


def _unchecked(varying: Sequence[bool], gamma: float, is_box: bool) -> list[str]:
    """Return what the rates rest on that is taken on trust, in whole sentences."""
    found = [f"The truth lies in X^{gamma:g}, as --gamma says."]
    for name, varies in zip("qr", varying, strict=True):
        if varies:
            found.append(
                f"The field {name} is smooth and not negative. Its values are not looked at; "
                "with a jump or a kink in it, the items marked as assumed may fail."
            )
    if any(varying) and not is_box:
        found.append("The domain has no re-entrant corner, at which those items may fail too.")
    return found


def _or_reason(work: Callable[..., dict[str, Any]], *inputs: Any) -> dict[str, Any]:
    """Return `work(*inputs)`, or else the reason why the theory does not apply."""
    try:
        return work(*inputs)
    except OutsideTheory as reason:
        return {"outside": str(reason)}


def _rate(
    make: Callable[[], GeneralRate | DiagonalRate], n: float | None, etas: Sequence[float]
) -> dict[str, Any]:
    rate = make()
    return {
        "exponent": rate.exponent,
        "tau_exponent": rate.tau_exponent,
        "lambda_exponent": rate.lam_exponent,
        "saturation": rate.saturation,
        "log_factor": isinstance(rate, DiagonalRate) and rate.has_log_factor,
        "at_n": n and {"tau": rate.tau(n), "lambda": rate.lam(n), "epsilon": rate.radius(n)},
        "mean_error": [
            {"eta": eta} | _or_reason(lambda eta: {"exponent": rate.mean_error_exponent(eta)}, eta)
            for eta in etas
        ],
    }


def _poster(exponents: Exponents, gamma: float) -> dict[str, Any]:
    poster = Poster.of(exponents)
    return asdict(poster) | {"delta": poster.delta, "gamma": gamma / poster.paper_gamma(1)}


def _lines(report: dict[str, Any]) -> Iterator[str]:
    exponents = "s0 = {s0:.4g}, ℓ = {ell:.4g}, β = {beta:.4g}, Δ = {delta:.4g}".format(**report)
    yield f"d = {report['dimension']}, {exponents}, γ = {report['gamma']:g}"
    yield "\nAssumptions 3.1"
    for each in report["assumptions"]:
        yield "  ({item}) {status:7}  {statement}: {reason}".format(**each)
    yield "\nAssumed, and not checked"
    yield from (f"  {sentence}" for sentence in report["assumed"])
    if any(each["assumed"] for each in report["assumptions"]):
        yield "  bayes-fem refine measures the constants of the items marked as assumed."
    for name, title in _TITLES.items():
        yield f"\n{title}"
        yield from (f"  {line}" for line in _rate_lines(report[name], report["n"]))
    yield "\nIn the poster's letters"
    letters = (
        "α′ = {alpha:.4g}, ℓ′ = {ell:.4g}, β′ = {beta:.4g}, Δ′ = {delta:.4g}, γ′ = {gamma:.4g}"
    )
    yield "  " + (report["poster"].get("outside") or letters.format(**report["poster"]))


def _rate_lines(rate: dict[str, Any], n: float | None) -> Iterator[str]:
    if "outside" in rate:
        yield f"No rate: {rate['outside']}."
        return
    laws = {"ε_n": "exponent", "τ": "tau_exponent", "λ": "lambda_exponent"}
    yield ", ".join(f"{symbol} = {_power_of_n(rate[key])}" for symbol, key in laws.items()) + (
        ", up to a factor log n" if rate["log_factor"] else ""
    )
    if n:
        values = "ε_n = {epsilon:.4g}, τ = {tau:.4g}, λ = {lambda:.4g}".format(**rate["at_n"])
        yield f"at n = {n:g}, up to constant factors: {values}"
    for each in rate["mean_error"]:
        norm = f"E‖m − u†‖² in X^{each['eta']:.4g}"
        if "outside" in each:
            yield f"{norm}: no rate, since {each['outside']}"
        else:
            stalls = ", so it need not vanish" if each["exponent"] < 1e-12 else ""
            yield f"{norm} ≲ {_power_of_n(each['exponent'])}{stalls}"
    yield f"no improvement beyond γ = {rate['saturation']:.4g}"


def _power_of_n(decay: float) -> str:
    return "1" if abs(decay) < 1e-12 else f"n^{-decay:.4g}"
