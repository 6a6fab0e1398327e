"""Training and export of the lidar network."""
