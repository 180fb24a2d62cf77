"""The leading eigenpairs of `H v = λ R v`, from the actions of H and of R⁻¹ on blocks.

The method is block Lanczos with full reorthogonalisation: Golub and Van Loan, "Matrix
Computations", 4th edition, 2013, section 10.3.
"""

import numpy as np

from fem_inverse.errors import SolveError
from fem_inverse.runtime.memory import check_memory
from fem_inverse.runtime.records import record
from fem_inverse.spaces import Action, Array, Dual, Seed, Space, Vector

ROUNDING = 1e-13
"""The error of an action of H relative to its largest eigenvalue: some hundred machine epsilons."""
FIRST_ENTRIES = 2**22
"""A basis has room for so many entries from the start. Unused rows cost nothing, and copies do."""


@record("Spectrum")
class Spectrum:
    """The outcome of `eigenpairs`, in order of decreasing magnitude.

    Attributes:
        vectors: One row for each value. They are orthonormal in the inner product of R.
        duals: R times each vector, so that `H ≈ duals.T @ diag(values) @ duals`.
        residuals: For each value, a bound on its distance from an eigenvalue.
        remainder: The magnitude of the first eigenvalue that was left out; zero if none was.
        converged: False if `max_rank` cut it short.
        actions: How many vectors H was applied to.
    """

    values: Array
    vectors: Vector
    duals: Dual
    residuals: Array
    remainder: float
    converged: bool
    actions: int


