"""Who owns which entries, and ghost updates for whole stacks of vectors in one message."""

from functools import cached_property

import numpy as np
from dolfinx import fem
from mpi4py import MPI

from fem_inverse.spaces import Array, Indices, allsum


class Halo:
    """The layout of a function space: owned entries first, then ghosts. Collective.

    It works on plain arrays, since every DOLFINx vector holds communicators and MPI has few.
    """

    def __init__(self, V: fem.FunctionSpace) -> None:
        self.mesh, self.comm, self.dofmap = V.mesh, V.mesh.comm, V.dofmap
        self.index_map, self.width = V.dofmap.index_map, V.dofmap.index_map_bs
        self.owned = self.index_map.size_local * self.width
        self.size = self.owned + self.index_map.num_ghosts * self.width
        self.total = self.index_map.size_global * self.width
        self.offset = self.index_map.local_range[0] * self.width
        self._ghosts = unroll(self.index_map.ghosts, self.width)
        owners = np.repeat(self.index_map.owners, self.width)
        theirs = [np.flatnonzero(owners == rank) for rank in range(self.comm.size)]
        mine = self.comm.alltoall([self._ghosts[entries] for entries in theirs])
        self._theirs = {rank: self.owned + e for rank, e in enumerate(theirs) if len(e)}
        self._mine = {rank: e - self.offset for rank, e in enumerate(mine) if len(e)}
        self.components: list[Indices] = [
            np.arange(i, self.owned, self.width) for i in range(self.width)
        ]
        if V.ufl_element().is_mixed:
            dofs = [np.unique(V.sub(i).dofmap.list) for i in range(V.num_sub_spaces)]
            self.components = [entries[entries < self.owned] for entries in dofs]

    def numbers(self) -> Indices:
        """The global number of each local entry."""
        return np.concatenate([self.offset + np.arange(self.owned), self._ghosts])

    def _exchange(
        self, x: np.ndarray, send: dict[int, Indices], receive: dict[int, Indices]
    ) -> dict[int, np.ndarray]:
        inbox = {rank: np.empty((*x.shape[:-1], len(e)), x.dtype) for rank, e in receive.items()}
        outbox = {rank: np.take(x, entries, axis=-1) for rank, entries in send.items()}
        requests = [self.comm.Irecv(buffer, rank) for rank, buffer in inbox.items()]
        requests += [self.comm.Isend(buffer, rank) for rank, buffer in outbox.items()]
        MPI.Request.Waitall(requests)
        return inbox

    def spread(self, owned: np.ndarray) -> np.ndarray:
        """Append the current values of the ghosts. May return its argument."""
        if self.comm.size == 1:
            return owned
        local = np.empty((*owned.shape[:-1], self.size), owned.dtype)
        local[..., : self.owned] = owned
        for rank, values in self._exchange(owned, self._mine, self._theirs).items():
            local[..., self._theirs[rank]] = values
        return local

    def collect(self, local: np.ndarray, merge: np.ufunc = np.add) -> np.ndarray:
        """Merge what ghosts hold into their owners' entries. May return its argument."""
        if self.comm.size == 1:
            return local
        owned = local[..., : self.owned].copy()
        for rank, values in self._exchange(local, self._theirs, self._mine).items():
            entries = self._mine[rank]
            owned[..., entries] = merge(owned[..., entries], values)
        return owned

    @cached_property
    def labels(self) -> Indices:
        """Numbers of the owned entries that do not depend on the partition."""
        dofs = unroll(self.dofmap.list, self.dofmap.bs)
        per_cell = self.dofmap.dof_layout.num_dofs * self.dofmap.bs
        cells = np.asarray(self.mesh.topology.original_cell_index, dtype=np.int64)
        first = np.full(self.size, np.iinfo(np.int64).max)
        np.minimum.at(first, dofs, unroll(cells, per_cell))
        return self.collect(first, np.minimum)


class Shared:
    """The layout of a few numbers that every rank holds."""

    def __init__(self, comm: MPI.Comm, size: int) -> None:
        self.comm, self.owned, self.size = comm, size, size
        self.components: list[Indices] = [np.arange(size)]

    def spread(self, owned: Array) -> Array:
        return owned

    def collect(self, local: Array) -> Array:
        return allsum(self.comm, local)


def unroll(nodes: Indices, width: int) -> Indices:
    """The entries of nodes that have `width` components each."""
    return (width * np.ravel(nodes).astype(np.int64)[:, None] + np.arange(width)).ravel()
