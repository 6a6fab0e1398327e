"""Decoding of a third-party graph that outputs complete boxes.

`boxes` (K, 7) and `scores` (K, classes) are required. `covariances` are (K, 7, 7), or (K, 7) for
their diagonals. `flip_probabilities` are (K,).
"""

from collections.abc import Mapping

import numpy as np

from calib_perception.errors import RuntimeFailure
from calib_perception.geometry.covariance import compute_box_bases, transform_covariances
from calib_perception.lidar.postprocessing import Candidates, fuse_candidates, rank_by_score
from calib_perception.utils.arrays import Array
from calib_perception.utils.probability import logit

_DEFAULT_STDDEVS = np.array([0.2, 0.1, 0.1, 0.3, 0.1, 0.1, 0.05])
"""In the box's axes, for a graph without covariances. A calibration map scales them."""


def get_output_shapes(class_count: int) -> dict[str, list[tuple[int, ...]]]:
    """Return the valid shapes of each output, without the leading K."""
    return {
        "boxes": [(7,)],
        "scores": [(class_count,)],
        "covariances": [(7,), (7, 7)],
        "flip_probabilities": [()],
    }


def decode_boxes(outputs: Mapping[str, Array], centres: Array, min_score: float) -> Candidates:
    """Validate and fuse the boxes, which may have a batch axis. `centres` is unused."""
    batch = 0 if outputs["boxes"].ndim == 3 else slice(None)
    tensors = {role: tensor[batch].astype(np.float64) for role, tensor in outputs.items()}
    scores = tensors["scores"][:, None]
    if scores.min() < 0 or scores.max() > 1:
        raise RuntimeFailure(f"output scores span {scores.min()} to {scores.max()}, beyond [0, 1]")
    has_size = np.all(tensors["boxes"][:, 3:6] > 0, axis=1)  # the rest are padding
    indices = rank_by_score(np.where(has_size[:, None, None], scores, -1), min_score)
    boxes = tensors["boxes"][indices]

    if "covariances" not in tensors:
        covariances = transform_covariances(
            np.diag(_DEFAULT_STDDEVS**2), compute_box_bases(boxes, np.eye(3))
        )
    elif (covariances := tensors["covariances"][indices]).ndim == 2:
        covariances = covariances[:, None] * np.eye(7)
    if np.any(np.linalg.eigvalsh(covariances) <= 0):
        raise RuntimeFailure("the graph's covariances are not positive definite")
    # The default flip probability is just below 0.5, which keeps the graph's heading.
    flips = tensors.get("flip_probabilities", np.full(len(scores), 0.5 - 1e-9))[indices, None]
    directions = -logit(flips) * np.column_stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])])
    decoded = Candidates(scores[indices], boxes, covariances, directions, 0 * boxes[:, None])
    return fuse_candidates(decoded)
