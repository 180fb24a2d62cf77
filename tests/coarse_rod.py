"""A rod on too few cells, for the tests of the discretisation error."""

import numpy as np
import pytest
from exact_problems import bump, unknown
from support import space
from ufl import dx, pi

import fem_inverse as fi

X = np.linspace(0.07, 0.93, 12)
SINE = np.sin(np.pi * X)


def rod(source=None, V=None, **parameters):
    """-(k u')' = π² sin πx on six cells, which has the solution sin πx for k = 1."""
    V = V or space(1, 6)
    load = pi**2 * bump(V.mesh) if source is None else source
    form = lambda u, v, p: (p.k * u.dx(0) * v.dx(0) - load * v) * dx
    return fi.Steady(form, V, parameters or {"k": unknown()}, bcs=[fi.dirichlet(V, 0.0)])


def shift_for(model, data=None, **options):
    fit = fi.minimize(fi.Problem(model, data or fi.Measurements(X, SINE, 1e-3), **options))
    return fit, fi.discretization_shift(fit)


def assert_mends(fit, shift, name="k", truth=1.0):
    assert not shift.caveats
    assert shift[name] == pytest.approx(truth - fit[name], rel=0.05)
