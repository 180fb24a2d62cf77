"""Vectors as flat arrays with named blocks. A block of k vectors is an array with k rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

Array = NDArray[np.float64]
Vector = Annotated[Array, "vector"]
"""In a result or a checkpoint: an array whose last axis is a vector of the problem's Space."""
Dual = Annotated[Array, "dual"]
"""The same for derivatives. They are stored apart, as a change of basis acts on them inversely."""
Diagonal = Annotated[Array, "diagonal"]
"""The same for variances and curvatures, which keep their sign if a basis function is flipped."""
Readings = Annotated[dict[str, Array], "readings"]
"""In a result: blocks of the problem's predicted readings."""
Action = Callable[[Array], Array]
"""A linear operator, as a function of a block of rows."""

Indices = NDArray[np.integer]
Mask = NDArray[np.bool_]
Seed = int | np.random.SeedSequence | np.random.Generator


def allsum(comm: MPI.Comm, local: Any) -> Array:
    """The sum of an array over the ranks. Collective."""
    if comm.size == 1:
        return np.asarray(local, dtype=float)
    total = np.array(local, dtype=float, order="C")
    comm.Allreduce(MPI.IN_PLACE, total)
    return total


@dataclass(frozen=True, eq=False)
class Block:
    """One named part of a vector.

    Attributes:
        size: The number of entries on this rank.
        lower, upper: Bounds on the entries.
        weights: The diagonal metric: the squared norm is `sum(weights * x**2)`.
        distributed: The number of entries on all ranks together, where each holds its own share.
            None for a block that every rank holds whole.
        labels: Gives each entry of a distributed block a number that is the same on any number of
            ranks. Collective.
        format_1_labels: Gives the labels that files of format 1 have, if they may be others.
        frame: Gives the sparse matrix from this rank's entries to values that do not depend on the
            partition, or None if the entries are such values. For Raviart-Thomas and Nédélec
            fields they are not, since edges and faces point as the partition has it. Collective.
    """

    size: int
    lower: Array | float = -np.inf
    upper: Array | float = np.inf
    weights: Array | float = 1.0
    distributed: int | None = None
    labels: Callable[[], Indices] | None = None
    format_1_labels: Callable[[], Indices] | None = None
    frame: Callable[[], Any] | None = None

    @property
    def dimension(self) -> int:
        """The number of entries on all ranks together."""
        return self.size if self.distributed is None else self.distributed

    def normal(self, rng: np.random.Generator, count: int) -> Array:
        """`count` rows of standard normal entries, whatever the partition. Collective."""
        if self.labels is None:
            return rng.standard_normal((count, self.size))
        from scipy.special import ndtri

        # SplitMix64 is counter based: a rank jumps straight to the entries that it owns.
        keys = rng.integers(2**63, size=(count, 1), dtype=np.uint64)
        bits = keys + self.labels().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
        noise = ndtri(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)
        frame = self.frame() if self.frame else None
        return noise if frame is None else noise * np.sign(frame.diagonal())


