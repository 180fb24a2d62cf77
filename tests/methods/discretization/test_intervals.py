"""Intervals hold the truth of the PDE, and say how much of their width is numerical."""

from dataclasses import replace
from functools import cache
from itertools import product

import exact_problems as exact
import numpy as np
import pytest
import ufl
from scipy.stats import norm
from support import COMM, on, space
from ufl import dx, sinh

import fem_inverse as fi
from fem_inverse.methods.discretization.widening import widened

SIGMA = 0.002
ENERGY = fi.Functional(lambda u, p: u.dx(0) ** 2 * dx)
METHODS = {
    "profile": (fi.profile, lambda result: tuple(result["k"].interval())),
    "ellipsoid": (fi.ellipsoid, lambda result: result.intervals()["k"]),
    "laplace": (fi.laplace, lambda result: tuple(result.interval("k"))),
    "sample": (lambda fit: fi.sample(fit, ess=60), lambda result: tuple(result.interval("k"))),
}


@cache
def case(cells=6):
    return exact.poisson(cells, 1)


@cache
def fitted(discrete_truth=False):
    return fi.minimize(case().problem(SIGMA, 0, discrete_truth=discrete_truth))


@cache
def result(name, discrete_truth=False):
    return METHODS[name][0](fitted(discrete_truth))


@pytest.mark.parametrize("name", METHODS)
def test_an_interval_holds_the_truth_and_keeps_its_widening_in_a_file(name, folder):
    ends = METHODS[name][1]
    (low, high), plain = ends(result(name)), ends(result(name, True))
    assert plain[1] < 1 < high and low == pytest.approx(plain[0])
    assert f"{1 - np.ptp(plain) / (high - low):.0%} of the width is numerical" in str(result(name))
    assert "numerical" not in str(result(name, True))
    again = fi.load(fi.save(result(name), folder / "result.h5"), fitted().problem)
    assert ends(again) == (low, high) and again.shift["k"] == result(name).shift["k"]


def test_chains_from_a_problem_find_their_own_shift():
    shift = fi.sample(fitted().problem, ess=60).shift
    assert shift["k"] == pytest.approx(result("laplace").shift["k"], rel=0.01)


@pytest.mark.parametrize("name", METHODS)
def test_a_prediction_takes_in_its_own_error(name):
    """The fit makes the energy too high, and the mesh too low. The truth is π²/2."""

    def interval(discrete_truth):
        if name in ("laplace", "sample"):
            return result(name, discrete_truth).predict(ENERGY).interval()[:, 0]
        return tuple(METHODS[name][0](fitted(discrete_truth), ENERGY).intervals()["quantity"])

    (low, high), plain = interval(False), interval(True)
    assert low < np.pi**2 / 2 < plain[0] and high == pytest.approx(plain[1])
    assert (plain[0] - low) / 1.5 == pytest.approx(np.mean(plain) - np.pi**2 / 2, rel=0.2)


def test_a_map_made_of_readings_has_their_error():
    readings = fitted().problem.observe(ENERGY)
    direct = fi.ellipsoid(fitted(), ENERGY).shifts
    twice = fi.ellipsoid(fitted(), fi.maps.Sum([readings, readings]))
    assert twice.shifts == pytest.approx(2 * direct)
    raised = fi.ellipsoid(fitted(), fi.maps.Exponential(readings.codomain, ["readings"]) @ readings)
    assert np.log1p(raised.shifts / raised.centre) == pytest.approx(direct, rel=1e-4)


@pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")
@pytest.mark.parametrize("method", ["laplace", "ellipsoid", "profile"])
def test_a_prediction_that_is_infinite_without_the_mesh_is_a_doubt(method):
    """The slope of r^(2/3) sin(2θ/3) has no bound at the corner, though the readings are fine."""
    fit = fi.minimize(exact.corner(4, 2).problem(0.02, 0))

    def slope(x):
        where = fi.Points([x], of=lambda u, p: u.dx(1))
        if method == "laplace":
            return (found := fi.laplace(fit).predict(where)), found.interval()[:, 0]
        return (found := METHODS[method][0](fit, where)), found.intervals()["quantity"]

    assert "the error of the mesh in a prediction" in slope([1e-9, 2e-9])[0].reason
    regular, (low, high) = slope([0.3, 0.4])
    assert regular.converged and low < (2 / 3 * (0.3 + 0.4j) ** (-1 / 3)).real < high


