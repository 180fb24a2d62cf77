"""Newton's method for one step, keeping an old Jacobian for as long as it contracts well."""

from collections.abc import Callable

import numpy as np

from ..errors import SolveError
from ..spaces import Array
from .steps import Factorization

TOLERANCE = 1e-12  # of the estimated error, relative to the state
NOISE = 1e-7  # below this, a full Newton step that gains nothing has met rounding
STALE = 0.03  # a slower contraction is not worth the saved factorisation
ITERATIONS = 100


def newton(
    residual: Callable[[Array], Array],
    factorize: Callable[[Array], Factorization],
    norm: Callable[[Array], float],
    u: Array,
    jacobian: Factorization | None,
) -> tuple[Array, Factorization]:
    """Solve `residual(u) = 0`, and give the last Jacobian too, for the next step to start with.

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
