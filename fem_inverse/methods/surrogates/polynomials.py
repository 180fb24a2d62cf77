"""Polynomials that are orthonormal under independent SciPy distributions, and their Gauss rules."""

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import ArrayLike
from scipy.linalg import eigvalsh_tridiagonal, qr

from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Indices, Mask

TAIL = 3.2e-5
"""The probability beyond each end of the region of an unbounded variable: 4 normal deviations."""

ROUNDING = 1e-12
"""A singular value below this share of the largest, or a distance below this share of a range, is
taken for rounding error. It is some thousand machine epsilons."""


@record("Basis")
class Basis:
    """Products of orthonormal polynomials, up to a total degree. Make one with `Basis.of`.

    Points are rows with one entry for each variable. Nothing here communicates.

    Attributes:
        indices: For each term, its degree in each variable. The first term is the constant 1.
        a, b: For each variable, the recurrence `b[k+1] ψ[k+1] = (x - a[k]) ψ[k] - b[k] ψ[k-1]`.
        log: Which variables enter by their logarithm: the log-normal and log-uniform ones.
        lower, upper: The region: the support, cut off in the far tails where it is unbounded.
    """

    indices: Indices
    a: Array
    b: Array
    log: Mask
    lower: Array
    upper: Array

    @classmethod
    def of(cls, distributions: Sequence[Any], degree: int, nodes: int = 0) -> "Basis":
        """The basis for frozen SciPy distributions, such as `scipy.stats.norm(0, 1)`.

        Args:
            nodes: The most Gauss nodes that will be wanted in a variable, if beyond `degree + 1`.
        """
        if not isinstance(degree, int | np.integer) or degree < 0 or not len(distributions):
            raise ValueError(
                f"Polynomials need at least one variable and a whole degree, not {degree!r}."
            )
        count, terms = len(distributions), math.comb(len(distributions) + degree, degree)
        what = f"A basis of degree {degree} in {count} variables, with {terms} terms,"
        check_memory(MPI.COMM_SELF, 8.0 * terms**2, what, "Lower the degree, or fix some unknowns.")
        rows = [_recurrence(each, max(nodes, degree + 1)) for each in distributions]
        a, b, log = map(np.array, zip(*rows, strict=True))
        lower, upper = np.array([_region(each) for each in distributions]).T
        choices = itertools.combinations_with_replacement(range(count + 1), degree)
        indices = [np.bincount(np.array(c, dtype=int), minlength=count + 1)[1:] for c in choices]
        return cls(np.array(indices), a, b, log, lower, upper)

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def degree(self) -> int:
        return int(self.indices[-1, -1])

    def variables(self, points: ArrayLike) -> Array:
        """The arguments of the polynomials, as rows."""
        x = np.array(points, dtype=float)
        if x.ndim > 2 or (x.shape[-1:] != self.log.shape and (x.ndim > 1 or len(self.log) > 1)):
            raise ValueError(f"Give rows of {len(self.log)} variables, not shape {x.shape}.")
        x = x.reshape(-1, len(self.log))
        return np.log(x, out=x, where=self.log)

    def univariate(self, x: Array, degree: int, below: Array | None = None) -> Array:
        """Each variable's polynomials at rows of `variables`, with the degree as the first axis.

        Given n times their (n-1)th derivatives in `below`, it gives the nth derivatives.
        """
        table = np.zeros((degree + 2, *x.shape))
        table[0] = below is None
        for k in range(degree):
            step = (x - self.a[:, k]) * table[k] - self.b[:, k] * table[k - 1]
            table[k + 1] = (step if below is None else step + below[k]) / self.b[:, k + 1]
        return table[:-1]

    def __call__(self, points: ArrayLike) -> Array:
        """The terms at each point, as rows."""
        table = self.univariate(self.variables(points), self.degree)
        return table[self.indices, :, np.arange(len(self.log))].prod(axis=1).T

    def derivatives(self, point: Array, weights: Array | None = None) -> Array:
        """At one point, the terms' gradients as columns, or the Hessian of their weighted sum."""
        x, axes = self.variables(point), np.arange(len(self.log))
        values = self.univariate(x, self.degree)
        first = self.univariate(x, self.degree, values)
        second = self.univariate(x, self.degree, 2 * first)
        slope = 1 / np.where(self.log, point, 1.0)
        tables = np.array([values, slope * first, slope**2 * (second - self.log * first)])
        factors = tables[:, self.indices, 0, axes].transpose(0, 2, 1)
        units = np.eye(len(axes), dtype=int)
        if weights is None:
            return factors[units, axes].prod(axis=1)
        return np.array([factors[units + unit, axes].prod(axis=1) @ weights for unit in units])

    def rules(self, count: int) -> tuple[Array, Array]:
        """The nodes and weights of each variable's Gauss rule, as columns."""
        if not 0 < count <= self.a.shape[1]:
            raise ValueError(
                f"This basis has no rule of {count} nodes. Make it with nodes={count}."
            )
        pairs = zip(self.a[:, :count], self.b[:, 1:count], strict=True)
        x = np.column_stack([a[0] + eigvalsh_tridiagonal(a - a[0], b) for a, b in pairs])
        weights = 1 / np.square(self.univariate(x, count - 1)).sum(axis=0)
        return np.exp(x, out=x, where=self.log), weights

    def gauss(self, count: int | None = None) -> tuple[Array, Array]:
        """The points and weights of the tensor rule, by default with `degree + 1` nodes a side."""
        nodes, weights = self.rules(count or self.degree + 1)
        size = float(len(nodes)) ** len(self.log)
        what, remedy = f"A tensor rule of {size:.3g} points", "Use Basis.design, which takes fewer."
        check_memory(MPI.COMM_SELF, 8 * size * (3 * len(self.log) + len(self)), what, remedy)
        axes = np.arange(len(self.log))
        grid = np.indices([len(nodes)] * len(axes)).reshape(len(axes), -1).T
        return nodes[grid, axes], weights[grid, axes].prod(axis=1)

    def design(self) -> tuple[Array, Array]:
        """Points at which to run a model, with their weights for a least-squares fit.

        They are the tensor Gauss rule while that is small, and the fit is then the projection.
        Otherwise pivoted QR picks from that rule two points for each term.
        """
        side, axes = self.degree + 1, np.arange(len(self.log))
        if side ** len(axes) <= max(3 * len(self), 64):
            return self.gauss()
        remedy = "Lower the degree, or fix some unknowns."
        check_memory(MPI.COMM_SELF, 80.0 * (len(axes) + 3) * len(self) ** 2, "The design", remedy)
        drawn = np.random.default_rng(0).integers(side, size=(10 * len(self), len(axes)))
        # The terms' own indices make sure that the points determine a polynomial.
        points = self.rules(side)[0][np.unique(np.vstack([self.indices, drawn]), axis=0), axes]
        terms = self(points)
        weights = 1 / np.square(terms).sum(axis=1)
        rest = np.arange(len(points))
        for _ in range(2):
            order = qr(terms[rest].T * np.sqrt(weights[rest]), mode="r", pivoting=True)[1]
            rest = rest[order[len(self) :]]
        chosen = np.setdiff1d(np.arange(len(points)), rest)
        return points[chosen], weights[chosen] / weights[chosen].sum()

    def projection(self, points: ArrayLike, weights: ArrayLike | None = None) -> Array:
        """The matrix from values at points to the coefficients of their least-squares fit."""
        terms = self(points)
        roots = np.sqrt(np.broadcast_to(1.0 if weights is None else weights, len(terms)))
        if not (np.isfinite(terms).all() and np.isfinite(roots).all()):
            raise ValueError("Points must be finite and within the support, and weights positive.")
        left, sizes, right = np.linalg.svd(roots[:, None] * terms, full_matrices=False)
        if len(terms) < len(self) or sizes[-1] < ROUNDING * sizes[0]:
            raise ValueError(
                f"These {len(terms)} points do not determine the {len(self)} terms of degree "
                f"{self.degree}. Give more runs, or lower the degree."
            )
        return (right.T / sizes) @ (left.T * roots)

    def covers(self, points: Array) -> Mask:
        """Which points lie in the region, up to rounding."""
        slack = ROUNDING * (self.upper - self.lower)
        return ((points >= self.lower - slack) & (points <= self.upper + slack)).all(axis=-1)


