"""The ways to choose a step: Newton by dense algebra or by conjugate gradients, and L-BFGS."""
