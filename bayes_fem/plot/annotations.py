"""What a picture says about its fields: their titles, which of them share a scale, and sensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from bayes_fem.plot.view import View

# The ends of the credible bands, and the field that each lies around.
BAND_ENDS = {
    prefix + end: centre
    for prefix, centre in {"": "mean", "state_": "state", "residual_": "residual"}.items()
    for end in ("lower", "upper")
}
_TITLES = {
    "mean": "posterior mean",
    "state": "posterior mean",
    "std": "posterior sd",
    "state_std": "posterior sd",
    "prediction": "prediction, with the trend",
    "prediction_std": "sd of the prediction",
    "residual": "residual, without the trend",
    "residual_std": "sd of the residual",
    "readings": "readings",
    "data": "data",
    "truth": "truth",
    "error": "mean − truth",
}


@dataclass(frozen=True)
class Annotations:
    """The words and marks that go with the fields of a picture.

    Attributes:
        sensors: Points to mark, with a row for each.
        readings: The value at each sensor.
        labels: What the user calls the unknown "u", the "state", and the axes "x", "y", "z", "t".
        titles: Titles to use in place of the usual ones, by the name of the field.
        level: The probability of the credible band.
        threshold: That of the exceedance probability.
        may_be_log: Whether fields that are positive and span a decade get a logarithmic scale.
    """

    sensors: NDArray | None = None
    readings: NDArray | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    titles: Mapping[str, str] = field(default_factory=dict)
    level: float | None = None
    threshold: float | None = None
    may_be_log: bool = False

    @property
    def band(self) -> str:
        """The words for the credible interval."""
        return "credible interval" if self.level is None else f"{100 * self.level:g}% interval"

    def statistic(self, name: str) -> str:
        """What the field of this name shows, such as "posterior sd"."""
        if name in self.titles:
            return literal(self.titles[name])
        if name in BAND_ENDS:
            return f"{name[-5:]} end of the {self.band}"
        if name in ("exceedance", "prediction_exceedance"):
            above = "the threshold" if self.threshold is None else f"{self.threshold:g}"
            return f"probability above {above}"
        if is_sample(name):
            return f"{self.titles.get('sample', 'posterior sample')} {int(name[7:]) + 1}"
        return _TITLES.get(name, literal(name))

    def variable(self, name: str, names: Iterable[str]) -> str:
        """What the user calls the variable behind one of the fields `names`; "" if nothing."""
        name = observed(names) if name in ("data", "readings") else name
        if name in ("state", "state_std", "state_lower", "state_upper"):
            return literal(self.labels.get("state", "" if name in self.titles else "state"))
        if name.startswith("prediction"):
            return literal(self.labels.get("state", self.labels.get("u", "")))
        is_of_u = name in (*_TITLES, *BAND_ENDS, "exceedance") or is_sample(name)
        return literal(self.labels.get("u", "")) if is_of_u else ""

    def axis(self, view: View, index: int) -> str:
        """The label of one of a view's coordinates."""
        own = view.layout.labels[index]
        return literal(self.labels.get(own, own))

    def placed(self, view: View) -> NDArray | None:
        """The sensors in the coordinates of a view."""
        is_moved = self.sensors is not None and view.layout.sensors is not None
        return view.layout.sensors if is_moved else self.sensors


def literal(text: str) -> str:
    """Escape a user's text, so that Matplotlib does not read it as a formula."""
    return text.replace("$", r"\$")


def observed(names: Iterable[str]) -> str:
    """The field that the data are noisy values of."""
    return next((name for name in ("prediction", "state") if name in names), unknown(names))


def unknown(names: Iterable[str]) -> str:
    """The field that the samples vary around."""
    return "residual" if "residual" in names and "mean" not in names else "mean"


def is_sample(name: str) -> bool:
    """Whether the field of this name is a sample."""
    return name.startswith("sample_") and name[7:].isdigit()


def is_sd(name: str) -> bool:
    """Whether the field of this name is a standard deviation."""
    return name == "std" or name.endswith("_std")


def comparable(names: Iterable[str]) -> dict[str, list[str]]:
    """Group the fields that share a scale, under the name of each group's main field."""
    leaders = {"truth": "mean", "data": observed(names)} | BAND_ENDS
    leaders |= dict.fromkeys(filter(is_sample, names), unknown(names))
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(leaders.get(name, name), []).append(name)
    return groups


def finite_values(images: Sequence[NDArray]) -> NDArray:
    """The values of some images inside the mesh, in one row; 0 alone if there are none."""
    values = np.concatenate([image[np.isfinite(image)] for image in images])
    return values if values.size else np.zeros(1)
