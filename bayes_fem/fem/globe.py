"""Longitude and latitude on a spherical Earth, and the coordinates in km of a mesh on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import cosdg, sindg

from bayes_fem.errors import InputError
from bayes_fem.linalg.matrix import Array

RADIUS = 6371.0088
"""The mean radius of the Earth, in km."""

REGION = 60.0
"""Places within so many degrees of their middle are meshed as a region, not as the whole globe."""

# Longitudes that span more than this go round a pole.
_WIDEST_REGION = 270


@dataclass(frozen=True)
class Globe:
    """The Earth, turned so that the middle of a region faces the viewer. Nothing here communicates.

    Positions are in km from the Earth's centre. At the middle, x points east, y north and z up.
    Places are arrays of shape (count, 2), with the longitude and the latitude in degrees.

    Attributes:
        longitude, latitude: The middle. Longitudes are counted within 180° of it.
    """

    longitude: float = 0.0
    latitude: float = 0.0

    @classmethod
    def around(cls, places: Array, reach: float = REGION) -> Self:
        """The globe for some places. It keeps their way of counting longitudes where it can.

        If they lie more than `reach` degrees from their middle, they are no region, and the
        longitudes run from −180 or from 0.
        """
        require_degrees(places)
        usual, other = (cls(180.0), cls()) if places[:, 0].max() > 180 else (cls(), cls(180.0))
        spans = [np.ptp(each.wrapped(places)[:, 0]) for each in (usual, other)]
        is_across_cut = spans[1] < min(spans[0] - 1e-6, _WIDEST_REGION)
        whole = other if is_across_cut else usual
        east = whole.wrapped(places)[:, 0]
        if np.ptp(east) > _WIDEST_REGION:
            turned = cls(usual.longitude, float(np.copysign(90, places[:, 1].mean())))
        else:
            rough = cls(float(east.min() + east.max()) / 2)
            mean = rough.places(rough.positions(places).mean(axis=0, keepdims=True))
            turned = cls(*rough.wrapped(cls(*mean[0])._middle_of(places))[0].round(4).tolist())
        return turned if turned.positions(places)[:, 2].min() >= RADIUS * cosdg(reach) else whole

    def positions(self, places: Array) -> Array:
        """The Cartesian coordinates of places, of shape (count, 3)."""
        east, north = (places[:, 0] - self.longitude) % 360, places[:, 1]
        out, along_axis = cosdg(north) * cosdg(east), sindg(north)
        sine, cosine = self._tilt
        axes = cosdg(north) * sindg(east), cosine * along_axis - sine * out
        return RADIUS * np.column_stack([*axes, sine * along_axis + cosine * out])

    def places(self, positions: Array) -> Array:
        """The longitudes and latitudes of positions, which need not be on the surface."""
        (x, y, z), (sine, cosine) = positions.T, self._tilt
        out, along_axis = cosine * z - sine * y, sine * z + cosine * y
        east, north = np.degrees([np.arctan2(x, out), np.arctan2(along_axis, np.hypot(x, out))])
        return self.wrapped(np.column_stack([self.longitude + east, north]))

    def wrapped(self, places: Array) -> Array:
        """The same places, with longitudes from 180° west of the middle to less than 180° east."""
        turns = np.floor((places[:, 0] - self.longitude + 180) / 360)
        return np.column_stack([places[:, 0] - 360 * turns, places[:, 1]])

    def chart(self, positions: Array) -> Array:
        """Positions on a flat map in km, by Lambert's equal-area projection about the middle.

        The whole globe fills a disc of twice its radius. Lengths are true at the middle.
        """
        directions = positions / np.linalg.norm(positions, axis=1, keepdims=True)
        distances = np.linalg.norm(directions - [0, 0, 1], axis=1)
        bearings = np.arctan2(directions[:, 1], directions[:, 0])
        return RADIUS * distances[:, None] * np.column_stack([np.cos(bearings), np.sin(bearings)])

    def lifted(self, chart: Array) -> Array:
        """The positions of points of the `chart`."""
        squares = np.square(chart / RADIUS).sum(axis=1, keepdims=True)
        return np.hstack(
            [chart * np.sqrt(np.maximum(1 - squares / 4, 0)), RADIUS * (1 - squares / 2)]
        )

    @property
    def axis(self) -> Array:
        """The unit vector to the north pole."""
        sine, cosine = self._tilt
        return np.array([0.0, cosine, sine])

    def _middle_of(self, places: Array) -> Array:
        """The place, of shape (1, 2), in the middle of the box around some places on the chart."""
        chart = self.chart(self.positions(places))
        return self.places(self.lifted((chart.min(axis=0) + chart.max(axis=0))[None] / 2))

    @cached_property
    def _tilt(self) -> tuple[float, float]:
        return float(sindg(self.latitude)), float(cosdg(self.latitude))


def off_the_globe(places: Array) -> np.ndarray:
    """The indices of the rows that cannot be a longitude and a latitude."""
    return np.flatnonzero((np.abs(places) > [360, 90]).any(axis=1))


def require_degrees(places: Array) -> None:
    """Refuse places whose longitude is beyond ±360°, or whose latitude is beyond ±90°."""
    if (bad := off_the_globe(places)).size:
        east, north = places[bad[0]]
        raise InputError(
            f"({east:.9g}, {north:.9g}) is not a longitude and a latitude, in degrees and in that "
            "order"
        )
