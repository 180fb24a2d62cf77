"""Fits of models that choose their time steps, against fits of closed forms."""

from functools import cache

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from mpi4py import MPI
from scipy.optimize import least_squares
from support import COMM, check_contract, space
from ufl import ds, dx

import fem_inverse as fi

TIMES, SIGMA = np.linspace(0.07, 1, 12), 1e-3


def exact(logarithm, source, times=TIMES):
    return source * (1 - np.exp(-np.exp(logarithm) * times)) / np.exp(logarithm)


VALUES = exact(np.log(6.0), 5.0) + SIGMA * np.random.default_rng(0).standard_normal(len(TIMES))
BEST = least_squares(lambda x: (exact(*x) - VALUES) / SIGMA, [1.0, 1.0], xtol=1e-14, ftol=1e-14)
DEVIATIONS = np.sqrt(np.diag(np.linalg.inv(BEST.jac.T @ BEST.jac)))
DATA = fi.Measurements(fi.Points([0.5], TIMES), VALUES, SIGMA)


def tank(comm_name="world", source=1.0):
    """`u_t + k u = q`, with starts at which far fewer steps would do than at the answer."""
    form = lambda u, u_t, v, p, t: (u_t + p.k * u - p.q) * v * dx
    unknowns = {"k": fi.Scalar(0.5, log=True), "q": fi.Scalar(source)}
    return fi.Transient(form, space(1, 4, comm_name=comm_name), unknowns, times=[0, 3])


@cache
def fitted():
    return fi.minimize(fi.Problem(tank(), DATA))


def shift(x):
    """The distance from the fit of the closed form, in standard deviations."""
    return np.abs((x - BEST.x) / DEVIATIONS).max()


def same_grids(one, other):
    return np.array_equal(one.time_grids()[""][0], other.time_grids()[""][0])


def test_the_steps_move_no_estimate_by_a_tenth_of_its_standard_deviation():
    fit = fitted()
    assert fit.converged
    assert shift(fit.x) < 0.1
    assert fit.problem.at(fit.x).value == fit.cost
    assert same_grids(fit.problem.refined(fit.x), fit.problem)
    assert same_grids(fit.problem.fix(q=1.0).with_readings(0 * VALUES), fit.problem)
    assert fi.laplace(fit).std["q"] == pytest.approx(DEVIATIONS[1], rel=1e-3)


def test_derivatives_on_the_frozen_grid_are_exact():
    check_contract(fi.Problem(tank(), DATA.with_values(VALUES, 0.05)))


@pytest.mark.serial
@pytest.mark.parametrize(
    "solve",
    [
        lambda problem: fi.minimize(problem, formulation="all_at_once").x,
        lambda problem: fi.multistart(problem, [{"k": 1.0}, {"k": 20.0}]).fits[0].x,
        lambda problem: fi.sqp(problem).x,
    ],
)
def test_other_solvers_refine_the_steps_too(solve):
    assert shift(solve(fi.Problem(tank(), DATA))) < 0.1


@pytest.mark.serial
def test_a_method_of_many_descents_is_repeated_on_finer_steps():
    problem = fi.Problem(tank(), DATA, prior={"q": fi.Normal(0.0, 1.0)})
    fit = fi.ivanov(problem, radius=100.0)
    assert fit.converged
    assert shift(fit.x) < 0.1


@pytest.mark.serial
def test_an_error_study_takes_steps_that_suit_the_truth():
    truth, data = {"k": 60.0, "q": 50.0}, fi.Points([0.5], TIMES / 10)
    readings = fi.Measurements(data, exact(np.log(60), 50, TIMES / 10), SIGMA)
    study = fi.error_study(fi.Problem(tank(), readings), truth, 2, exact_data=True)
    assert study.forward < 0.1 * SIGMA
    assert np.abs(study.table["q"]).max() < 4 * 10 * DEVIATIONS[1]  # the tank is ten times as fast


