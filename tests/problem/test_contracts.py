"""One test for each contract, which all of its implementations pass."""

import json

import numpy as np
import pytest
import ufl
from extending import own
from scipy import linalg, stats
from support import COMM, close, space

import fem_inverse as fi
from fem_inverse import noise as N
from fem_inverse.maps import Linear
from fem_inverse.problem.identity import same
from fem_inverse.problem.noise.gaussian import GaussianNoise
from fem_inverse.problem.noise.noise import LocalCost
from fem_inverse.spaces import Block


class Poisson(fi.IndependentNoise):
    """Its spread depends on the prediction, and its gain is correlated with that."""

    def cost(self, y, mu, gain):
        return gain * mu - y * np.log(gain * mu)

    def derivatives(self, y, mu, gain):
        return [gain - y / mu, mu - y / gain], [[y / mu**2, 1], [1, y / gain**2]]

    def information(self, mu, gain):
        return [[gain / mu, 1], [1, mu / gain]]

    def quantile(self, q, mu, gain):
        return stats.poisson.ppf(q, gain * mu)


class Correlated(fi.Noise):
    """Its Fisher information is no diagonal."""

    gaussian, covariance = True, 0.6 ** np.abs(np.subtract.outer(range(6), range(6)))

    def on(self, *readings):
        noise = super().on(*readings)
        kept, noise.W = np.ix_(noise.present, noise.present), np.zeros((6, 6))
        noise.W[kept] = linalg.inv(linalg.cholesky(self.covariance[kept], lower=True))
        return noise

    def costs(self, predicted):
        return np.square(self.residuals(predicted)).sum(axis=-1) / 2

    def expand(self, predicted):
        hessian = lambda directions, exact: [directions[0] @ self.W.T @ self.W]
        return LocalCost(self.costs(predicted), [self.residuals(predicted) @ self.W], hessian)

    def residuals(self, predicted):
        return (predicted - self.values) @ self.W.T

    def precisions(self, predicted):
        return np.square(self.W).sum(axis=0)

    def whitening(self, predicted):
        return Linear(self.space, self.space, lambda y: y @ self.W.T, lambda w: w @ self.W)

    def draw(self, predicted, normal):
        return predicted + normal @ linalg.cholesky(self.covariance)


Y, SIGMAS = np.array([3, 1, np.nan, 4, 2, 2]), np.linspace(0.5, 1, 6)
KEPT, LEVEL = ~np.isnan(Y), fi.Scalar(0.7, log=True)
TIMES = np.array([0.0, 0.9, 0.1, 0.5, 2.0, 1.0])  # two sensors' readings, in no order
SENSOR, TURN = np.array([0, 1, 0, 0, 1, 0]), np.array([0, 0, 1, 2, 1, 3])
OWN = fi.Scalar(0.7)


def in_time(mu, sigma, correlation):
    """The log density of noise whose correlation is a function of the lag, for each sensor."""
    covariance = np.outer(sigma + 0 * Y, sigma + 0 * Y) if np.ndim(sigma) else sigma**2
    covariance = np.nan_to_num(covariance) * correlation * np.equal.outer(SENSOR, SENSOR)
    return stats.multivariate_normal.logpdf(Y[KEPT], mu[KEPT], covariance[np.ix_(KEPT, KEPT)])


def lags(clock):
    return np.abs(np.subtract.outer(clock, clock))


def censored(distribution):
    density = distribution.logpmf if hasattr(distribution, "pmf") else distribution.logpdf
    return np.where(Y <= 2, distribution.logcdf(2), density(Y))


def nbinom(mu, size):
    return stats.nbinom(size, size / (size + mu))


