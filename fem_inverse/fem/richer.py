"""A PDE model with elements of a higher degree or with shorter time steps; see `Model.richer`."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from scipy import sparse

from fem_inverse.problem.observations import Observation, WholeField
from fem_inverse.spaces import Array, Block
from fem_inverse.stepping.grids import subdivided
from fem_inverse.stepping.schemes import march
from fem_inverse.stepping.steps import Equation, Probe
from fem_inverse.stepping.timeline import Phase, Timeline

from .enrichment import Enrichment, degree_of
from .forms.interpolation import Interpolation, is_nodal
from .model import PDEModel

HIGHEST_RISE = 2
"""The most degrees that the check adds. Explicit steps are made short enough for as many."""


class RicherModel(PDEModel):
    """A model's equations, discretised more finely. It has the same unknowns. Collective.

    Where the original chooses its time steps, this one takes the same steps for the same readings,
    so that the two differ by the error of the mesh alone.

    Args:
        degrees, halvings: As for `Model.richer`.
    """

    def __init__(self, original: PDEModel, degrees: int, halvings: int) -> None:
        self.enrichment = Enrichment.of(original.V, degrees) if degrees else None
        V = self.enrichment.V if self.enrichment else original.V
        super().__init__(V, original.declared, original.budget)
        self.original, self.halvings, self.fixed = original, halvings, original.fixed
        self.symbols = original.symbols
        if self.enrichment:
            self.symbols = self.enrichment.symbols(original.symbols)
        self.timeline = self._richer(original.timeline)

    def _richer(self, timeline: Timeline) -> Timeline:
        return self._timeline([self._phase(phase) for phase in timeline.phases])

    def _phase(self, phase: Phase) -> Phase:
        grid, start = phase.grid, phase.start and self._equation(phase.start)
        if grid is not None and not phase.adaptive:
            # A model that differs by its steps alone is compared with the original as it is.
            in_time_only = self.halvings and not self.enrichment
            more = 0 if in_time_only else halvings_for_stability(self.original, phase)
            grid = subdivided(grid, self.halvings + more)
        equation = self._equation(phase.equation)
        return replace(phase, equation=equation, start=start, grid=grid, adaptive=False)

    def _equation(self, equation: Equation) -> Equation:
        if self.enrichment is None:
            return equation
        if equation.enriched is None:
            raise NotImplementedError("the model's equation was not made from a weak form")
        return equation.enriched(self.enrichment)

    def steps_for(self, observations: Mapping[str, Observation]) -> Callable[[], Timeline]:
        if not self.original.chooses_steps:
            return super().steps_for(observations)
        chosen = self.original.steps_for(observations)
        return cache(lambda: self._richer(chosen()))

    def probe(self, observation: Observation) -> tuple[Probe, Block]:
        if not (self.enrichment and isinstance(observation, WholeField)):
            return super().probe(observation)
        # The readings remain the values at the nodes of the original space.
        (probe, block), V = self.original.probe(observation), self.original.V
        if not is_nodal(V):
            raise NotImplementedError("WholeField reads dofs that are not values at points")
        operator = Interpolation(self.symbols, self.symbols.u, V)
        matrix = sparse.eye_array(probe.matrix.shape[0], operator.size, format="csr")
        return replace(probe, operator=operator, matrix=matrix), block

    def flatten(self, states: Any) -> Array:
        return self.original.flatten(states)


def halvings_for_stability(model: PDEModel, phase: Phase) -> int:
    """How often a phase's steps must be halved to stay as stable at the highest degree.

    The largest eigenvalue of a derivative grows like (p + 1)². A form with fluxes between cells is
    taken to be of first order, and any other of second. Implicit steps need no halving.
    """
    if phase.grid is None or phase.adaptive or march(phase.scheme, phase.grid[:2])[0].state[0]:
        return 0
    residual: Any = phase.equation.residual
    growth = 1 + HIGHEST_RISE / (degree_of(model.V) + 1)
    return int(np.ceil(np.log2(growth ** (2 if residual.facets else 4))))


def richer(model: PDEModel, degrees: int, halvings: int) -> PDEModel:
    """The richer model, or the model itself if it would be no different."""
    named = [phase for phase in model.phases if phase.grid is not None and not phase.adaptive]
    shortened = any(halvings or halvings_for_stability(model, phase) for phase in named)
    return RicherModel(model, degrees, halvings) if degrees or shortened else model
