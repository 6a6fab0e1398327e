"""Export frames for labelling in KITTI's object layout, with their detections as draft labels."""

import csv
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from calib_perception.datasets import kitti_drafts, kitti_object
from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.geometry.cameras import Intrinsics
from calib_perception.geometry.transforms import Transform
from calib_perception.ground_truth import CORNER_CASE
from calib_perception.messages.sensor_data import decode_cloud, decode_image
from calib_perception.recorder.marks import KEEP, Marks
from calib_perception.review.collection import ReviewClip, load_marks
from calib_perception.review.pages import MIN_REVIEW_SCORE
from calib_perception.review.timeline import ClipTimeline
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.utils.files import write_json

log = logging.getLogger(__name__)

_MAX_IMAGE_OFFSET_NS = 250_000_000
_COLUMNS = "frame", "drive", "labelled", "stamp_ns", "selection", "checked", "detections"


@dataclass(frozen=True, eq=False)
class DraftFrame:
    """A frame to label: its detections, with a scan, an image or both."""

    detections: Detections
    cloud: Cloud | None = None
    image: Image.Image | None = None
    camera: tuple[Intrinsics, Transform] | None = None  # the transform is from lidar to camera


class DraftWriter:
    """Writes a KITTI directory. With another detector's `topic`, also its output to calibrate."""

    def __init__(self, directory: Path, selection: str, topic: str | None = None) -> None:
        self._directory, self._selection, self._topic = directory, selection, topic
        self._rows: list[list[object]] = []
        self._classes: set[str] = set()
        self._label_names = kitti_drafts.LabelNames()
        self._next_number = 0
        self._next_frame: tuple[str, int] | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def add_frame(self, frame: DraftFrame, drive: str, frame_index: int) -> None:
        """Write the files of `frame`, which has `frame_index` within `drive`."""
        if self._next_frame not in (None, (drive, frame_index)):
            self._next_number += 1  # the reader takes consecutive numbers for consecutive frames
        name, stamp_ns = f"{self._next_number:06d}", frame.detections.header.stamp_ns
        self._next_number, self._next_frame = self._next_number + 1, (drive, frame_index + 1)
        coverage = kitti_object.LABELLED_360
        self._rows.append([name, drive, coverage, stamp_ns, self._selection, None, self._topic])
        self._classes.update(frame.detections.model_classes, frame.detections.classes.tolist())
        self._write_files(frame, name)

    def close(self) -> None:
        """Write drives.csv, the class names and labelCloud's class configuration."""
        with (self._directory / "drives.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_COLUMNS, *self._rows])
        names = list(map(self._label_names.assign_name, sorted(self._classes) or ["car"]))
        self._label_names.save(self._directory)
        classes = [{"name": name, "id": i, "color": "#4dbfff"} for i, name in enumerate(names)]
        config = {"classes": classes, "default": 0, "type": "object_detection", "format": "kitti"}
        write_json(self._directory / "labels/_classes.json", config)

    def _write_files(self, frame: DraftFrame, name: str) -> None:
        def prepare_path(subdirectory: str, suffix: str = "txt") -> Path:
            (self._directory / subdirectory).mkdir(parents=True, exist_ok=True)
            return self._directory / subdirectory / f"{name}.{suffix}"

        detections, cloud, image, projection = frame.detections, frame.cloud, frame.image, None
        if cloud:
            # In the ground-aligned frame, since a label rotates only about the vertical axis.
            alignment = Transform(detections.ground_alignment)
            scan = np.column_stack([alignment.apply(cloud.points), cloud.compute_reflectance()])
            scan.astype("<f4").tofile(prepare_path(kitti_object.SCAN_DIRECTORY, "bin"))
            boxes = detections.aligned_boxes
            detections = Detections.plain(detections.classes, detections.scores, boxes)
            if frame.camera and image:
                intrinsics, to_camera = frame.camera
                to_camera = to_camera.compose(alignment.inverse())
                extrinsics = np.column_stack([to_camera.rotation, to_camera.translation])
                scale = np.append(np.divide(image.size, intrinsics.size), 1)[:, None]
                projection = scale * intrinsics.matrix @ extrinsics
            prepare_path("calib").write_text(kitti_drafts.format_calibration(projection))
        if image:
            is_unlinked = cloud and projection is None
            subdirectory = "image_unlinked" if is_unlinked else kitti_object.IMAGE_DIRECTORY
            image.save(prepare_path(subdirectory, "png"), compress_level=1)
        size = image.size if image else (0, 0)
        lines = kitti_drafts.format_label_lines(detections, projection, size, self._label_names)
        scored_lines = list(zip(lines, detections.scores.tolist(), strict=True))
        labels = "".join(f"{line}\n" for line, score in scored_lines if score >= MIN_REVIEW_SCORE)
        for subdirectory in ("label_2", kitti_object.DRAFT_DIRECTORY):
            prepare_path(subdirectory).write_text(labels, encoding="utf-8")
        if self._topic:
            results = "".join(f"{line} {score}\n" for line, score in scored_lines)
            prepare_path(kitti_object.RESULT_DIRECTORY).write_text(results, encoding="utf-8")


def export_kept_frames(clips: list[ReviewClip], output_directory: Path) -> int:
    """Export the chosen or else the flagged frames of each kept clip, and return their number."""
    writer = DraftWriter(output_directory, CORNER_CASE)
    for clip in sorted(clips, key=lambda clip: clip.name):
        marks, _ = load_marks(clip)
        if marks.verdict == KEEP:
            for index, frame in _read_marked_frames(clip, marks):
                writer.add_frame(frame, clip.name, index)
    if not len(writer):
        raise InputError("no clip is marked to keep, or none of those has a frame to export")
    writer.close()
    return len(writer)


def _read_marked_frames(clip: ReviewClip, marks: Marks) -> Iterator[tuple[int, DraftFrame]]:
    timeline, selected = ClipTimeline(clip.path), {}
    groups = timeline.frame_groups
    for index in marks.frames or sorted(timeline.list_flagged_indices()):
        frame = groups[index][0] if index < len(groups) else None
        if not (frame and frame.message_key and frame.detections is not None):
            log.warning("skipping frame %d of %s, which lacks data or objects", index, clip.name)
            continue
        nearby = (f for f in groups[index] if abs(f.time_ns - frame.time_ns) < _MAX_IMAGE_OFFSET_NS)
        image_frame = next((f for f in nearby if f.message_key and not f.is_3d), None)
        selected[frame] = index, frame.detections, image_frame
    # Images stay in memory, still encoded, until their scans have been read.
    images = dict(timeline.read_messages([frame for *_, frame in selected.values() if frame]))
    for frame, message in timeline.read_messages(selected):
        index, detections, image_frame = selected[frame]
        image = camera = None
        if image_frame:
            image = decode_image(images[image_frame].data, images[image_frame].topic.type).image
            camera = timeline.rig.lookup_camera(frame.header.frame_id, image_frame.header.frame_id)
        cloud = decode_cloud(message.data) if frame.is_3d else None
        yield index, DraftFrame(detections, cloud, image, camera)
