"""The times of a problem file: those of the results, and the knots of an unknown that varies."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import bayes_fem as bf
from bayes_fem.app.problem_file.keys import ProblemSpec
from bayes_fem.app.problem_file.prior import PriorTable
from bayes_fem.app.problem_file.values import FIT
from bayes_fem.errors import InputError
from bayes_fem.transient.prior import TooManyKnots

type Times = NDArray[np.float64]

_USUAL_OUTPUTS = 20
# Kriging has a knot at each time that it reads or reports, and is then exact, up to so many.
_MOST_EXACT_KNOTS = 400
# While the range in time is fitted the knots must stay, so they follow the readings instead.
_STEPS_PER_READING, _FEWEST_STEPS, _MOST_STEPS = 2, 32, 128


def output_times(problem: ProblemSpec, readings: Times) -> Times:
    """The rising times of the results: those of the file, or some of the rising `readings`."""
    if problem.output.times or not problem.is_timed:
        return np.unique(problem.output.times or [])
    if not len(readings):
        raise InputError("there are no readings, so give the times of the results")
    count = min(len(readings), _USUAL_OUTPUTS)
    return readings[np.linspace(0, len(readings) - 1, count).round().astype(int)]


@dataclass(frozen=True, eq=False)
class Timeline:
    """The distinct times of a problem, in rising order.

    Attributes:
        readings: Those of the data.
        used: All those at which something is read or reported.
    """

    readings: Times
    used: Times

    def knots(self, table: PriorTable, in_space: Any, has_equation: bool) -> Times:
        """The times at which an unknown has its values, given its prior `in_space`."""
        start, end = 0.0 if has_equation else self.used[0], self.used[-1]
        if end <= start:
            raise InputError(f"everything is read and reported at t = {end:g}, so nothing varies")
        if table.time_steps:
            return np.linspace(start, end, table.time_steps + 1)
        if not has_equation and len(self.used) <= _MOST_EXACT_KNOTS:
            return self.used
        if table.time_range == FIT:
            steps = np.clip(_STEPS_PER_READING * len(self.readings), _FEWEST_STEPS, _MOST_STEPS)
            return np.linspace(start, end, int(steps) + 1)
        in_time = {key: getattr(table, key) for key in table.given("time_range", "time_smoothness")}
        try:
            return start + bf.space_time_matern(in_space, duration=end - start, **in_time).times
        except TooManyKnots as error:
            raise InputError(
                f"it is too short for a record from t = {start:g} to {end:g}: count the times from "
                "a start nearer to the readings, split the record, or set time_steps"
            ) from error
