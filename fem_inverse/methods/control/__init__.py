"""Optimal control within bounds, for smooth models and for models with kinks."""
