"""The stages of a model in sequence, and where a time lies among their steps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from fem_inverse.spaces import Array, Indices

from .memory import Budget
from .plan import Plan, Stage
from .schemes import bracket, march, rounding
from .steps import DofLayout, Equation, Probe, Step


@dataclass(frozen=True, eq=False)
class Phase:
    """One steady or transient model in a sequence.

    Attributes:
        grid: The times at which its steps begin and end; None for a steady model.
        scheme: The name of the time scheme.
        start: The equation that sets the initial state.
        continues: Whether it starts from the state before it instead, where there is one.
    """

    equation: Equation
    grid: Array | None = None
    scheme: str = ""
    start: Equation | None = None
    continues: bool = False


class Timeline:
    """Phases in sequence, as one list of steps. Immutable."""

    def __init__(self, phases: Sequence[Phase], layout: DofLayout, budget: Budget) -> None:
        self.phases, self.layout, self.budget = list(phases), layout, budget
        self.stages: list[Stage] = []
        self.levels: list[Indices] = []
        """For each phase, the steps that give the states at the times of its grid."""
        for phase, following in zip(phases, [*phases[1:], None], strict=True):
            self._append(phase, following)

    def _append(self, phase: Phase, following: Phase | None) -> None:
        if phase.grid is None:
            # A steady state that a transient phase starts from holds at its initial time.
            timed = following is not None and following.grid is not None
            steps = [Step(float(following.grid[0]) if timed else 0.0)]  # type: ignore[union-attr, index]
        else:
            steps, time = march(phase.scheme, phase.grid), float(phase.grid[0])
            if phase.start and not (phase.continues and self.stages):
                assign = Step(time, state=(0.0, 1.0), rate=(1.0,), reached=time)
                self.stages.append((phase.start, [assign]))
        first = sum(len(steps) for _, steps in self.stages)
        own = [first + i for i, step in enumerate(steps) if step.observable]
        self.levels.append(np.array(own if phase.grid is None else [first - 1, *own]))
        self.stages.append((phase.equation, steps))

    @cached_property
    def plan(self) -> Plan:
        """The steps in windows. Collective."""
        return Plan(self.stages, self.layout, self.budget)

    def chosen(self, stage: int | None) -> list[int]:
        """The positions of the phases that are read: the given one, or all."""
        count = len(self.phases)
        if stage is not None and not -count <= stage < count:
            raise ValueError(f"There is no stage {stage} among {count}.")
        return list(range(count)) if stage is None else [stage % count]

    def owners(self, times: Array, stage: int | None) -> Indices:
        """The phase that is read at each time. Where one ends and the next begins, the next is."""
        grids = {n: grid for n in self.chosen(stage) if (grid := self.phases[n].grid) is not None}
        if not grids:
            raise ValueError("The readings have times, but the model is steady. Leave them out.")
        owners = np.full(len(times), min(grids))
        for (_, before), (number, after) in pairwise(grids.items()):
            if before[-1] - after[0] > rounding(before, after):
                raise ValueError("The stages overlap in time. Say which is read with stage=.")
            owners[times >= after[0] - rounding(before, after)] = number
        return owners

    def interpolation(self, times: Array | None, stage: int | None) -> tuple[Indices, Array]:
        """For each time, a row of steps and the weights that interpolate between their states.

        Without times there is one row, for the end.
        """
        if times is None:
            return np.full((1, 1), self.levels[self.chosen(stage)[-1]][-1]), np.ones((1, 1))
        owners = self.owners(times, stage)
        around, weights = np.zeros((len(times), 2), int), np.zeros((len(times), 2))
        for number in np.unique(owners):
            grid, levels, own = self.phases[number].grid, self.levels[number], owners == number
            earlier, later, share = bracket(grid, times[own], "the simulation")
            around[own] = np.column_stack([levels[earlier], levels[later]])
            weights[own] = np.column_stack([1 - share, share])
        return around, weights

    def place(self, probe: Probe, times: Array | None, stage: int | None) -> Probe:
        """The probe that reads the steps, from one whose levels are positions in `times`."""
        levels, weights = (part[probe.levels] for part in self.interpolation(times, stage))
        entry, node = np.nonzero(weights)
        return replace(
            probe,
            rows=probe.rows[entry],
            sensors=probe.sensors[entry],
            levels=levels[entry, node],
            weights=probe.weights[entry] * weights[entry, node],
        )
