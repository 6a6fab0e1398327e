"""Draw a frame as SVG: a lidar scan in BEV, or a camera image, with its boxes.

The SVG is hand-written because `review` draws every frame of every clip: a scan with 10 boxes
takes 5 ms this way, and 46 ms with Matplotlib.
"""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from io import BytesIO
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from calib_perception.bags.recording import Recording, find_topics_by_type
from calib_perception.detections import DetectionColumns, Header
from calib_perception.errors import InputError
from calib_perception.evaluation.frames import FrameSource
from calib_perception.geometry.boxes import compute_bev_corners, to_boxes_3d
from calib_perception.geometry.covariance import compute_bands_90, compute_ellipses_90
from calib_perception.ground_truth import GroundTruth
from calib_perception.messages import cdr
from calib_perception.messages.common import convert_header
from calib_perception.messages.sensor_data import decode_cloud, decode_image
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.utils.arrays import Array

MIN_DRAWN_SCORE = 0.3
"""The score threshold of a report's example frames."""
_MAX_MESSAGES = 500
"""Searched from a recording's start for an example's background. A later frame has none."""
_EXAMPLE_COUNT, _ASPECT_RATIO = 4, 48 / 22
_MIN_WIDTH_M, _MIN_WIDTH_PX = 24.0, 600.0
_MAX_IMAGE_WIDTH_PX, _BEV_WIDTH_PX = 1280, 1100
_STYLE = (
    ".frame{background:#14161c}"
    ".frame path{fill:none;stroke-width:1.2;stroke-linejoin:round;vector-effect:non-scaling-stroke}"
    ".frame .highlight{stroke:#ff5c5c;stroke-width:2.5}"
    ".frame .label{stroke:#fff;stroke-width:.9;stroke-dasharray:3 3}"
    ".frame .band{fill:#4dbfff55;fill-rule:evenodd}"
    ".frame .detection{stroke:#4dbfff}.frame .ellipse{stroke:#fc3;fill:#fc36}"
    ".frame text{fill:#dfe6f3;font-family:sans-serif;text-anchor:middle;"
    "stroke:#14161c;stroke-width:2;paint-order:stroke}"
)


@dataclass(frozen=True, eq=False)
class FrameBackground:
    """The sensor data under the boxes: points of shape (N, 3 or more), an image, or neither."""

    points: Array | None = None
    image: Image.Image | None = None


@dataclass(frozen=True)
class CaptionedFrame:
    """A drawing from `draw_frame`, and its plain-text caption."""

    svg: str
    caption: str


@dataclass(frozen=True, eq=False)
class Viewport:
    """The drawn region, in metres or pixels with y down. Both fields have shape (2,)."""

    top_left: Array
    size: Array

    @classmethod
    def from_half_width(cls, half_width_m: float) -> "Viewport":
        """Centre a BEV viewport on the origin."""
        size = np.array([2, 2 / _ASPECT_RATIO]) * half_width_m
        return cls(-size / 2, size)

    @classmethod
    def from_boxes(cls, boxes: Array) -> "Viewport":
        """Fit a BEV viewport to `boxes`, shape (N, 7), and to 30 m by 25 m around the origin."""
        origin_box = np.array([[0, 0, 0, 30, 25, 0, 0]])
        outlines = compute_bev_corners(np.vstack([origin_box, boxes])) * [1, -1]
        return _fit_viewport(outlines, _MIN_WIDTH_M)


