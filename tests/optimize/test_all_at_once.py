"""All-at-once iterates and fits, against the reduced formulation."""

from functools import cache

import numpy as np
import pytest
from dolfinx import fem, mesh
from support import COMM, close, space
from ufl import dx

import fem_inverse as fi
from fem_inverse.optimize.all_at_once import AllAtOnce
from fem_inverse.optimize.descent import descend
from fem_inverse.problem.objective import Point
from fem_inverse.spaces import allsum


def balance(u, v, p):
    return (p.k * u.dx(0) * v.dx(0) + u**3 * v - p.f * v) * dx


@cache
def problem_of(kind):
    V = space(1, 16)
    field = kind == "field"
    source = fi.Field(V, 5.0, bounds=(0, 9.0)) if field else fi.Scalar(5.0)
    unknowns = {"k": fi.Scalar(0.3, log=True), "f": source}
    bcs = [fi.dirichlet(V, 0.2)]

    if kind == "transient":
        times = np.linspace(0, 0.5, 6)
        form = lambda u, u_t, v, p, t: u_t * v * dx + balance(u, v, p)
        model = fi.Transient(
            form, V, unknowns, times=times, bcs=bcs, initial=0.2, scheme="backward_euler"
        )
        sensors = fi.Points(np.linspace(0.1, 0.9, 5), times[1:])
    else:
        model, sensors = fi.Steady(balance, V, unknowns, bcs=bcs), np.linspace(0.05, 0.95, 12)
    data = fi.simulate(model, sensors, {"k": 0.1, "f": 10.0}, sigma=0.02, seed=0)
    return fi.Problem(model, data, prior={"f": fi.H1(V, 0.1, mean=8.0)} if field else None)


@pytest.mark.parametrize("kind", ["steady", "transient", "field"])
def test_the_fit_is_the_reduced_one_without_a_nonlinear_solve(kind, monkeypatch):
    problem = problem_of(kind)
    reduced = fi.minimize(problem)
    monkeypatch.delattr("fem_inverse.stepping.segment.solve_nonlinear")
    descent = descend(problem, problem.initial, formulation="all_at_once")
    assert descent.converged, descent.reason
    assert len(descent.history) < 25
    assert descent.point.value == pytest.approx(reduced.cost, rel=1e-7)
    assert close(descent.point.x, reduced.x, 1e-6)


@pytest.mark.parametrize("kind", ["transient", "field"])
def test_the_condensed_model_is_the_reduced_one_to_second_order(kind):
    problem = problem_of(kind)
    form, x = AllAtOnce(problem.cost, COMM), problem.initial
    solved, reduced, errors = form.start(x, solve=True), problem.at(x), []
    for size in (1e-2, 1e-3):
        point = form.at(x, solved + size * np.sin(7 * solved))
        gradient = problem.space.dual_norm(point.condensed().gradient - reduced.gradient)
        states = form.norm(point.moved(x).states - solved)
        errors.append([gradient, states, abs(point.corrected_value - reduced.value)])
    assert np.log10(np.divide(*errors)) == pytest.approx(2, abs=0.1)


def test_experiments_may_be_shared_out():
    ensemble = fi.Ensemble(COMM)
    V = fem.functionspace(mesh.create_unit_interval(ensemble.comm, 16), ("P", 1))
    unknowns = {"k": fi.Scalar(0.3, log=True), "f": fi.Scalar(5.0)}
    pde = fi.Steady(balance, V, unknowns, bcs=[fi.dirichlet(V, 0.2)])
    models = {"weak": pde.fix(f=2.0), "strong": pde.fix(f=10.0)}
    data = {
        n: fi.simulate(m, [0.1, 0.5], {"k": 0.1}, sigma=0.02, seed=0) for n, m in models.items()
    }
    problem = fi.Problem(models, data, ensemble=ensemble)
    fits = {name: fi.minimize(problem, formulation=name) for name in ("reduced", "all_at_once")}
    reduced, together = (list(fi.profile(f, formulation=n).interval()) for n, f in fits.items())
    assert together == pytest.approx(reduced, rel=1e-4)


def test_multipliers_price_the_defects():
    problem = problem_of("steady")
    form, x = AllAtOnce(problem.cost, COMM), problem.initial
    point = form.at(x, form.start(x))
    price = allsum(COMM, point.multipliers @ point.defects)
    assert point.condensed().slope == pytest.approx(price, rel=1e-9)


def test_readings_of_the_parameters_alone_solve_nothing():
    problem = problem_of("field")
    quantity = problem.observe(fi.Functional(lambda u, p: p.k * p.f**2 * dx))
    d = problem.direction(f=1.0)
    with fi.count() as counts:
        point = Point(quantity, problem.initial)
        found = [point.value, *problem.space.pair(np.array([point.gradient, point.hessian(d)]), d)]
    assert found == pytest.approx([0.3 * 25, 0.3 * 10, 0.3 * 2])
    assert counts.solves == counts.factorizations == 0
