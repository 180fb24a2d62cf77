"""Powers of a state that undershoots zero, with an unknown exponent."""

import numpy as np
import pytest
import ufl
from support import space

import fem_inverse as fi

V = space(1, 16)
X = ufl.SpatialCoordinate(V.mesh)[0]


def porous_medium(base):
    def form(u, u_t, v, p, t):
        return (u_t * v + base(u) ** p.m * u.dx(0) * v.dx(0)) * ufl.dx(degree=3)

    start = ufl.conditional(X < 0.3, 1.0, 0.0)
    options = {"times": np.linspace(0, 0.02, 9), "initial": start, "scheme": "backward_euler"}
    return fi.Transient(form, V, {"m": fi.Scalar(1.0)}, **options)


def test_a_front_that_undershoots_is_fitted_as_if_it_were_clipped():
    plain, clipped = porous_medium(lambda u: u), porous_medium(lambda u: ufl.max_value(u, 0))
    nodes = fi.Points(np.linspace(0, 1, 17), [0.0025, 0.02])
    exact = clipped.predict(nodes, m=1.6)
    assert exact.min() < -1e-3
    assert plain.predict(nodes, m=1.6) == pytest.approx(exact, abs=1e-10)
    fit = fi.minimize(fi.Problem(plain, fi.Measurements(nodes, exact, 0.01)))
    assert fit.converged
    assert fit["m"] == pytest.approx(1.6, rel=1e-6)


def test_a_state_that_is_negative_in_earnest_has_whole_powers_only():
    form = lambda u, v, p: (u + u**p.n + 10) * v * ufl.dx(degree=3)
    model = fi.Steady(form, V, {"n": fi.Scalar(3.0)})
    assert model.predict(fi.Points([0.5])) == pytest.approx(-2)
    with pytest.raises(fi.SolveError, match="negative over much of the domain"):
        model.predict(fi.Points([0.5]), n=2.5)
