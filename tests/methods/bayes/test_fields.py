"""Priors, expansions, the Laplace approximation and chains for fields, against dense algebra."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import ufl
from scipy import linalg, special, stats
from support import COMM, check_contract, close, halves, noisy, on, space
from toys import CENTRE, COVARIANCE, Linear, gaussian, problem_of

import fem_inverse as fi
from fem_inverse.methods.bayes.centre import centre
from fem_inverse.methods.bayes.dense import GatheredVectors
from fem_inverse.methods.bayes.target import TargetDensity
from fem_inverse.models.membrane import PRIOR, SENSORS, SIGMA, membrane
from fem_inverse.problem.priors.gaussian import GaussianMeasure
from fem_inverse.spaces import Space

short = pytest.mark.filterwarnings("ignore::fem_inverse.ConvergenceWarning")
spaces = cache(space)


def plane(n, comm_name="world"):
    return spaces(2, n, ("P", 1), comm_name)


@cache
def conduction(n, comm_name="world", log=False):
    V = plane(n, comm_name)
    return fi.models.heat_conduction(
        V, fi.Field(V, float(log), log=log), bcs=[fi.dirichlet(V, 0.0, on(1, 0))], source=1.0
    )


def conductivity(n, comm_name="world", sigma=0.003, level=None):
    sensors = fi.Points(np.random.default_rng(0).random((20, 2)))
    truth = {"m": lambda x: 0.5 * np.sin(3 * x[0])}
    values = fi.simulate(conduction(8, comm_name), sensors, truth, sigma=sigma, seed=1).values
    prior = {"m": fi.Matern(plane(n, comm_name), 0.5, 0.6, mean=0.1)}
    data = fi.Measurements(sensors, values, level or sigma)
    return fi.Problem(conduction(n, comm_name), data, prior=prior, discrete_truth=True)


@cache
def fitted():
    return fi.minimize(conductivity(8))


def dense(operator, vectors):
    whole = GatheredVectors(vectors)
    return whole.gather(operator(whole.local(np.eye(vectors.dimension))))


def vectors_of(V):
    return Space(V.mesh.comm, {"m": fi.Field(V).block})


def value_at(V, entries, point):
    x = V.tabulate_dof_coordinates()[: len(entries), :2]
    return COMM.allreduce(entries[np.isclose(x, point).all(axis=1)].sum())


@pytest.mark.parametrize(
    "make",
    [
        lambda V: fi.Matern(V, 2.0, 0.4),
        lambda V: 3 * fi.Matern(V, 2.0, [0.6, 0.2], axes=0.5),
        lambda V: fi.L2(V, 2.0),
        lambda V: fi.H1(V, 2.0, length=3.0),
    ],
)
def test_samples_of_a_prior_have_the_inverse_of_its_precision_as_covariance(make):
    prior, vectors = make(plane(4)), vectors_of(plane(4))
    measure = GaussianMeasure(prior, vectors)
    root, covariance = (
        dense(measure.correlate, vectors),
        np.linalg.inv(dense(prior.precision, vectors)),
    )
    assert close(root.T @ root, covariance, 1e-8)
    assert close(GatheredVectors(vectors).gather(measure.variance()), covariance.diagonal(), 1e-8)


def test_a_seminorm_is_no_prior_to_sample():
    problem = conductivity(4).replace(prior={"m": fi.H1(plane(4), 1.0, length=np.inf)})
    with pytest.raises(ValueError, match="no covariance"):
        fi.sample_prior(problem, 1)
    with pytest.raises(ValueError, match="no prior"):
        fi.sample(problem.replace(prior={}))


def test_a_matern_field_has_its_deviation_up_to_the_boundary():
    V = plane(32)
    std = fi.Matern(V, 2.0, 0.4).pointwise_std().x.array[: fi.Field(V).block.size]
    assert value_at(V, std, (0.5, 0.5)) == pytest.approx(2.0, rel=0.02)
    assert np.allclose(std, 2.0, rtol=0.12)  # natural conditions would give 4 in a corner


def test_an_anisotropic_matern_field_has_each_length_along_its_axis():
    V, reach = plane(64), np.sqrt(2) * np.array([16, 8]) / 64
    prior, vectors = fi.Matern(V, 1.0, reach, axes=np.pi / 4), vectors_of(V)
    x = V.tabulate_dof_coordinates()[: vectors.size, :2]
    (column,) = GaussianMeasure(prior, vectors).covariance(np.isclose(x, 0.5).all(1)[None] * 1.0)
    halfway = np.sqrt(2) * special.k1(np.sqrt(2))
    assert value_at(V, column, (0.5, 0.5)) == pytest.approx(1.0, rel=0.03)
    for point in [(0.625, 0.625), (0.5625, 0.4375)]:
        assert value_at(V, column, point) == pytest.approx(halfway, rel=0.03)


def test_karhunen_loeve_modes_are_those_of_a_dense_solver():
    V, vectors = plane(8), vectors_of(plane(8))
    prior = fi.Matern(V, 0.5, 0.6, mean=0.1)
    expansion = fi.KarhunenLoeve(prior, 12)
    mass, precision = (dense(p.precision, vectors) for p in (fi.L2(V, 1.0), prior))
    exact = linalg.eigvalsh(mass, precision)[::-1]
    modes = GatheredVectors(vectors).gather(expansion.modes)
    assert np.allclose(expansion.eigenvalues, exact[:12], rtol=1e-8)
    assert close(modes @ mass @ modes.T, np.diag(exact[:12]), 1e-8)
    assert expansion.captured() == pytest.approx(exact[:12].sum() / exact.sum(), abs=0.01)
    coefficients = np.arange(12.0)
    assert close(expansion.coefficients(expansion.function(coefficients)), coefficients, 1e-8)


@pytest.mark.parametrize("log", [False, True])
def test_a_full_expansion_gives_the_fit_of_the_field(log):
    problem = conductivity(4).replace(model=conduction(4, log=log))
    expansion = fi.KarhunenLoeve(problem.prior["m"], 25)
    model = fi.parameterize(problem.model(), m=expansion)
    reduced = problem.replace(model=model, prior={"m": expansion.prior})
    check_contract(reduced)
    fit, exact = fi.minimize(reduced), fi.minimize(problem)
    assert fit.cost == pytest.approx(exact.cost, rel=1e-8)
    assert close(fit.solve().final.x.array, exact.solve().final.x.array, 1e-6)


def test_piecewise_constant_values_belong_to_their_tags():
    V, M = plane(4), space(2, 4, ("DG", 0))
    pde = fi.models.heat_conduction(V, fi.Field(M), bcs=[fi.dirichlet(V, 0.0)], source=1.0)
    model = fi.parameterize(pde, m=fi.PiecewiseConstant(M, halves(V.mesh), [0.2, -0.3]))
    sensors = fi.Points([[0.3, 0.5], [0.8, 0.4], [0.5, 0.5]])
    direct = pde.predict(sensors, m=lambda x: np.where(x[0] < 0.5, 0.2, -0.3))
    assert close(model.predict(sensors), direct)
    check_contract(fi.Problem(model, noisy(model, sensors)))
    with pytest.raises(ValueError, match="whole number"):
        fi.PiecewiseConstant(M, lambda x: x[0])
    with pytest.raises(ValueError, match="function space"):
        fi.parameterize(pde, m=fi.PiecewiseConstant(V, halves(V.mesh)))


def test_the_membrane_gives_the_benchmarks_test_vectors(reference_data):
    names = ["test_theta", "test_z", "test_log_densities", "measurements"]
    thetas, zs, densities, measured = (
        pd.read_csv(reference_data / "aristoff_bangerth" / f"{name}.csv") for name in names
    )
    data = fi.Measurements(SENSORS, measured.z, SIGMA)
    problem = fi.Problem(membrane(COMM), data, prior={"theta": PRIOR}, discrete_truth=True)
    for case in densities.itertuples():
        x = problem.pack(theta=thetas[f"theta_{case.case}"].to_numpy())
        assert np.abs(problem.forward.at(x).value - zs[f"z_{case.case}"]).max() < 1e-9
        assert -problem.likelihood.at(x).value[0] == pytest.approx(case.log_likelihood, abs=1e-6)
        # The published density is that of θ; ours is that of ln θ, and has another constant.
        ours = -problem.penalty.at(x).value[0] - x.sum() + 2 * 64
        assert ours == pytest.approx(case.log_prior, abs=1e-8)


@pytest.mark.parametrize("hessian", ["gauss_newton", "full"])
def test_laplace_agrees_with_a_dense_inverse(hessian):
    fit = fitted()
    problem, point = fit.problem, fit.problem.at(fit.x)
    whole, result = GatheredVectors(problem.space), fi.laplace(fit, hessian=hessian)
    matrix = dense(lambda rows: point.hessian(rows, hessian == "full"), problem.space)
    exact = linalg.eigvalsh(matrix, dense(problem.prior["m"].precision, problem.space))[::-1] - 1
    covariance = np.linalg.inv(matrix)
    assert result.converged and result.rank < 60
    assert np.allclose(result.eigenvalues[:8], exact[:8], rtol=1e-6)
    std = whole.gather(result.std["m"].x.array[: problem.space.size])
    assert np.allclose(std, np.sqrt(covariance.diagonal()), rtol=0.005)
    assert np.allclose(whole.gather(result.variance(2000)), covariance.diagonal(), rtol=0.12)
    whitened = whole.gather(result.sample(4000) - fit.x) @ np.linalg.cholesky(matrix)
    assert np.abs(whitened.T @ whitened / 4000 - np.eye(81)).max() < 0.1
    for observation, tolerance in [
        (fi.Points([[0.3, 0.9], [0.5, 0.1]]), 0.005),
        (fi.WholeField(), 0.07),
    ]:
        readings = problem.observe(observation).at(fit.x).tangent(whole.local(np.eye(81)))
        spread = np.sqrt(np.sum(readings * (covariance @ readings), axis=0))
        assert np.allclose(result.predict(observation).std, spread, rtol=tolerance)


def test_a_low_rank_says_how_far_it_may_be_off(folder):
    fit = fitted()
    rough, exact = fi.laplace(fit, rank=4), fi.laplace(fit)
    ratios = np.sqrt(rough.variance() / exact.variance())
    assert rough.rank == 4 and ((ratios > 1) & (ratios < 1 + rough.error)).all()
    with pytest.warns(fi.ConvergenceWarning, match="max_rank"):
        cut = fi.laplace(fit, max_rank=4)
    loaded = fi.load(fi.save(cut, folder / "laplace.h5"), fit.problem)
    assert str(loaded).startswith("NOT CONVERGED") and close(loaded.sample(2), cut.sample(2))
    figure = loaded.plot(folder / "laplace.png")
    assert COMM.rank or figure.get_suptitle() == "NOT CONVERGED"


def test_laplace_resumes_without_repeating_an_action(folder):
    fit = fitted()
    with fi.count() as whole:
        unbroken = fi.laplace(fit)
    fi.laplace(fit, rank=1, checkpoint=folder)
    with fi.count() as rest:
        resumed = fi.laplace(fit, checkpoint=folder)
    assert np.array_equal(resumed.eigenvalues, unbroken.eigenvalues)
    assert rest.solves <= whole.solves - 2 * 12


def test_laplace_and_its_predictions_inherit_the_doubts_of_the_fit():
    with pytest.warns(fi.ConvergenceWarning):
        fit = fi.minimize(fitted().problem, max_iterations=1)
        result = fi.laplace(fit)
    assert fit.doubts and result.predict(fi.Points([[0.5, 0.5]])).doubts == fit.doubts


@short
def test_laplace_takes_a_field_beside_a_scalar_without_a_gaussian_prior():
    problem = conductivity(8, level=fi.Scalar(0.003, log=True))
    prior = problem.prior | {"sigma": fi.Distribution(stats.gamma(20, scale=1.5e-4))}
    fit = fi.minimize(problem.replace(prior=prior))
    result, vectors = fi.laplace(fit), fit.problem.space
    exact = np.linalg.inv(dense(fit.problem.at(fit.x).gauss_newton, vectors)).diagonal()
    assert np.allclose(GatheredVectors(vectors).gather(result.variance()), exact, rtol=0.01)
    assert result.std["sigma"] == pytest.approx(fit["sigma"] * np.sqrt(exact[-1]), rel=1e-3)


def test_laplace_doubts_bounds_that_cut_the_gaussian_of_a_field():
    V = plane(4)
    source = lambda u, v, p: (ufl.inner(ufl.grad(u), ufl.grad(v)) - p.f * v) * ufl.dx
    data, prior = fi.Measurements([[0.3, 0.3]], [0.05], 0.05), {"f": fi.Matern(V, 1, 0.3, mean=1.0)}

    def doubts(lowest):
        field = fi.Field(V, 1.0, bounds=(lowest, None))
        pde = fi.Steady(source, V, {"f": field}, bcs=[fi.dirichlet(V, 0.0)])
        return [doubt.kind for doubt in fi.laplace(fi.Problem(pde, data, prior=prior)).doubts]

    assert doubts(-4.0) == []
    with pytest.warns(fi.ConvergenceWarning, match="of its samples break a bound"):
        assert doubts(-0.5) == ["bounds"]


def test_chains_of_a_field_start_where_the_noise_level_has_its_mass():
    # From 20 readings σ is known to about a quarter. The joint mode lies at zero.
    problem = conductivity(8, level=fi.Scalar(0.1, log=True))
    found = problem.unpack(centre(TargetDensity(problem), problem.initial).x)
    assert found["sigma"] == pytest.approx(0.003, rel=0.5)


def test_laplace_of_scalars_is_exact_for_a_linear_model_and_says_when_it_is_not_to_be_trusted():
    result = fi.laplace(gaussian())
    assert close(result.mean["a"], CENTRE, 1e-8) and close(result.covariance(np.eye(3)), COVARIANCE)
    vague = problem_of(Linear([[1.0]], {"a": fi.Scalar(1.0)}), [3.0], 1e-4, a=fi.Normal(0, 1e6))
    assert fi.laplace(vague).std["a"] == pytest.approx(1e-4, rel=1e-6)
    with pytest.raises(ValueError, match="leave a combination"):
        fi.laplace(problem_of(Linear([[1.0, 1.0]], {"a": fi.Scalar([1.0, 1.0])}), [1.0], 0.1))
    with pytest.warns(fi.ConvergenceWarning, match="on a bound"):
        fi.laplace(problem_of(Linear([[1.0]], {"a": fi.Scalar(1.0, bounds=(0, 2))}), [3.0], 0.1))


@short
@pytest.mark.parametrize(
    "method",
    [
        pytest.param("pcn", marks=pytest.mark.thorough),
        "laplace_pcn",
        "laplace_hamiltonian",
        pytest.param("hamiltonian", marks=pytest.mark.thorough),
    ],
)
def test_field_chains_match_a_linear_gaussian_posterior(method):
    V = plane(4)
    source = lambda u, v, p: (ufl.inner(ufl.grad(u), ufl.grad(v)) - p.f * v) * ufl.dx
    pde = fi.Steady(source, V, {"f": fi.Field(V)}, bcs=[fi.dirichlet(V, 0.0)])
    data = fi.Measurements([[0.3, 0.3], [0.7, 0.6]], [0.12, 0.05], 0.02)
    problem = fi.Problem(pde, data, prior={"f": fi.Matern(V, 1.0, 0.7, mean=1.0)})
    fit, steps = fi.minimize(problem), 1500 if method == "pcn" else 400
    posterior = fi.sample(fit, steps, method=method, chains=2, warmup=160)
    whole, error = GatheredVectors(problem.space), posterior.min_ess**-0.5
    std = np.sqrt(np.linalg.inv(dense(problem.at(fit.x).hessian, problem.space)).diagonal())
    mean, spread = (
        whole.gather(f["f"].x.array[: len(fit.x)]) for f in (posterior.mean, posterior.std)
    )
    assert error < 0.08 and np.abs((mean - whole.gather(fit.x)) / std).max() < 4.5 * error
    assert np.abs(spread / std - 1).max() < 0.2
    assert posterior.traces.shape[2] == 8 and len(posterior.samples) <= 100
    predicted, exact = (p.predict(data.observation) for p in (posterior, fi.laplace(fit)))
    assert (np.abs(predicted.mean - exact.mean) < 0.6 * exact.std).all()
    assert np.allclose(predicted.std, exact.std, rtol=0.35)


@short
@pytest.mark.parametrize("method", ["laplace_pcn", "hamiltonian"])
def test_one_seed_gives_the_same_fields_and_chains_on_any_ranks(method):
    found = []
    for comm_name in ("world", "self"):
        problem = conductivity(4, comm_name)
        gather = GatheredVectors(problem.space).gather
        posterior = fi.sample(problem, 8, method=method, chains=2, warmup=4)
        found.append([gather(fi.sample_prior(problem, 2, seed=3)), posterior.traces])
    assert all(close(shared, alone, 1e-5) for shared, alone in zip(*found, strict=True))
    assert not np.allclose(*posterior.traces)


@short
@pytest.mark.thorough
def test_the_acceptance_of_pcn_stays_level_under_refinement():
    options = {"method": "pcn", "step_size": 0.3, "chains": 1, "warmup": 0}
    rates = [fi.sample(conductivity(n, sigma=0.1), 600, **options).acceptance for n in (8, 32)]
    assert 0.2 < rates[0] < 0.8 and abs(rates[1] - rates[0]) < 0.08


def test_a_dense_sampler_refuses_a_large_field():
    V = space(2, 80)
    model = Linear(np.zeros((1, 1)), {"m": fi.Field(V)})
    with pytest.raises(MemoryError, match="laplace_hamiltonian"):
        fi.sample(problem_of(model, [0.0], 1.0, m=fi.L2(V, 1.0)), method="hamiltonian")
