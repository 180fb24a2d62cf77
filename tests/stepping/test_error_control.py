"""Time steps that the library chooses, against closed forms."""

from functools import cache

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from hypothesis import given
from hypothesis import strategies as st
from mpi4py import MPI
from scipy.special import erfc
from support import COMM, on, space
from ufl import dx

import fem_inverse as fi
from fem_inverse.stepping import error_control, grids

MIDDLE = fi.Points([0.5])


def heat(u, u_t, v, p, t):
    return (u_t * v + p.k * u.dx(0) * v.dx(0)) * dx


def quenched(comm=COMM, clock=1.0, size=1.0, **options):
    """A rod whose end is suddenly heated. Until the heat reaches the other end, u is an erfc."""
    domain = mesh.create_unit_interval(comm, 64)
    domain.geometry.x[:, 0] **= 3
    V = fem.functionspace(domain, ("P", 2))
    bcs, unknowns = [fi.dirichlet(V, size, on(0, 0))], {"k": fi.Scalar(1 / clock)}
    return fi.Transient(heat, V, unknowns, times=[0, 0.02 * clock], bcs=bcs, **options)


@cache
def line():
    return space(1, 4)


def rate(function, times=(0, 1), **options):
    """The equation `u_t = function(u, t)`."""
    form = lambda u, u_t, v, p, t: (u_t - function(u, t)) * v * dx(degree=2)
    return fi.Transient(form, line(), times=times, **options)


def test_without_data_the_relative_error_is_1e_4_and_steps_share_factorisations():
    times = np.array([0.013, 0.1, 0.37, 0.8])
    problem = fi.Problem(rate(lambda u, t: -3 * u, initial=1.0), cost=fi.Points([0.5], times))
    (grid,) = problem.time_grids()[""]
    with fi.count() as counts:
        error = problem.forward.at([]).value - np.exp(-3 * times)
    assert 3e-6 < np.abs(error).max() < 1.5e-4
    assert counts.factorizations <= 4
    assert len(grid) < 50


@pytest.mark.serial
def test_steps_grade_into_a_sudden_start():
    pde, times = quenched(), np.geomspace(1e-5, 0.02, 6)
    depths = np.sqrt(times)
    readings = fi.Points(depths, times, paired=True)
    assert pde.predict(readings) == pytest.approx(erfc(0.5), rel=3e-4)
    (grid,) = fi.Problem(pde, cost=readings).time_grids()[""]
    assert len(grid) < 120
    assert len(np.unique(np.log2(np.diff(grid)).round(6))) < 16


@pytest.mark.serial
def test_a_solution_is_accurate_at_any_time_that_is_asked_for():
    pde = quenched()
    solution, x = pde.solve(), pde.V.tabulate_dof_coordinates()[:, 0]
    assert [time for time, _ in solution] == [0, 0.02]
    for time in (0.0123, 3e-6):
        assert solution.at(time).x.array == pytest.approx(erfc(x / 2 / time**0.5), abs=1e-3)


def test_the_grid_depends_on_neither_units_nor_ranks_nor_the_budget():
    def grid(clock=1.0, size=1.0, **options):
        points = fi.Points([0.05, 0.1], clock * np.array([0.001, 0.013]))
        data = fi.Measurements(points, size * np.array([0.2, 0.1, 0.7, 0.5]), size * 1e-3)
        problem = fi.Problem(quenched(clock=clock, size=size, **options), data)
        return problem.refined(problem.initial).time_grids()[""][0] / clock

    expected = grid()
    others = [grid(1e12, 1e-12), grid(1e-12, 1e12), grid(comm=MPI.COMM_SELF)]
    for other in [*others, grid(budget=fi.Budget(states=30))]:
        assert other == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("width", [0.01, 1e-12])
def test_a_pulse_between_two_times_delivers_its_energy(width):
    pulse = fi.time_series(
        line().mesh, [0, width, 2 * width, 3 * width, 1], [0, 0, 1 / width, 0, 0]
    )
    readings = fi.Points([0.5], [1.5 * width, 2 * width, 1])
    found = rate(lambda u, t: pulse, np.linspace(0, 1, 21)).predict(readings)
    assert found == pytest.approx([1 / 8, 1 / 2, 1], abs=1e-4)


@pytest.mark.serial
def test_a_narrow_smooth_pulse_delivers_its_energy():
    gaussian = lambda u, t: ufl.exp(-(((t - 0.3712) / 1e-4) ** 2)) / (1e-4 * np.sqrt(np.pi))
    assert rate(gaussian, initial=1.0).predict(MIDDLE) == pytest.approx(2, abs=3e-4)


def test_steps_meet_the_times_at_which_a_condition_switches():
    start, end = (fem.Constant(line().mesh, 0.0) for _ in range(2))
    pde = rate(lambda u, t: ufl.conditional(ufl.And(t >= start, t < end), 1, 0), [0, 0.1 + 0.2, 1])
    for start.value, end.value in ((0, 0.3), (0.371, 0.372), (0.3, 2)):
        expected = np.clip([0.3715, 1], start.value, end.value) - start.value
        assert pde.predict(fi.Points([0.5], [0.3715, 1])) == pytest.approx(expected, rel=1e-8)


