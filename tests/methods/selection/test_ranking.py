"""Criteria and evidence against closed forms and quadrature."""

import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from scipy import integrate, stats
from support import COMM
from toys import Regression

import fem_inverse as fi

TERMS = {"a": lambda x, t: 1.0, "b": lambda x, t: x, "c": lambda x, t: x**2}
MODEL, WHERE = Regression(TERMS), fi.Points(np.linspace(0, 1, 30))
A = MODEL.matrix(WHERE)
VALUES = A @ [1.0, 2.0, 0.8] + 0.1 * np.random.default_rng(0).standard_normal(30)
DATA = fi.Measurements(WHERE, VALUES, 0.1)


def fit(model, data=DATA, **prior):
    return fi.minimize(fi.Problem(model, data, prior=prior))


def squares(columns):
    return np.linalg.lstsq(A[:, :columns], VALUES)[1][0]


@pytest.mark.parametrize("std", [0.05, 1.0, 1e5])
def test_linear_gaussian_evidence_and_criteria_at_the_greatest_likelihood(std):
    prior = dict.fromkeys(TERMS, fi.Normal(0.5, std))
    line = fit(MODEL.fix(c=0.0), a=prior["a"], b=1.0 * prior["b"])
    ranking = fi.compare_models({"line": line, "parabola": fit(MODEL, **prior)})
    for name, k in {"line": 2, "parabola": 3}.items():
        # The readings are normal, with a covariance whose eigenvalues the SVD gives in full.
        U, s, _ = np.linalg.svd(A[:, :k])
        deviations = np.hypot(0.1, std * np.pad(s, (0, 30 - k)))
        evidence = stats.norm(0, deviations).logpdf(U.T @ (VALUES - 0.5 * A[:, :k].sum(1))).sum()
        deviance = squares(k) / 0.01 + 30 * np.log(2 * np.pi * 0.01)
        expected = [k, -deviance / 2, deviance + 2 * k, deviance + k * np.log(30), evidence]
        assert ranking.table.loc[name].to_numpy()[:5] == pytest.approx(expected, abs=1e-5)
    odds = np.exp(np.diff(ranking.table["log evidence"]))[0]
    assert ranking.table.probability.iloc[0] == pytest.approx(1 / (1 + odds))
    (ratio,) = ranking.ratios
    assert ratio.statistic == pytest.approx((squares(2) - squares(3)) / 0.01)
    assert ratio.p_value == pytest.approx(stats.chi2(1).sf(ratio.statistic))


def test_the_evidence_and_the_effective_unknowns_of_a_field():
    V = fem.functionspace(mesh.create_unit_interval(COMM, 10), ("P", 1))
    model = fi.Steady(lambda u, v, p: (u - p.k) * v * ufl.dx, V, {"k": fi.Field(V, 0.0)})
    fits = {"field": fit(model, k=fi.L2(V, 0.3)), "parabola": fit(MODEL)}
    row = fi.compare_models(fits).table.loc["field"]
    hats = np.maximum(1 - 10 * abs(WHERE.x - np.linspace(0, 1, 11)), 0)
    mass = (np.diag([2, *[4] * 9, 2]) + np.eye(11, k=1) + np.eye(11, k=-1)) / 60
    signal = hats @ np.linalg.solve(0.3 * mass, hats.T)
    total = signal + 0.01 * np.eye(30)
    assert row["log evidence"] == pytest.approx(stats.multivariate_normal(cov=total).logpdf(VALUES))
    assert row["unknowns"] == pytest.approx(np.trace(np.linalg.solve(total, signal)))


