"""The rules that tie the tables of a problem file to each other.

Each check takes a `ProblemSpec`, and raises a `ValueError` whose message starts with a key.
"""

import keyword
from collections.abc import Iterable
from typing import Any

from bayes_fem.app.problem_file.data import SetTable
from bayes_fem.app.problem_file.forward import STATE, EquationTable
from bayes_fem.app.problem_file.noise import CORRELATION_KEYS
from bayes_fem.app.problem_file.nonlinear_rules import check_term
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError
from bayes_fem.io.expressions import RESERVED_NAMES, Expression

_NEEDS_TIME = "needs forward.capacity, or prior.time_range for kriging in space and time"


def without_added_u(document: Any) -> Any:
    """Rewrite a file whose only u is in `source = "u + f"` as the same file with `source = "f"`.

    Such a u is added to the source anyway, and the operator A then has quicker solvers.
    """
    try:
        forward = document["forward"]
        if "unknowns" in document or "experiments" in document:
            return document
        terms = list(
            EquationTable.model_validate(
                {k: forward[k] for k in forward if k in EquationTable.model_fields}
            ).terms()
        )
        parsed = [(term, Expression(term.formula, "xyztu")) for term in terms]
    except (KeyError, TypeError, ValueError):
        # Validation reports the fault, with its key.
        return document
    sources = {term.group: each for term, each in parsed if term.key == "source"}
    is_elsewhere = any("u" in each.names for term, each in parsed if term.key != "source")
    if is_elsewhere or not sources or any(each.slope("u") != 1 for each in sources.values()):
        return document
    known = {group: each.at_zero("u") for group, each in sources.items()}
    forward = {key: value for key, value in forward.items() if key != "source"}
    if None not in known:
        forward["source"] = {group: each.text for group, each in known.items()}
    elif known[None].constant != 0:
        forward["source"] = known[None].text
    return document | {"forward": forward}


def check_model(problem: Any) -> None:
    """Check the unknowns, the equation and the experiments."""
    _check_names(problem)
    tables = {"forward": problem.forward} if problem.forward else {}
    tables |= {f"experiments.{name}": each for name, each in problem.experiments.items()}
    for place, table in tables.items():
        if table.given("capacity", "initial") and not problem.is_transient:
            raise ValueError(f"{place}: capacity and initial need forward.capacity")
        for term in table.terms():
            key = f"{place}.{term.place}"
            found = _parsed(key, term.formula, ["t", *problem.priors, STATE])
            if "t" in found.names and not problem.is_transient:
                raise ValueError(
                    f"{key}: t needs forward.capacity, without which the model is steady"
                )
            check_term(key, term, found, problem.priors)
    if problem.forward and problem.forward.guess is not None and problem.is_transient:
        raise ValueError("forward.guess: it is for a steady state; in time, initial is the start")
    for name in problem.priors:
        _check_unknown(problem, name)
    if problem.forward and problem.forward.has_powers and not problem.has_plain_model:
        key = next(iter(problem.keys_with_other_operators()), "forward.q")
        raise ValueError(f"forward: with {key}, power and outer_power must be 1")
    if problem.mesh.outline and problem.mesh.size is None and not problem.prior.is_matern:
        raise ValueError("mesh: outline needs size, the length of the cells' edges")


def _check_names(problem: Any) -> None:
    for name, table in problem.unknowns.items():
        is_name = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
        if not is_name or name in RESERVED_NAMES | {*"xyzt", "state", *problem.grids}:
            raise ValueError(f"unknowns: {name!r:.60} cannot name an unknown in an expression")
        if table.trend:
            raise ValueError(f"unknowns.{name}.trend: it belongs in [prior]")
    if "u" in problem.unknowns and problem.prior.model_fields_set - {"trend"}:
        raise ValueError("unknowns.u: [prior] is the prior of u already")
    if not problem.forward and (keys := problem.given("unknowns", "experiments")):
        raise ValueError(f"{keys[0]}: it needs [forward]")


def _check_unknown(problem: Any, name: str) -> None:
    table, key, terms = problem.priors[name], problem.prior_key(name), problem.terms_with(name)
    if not terms and name in problem.unknowns:
        raise ValueError(
            f"{key}: {name} appears nowhere in [forward]; write it in the expression where it acts"
        )
    if isinstance(table.mean, float | str):
        _parsed(f"{key}.mean", table.mean, ["t"] * table.varies)
    if table.varies and problem.forward and not problem.is_transient:
        raise ValueError(f"{key}.time_range: with [forward] it needs forward.capacity")
    if table.varies and any(term.key == "initial" for _, term in terms):
        raise ValueError(f"{key}.time_range: {name} is the initial state, which has only one time")
    if table.varies and len(problem.priors) > 1:
        raise ValueError(f"{key}.time_range: an unknown that varies in time must be the only one")
    if isinstance(table.anisotropy, str) and (table.varies or len(problem.priors) > 1):
        raise ValueError(f"{key}.anisotropy: it can be fitted only for a single, steady unknown")


