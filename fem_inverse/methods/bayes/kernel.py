"""What the samplers share: the state of a chain, its moves, and what is tuned."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fem_inverse.spaces import Array

from .target import Target
from .warp import Warp


@dataclass(frozen=True, eq=False)
class Tuning:
    """What the warm-up learns, for all chains together.

    Attributes:
        step: The size of a step.
        factor: Whitens the unknowns: `z @ factor` has about the posterior's covariance. It is
            empty for samplers that learn none.
        duration: The longest Hamiltonian trajectory.
        warp: What the unknowns go through before they are whitened.
    """

    step: float
    factor: Array = field(default_factory=lambda: np.zeros((0, 0)))
    duration: float = 0.0
    warp: Warp | None = None


@dataclass(eq=False)
class Walker:
    """One chain while it moves.

    Attributes:
        step: Its own step size, which differs from the others' only during the warm-up.
        gradient: At `x`, if a sampler has needed it.
        tally: How many proposals were made, accepted, outside the support, and so on.
    """

    x: Array
    potential: float
    step: float
    rng: np.random.Generator
    gradient: Array | None = None
    tally: Counter = field(default_factory=Counter)

    def count(self, tried: Array | float, accepted: Any) -> None:
        """Count proposals from their potentials."""
        self.tally["proposed"] += np.size(tried)
        self.tally["accepted"] += int(accepted)
        self.tally["outside"] += int(np.count_nonzero(tried == np.inf))
        self.tally["failed"] += int(np.count_nonzero(tried != tried))


@dataclass(frozen=True, eq=False)
class Moves:
    """Some steps of one chain, one in each row.

    Attributes:
        acceptance: The mean probability with which a proposal was accepted.
    """

    points: Array
    potentials: Array
    acceptance: float
    gradients: Array | None = None


class Kernel(ABC):
    """A Markov kernel that is reversible with respect to its target. Collective.

    Attributes:
        acceptance: What the step size is tuned for.
        batch: The steps between changes of the step size.
        pace: The steps between meetings of the chains, at which they are saved.
        warmup: The default number of steps for tuning.
        largest: The largest step size that makes sense.
    """

    target: Target
    acceptance: float
    batch: int
    pace: int
    warmup: int
    largest = np.inf

    def walker(self, x: Array, step: float, rng: np.random.Generator) -> Walker:
        return Walker(x, self.target.potentials(x[None])[0], step, rng)

    @abstractmethod
    def move(self, walkers: Sequence[Walker], tuning: Tuning, count: int) -> list[Moves]:
        """Take `count` steps with each walker."""

    def learn(self, tuning: Tuning, points: Array, gradients: Array, steps: int) -> Tuning:
        """A better tuning, from a selection of so many steps, as arrays of chains and rows."""
        return tuning


def probability(rise: Array | float) -> Array:
    """The chance of accepting a rise in energy; zero if that is NaN."""
    return np.exp(-np.maximum(np.where(rise == rise, rise, np.inf), 0.0))
