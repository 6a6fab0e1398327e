"""Detection of a dataset's layout, and dispatch to its reader."""

from collections.abc import Sequence
from pathlib import Path

from calib_perception.datasets import coco, frames, kitti_object, kitti_raw, kitti_tracking
from calib_perception.errors import InputError

SUPPORTED_LAYOUTS = (
    "velodyne/ or image_2/ of KITTI's object layout, label_02/ of its tracking layout, "
    "velodyne_points/ of a raw drive, or COCO's JSON"
)


def open_dataset(path: Path, result_paths: Sequence[Path] = ()) -> frames.DatasetRecording | None:
    """Open a dataset with detectors' results for it, or return None for an unknown layout."""
    for required_path in (path, *result_paths):
        if not required_path.exists():
            raise InputError(f"{required_path} does not exist")
    if (path / kitti_tracking.LABEL_DIRECTORY).is_dir():
        return kitti_tracking.read_dataset(path, result_paths)
    for directory, read_dataset in (
        (kitti_object.SCAN_DIRECTORY, kitti_object.read_dataset),
        (kitti_object.IMAGE_DIRECTORY, kitti_object.read_dataset),
        (kitti_raw.SCAN_DIRECTORY, kitti_raw.read_dataset),
    ):
        if (path / directory).is_dir():
            if result_paths:
                raise InputError(f"--results needs KITTI's tracking layout or COCO, not {path}")
            return read_dataset(path)
    return coco.read_dataset(path, result_paths) if coco.list_annotation_files(path) else None
