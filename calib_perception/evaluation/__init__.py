"""Metrics and reports for recordings."""
