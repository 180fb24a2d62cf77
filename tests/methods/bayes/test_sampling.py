"""The samplers, on posteriors that are known in closed form."""

import signal
from itertools import pairwise

import numpy as np
import pytest
import ufl
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import COMM, space
from toys import CENTRE, COVARIANCE, Curve, Linear, gaussian, problem_of

import fem_inverse as fi
from fem_inverse.methods.bayes.centre import centre
from fem_inverse.methods.bayes.chains import RunningMoments
from fem_inverse.methods.bayes.diagnostics import diagnose
from fem_inverse.methods.bayes.samplers import default_method
from fem_inverse.methods.bayes.target import TargetDensity
from fem_inverse.methods.bayes.warp import Warp

METHODS = ["random_walk", "hamiltonian", "laplace_hamiltonian", "pcn", "laplace_pcn"]
thorough = lambda *case: pytest.param(*case, marks=pytest.mark.thorough)
UNIFORM = fi.Distribution(stats.uniform(-1, 2))
short = pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")


def errors(draws, exact):
    """How many Monte Carlo standard errors the mean of each quantity is off."""
    from arviz_stats.base import array_stats

    columns = np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)
    return np.abs(columns.mean(axis=(1, 2)) - np.ravel(exact)) / array_stats.mcse(columns)


def follows(draws, law):
    """Whether the draws have the deciles of a distribution."""
    levels = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
    return errors(1.0 * (draws[..., None] < law.ppf(levels)), levels).max() < 4


def unobserved(scalar, **prior):
    """A problem whose posterior is its prior."""
    return problem_of(Linear([[0.0]], {"k": scalar}), [0.0], 1.0, **prior)


@pytest.mark.parametrize(
    "method, biased",
    [(method, False) for method in METHODS]
    + [(method, True) for method in ("random_walk", "laplace_hamiltonian")]
    + [thorough(method, True) for method in ("hamiltonian", "pcn", "laplace_pcn")],
)
def test_every_sampler_matches_a_linear_gaussian_posterior(method, biased):
    coarse = gaussian(0.9, shift=0.3) if biased else None
    posterior = fi.sample(gaussian(), method=method, coarse=coarse, ess=600)
    offsets = posterior.draws["a"] - CENTRE
    assert posterior.converged
    assert errors(offsets, 0).max() < 4
    assert errors(offsets[..., None] * offsets[..., None, :], COVARIANCE).max() < 4
    assert np.allclose(posterior.mean["a"], posterior.draws["a"].mean(axis=(0, 1)))
    assert np.allclose(posterior.std["a"], posterior.table["std"][:3])
    if biased:  # the test would have seen the bias
        assert errors(posterior.draws["a"], fi.minimize(coarse)["a"]).max() > 8
        assert posterior.evaluations < posterior.work["coarse evaluations"]


@pytest.mark.parametrize("method", ["random_walk", "hamiltonian"])
@pytest.mark.parametrize(
    "bounds, prior, law",
    [
        ((None, None), fi.Distribution(stats.gamma(3, scale=0.5)), stats.gamma(3, scale=0.5)),
        ((0.5, 4.0), None, stats.uniform(0.5, 3.5)),
        ((None, None), fi.Normal(0.3, 0.5), stats.lognorm(0.5, scale=np.exp(0.3))),
    ],
)
def test_a_logarithm_has_its_jacobian_in_sampling(method, bounds, prior, law):
    scalar = fi.Scalar(1.5, log=True, bounds=bounds)
    problem = unobserved(scalar, **({"k": prior} if prior else {}))
    assert follows(fi.sample(problem, method=method).draws["k"], law)
    assert follows(np.exp(fi.sample_prior(problem, 4000)).reshape(4, -1), law)


def test_a_logarithm_has_no_jacobian_in_fits_and_profiles():
    law = stats.gamma(3, scale=0.5)
    fit = fi.minimize(unobserved(fi.Scalar(2.0, log=True), k=fi.Distribution(law)))
    assert fit["k"] == pytest.approx(1.0, rel=1e-6)  # with the Jacobian it would be 1.5
    low, high = fi.profile(fit, "k").interval(0.95)
    drops = law.logpdf(1.0) - law.logpdf([low, high])
    assert drops == pytest.approx(stats.chi2(1).ppf(0.95) / 2, rel=1e-2)


