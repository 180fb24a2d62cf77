import numpy as np
import pytest
from dolfinx import mesh
from scipy.interpolate import RBFInterpolator, make_smoothing_spline
from support import COMM, check_contract, close, unit

import fem_inverse as fi
from fem_inverse.models.thin_plate import thin_plate, thin_plate_on_box


def scattered(count, dimension, sigma=0.05):
    rng = np.random.default_rng(0)
    x = rng.random((count, dimension))
    return x, rng.normal(np.sin(3 * x.mean(axis=1) + x[:, 0] ** 2), sigma)


def smoothed(domain, x, y, weight, degree=2):
    problem = thin_plate(domain, fi.Measurements(x, y, 1.0), degree=degree)
    return problem.forward.at(fi.sweep_weights(problem, weight).x[0]).value


def test_in_1d_it_is_the_cubic_smoothing_spline():
    x, y = scattered(50, 1)
    order = np.argsort(x[:, 0])
    spline = make_smoothing_spline(x[order, 0], y[order], lam=50 * 1e-5)(x[:, 0])
    errors = [np.abs(smoothed(unit(1, n), x, y, 1e-5) - spline).max() for n in (40, 160)]
    assert errors[1] < min(errors[0] / 8, 2e-4), errors


def test_on_a_generous_domain_it_approaches_scipys_thin_plate():
    (x, y), weight, errors = scattered(200, 2), 1e-4, []
    # r² log r / 8π is the fundamental solution of the biharmonic equation.
    exact = RBFInterpolator(x, y, kernel="thin_plate_spline", smoothing=8 * np.pi * 200 * weight)(x)
    for n, degree in ((12, 2), (24, 2), (48, 2), (48, 3)):
        domain = mesh.create_rectangle(COMM, [(-1, -1), (1, 1)], (n, n))
        domain.geometry.x[:, :2] = 0.5 + 0.25 * np.sinh(4 * domain.geometry.x[:, :2])
        area = (0.5 * np.sinh(4)) ** 2
        errors.append(
            np.sqrt(np.mean((smoothed(domain, x, y, weight / area, degree) - exact) ** 2))
        )
    # Quadratic elements are of first order or better. The noise is 0.05.
    assert (np.diff(np.log2(errors[:3])) < -1).all() and errors[-1] < 0.05 / 100, errors


def test_the_mesh_follows_the_weight_which_follows_the_theory():
    x = np.random.default_rng(0).random((20_000, 2))
    exact = np.sin(2 * np.pi * x[:, 0] ** 2 + 3 * np.pi * x[:, 1]) * np.exp(x[:, 0] ** 3 + x[:, 1])
    data = fi.Measurements(x, np.random.default_rng(1).normal(exact, 1.0))
    choice = fi.choose_weight(thin_plate_on_box(COMM, data))
    assert choice.converged and choice["sigma"] == pytest.approx(1.0, abs=0.02)
    assert choice.weight == pytest.approx((20_000**-0.5 / 336.891) ** (4 / 3), rel=0.2)
    assert choice.path["h"].iloc[-1] == pytest.approx(choice.weight**0.25, rel=0.1)
    assert choice.counts.solves < 100  # the prior alone would precondition far worse


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_weight_and_fit_do_not_depend_on_units(dimension):
    x, y = scattered(600, dimension)
    plain, moved = (
        fi.choose_weight(thin_plate_on_box(COMM, fi.Measurements(*data), cells=100))
        for data in [(x, y), (5e6 + 1e3 * x, 1e4 + 10 * y)]
    )
    assert plain.converged and moved.weight == pytest.approx(plain.weight, rel=1e-3)
    assert plain.residual == pytest.approx(0.05, rel=0.2)
    assert moved.residual == pytest.approx(10 * plain.residual, rel=1e-4)


def test_bounds_and_derivatives():
    x, y = scattered(100, 2)
    problem = thin_plate(unit(2, 8), fi.Measurements(x, y, 0.05), bounds=(0.0, None))
    fit = fi.minimize(fi.with_weight(problem, 1e-5))
    assert fit.converged and problem.space.any(fit.x == 0) and not problem.space.any(fit.x < 0)
    free = thin_plate(unit(2, 8), fi.Measurements(x, y, 0.05))
    check_contract(fi.with_weight(free, 1e-5))
    simulated = fi.simulate(free.model(), x, {"u": lambda x: x[0] * x[1]}, sigma=0.0, seed=0)
    assert close(simulated.values, x.prod(axis=1))


def test_points_that_fix_no_surface_are_refused():
    x = np.linspace(0, 1, 9)
    with pytest.raises(ValueError, match="do not span 2 dimensions"):
        thin_plate(unit(2, 8), fi.Measurements(np.column_stack([x, x]), x))
    with pytest.raises(ValueError, match="outside the mesh"):
        thin_plate(unit(1, 40), fi.Measurements(2 * x, x))