def draw_frame(
    detections: DetectionColumns,
    ground_truth: GroundTruth | None,
    background: FrameBackground,
    viewport: Viewport | None = None,
    highlighted_indices: Sequence[int] = (),
) -> str:
    """Return an SVG element. In BEV, x is right and y is up. By default it fits the boxes."""
    is_3d = detections.is_3d
    y_flip, point_format = ([1, -1], "{:.2f},{:.2f}") if is_3d else ([1, 1], "{:.1f},{:.1f}")
    outlines = compute_bev_corners(to_boxes_3d(detections.boxes)) * y_flip
    labels = outlines[:0]
    if ground_truth:
        label_boxes = to_boxes_3d(ground_truth.boxes[~ground_truth.ignored])
        labels = compute_bev_corners(label_boxes) * y_flip
    if background.image:
        viewport = Viewport(np.zeros(2), np.array(background.image.size))
    min_width = _MIN_WIDTH_M if is_3d else _MIN_WIDTH_PX
    viewport = viewport or _fit_viewport(np.concatenate([outlines, labels]), min_width)
    (left, top), (width, height) = viewport.top_left, viewport.size
    elements = [
        '<svg xmlns="http://www.w3.org/2000/svg" class="frame" role="img" '
        f'viewBox="{left:.2f} {top:.2f} {width:.2f} {height:.2f}">',
        f"<title>A frame with its detections</title><style>{_STYLE}</style>",
    ]

    def add_path(css_class: str, polygons: Array) -> None:
        rings = (" ".join(point_format.format(x, y) for x, y in ring) for ring in polygons.tolist())
        elements.append(f'<path class="{css_class}" d="{"".join(f"M{ring}z" for ring in rings)}"/>')

    extent = f'x="{left:.2f}" y="{top:.2f}" width="{width:.2f}" height="{height:.2f}"'
    if image := background.image:
        url = _encode_data_url(image.reduce(-(-image.width // _MAX_IMAGE_WIDTH_PX)), "jpeg")
        elements.append(f'<image {extent} opacity=".85" href="{url}"/>')
    if background.points is not None:
        url = _encode_data_url(_rasterize_bev(background.points, viewport), "png")
        elements.append(f'<image {extent} href="{url}"/>')
    if detections.covariances is not None and len(detections):
        bands = compute_bands_90(detections.boxes, detections.covariances)
        for band in np.stack(bands, axis=1) * y_flip:
            add_path("band", band)
        add_path("ellipse", compute_ellipses_90(detections.boxes, detections.covariances) * y_flip)
    add_path("label", labels)
    add_path("detection", outlines)
    add_path("highlight", outlines[list(highlighted_indices)])
    font_size = width / 100
    for name, score, outline in zip(detections.classes, detections.scores, outlines, strict=True):
        x, y = outline[:, 0].mean(), outline[:, 1].min() - font_size / 2
        transform = f'transform="translate({x:.2f} {y:.2f}) scale({font_size / 10:.4f})"'
        elements.append(f'<text font-size="10" {transform}>{escape(name)} {score:.2f}</text>')
    return "".join([*elements, "</svg>"])


def draw_examples(data: LabelledFrames, sources: Sequence[FrameSource]) -> Iterator[CaptionedFrame]:
    """Draw a few frames, evenly spaced among those that have a confident detection."""
    frames = [(source.recording, labels) for source in sources for _, labels in source.frames]
    is_drawn = data.is_covered & (data.detections.scores >= MIN_DRAWN_SCORE)
    if not len(candidates := np.unique(data.frame_indices[is_drawn])):
        return
    midpoints = len(candidates) * np.arange(1, 2 * _EXAMPLE_COUNT, 2) // (2 * _EXAMPLE_COUNT)
    for index in np.unique(candidates[midpoints]):
        recording, labels = frames[index]
        detections = data.detections.select(is_drawn & (data.frame_indices == index))
        background = read_background(recording, labels.header, detections.is_3d, _MAX_MESSAGES)
        caption = f"{Path(labels.drive).name}, stamped {labels.header.stamp_ns / 1e9:.1f} s"
        yield CaptionedFrame(draw_frame(detections, labels, background), caption)


def read_background(
    recording: Recording, header: Header, is_3d: bool, max_messages: int | None = None
) -> FrameBackground:
    """Read the cloud or image that has `header`. The result is empty if there is none."""
    types = [cdr.POINT_CLOUD] if is_3d else [cdr.IMAGE, cdr.COMPRESSED_IMAGE]
    topics = (topic for type_name in types for topic in find_topics_by_type(recording, type_name))
    names = {topic.name for topic in topics if not topic.name.endswith("/annotated")}
    for message in islice(recording.read_messages(names), max_messages) if names else ():
        with suppress(InputError):  # an invalid frame, which the run skipped too
            if (
                convert_header(cdr.decode_message(message.data, message.topic.type).header)
                != header
            ):
                continue
            if is_3d:
                return FrameBackground(points=decode_cloud(message.data).points)
            return FrameBackground(image=decode_image(message.data, message.topic.type).image)
    return FrameBackground()


def _rasterize_bev(points: Array, viewport: Viewport) -> Image.Image:
    positions = (points[:, :2] * [1, -1] - viewport.top_left) / viewport.size
    is_visible = ((positions >= 0) & (positions < 1)).all(axis=1)
    size_px = _BEV_WIDTH_PX, round(_BEV_WIDTH_PX * (viewport.size[1] / viewport.size[0]))
    columns, rows = (positions[is_visible] * size_px).astype(int).T
    occupancy = np.zeros(size_px[::-1], np.uint8)
    occupancy[rows, columns] = 1
    (image := Image.fromarray(occupancy)).putpalette([0x14, 0x16, 0x1C, 0x80, 0x8C, 0xA8])
    return image


def _encode_data_url(image: Image.Image, codec: str) -> str:
    image.save(buffer := BytesIO(), codec)
    return f"data:image/{codec};base64,{b64encode(buffer.getvalue()).decode()}"


def _fit_viewport(outlines: Array, min_width: float) -> Viewport:
    corners = outlines.reshape(-1, 2) if len(outlines) else np.zeros((1, 2))
    low, high = corners.min(axis=0), corners.max(axis=0)
    width = 1.15 * max(*(high - low) * [1, _ASPECT_RATIO], min_width)
    size = np.array([width, max(width / 4, 1.15 * (high - low)[1] + width / 20)])
    return Viewport((low + high - size) / 2, size)