def test_an_unknown_noise_level_has_its_conjugate_posterior():
    values = np.random.default_rng(0).normal(1.0, 0.3, 8)
    model = Linear(np.ones((8, 1)), {"mu": fi.Scalar(0.5)})
    problem = problem_of(
        model, values, fi.Scalar(1.0, log=True), sigma=fi.Distribution(stats.loguniform(1e-4, 1e4))
    )
    draws = fi.sample(problem).draws
    assert follows(draws["mu"], stats.t(7, values.mean(), values.std(ddof=1) / np.sqrt(8)))
    assert follows(draws["sigma"] ** 2, stats.invgamma(3.5, scale=8 * values.var() / 2))


def noisy_modes(readings, unknowns, log=True):
    """A linear problem with an unknown σ, and the marginal of σ on a grid."""
    rng, law, sigmas = np.random.default_rng(0), stats.halfnorm(), np.linspace(1e-3, 2, 2000)
    matrix = rng.normal(size=(readings, unknowns)) / np.arange(1, unknowns + 1)
    values = matrix @ rng.normal(size=unknowns) + 0.3 * rng.normal(size=readings)
    signal, axes = np.linalg.eigh(matrix @ matrix.T)
    normal = stats.norm(0, np.sqrt(signal + sigmas[:, None] ** 2))
    marginal = law.pdf(sigmas) * normal.pdf(values @ axes).prod(axis=1)
    model, level = Linear(matrix, {"a": fi.Scalar(np.zeros(unknowns))}), fi.Scalar(3.0, log=log)
    problem = problem_of(model, values, level, a=fi.Normal(0, 1), sigma=fi.Distribution(law))
    return problem, sigmas, marginal / marginal.sum()


@pytest.mark.parametrize("log", [True, False])
def test_chains_start_at_the_marginal_peak_of_a_noise_level_whose_mode_is_zero(log):
    problem, sigmas, marginal = noisy_modes(20, 30, log)
    found = problem.unpack(centre(TargetDensity(problem), problem.initial).x)["sigma"]
    assert found == pytest.approx(sigmas[np.argmax(sigmas * marginal)], rel=0.05)


def test_a_noise_level_is_sampled_beside_more_unknowns_than_readings():
    problem, sigmas, marginal = noisy_modes(20, 30)
    posterior = fi.sample(problem, ess=100)
    assert posterior.converged and errors(posterior.draws["sigma"], marginal @ sigmas) < 4


def test_laplace_doubts_a_noise_level_that_the_fit_has_absorbed():
    problem, sigmas, marginal = noisy_modes(30, 20)
    with pytest.warns(fi.ConvergenceWarning, match="'sigma' and all standard deviations"):
        result = fi.laplace(problem)
    assert not result.converged and result.mean["sigma"] < 0.8 * marginal @ sigmas
    problem, sigmas, marginal = noisy_modes(100, 3)
    result = fi.laplace(problem)
    assert result.converged and result.mean["sigma"] == pytest.approx(marginal @ sigmas, rel=0.05)


@pytest.mark.parametrize("prior", [{}, {"k": fi.Distribution(stats.uniform(0, 1))}])
def test_laplace_doubts_a_gaussian_that_is_wider_than_the_support(prior):
    model = Linear([[1.0]], {"k": fi.Scalar(0.5, bounds=(None, None) if prior else (0, 1))})
    assert fi.laplace(problem_of(model, [0.4], 0.1, **prior)).converged
    with pytest.warns(fi.ConvergenceWarning, match="within a standard deviation of a bound"):
        assert not fi.laplace(problem_of(model, [0.4], 5.0, **prior)).converged


def test_a_logarithm_that_runs_away_has_no_posterior():
    with pytest.raises(ValueError, match=r"no posterior.*'k'.*upper bound"):
        fi.sample(unobserved(fi.Scalar(1.0, log=True)))


@pytest.mark.parametrize("size, method", [(1000, "hamiltonian"), (1001, "laplace_hamiltonian")])
def test_too_many_unknowns_for_a_dense_covariance_get_the_sampler_for_fields(size, method):
    model = Linear(np.ones((1, size)), {"a": fi.Scalar(np.zeros(size), bounds=(-2, 2))})
    assert default_method(TargetDensity(problem_of(model, [1.0], 1.0, a=fi.Normal(0, 1)))) == method


