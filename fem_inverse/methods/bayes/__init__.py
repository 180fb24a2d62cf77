"""Posteriors: the Laplace approximation, and Markov chains."""
