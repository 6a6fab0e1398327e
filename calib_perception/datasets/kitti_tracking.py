"""Reader for KITTI's tracking layout: one label file and result file for each sequence."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.special import expit

from calib_perception.datasets import frames, kitti
from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.utils.files import list_files, match_suffix_case

log = logging.getLogger(__name__)

LABEL_DIRECTORY = "label_02"
_RESERVED_DIRECTORIES = (LABEL_DIRECTORY, "calib", "oxts")
_LABEL_CLASS_MAP = {"person": "person_sitting"}
_TRUNCATION_FRACTIONS = {1.0: 0.5, 2.0: 1.0}
"""By this layout's truncation level: partly truncated is hard, mostly truncated beyond hard."""
_MAX_FRAMES = 1_000_000

LabelsByFrame = dict[int, list[kitti.KittiLabel]]


def read_sequences(root: Path) -> dict[str, LabelsByFrame]:
    """Return the labels of each sequence, keyed by its name."""
    sequences = {}
    for name, path in list_files(root / LABEL_DIRECTORY, {".txt"}).items():
        sequences[name] = _read_sequence(path, is_results=False)
        if not sequences[name]:
            raise InputError(f"{path} is empty; remove it if the sequence is unlabelled")
    if not sequences:
        raise InputError(f"{root / LABEL_DIRECTORY} has no SEQUENCE.txt file")
    return sequences


def read_dataset(root: Path, result_paths: Sequence[Path]) -> frames.DatasetRecording:
    """Read all sequences. Other directories of `root` with a sequence's file are results too."""
    sequences = read_sequences(root)
    names = list(sequences)
    for path in result_paths:
        if not _find_result_files(path, names):
            raise InputError(f"{path} has no results for any of the sequences {', '.join(names)}")
    paths = [path for path in sorted(root.glob("[!.]*")) if path.name not in _RESERVED_DIRECTORIES]
    paths = [path for path in paths if _find_result_files(path, names)]
    directories = frames.assign_result_topics([*paths, *result_paths])
    detectors = {topic: _DetectorResults(path, names) for topic, path in directories.items()}

    dataset, start_ns = frames.DatasetRecording(str(root)), frames.START_NS
    for name, labels in sequences.items():
        calibration = kitti.KittiCalibration(root / "calib" / f"{name}.txt")
        scans = frames.list_numbered_files(root / "velodyne" / name, {".bin"})
        images = frames.list_numbered_files(root / "image_02" / name, frames.IMAGE_FORMATS)
        topics = [topic for topic, results in detectors.items() if name in results.sequences]
        result_frames = (frame for topic in topics for frame in detectors[topic].sequences[name])
        if (frame_count := 1 + max([*labels, *scans, *images, *result_frames])) > _MAX_FRAMES:
            raise InputError(f"sequence {name} has {frame_count} frames; maximum {_MAX_FRAMES}")
        max_column = max(label.bbox[2] for lines in labels.values() for label in lines)
        drive = f"{root.resolve().name}/{name}"
        for frame in range(frame_count):
            stamp_ns = start_ns + frame * frames.PERIOD_NS
            scan, image, lines = scans.get(frame), images.get(frame), labels.get(frame, [])
            dataset.add_sensor_data(stamp_ns, scan, image, calibration.projection)
            for topic in topics:
                detections = detectors[topic].make_detections(name, frame, calibration, stamp_ns)
                dataset.add_results(topic, detections)
            lidar, camera = frames.make_headers(stamp_ns)
            labels_3d = calibration.make_ground_truth_3d(lines, lidar, max_column)
            for ground_truth in (labels_3d, kitti.make_ground_truth_2d(lines, camera)):
                dataset.add_labels(replace(ground_truth, drive=drive, follows_previous=frame > 0))
        start_ns += frame_count * frames.PERIOD_NS + frames.GAP_NS
    return dataset


class _DetectorResults:
    """One detector's results: 3D boxes if they have a size, and otherwise image boxes."""

    def __init__(self, directory: Path, sequence_names: list[str]) -> None:
        files = _find_result_files(directory, sequence_names).items()
        self.sequences = {name: _read_sequence(path, is_results=True) for name, path in files}
        frame_results = [lines for rows in self.sequences.values() for lines in rows.values()]
        results = [line for lines in frame_results for line in lines]
        has_size = {bool((line.height_width_length > 0).all()) for line in results}
        if len(has_size) > 1:
            raise InputError(f"{directory} mixes results with and without a 3D size")
        self._is_3d = all(has_size)
        self._has_logits = not all(0 <= line.score <= 1 for line in results)
        if self._has_logits:
            log.info("%s has scores outside [0, 1], so all are read as logits", directory)

    def make_detections(
        self, sequence: str, frame: int, calibration: kitti.KittiCalibration, stamp_ns: int
    ) -> Detections:
        """Convert one frame's results, with scores as probabilities."""
        lines = self.sequences[sequence].get(frame, [])
        classes = [line.class_name for line in lines]
        raw_scores = np.array([line.score for line in lines])
        scores = expit(raw_scores) if self._has_logits else raw_scores
        compute_boxes = calibration.compute_boxes_3d if self._is_3d else kitti.compute_boxes_2d
        lidar, camera = frames.make_headers(stamp_ns)
        header = lidar if self._is_3d else camera
        return Detections.plain(classes, scores, compute_boxes(lines), "", header)


def _find_result_files(directory: Path, sequence_names: list[str]) -> dict[str, Path]:
    """Search `directory` and its data/, where KITTI's evaluation tool expects results."""
    return {
        name: path
        for name in sequence_names
        for parent in (directory / "data", directory)
        if (path := match_suffix_case(parent / f"{name}.txt")).is_file()
    }


def _read_sequence(path: Path, is_results: bool) -> LabelsByFrame:
    labels: LabelsByFrame = defaultdict(list)
    class_map = {} if is_results else _LABEL_CLASS_MAP
    for location, tokens in kitti.tokenize_lines(path):
        if not tokens[0].isdecimal() or len(tokens) not in ((18,) if is_results else (17, 18)):
            raise InputError(
                f"{location}: expected a frame index, a track id, a class and "
                f"{15 if is_results else 14} numbers, got {len(tokens)} tokens"
            )
        label = kitti.parse_label(tokens[2:], location, not is_results, class_map)
        if not is_results:
            truncation = _TRUNCATION_FRACTIONS.get(label.truncation, label.truncation)
            label = replace(label, truncation=truncation, track_id=tokens[1])
        if label.is_object or not is_results:
            labels[int(tokens[0])].append(label)
    return labels
