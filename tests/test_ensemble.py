"""Groups of ranks, and the Maps that they share out."""

import numpy as np
import pytest
from support import COMM, space

import fem_inverse as fi


def test_ensembles_do_not_use_up_the_communicators():
    for _ in range(1100):  # MPICH has 2,048, and a split takes two
        fi.Ensemble(COMM)
        temporary = COMM.Dup()
        assert fi.Ensemble(temporary).sum(1.0) == COMM.size
        temporary.Free()


def test_the_maps_of_a_problem_take_lists():
    V = space(1, 4)
    pde = fi.models.heat_conduction(V, fi.Scalar(0.0), source=8.0, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(pde, fi.Measurements([0.5], [1.0], 1.0))
    assert problem.forward.at([1]).value == pytest.approx(np.exp(-1))
    assert problem.natural.at([1]).value == 1
