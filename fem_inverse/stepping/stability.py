"""The check that explicit steps stay within their stability limit.

Heun's scheme multiplies a mode of `u_t = λ u` by `R(z) = 1 + z + z²/2` in each step, where `z` is
the step length times λ. The difference between its two stages estimates the local error. An
unstable mode dominates that difference long before it shows in the state, so a few steps of
Arnoldi's iteration from there find its `z`.
"""

import numpy as np

from fem_inverse.spaces import Array, allsum

from .segment import Segment
from .steps import STATE, component_norms

KRYLOV_DIMENSION = 12
"""Enough for the extreme eigenvalues to within a few percent, even from a smooth start."""
RECHECK_GROWTH = 4.0
"""The limit is checked at the end of a stage, and wherever the local error has grown so much."""
HARMLESS_AMPLIFICATION = 10.0
"""Heun's scheme amplifies every undamped wave a little. It is refused if it would amplify one by
more than this over the whole stage."""


class StabilityWatch:
    """Follows the windows of one explicit stage with `count` time steps. Collective."""

    def __init__(self, count: int) -> None:
        self.count, self.seen = count, 0
        self.least: Array | float = np.inf

    def inspect(self, segment: Segment) -> None:
        """Raise a SolveError if the steps of this window are found to be unstable."""
        window, layout = segment.window, segment.layout
        levels = np.flatnonzero([step.observable for step in window.steps])
        if not len(levels):
            return
        states = segment.states[:, 0]
        errors = states[window.depth + levels] - states[window.depth + levels - 1]
        sizes = component_norms(layout, errors)
        self.seen += len(levels)
        largest = sizes.max(axis=0)
        self.least = np.minimum(self.least, sizes[0] if self.seen == len(levels) else largest)
        if self.seen < self.count and not (largest > RECHECK_GROWTH * self.least).any():
            return
        self.least = largest
        scales = component_norms(layout, states).max(axis=0)
        weights = np.zeros(layout.owned)
        for entries, scale in zip(layout.components, scales, strict=True):
            weights[entries] = scale**-2.0 if scale**2 > 0 else 0.0
        # The suspect is the step that has the largest error among those whose error grew.
        relative = (sizes / np.where(scales > 0, scales, np.inf)).sum(axis=1)
        grew = relative * (np.diff(relative, prepend=np.inf) > 0)
        suspect = int(grew.argmax()) if grew.any() else -1
        self._check(segment, int(levels[suspect]), errors[suspect], weights)

    def _check(self, segment: Segment, level: int, start: Array, weights: Array) -> None:
        z, residuals = _ritz_values(segment, level, start, weights)
        # Each Ritz value gets the benefit of its residual. Growth of the PDE itself is no fault.
        least = np.abs(1 + z + z**2 / 2) - np.abs(1 + z) * residuals
        with np.errstate(all="ignore"):
            growth = np.log(least) - np.maximum(z.real, 0)
        allowed = np.where(np.abs(z) > 2, 1e-9, np.log(HARMLESS_AMPLIFICATION) / self.count)
        if (unstable := growth > allowed).any():
            raise segment.failure(
                "forward",
                level,
                "The explicit scheme is beyond its stability limit: each step multiplies an error "
                f"by {least[unstable].max():.3g}. Take shorter steps, or an implicit scheme.",
            )


def _ritz_values(
    segment: Segment, level: int, start: Array, weights: Array
) -> tuple[np.ndarray, Array]:
    """Estimates of `z` for a second stage, and their residuals, by Arnoldi's iteration.

    `weights` define an inner product in which each component of the state has unit size.
    """
    layout, derivative = segment.layout, segment.residual.partial(STATE)
    inner = lambda a, b: allsum(layout.comm, a[..., : layout.owned] @ (weights * b[: layout.owned]))
    basis = np.zeros((KRYLOV_DIMENSION, len(start)))
    H = np.zeros((KRYLOV_DIMENSION + 1, KRYLOV_DIMENSION))
    vector, length, used = start, np.sqrt(inner(start, start)), 0
    while derivative and used < KRYLOV_DIMENSION and length > 0:
        basis[used] = vector / length
        # The second stage solves with twice the mass matrix over the step length.
        vector = -2 * segment.solve("forward", level, derivative(level, basis[used, None]))[0]
        for _ in range(2):  # Gram-Schmidt needs a second pass to stay orthogonal
            overlaps = inner(basis, vector)
            vector, H[:-1, used] = vector - overlaps @ basis, H[:-1, used] + overlaps
        length = H[used + 1, used] = np.sqrt(inner(vector, vector))
        if not np.isfinite(length):
            break
        # What is left of a vector that the basis already spans is rounding error.
        length *= length > 1e-12 * np.abs(H[:, used]).max()
        used += 1
    values, vectors = np.linalg.eig(H[:used, :used])
    return values, np.abs(H[used, :used] @ vectors)
