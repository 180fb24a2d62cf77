"""Samples of the prior."""

import numpy as np

from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, Seed


def sample_prior(problem: Problem, count: int, seed: Seed = 0) -> Array:
    """Independent samples of the prior, as rows of flat vectors for `problem.unpack`. Collective.

    Scalars keep within their bounds, and without a prior are uniform between them.
    """
    space, rng = problem.space, np.random.default_rng(seed)
    check_memory(space.comm, 48 * count * space.size, f"Drawing {count} samples", "Draw fewer.")
    return space.join({n: problem.distribution(n).sample(rng, count) for n in space.blocks}, count)