class Space:
    """The layout, bounds and metric of vectors. Methods that reduce are collective.

    Derivatives are dual vectors: `pair` them with a vector, or convert them with `riesz`.

    Attributes:
        scalars: The names of the blocks that every rank holds whole.
        replicated: Whether those are all the blocks.
    """

    def __init__(self, comm: MPI.Comm, blocks: Mapping[str, Block]) -> None:
        self.comm = comm
        self.blocks = dict(blocks)
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, block in self.blocks.items():
            self.slices[name] = slice(self.size, self.size + block.size)
            self.size += block.size
        self.dimension = sum(block.dimension for block in self.blocks.values())
        self.scalars = [name for name, block in self.blocks.items() if block.distributed is None]
        self.replicated = len(self.scalars) == len(self.blocks)

    def part(self, *names: str) -> "Space":
        """The Space of these blocks alone."""
        return Space(self.comm, {name: self.blocks[name] for name in names})

    def with_bounds(self, lower: Array, upper: Array) -> "Space":
        """The same layout and metric, with other bounds."""
        ends = ((name, lower[part], upper[part]) for name, part in self.slices.items())
        return Space(self.comm, {n: replace(self.blocks[n], lower=a, upper=b) for n, a, b in ends})

    def ones(self, names: Iterable[str]) -> Array:
        """The vector that is 1 in these blocks, and 0 in the others."""
        return self.join(dict.fromkeys(names, 1.0))

    def _gather(self, entry: Callable[[Block], Any]) -> Array:
        return self.join({name: entry(block) for name, block in self.blocks.items()})

    @cached_property
    def lower(self) -> Array:
        return self._gather(lambda block: block.lower)

    @cached_property
    def upper(self) -> Array:
        return self._gather(lambda block: block.upper)

    @cached_property
    def weights(self) -> Array:
        return self._gather(lambda block: block.weights)

    @cached_property
    def scales(self) -> Array:
        """The size of a typical change of each entry: a scalar's scale, and 1 in a field."""
        return self._gather(lambda block: block.weights**-0.5 if block.distributed is None else 1.0)

    @cached_property
    def bounded(self) -> bool:
        return self.any(np.isfinite(self.lower) | np.isfinite(self.upper))

    @cached_property
    def _counted(self) -> Array:
        return self._gather(lambda block: block.distributed is not None or self.comm.rank == 0)

    def split(self, x: NDArray) -> dict[str, NDArray]:
        """Views of the blocks."""
        return {name: x[..., part] for name, part in self.slices.items()}

    def join(self, parts: Mapping[str, Any], count: int | None = None) -> Array:
        """A vector, or `count` of them, from its blocks. Missing blocks are zero."""
        x = np.zeros(self.size if count is None else (count, self.size))
        for name, part in parts.items():
            x[..., self.slices[name]] = part
        return x

    def pair(self, a: Array, b: Array) -> Any:
        """The pairing `a @ b.T` of dual and primal vectors, with shared entries counted once."""
        if self.replicated or self.comm.size == 1:
            return a @ b.T
        a, b = (a * self._counted, b) if a.size < b.size else (a, b * self._counted)
        return allsum(self.comm, a @ b.T)[()]

    def agreed(self, x: Array) -> Array:
        """A copy of a vector in which the shared entries are those of the first rank.

        Beside a field they lie at another place in each rank's array, and so are rounded otherwise.
        """
        x = np.array(x, dtype=float)
        if not self.replicated and self.comm.size > 1:
            shared = [self.slices[n] for n, b in self.blocks.items() if b.distributed is None]
            for part in shared:
                self.comm.Bcast(x[part])
        return x

    def pair_rows(self, a: Array, b: Array) -> Array:
        """The pairing of each row of `a` with the same row of `b`."""
        if self.replicated or self.comm.size == 1:
            return np.vecdot(a, b)
        return allsum(self.comm, np.vecdot(a, b * self._counted))

    def any(self, mask: Mask) -> bool:
        """Whether any entry is true on any rank."""
        found = bool(mask.any())
        return found if self.replicated else self.comm.allreduce(found, MPI.LOR)

    def riesz(self, dual: Array) -> Array:
        """The vector that represents a derivative in the metric."""
        return dual / self.weights

    def norm(self, x: Array) -> float:
        return float(np.sqrt(self.pair(self.weights * x, x)))

    def dual_norm(self, dual: Array) -> float:
        return self.norm(self.riesz(dual))

    def clip(self, x: Array) -> Array:
        """The nearest vector within the bounds."""
        return np.clip(x, self.lower, self.upper)

    def normal(self, seed: Seed, count: int | None = None) -> Array:
        """Standard normal entries, the same on any number of ranks."""
        rng = np.random.default_rng(seed)
        draws = {name: block.normal(rng, count or 1) for name, block in self.blocks.items()}
        rows = self.join(draws, count or 1)
        return rows[0] if count is None else rows
