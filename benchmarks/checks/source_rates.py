"""The source problem against its series solution: rates in n, h and τ. Under a minute."""

import numpy as np
from dolfinx import fem, mesh
from mpi4py import MPI

import fem_inverse as fi

K = np.pi * np.arange(1, 151)
SIDE = 2 * (np.cos(0.2 * K) - np.cos(0.74 * K)) / K  # the sine series of 1 on [0.2, 0.74]


def series(points, T):
    rates = K[:, None] ** 2 + K**2
    modes = np.outer(SIDE, SIDE) * -np.expm1(-rates * T) / rates
    waves = (np.sin(part.T[:, :, None] * K) for part in np.array_split(points, 100))
    return np.concatenate([(x @ modes * y).sum(axis=1) for x, y in waves])


def square(cells):
    """Nodal means of the source, on a mesh whose lines its edges follow."""
    return lambda x: np.clip((0.27 - np.abs(x[:2] - 0.47)) * cells + 0.5, 0, 1).prod(axis=0)


def model(cells, times, element=("P", 1)):
    V = fem.functionspace(mesh.create_unit_square(MPI.COMM_SELF, cells, cells), ("P", 1))
    return fi.models.parabolic_source(
        V, fi.Field(fem.functionspace(V.mesh, element)), times, scheme="backward_euler"
    )


points = np.random.default_rng(0).random((10**6, 2))
exact, heating = series(points, 1.0), model(100, np.linspace(0, 1, 11))
prior = {"f": fi.L2(heating.parameters["f"].space, 1.0)}
sweep = fi.error_sweep(
    lambda n: fi.Problem(heating, fi.Measurements(points[:n], exact[:n], 0.01), prior=prior),
    {"f": square(100)},
    {"n": [10**3, 10**4, 10**5, 10**6]},
    samples=24,
    exact_data=True,
    weight="a_priori",
    norm=0.54,
    theory={"empirical": -1 / 3, "H-1": -1 / 6},
)
print(sweep)
assert abs(sweep.rates["rate"]["empirical"] + 0.35) < 0.05
assert abs(sweep.rates["rate"]["H-1"] + 0.20) < 0.05

sensors, indicator = fi.Points(points[:5000]), lambda x: 1.0 * (square(1e9)(x) > 0.5)


def forward_error(cells, steps, T):
    readings = model(cells, np.linspace(0, T, steps + 1), ("DG", 0)).predict(sensors, f=indicator)
    return readings - series(sensors.x, T)


# At T = 1 the state is all but steady, which leaves h alone; at T = 0.05, τ dominates.
cells, steps = np.array([50, 100, 200]), np.array([4, 8, 16, 32])
in_h = fi.fit_rate(1 / cells, [forward_error(n, 20, 1.0) for n in cells])
in_tau = fi.fit_rate(0.05 / steps, [forward_error(200, n, 0.05) for n in steps])
print(f"forward error in h: {in_h}\nforward error in τ: {in_tau}")
assert in_h.rate > 1.95 and in_tau.rate > 0.95  # τ |ln τ| has the rate 0.81 over these steps
