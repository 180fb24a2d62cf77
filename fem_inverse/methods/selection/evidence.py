"""Laplace's approximation of the evidence: the likelihood, averaged over the prior.

See Kass and Raftery, Bayes factors, J. Amer. Statist. Assoc. 90, 1995, section 4.1.
"""

import numpy as np
from scipy.special import ndtr

from fem_inverse.methods.bayes.low_rank import VAGUE, LowRankGaussian, curvatures, informed
from fem_inverse.optimize.fit import Fit
from fem_inverse.problem.noise.noise import LOG_ROOT_TWO_PI
from fem_inverse.problem.objective import is_few
from fem_inverse.problem.priors.law import Law
from fem_inverse.results.run import Run
from fem_inverse.spaces import Array

LEAST_EIGENVALUE = 1e-4
"""Each eigenvalue of the data against the prior that is left out changes the logarithm of the
evidence by less than half of this. A difference of 1 is the least that is thought to matter."""
EIGENVALUE_TOLERANCE = 1e-5
"""The relative error of the eigenvalues, which adds up over a thousand of them to under 0.01."""


class NoEvidence(ValueError):
    """There is no evidence, or Laplace's method cannot give it. The message says why."""


def log_likelihood(fit: Fit) -> float:
    """The log density of the readings at a fit, with all its constants. Collective."""
    noise = fit.problem.noise_at(fit.x).items()
    return sum(each.log_likelihood(fit.predictions[name]) for name, each in noise)


def log_evidence(fit: Fit, run: Run) -> float:
    """The logarithm of the evidence. It is exact for a linear model with Gaussians. Collective.

    The Hessian's determinant is that of a Gaussian prior's precision times the product of
    `1 + λ` over the eigenvalues against it. The first factor cancels with the prior's constant, so
    a field needs no determinant. Other unknowns are lent a Gaussian prior for the eigenvalues.
    """
    problem, space = fit.problem, fit.problem.space
    laws = {name: problem.distribution(name) for name in problem.parameters}
    if improper := [n for n, law in laws.items() if law.prior is None and law.marginal is None]:
        raise NoEvidence(
            f"there is no proper prior for {', '.join(improper)}. Give each a prior, or two bounds"
        )
    lower = space.join({name: law.lower for name, law in laws.items()})
    upper = space.join({name: law.upper for name, law in laws.items()})
    if space.any((fit.x <= lower) | (fit.x >= upper)):
        raise NoEvidence("the fit lies on a bound, where the posterior is far from a Gaussian")
    point = problem.at(fit.x)
    try:
        prior = LowRankGaussian(problem, fit.x, lent := curvatures(problem, point))
        options = {"above": LEAST_EIGENVALUE, "tolerance": EIGENVALUE_TOLERANCE}
        spectrum = informed(
            point, prior, run, is_few(space) and problem.has_smooth_noise, **options
        )
    except ValueError as error:  # A field's penalty is not Gaussian, or leaves some fields free.
        raise NoEvidence(f"a prior is not a proper Gaussian. {str(error).rstrip('.')}") from None
    if not spectrum.converged:
        raise NoEvidence(f"the readings inform more than {len(spectrum.values)} directions")
    # Where the Hessian is singular, the eigenvalue takes out the whole of a lent prior.
    if spectrum.values.min(initial=0.0) < -1 + 1e-3:
        raise NoEvidence("the readings leave a combination of the unknowns open")

    total = log_likelihood(fit) - np.log1p(spectrum.values).sum() / 2
    for name, law in laws.items():
        total += _log_prior(name, law, fit.x[space.slices[name]], lent.get(name))
    # The fit minimises the cost without the Jacobian of log=True, which tilts the Gaussian.
    gaussian = prior.updated(fit.x, spectrum)
    tilt = space.join({name: 1.0 * law.jacobian for name, law in laws.items()})
    step = gaussian.covariance(tilt[None])[0]
    total += space.pair(tilt, step) / 2
    # Only the part of the Gaussian within the bounds counts. Each entry is taken on its own.
    if (bounded := np.isfinite(lower) | np.isfinite(upper)).any():
        small = [name for name, law in laws.items() if law.space.replicated]
        std, centre = np.sqrt(gaussian.variance(names=small)[bounded]), (fit.x + step)[bounded]
        inside = ndtr((upper[bounded] - centre) / std) - ndtr((lower[bounded] - centre) / std)
        total += np.log(inside).sum()
    return float(total)


def _log_prior(name: str, law: Law, x: Array, curvature: Array | None) -> float:
    """The log density of one unknown's prior, over that of the Gaussian at its peak.

    Args:
        curvature: If the Gaussian is a lent one, what its precision is a share of.
    """
    gaussian, marginal, inside = law.gaussian, law.marginal, 0.0
    if law.space.bounded or not gaussian:
        if marginal is None:
            raise NoEvidence(
                f"the constant that normalises the prior of {name} within its bounds is not known. "
                "A Scalar needs Normal or Distribution, and a Field a Gaussian prior and no bounds"
            )
        ends = np.exp([law.lower, law.upper]) if law.parameter.log else (law.lower, law.upper)
        inside = np.log(marginal.cdf(ends[1]) - marginal.cdf(ends[0])).sum()
    if curvature is None:
        return -float(law.costs(x[None])[0]) - inside
    peak = np.log(VAGUE * curvature).sum() / 2
    if gaussian:
        constant = np.linalg.slogdet(gaussian.precision(np.eye(len(x))))[1] / 2
        return constant - float(law.costs(x[None])[0]) - inside - peak
    density = marginal.logpdf(np.exp(x)) + x if law.parameter.log else marginal.logpdf(x)
    return float(np.sum(density + LOG_ROOT_TWO_PI) - inside - peak)
