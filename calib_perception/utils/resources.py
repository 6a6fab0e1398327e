"""Paths of the package's data files, in a checkout or in any installation."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]

SHIPPED_LIDAR_MODEL = _PACKAGE_DIRECTORY / "models" / "lidar"
SHIPPED_CAMERA_CALIBRATION = _PACKAGE_DIRECTORY / "models" / "detr" / "calibration.json"
SHIPPED_RECIPE = "config/training.yaml"


def get_share_path(relative_path: str) -> Path:
    """Resolve a path under config/, launch/ or msg/ in the package's share directory."""
    return _find_share_directory() / relative_path


def find_executable(name: str) -> Path:
    """Return the path of a script of scripts/, which a ROS build installs in lib/."""
    directory = _find_share_directory()
    if directory == _PACKAGE_DIRECTORY.parent:
        return directory / "scripts" / name
    return directory.parents[1] / "lib" / "calib_perception" / name


def _find_share_directory() -> Path:
    installed = (prefix / "share/calib_perception" for prefix in _PACKAGE_DIRECTORY.parents)
    for directory in (_PACKAGE_DIRECTORY.parent, *installed):
        if (directory / "package.xml").exists():
            return directory
    raise FileNotFoundError(f"share/calib_perception is not installed above {_PACKAGE_DIRECTORY}")
