"""Sampling a posterior: the arguments, the warm-up, and when to stop."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fem_inverse.diagnostics.findings import examine
from fem_inverse.diagnostics.vanishing import doubts_if_vanishing
from fem_inverse.ensemble import Ensemble
from fem_inverse.errors import SolveError, collectively
from fem_inverse.methods.discretization.hidden_valleys import doubts_about_hidden_valleys
from fem_inverse.methods.discretization.shift import shift_at, shift_of
from fem_inverse.optimize.fit import Fit, minimize
from fem_inverse.optimize.modes import RUGGED_WORK
from fem_inverse.optimize.time_grids import UNCHECKED, finer_for_intervals
from fem_inverse.problem.objective import Point, is_few
from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Folder, Run
from fem_inverse.runtime.arguments import check_choice, check_positive
from fem_inverse.runtime.doubts import Doubt
from fem_inverse.spaces import Array, Seed, Space

from .centre import centre
from .chains import ChainRunner, Chains, RunningMoments, Traces
from .cliffs import DRAWS, doubts_about_cliffs
from .correction import attempts
from .delayed import DelayedAcceptance, aligned
from .dense import check_dense_size
from .existence import check_existence, refuse_runaway
from .jumps import ModeJumps, Modes, only, search_modes
from .kernel import TransitionKernel, Tuning
from .missed_modes import missed_modes
from .posterior import Posterior
from .samplers import (
    DENSE_METHODS,
    METHODS,
    Approximation,
    default_method,
    make_sampler,
    scattered_starts,
)
from .summaries import surrogate_doubts
from .target import TargetDensity
from .thin_tails import SLOW, doubts_about_tails

WARMUP_WINDOWS = (1, 1, 2, 4, 6, 2)
"""The lengths of the warm-up's legs, in sixteenths. The first and last tune only the step size."""
DIAGNOSE_AFTER_GROWTH = 1.1
"""The chains are diagnosed whenever their length passes a power of this. Diagnostics read all
steps, so at fixed intervals they would cost more than a cheap model does."""
CHECKED_SAMPLES = 6
"""Chosen time steps are checked at so many outlying samples: both tails of three unknowns."""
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
    correct_surrogate: bool = True,
    search: bool = True,
    seed: Seed = 0,
    ensemble: Ensemble | None = None,
    checkpoint: Folder = None,
    progress: bool = True,
) -> Posterior:
    """Sample the posterior by Markov chains, until they have converged. Collective.

    Args:
        problem: The problem, or a fit of it, which only shortens the search for the mode.
        steps: The number of steps that each chain keeps. By default the chains run until they
            have converged.
        method: "random_walk", by default for up to 5 unknowns (30 with a surrogate);
            "hamiltonian", for up to 1000 scalars; "laplace_hamiltonian", for more, and for fields
            with a Gaussian prior; or "pcn" or "laplace_pcn", whose steps need no gradient.
        ess: The least effective sample size that counts as converged.
        max_steps: Without `steps`, give up after this many: by default 6 to 125 times `ess`.
        warmup: The number of steps of each chain that tune the sampler and are then dropped.
        step_size: A fixed step size instead of a tuned one. For pCN it is β, between 0 and 1.
        start: Where the search for the mode starts, as values by name or a flat vector; or a list
            that says where each chain itself starts.
        coarse: A cheaper problem with the same unknowns. It makes the proposals, and delayed
            acceptance removes its error.
        subchain: The number of steps on `coarse` for each solve of the problem itself.
        correct_surrogate: If the problem's model is a surrogate that is too far off where the
            posterior is, rebuild it there, and failing that use delayed acceptance. With False,
            its error stays in the result, as a doubt.
        search: With up to 50 scalars, search for other modes by fits from the prior. The chains
            jump between those that have mass. Beside a field they cannot, which is a doubt.
        ensemble: Shares the chains out between its groups. The draws do not depend on the groups.
        checkpoint: A folder in which to keep the chains, and from which to resume or extend them.
    """
    # The shift of a fit serves the chains too, unless it was found under a constraint.
    fit = problem if type(problem) is Fit else None
    if isinstance(problem, Fit):
        start, problem = problem.x if start is None else start, problem.problem
    _check_problems(problem, coarse)
    if coarse is None and subchain is not None:
        raise ValueError("subchain is for delayed acceptance. Give coarse= too.")
    if (given := isinstance(start, list)) and len(start) != chains:
        raise ValueError(f"start has {len(start)} entries for {chains} chains.")
    starts = np.array([problem.vector(x) for x in (start if isinstance(start, list) else [start])])
    if problem.chooses_steps and problem.fitted_at is None:
        with Run("sample", problem, progress=progress):  # a rough fit finds the time steps
            problem = minimize(problem, starts[0], tolerance=1e-3, progress=progress).problem
    method = method or default_method(TargetDensity(coarse or problem))
    entropy = np.random.default_rng(seed).integers(2**32, size=4).tolist()
    tuning: dict = {
        "chains": chains,
        "warmup": warmup,
        "step_size": step_size,
        "subchain": subchain,
    }
    sampler = Sampler(method, steps, max_steps, ess, correct_surrogate, search, fit, **tuning)
    settings, groups = tuning | {"sampler": method, "seed": entropy}, problem.tasks(ensemble)
    if checkpoint is not None:
        settings["start"] = problem.digest(starts)
        settings |= {f"coarse: {k}": v for k, v in (coarse.fingerprint if coarse else {}).items()}
    with Run("sample", problem, settings, checkpoint, progress, groups) as run:
        for key, sampled, proposing in attempts(problem, coarse, starts[0], ensemble):
            outcome: Posterior | Problem | None = sampled
            while isinstance(outcome, Problem):  # Each is on finer time steps than the one before.
                name = key if outcome is sampled else f"{key} on {outcome.step_count} time steps"
                traces = Traces(outcome if sampled is problem else problem)
                runner = ChainRunner(traces, run, name, entropy)
                finer = run.load(kept := f"time grid after {name}")
                outcome = finer or sampler.run(runner, outcome, proposing, starts, given)
                if finer is None and isinstance(outcome, Problem):
                    run.save(kept, outcome, force=True)
            if outcome:
                return run.finish(outcome)
    raise AssertionError("The last attempt has no surrogate, and so always gives a posterior.")