@short
def test_a_constant_error_of_the_coarse_model_costs_no_acceptance():
    options = {"method": "laplace_hamiltonian", "warmup": 0, "coarse": gaussian(shift=5.0)}
    assert fi.sample(gaussian(), 20, **options).acceptance > 0.95


def test_delayed_acceptance_leaves_where_only_the_coarse_model_has_a_solution():
    fine, coarse = (
        problem_of(Linear([[1.0]], {"k": fi.Scalar(-0.5)}, fails=fails), [-0.1], 1.0)
        for fails in (lambda x: x[0] > 0, None)
    )
    with pytest.warns(fi.ConvergenceWarning):
        posterior = fi.sample(fine, coarse=coarse, max_steps=2000, ess=200)
    assert [doubt.kind for doubt in posterior.doubts] == ["failed"]
    assert follows(posterior.draws["k"], stats.truncnorm(-np.inf, 0.1, loc=-0.1))


@short
def test_the_tick_labels_of_a_narrow_marginal_do_not_overlap(folder):
    problem = problem_of(Linear([[1.0]], {"k": fi.Scalar(0.3)}), [0.3003], 2e-4)
    figure = fi.sample(problem, 200).plot(folder / "narrow.png")
    if COMM.rank == 0:
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
        assert len(boxes) > 1 and all(a.x1 + 5 < b.x0 for a, b in pairwise(boxes))


@pytest.mark.parametrize(
    "method",
    ["random_walk", "hamiltonian", "laplace_pcn", thorough("laplace_hamiltonian"), thorough("pcn")],
)
def test_proposals_outside_or_without_a_solution_are_rejected_and_counted(method):
    model = Linear([[1.0]], {"k": fi.Scalar(0.5)}, fails=lambda x: x[0] > 1.5, vectorized=False)
    problem = problem_of(model, [0.4], 1.0, k=fi.Distribution(stats.uniform(-0.5, 10)))
    with pytest.warns(fi.ConvergenceWarning, match="had no solution"):
        posterior = fi.sample(problem, method=method)
    assert follows(posterior.draws["k"], stats.truncnorm(-0.9, 1.1, loc=0.4))
    assert posterior.tally["failed"] > 0 and not posterior.converged
    assert "hamiltonian" in method or posterior.tally["outside"] > 0  # trajectories bounce
    assert posterior.tally["proposed"] == posterior.draws["k"].size


@short
def test_evaluating_ahead_does_not_change_the_random_walk(monkeypatch):
    monkeypatch.setattr("fem_inverse.methods.bayes.chains.BATCH_ENTRIES", 0)  # the same streams
    ahead, plain = (fi.sample(gaussian(vectorized=v), 200) for v in (True, False))
    assert np.allclose(ahead.traces, plain.traces) and ahead.tally == plain.tally
    assert plain.evaluations < ahead.evaluations


@short
@pytest.mark.parametrize("method", METHODS)
def test_chains_do_not_depend_on_the_groups_and_differ_from_each_other(method):
    ensemble, options = fi.Ensemble(COMM), {"method": method, "warmup": 100, "chains": 3}
    together = fi.sample(gaussian(), 50, **options)
    apart = fi.sample(gaussian(comm=ensemble.comm), 50, ensemble=ensemble, **options)
    assert np.allclose(apart.traces, together.traces) and apart.tally == together.tally
    assert len(np.unique(together.traces[:, -1, 0])) == 3
    assert not np.allclose(fi.sample(gaussian(), 50, seed=1, **options).traces, together.traces)


