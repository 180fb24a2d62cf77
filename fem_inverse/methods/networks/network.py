"""Multilayer perceptrons, as plain arrays."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit

from fem_inverse.runtime.arguments import check_choice
from fem_inverse.runtime.records import stored
from fem_inverse.spaces import Array, Seed

# Each gives the value, and its first and second derivatives from the argument z and the value a.
ACTIVATIONS: dict[str, tuple[Callable, Callable, Callable]] = {
    "tanh": (np.tanh, lambda z, a: 1 - a * a, lambda z, a: -2 * a * (1 - a * a)),
    "logistic": (expit, lambda z, a: a * (1 - a), lambda z, a: a * (1 - a) * (1 - 2 * a)),
    "arctan": (np.arctan, lambda z, a: 1 / (1 + z * z), lambda z, a: -2 * z / (1 + z * z) ** 2),
    "softplus": (
        lambda z: np.logaddexp(0, z),
        lambda z, a: expit(z),
        lambda z, a: expit(z) * expit(-z),
    ),
    "relu": (lambda z: np.maximum(z, 0), lambda z, a: 1.0 * (z > 0), lambda z, a: 0 * z),
}


@stored("Network")
@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """A multilayer perceptron, whose last layer is linear. Nothing here is collective.

    Inputs have one row for each sample. A network with one input takes a flat array too, and one
    with one output gives one.

    Attributes:
        weights: One matrix for each layer, of shape (outputs, inputs), as in PyTorch.
        biases: One vector for each layer.
        activation: "tanh", "logistic", "arctan", "softplus" or "relu".
        error: After training, the root-mean-square error relative to the spread of the samples.
    """

    weights: Sequence[Any]
    biases: Sequence[Any]
    activation: str = "tanh"
    error: float | None = None

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        weights = [np.array(matrix, dtype=float) for matrix in self.weights]
        biases = [np.array(vector, dtype=float).ravel() for vector in self.biases]
        outputs = [len(vector) for vector in biases]
        inputs = [weights[0].shape[-1] if weights and weights[0].ndim else 0, *outputs]
        if not weights or [w.shape for w in weights] != list(zip(outputs, inputs, strict=False)):
            raise ValueError(
                f"Weights of shapes {[w.shape for w in weights]} and biases of lengths {outputs} "
                "make no network. Each matrix is (outputs, inputs); transpose it if need be."
            )
        if not all(np.isfinite(array).all() for array in weights + biases):
            raise ValueError("Some weights or biases are not finite. Train the network again.")
        object.__setattr__(self, "weights", weights)
        object.__setattr__(self, "biases", biases)

    @classmethod
    def from_sklearn(cls, regressor: Any) -> "Network":
        """The network of a fitted `MLPRegressor`."""
        if getattr(regressor, "out_activation_", None) != "identity":
            raise ValueError("Expected a fitted MLPRegressor with a linear output. Call fit first.")
        return cls([w.T for w in regressor.coefs_], regressor.intercepts_, regressor.activation)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any] | Iterable[Any], activation: str) -> "Network":
        """From weight, bias, weight, bias and so on, as in a PyTorch `state_dict` or an .npz."""
        ordered = list(arrays.values() if isinstance(arrays, Mapping) else arrays)
        return cls(ordered[::2], ordered[1::2], activation)

    @classmethod
    def random(cls, sizes: Sequence[int], activation: str = "tanh", *, seed: Seed = 0) -> "Network":
        """An untrained network with these widths, from input to output.

        Its weights are scaled for inputs whose magnitude is about 1.
        """
        if len(sizes) < 2 or min(sizes) < 1:
            raise ValueError(f"Give positive widths, from the inputs to the outputs, not {sizes}.")
        rng, shapes = np.random.default_rng(seed), list(zip(sizes[1:], sizes, strict=False))
        weights = [rng.standard_normal(shape) / np.sqrt(shape[1]) for shape in shapes]
        return cls(weights, [rng.uniform(-1, 1, rows) for rows, _ in shapes], activation)

    @property
    def sizes(self) -> list[int]:
        """The widths, from the inputs to the outputs."""
        return [self.weights[0].shape[1], *map(len, self.biases)]

    @property
    def parameters(self) -> Array:
        """All weights and biases in one array, layer by layer."""
        layers = zip(self.weights, self.biases, strict=True)
        return np.concatenate([array.ravel() for layer in layers for array in layer])

    def with_parameters(self, parameters: ArrayLike) -> "Network":
        """The same layers with other weights and biases, laid out as `parameters`."""
        flat = np.asarray(parameters, dtype=float)
        ends = np.cumsum([n for w in self.weights for n in (w.size, len(w))])
        if flat.shape != (ends[-1],):
            raise ValueError(f"The network has {ends[-1]} parameters, not shape {flat.shape}.")
        parts = np.split(flat, ends[:-1])
        weights = [part.reshape(w.shape) for part, w in zip(parts[::2], self.weights, strict=True)]
        return replace(self, weights=weights, biases=parts[1::2], error=None)

    def _rows(self, inputs: ArrayLike) -> Array:
        x, width = np.asarray(inputs, dtype=float), self.sizes[0]
        x = x[..., None] if width == 1 and x.ndim < 2 else x
        if x.shape[-1:] != (width,):
            raise ValueError(f"Give rows of {width} inputs, not an array of shape {x.shape}.")
        return x

    def _outputs(self, y: Array) -> Array:
        return y[..., 0] if self.sizes[-1] == 1 else y

    def layers(self, inputs: ArrayLike) -> list[tuple[Array, Array]]:
        """For the inputs and each hidden layer, the values before and after the activation."""
        found = [(self._rows(inputs),) * 2]
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            z = found[-1][1] @ weight.T + bias
            found.append((z, ACTIVATIONS[self.activation][0](z)))
        return found

    def __call__(self, inputs: ArrayLike) -> Array:
        return self._outputs(self.layers(inputs)[-1][1] @ self.weights[-1].T + self.biases[-1])

    def directional_derivative(self, inputs: ArrayLike, direction: ArrayLike) -> Array:
        """The limit of `(N(x + t d) - N(x)) / t` as t falls to 0, also on the kinks of ReLU."""
        change = self._rows(direction)
        for weight, (z, a) in zip(self.weights, self.layers(inputs)[1:], strict=False):
            change = change @ weight.T
            on_kink = (z == 0) & (change > 0) & (self.activation == "relu")
            change = (ACTIVATIONS[self.activation][1](z, a) + on_kink) * change
        return self._outputs(change @ self.weights[-1].T)

    def derivatives(self, inputs: ArrayLike, order: int = 2) -> list[Array]:
        """The value and its derivatives up to `order`, with an axis of inputs in front for each.

        For n rows of d inputs and m outputs the shapes are (n, m), (d, n, m) and (d, d, n, m).
        """
        _, slope, bend = ACTIVATIONS[self.activation]
        layers, width = self.layers(np.atleast_2d(self._rows(inputs))), self.sizes[0]
        first = np.eye(width)[:, None]
        second = np.zeros((width, width, 1, width))
        for weight, (z, a) in zip(self.weights, layers[1:] if order else [], strict=False):
            first = first @ weight.T
            if order > 1:
                second = slope(z, a) * (second @ weight.T) + bend(z, a) * first * first[:, None]
            first = slope(z, a) * first
        value, *rest = (
            jet @ self.weights[-1].T for jet in [layers[-1][1], first, second][: order + 1]
        )
        rest = [np.broadcast_to(jet, jet.shape[:-2] + value.shape) for jet in rest]
        return [value + self.biases[-1], *rest]

    def __repr__(self) -> str:
        trained = "" if self.error is None else f", relative training error {self.error:.2g}"
        return f"Network {'-'.join(map(str, self.sizes))} ({self.activation}{trained})"