@pytest.mark.parametrize(
    ("declared", "prior", "density"),
    [
        (fi.Scalar(1.0, bounds=(0, 1.03)), None, stats.uniform(0, 1.03)),
        (fi.Scalar(1.0, log=True, bounds=(0.1, 7)), None, stats.uniform(0.1, 6.9)),
        (fi.Scalar(1.0, log=True), fi.Distribution(stats.gamma(3)), stats.gamma(3)),
        (fi.Scalar(1.0, log=True), fi.Normal(0, 2), stats.lognorm(2)),
        (fi.Scalar(1.0, bounds=(0, None)), fi.Normal(0, 2), stats.halfnorm(0, 2)),
    ],
)
def test_other_priors_against_quadrature(declared, prior, density):
    model = Regression(TERMS, a=declared).fix(b=2.0, c=0.8)
    fits = {"level": fit(model, **({"a": prior} if prior else {})), "parabola": fit(MODEL)}
    joint = lambda a: stats.norm(A @ [a, 2.0, 0.8], 0.1).pdf(VALUES).prod() * density.pdf(a)
    expected = np.log(
        integrate.fixed_quad(np.vectorize(joint), 0.85, min(1.15, density.support()[1]), n=30)[0]
    )
    found = fi.compare_models(fits).table["log evidence"]["level"]
    assert found == pytest.approx(expected, abs=2e-3)


def test_without_a_proper_prior_there_is_no_evidence():
    data = fi.Measurements(WHERE, VALUES, fi.Scalar(0.1, log=True))
    fits = {
        "line": fit(Regression({n: TERMS[n] for n in "ab"}), data),
        "parabola": fit(MODEL, data),
    }
    assert not fi.compare_models(fits).ratios
    ranking = fi.compare_models(fits, nested=[("line", "parabola")])
    assert ranking.converged and ranking.table["log evidence"].isna().all()
    assert "line has no evidence: there is no proper prior for a, b, sigma" in str(ranking)
    assert ranking.ratios[0].statistic == pytest.approx(30 * np.log(squares(2) / squares(3)))
    assert ranking.best() == "parabola" and list(ranking.table.unknowns) == [4, 3]
    with pytest.raises(ValueError, match="no proper prior"):
        ranking.best("log evidence")
    with pytest.raises(ValueError, match="no fewer unknowns"):
        fi.compare_models(fits, nested=[("parabola", "line")])


def test_a_known_sigma_is_nested_in_an_estimated_one():
    free = fit(MODEL, fi.Measurements(WHERE, VALUES, fi.Scalar(0.1, log=True)))
    (ratio,) = fi.compare_models({"free": free, "known": fit(MODEL)}).ratios
    chi2 = squares(3) / 0.01
    assert ratio[:4] == ("known", "free", pytest.approx(chi2 - 30 - 30 * np.log(chi2 / 30)), 1)


def test_a_larger_model_that_fits_worse_is_doubted():
    wrong = Regression({"a": TERMS["c"], "b": lambda x, t: x**3, "c": lambda x, t: x**4})
    fits = {"line": fit(MODEL.fix(c=0.0)), "wrong": fit(wrong)}
    assert not fi.compare_models(fits).ratios
    with pytest.warns(fi.ConvergenceWarning, match="fits worse"):
        fi.compare_models(fits, nested=[("line", "wrong")])


def test_other_readings_are_refused_and_another_grouping_is_not():
    for values in (2 * VALUES, np.where(np.arange(30) == 3, np.nan, VALUES)):
        with pytest.raises(ValueError, match="different readings"):
            fi.compare_models({"a": fit(MODEL), "b": fit(MODEL, DATA.with_values(values))})
    halves = [DATA.subset(WHERE.x[:, 0] > 0.5), DATA.subset(WHERE.x[:, 0] <= 0.5)]
    table = fi.compare_models({"a": fit(MODEL), "b": fit(MODEL, halves)}).table
    assert table.AIC["a"] == pytest.approx(table.AIC["b"])


def test_fits_must_censor_the_same_readings_however_those_are_entered():
    def censored(limit, entry):
        values, noise = np.where(limit >= VALUES, entry, VALUES), fi.noise.Gaussian(0.1)
        return fit(MODEL, fi.Measurements(WHERE, values, noise=fi.noise.Censored(noise, limit)))

    for other in (fit(MODEL), censored(1.6, VALUES)):
        with pytest.raises(ValueError, match="censor the same readings"):
            fi.compare_models({"one": censored(1.5, VALUES), "other": other})
    ranking = fi.compare_models({"zero": censored(1.5, 0.0), "limit": censored(1.5, 1.5)})
    assert ranking.excess("AIC").max() < 1e-8
