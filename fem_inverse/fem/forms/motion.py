"""Noticing that a mesh has moved, so that what was computed from its nodes is computed again.

DOLFINx lets a user write to `mesh.geometry.x` at any time and tells nobody. So the coordinates are
compared with a copy, which costs far less than any assembly.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from dolfinx.mesh import Mesh
from mpi4py import MPI

from fem_inverse.runtime.threads import LOCK
from fem_inverse.spaces import Array

T = TypeVar("T")
_last_seen: WeakKeyDictionary[Mesh, tuple[int, Array]] = WeakKeyDictionary()
_displaced: WeakKeyDictionary[Mesh, tuple[int, float]] = WeakKeyDictionary()
_trials = count(-1, -1)


def geometry_version(mesh: Mesh) -> int:
    """A number that is new whenever the nodes have moved since the last call. Collective."""
    version, seen = _last_seen.get(mesh, (0, None))
    x = mesh.geometry.x
    if mesh.comm.allreduce(seen is None or not np.array_equal(seen, x), MPI.LOR):
        version += 1
        _last_seen[mesh] = version, x.copy()
    return version


@contextmanager
def displaced(mesh: Mesh, steps: Array) -> Iterator[None]:
    """Move the nodes for a trial. What was computed before it is valid again after. Collective.

    Args:
        steps: What is added to `mesh.geometry.x`.
    """
    with LOCK:
        version, x = geometry_version(mesh), mesh.geometry.x
        before, reach = _last_seen[mesh], np.linalg.norm(steps, axis=1).max(initial=0.0)
        _displaced[mesh] = version, mesh.comm.allreduce(float(reach), MPI.MAX)
        try:
            x += steps
            _last_seen[mesh] = next(_trials), x.copy()
            yield
        finally:
            x[:], _last_seen[mesh] = before[1], before
            del _displaced[mesh]


def at_rest(mesh: Mesh) -> tuple[int, float]:
    """The geometry's version without any trial, and how far a trial has moved it. Collective."""
    return _displaced.get(mesh) or (geometry_version(mesh), 0.0)


class PerGeometry(Generic[T]):
    """Calling it gives `make()`, which is kept until one of the meshes moves. Collective."""

    def __init__(self, mesh: Mesh, make: Callable[[], T], *more: Mesh) -> None:
        self._meshes, self._make = (mesh, *more), make
        self._version: tuple[int, ...] = ()

    def __call__(self) -> T:
        if (version := tuple(map(geometry_version, self._meshes))) != self._version:
            self._value, self._version = self._make(), version
        return self._value
