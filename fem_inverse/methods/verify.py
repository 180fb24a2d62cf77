"""Checks of derivatives against values: Taylor orders, the dot product test and symmetry."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.maps import Map
from fem_inverse.problem.problem import Problem
from fem_inverse.results.plot import Panel
from fem_inverse.results.result import Result, data_frame
from fem_inverse.runtime.arguments import real_array
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import Fields, record
from fem_inverse.spaces import Array, Seed

VALUE_ACCURACY = 1e-11
"""The accuracy of a value, relative to the terms that make it up: that of the nonlinear solves."""

LEAST_ORDERS = (1.85, 2.8)
"""The rates at which the remainders must fall. They tend to 2 and 3, or to 1 less with an error."""

ALGEBRA_TOLERANCE = 1e-8
"""The relative error that is allowed in transposes and in symmetry, which iterative solves have."""

STEPS = 0.1 * 0.5 ** np.arange(60)
"""The step lengths to try, in units of the unknowns' scales. Those that fail are passed over."""

FEWEST_STEPS, MOST_STEPS = 4, 14
"""How many steps are taken. After 14 halvings a third-order remainder has fallen by 10¹²."""

ROUNDING_MARGIN = 30
"""Steps end once a remainder is within this factor of rounding, as the next is 8 times smaller."""


def _with_verdict(found: Fields) -> Fields:
    """The fields of a Check, with a doubt for each test that they fail."""
    passed = {
        "gradient": found["gradient_order"] > LEAST_ORDERS[0],
        "Hessian": found["hessian_order"] > LEAST_ORDERS[1],
        "transpose": found["transpose_error"] < ALGEBRA_TOLERANCE,
        "symmetry": found["symmetry_error"] < ALGEBRA_TOLERANCE,
    }
    message = "the {} test fails. Mend that derivative, or move away from a kink".format
    failed = [test for test in passed if not passed[test]]
    return found | {"doubts": tuple(Doubt(t, message(t), "check_derivatives") for t in failed)}


@record("Check", from_format_1=_with_verdict)
class Check(Result):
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
        """Whether the derivatives agree with the values."""
        return self.converged

    def to_frame(self) -> Any:
        table = data_frame(self.remainders.T, self.steps, ["gradient", "Hessian"])
        return table.rename_axis("step")

    def panels(self) -> list[Panel]:
        table = self.to_frame()
        return [lambda axes: table.plot(ax=axes, loglog=True, marker="o", ylabel="remainder")]

    def lines(self) -> list[str]:
        orders = (self.gradient_order, self.hessian_order)
        first, second = (f"{order:.2f}" if np.isfinite(order) else "exact" for order in orders)
        rows = zip(self.steps, *self.remainders, strict=True)
        return [
            f"derivatives {'agree' if self.passed else 'DO NOT AGREE'} with the values",
            "    step  gradient   Hessian",
            *(f"{h:8.1e}  {a:8.1e}  {b:8.1e}" for h, a, b in rows),
            f"   order  {first:>8}  {second:>8}  (2 and 3 expected)",
            f"transpose error {self.transpose_error:.0e}",
            f"symmetry error {self.symmetry_error:.0e}",
        ]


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
        scales = _scales(problem, x)
    else:
        f, forward, w = problem, problem, problem.codomain.normal(rng)
        x, scales = real_array(x, "x"), f.domain.scales
    space, point = f.domain, f.at(x)
    # Both directions point the same way in every entry: up, or down from an upper bound.
    directions = (1 + 0.5 * np.tanh(space.normal(rng, 2))) * scales
    directions *= np.where(x >= space.upper, -1, 1)
    pullback, asymmetry, largest = point.pullback(w), 0.0, 0.0
    for exact in (False, True):
        dy, back = pullback.sweep(directions, exact)
        form = space.pair(back(np.zeros_like(dy)), directions)
        largest = max(largest, np.abs(form).max())  # the full Hessian's terms may cancel
        asymmetry = max(asymmetry, _ratio(form[0, 1] - form[1, 0], largest))
    change = lambda h: f.codomain.pair(w, f.at(x + h * directions[0]).value - point.value)
    size = f.codomain.pair(np.abs(w), np.abs(point.value))
    taylor = _taylor_test(change, size, space.pair(pullback.gradient, directions[0]), form[0, 0])
    transpose = _transpose_error(forward, x, directions[0], rng)
    found = taylor | {"transpose_error": transpose, "symmetry_error": asymmetry}
    ranks = problem.everyone if isinstance(problem, Problem) else space.comm
    check = Check(**_with_verdict(found), held_by=ranks)
    if show and ranks.rank == 0:
        print(check)
    return check


def _taylor_test(
    change: Callable[[float], float], size: float, slope: float, curvature: float
) -> Fields:
    """The steps, the remainders of the two Taylor polynomials, and the orders of those.

    Args:
        change: Gives the change of the value over a step of some length.
        size: The size of the value, which tells its rounding.
    """
    rows = []
    for h in STEPS:
        with suppress(SolveError):
            linear = change(h) - h * slope
            rounding = VALUE_ACCURACY * (size + abs(h * slope) + h * h * abs(curvature))
            rows.append([h, abs(linear), abs(linear - h * h * curvature / 2), rounding])
        at_rounding = len(rows) >= FEWEST_STEPS and rows[-1][2] < ROUNDING_MARGIN * rows[-1][3]
        if at_rounding or len(rows) == MOST_STEPS:
            steps, first, second, floor = np.array(rows).T
            found: Fields = {"steps": steps, "remainders": np.array([first, second])}
            found["gradient_order"] = _order(first, floor)
            return found | {"hessian_order": _order(second, floor)}
    raise SolveError("The model cannot be solved near this point. Check at another.")


def _transpose_error(f: Map, x: Array, direction: Array, rng: np.random.Generator) -> float:
    """The relative error in `w · (J dx) = (Jᵀ w) · dx`, for a random `w`."""
    point, w = f.at(x), f.codomain.normal(rng)
    pushed, pulled = point.tangent(direction), point.adjoint(w)
    mismatch = f.codomain.pair(w, pushed) - f.domain.pair(pulled, direction)
    return _ratio(mismatch, f.codomain.pair(np.abs(w), np.abs(pushed)))


def _scales(problem: Problem, x: Array) -> Array:
    """The size of a typical change of each entry, whatever the units of the unknowns.

    It is the scale of a Scalar, and a field's own size. An unknown that is zero has no size, so it
    takes the change at which its Gauss-Newton curvature makes up the cost.
    """
    space, scales, point = problem.space, problem.space.scales.copy(), problem.at(x)
    for name, parameter in problem.parameters.items():
        part, ones = space.slices[name], space.ones([name])
        if parameter.log:
            continue
        if parameter.block.distributed is None:
            unsized = ones * (problem.initial == 0) * (scales == 1)
        else:
            scales[part] = space.norm(ones * x)
            unsized = ones * (scales == 0)
        if space.any(unsized > 0):
            curvature = space.pair(point.gauss_newton(unsized), unsized)
            scale = np.sqrt(max(abs(point.value), 1) / curvature) if curvature > 0 else 1.0
            scales[unsized > 0] = scale
    return scales


def _ratio(error: float, size: float) -> float:
    return float(abs(error) / size) if size else float(abs(error))


def _order(remainders: Array, floor: Array) -> float:
    """The rate at the shortest steps that rounding has not yet spoiled."""
    clear = remainders[remainders > floor]
    return float(np.log2(clear[-2] / clear[-1])) if len(clear) > 1 else np.inf
