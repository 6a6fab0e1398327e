"""Box geometry.

A 3D box is (x, y, z, length, width, height, yaw) in metres and radians, and a 2D box is
(center x, center y, width, height) in pixels. `ground_alignment` is the rotation, (3, 3) or
(N, 3, 3), from the boxes' frame to the ground-aligned frame, about whose z axis yaw is defined.
"""

import numpy as np

from calib_perception.utils.arrays import Array

_UNIT_CORNERS = np.array([[0.5, 0.5], [-0.5, 0.5], [-0.5, -0.5], [0.5, -0.5]])
_GRID_SIZE = 255


def wrap_angle(angle: Array, period: float = 2 * np.pi) -> Array:
    """Wrap angles in radians to [-period / 2, period / 2)."""
    return (angle + period / 2) % period - period / 2


def project_onto_heading(offsets: Array, yaw: Array | float) -> tuple[Array, Array]:
    """Return the longitudinal and lateral (left) components of offsets (..., 2 or more)."""
    cos, sin = np.cos(yaw), np.sin(yaw)
    x, y = offsets[..., 0], offsets[..., 1]
    return x * cos + y * sin, y * cos - x * sin


def yaw_to_rotations(yaw: Array | float) -> Array:
    """Build rotations (..., 3, 3) about z. SciPy's `Rotation` takes 3 times as long per call."""
    cos, sin = np.cos(yaw), np.sin(yaw)
    rotations = np.zeros((*np.shape(yaw), 3, 3))
    rotations[..., 0, 0] = rotations[..., 1, 1] = cos
    rotations[..., 0, 1], rotations[..., 1, 0] = -sin, sin
    rotations[..., 2, 2] = 1
    return rotations


def compute_bev_corners(boxes: Array) -> Array:
    """Compute the BEV corners (N, 4, 2) of 3D boxes, counterclockwise from the front left."""
    axes = yaw_to_rotations(boxes[:, 6])[:, :2, :2]
    return (_UNIT_CORNERS * boxes[:, None, 3:5]) @ axes.transpose(0, 2, 1) + boxes[:, None, :2]


def compute_orientations(boxes: Array, ground_alignment: Array) -> Array:
    """Compute the rotations (N, 3, 3) from each box's axes to the boxes' frame."""
    return ground_alignment.swapaxes(-1, -2) @ yaw_to_rotations(boxes[:, 6])


def rotate_vectors(vectors: Array, rotations: Array) -> Array:
    """Rotate vectors (N, 3) by one rotation (3, 3), or by one per vector (N, 3, 3)."""
    return (rotations @ vectors[:, :3, None])[..., 0]


def align_yaw_to_ground(yaw: Array, ground_alignment: Array) -> Array:
    """Convert the yaw (N,) of headings in the ground plane from a tilted to the aligned frame."""
    heading_xy = np.column_stack([np.cos(yaw), np.sin(yaw)])
    up = ground_alignment[..., 2, :]
    slope = -(heading_xy * up[..., :2]).sum(axis=1) / np.where(up[..., 2] == 0, 1e-12, up[..., 2])
    x, y, _ = rotate_vectors(np.column_stack([heading_xy, slope]), ground_alignment).T.copy()
    return np.arctan2(y, x)


def compute_box_corners(boxes: Array, ground_alignment: Array) -> Array:
    """Compute the corners (N, 8, 3) of 3D boxes: the bottom face, then the top face."""
    unit_cube = np.column_stack([np.tile(_UNIT_CORNERS, (2, 1)), np.repeat([-0.5, 0.5], 4)])
    rotations = compute_orientations(boxes, ground_alignment)
    return (unit_cube * boxes[:, None, 3:6]) @ rotations.transpose(0, 2, 1) + boxes[:, None, :3]


def to_boxes_3d(boxes: Array) -> Array:
    """Convert 2D boxes (N, 4) to 3D boxes (N, 7) of unit height. 3D boxes are returned as is."""
    if boxes.shape[1] == 7:
        return boxes
    boxes_3d = np.zeros((len(boxes), 7))
    boxes_3d[:, [0, 1, 3, 4]], boxes_3d[:, 5] = boxes, 1
    return boxes_3d


