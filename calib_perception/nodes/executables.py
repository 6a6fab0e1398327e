"""Entry points of scripts/, imported lazily so that a wrong interpreter gets a clear error.

`python -m calib_perception.nodes.executables NAME [ARGUMENT ...]` runs one without scripts/.
"""

import sys
from pkgutil import resolve_name

from calib_perception import errors

PARAMETER_DIRECTORY_VARIABLE = "CALIB_PERCEPTION_PARAMETER_DIRECTORY"
"""Each launch sets it to a new directory, so a later launch starts from its parameter file."""
_ENTRY_POINTS = {
    "bag_inspector": "playback.bag_inspector:main",
    "bag_player": "playback.bag_player:main",
    "calibrator": "nodes.calibrator:main",
    "camera_detector": "nodes.detectors:run_camera_detector",
    "corner_case_monitor": "nodes.monitor:main",
    "lidar_detector": "nodes.detectors:run_lidar_detector",
    "recorder": "nodes.recorder:main",
}


def run_executable(name: str) -> int:
    """Import and call the entry point of the executable `name`, and return the exit status."""
    try:
        entry_point = resolve_name(f"calib_perception.{_ENTRY_POINTS[name]}")
    except ImportError as error:
        return errors.report_failure(errors.RuntimeFailure(errors.describe_import_error(error)))
    try:
        entry_point()
    except (errors.InputError, errors.RuntimeFailure) as error:
        return errors.report_failure(error)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_executable(sys.argv.pop(1)))
