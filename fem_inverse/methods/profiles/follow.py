"""Following one branch of a profile from the optimum until something ends it."""

from typing import NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.constrained.bordered import Move
from fem_inverse.optimize.constrained.program import RADIUS, HeldValue, Node
from fem_inverse.optimize.constrained.search import Settled, decrement, settle
from fem_inverse.problem.objective import small_blocks
from fem_inverse.spaces import Vector

from .quantities import Quantity, scalars
from .results import Branch, crossing
from .steppers import Method, Past

STRIDE = 1.05
"""The aim for one step, in standard deviations: in the root of twice the rise of the cost."""
CORRECTIONS = 100
FAR = 1e6
"""A profile that is still below the threshold after a change by this factor is flat."""


class _Row(NamedTuple):
    """A point of a branch; see `Branch`."""

    value: float
    rise: float
    slope: float
    residual: float
    corrections: int
    pressing: str
    x: Vector


def _root(rise: float) -> float:
    return float(np.sqrt(2 * max(rise, 0.0)))


class Follower:
    """Chooses the steps of one branch, and accepts only points that are optimal. Collective.

    Args:
        sign: -1 for the branch on which the quantity falls, else 1.
        goal: The rise of the cost that must be crossed.
    """

    def __init__(
        self, origin: Node, quantity: Quantity, sign: int, method: Method, goal: float
    ) -> None:
        self.quantity, self.sign, self.method, self.goal = quantity, sign, method, goal
        self.program, self.space = origin.program, origin.space
        # The full Hessian gives the first direction, so every method starts along the profile.
        self.origin = self.here = Settled(origin, origin.solve(exact=True), "", [], True)
        self.least = origin.value + self.origin.move.change
        self.rows = [self._row(self.origin)]
        self.past: Past | None = None
        row = origin.terms[1].gradient
        self.scale = float(np.sqrt(self.space.pair(row / origin.metric, row)))
        self.bound = sign * np.inf
        if quantity.entry is not None:
            self.bound = (self.space.upper if sign > 0 else self.space.lower)[quantity.entry]

    def _row(self, point: Settled) -> _Row:
        node, move = point.node, point.move
        pressing = "" if point is self.origin else self._pressing(point)
        rise, corrections = node.value + move.change - self.least, max(len(point.history) - 1, 0)
        slope = 0.0 if point is self.origin and not self._held() else -move.multiplier
        return _Row(node.quantity, rise, slope, decrement(move), corrections, pressing, node.x)

    def _held(self) -> bool:
        """Whether a constraint binds at the optimum, so that the profile may start with a slope."""
        return self.space.any(self.origin.move.bound_multipliers != 0)

    def _constraints(self, node: Node, move: Move, start: Move | None) -> dict[str, float]:
        """What the rise of the cost would lose if each constraint gave way by its own size.

        The constraints on a field bind almost always, so they count for less.
        """
        space, program, own = self.space, self.program, self.quantity.entry
        force = np.abs(move.bound_multipliers) - (np.abs(start.bound_multipliers) if start else 0.0)
        sizes = space.scales * np.sqrt(space.weights / node.metric)
        force *= np.minimum(sizes, space.upper - space.lower)
        if own is not None:
            force[own] = 0.0
        shares = {
            f"the bound of {name}": float(force[other.entry])
            for name, other in scalars(program.problem).items()
        }
        usual = 0.1 * abs(move.multiplier * (node.quantity - self.origin.node.quantity))
        usual *= start is not None
        for name in space.blocks:
            if name not in small_blocks(space):
                shares[f"the bounds of {name}"] = space.pair(force, space.join({name: 1.0})) - usual
        if program.limit is not None:
            weight = move.weight - (start.weight if start else program.least)
            shares["the Ivanov ball"] = 2 * weight * program.limit - usual
        return shares

    def _pressing(self, point: Settled) -> str:
        """The constraints on which the position of this point depends."""
        shares = self._constraints(point.node, point.move, self.origin.move)
        return " and ".join(name for name, share in shares.items() if share > 0.05)

    def follow(self, std: float, max_points: int) -> Branch:
        """The branch, given the standard deviation of the quadratic approximation."""
        longest = RADIUS * self.scale
        if not self.scale:
            return self._end("failure", "the quantity does not change at the optimum")
        while True:
            last, first = self.rows[-1], self.rows[0]
            if last.rise >= self.goal:
                return self._end("threshold")
            if self.sign * (self.bound - last.value) <= 1e-12 * self.scale:
                own, entry = self.program.problem.space, self.quantity.entry
                if self.bound in (own.lower[entry], own.upper[entry]):
                    return self._end("bound", "bound reached")
                return self._end("other bound", "it cannot pass the Ivanov bound")
            if self._is_flat():
                return self._end("flat", "the data do not limit it")
            if len(self.rows) >= max_points:
                return self._end("failure", f"max_points={max_points} came first")
            length = min(self._length(std), longest, abs(self.bound - last.value))
            shortest = max(1e-9 * self.scale, 1e-4 * abs(last.value - first.value))
            shortest = min(shortest, length)
            for _ in range(40):
                point, factor, verdict = self._try(length)
                if point is not None or (length := factor * length) < shortest:
                    break
            if point is None:
                return self._end(*verdict)
            self.past = Past(self.here.node.after(self.here.move), last.value - point.node.quantity)
            self.rows.append(self._row(point))
            self.here, longest = point, factor * length

    def _end(self, kind: str, detail: str = "") -> Branch:
        *numbers, pressing, x = zip(*self.rows, strict=True)
        value, rise, slope, optimality, corrections = map(np.array, numbers)
        return Branch(
            value, rise, slope, optimality, corrections, list(pressing), np.array(x), kind, detail
        )

    def _is_flat(self) -> bool:
        first, last = self.rows[0], self.rows[-1]
        if self.quantity.entry is not None and np.isfinite(self.bound):
            return False
        far = np.log(FAR) if self.quantity.log else FAR * max(self.scale, abs(first.value))
        if abs(last.value - first.value) > far:
            return True
        if self.quantity.entry is not None or len(self.rows) < 2:
            return False
        # A prediction may tend to a limit while an unknown runs away.
        sizes = FAR * np.maximum(self.space.scales, np.abs(first.x))
        limits = np.where(self.program.problem.natural.logs, np.log(FAR), sizes)
        level = abs(last.rise - self.rows[-2].rise) <= self.program.tolerance
        return level and self.space.any(np.abs(last.x - first.x) > limits)

    def _aim(self) -> float:
        """The root that the next point should have: equal strides to just past the goal."""
        root, goal = _root(self.rows[-1].rise), _root(self.goal) + 0.04
        return root + (goal - root) / np.ceil((goal - root) / STRIDE - 0.2 + 1e-9).clip(1)

    def _length(self, std: float) -> float:
        """The step that should reach the aim, since the root is nearly linear in the quantity."""
        last, root = self.rows[-1], _root(self.rows[-1].rise)
        slope, stride = self.sign * last.slope, self._aim() - root
        if len(self.rows) == 1:
            return np.fmin(std * stride, stride**2 / 2 / slope if slope > 0 else np.inf)
        if root < 0.2 or slope <= 0:
            return np.inf
        # A parabola for the quantity as a function of the root, through the point before.
        rate, back = root / slope, _root(self.rows[-2].rise) - root
        bend = (-abs(last.value - self.rows[-2].value) - rate * back) / max(back**2, 0.01)
        return float(stride * np.clip(rate + bend * stride, rate / 2, 2 * rate))

    def _try(self, length: float) -> tuple[Settled | None, float, tuple[str, str]]:
        """The next point or None, a factor for the length, and the verdict if none is found."""
        here, last, shift = self.here, self.rows[-1], self.sign * length
        room, failure = self._aim() ** 2 / 2 - last.rise, "the profile jumps here"
        try:
            model = here.node.solve(shift, here.exact)
            if not model.feasible:
                shares = self._constraints(here.node, model, None)
                names = [n for n, s in shares.items() if s > 1e-3 * max(shares.values())]
                return None, 0.5, ("other bound", f"it cannot pass {' and '.join(names)}")
            if (rise := model.change - here.move.change) > 3 * room:
                return None, max(0.25, np.sqrt(room / rise)), ("failure", failure)
            node, error = self.method.stepper(here, self.past, shift)
            allowed = np.sqrt(2 * self.program.tolerance) / 2
            factor = min(4.0, 0.9 * (allowed / max(error, 1e-300)) ** (1 / 3))
            if error > allowed:
                return None, max(factor, 0.3), ("failure", "the integration step became too short")
            target = HeldValue(last.value + shift, length / 4)
            point = settle(node, target, self.method.exact, CORRECTIONS)
        except SolveError as error:
            return None, 0.4, ("failure", str(error))
        if point.failure:
            return None, 0.4, ("failure", point.failure)
        new = self._row(point)
        moved = new.value - last.value
        if not moved * shift > 0:
            return None, 0.4, ("failure", "the quantity cannot be moved further")
        # The trapezoidal rule fails where a cubic would not follow the profile, as at a kink.
        defect = abs(new.rise - last.rise - moved * (new.slope + last.slope) / 2)
        limit = 3 * np.sqrt(self.program.tolerance)
        # Where a valley ends, even a short step falls into a lower one, which is then followed.
        fell = new.rise < last.rise and abs(moved) * max(abs(new.slope), abs(last.slope)) < limit
        if defect > limit and not fell and new.rise > -self.goal:
            return None, 0.5, ("failure", failure)
        if _root(new.rise) > _root(self.goal) + 0.15:
            values, rises, slopes = np.array([last[:3], new[:3]]).T
            nearer = crossing(values, rises, slopes, (_root(self.goal) + 0.04) ** 2 / 2)
            return None, np.clip((nearer - last.value) / shift, 0.1, 0.95), ("failure", failure)
        return point, factor if len(point.history) <= 6 else min(factor, 1.5), ("", "")
