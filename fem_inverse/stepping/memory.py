"""A budget for stored states and factorisations, and recomputation beyond it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from mpi4py import MPI

from fem_inverse.runtime.memory import machine_memory

Front = TypeVar("Front")
Record = TypeVar("Record")


@dataclass(frozen=True)
class Budget:
    """How much a model may store on each rank for its derivatives. The rest is recomputed.

    Args:
        memory: Bytes, half for states and half for factorisations. By default 40% of the rank's
            share of the node, or of what Slurm, a container or `ulimit` allows.
        states: A limit on the number of stored states, tangents and adjoints.
        factorizations: A limit on the number of stored factorisations.
    """

    memory: float | None = None
    states: int | None = None
    factorizations: int | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not limit >= 1:
                raise ValueError(f"The budget for {name} must be at least 1, not {limit}.")

    def half(self, comm: MPI.Comm) -> float:
        """The bytes for states, or for factorisations, on the poorest rank. Collective."""
        return 0.2 * machine_memory(comm) if self.memory is None else self.memory / 2


def reverse(
    advance: Callable[[int, Front], tuple[Front, Record]], start: Front, count: int, slots: int
) -> Iterator[Record]:
    """The records of `count` advances from last to first, keeping at most `slots` fronts.

    `advance(index, front)` gives the next front and the record. The binomial schedule recomputes
    least: A. Griewank and A. Walther, "Algorithm 799: Revolve", ACM Transactions on Mathematical
    Software 26 (2000), 19-45.
    """
    import checkpoint_schedules as schedules

    kept: dict[int, Front] = {}
    front = start
    for action in schedules.MultistageCheckpointSchedule(count, max(slots, 1), 0):
        if isinstance(action, schedules.Forward):
            if action.write_ics:
                kept[action.n0] = front
            for index in range(action.n0, action.n1):
                front, record = advance(index, front)
        elif isinstance(action, schedules.Reverse):
            yield record
        elif isinstance(action, schedules.Copy):
            front = kept[action.n]
        elif isinstance(action, schedules.Move):
            front = kept.pop(action.n)
        elif isinstance(action, schedules.EndReverse):
            return
