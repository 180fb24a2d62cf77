"""Identities: short descriptions of models, noise and priors that tell two of them apart.

An identity is plain JSON data: strings, integers, floats, None, and lists and dictionaries of
them. It is the same on any number of ranks, except that its floats may differ by rounding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from mpi4py import MPI

from fem_inverse.spaces import Array, Block, Space

RELATIVE_TOLERANCE = 1e-7
"""Floats that agree to this count as equal. Readings that were simulated on another number of ranks
differ by the tolerance of the solvers, which is some digits smaller."""

SHARE_OF_SPREAD = 1e-4
"""Numbers on a large offset must agree to this part of their spread, which is below any noise."""
ROUNDING = 1e-12
"""No numbers need agree to a smaller part of their size, as sums over ranks round differently."""
PROJECTIONS = 4
"""One random projection may happen to hide a difference, but hardly so many."""

LISTED_UP_TO = 50
"""So few scalars are compared one by one; more get a digest, to keep files small."""


def digest(values: Any, space: Space | None = None, field: bool = True) -> list[Any]:
    """The identity of an array: its size, and random projections of its entries.

    The finite entries are projected apart from the places of the others, so that NaN, the two
    infinities and zero are all told from each other.

    Args:
        space: The layout of a vector that the ranks share, which makes the call collective. Leave
            it out for an array that every rank holds whole.
        field: False for numbers that only belong to the entries of a field, such as their σ.
    """
    x = np.ravel(values).astype(float)
    space = space or Space(MPI.COMM_SELF, {"values": Block(x.size)})
    others = np.isnan(x) + 2.0 * np.isposinf(x) + 4.0 * np.isneginf(x)
    finite, plain = _unframed(np.where(others, 0.0, x), space, field)
    return [space.dimension, *space.pair(np.array([finite, others]), plain.normal(0)).tolist()]


def fine_digest(values: Any, space: Space | None = None, within: float | None = None) -> Any:
    """The identity of numbers that may lie on a large offset, as times since 1970 do.

    Args:
        space: That of `digest`.
        within: The norm of a difference that counts as none. By default their spread gives it.
    """
    x = np.ravel(values).astype(float)
    space = space or Space(MPI.COMM_SELF, {"values": Block(x.size)})
    present = 1.0 * np.isfinite(x)
    x, plain = _unframed(np.where(present, x, 0.0), space, True)
    norm = lambda y: float(np.sqrt(space.pair(y, y)))
    if within is None:
        mean = space.pair(x, present) / max(space.pair(present, present), 1)
        within = SHARE_OF_SPREAD * norm(present * (x - mean))
    projections = space.pair(plain.normal(0, PROJECTIONS), x).tolist()
    return {"projections": projections, "within": within + ROUNDING * norm(x)}


def _unframed(finite: Array, space: Space, field: bool) -> tuple[Array, Space]:
    """The entries in a frame that is the same on any ranks, in place, and their space."""
    # The entries of some fields, such as Raviart-Thomas ones, depend on the partition.
    for name, block in space.blocks.items():
        if field and block.frame and (frame := block.frame()) is not None:
            finite[space.slices[name]] = frame @ finite[space.slices[name]]
    blocks = {name: replace(block, frame=None) for name, block in space.blocks.items()}
    return finite, Space(space.comm, blocks)


def entrywise(values: Any) -> list[Any]:
    """The identity of numbers that may differ in units: in a digest the large hide the small."""
    if np.size(values) > LISTED_UP_TO:
        return digest(values)
    return [x if np.isfinite(x) else str(x) for x in np.ravel(values).astype(float).tolist()]


def by_block(space: Space, x: Array, field: bool = True) -> dict[str, Any]:
    """The identity of each block of a vector; `field` is that of `digest`. Collective."""
    found = {}
    for name, entries in space.split(x).items():
        block = space.part(name)
        found[name] = entrywise(entries) if block.replicated else digest(entries, block, field)
    return found


def same(one: Any, other: Any) -> bool:
    """Whether two identities are equal, up to rounding in their floats."""
    if isinstance(one, dict) and isinstance(other, dict):
        if one.keys() == other.keys() == {"projections", "within"}:
            gaps = np.subtract(one["projections"], other["projections"])
            return bool(np.abs(gaps).max() <= max(one["within"], other["within"]))
        return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return bool(np.isclose(one, other, rtol=RELATIVE_TOLERANCE, atol=0, equal_nan=True))
    return bool(one == other)


def probes(space: Space, start: Array, distances: Sequence[float]) -> Array:
    """Fixed points within the bounds, at which to sample a function. Collective.

    Args:
        distances: For each point, the most by which an entry moves, in units of its scale.
    """
    shares = (3 + np.tanh(space.normal(0, len(distances)))) / 4
    # The entries of some fields have signs that depend on the partition. Those are only scaled.
    signed = {name: bool(b.frame and b.frame() is not None) for name, b in space.blocks.items()}
    steps = np.where(space.join(signed), start, shares * space.scales)
    return space.clip(start + np.reshape(distances, (-1, 1)) * steps)


def check_same_on_all_ranks(comm: MPI.Comm, describe: Callable[[], Mapping[str, Any]]) -> None:
    """Refuse input that every rank should hold alike, but does not. Collective.

    Ranks that disagree would take different branches, and then wait for each other for ever.

    Args:
        describe: Gives identities under the words that name them. One rank alone does not call it.
    """
    if comm.size == 1:
        return
    first, *others = comm.allgather(describe())
    for what in first:
        for rank in (r for r, other in enumerate(others, 1) if not same(first[what], other[what])):
            raise ValueError(
                f"Rank 0 and rank {rank} differ in {what}. Every rank must be given the same: seed "
                "random numbers alike on all ranks, or make the input on one and broadcast it."
            )
