"""Torch definitions of the lidar networks, for training, export and the torch runtime."""
