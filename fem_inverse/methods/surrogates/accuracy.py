"""How far a surrogate is from its model."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fem_inverse.results.plot import Panel, plain
from fem_inverse.spaces import Array, Space

from .polynomials import Basis
from .ranges import Trials


class Errors(NamedTuple):
    """A surrogate's error in one block of readings, at points that it was not built from.

    Each is a Euclidean norm over the block.

    Attributes:
        relative: The root mean square at random points, over that of the readings' variation.
        worst: The largest at those points and at the edges of the region, over the same.
        noise: The root mean square of error / σ. It bounds the shift of a posterior mean, in
            standard deviations. An estimated σ has its starting value; zero without measurements.
    """

    relative: float
    worst: float
    noise: float


def _squares(space: Space, name: str, rows: Array) -> Array:
    """The squared norms of rows of one block. Collective."""
    block = Space(space.comm, {name: space.blocks[name]})
    return block.pair(np.square(rows), np.ones(block.size))


def errors(
    space: Space, test: Trials, values: Array, exact: Array, precisions: Mapping[str, Array]
) -> dict[str, Errors]:
    """Compare the readings of a test, block by block; `precisions` holds 1/σ. Collective."""
    misses, mean, found = space.split(values - exact), test.weights, {}
    for name, readings in space.split(exact).items():
        variation = mean @ _squares(space, name, readings - mean @ readings)
        # Readings that do not vary are judged against their rounding.
        scale = max(variation, 1e-12 * mean @ _squares(space, name, readings)) or 1.0
        relative = _squares(space, name, misses[name]) / scale
        noise = _squares(space, name, precisions.get(name, 0.0) * misses[name])
        found[name] = Errors(*map(math.sqrt, (mean @ relative, relative.max(), mean @ noise)))
    return found


def meets(found: Mapping[str, Errors], tolerances: tuple[float, float]) -> bool:
    return all(e.relative <= tolerances[0] and e.noise <= tolerances[1] for e in found.values())


def panels(
    space: Space, basis: Basis, blocks: Mapping[str, Array], history: Mapping[int, Mapping]
) -> list[Panel]:
    """The decay of the coefficients, and the errors at each degree that was tried. Collective."""
    orders = basis.indices.sum(axis=1)
    sizes = {n: np.bincount(orders, _squares(space, n, rows)) ** 0.5 for n, rows in blocks.items()}

    def finish(axes: Any, **labels: str) -> None:
        axes.set(xlabel="total degree", **labels)
        axes.legend()
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)

    def decay(axes: Any) -> None:
        for name, norms in sizes.items():
            axes.semilogy(norms, ".-", label=plain(name))
        finish(axes, title="coefficients", ylabel="norm")

    def tested(axes: Any) -> None:
        largest = np.array([np.max(list(found.values()), axis=0) for found in history.values()])
        labels = ("mean, over the variation", "worst, over the variation", "mean, over the noise")
        for label, column in zip(labels, largest.T, strict=True):
            if column.any():
                axes.semilogy(list(history), column, "o-", label=label)
        finish(axes, title="error at new points")

    return [decay, tested]
