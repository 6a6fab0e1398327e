"""Prints a bag's sensors as JSON, for replay.launch.py, whose interpreter cannot read a bag."""

import json
from argparse import ArgumentParser
from pathlib import Path

from calib_perception.messages.common import decode_header
from calib_perception.offline.inputs import Selection, find_sensors, open_input
from calib_perception.settings.groups import Settings
from calib_perception.settings.parameter_files import apply_parameter_file
from calib_perception.settings.sensors import LIDAR


def main() -> None:
    """Print `topics`, the input topic of each sensor by name, and the first lidar's `frame_id`."""
    parser = ArgumentParser("bag_inspector", description=__doc__)
    parser.add_argument("bag", type=Path)
    parser.add_argument("--params-file", type=Path, required=True)
    parser.add_argument("--points", default="")
    parser.add_argument("--image", default="")
    parser.add_argument("--no-camera", dest="camera", action="store_false", default=None)
    arguments = parser.parse_args()
    selection = Selection(
        arguments.points, image_topic=arguments.image, use_camera=arguments.camera
    )
    settings = apply_parameter_file(Settings(), arguments.params_file, allow_unrelated=True)
    recording = open_input(arguments.bag)
    sources = find_sensors(recording, settings, selection)
    lidar_topics = [topic.name for sensor, topic in sources.items() if sensor.type == LIDAR]
    frame_id = None
    if lidar_topics:
        header = decode_header(next(recording.read_messages({lidar_topics[0]})).data)
        frame_id = header.frame_id.lstrip("/") if header else None
    topics = {sensor.name: topic.name for sensor, topic in sources.items()}
    print(json.dumps({"topics": topics, "frame_id": frame_id}))