def mask_points_in_box(box: Array, points: Array, margin: float = 0.0) -> Array:
    """Return the mask (N,) of the points (N, 3) in one box, enlarged by `margin` m on each side."""
    offsets = points - box[:3]
    along, across = project_onto_heading(offsets, box[6])
    length, width, height = box[3:6] / 2 + margin
    return (np.abs(along) <= length) & (np.abs(across) <= width) & (np.abs(offsets[:, 2]) <= height)


def count_points_in_boxes(boxes: Array, points: Array) -> Array:
    """Count the points (M, 3) in each 3D box; shape (N,)."""
    if not len(boxes):
        return np.zeros(0, np.int64)
    x, y, z = points.T
    cos, sin = np.cos(boxes[:, 6]), np.sin(boxes[:, 6])
    half_size = boxes[:, 3:6].T / 2
    extent = np.abs([cos, sin]) * half_size[0] + np.abs([sin, cos]) * half_size[1] + 1e-3
    low, high = boxes[:, :2].T - extent, boxes[:, :2].T + extent
    # Broad phase: bin the points in a grid over the boxes. Its border cells take all other points.
    origin, scale = low.min(axis=1).tolist(), (_GRID_SIZE - 3) / np.ptp([low, high], axis=(0, 2))

    def to_cells(coordinates: Array, axis: int) -> Array:
        cells = (coordinates - origin[axis]) * float(scale[axis]) + 1
        return cells.clip(0, _GRID_SIZE - 1, out=cells).astype(np.uint16)

    row_bounds, column_bounds = (
        (to_cells(low[axis], axis).astype(int), to_cells(high[axis], axis) + 1) for axis in (0, 1)
    )
    row_boxes, rows = _expand_ranges(*row_bounds)
    starts, ends = (rows * _GRID_SIZE + columns[row_boxes] for columns in column_bounds)
    is_covered = np.zeros(_GRID_SIZE**2, bool)
    is_covered[_expand_ranges(starts, ends)[1]] = True
    keys = to_cells(x, 0) * np.uint16(_GRID_SIZE) + to_cells(y, 1)
    candidates = np.flatnonzero(is_covered.take(keys))
    candidates = candidates.take(keys.take(candidates).argsort(kind="stable"))  # a radix sort
    row_indices, ranks = _expand_ranges(*keys.take(candidates).searchsorted([starts, ends]))

    box_indices, point_indices = row_boxes.take(row_indices), candidates.take(ranks)
    box_table = np.vstack([boxes[:, :3].T, cos, sin, half_size]).astype(points.dtype)
    center_x, center_y, center_z, cos, sin, *limits = box_table.take(box_indices, axis=1)
    dx, dy = x.take(point_indices) - center_x, y.take(point_indices) - center_y
    is_inside = np.abs(dx * cos + dy * sin) <= limits[0]
    is_inside &= np.abs(dy * cos - dx * sin) <= limits[1]
    is_inside &= np.abs(z.take(point_indices) - center_z) <= limits[2]
    return np.bincount(box_indices[is_inside], minlength=len(boxes))


def _expand_ranges(starts: Array, ends: Array) -> tuple[Array, Array]:
    """Return the range index and the value of every integer in the ranges [start, end)."""
    sizes = ends - starts
    indices = np.repeat(np.arange(len(sizes)), sizes)
    return indices, np.arange(len(indices)) + (ends - np.cumsum(sizes)).take(indices)


def cxcywh_to_xyxy(boxes: Array) -> Array:
    """Convert 2D boxes (..., 4) to (left, top, right, bottom)."""
    return np.concatenate([boxes[..., :2] + sign * boxes[..., 2:] / 2 for sign in (-1, 1)], axis=-1)


def xyxy_to_cxcywh(xyxy: Array) -> Array:
    """Convert (left, top, right, bottom), shape (..., 4), to 2D boxes."""
    low, high = xyxy[..., :2], xyxy[..., 2:]
    return np.concatenate([(low + high) / 2, high - low], axis=-1)
