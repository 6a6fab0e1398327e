"""Lidar and camera perception for ROS 2, with calibrated uncertainty."""

import pkgutil

# The generated `msg` package may be installed in another directory than these sources.
__path__ = pkgutil.extend_path(__path__, __name__)
