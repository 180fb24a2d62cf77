"""Progress on long work, shown by one rank."""

import sys
from typing import Any

from mpi4py import MPI


def progress_bar(comm: MPI.Comm, title: str, show: bool, total: int | None = None) -> Any:
    """A tqdm bar that appears once the work has taken a few seconds; sparing in a log file."""
    from tqdm import tqdm

    return tqdm(
        desc=title,
        total=total,
        disable=not show or comm.rank != 0,
        delay=3,
        mininterval=0.2 if sys.stderr.isatty() else 20,
        maxinterval=60,
        leave=False,
    )
