"""Conjugate gradients for operators that cost PDE solves, and the diagonal of a sparse inverse."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import sparse

from .spaces import Array, Mask, Space, Vector

Action = Callable[[Array], Array]
MEMORY = 2**26
"""The most entries that stored directions may have on one rank, on average: 512 MB."""


@dataclass(frozen=True, eq=False)
class Conjugates:
    """Directions that are orthonormal in the inner product of an operator, and their images."""

    directions: Vector
    images: Vector

    def improve(self, preconditioner: Action, space: Space) -> Action:
        """The BFGS update of a preconditioner, which makes it exact on these directions."""

        def apply(dual: Array) -> Array:
            along = space.pair(self.directions, dual)
            rest = preconditioner(dual - along @ self.images)
            return rest + (along - space.pair(self.images, rest)) @ self.directions

        return apply


@dataclass(frozen=True, eq=False)
class Krylov:
    """The outcome of `conjugate_gradients`.

    Attributes:
        image: The operator applied to `solution`.
        definite: False if it stopped at a direction without positive curvature.
    """

    solution: Array
    image: Array
    converged: bool
    definite: bool
    iterations: int
    conjugates: Conjugates


def capacity(space: Space) -> int:
    """How many directions may be stored with their images."""
    return max(2, MEMORY * space.comm.size // (2 * space.dimension))


def conjugate_gradients(
    operator: Action,
    rhs: Array,
    space: Space,
    preconditioner: Action,
    tolerance: float,
    *,
    free: Mask | None = None,
    max_iterations: int = 1000,
) -> Krylov:
    """Solve `operator(x) = rhs` until the preconditioned residual has fallen by `tolerance`.

    Each direction is made conjugate to all that are stored, not just to the last. Rounding would
    otherwise bring large eigenvalues back again and again, and double the iterations. Collective.

    Args:
        free: Solve on these entries only; the preconditioner must keep to them.
    """
    room = min(capacity(space), max_iterations, space.dimension)
    directions, images = np.empty((2, room, space.size))
    solution, image = np.zeros((2, space.size))
    mask = 1.0 if free is None else free
    residual, count, target, definite = mask * rhs, 0, 0.0, True
    while True:
        direction = preconditioner(residual)
        size = space.pair(residual, direction)
        target = target or tolerance**2 * size
        converged = size <= target
        if converged or count == max_iterations:
            break
        stored = slice(min(count, room))
        direction = direction - space.pair(images[stored], direction) @ directions[stored]
        action = operator(direction)
        curvature = space.pair(action, direction)
        if not curvature > 0:
            definite = False
            break
        row = min(count, room - 1)  # once full, the last row holds the latest direction
        directions[row], images[row] = direction / np.sqrt(curvature), action / np.sqrt(curvature)
        length = space.pair(residual, directions[row])
        solution, image = solution + length * directions[row], image + length * images[row]
        residual = mask * (rhs - image)
        count += 1
    kept = Conjugates(directions[: min(count, room)].copy(), images[: min(count, room)].copy())
    return Krylov(solution, image, converged, definite, count, kept)


def inverse_diagonal(matrix: sparse.csr_array) -> np.ndarray | None:
    """The diagonal of the inverse, or None if finding it would take too much memory.

    The matrix is symmetric, and its real part is definite. Cuthill and McKee's order makes it block
    tridiagonal, and the diagonal blocks of the inverse then follow from one another. That takes
    `n b²` operations on dense blocks of width b, where a solve for each entry takes over `n²`.
    """
    from scipy.linalg import inv
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    order = reverse_cuthill_mckee(matrix, symmetric_mode=True)[::-1]
    matrix = matrix[order][:, order]
    reach = np.maximum.accumulate(np.maximum.reduceat(matrix.indices, matrix.indptr[:-1])) + 1
    cuts = [0, 1]
    while cuts[-1] < len(order):  # narrower blocks than 16 would only add calls
        cuts.append(min(len(order), max(int(reach[cuts[-1] - 1]), cuts[-1] + 16)))
    if 2 * np.square(np.diff(cuts)).sum() > MEMORY:
        return None
    blocks = list(map(slice, cuts, cuts[1:]))
    couplings = [matrix[here, before] for before, here in pairwise(blocks)]
    inverses = [inv(matrix[blocks[0], blocks[0]].toarray())]  # of the Schur complements
    for here, coupling in zip(blocks[1:], couplings, strict=True):
        fill = coupling @ (coupling @ inverses[-1]).T
        inverses.append(inv(matrix[here, here].toarray() - fill, check_finite=False))
    diagonal, block = np.empty(len(order), matrix.dtype), inverses.pop()
    diagonal[order[blocks.pop()]] = block.diagonal()
    while blocks:
        gain = couplings.pop() @ inverses[-1]
        block = inverses.pop() + gain.T @ block @ gain
        diagonal[order[blocks.pop()]] = block.diagonal()
    return diagonal