@pytest.mark.serial
def test_an_oscillation_is_not_damped_away_by_long_steps(monkeypatch):
    V = space(1, 2, ("P", 1, (2,)))
    form = lambda u, u_t, v, p, t: ((u_t[0] - u[1]) * v[0] + (u_t[1] + u[0]) * v[1]) * dx
    pde = fi.Transient(form, V, times=[0, 8 * np.pi], initial=(1.0, 0.0))
    position = fi.Points([0.5], component=0)
    assert pde.predict(position) == pytest.approx(1, abs=2e-4)
    monkeypatch.setattr(error_control, "MOST_STEPS", 200)
    for end in (1e3, 1e5):  # too many periods for these steps, which must not give a state at rest
        with pytest.raises(fi.SolveError, match="name a scheme"):
            fi.Transient(form, V, times=[0, end], initial=(1.0, 0.0)).predict(position)


@pytest.mark.serial
def test_a_step_that_fails_is_cut_unless_the_solution_ends(monkeypatch):
    growth = lambda u, t: u**2  # the solution is 1 / (1 - t)
    assert rate(growth, [0, 0.95], initial=1.0).predict(MIDDLE) == pytest.approx(20, rel=2e-4)
    monkeypatch.setattr(error_control, "MOST_FAILURES", 2)
    with pytest.raises(fi.SolveError, match="forward solve"):
        rate(growth, [0, 2], initial=1.0).predict(MIDDLE)


def test_an_accuracy_that_is_out_of_reach_is_refused(monkeypatch):
    monkeypatch.setattr(error_control, "MOST_ROUNDS", 1)
    with pytest.raises(fi.SolveError, match="name a scheme"):
        rate(lambda u, t: -3 * u, initial=1.0).predict(MIDDLE)


@pytest.mark.serial
def test_a_faint_wave_on_a_large_offset_is_as_accurate_as_any():
    """A cosine is a mode of linear elements, and its frequency there is known."""
    form = lambda u, u_t, u_tt, v, p, t: (u_tt * v + u.dx(0) * v.dx(0)) * dx
    initial = 101325 + 0.02 * ufl.cos(np.pi * ufl.SpatialCoordinate(line().mesh)[0])
    pde, times = fi.Transient(form, line(), times=[0, 3], initial=initial), np.linspace(0.3, 3, 7)
    frequency = 4 * np.sqrt(6 * (1 - np.cos(np.pi / 4)) / (2 + np.cos(np.pi / 4)))
    wave = (pde.predict(fi.Points([0.0], times)) - 101325) / 0.02
    assert wave == pytest.approx(np.cos(frequency * times), abs=2e-4)


def test_a_faint_change_that_rounding_blurs_gets_a_warning_and_rest_none(monkeypatch):
    monkeypatch.setattr(error_control, "MOST_STEPS", 32)  # a chance gain would prolong the search
    V = space(1, 16, ("P", 2))
    form = lambda u, u_t, v, p, t: (u_t * v + 1e3 * u.dx(0) * v.dx(0) - p.q * t**3 * v) * dx
    pde = fi.Transient(form, V, {"q": fi.Scalar(0.0)}, times=[0, 3], initial=1.0)
    assert pde.predict(MIDDLE) == pytest.approx(1, abs=1e-8)
    with pytest.warns(fi.ConvergenceWarning, match="rounding may be the cause"):
        assert pde.predict(MIDDLE, q=4e-7 / 81) - 1 == pytest.approx(1e-7, rel=0.05)


def test_readings_that_vanish_or_hold_the_time_are_right_too():
    pde = rate(lambda u, t: -3 * u, initial=1.0)
    with fi.count() as counts:
        assert abs(pde.predict(fi.Points([0.4], of=lambda u, p: u.dx(0)))) < 1e-12
    assert counts.steps < 20_000
    times = np.array([0.11, 0.5, 0.93])
    chopped = fi.Points([0.5], times, of=lambda u, p, t: ufl.cos(1000 * t) * u)
    assert pde.predict(chopped) == pytest.approx(
        np.cos(1000 * times) * np.exp(-3 * times), abs=2e-4
    )


def test_each_stage_of_a_sequence_keeps_or_chooses_its_steps():
    decay = lambda times, **options: rate(lambda u, t: -3 * u, times, **options)
    pde = decay([0, 1], initial=1.0).then(decay([1, 2], scheme="backward_euler"))
    assert pde.predict(MIDDLE) == pytest.approx(np.exp(-3) / 4, rel=2e-4)
    assert pde.with_shorter_steps().predict(MIDDLE) == pytest.approx(np.exp(-3) / 2.5**2, rel=1e-3)


@pytest.mark.parametrize(("scheme", "order"), [("sdirk2", 2), ("sdirk3", 3)])
def test_readings_between_steps_are_as_good_as_those_at_steps(scheme, order):
    errors = []
    for steps in (20, 40):
        grid = np.linspace(0, 1, steps + 1)
        pde = rate(lambda u, t: -3 * u, grid, initial=1.0, scheme=scheme)
        error = lambda t, pde=pde: np.abs(pde.predict(fi.Points([0.5], t)) - np.exp(-3 * t)).max()
        errors.append(error(grid[1:] - 0.5 / steps))
        assert errors[-1] < 1.2 * error(grid)
    assert np.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.2)


