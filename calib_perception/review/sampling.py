"""Export a random sample of frames, whose labels give an unbiased calibration map."""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from calib_perception.bags.recording import Recording, Topic
from calib_perception.detections import Detections
from calib_perception.errors import InputError
from calib_perception.evaluation.frames import FrameReader
from calib_perception.geometry.transforms import StaticTransforms
from calib_perception.ground_truth import RANDOM
from calib_perception.messages import cdr, topics
from calib_perception.messages.sensor_data import decode_cloud, decode_image
from calib_perception.offline.chain import StageCache
from calib_perception.offline.inputs import Selection
from calib_perception.offline.runner import FrameHandler, OfflineRunner, process_topic
from calib_perception.review.export import DraftFrame, DraftWriter
from calib_perception.sensors.point_cloud import Cloud
from calib_perception.stages.stage import Stage


def export_sample(
    recordings: Sequence[Recording], reader: FrameReader, count: int, directory: Path, seed: int = 0
) -> int:
    """Export `count` frames, stratified since drives differ most; return the number written."""
    sensors, rng = list(map(reader.select_sensor, recordings)), np.random.default_rng(seed)
    sizes = [r.message_counts[topic] for r, (_, topic) in zip(recordings, sensors, strict=True)]
    if not 0 < count <= sum(sizes):
        raise InputError(f"--sample={count} must be from 1 to the inputs' {sum(sizes)} frames")
    external_topic = reader.selection.detections_topic
    writer = DraftWriter(
        directory, RANDOM, external_topic and topics.to_absolute_name(external_topic)
    )
    stages, error, quotas = StageCache(), None, allocate_samples(sizes, count, rng)
    for recording, (sensor, topic), quota in zip(recordings, sensors, quotas, strict=True):
        recorded = _read_detections(recording, reader) if external_topic else {}
        stage = None if external_topic else stages.open_stage(sensor.detector)
        indices = set(rng.choice(recording.message_counts[topic], quota, replace=False).tolist())
        process_frame = _process_selected(partial(_create_draft, topic, stage, recorded), indices)
        handler = FrameHandler(topic, process_frame, is_required=False)
        runner = OfflineRunner(recording, Selection(), [handler])
        for index, draft in runner.yield_results():
            writer.add_frame(draft, str(Path(recording.name)), index)
        error = runner.statistics[handler.sensor].error or error
    if not len(writer):
        raise InputError(f"none of the {count} frames could be used: {error}")
    writer.close()
    return len(writer)


def allocate_samples(sizes: Sequence[int], count: int, rng: np.random.Generator) -> list[int]:
    """Divide `count` among drives round-robin, in random order, up to each drive's size."""
    rounds = np.concatenate([np.arange(min(size, count)) + rng.random() for size in sizes])
    drives = np.repeat(np.arange(len(sizes)), np.minimum(sizes, count))
    return np.bincount(drives[np.argsort(rounds)[:count]], minlength=len(sizes)).tolist()


def _process_selected(
    create_draft: Callable[[bytes, StaticTransforms], DraftFrame], indices: Collection[int]
) -> Callable[[bytes, StaticTransforms], tuple[int, DraftFrame] | None]:
    """Return a handler that gives the index and draft of each frame in `indices`."""
    counter = itertools.count()
    return lambda *frame: (i, create_draft(*frame)) if (i := next(counter)) in indices else None


def _read_detections(recording: Recording, reader: FrameReader) -> dict[int, Detections]:
    topic = reader.selection.find_detections_topic(recording)
    frames = process_topic(recording, Selection(), topic, partial(reader.decode_detections, topic))
    return {detections.header.stamp_ns: detections for detections in frames}


def _create_draft(
    topic: Topic,
    stage: Stage | None,
    recorded: dict[int, Detections],
    data: bytes,
    transforms: StaticTransforms,
) -> DraftFrame:
    is_3d = topic.type == cdr.POINT_CLOUD
    frame = decode_cloud(data) if is_3d else decode_image(data, topic.type)
    result = stage and stage.process(data, topic.type, transforms)
    detections = result.detections if result else recorded.get(frame.header.stamp_ns)
    if detections is None:
        raise InputError(f"the detector has no message with the stamp {frame.header.stamp_ns} ns")
    if len(detections) and detections.is_3d != is_3d:
        raise InputError(f"the boxes are not for {topic.name}: pass --camera or --no-camera")
    if not isinstance(frame, Cloud):
        return DraftFrame(detections, image=frame.image)
    source, target = frame.header.frame_id, detections.header.frame_id
    if not (transform := transforms.lookup_transform(source, target)):
        raise InputError(
            f"/tf_static does not link the cloud's {source!r} to the boxes' {target!r}"
        )
    return DraftFrame(detections, replace(frame, points=transform.apply(frame.points)))
