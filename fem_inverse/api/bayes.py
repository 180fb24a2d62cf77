"""Public names: bayes."""

from ..bayes.laplace import Laplace, laplace
from ..bayes.posterior import Posterior
from ..bayes.prior import sample_prior
from ..bayes.sampling import sample
from ..distributions import Distribution
from ..fem.expansions import KarhunenLoeve, PiecewiseConstant, parameterize

__all__ = [
    "Distribution",
    "KarhunenLoeve",
    "Laplace",
    "PiecewiseConstant",
    "Posterior",
    "laplace",
    "parameterize",
    "sample",
    "sample_prior",
]
