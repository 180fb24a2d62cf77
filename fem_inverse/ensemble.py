"""Independent tasks, spread over groups of ranks."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.spaces import Array, allsum

Task = TypeVar("Task")
Outcome = TypeVar("Outcome")


def _free(parent: MPI.Comm, key: int, splits: dict[int, tuple[MPI.Comm, MPI.Comm]]) -> None:
    for group, across in splits.values():
        group.Free()
        across.Free()


def _split(comm: MPI.Comm, groups: int) -> tuple[MPI.Comm, MPI.Comm]:
    """This rank's group, and the ranks at the same position in all groups. Collective.

    MPI has only about 2,000 communicators. So each split is made once, and kept as an attribute of
    `comm`, with which MPI frees it.
    """
    if comm.Get_attr(_splits_key()) is None:
        comm.Set_attr(_splits_key(), {})
    splits: Any = comm.Get_attr(_splits_key())
    if groups not in splits:
        group, member = divmod(comm.rank, comm.size // groups)
        splits[groups] = comm.Split(group), comm.Split(member)
    return splits[groups]


@cache
def _splits_key() -> int:
    return MPI.Comm.Create_keyval(delete_fn=_free)


class Ensemble:
    """A split of a communicator into equal groups. Collective.

    Each group builds its own copy of the mesh on `ensemble.comm`, and the groups then share out
    experiments, starts and other tasks.

    Args:
        comm: The ranks to split.
        groups: The number of groups; by default one for each rank.

    Attributes:
        comm: The ranks of this group.
        across: The ranks of all groups that hold the same part of the mesh as this one.
        group: This group's number.
    """

    def __init__(self, comm: MPI.Comm, groups: int | None = None) -> None:
        self.groups = comm.size if groups is None else groups
        if self.groups < 1 or comm.size % self.groups:
            raise ValueError(
                f"{comm.size} ranks cannot form {self.groups} equal groups. "
                "Choose a number of groups that divides the number of ranks."
            )
        self.everyone = comm
        self.group = comm.rank // (comm.size // self.groups)
        alone = (comm, MPI.COMM_SELF)
        self.comm, self.across = alone if self.groups == 1 else _split(comm, self.groups)

    def check(self, comm: MPI.Comm, layout: Any = None) -> None:
        """Refuse a model that is not on this group's ranks, or whose `layout` differs by group."""
        if MPI.Comm.Compare(comm, self.comm) not in (MPI.IDENT, MPI.CONGRUENT):
            raise ValueError("The model is not on this group's ranks. Build it on ensemble.comm.")
        differs = any(other != layout for other in self.across.allgather(layout))
        if self.comm.allreduce(differs, MPI.LOR):
            raise ValueError(
                "The groups hold different unknowns or partitions of the mesh. "
                "Build the same mesh and problem in every group."
            )

    def share(
        self, function: Callable[[Task], Outcome], tasks: Iterable[Task]
    ) -> dict[int, Outcome]:
        """Do this group's tasks, and give their outcomes by task number. Collective.

        What one group raises is raised in all.
        """
        mine = list(enumerate(tasks))[self.group :: self.groups]
        if self.groups == 1:
            return {index: function(task) for index, task in mine}
        with collectively(self.across):
            return {index: function(task) for index, task in mine}

    def gather(self, outcomes: dict[int, Outcome]) -> list[Outcome]:
        """The outcomes of all groups, in task order. Collective."""
        if self.groups > 1:
            outcomes = {k: v for part in self.across.allgather(outcomes) for k, v in part.items()}
        return [outcomes[index] for index in sorted(outcomes)]

    def map(self, function: Callable[[Task], Outcome], tasks: Iterable[Task]) -> list[Outcome]:
        """`[function(task) for task in tasks]` on every rank, each done by one group. Collective.

        Outcomes travel between groups, so they must be plain data such as numbers and arrays.
        """
        return self.gather(self.share(function, tasks))

    def sum(self, local: Any) -> Array:
        """The sum of a number or array over the groups. Collective."""
        return allsum(self.across, local)
