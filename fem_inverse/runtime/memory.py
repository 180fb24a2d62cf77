"""How much memory a rank may use, and the refusal of work that needs more."""

import os
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from mpi4py import MPI

RANKS_ON_NODE = (
    "MPI_LOCALNRANKS",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_TASKS_PER_NODE",
)
"""The variables in which MPICH, Open MPI and Slurm say how many ranks share a node."""
MEBIBYTE = 2**20
"""The unit of Slurm's memory limits."""


def machine_memory(comm: MPI.Comm) -> float:
    """The bytes that the poorest rank may count on. Collective.

    That is its share of the node, of the job's allocation and of its control group, or what the
    limits on the process itself leave.
    """
    node = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ranks = _ranks_on_node(comm)
    shared = min([node, *_slurm_limits(ranks), *cgroup_limits()])
    return comm.allreduce(min([shared / ranks, *_room_in_process()]), MPI.MIN)


def _ranks_on_node(comm: MPI.Comm) -> int:
    # The groups of an Ensemble share a node too, and only the launcher knows of them all.
    # Slurm writes "32(x2),16" for two nodes with 32 ranks and one with 16.
    settings = ",".join(os.environ.get(name, "") for name in RANKS_ON_NODE)
    launched = [int(count) for count in re.findall(r"(?:^|,)(\d+)", settings)]
    name = MPI.Get_processor_name()
    return max([comm.allgather(name).count(name), *launched])


def _slurm_limits(ranks: int) -> list[float]:
    """The job's memory on this node, by --mem or --mem-per-cpu. Zero stands for no limit."""
    number = lambda name: int(os.environ.get(f"SLURM_{name}") or 0)
    cpus = number("CPUS_ON_NODE") or ranks * (number("CPUS_PER_TASK") or 1)
    limits = (number("MEM_PER_NODE"), number("MEM_PER_CPU") * cpus)
    return [limit * MEBIBYTE for limit in limits if limit]


@cache
def cgroup_limits(root: Path = Path("/")) -> list[float]:
    """The limits of this process's control group and of those above it, as in a container.

    Args:
        root: The folder that holds proc and sys.
    """
    membership, limits = root / "proc/self/cgroup", []
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2
            mount, names = "sys/fs/cgroup", ["memory.max", "memory.high"]
        elif "memory" in controllers.split(","):  # version 1
            mount, names = "sys/fs/cgroup/memory", ["memory.limit_in_bytes"]
        else:
            continue
        path = Path(group.lstrip("/"))
        for file in (root / mount / up / name for up in (path, *path.parents) for name in names):
            with suppress(OSError, ValueError):  # without a limit it is missing, or says "max"
                limits.append(float(file.read_text()))
    return limits


def _room_in_process() -> Iterator[float]:
    """What `ulimit -v` and `ulimit -d` leave. Libraries alone map about a gigabyte."""
    for kind, column in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        limit, usage = resource.getrlimit(kind)[0], Path("/proc/self/statm")
        if limit != resource.RLIM_INFINITY:
            pages = int(usage.read_text().split()[column]) if usage.exists() else 0
            yield max(limit - pages * resource.getpagesize(), 0)


def check_memory(comm: MPI.Comm, size: float, what: str, alternative: str) -> None:
    """Refuse work that needs `size` bytes on some rank, if that is over half of its memory.

    Collective. The message reads "`what` needs ... `alternative`".
    """
    needed, available = comm.allreduce(float(size), MPI.MAX), machine_memory(comm) / 2
    if needed > available:
        raise MemoryError(
            f"{what} needs {needed / 1e9:.3g} GB on one rank, but only {available / 1e9:.3g} GB "
            f"can be spared. {alternative}"
        )