def _region(distribution: Any) -> Array:
    ends, tails = np.array(distribution.support(), float), distribution.ppf([TAIL, 1 - TAIL])
    unbounded = np.isinf(ends) | (_family(distribution) == "lognorm")
    return np.where(unbounded, tails, ends)


def _family(distribution: Any) -> str:
    return getattr(getattr(distribution, "dist", None), "name", None) or ""


def _recurrence(distribution: Any, count: int) -> tuple[Array, Array, bool]:
    """The coefficients of `count` polynomials, and whether they are in the logarithm."""
    if not (hasattr(distribution, "dist") and np.shape(middle := distribution.median()) == ()):
        raise TypeError(
            f"{distribution!r} is no frozen SciPy distribution of one number. Give one such as "
            "scipy.stats.uniform(0, 1) or scipy.stats.norm(0, 1)."
        )
    (low, high), family, k = distribution.support(), _family(distribution), np.arange(count)
    if not (np.isfinite(middle) and low < high):
        raise ValueError(f"This {family} distribution has no spread. Check its parameters.")
    log = (family == "lognorm" and low == 0) or (
        family in ("loguniform", "reciprocal") and np.isclose(middle**2 / (low * high), 1)
    )
    scale: Any = np.log if log else float
    centres = np.full(count, scale(middle))
    if family == "norm" or (log and family == "lognorm"):  # Hermite
        spread = scale(distribution.isf(math.erfc(0.5**0.5) / 2)) - scale(middle)
        return centres, spread * np.sqrt(k), bool(log)
    if family == "uniform" or log:  # Legendre
        return centres, (scale(high) - scale(middle)) * k / np.sqrt(abs(4 * k**2 - 1)), bool(log)
    return *_stieltjes(distribution, count), False


