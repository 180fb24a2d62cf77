"""The preconditioned Crank-Nicolson sampler, whose acceptance does not depend on the mesh."""

from collections.abc import Sequence

import numpy as np

from .kernel import Kernel, Moves, Tuning, Walker, probability
from .reference import Reference
from .target import Target


class CrankNicolson(Kernel):
    """Proposes `m + √(1 - step²) (x - m) + step · N(0, C)`, which preserves `N(m, C)`.

    That Gaussian is the prior, or the Laplace approximation. Only what it lacks of the posterior
    decides on acceptance.
    """

    acceptance, batch, pace, warmup, largest = 0.3, 10, 200, 800, 1.0

    def __init__(self, target: Target, reference: Reference) -> None:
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
        points, potentials, chances = map(np.array, zip(*steps, strict=True))
        return Moves(points, potentials, chances.mean())