def check_data(problem: Any) -> None:
    """Check the sets of data, their noise and what is to be fitted to them."""
    data, noise = problem.data, problem.noise
    if data.sensors and not noise.is_white:
        raise ValueError("noise: power and r colour a field; sensors take correlation_length")
    for name, table in data.sets.items():
        _check_set(problem, name, table)
    if problem.needs_noise_level and not (data.sets or noise.has_level or noise.size_key):
        raise ValueError("noise.n is missing")
    if not noise.is_white and (others := problem.keys_with_other_operators()):
        raise ValueError(f"noise: power and r do not go with {others[0]}")
    if noise.has_level and data.sets and all(problem.errors_of(x) is not noise for x in data.sets):
        raise ValueError("noise: every set of data has a noise level of its own, so leave this out")
    _check_truth(problem)
    kinds = {each.kind for each in data.sets.values()}
    if problem.mesh.is_around_points and not kinds & {"sensors", "gradients", "rays"}:
        raise ValueError("mesh: give cells, file or outline; only sensors can do without, or rays")
    for_readings = [
        *(f'noise.{key} = "fit"' for key in noise.fitted if problem.needs_noise_level),
        *(f"noise.{key}" for key in noise.given(*CORRELATION_KEYS)),
        *(['output.compute: "loo"'] if "loo" in problem.output.compute else []),
    ]
    if for_readings and kinds <= {"field"}:
        raise ValueError(f"{for_readings[0]} needs data.sensors")
    if problem.prior.trend and not data.sensors:
        raise ValueError("prior.trend needs data.sensors")
    if problem.prior.trend and len(data.sets) > 1 and not problem.forward:
        raise ValueError("prior.trend: only data.sensors would see it, and not the other data")
    if len(data.sets) > 1 and (keys := noise.given(*CORRELATION_KEYS)):
        raise ValueError(
            f"noise.{keys[0]}: with several sets of data, it belongs in one [data.NAME]"
        )
    _check_hyperprior(problem)


def _check_set(problem: Any, name: str, table: SetTable) -> None:
    place, errors = problem.data.key_of(name, "."), problem.errors_of(name)
    place, is_simulated = place.rstrip("."), problem.data.truth is not None
    _check_view(problem, place, table.of or "state", table.experiment, table.time)
    if table.kind == "field":
        if table.given("expression", "field") and is_simulated:
            raise ValueError(
                f"{place}: with data.truth all data are simulated, so leave out the field"
            )
        if not (table.given("expression", "field") or is_simulated):
            raise ValueError(
                f"{place}: give expression, field, or another kind of data such as sensors"
            )
        if problem.needs_noise_level and not errors.has_level:
            raise ValueError("noise.n is missing" if place == "data" else f"{place}.n is missing")
        if errors.fitted and len(problem.data.sets) + len(table.fitted) > 1:
            raise ValueError(f"{place}: the noise level of a field cannot be fitted; give it n")
    if (keys := table.given(*CORRELATION_KEYS)) and table.kind in ("field", "averages", "fluxes"):
        raise ValueError(f"{place}.{keys[0]}: it goes with sensors, gradients or rays")
    has_times = table.file_name is not None and table.kind != "field"
    if problem.varies(table.of) and table.time is None and not has_times:
        raise ValueError(f"{place}.time is missing: what these data read varies in time")
    if table.kind == "fluxes" and (
        not problem.forward or problem.is_transient or table.of in problem.priors
    ):
        raise ValueError(
            f"{problem.data.key_of(name)}: fluxes are those of the state of a steady [forward]"
        )
    groups = getattr(table, table.kind)
    if isinstance(groups, dict) and None in groups.values() and problem.needs_sensor_values:
        raise ValueError(
            f"{problem.data.key_of(name)}: give each group a value, or give data.truth"
        )
    if table.noise_sd and not is_simulated:
        raise ValueError(f"{place}: noise_sd is the noise of simulated data; the errors' is sd")
    if errors.fitted and is_simulated and table.noise_sd is None:
        raise ValueError(f"{place}.noise_sd is missing: simulated data need a known noise level")


def _check_truth(problem: Any) -> None:
    if (truth := problem.data.truth) is None:
        return
    names = list(problem.priors)
    truths = truth if isinstance(truth, dict) else {names[0]: truth}
    if set(truths) != set(names):
        example = ", ".join(f"{name} = ..." for name in names)
        raise ValueError(f"data.truth: give one for each unknown, as in {{{example}}}")
    for name, each in truths.items():
        key = f"data.truth.{name}" if isinstance(truth, dict) else "data.truth"
        if not isinstance(each, list):
            _parsed(key, each, ["t"] * problem.varies(name))
        elif not problem.priors[name].zones:
            raise ValueError(
                f"{key}: should be a number or an expression in quotes, not {each!r:.60}"
            )


