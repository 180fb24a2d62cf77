"""Every method works if a rank owns none of the unknowns, as with a field on one wall."""

from functools import cache

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from support import COMM

import fem_inverse as fi

INSIDE = fi.Points([[0.3, 0.5]])


@cache
def fitted():
    """The flux into the short side of a long strip, whose other end goes to another rank."""
    strip = mesh.create_rectangle(COMM, [[0, 0], [8, 1]], [32, 3])
    side = mesh.create_submesh(strip, 1, fi.extreme_facets(strip, 0, "low"))[0]
    V, Q = fem.functionspace(strip, ("P", 1)), fem.functionspace(side, ("P", 1))
    assert COMM.size == 1 or COMM.allreduce(not Q.dofmap.index_map.size_local)

    def form(u, v, p):
        inside = (ufl.inner(ufl.grad(u), ufl.grad(v)) + u * v) * ufl.dx(strip)
        return inside - p.q * v * ufl.dx(side)

    model = fi.Steady(form, V, {"q": fi.Field(Q)})
    x = np.column_stack([np.linspace(0.25, 1, 6), np.linspace(0.1, 0.9, 6)])
    data = fi.Measurements(x, np.exp(-x[:, 0]), 0.05)
    return fi.minimize(fi.Problem(model, data, prior={"q": fi.L2(Q, 0.25, mean=1.0)}))


METHODS = {
    "laplace": lambda fit: fi.laplace(fit).predict(INSIDE).interval()[:, 0],
    "sample": lambda fit: fi.sample(fit, ess=50).predict(INSIDE).interval()[:, 0],
    "randomized": lambda fit: fi.randomized_fits(fit, 60).predict(INSIDE).interval()[:, 0],
    "profile": lambda fit: fi.profile(fit, INSIDE).intervals()["quantity"],
    "ellipsoid": lambda fit: fi.ellipsoid(fit, INSIDE).intervals()["quantity"],
}


@pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")
def test_the_interval_of_each_method_holds_the_exact_solution():
    for name, method in METHODS.items():
        low, high = method(fitted())
        assert low < np.exp(-0.3) < high < low + 0.3, name


def test_a_design_over_draws_of_the_prior_prefers_the_sensor_at_the_wall():
    candidates = [[0.05, 0.5], [6.0, 0.5]]
    assert list(fi.design(fitted().problem, candidates, 1, samples=3).chosen) == [0]