NOISE = {  # each with its log-likelihood by SciPy, in the predictions and its own unknown
    "known": (GaussianNoise(SIGMAS), lambda mu: stats.norm.logpdf(Y, mu, SIGMAS)),
    "estimated": (GaussianNoise(LEVEL), lambda mu, s: stats.norm.logpdf(Y, mu, s)),
    "student": (own.Student({"s": LEVEL}, 5), lambda mu, s: stats.t.logpdf(Y, 5, mu, s)),
    "by reading": (own.Student(SIGMAS), lambda mu: stats.t.logpdf(Y, 4, mu, SIGMAS)),
    "poisson": (Poisson(gain=LEVEL), lambda mu, gain: stats.poisson.logpmf(Y, gain * mu)),
    "Relative": (
        N.Relative(LEVEL, OWN),
        lambda mu, a, b: stats.norm.logpdf(Y, mu, np.hypot(a * mu, b)),
    ),
    "Power": (N.Power(LEVEL, OWN), lambda mu, s, p: stats.norm.logpdf(Y, mu, s * mu**p)),
    "LogNormal": (N.LogNormal(LEVEL), lambda mu, s: stats.lognorm.logpdf(Y, s, scale=mu)),
    "StudentT": (N.StudentT(LEVEL, OWN), lambda mu, s, dof: stats.t.logpdf(Y, dof, mu, s)),
    "StudentT by reading": (N.StudentT(SIGMAS), lambda mu: stats.t.logpdf(Y, 4, mu, SIGMAS)),
    "Laplace": (N.Laplace(LEVEL), lambda mu, s: stats.laplace.logpdf(Y, mu, s)),
    "Poisson": (N.Poisson(), lambda mu: stats.poisson.logpmf(Y, mu)),
    "NegativeBinomial": (N.NegativeBinomial(LEVEL), lambda mu, k: nbinom(mu, k).logpmf(Y)),
    "censored Gaussian": (
        N.Censored(N.Gaussian(LEVEL), 2),
        lambda mu, s: censored(stats.norm(mu, s)),
    ),
    "censored LogNormal": (
        N.Censored(N.LogNormal(LEVEL), 2),
        lambda mu, s: censored(stats.lognorm(s, scale=mu)),
    ),
    "censored StudentT": (
        N.Censored(N.StudentT(LEVEL, OWN), 2),
        lambda mu, s, dof: censored(stats.t(dof, mu, s)),
    ),
    "censored Laplace": (
        N.Censored(N.Laplace(LEVEL), 2),
        lambda mu, s: censored(stats.laplace(mu, s)),
    ),
    "censored counts": (
        N.Censored(N.NegativeBinomial(LEVEL), 2),
        lambda mu, k: censored(nbinom(mu, k)),
    ),
    "AR1": (
        N.AR1(LEVEL, OWN),
        lambda mu, s, rho: in_time(mu, s, rho ** lags(TURN)),
    ),
    "AR1 by reading": (
        N.AR1(SIGMAS, -0.6),
        lambda mu: in_time(mu, SIGMAS, (-0.6) ** lags(TURN)),
    ),
    "Exponential": (
        N.Exponential(0.5, LEVEL),
        lambda mu, tau: in_time(mu, 0.5, np.exp(-lags(TIMES) / tau)),
    ),
    "covariance": (
        N.Correlated(0.5 ** lags(TURN) * np.equal.outer(SENSOR, SENSOR), LEVEL),
        lambda mu, s: in_time(mu, s, 0.5 ** lags(TURN)),
    ),
    "correlated": (
        Correlated(),
        lambda mu: stats.multivariate_normal.logpdf(
            Y[KEPT], mu[KEPT], Correlated.covariance[np.ix_(KEPT, KEPT)]
        ),
    ),
}


def identity_model(start):
    vectors = fi.Space(COMM, {"mu": Block(len(start))})
    return fi.MapModel(Linear(vectors, vectors, np.array, np.array), {"mu": fi.Scalar(start)})


def at_times(times):
    where = fi.Output()
    where.times = times
    return where


