"""The result of sampling, with its diagnostics."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.problem.observations import Observation
from fem_inverse.problem.problem import Problem
from fem_inverse.problem.unknowns import Named
from fem_inverse.results import plot
from fem_inverse.spaces import Array, Vector

from .chains import Chains, Moments, Traces
from .summaries import Prediction, field_panels, named

SHOWN = 12


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The result of `sample`. All values are on the natural scale.

    Printing is not collective; `mean`, `std`, `predict` and `plot` are.

    Attributes:
        reason: Why it stopped.
        table: A DataFrame with the mean, standard deviation, quantiles, Monte Carlo error of the
            mean, bulk effective sample size and rank-normalised split R-hat of all that is traced.
        traces: An array of chains, steps and the rows of `table`.
        moments: Of all unknowns, fields included, over all chains.
        samples: Up to 50 evenly spaced states of each chain, as flat vectors.
        tally: How many proposals after the warm-up were "proposed", "accepted", "outside" the
            support, "failed" to solve or "divergent", and the same for "coarse ...".
        work: "evaluations" and "gradients", warm-up included, and the same for "coarse ...".
    """

    problem: Problem
    method: str
    converged: bool
    reason: str
    table: Any
    traces: Array
    moments: Moments
    samples: Vector
    step_size: float
    tally: dict[str, int]
    work: dict[str, int]

    @classmethod
    def of(cls, traces: Traces, chains: Chains, method: str, ess: float, limit: str) -> "Posterior":
        problem, draws = traces.problem, np.concatenate(chains.traces, axis=1)
        table = diagnose(draws, traces.labels)
        # A flat posterior has a constant potential; an unknown that is constant has never moved.
        judged = table if np.ptp(draws[..., -1]) > 1e-9 else table[:-1]
        least, worst = table.ess[:-1].min(), judged.r_hat.max()
        reason = f"the least effective sample size is {least:.0f}, and R-hat is up to {worst:.3f}"
        # R-hat cannot come closer to 1 than about one over the effective size of a chain.
        converged = least >= ess and worst <= 1 + 0.01 * max(1, 400 / ess)
        if converged and judged.ess.min() < ess / 4:
            reason = f"the potential's effective sample size is only {judged.ess.min():.0f}"
            converged = False
        if converged and (spread := _disagreement(problem, chains.moments)) > 1.1 + 20 / ess:
            converged, reason = False, f"the chains differ in a field, with R-hat {spread:.2f}"
        if not converged:
            reason += f". Raise {limit}, or try another method"
        moments = sum(chains.moments[1:], chains.moments[0])
        found = (table, draws, moments, np.concatenate(chains.snapshots), chains.tuning.step)
        return cls(problem, method, bool(converged), reason, *found, chains.tally, chains.work)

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
        draws, start = {}, 0
        for name, parameter in self.problem.parameters.items():
            if (block := parameter.block).distributed is None:
                shape = self.traces.shape[:2] + getattr(parameter, "shape", (block.size,))
                draws[name] = self.traces[..., start : start + block.size].reshape(shape)
                start += block.size
        return Named(draws)

    @property
    def _deviation(self) -> Array:
        return np.sqrt(self.moments.squares / (self.moments.count - 1))

    @cached_property
    def mean(self) -> Named:
        """The posterior means by name: numbers, arrays and Functions."""
        return named(self.problem, self.moments.mean)

    @cached_property
    def std(self) -> Named:
        """The posterior standard deviations by name."""
        return named(self.problem, self._deviation)

    def interval(self, name: str, level: float = 0.95) -> Array:
        """The ends of a Scalar's equal-tailed credible interval."""
        if name not in self.draws or not 0 < level < 1:
            raise ValueError(f"Choose one of {list(self.draws)}, and a level between 0 and 1.")
        return np.quantile(self.draws[name], [(1 - level) / 2, (1 + level) / 2], axis=(0, 1))

    def predict(self, observation: Observation, experiment: str | None = None) -> Prediction:
        """The mean and standard deviation of any readings, by one solve for each of `samples`."""
        readings = self.problem.observe(observation, experiment).values(self.samples)
        spread = readings.std(axis=0, ddof=1)
        return Prediction(readings.mean(axis=0), spread, len(readings), self.converged)

    def to_arviz(self) -> Any:
        """The chains as ArviZ's DataTree. A field is there by its mean and its probes."""
        from arviz_base import from_dict

        first = sum(draws[0, 0].size for draws in self.draws.values())
        probes = {n: self.traces[..., i] for i, n in enumerate(self.table.index[:-1]) if i >= first}
        statistics = {"lp": -self.traces[..., -1]}
        return from_dict({"posterior": dict(self.draws) | probes, "sample_stats": statistics})

    def __repr__(self) -> str:
        chains, steps, _ = self.traces.shape
        verdict = "Converged" if self.converged else "NOT CONVERGED"
        delayed = " with delayed acceptance" if "coarse proposed" in self.tally else ""
        work = ", ".join(f"{count} {kind}" for kind, count in self.work.items())
        lines = [
            f"{verdict} after {steps} steps in each of {chains} chains: {self.reason}",
            f"  {self.method}{delayed}: {self.acceptance:.0%} accepted; {work}",
        ]
        events = {
            "outside": "fell outside the prior's support",
            "failed": "had no solution, so that the posterior lacks where they fell",
            "divergent": "diverged, so that the posterior may lack its narrowest parts",
        }
        for stage in ("", "coarse "):
            for event, text in events.items():
                if count := self.tally.get(stage + event):
                    total = self.tally[stage + "proposed"]
                    lines.append(f"  {count} of {total} {stage}proposals {text}")
        table = self.table[:-1].to_string(float_format="{:.4g}".format, max_rows=SHOWN)
        return "\n".join(lines + ["  " + line for line in table.splitlines()])

    def plot(self, path: str | Path | None = None) -> Any:
        """Draw the fields, and the marginals and traces of what mixed worst, up to four."""
        vectors = {"mean of {}": self.moments.mean, "standard deviation of {}": self._deviation}
        panels = field_panels(self.problem, vectors)
        worst = np.argsort(self.table.ess.to_numpy()[:-1], kind="stable")[: 2 if panels else 4]
        for column in sorted(worst):
            draws, label = self.traces[..., column], self.table.index[column]
            if draws.min() > 0 and draws.max() > 20 * np.median(draws):
                draws, label = np.log10(draws), f"log₁₀ {label}"
            shown = {"draws": draws, "label": label}
            panels += [partial(_marginal, **shown), partial(_trace, **shown)]
        title = "" if self.converged else "NOT CONVERGED"
        return plot.figure(self.problem.everyone, panels, path, title, 4 if len(panels) > 6 else 2)


