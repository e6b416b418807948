"""Results of format 1 under the names of format 2.

The formats differ for a model with a trend and no forward operator. Format 1 gave `mean`, `std` and
their like to the residual about the trend, and format 2 gives them to the prediction.
"""

from collections.abc import Mapping
from typing import Any

from dolfinx import fem

NOTICE = (
    "in format 1, mean, std, exceedance, the functionals and the samples left out the trend. They "
    "are loaded as those of the residual, and the plain names go to the prediction where it was "
    "saved; summary['renamed'] lists the changes"
)

# The results that were those of the residual, each with a standard error perhaps.
_OF_RESIDUAL = {
    *("mean", "std", "lower", "upper", "exceedance", "std_max", "std_relative", "mean_l2_norm"),
    *("mean_l2", "trace", "functionals"),
}
_FIELD_NAMES = {"mean": "residual", "error": "residual_less_truth"}
_PREDICTIONS = {"prediction": "mean"} | {
    f"prediction_{name}": name for name in ("std", "std_error", "exceedance")
}


def holds_residual(summary: Mapping[str, Any]) -> bool:
    """Whether these results have names whose meaning has changed."""
    problem = summary.get("problem")
    if summary["format_version"] != 1 or not isinstance(problem, dict):
        return False
    return bool(problem.get("prior", {}).get("trend")) and "forward" not in problem


def converted(
    saved: Mapping[str, Any], saved_fields: Mapping[str, fem.Function]
) -> tuple[dict[str, Any], dict[str, fem.Function]]:
    """The summary and the fields of results that hold a residual, with every value kept."""
    field_names = {name: _FIELD_NAMES.get(name, _renamed(name, "state")) for name in saved_fields}
    fields = {field_names[name]: field for name, field in saved_fields.items()}
    for name, field in fields.items():
        field.name = name
    copies = {new: old for old, new in _PREDICTIONS.items() if old in fields}
    fields |= {new: fields[old] for new, old in copies.items()}
    if "prediction" in fields:
        fields["state"] = fields["prediction"]

    # At the points, the names with "state" always had the trend in them.
    points = saved.get("points", {})
    point_names = {name: _renamed(name) for name in points}
    new_points = {point_names[name]: values for name, values in points.items()}
    new_points |= {n.removeprefix("state_"): x for n, x in points.items() if n.startswith("state_")}

    names = {name: _renamed(name, "state") for name in saved}
    renamed = names | {f"points.{old}": f"points.{new}" for old, new in point_names.items()}
    renamed |= field_names
    accuracy = {renamed.get(key, key): how for key, how in saved.get("accuracy", {}).items()}
    copies["points.std"] = "points.state_std"
    accuracy |= {new: accuracy[old] for new, old in copies.items() if old in accuracy}
    summary = {names[name]: value for name, value in saved.items()} | {
        "format_version": 2,
        "saved_format_version": 1,
        "renamed": {old: new for old, new in renamed.items() if old != new},
        "samples_of": "residual",
        "fields": list(fields),
        "points": new_points,
        "accuracy": accuracy,
    }
    return summary, fields


def _renamed(name: str, *prefixes: str) -> str:
    """With "residual_" before a name of the residual's, or one that starts with a prefix."""
    is_residual = name.removesuffix("_error") in _OF_RESIDUAL or name.startswith(prefixes)
    return f"residual_{name}" if is_residual else name
