"""The primal-dual active-set method for a quadratic within bounds."""

from collections.abc import Callable

import numpy as np

from ..spaces import Array, Mask, Space

ROUNDS = 25


def held(space: Space, x: Array, gradient: Array) -> Mask:
    """The entries that the gradient presses against their bounds."""
    return ((x <= space.lower) & (gradient >= 0)) | ((x >= space.upper) & (gradient <= 0))


def advance(space: Space, x: Array, step: Array) -> Array:
    """`x + step` within the bounds. Plain `x + (bound - x)` may round to just inside a bound."""
    moved = np.where(step <= space.lower - x, space.lower, space.clip(x + step))
    return np.where(step >= space.upper - x, space.upper, moved)


def bounded_step(
    space: Space,
    x: Array,
    gradient: Array,
    hessian: Callable[[Array], Array],
    solve: Callable[[Array, Mask | None], tuple[Array, Array]],
    tolerance: float = 0.0,
) -> Array:
    """Minimise `gradient · s + s · hessian(s) / 2` with `x + s` within the bounds. Collective.

    Settling the active set on the quadratic keeps the number of Newton steps independent of the
    mesh. The method can cycle, so the result is the best feasible step that it met, or else
    the first step, which descends when it is shortened and projected onto the bounds.

    Args:
        solve: Gives `s` and `hessian(s)` such that the latter equals its first argument on the
            free entries, and `s` is zero on the others.
        tolerance: Stop early, once the quadratic's gradient has fallen by this factor.
    """
    if not space.bounded:
        return solve(-gradient, None)[0]
    lower, upper = space.lower - x, space.upper - x
    active = held(space, x, gradient)
    step, slope = np.zeros_like(x), gradient
    best, least, seen = None, 0.0, []
    enough = tolerance * space.dual_norm(~active * gradient)
    for _ in range(ROUNDS):
        change, image = solve(-slope, ~active if space.any(active) else None)
        step, slope = step + change, slope + image
        best = step if best is None else best
        outside = (step < lower) | (step > upper)
        if space.any(outside):
            clipped = np.clip(step, lower, upper)
            moved = slope + hessian(clipped - step)
        else:
            clipped, moved = step, slope
        value = space.pair(gradient + moved, clipped) / 2
        if value < least and space.pair(gradient, clipped) < 0:
            best, least = clipped, value
            if space.dual_norm(~held(space, advance(space, x, best), moved) * moved) < enough:
                break
        pressed = ((step <= lower) & (slope >= 0)) | ((step >= upper) & (slope <= 0))
        seen.append(active)
        active, step, slope = outside | (active & pressed), clipped, moved
        if not all(space.any(active != earlier) for earlier in seen):
            break
    assert best is not None
    return best
