"""Newton's method for one step, keeping an old Jacobian for as long as it contracts well."""

import math
from collections.abc import Callable

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.spaces import Array, allsum

from .steps import Factorization, Layout

TOLERANCE = 1e-12  # of the estimated error, relative to the state
NOISE = 1e-7  # below this, a full Newton step that gains nothing has met rounding
STALE = 0.03  # a slower contraction is not worth the saved factorisation
ITERATIONS = 100


def newton(
    residual: Callable[[Array], Array],
    factorize: Callable[[Array], Factorization],
    layout: Layout,
    start: Array,
    jacobian: Factorization | None,
) -> tuple[Array, Factorization]:
    """Solve `residual(u) = 0`, and give the last Jacobian too, for the next step to start with.

    A component that is tiny in its units hides in the norm. If one is left unsolved, the solve is
    repeated with each component measured against its own size.
    """

    def plain(u: Array) -> float:
        owned = u[0, : layout.owned]
        return float(np.sqrt(allsum(layout.comm, owned @ owned)))

    def norms(u: Array) -> Array:
        return np.sqrt(allsum(layout.comm, [np.sum(u[0, c] ** 2) for c in layout.components]))

    u, jacobian = _iterate(residual, factorize, plain, start, jacobian)
    if len(layout.components) == 1 or (sizes := norms(u)).min() >= 1e-3 * sizes.max():
        return u, jacobian
    r = residual(u)
    errors = norms(jacobian.solve(r))
    if (errors <= 100 * TOLERANCE * sizes).all():
        return u, jacobian
    # A component that should vanish holds only rounding. Shaking the state shows how much that is.
    shake, signs = np.random.default_rng(0).uniform(-1, 1, (2, *u.shape))
    shaken = u * (1 + 1e-8 * layout.spread(shake[:, : layout.owned]))
    rounding = 1e-8 * np.nan_to_num(norms(jacobian.solve(signs * (residual(shaken) - r))))
    if (errors <= 100 * TOLERANCE * sizes + 1e3 * rounding).all():
        return u, jacobian
    scales = np.maximum(sizes, 1e10 * rounding)
    weights = 1 / np.where(scales > 0, scales, np.inf)
    return _iterate(residual, factorize, lambda u: math.hypot(*weights * norms(u)), start, None)


def _iterate(
    residual: Callable[[Array], Array],
    factorize: Callable[[Array], Factorization],
    norm: Callable[[Array], float],
    u: Array,
    jacobian: Factorization | None,
) -> tuple[Array, Factorization]:
    """Damped Newton steps from `u`.

    Progress is measured by the size of the Newton corrections (Deuflhard's natural monotonicity
    test), so the scaling of the equations does not matter.
    """
    fresh = jacobian is None
    jacobian = jacobian or factorize(u)
    r = residual(u)
    correction = jacobian.solve(r)
    size, damping, start = norm(correction), 1.0, norm(u)
    for _ in range(ITERATIONS):
        trial = u - damping * correction
        scale = max(norm(trial), TOLERANCE * start)
        if size <= 1e-2 * TOLERANCE * scale:
            return trial, jacobian
        trial_r = residual(trial)
        following = jacobian.solve(trial_r)
        contraction = norm(following) / size  # NaN if the trial left the equation's domain
        if contraction < 1 - damping / 4:
            if damping == 1 and contraction**2 * size <= TOLERANCE * scale * (1 - contraction):
                return trial - following, jacobian
            u, r, fresh = trial, trial_r, False
            keep = damping == 1 and contraction < STALE
            damping = min(1.0, 4 * damping)
            if keep:
                correction, size = following, contraction * size
                continue
        elif fresh:
            if size <= NOISE * max(scale, start):
                return u, jacobian
            damping *= float(np.fmax(0.1, 0.5 / np.maximum(contraction, 1.0)))
            if damping < 1e-10:
                break
            continue
        jacobian, fresh = factorize(u), True
        correction = jacobian.solve(r)
        size = norm(correction)
    raise SolveError(
        f"Newton's method did not converge: its last correction was {size / scale:.1e} of the "
        "state. Give a steady model a better guess=, or a transient one shorter time steps."
    )
