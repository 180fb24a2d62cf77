"""The contract of a prior, and the priors that are quadratic or multiples of others.

Priors for fields are in `fem_inverse.fem.priors`.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.errors import SolveError
from fem_inverse.maps import Linearization, Map, loss_at, real_line
from fem_inverse.problem.identity import digest, entrywise, probes
from fem_inverse.problem.unknowns import Parameter
from fem_inverse.runtime.arguments import real_array
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Action, Array, Mask, Space

PROBE_DISTANCES = (0.01, -0.01, 0.5, -0.5, 3.0, -3.0, 100.0, -100.0)
"""Where the default identity evaluates a prior, in units of the unknown's scale from its start.
Two priors may differ in their tails alone."""

SUSPICIOUS_GAP = np.log(1e3)
"""A mean whose exponential is a thousand times off the start was probably not meant."""


def check_logarithmic_mean(name: str, gap: float, suspicious: float = SUSPICIOUS_GAP) -> None:
    """Catch a mean that was left at 0, or given on the natural scale, where `log=True`.

    Args:
        gap: The least distance of the mean from the logarithm of the start.
    """
    cause = (
        f"{name!r} has log=True, so its prior is for the logarithm, and the prior's mean is "
        f"{gap:.3g} away from the logarithm of the start. Give mean=np.log(a typical value)."
    )
    if gap > np.log(np.finfo(float).max):
        raise ValueError(cause)
    if gap > suspicious:
        warnings.warn(cause, stacklevel=5)


class Springs(NamedTuple):
    """Springs on the entries of a field, which stand in for its bounds.

    Attributes:
        stiffness: About the diagonal of the prior's Hessian R.
        preconditioner: Takes a share for each entry, and gives an approximate inverse of
            `R + diag(shares * stiffness)`.
    """

    stiffness: Array
    preconditioner: Callable[[Array], Action]


class Prior(ABC):
    """A cost on one unknown: its negative log density, up to a constant. Methods are collective.

    A subclass implements `at`; for independent entries, subclass `IndependentPrior` instead. All
    methods take the variable that fits work on, which is the logarithm where `log=True`, and a
    `space` that has the unknown's block alone. `problem.distribution(name)` puts a prior together
    with the unknown's bounds and transform.

    Attributes:
        natural: Whether it is a density of the natural value even where `log=True`, so that
            samplers must add the Jacobian of the logarithm.
        quadratic: Whether it is a `Quadratic`, which has a `mean` and a `precision`.
    """

    natural = False
    quadratic = False

    @abstractmethod
    def at(self, x: Array, space: Space) -> Linearization:
        """The cost with its derivatives, as `maps.loss_at` builds them."""

    def check(self, name: str, parameter: Parameter) -> None:  # noqa: B027 (a hook)
        """Refuse an unknown that this prior was not made for."""

    def costs(self, points: Array, space: Space) -> Array:
        """The cost alone at each row, or infinity where there is no density."""
        costs = np.full(len(points), np.inf)
        for row, x in enumerate(points):
            with suppress(SolveError):
                costs[row] = self.at(x, space).value[0]
        return costs

    def support(self, space: Space) -> tuple[Any, Any]:
        """The lower and the upper end of the values that have a density."""
        return -np.inf, np.inf

    def marginal(self) -> Any:
        """If the entries are independent, their frozen SciPy distribution; otherwise None.

        It is that of the natural value if `natural` is set, and else that of the variable.
        """
        return None

    def preconditioner(self, x: Array, free: Mask | None) -> Action | None:
        """An approximate inverse of the Hessian on the free entries.

        It is optional. Without it, methods take the metric and scale it by a measured curvature.
        """
        return None

    @property
    def preconditions(self) -> bool:
        """Whether the prior has a `preconditioner` of its own."""
        return type(self).preconditioner is not Prior.preconditioner

    def preconditioner_with(
        self, misfits: Callable[[Any], Any], x: Array, free: Mask | None, factor: float = 1.0
    ) -> Action | None:
        """The inverse of `factor` times a sparse Hessian plus a misfit's; None if it is not sparse.

        Args:
            misfits: Takes the Hessian's pattern, and gives weights and matrices to add to it.
        """
        return None

    def springs(self) -> Springs | None:
        """Hook: what lets a fit find quickly where a smooth field meets its bounds."""
        return None

    def with_dual(self) -> "Prior":
        """The prior for one descent. If it is nonsmooth, a copy that keeps a dual variable."""
        return self

    def advance(self, x: Array, fraction: float) -> None:  # noqa: B027 (most have no dual)
        """Bring the dual variable along to the next iterate, reached by this step fraction."""

    def doubts_at(self, name: str, x: Array) -> tuple[Doubt, ...]:
        """Hook: the doubts about a result at which the unknown `name` has the entries `x`."""
        return ()

    def identity(self, start: Array, space: Space) -> Any:
        """What tells this prior from others, as plain JSON data; see `identity.py`.

        By default it is the support, and the cost at fixed points near to `start` and far from it.
        """
        ends = [digest(end + 0 * start, space, field=False) for end in self.support(space)]
        with np.errstate(all="ignore"):
            return [*ends, entrywise(self.costs(probes(space, start, PROBE_DISTANCES), space))]

    def __mul__(self, factor: float) -> "Scaled":
        """`factor * prior`, which shares the matrices and factorisations of the prior."""
        return (ScaledQuadratic if self.quadratic else Scaled)(self, factor)

    __rmul__ = __mul__

    def __add__(self, other: object) -> NoReturn:
        raise TypeError(
            "An unknown has one prior, and priors cannot be added. H1 with length= is the sum of a "
            "penalty on the gradient and one on the size. Put any other term in cost=."
        )


class Quadratic(Prior):
    """`(x - mean)ᵀ R (x - mean) / 2`, with the precision R. It is Gaussian if R is regular.

    Attributes:
        factored: Whether `preconditioner` is the exact covariance, and `correlate` and `variance`
            are implemented. If not, `GaussianMeasure` finds all three by iteration.
        pointwise: Whether it penalises the values of a field alone, and none of its derivatives.
    """

    quadratic = True
    factored = pointwise = False
    mean: Array

    @abstractmethod
    def precision(self, x: Array) -> Array:
        """R times each row."""

    @abstractmethod
    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        """An approximate inverse of R on the free entries, for rows of dual vectors."""

    def correlate(self, noise: Array) -> Array:
        """Deviations from the mean, from rows of standard normal entries."""
        raise NotImplementedError

    def variance(self) -> Array:
        """The variance of each entry."""
        raise NotImplementedError

    def at(self, x: Array, space: Space) -> Linearization:
        offset = x - self.mean
        gradient = self.precision(offset[None])[0]
        value = space.pair(gradient, offset) / 2
        return loss_at(value, gradient, space, lambda dx, exact: self.precision(dx))

    def costs(self, points: Array, space: Space) -> Array:
        offsets = points - self.mean
        return space.pair_rows(self.precision(offsets), offsets) / 2


class Scaled(Prior):
    """`factor * base`, where `base` is not itself scaled."""

    base: Prior
    factor: float

    def __init__(self, prior: Prior, factor: float) -> None:
        self.base, self.factor = prior, float(real_array(factor, "The factor of a penalty"))
        if not 0 < self.factor < np.inf:
            raise ValueError(f"A penalty can be scaled by a positive number only, not {factor}.")
        if isinstance(prior, Scaled):
            self.base, self.factor = prior.base, self.factor * prior.factor
        self.natural = prior.natural

    def check(self, name: str, parameter: Parameter) -> None:
        self.base.check(name, parameter)

    def at(self, x: Array, space: Space) -> Linearization:
        base, factor = self.base.at(x, space), np.array([self.factor])
        hessian = partial(base.curvature, factor)
        return loss_at(self.factor * base.value[0], base.adjoint(factor), space, hessian)

    def costs(self, points: Array, space: Space) -> Array:
        return self.factor * self.base.costs(points, space)

    def support(self, space: Space) -> tuple[Any, Any]:
        return self.base.support(space)

    def preconditioner(self, x: Array, free: Mask | None) -> Any:
        inverse = self.base.preconditioner(x, free)
        return inverse and (lambda dual: inverse(dual) / self.factor)

    @property
    def preconditions(self) -> bool:
        return self.base.preconditions

    def preconditioner_with(
        self, misfits: Callable[[Any], Any], x: Array, free: Mask | None, factor: float = 1.0
    ) -> Action | None:
        return self.base.preconditioner_with(misfits, x, free, factor * self.factor)

    def springs(self) -> Springs | None:
        if (own := self.base.springs()) is None:
            return None

        def preconditioner(shares: Array) -> Action:
            inverse = own.preconditioner(shares)
            return lambda dual: inverse(dual) / self.factor

        return Springs(self.factor * own.stiffness, preconditioner)

    def identity(self, start: Array, space: Space) -> Any:
        return [self.factor, self.base.identity(start, space)]

    def doubts_at(self, name: str, x: Array) -> tuple[Doubt, ...]:
        return self.base.doubts_at(name, x)

    def with_dual(self) -> Prior:
        base = self.base.with_dual()
        return self if base is self.base else self.factor * base

    def advance(self, x: Array, fraction: float) -> None:
        self.base.advance(x, fraction)


class ScaledQuadratic(Scaled, Quadratic):
    """A multiple of a quadratic prior, which is quadratic too."""

    base: Quadratic

    def __init__(self, prior: Prior, factor: float) -> None:
        super().__init__(prior, factor)
        self.mean, self.factored = self.base.mean, self.base.factored
        self.pointwise = self.base.pointwise

    def precision(self, x: Array) -> Array:
        return self.factor * self.base.precision(x)

    def correlate(self, noise: Array) -> Array:
        return self.base.correlate(noise) / np.sqrt(self.factor)

    def variance(self) -> Array:
        return self.base.variance() / self.factor


class Normal(Quadratic):
    """Independent normal entries for a `Scalar`. With `log=True` that is a log-normal prior."""

    factored = True

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        self.mean = real_array(mean, "The mean of a prior").ravel()
        self.std = real_array(std, "The std of a prior").ravel()
        if not (np.isfinite([*self.mean, *self.std]).all() and (self.std > 0).all()):
            raise ValueError(
                f"Normal needs a finite mean and a positive std, not {mean!r} and {std!r}."
            )

    def check(self, name: str, parameter: Parameter) -> None:
        block = parameter.block
        if block.distributed is not None or not {len(self.mean), len(self.std)} <= {1, block.size}:
            raise ValueError(
                f"This Normal prior does not fit {name!r}. It is for a Scalar, with one mean and "
                "std or one for each entry; a Field takes Matern, H1 or L2."
            )
        if parameter.log:
            gap = np.abs(self.mean - np.log(parameter.initial).ravel()).min()
            check_logarithmic_mean(name, gap, max(SUSPICIOUS_GAP, 5 * self.std.max()))

    def precision(self, x: Array) -> Array:
        return x / self.std**2

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return lambda dual: dual * self.std**2

    def correlate(self, noise: Array) -> Array:
        return noise * self.std

    def variance(self) -> Array:
        return self.std**2

    def marginal(self) -> Any:
        from scipy import stats

        return stats.norm(self.mean, self.std)

    def identity(self, start: Array, space: Space) -> Any:
        return ["Normal", entrywise(self.mean), entrywise(self.std)]


class Penalties(Map):
    """The sum of the priors' costs on the blocks of a space."""

    def __init__(self, space: Space, penalties: Mapping[str, Prior]) -> None:
        self.domain, self.codomain, self.penalties = space, real_line(space), dict(penalties)
        self._spaces = {name: space.part(name) for name in penalties}

    def at(self, x: Array) -> Linearization:
        space, one = self.domain, np.ones(1)
        blocks = space.split(x)
        parts = {n: penalty.at(blocks[n], self._spaces[n]) for n, penalty in self.penalties.items()}

        def hessian(dx: Array, exact: bool) -> Array:
            actions = {n: p.curvature(one, dx[:, space.slices[n]], exact) for n, p in parts.items()}
            return space.join(actions, len(dx))

        gradient = space.join({name: part.adjoint(one) for name, part in parts.items()})
        return loss_at(sum(part.value[0] for part in parts.values()), gradient, space, hessian)
