"""Benchmarks that measure each documented claim against its baseline."""
