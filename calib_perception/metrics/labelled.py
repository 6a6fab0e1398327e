"""Labelled frames as tables of detections and labels, and the matching between the two."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from calib_perception.detections import SCORE_FLOOR, Detections, DetectionTable, SensorStatistics
from calib_perception.errors import InputError
from calib_perception.geometry.boxes import (
    align_yaw_to_ground,
    compute_box_corners,
    rotate_vectors,
    to_boxes_3d,
    wrap_angle,
)
from calib_perception.geometry.overlap import BoxOverlaps, compute_bev_radii
from calib_perception.ground_truth import (
    MIN_BOX_HEIGHT_PX,
    NEIGHBOUR_CLASSES,
    CameraView,
    Difficulty,
    GroundTruth,
)
from calib_perception.metrics.matching import MatchRule, match_greedily
from calib_perception.utils.arrays import Array

_MAX_PAIRS, _PAIRS_PER_BATCH = 20_000_000, 20_000  # both bound the memory
_MIN_CROWD_OVERLAP = 0.5
"""Under a distance rule, a detection is ignored if this fraction of it is on an ignored label."""

LabelledFrame = tuple[Detections, GroundTruth]


@dataclass(frozen=True, eq=False)
class LabelTable:
    """The `GroundTruth` columns of many frames, with a row for each of M labels."""

    frame_indices: Array
    classes: Array
    ignored: Array
    difficulties: Array
    boxes: Array
    """Shape (M, D), in the header's frame. Yaw is about the ground normal, as a detection's is."""
    aligned_boxes: Array
    """Shape (M, 7), in the ground-aligned frame, or from `to_boxes_3d` for an image."""


@dataclass(frozen=True, eq=False)
class CandidatePairs:
    """The pairs of a detection and a label that may match, by ascending detection index."""

    detection_indices: Array
    label_indices: Array
    overlaps: BoxOverlaps


@dataclass(frozen=True, eq=False)
class LabelledFrames:
    """F frames, with N detections and M labels in total."""

    detections: DetectionTable
    is_covered: Array
    """Whether each detection is in its frame's labelled region, shape (N,)."""
    labels: LabelTable
    drives: Array
    """Drive names, shape (F,). `views`, `map_ids` and `sensor_statistics` are also per frame."""
    views: list[CameraView | None]
    map_ids: list[str | None]
    sensor_statistics: list[SensorStatistics]
    _pair_cache: dict[float, CandidatePairs] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, frames: Sequence[LabelledFrame]) -> "LabelledFrames":
        """Concatenate `frames`, which must be in chronological order within each drive."""
        if not frames:
            raise InputError("there is no labelled frame")
        outputs, ground_truths = zip(*frames, strict=True)
        table = DetectionTable.from_frames(outputs)
        label_widths = {labels.boxes.shape[1] for labels in ground_truths if len(labels.boxes)}
        if label_widths and not len(table):
            boxes, is_3d = np.empty((0, min(label_widths))), min(label_widths) == 7
            table = replace(table, is_3d=is_3d, aligned_boxes=boxes, raw_aligned_boxes=boxes)
        if label_widths - {table.boxes.shape[1]}:
            raise InputError("the labels and the detections must be all 3D or all 2D boxes")
        views = [labels.view for labels in ground_truths]
        masks = [
            view.contains_points(output.boxes[:, :3]) if view else np.ones(len(output), bool)
            for output, view in zip(outputs, views, strict=True)
        ]
        return cls(
            detections=table,
            is_covered=np.concatenate(masks),
            labels=_concatenate_labels(frames, table),
            drives=np.array([labels.drive for labels in ground_truths]),
            views=views,
            map_ids=[output.map_id for output in outputs],
            sensor_statistics=[output.sensor_statistics for output in outputs],
        )

    def __len__(self) -> int:
        return len(self.drives)

    @property
    def frame_indices(self) -> Array:
        """The frame index of each detection, ascending, shape (N,)."""
        return self.detections.frame_indices

    @cached_property
    def classes(self) -> tuple[str, ...]:
        """The model's classes and any other that was detected; failing both, the labels'."""
        names = [*self.detections.model_classes, *sorted({*self.detections.classes.tolist()})]
        return tuple(dict.fromkeys(names or sorted(self.labels.classes.tolist())))

    @property
    def is_published(self) -> Array:
        """Whether each detection's score is high enough for the `objects` topic, shape (N,)."""
        return self.detections.scores >= (SCORE_FLOOR if self.detections.map_id else 0.0)

    @cached_property
    def distances(self) -> Array:
        """The result of `compute_ranges` for each detection, shape (N,)."""
        return compute_ranges(to_boxes_3d(self.detections.aligned_boxes), self.detections.is_3d)

    @cached_property
    def heights_px(self) -> Array:
        """Each detection's height in the image; NaN with no camera, or with a corner behind it."""
        if not (table := self.detections).is_3d:
            return table.boxes[:, 3]
        missing = np.full((3, 4), np.nan)
        projections = np.array([view.projection if view else missing for view in self.views])
        projections = projections[self.frame_indices, 1:]
        corners = compute_box_corners(table.boxes, table.ground_alignment).swapaxes(1, 2)
        v, depth = (projections[..., :3] @ corners + projections[..., 3:]).swapaxes(0, 1)
        return np.ptp(v / np.where(depth > 0, depth, np.nan), axis=1)

    def remove_calibration(self) -> "LabelledFrames":
        """Return the frames with the detections' raw values."""
        table = self.detections
        return self.replace_detections(table.remove_calibration()) if table.map_id else self

    def replace_detections(self, table: DetectionTable) -> "LabelledFrames":
        """Return the frames with `table`, which holds the same objects in the same order."""
        pairs = self._pair_cache if table.aligned_boxes is self.detections.aligned_boxes else {}
        map_ids = [table.map_id] * len(self)
        return replace(self, detections=table, map_ids=map_ids, _pair_cache=pairs)

    def find_pairs(self, max_distance: float = 0.0) -> CandidatePairs:
        """Find the pairs of one frame that may overlap, or are within `max_distance`; cached."""
        if max_distance not in self._pair_cache:
            self._pair_cache[max_distance] = _find_pairs(self, max_distance)
        return self._pair_cache[max_distance]

    def describe_match_failure(self, rule: object) -> str:
        """Return the end of a sentence that counts too few matches, with the likely cause."""
        detected, labelled = (np.unique(t.classes).tolist() for t in (self.detections, self.labels))
        cause = "Are both in the same frame and units?"
        if set(detected) - set(labelled):
            cause = (
                f"The detections' classes are {', '.join(detected)}, and the labels' are "
                f"{', '.join(labelled) or 'none'}; calibrator.class_map renames them."
            )
        return (
            f"{len(self.detections)} detections in {len(self)} frames match one of the "
            f"{len(self.labels.classes)} labels at {rule}. {cause}"
        )


