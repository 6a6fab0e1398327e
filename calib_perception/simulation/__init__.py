"""Simulation of labelled lidar and camera drives, and of a miscalibrated detector."""
