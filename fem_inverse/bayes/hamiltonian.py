"""Hamiltonian Monte Carlo with a learned dense mass matrix."""

from collections.abc import Sequence

import numpy as np

from ..spaces import Array
from .dense import Whole, power, scatter
from .kernel import Kernel, Moves, Tuning, Walker, probability
from .target import Target

DURATION = 3.0
"""The longest trajectory, in standard deviations of the slowest unknown."""
MOST_LEAPS = 256
DIVERGENT = 1000.0
"""An error in energy at which a trajectory is abandoned."""


class Hamiltonian(Kernel):
    """Leapfrog trajectories of random length, which are reflected at bounds."""

    acceptance, batch, pace = 0.8, 1, 20

    def __init__(self, target: Target, whole: Whole) -> None:
        self.target, self.whole = target, whole
        self.warmup = 100 + 2 * min(target.space.dimension, 100)

    def move(self, walkers: Sequence[Walker], tuning: Tuning, count: int) -> list[Moves]:
        moves = []
        for walker in walkers:
            steps = [self._trajectory(walker, tuning) for _ in range(count)]
            points, potentials, chances, gradients = map(np.array, zip(*steps, strict=True))
            moves.append(Moves(points, potentials, chances.mean(), gradients))
        return moves

    def _trajectory(self, walker: Walker, tuning: Tuning) -> tuple:
        whole, rng, factor = self.whole, walker.rng, tuning.factor
        if walker.gradient is None:
            walker.gradient = self.target.gradient(walker.x)[1]
        momentum = rng.standard_normal(len(factor))
        # A step size that varies frees a chain from regions that are stiffer than most.
        step = walker.step * rng.uniform(0.6, 1.4)
        leaps = min(MOST_LEAPS, 1 + int(rng.uniform(0.3, 1) * tuning.duration / walker.step))
        x, force = whole.gather(walker.x), factor @ whole.gather(walker.gradient)
        start = walker.potential + momentum @ momentum / 2
        for _ in range(leaps):
            x, momentum = self._drift(x, momentum - step / 2 * force, factor, step)
            potential, gradient = (
                self.target.gradient(whole.local(x)) if np.isfinite(x).all() else (np.inf, 0 * x)
            )
            rise = potential - start
            if rise < DIVERGENT:
                force = factor @ whole.gather(gradient)
                momentum = momentum - step / 2 * force
                rise += momentum @ momentum / 2
            if not rise < DIVERGENT:
                walker.tally["divergent"] += int(np.isfinite(rise))
                break
        accepted = rise < rng.standard_exponential()
        walker.count(potential, accepted)
        if accepted:
            walker.x, walker.potential, walker.gradient = whole.local(x), potential, gradient
        return walker.x, walker.potential, probability(rise), walker.gradient

    def _drift(self, x: Array, momentum: Array, factor: Array, time: float) -> tuple[Array, Array]:
        """Move freely, and bounce off the bounds. After too many bounces `x` is infinite."""
        lower, upper = self.whole.lower, self.whole.upper
        for _ in range(10 + 2 * len(x)):
            velocity = momentum @ factor
            end = x + time * velocity
            crossing = np.flatnonzero((end < lower) | (end > upper))
            if not len(crossing):
                return end, momentum
            delays = (np.clip(end, lower, upper) - x)[crossing] / velocity[crossing]
            normal = factor[:, crossing[delays.argmin()]]
            x, time = np.clip(x + delays.min() * velocity, lower, upper), time - delays.min()
            momentum = momentum - 2 * (momentum @ normal) / (normal @ normal) * normal
        return np.full_like(x, np.inf), momentum

    def summarize(self, moves: Sequence[Moves], tuning: Tuning) -> Array:
        points = self.whole.gather(np.concatenate([part.points for part in moves]))
        gradients = self.whole.gather(np.concatenate([part.gradients for part in moves]))
        whitened = np.linalg.solve(tuning.factor.T, points.T).T, gradients @ tuning.factor.T
        return np.array([scatter(rows) for rows in whitened])

    def learn(self, tuning: Tuning, summary: Array, draws: int) -> Tuning:
        """The geometric mean of the covariance of the draws and the inverse of the gradients'.

        For a Gaussian that is exact from any draws that span the space, however correlated.
        """
        old, size = tuning.factor, summary.shape[1]
        points, gradients = summary + min(1.0, size / draws) * np.eye(size)
        root, inverse = power(gradients, 0.5), power(gradients, -0.5)
        covariance = inverse @ power(root @ points @ root, 0.5) @ inverse
        factor = power(covariance, 0.5) @ old
        slowest = np.max(np.sum(old * (summary[0] @ old), axis=0) / np.square(factor).sum(axis=0))
        return Tuning(tuning.step, factor, DURATION * np.sqrt(max(slowest, 1.0)))
