"""Finite elements: everything that needs DOLFINx, UFL or PETSc."""