def diagnose(draws: Array, labels: list[str]) -> Any:
    """The table of a Posterior, from an array of chains, steps and quantities."""
    import pandas as pd
    from arviz_stats.base import array_stats

    columns = np.ascontiguousarray(np.moveaxis(draws, -1, 0))
    flat = columns.reshape(len(labels), -1)
    half = draws.shape[1] // 2
    # A single chain is judged by its halves.
    several = columns if len(draws) > 1 else columns[..., : 2 * half].reshape(-1, 2, half)
    stuck = np.ptp(columns, axis=2).min(axis=1) == 0
    low, median, high = np.quantile(flat, [0.025, 0.5, 0.975], axis=1)
    with np.errstate(all="ignore"):
        table = {
            "mean": flat.mean(axis=1),
            "std": flat.std(axis=1, ddof=1),
            "2.5%": low,
            "median": median,
            "97.5%": high,
            "mcse": np.where(stuck, np.nan, array_stats.mcse(columns)),
            "ess": np.where(stuck, 0.0, np.nan_to_num(array_stats.ess(columns))),
            "r_hat": np.where(stuck, np.inf, np.nan_to_num(array_stats.rhat(several), nan=np.inf)),
        }
    return pd.DataFrame(table, index=labels)


def _disagreement(problem: Problem, moments: list[Moments]) -> float:
    """The largest plain R-hat of any entry, traced or not. Collective."""
    if len(moments) == 1 or problem.space.replicated:
        return 1.0
    within = np.mean([own.squares / own.count for own in moments], axis=0)
    between = np.var([own.mean for own in moments], axis=0, ddof=1)
    return float(np.sqrt(1 + max(problem.comm.allgather((between / within).max(initial=0.0)))))


def _marginal(axes: Any, draws: Array, label: str) -> None:
    ends = tuple(np.quantile(draws, [0.001, 0.995]))
    for chain in draws:
        axes.hist(chain, 30, range=ends, density=True, histtype="step")
    axes.set(xlabel=plot.plain(label), ylabel="density of each chain")
    axes.locator_params(axis="x", nbins=4)  # those of a narrow marginal have many digits


def _trace(axes: Any, draws: Array, label: str) -> None:
    steps = np.arange(0, draws.shape[1], 1 + draws.shape[1] // 1000)
    axes.plot(steps, draws[:, steps].T, linewidth=0.5)
    axes.set(xlabel="step", ylabel=plot.plain(label))
