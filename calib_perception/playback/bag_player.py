"""Plays a bag to running nodes, with /clock, and reports how many frames they processed."""

import math
import signal
from argparse import ArgumentParser, Namespace
from collections import Counter
from contextlib import suppress
from pathlib import Path

from calib_perception.errors import InputError
from calib_perception.messages import cdr
from calib_perception.offline.inputs import open_input
from calib_perception.playback.player import DRAIN_TIMEOUT_S, open_player


def _play_bag(arguments: Namespace) -> None:
    if not (math.isfinite(arguments.rate) and arguments.rate > 0):
        raise InputError(f"rate must be above 0, not {arguments.rate:g}")
    recording, sensor_topics = open_input(arguments.bag), dict(arguments.sensor)
    # Only sensor data, extrinsics and intrinsics: a bag may also hold a vehicle's commands.
    played_topics = {
        topic.name: topic
        for topic in recording.message_counts
        if topic.name in sensor_topics.values() or topic.type in (cdr.TRANSFORMS, cdr.CAMERA_INFO)
    }
    played_counts, timeout_s = Counter[str](), 0 if arguments.loop else DRAIN_TIMEOUT_S
    with open_player({}) as player:
        for topic in played_topics.values():
            player.advertise(topic)
        player.wait_until_ready(arguments.wait_for)
        player.rate, player.publishes_clock = arguments.rate, True
        print(f"playing {recording.name}", flush=True)
        while arguments.loop or not played_counts:
            for message in recording.read_messages(played_topics):
                player.wait_until_due(message.time_ns)
                player.publish(message.topic.name, message.data)
                played_counts[message.topic.name] += 1
            for sensor, topic_name in sensor_topics.items():
                counts = player.wait_for_frames(sensor, played_counts[topic_name], timeout_s)
                print(f"{sensor}: {counts}", flush=True)


def main() -> None:
    """Play the bag that the command line names, until its end or a signal."""
    parser = ArgumentParser("bag_player", description=__doc__)
    parser.add_argument("bag", type=Path)
    parser.add_argument("--rate", type=float, default=1.0)
    parser.add_argument("--loop", action="store_true")
    parser.add_argument("--wait-for", nargs="+", required=True, metavar="NODE")
    parser.add_argument("--sensor", nargs=2, action="append", required=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _play_bag(parser.parse_known_args()[0])  # launch adds --ros-args
