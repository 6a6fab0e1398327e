"""Matching, average precision and calibration error."""
