"""Probability calibration and decision thresholds."""
