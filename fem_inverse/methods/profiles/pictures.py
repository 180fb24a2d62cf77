"""Pictures of profiles and of confidence ellipsoids."""

from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from fem_inverse.methods.discretization.widening import VISIBLE_SHARE
from fem_inverse.results import plot

from .quantities import natural, scalars


def _label(axes: Any, which: str, name: str, values: Any, log: bool) -> None:
    axes.set(**{f"{which}label": plot.plain(name)})
    if log and np.max(values) > 20 * np.min(values):
        axes.set(**{f"{which}scale": "log"})
    else:
        axes.locator_params(which, nbins=5)
        axes.ticklabel_format(axis=which, scilimits=(-2, 4))


def profile(axes: Any, result: Any) -> None:
    """One profile with its points, threshold and quadratic approximation."""
    limits, interval = result.pivot.roots(result.level) ** 2, result.interval()
    limit, points = limits.max(), result.table()
    values, rises = result.curve()
    axes.plot(values, 2 * rises, "C0", label="profile")
    axes.plot(points.value, 2 * points.rise, "C0o", markersize=4)
    along, label = [values[0], result.estimate, values[-1]], f"{100 * result.level:g}% threshold"
    axes.step(along, limits[[0, 0, 1]], "k", linewidth=0.8, label=label)
    _label(axes, "x", result.name, values, result.log)
    centre, ends = result.lower.values[0], [result.lower.values[-1], result.upper.values[-1]]
    if result.std > 0:
        at = np.linspace(ends[0], ends[1], 400)
        parabola = result.pivot.inflation * ((at - centre) / result.std) ** 2
        axes.plot(natural(at, result.log), parabola, "C1--", label="quadratic")
    for end, side in ((interval.lower, "left"), (interval.upper, "right")):
        colour = "C3" if end.closed_by in ("failure", "flat") else "0.4"
        if end.value == end.reached:
            axes.axvline(end.value, color=colour, linestyle=":", linewidth=1)
        if end.closed_by != "threshold":
            place = {"xycoords": "axes fraction", "ha": side, "color": colour}
            axes.annotate(end.closed_by, (0.07 if side == "left" else 0.93, 0.93), **place)
    if interval.numerical >= VISIBLE_SHARE:
        moved = int(result.shift > 0)
        span = [list(one)[moved] for one in (replace(result, shift=0.0).interval(), interval)]
        axes.axvspan(*span, color="C2", alpha=0.2, label="numerical")
    low = min(0.0, 2 * rises.min()) - 0.05 * limit
    axes.set(ylim=(low, 1.3 * limit), ylabel="twice the rise of the cost")
    axes.legend(fontsize="small", loc="center", bbox_to_anchor=(0.5, 0.55))


def _paths(axes: Any, result: Any, problem: Any) -> None:
    """How the other scalars change along one profile."""
    x = np.vstack([result.lower.x[:0:-1], result.upper.x])
    values, change = result.table().value, (x - result.upper.x[0]) / problem.space.scales
    for number, (name, other) in enumerate(list(scalars(problem).items())[:10]):
        if name != result.name:
            label = plot.plain(f"log {name}" if other.log else name)
            axes.plot(values, change[:, other.entry], ".-", color=f"C{number}", label=label)
    _label(axes, "x", result.name, values, result.log)
    axes.set(ylabel="change of the others, in their scales")
    if axes.lines:
        axes.legend(fontsize="x-small", ncols=2)


def profiles(result: Any, paths: bool) -> list[plot.Panel]:
    panels: list[plot.Panel] = []
    for name, one in result.profiles.items():
        panels.append(partial(profile, result=one))
        if paths and scalars(result.problem).keys() - {name}:
            panels.append(partial(_paths, result=one, problem=result.problem))
    return panels


def _ellipse(axes: Any, result: Any, pair: list[int]) -> None:
    covariance, angles = result.covariance[np.ix_(pair, pair)], np.linspace(0, 2 * np.pi, 200)
    names, logs = [result.names[i] for i in pair], [result.logs[i] for i in pair]
    if not np.isfinite(covariance).all():
        axes.set(title="not determined", xlabel=plot.plain(names[0]), ylabel=plot.plain(names[1]))
        return
    variances, turn = np.linalg.eigh(covariance)
    radii = np.sqrt(result.joint_quantile(pair) * np.maximum(variances, 0))
    circle, centres = np.array([np.cos(angles), np.sin(angles)]), result.centres(pair)
    # Each part of the outline is carried to the centre that lies furthest in the way that it faces.
    facing = ((centres - centres[0]) @ turn / radii.clip(1e-150) @ circle).argmax(axis=0)
    outline = centres[facing].T + turn * radii @ circle
    x, y = map(natural, outline, logs)
    axes.plot(x, y)
    axes.set_title(f"{100 * result.level:g}% joint region", fontsize="medium")
    axes.plot(*map(natural, result.centre[pair], logs), "k+")
    _label(axes, "x", names[0], x, logs[0])
    _label(axes, "y", names[1], y, logs[1])


def _parabola(axes: Any, result: Any) -> None:
    limit = result.joint_quantile([0])
    z = np.linspace(-1.2, 1.2) * np.sqrt(limit)
    values = natural(result.centre[0] + z * np.sqrt(result.covariance[0, 0]), result.logs[0])
    axes.plot(values, z**2)
    axes.axhline(limit, color="k", linewidth=0.8)
    for end in filter(np.isfinite, result.intervals()[result.names[0]]):
        axes.axvline(end, color="0.4", linestyle=":", linewidth=1)
    axes.set(xlabel=plot.plain(result.names[0]), ylabel="twice the rise of the cost")


def ellipsoid(result: Any) -> list[plot.Panel]:
    pairs = combinations(range(min(len(result.names), 7)), 2)
    panels: list[plot.Panel] = [partial(_ellipse, result=result, pair=list(p)) for p in pairs]
    return panels or [partial(_parabola, result=result)]
