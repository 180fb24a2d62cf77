"""Surrogates in Bayesian inversion, and the axisymmetric laser flash."""

import numpy as np
import pytest
import ufl
from scipy import optimize, special, stats
from support import COMM, close, space
from toys import Curve, problem_of

import fem_inverse as fi

ANY = {"tolerance": np.inf, "noise_tolerance": np.inf}
X, SIGMA = np.linspace(0.1, 0.9, 9), 0.02
THETA, WEIGHTS = np.polynomial.legendre.leggauss(200)


@pytest.fixture(scope="module")
def rod():
    V = space(1, 8, ("P", 2), "self")
    form = lambda u, v, p: (ufl.exp(p.theta) * u.dx(0) * v.dx(0) - p.f * v) * ufl.dx
    unknowns = {"theta": fi.Scalar(0.0, bounds=(-1, 1)), "f": fi.Scalar(1.0)}
    pde = fi.Steady(form, V, unknowns, bcs=[fi.dirichlet(V, 0.0)]).fix(f=1.0)
    return fi.Problem(pde, fi.simulate(pde, X, {"theta": 0.3}, sigma=SIGMA, seed=0))


def masses(problem, readings=None):
    """The posterior probabilities of the nodes; by default from the closed-form solution."""
    readings = np.outer(np.exp(-THETA), X * (1 - X) / 2) if readings is None else readings
    misfits = np.square((readings - problem.data["data"].values) / SIGMA).sum(axis=1)
    found = WEIGHTS * np.exp(-misfits / 2)
    return found / found.sum()


def test_the_posterior_converges_exponentially_in_the_degree(rod):
    distances = []
    for degree in (2, 4, 6, 8, 10):
        cheap = rod.replace(model=fi.stochastic_galerkin(rod, degree=degree, **ANY))
        found = masses(rod, cheap.forward.values(THETA[:, None]))
        distances.append(np.linalg.norm(np.sqrt(found) - np.sqrt(masses(rod))))
    assert (np.diff(np.log10(distances)) < -1.5).all()
    assert distances[-1] < 1e-9


@pytest.mark.filterwarnings("ignore::fem_inverse.ExtrapolationWarning")
@pytest.mark.parametrize("case", ["accurate", "too narrow", "corrected"])
@pytest.mark.thorough(keep_every=2)
def test_chains_on_a_surrogate_have_the_exact_mean(rod, case):
    over, degree = {"accurate": ({}, 8), "too narrow": ({"theta": (0.3, 1)}, 6)}.get(case, ({}, 2))
    cheap = rod.replace(model=fi.stochastic_galerkin(rod, over, degree, **ANY))
    problem, coarse = (rod, cheap) if case == "corrected" else (cheap, None)
    posterior = fi.sample(problem, coarse=coarse, ess=2000 if coarse else 400, warmup=96)
    error = posterior.table.mcse["theta"]
    assert abs(posterior.mean["theta"] - masses(rod) @ THETA) < 4 * error
    assert (cheap.model().excursions > 0) == (case == "too narrow")
    if case == "corrected":  # there was something to correct
        biased = masses(rod, cheap.forward.values(THETA[:, None])) @ THETA
        assert abs(posterior.mean["theta"] - biased) > 4 * error


@pytest.fixture(scope="module")
def sharp(rod):
    """Readings that are far more precise than the start of σ, which the surrogate is built for."""
    values = np.exp(-0.9) * X * (1 - X) / 2 + 1e-5 * np.random.default_rng(0).normal(size=9)
    sigma = fi.Scalar(0.1, log=True, bounds=(1e-7, 1))
    problem = rod.replace(data=fi.Measurements(X, values, sigma))
    shape = X * (1 - X) / 2
    amplitude = shape @ values / (shape @ shape)
    # With flat priors the amplitude has Student's distribution with n - 2 degrees of freedom.
    std = np.linalg.norm(values - amplitude * shape) / np.linalg.norm(amplitude * shape) / 5**0.5
    return problem.replace(model=fi.polynomial_chaos(problem)), -np.log(amplitude), std


def kinds(result):
    return [doubt.kind for doubt in result.doubts]


def test_results_doubt_a_surrogate_that_is_off_for_the_noise_that_was_found(sharp):
    cheap, mean, std = sharp
    with pytest.warns(fi.ConvergenceWarning, match="times the noise"):
        fit = fi.minimize(cheap)
        results = [fi.laplace(fit), fi.sample(fit, ess=50, correct_surrogate=False)]
    assert kinds(fit) == ["surrogate_error"]
    both = ["surrogate_error", "noise_level"]  # Nine readings give Student's tails as well.
    assert cheap.model().converged and list(map(kinds, results)) == [both, ["surrogate_error"]]
    assert all(abs(result.mean["theta"] - mean) > 10 * std for result in results)
    assert kinds(results[0].predict(fi.Points([0.5]))) == both


def test_chains_rebuild_a_surrogate_that_is_off_and_resume_on_it(sharp, folder):
    cheap, mean, std = sharp
    with fi.count() as work:
        posterior = fi.sample(cheap, checkpoint=folder)
    assert posterior.converged and "rebuilt" in str(posterior) and work.steps < 400
    assert abs(posterior.mean["theta"] - mean) < 4 * posterior.table.mcse["theta"]
    assert posterior.std["theta"] == pytest.approx(std, rel=0.2)
    longer = fi.sample(cheap, posterior.traces.shape[1] + 50, checkpoint=folder, ess=100)
    assert np.array_equal(longer.traces[:, :-50], posterior.traces)
    assert str(fi.load(fi.save(posterior, folder / "posterior.h5"), cheap)) == str(posterior)


