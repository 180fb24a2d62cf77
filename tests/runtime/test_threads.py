"""Threads that share a model get the answers of serial calls."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import space

import fem_inverse as fi


@pytest.mark.serial
def test_values_and_derivatives_are_right_in_threads():
    V = space(1, 200)
    pde = fi.models.heat_conduction(V, fi.Scalar(0.0), source=8.0, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(pde, cost=fi.Points([0.5]))  # the cost is exp(-m)

    def evaluate(m):
        point = problem.at({"m": m})
        return pde.predict(fi.Points([0.5]), m=m)[0], -point.gradient[0], point.hessian([1.0])[0]

    values, interval = np.linspace(0, 1, 100), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = np.array(list(pool.map(evaluate, values)))
    finally:
        sys.setswitchinterval(interval)
    assert found == pytest.approx(np.exp(-values)[:, None].repeat(3, axis=1))
