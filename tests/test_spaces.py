"""Vectors whose blocks are partly shared and partly distributed."""

import numpy as np
from invariance import REFERENCE
from support import COMM


def test_all_ranks_have_one_cost_although_their_scalars_differ_by_rounding():
    problem = REFERENCE.problem("kqf")
    point = problem.at(problem.initial * (1 + COMM.rank * 4 * np.finfo(float).eps))
    shared = (point.value, *point.x[problem.space.slices["q"]])
    assert len(set(COMM.allgather(shared))) == 1
