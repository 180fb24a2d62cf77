"""PDE inverse problems on FEniCSx."""
