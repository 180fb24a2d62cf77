"""Linear systems in PETSc, and the choice and sharing of their solvers."""
