"""Associating detections over time, and estimating their errors from the tracks."""
