"""Calibration that holds up when some parameters are uncertain conditions."""
