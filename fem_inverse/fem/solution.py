"""The states of a solved PDE model, as DOLFINx Functions."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from dolfinx import fem

from fem_inverse.problem.observations import Observation
from fem_inverse.runtime.threads import exclusive
from fem_inverse.spaces import Array
from fem_inverse.stepping.sweeps import Trajectory
from fem_inverse.stepping.timeline import Timeline

from .fields import function_of
from .files.output import write_paraview_series


class Solution:
    """The states of a model. Its methods are collective, and give new Functions."""

    def __init__(self, V: fem.FunctionSpace, timeline: Timeline, trajectory: Trajectory) -> None:
        self._V, self._timeline, self._trajectory = V, timeline, trajectory

    @exclusive
    def at(self, time: float | None = None, stage: int | None = None) -> fem.Function:
        """The state at a time, or at the end."""
        (levels,), (weights,) = self._timeline.interpolation(Observation(time, stage).times, stage)
        return function_of(self._V, self._trajectory.combination(levels, weights), "u")

    @property
    def final(self) -> fem.Function:
        """The state at the end."""
        return self.at()

    def __iter__(self) -> Iterator[tuple[float, fem.Function]]:
        """Each time of the last stage with its state, in one Function that is refilled."""
        times: Array | None = self._timeline.phases[-1].grid
        rows = self._timeline.interpolation(times, -1)
        u = fem.Function(self._V, name="u")
        for time, levels, weights in zip(
            np.zeros(1) if times is None else times, *rows, strict=True
        ):
            u.x.array[:] = self._timeline.layout.spread(
                self._trajectory.combination(levels, weights)
            )
            yield float(time), u

    def write(self, path: str | Path) -> None:
        """Write the states of the last stage for ParaView."""
        write_paraview_series(path, ((time, {"u": u}) for time, u in self))
