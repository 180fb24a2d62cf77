"""Sampling a posterior: the choice of sampler, its start, its warm-up, and when to stop."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fem_inverse.ensemble import Ensemble
from fem_inverse.optimize.fit import ConvergenceWarning, Fit
from fem_inverse.problem.objective import Point
from fem_inverse.problem.problem import Problem
from fem_inverse.results.checkpoint import Checkpoint
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.progress import progress_bar
from fem_inverse.spaces import Array, Seed

from .centre import centre
from .chains import SNAPSHOTS, Chains, Runner, Traces
from .crank_nicolson import CrankNicolson
from .delayed import DelayedAcceptance
from .dense import LARGEST, Whole
from .hamiltonian import DURATION, Hamiltonian
from .kernel import Kernel, Tuning
from .posterior import Posterior
from .random_walk import RandomWalk
from .reference import Reference, curvatures, gaussian_priors, informed
from .target import Target
from .warp import Warp

METHODS = ("random_walk", "hamiltonian", "pcn", "laplace_pcn")
WINDOWS = (1, 1, 2, 4, 6, 2)
"""The legs of the warm-up, in sixteenths. The first and the last only tune the step size."""
Start = Mapping[str, Any] | Array


def sample(
    problem: Problem | Fit,
    steps: int | None = None,
    *,
    method: str | None = None,
    chains: int = 4,
    ess: float = 400,
    max_steps: int | None = None,
    warmup: int | None = None,
    step_size: float | None = None,
    start: Start | list[Start] | None = None,
    coarse: Problem | None = None,
    subchain: int | None = None,
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    checkpoint: str | Path | None = None,
    progress: bool = True,
) -> Posterior:
    """Sample the posterior by Markov chains, which start scattered around its mode. Collective.

    Args:
        problem: Or a fit of it, from which the mode is found sooner.
        steps: How many each chain keeps. By default they run until they have converged.
        method: "random_walk", by default for up to 5 unknowns (30 with a surrogate);
            "hamiltonian", for up to 1000 (5000 if bounds are in the way); "laplace_pcn", for more;
            or "pcn".
        ess: The least effective sample size that counts as converged.
        max_steps: Without `steps`, give up after so many: by default 100 to 500 times `ess`.
        warmup: The steps of each chain that tune the sampler and are dropped.
        step_size: Keep to this one. For pCN it is β, between 0 and 1.
        start: Where the search for the mode starts, as values by name or a flat vector; or a list
            that says where each chain itself starts.
        coarse: A cheaper problem with the same unknowns. It makes the proposals, and delayed
            acceptance removes its error.
        subchain: The steps on `coarse` for each solve of the problem itself.
        ensemble: Shares the chains out between its groups. They do not depend on that.
        checkpoint: A folder in which to keep the chains, and from which to resume or extend them.
    """
    if isinstance(problem, Fit):
        start = problem.x if start is None else start
        problem = problem.problem
    counts = {"chains": chains, "steps": steps, "max_steps": max_steps, "subchain": subchain}
    _check(problem, counts | {"warmup": warmup}, ess, start, coarse)
    tasks, target, traces = problem.tasks(ensemble), Target(problem), Traces(problem)
    proposing = target if coarse is None else Target(coarse)
    guesses = np.array([problem.vector(x) for x in (start if isinstance(start, list) else [start])])
    method = method or _default(proposing, guesses[0])
    if method not in METHODS:
        raise ValueError(f"There is no method {method!r}. Choose one of {METHODS}.")
    if step_size is not None and not 0 < step_size <= (1 if "pcn" in method else 1e300):
        raise ValueError(f"step_size must be positive, and for pCN at most 1, not {step_size}.")
    whole = None if "pcn" in method else Whole(target.space, chains)
    limit = steps or max_steps or int(ess * (100 if method == "hamiltonian" else 500) / chains) + 8
    _check_room(traces, chains, limit)
    starts = guesses if isinstance(start, list) else None
    entropy = np.random.default_rng(seed).integers(2**32, size=4).tolist()
    settings = {"sampler": method, "chains": chains, "warmup": warmup, "step_size": step_size}
    settings |= {"seed": entropy, "subchain": subchain}
    if checkpoint is not None:
        settings["start"] = problem.digest(guesses)
        settings |= {f"coarse: {k}": v for k, v in (coarse.fingerprint if coarse else {}).items()}
    with (
        Checkpoint(checkpoint, problem, "sample", settings) as saved,
        progress_bar(tasks.everyone, "sample", progress, steps) as bar,
    ):
        state = saved.load("chains")
        mode = centre(target, guesses[0]) if state is None else target.at(state.mode)
        target.check_proper(mode.x)
        inner, tuning, spread = _sampler(method, proposing, whole, mode, step_size)
        if state is None:
            points = _starts(
                starts, chains, [target, proposing][: 1 + bool(coarse)], mode, spread, entropy
            )
            state = Chains.starting(mode.x, points, tuning)
        kernel = inner
        if coarse is not None:
            usual = 1 if method == "hamiltonian" else 5
            kernel = DelayedAcceptance(target, inner, subchain or usual)
        runner = Runner(kernel, traces, tasks, entropy)
        warmup = inner.warmup if warmup is None else warmup
        windows = [-(-warmup * share // 16) for share in WINDOWS if warmup]

        def keep(force: bool = False) -> None:
            target.check_proper(state.x)
            tasks.map(lambda _: saved.save("chains", state, force), [0])

        while state.legs < len(windows):
            last = state.legs == len(windows) - 1
            tune, learn = step_size is None, state.legs > 0 and not last
            state = runner.warm(state, kernel if last else inner, windows[state.legs], tune, learn)
            keep()
        while True:
            bar.update(state.steps - bar.n)
            if state.steps >= limit or (steps is None and _due(state)):
                result = Posterior.of(traces, state, method, ess, "steps" if steps else "max_steps")
                bar.set_postfix(ess=round(result.min_ess), refresh=False)
                if result.converged or state.steps >= limit:
                    break
            # Cheap chains meet less often, as that would come to dominate.
            length = np.clip(state.steps // 8, kernel.pace, kernel.pace * 100**target.vectorized)
            state = runner.draw(state, int(min(length, limit - state.steps)))
            keep()
        keep(force=True)
    if not result.converged:
        warnings.warn(f"The chains did not converge: {result.reason}", ConvergenceWarning, 2)
    return result


def _check(
    problem: Problem, counts: dict[str, Any], ess: float, start: Any, coarse: Problem | None
) -> None:
    if not isinstance(problem, Problem) or not isinstance(coarse, Problem | None):
        raise TypeError("sample takes a Problem or a Fit, and a Problem as coarse=.")
    if not problem.parameters:
        raise ValueError("The problem has no unknowns. Declare a Scalar or a Field in the model.")
    for name, count in counts.items():
        least = {"warmup": 0, "steps": 8, "max_steps": 8}.get(name, 1)
        if count is not None and not (isinstance(count, int | np.integer) and count >= least):
            raise ValueError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    if not 0 < ess < np.inf:
        raise ValueError(f"ess must be a positive number, not {ess}.")
    if isinstance(start, list) and len(start) != counts["chains"]:
        raise ValueError(f"start has {len(start)} entries for {counts['chains']} chains.")
    if coarse is None and counts["subchain"] is not None:
        raise ValueError("subchain is for delayed acceptance. Give coarse= too.")
    if coarse is not None:
        fine, rough = (
            [(n, p.log, p.block.dimension) for n, p in each.parameters.items()]
            for each in (problem, coarse)
        )
        blocks = zip(problem.space.blocks.values(), coarse.space.blocks.values(), strict=False)
        same = [np.array_equal(a.labels(), b.labels()) for a, b in blocks if a.labels and b.labels]
        if fine != rough or problem.comm.allreduce(not all(same)):
            raise ValueError(
                f"The coarse problem has the unknowns (name, log, size) {rough}, and the problem "
                f"{fine}. Declare the same ones in the same order, with fields on one space."
            )


def _check_room(traces: Traces, chains: int, steps: int) -> None:
    space = traces.problem.space
    size = 24 * steps * len(traces.labels) + 16 * (2 * SNAPSHOTS + 4) * space.size
    what = f"Keeping {chains} chains of {steps} steps"
    check_memory(space.comm, chains * size, what, "Ask for fewer chains, steps or max_steps.")


def _due(state: Chains) -> bool:
    """Whether the last leg took the chains past a power of 1.1, at which they are looked at."""
    before = state.steps - state.traces[-1].shape[1] if state.traces else 0
    return bool(np.diff(np.floor(np.log1p([before, state.steps]) / np.log(1.1)))[0])


def _default(target: Target, guess: Array) -> str:
    size = target.space.dimension
    if size <= (30 if target.vectorized else 5):
        return "random_walk"
    if 1000 < size <= LARGEST and target.space.bounded:
        # pCN rejects a proposal if any entry is outside, where a trajectory bounces.
        space, mode = target.space, centre(target, guess)
        draws = mode.x + _sampler("laplace_pcn", target, None, mode, None)[2](0, 16)
        if sum(space.any(space.clip(x) != x) for x in draws) > 12:
            return "hamiltonian"
    return "hamiltonian" if size <= 1000 else "laplace_pcn"


def _sampler(
    method: str, target: Target, whole: Whole | None, mode: Point, step: float | None
) -> tuple[Kernel, Tuning, Any]:
    """A kernel, its first tuning, and what draws deviations from the Laplace approximation."""
    space, size = target.space, target.space.dimension
    if whole is not None:
        factor = whole.factor(mode)
        spread = lambda rng, count: whole.local(rng.standard_normal((count, size)) @ factor)
        if method == "random_walk":
            return RandomWalk(target, whole), Tuning(step or 2.38 / size**0.5, factor), spread
        tuning = Tuning(step or size**-0.25, factor, DURATION, Warp.none(size))
        return Hamiltonian(target, whole), tuning, spread
    scales = curvatures(target, mode)
    priors = gaussian_priors(target, mode.x, scales)
    spectrum = informed(mode, Reference(space, priors), above=0.03, tolerance=1e-2)
    spectrum = replace(spectrum, values=np.maximum(spectrum.values, -0.99))
    laplace = reference = Reference(space, priors, mode.x, spectrum)
    if method == "pcn":
        reference = Reference(space, gaussian_priors(target, mode.x, scales, 0.1))
        step = step or min(1.0, np.abs(spectrum.values).sum().clip(1.0) ** -0.5)
    return CrankNicolson(target, reference), Tuning(step or 0.5), laplace.deviations


def _starts(
    given: Array | None,
    chains: int,
    targets: list[Target],
    mode: Point,
    spread: Any,
    seed: list[int],
) -> Array:
    """From the Laplace approximation, but drawn in where that leaves the posterior."""
    space = mode.space
    if given is None:
        deviations = spread(np.random.default_rng(seed), chains)
        usual = space.dimension / 2 + 3 * space.dimension**0.5  # the rise of a Gaussian's potential
        given = np.tile(mode.x, (chains, 1))
        for x, deviation in zip(given, deviations, strict=True):
            # Scalars start twice as wide, for R-hat to judge. A field would be slow to shrink.
            for share in 0.5 ** np.arange(-space.replicated, 12):
                # Mirrored at the bounds, so that a mode on one is no obstacle.
                trial = space.clip(2 * space.clip(x + share * deviation) - x - share * deviation)
                found = [target.potentials(trial[None])[0] for target in targets]
                if np.isfinite(found).all() and found[0] < mode.value + 10 + share**2 * usual:
                    x[:] = trial
                    break
    for target in targets:
        for chain in np.flatnonzero(~np.isfinite(target.potentials(given)))[:1]:
            which = "problem" if target.space is space else "coarse problem"
            raise ValueError(
                f"The {which} has no solution, or no prior density, where chain {chain} starts. "
                "Give other values with start=, or widen the bounds."
            )
    return given