def test_two_deviations_of_a_prediction_hold_the_truth():
    prediction = result("laplace").predict(ENERGY)
    assert abs(prediction.mean[0] - np.pi**2 / 2) < 2 * prediction.std[0]


def test_a_joint_region_is_swept_along_the_shift():
    nonlinear = exact.nonlinear(dimension=1)
    wide, plain = (
        fi.ellipsoid(fi.minimize(nonlinear.problem(2e-4, discrete_truth=t))) for t in (False, True)
    )
    assert wide.contains(nonlinear.truth) and not plain.contains(nonlinear.truth)
    opposite = np.exp(wide.centre - wide.shifts)
    assert not wide.contains(dict(zip(wide.names, opposite, strict=True)))
    assert (wide.plot() is None) == (COMM.rank > 0)


@pytest.mark.serial
def test_intervals_cover_the_truth_and_are_hardly_wider_on_a_fine_mesh():
    def interval(cells, seed, **options):
        fit = fi.minimize(case(cells).problem(0.02, seed, **options))
        return fi.ellipsoid(fit).intervals()["k"]

    covers = lambda **options: [
        np.less(*np.sign(np.subtract(interval(4, seed, **options), 1))) for seed in range(20)
    ]
    assert sum(covers(discrete_truth=True)) < 10 and sum(covers()) >= 19
    assert np.ptp(interval(48, 0)) < 1.05 * np.ptp(interval(48, 0, discrete_truth=True))


def test_widening_holds_the_interval_and_its_shifted_copy_within_the_bounds():
    rng = np.random.default_rng(0)
    ends, shift = np.sort(rng.uniform(1, 2, (2, 50)), axis=0), rng.normal(0, 0.5, 50)
    slack = rng.normal(0, 0.2, 50)
    for log, move in product((False, True), (shift, shift - slack, shift + slack)):
        low, high = widened(ends, shift, slack, log, (0.9, 2.1))
        moved = np.clip(ends * np.exp(move) if log else ends + move, 0.9, 2.1)
        assert (low >= 0.9).all() and (high <= 2.1).all()
        assert (low <= np.minimum(ends, moved)[0]).all() and (
            high >= np.maximum(ends, moved)[1]
        ).all()
    assert widened([0.0, np.inf], -1.0, 0.0, True).tolist() == [0.0, np.inf]


@pytest.mark.parametrize("source, is_doubted", [(0.45, True), (0.5, False)])
def test_a_sensor_beside_a_point_source_in_a_cell_is_a_doubt(source, is_doubted):
    V = space(1, 6)
    load = fi.point_measure(V.mesh, [source])
    form = lambda u, v, p: (u.dx(0) * v.dx(0) + 9 * u * v) * dx - p.F * v * load
    model = fi.Steady(form, V, {"F": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, 0.0)])
    x = np.array([0.2, 0.4])
    exact_readings = np.sinh(3 * x) * np.sinh(3 * (1 - source)) / (3 * np.sinh(3))
    fit = fi.minimize(fi.Problem(model, fi.Measurements(x, exact_readings, 1e-4)))
    if is_doubted:
        with pytest.warns(fi.ConvergenceWarning, match="within a cell or two of a point source"):
            fi.profile(fit)
    else:
        assert 1.0 in fi.profile(fit)["F"].interval()


def test_an_error_that_presses_the_fit_against_a_bound_does_not_shorten_its_interval():
    V, x = space(1, 4), np.array([0.125, 0.375, 0.625, 0.875])
    # The solution is (1 - b) x (1 - x), and linear elements read it too low between the nodes.
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - 2 * (1 - p.b) * v) * dx
    model = fi.Steady(form, V, {"b": fi.Scalar(0.1, bounds=(0, None))}, bcs=[fi.dirichlet(V, 0.0)])
    fit = lambda sigma: fi.minimize(fi.Problem(model, fi.Measurements(x, x * (1 - x), sigma)))
    _, high = (found := fi.profile(fit(0.04)))["b"].interval()
    assert found.converged and 1 < high / (1.96 * 0.04 / np.linalg.norm(x * (1 - x))) < 1.3
    with pytest.warns(fi.ConvergenceWarning, match="the interval may be too narrow"):
        fi.profile(fit(0.005))


