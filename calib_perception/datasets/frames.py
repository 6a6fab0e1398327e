"""Dataset frames as recordings, with lazily serialized messages."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from calib_perception.bags.recording import TF_STATIC_TOPIC, Message, Topic
from calib_perception.detections import BOX_3D_FIELDS, Detections, Header
from calib_perception.errors import InputError
from calib_perception.geometry.cameras import BODY_TO_OPTICAL, Intrinsics, decompose_projection
from calib_perception.geometry.transforms import Transform
from calib_perception.ground_truth import GroundTruth, LabelledScan
from calib_perception.messages import cdr, topics
from calib_perception.messages.rig import encode_camera_info, encode_transform
from calib_perception.messages.sensor_data import (
    encode_cloud,
    encode_compressed_image,
    encode_image,
)
from calib_perception.messages.topics import (
    CAMERA_INFO,
    IMAGE,
    LIDAR_LABEL_INFO,
    LIDAR_LABELS,
    POINTS,
)
from calib_perception.messages.vision import (
    encode_detections,
    encode_label_info,
    encode_labels,
    get_array_type,
)
from calib_perception.settings.sensors import get_sensor_type
from calib_perception.utils.arrays import Array
from calib_perception.utils.files import list_files

LIDAR_FRAME, CAMERA_FRAME = "velodyne", "camera"
START_NS = 1_000_000_000
PERIOD_NS = 100_000_000
"""A dataset without timestamps is stamped at the 10 Hz of KITTI's lidar."""
GAP_NS = 10_000_000_000
"""Inserted between non-consecutive frames, so that no stage associates them over time."""
IMAGE_FORMATS = {".jpg": "jpeg", ".jpeg": "jpeg", ".png": "png"}


class DatasetRecording:
    """A `Recording` of dataset files. Add its messages in timestamp order."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.message_counts: dict[Topic, int] = Counter()
        self._entries: list[tuple[Topic, int, Callable[[], bytes]]] = []
        self._projection: Array | None = None

    def read_messages(self, names: Collection[str]) -> Iterator[Message]:
        """Serialize and yield the messages on the named topics."""
        for topic, time_ns, encode in self._entries:
            if topic.name in names:
                yield Message(topic, time_ns, encode())

    def add_sensor_data(
        self, stamp_ns: int, scan: Path | None, image: Path | None, projection: Array | None = None
    ) -> None:
        """Add a frame's files, and the CameraInfo and TF of a (3, 4) lidar-to-image projection."""
        lidar, camera = make_headers(stamp_ns)
        if scan and image and projection is not None:
            matrix, lidar_to_camera = decompose_projection(projection)
            if self._projection is None or not np.array_equal(projection, self._projection):
                self._projection = projection
                extrinsics = encode_transform(lidar, CAMERA_FRAME, lidar_to_camera.inverse())
                self._add(TF_STATIC_TOPIC, camera, lambda: extrinsics)
            topic = Topic.from_name(topics.CAMERA_INFO)
            self._add(topic, camera, lambda: _encode_intrinsics(camera, matrix, image))
        if scan:
            topic = Topic.from_name(topics.POINTS)
            self._add(topic, lidar, lambda: encode_cloud(lidar, _read_scan(scan)))
        if image:
            topic, codec = (
                Topic.from_name(topics.COMPRESSED_IMAGE),
                IMAGE_FORMATS[image.suffix.lower()],
            )
            self._add(
                topic, camera, lambda: encode_compressed_image(camera, codec, image.read_bytes())
            )

    def add_labels(self, labels: GroundTruth) -> None:
        """Add a frame's ground truth: the box array and its GroundTruthInfo."""
        is_3d = labels.boxes.shape[1] == len(BOX_3D_FIELDS)
        box_topic, info_topic = topics.get_label_topics(get_sensor_type(is_3d))
        self._add(Topic.from_name(box_topic), labels.header, lambda: encode_labels(labels))
        self._add(Topic.from_name(info_topic), labels.header, lambda: encode_label_info(labels))

    def add_results(self, topic_name: str, detections: Detections) -> None:
        """Add an external detector's output for one frame."""
        topic = Topic(topic_name, get_array_type(detections.is_3d))
        self._add(topic, detections.header, lambda: encode_detections(detections))

    def _add(self, topic: Topic, header: Header, encode: Callable[[], bytes]) -> None:
        self.message_counts[topic] += 1
        self._entries.append((topic, header.stamp_ns, encode))


