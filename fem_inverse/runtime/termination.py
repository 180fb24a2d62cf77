"""The answer to SIGTERM while no checkpoint is open: leave at once, with status 143."""

import os
import signal
import sys
import threading
from contextlib import suppress

from mpi4py import MPI

STATUS = 128 + signal.SIGTERM
"""The status by which shells and schedulers know a job that SIGTERM ended."""


def exit_on_sigterm() -> None:
    """Take SIGTERM back from PETSc, whose handler reports a crash and exits with status 59.

    Call it after PETSc has been imported. A handler that the program had set itself is restored:
    Python still lists it, because PETSc replaced it without Python's knowledge.
    """
    if threading.current_thread() is threading.main_thread():
        own = signal.getsignal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, own if own not in (None, signal.SIG_DFL) else _exit)


def _exit(*_: object, pid: int = os.getpid()) -> None:
    # SystemExit would not do: it can be swallowed in a callback from C, and in parallel it waits
    # in MPI_Finalize for ranks that are themselves waiting for this one.
    for stream in (sys.stdout, sys.stderr):
        with suppress(RuntimeError, OSError, ValueError):  # it was being written to, or is closed
            stream.flush()
    forked = os.getpid() != pid  # the end of a worker process must not end the job
    if not forked and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1:
        MPI.COMM_WORLD.Abort(STATUS)
    os._exit(STATUS)
