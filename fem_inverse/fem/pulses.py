"""Brief pulses in the parts of a form that depend on the time alone, however they are written.

No sampling is sure to meet a pulse. But the argument of its `exp`, `tanh`, power or quotient varies
slowly, and its size has an extreme where the pulse is. Those extremes are easy to find.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from ufl import classes

from fem_inverse.spaces import Array

from .forms.pointwise import evaluate, is_leaf, nodes
from .forms.symbolic import Expr

SHAPING = (classes.Exp, classes.Tanh, classes.Erf, classes.Cosh, classes.Power, classes.Division)
"""The functions that can make a brief pulse of a slow argument."""
SAMPLES, ZOOM, ZOOMS = 4097, 16, 4
"""An argument is sampled at so many even times. Each extreme is then sampled this much more finely,
so many times over."""
SAME_TIME = 1e-6
"""Two times that are closer than this share of the span are taken for one."""
WINDOW, WINDOW_SAMPLES = 1 / 16, 33
"""A pulse is compared with so many values within this share of the span on either side."""
OUTSTANDING, FAINT = 4.0, 1e-9
"""It must differ from their median by this multiple of what they typically do, which no sine does,
and by more than this share of its size."""


def brief_pulses(integrand: Expr, t: Expr, numbers: Mapping[Expr, Any], grid: Array) -> Array:
    """The grid with a further time in each brief pulse of an integrand that has none.

    Args:
        numbers: The values of the Constants that do not change in time.
    """
    given = {symbol: np.asarray(value, float)[None] for symbol, value in numbers.items()}
    span = grid[-1] - grid[0]

    def at(expression: Expr, times: Array) -> Array:
        inside = times.clip(grid[0], grid[-1]).ravel()
        return np.resize(evaluate(expression, given | {t: inside}), times.shape)

    for whole in _functions_of_time(integrand, t, given):
        shaping = (node for node in nodes(whole) if isinstance(node, SHAPING))
        for argument in dict.fromkeys(part for node in shaping for part in node.ufl_operands):
            times = _extremes(lambda times, own=argument: abs(at(own, times)), grid[0], span)
            offsets = WINDOW * span * np.linspace(0, 1, WINDOW_SAMPLES)
            # The mean of both sides leaves out any trend on which the pulse stands.
            even = (at(whole, times[:, None] + offsets) + at(whole, times[:, None] - offsets)) / 2
            apart = abs(even - np.median(even, axis=1, keepdims=True))
            least = OUTSTANDING * np.median(apart, axis=1) + FAINT * abs(even[:, 0])
            for time in times[apart[:, 0] > least]:
                if abs(grid - time).min() > SAME_TIME * span:
                    grid = np.union1d(grid, time)
    return grid


def _functions_of_time(integrand: Expr, t: Expr, known: Mapping[Expr, Any]) -> Iterator[Expr]:
    """The largest scalar parts of an integrand that hold the time, and else only known numbers."""
    leaves: dict[Expr, set[Expr]] = {}
    for node in nodes(integrand):
        parts = (leaves[part] for part in node.ufl_operands)
        leaves[node] = {node} - known.keys() if is_leaf(node) else set().union(*parts)
    stack, seen = [integrand], set()
    while stack:
        node = stack.pop()
        if node in seen or is_leaf(node) or t not in leaves[node]:
            continue
        seen.add(node)
        if leaves[node] == {t} and _is_number(node):
            yield node
        else:
            stack += node.ufl_operands


def _is_number(node: Expr) -> bool:
    return not (isinstance(node, classes.Condition) or node.ufl_shape or node.ufl_free_indices)


def _extremes(function: Any, start: float, span: float) -> Array:
    """The times of the local minima and maxima of a function that takes arrays."""
    times = start + span * np.linspace(0, 1, SAMPLES)
    with np.errstate(invalid="ignore"):
        slopes = np.sign(np.diff(function(times)))
    moving = np.flatnonzero(abs(slopes) > 0)
    turns = moving[:-1][slopes[moving[1:]] != slopes[moving[:-1]]]
    found, signs, reach = times[turns + 1], slopes[turns, None], span / (SAMPLES - 1)
    for _ in range(ZOOMS if len(found) else 0):
        nearby = found[:, None] + reach * np.linspace(-1, 1, 2 * ZOOM + 1)
        best = np.nan_to_num(signs * function(nearby), nan=-np.inf).argmax(axis=1)
        found, reach = nearby[np.arange(len(found)), best], reach / ZOOM
    return found
