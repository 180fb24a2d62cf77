"""An explicit scheme is refused beyond its stability limit, and only there."""

import numpy as np
import pytest
import ufl
from support import space
from ufl import dx

import fem_inverse as fi

CELLS = 10
ANGLE = np.pi * (CELLS - 1) / CELLS
STIFFEST = 6 * CELLS**2 * (1 - np.cos(ANGLE)) / (2 + np.cos(ANGLE))
"""The largest eigenvalue of the Laplacian for linear elements."""
CENTRE = fi.Points([0.5], component=0)


def rod(steps, **options):
    """The steps are at their limit where `k + slope t` is 1."""
    V = space(1, CELLS)
    x = ufl.SpatialCoordinate(V.mesh)[0]
    form = lambda u, u_t, v, p, t: (u_t * v + (p.k + p.slope * t) * u.dx(0) * v.dx(0)) * dx
    options |= {"times": np.arange(steps + 1) * 2 / STIFFEST, "initial": 4 * x * (1 - x)}
    unknowns = {"k": fi.Scalar(1.0), "slope": fi.Scalar(0.0)}
    return fi.Transient(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)], scheme="ssprk2", **options)


@pytest.mark.parametrize("budget", [None, fi.Budget(states=15)])
def test_diffusion_is_refused_just_beyond_the_limit(budget):
    pde = rod(20, budget=budget)
    exact = 32 / np.pi**3 * np.exp(-(np.pi**2) * 0.99 * 40 / STIFFEST)
    assert pde.predict(CENTRE, k=0.99) == pytest.approx(exact, rel=0.01)
    with pytest.raises(fi.SolveError, match="stability limit"):
        pde.predict(CENTRE, k=1.02)


@pytest.mark.parametrize("budget", [None, fi.Budget(states=15)])
def test_an_instability_that_dies_down_again_is_refused(budget):
    with pytest.raises(fi.SolveError, match="stability limit"):
        rod(60, budget=budget).predict(CENTRE, k=1.5, slope=-1.4 * STIFFEST / 120)


def test_growth_of_the_equation_itself_is_no_instability():
    V = space(1, CELLS)
    form = lambda u, u_t, v, p, t: (u_t - 10 * u) * v * dx
    pde = fi.Transient(form, V, times=np.linspace(0, 1, 201), initial=1.0, scheme="ssprk2")
    assert pde.predict(CENTRE) == pytest.approx(np.exp(10), rel=0.01)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_waves_are_refused_once_the_scheme_would_amplify_them(unit):
    V = space(1, CELLS, ("P", 1, (2,)))
    x = ufl.SpatialCoordinate(V.mesh)[0]

    def form(u, u_t, v, p, t):
        drift = (u_t[0] - u[1] / p.unit) * v[0]
        return (drift + u_t[1] / p.unit * v[1] + u[0].dx(0) * v[1].dx(0)) * dx

    def string(steps):
        start, times = ufl.as_vector([4 * x * (1 - x), 0]), np.linspace(0, 2, steps + 1)
        options = {"initial": start, "bcs": [fi.dirichlet(V, 0.0)], "scheme": "ssprk2"}
        return fi.Transient(form, V, {"unit": fi.Scalar(unit)}, times=times, **options)

    assert string(300).predict(CENTRE) == pytest.approx(1, abs=0.03)
    with pytest.raises(fi.SolveError, match="stability limit"):
        string(60).predict(CENTRE)


def decay(rate, steps):
    form = lambda u, u_t, v, p, t: (u_t + p.k * rate(u, t)) * v * dx
    options = {"times": np.linspace(0, 1, steps + 1), "initial": 1.0, "scheme": "ssprk2"}
    return fi.Transient(form, space(1, CELLS), {"k": fi.Scalar(1.0)}, **options)


def test_a_passing_stiffness_is_refused():
    pde = decay(lambda u, t: u * ufl.exp(-(((t - 0.5) / 0.15) ** 2)), 40)
    assert pde.predict(CENTRE, k=5.0) == pytest.approx(np.exp(-0.75 * np.pi**0.5), rel=0.01)
    for k in (150.0, 300.0):
        with pytest.raises(fi.SolveError, match="stability limit"):
            pde.predict(CENTRE, k=k)


def test_a_step_across_the_stiff_part_of_a_bounded_term_is_refused():
    pde = decay(lambda u, t: ufl.tanh(u), 10)
    assert pde.predict(CENTRE, k=15.0) == pytest.approx(0, abs=0.01)
    for k in (25.0, 100.0, 1000.0):
        with pytest.raises(fi.SolveError, match="stability limit"):
            pde.predict(CENTRE, k=k)


def test_the_galerkin_system_is_held_to_the_limit():
    pde = rod(20).fix(slope=0.0)
    problem = fi.Problem(pde, fi.simulate(pde, CENTRE, {"k": 0.9}, sigma=0.1, seed=0))
    assert fi.stochastic_galerkin(problem, over={"k": (0.5, 0.99)}, degree=3).converged
    with pytest.raises(fi.SolveError, match=r"^The forward solve.*stability limit"):
        fi.stochastic_galerkin(problem, over={"k": (0.5, 1.2)}, degree=3)
