"""Statistics over the Monte Carlo dropout samples of each detection, and instance masks."""

from dataclasses import dataclass

import numpy as np

from calib_perception.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's instance mask within a window of the image. Arrays are uint8, 255 for 1."""

    left: int
    top: int
    probability: Array
    deviation: Array
    """The standard deviation over the dropout samples."""

    @property
    def uncertainty(self) -> float:
        """The summed deviation over the summed probability."""
        return float(self.deviation.sum() / max(self.probability.sum(), 1))

    def union(self, other: "Mask") -> "Mask":
        """Return the union, taking each pixel from the mask with the higher probability."""
        corners = np.array([[self.top, self.left], [other.top, other.left]])
        ends = np.add(corners, [self.probability.shape, other.probability.shape])
        origin = corners.min(axis=0)
        probability, deviation = np.zeros((2, *(ends.max(axis=0) - origin)), np.uint8)
        for mask, start, end in zip((self, other), corners - origin, ends - origin, strict=True):
            window = tuple(map(slice, start, end))
            is_higher = mask.probability > probability[window]
            probability[window][is_higher] = mask.probability[is_higher]
            deviation[window][is_higher] = mask.deviation[is_higher]
        return Mask(int(origin[1]), int(origin[0]), probability, deviation)


@dataclass(frozen=True, eq=False)
class SampleStatistics:
    """The disagreement between dropout samples, for N detections. It is never calibrated."""

    counts: Array
    """The number of samples, shape (N,)."""
    class_means: Array
    """Mean probabilities, shape (N, classes). The remainder is the background's."""
    class_deviations: Array
    entropy: Array
    """Of `class_means` and the background, in nats, shape (N,)."""
    mutual_information: Array
    """The epistemic part of `entropy`, in nats, shape (N,)."""
    box_deviations: Array
    """The standard deviation of each box field, shape (N, D)."""
    box_spread: Array
    """Their norm over the box's diagonal, shape (N,). Yaw counts as the swing of the box's end."""
    mask_uncertainty: Array | None = None
    """`Mask.uncertainty`, shape (N,)."""

    @property
    def class_spread(self) -> Array:
        """The largest of each detection's `class_deviations`, shape (N,)."""
        return self.class_deviations.max(axis=1)

    def select(self, indices: Array) -> "SampleStatistics":
        """Return the statistics of the detections at `indices`."""
        columns = {name: column for name, column in vars(self).items() if column is not None}
        return SampleStatistics(**{name: columns[name].take(indices, 0) for name in columns})


def compute_sample_statistics(
    class_samples: Array, box_offsets: Array, boxes: Array
) -> SampleStatistics | None:
    """Compute the statistics of S samples, or return None if S < 2.

    `class_samples` are probabilities, shape (N, S, classes). `box_offsets`, shape (N, S, D), are
    each sample's box minus `boxes`, shape (N, D).
    """
    sample_count = class_samples.shape[1]
    if sample_count < 2:
        return None
    means, deviations = class_samples.mean(axis=1), box_offsets.std(axis=1)
    entropy = _compute_entropy(means)
    displacements, sizes = deviations, boxes[:, 2:]
    if boxes.shape[1] == 7:
        displacements = np.column_stack([deviations[:, :6], deviations[:, 6] * boxes[:, 3] / 2])
        sizes = boxes[:, 3:6]
    diagonals = np.maximum(np.linalg.norm(sizes, axis=1), 1e-9)
    return SampleStatistics(
        counts=np.full(len(boxes), sample_count),
        class_means=means,
        class_deviations=class_samples.std(axis=1),
        entropy=entropy,
        mutual_information=np.maximum(entropy - _compute_entropy(class_samples).mean(axis=1), 0),
        box_deviations=deviations,
        box_spread=np.linalg.norm(displacements, axis=1) / diagonals,
    )


def _compute_entropy(class_probabilities: Array) -> Array:
    """In nats, over the last axis and the background."""
    background = 1 - class_probabilities.sum(axis=-1, keepdims=True)
    probabilities = np.concatenate([class_probabilities, background], axis=-1).clip(1e-12, 1)
    return -np.sum(probabilities * np.log(probabilities), axis=-1)
