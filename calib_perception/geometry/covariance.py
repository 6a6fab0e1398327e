"""Box covariance: changes of basis, and confidence ellipses and bands."""

import numpy as np

from calib_perception.geometry.boxes import (
    compute_bev_corners,
    compute_orientations,
    to_boxes_3d,
    yaw_to_rotations,
)
from calib_perception.utils.arrays import Array

CHI_SQUARED_2D_90 = -2 * np.log(0.1)
"""The squared Mahalanobis distance that contains 90% of a 2D Gaussian: 4.605."""
_Z_SCORE_90 = 1.645
_IDENTITY = np.eye(7)[None]


def compute_box_bases(boxes: Array, ground_alignment: Array) -> Array:
    """Compute rotations (N, 7, 7) from (longitudinal, lateral, up, size, yaw) to box parameters."""
    axes = np.repeat(_IDENTITY, len(boxes), axis=0)
    axes[:, :3, :3] = compute_orientations(boxes, ground_alignment)
    return axes


def transform_covariances(covariances: Array, jacobians: Array) -> Array:
    """Compute J C J^T for covariances (..., D, D). The result is exactly symmetric."""
    product = jacobians @ covariances @ jacobians.swapaxes(-1, -2)
    return (product + product.swapaxes(-1, -2)) / 2


def compute_squared_mahalanobis(errors: Array, covariances: Array) -> Array:
    """Compute squared Mahalanobis distances (N,) from errors (N, D) and covariances (N, D, D)."""
    return np.sum(errors * np.linalg.solve(covariances, errors[..., None])[..., 0], axis=1)


def compute_ellipses_90(boxes: Array, covariances: Array, segments: int = 24) -> Array:
    """Compute 90% confidence ellipses of x and y, as closed polygons (N, segments + 1, 2)."""
    angles = np.linspace(0, 2 * np.pi, segments + 1)
    circle = np.sqrt(CHI_SQUARED_2D_90) * np.stack([np.cos(angles), np.sin(angles)])
    return (np.linalg.cholesky(covariances[:, :2, :2]) @ circle).swapaxes(1, 2) + boxes[:, None, :2]


def compute_bands_90(boxes: Array, covariances: Array) -> tuple[Array, Array]:
    """Compute the inner and outer polygons (N, 4, 2) of each box edge's 90% confidence band."""
    columns = [0, 1, 3, 4, 6] if boxes.shape[1] == 7 else [0, 1, 2, 3]
    boxes_3d = to_boxes_3d(boxes)
    polygons, axes = compute_bev_corners(boxes_3d), yaw_to_rotations(boxes_3d[:, 6])[:, :2, :2]
    offsets = (polygons - boxes_3d[:, None, :2]) @ axes
    # Derivatives of each corner, in box axes, with respect to x, y, length, width and yaw.
    jacobians = np.zeros((len(boxes), 4, 2, 5))
    jacobians[..., :2] = axes.swapaxes(1, 2)[:, None]
    jacobians[..., [0, 1], [2, 3]] = np.sign(offsets) / 2
    jacobians[..., 4] = offsets[..., ::-1] * [-1, 1]
    jacobians, marginals = jacobians[..., : len(columns)], covariances[:, columns][:, :, columns]
    variances = np.einsum("ncai,nij,ncaj->nca", jacobians, marginals, jacobians)
    margins = _Z_SCORE_90 * np.sqrt(variances)
    inward = (np.sign(offsets) * np.minimum(margins, np.abs(offsets))) @ axes.swapaxes(1, 2)
    return polygons - inward, polygons + (np.sign(offsets) * margins) @ axes.swapaxes(1, 2)
