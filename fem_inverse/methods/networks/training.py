"""Training a network from samples."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike

from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array

from .network import ACTIVATIONS, Network

RIDGE = 1e-14
"""Keeps the last layer from large weights that cancel, which would put noise into a PDE."""


def train_network(
    inputs: ArrayLike,
    outputs: ArrayLike,
    hidden: int | Sequence[int] = 10,
    activation: str = "tanh",
    *,
    seed: int = 0,
    max_iterations: int = 300,
    decay: float = 0.0,
    starts: int = 3,
) -> Network:
    """Fit a network to samples by least squares. Every rank that calls it gets the same one.

    SciPy's L-BFGS-B moves the hidden layers, and the last layer is solved for exactly at each step
    (variable projection: G. H. Golub and V. Pereyra, SIAM J. Numer. Anal. 10 (1973), 413-432). The
    samples are standardised, and the scales are folded into the weights afterwards.
    Judge the result by its `error`: training stops after `max_iterations` at the latest.

    Args:
        inputs, outputs: One row, or one number, for each sample.
        hidden: The widths of the hidden layers.
        decay: The weight of the squared parameters against the mean squared error, both
            standardised. Noisy samples want about 1e-6.
        starts: The best of so many random starts is kept, as one may end in a poor local minimum.
    """
    from scipy.optimize import minimize

    widths = np.ravel(hidden).tolist()
    (x, x_mean, x_std), (y, y_mean, y_std) = _standardized(inputs), _standardized(outputs)
    if len(x) != len(y):
        raise ValueError(f"There are {len(x)} inputs but {len(y)} outputs. Give one row for each.")
    if not (decay >= 0 and starts >= 1):
        raise ValueError(f"decay must be 0 or more and starts 1 or more, not {decay} and {starts}.")
    needed = 8 * (4 * len(x) * sum(widths) + 2 * max(widths, default=0) ** 2)
    check_memory(MPI.COMM_SELF, needed, "Training this network", "Take fewer samples or neurons.")
    sizes, seeds = [x.shape[1], *widths, y.shape[1]], np.random.SeedSequence(seed).spawn(starts)
    start, *others = (Network.random(sizes, activation, seed=stream) for stream in seeds)
    moved = len(start.parameters) - start.weights[-1].size - y.shape[1]

    def complete(theta: Array) -> tuple[Network, list, Array]:
        """The network with the best last layer, its layers' values, and its errors."""
        network = start.with_parameters(np.concatenate([theta, start.parameters[moved:]]))
        layers = network.layers(x)
        mean = layers[-1][1].mean(axis=0)
        features = layers[-1][1] - mean
        damped = np.vstack([features, np.sqrt(y.size * (RIDGE + decay)) * np.eye(len(mean))])
        q, r = np.linalg.qr(damped)
        last = np.linalg.solve(r, q[: len(y)].T @ y).T
        weights, biases = [*network.weights[:-1], last], [*network.biases[:-1], -last @ mean]
        return Network(weights, biases, activation), layers, features @ last.T - y

    def loss(theta: Array) -> tuple[float, Array]:
        network, layers, errors = complete(theta)
        value = np.mean(errors**2) + (RIDGE + decay) * np.sum(network.weights[-1] ** 2)
        # The tiny constant keeps the logarithm finite for an exact fit.
        value += decay * theta @ theta + np.finfo(float).eps ** 2
        back, parts = 2 * errors / y.size, [np.zeros(0)]
        for number in range(len(layers) - 1, 0, -1):
            back = (back @ network.weights[number]) * ACTIVATIONS[activation][1](*layers[number])
            parts = [(back.T @ layers[number - 1][1]).ravel(), back.sum(axis=0), *parts]
        # The logarithm keeps the optimiser's tests meaningful as the error falls by many orders.
        return np.log(value), (np.concatenate(parts) + 2 * decay * theta) / value

    theta = start.parameters[:moved]
    if moved:
        options = {"maxiter": max_iterations, "maxcor": 30}
        train = partial(minimize, loss, jac=True, method="L-BFGS-B", options=options)
        runs = [train(network.parameters[:moved]) for network in (start, *others)]
        theta = min(runs, key=lambda run: run.fun).x
    network, _, errors = complete(theta)
    weights, biases = list(network.weights), list(network.biases)
    weights[0], biases[0] = weights[0] / x_std, biases[0] - weights[0] @ (x_mean / x_std)
    weights[-1], biases[-1] = y_std[:, None] * weights[-1], y_std * biases[-1] + y_mean
    return Network(weights, biases, activation, float(np.sqrt(np.mean(errors**2))))


def _standardized(samples: ArrayLike) -> tuple[Array, Array, Array]:
    """The samples with mean 0 and variance 1, and their mean and standard deviation."""
    rows = np.array(samples, dtype=float)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or len(rows) < 2 or not np.isfinite(rows).all():
        raise ValueError("Give at least two samples, one in each row, and only finite values.")
    mean, std = rows.mean(axis=0), rows.std(axis=0)
    std = np.where(std > 1e-14 * np.abs(mean), std, 1.0)  # else it is rounding error
    return (rows - mean) / std, mean, std