def test_a_fit_at_a_peak_that_only_the_discrete_readings_have_is_a_doubt():
    """A double layer of one cell, in units of the thermal voltage and the Debye length."""
    V, x = space(1, 20), np.linspace(0.06, 0.2, 12)
    form = lambda u, v, p: (u.dx(0) * v.dx(0) + sinh(u) / p.length**2 * v) * dx(degree=6)
    unknowns = {"length": fi.Scalar(0.1, log=True), "wall": fi.Scalar(2.0, bounds=(0, 15))}
    model = fi.Steady(form, V, unknowns, bcs=[fi.dirichlet(V, lambda p: p.wall, on(0, 0))])
    gouy_chapman = 4 * np.arctanh(np.tanh(8 / 4) * np.exp(-x / 0.05))
    fit = fi.minimize(fi.Problem(model, fi.Measurements(x, gouy_chapman, 0.04)))
    with pytest.warns(fi.ConvergenceWarning, match="misstates how much the readings change"):
        assert 8 not in fi.profile(fit, search=0)["wall"].interval()


@pytest.mark.parametrize("method", [fi.profile, fi.laplace])
def test_a_valley_that_only_the_error_of_the_mesh_has_lifted_is_a_doubt(method):
    """The readings sin(k x) / sin(k) at x = 1/2 are the same for k and for 4π - k."""
    V, x = space(1, 40), np.array([0.5])
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - p.k**2 * u * v) * dx
    ends = [fi.dirichlet(V, 0.0, on(0, 0)), fi.dirichlet(V, 1.0, on(0, 1))]
    # The bound cuts off the discrete model's second valley, but not the true one at 10.57.
    model = fi.Steady(form, V, {"k": fi.Scalar(2.1, bounds=(1.0, 10.58))}, bcs=ends)
    fit = fi.minimize(fi.Problem(model, fi.Measurements(x, np.sin(2 * x) / np.sin(2), 2e-4)))
    with pytest.warns(fi.ConvergenceWarning, match="another valley may fit as well, at k = 10.5"):
        method(fit, search=16)


def test_an_end_that_is_widened_to_a_bound_is_said_to_be_closed_by_it():
    profile = replace(result("profile")["k"], bounds=(0.0, 1.0))
    assert profile.interval().upper[:2] == (1.0, "bound")
    assert profile.interval().lower.closed_by == "threshold"


@pytest.mark.parametrize("name", ["profile", "ellipsoid", "laplace"])
def test_errors_that_cancel_from_degree_to_degree_widen_an_interval_on_both_sides(name):
    """A ramp diffuses. Its kinks lie inside cells, where degrees 2 and 4 have the same error."""
    V = space(1, 40, ("P", 2))
    start = ufl.max_value(-0.85, ufl.min_value(0.85, 52 * (ufl.SpatialCoordinate(V.mesh)[0] - 0.5)))
    form = lambda u, u_t, v, p, t: (u_t * v + p.k * u.dx(0) * v.dx(0) / 3380) * dx
    model = fi.Transient(form, V, {"k": fi.Scalar(1.2, log=True)}, times=[0, 1], initial=start)
    x, width = np.linspace(0.259, 0.739, 30), np.sqrt(2 / 3380)

    def rounded(z):
        return z * norm.cdf(z / width) + width * norm.pdf(z / width)

    heights = 52 * (rounded(x - 0.5 + 0.85 / 52) - rounded(x - 0.5 - 0.85 / 52)) - 0.85
    fit = fi.minimize(fi.Problem(model, fi.Measurements(x, heights, 1e-3)))
    low, high = METHODS[name][1](METHODS[name][0](fit))
    assert abs(fit["k"] + fi.discretization_shift(fit)["k"] - 1) > 0.01 and low < 1 < high
