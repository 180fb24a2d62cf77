"""A change of each unknown's scale that shortens a long tail."""

import numpy as np

from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array


@record("Warp")
class Warp:
    """`u = x - bend · √(width² + (x - knee)²)`, entry by entry: a hyperbola, or a line."""

    bend: Array
    knee: Array
    width: Array

    @classmethod
    def none(cls, size: int) -> "Warp":
        return cls(np.zeros(size), np.zeros(size), np.ones(size))

    @classmethod
    def fit(cls, rows: Array) -> "Warp":
        """For each column, the warp from a small grid under which it is likeliest to be normal."""
        low, centre, high = np.quantile(rows, [0.16, 0.5, 0.84], axis=0)
        width = np.where(high > low, (high - low) / 2, 1.0)
        grid = [(0.0, 0.0)] + [
            (side * bend, side * knee)
            for side in (-1, 1)
            for bend in (0.15, 0.3, 0.45, 0.6, 0.7)
            for knee in (0.0, 0.75, 1.5)
        ]
        scores = []
        for bend, knee in grid:
            warp = cls(np.array(bend), centre + knee * width, width)
            spread = np.log(warp.forward(rows).std(axis=0) + 1e-300)
            # A bend must add 3 to the log-likelihood, which chance does one time in twenty.
            penalty = 3 * bool(bend) / len(rows)
            scores.append(np.log(warp.slopes(rows)[0]).mean(axis=0) - spread - penalty)
        bends, knees = np.array(grid)[np.argmax(scores, axis=0)].T
        return cls(bends, centre + knees * width, width)

    def forward(self, x: Array) -> Array:
        return x - self.bend * np.hypot(self.width, x - self.knee)

    def backward(self, u: Array) -> Array:
        offset, room = u - self.knee, 1 - self.bend**2
        return self.knee + (offset + self.bend * np.sqrt(offset**2 + room * self.width**2)) / room

    def slopes(self, x: Array) -> tuple[Array, Array]:
        """The first and second derivatives of u."""
        radius = np.hypot(self.width, x - self.knee)
        return 1 - self.bend * (x - self.knee) / radius, -self.bend * self.width**2 / radius**3

    def pull(self, x: Array, gradient: Array) -> tuple[Array, Array]:
        """The Jacobian's term in the potential of u, and that potential's gradient in u."""
        slope, curvature = self.slopes(x)
        return np.log(slope).sum(axis=-1), (gradient + curvature / slope) / slope
