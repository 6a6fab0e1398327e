"""Ground-truth labels of a frame, and the region of the scene that they cover."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from calib_perception.detections import Header, validate_boxes
from calib_perception.errors import InputError
from calib_perception.utils.arrays import Array

log = logging.getLogger(__name__)

NEIGHBOUR_CLASSES = {"car": "van", "pedestrian": "person_sitting"}
"""A detection of a key's class on a label of its value is neither a true nor a false positive."""

RANDOM, CORNER_CASE, DRAFT, MODEL_LABELLED = "random", "corner_case", "draft", "model_labelled"
BIASED_SELECTIONS = {
    CORNER_CASE: "were mined as corner cases",
    DRAFT: "are drafts that nobody has changed or checked",
    MODEL_LABELLED: "were labelled by a model",
}
"""The values of `GroundTruth.selection` that bias a calibration map, with their descriptions."""


class Difficulty(IntEnum):
    """KITTI's difficulty levels. An unrated object counts at every level."""

    UNRATED = 0
    EASY = 1
    MODERATE = 2
    HARD = 3
    BEYOND_HARD = 4


MIN_BOX_HEIGHT_PX = {Difficulty.EASY: 40, Difficulty.MODERATE: 25, Difficulty.HARD: 25}
"""The minimum height of an object's image box at each level, easiest first."""


@dataclass(frozen=True, eq=False)
class CameraView:
    """The labelled region: a camera's field of view, less its don't-care areas."""

    projection: Array | None
    """(3, 4) from the lidar frame to homogeneous pixels; None for 2D labels."""
    width: float
    dont_care: Array = field(default_factory=lambda: np.empty((0, 4)))
    """(M, 4) left, top, right, bottom of the unlabelled image areas, in pixels."""

    @classmethod
    def from_dont_care(cls, dont_care: ArrayLike) -> "CameraView":
        """Create the view of 2D labels, which cover the whole image except `dont_care`."""
        return cls(None, 0.0, np.reshape(dont_care, (-1, 4)).astype(float))

    def project_points(self, points: Array) -> Array:
        """Project lidar-frame points (..., 3) to pixels (..., 2); NaN behind the camera."""
        assert self.projection is not None, "a view of 2D labels has no projection"
        homogeneous = points @ self.projection[:, :3].T + self.projection[:, 3]
        depth = homogeneous[..., 2:]
        return homogeneous[..., :2] / np.where(depth > 0, depth, np.nan)

    def contains_points(self, centres: Array) -> Array:
        """Return a mask (N,) of the positions (N, 3) or pixels (N, 2) in the labelled region."""
        pixels, in_view = centres[:, :2], np.ones(len(centres), bool)
        if self.projection is not None:
            pixels = self.project_points(centres)
            in_view = (pixels[:, 0] >= 0) & (pixels[:, 0] < self.width)
        lower, upper = self.dont_care[:, :2], self.dont_care[:, 2:]
        in_dont_care = ((pixels[:, None] >= lower) & (pixels[:, None] <= upper)).all(axis=2)
        return in_view & ~in_dont_care.any(axis=1)


@dataclass(frozen=True, eq=False)
class GroundTruth:
    """N labelled objects in the frame of `header`, with yaw about that frame's z axis."""

    header: Header
    classes: Array
    boxes: Array
    """(N, 7) in 3D or (N, 4) in an image, as in `Detections`."""
    ignored: Array
    """(N,) mask of objects, such as crowds, that are neither true positives nor false negatives."""
    difficulties: Array
    drive: str = ""
    follows_previous: bool = False
    view: CameraView | None = None
    """None if the labels cover the whole frame."""
    selection: str = ""
    """How the frame was selected and labelled, as stored in GroundTruthInfo; empty if unknown."""

    @classmethod
    def plain(
        cls, classes: ArrayLike, boxes: ArrayLike, drive: str = "", header: Header = Header(0, "")
    ) -> "GroundTruth":
        """Create a fully labelled frame, in which no object is ignored or rated."""
        classes, boxes = np.asarray(classes, str), validate_boxes(boxes)
        if len(classes) != len(boxes):
            raise InputError(f"{len(classes)} classes and {len(boxes)} boxes differ in length")
        difficulties = np.zeros(len(classes), np.uint8)
        return cls(header, classes, boxes, np.zeros(len(classes), bool), difficulties, drive)


def check_drafts(frames: Collection[GroundTruth]) -> None:
    """Warn that unedited drafts are excluded, or raise `InputError` if all `frames` are drafts.

    A draft is a detector's output, so it must be used neither to train nor to evaluate one.
    """
    if draft_count := sum(frame.selection == DRAFT for frame in frames):
        description = (
            f"of the {len(frames)} labelled frames, {draft_count} {BIASED_SELECTIONS[DRAFT]}"
        )
        if draft_count == len(frames):
            raise InputError(f"{description}. Correct them, or set checked to yes in drives.csv")
        log.warning("%s. They are excluded", description)


def describe_selection_bias(frames: Iterable[GroundTruth]) -> str | None:
    """Describe how many `frames` have each biased selection, or return None if none has."""
    counts = Counter(frame.selection for frame in frames)
    clauses = [f"{counts[name]} {text}" for name, text in BIASED_SELECTIONS.items() if counts[name]]
    return ", and ".join(clauses) or None


@dataclass(frozen=True, eq=False)
class LabelledScan:
    """A scan, with its ground truth and its camera image if it has them."""

    header: Header
    points: Array = field(repr=False)
    """(N, 4) float32 x, y, z and intensity."""
    truth: GroundTruth | None
    image: Image.Image | None = None
