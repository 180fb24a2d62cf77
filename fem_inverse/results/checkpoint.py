"""The folder in which a long method keeps its progress. Methods use it through `Run`."""

import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Vector

from . import storage

SHARE = 0.02
"""The share of the time that may go to saving states. A run hardly feels so little."""


class Stopped(Exception):
    """SIGTERM has come and the state is saved. It unwinds every group to the end of the run."""


@record("Vectors")
class Vectors:
    """Marks an array as vectors of the problem's Space, where no annotated field does."""

    array: Vector


class Checkpoint:
    """States by key, each in a file of its own. All methods are collective.

    A file is written by the group of ranks that did the work, and is complete or absent. So a run
    can be killed at any moment, and resumed on any number of ranks and groups.

    Args:
        settings: What must be the same for a run to resume, apart from the problem. A folder that
            was begun with other settings, or for another problem, is refused at once.
    """

    def __init__(self, folder: Path, problem: Problem, settings: Mapping[str, Any]) -> None:
        self.folder, self.problem, self._settings = folder, problem, settings
        self._identified, self._due = [storage.Identified(problem, problem.fingerprint)], 0.0
        if self.load("run") is None:
            self.save("run", "begun", force=True)

    def _path(self, key: str) -> Path:
        readable = "".join(letter if letter.isalnum() else "_" for letter in key)[:60]
        return self.folder / f"{readable}-{zlib.crc32(key.encode()):08x}.h5"

    def load(self, key: str) -> Any:
        """The state that was last saved under this key, or None."""
        with collectively(self.problem.comm):
            there = self._path(key).exists()
        if self.problem.comm.bcast(there):
            return storage.read(self._path(key), self._identified, self._settings)
        return None

    def save(self, key: str, state: Any, force: bool = False) -> None:
        """Write a state, or what a function returns, if forced or if the time for it has come."""
        start = time.monotonic()
        if self.problem.everyone.allreduce(force or start >= self._due, MPI.LOR):
            tree = state() if callable(state) else state
            storage.write(self._path(key), tree, self._identified, self._settings)
            self._due = time.monotonic() + (time.monotonic() - start) / SHARE
