"""Known data that vary in time, for use in forms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from dolfinx import fem
from numpy.typing import ArrayLike

from fem_inverse.spaces import Array
from fem_inverse.stepping.schemes import bracket, time_grid

from .forms.halo import Halo


class Series:
    """Values at given times, linear in between."""

    times: Array
    table: Array

    def at(self, times: Array) -> Array:
        """One row for each time."""
        earlier, later, share = bracket(self.times, times, "the time series")
        return (1 - share[:, None]) * self.table[earlier] + share[:, None] * self.table[later]


class ConstantSeries(fem.Constant, Series):
    """A Constant that follows a table."""


class FunctionSeries(fem.Function, Series):
    """A Function that follows a table."""


def time_series(mesh: Any, times: ArrayLike, values: Sequence[Any] | Array) -> Any:
    """A term for forms, boundary values and functionals that follows a table in time. Collective.

    Args:
        mesh: The model's mesh.
        times: Increasing times that cover the simulation.
        values: For each time a number, an array or a Function. Between times it is linear.
    """
    grid = time_grid(times)
    if len(values) != len(grid):
        raise ValueError(
            f"There are {len(grid)} times but {len(values)} values. Give one for each."
        )
    series: Series
    if isinstance(values[0], fem.Function):
        halo = Halo(values[0].function_space)
        series = FunctionSeries(values[0].function_space)
        series.table = halo.spread(np.array([value.x.array[: halo.owned] for value in values]))
    else:
        table = np.array(values, dtype=float)
        series = ConstantSeries(mesh, table[0])
        series.table = table.reshape(len(grid), -1)
    series.times = grid
    return series
