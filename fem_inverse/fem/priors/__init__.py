"""Priors and penalties for fields."""