def eigenpairs(
    operator: Action,
    inverse: Action,
    space: Space,
    *,
    rank: int | None = None,
    above: float = 0.0,
    tolerance: float = 1e-3,
    max_rank: int = 1000,
    block: int = 8,
    seed: Seed = 0,
) -> Spectrum:
    """The eigenpairs of largest magnitude, by block Lanczos, reorthogonalised. Collective.

    The basis grows until the residuals prove the accuracy, which no fixed oversampling can.

    Args:
        operator: The symmetric H, from a block of vectors to a block of dual vectors.
        inverse: The positive definite R⁻¹, from a block of dual vectors to a block of vectors.
        rank: Find at most this many.
        above: Find only those of greater magnitude.
        tolerance: The relative error that is allowed in each eigenvalue.
        max_rank: Without `rank`, give up at this many.
        block: How many vectors the operators take at a time.
    """
    if (rank is not None and rank < 1) or max_rank < 1 or not (tolerance > 0 and above >= 0):
        raise ValueError(
            f"The rank ({rank or max_rank}) and the tolerance ({tolerance}) must be positive, and "
            f"the least eigenvalue ({above}) must not be negative."
        )
    most = min(rank or max_rank, space.dimension)
    limit = min(space.dimension, 4 * most + 50 * block)
    basis = _LanczosBasis(inverse, space, np.random.default_rng(seed))
    basis.reserve(min(limit, max(2 * (rank or 0) + 4 * block, FIRST_ENTRIES // space.dimension)))
    fresh, projected, due = basis.random(min(block, limit)), np.zeros((0, 0)), 0.0
    images = inverse(fresh)
    while True:
        new = basis.extend(fresh, images, np.abs(projected).max(initial=0.0))
        fresh, size = operator(basis.vectors[new]), basis.count
        rows = space.pair(fresh, basis.vectors)
        if not np.isfinite(rows).all():
            raise SolveError("The operator whose eigenvalues are sought is not finite.")
        projected = np.pad(projected, (0, size - len(projected)))
        projected[new] = rows
        fresh = basis.project(fresh - rows @ basis.duals, passes=1)
        images = inverse(fresh)
        if size < min(due, limit):
            continue
        due = 1.05 * size  # solved at every step, the dense eigenproblem would dominate the time
        values, mix = np.linalg.eigh(projected)
        order = np.argsort(-np.abs(values))
        values, mix, sizes = values[order], mix[:, order], np.abs(values[order])
        residuals = np.sqrt(np.abs(np.sum(mix[new] * (space.pair(fresh, images) @ mix[new]), 0)))
        count = min(most, int(np.sum(sizes > above)) if above else size)
        # The first unwanted eigenvalue must converge too, to show that none was missed.
        watched, whole = slice(count + 1), size == space.dimension
        least = max(sizes[watched][-1], above)
        allowed = tolerance * np.sqrt(np.maximum(sizes, least) * least) + ROUNDING * sizes[0]
        settled = count < size and size > block and (residuals <= allowed)[watched].all()
        if settled or size >= limit:
            break
    # A block finds no more copies of a multiple eigenvalue than it has vectors.
    found = values[:count][sizes[:count] > max(1e3 * ROUNDING * sizes[0], least * (1 + tolerance))]
    copies = np.isclose(found[:, None], found, rtol=1e-6, atol=0).sum(axis=0).max(initial=0)
    if copies >= block and not whole:
        wanted: dict = {"rank": rank, "above": above, "tolerance": tolerance, "max_rank": max_rank}
        return eigenpairs(operator, inverse, space, block=2 * block, seed=seed, **wanted)
    # Signs are arbitrary, so rounding would choose them, and differently on other ranks.
    mix = mix[:, :count] * np.where(mix[0, :count] < 0, -1, 1)
    remainder = float(sizes[count]) if count < size else 0.0
    complete = rank is not None or remainder <= above
    pairs = (values[:count], mix.T @ basis.vectors, mix.T @ basis.duals, residuals[:count])
    return Spectrum(*pairs, remainder, bool((settled or whole) and complete), size)


class _LanczosBasis:
    """R-orthonormal vectors. Their images under R are kept too, so R itself is never applied."""

    def __init__(self, inverse: Action, space: Space, rng: np.random.Generator) -> None:
        self.inverse, self.space, self.rng = inverse, space, rng
        self.count, self._rows = 0, np.empty((2, 0, space.size))
        self.vectors, self.duals = self._rows

    def reserve(self, count: int) -> None:
        space = self.space
        check_memory(
            space.comm,
            32 * count * space.dimension // (1 if space.replicated else space.comm.size),
            f"A basis of {count} vectors for the eigenvalues",
            "Ask for a lower rank, or use more machines.",
        )
        rows = np.empty((2, count, space.size))
        rows[:, : self.count] = self._rows[:, : self.count]
        self._rows = rows

    def random(self, count: int) -> Array:
        """Random dual vectors of unit norm."""
        space = self.space
        duals = np.sqrt(space.weights) * space.normal(self.rng, count)
        images, scaled = self.inverse(duals), np.zeros_like(duals)
        if not (space.pair_rows(duals, images) > 0).all():
            raise SolveError("The inner product of the eigenproblem is not positive definite.")
        # Each block gets the same share, or one in tiny units would be lost in rounding.
        for name in space.blocks:
            part = space.ones([name]) * duals
            scaled += part / np.sqrt(np.abs(space.pair_rows(part, images)).mean() or 1.0)
        if len(space.blocks) > 1:
            duals, images = scaled, self.inverse(scaled)
        return duals / np.sqrt(space.pair_rows(duals, images))[:, None]

    def project(self, duals: Array, passes: int = 2) -> Array:
        """Take the basis out of some rows. The second pass removes the rounding of the first."""
        for _ in range(passes):
            duals = duals - self.space.pair(duals, self.vectors) @ self.duals
        return duals

    def extend(self, duals: Array, vectors: Array, scale: float) -> slice:
        """Orthonormalise rows that are already orthogonal to the basis, and add them to it.

        A row that is negligible beside `scale`, the size of H, is replaced by a random one.
        """
        room = self.space.dimension - self.count
        for _ in range(10):
            squares, turn = np.linalg.eigh(self.space.pair(duals, vectors))
            # The rows are fit to be normalised if that loses at most two digits, and none of them
            # is so short beside H that rounding could make up much of it.
            if squares[0] > max(1e-4 * squares[-1], (1e-6 * scale) ** 2):
                break
            duals, vectors = turn.T[-room:] @ duals, turn.T[-room:] @ vectors
            norms = np.sqrt(np.abs(self.space.pair(duals, vectors).diagonal()))
            lost = norms <= 1e-2 * ROUNDING * scale
            duals[~lost] /= norms[~lost, None]
            if lost.any():
                duals[lost] = self.random(int(lost.sum()))
            duals, scale = self.project(duals), 1.0
            vectors = self.inverse(duals)
        else:
            raise SolveError("The inner product of the eigenproblem is singular.")
        # The symmetric root does not depend on the signs of the eigenvectors.
        root = turn / np.sqrt(squares) @ turn.T
        new = slice(self.count, self.count + len(root))
        if new.stop > self._rows.shape[1]:
            self.reserve(min(self.space.dimension, 3 * new.stop // 2))
        self._rows[0, new], self._rows[1, new] = root @ vectors, root @ duals
        self.count = new.stop
        self.vectors, self.duals = self._rows[:, : self.count]
        return new
