"""Real-time playback of a recording through the live nodes, with the output layout of `replay`."""

import logging
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

from calib_perception.bags.recording import Message, Recording
from calib_perception.bags.writer import create_bag
from calib_perception.demo.run import DemoSummary, SensorSummary
from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import decode_header
from calib_perception.offline.inputs import Selection, SensorTopics, list_label_topics
from calib_perception.playback.player import list_output_topics, open_player
from calib_perception.playback.private_graph import isolate_ros_graph, spawn_nodes
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import (
    INPUT_TOPICS,
    expand_recorder_topics,
    get_camera_info_topic,
    plan_nodes,
)

log = logging.getLogger(__name__)


def run_live(
    recording: Recording,
    output: Path,
    sources: SensorTopics,
    settings: Settings,
    selection: Selection,
) -> DemoSummary:
    """Play the selected frames in a private ROS graph, and write `bag` and `clips` in `output`."""
    overrides = {f"{sensor_type}_detector.autostart": True for sensor_type in INPUT_TOPICS}
    clip_directory = str(output.resolve() / "clips")
    settings = replace_settings(settings, overrides | {"recorder.directory": clip_directory})
    sensors = [replace(s, detector=replace(s.detector, autostart=True)) for s in sources]
    sensors_by_input = {topic.name: sensor.name for sensor, topic in sources.items()}
    sensors_by_output = {f"/{sensor.name}/detections": sensor.name for sensor in sensors}
    output_topics = list_output_topics(sensors)
    info_topics = (
        topics.to_absolute_name(get_camera_info_topic(sensor.topic)) for sensor in sensors
    )
    rig_topics = {topics.STATIC_TRANSFORMS, *info_topics}
    clip_topics = map(
        topics.to_absolute_name, expand_recorder_topics(settings.recorder, sensors).topics
    )
    played_topics = {*clip_topics, *rig_topics, *sensors_by_input} - output_topics.keys()
    copied_topics = list_label_topics(recording) | rig_topics
    played_by_sensor, received_by_topic = Counter[str](), Counter[str]()
    latencies_s: dict[str, list[float]] = {sensor.name: [] for sensor in sensors}
    publish_times_s: dict[tuple[str, Header | None], float] = {}

    def on_output(topic_name: str, data: bytes) -> None:
        arrival_s, sensor = time.monotonic(), sensors_by_output.get(topic_name)
        received_by_topic[topic_name] += 1
        write_message(Message(output_topics[topic_name], player.time_ns, data))
        if sensor and (key := (sensor, decode_header(data))) in publish_times_s:
            latencies_s[sensor].append(arrival_s - publish_times_s.pop(key))

    isolate_ros_graph()
    cdr.precompile_types(topics.TYPES.values())
    with (
        create_bag(output / "bag", output_topics.values()) as write_message,
        spawn_nodes(settings, plan_nodes(settings, sensors)) as processes,
        open_player(processes, on_output, output_topics.values()) as player,
    ):
        for topic in {topic.name: topic for topic in recording.message_counts}.values():
            if topic.name in played_topics:
                player.advertise(topic)
        player.wait_until_ready()
        log.info("playing %s", Path(recording.name).name)
        read_topics = played_topics | copied_topics
        for message in selection.read_messages(recording, sources.values(), read_topics, 15):
            player.wait_until_due(message.time_ns)
            if sensor := sensors_by_input.get(message.topic.name):
                publish_times_s[sensor, decode_header(message.data)] = time.monotonic()
                played_by_sensor[sensor] += 1
            if message.topic.name in played_topics:
                player.publish(message.topic.name, message.data)
            if message.topic.name in copied_topics:
                write_message(message)
        summaries = {}
        for name in latencies_s:
            counts = player.wait_for_frames(name, played_by_sensor[name])
            diagnostics = player.statuses[f"{name}_detector"].values
            summaries[name] = SensorSummary(diagnostics, counts, latencies_s[name])
        player.spin(0.3 if len(sensors) == 1 else 1)  # for the monitor to assess the last frame
        if not all(received_by_topic[f"/{name}/objects"] for name in summaries):
            raise InputError(f"no frame of {recording.name} could be used; see the warnings above")
        if not (corner_case_count := received_by_topic[topics.CORNER_CASES]):
            log.info("nothing was flagged, so the manual trigger is being called")
            player.call_trigger()
            player.spin(0.5)
    return DemoSummary("live nodes", summaries, corner_case_count)