def compute_ranges(aligned_boxes: Array, is_3d: bool) -> Array:
    """Compute the BEV range of boxes (N, 7) or, as its proxy in an image, the height in pixels."""
    return np.hypot(aligned_boxes[:, 0], aligned_boxes[:, 1]) if is_3d else aligned_boxes[:, 4]


def _concatenate_labels(frames: Sequence[LabelledFrame], table: DetectionTable) -> LabelTable:
    indices = np.repeat(np.arange(len(frames)), [len(labels.boxes) for _, labels in frames])
    boxes = np.concatenate([labels.boxes.reshape(-1, table.boxes.shape[1]) for _, labels in frames])
    if table.is_3d:
        alignments = np.array([output.ground_alignment for output, _ in frames])[indices]
        boxes[:, 6] = align_yaw_to_ground(boxes[:, 6], alignments)
        aligned_boxes = np.hstack([rotate_vectors(boxes, alignments), boxes[:, 3:]])
    else:
        aligned_boxes = to_boxes_3d(boxes)
    names = "classes", "ignored", "difficulties"
    columns = {name: np.concatenate([vars(labels)[name] for _, labels in frames]) for name in names}
    return LabelTable(indices, **columns, boxes=boxes, aligned_boxes=aligned_boxes)


def _find_pairs(data: LabelledFrames, max_distance: float) -> CandidatePairs:
    """Sweep and prune along x. A label must be of the detection's class or its neighbour class."""
    labels, classes, label_boxes = data.labels, data.detections.classes, data.labels.aligned_boxes
    # The element "" means that the class has no neighbour.
    neighbours = np.array([NEIGHBOUR_CLASSES.get(name, "") for name in classes.tolist()], str)
    boxes = to_boxes_3d(data.detections.aligned_boxes)
    radii, label_radii = compute_bev_radii(boxes), compute_bev_radii(label_boxes)
    max_radii = np.zeros(len(data))
    np.maximum.at(max_radii, labels.frame_indices, label_radii)
    window = np.maximum(radii + max_radii[data.frame_indices], max_distance) + 1e-6
    # The keys sort by frame and then by x, so each detection's candidates are one contiguous run.
    sorted_x, stride = np.sort(label_boxes[:, 0]), len(label_boxes) + 1
    keys = labels.frame_indices * stride + sorted_x.searchsorted(label_boxes[:, 0])
    bounds = data.frame_indices * stride + sorted_x.searchsorted(boxes[:, 0] + [-window, window])
    order = np.argsort(keys, kind="stable")
    starts, ends = keys[order].searchsorted(bounds)
    counts, batches, pair_count = ends - starts, [], 0
    splits = np.flatnonzero(np.diff(np.cumsum(counts) // _PAIRS_PER_BATCH)) + 1
    for batch in np.split(np.arange(len(counts)), splits):
        rows, offsets = np.repeat(batch, counts[batch]), np.cumsum(counts[batch]) - counts[batch]
        columns = order[starts[rows] + np.arange(len(rows)) - np.repeat(offsets, counts[batch])]
        distances = np.hypot(*(boxes[rows, :2] - label_boxes[columns, :2]).T)
        label_classes = labels.classes[columns]
        is_candidate = distances <= np.maximum(radii[rows] + label_radii[columns], max_distance)
        is_candidate &= (label_classes == classes[rows]) | (label_classes == neighbours[rows])
        rows, columns = rows[is_candidate], columns[is_candidate]
        if (pair_count := pair_count + len(rows)) > _MAX_PAIRS:
            raise InputError(f"over {_MAX_PAIRS:,} pairs of a detection and a label are close")
        overlaps = BoxOverlaps.from_boxes(boxes[rows], label_boxes[columns])
        batches.append((rows, columns, *vars(overlaps).values()))
    rows, columns, *measures = map(np.concatenate, zip(*batches, strict=True))
    return CandidatePairs(rows, columns, BoxOverlaps(*measures))


@dataclass(frozen=True, eq=False)
class Matches:
    """A one-to-one assignment of N detections to M labels."""

    matched_labels: Array
    """The label index of each detection, or -1, shape (N,)."""
    is_counted: Array
    """False for a detection that is neither a true nor a false positive, shape (N,)."""
    is_label_counted: Array
    """Whether each label counts towards recall, shape (M,)."""

    @property
    def is_true_positive(self) -> Array:
        return self.is_counted & (self.matched_labels >= 0)


def match_detections(
    data: LabelledFrames,
    rule: MatchRule = MatchRule(),
    difficulty: Difficulty | None = None,
    is_eligible: Array | None = None,
) -> Matches:
    """Match detections to labels one to one, greedily in descending score.

    Objects harder than `difficulty`, and detections outside the mask `is_eligible`, are ignored.
    """
    detections, labels = data.detections, data.labels
    is_eligible = np.ones(len(detections), bool) if is_eligible is None else is_eligible
    is_counted, is_label_counted = data.is_covered & is_eligible, ~labels.ignored
    if difficulty and labels.difficulties.any():
        is_label_counted &= labels.difficulties <= difficulty
        is_counted &= ~(data.heights_px < MIN_BOX_HEIGHT_PX[difficulty])

    by_distance = rule.kind == "distance"
    pairs = data.find_pairs(rule.threshold if by_distance else 0.0)
    rows, columns, overlaps = pairs.detection_indices, pairs.label_indices, pairs.overlaps
    margins = (getattr(overlaps, rule.kind) - rule.threshold) * (-1 if by_distance else 1)
    is_same_class = detections.classes[rows] == labels.classes[columns]
    is_preferred = is_same_class & is_label_counted[columns]
    order = np.flatnonzero((margins >= 0) & is_eligible[rows])
    keys = -margins, ~is_preferred, rows, -detections.scores[rows]
    accepted = match_greedily(order[np.lexsort([key[order] for key in keys])], rows, columns)

    matched_labels = np.full(len(detections), -1)
    matched_labels[rows[accepted]] = columns[accepted]
    min_overlap = _MIN_CROWD_OVERLAP if by_distance else rule.threshold
    is_in_crowd = labels.ignored[columns] & (overlaps.intersection_over_area >= min_overlap)
    is_counted[rows[is_same_class & is_in_crowd & (matched_labels[rows] < 0)]] = False
    is_counted[rows[accepted]] &= is_preferred[accepted]
    ignored_matches = accepted[is_same_class[accepted] & ~is_counted[rows[accepted]]]
    is_label_counted[columns[ignored_matches]] = False
    return Matches(matched_labels, is_counted, is_label_counted)


def compute_box_errors(data: LabelledFrames, matches: Matches) -> Array:
    """Compute label minus detection, shape (N, D), yaw modulo pi; NaN unless a true positive."""
    boxes, rows = data.detections.boxes, matches.is_true_positive
    errors = np.full(boxes.shape, np.nan)
    errors[rows] = data.labels.boxes[matches.matched_labels[rows]] - boxes[rows]
    errors[rows, 6:] = wrap_angle(errors[rows, 6:], np.pi)
    return errors
