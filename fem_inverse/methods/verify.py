"""Checks of derivatives against values: Taylor orders, the dot product test and symmetry."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map
from fem_inverse.problem.problem import Problem
from fem_inverse.spaces import Array, Seed, Space

NOISE = 1e-11  # the accuracy of a value, relative to the terms that make it up


@dataclass(frozen=True, eq=False, repr=False)
class Check:
    """The result of `check_derivatives`.

    Attributes:
        steps: The step lengths.
        remainders: What the first- and the second-order Taylor polynomial leave, in two rows.
        gradient_order, hessian_order: The rates at which these fall, to be 2 and 3. Infinite where
            only rounding is left, as for a linear or a quadratic function.
        transpose_error: The relative error in `w · (J dx) = (Jᵀ w) · dx`.
        symmetry_error: The relative error in `a · H b = b · H a`, the worse of full Hessian and
            Gauss-Newton.
    """

    steps: Array
    remainders: Array
    gradient_order: float
    hessian_order: float
    transpose_error: float
    symmetry_error: float

    @property
    def passed(self) -> bool:
        orders = self.gradient_order > 1.85 and self.hessian_order > 2.8
        return orders and max(self.transpose_error, self.symmetry_error) < 1e-8

    def __repr__(self) -> str:
        orders = (self.gradient_order, self.hessian_order)
        first, second = (f"{order:.2f}" if np.isfinite(order) else "exact" for order in orders)
        rows = zip(self.steps, *self.remainders, strict=True)
        return "\n".join(
            [
                f"Derivatives {'agree' if self.passed else 'DO NOT AGREE'} with the values.",
                "      step  gradient   Hessian",
                *(f"  {h:8.1e}  {a:8.1e}  {b:8.1e}" for h, a, b in rows),
                f"     order  {first:>8}  {second:>8}  (2 and 3 expected)",
                f"  transpose error {self.transpose_error:.0e}",
                f"  symmetry error {self.symmetry_error:.0e}",
            ]
        )


def check_derivatives(
    problem: Problem | Map, x: Any = None, *, seed: Seed = 0, show: bool = True
) -> Check:
    """Test the derivatives of a problem, or of any Map, in random directions. Collective.

    Args:
        x: Where to test: a flat vector or, for a problem, values by name; by default its start.
        show: Print the outcome on rank 0.
    """
    rng = np.random.default_rng(seed)
    if isinstance(problem, Problem):
        x, f, forward, w = problem.vector(x), problem.cost, problem.forward, np.ones(1)
    else:
        f, forward, w = problem, problem, problem.codomain.normal(rng)
    space, point = f.domain, f.at(x)
    directions = (1 + 0.5 * np.tanh(space.normal(rng, 2))) * _scales(problem, space, x)
    directions *= np.where(x >= space.upper, -1, 1)
    pullback, asymmetry = point.pullback(w), 0.0
    for exact in (False, True):
        dy, back = pullback.sweep(directions, exact)
        form = space.pair(back(np.zeros_like(dy)), directions)
        asymmetry = max(asymmetry, _ratio(form[0, 1] - form[1, 0], np.abs(form).max()))
    value, slope = f.codomain.pair(w, point.value), space.pair(pullback.gradient, directions[0])
    size = f.codomain.pair(np.abs(w), np.abs(point.value))
    steps, remainders = [], []
    for h in 0.1 * 0.5 ** np.arange(60):
        try:
            change = f.codomain.pair(w, f.at(x + h * directions[0]).value) - value
        except SolveError:
            continue
        steps.append(h)
        remainders.append(np.abs([change - h * slope, change - h * slope - h * h * form[0, 0] / 2]))
        floor = NOISE * (
            size + np.abs(np.array(steps) * slope) + np.square(steps) * abs(form[0, 0])
        )
        if len(steps) >= 4 and (remainders[-1][1] < 30 * floor[-1] or len(steps) == 14):
            break
    if len(steps) < 4:
        raise SolveError("The model cannot be solved near this point. Check at another.")
    table = np.array(remainders).T
    readings, load = forward.at(x), forward.codomain.normal(rng)
    pushed, pulled = readings.tangent(directions[0]), readings.adjoint(load)
    mismatch = forward.codomain.pair(load, pushed) - space.pair(pulled, directions[0])
    transpose = _ratio(mismatch, forward.codomain.pair(np.abs(load), np.abs(pushed)))
    check = Check(
        np.array(steps),
        table,
        _order(table[0], floor),
        _order(table[1], floor),
        transpose,
        asymmetry,
    )
    if show and space.comm.rank == 0:
        print(check)
    return check


def _scales(problem: Problem | Map, space: Space, x: Array) -> Array:
    """Typical changes. That of a field in the user's units is its own size, unless it is zero."""
    scales = space.scales.copy()
    for name, parameter in problem.parameters.items() if isinstance(problem, Problem) else ():
        if parameter.block.distributed is not None and not parameter.log:
            part = space.slices[name]
            scales[part] = space.norm(space.join({name: x[part]})) or 1.0
    return scales


def _ratio(error: float, size: float) -> float:
    return float(abs(error) / size) if size else float(abs(error))


def _order(remainders: Array, floor: Array) -> float:
    """The rate at the shortest steps that rounding has not yet spoiled."""
    clear = remainders[remainders > floor]
    return float(np.log2(clear[-2] / clear[-1])) if len(clear) > 1 else np.inf
