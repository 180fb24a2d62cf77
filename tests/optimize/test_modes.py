"""The search for other minima, on costs whose minima are known in closed form."""

import numpy as np
import pytest
from toys import Curve, gaussian, problem_of

import fem_inverse as fi
from fem_inverse.optimize.modes import STARTS, find_modes
from fem_inverse.optimize.starts import strata


def search(problem):
    return find_modes(problem, fi.minimize(problem).x)


def test_a_linear_model_takes_one_evaluation_for_each_start():
    problem = gaussian()
    x = fi.minimize(problem).x
    with fi.count() as work:
        found = find_modes(problem, x)
    assert len(found.modes) == 1 and found.complete and work.linearizations <= STARTS + 1


@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_the_opposite_sign_is_found_without_a_prior_beside_a_sharp_unknown(unit):
    unknowns = {"a": fi.Scalar(unit), "b": fi.Scalar(1.0)}
    slopes = lambda a, b: [[2 * a / unit**2, 0], [0, 1e6]]
    model = Curve(lambda a, b: [(a / unit) ** 2, 1e6 * b], slopes, unknowns, 2)
    found = search(problem_of(model, [4.0, 1e6], 0.1))
    assert [mode.x[0] / unit for mode in found.modes] == pytest.approx([2, -2], abs=1e-3)


def test_every_period_within_the_bounds_is_found_once():
    model = Curve(
        lambda a: [np.sin(a)], lambda a: [[np.cos(a)]], {"a": fi.Scalar(0.1, bounds=(-1, 13))}
    )
    found = search(problem_of(model, [0.0], 0.05))
    assert sorted(m.x[0] for m in found.modes) == pytest.approx(np.pi * np.arange(5), abs=1e-3)


@pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")
def test_a_level_ridge_that_bends_is_one_mode():
    unknowns = {name: fi.Scalar(1.0, bounds=(0.1, 10)) for name in "ab"}
    model = Curve(lambda a, b: [a * b], lambda a, b: [[b, a]], unknowns)
    assert len(search(problem_of(model, [2.0], 0.01)).modes) == 1


@pytest.mark.parametrize("dimension", [1, 3, 50])
def test_the_first_starts_fill_every_stratum(dimension):
    points = strata(100, dimension)
    for count in (2, 4, 64):
        assert (np.arange(count) == np.sort(np.floor(count * points[:count]), axis=0).T).all()


@pytest.mark.parametrize("place", [0.9, 1.37, 1.8])
def test_the_scan_finds_a_valley_that_is_too_narrow_for_the_starts(place):
    dip = lambda a: np.exp(-(((a - place) / 0.2) ** 2))
    reading = lambda a, b: [(a + 1) * (1 - dip(a)), b + b**3]
    slope = lambda a: 1 - dip(a) + (a + 1) * dip(a) * 2 * (a - place) / 0.2**2
    unknowns = {name: fi.Scalar(-0.5, bounds=(-3, 3)) for name in "ab"}
    model = Curve(reading, lambda a, b: [[slope(a), 0], [0, 1 + 3 * b**2]], unknowns, 2)
    problem = problem_of(model, [0.0, 0.0], np.array([0.1, 10]))
    found = find_modes(problem, fi.minimize(problem).x, starts=4, most=4)
    assert [mode.x[0] for mode in found.modes] == pytest.approx([-1, place], abs=0.01)