@pytest.mark.parametrize(("noise", "reference"), NOISE.values(), ids=NOISE)
def test_noise(noise, reference):
    mu = np.linspace(2.0, 3.5, 6)
    data = fi.Measurements(at_times(TIMES), Y, noise=noise, sensor=SENSOR)
    problem = fi.Problem(identity_model(mu), data)
    x, points = problem.initial, problem.initial + 0.1 * problem.space.normal(0, 3)
    expected = np.array([-np.nansum(reference(*problem.unpack(p).values())) for p in points])
    costs = problem.likelihood.values(points)[:, 0]
    assert close(np.diff(costs), np.diff(expected))
    assert close(costs, np.array([problem.at(p).value for p in points]))
    assert fi.check_derivatives(problem, show=False).passed
    assert problem.noise_unknowns == list(noise.parameters)
    assert problem.degrees_of_freedom == 5 - 6

    point, known, units = problem.at(x), problem.noise_at(x)["data"], np.eye(len(x))
    assert close(problem.predictions(point)["data"], mu)
    W = known.whitening(mu).push(np.eye(6)).T
    assert close(known.whitening(mu).pull(np.eye(6)), W)
    assert close(known.precisions(mu), np.square(W).sum(axis=0))
    assert (known.count, known.missing, known.residuals(mu)[2]) == (5, 1, 0)
    assert np.linalg.eigvalsh(point.gauss_newton(units)).min() > -1e-12

    if noise.normalized:
        expected = np.nansum(reference(*problem.unpack(x).values()))
        assert known.log_likelihood(mu) == pytest.approx(expected, rel=1e-10)
    if noise.gaussian:  # Its own samples are white once they are whitened.
        assert close(W.T @ W, point.gauss_newton(units)[:6, :6])
        assert close(W.T @ known.residuals(mu), point.gradient[:6])
        white = (known.draw(mu, known.space.normal(1, 3000)) - mu) @ W.T
        assert np.abs(white.mean(axis=0)).max() < 0.1
        assert np.abs(np.cov(white.T) - np.diag(KEPT)).max() < 0.1

    held = problem.fix(**dict.fromkeys(noise.parameters, 0.7))
    assert held.at().value == pytest.approx(point.value) and not held.noise_unknowns
    assert same(json.loads(json.dumps(known.identity())), known.identity())


BUILT_IN = {k: n for k, (n, _) in NOISE.items() if n.normalized and "reading" not in k}


@pytest.mark.parametrize("name", [k for k in BUILT_IN if k not in ("known", "covariance")])
def test_noise_on_its_own_samples(name):
    """Quantile residuals are standard normal, and the information is the variance of the score."""
    count, noise = 20_000, BUILT_IN[name]
    one, many = fi.Space(COMM, {"mu": Block(1)}), fi.Space(COMM, {"y": Block(count)})
    repeat = Linear(one, many, lambda x: x * np.ones(count), lambda w: w.sum(-1, keepdims=True))
    model, where = fi.MapModel(repeat, {"mu": fi.Scalar(2.5)}), at_times(np.arange(count) / 3)
    problem = fi.Problem(model, fi.simulate(model, where, noise=noise, seed=1))
    point, mu, units = problem.at(), np.full(count, 2.5), np.eye(problem.space.size)
    known = problem.noise_at(point.x)["data"]
    assert stats.kstest(known.quantile_residuals(mu), "norm").pvalue > 0.001
    assert known.chi2(mu) == pytest.approx(count, rel=0.05)
    fisher = point.gauss_newton(units)
    if noise.independent:
        scores, one = known.expand(mu, **known.known).gradient[0], mu[:1]
        information = count * np.squeeze(known.information(one, **known.known)[0][0])
        assert information == pytest.approx(scores @ scores, rel=0.05)
    if "censored" in name:  # Gauss-Newton takes a cheaper matrix, which is only near it.
        assert 2 / 3 < fisher[0, 0] / information < 3 / 2
    elif noise.smooth:
        sizes = np.sqrt(np.outer(fisher.diagonal(), fisher.diagonal()))
        assert np.abs((point.hessian(units) - fisher) / sizes).max() < 0.05


