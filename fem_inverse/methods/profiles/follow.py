"""Following one branch of a profile from the optimum until something ends it."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.optimize.constrained.bordered import Move
from fem_inverse.optimize.constrained.program import ANYWHERE, RADIUS, HeldValue, Node
from fem_inverse.optimize.constrained.search import Settled, decrement, lower_node, settle
from fem_inverse.problem.objective import small_blocks
from fem_inverse.results.run import Run
from fem_inverse.spaces import Vector

from .arms import Arms
from .quantities import Quantity, scalars
from .results import Branch, crossing
from .steppers import Past, ProfileMethod

STRIDE = 1.05
"""The aim for one step, in standard deviations: in the root of twice the rise of the cost."""
AIM_BEYOND, MOST_BEYOND = 0.04, 0.15
"""The last point aims this far past the threshold, in standard deviations, and may lie at most this
far past it. So close to a computed point, the interpolation error of the end is negligible."""
CORRECTIONS = 100
"""The most Newton steps for one point. After that, a shorter step along the profile is cheaper."""
ARM_CORRECTIONS = 20
"""The most for a point that starts beside the profile, in search of another arm."""
FAR = 1e6
"""A profile is flat if it is still below the threshold this factor beyond both fit and start."""
MATTERS = 0.05
"""A constraint is named as holding a point if relaxing it would lower the cost by this much."""
MOST_WASTED = 800
"""A branch is given up once so many corrections have led to no point."""
STALLED = (
    "its steps keep failing, as they do where a quantity hardly responds to the unknowns or has "
    "reached a limit of its own. Use sample"
)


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
    """The distance from the optimum, in standard deviations, at which the cost has this rise."""
    return float(np.sqrt(2 * max(rise, 0.0)))


def _sizes(node: Node) -> Vector:
    """The typical change of each entry of `x`, in its own units."""
    return node.space.scales * np.sqrt(node.space.weights / node.metric)


class Follower:
    """Chooses the steps of one branch, and accepts only points that are optimal. Collective.

    Args:
        sign: -1 for the branch on which the quantity falls, else 1.
        goal: The rise of the cost that must be crossed.
        run: The run that is told of each step, so that it can answer SIGTERM.
    """

    wasted = 0
    """The corrections that have been spent on steps that then failed."""

    def __init__(
        self,
        origin: Node,
        quantity: Quantity,
        sign: int,
        method: ProfileMethod,
        goal: float,
        run: Run,
    ) -> None:
        self.run = run
        self.quantity, self.sign, self.method, self.goal = quantity, sign, method, goal
        self.program, self.space = origin.program, origin.space
        # The full Hessian gives the first direction, so every method starts along the profile.
        self.origin = self.here = Settled(origin, origin.solve(exact=True), "", [], True)
        self.least = origin.value + self.origin.move.change
        self.rows = [self._row(self.origin)]
        self.past: Past | None = None
        self.target, self.probing = ANYWHERE, False
        row = origin.terms[1].gradient
        self.scale = float(np.sqrt(self.space.pair(row / origin.metric, row)))
        self.bound = sign * np.inf
        if quantity.entry is not None:
            self.bound = (self.space.upper if sign > 0 else self.space.lower)[quantity.entry]

    def _row(self, point: Settled) -> _Row:
        node, move = point.node, point.move
        pressing = "" if point is self.origin else self._pressing(point)
        rise, corrections = node.value + move.change - self.least, max(len(point.history) - 1, 0)
        # The profile starts with a slope only if a constraint binds at the optimum.
        is_level = point is self.origin and not self.space.any(move.bound_multipliers != 0)
        slope = 0.0 if is_level else -move.multiplier
        return _Row(node.quantity, rise, slope, decrement(move), corrections, pressing, node.x)

    def _constraints(self, node: Node, move: Move, start: Move | None) -> dict[str, float]:
        """What the rise of the cost would lose if each constraint gave way by its own size.

        The constraints on a field bind almost always, so they count only beyond a tenth of the
        rise. With `start`, the move at the optimum, only the growth of each multiplier counts.
        """
        space, program, own = self.space, self.program, self.quantity.entry
        force = np.abs(move.bound_multipliers) - (np.abs(start.bound_multipliers) if start else 0.0)
        force *= np.minimum(_sizes(node), space.upper - space.lower)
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
                shares[f"the bounds of {name}"] = space.pair(force, space.ones([name])) - usual
        if program.limit is not None:
            weight = move.weight - (start.weight if start else program.least)
            shares["the Ivanov ball"] = 2 * weight * program.limit - usual
        return shares

    def _pressing(self, point: Settled) -> str:
        """The constraints on which the position of this point depends."""
        shares = self._constraints(point.node, point.move, self.origin.move)
        return " and ".join(name for name, share in shares.items() if share > MATTERS)

    def follow(self, std: float, max_points: int, arms: Arms | None = None) -> Branch:
        """The branch, given the standard deviation of the quadratic approximation.

        Probing plateaus and ridges is dear, so at first only the last point is probed. If that
        finds a lower cost, the branch is followed again with probes at every point.
        """
        branch = self._walk(std, max_points)
        origin = self.origin.node.x
        if branch.ending == "threshold" and lower_node(*self.here[:2], self.target, origin):
            self.here, self.rows, self.past, self.probing = self.origin, self.rows[:1], None, True
            branch = self._walk(std, max_points)
        while arms and branch.ending == "threshold" and (lower := self._lower_arm(arms)):
            self.here, self.rows[-1], self.past = lower, self._row(lower), None
            branch = self._walk(std, max_points)
        return branch

    def _lower_arm(self, arms: Arms) -> Settled | None:
        """A point that has the quantity of the last one, and is below the threshold."""
        program, held = self.program, HeldValue(self.rows[-1].value, self.target.slack / 100)
        end = self.here.node
        for x in arms.starts(end.x, self.quantity.entry, end.terms[1].gradient):
            with suppress(SolveError), np.errstate(all="ignore"):
                node = Node(program, program.pack(x))
                point = settle(node, held, False, ARM_CORRECTIONS, probing=False)
                if not point.failure and self._row(point).rise < self.goal - MATTERS:
                    return point
        return None

    def _walk(self, std: float, max_points: int) -> Branch:
        """A rejected step is shortened until it is a negligible part of the way so far."""
        longest = RADIUS * self.scale
        if not self.scale:
            return self._end("failure", "the quantity does not change at the optimum")
        while True:
            self.run.step(steps=0)
            last, first = self.rows[-1], self.rows[0]
            if last.rise >= self.goal:
                return self._end("threshold")
            room = self._room(last.value)
            # The bound counts as reached once the distance from it is only rounding error.
            if self.sign * (self.bound - last.value) <= 1e-12 * min(self.scale, room):
                own, entry = self.program.problem.space, self.quantity.entry
                if self.bound in (own.lower[entry], own.upper[entry]):
                    return self._end("bound", "bound reached")
                return self._end("other bound", "it cannot pass the Ivanov bound")
            if self._is_flat():
                return self._end("flat", "the data do not limit it")
            if len(self.rows) >= max_points:
                return self._end("failure", f"max_points={max_points} came first")
            if self.wasted > MOST_WASTED:
                return self._end("failure", STALLED)
            length = min(self._length(std), longest, room, abs(self.bound - last.value))
            # A step is negligible at a ten-thousandth of the way so far or, at the start, at the
            # accuracy of the solves. On the way back from a runaway it may have to be shorter.
            shortest = max(1e-9 * self.scale, 1e-4 * abs(last.value - first.value))
            shortest = min(shortest, 1e-6 * room, length)
            for _ in range(40):
                point, factor, verdict = self._try(length)
                if point is not None or (length := factor * length) < shortest:
                    break
            if point is None:
                return self._end(*verdict)
            self.past = Past(self.here.node.after(self.here.move), last.value - point.node.quantity)
            self.rows.append(self._row(point))
            self.here, longest = point, factor * length

    def _room(self, value: float) -> float:
        """The longest step for an unknown that is on its way back from far beyond its start.

        It falls by at most a factor of ten, or it would step over all values of the usual size.
        """
        entry, problem = self.quantity.entry, self.program.problem
        if entry is None or self.quantity.log or self.sign * value > 0:
            return np.inf
        usual = max(abs(problem.initial[entry]), self.space.scales[entry])
        return 0.9 * abs(value) if abs(value) > 10 * usual else np.inf

    def _end(self, kind: str, detail: str = "") -> Branch:
        *numbers, pressing, x = zip(*self.rows, strict=True)
        value, rise, slope, optimality, corrections = map(np.array, numbers)
        return Branch(
            value, rise, slope, optimality, corrections, list(pressing), np.array(x), kind, detail
        )

    def _is_flat(self) -> bool:
        """Whether the branch has gone so far that the data can be said not to limit it.

        The distance counts from the start as well as from the fit. A fit that has run away lies far
        out on a plateau, and its one closed end is on the way back.
        """
        first, last, entry = self.rows[0], self.rows[-1], self.quantity.entry
        problem = self.program.problem
        ends = np.sort([first.x, problem.initial], axis=0)
        sizes = FAR * np.maximum(_sizes(self.origin.node), np.abs(first.x))
        limits = np.where(problem.natural.logs, np.log(FAR), sizes)
        is_far = np.abs(last.x - np.clip(last.x, *ends)) > limits
        if entry is not None:
            return bool(is_far[entry]) and np.isinf(self.bound)
        if abs(last.value - first.value) > FAR * max(self.scale, abs(first.value)):
            return True
        # A prediction may tend to a limit while an unknown runs away.
        is_level = abs(last.rise - self.rows[-2:][0].rise) <= self.program.tolerance
        return is_level and self.space.any(is_far)

    def _aim(self) -> float:
        """The root that the next point should have: equal strides to just past the goal."""
        root, goal = _root(self.rows[-1].rise), _root(self.goal) + AIM_BEYOND
        # A stride may be a fifth longer to save a point. The tiny term breaks exact ties.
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
        """Try a step of this length along the profile.

        Returns:
            The next point, or None if the step is rejected; the factor by which the length should
            change; and how the branch ends if no shorter step succeeds either.
        """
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
            self.target = HeldValue(last.value + shift, length / 4)
            point = settle(node, self.target, self.method.exact, CORRECTIONS, probing=self.probing)
        except SolveError as error:
            return None, 0.4, ("failure", str(error))
        if point.failure:
            self.wasted += len(point.history)
            return None, 0.4, ("failure", point.failure)
        new = self._row(point)
        moved = new.value - last.value
        if not moved * shift > 0:
            return None, 0.4, ("failure", "the quantity cannot be moved further")
        # The rise must agree with the trapezoidal rule on the slopes. It does not where
        # a cubic would not follow the profile, as at a kink.
        defect = abs(new.rise - last.rise - moved * (new.slope + last.slope) / 2)
        limit = 3 * np.sqrt(self.program.tolerance)
        # Where a valley ends, even a short step falls into a lower one, which is then followed.
        fell = new.rise < last.rise and abs(moved) * max(abs(new.slope), abs(last.slope)) < limit
        if defect > limit and not fell and new.rise > -self.goal:
            return None, 0.5, ("failure", failure)
        if _root(new.rise) > _root(self.goal) + MOST_BEYOND:
            values, rises, slopes = np.array([last[:3], new[:3]]).T
            nearer = crossing(values, rises, slopes, (_root(self.goal) + AIM_BEYOND) ** 2 / 2)
            return None, np.clip((nearer - last.value) / shift, 0.1, 0.95), ("failure", failure)
        return point, factor if len(point.history) <= 6 else min(factor, 1.5), ("", "")