def _check_hyperprior(problem: Any) -> None:
    if (table := problem.hyperprior) is None:
        return
    name = next(iter(problem.priors))
    home, scale = problem.prior_key(name), problem.priors[name].scale_key
    unknown = [scale] * (problem.scale == FIT) + ["noise_sd"] * problem.fits_noise
    if len(problem.priors) > 1 and (not unknown or table.given("tau", "sd")):
        raise ValueError(
            'hyperprior: with several unknowns it covers only a noise level that is "fit"'
        )
    if not unknown:
        raise ValueError(f'hyperprior: it needs {home}.{scale} or noise.sd to be "fit"')
    for key in table.given("tau", "sd", "noise_sd"):
        if key not in unknown:
            needed = "noise.sd" if key == "noise_sd" else f"{home}.{key}"
            raise ValueError(f'hyperprior.{key}: it needs {needed} to be "fit"')
    if table.noise_sd and (len(problem.data.sets) > 1 or problem.experiments):
        raise ValueError("hyperprior.noise_sd: several sets of data have no common noise level")
    if gaussian_only := {"spc", "evidence"} & set(problem.output.compute):
        raise ValueError(f'output.compute: "{min(gaussian_only)}" does not go with hyperprior')


def check_output(problem: Any) -> None:
    """Check that the results which are asked for exist in this model."""
    output = problem.output
    if output.grid_size and not output.grid:
        raise ValueError('output.grid_size: it goes with grid = "tif", "nc" or "asc"')
    if isinstance(output.grid_size, str) and output.grid_size not in problem.grids:
        raise ValueError("output.grid_size: should be a length, or a name in [grids]")
    labelled = [*problem.priors, STATE, *"xyzt", *EquationTable.model_fields]
    if unknown := [name for name in output.labels if name not in labelled]:
        raise ValueError(f"output.labels: {unknown[0]!r:.60} is none of {', '.join(labelled)}")
    if "spc" in output.compute and problem.data.truth is None:
        raise ValueError('output.compute: "spc" needs data.truth')
    if "spc" in output.compute and problem.prior.trend:
        raise ValueError('output.compute: "spc" is not defined for sensors with a trend')
    has_field = any(each.kind == "field" for each in problem.data.sets.values())
    if "evidence" in output.compute and problem.prior.trend and has_field:
        raise ValueError('output.compute: "evidence" does not go with both a trend and a field')
    if output.times and not problem.is_timed:
        raise ValueError(f"output.times: it {_NEEDS_TIME}")
    if output.times and problem.is_transient and min(output.times) < 0:
        raise ValueError(f"output.times: {min(output.times):g} is before the start, t = 0")
    _check_view(problem, "output", "state", output.experiment, None)
    for name, table in output.functionals.items():
        if table.of not in (*problem.priors, STATE) and not problem.is_gaussian:
            # `nonlinear_rules` checks the integrals of physical quantities.
            continue
        place = f"output.functionals.{name}"
        for time in table.times or [None]:
            _check_view(problem, place, table.of, table.experiment, time)
        if isinstance(table.time, list) and table.of == STATE and problem.is_transient:
            raise ValueError(f"{place}.time: a period is for an unknown; the state takes one time")
        if table.of == "state" and problem.is_transient and table.time is None:
            raise ValueError(f"{place}.time is missing: the state varies in time")


def _check_view(
    problem: Any, place: str, of: str, experiment: str | None, time: float | None
) -> None:
    """Check the keys `of`, `experiment` and `time` of the table at a `place`."""
    if of not in (names := [*problem.priors, "state"]):
        raise ValueError(f"{place}.of: should be {' or '.join(map(repr, names))}, not {of!r:.60}")
    if experiment is not None and experiment not in problem.experiments:
        known = ", ".join(map(repr, problem.experiments)) or "none"
        raise ValueError(
            f"{place}.experiment: {experiment!r:.60} is not in [experiments], which has {known}"
        )
    if time is not None and not problem.varies(of):
        cause = f"{of} does not vary in time" if problem.is_timed else f"it {_NEEDS_TIME}"
        raise ValueError(f"{place}.time: {cause}")
    if time is not None and time < 0 and problem.is_transient:
        raise ValueError(f"{place}.time: {time:g} is before the start, t = 0")


def _parsed(key: str, formula: float | str, names: Iterable[str]) -> Expression:
    try:
        return Expression(formula, ("x", "y", "z", *names))
    except InputError as error:
        raise ValueError(f"{key}: {error}") from None
