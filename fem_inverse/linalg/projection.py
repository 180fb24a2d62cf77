"""Symmetric operators projected onto a basis that grows, as in Davidson's method."""

from collections.abc import Sequence

import numpy as np

from fem_inverse.spaces import Action, Array, Space

NEGLIGIBLE = 1e-13
"""An eigenvalue of a projected matrix below this share of the largest is rounding error."""


class Projection:
    """A basis, orthonormal in a diagonal metric, with its images under operators. Collective."""

    def __init__(self, space: Space, metric: Array, operators: Sequence[Action], room: int) -> None:
        self.space, self.metric, self.operators, self.count = space, metric, operators, 0
        self._rows = np.empty((1 + len(operators), 0, space.size))
        self._projected = np.empty((len(operators), 0, 0))
        self.room = room

    @property
    def rows(self) -> Array:
        """The basis, followed by its image under each operator."""
        return self._rows[:, : self.count]

    @property
    def projected(self) -> Array:
        """The matrix of each operator in the basis."""
        return self._projected[:, : self.count, : self.count]

    def extend(self, new: Array) -> bool:
        """Add what is new in some directions, as far as there is room. False if nothing is."""
        space, metric, j, V = self.space, self.metric, self.count, self.rows[0]
        lengths = np.sqrt(space.pair_rows(metric * new, new))
        new = new[lengths > 0] / lengths[lengths > 0, None]
        # Orthogonalising twice is enough. The first pass drops what has shrunk to rounding error,
        # and the second what loses half of its length again, which was rounding error too.
        for least in (1e-20, 0.25):
            new = new - space.pair(metric * new, V) @ V
            sizes, mixes = np.linalg.eigh(space.pair(metric * new, new))
            kept = sizes > max(least, NEGLIGIBLE * sizes.max(initial=0))
            new = ((mixes[:, kept] / np.sqrt(sizes[kept])).T @ new)[::-1][: self.room - j]
            if not len(new):
                return False
        self.append(np.array([new, *(operator(new) for operator in self.operators)]))
        return True

    def append(self, new: Array) -> None:
        """Add vectors that are orthonormal to the basis, with their images, laid out as `rows`."""
        space, j, k = self.space, self.count, self.count + new.shape[1]
        if k > self._rows.shape[1]:
            rows, projected, size = self.rows, self.projected, min(self.room, 4 * k)
            self._rows = np.empty((len(rows), size, space.size))
            self._projected = np.empty((len(projected), size, size))
            self.rows[:], self.projected[:] = rows, projected
        self._rows[:, j:k] = new
        self.count = k
        for matrix, images in zip(self.projected, self.rows[1:], strict=True):
            matrix[j:] = space.pair(images[j:], self.rows[0])
            matrix[:, j:] = matrix[j:].T.copy()

    def shrink(self, mixes: Array) -> None:
        """Keep only these orthonormal combinations of the basis."""
        rows, projected = mixes @ self.rows, mixes @ self.projected @ mixes.T
        self.count = len(mixes)
        self.rows[:], self.projected[:] = rows, projected
