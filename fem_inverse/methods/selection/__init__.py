"""Choosing between models of the same readings."""
