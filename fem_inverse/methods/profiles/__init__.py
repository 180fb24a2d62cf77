"""Confidence intervals from the likelihood: quadratic approximations, and profiles."""
