"""Polynomial surrogates. The stochastic Galerkin method, which needs forms, is in `fem`."""
