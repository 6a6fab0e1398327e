"""Reader for a KITTI raw drive, with its tracklets as labels."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from calib_perception.datasets.frames import LIDAR_FRAME, DatasetRecording, list_numbered_files
from calib_perception.datasets.kitti import CalibrationFile, rate_difficulty
from calib_perception.detections import Header, validate_boxes
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import compute_box_corners
from calib_perception.ground_truth import CameraView, GroundTruth
from calib_perception.utils.files import match_suffix_case, read_text, translate_field_errors

SCAN_DIRECTORY = "velodyne_points"
_TRUNCATION_FRACTIONS = {1: 0.5, 2: 1.0, 3: 1.0}
"""By tracklet state: partly in the image, outside the image, and behind the camera."""


class _TrackletPose(NamedTuple):
    class_name: str
    box: list[float]
    occlusion: int
    truncation: float


def read_dataset(root: Path) -> DatasetRecording:
    """Read a synced and rectified drive. It is unlabelled if it has no tracklet_labels.xml."""
    directory = root / SCAN_DIRECTORY
    if not (scans := list_numbered_files(directory / "data", {".bin"})):
        raise InputError(f"{directory} has no data/*.bin; a synced and rectified drive is required")
    stamps_ns = _read_stamps(match_suffix_case(directory / "timestamps.txt"), sorted(scans))
    path = match_suffix_case(root / "tracklet_labels.xml")
    poses, view = (_read_tracklets(path), _read_camera_view(root)) if path.exists() else ({}, None)
    dataset, drive = DatasetRecording(str(root)), root.resolve().name.removesuffix("_sync")
    for frame, stamp_ns in stamps_ns.items():
        dataset.add_sensor_data(stamp_ns, scans[frame], image=None)
        if view:
            header, objects = Header(stamp_ns, LIDAR_FRAME), poses.get(frame, [])
            dataset.add_labels(_make_ground_truth(objects, header, view, drive, frame - 1 in scans))
    return dataset


def _make_ground_truth(
    poses: list[_TrackletPose], header: Header, view: CameraView, drive: str, is_consecutive: bool
) -> GroundTruth:
    classes = np.array([pose.class_name for pose in poses], str)
    boxes = validate_boxes([pose.box for pose in poses])
    heights_px = np.ptp(view.project_points(compute_box_corners(boxes, np.eye(3)))[..., 1], axis=1)
    difficulties = np.empty(len(poses), np.uint8)
    for index, pose in enumerate(poses):
        difficulties[index] = rate_difficulty(heights_px[index], pose.occlusion, pose.truncation)
    ignored = ~view.contains_points(boxes[:, :3])  # a tracklet continues after it leaves the image
    return GroundTruth(header, classes, boxes, ignored, difficulties, drive, is_consecutive, view)


def _read_stamps(path: Path, frames: list[int]) -> dict[int, int]:
    """Return each frame's timestamp in nanoseconds. A dropped scan has a blank line."""
    lines = [line.strip() for line in read_text(path).splitlines()]
    if missing := [frame for frame in frames if frame >= len(lines) or not lines[frame]]:
        raise InputError(f"{path} has no timestamp on line {missing[0] + 1} (frame {missing[0]})")
    with translate_field_errors(path):
        stamps_ns = np.array([lines[frame] for frame in frames], "datetime64[ns]").astype(np.int64)
        if (np.diff(stamps_ns, prepend=0) <= 0).any():
            raise ValueError("its timestamps are not strictly increasing")
    return dict(zip(frames, stamps_ns.tolist(), strict=True))


def _read_camera_view(root: Path) -> CameraView:
    """Read the recording day's calibration, from the drive's directory or else its parent."""
    is_in_drive = match_suffix_case(root / "calib_cam_to_cam.txt").exists()
    directory = root if is_in_drive else root.resolve().parent
    camera = CalibrationFile(directory / "calib_cam_to_cam.txt")
    lidar = CalibrationFile(directory / "calib_velo_to_cam.txt")
    extrinsics = lidar.get_matrix("R", 3)
    extrinsics[:3, 3] = lidar.get_values("T", 3)
    projection = camera.get_matrix("P_rect_02", 4) @ camera.get_matrix("R_rect_00", 3) @ extrinsics
    return CameraView(projection[:3], camera.get_values("S_rect_02", 2)[0])


def _read_tracklets(path: Path) -> dict[int, list[_TrackletPose]]:
    try:
        tree = ElementTree.fromstring(read_text(path).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}") from None
    if (tracklets := tree.find("tracklets")) is None:
        raise InputError(f"{path} has no tracklets element")
    poses_by_frame = defaultdict(list)
    with translate_field_errors(path):
        for tracklet in tracklets.iterfind("item"):
            fields = {child.tag: child.text or "" for child in tracklet}
            name = "_".join(re.findall(r"\w+", fields["objectType"].lower()))
            length, width, height = (float(fields[key]) for key in "lwh")
            first_frame = int(fields["first_frame"])
            for frame, item in enumerate(tracklet.iterfind("poses/item"), first_frame):
                pose = {child.tag: child.text or "" for child in item}
                x, y, bottom, yaw = (float(pose[key]) for key in ("tx", "ty", "tz", "rz"))
                box = [x, y, bottom + height / 2, length, width, height, yaw]
                occlusion = int(pose["occlusion"])
                truncation = _TRUNCATION_FRACTIONS.get(int(pose["truncation"]), 0)
                poses_by_frame[frame].append(_TrackletPose(name, box, occlusion, truncation))
    return poses_by_frame