@pytest.mark.serial
def test_a_weight_that_the_mesh_follows_is_chosen_on_checked_steps():
    problem = fi.Problem(tank(), DATA, prior={"q": fi.Normal(0.0, 1.0)})
    choice = fi.choose_weight(lambda h: problem, "a_priori", on="q", norm=5.0, decay=4.0)
    error = choice.problem.forward.at(choice.x).value - exact(*choice.x)
    assert choice.converged
    assert np.linalg.norm(error) < 0.1 * SIGMA


@pytest.mark.serial
def test_a_fit_of_growth_does_not_creep_up_to_the_pole_of_a_rough_step():
    form = lambda u, u_t, v, p, t: (u_t - p.a * u * (1 - u)) * v * dx
    pde = fi.Transient(
        form, space(1, 4), {"a": fi.Scalar(2.0, log=True)}, times=[0, 1], initial=1e-3
    )
    data = fi.Measurements(DATA.observation, 1 / (1 + 999 * np.exp(-15 * TIMES)), 0.01)
    fit = fi.minimize(fi.Problem(pde, data))
    assert fit.converged
    assert fit["a"] == pytest.approx(15, abs=0.005)
    assert len(fit.history) < 20


def test_a_source_that_starts_from_zero_gets_steps_for_the_data():
    problem = fi.Problem(tank(source=0.0).fix(k=6.0), DATA)
    assert np.linalg.norm(problem.forward.at([5.0]).value - exact(np.log(6), 5)) < 0.1 * SIGMA


def test_simulated_readings_are_accurate_to_well_below_their_noise():
    noise = 1e-5 * fi.simulate(tank().fix(q=0.0), DATA.observation, sigma=1.0, seed=0).values
    data = fi.simulate(tank(), DATA.observation, {"k": 6.0, "q": 5.0}, sigma=1e-5, seed=0)
    assert np.linalg.norm(data.values - noise - exact(np.log(6), 5)) < 1e-6


def test_predictions_at_other_times_refine_the_grid_of_the_fit():
    fit, times = fitted(), np.array([1e-3, 2.2])
    predicted = fit.problem.observe(fi.Points([0.5], times)).at(fit.x).value
    assert predicted == pytest.approx(exact(*fit.x, times), abs=1e-4)
    assert fit.solve().at(2.2).x.array == pytest.approx(exact(*fit.x, 2.2), abs=1e-4)


@pytest.mark.serial
@pytest.mark.thorough
def test_a_forecast_from_precise_data_is_as_accurate_as_its_interval():
    early, later = TIMES / 10, np.array([0.3, 0.6])
    data = fi.Measurements(fi.Points([0.5], early), exact(np.log(6), 5, early), 1e-7)
    fit = fi.minimize(fi.Problem(tank(), data), {"k": 6.0, "q": 5.0})
    forecast = fi.laplace(fit).predict(fi.Points([0.5], later))
    assert (np.abs(forecast.mean - exact(np.log(6), 5, later)) < 0.2 * forecast.std).all()


def test_halved_steps_show_most_of_the_error_of_a_fit():
    fit = fitted()
    richer = fit.problem.replace(model=fit.problem.model().with_shorter_steps())
    errors = [p.forward.at(fit.x).value - exact(*fit.x) for p in (fit.problem, richer)]
    assert np.linalg.norm(errors[1]) < np.linalg.norm(errors[0]) / 6


def test_a_saved_fit_keeps_its_grid_on_any_ranks(folder):
    fit = fitted()
    path = fi.save(fit, folder / "fit.h5")
    for comm_name in ("world", "self"):
        loaded = fi.load(path, fi.Problem(tank(comm_name), DATA))
        assert same_grids(loaded.problem, fit.problem)
        assert loaded.problem.at(loaded.x).value == pytest.approx(fit.cost, rel=1e-8)


