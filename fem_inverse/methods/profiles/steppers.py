"""The ways from one point of a profile to the next.

Each gives a node near the profile, a given distance further in the quantity, and an estimate of its
own error in standard deviations. The follower then checks the node and corrects it if it must.

The integrators solve the differential equation that the optimality conditions obey along the
profile, which docs/profiles.md derives. They use the full Hessian if `exact` is true, and otherwise
the Fisher matrix with a term that pulls the path back to the profile, the retraction.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from fem_inverse.optimize.constrained.program import Node
from fem_inverse.optimize.constrained.search import Settled, decrement
from fem_inverse.spaces import Array


class Past(NamedTuple):
    """The point before the latest: its iterate, and its quantity relative to the latest's."""

    y: Array
    shift: float


Stepper = Callable[[Settled, Past | None, float], tuple[Node, float]]


def predictor(here: Settled, past: Past | None, shift: float) -> tuple[Node, float]:
    """The optimum of the quadratic model, which knows the bounds and the ball."""
    node = here.node
    return Node(node.program, node.after(node.solve(shift, here.exact))), 0.0


def zeroth_order(here: Settled, past: Past | None, shift: float) -> tuple[Node, float]:
    """The last optimum, changed as little as gives the quantity its new value."""
    node = here.node
    y, row = node.after(here.move), node.terms[1].gradient
    rising = shift * row > 0
    way = np.where(rising, node.x < node.space.upper, node.x > node.space.lower) * row / node.metric
    y[: len(row)] += shift * way / node.space.pair(row, way)
    return Node(node.program, y), 0.0


def first_order(here: Settled, past: Past | None, shift: float) -> tuple[Node, float]:
    """The straight line through the last two optima."""
    if past is None:
        return zeroth_order(here, past, shift)
    y = here.node.after(here.move)
    return Node(here.node.program, y + shift / past.shift * (past.y - y)), 0.0


def _velocity(node: Node, step: float, exact: bool) -> Array:
    """The change of the iterate over a step, at the rate that the bordered system gives here.

    With Fisher's matrix it includes the retraction, at the rate `γ = 1/step`. That has the sign of
    the direction of travel, and makes an Euler step a Gauss-Newton step.
    """
    if not exact:
        return node.after(node.solve(step)) - node.y
    # A short look ahead tells which constraints hold; the difference removes the retraction.
    ahead = node.solve(step / 4, True)
    return 4 * (node.after(ahead) - node.after(node.solve(0.0, True)))


def _size(node: Node, change: Array, exact: bool) -> float:
    """The length of a change of the iterate, in standard deviations."""
    dx = change[None, : node.space.size]
    return float(np.sqrt(abs(node.space.pair(node.system(exact).hessian(dx)[0], dx[0]))))


def _error(node: Node, local: Array, exact: bool) -> float:
    """The error of a step. Fisher's path also lags beside the profile, by less as `γ` grows."""
    return max(_size(node, local, exact), 0.0 if exact else decrement(node.solve()) / 2)


def ode(here: Settled, past: Past | None, shift: float, exact: bool) -> tuple[Node, float]:
    """An explicit step for the solved form, by Bogacki and Shampine's pair of orders 3 and 2."""
    node, slopes = here.node, [_velocity(here.node, shift, exact)]
    for weights in ([1 / 2], [0, 3 / 4], [2 / 9, 1 / 3, 4 / 9]):
        node = Node(node.program, here.node.y + np.dot(weights, slopes))
        slopes.append(_velocity(node, shift, exact))
    return node, _error(node, np.dot([-5 / 72, 1 / 12, 1 / 9, -1 / 8], slopes), exact)


def dae(here: Settled, past: Past | None, shift: float, exact: bool) -> tuple[Node, float]:
    """An implicit trapezoidal step, whose iteration matrix is the bordered one."""
    y, first = here.node.y, _velocity(here.node, shift, exact)
    guess = y + first
    if past is not None:  # the parabola through the point before
        ratio = shift / past.shift
        guess += ratio**2 * (past.y - y) - ratio * first
    node = Node(here.node.program, guess)
    enough = np.sqrt(node.program.tolerance) / 4
    for _ in range(4):
        defect = y + (first + _velocity(node, shift, exact)) / 2 - node.y
        if _size(node, defect, exact) <= enough:
            # Milne's estimate: the corrector's error is a known share of the predictor's.
            return node, _error(node, (node.y - guess) / 5, exact)
        # The retraction's own derivative is known, and keeps the iteration stable.
        node = Node(node.program, node.y + defect / (1.0 if exact else 1.5))
    return node, np.inf


class ProfileMethod(NamedTuple):
    """A stepper, and whether it uses the full Hessian."""

    stepper: Stepper
    exact: bool


METHODS = {
    "adaptive": ProfileMethod(predictor, False),
    "optimize0": ProfileMethod(zeroth_order, False),
    "optimize1": ProfileMethod(first_order, False),
    "hessian_ode": ProfileMethod(partial(ode, exact=True), True),
    "hessian_dae": ProfileMethod(partial(dae, exact=True), True),
    "fisher_ode": ProfileMethod(partial(ode, exact=False), False),
    "fisher_dae": ProfileMethod(partial(dae, exact=False), False),
}
