"""The memory that a rank may count on."""

import os
import resource

import pytest
from mpi4py import MPI

from fem_inverse.runtime import memory

NODE = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.fixture(autouse=True)
def _no_other_limits(monkeypatch):
    for name in [n for n in os.environ if n in memory.RANKS_ON_NODE or n.startswith("SLURM")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"STEP_TASKS_PER_NODE": "16,32(x100),8"}, NODE / 32),
        ({"TASKS_PER_NODE": "4", "MEM_PER_NODE": "400"}, 100 * 2**20),
        ({"TASKS_PER_NODE": "4", "MEM_PER_NODE": "0"}, NODE / 4),
        ({"TASKS_PER_NODE": "4", "MEM_PER_CPU": "50", "CPUS_PER_TASK": "2"}, 100 * 2**20),
        ({"MEM_PER_CPU": "50", "CPUS_ON_NODE": "8"}, 400 * 2**20),
    ],
)
def test_a_rank_gets_its_share_of_a_slurm_job(monkeypatch, variables, expected):
    monkeypatch.setattr(memory, "cgroup_limits", list)
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert memory.machine_memory(MPI.COMM_SELF) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"": "0::/job/step", "job/memory.max": "1000", "job/step/memory.max": "max"},
        {"": "0::/", "memory.max": "1000"},
        {"": "3:cpu:/a\n2:memory:/outside", "memory/memory.limit_in_bytes": "1000"},
    ],
)
def test_the_tightest_control_group_counts(monkeypatch, tmp_path, files):
    for name, text in files.items():
        path = tmp_path / (f"sys/fs/cgroup/{name}" if name else "proc/self/cgroup")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    limits = memory.cgroup_limits(tmp_path)
    monkeypatch.setattr(memory, "cgroup_limits", lambda: limits)
    assert memory.machine_memory(MPI.COMM_WORLD) == 1000 / MPI.COMM_WORLD.size


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_limit_on_the_process_leaves_what_is_not_yet_used(monkeypatch, kind):
    limit = lambda asked: (10**8 if asked == kind else resource.RLIM_INFINITY,) * 2
    monkeypatch.setattr(resource, "getrlimit", limit)
    assert memory.machine_memory(MPI.COMM_SELF) < 9 * 10**7
