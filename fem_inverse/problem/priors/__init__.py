"""Priors and penalties that need no mesh."""
