"""Checkpoints, so that long work survives a kill and stops cleanly on SIGTERM."""

import signal
import sys
import threading
import time
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from mpi4py import MPI

from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import collectively
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Vector

from . import storage

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")
SHARE = 0.02
"""The share of the time that may go to saving states."""


class Stopped(Exception):
    """SIGTERM has come and the state is saved. It unwinds all groups to the end of `with`."""


@record("Vectors")
class Vectors:
    """Marks an array as vectors of the problem's Space, where no annotated field does."""

    array: Vector


class Checkpoint:
    """A folder in which a method keeps its progress. All methods are collective.

        with Checkpoint(folder, problem, "sample", {"seed": seed, "draws": draws}) as saved:
            def chain(number):
                state = saved.load(f"chain {number}") or first_state()
                while not state.done:
                    state = advance(state)
                    saved.save(f"chain {number}", state)
                return state

            chains = saved.map(ensemble, chain, range(4))

    Each key is one file, written atomically by the group that does the task, so work resumes on any
    number of ranks and groups. States and outcomes are what `storage` can write: plain data and the
    package's dataclasses, with vectors annotated as `Vector`. After SIGTERM the next `save`, or the
    end of a task, writes and exits with status 143. With no folder, nothing is kept.

    Args:
        method, settings: What else must be the same for a run to resume: plain data, which is
            compared as it prints. Leave out what may change, such as an iteration limit.
    """

    def __init__(
        self,
        folder: str | Path | None,
        problem: Problem,
        method: str,
        settings: dict[str, Any],
    ) -> None:
        self.folder, self.problem = None if folder is None else Path(folder), problem
        self._terminated, self._due, self._batches = False, 0.0, 0
        self._handler: Any = None
        if self.folder is None:
            return
        self._settings = {"the method": method} | settings
        self._identified = storage.Identified(problem, problem.fingerprint)
        if self.load("run") is None:  # loading refuses a folder that belongs to other work
            self.save("run", method, force=True)

    def __enter__(self) -> "Checkpoint":
        if self.folder is not None and threading.current_thread() is threading.main_thread():
            self._handler = signal.signal(signal.SIGTERM, self._terminate) or signal.SIG_DFL
        return self

    def _terminate(self, *_: object) -> None:
        self._terminated = True

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGTERM, self._handler)
        if isinstance(error, Stopped):
            if self.problem.everyone.rank == 0:
                print(
                    f"Stopped by SIGTERM. Run again to resume from {self.folder}.", file=sys.stderr
                )
            raise SystemExit(128 + signal.SIGTERM) from None
        if self._terminated and error is None:  # it came after the last save
            signal.raise_signal(signal.SIGTERM)

    def _path(self, key: str) -> Path:
        assert self.folder is not None
        readable = "".join(letter if letter.isalnum() else "_" for letter in key)[:60]
        return self.folder / f"{readable}-{zlib.crc32(key.encode()):08x}.h5"

    def _find(self, key: str) -> list[Any]:
        if self.folder is None:
            return []
        with collectively(self.problem.comm):
            there = self._path(key).exists()
        if not self.problem.comm.bcast(there):
            return []
        return [storage.read(self._path(key), [self._identified], self._settings)]

    def load(self, key: str) -> Any:
        """The state last saved under this key, or None."""
        return next(iter(self._find(key)), None)

    def save(self, key: str, state: Any, force: bool = False) -> None:
        """Keep a state. Call it at every step: it writes only as often as is cheap, or if forced.

        `state` may be a function that gives the state, if that is costly to put together.
        """
        if self.folder is None:
            return
        problem, start = self.problem, time.monotonic()
        flags = np.array([force or start >= self._due, self._terminated], dtype=np.int32)
        problem.everyone.Allreduce(MPI.IN_PLACE, flags)
        if flags.any():
            tree = state() if callable(state) else state
            storage.write(self._path(key), tree, [self._identified], self._settings)
            self._due = time.monotonic() + (time.monotonic() - start) / SHARE
        if flags[1]:
            raise Stopped

    def map(
        self,
        ensemble: Ensemble,
        function: Callable[[Task], Outcome],
        tasks: Iterable[Task],
        key: str | None = None,
    ) -> list[Outcome]:
        """`ensemble.map`, in which no finished task is done again. Tasks should not be tiny.

        Args:
            key: Names this batch of tasks; by default batches are told apart by their order.
        """
        self._batches += 1
        batch = f"batch {self._batches}" if key is None else key

        def remembered(numbered: tuple[int, Task]) -> Outcome:
            name = f"{batch} task {numbered[0]}"
            if not (found := self._find(name)):
                found = [function(numbered[1])]
                self.save(name, found[0], force=True)
            return found[0]

        return ensemble.map(remembered, enumerate(tasks))
