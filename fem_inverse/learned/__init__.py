"""Learned physics: networks, their training, and quantitative MRI."""
