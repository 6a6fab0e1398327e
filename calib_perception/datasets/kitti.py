"""The text files common to KITTI's layouts: labels and calibration."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import xyxy_to_cxcywh
from calib_perception.ground_truth import MIN_BOX_HEIGHT_PX, CameraView, Difficulty, GroundTruth
from calib_perception.utils.arrays import Array
from calib_perception.utils.files import match_suffix_case, read_text

_MAX_OCCLUSION = {Difficulty.EASY: 0, Difficulty.MODERATE: 1, Difficulty.HARD: 2}
_MAX_TRUNCATION = {Difficulty.EASY: 0.15, Difficulty.MODERATE: 0.3, Difficulty.HARD: 0.5}
_KEY_ALIASES = {"r_rect": "r0_rect", "tr_velo_cam": "tr_velo_to_cam"}  # of the tracking layout


def rate_difficulty(height_px: float, occlusion: float, truncation: float) -> Difficulty:
    """Return the easiest of KITTI's levels whose limits an object meets."""
    for level, min_height_px in MIN_BOX_HEIGHT_PX.items():
        is_visible = occlusion <= _MAX_OCCLUSION[level] and truncation <= _MAX_TRUNCATION[level]
        if is_visible and height_px >= min_height_px:
            return level
    return Difficulty.BEYOND_HARD


@dataclass(frozen=True, eq=False)
class KittiLabel:
    """One line of a label file, in the rectified camera frame: x right, y down, z forward."""

    class_name: str
    truncation: float
    occlusion: float
    bbox: Array  # left, top, right, bottom in pixels
    height_width_length: Array
    bottom_centre: Array
    rotation_y: float
    score: float = 1.0
    track_id: str | None = None

    @property
    def is_object(self) -> bool:
        return self.class_name != "dontcare"

    @property
    def is_in_image(self) -> bool:
        return bool((self.bbox[2:] > self.bbox[:2]).all())

    @property
    def difficulty(self) -> Difficulty:
        return rate_difficulty(self.bbox[3] - self.bbox[1], self.occlusion, self.truncation)


class CalibrationFile:
    """A calibration file, in which each line is a key and its values."""

    def __init__(self, path: Path) -> None:
        self._path = path = match_suffix_case(path)
        lines = (line.replace(":", " ").lower().split() for line in read_text(path).splitlines())
        self._rows = {_KEY_ALIASES.get(line[0], line[0]): line[1:] for line in lines if line}

    def get_values(self, key: str, count: int) -> Array:
        """Return the values of `key`, shape (count,)."""
        if len(tokens := self._rows.get(key.lower(), [])) != count:
            raise InputError(f"{self._path}: {key} needs {count} numbers, but has {len(tokens)}")
        return _parse_floats(tokens, f"{self._path}, {key}")

    def get_matrix(self, key: str, column_count: int) -> Array:
        """Return the (3, column_count) matrix of `key`, padded to a homogeneous (4, 4)."""
        matrix = np.eye(4)
        matrix[:3, :column_count] = self.get_values(key, 3 * column_count).reshape(3, -1)
        if abs(np.linalg.det(matrix)) < 1e-6:
            raise InputError(f"{self._path}: {key} is singular")
        return matrix


class KittiCalibration:
    """Camera 2 of a calib/ file. `projection`, shape (3, 4), maps the lidar frame to pixels."""

    def __init__(self, path: Path) -> None:
        file = CalibrationFile(path)
        lidar_to_camera = file.get_matrix("R0_rect", 3) @ file.get_matrix("Tr_velo_to_cam", 4)
        intrinsics = file.get_matrix("P2", 4)[:3]
        self.projection, self._principal_x = intrinsics @ lidar_to_camera, intrinsics[0, 2]
        self._camera_to_lidar = np.linalg.inv(lidar_to_camera)

    def compute_boxes_3d(self, labels: Sequence[KittiLabel]) -> Array:
        """Return the labels' boxes in the lidar frame, shape (N, 7)."""
        boxes = []
        for label in labels:
            (height, width, length), angle = label.height_width_length, label.rotation_y
            centre = self._camera_to_lidar @ [*(label.bottom_centre - [0, height / 2, 0]), 1]
            heading = self._camera_to_lidar @ [np.cos(angle), 0, -np.sin(angle), 0]
            boxes.append([*centre[:3], length, width, height, np.arctan2(heading[1], heading[0])])
        return np.reshape(boxes, (-1, 7))

    def make_ground_truth_3d(
        self, labels: Sequence[KittiLabel], header: Header, max_column: float
    ) -> GroundTruth:
        """Convert a frame's labels. `max_column` is the rightmost labelled pixel of any frame."""
        objects = [label for label in labels if label.is_object]
        # Labels are clipped to the image, whose width is at least twice the principal point's x.
        width = max(2 * self._principal_x, max_column + 1)
        view = CameraView(self.projection, width, _collect_dont_care(labels))
        return _make_ground_truth(objects, self.compute_boxes_3d(objects), header, view)


def compute_boxes_2d(labels: Sequence[KittiLabel]) -> Array:
    """Return the labels' image boxes as centre and size in pixels, shape (N, 4)."""
    return xyxy_to_cxcywh(np.reshape([label.bbox for label in labels], (-1, 4)))


def make_ground_truth_2d(labels: Sequence[KittiLabel], header: Header) -> GroundTruth:
    """Convert a frame's labels to image boxes, omitting objects outside the field of view."""
    objects = [label for label in labels if label.is_object and label.is_in_image]
    view = CameraView.from_dont_care(_collect_dont_care(labels))
    return _make_ground_truth(objects, compute_boxes_2d(objects), header, view)


def _collect_dont_care(labels: Sequence[KittiLabel]) -> Array:
    return np.reshape([label.bbox for label in labels if not label.is_object], (-1, 4))


def _make_ground_truth(
    objects: list[KittiLabel], boxes: Array, header: Header, view: CameraView
) -> GroundTruth:
    classes = np.array([label.class_name for label in objects], str)
    difficulties = np.array([label.difficulty for label in objects], np.uint8)
    return GroundTruth(header, classes, boxes, np.zeros(len(boxes), bool), difficulties, view=view)


def tokenize_lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the location ("PATH, line N") and the tokens of each non-blank line."""
    for line_number, line in enumerate(read_text(path).splitlines(), start=1):
        if tokens := line.split():
            yield f"{path}, line {line_number}", tokens


def parse_label(
    tokens: list[str], location: str, require_3d: bool, class_map: Mapping[str, str]
) -> KittiLabel:
    """Parse a label line, whose score is optional, and rename its class by `class_map`."""
    if len(tokens) not in (15, 16):
        raise InputError(f"{location}: expected a class and 14 numbers, got {len(tokens) - 1}")
    name, row = tokens[0].lower(), _parse_floats(tokens[1:], location)
    name = class_map.get(name, name)
    label = KittiLabel(name, row[0], row[1], row[3:7], row[7:10], row[10:13], *row[13:])
    if require_3d and label.is_object and (label.height_width_length <= 0).any():
        raise InputError(f"{location}: the {name} has no 3D size: {label.height_width_length}")
    return label


def _parse_floats(tokens: list[str], location: str) -> Array:
    try:
        return np.asarray_chkfinite([float(token) for token in tokens])
    except ValueError as error:
        raise InputError(f"{location}: {error}") from None
