"""Noise models, which give the likelihood of a block of readings."""
