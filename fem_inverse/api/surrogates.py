"""Public names: surrogates."""

from ..surrogates.expansion import Expansion
from ..surrogates.polynomials import Basis

__all__ = ["Basis", "Expansion"]
