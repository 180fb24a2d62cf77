"""Profiles say when another valley lies below their threshold."""

import numpy as np
import pytest
import ufl
from scipy import optimize
from support import space
from toys import Curve, problem_of

import fem_inverse as fi
from fem_inverse.methods.profiles.valleys import affordable_starts, affordable_work
from fem_inverse.runtime.counters import Counts


def mirrored(rise, unit=1.0):
    """The valley at a = -2 lies about this much above the one at a = 2."""
    slope = np.sqrt(abs(rise) / 8) / unit
    readings = lambda a, b: [100 * (a / unit) ** 2, slope * a, b]
    slopes = lambda a, b: [[200 * a / unit**2, 0], [slope, 0], [0, 1]]
    model = Curve(readings, slopes, {"a": fi.Scalar(unit), "b": fi.Scalar(1.0)}, 3)
    return fi.minimize(problem_of(model, [400, np.copysign(2 * slope * unit, rise), 1], 1.0))


@pytest.mark.parametrize("unit", [1.0, 1e-8])
def test_a_valley_below_the_threshold_is_a_doubt(unit):
    with pytest.warns(fi.ConvergenceWarning, match=r"another valley .* \+1\.5 .* a = -"):
        found = fi.profile(mirrored(1.5, unit))
    assert found.valleys[:, 0] / unit == pytest.approx([-2], abs=1e-3)
    assert found.better is None


def test_a_valley_above_the_threshold_is_none_until_the_level_reaches_it():
    found = fi.profile(mirrored(2.5))
    assert found.converged and found.valleys is None and "no other valley" in found.checked
    with pytest.warns(fi.ConvergenceWarning, match="another valley"):
        fi.profile(mirrored(2.5), level=0.99)


def test_a_lower_valley_is_offered_as_the_better_start():
    with pytest.warns(fi.ConvergenceWarning, match="lower by at least 3"):
        assert fi.profile(mirrored(-3)).better[0] == pytest.approx(-2, abs=1e-3)


def test_a_valley_within_the_interval_is_only_mentioned():
    found = fi.profile(mirrored(1.5), "b")
    assert found.converged and "1 other valley" in found.checked


def test_the_print_says_if_there_was_no_search():
    assert "not searched for" in repr(fi.profile(mirrored(1.5), search=0))


def test_only_dear_models_with_many_unknowns_go_without_a_search():
    def starts(unknowns, solves):
        model = Curve(lambda *a: a, None, {"a": fi.Scalar(np.ones(unknowns))})
        return affordable_starts(
            problem_of(model, [0.0], 1.0), Counts(solves=solves, linearizations=35)
        )

    assert [starts(7, 700), starts(7, 60_000), starts(2, 60_000)] == [8, 0, 4]


def test_few_scalars_get_their_four_starts_even_if_each_is_dearer_than_the_profiles():
    fit = mirrored(1.5)
    assert affordable_work(fit, Counts(solves=60_000)) == 4 * 60_000
    assert affordable_work(fit, Counts(solves=10)) == 4 * 4000


def forked(asymmetry, **bounds):
    """Along the valley b = a² the cost is a²/2. Holding b far above zero makes a ridge of a = 0."""
    readings, slopes = lambda a, b: [3 * (b - a**2), a], lambda a, b: [[-6 * a, 3], [1, 0]]
    model = Curve(readings, slopes, {"a": fi.Scalar(0.1, **bounds), "b": fi.Scalar(0.1)}, 2)
    return fi.minimize(problem_of(model, [0.0, asymmetry], 1.0))


@pytest.mark.parametrize("asymmetry", [0.0, 1e-3])
def test_a_fork_is_followed_though_the_model_has_no_second_derivatives(asymmetry):
    _, high = fi.profile(forked(asymmetry))["b"].interval()
    assert high == pytest.approx(1.96**2 + 1 / 36, rel=2e-3)


def test_without_a_search_such_a_fork_is_a_doubt():
    with pytest.warns(fi.ConvergenceWarning, match="forks.* b = "):
        fi.profile(forked(0.0), search=0)


@pytest.mark.parametrize("bounds", [(None, None), (0, None)])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_profile_leaves_the_ridge_of_an_unknown_that_enters_by_its_square(bounds, is_read):
    V = space(1, 4)
    x = ufl.SpatialCoordinate(V.mesh)[0]
    # The readings are 3 (b - a²), and a or else a². Both are zero.
    shape = lambda p: 3 * (p.b - p.a**2) * (1 - x) + (p.a if is_read else p.a**2) * x
    unknowns = {"a": fi.Scalar(0.0, bounds=bounds), "b": fi.Scalar(0.1)}
    model = fi.Steady(lambda u, v, p: (u - shape(p)) * v * ufl.dx, V, unknowns)
    fit = fi.minimize(fi.Problem(model, fi.Measurements([0.0, 1.0], [0.0, 0.0], 1.0)))
    found = fi.profile(fit, "b", search=0)
    high = 1.96**2 + 1 / 36 if is_read else 1.96 * np.hypot(1, 1 / 3)
    assert found.converged and list(found["b"].interval()) == pytest.approx([-1.96 / 3, high], 2e-3)


def test_a_profile_goes_on_in_an_arm_that_has_no_minimum_of_its_own():
    """Four gauges on a beam on an elastic bed allow the load on either side of the middle one."""
    waves, gauges = np.arange(1, 61) * np.pi / 10, np.array([2.0, 5.0, 5.6, 8.0])

    def deflection(stiffness, bed, place):
        weights = 2e4 * np.sin(waves * place) / (np.exp(stiffness) * waves**4 + np.exp(bed))
        return weights @ np.sin(np.outer(waves, gauges))

    def slopes(*p):
        return (
            np.transpose([deflection(*p + h) - deflection(*p - h) for h in 5e-6 * np.eye(3)]) * 1e5
        )

    values = deflection(*np.log([5e6, 2e7]), 4.3) + 2e-4 * np.random.default_rng(0).normal(size=4)
    unknowns = {"EI": fi.Scalar(16.0), "k": fi.Scalar(16.0), "a": fi.Scalar(4.0, bounds=(0.2, 9.8))}
    prior = dict.fromkeys(["EI", "k"], fi.Normal(typical := np.log(1e7), 1.0))
    fit = fi.minimize(problem_of(Curve(deflection, slopes, unknowns, 4), values, 2e-4, **prior))
    low = fi.profile(fit, "EI").interval().low
    residuals = lambda z: np.r_[
        (deflection(low, *z) - values) / 2e-4, z[0] - typical, low - typical
    ]
    least = min(optimize.least_squares(residuals, [17, place]).cost for place in (4.0, 5.0))
    assert least - fit.cost == pytest.approx(1.92, abs=0.01)
