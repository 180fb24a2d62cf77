"""A design must not promise what only the error of its mesh can tell."""

from contextlib import nullcontext

import numpy as np
import pytest
import ufl
from dolfinx import fem
from support import space

import fem_inverse as fi

SENSORS = np.linspace(0.05, 0.95, 19)


def decaying(**unknowns):
    """`-D u'' + w u' + u = 0` has solutions exp(b x), whose b is all that tells of D and w."""
    V = space(1, 8)
    x = ufl.SpatialCoordinate(V.mesh)[0]

    def form(u, v, p):
        outflow = 2 * p.D / (p.w + ufl.sqrt(p.w**2 + 4 * p.D)) * x * u * v * ufl.ds
        return (p.D * u.dx(0) * v.dx(0) + (p.w * u.dx(0) + u) * v) * ufl.dx + outflow

    start = fi.dirichlet(V, 1.0, lambda x: x[0] < 1e-9)
    model = fi.Steady(form, V, {"D": fi.Scalar(0.1), "w": fi.Scalar(0.3)}, bcs=[start])
    prior = {"D": fi.Normal(0.1, 0.02), "w": fi.Normal(0.3, 0.1)}
    data = fi.Measurements([0.5], [np.exp(-1)], 1e-5)
    return fi.Problem(model, data, prior=prior).fix(**unknowns)


def test_sensors_that_tell_two_unknowns_apart_by_the_mesh_alone_are_a_doubt():
    with pytest.warns(fi.ConvergenceWarning, match="rests on the error of the mesh"):
        assert not fi.design(decaying(), SENSORS, 3, samples=0).converged


def test_one_of_those_unknowns_alone_is_told_by_the_equation():
    assert fi.design(decaying(w=0.3), SENSORS, 3, samples=0).converged


@pytest.mark.parametrize(("degree", "is_doubted"), [(1, True), (3, False)])
def test_a_forecast_whose_spread_the_mesh_hides_is_a_doubt(degree, is_doubted):
    """With sensors at the nodes, linear elements leave nothing open between them."""
    M = space(1, 6)
    V, nodes = fem.functionspace(M.mesh, ("P", degree)), np.arange(1, 6) / 6
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - p.f * v) * ufl.dx
    model = fi.Steady(form, V, {"f": fi.Field(M)}, bcs=[fi.dirichlet(V, 0.0)])
    data = fi.Measurements(nodes[1:], 0 * nodes[1:], 1e-4)
    fit = fi.minimize(fi.Problem(model, data, prior={"f": fi.L2(M, 6.0)}))
    with (
        pytest.warns(fi.ConvergenceWarning, match="times as large") if is_doubted else nullcontext()
    ):
        assert fi.design(fit, nodes, 1, of=fi.Points([0.08])).converged != is_doubted


def test_a_choice_among_sensors_that_the_mesh_misjudges_is_a_doubt():
    """The state is zero at all three nodes, so linear elements miss its large bulge at 0.25."""
    V = space(1, 2)
    x = ufl.SpatialCoordinate(V.mesh)[0]
    load = lambda p: p.k * 400 * ufl.sin(2 * np.pi * x)
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - load(p) * v) * ufl.dx(degree=8)
    ends = fi.dirichlet(V, 0.0)
    model = fi.Steady(form, V, {"k": fi.Scalar(0.0)}, bcs=[ends])
    line = fi.Points([0.25, 0.5], of=lambda u, p: u + p.k * x)
    fit = fi.minimize(fi.Problem(model, fi.Measurements(fi.Points([1.0], of=line.of), [0.0], 1.0)))
    with pytest.warns(fi.ConvergenceWarning, match=r"the candidates \[0\] leave"):
        assert list(fi.design(fit, fi.Candidates(line, sigma=1.0), 1).chosen) == [1]
