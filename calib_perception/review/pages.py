"""Render the review page, and for each clip a script that holds its drawn frames.

The frames are scripts because a page opened from a file may load scripts, but cannot fetch.
"""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from calib_perception.bags.recording import Message
from calib_perception.detections import BOX_2D_FIELDS, BOX_3D_FIELDS, Detections
from calib_perception.errors import InputError
from calib_perception.evaluation.frame_drawing import FrameBackground, Viewport, draw_frame
from calib_perception.evaluation.rendering import render_page
from calib_perception.messages.sensor_data import decode_cloud, decode_image
from calib_perception.review.collection import MARKS_FORMAT, MARKS_VERSION, ReviewClip, load_marks
from calib_perception.review.timeline import ClipFrame, ClipTimeline

MIN_REVIEW_SCORE = 0.3
"""The score threshold for drawing and export. An object that a reason refers to is always drawn."""
INDEX_FILE = "index.html"


def write_pages(clips: list[ReviewClip], output_directory: Path) -> None:
    """Create `output_directory`, with the page and a script for each clip."""
    output_directory.mkdir()
    (output_directory / INDEX_FILE).write_text(render_index_page(clips, False), encoding="utf-8")
    for index, clip in enumerate(tqdm(clips, "drawing", unit="clip", delay=2)):
        script = render_clip_script(clip, index)
        (output_directory / f"{index}.js").write_text(script, encoding="utf-8")


def render_index_page(clips: list[ReviewClip], is_served: bool) -> str:
    """Render the page. It sends marks to the server if `is_served`, else offers a download."""
    entries = []
    for clip in clips:
        marks, error = load_marks(clip)
        fields = {"id": clip.id, "name": clip.name, "stored": asdict(marks), "marksError": error}
        entries.append(asdict(clip.metadata) | fields)
    data = {"format": MARKS_FORMAT, "version": MARKS_VERSION, "isServed": is_served}
    return render_page("review/page.html.jinja", data=data | {"clips": entries})


def render_clip_script(clip: ReviewClip, clip_index: int) -> str:
    """Return the script that passes the clip's drawn frames, or a read error, to the page."""
    try:
        drawing = _draw_clip(ClipTimeline(clip.path))
    except InputError as error:
        drawing = {"frames": [], "flaggedFrames": [], "error": str(error)}
    return f"onClipLoaded({clip_index}, {json.dumps(drawing)});\n"


def _draw_clip(timeline: ClipTimeline) -> dict[str, Any]:
    viewports: dict[ClipFrame, Viewport | None] = {}
    for sensor_frames in zip(*timeline.frame_groups, strict=True):
        viewports |= dict.fromkeys(sensor_frames, _choose_viewport(sensor_frames))

    def draw_svg(frame: ClipFrame, background: FrameBackground) -> str:
        detections, highlighted_indices = _select_detections(frame)
        return draw_frame(detections, None, background, viewports[frame], highlighted_indices)

    svgs = {f: draw_svg(f, _decode_background(f, m)) for f, m in timeline.read_messages(viewports)}
    svgs |= {frame: draw_svg(frame, FrameBackground()) for frame in viewports if frame not in svgs}
    svg_indices = {frame: index for index, frame in enumerate(svgs)}
    frames = [
        {
            "seconds": (group[0].time_ns - timeline.frame_groups[0][0].time_ns) / 1e9,
            "svgIndices": [svg_indices[frame] for frame in group],
            "reasons": list({(r.criterion, r.description): 0 for f in group for r in f.reasons}),
        }
        for group in timeline.frame_groups
    ]
    flagged_indices = timeline.list_flagged_indices()
    return {"svgs": list(svgs.values()), "frames": frames, "flaggedFrames": flagged_indices}


def _choose_viewport(frames: tuple[ClipFrame, ...]) -> Viewport | None:
    """Return one fixed viewport for all of a sensor's frames. In BEV it fits the flagged ones."""
    if all(frame.is_3d for frame in frames):
        flagged = [frame for frame in frames if frame.reasons] or frames[:1]
        return Viewport.from_boxes(np.vstack([_select_detections(f)[0].boxes for f in flagged]))
    sizes = (frame.detections.image_size for frame in frames if frame.detections is not None)
    return next((Viewport(np.zeros(2), size) for size in sizes if size is not None), None)


def _select_detections(frame: ClipFrame) -> tuple[Detections, list[int]]:
    """Return the detections to draw, and the indices among them that a reason refers to."""
    if (detections := frame.detections) is None or not len(detections):
        box_fields = BOX_3D_FIELDS if frame.is_3d else BOX_2D_FIELDS
        return Detections.plain([], [], np.empty((0, len(box_fields)))), []
    flagged_indices = [index for reason in frame.reasons for index in reason.object_indices]
    is_flagged = np.isin(np.arange(len(detections)), flagged_indices)
    is_drawn = is_flagged | (detections.scores >= MIN_REVIEW_SCORE)
    return detections.select(is_drawn), np.flatnonzero(is_flagged[is_drawn]).tolist()


def _decode_background(frame: ClipFrame, message: Message) -> FrameBackground:
    with suppress(InputError):  # an invalid frame may be the reason for the clip
        if frame.is_3d:
            return FrameBackground(points=decode_cloud(message.data).points)
        return FrameBackground(image=decode_image(message.data, message.topic.type).image)
    return FrameBackground()
