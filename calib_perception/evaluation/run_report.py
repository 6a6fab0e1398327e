"""The HTML report of `demo`: a frame per sensor, the corner cases and, with labels, metrics."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Recording
from calib_perception.evaluation.figures import measure
from calib_perception.evaluation.frame_drawing import (
    CaptionedFrame,
    Viewport,
    draw_frame,
    read_background,
)
from calib_perception.evaluation.frames import pair_with_labels
from calib_perception.evaluation.rendering import Color, render_page
from calib_perception.evaluation.report import NamedRun, build_summary_table
from calib_perception.ground_truth import DRAFT
from calib_perception.messages import topics
from calib_perception.messages.objects import decode_corner_case, decode_objects
from calib_perception.metrics.labelled import LabelledFrames
from calib_perception.offline.labels import read_labels, skip_repeated_stamps
from calib_perception.recorder.store import list_finished_clips
from calib_perception.settings.sensors import LIDAR, Sensor

_BEV_VIEWPORT = Viewport.from_half_width(48.0)


def render_run_report(
    source: Recording, run_directory: Path, sensors: Sequence[Sensor], metadata: Mapping[str, str]
) -> str:
    """Render the page for the run that processed `source` into `run_directory`."""
    bag, drawings, summaries = Bag(run_directory / "bag"), [], {}
    cases = [decode_corner_case(m.data) for m in bag.read_messages({topics.CORNER_CASES})]
    for sensor in sensors:
        is_3d, name = sensor.type == LIDAR, sensor.name
        frames = [decode_objects(m.data) for m in bag.read_messages({f"/{name}/objects"})]
        flagged = [case.objects[name] for case in cases if name in case.objects]
        last, labels = (flagged or frames)[-1], read_labels(bag, is_3d, sensor=name)
        confident = last.filter_by_score(sensor.detector.get_thresholds(last.classes.tolist()))
        background = read_background(source, last.header, is_3d)
        viewport = _BEV_VIEWPORT if is_3d else None
        svg = draw_frame(confident, labels.get(last.header.stamp_ns), background, viewport)
        caption = f"The last {'flagged frame' if flagged else 'frame'} of the {name}."
        drawings.append(CaptionedFrame(svg, caption))
        unique = skip_repeated_stamps(bag, frames, lambda d: d.header.stamp_ns, bool(labels))
        if labelled := [f for f in pair_with_labels(unique, labels) if f[1].selection != DRAFT]:
            metrics = measure(LabelledFrames.of(labelled))
            summaries[name] = build_summary_table([NamedRun(name, Color.BLUE, metrics)])
    return render_page(
        "evaluation/run_report.html.jinja",
        source_name=Path(source.name).name,
        frames=drawings,
        metadata=metadata,
        reasons=[
            (f"{case.header.stamp_ns / 1e9:.1f} s", reason.criterion, reason.description)
            for case in cases
            for reason in case.reasons
        ],
        clips=[[f"clips/{path.name}"] for path in list_finished_clips(run_directory / "clips")],
        summaries=summaries,
    )