@dataclass(frozen=True)
class Sampler:
    """Runs chains as the arguments of `sample` with the same names say. Collective."""

    method: str
    steps: int | None
    max_steps: int | None
    ess: float
    correct_surrogate: bool
    search: bool
    fit: Fit | None
    chains: int
    warmup: int | None
    step_size: float | None
    subchain: int | None

    def __post_init__(self) -> None:
        smallest = {"chains": 1, "steps": 8, "max_steps": 8, "warmup": 0, "subchain": 1}
        for name, least in smallest.items():
            count = getattr(self, name)
            if count is not None and not (isinstance(count, int | np.integer) and count >= least):
                raise ValueError(
                    f"{name} must be a whole number of at least {least}, not {count!r}."
                )
        check_positive(ess=self.ess)
        check_choice("method", self.method, METHODS)
        step = self.step_size
        if step is not None and not 0 < step <= (1 if "pcn" in self.method else 1e300):
            raise ValueError(f"step_size must be positive, and for pCN at most 1, not {step}.")

    @property
    def limit(self) -> int:
        """The most steps that a chain takes after its warm-up."""
        per_sample = {"laplace_hamiltonian": 25, "hamiltonian": 100}.get(self.method, 500)
        return self.steps or self.max_steps or int(self.ess * per_sample / self.chains) + 8

    def run(
        self, runner: ChainRunner, problem: Problem, coarse: Problem | None, x: Array, given: bool
    ) -> Posterior | Problem | None:
        """Start the chains or resume them, warm them up, and draw from them.

        It gives None as soon as it is clear that a surrogate's error has to be corrected. If
        the chains went where the time steps are too long, it gives the problem on finer ones.

        Args:
            x, given: The search for the mode starts at the first row of `x`. If `given` is set,
                each chain starts at its row.
        """
        runner.check_memory(self.chains, self.limit)
        if self.method in DENSE_METHODS:
            check_dense_size(problem.space, self.chains)
        target, state = TargetDensity(problem, "", runner.poll), runner.run.load(runner.key)

        def prepare(mode: Point) -> tuple[TransitionKernel, Tuning, Approximation]:
            runner.run.stage("preparing the sampler")
            cheap = coarse and TargetDensity(
                aligned(coarse, problem, mode.x), "coarse ", runner.poll
            )
            return make_sampler(self.method, cheap or target, mode, self.step_size)

        # One group may meet SIGTERM here before the others, which must not be left waiting for it.
        with collectively(runner.ensemble.across):
            runner.run.stage("finding the mode")
            mode = centre(target, x[0]) if state is None else target.at(state.mode)
            if self.correct_surrogate and surrogate_doubts(problem, mode.x[None]):
                return None
            refuse_runaway(problem, x[0], mode.x)
            inner, tuning, laplace = prepare(mode)
            improper = check_existence(problem.exact, mode.x, laplace.covariance)
            modes = (state and state.modes) or only(mode.x)
            if state is None and self.search and not improper:
                modes = search_modes(target, mode, coarse, x if given else ())
            if state is None and modes.moved:
                mode = target.at(modes.points[0])
                inner, tuning, laplace = prepare(mode)
                improper = check_existence(problem.exact, mode.x, laplace.covariance)
            kernel = self._whole_kernel(target, inner, tuning, modes)
            if state is None:
                work = dict(sum((each.work for each in kernel.targets), Counter()))
                if not given:
                    x = scattered_starts(kernel, mode, laplace, self.chains, runner.seed)
                kernel.check_starts(x)
                moments = [RunningMoments(0, 0 * row, 0 * row) for row in x]
                state = Chains(mode.x, x, tuning, moments, work=work, modes=modes)
        posterior = self._draw(runner, self._warm_up(runner, state, kernel, inner), kernel)
        if (biased := surrogate_doubts(problem, posterior.samples)) and self.correct_surrogate:
            return None
        try:
            outlying = _outlying(problem.space, posterior.samples) if problem.chooses_steps else []
            if finer := finer_for_intervals(problem, mode.x, outlying):
                return finer
        except SolveError as error:
            biased += (Doubt("time_steps", f"{UNCHECKED} {error}"),)
        fit = self.fit if self.fit and self.fit.problem is posterior.problem else None
        shift = shift_of(fit) if fit and not modes.moved else shift_at(posterior.problem, mode.x)
        doubts = improper + biased + posterior.doubts
        if self.search and not improper:
            doubts += doubts_about_hidden_valleys(shift, budget=RUGGED_WORK)
        doubts += doubts_about_cliffs(problem, states := posterior.states(DRAWS))
        is_slow = posterior.min_ess < SLOW * self.chains * posterior.traces.shape[1]
        if is_slow and not doubts and len(modes.points) == 1:
            doubts += doubts_about_tails(problem, states, posterior.min_ess)
        for point in [mode, *map(target.at, modes.points[1:])]:
            doubts += doubts_if_vanishing(problem, point.x, problem.predictions(point))
        if self.search and not improper and not is_few(problem.space):
            draws, spread = posterior.draws, laplace.covariance
            searched, missed = missed_modes(problem, mode.x, "sample", draws, spread)
            checked = posterior.checked.replace(modes.checked, searched)
            posterior, doubts = replace(posterior, checked=checked), (*doubts, *missed)
        findings = examine(problem, mode.x, problem.predictions(mode))
        return replace(posterior, findings=findings, doubts=doubts)._with_shift(shift)

    def _whole_kernel(
        self, target: TargetDensity, inner: TransitionKernel, tuning: Tuning, modes: Modes
    ) -> TransitionKernel:
        """The first mode's kernel, with delayed acceptance and jumps to other modes as needed."""
        kernels, tunings, steps = [inner], [tuning], min(inner.subchain, target.space.dimension)
        for x in modes.points[1:]:
            kernel, own, _ = make_sampler(self.method, inner.target, target.at(x), self.step_size)
            kernels, tunings = [*kernels, kernel], [*tunings, own]
        if inner.target is not target:
            kernels, steps = [DelayedAcceptance(target, k, self.subchain) for k in kernels], 1
        return kernels[0] if len(kernels) == 1 else ModeJumps(modes, kernels, tunings, steps)

    def _warm_up(
        self, runner: ChainRunner, state: Chains, kernel: TransitionKernel, inner: TransitionKernel
    ) -> Chains:
        """The legs of the warm-up that are still to do. All but the last use the `inner` kernel."""
        warmup = inner.warmup if self.warmup is None else self.warmup
        windows = [-(-warmup * share // 16) for share in WARMUP_WINDOWS if warmup]
        runner.run.stage("warm-up", sum(windows[state.legs :]))
        for leg in range(state.legs, len(windows)):
            last, tune = leg == len(windows) - 1, self.step_size is None
            learn = leg > 0 and not last
            state = runner.warm(state, kernel if last else inner, windows[leg], tune, learn)
        return state

    def _draw(self, runner: ChainRunner, state: Chains, kernel: TransitionKernel) -> Posterior:
        """Go on until the chains have mixed, or have reached their limit."""
        before = state.steps
        runner.run.stage("drawing", self.steps and self.steps - before)
        while True:
            if state.steps >= self.limit or (self.steps is None and _diagnosis_due(state)):
                argument = "steps" if self.steps else "max_steps"
                posterior = Posterior.of(runner, self.method, state, self.ess, argument)
                runner.figures["ess"] = round(posterior.min_ess)
                # R-hat usually takes a quarter more steps than the effective sample size does.
                needed = state.steps * max(1.25 * self.ess / max(posterior.min_ess, 1), 1.1)
                runner.run.expect(int(min(needed, self.limit)) - before)
                if state.steps >= self.limit or all(d.kind != "mixing" for d in posterior.doubts):
                    runner.save(state, force=True)
                    return posterior
            # The legs of cheap chains grow, or the meetings between legs would dominate the time.
            longest = kernel.pace * (100 if kernel.target.vectorized else 1)
            length = np.clip(state.steps // 8, kernel.pace, longest)
            state = runner.draw(state, kernel, int(min(length, self.limit - state.steps)))


def _outlying(space: Space, samples: Array) -> list[Array]:
    """A few samples, each of which is the farthest from the mean and from those before it."""
    spread = samples.std(axis=0)
    scaled = (samples - samples.mean(axis=0)) / np.where(spread > 0, spread, 1.0)
    chosen, gaps = [], space.pair_rows(scaled, scaled)
    for _ in range(min(CHECKED_SAMPLES, len(samples))):
        chosen.append(int(gaps.argmax()))
        offsets = scaled - scaled[chosen[-1]]
        gaps = np.minimum(gaps, space.pair_rows(offsets, offsets))
    return list(samples[chosen])


def _check_problems(problem: Problem, coarse: Problem | None) -> None:
    if not isinstance(problem, Problem) or not isinstance(coarse, Problem | None):
        raise TypeError("sample takes a Problem or a Fit, and a Problem as coarse=.")
    if not problem.parameters:
        raise ValueError("The problem has no unknowns. Declare a Scalar or a Field in the model.")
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
        wide, narrow = TargetDensity(problem).space, TargetDensity(coarse).space
        if wide.any((narrow.lower > wide.lower) | (narrow.upper < wide.upper)):
            raise ValueError(
                "The coarse problem's bounds or priors exclude values that the problem allows, so "
                "the chains could never reach them. Give both the same."
            )


def _diagnosis_due(state: Chains) -> bool:
    before = state.steps - state.traces[-1].shape[1] if state.traces else 0
    powers = np.floor(np.log1p([before, state.steps]) / np.log(DIAGNOSE_AFTER_GROWTH))
    return bool(powers[1] > powers[0])
