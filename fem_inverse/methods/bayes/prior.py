"""Samples of the prior."""

import numpy as np

from fem_inverse.problem.priors.distributions import Distribution
from fem_inverse.problem.priors.gaussian import GaussianMeasure
from fem_inverse.problem.priors.prior import Normal, Quadratic
from fem_inverse.problem.problem import Problem
from fem_inverse.runtime.memory import check_memory
from fem_inverse.spaces import Array, Seed, Space


def sample_prior(problem: Problem, count: int, seed: Seed = 0) -> Array:
    """Independent samples of the prior, as rows of flat vectors for `problem.unpack`. Collective.

    Scalars keep within their bounds, and without a prior are uniform between them.
    """
    from scipy import stats

    space, rng, parts = problem.space, np.random.default_rng(seed), {}
    check_memory(space.comm, 48 * count * space.size, f"Drawing {count} samples", "Draw fewer.")
    for name, parameter in problem.parameters.items():
        prior, block = problem.prior.get(name), parameter.block
        own, (low, high) = Space(space.comm, {name: block}), parameter.limits
        if isinstance(prior, Quadratic) and not own.bounded:
            measure = GaussianMeasure(prior, own)
            parts[name] = measure.mean + measure.correlate(own.normal(rng, count))
            continue
        if isinstance(prior, Normal):
            law, low, high = stats.norm(prior.mean, prior.std), own.lower, own.upper
        elif isinstance(prior, Distribution):
            law = prior.distribution
        elif prior is None and block.distributed is None and np.isfinite([low, high]).all():
            law = stats.uniform(low, high - low)
        else:
            raise ValueError(
                f"The prior of {name!r} cannot be sampled. A Scalar needs Normal, Distribution or "
                "two bounds, and a Field needs a Gaussian prior and no bounds."
            )
        if parameter.log and not isinstance(prior, Normal):
            low = np.maximum(low, 0.0)
        values = law.ppf(rng.uniform(law.cdf(low), law.cdf(high), (count, block.size)))
        if not np.isfinite(values).all():
            raise ValueError(f"The prior of {name!r} has no mass within its bounds. Widen them.")
        parts[name] = np.log(values) if parameter.log and not isinstance(prior, Normal) else values
    return space.join(parts, count)
