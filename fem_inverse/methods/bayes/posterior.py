"""The result of sampling, with its diagnostics."""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from fem_inverse.diagnostics.findings import Finding, too_narrow
from fem_inverse.methods.discretization.shift import Shift
from fem_inverse.methods.discretization.spread import Scatter
from fem_inverse.problem.angles import in_one_turn
from fem_inverse.problem.model import Model
from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named, entry_labels
from fem_inverse.results import plot
from fem_inverse.results.result import Result, data_frame, digits
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Vector

from .chains import ChainRunner, Chains, RunningMoments
from .diagnostics import diagnose, judge_mixing
from .jumps import only, weigh
from .summaries import Prediction, far_end_doubts, numerical_lines, with_reach

PRINTED_ROWS = 12
EVENTS = {
    "failed": "had no solution, so the posterior lacks the region where they fell. Make the model "
    "solvable there, or exclude that region by bounds or a prior",
    "divergent": "diverged, so the posterior may lack its narrowest parts. Give a smaller "
    "step_size, or choose unknowns whose spread does not depend on each other",
}
"""What can go wrong with a proposal in a way that biases the chains, with its remedy."""
HARMLESS_EVENTS = 0.01
"""The failures or divergences that are tolerated for each effective sample. A region that the
chains try to enter so rarely holds less than about this share of the posterior."""


