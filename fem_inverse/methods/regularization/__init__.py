"""Choosing how strongly to regularise."""
