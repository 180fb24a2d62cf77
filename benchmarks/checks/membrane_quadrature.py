"""The posterior means of `membrane_posterior.py --small`, by NumPy alone and quadrature."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve


def discretize(cells):
    """Each quarter's stiffness matrix, the load and the sensors, on the interior nodes."""
    halves = []
    for half in np.arange(cells).reshape(2, -1):
        K, M = np.zeros((2, cells + 1, cells + 1))
        for i in half:
            K[i : i + 2, i : i + 2] += np.array([[1, -1], [-1, 1]]) * cells
            M[i : i + 2, i : i + 2] += np.array([[2, 1], [1, 2]]) / (6 * cells)
        halves.append((K[1:-1, 1:-1], M[1:-1, 1:-1]))
    quarters = [np.kron(Ky, Mx) + np.kron(My, Kx) for Ky, My in halves for Kx, Mx in halves]
    hats = np.maximum(0, 1 - np.abs(np.arange(1, 14)[:, None] / 14 * cells - np.arange(1, cells)))
    return np.array(quarters), np.full((cells - 1) ** 2, 10 / cells**2), np.kron(hats, hats)


quarters, load, sensors = discretize(32)
measured = sensors @ spsolve(sparse.csc_array(np.tensordot([0.1, 1, 1, 10], quarters, 1)), load)
quarters, load, sensors = discretize(8)
axes = [(-2.40, -2.31, 17), (-0.23, 0.13, 17), (-0.23, 0.13, 17), (1.95, 2.75, 17)]
logs = np.stack(np.meshgrid(*(np.linspace(*axis) for axis in axes), indexing="ij"), axis=-1)
potentials = np.sum((logs - 4) ** 2, axis=-1) / 8
for index in np.ndindex(logs.shape[:2]):
    states = np.linalg.solve(np.tensordot(np.exp(logs[index]), quarters, 1), load)
    potentials[index] += np.sum((states @ sensors.T - measured) ** 2, axis=-1) / (2 * 0.05**2)
weights = np.exp(potentials.min() - potentials)
edge = max(np.take(weights, [0, -1], axis).max() for axis in range(4))
mean, square = (np.tensordot(weights, np.exp(k * logs), 4) / weights.sum() for k in (1, 2))
print(f"means {mean}, deviations {np.sqrt(square - mean**2)}; density at the edge {edge:.0e}")
