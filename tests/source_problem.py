"""A small parabolic source problem in 1D, in the library and by dense algebra written out."""

from functools import cache

import numpy as np
from support import space

import fem_inverse as fi

CELLS, STEPS, SIGMA = 40, 5, 1e-3
NODES = np.linspace(0, 1, CELLS + 1)
SENSORS = np.random.default_rng(0).random(150)


def source(x):
    return 1.0 * (np.abs(x[0] - 0.45) < 0.26) + x[0]


@cache
def matrices():
    """Mass and stiffness matrices, and the matrix from the source to the final state."""
    ones = np.eye(CELLS + 1, k=1) + np.eye(CELLS + 1, k=-1)
    M, K = (2 * np.diag(ones.sum(0)) + ones) / (6 * CELLS), (np.diag(ones.sum(0)) - ones) * CELLS
    S, inner = np.zeros_like(M), slice(1, -1)
    for _ in range(STEPS):
        S[inner] = np.linalg.solve((STEPS * M + K)[inner, inner], (M + STEPS * M @ S)[inner])
    return M, K, S


def forward(sensors=SENSORS):
    return np.array([np.interp(sensors, NODES, u) for u in matrices()[2].T]).T


@cache
def model(comm_name="world", bounds=(None, None)):
    V = space(1, CELLS, comm_name=comm_name) if bounds == (None, None) else model(comm_name).V
    return fi.models.parabolic_source(
        V, fi.Field(V, bounds=bounds), np.linspace(0, 1, STEPS + 1), scheme="backward_euler"
    )


def values():
    return forward() @ source([NODES]) + SIGMA * np.random.default_rng(1).standard_normal(150)


def problem(sigma=SIGMA, sensors=SENSORS, **options):
    pde = model(**options)
    data = fi.Measurements(sensors, values() if sensors is SENSORS else 0 * sensors, sigma)
    return fi.Problem(pde, data, prior={"f": fi.L2(pde.V, 1.0)})


def nodal(f):
    """The values of a Function of the model's space at `NODES`."""
    V = f.function_space
    owned = V.dofmap.index_map.size_local
    found = np.zeros(CELLS + 1)
    found[np.rint(V.tabulate_dof_coordinates()[:owned, 0] * CELLS).astype(int)] = f.x.array[:owned]
    return V.mesh.comm.allreduce(found)
