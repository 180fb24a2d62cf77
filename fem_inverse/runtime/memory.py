"""How much memory a rank may use, and the refusal of work that needs more."""

import os

from mpi4py import MPI


def machine_memory(comm: MPI.Comm) -> float:
    """The bytes that the poorest rank may count on: its share of its node. Collective."""
    # Ensemble groups share a node too, and only the launcher knows how many ranks it has in all.
    names = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
    launched = max(int(os.environ.get(name, 1)) for name in names)
    neighbours = comm.allgather(MPI.Get_processor_name()).count(MPI.Get_processor_name())
    node = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return comm.allreduce(node / max(launched, neighbours), MPI.MIN)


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
