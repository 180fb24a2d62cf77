"""A PETSc that lacks some of the packages for factorisations."""

import basix.ufl
import numpy as np
import pytest
import ufl
from support import check_contract, noisy, on, space
from ufl import div, dx, grad, inner

import fem_inverse as fi
from fem_inverse.fem.solvers import engines, systems


@pytest.mark.parametrize("installed", [("petsc", "superlu_dist"), ("petsc",)])
def test_saddle_points_and_their_adjoints_need_neither_mumps_nor_suitesparse(
    monkeypatch, installed
):
    monkeypatch.setattr(engines, "_has_package", lambda kind, package: package in installed)
    parts = [basix.ufl.element("P", "triangle", *kind) for kind in ((2,), (1,))]
    W = space(2, 4, basix.ufl.mixed_element([basix.ufl.blocked_element(parts[0], (2,)), parts[1]]))

    def oseen(w, z, p):
        (u, q), (v, r) = ufl.split(w), ufl.split(z)
        drift = inner(u.dx(0), v)
        return (p.nu * inner(grad(u), grad(v)) + drift - q * div(v) - r * div(u) - v[0]) * dx

    pde = fi.Steady(oseen, W, {"nu": fi.Scalar(0.5)}, bcs=[fi.dirichlet(W.sub(0), 0, on(1, 0, 1))])
    speed = fi.Points([[0.3, 0.5], [0.6, 0.25]], component=0)
    assert pde.predict(speed) == pytest.approx([1 / 4, 3 / 16])  # Poiseuille's flow
    check_contract(fi.Problem(pde, noisy(pde, speed)))
    with pytest.raises(fi.SolveError, match="singular"):
        fi.Steady(lambda u, v, p: (v - u.dx(0) * v.dx(0)) * dx, space(1, 4)).solve()


def test_a_solver_that_an_earlier_matrix_has_spoilt_is_replaced(monkeypatch):
    V, setup, spoilt = space(1, 6), engines.Engine.setup, []

    def setup_once(engine):
        if engine in spoilt:
            raise fi.SolveError("The factorisation broke down.")
        spoilt.append(engine)
        setup(engine)

    monkeypatch.setattr(engines.Engine, "setup", setup_once)
    monkeypatch.setattr(systems, "candidates", lambda *a: engines.candidates(*a)[-1:])
    pde = fi.Steady(lambda u, v, p: (p.k * u - 1) * v * dx, V, {"k": fi.Scalar(1.0)})
    for k in (1.0, 2.0, 4.0):
        assert pde.predict(fi.Points([0.5]), k=k) == pytest.approx(1 / k)


def test_packages_are_found_only_if_petsc_has_them():
    assert engines._has_package("lu", "petsc")
    assert not engines._has_package("lu", "no_such_package")


@pytest.mark.parametrize("seed", range(3))
def test_wild_coefficients_raise_nothing_but_solve_errors(seed):
    V = space(1, 16)
    pde = fi.models.heat_conduction(V, fi.Field(V), source=1.0, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(pde, fi.Measurements([0.5], [0.1], 0.1))
    wild = 200 * problem.space.normal(seed, 10)
    assert np.isnan(problem.forward.values(wild)).any()
    assert problem.forward.at(problem.initial).value == pytest.approx(1 / 8)
