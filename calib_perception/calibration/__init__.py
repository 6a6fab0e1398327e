"""Calibration maps, from the raw output of a detector to probabilities and covariances."""
