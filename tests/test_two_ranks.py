"""The whole suite again, on two ranks. It comes last, when both cores are free."""

import pytest
from support import launch


@pytest.mark.serial
def test_the_suite_on_two_ranks():
    job = launch(["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider"], 2, timeout=1800)
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(" passed") == 2