def test_a_fit_resumes_on_the_grid_that_it_had_reached(folder):
    def interrupt(point, iterate):
        if iterate.cost == fitted().history[-1].cost:
            raise KeyboardInterrupt

    with pytest.warns(fi.ConvergenceWarning):
        fi.minimize(fi.Problem(tank(), DATA), max_iterations=2, checkpoint=folder)
    with pytest.raises(KeyboardInterrupt):
        fi.minimize(fi.Problem(tank(), DATA), callback=interrupt, checkpoint=folder)
    fit = fi.minimize(fi.Problem(tank(), DATA), checkpoint=folder)
    assert same_grids(fit.problem, fitted().problem)
    assert fit.x == pytest.approx(fitted().x, rel=1e-8)
    assert fit.counts.steps < fitted().counts.steps


def test_experiments_in_an_ensemble_get_the_grids_that_they_get_alone():
    model, early = tank("self"), TIMES < 0.5
    halves = {"early": early, "late": ~early}
    data = {
        n: fi.Measurements(fi.Points([0.5], TIMES[i]), VALUES[i], SIGMA) for n, i in halves.items()
    }
    fit = fi.minimize(fi.Problem(dict.fromkeys(data, model), data, ensemble=fi.Ensemble(COMM)))
    assert shift(fit.x) < 0.1
    alone = fi.minimize(fi.Problem(dict.fromkeys(data, model), data)).problem.time_grids()
    for name, (grid,) in fit.problem.time_grids().items():
        assert grid == pytest.approx(alone[name][0], rel=1e-12)


@pytest.mark.serial
def test_a_field_made_of_modes_passes_the_request_for_accuracy_on():
    V, M = space(1, 4), space(1, 4, ("DG", 0))
    form = lambda u, u_t, v, p, t: (u_t + p.k * u - p.q) * v * dx
    pde = fi.Transient(form, V, {"k": fi.Field(M, 1.0), "q": fi.Scalar(1.0)}, times=[0, 1])
    pde = fi.parameterize(pde, k=fi.PiecewiseConstant(M, lambda x: 0 * x[0], 0.5, log=True))
    assert shift(fi.minimize(fi.Problem(pde, DATA)).x) < 0.1


@pytest.mark.serial
@pytest.mark.parametrize(
    ("files", "distances", "setting", "expected"),
    [
        (
            "piezometer_h",
            (30, 90),
            (7, 788, 1440, 850),
            {"k": (66.088, 0.025), "Ss": (2.5411e-5, 0.094)},
        ),
        (
            "dalem_p",
            (30, 60, 90, 120),
            (37, 761, 1, 0.34),
            {"k": (45.332, 0.026), "Ss": (4.7622e-5, 0.065), "c": (331.15, 0.23)},
        ),
    ],
)
def test_pumping_tests_give_the_fits_of_theis_and_hantush(
    reference_data, files, distances, setting, expected
):
    """`expected` has each estimate with the standard deviation of its logarithm."""
    domain = mesh.create_unit_interval(MPI.COMM_SELF, 60)
    domain.geometry.x[:, 0] = 0.2 * 1e5 ** domain.geometry.x[:, 0]
    V, r = fem.functionspace(domain, ("P", 2)), ufl.SpatialCoordinate(domain)[0]
    thickness, pumped, per_day = (fem.Constant(domain, float(value)) for value in setting[:3])

    def form(h, h_t, v, p, t):
        flow = thickness * (p.Ss * per_day * h_t * v + p.k * h.dx(0) * v.dx(0))
        return (flow + h / p.c * v) * r * dx + pumped / (2 * np.pi) * v * ds

    unknowns = {n: fi.Scalar(v, log=True) for n, v in {"k": 10, "Ss": 1e-4, "c": 500}.items()}
    far = [fi.dirichlet(V, 0.0, lambda x: x[0] > 19999)]
    pde = fi.Transient(form, V, unknowns, times=np.linspace(0, setting[3], 20), bcs=far)
    options = {"columns": {"time": 0, "value": 1}, "sigma": fi.Scalar(0.01, log=True)}
    data = [
        fi.read_measurements(
            reference_data / f"pumping_tests/{files}{at}.txt", at=float(at), **options
        )
        for at in distances
    ]
    fit = fi.minimize(fi.Problem(pde if "c" in expected else pde.fix(c=1e30), data))
    assert fit.converged
    assert fit.problem.step_count < 45
    for name, (value, deviation) in expected.items():
        assert abs(np.log(fit[name] / value)) < 0.1 * deviation


