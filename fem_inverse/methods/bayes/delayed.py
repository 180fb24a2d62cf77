"""Delayed acceptance: a cheap model proposes, and the true one decides."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from .kernel import Kernel, Moves, Tuning, Walker
from .target import Target


class DelayedAcceptance(Kernel):
    """Proposes the end of a short chain on the coarse target, and corrects for that target.

    The chain has the true posterior wherever the coarse model has a solution, however biased.
    """

    def __init__(self, target: Target, inner: Kernel, subchain: int) -> None:
        self.target, self.inner, self.subchain = target, inner, subchain
        self.acceptance, self.largest = inner.acceptance, inner.largest
        self.batch, self.pace = max(1, inner.batch // subchain), min(inner.pace, 100)

    def move(self, walkers: Sequence[Walker], tuning: Tuning, count: int) -> list[Moves]:
        coarse = [self.inner.walker(walker.x, walker.step, walker.rng) for walker in walkers]
        steps: list[list[tuple]] = [[] for _ in walkers]
        for walker in walkers:  # the warm-up on the coarse model may end where the true one fails
            walker.potential = np.inf if np.isnan(walker.potential) else walker.potential
        for _ in range(count):
            scouts = [copy(walker) for walker in coarse]
            found = self.inner.move(scouts, tuning, self.subchain)
            for chain, (walker, scout) in enumerate(zip(walkers, scouts, strict=True)):
                moved = self.target.space.any(scout.x != walker.x)
                potential = self.target.potentials(scout.x[None])[0] if moved else walker.potential
                rise = float(potential) - float(walker.potential)
                rise -= scout.potential - coarse[chain].potential
                accepted = moved and rise < walker.rng.standard_exponential()
                walker.count(potential, accepted)
                if accepted:
                    walker.x, walker.potential, coarse[chain] = scout.x, potential, scout
                steps[chain].append((walker.x, walker.potential, found[chain].acceptance))
        for walker, scout in zip(walkers, coarse, strict=True):
            walker.tally.update({f"coarse {event}": n for event, n in scout.tally.items()})
        columns = (map(np.array, zip(*own, strict=True)) for own in steps)
        return [Moves(points, values, chances.mean()) for points, values, chances in columns]
