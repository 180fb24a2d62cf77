"""The preconditioned Crank-Nicolson sampler, whose acceptance does not depend on the mesh.

Cotter, Roberts, Stuart and White, "MCMC methods for functions: modifying old algorithms to make
them faster", Statistical Science 28, 2013.
"""

from collections.abc import Sequence

import numpy as np

from .kernel import Moves, TransitionKernel, Tuning, Walker, probability
from .low_rank import LowRankGaussian
from .target import TargetDensity


class CrankNicolson(TransitionKernel):
    """Proposes `m + √(1 - step²) (x - m) + step · N(0, C)`, which preserves `N(m, C)`.

    That Gaussian is the prior, or the Laplace approximation. A proposal is accepted by the
    ratio of the posterior to that Gaussian alone.
    """

    acceptance, batch, pace, warmup, largest = 0.3, 10, 200, 800, 1.0

    def __init__(self, target: TargetDensity, reference: LowRankGaussian) -> None:
        self.target, self.reference = target, reference

    def move(self, walkers: Sequence[Walker], tuning: Tuning, count: int) -> list[Moves]:
        return [self._move(walker, count) for walker in walkers]

    def _move(self, walker: Walker, count: int) -> Moves:
        reference, keep, steps = self.reference, np.sqrt(1 - walker.step**2), []
        excess = walker.potential - reference.potentials(walker.x[None])[0]
        for deviation in reference.deviations(walker.rng, count):
            x = reference.mean + keep * (walker.x - reference.mean) + walker.step * deviation
            (potential,) = self.target.potentials(x[None])
            rise = potential - reference.potentials(x[None])[0] - excess
            accepted = rise < walker.rng.standard_exponential()
            walker.count(potential, accepted)
            if accepted:
                walker.x, walker.potential, excess = x, potential, excess + rise
            steps.append((walker.x, walker.potential, probability(rise)))
        return Moves.of(steps)