def drained():
    """A tank that is empty by its only reading, so that its rate has only a lower limit."""
    form = lambda u, u_t, v, p, t: (u_t + p.k * u) * v * dx
    rate = {"k": fi.Scalar(1e4, log=True, bounds=(0.1, 1e4))}
    model = fi.Transient(form, space(1, 4), rate, times=[0, 20], initial=1.0)
    return fi.Problem(model, fi.Measurements(fi.Points([0.5], [1.0]), [0.0], 0.003))


def test_the_steps_are_accurate_at_the_end_of_a_profile(tmp_path):
    fit = fi.minimize(drained())
    for _ in range(2):  # The second call resumes.
        profiles = fi.profile(fit, search=0, checkpoint=COMM.bcast(tmp_path))
        assert profiles.converged
        assert np.exp(-profiles.interval().low) / 0.003 == pytest.approx(1.96, abs=0.1)


@pytest.mark.filterwarnings("ignore:sample did not converge")
def test_the_steps_are_accurate_wherever_the_chains_go(tmp_path):
    problem = drained().replace(prior={"k": fi.Normal(np.log(1e3), 3.0)})
    options = {"chains": 2, "warmup": 0, "step_size": 0.01, "search": False}
    options |= {"start": [{"k": 1e3}, {"k": 8.0}], "checkpoint": COMM.bcast(tmp_path)}
    posterior = fi.sample(problem, 8, **options)
    rate = posterior.draws["k"].min()
    reading = posterior.problem.forward.at(np.log([rate])).value
    assert rate < 10
    assert reading == pytest.approx(np.exp(-rate), abs=0.1 * 0.003)
    assert np.array_equal(fi.sample(problem, 8, **options).draws["k"], posterior.draws["k"])


def test_a_late_prediction_keeps_its_accuracy_beside_an_early_one():
    V = space(1, 2)
    form = lambda u, u_t, v, p, t: (u_t + p.k * u) * v * ufl.dx
    model = fi.Transient(form, V, {"k": fi.Scalar(1.3, log=True)}, times=[0, 11], initial=1.0)
    times = np.array([0.2, 0.5, 1.0, 2.0])
    fit = fi.minimize(
        fi.Problem(model, fi.Measurements(fi.Points([0.5], times), np.exp(-times), 0.002))
    )
    found = fit.problem.observe(fi.Points([0.5], [0.1, 11.0])).at(fit.x).value
    assert found == pytest.approx(np.exp(-fit["k"] * np.array([0.1, 11.0])), rel=0.01)


def test_the_interval_of_a_late_prediction_on_an_offset_takes_in_the_error_of_the_steps():
    V = space(1, 2)
    form = lambda u, u_t, v, p, t: (u_t + p.k * (u - 300)) * v * ufl.dx
    model = fi.Transient(form, V, {"k": fi.Scalar(1.3, log=True)}, times=[0, 11], initial=301.0)
    times = np.array([0.2, 0.5, 1.0, 2.0])
    data = fi.Measurements(fi.Points([0.5], times), 300 + np.exp(-times), 0.002)
    found = fi.profile(fi.minimize(fi.Problem(model, data)), fi.Points([0.5], [11.0]), search=0)
    low, high = found.interval()
    assert low < 300 + np.exp(-11) < high
