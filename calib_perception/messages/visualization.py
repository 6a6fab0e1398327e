"""Detections with their 90% regions, as markers for RViz and Foxglove or drawn on an image."""

from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from calib_perception.detections import Detections, Detections2D
from calib_perception.geometry.boxes import compute_bev_corners, compute_box_corners, to_boxes_3d
from calib_perception.geometry.covariance import (
    compute_bands_90,
    compute_ellipses_90,
    transform_covariances,
)
from calib_perception.messages import cdr
from calib_perception.messages.common import create_header, create_pose
from calib_perception.utils.arrays import Array

_COLOURS = {"car": (0.3, 0.75, 1.0), "pedestrian": (1.0, 0.45, 0.6), "cyclist": (0.5, 0.95, 0.5)}
_DEFAULT_COLOUR, _ELLIPSE_COLOUR = (0.9, 0.9, 0.9), (1.0, 0.8, 0.2)
_BAND_ALPHA, _MASK_OPACITY = 90, 0.4
_EDGES = [0, 1, 1, 2, 2, 3, 3, 0, 4, 5, 5, 6, 6, 7, 7, 4, 0, 4, 1, 5, 2, 6, 3, 7, 0, 7, 3, 4]
"""Pairs of corner indices: the twelve edges, then a cross on the front face."""


def encode_markers(detections: Detections) -> bytes:
    """Encode a MarkerArray that replaces the previous one: boxes, ellipses and scores."""
    default = _create_default_marker(create_header(detections.header))
    rgba = cdr.get_message_class("std_msgs/ColorRGBA")
    text_scale = cdr.get_message_class("geometry_msgs/Vector3")(0.0, 0.0, 0.7)
    lines = replace(default, ns="boxes", type=default.LINE_LIST)
    ellipse = replace(default, ns="ellipses", type=default.LINE_STRIP)
    ellipse.color = rgba(*_ELLIPSE_COLOUR, 1.0)
    label = replace(default, ns="scores", type=default.TEXT_VIEW_FACING, scale=text_scale)
    boxes, alignment = detections.boxes, detections.ground_alignment
    edges = compute_box_corners(boxes, alignment)[:, _EDGES]
    ellipses = _compute_ground_ellipses(detections)
    label_positions = (boxes[:, :3] + boxes[:, 5:6] * alignment[2]).tolist()
    markers = [replace(default, action=default.DELETEALL)]
    for index, name in enumerate(detections.classes.tolist()):
        colour = rgba(*_COLOURS.get(name, _DEFAULT_COLOUR), 1.0)
        text, label_pose = (
            f"{name} {detections.scores[index]:.2f}",
            create_pose(label_positions[index]),
        )
        markers += [
            replace(lines, id=index, color=colour, points=_create_points(edges[index])),
            replace(ellipse, id=index, points=_create_points(ellipses[index])),
            replace(label, id=index, color=colour, text=text, pose=label_pose),
        ]
    return cdr.encode_fields(cdr.MARKERS, markers)


def _compute_ground_ellipses(detections: Detections) -> Array:
    """Return the 90% ellipses, shape (N, vertices, 3), parallel to the ground."""
    assert detections.covariances is not None, "a lidar detector outputs covariances"
    ground_axes = detections.ground_alignment[:2]
    covariances = transform_covariances(detections.covariances[:, :3, :3], ground_axes)
    offsets = compute_ellipses_90(np.zeros((len(detections), 2)), covariances)
    return detections.boxes[:, None, :3] + offsets @ ground_axes


def _create_points(positions: Array) -> list[Any]:
    point_class = cdr.get_message_class("geometry_msgs/Point")
    return [point_class(*position) for position in positions.tolist()]


def _create_default_marker(header: Any) -> Any:
    """Its lifetime is 1 s, so that the markers of a stopped detector disappear."""
    get_class, no_data = cdr.get_message_class, np.empty(0, np.uint8)
    return get_class("visualization_msgs/Marker")(
        header=header,
        ns="",
        id=0,
        type=0,
        action=0,
        pose=create_pose((0.0, 0.0, 0.0)),
        scale=get_class("geometry_msgs/Vector3")(0.05, 0.0, 0.0),
        color=get_class("std_msgs/ColorRGBA")(*_DEFAULT_COLOUR, 1.0),
        lifetime=get_class("builtin_interfaces/Duration")(1, 0),
        frame_locked=False,
        points=[],
        colors=[],
        texture_resource="",
        texture=get_class(cdr.COMPRESSED_IMAGE)(header, "", no_data),
        uv_coordinates=[],
        text="",
        mesh_resource="",
        mesh_file=get_class("visualization_msgs/MeshFile")("", no_data),
        mesh_use_embedded_materials=False,
    )


def annotate_image(image: Image.Image, detections: Detections2D) -> Image.Image:
    """Return a copy of `image` with masks, boxes, scores and each box side's 90% band."""
    canvas, boxes, covariances = image.copy(), detections.boxes, detections.covariances
    draw, outlines = ImageDraw.Draw(canvas, "RGBA"), compute_bev_corners(to_boxes_3d(boxes))
    bands = None if covariances is None else compute_bands_90(boxes, covariances)
    for index, name in enumerate(detections.classes.tolist()):
        colour = tuple(round(255 * channel) for channel in _COLOURS.get(name, _DEFAULT_COLOUR))
        if detections.masks is not None:
            mask = detections.masks[index]
            opacity = Image.fromarray((mask.probability * _MASK_OPACITY).astype(np.uint8))
            canvas.paste(colour, (mask.left, mask.top), opacity)
        if bands:
            # One polygon: the outer outline, then the inner one in reverse.
            ring = np.vstack([bands[1][index, [0, 1, 2, 3, 0]], bands[0][index, [0, 3, 2, 1, 0]]])
            draw.polygon(ring.ravel().tolist(), fill=(*colour, _BAND_ALPHA))
        draw.polygon(outlines[index].ravel().tolist(), outline=colour)
        left, top = outlines[index].min(axis=0)
        position = max(left, 0), max(top - 12, 0)
        text = f"{ascii(name)[1:-1]} {detections.scores[index]:.2f}"
        draw.rectangle(draw.textbbox(position, text), fill=(0, 0, 0, 150))
        draw.text(position, text, fill=colour)
    return canvas
