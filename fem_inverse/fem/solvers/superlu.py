"""SciPy's SuperLU as a PETSc solver, for builds of PETSc that have no LU with pivoting."""

from typing import Any

import numpy as np
from petsc4py import PETSc
from scipy import sparse
from scipy.sparse.linalg import splu


class RedundantSuperLU:
    """A preconditioner of the type "python", for which every rank factorises the whole matrix."""

    def setUp(self, pc: PETSc.PC) -> None:
        matrix = pc.getOperators()[1]
        self.comm, self.rows = matrix.comm.tompi4py(), slice(*matrix.getOwnershipRange())
        shape = (matrix.local_size[0], matrix.size[1])
        mine = sparse.csr_array(matrix.getValuesCSR()[::-1], shape=shape)
        self.factor: Any = None
        try:
            self.factor = splu(sparse.vstack(self.comm.allgather(mine), format="csc"))
        except RuntimeError:
            return  # The matrix is singular. The caller finds that from the residual.

    def apply(self, pc: PETSc.PC, b: PETSc.Vec, x: PETSc.Vec) -> None:
        whole = np.concatenate(self.comm.allgather(b.getArray(True)))
        x.setArray(0.0 if self.factor is None else self.factor.solve(whole)[self.rows])
