"""The rules for a posterior that is not Gaussian. They fail as those of `rules` do."""

from collections.abc import Collection
from typing import Any

from bayes_fem.app.problem_file.forward import STATE, Term
from bayes_fem.app.problem_file.noise import CORRELATION_KEYS, LIKELIHOOD_KEYS
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.io.expressions import Expression

COUNTED = {"poisson": "rate", "binomial": "probability"}
"""For each likelihood of counts, the name of the physical quantity behind them."""
_STEPS = {
    "Lt",
    "LtE",
    "Gt",
    "GtE",
    "Eq",
    "NotEq",
    "And",
    "Or",
    "Not",
    "Mod",
    "sign",
    "floor",
    "ceil",
}


def check_term(key: str, term: Term, found: Expression, unknowns: Collection[str]) -> None:
    """Check that an expression of the equation has a derivative, and may hold what it holds."""
    if STATE in found.names and (term.key == "initial" or term.role == "dirichlet"):
        raise ValueError(f"{key}: this gives the state, so it cannot depend on {STATE}")
    for name in (*unknowns, STATE):
        if _jumps(found, name):
            raise ValueError(
                f"{key}: {found.text!r:.60} has a condition or a step in {name}, which gives the "
                f"search no derivative to follow. Write a smooth step, as in "
                f'"level_set({name}, 1, 10, 0.1)", which goes from 1 to 10 within about 0.1 of '
                f"{name} = 0; or max, min or abs for a kink"
            )


def _jumps(formula: Expression, name: str) -> bool:
    """Whether a variable is an operand of a step, or is in the condition of a choice."""

    def combined(operation: str, operands: list[tuple[bool, bool]]) -> tuple[bool, bool]:
        holds, jumps = zip(*operands, strict=True)
        is_step = holds[0] if operation == "where" else operation in _STEPS and any(holds)
        return any(holds), any(jumps) or is_step

    return formula.translated(lambda leaf: (leaf == name, False), combined)[1]


def check_likelihoods(problem: Any) -> None:
    """Check that each set of data can have its likelihood, and that each key is used."""
    data, noise = problem.data, problem.noise
    chosen = {name: problem.likelihood_of(name) for name in data.sets}
    for name, table in data.sets.items():
        place, own = data.key_of(name, ".").rstrip("."), chosen[name]
        try:
            table.check_likelihood(own.likelihood)
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        if own.likelihood != "gaussian" and table.kind == "field":
            raise ValueError(f"{place}.likelihood: the noise on a field is Gaussian")
        if own.likelihood != "gaussian" and (keys := noise.given(*CORRELATION_KEYS)):
            raise ValueError(f"noise.{keys[0]}: it is for Gaussian errors, unlike those of {place}")
        for role in table.columns.named:
            if LIKELIHOOD_KEYS.get(role, own.likelihood) != own.likelihood:
                needed = LIKELIHOOD_KEYS[role]
                raise ValueError(f'{place}.columns.{role}: it goes with likelihood = "{needed}"')
            if role == "sd" and own.size_key:
                raise ValueError(f"{place}.columns.sd: counts have no sd of their own")
    used = {each.likelihood for each in chosen.values()}
    if chosen and noise.likelihood not in {"gaussian", *used}:
        raise ValueError(
            f'noise.likelihood: no data take "{noise.likelihood}", which is for measurements such '
            "as data.sensors; the noise on a field is Gaussian"
        )
    if data.noise_sd and all(each.size_key for each in chosen.values()):
        raise ValueError("data.noise_sd: simulated counts have no sd of their own")


def check_inference(problem: Any) -> None:
    """Check that the results which are asked for exist for this posterior and this method."""
    _check_physical_names(problem)
    if problem.is_gaussian:
        return
    if "spc" in problem.output.compute:
        raise ValueError('output.compute: "spc" needs a linear model and Gaussian errors')
    if problem.is_sampled and "trace" in problem.output.compute:
        raise ValueError('output.compute: "trace" goes with inference.method = "laplace"')
    if problem.hyperprior and (problem.scale != FIT or problem.hyperprior.noise_sd):
        raise ValueError(
            "hyperprior: with a nonlinear model, or errors that are not Gaussian, it covers only "
            'the sd or tau of a single unknown, which must be "fit"'
        )
    if problem.is_sampled and problem.hyperprior:
        raise ValueError(
            'hyperprior: it goes with inference.method = "laplace"; "mcmc" holds the values that '
            'are "fit" at their best'
        )


def linear_functionals(problem: Any) -> dict[str, Any]:
    """The entries of `output.functionals` that integrate an unknown or the state."""
    tables = problem.output.functionals.items()
    return {name: each for name, each in tables if each.of in (*problem.priors, STATE)}


def physical_names(problem: Any) -> dict[str, str]:
    """The physical quantity that each key of `[output]` asks for, by the full key."""
    output, linear = problem.output, linear_functionals(problem)
    tables = ((name, each) for name, each in output.functionals.items() if name not in linear)
    found = {f"output.functionals.{name}.of": each.of for name, each in tables}
    return found | {f"output.thresholds.{name}": name for name in output.thresholds}


def _check_physical_names(problem: Any) -> None:
    """Refuse a misspelt name before the solve. The full names are known only with the mesh."""
    if problem.output.thresholds and not problem.output.has_point_std:
        raise ValueError('output.thresholds: it needs "std" or "point_std" in compute')
    likelihoods = {problem.likelihood_of(name).likelihood for name in problem.data.sets}
    titles = {term.title for _, term in problem.nonlinear_terms}
    titles |= {COUNTED[each] for each in likelihoods & COUNTED.keys()}
    for key, name in physical_names(problem).items():
        if not any(f"_{title}_" in f"_{name}_" for title in titles):
            raise ValueError(
                f"{key}: {name!r:.60} is no physical quantity of this model, which has "
                f"{', '.join(sorted(titles)) or 'none'}; "
                + ("output.threshold is for" if "thresholds" in key else "other names are")
                + f" {', '.join([*problem.priors, *[STATE] * ('functionals' in key)])}"
            )
