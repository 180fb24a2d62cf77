"""Rules that choose a weight from the fits at some. Each says when it finds none."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from fem_inverse.errors import SolveError

from .tikhonov import Solution, Tikhonov

RULES = ("evidence", "self_consistent", "a_priori", "discrepancy", "gcv", "l_curve")
TOLERANCE = 1e-4
"""The relative accuracy of a weight."""


class NoAnswer(Exception):
    """A rule has found no weight. The arguments are the weight at which it stopped, and why."""


@dataclass(frozen=True)
class Rule:
    """A rule with its options, which are those of `choose_weight`.

    Attributes:
        estimated: Whether the noise level is unknown.
    """

    name: str
    bounds: tuple[float, float] | None = None
    start: float | None = None
    sigma: float | None = None
    norm: float | None = None
    decay: float | None = None
    safety: float = 1.0
    seed: int = 0
    estimated: bool = False

    def __post_init__(self) -> None:
        if self.name not in RULES:
            raise ValueError(f"There is no rule {self.name!r}. Choose one of {RULES}.")
        for option in ("start", "sigma", "norm", "decay", "safety"):
            if (value := getattr(self, option)) is not None and not 0 < value < np.inf:
                raise ValueError(f"{option} must be a positive number, not {value}.")
        if self.bounds is not None and not 0 < self.bounds[0] < self.bounds[1] < np.inf:
            raise ValueError(f"bounds must be two positive weights, rising, not {self.bounds}.")
        if self.name == "a_priori" and self.norm is None:
            raise ValueError(
                "The a-priori rule needs norm=, the norm of the true solution. Where that is not "
                'known, use rule="self_consistent".'
            )

    def __call__(self, family: Tikhonov) -> tuple[float, bool]:
        return Search(self, family).run()[:2]


@dataclass
class Search:
    """One use of a rule. Collective.

    Attributes:
        path: What was found at each weight that was tried, in order.
        tick: Called after each fit.
    """

    rule: Rule
    family: Tikhonov
    tick: Callable[[], Any] = lambda: None
    path: list[dict[str, Any]] = field(default_factory=list)

    def run(self) -> tuple[float, bool, str]:
        """The weight, whether it meets the rule, and why the search ended."""
        try:
            weight, reason = getattr(self, self.rule.name)()
        except NoAnswer as failure:
            return float(failure.args[0]), False, failure.args[1]
        return float(weight), True, reason

    @property
    def bounds(self) -> tuple[float, float]:
        return self.rule.bounds or (1e-12 * self.family.scales[0], 1e4 * self.family.scales[1])

    @property
    def sigma(self) -> float:
        return self.rule.sigma or self.family.sigma

    @property
    def decay(self) -> float:
        """α, where the squared singular values fall like k^-α."""
        if self.rule.decay is not None:
            return self.rule.decay
        unknowns: list[Any] = [self.family.problem.parameters[n] for n in self.family.names]
        dimensions = {p.space.mesh.topology.dim for p in unknowns if hasattr(p, "space")}
        if len(dimensions) != 1:
            raise ValueError(
                "This rule needs decay=α, where the squared singular values fall like k^-α. Only "
                'for a field has it a default. rule="gcv" needs none.'
            )
        return 4 / dimensions.pop()

    def _fit(self, weight: float, rough: bool = False) -> Solution:
        try:
            solution = self.family.solve(weight, rough)
        except SolveError as error:
            if not self.path:
                raise
            cause = f"the fit at the weight {weight:.3g} failed: {error}"
            raise NoAnswer(self.path[-1]["weight"], cause) from None
        if not solution.converged and not (rough and self.family.linear):
            raise NoAnswer(weight, f"the fit at the weight {weight:.3g} did not converge")
        self.tick()
        return solution

    def _record(self, solution: Solution, **more: float) -> None:
        kept = ("weight", "residual", "norm", "converged")
        self.path.append({name: getattr(solution, name) for name in kept} | more)

    def _end(self, weight: float, what: str) -> NoAnswer:
        side = "lower" if weight < np.sqrt(np.prod(self.bounds)) else "upper"
        remedy = "Widen bounds=, or try" if self.rule.bounds else "Check the data, or try"
        if side == "lower" and not self.rule.bounds:
            remedy = "Very precise readings need lower bounds=. Otherwise check the data, or try"
        where = f"at the {side} end of the search, {weight:.3g}"
        return NoAnswer(weight, f"{what} {where}. {remedy} another rule.")

    def _balance(self, sigma: float, norm: float) -> float:
        """The weight at which the bounds on bias and on variance are equal."""
        ratio = sigma / np.sqrt(self.family.count) / norm if norm else np.inf
        return float(ratio ** (2 / (1 + 1 / self.decay)))

    def a_priori(self) -> tuple[float, str]:
        weight = self._balance(self.sigma, self.rule.norm or 0.0)
        if self.rule.bounds and not self.bounds[0] <= weight <= self.bounds[1]:
            raise self._end(
                np.clip(weight, *self.bounds), f"the rule gives {weight:.3g}, but stops"
            )
        return weight, "it balances the bounds on bias and variance"

    def self_consistent(self) -> tuple[float, str]:
        usual = self.family.count ** (-1 / (1 + 1 / self.decay))
        weight = float(np.clip(self.rule.start or usual * self.family.scales[0], *self.bounds))
        for _ in range(200):
            # Far from the fixed point, a fit that is stopped early points the way as well.
            solution = self._fit(weight, rough=True)
            self._record(solution)
            wanted = self._balance(solution.residual, solution.norm)
            if solution.converged and abs(wanted / weight - 1) <= TOLERANCE:
                return weight, f"the weight repeats itself after {len(self.path)} steps"
            previous, weight = weight, float(np.clip(wanted, *self.bounds))
            if solution.converged and weight == previous:
                raise self._end(weight, "the iteration finds no fixed point, and runs out")
        raise NoAnswer(weight, f"the iteration has not settled after {len(self.path)} steps")

    def _trace(self, weight: float) -> float:
        if np.isnan(trace := self.family.trace(weight, self.rule.seed)):
            raise NoAnswer(weight, f"the trace at the weight {weight:.3g} did not converge")
        return trace

    def _root(self, excess: Callable[[float], float], failure: Callable[[bool], str]) -> float:
        """The weight at which `excess`, which rises with its logarithm, is zero.

        Args:
            failure: What to say if it stays above zero, or below.
        """
        from scipy.optimize import brentq

        ends = np.log(self.bounds)
        t = np.clip(np.log(self.rule.start or self.family.scales[1] / 100), *ends)
        above = excess(t) > 0
        while (further := np.clip(t + np.log(0.1 if above else 10), *ends)) != t:
            if (excess(further) > 0) != above:
                return float(np.exp(brentq(excess, t, further, xtol=TOLERANCE)))
            t = further
        raise self._end(np.exp(t), failure(above))

    def discrepancy(self) -> tuple[float, str]:
        target = self.rule.safety * self.sigma

        def excess(t: float) -> float:
            self._record(solution := self._fit(float(np.exp(t))))
            return solution.residual / target - 1

        def failure(above: bool) -> str:
            state = f"{self.path[-1]['residual']:.4g}, {'above' if above else 'below'}"
            return f"the target {target:.4g} cannot be reached: the residual is still {state} it,"

        reason = f"the residual equals {self.rule.safety:g} times the noise"
        return self._root(excess, failure), reason

    def evidence(self) -> tuple[float, str]:
        """MacKay's condition: twice the penalty equals the number of directions that it shares."""
        count, top = self.family.count, 1e5 * self.family.scales[1]
        self._fit(top)
        unpenalised = self._trace(top)  # such as a seminorm's constant, or another unknown

        @cache
        def excess(t: float) -> float:
            solution = self._fit(weight := float(np.exp(t)))
            trace, variance = self._trace(weight), self.sigma**2
            if self.rule.estimated:
                variance = count * solution.residual**2 / max(count - trace, 1e-9)
            self._record(solution, trace=trace)
            found, expected = count * weight * solution.norm**2, variance * (trace - unpenalised)
            return (found - expected) / (found + abs(expected) or 1.0)

        def failure(above: bool) -> str:
            cause = "leave no noise" if above else "show no signal"
            return f"the readings {cause}: their marginal likelihood still rises"

        return self._root(excess, failure), "the readings' marginal likelihood is greatest there"

    def gcv(self) -> tuple[float, str]:
        count = self.family.count

        def score(weight: float) -> float:
            solution, trace = self._fit(weight), self._trace(weight)
            # Once the fit all but interpolates, the score is 0/0.
            spare = count - trace
            value = (count * solution.residual / spare) ** 2 if spare > 0.1 else np.inf
            self._record(solution, trace=trace, gcv=value)
            return value

        def past(best: dict, last: dict) -> bool:
            # Among the first few modes, one without signal may make a false minimum.
            doubled = last["trace"] > min(2 * best["trace"] + 10, count - 0.1)
            return doubled or (best["trace"] > 10 and last["weight"] < best["weight"] / 100)

        weight = self._least(score, past, "the cross-validation score is least")
        return weight, "the cross-validation score is least there"

    def l_curve(self) -> tuple[float, str]:
        def score(weight: float) -> float:
            solution = self._fit(weight)
            below, above = (self._fit(weight * np.exp(step)).norm for step in (-0.01, 0.01))
            curvature = 0.0
            if below > above > 0:
                # Optimality gives the curve's slope, so the curvature needs one derivative only.
                s = solution.rest / (weight * solution.norm**2)
                e = np.log(above / below) / 0.01
                curvature = -2 * s * (e + s + s * e) / (e * (1 + s**2) ** 1.5)
            self._record(solution, curvature=curvature)
            return -curvature

        def past(best: dict, last: dict) -> bool:
            # A gap in the spectrum makes a lesser corner, which the true one may follow far behind.
            far = last["norm"] > 100 * best["norm"] or last["weight"] < best["weight"] / 1e4
            steep = last["residual"] ** 2 > last["weight"] * last["norm"] ** 2
            return best["curvature"] > 0 and far and steep

        weight = self._least(score, past, "the L-curve has no corner: it bends most")
        if not score(weight) < 0:
            raise NoAnswer(weight, "the L-curve has no corner: it is concave throughout the search")
        return weight, "the L-curve bends most there"

    def _least(
        self, score: Callable[[float], float], past: Callable[[dict, dict], bool], what: str
    ) -> float:
        """Scan from large weights to small ones, which cost more, and refine the least score.

        Args:
            past: Says from the best row of the path and the last that nothing better will come.
        """
        from scipy.optimize import minimize_scalar

        low, high = self.bounds
        grid = np.geomspace(high, low, max(5, 1 + round(3 * np.log10(high / low))))
        first = 0 if self.rule.bounds else int(np.argmax(grid <= 10 * self.family.scales[1]))
        scores, rows = np.full(len(grid), np.inf), {}
        for i in range(first, len(grid)):
            try:
                scores[i], rows[i] = score(grid[i]), self.path[-1]
            except NoAnswer:
                if i <= np.argmin(scores) + 3 or i == first:
                    raise
                break  # fits fail where they overfit wildly, which is well past the least score
            best = int(np.argmin(scores))
            if not self.rule.bounds and i >= best + 3 and past(rows.get(best, rows[i]), rows[i]):
                break
        if self.rule.name == "l_curve" and not self.rule.bounds:
            # The curve of a discrete problem ends in a point, and its last bend is no corner.
            rises = np.flatnonzero(scores[first:i] < scores[first + 1 : i + 1])
            if len(rises) and scores[: (end := first + rises[-1] + 2)].min() < 0:
                scores[end:] = np.inf
        while (best := int(np.argmin(scores))) == first > 0:
            first -= 1
            scores[first] = score(grid[first])
        around = [max(best - 1, 0), min(best + 1, len(grid) - 1)]
        if np.isinf(scores[around]).any():
            raise NoAnswer(grid[best], f"{what} where the fit interpolates the data")
        ends = np.log(grid[around[::-1]])
        found = minimize_scalar(
            lambda t: score(float(np.exp(t))), bounds=ends, options={"xatol": 10 * TOLERANCE}
        )
        # On a plateau rounding makes minima, so a true one must lie below the ends by more.
        if not found.fun < min(scores[around]) - 1e-7 * abs(found.fun):
            if best in around:
                raise self._end(grid[best], what)
            raise NoAnswer(grid[best], f"{what} on a plateau")
        return float(np.exp(found.x))
