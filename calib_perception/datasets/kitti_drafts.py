"""Draft labels: detections exported as KITTI label lines, with a matching calibration file."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from calib_perception.datasets.kitti import KittiLabel
from calib_perception.detections import Detections
from calib_perception.geometry.boxes import compute_box_corners, cxcywh_to_xyxy, wrap_angle
from calib_perception.geometry.cameras import BODY_TO_OPTICAL
from calib_perception.ground_truth import CameraView
from calib_perception.utils.arrays import Array
from calib_perception.utils.class_names import normalize_class_name
from calib_perception.utils.files import read_json, translate_field_errors, write_json

_CLASS_NAMES_FILE = "class_names.json"
_UNKNOWN_OCCLUSION = 3
_ROUNDING_TOLERANCE_M = 0.0101  # for image boxes, scaled to half a pixel
_PLACEHOLDER_CAMERA = np.array([[700.0, 0, 600, 0], [0, 700, 180, 0], [0, 0, 1, 0]])
_PLACEHOLDER_3D_FIELDS = -10, -1, -1, -1, -1000, -1000, -1000, -10
"""KITTI's format requires a camera, and an alpha and a 3D box on every line."""


def format_calibration(projection: Array | None) -> str:
    """Format a calib/ file. Labels are in the scan frame with optical axes; P2 has the pose."""
    axis_swap = np.eye(4)
    axis_swap[:3, :3] = BODY_TO_OPTICAL
    camera = _PLACEHOLDER_CAMERA if projection is None else projection @ axis_swap.T
    matrices = dict.fromkeys(("P0", "P1", "P2", "P3"), camera)
    matrices.update(R0_rect=np.eye(3), Tr_velo_to_cam=axis_swap[:3], Tr_imu_to_velo=np.eye(3, 4))
    rows = (" ".join(f"{value:.9g}" for value in matrix.flat) for matrix in matrices.values())
    return "".join(f"{key}: {row}\n" for key, row in zip(matrices, rows, strict=True))


def format_label_lines(
    detections: Detections, projection: Array | None, size: tuple[int, int], names: "LabelNames"
) -> Iterator[str]:
    """Format 2D boxes, or ground-aligned 3D boxes and their projection into an image of `size`."""
    boxes = detections.boxes
    bboxes = _project_boxes(boxes, projection, size) if detections.is_3d else cxcywh_to_xyxy(boxes)
    for class_name, box, bbox in zip(detections.classes.tolist(), boxes, bboxes, strict=True):
        alpha, *box_3d = _compute_3d_fields(box) if detections.is_3d else _PLACEHOLDER_3D_FIELDS
        numbers = " ".join(f"{value:.3f}" for value in (alpha, *bbox, *box_3d))
        yield f"{names.assign_name(class_name)} 0.00 {_UNKNOWN_OCCLUSION} {numbers}"


class LabelNames:
    """A distinct single-token name for each class, as a label line requires."""

    def __init__(self) -> None:
        self.by_class: dict[str, str] = {}

    def assign_name(self, class_name: str) -> str:
        """Return the label name of `class_name`, assigning one on first use."""
        if class_name not in self.by_class:
            name = "_".join(class_name.split()).capitalize() or "Misc"
            while name in self.by_class.values():
                name += "_"
            self.by_class[class_name] = name
        return self.by_class[class_name]

    def save(self, root: Path) -> None:
        """Write the class of each name, if any needs more than lower-casing to restore it."""
        if classes := {name: key for key, name in self.by_class.items() if name.lower() != key}:
            write_json(root / _CLASS_NAMES_FILE, classes)


def read_class_names(root: Path) -> dict[str, str]:
    """Return the class of each lower-case label name that `LabelNames` saved in `root`."""
    if not (path := root / _CLASS_NAMES_FILE).exists():
        return {}
    with translate_field_errors(path):
        return {
            name.lower(): normalize_class_name(class_name)
            for name, class_name in read_json(path).items()
        }


def find_unedited(labels: Sequence[KittiLabel], drafts: Sequence[KittiLabel], is_3d: bool) -> Array:
    """Return a mask (N,) of the labels that equal a draft, up to a labelling tool's rounding."""

    def stack_geometry(lines: Sequence[KittiLabel]) -> Array:
        if not is_3d:
            return np.reshape([line.bbox / 50 for line in lines], (-1, 4))
        yaw = np.array([line.rotation_y for line in lines])
        rows = [[*line.height_width_length, *line.bottom_centre] for line in lines]
        return np.column_stack([np.reshape(rows, (-1, 6)), np.cos(yaw), np.sin(yaw)])

    classes = np.array([label.class_name for label in labels], str)
    is_same_class = classes[:, None] == np.array([draft.class_name for draft in drafts], str)
    differences = np.abs(stack_geometry(labels)[:, None] - stack_geometry(drafts)).max(axis=2)
    return (is_same_class & (differences <= _ROUNDING_TOLERANCE_M)).any(axis=1)


def _compute_3d_fields(box: Array) -> Array:
    length, width, height, yaw = box[3:]
    bottom_centre = BODY_TO_OPTICAL @ (box[:3] - [0, 0, height / 2])
    rotation_y = wrap_angle(-yaw - np.pi / 2)
    alpha = wrap_angle(rotation_y - np.arctan2(bottom_centre[0], bottom_centre[2]))
    return np.array([alpha, height, width, length, *bottom_centre, rotation_y])


def _project_boxes(boxes: Array, projection: Array | None, size: tuple[int, int]) -> Array:
    """Return left, top, right, bottom in pixels, shape (N, 4); -1 outside the field of view."""
    if projection is None:
        return np.full((len(boxes), 4), -1.0)
    pixels = CameraView(projection, size[0]).project_points(compute_box_corners(boxes, np.eye(3)))
    bboxes = np.hstack([pixels.min(axis=1), pixels.max(axis=1)]).clip(0, np.tile(size, 2))
    return np.where((bboxes[:, 2:] > bboxes[:, :2]).all(axis=1, keepdims=True), bboxes, -1)
