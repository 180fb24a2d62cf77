"""The diagonal of the inverse of a sparse matrix."""

from itertools import pairwise

import numpy as np
from scipy import sparse
from scipy.linalg import inv

MEMORY = 2**26
"""The most entries that the dense blocks may have together: 512 MB."""


def inverse_diagonal(matrix: sparse.csr_array) -> np.ndarray | None:
    """The diagonal of the inverse, or None if finding it would take too much memory.

    The matrix is symmetric, and its real part is definite. Cuthill and McKee's order makes it block
    tridiagonal, and the diagonal blocks of the inverse then follow from one another. That takes
    `n b²` operations on dense blocks of width b, where a solve for each entry takes over `n²`.
    """
    order = sparse.csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True)[::-1]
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
