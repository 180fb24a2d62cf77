"""Running chains: in legs, after each of which they meet, pool what they learned, and are saved."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fem_inverse.problem.problem import Problem
from fem_inverse.results.run import Run
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Array, Vector, allsum

from .kernel import TransitionKernel, Tuning, Walker

PROBES = 6
"""The number of randomly chosen entries of a field that are traced, beside its mean."""
SNAPSHOTS = 25
"""Each chain keeps between this many and twice this many whole states."""


class Traces:
    """What is kept of every step: the scalars, a few numbers of each field, and the potential.

    Attributes:
        labels: The name of each column.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, space = problem, problem.space
        self.labels: list[str] = []
        whole = [name for name, block in space.blocks.items() if block.distributed is None]
        for name in whole:
            shape = getattr(problem.parameters[name], "shape", (space.blocks[name].size,))
            self.labels += [f"{name}{list(i) if shape else ''}" for i in np.ndindex(shape)]
        self._entries = space.join(dict.fromkeys(whole, 1.0)) > 0
        probes = []
        for name in (name for name in space.blocks if name not in whole):
            block = space.blocks[name]
            lots = block.normal(np.random.default_rng(0), PROBES)
            best = np.max(space.comm.allgather(lots.max(axis=1, initial=-np.inf)), axis=0)
            mean = block.weights / allsum(space.comm, np.sum(block.weights))
            probes += [space.join({name: row}) for row in (mean, *(lots == best[:, None]))]
            self.labels += [f"{name} mean", *(f"{name} probe {i}" for i in range(PROBES))]
        self._probes = np.reshape(probes, (len(probes), space.size))
        self.labels.append("potential")

    def of(self, values: Array, potentials: Array) -> Array:
        probed = self.problem.space.pair(values, self._probes)
        return np.column_stack([values[:, self._entries], probed, potentials])


@record("Moments")
class RunningMoments:
    """The running mean and sum of squared deviations of the natural values."""

    count: int
    mean: Vector
    squares: Vector

    @classmethod
    def of(cls, rows: Array) -> "RunningMoments":
        mean = rows.mean(axis=0)
        return cls(len(rows), mean, np.square(rows - mean).sum(axis=0))

    def __add__(self, other: "RunningMoments") -> "RunningMoments":
        count, shift = self.count + other.count, other.mean - self.mean
        between = shift**2 * (self.count * other.count / count)
        mean = self.mean + shift * (other.count / count)
        return RunningMoments(count, mean, self.squares + other.squares + between)


@record("Chains")
class Chains:
    """All that the chains need to go on, and all that they have found.

    Attributes:
        mode: Where the posterior's Laplace approximation is centred.
        x: The state of each chain.
        legs: How many legs are done, warm-up included. The number seeds the next leg.
        moments: The running moments of each chain.
        traces: For each leg, an array of chains, steps and traced numbers.
        snapshots: The states of all chains at every `stride`-th step.
        tally: What became of the proposals since the warm-up.
        work: The numbers of evaluations and gradients, warm-up included.
    """

    mode: Vector
    x: Vector
    tuning: Tuning
    legs: int
    moments: list[RunningMoments]
    traces: list[Array]
    snapshots: list[Vector]
    stride: int
    tally: dict[str, int]
    work: dict[str, int]

    @classmethod
    def starting(cls, mode: Array, x: Array, tuning: Tuning) -> "Chains":
        moments = [RunningMoments(0, 0 * row, 0 * row) for row in x]
        return cls(mode, x, tuning, 0, moments, [], [], 1, {}, {})

    @property
    def steps(self) -> int:
        return self.moments[0].count


