"""Readings as series in time, and the matrices that link each reading to its sensor's last one."""

from functools import cached_property
from typing import Any

import numpy as np

from fem_inverse.spaces import Array, Indices


class Series:
    """For each reading, its sensor's last one and the lag since.

    Args:
        order, sensors, clock: The rows, sensors and clock of the readings that are present, sorted
            by sensor and then by time.

    Attributes:
        previous: The row of the last reading; its own if there is none.
        lags, counts: The distinct lags, with zero for a first reading, and how many have each.
        kinds: For each reading, the index of its lag. A missing one has -1.
        later, earlier: Rows that pair each reading with its last one. In a regular table they are
            slices, which are much faster. They then hold pairs without a lag too.
    """

    def __init__(self, order: Indices, sensors: Indices, clock: Array, size: int) -> None:
        follows = np.flatnonzero(np.diff(sensors) == 0) + 1
        later, earlier, lags = order[follows], order[follows - 1], np.zeros(size)
        self.previous = np.arange(size)
        self.previous[later], lags[later] = earlier, clock[follows] - clock[follows - 1]
        self.lags, self.kinds = np.unique(lags), np.full(size, -1)
        self.kinds[order] = np.searchsorted(self.lags, lags[order])
        self.counts = np.bincount(self.kinds[order], minlength=len(self.lags)).astype(float)
        self.later: Any = np.sort(later)
        self.earlier: Any = self.previous[self.later]
        if len(strides := np.unique(later - earlier)) == 1 and (stride := strides[0]) > 0:
            self.later, self.earlier = slice(stride, None), slice(-stride)


class Bidiagonal:
    """A matrix whose row for a reading has entries for that reading and for its sensor's last one.

    Args:
        own, last: The two entries for each lag. The rows of missing readings are zero.
        weights: A factor for each column, if there is any.
    """

    def __init__(self, series: Series, own: Array, last: Array, weights: Array | None) -> None:
        self.series, self._entries, self._weights = series, (own, last), weights

    @cached_property
    def _bands(self) -> tuple[Array, Array]:
        series, weights = self.series, self._weights
        own, last = (np.append(entries, 0.0) for entries in self._entries)
        own, last = own[series.kinds], last[series.kinds[series.later]]
        return (own, last) if weights is None else (own * weights, last * weights[series.earlier])

    def squared(self) -> "Bidiagonal":
        """The matrix of the squares of the entries."""
        own, last = map(np.square, self._entries)
        return Bidiagonal(
            self.series, own, last, None if self._weights is None else self._weights**2
        )

    def push(self, rows: Array) -> Array:
        """The matrix times a vector, or times each row of a block."""
        return self._apply(rows, self.series.earlier, self.series.later)

    def pull(self, rows: Array) -> Array:
        """The same for its transpose."""
        return self._apply(rows, self.series.later, self.series.earlier)

    def normal(self, rows: Array) -> Array:
        """The transpose times the matrix, times each row of a block.

        One row at a time needs little memory. Directions in the noise's own unknowns are zero here.
        """
        result = np.zeros(rows.shape)
        for i in np.flatnonzero(rows.any(axis=1)):
            result[i] = self.pull(self.push(rows[i]))
        return result

    def _apply(self, rows: Array, source: Any, target: Any) -> Array:
        own, last = self._bands
        result = own * rows
        result[..., target] += last * rows[..., source]
        return result