@pytest.mark.serial
@given(st.lists(st.floats(1e-6, 1), min_size=2, max_size=12), st.integers(0, 11))
def test_interpolation_crosses_no_barrier_and_magnifies_no_error(lengths, position):
    grid = np.cumsum([0, *lengths])
    kink, times = grid[[position % len(grid)]], np.linspace(0, grid[-1], 50)
    nodes, weights = grids.interpolation(grid, times, kink)
    found = (weights * np.abs(grid - kink)[nodes]).sum(axis=1)
    assert found == pytest.approx(np.abs(times - kink), abs=1e-8)
    assert np.abs(weights).sum(axis=1).max() < 3


@pytest.mark.serial
def test_fast_growth_is_not_damped_away_by_long_steps():
    logistic = rate(lambda u, t: 1e5 * u * (1 - u), initial=0.01)
    assert logistic.predict(MIDDLE) == pytest.approx(1, rel=1e-4)


@pytest.mark.serial
def test_steps_are_cut_until_the_logarithm_of_a_decay_is_defined():
    logarithm = fi.Points([0.5], [0.2, 0.4, 1], of=lambda u, p: ufl.ln(u))
    found = rate(lambda u, t: -30 * u, initial=1.0).predict(logarithm)
    assert found == pytest.approx([-6, -12, -30], abs=0.01)


@pytest.mark.serial
@pytest.mark.parametrize("start", [0.0, 0.3712])
def test_a_brief_pulse_at_the_start_of_a_step_delivers_its_energy(start):
    centre, width = (fem.Constant(line().mesh, value) for value in (start, 1e-4))
    flash = lambda u, t: abs(t - centre) / width**2 * ufl.exp(-abs(t - centre) / width)
    assert rate(flash).predict(MIDDLE) == pytest.approx(2 if start else 1, rel=3e-4)


@pytest.mark.serial
def test_the_tail_of_a_pulse_may_underflow():
    width = 0.01
    pde = rate(lambda u, t: ufl.exp(-(((t - 0.71) / width) ** 2)))
    assert pde.predict(MIDDLE) == pytest.approx(width * np.sqrt(np.pi), rel=3e-4)


def test_a_solution_is_accurate_just_after_a_jump():
    V = line()
    step = fi.time_series(V.mesh, [0, 0.7, 1], [0.0, 1.0], stepwise=True)
    form = lambda u, u_t, v, p, t: (u - ufl.conditional(t > 0.3, 1, 0) - step + 1e-9 * u_t) * v * dx
    solution = fi.Transient(form, V, times=[0, 1]).solve()
    for time, exact in [(0.3, 0), (0.302, 1), (0.701, 2)]:
        assert solution.at(time).x.array == pytest.approx(exact, abs=3e-4)


@pytest.mark.parametrize("power", [0.5, 0.75])
def test_a_rate_that_is_singular_at_the_start_is_integrated_to_a_tenth_of_the_noise(power):
    model = rate(lambda u, t: -(1 - power) * t**-power * u, initial=1.0)
    data = fi.Measurements(fi.Points([0.5], [1.0]), [np.exp(-1)], 0.01)
    problem = fi.Problem(model, data)
    (reading,) = problem.refined(problem.initial).forward.at(problem.initial).value
    assert reading == pytest.approx(np.exp(-1), abs=1e-3)


def test_steps_are_cut_until_a_log_normal_noise_can_judge_a_decay():
    form = lambda u, u_t, v, p, t: (u_t + p.k * u) * v * dx(degree=2)
    model = fi.Transient(form, line(), {"k": fi.Scalar(20.0, log=True)}, times=[0, 1], initial=1.0)
    times = np.array([0.25, 0.5, 0.75, 1.0])
    noise = fi.noise.LogNormal(0.01)
    data = fi.Measurements(fi.Points([0.5], times), np.exp(-4 * times), noise=noise)
    assert fi.minimize(fi.Problem(model, data))["k"] == pytest.approx(4, abs=1e-3)


PULSES = {
    "a pair": lambda m, t: m.exp(-(((abs(t - 0.58) - 0.11) / 4e-4) ** 2)),
    "log-normal": lambda m, t: m.exp(-(((np.log if m is np else m.ln)(2 * t + 0.1) / 1e-3) ** 2)),
    "periodic": lambda m, t: m.exp(2e6 * (m.cos(17 * t + 1) - 1)),
    "a power on a ramp": lambda m, t: t / 1000 + m.sin(7 * t) ** 200_000,
}


@pytest.mark.serial
@pytest.mark.parametrize("name", PULSES)
def test_a_brief_pulse_delivers_its_energy_however_it_is_written(name):
    t = np.linspace(0, 1, 200_001)
    found = rate(lambda u, t: PULSES[name](ufl, t), initial=0.0).predict(MIDDLE)
    assert found == pytest.approx(np.trapezoid(PULSES[name](np, t), t), rel=2e-3)
