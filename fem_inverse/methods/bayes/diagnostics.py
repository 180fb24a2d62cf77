"""Whether chains have mixed: effective sample sizes and R-hat.

They are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner, "Rank-normalization, folding,
and localization: an improved R-hat for assessing convergence of MCMC", Bayesian Analysis 16, 2021.
"""

from typing import Any

import numpy as np

from fem_inverse.results.result import data_frame
from fem_inverse.spaces import Array, Space

from .chains import RunningMoments

CONSTANT_POTENTIAL = 1e-9
"""A potential whose standard deviation is below this is constant up to rounding."""


def diagnose(draws: Array, labels: list[str]) -> Any:
    """The table of a Posterior, from an array of chains, steps and quantities."""
    from arviz_stats.base import array_stats as arviz
    from scipy import special, stats

    columns = np.ascontiguousarray(np.moveaxis(draws, -1, 0))
    flat = columns.reshape(len(labels), -1)
    stuck = np.ptp(columns, axis=2).min(axis=1) == 0
    low, median, high = np.quantile(flat, [0.025, 0.5, 0.975], axis=1)
    table = {"mean": flat.mean(axis=1), "std": flat.std(axis=1, ddof=1)}
    table |= {"2.5%": low, "median": median, "97.5%": high}
    with np.errstate(all="ignore"):
        # ArviZ takes draws that differ by less than 1e-15 for constant, whatever their unit.
        columns = columns / np.where(stuck, 1.0, table["std"])[:, None, None]
        # Ranking is most of the work, so R-hat and the effective size share the normal scores.
        scores = special.ndtri((stats.rankdata(flat, axis=1) - 3 / 8) / (flat.shape[1] + 1 / 4))
        # A single chain is judged by its halves.
        shape = columns.shape if len(draws) > 1 else (len(labels), 2, draws.shape[1] // 2)
        scores, raw = (a[:, : shape[1] * shape[2]].reshape(shape) for a in (scores, flat))
        bulk, tails = (arviz.rhat(a, method=m) for a, m in ((scores, "split"), (raw, "folded")))
        r_hat = np.nan_to_num(np.fmax(bulk, tails), nan=np.inf)
        table["mcse"] = np.where(stuck, np.nan, table["std"] * arviz.mcse(columns))
        table["ess"] = np.where(stuck, 0.0, np.nan_to_num(arviz.ess(scores, method="mean")))
    return data_frame(table | {"r_hat": np.where(stuck, np.inf, r_hat)}, index=labels)


def judge_mixing(
    space: Space, table: Any, moments: list[RunningMoments], ess: float
) -> tuple[bool, str]:
    """Whether the chains have mixed, and the figures that decide it in words. Collective."""
    # A flat posterior has a constant potential, whereas a constant unknown has never moved.
    moving = table if table["std"].iloc[-1] > CONSTANT_POTENTIAL else table[:-1]
    least, worst = table.ess[:-1].min(), moving.r_hat.max()
    figures = f"the least effective sample size is {least:.0f}, and R-hat is up to {worst:.3f}"
    # The paper asks for 1.01 at 400 samples. R-hat's own noise grows as the samples get fewer.
    if least < ess or worst > 1 + 0.01 * max(1, 400 / ess):
        return False, figures
    if moving.ess.min() < ess / 4:
        return False, f"the potential's effective sample size is only {moving.ess.min():.0f}"
    if (r_hat := _largest_field_r_hat(space, moments)) > 1.1 + 20 / ess:
        return False, f"the chains differ in a field, with R-hat {r_hat:.2f}"
    return True, figures


def _largest_field_r_hat(space: Space, moments: list[RunningMoments]) -> float:
    """The largest plain R-hat of any entry, traced or not. As a maximum, it needs a loose limit."""
    if len(moments) == 1 or space.replicated:
        return 1.0
    within = np.mean([own.squares / own.count for own in moments], axis=0)
    between = np.var([own.mean for own in moments], axis=0, ddof=1)
    return float(np.sqrt(1 + max(space.comm.allgather((between / within).max(initial=0.0)))))
