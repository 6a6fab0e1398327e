"""Loading of labelled bags and data sets, split into training, validation and held-out frames."""

import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from calib_perception.bags.recording import Recording
from calib_perception.errors import InputError
from calib_perception.evaluation.frames import FrameReader
from calib_perception.geometry.boxes import compute_orientations
from calib_perception.geometry.ground import estimate_ground, get_default_ground
from calib_perception.geometry.transforms import Transform
from calib_perception.ground_truth import BIASED_SELECTIONS, MODEL_LABELLED, GroundTruth
from calib_perception.offline.inputs import Selection, open_input
from calib_perception.offline.labels import (
    LabelledCloud,
    exclude_drafts,
    read_labelled_clouds,
    read_required_labels,
)
from calib_perception.offline.runner import process_topic
from calib_perception.settings.groups import DetectorSettings
from calib_perception.training.recipe import Recipe, Source
from calib_perception.training.scenes import TrainingScene, index_classes, prepare_scene

log = logging.getLogger(__name__)

_MAX_TOTAL_POINTS = 400_000_000  # all scans are held in memory, at 16 bytes per point
_MIN_FRAMES = 6
_HELD_OUT_FRACTION = 0.2

_Split = list[tuple[Recording, dict[int, GroundTruth]]]  # recordings, with labels by stamp


@dataclass
class TrainingData:
    """Training scenes, and the frames that are excluded from training."""

    scenes: dict[str, list[TrainingScene]] = field(default_factory=dict)  # by source name
    held_out: list[LabelledCloud] = field(default_factory=list)
    validation: list[LabelledCloud] = field(default_factory=list)  # loaded only for CaPE
    label_counts: Counter[str] = field(
        default_factory=Counter
    )  # training labels per original class name
    checksum: int = 0  # of the training scans and labels
    training_labels: list[GroundTruth] = field(default_factory=list)

    @property
    def all_scenes(self) -> list[TrainingScene]:
        return list(chain.from_iterable(self.scenes.values()))


def load_training_data(
    recipe: Recipe,
    inputs: Sequence[Path],
    selection: Selection,
    settings: DetectorSettings,
    teacher: FrameReader | None = None,
) -> TrainingData:
    """Load and split `inputs`: recordings, or the root directory of the recipe's sources.

    `teacher` reads another detector's output, which then replaces the training labels.
    """
    if recipe.has_source_paths and len(inputs) > 1:
        raise InputError(f"a recipe with sources takes one root directory, got {len(inputs)}")
    root = inputs[0] if recipe.has_source_paths else Path()

    def open_split(paths: Iterable[Path | str], reader: FrameReader | None = None) -> _Split:
        recordings = [open_input(root / path) for path in paths]
        if reader:
            return [(recording, read_model_labels(recording, reader)) for recording in recordings]
        return exclude_drafts(
            [(recording, read_required_labels(recording)) for recording in recordings]
        )

    sources = {
        name: [] if source.simulated else open_split(source.folders or inputs, teacher)
        for name, source in recipe.sources.items()
    }
    training = list(chain.from_iterable(sources.values()))
    held_out, validation = open_split(recipe.held_out), open_split(recipe.validation)
    _check_no_leakage(training, held_out + validation)
    _check_classes(recipe, [frame for _, labels in training for frame in labels.values()])
    expected_frames = sum(len(labels) for _, labels in training + held_out) / selection.stride
    frame_count = point_count = 0

    def read_frames(split: _Split) -> Iterator[LabelledCloud]:
        nonlocal frame_count, point_count
        for recording, labels in split:
            for frame in read_labelled_clouds(recording, labels, selection, settings.base_frame):
                frame_count, point_count = frame_count + 1, point_count + len(frame.cloud.points)
                _check_point_limit(point_count, frame_count, expected_frames)
                yield frame

    data = TrainingData(held_out=list(read_frames(held_out)))
    data.validation = list(read_frames(validation if recipe.cape else []))
    for name, split in sources.items():
        frames = list(read_frames(split))
        if frames and not held_out:
            frames, excluded = split_frames(frames)
            data.held_out += excluded
        if frames and recipe.cape and not validation:
            frames, excluded = split_frames(frames)
            data.validation += excluded
        data.scenes[name] = []
        while frames:  # frees each cloud once it is converted
            frame = frames.pop(0)
            data.scenes[name].append(_build_scene(frame, recipe, recipe.sources[name], settings))
            data.training_labels.append(frame.ground_truth)
            data.label_counts.update(frame.ground_truth.classes.tolist())
            label_bytes = frame.ground_truth.boxes.tobytes() + frame.ground_truth.classes.tobytes()
            data.checksum += zlib.crc32(label_bytes, frame.cloud.checksum)
    if len(data.held_out) < 2:
        raise InputError(f"a calibration map needs 2 held-out frames, got {len(data.held_out)}")
    if recipe.cape and not (data.all_scenes and data.validation):
        raise InputError(f"cape={recipe.cape} needs labelled frames, but all sources are simulated")
    return data


