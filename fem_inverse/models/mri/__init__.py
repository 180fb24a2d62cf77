"""Quantitative magnetic resonance imaging."""
