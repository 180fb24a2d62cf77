"""Minimisation within bounds."""
