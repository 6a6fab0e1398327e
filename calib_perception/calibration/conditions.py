"""The features of a detection, other than its class, on which a calibration map can depend."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from calib_perception.detections import DetectionColumns
from calib_perception.errors import InputError
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import logit


def _compute_size(target: str, detections: DetectionColumns) -> Array | None:
    """Return sizes relative to the image, if known, so that a map suits any resolution."""
    if target not in detections.targets:
        return None
    sizes = detections.raw_aligned_boxes[:, detections.targets.index(target)]
    image_size = detections.image_size
    return sizes if image_size is None else sizes / np.sqrt(image_size.prod(-1))


def _compute_range(detections: DetectionColumns) -> Array | None:
    return np.hypot(*detections.raw_aligned_boxes[:, :2].T) if detections.is_3d else None


def _compute_raw_spread(detections: DetectionColumns) -> Array | None:
    if detections.raw_covariances is None or not detections.is_3d:
        return None
    return np.sqrt(np.einsum("nii->n", detections.raw_covariances[:, :3, :3]))


_FEATURES: dict[str, Callable[[DetectionColumns], Array | None]] = {
    "score": lambda table: np.exp(logit(table.raw_scores)),
    "range": _compute_range,
    **{target: partial(_compute_size, target) for target in ("length", "width", "height")},
    "point_count": lambda table: None if table.point_counts is None else table.point_counts + 1,
    "class_spread": lambda table: table.samples.class_spread if table.samples else None,
    "box_spread": lambda table: table.samples.box_spread if table.samples else None,
    "raw_spread": _compute_raw_spread,
}
"""Each is positive, and a map is linear in its logarithm. "score" is the raw score's odds."""
_MIN_VALUE = 1e-6


@dataclass(frozen=True, eq=False)
class Conditions:
    """The features that a map uses. With a leading constant, they are the F design columns."""

    names: tuple[str, ...]
    bounds: Array
    """The observed range of each logarithm, shape (F - 1, 2). A map never extrapolates."""

    def __post_init__(self) -> None:
        if unknown := set(self.names) - _FEATURES.keys():
            raise ValueError(f"condition {min(unknown)} must be one of {', '.join(_FEATURES)}")
        if self.bounds.shape != (len(self.names), 2) or not (np.diff(self.bounds) > 0).all():
            raise ValueError(f"bounds={self.bounds.tolist()} must be [low, high] per condition")

    @classmethod
    def from_detections(cls, detections: DetectionColumns) -> "Conditions":
        """Collect every feature that `detections` have and that varies among them."""
        bounds = {}
        for name, compute_feature in _FEATURES.items():
            if len(detections) and (values := compute_feature(detections)) is not None:
                bounds[name] = np.log(np.maximum(np.quantile(values, [0.002, 0.998]), _MIN_VALUE))
        bounds = {name: (low, high) for name, (low, high) in bounds.items() if high - low > 1e-3}
        return cls(tuple(bounds), np.reshape(list(bounds.values()), (-1, 2)))

    def build_design(self, detections: DetectionColumns) -> Array:
        """Return the design matrix (N, F): a 1, then each logarithm scaled to [-1, 1]."""
        columns = np.ones((1 + len(self.names), len(detections)))
        for index, name in enumerate(self.names if len(detections) else (), start=1):
            if (values := _FEATURES[name](detections)) is None:
                raise InputError(f"the calibration map depends on {name}, which the input lacks")
            columns[index] = values
        low, high = self.bounds[:, :1], self.bounds[:, 1:]
        fractions = (np.log(np.maximum(columns[1:], _MIN_VALUE)) - low) / (high - low)
        columns[1:] = 2 * np.minimum(np.maximum(fractions, 0), 1) - 1
        return columns.T

    def build_mask(self, names: Collection[str]) -> Array:
        """Return the mask (F,) of the constant column and the columns of `names`."""
        return np.array([True, *(name in names for name in self.names)])

    def build_method_masks(self, include_score: bool) -> dict[str, Array]:
        """Return the mask of each conditional method: by distance, then with every feature."""
        distance = "range" if "range" in self.names else "height"
        names = ["score", distance] if include_score else [distance]
        all_names = [name for name in self.names if include_score or name != "score"]
        return {
            f"conditional on {' and '.join(names)}": self.build_mask(names),
            "conditional on everything": self.build_mask(all_names),
        }

    def select(self, feature_mask: Array) -> "Conditions":
        """Return the conditions in `feature_mask`, shape (F,)."""
        indices = np.flatnonzero(feature_mask[1:])
        return Conditions(tuple(self.names[index] for index in indices), self.bounds[indices])