def test_an_argument_without_derivatives_cannot_be_estimated():
    data = fi.Measurements(fi.Output(), Y, noise=own.Student(1.0, dof=fi.Scalar(4.0)))
    with pytest.raises(ValueError, match="no derivatives in dof"):
        fi.Problem(identity_model(np.ones(6)), data).at()


def test_noise_of_readings_that_the_ranks_share():
    V = space(1, 8)
    form = lambda u, v, p: (u - p.a) * v * ufl.dx
    model = fi.Steady(form, V, {"a": fi.Scalar(1.0)})
    data = fi.simulate(model, fi.WholeField(), noise=own.Student(LEVEL), seed=0)
    problem, values = fi.Problem(model, data), np.concatenate(COMM.allgather(data.values))
    fit = fi.minimize(problem)
    assert fi.check_derivatives(problem, show=False).passed
    assert [fit["a"], fit["scale"]] == pytest.approx(stats.t.fit(values, fdf=4)[1:], rel=1e-3)


V = space(1, 6, ("P", 2))
PAIR, LOGS = fi.Scalar([0.8, 1.5]), fi.Scalar([0.8, 1.5], log=True)
PRIORS = {  # the unknown, its prior, and whether that can be sampled
    "flat": (fi.Scalar([0.8, 1.5], log=True, bounds=(0.5, 3)), lambda: None, True),
    "Normal": (PAIR, lambda: fi.Normal([1, 2], 0.5), True),
    "covariance": (PAIR, lambda: fi.MultivariateNormal([1, 1.5], np.diag([0.25, 0.5])), True),
    "SmoothInTime": (LOGS, lambda: fi.SmoothInTime([0, 1], 0.5, 2.0), False),
    "truncated": (fi.Scalar([0.8, 1.5], log=True, bounds=(0.7, 9)), lambda: fi.Normal(0, 1), True),
    "Distribution": (LOGS, lambda: fi.Distribution(stats.gamma([4, 5], scale=0.5)), True),
    "rare family": (PAIR, lambda: fi.Distribution(stats.vonmises(2, loc=1)), False),
    "own": (LOGS, lambda: own.Gamma(3, 2.0), False),
    "scaled own": (PAIR, lambda: 2 * own.Gamma(3, 2.0), False),
    "L2": (None, lambda: fi.L2(V, 2.0, mean=1.0), True),
    "H1": (None, lambda: fi.H1(V, 2.0), True),
    "H2": (None, lambda: fi.H2(V, 2.0), False),
    "scaled Matern": (None, lambda: 4 * fi.Matern(V, 0.5, 0.4), True),
    "TotalVariation": (None, lambda: fi.TotalVariation(V, 2.0, smoothing=0.5), False),
}


