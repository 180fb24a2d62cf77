"""Three problems in SI units that no demo covers, from fit to weight, profile and posterior."""

import basix.ufl
import numpy as np
import pytest
import ufl
from dolfinx import fem, mesh
from support import COMM, on
from ufl import div, ds, dx, grad, inner, sym

import fem_inverse as fi

MODULI = np.array([3e10, 5e9, 1.5e10])
DAY = 86400.0


def relative_error(estimate, truth):
    exact = fem.Function(estimate.function_space)
    exact.interpolate(truth)
    owned = estimate.function_space.dofmap.index_map.size_local
    a, b = estimate.x.array[:owned], exact.x.array[:owned]
    return np.sqrt(COMM.allreduce(np.sum((a - b) ** 2)) / COMM.allreduce(np.sum(b**2)))


@pytest.fixture(scope="module")
def body():
    domain = mesh.create_rectangle(COMM, [(0, 0), (6, 3)], (6, 3))
    V, M = fem.functionspace(domain, ("P", 1, (2,))), fem.functionspace(domain, ("DG", 0))
    x = ufl.SpatialCoordinate(domain)
    load = ufl.conditional(x[1] > 2.999, 1e6 * x[0] / 6, 0)

    def balance(u, v, p):
        energy = inner(sym(grad(u)), sym(grad(v))) + 0.75 * div(u) * div(v)
        return p.E / 1.3 * energy * dx + load * v[1] * ds

    base = fi.dirichlet(V, (0.0, 0.0), on(1, 0.0))
    pde = fi.Steady(balance, V, {"E": fi.Field(M, 1e10, log=True)}, bcs=[base])
    gauges = fi.Points(fi.random_points(domain, 30, seed=0), component=[[0, 1]])
    truth = lambda x: MODULI[x[1].astype(int)]
    return M, pde, fi.simulate(pde, gauges, {"E": truth}, sigma=1e-6, seed=0), truth


def test_the_moduli_of_known_layers(body):
    M, pde, data, _ = body
    layers = fi.PiecewiseConstant(M, lambda x: np.floor(x[1]), 1e10, log=True)
    fit = fi.minimize(fi.Problem(fi.parameterize(pde, E=layers), data))
    profiles, gaussian = fi.profile(fit), fi.laplace(fit)
    assert fit.converged and profiles.converged and gaussian.converged
    assert (abs(fit["E"] - MODULI) < 3 * gaussian.std["E"]).all()
    for i, ends in enumerate(gaussian.interval("E").T):
        assert list(profiles[f"E[{i}]"].interval()) == pytest.approx(ends, abs=0.1 * np.ptp(ends))
    chains = fi.sample(fit, ess=50)
    assert chains.converged and chains.std["E"] == pytest.approx(gaussian.std["E"], rel=0.35)


def test_layers_are_found_without_being_known(body):
    M, pde, data, truth = body
    problem = fi.Problem(pde, data, prior={"E": fi.TotalVariation(M, 1.0)})
    choice = fi.choose_weight(problem, "discrepancy")
    assert choice.converged and relative_error(choice["E"], truth) < 0.2
    middle = fi.Points([[3.1, 1.4]], of=lambda u, p: p.E)
    profiles = fi.profile(choice.fit, {"E": middle})
    assert profiles.converged
    for end in profiles["E"].interval():  # a sharp reading holds the modulus there
        held = choice.fit.problem.replace(data=[data, fi.Measurements(middle, [end], 1e-4 * end)])
        assert 2 * (fi.minimize(held, choice.x).cost - choice.fit.cost) == pytest.approx(3.84, 0.02)


def test_the_default_weight_does_not_depend_on_the_unit_of_the_readings(body):
    M, pde, data, _ = body
    where, prior = data.observation, {"E": fi.H1(M, 1.0, mean=np.log(1e10))}
    micrometres = fi.Points(where.x, component=where.component, of=lambda u, p: 1e6 * u)
    first, second = (
        fi.choose_weight(fi.Problem(pde, readings, prior=prior))
        for readings in (data, fi.Measurements(micrometres, 1e6 * data.values, 1.0))
    )
    assert first.converged and first.factor == pytest.approx(second.factor, rel=1e-3)
    assert "60 readings" in repr(data) and "σ = 1e-06" in repr(data)