@record("Posterior")
class Posterior(Result):
    """The result of `sample`. All values are on the natural scale.

    Printing is not collective; `mean`, `std`, `predict` and `plot` are.

    Attributes:
        table: A DataFrame with the mean, standard deviation, quantiles, Monte Carlo error of the
            mean, bulk effective sample size and rank-normalised split R-hat of all that is traced.
        traces: An array of chains, steps and the rows of `table`.
        moments: The moments of all unknowns, fields included, over all chains.
        samples: Up to 50 evenly spaced states of each chain, as flat vectors.
        tally: How many proposals after the warm-up were "proposed", "accepted", "outside" the
            support, "failed" to solve or "divergent", and the same for "coarse ...".
        work: The numbers of "evaluations" and "gradients", warm-up included, and the same for
            "coarse ...". The "adjoints" are the further adjoint solves that learned a bend.
        title: Says what the chains ran on, if a surrogate's error had to be corrected.
        shift: How far the discretisation error moves the mode. `interval` and `predict` take that
            in, while the draws and their `table` are those of the discrete model.
        findings: What the residuals at the mode say against the model and its noise.
        modes: If there are several, a DataFrame with the weight of each, its Monte Carlo error,
            and the values at the mode.
    """

    problem: Problem
    method: str
    table: Any
    traces: Array
    moments: RunningMoments
    samples: Vector
    step_size: float
    tally: dict[str, int]
    work: dict[str, int]
    title: str = "chains"
    shift: Shift | None = None
    findings: tuple[Finding, ...] = ()
    modes: Any = None

    @classmethod
    def of(cls, runner: ChainRunner, method: str, chains: Chains, ess: float, limit: str) -> Self:
        """The chains with their verdict. `limit` names the argument that would lengthen them."""
        problem, draws = runner.traces.problem, np.concatenate(chains.traces, axis=1)
        table = diagnose(draws, runner.traces.labels)
        mixed, figures = judge_mixing(problem.space, table, chains.moments, ess)
        modes, shares = chains.modes or only(chains.mode), None
        if len(modes.points) > 1:
            columns, complaint = weigh(modes, _variables(problem, draws), ess)
            values = problem.natural.values(modes.points)
            rows = np.column_stack([*columns.values(), values])
            shares = data_frame(rows, None, [*columns, *entry_labels(problem.parameters)])
            mixed, figures = (False, complaint) if mixed and complaint else (mixed, figures)
        causes = [] if mixed else [("mixing", f"{figures}. Raise {limit}, or try another method")]
        for name, count in chains.tally.items():
            event = name.removeprefix("coarse ")
            if event in EVENTS and count > HARMLESS_EVENTS * table.ess[:-1].min():
                stage = name.removesuffix(event)
                which = f"{count} of {chains.tally[stage + 'proposed']} {stage}proposals"
                causes.append((event, f"{which} {EVENTS[event]}"))
        doubts = tuple(Doubt(kind, message, "sample") for kind, message in causes) + modes.doubts
        states: Any = sum(chains.moments[1:], chains.moments[0]), np.concatenate(chains.snapshots)
        effort: Any = chains.tuning.step, chains.tally, chains.work, runner.key
        verdict: Any = {"doubts": doubts, "checked": f"{figures}; {modes.checked}"}
        verdict["modes"] = shares
        return cls(problem, method, table, draws, *states, *effort, **verdict)

    @property
    def min_ess(self) -> float:
        """The least effective sample size of an unknown."""
        return float(self.table.ess[:-1].min())

    @property
    def max_r_hat(self) -> float:
        return float(self.table.r_hat[:-1].max())

    @property
    def acceptance(self) -> float:
        return self.tally.get("accepted", 0) / self.tally["proposed"]

    @property
    def evaluations(self) -> int:
        """How often the chains solved the problem's own model."""
        return self.work.get("evaluations", 0)

    @property
    def gradient_evaluations(self) -> int:
        return self.work.get("gradients", 0)

    @cached_property
    def draws(self) -> Named:
        """For each Scalar, an array of chains, steps and its own shape."""
        small = {name: self.problem.parameters[name] for name in self.problem.space.scalars}
        parts = self.problem.space.part(*small).split(self.traces)
        shapes = {n: np.shape(p.wrap(p.initial, n)) for n, p in small.items()}
        return Named({n: parts[n].reshape(self.traces.shape[:2] + shapes[n]) for n in small})

    @property
    def _deviation(self) -> Array:
        return np.sqrt(self.moments.squares / (self.moments.count - 1))

    @cached_property
    def mean(self) -> Named:
        """The posterior means by name: numbers, arrays and Functions."""
        return self.problem.named(self.moments.mean)

    @cached_property
    def std(self) -> Named:
        """The posterior standard deviations by name."""
        return self.problem.named(self._deviation)

    def interval(self, name: str, level: float = 0.95) -> Array:
        """The ends of a Scalar's equal-tailed credible interval, widened by its shift."""
        if name not in self.draws or not 0 < level < 1:
            raise ValueError(f"Choose one of {list(self.draws)}, and a level between 0 and 1.")
        ends = self._quantiles(name, level)
        return self.shift.widen(name, ends) if self.shift else ends

    def _quantiles(self, name: str, level: float) -> Array:
        return np.quantile(self.draws[name], [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))

    def _covariance(self, duals: Array) -> Array:
        offsets = self.samples - self.samples.mean(axis=0)
        return self.problem.space.pair(duals, offsets) @ offsets / (len(offsets) - 1)

    def _with_shift(self, shift: Shift) -> Self:
        """The posterior with its intervals widened, and with a doubt if that is too little."""
        shift = with_reach(shift, self._quantiles, self.scatter)
        doubts = (*shift.doubts, *self.doubts)
        doubts = doubts or far_end_doubts(shift, self._quantiles, self._covariance, True)
        return replace(self, shift=shift, doubts=doubts)

    @property
    def scatter(self) -> Scatter:
        # What the check of a prediction's error needs.
        return Scatter(self.states)

    def states(self, most: int) -> Array:
        """Up to so many evenly spaced states, as flat vectors. With a field they are `samples`."""
        problem, rows = self.problem, self.samples
        if problem.space.replicated:
            rows = np.concatenate(_variables(problem, self.traces))
        return rows[np.linspace(0, len(rows) - 1, min(int(most), len(rows))).astype(int)]

    def predict(
        self, observation: Observation, experiment: str | Model | None = None
    ) -> Prediction:
        """The mean and standard deviation of any readings, by one solve for each of `samples`.

        The full model is solved even if the chains ran on a surrogate.
        """
        readings = self.problem.exact.observe(observation, experiment)
        rows = in_one_turn(readings.values(self.samples), readings.angles)
        found = Prediction.of(
            self, readings, rows.mean(axis=0), rows.std(axis=0, ddof=1), len(rows)
        )
        return replace(found, draws=rows) if readings.codomain.replicated else found

    def to_arviz(self) -> Any:
        """The chains as ArviZ's DataTree. A field is there by its mean and its probes."""
        from arviz_base import from_dict

        first = len(entry_labels(self.problem.parameters))
        probes = {n: self.traces[..., i] for i, n in enumerate(self.table.index[:-1]) if i >= first}
        statistics = {"lp": -self.traces[..., -1]}
        return from_dict({"posterior": dict(self.draws) | probes, "sample_stats": statistics})

    def lines(self) -> list[str]:
        chains, steps, _ = self.traces.shape
        delayed = " with delayed acceptance" if "coarse proposed" in self.tally else ""
        counts = ", ".join(f"{n} {kind}" for kind, n in (self.tally | self.work).items())
        rows = self.table[:-1]
        precise = f"{{:.{max(map(digits, rows['mean'], rows['std']), default=6)}g}}".format
        places = dict.fromkeys(["mean", "2.5%", "median", "97.5%"], precise)
        table = rows.to_string(
            formatters=places, float_format="{:.4g}".format, max_rows=PRINTED_ROWS
        )
        headline = f"{chains} {self.title}, {steps} steps each, {self.method}{delayed}"
        lines = [headline, f"{self.acceptance:.0%} accepted: {counts}", *table.splitlines()]
        if self.modes is not None:
            modes = self.modes.to_string(float_format="{:.4g}".format, max_rows=PRINTED_ROWS)
            lines += [
                "The modes, which a mean and one interval do not describe:",
                *modes.splitlines(),
            ]
        lines += too_narrow(self.findings, self.shift)
        return lines + numerical_lines(self.shift, self.draws, self._quantiles)

    def to_frame(self) -> Any:
        return self.table

    def panels(self) -> list[plot.Panel]:
        """The fields, and the marginals and traces of what mixed worst, up to three."""
        vectors = {"mean of {}": self.moments.mean, "standard deviation of {}": self._deviation}
        fields, shown = plot.field_panels(self.problem, vectors, expansions=False), []
        worst = np.argsort(self.table.ess.to_numpy()[:-1], kind="stable")[: 1 if fields else 3]
        for column in sorted(worst):
            draws, label = self.traces[..., column], self.table.index[column]
            if draws.min() > 0 and draws.max() > 20 * np.median(draws):
                draws, label = np.log10(draws), f"log₁₀ {label}"
            shown.append({"draws": draws, "label": label})
        return fields + [partial(draw, **each) for draw in (_marginal, _trace) for each in shown]


def _variables(problem: Problem, traces: Array) -> Array:
    """The flat vectors of the traced steps, for a problem without a field."""
    rows = traces[..., : problem.space.size].copy()
    logs = problem.space.join({n: p.log for n, p in problem.parameters.items()}) > 0
    rows[..., logs] = np.log(rows[..., logs])
    return rows


def _marginal(axes: Any, draws: Array, label: str) -> None:
    ends = tuple(np.quantile(draws, [0.001, 0.995]))
    for chain in draws:
        axes.hist(chain, 30, range=ends, density=True, histtype="step")
    axes.set(xlabel=plot.plain(label), ylabel="density of each chain")
    axes.locator_params(axis="x", nbins=4)  # the labels of a narrow marginal have many digits


def _trace(axes: Any, draws: Array, label: str) -> None:
    steps = np.arange(0, draws.shape[1], 1 + draws.shape[1] // 1000)
    axes.plot(steps, draws[:, steps].T, linewidth=0.5)
    axes.set(xlabel="step", ylabel=plot.plain(label))
