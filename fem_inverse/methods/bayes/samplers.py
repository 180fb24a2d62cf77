"""The choice of a sampler, its first tuning, and the points at which its chains start."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fem_inverse.problem.objective import Point
from fem_inverse.spaces import Array

from .crank_nicolson import CrankNicolson
from .dense import DenseGaussian, GatheredVectors
from .hamiltonian import DURATION, Hamiltonian
from .kernel import TransitionKernel, Tuning
from .laplace_hamiltonian import LaplaceHamiltonian
from .low_rank import LowRankGaussian, curvatures, rough_laplace
from .random_walk import RandomWalk
from .target import TargetDensity
from .warp import Warp

DENSE_METHODS = ("random_walk", "hamiltonian")
METHODS = (*DENSE_METHODS, "laplace_hamiltonian", "pcn", "laplace_pcn")
Approximation = DenseGaussian | LowRankGaussian


def default_method(target: TargetDensity) -> str:
    """The sampler that is likely to need the least time for these unknowns."""
    space = target.space
    if space.dimension <= (30 if target.vectorized else 5):
        return "random_walk"
    if space.replicated:
        return "hamiltonian" if space.dimension <= 1000 else "laplace_hamiltonian"
    gaussian = all(target.prior[n].quadratic for n in space.blocks if n not in space.scalars)
    return "laplace_hamiltonian" if gaussian else "hamiltonian"


def make_sampler(
    method: str, target: TargetDensity, mode: Point, step: float | None
) -> tuple[TransitionKernel, Tuning, Approximation]:
    """A kernel, its tuning before the warm-up, and the Laplace approximation at the mode."""
    size = target.space.dimension
    if method not in DENSE_METHODS:
        laplace = rough_laplace(target, mode)
        if method == "laplace_hamiltonian":
            kernel = LaplaceHamiltonian(target, mode, laplace)
            return kernel, replace(kernel.first, step=step or kernel.first.step), laplace
        if method == "laplace_pcn":
            return CrankNicolson(target, laplace), Tuning(step or 0.5), laplace
        # An unknown without a Gaussian prior gets a normal three times as wide as its posterior.
        prior = LowRankGaussian(target, mode.x, curvatures(target, mode), share=0.1)
        step = step or np.abs(laplace.values).sum().clip(1.0) ** -0.5
        return CrankNicolson(target, prior), Tuning(step), laplace
    vectors = GatheredVectors(target.space)
    dense = DenseGaussian(vectors, mode)
    # The first steps are those that are best for a Gaussian; the two kernels cite their sources.
    if method == "random_walk":
        return RandomWalk(target, vectors), Tuning(step or 2.38 / size**0.5, dense.factor), dense
    tuning = Tuning(step or size**-0.25, dense.factor, DURATION, Warp.none(size))
    return Hamiltonian(target, vectors), tuning, dense


def scattered_starts(
    kernel: TransitionKernel, mode: Point, laplace: Approximation, chains: int, seed: Sequence[int]
) -> Array:
    """Draws of the Laplace approximation, each moved towards the mode until it is plausible."""
    space, starts = mode.space, np.repeat(mode.x[None], chains, axis=0)
    # A Gaussian's potential exceeds its least value by d/2 ± √(d/2); this allows four deviations.
    usual_rise = space.dimension / 2 + 3 * space.dimension**0.5
    deviations = laplace.deviations(np.random.default_rng(seed), chains)
    for x, deviation in zip(starts, deviations, strict=True):
        # Scalars start twice as wide, so that R-hat is a test. A field would be slow to shrink.
        for share in 0.5 ** np.arange(-space.replicated, 12):
            # The point is mirrored at the bounds, so that a mode on one is no obstacle.
            trial = space.clip(2 * space.clip(x + share * deviation) - x - share * deviation)
            found = [target.potentials(trial[None])[0] for target in kernel.targets]
            if np.isfinite(found).all() and found[0] < mode.value + 10 + share**2 * usual_rise:
                x[:] = trial
                break
    return starts