def test_a_mean_that_is_not_the_logarithm_is_caught(body):
    M, pde, data, _ = body
    with pytest.warns(UserWarning, match="mean=np.log"):
        fi.Problem(pde, data, prior={"E": fi.H1(M, 1.0)})
    with pytest.raises(ValueError, match=r"mean=np\.log"):
        fi.Problem(pde, data, prior={"E": fi.H1(M, 1.0, mean=1e10)})
    layers = fi.parameterize(pde, E=fi.PiecewiseConstant(M, lambda x: x[1] // 1, 1e10, log=True))
    with pytest.raises(ValueError, match=r"mean=np\.log"):
        fi.Problem(layers, data, prior={"E": fi.Normal(1e10, 5e9)})


def test_sensors_say_which_components_they_read(body):
    _, pde, data, _ = body
    x = data.observation.x[:6:2]
    apart = [pde.predict(fi.Points(x, component=i)) for i in (0, 1)]
    together = pde.predict(fi.Points(x, component=[[0, 1]]))
    assert together == pytest.approx(np.column_stack(apart).ravel(), rel=1e-10)
    with pytest.raises(ValueError, match="Choose one with Points"):
        pde.predict(fi.Points(x))
    with pytest.raises(ValueError, match="for 3 sensors"):
        fi.Points(x, component=[0, 1])


def test_an_initial_plume_from_wells():
    domain = mesh.create_rectangle(COMM, [(0, 0), (200, 100)], (12, 6))
    V = fem.functionspace(domain, ("P", 1))

    def transport(u, u_t, v, p, t):
        return ((u_t + 1e-5 * u.dx(0)) * v + 1e-4 * inner(grad(u), grad(v))) * dx

    times = DAY * np.linspace(0, 100, 6)
    unknown, clean = {"c": fi.Field(V, bounds=(0, None))}, fi.dirichlet(V, 0.0, on(0, 0.0))
    pde = fi.Transient(
        transport,
        V,
        unknown,
        times=times,
        initial=lambda u, p: p.c,
        bcs=[clean],
        scheme="backward_euler",
    )
    truth = lambda x: 0.05 * np.exp(-((x[0] - 70) ** 2 + (x[1] - 55) ** 2) / 800)
    wells = fi.Points([[a, b] for a in (50, 80, 110, 140) for b in (25, 50, 75)], times[1:])
    data = fi.simulate(pde, wells, {"c": truth}, sigma=2e-4, seed=0)
    choice = fi.choose_weight(fi.Problem(pde, data, prior={"c": fi.H1(V, 1.0)}))
    assert choice.converged and relative_error(choice["c"], truth) < 0.25
    assert choice["c"].x.array.min() >= 0
    seen = ufl.conditional(ufl.SpatialCoordinate(domain)[0] < 133.4, 1, 0)  # upstream of the wells
    mass = fi.Functional(lambda u, p: seen * p.c * dx)
    low, high = fi.profile(choice.fit, {"mass": mass})["mass"].interval()
    assert low < pde.predict(mass, c=truth)[0] < high < 1.5 * low
    with pytest.warns(fi.ConvergenceWarning, match="on a bound"):
        assert not fi.laplace(choice.fit).converged
    chains = fi.sample(choice.fit, ess=12, chains=2, warmup=32)
    assert chains.converged and chains.mean["c"].x.array.min() > 0
    centre = fi.Points([[70, 55]], of=lambda u, p: p.c)
    peak = chains.predict(centre)
    assert abs(peak.mean - pde.predict(centre, c=truth)) < 4 * peak.std < 0.04


def test_a_stokes_inflow_from_velocities():
    domain = mesh.create_rectangle(COMM, [(0, 0), (0.02, 0.01)], (6, 8))
    cell = domain.basix_cell()
    parts = [basix.ufl.element("P", cell, 2, shape=(2,)), basix.ufl.element("P", cell, 1)]
    W, M = (fem.functionspace(domain, e) for e in (basix.ufl.mixed_element(parts), parts[1]))

    def stokes(w, z, p):
        (u, q), (v, r) = ufl.split(w), ufl.split(z)
        return (1e-3 * inner(grad(u), grad(v)) - q * div(v) - r * div(u)) * dx

    inlet = fi.dirichlet(W.sub(0), lambda p: ufl.as_vector([p.g, 0]), on(0, 0.0))
    walls = fi.dirichlet(W.sub(0), (0.0, 0.0), on(1, 0.0, 0.01))
    pde = fi.Steady(stokes, W, {"g": fi.Field(M)}, bcs=[inlet, walls])
    truth = lambda x: 0.0675 * (x[1] / 0.01) ** 2 * (1 - x[1] / 0.01)
    x = [[a, b] for a in (0.001, 0.003, 0.008) for b in np.linspace(0.001, 0.009, 7)]
    data = fi.simulate(pde, fi.Points(x, component=[[0, 1]]), {"g": truth}, sigma=1e-4, seed=0)
    choice = fi.choose_weight(fi.Problem(pde, data, prior={"g": fi.Matern(M, 1.0, 0.01)}))
    assert choice.converged
    inflow = fi.Points([[0, y] for y in (0.0025, 0.005, 0.0075)], component=0)
    posterior = fi.laplace(choice.fit)
    found = posterior.predict(inflow)
    assert (abs(found.mean - truth(inflow.x.T)) < 3 * found.std).all() and found.std.max() < 5e-4
    # The model is linear, so the profile and the Gaussian must agree.
    ends = fi.profile(choice.fit, {"g": inflow})["g[1]"].interval()
    expected = found.mean[1] + 1.96 * found.std[1] * np.array([-1, 1])
    assert list(ends) == pytest.approx(expected, abs=0.02 * found.std[1])
