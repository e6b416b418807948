"""The contract by which every prior and posterior is drawn and saved."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from bayes_fem.errors import InputError
from bayes_fem.hooks import Hooks
from bayes_fem.model.forward import Of
from bayes_fem.model.types import GivenField
from bayes_fem.posterior.field_summary import FieldSummary, Request
from bayes_fem.posterior.transform import GivenTransform

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Presentable(ABC):
    """A distribution of fields that can be drawn and saved. A subclass implements `summarised`."""

    @abstractmethod
    def summarised(self, request: Request) -> FieldSummary:
        """The statistics of one field, from which `plot` and `save` work. Collective."""

    def plot(
        self,
        path: str | PathLike[str] | None = None,
        *,
        of: Of | Sequence[Of] = "u",
        name: str | Mapping[Any, str] | None = None,
        truth: GivenField | None = None,
        samples: int | None = None,
        level: float | None = None,
        threshold: float | None = None,
        transform: GivenTransform | None = None,
        covariates: Sequence[GivenField] | None = None,
        times: ArrayLike | None = None,
        sensors: bool | ArrayLike = True,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> "Figure":
        """Draw the mean and the sd of a field, with the sensors. Collective.

        A line gets curves with a credible band, a surface gets maps, and a solid is shown cut open
        beside three slices. Zones and scalars are drawn as intervals. The parts of a joint unknown
        and the components of a vector follow one below the other.

        Args:
            path: A file to save the picture in: .png, .pdf, .svg, .jpg, .tif or .webp.
            of: The field: "u", the "state", or another view. A list draws several; `truth`,
                `samples`, `threshold`, `transform` and `covariates` then belong to the first.
            name: What to call the field, such as "heat flux (W/m²)". A dict gives the names of "u",
                the "state", the parts of a joint unknown, and the axes "x", "y", "z" and "t".
            truth: A true field to draw beside the mean. Any `transform` is applied to it too.
            samples: How many samples to draw: by default a few for a prior, and otherwise none.
            level: The probability of the credible band; by default 0.95.
            threshold: Also draw the probability of a value above this.
            transform: Draw the median and the band of a function of the field, such as `np.exp`.
            covariates: A field for each covariate of the data's trend, to add the trend. Without
                them it is left out, unless it is only a constant.
            times: When to show a field that varies in time. By default there are four times, or all
                knots of the prior for an unknown on a line. A part of a joint unknown, and a
                loaded field, are shown at the nearest times at which they are known.
            sensors: False hides the sensors. Points of shape (count, dimension) replace them.
            rtol: The standard error allowed in an sd that has to be estimated, as a share of it.
            seed: For that estimate, and for the samples.

        Returns:
            A Matplotlib figure, which shows itself as the result of a notebook's cell. Every MPI
            rank gets one, but only that of rank 0 saves and shows itself.
        """
        request = Request(
            "u", name, truth, samples, level, threshold, transform, covariates, times, sensors, rtol
        )
        summaries = self._summaries(of, replace(request, seed=seed, is_picture=True))
        return Hooks.plot(summaries, path)

    def save(
        self,
        folder: str | PathLike[str],
        *,
        of: Of | Sequence[Of] = "u",
        name: str | Mapping[Any, str] | None = None,
        samples: int = 0,
        level: float | None = None,
        threshold: float | None = None,
        transform: GivenTransform | None = None,
        covariates: Sequence[GivenField] | None = None,
        times: ArrayLike | None = None,
        rtol: float = 0.03,
        seed: int = 0,
    ) -> None:
        """Write the mean, the sd and the credible band as a results folder. Collective.

        `load_posterior` opens the folder on any number of ranks, and ParaView opens its
        fields.pvtu. It also holds the mesh, the sensors, a picture, and the mean of a steady state.
        It holds no model, so what was not saved cannot be computed later.

        Args:
            folder: Earlier results in it are replaced, and other files are kept.
            of: The field: "u", the "state", or another view, which is saved as the state. A list
                may have u and one other; the arguments apply as for `plot`.
            name: What to call the field, as for `plot`.
            samples: How many samples to save.
            level: The probability of the credible band; by default 0.95.
            threshold: Also save the probability of a value above this.
            transform: Save a function of the field, such as `np.exp`, in its place.
            covariates: A field for each covariate of the data's trend, to add the trend.
            times: When to save a state that varies in time; by default at four of the readings'
                times. An unknown that varies in time is saved at all its knots.
            rtol: The standard error allowed in an sd that has to be estimated, as a share of it.
            seed: For that estimate, and for the samples.
        """
        request = Request(
            "u", name, None, samples, level, threshold, transform, covariates, times, True, rtol
        )
        Hooks.save(self._summaries(of, replace(request, seed=seed)), folder)

    def _summaries(self, of: Of | Sequence[Of], request: Request) -> list[FieldSummary]:
        views: list[Any] = list(of) if isinstance(of, list | tuple) else [of]
        if not views:
            raise InputError("`of` must name at least one field")
        name = request.name if isinstance(request.name, Mapping) else None
        plain = replace(request, name=name, samples=0, truth=None, threshold=None)
        plain = replace(plain, transform=None, covariates=None)
        requests = [replace(request, of=views[0]), *(replace(plain, of=x) for x in views[1:])]
        return list(map(self.summarised, requests))
