"""Identities: short descriptions of models, noise and priors that tell two of them apart.

An identity is plain JSON data: strings, integers, floats, None, and lists and dictionaries of
them. It is the same on any number of ranks, except that its floats may differ by rounding.
"""

from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.spaces import Array, Block, Space

RELATIVE_TOLERANCE = 1e-7
"""Floats that agree to this count as equal. Readings that were simulated on another number of ranks
differ by the tolerance of the solvers, which is some digits smaller."""

PROBE_DISTANCES = (0.01, 0.3, 3.0, 30.0)
"""A function that is known only by its values is evaluated this far from the start, in units of
each unknown's scale. Two nonlinearities may agree near the start, and yet differ far from it."""


def digest(values: Any, space: Space | None = None) -> list[Any]:
    """The identity of an array: its size, and random projections of its entries.

    The finite entries are projected apart from the places of the others, so that NaN, the two
    infinities and zero are all told from each other.

    Args:
        space: The layout of a vector that the ranks share, which makes the call collective. Leave
            it out for an array that every rank holds whole.
    """
    x = np.ravel(values).astype(float)
    space = space or Space(MPI.COMM_SELF, {"values": Block(x.size)})
    others = np.isnan(x) + 2.0 * np.isposinf(x) + 4.0 * np.isneginf(x)
    rows = np.array([np.where(others, 0.0, x), others])
    return [space.dimension, *space.pair(rows, space.normal(0)).tolist()]


def same(one: Any, other: Any) -> bool:
    """Whether two identities are equal, up to rounding in their floats."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return bool(np.isclose(one, other, rtol=RELATIVE_TOLERANCE, atol=0, equal_nan=True))
    return bool(one == other)


def probes(space: Space, start: Array) -> Array:
    """Fixed points within the bounds, near to a start and far from it, as rows. Collective."""
    steps = np.abs(space.normal(0, 2 * len(PROBE_DISTANCES))) * space.scales
    distances = np.outer(PROBE_DISTANCES, [1, -1]).reshape(-1, 1)
    return space.clip(start + distances * steps)