class ChainRunner:
    """Moves the chains of all groups by one leg at a time. Collective.

    Each leg of each chain has its own random stream, so neither the groups nor a restart matter.
    """

    def __init__(self, traces: Traces, run: Run, key: str, seed: Sequence[int]) -> None:
        self.traces, self.run, self.key, self.seed = traces, run, key, seed
        self.ensemble = run.ensemble

    def save(self, chains: Chains, force: bool = False) -> Chains:
        self.ensemble.map(lambda _: self.run.save(self.key, chains, force), [0])
        return chains

    def _leg(self, chains: Chains, kernel: TransitionKernel, run: Callable) -> tuple[Chains, list]:
        """Have `run` move this group's walkers, and gather what it gives for each."""
        groups = self.ensemble.groups

        def share(group: int) -> tuple[dict, Counter]:
            for target in kernel.targets:
                target.work.clear()
            mine = range(group, len(chains.x), groups)
            rngs = [np.random.default_rng([*self.seed, chains.legs, chain]) for chain in mine]
            step = chains.tuning.step
            walkers = [kernel.walker(chains.x[c], step, r) for c, r in zip(mine, rngs, strict=True)]
            outcomes = zip(run(walkers), walkers, strict=True)
            found = {c: (w.x, w.tally, o) for c, (o, w) in zip(mine, outcomes, strict=True)}
            return found, sum((target.work for target in kernel.targets), Counter())

        shares = self.ensemble.map(share, range(min(groups, len(chains.x))))
        found = {chain: outcome for part, _ in shares for chain, outcome in part.items()}
        x, tallies, outcomes = zip(*(found[chain] for chain in sorted(found)), strict=True)
        kernel.target.check_proper(np.array(x))
        work = sum((work for _, work in shares), Counter(chains.work))
        tally = sum(tallies, Counter(chains.tally))
        moved = replace(chains, x=np.array(x), legs=chains.legs + 1)
        return replace(moved, tally=dict(tally), work=dict(work)), list(outcomes)

    def warm(
        self, chains: Chains, kernel: TransitionKernel, count: int, tune: bool, learn: bool
    ) -> Chains:
        """A leg of the warm-up, which may tune the step size and learn the rest."""
        batches, thinning = -(-count // kernel.batch), 1 + count // 1000
        learn = learn and chains.tuning.factor.size > 0

        def run(walkers: list[Walker]) -> list:
            logs = np.zeros((batches, len(walkers)))
            kept: list[list[Array]] = [[] for _ in walkers]
            for batch in range(batches):
                moves = kernel.move(walkers, chains.tuning, kernel.batch)
                for chain, (walker, own) in enumerate(zip(walkers, moves, strict=True)):
                    # Robbins-Monro, with a gain that starts high enough to mend a bad scale.
                    change = tune * (own.acceptance - kernel.acceptance) * 2 / (1 + batch) ** 0.6
                    walker.step = min(kernel.largest, walker.step * np.exp(change))
                    logs[batch, chain] = np.log(walker.step)
                    if learn:
                        slopes = own.points if own.gradients is None else own.gradients
                        kept[chain].append(np.stack([own.points, slopes], 1)[::thinning].copy())
            return list(zip(logs[batches // 2 :].mean(axis=0), kept, strict=True))

        moved, outcomes = self._leg(chains, kernel, run)
        logs, kept = zip(*outcomes, strict=True)
        tuning = chains.tuning
        if tune:
            tuning = replace(tuning, step=float(np.exp(np.mean(logs))))
        if learn:
            rows = np.array([np.concatenate(own) for own in kept])
            tuning = kernel.learn(tuning, rows[:, :, 0], rows[:, :, 1], count * len(logs))
        return self.save(replace(moved, tuning=tuning, tally={}))

    def draw(self, chains: Chains, kernel: TransitionKernel, count: int) -> Chains:
        """A leg whose steps are kept."""
        problem, first = self.traces.problem, chains.steps
        stride = chains.stride
        while (first + count) // stride > 2 * SNAPSHOTS:
            stride *= 2
        # The states of a field are dropped as soon as they have entered the moments.
        batch = max(kernel.batch, 2**16 // problem.space.dimension)

        def run(walkers: list[Walker]) -> list:
            records: list = [([], [], RunningMoments(0, 0 * w.x, 0 * w.x)) for w in walkers]
            for start in range(0, count, batch):
                moves = kernel.move(walkers, chains.tuning, min(batch, count - start))
                for chain, own in enumerate(moves):
                    traces, snapshots, moments = records[chain]
                    values = problem.natural.values(own.points)
                    traces.append(self.traces.of(values, own.potentials))
                    snapshots.extend(own.points[(-first - start - 1) % stride :: stride].copy())
                    records[chain] = traces, snapshots, moments + RunningMoments.of(values)
            return [(np.concatenate(traces), *rest) for traces, *rest in records]

        moved, outcomes = self._leg(chains, kernel, run)
        traces, snapshots, moments = zip(*outcomes, strict=True)
        thinning = stride // chains.stride
        earlier = chains.snapshots[thinning - 1 :: thinning]
        self.run.step(steps=count)
        moved = replace(
            moved,
            moments=[old + new for old, new in zip(chains.moments, moments, strict=True)],
            traces=[*chains.traces, np.array(traces)],
            snapshots=earlier + [np.array(states) for states in zip(*snapshots, strict=True)],
            stride=stride,
        )
        return self.save(moved)
