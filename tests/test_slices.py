"""Which readings the slices of a picture in 3D show."""

import numpy as np
import pytest

from bayes_fem.plot import figures
from bayes_fem.plot.view import View


def test_a_slice_of_a_flat_site_shows_the_nearest_reading_of_each_hole_that_reaches_it():
    axes = {0: np.linspace(0, 1000, 50), 1: np.linspace(0, 1000, 50), 2: np.linspace(-20, 0, 50)}
    views = [
        View({k: x for k, x in axes.items() if k != axis}, {axis: at}, {"mean": np.eye(50)})
        for axis, at in {2: -15.1, 1: 500.0, 0: 0.0}.items()
    ]
    holes = {(200, 480): 20, (700, 100): 20, (800, 900): 8}
    sensors = np.array([[*at, -z] for at, end in holes.items() for z in np.arange(0, end, 0.5)])
    figure = figures.maps(views, sensors, sensors[:, 2], figures.titles(None, None))
    plan, section, empty = (panel.collections[0] for panel in figure.axes)
    assert sorted(plan.get_offsets().tolist()) == [[200, 480], [700, 100]]
    assert plan.get_array().tolist() == [-15, -15]
    assert np.sort(section.get_array().data) == pytest.approx(np.arange(-19.5, 0.1, 0.5))
    assert set(section.get_offsets()[:, 0].tolist()) == {200}
    assert len(empty.get_offsets()) == 0