def test_delayed_acceptance_takes_over_where_no_polynomial_is_good_enough():
    f = lambda a: a + 0.4 * np.sin(40 * a)
    model = Curve(lambda a: [f(a)], lambda a: [[1]], {"a": fi.Scalar(0.1, bounds=(-1, 1))})
    problem, a = problem_of(model, [0.2], 0.4), np.linspace(-1, 1, 2001)
    density = np.exp(-(((f(a) - 0.2) / 0.4) ** 2) / 2)
    with pytest.warns(fi.ConvergenceWarning, match="not within"):
        cheap = problem.replace(model=fi.polynomial_chaos(problem, degree=1))
    posterior = fi.sample(cheap, ess=200, warmup=160)
    assert posterior.converged and "delayed acceptance" in str(posterior)
    ripple = lambda a: np.sin(40 * a) * (a - 0.2)  # its mean is zero on the surrogate
    expected = density @ ripple(a) / density.sum()
    assert ripple(posterior.draws["a"]).mean() == pytest.approx(expected, rel=0.3)


def test_ranges_follow_the_fit_and_the_prior(rod):
    fit = fi.minimize(rod)
    std = SIGMA / np.linalg.norm(np.exp(-fit["theta"]) * X * (1 - X) / 2)
    assert fi.ranges_around(fit, 10)["theta"] == pytest.approx((fit["theta"] - 10 * std, 1), 1e-4)
    V = rod.model().V
    form = lambda u, v, p: (u.dx(0) * v.dx(0) - p.f * v) * ufl.dx
    free = fi.Steady(form, V, {"f": fi.Scalar(1.0)}, bcs=[fi.dirichlet(V, 0.0)])
    problem = fi.Problem(free, rod.data["data"], prior={"f": fi.Distribution(stats.gamma(3))})
    readings = fi.stochastic_galerkin(problem).expansion("data")
    assert close(readings.mean, 3 * X * (1 - X) / 2)
    assert close(readings.variance, 3 * (X * (1 - X) / 2) ** 2)


def test_each_experiment_has_its_own_surrogate(rod):
    models = {"weak": rod.model(), "strong": rod.model().fix(f=2.0)}
    data = {name: fi.simulate(model, X, sigma=SIGMA, seed=1) for name, model in models.items()}
    problem = fi.Problem(models, data)
    cheap = {name: fi.stochastic_galerkin(problem, degree=10, experiment=name) for name in models}
    assert close(fi.minimize(problem.replace(model=cheap)).x, fi.minimize(problem).x, 1e-6)


def test_galerkin_takes_null_spaces_sequences_and_explicit_steps():
    V = space(1, 8, ("P", 2))
    x, unknowns = ufl.SpatialCoordinate(V.mesh)[0], {"k": fi.Scalar(1.0, bounds=(0.5, 2), log=True)}
    form = lambda u, v, p: (p.k * u.dx(0) * v.dx(0) - (1 - 2 * x) * v) * ufl.dx
    decay = lambda u, u_t, v, p, t: (u_t + p.k * u) * v * ufl.dx
    later = fi.Transient(decay, V, unknowns, times=np.linspace(0, 1, 81), scheme="ssprk2")
    pde = fi.Steady(form, V, unknowns, nullspace=[1.0]).then(later)
    end = fi.Points([0.0], [1.0])
    surrogate = fi.stochastic_galerkin(fi.Problem(pde, cost=end), degree=12, tests=2)
    step = 1.3 / 80
    expected = (1 - step + step**2 / 2) ** 80 / (12 * 1.3)
    assert surrogate.predict(end, k=1.3) == pytest.approx(expected, rel=1e-8)


def test_the_disc_follows_its_bessel_series():
    """After a short pulse the solution is the slab's times a series in the radius."""
    unknowns = {"diffusivity": fi.Scalar(0.04), "biot": fi.Scalar(0.3)}
    times, radius, spot, setting = np.array([14.0, 30, 100]), 3.0, 1.8, (COMM, 2.0, 1e-3, (0, 100))
    slab = fi.models.laser_flash(*setting, unknowns).predict(fi.Points([2.0], times))
    disc = fi.models.laser_flash(*setting, unknowns, radius=radius, spot=spot, cells=12)
    j0, j1 = special.j0, special.j1
    brackets = zip([0, *special.jn_zeros(1, 19)], special.jn_zeros(0, 20), strict=True)
    rim = lambda g: g * j1(g) - 0.3 * radius / 2.0 * j0(g)
    g = np.array([optimize.brentq(rim, *bracket) for bracket in brackets])
    shares = 2 * radius / spot * j1(g * spot / radius) / (g * (j0(g) ** 2 + j1(g) ** 2))
    series = slab * (np.exp(-0.04 * np.outer(times, g**2) / radius**2) @ shares)
    assert disc.predict(fi.Points([[2.0, 0.0]], times)) == pytest.approx(series, abs=5e-4)
