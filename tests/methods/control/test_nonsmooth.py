"""Models with kinks."""

from functools import cache

import numpy as np
import pytest
import ufl
from control_problems import RELU, boxed, kinked
from support import close, l2_distance, space

import fem_inverse as fi
from fem_inverse.models.allen_cahn import semilinear, tracking

kinked = cache(kinked)


def test_descent_finds_a_state_that_sits_on_the_kink(folder):
    errors = []
    for n in (8, 16):
        problem, _, u = kinked(n)
        result = fi.nonsmooth_descent(problem)
        assert result.converged
        assert (np.diff([iterate.cost for iterate in result.history]) < 0).all()
        errors.append(l2_distance(result["u"], u))
    assert errors[1] < min(errors[0] / 2.5, 0.01 * 5)  # the control's norm is 5
    found = result.stationarity
    assert max(found.B, found.C, found.strong) < 1e-6
    assert 0.35 < found.kink_measure < 0.55
    assert found.active_measure == found.overlap_measure == 0
    for h in 1e-3 * problem.space.normal(0, 4):
        assert problem.at(result.x + h).value > result.cost
    assert repr(fi.load(fi.save(result, folder / "kink.h5"), problem)) == repr(result)
    result.plot(folder / "kink.png")


@cache
def resting():
    """Two ReLU layers and a cubic term. With u = 0 the whole state lies on kinks of both layers."""
    V = space(1, 16)
    layers = [[[1], [-1], [1]], [[2, -1, 0], [1, 1, 1]], [[9, -2]]]
    network = fi.Network(layers, [[0, 0, 1], [0, 0], [2]], "relu")
    f = lambda y: fi.network_term(network, y) + y**3
    pde = semilinear(V, fi.Field(V, bounds=(-3, 4)), f, bcs=[fi.dirichlet(V, 0.0)])
    cost = tracking(ufl.sin(2 * np.pi * ufl.SpatialCoordinate(V.mesh)[0]) + 0.3)
    return fi.Problem(pde, cost=cost, prior={"u": fi.L2(V, 1e-3)})


@pytest.mark.parametrize("level", [0.0, 3.0])
def test_the_directional_derivative_matches_one_sided_differences(level):
    problem, t, slopes = resting(), 1e-6, []
    x, states = problem.pack(u=level), problem.observe(fi.WholeField())
    for sign in (1, -1):
        h = sign * problem.direction(u=lambda x: np.cos(4 * x[0]) + 0.3)
        slope = fi.directional_derivative(problem, x, h)
        change = (states.at(x + t * h).value - states.at(x).value) / t
        assert close(problem.model().flatten(slope.state), change, 1e-5)
        difference = (problem.at(x + t * h).value - problem.at(x).value) / t
        assert slope.cost == pytest.approx(difference, rel=1e-4)
        slopes.append(slope.cost)
    assert (abs(sum(slopes)) > 0.01 * abs(slopes[0])) == (level == 0)  # not linear on the kink


def test_a_deep_network_is_controlled_within_bounds():
    result = fi.nonsmooth_descent(resting())
    assert result.converged
    assert result.stationarity.active_measure > 0
    with pytest.warns(fi.ConvergenceWarning, match="max_iterations"):
        start = fi.nonsmooth_descent(resting(), max_iterations=0)
    assert min(start.stationarity[:3]) > 0.1
    assert start.stationarity.kink_measure == pytest.approx(1)


@pytest.mark.parametrize("solver", [fi.minimize, fi.sqp, fi.semismooth_newton])
def test_smooth_methods_claim_nothing_on_a_kink(solver):
    V = space(1, 16)
    pde = semilinear(V, fi.Field(V), RELU, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(pde, cost=tracking(1.0), prior={"u": fi.L2(V, 1e-3)})
    assert solver(problem, {"u": 1.0}).converged  # away from the kink it can know
    at_rest = problem.replace(cost=fi.Functional(lambda y, p: y**2 * ufl.dx))
    with pytest.warns(fi.ConvergenceWarning, match="nonsmooth_descent"):
        assert not solver(at_rest).converged


def test_models_that_do_not_suit_are_refused():
    with pytest.raises(ValueError, match="no kinks"):
        fi.nonsmooth_descent(boxed(16)[0])
    V = space(1, 16)
    pde = semilinear(V, fi.Field(V), RELU, times=[0, 0.1, 0.2], scheme="backward_euler")
    problem = fi.Problem(pde, cost=fi.Functional(lambda y, p: y**2 * ufl.dx))
    with pytest.raises(ValueError, match="Steady"):
        fi.nonsmooth_descent(problem)
    assert pde.on_kink({"u": 0.0})
    assert not pde.on_kink({"u": 1.0})
