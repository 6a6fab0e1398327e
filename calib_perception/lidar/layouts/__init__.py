"""Output layouts: how the tensors of each type of lidar graph decode into boxes."""
