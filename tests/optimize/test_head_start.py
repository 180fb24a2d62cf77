"""A fit's first steps on linear elements change its work, and not its result."""

import numpy as np
import pytest
import ufl
from dolfinx import fem
from support import unit

import fem_inverse as fi
from fem_inverse.fem import pde_model
from fem_inverse.results import checkpoint

SENSORS = np.random.default_rng(0).uniform(0.1, 0.9, (20, 2))


@pytest.fixture(autouse=True)
def even_small_models(monkeypatch):
    monkeypatch.setattr(pde_model, "CHEAPER_FROM", 0)


def conduction(cells, sigma):
    domain = unit(2, cells)
    V, M = (fem.functionspace(domain, ("P", degree)) for degree in (2, 1))
    bcs = [fi.dirichlet(V, 0.0)]
    pde = fi.models.heat_conduction(V, fi.Field(M), bcs=bcs, source=10.0, dx=ufl.dx(degree=4))
    data = fi.simulate(pde, SENSORS, {"m": lambda x: 0.5 + x[0] * x[1]}, sigma=sigma, seed=0)
    return fi.Problem(pde, data, prior={"m": fi.Matern(M, 0.5, 0.5)})


def test_the_optimum_is_that_of_the_true_model():
    problem = conduction(16, 0.01)
    fit, plain = fi.minimize(problem), fi.minimize(problem, problem.initial)
    assert fit.history[0].cost == pytest.approx(problem.cheaper().at(problem.initial).value)
    assert fit.history[0].cost != pytest.approx(plain.history[0].cost, rel=1e-3)
    assert fit.converged and fit.cost == pytest.approx(plain.cost, rel=1e-10)
    assert fit.x == pytest.approx(plain.x, abs=1e-5)


def test_a_head_start_that_has_fitted_its_own_error_is_dropped():
    problem = conduction(7, 0.01)
    # Readings that the start already matches leave the linear elements only their error to fit.
    exact = fi.simulate(problem.model(), SENSORS, {}, sigma=1e-9, seed=0)
    matched = problem.replace(data=exact.with_values(exact.values, 0.01))
    assert fi.minimize(matched).history[0].cost < 1e-9


def test_a_checkpoint_gives_the_same_fit_without_another_head_start(folder, monkeypatch):
    monkeypatch.setattr(checkpoint, "SHARE", np.inf)  # Every step is saved.
    problem = conduction(16, 0.01)
    first, again = (fi.minimize(problem, checkpoint=folder) for _ in range(2))
    assert again.cost == pytest.approx(first.cost, rel=1e-12)
    assert again.counts.solves < first.counts.solves / 2
