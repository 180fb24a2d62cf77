"""The table of residuals against dense linear algebra, and the pictures."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from support import COMM
from toys import Linear, Regression, problem_of

import fem_inverse as fi
from fem_inverse import noise

MODEL = Regression({"a": lambda x, t: x, "b": lambda x, t: t})


def hat(A, precision=0.0):
    return np.diag(A @ np.linalg.solve(A.T @ A + precision * np.eye(A.shape[1]), A.T))


def test_the_table_is_that_of_weighted_least_squares():
    where, rng = fi.Points([1.0, 3.0], [0.1, 0.2, 0.5, 0.9]), np.random.default_rng(0)
    values, sigma = rng.normal(size=8), rng.uniform(0.5, 2, 8)
    values[3], kept = np.nan, np.arange(8) != 3
    data = {"well": fi.Measurements(where, values, sigma, sensor=["near", "far"] * 4)}
    table = fi.minimize(fi.Problem({"well": MODEL}, data)).residual_table()
    A = MODEL.matrix(where)
    predicted = A @ np.linalg.lstsq((A / sigma[:, None])[kept], (values / sigma)[kept])[0]
    assert list(table.experiment) == ["well"] * 8 and list(table.sensor) == ["near", "far"] * 4
    assert list(table.x) == [1, 3] * 4 and list(table.time) == list(np.repeat(where.times, 2))
    assert table.prediction.to_numpy() == pytest.approx(predicted)
    assert table.residual.to_numpy() == pytest.approx((values - predicted) / sigma, nan_ok=True)
    assert table.leverage[kept].to_numpy() == pytest.approx(hat((A / sigma[:, None])[kept]))


def test_leverages_under_correlated_noise_add_up_to_the_number_of_unknowns():
    where = fi.Points([1.0, 3.0], np.linspace(0, 1, 9))
    data = fi.simulate(MODEL, where, noise=noise.AR1(0.1, 0.7), seed=0)
    assert fi.minimize(fi.Problem(MODEL, data)).residual_table().leverage.sum() == pytest.approx(2)


@pytest.mark.parametrize("readings", [20, 90])
def test_leverages_of_many_unknowns_with_a_prior(readings):
    A = np.exp(-20 * np.subtract.outer(np.linspace(0, 1, readings), np.linspace(0, 1, 60)) ** 2)
    model = Linear(A, {"m": fi.Scalar(np.zeros(60))})
    fit = fi.minimize(problem_of(model, np.ones(readings), 0.5, m=fi.Normal(0, 1)))
    assert fit.residual_table().leverage.to_numpy() == pytest.approx(hat(A / 0.5, 1.0), abs=1e-3)


def test_a_whole_field_has_a_row_for_each_reading_on_every_rank(folder):
    V = fem.functionspace(mesh.create_unit_interval(COMM, 40), ("P", 1))
    model = fi.Steady(lambda u, v, p: (u - p.k) * v * ufl.dx, V, {"k": fi.Scalar(1.0)})
    measured = fem.Function(V)
    measured.interpolate(lambda x: x[0])
    fit = fi.minimize(fi.Problem(model, fi.Measurements(fi.WholeField(), measured, 0.1)))
    table = fit.residual_table()
    assert np.sort(table.residual) == pytest.approx(np.linspace(-5, 5, 41), abs=1e-6)
    assert table.leverage.to_numpy() == pytest.approx(1 / 41)
    if COMM.rank == 0:
        assert [finding.kind for finding in fit.findings] == ["overdispersion"]
    assert (fit.plot_residuals(folder / "residuals.png") is None) == (COMM.rank > 0)


@pytest.mark.parametrize(
    ("where", "label", "scale", "curves"),
    [
        (fi.Points([1.0, 3.0], np.geomspace(0.1, 800, 20)), "time", "log", 2),
        (fi.Points([1.0, 3.0], np.linspace(1, 100, 20)), "time", "linear", 2),
        (fi.Points(np.linspace(0, 1, 30), [1.0, 2.0, 3.0]), "x", "linear", 3),
    ],
)
def test_readings_are_drawn_as_series_or_as_profiles(where, label, scale, curves):
    fit = fi.minimize(fi.Problem(MODEL, fi.simulate(MODEL, where, sigma=0.1, seed=0)))
    for figure in filter(None, [fit.plot(), fit.plot_residuals()]):
        from matplotlib import pyplot

        axes = figure.axes[0]
        assert (axes.get_xlabel(), axes.get_xscale()) == (label, scale)
        assert len(axes.get_legend().get_texts()) == curves
        pyplot.close(figure)
