"""Failures, and how they reach every rank."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType

from mpi4py import MPI


class SolveError(RuntimeError):
    """The model has no usable solution at these parameters. Raised on every rank.

    A line search answers it with a shorter step; most other callers pass it on.

    Attributes:
        step: The position of the step that failed among all steps of the model, if one did.
    """

    step: int | None = None


@contextmanager
def collectively(comm: MPI.Comm) -> Iterator[None]:
    """Raise on every rank what the enclosed code raises on any. That code must not communicate."""
    failure = None
    try:
        yield
    except Exception as error:
        failure = error
    failures = comm.allgather(failure)
    first = failure or next((error for error in failures if error is not None), None)
    if first is not None:
        raise first


def abort_on_uncaught_exceptions() -> None:
    """End the whole job when one rank dies, since the others would wait for it for ever."""
    if not MPI.Is_initialized() or MPI.COMM_WORLD.size == 1:
        return
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report(kind, error, trace)
        sys.stdout.flush()
        sys.stderr.flush()
        time.sleep(0.5)  # the launcher drops what it has not yet passed on
        MPI.COMM_WORLD.Abort(1)

    sys.excepthook = hook
