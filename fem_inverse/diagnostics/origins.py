"""Which experiment, sensor and time each reading belongs to."""

from functools import cached_property
from typing import Any

import numpy as np

from fem_inverse.problem.noise.markov import sensors_and_times
from fem_inverse.problem.observations import Points
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Indices


class Origins:
    """Where this rank's readings of one set of measurements come from. Nothing is collective.

    Attributes:
        series: For each reading, a number that it shares with those of the same place, component
            and labels.
        times: The time of each reading, or None if the readings have none.
        title: The name of the set, which is that of its experiment if it has one.
        has_others: Whether the problem has other sets.
    """

    def __init__(self, problem: Problem, name: str) -> None:
        self.data, noise = problem.data[name], problem.noise[name]
        where, self.size = self.data.observation, noise.space.size
        self.times: Array | None = None
        self.series: Indices = np.arange(self.size)
        self._points = where if isinstance(where, Points) and noise.space.replicated else None
        if where.times is not None:
            self.series, self.times = sensors_and_times(where, self.size, noise.labels)
        elif self._points is not None and len(self._points.x) == self.size:
            self.series = self._points.distinct()[1].ravel()
        self.title, self.has_others = name, len(problem.data) > 1

    @property
    def coordinates(self) -> Array:
        """A row for each reading. It is empty unless the sensors are points."""
        if self._points is None or self.size % len(self._points.x):
            return np.zeros((self.size, 0))
        return np.tile(self._points.x, (self.size // len(self._points.x), 1))

    @cached_property
    def sensors(self) -> Indices:
        """The number of each reading's sensor. Labels tell sensors apart, and else places do."""
        if self.data.sensor is None:
            return self.series
        labels = np.unique(self.data.sensor, return_inverse=True)[1]
        return np.unique(self.experiments * (labels.max() + 1) + labels, return_inverse=True)[1]

    @cached_property
    def experiments(self) -> Indices:
        """The number of each reading's experiment, among those of this set."""
        if self.data.experiment is None:
            return np.zeros(self.size, int)
        return np.unique(self.data.experiment, return_inverse=True)[1]

    def experiment_of(self, rows: Any) -> Any:
        return self.title if self.data.experiment is None else self.data.experiment[rows]

    def sensor_of(self, rows: Any) -> Any:
        return (self.series if self.data.sensor is None else self.data.sensor)[rows]

    def describe_experiment(self, row: int) -> str:
        if self.has_others or self.experiments.any():
            return f"the experiment {str(self.experiment_of(row))!r}"
        return "the whole experiment"

    def describe_sensor(self, row: int) -> str:
        """The sensor of one reading in words, such as "sensor P2" or "the sensor at (30)"."""
        words = f"sensor {self.sensor_of(row)}"
        if self.data.sensor is None and self._points is not None:
            place, component = row % len(self._points.x), self._points.component
            words = f"the sensor at ({', '.join(f'{x:.4g}' for x in self._points.x[place])})"
            words += "" if component is None else f", component {component[place]}"
        several = self.has_others or self.experiments.any()
        return f"{words} in {str(self.experiment_of(row))!r}" if several else words

    def describe(self, row: int) -> str:
        """Where to find one reading, in words."""
        words = self.data.describe(row)
        if self.data.file is None and self.has_others:
            words += f" in {self.title!r}"
        return words if self.times is None else f"{words}, time {self.times[row]:.6g}"
