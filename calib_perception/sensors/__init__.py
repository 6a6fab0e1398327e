"""Decoding of sensor messages into arrays and images."""
