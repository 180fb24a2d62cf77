"""Hamiltonian Monte Carlo with a learned dense mass matrix.

Neal, "MCMC using Hamiltonian dynamics", Handbook of Markov Chain Monte Carlo, 2011, has the method,
the reflection at bounds, and the scaling of the step size with d^(-1/4).
"""

from collections.abc import Sequence

import numpy as np

from fem_inverse.spaces import Array

from .dense import GatheredVectors, power, scatter
from .kernel import Moves, TransitionKernel, Tuning, Walker, probability
from .target import TargetDensity
from .warp import Warp

DURATION = 3.0
"""The longest trajectory, in standard deviations of the slowest unknown."""
MAX_LEAPFROG_STEPS = 256
"""Limits the work of a trajectory while the step size is still far too small."""
DIVERGENT = 1000.0
"""A trajectory has diverged once its energy is this far off, which no stable step can cause."""


class Hamiltonian(TransitionKernel):
    """Leapfrog trajectories of random length, in warped unknowns, reflected at bounds."""

    acceptance, batch, pace, subchain = 0.8, 1, 20, 1

    def __init__(self, target: TargetDensity, whole: GatheredVectors) -> None:
        self.target, self.whole = target, whole
        self.warmup = 100 + 2 * min(target.space.dimension, 100)

    def move(self, walkers: Sequence[Walker], tuning: Tuning, count: int) -> list[Moves]:
        return [Moves.of([self._trajectory(w, tuning) for _ in range(count)]) for w in walkers]

    def _trajectory(self, walker: Walker, tuning: Tuning) -> tuple:
        whole, rng, factor, warp = self.whole, walker.rng, tuning.factor, tuning.warp
        assert warp is not None
        if walker.gradient is None:
            walker.gradient = self.target.gradient(walker.x)[1]
        momentum = rng.standard_normal(len(factor))
        # A step size that varies frees a chain from regions that are stiffer than most.
        step = walker.step * rng.uniform(0.6, 1.4)
        duration = rng.uniform(0.3, 1) * tuning.duration
        leaps = min(MAX_LEAPFROG_STEPS, 1 + int(duration / walker.step))
        x = whole.gather(walker.x)
        u, (stretch, slope) = warp.forward(x), warp.pull(x, whole.gather(walker.gradient))
        start, force = walker.potential + stretch + momentum @ momentum / 2, factor @ slope
        walls = warp.forward(np.clip([whole.lower, whole.upper], -1e300, 1e300))
        for _ in range(leaps):
            u, momentum = _drift(u, momentum - step / 2 * force, factor, step, *walls)
            potential = rise = np.inf
            if np.isfinite(u).all():
                x = np.clip(warp.backward(u), whole.lower, whole.upper)
                potential, gradient = self.target.gradient(whole.local(x))
                with np.errstate(over="ignore", invalid="ignore"):
                    stretch, slope = warp.pull(x, whole.gather(gradient))
                    force = factor @ slope
                    momentum = momentum - step / 2 * force
                    rise = float(potential + stretch + momentum @ momentum / 2 - start)
            if not rise < DIVERGENT:
                walker.tally["divergent"] += int(np.isfinite(potential))
                break
        accepted = rise < rng.standard_exponential()
        walker.count(potential, accepted)
        if accepted:
            walker.x, walker.potential, walker.gradient = whole.local(x), potential, gradient
        return walker.x, walker.potential, probability(rise), walker.gradient

    def learn(self, tuning: Tuning, points: Array, gradients: Array, steps: int) -> Tuning:
        """Learn the warp, and a covariance from both the draws and their gradients.

        It is a weighted geometric mean of the draws' covariance and the inverse of the gradients'
        covariance. With equal weights it is exact for a Gaussian, from any draws that span the
        space. Skewed posteriors mix best with the draws' own covariance, so its weight grows with
        their number.
        """
        assert tuning.warp is not None
        x, size = self.whole.gather(points), len(tuning.factor)
        if not np.ptp(x, axis=1).any(axis=0).all():
            return tuning
        warp = Warp.fit(x.reshape(-1, size)) if steps >= 100 else tuning.warp
        u, slopes = warp.forward(x), warp.pull(x, self.whole.gather(gradients))[1]
        old = tuning.factor * u.std(axis=(0, 1)) / tuning.warp.forward(x).std(axis=(0, 1))
        shrinkage = min(1.0, size / steps)
        spread, stiffness = (
            scatter(whitened) + shrinkage / 2 * np.eye(size)
            for whitened in (u @ np.linalg.inv(old), slopes @ old.T)
        )
        root, inverse = power(stiffness, 0.5), power(stiffness, -0.5)
        covariance = inverse @ power(root @ spread @ root, 1 - shrinkage / 2) @ inverse
        factor = power(covariance, 0.5) @ old
        slowest = np.max(u.var(axis=1).mean(axis=0) / np.square(factor).sum(axis=0))
        return Tuning(tuning.step, factor, DURATION * np.sqrt(max(slowest, 1.0)), warp)


def _drift(
    u: Array, momentum: Array, factor: Array, time: float, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Move freely, and bounce off the bounds. After too many bounces `u` is infinite."""
    for _ in range(10 + 2 * len(u)):
        velocity = momentum @ factor
        end = u + time * velocity
        crossing = np.flatnonzero((end < lower) | (end > upper))
        if not len(crossing):
            return end, momentum
        delays = (np.clip(end, lower, upper) - u)[crossing] / velocity[crossing]
        normal = factor[:, crossing[delays.argmin()]]
        u, time = np.clip(u + delays.min() * velocity, lower, upper), time - delays.min()
        momentum = momentum - 2 * (momentum @ normal) / (normal @ normal) * normal
    return np.full_like(u, np.inf), momentum
