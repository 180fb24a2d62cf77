"""Public names: surrogates."""

from ..fem.galerkin import stochastic_galerkin
from ..surrogates.chaos import polynomial_chaos
from ..surrogates.expansion import Expansion
from ..surrogates.polynomials import Basis
from ..surrogates.ranges import ranges_around
from ..surrogates.surrogate import ExtrapolationWarning, Surrogate

__all__ = [
    "Basis",
    "Expansion",
    "ExtrapolationWarning",
    "Surrogate",
    "polynomial_chaos",
    "ranges_around",
    "stochastic_galerkin",
]
