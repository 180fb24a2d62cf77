"""Polynomial surrogates. Stochastic Galerkin, which needs forms, is in `fem_methods`."""