@short
@pytest.mark.parametrize("method", [thorough("hamiltonian"), "laplace_hamiltonian"])
def test_a_resumed_run_is_the_unbroken_one(method, folder, monkeypatch):
    monkeypatch.setattr("fem_inverse.results.checkpoint.SHARE", np.inf)
    calls, fatal = [0], [np.inf]

    def fails(x):
        calls[0] += 1
        if calls[0] > fatal[0]:
            raise KeyboardInterrupt
        return x[0] > 99

    options = {"steps": 250, "method": method, "warmup": 160, "chains": 2}
    unbroken = fi.sample(gaussian(fails=fails), **options)
    total = calls[0]
    for share in (0.25, 0.7):  # in the warm-up, and after it
        calls[0], fatal[0] = 0, share * total
        with pytest.raises(KeyboardInterrupt):
            fi.sample(gaussian(fails=fails), checkpoint=folder, **options)
    calls[0], fatal[0] = 0, np.inf
    resumed = fi.sample(gaussian(fails=fails), checkpoint=folder, **options)
    assert calls[0] < total / 2
    assert np.array_equal(resumed.traces, unbroken.traces) and resumed.work == unbroken.work
    assert np.array_equal(resumed.samples, unbroken.samples)
    with pytest.raises(ValueError, match="seed"):
        fi.sample(gaussian(), checkpoint=folder, seed=1, **options)


@short
@pytest.mark.parametrize("case", ["random_walk", "hamiltonian", "delayed", "groups"])
def test_sigterm_is_answered_within_a_step_and_little_is_lost(case, folder):
    ensemble = fi.Ensemble(COMM) if case == "groups" else None
    comm, calls, fatal = ensemble.comm if ensemble else COMM, [0], [np.inf]

    def fails(x):
        calls[0] += np.size(x[0])
        if calls[0] >= fatal[0] and COMM.rank == COMM.size - 1:
            signal.raise_signal(signal.SIGTERM)
        return x[0] > 99

    def run(**more):
        calls[0], method = 0, "hamiltonian" if case == "hamiltonian" else "random_walk"
        coarse = gaussian(0.9) if case == "delayed" else None
        problem = gaussian(fails=fails, vectorized=False, comm=comm)
        steps, warmup = (20, 16) if case == "hamiltonian" else (200, 160)
        options = {"method": method, "warmup": warmup, "coarse": coarse, "ensemble": ensemble}
        return fi.sample(problem, steps, chains=2, **options, **more)

    unbroken, total = run(), calls[0]
    for _ in range(2):  # the second signal comes in the middle of the only leg that is kept
        fatal[0] = 0.4 * total
        with pytest.raises(SystemExit, match="143"):
            run(checkpoint=folder)
        assert COMM.rank < COMM.size - 1 or calls[0] <= fatal[0] + 2
    fatal[0] = np.inf
    resumed = run(checkpoint=folder)
    assert calls[0] < 0.6 * total
    assert np.array_equal(resumed.traces, unbroken.traces)
    assert (resumed.work, resumed.tally) == (unbroken.work, unbroken.tally)
    assert np.array_equal(resumed.moments.squares, unbroken.moments.squares)
    assert np.array_equal(resumed.samples, unbroken.samples)


def test_chains_that_have_not_converged_say_so_everywhere(folder):
    problem = gaussian()
    with pytest.warns(fi.ConvergenceWarning, match="Raise max_steps"):
        posterior = fi.sample(problem, max_steps=120)
    assert str(posterior).startswith("NOT CONVERGED")
    figure = posterior.plot(folder / "chains.png")
    assert COMM.rank or figure.get_suptitle() == "NOT CONVERGED"
    loaded = fi.load(fi.save(posterior, folder / "chains.h5"), problem)
    assert str(loaded) == str(posterior) and np.array_equal(loaded.std["a"], posterior.std["a"])
    assert np.array_equal(posterior.to_arviz().posterior["a"], posterior.draws["a"])
    assert np.array_equal(posterior.samples[-4:], posterior.draws["a"][:, -1])


def test_divergent_trajectories_are_a_doubt():
    unknowns = {"a": fi.Scalar(0.0), "b": fi.Scalar(0.0)}
    model = Curve(lambda a, b: [np.exp(a) * b], lambda a, b: [[np.exp(a) * b, np.exp(a)]], unknowns)
    funnel = problem_of(model, [0.0], 0.3, a=fi.Normal(0, 1.5), b=fi.Normal(0, 1))
    with pytest.warns(fi.ConvergenceWarning, match="diverged"):
        posterior = fi.sample(funnel, method="hamiltonian", steps=50, step_size=4.0, warmup=0)
    assert "divergent" in [doubt.kind for doubt in posterior.doubts]