def split_frames(frames: list[LabelledCloud]) -> tuple[list[LabelledCloud], list[LabelledCloud]]:
    """Split about 80:20 into training and held-out frames: by drive if possible, else by time."""
    if len(frames) < _MIN_FRAMES:
        raise InputError(f"training needs {_MIN_FRAMES} labelled frames, got {len(frames)}")
    unbiased = [frame for frame in frames if frame.ground_truth.selection not in BIASED_SELECTIONS]
    if _MIN_FRAMES <= len(unbiased) < len(frames):
        training, held_out = split_frames(unbiased)
        return training + [
            frame for frame in frames if frame.ground_truth.selection in BIASED_SELECTIONS
        ], held_out
    drive_sizes = Counter(frame.ground_truth.drive for frame in frames)
    held_out_drives: set[str] = set()
    target_count, held_out_count = max(2, round(_HELD_OUT_FRACTION * len(frames))), 0
    for drive, size in sorted(drive_sizes.items(), key=lambda item: item[1]):
        if held_out_count < target_count and held_out_count + size <= 2 * target_count:
            held_out_drives.add(drive)
            held_out_count += size
    if held_out_count < max(2, target_count / 2):
        return frames[:-target_count], frames[-target_count:]
    training = [frame for frame in frames if frame.ground_truth.drive not in held_out_drives]
    return training, [frame for frame in frames if frame.ground_truth.drive in held_out_drives]


def _build_scene(
    frame: LabelledCloud, recipe: Recipe, source: Source, settings: DetectorSettings
) -> TrainingScene:
    # The origin stays below the sensor, from which pasted objects are ray-cast.
    cloud, extrinsics = frame.cloud, frame.extrinsics
    extrinsics = extrinsics and Transform(extrinsics.rotation, extrinsics.translation * [0, 0, 1])
    ground = estimate_ground(cloud.points, extrinsics) or get_default_ground(extrinsics)
    reflectance = np.zeros(len(cloud.points))
    if recipe.grid.has_reflectance:
        reflectance = cloud.compute_reflectance(settings.intensity)
    scene = prepare_scene(
        cloud.points, reflectance, frame.ground_truth, ground, recipe.classes, source.label_scale
    )
    return scene.restrict_label_mask(source.labelled_near) if source.labelled_near else scene


def _check_no_leakage(training: _Split, excluded: _Split) -> None:
    excluded_drives = {frame.drive for _, labels in excluded for frame in labels.values()}
    for recording, labels in training:
        if leaked := excluded_drives.intersection(frame.drive for frame in labels.values()):
            names = ", ".join(sorted(leaked))
            raise InputError(f"{recording.name} contains held_out or validation drives: {names}")


def _check_classes(recipe: Recipe, ground_truth: list[GroundTruth]) -> None:
    names = {name for frame in ground_truth for name in frame.classes.tolist()}
    class_indices = index_classes(recipe.classes)
    present = {recipe.classes[class_indices[name]] for name in names & class_indices.keys()}
    missing = [name for name in recipe.classes if name not in present]
    if ground_truth and (not present or set(missing) - recipe.generated.keys()):
        raise InputError(
            f"classes {missing} have no labels; the labels have "
            f"{', '.join(sorted(names)) or 'no objects'}. Choose with --classes"
        )
    if missing:
        log.warning("classes %s have no labels, and are trained only on simulated objects", missing)
    if unlisted := sorted(names - class_indices.keys()):
        log.info("labels trained as background: %s", ", ".join(unlisted))


def _check_point_limit(point_count: int, frame_count: int, expected_frames: float) -> None:
    """Fail early, by extrapolating the total from the scans that have been read."""
    total = point_count * max(expected_frames / frame_count, 1)
    if frame_count >= _MIN_FRAMES and total > _MAX_TOTAL_POINTS:
        raise InputError(
            f"the scans contain about {total:,.0f} points, above the limit of "
            f"{_MAX_TOTAL_POINTS:,}; subsample them with --every"
        )


_MIN_IGNORED_SCORE, _MIN_LABEL_SCORE = 0.2, 0.5  # between them, neither object nor background


def read_model_labels(recording: Recording, reader: FrameReader) -> dict[int, GroundTruth]:
    """Read another detector's output as labels by stamp, for training but never for evaluation."""
    topic, labels = reader.selection.find_detections_topic(recording), {}
    for frame in process_topic(
        recording, Selection(), topic, partial(reader.decode_detections, topic)
    ):
        if not frame.is_3d:
            raise InputError(f"{topic.name} has 2D boxes, but a lidar model needs 3D boxes")
        frame = frame.filter_by_score(_MIN_IGNORED_SCORE)
        headings = compute_orientations(frame.boxes, frame.ground_alignment)[:, :, 0]
        boxes = np.column_stack([frame.boxes[:, :6], np.arctan2(headings[:, 1], headings[:, 0])])
        drive, ignored = str(Path(recording.name)), frame.scores < _MIN_LABEL_SCORE
        unrated = GroundTruth.plain(frame.classes, boxes, drive, frame.header)
        labels[frame.header.stamp_ns] = replace(unrated, ignored=ignored, selection=MODEL_LABELLED)
    return labels
