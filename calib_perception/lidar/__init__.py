"""3D object detection in lidar scans, with a predicted covariance for every box."""