def test_chains_in_different_modes_are_not_converged():
    model = Linear([[0.0]], {"k": fi.Scalar(1.0, bounds=(-9, 9))}, fails=lambda x: abs(x[0]) < 0.8)
    problem = problem_of(model, [0.0], 1.0, k=fi.Normal(0, 0.1))
    with pytest.warns(fi.ConvergenceWarning):
        posterior = fi.sample(problem, 400, chains=2, start=[{"k": 1.0}, {"k": -1.0}], search=False)
    assert posterior.max_r_hat > 1.5


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"method": "gibbs"}, ValueError, "no method"),
        ({"steps": 1e4}, ValueError, "whole number"),
        ({"steps": 10**12}, MemoryError, "fewer"),
        ({"method": "pcn", "step_size": 2}, ValueError, "at most 1"),
        ({"subchain": 3}, ValueError, "coarse="),
        ({"start": [{"a": 0.0}]}, ValueError, "1 entries for 4 chains"),
        ({"coarse": unobserved(fi.Scalar(1.0))}, ValueError, "same ones"),
        ({"coarse": gaussian().replace(prior={"a": UNIFORM})}, ValueError, "never reach"),
        ({"coarse": gaussian(fails=lambda x: x[0] > -99)}, ValueError, "coarse problem has no"),
    ],
)
def test_bad_requests_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        fi.sample(gaussian(), **options)


@pytest.mark.parametrize("unit", [1.0, 1e-20])
def test_the_diagnostics_are_arviz_defaults_in_any_unit(unit):
    from arviz_stats.base import array_stats

    draws = np.random.default_rng(0).gamma(2, size=(3, 100, 4)).repeat(2, axis=1)
    draws[0] *= [1, 1.2, 2, 1]
    table, columns = diagnose(unit * draws, list("abcd")), np.moveaxis(draws, -1, 0)
    assert table.ess.to_numpy() == pytest.approx(array_stats.ess(columns))
    assert table.r_hat.to_numpy() == pytest.approx(array_stats.rhat(columns), rel=1e-4)
    assert table.mcse.to_numpy() / unit == pytest.approx(array_stats.mcse(columns))


@given(st.integers(0, 99), st.integers(1, 29))
def test_running_moments_are_those_of_all_rows(seed, split):
    rows = 1e6 + np.random.default_rng(seed).standard_normal((30, 2))
    moments = RunningMoments.of(rows[:split]) + RunningMoments.of(rows[split:])
    assert np.allclose(moments.squares, 30 * rows.var(axis=0), rtol=1e-8)


@given(st.integers(0, 99), st.sampled_from([-3.0, 0.01]))
def test_a_warp_is_invertible_and_removes_skew(seed, scale):
    rows = scale * np.random.default_rng(seed).gamma(3.0, size=(500, 1))
    warp, step = Warp.fit(rows), 1e-5 * scale
    assert np.allclose(warp.backward(warp.forward(rows)), rows)
    assert abs(stats.skew(warp.forward(rows))) < abs(stats.skew(rows)) / 2
    u = warp.forward(rows)
    ahead, behind = (warp.pull(warp.backward(u + h), 0 * u)[0] for h in (step, -step))
    assert np.allclose((ahead - behind) / 2e-5, scale * warp.pull(rows, 0 * u)[1][:, 0], atol=1e-6)


def test_laplace_refuses_an_ivanov_fit():
    with pytest.raises(ValueError, match="no mode"):
        fi.laplace(fi.ivanov(gaussian(), 0.5))


def test_the_interval_of_a_skew_prediction_has_its_quantiles():
    V = space(1, 2)
    model = fi.Steady(lambda u, v, p: (u - p.a) * v * ufl.dx, V, {"a": fi.Scalar(0.1)})
    problem = fi.Problem(model, fi.Measurements([0.5], [0.0], 1.0), discrete_truth=True)
    found = fi.sample(problem, ess=200).predict(fi.Points([0.5], of=lambda u, p: ufl.exp(u)))
    # A quantile of 200 samples has a standard error of 0.19.
    assert np.log(found.interval().ravel()) == pytest.approx([-1.96, 1.96], abs=0.6)