def _stieltjes(distribution: Any, count: int) -> tuple[Array, Array]:
    """The recurrence by the discretised Stieltjes procedure, for any distribution.

    It orthonormalises on the atoms of a discrete distribution, and otherwise on the tanh-sinh rule
    in the probability. See Gautschi, "Orthogonal Polynomials: Computation and Approximation", 2004.
    """
    if hasattr(distribution.dist, "xk"):
        x = np.asarray(distribution.dist.xk, float)
        x, weights = x + distribution.support()[0] - x[0], distribution.dist.pk
    elif hasattr(distribution, "pmf"):
        # Atoms beyond these quantiles weigh less than the rounding error of the others.
        x = np.arange(distribution.ppf(1e-15), distribution.isf(1e-15) + 1)
        weights = distribution.pmf(x)
    else:
        t = np.arange(0.5, 1100) / 256
        tail = 1 / (1 + np.exp(np.pi * np.sinh(t)))
        with warnings.catch_warnings(action="ignore"):  # the last tails may be out of reach
            x = np.concatenate([distribution.ppf(tail), distribution.isf(tail)])
        weights = np.tile(np.cosh(t) * tail * (1 - tail), 2)
        x, weights = x[np.isfinite(x)], weights[np.isfinite(x)]
    weights = weights / weights.sum()
    if np.count_nonzero(weights) < count:
        raise ValueError(f"A distribution takes fewer than {count} values. Lower the degree.")
    a, b, rows = np.zeros(count), np.zeros(count), np.sqrt(weights)[None]
    x = x - (mean := weights @ x)
    for k in range(count):
        a[k] = rows[k] @ (following := x * rows[k])
        if k + 1 < count:
            for _ in range(2):
                following = following - (rows @ following) @ rows
            b[k + 1] = np.linalg.norm(following)
            rows = np.vstack([rows, following / b[k + 1]])
    # A polynomial that has weight at the rule's last nodes has a norm that the rule cannot find.
    if not np.square(rows[-1, weights < 1e-45]).sum() < 1e-3:
        raise ValueError(
            f"The tails of the {_family(distribution)} distribution are too heavy for this degree. "
            "Lower it, or truncate the distribution."
        )
    return mean + a, b