def make_headers(stamp_ns: int) -> tuple[Header, Header]:
    """Return the lidar and the camera header of a frame."""
    return Header(stamp_ns, LIDAR_FRAME), Header(stamp_ns, CAMERA_FRAME)


def _encode_intrinsics(header: Header, camera_matrix: Array, image_path: Path) -> bytes:
    size = 0, 0  # for a corrupt image, which the camera detector reports
    with suppress(OSError, Image.DecompressionBombError), Image.open(image_path) as image:
        size = image.size
    return encode_camera_info(header, Intrinsics.from_camera_matrix(size, camera_matrix))


def _read_scan(path: Path) -> Array:
    if (size := path.stat().st_size) % 16:
        raise InputError(f"{path} has {size} bytes, not a multiple of 16 (4 float32 per point)")
    return np.fromfile(path, "<f4").reshape(-1, 4)


def list_numbered_files(directory: Path, suffixes: Collection[str]) -> dict[int, Path]:
    """Return the files whose stem is a frame index, keyed by that index."""
    files = list_files(directory, suffixes)
    return {int(stem): path for stem, path in files.items() if stem.isdecimal()}


def assign_result_topics(result_paths: Collection[Path]) -> dict[str, Path]:
    """Key each detector's result file or directory by its topic, /NAME/detections."""
    paths_by_topic: dict[str, Path] = {}
    for path in dict.fromkeys(map(Path.resolve, result_paths)):
        base = path.parent if path.name == "data" else path
        stem = base.name if base.is_dir() else base.stem
        name = "_".join(re.findall("[a-z0-9]+", stem.lower()))
        topic = f"/{name if name[:1].isalpha() else f'results{name}'}/detections"
        if paths_by_topic.setdefault(topic, path) != path:
            raise InputError(f"{paths_by_topic[topic]} and {path} both map to the topic {topic}")
    return paths_by_topic


_IMAGE_TOPIC, _INFO_TOPIC = Topic(IMAGE, cdr.IMAGE), Topic.from_name(CAMERA_INFO)


class _SizedScans(Protocol):
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[LabelledScan]: ...


class ScanRecording:
    """A `Recording` of labelled scans. Its camera, if any, is at the lidar origin and faces +x."""

    def __init__(
        self, name: str, scans: _SizedScans, label_count: int, intrinsics: Intrinsics | None = None
    ) -> None:
        self.name, self._scans, self._intrinsics = name, scans, intrinsics
        self.message_counts = {Topic.from_name(POINTS): len(scans)}
        if intrinsics:
            self.message_counts |= {
                _IMAGE_TOPIC: len(scans),
                _INFO_TOPIC: len(scans),
                TF_STATIC_TOPIC: 1,
            }
        if label_count:
            self.message_counts |= dict.fromkeys(
                map(Topic.from_name, (LIDAR_LABELS, LIDAR_LABEL_INFO)), label_count
            )

    def read_messages(self, names: Collection[str]) -> Iterator[Message]:
        """Serialize and yield the messages on the named topics."""
        for index, scan in enumerate(self._scans):
            time_ns, camera = scan.header.stamp_ns, Header(scan.header.stamp_ns, "camera")
            if self._intrinsics and index == 0 and TF_STATIC_TOPIC.name in names:
                data = encode_transform(scan.header, camera.frame_id, Transform(BODY_TO_OPTICAL.T))
                yield Message(TF_STATIC_TOPIC, time_ns, data)
            if self._intrinsics and CAMERA_INFO in names:
                yield Message(_INFO_TOPIC, time_ns, encode_camera_info(camera, self._intrinsics))
            if POINTS in names:
                yield Message(
                    Topic.from_name(POINTS), time_ns, encode_cloud(scan.header, scan.points)
                )
            if scan.image and IMAGE in names:
                yield Message(_IMAGE_TOPIC, time_ns, encode_image(camera, scan.image))
            for name, encode in (
                (LIDAR_LABELS, encode_labels),
                (LIDAR_LABEL_INFO, encode_label_info),
            ):
                if scan.truth and name in names:
                    yield Message(Topic.from_name(name), time_ns, encode(scan.truth))
