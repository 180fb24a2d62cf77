import numpy as np
import pytest
from dolfinx import fem, mesh
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from support import COMM, check_contract, close, space

import fem_inverse as fi
from fem_inverse.spaces import Space


def value(penalty, function):
    field = fi.Field(penalty.space, function)
    return penalty.at(field.initial, Space(COMM, {"m": field.block})).value[0]


@pytest.mark.parametrize(("dimension", "expected"), [(1, 16), (2, 6), (3, 6)])
def test_h2_is_the_bending_energy(dimension, expected):
    quadratic = lambda x: x[0] ** 2 + x[0] * x[dimension - 1] + 5 * x[0] + 1
    assert value(fi.H2(space(dimension, 3, ("P", 2)), 2.0), quadratic) == pytest.approx(expected)


@pytest.mark.serial
@pytest.mark.parametrize("cell", ["triangle", "quadrilateral"])
@settings(max_examples=5)
@given(seed=st.integers(0, 99), stretch=st.floats(1, 30))
def test_h2_ignores_affine_functions_only_on_any_mesh(cell, seed, stretch):
    domain = mesh.create_unit_square(MPI.COMM_SELF, 4, 4, mesh.to_type(cell))
    domain.geometry.x[:, :2] += np.random.default_rng(seed).uniform(-0.06, 0.06, (25, 2))
    domain.geometry.x[:, 0] *= stretch
    values = np.linalg.eigvalsh(fi.H2(fem.functionspace(domain, ("P", 2)), 1).precision(np.eye(81)))
    assert np.abs(values[:3]).max() < 1e-14 * values[-1] < values[3] / 10


def test_total_variation_is_the_integral_of_the_slope_or_of_the_jumps():
    sharp = lambda V: fi.TotalVariation(V, 2.0, smoothing=1e-9)
    assert value(sharp(space(2, 4)), lambda x: 3 * x[0] + 4 * x[1]) == pytest.approx(10)
    assert value(sharp(space(1, 4, ("P", 2))), lambda x: (x[0] - 0.5) ** 2) == pytest.approx(1)
    square = lambda x: 3.0 * (np.abs(x[:2] - 0.5) < 0.25).all(axis=0)
    assert value(sharp(space(2, 4, ("DG", 0))), square) == pytest.approx(2 * 3 * 2)


def test_total_variation_sees_a_checkerboard_on_quadrilaterals():
    V = fem.functionspace(
        mesh.create_unit_square(COMM, 4, 4, mesh.CellType.quadrilateral), ("Q", 1)
    )
    board = lambda x: np.cos(4 * np.pi * x[0]) * np.cos(4 * np.pi * x[1])
    exact = 8 * (np.sqrt(2) + np.arcsinh(1)) / 3  # 8 times the mean distance from a square's centre
    assert value(fi.TotalVariation(V, 1.0, smoothing=1e-9), board) == pytest.approx(exact, rel=0.07)


@pytest.mark.parametrize("element", [("P", 1), ("DG", 0)])
def test_total_variation_has_exact_derivatives(element):
    V = space(2, 4, element)
    data = fi.Measurements(fi.random_points(V.mesh, 9, 0), np.ones(9), 1.0)
    prior = {"u": fi.TotalVariation(V, 3.0, smoothing=0.5, mean=lambda x: x[0] ** 2)}
    check_contract(fi.Problem(fi.Direct(fi.Field(V)), data, prior=prior))


def test_denoising_a_step_lowers_it_as_the_closed_form_says():
    V, x = space(1, 50, ("DG", 0)), (np.arange(50) + 0.5) / 50
    prior = {"u": fi.TotalVariation(V, 2.0, smoothing=1e-6)}
    fit = fi.minimize(
        fi.Problem(fi.Direct(fi.Field(V)), fi.Measurements(x, x > 0.2, 1), prior=prior)
    )
    assert fit.converged
    assert close(fit.predictions["data"], np.where(x > 0.2, 1 - 2 / 40, 2 / 10), 1e-5)


@pytest.mark.parametrize(("n", "smoothing"), [(12, 1e-2), (12, 1e-5), (36, 1e-2)])
def test_primal_dual_steps_are_few_on_any_mesh_and_for_any_smoothing(n, smoothing):
    model = fi.Direct(fi.Field(V := space(2, n)))
    disc = {"u": lambda x: 1.0 * (np.hypot(x[0] - 0.5, x[1] - 0.5) < 0.3)}
    data = fi.simulate(model, np.random.default_rng(0).random((3000, 2)), disc, sigma=0.1, seed=1)
    prior = {"u": fi.TotalVariation(V, 2000.0, smoothing=smoothing)}
    fit = fi.minimize(fi.Problem(model, data, prior=prior))
    assert fit.converged and fit.iterations <= 35


def test_unfit_spaces_are_refused():
    with pytest.raises(ValueError, match="degree 2 or more"):
        fi.H2(space(2, 4), 1.0)
    with pytest.raises(ValueError, match="scalar space"):
        fi.TotalVariation(space(2, 4, ("DG", 1)), 1.0)


def test_total_variation_fits_a_huge_field_and_doubts_a_tiny_one():
    V = space(1, 8)
    x = np.linspace(0, 1, 9)

    def fit(unit, **options):
        data = fi.Measurements(x, unit * (x > 0.6), 0.1 * unit)
        prior = {"u": 10 / unit * fi.TotalVariation(V, 1.0, **options)}
        return fi.minimize(fi.Problem(fi.Direct(fi.Field(V)), data, prior=prior))

    # The two levels move towards each other by weight σ² over their numbers of readings.
    for found in (fit(1e12), fit(1e-12, smoothing=1e-20)):
        assert found.converged
        assert found.cost == pytest.approx(10 - (1 / 5 + 1 / 4) / 2)
    with pytest.warns(fi.ConvergenceWarning, match="keeps no edges"):
        fit(1e-12)
    with pytest.warns(fi.ConvergenceWarning, match="flat field"):
        fit(1e15)
