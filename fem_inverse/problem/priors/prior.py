"""Priors and penalties. Those for fields are in `fem_inverse.fem.priors`.

They act on the variable that methods work on, which is the logarithm where `log=True`.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from fem_inverse.maps import Linearization, Map, loss_at, real_line
from fem_inverse.problem.unknowns import Parameter
from fem_inverse.spaces import Array, Mask, Space

Action = Callable[[Array], Array]


FAR = np.log(1e3)
"""A mean this far from the logarithm of the start was probably not meant."""


def check_logarithmic_mean(name: str, gap: float, far: float = FAR) -> None:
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
    if gap > far:
        warnings.warn(cause, stacklevel=5)


class Penalty(ABC):
    """A cost on one unknown: its negative log prior, up to a constant. Methods are collective."""

    @abstractmethod
    def check(self, name: str, parameter: Parameter) -> None:
        """Refuse an unknown that this penalty was not made for."""

    @abstractmethod
    def at(self, x: Array, space: Space) -> Linearization:
        """The penalty as a loss on `space`, which has the unknown's block alone."""

    @abstractmethod
    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        """An approximate inverse of its Hessian on the free entries, for blocks of dual vectors."""

    def with_dual(self) -> "Penalty":
        """The penalty for one descent. If it is nonsmooth, a copy that keeps a dual variable."""
        return self

    def advance(self, x: Array, fraction: float) -> None:  # noqa: B027 (most have no dual)
        """Bring the dual variable along to the next iterate, reached by this step fraction."""

    def __mul__(self, factor: float) -> "Scaled":
        """`factor * penalty`, which shares the matrices and factorisations of the penalty."""
        return (ScaledQuadratic if isinstance(self, Quadratic) else Scaled)(self, factor)

    __rmul__ = __mul__


class Quadratic(Penalty):
    """`(x - mean)ᵀ R (x - mean) / 2`, with the precision R."""

    mean: Array

    @abstractmethod
    def precision(self, x: Array) -> Array:
        """R times each row."""

    def at(self, x: Array, space: Space) -> Linearization:
        offset = x - self.mean
        gradient = self.precision(offset[None])[0]
        value = space.pair(gradient, offset) / 2
        return loss_at(value, gradient, space, lambda dx, exact: self.precision(dx))


class Scaled(Penalty):
    """`factor * base`, where `base` is not itself scaled."""

    base: Penalty
    factor: float

    def __init__(self, penalty: Penalty, factor: float) -> None:
        if not 0 < factor < np.inf:
            raise ValueError(f"A penalty can be scaled by a positive number only, not {factor}.")
        self.base, self.factor = penalty, float(factor)
        if isinstance(penalty, Scaled):
            self.base, self.factor = penalty.base, self.factor * penalty.factor

    def check(self, name: str, parameter: Parameter) -> None:
        self.base.check(name, parameter)

    def at(self, x: Array, space: Space) -> Linearization:
        base, factor = self.base.at(x, space), np.array([self.factor])
        hessian = partial(base.curvature, factor)
        return loss_at(self.factor * base.value[0], base.adjoint(factor), space, hessian)

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        inverse = self.base.preconditioner(x, free)
        return lambda dual: inverse(dual) / self.factor

    def with_dual(self) -> Penalty:
        base = self.base.with_dual()
        return self if base is self.base else self.factor * base

    def advance(self, x: Array, fraction: float) -> None:
        self.base.advance(x, fraction)


class ScaledQuadratic(Scaled, Quadratic):
    """A multiple of a quadratic penalty, which is one too."""

    base: Quadratic

    def __init__(self, penalty: Penalty, factor: float) -> None:
        super().__init__(penalty, factor)
        self.mean = self.base.mean

    def precision(self, x: Array) -> Array:
        return self.factor * self.base.precision(x)


class Normal(Quadratic):
    """Independent normal entries for a `Scalar`. With `log=True` that is a log-normal prior."""

    def __init__(self, mean: ArrayLike, std: ArrayLike) -> None:
        self.mean, self.std = (np.array(value, dtype=float).ravel() for value in (mean, std))
        if not (
            np.isfinite(self.mean).all() and (self.std > 0).all() and np.isfinite(self.std).all()
        ):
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
            check_logarithmic_mean(name, gap, max(FAR, 5 * self.std.max()))

    def precision(self, x: Array) -> Array:
        return x / self.std**2

    def preconditioner(self, x: Array, free: Mask | None) -> Action:
        return lambda dual: dual * self.std**2


class Penalties(Map):
    """The sum of the penalties on the blocks of a space."""

    def __init__(self, space: Space, penalties: Mapping[str, Penalty]) -> None:
        self.domain, self.codomain, self.penalties = space, real_line(space), dict(penalties)
        self._spaces = {name: Space(space.comm, {name: space.blocks[name]}) for name in penalties}

    def at(self, x: Array) -> Linearization:
        space, one = self.domain, np.ones(1)
        blocks = space.split(x)
        parts = {n: penalty.at(blocks[n], self._spaces[n]) for n, penalty in self.penalties.items()}

        def hessian(dx: Array, exact: bool) -> Array:
            actions = {n: p.curvature(one, dx[:, space.slices[n]], exact) for n, p in parts.items()}
            return space.join(actions, len(dx))

        gradient = space.join({name: part.adjoint(one) for name, part in parts.items()})
        return loss_at(sum(part.value[0] for part in parts.values()), gradient, space, hessian)