@pytest.mark.parametrize(("unknown", "make", "sampled"), PRIORS.values(), ids=PRIORS)
def test_prior(unknown, make, sampled):
    unknown, prior = unknown or fi.Field(V, lambda x: np.sin(3 * x[0])), make()
    vectors = fi.Space(COMM, {"m": unknown.block})
    model = fi.MapModel(Linear(vectors, vectors, np.array, np.array), {"m": unknown})
    data = fi.Measurements(fi.Output(), unknown.initial, 1.0)
    problem = fi.Problem(model, data, prior=prior and {"m": prior})
    x, law = problem.initial, problem.distribution("m")
    points = x + 0.03 * vectors.normal(0, 3)
    if prior is not None:
        costs = [problem.penalty.at(point).value[0] for point in points]
        assert close(prior.costs(points, vectors), np.array(costs))
        assert fi.check_derivatives(problem.penalty, x, show=False).passed
        assert same(json.loads(json.dumps(prior.identity(x, vectors))), make().identity(x, vectors))
        assert not same(prior.identity(x, vectors), (2 * prior).identity(x, vectors))
    assert (np.diag(vectors.pair(points, problem.preconditioner(x, {})(points))) > 0).all()
    if not sampled:
        return
    samples = law.sample(np.random.default_rng(0), 3000)
    assert not vectors.any((samples < law.lower) | (samples > law.upper))
    if vectors.replicated:  # the moments of the first entry, by quadrature of the density
        grid = np.linspace(max(law.lower[0], -4), min(law.upper[0], 5), 4001)
        density = np.exp(-law.costs(np.column_stack([grid, np.full(len(grid), x[1])])))
        mean = np.average(grid, weights=density)
        variance, samples = np.average((grid - mean) ** 2, weights=density), samples[:, 0]
    else:  # a Gaussian's cost is half a χ² variable
        assert law.costs(samples).mean() == pytest.approx(vectors.dimension / 2, rel=0.03)
        mean, variance = law.gaussian.mean, law.gaussian.variance()
    assert (np.abs(samples.mean(axis=0) - mean) < 0.08 * np.sqrt(variance)).all()
    assert samples.var(axis=0) == pytest.approx(variance, rel=0.12)


def steady():
    W, cells = space(1, 8), space(1, 8, ("DG", 0))
    form = lambda u, v, p: (p.k * u.dx(0) * v.dx(0) + (u - p.f) * v) * ufl.dx
    unknowns = {"k": fi.Field(cells, 1.0, log=True), "f": fi.Scalar(1.0)}
    return fi.Steady(form, W, unknowns, bcs=[fi.dirichlet(W, 0.0)])


def parameterized():
    model = steady()
    regions = fi.PiecewiseConstant(model.parameters["k"].space, lambda x: 1 * (x[0] > 0.5), 1.0)
    return fi.parameterize(model, k=regions)


def expanded():
    return fi.parameterize(
        fi.Direct(fi.Field(V, 1.0, log=True)), u=fi.KarhunenLoeve(fi.Matern(V, 0.5, 0.4), 3)
    )


SENSORS = fi.Points([0.3, 0.6])
MODELS = {
    "own": (lambda: own.model, own.where),
    "MapModel": (lambda: identity_model([1.0, 2.0]), fi.Output(entries=[1])),
    "Steady": (steady, SENSORS),
    "Parameterized": (parameterized, SENSORS),
    "Karhunen-Loeve": (expanded, SENSORS),
    "Direct": (lambda: fi.Direct(fi.Field(V, 1.0)), SENSORS),
}


@pytest.mark.parametrize(("make", "where"), MODELS.values(), ids=MODELS)
def test_model(make, where):
    model, observations = make(), {"y": where}
    values = {name: p.initial + 0.5 for name, p in model.parameters.items()}
    readings, x = model.observe(observations), model.domain.join(values)
    assert list(readings.codomain.blocks) == ["y"]
    assert fi.check_derivatives(readings, x, show=False).passed
    expected = readings.at(x).value
    assert close(model.predict(where, **values), expected)
    for name in values:
        held = model.fix(**{name: values[name]})
        rest = {n: value for n, value in values.items() if n != name}
        assert list(held.parameters) == list(rest) and name in model.parameters
        assert close(held.observe(observations).at(held.domain.join(rest)).value, expected)
        other = model.fix(**{name: 2 * values[name]})
        assert not same(held.identity(observations), other.identity(observations))
    assert same(json.loads(json.dumps(model.identity(observations))), make().identity(observations))
    problem = fi.Problem(model, fi.Measurements(where, expected, 0.1))
    assert problem.doubts_at(problem.initial) == () and problem.exact is problem
    with pytest.raises(ValueError, match="no parameter 'typo'"):
        model.fix(typo=1.0)


def test_a_model_must_subclass_model():
    with pytest.raises(TypeError, match="must subclass Model"):
        fi.Problem(identity_model([1.0]).map, fi.Measurements(fi.Output(), [1.0], 0.1))
