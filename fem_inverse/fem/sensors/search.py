"""Pairing cells with the points that lie near them, in time linear in the numbers of both."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from dolfinx.mesh import Mesh

from fem_inverse.fem.forms.elements import coordinate_element
from fem_inverse.spaces import Array, Indices

from .cell_maps import bulge

CHUNK = 2**15
"""So many cells or points are handled at once, which bounds the memory and suits the cache."""
FEWEST_BINS = 10**5
"""With so many bins, each of a few points has its own, and most cells fail on the first axis."""


class Bins:
    """Points sorted into a grid. Its lines are quantiles, so that it adapts to clusters.

    Attributes:
        order: The indices of the points, bin by bin.
    """

    def __init__(self, x: Array) -> None:
        gdim, n = x.shape
        self.side = min(n, round(max(n, FEWEST_BINS) ** (1 / gdim)))
        cuts = np.arange(self.side + 1) * n // self.side
        line = np.repeat(np.arange(self.side), np.diff(cuts))
        self.limits, index = [], np.zeros(n, np.int64)
        for coordinate in x:
            order = coordinate.argsort()
            self.limits.append((coordinate[order[cuts[:-1]]], coordinate[order[cuts[1:] - 1]]))
            index *= self.side
            index[order] += line
        self.order = index.argsort()
        self.starts = np.bincount(index + 1, minlength=self.side**gdim + 1).cumsum()
        self.x = np.ascontiguousarray(x.take(self.order, axis=1))

    def inside(self, low: Array, high: Array) -> Iterator[tuple[Indices, Indices]]:
        """Pair the boxes from low[:, i] to high[:, i] with their points, a chunk at a time."""
        boxes, index = np.arange(low.shape[1]), np.zeros(low.shape[1], np.int64)
        for axis, (lowest, highest) in enumerate(self.limits):
            first = index * self.side + highest.searchsorted(low[axis, boxes])
            last = index * self.side + lowest.searchsorted(high[axis, boxes], "right")
            if axis == len(low) - 1:  # neighbours along the last axis hold consecutive points
                first, last = self.starts[first], self.starts[last]
            counts = last - first
            boxes = boxes.repeat(counts)
            index = np.arange(len(boxes)) + (last - counts.cumsum()).repeat(counts)
        for start in range(0, len(boxes), CHUNK):
            box, position = boxes[start : start + CHUNK], index[start : start + CHUNK]
            y = self.x.take(position, 1)
            kept = np.flatnonzero(((low.take(box, 1) <= y) & (y <= high.take(box, 1))).all(axis=0))
            if kept.size:
                yield box[kept], self.order[position[kept]]


class Pairs(NamedTuple):
    """Some points, each with a cell that it may lie in.

    Attributes:
        points, cells: The indices of the two in each pair.
        nodes: The coordinates of the nodes of those cells, each cell once.
        which: For each pair, the place of its cell along the last axis of `nodes`.
        sizes: For each pair, the longest side of the box around its cell.
    """

    points: Indices
    cells: Indices
    nodes: Array
    which: Indices
    sizes: Array


def nearby(mesh: Mesh, points: Array, reach: Callable[[Array], Array]) -> Iterator[Pairs]:
    """Pair the owned cells with the points that are within `reach(size)` of their boxes."""
    owned = mesh.topology.index_map(mesh.topology.dim).size_local
    if not (owned and len(points)):
        return
    element, bins = coordinate_element(mesh), Bins(points.T)
    coordinates = np.ascontiguousarray(mesh.geometry.x.T[: points.shape[1]], dtype=float)
    for first in range(0, owned, CHUNK):
        nodes = coordinates.take(mesh.geometry.dofmaps[0][:owned][first : first + CHUNK].T, axis=1)
        low, high = nodes.min(axis=1), nodes.max(axis=1)
        sizes = (high - low).max(axis=0)
        margin = reach(sizes) + bulge(element, nodes)
        for box, rows in bins.inside(low - margin, high + margin):
            new = np.diff(box, prepend=-1) > 0
            yield Pairs(rows, first + box, nodes.take(box[new], 2), new.cumsum() - 1, sizes[box])
