"""The recorder node under a vehicle's full data rate, and under SIGKILL at random times."""

import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from tqdm import trange

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import Topic
from calib_perception.benchmarks.timing import Row, read_memory_mb
from calib_perception.detections import Header
from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.messages.objects import encode_corner_case
from calib_perception.messages.sensor_data import encode_cloud, encode_image
from calib_perception.monitor.criteria import CornerCase, Reason
from calib_perception.nodes.diagnostics import CounterKey
from calib_perception.playback.player import Player, open_player
from calib_perception.playback.private_graph import isolate_ros_graph, spawn_nodes
from calib_perception.recorder import metadata
from calib_perception.recorder.metadata import ClipMetadata
from calib_perception.recorder.store import BYTES_PER_MB, list_finished_clips
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import PlannedNode

_CAMERA_RATE_HZ = 30
_SEQUENCE_BYTES = slice(4, 8)
"""The stamp's seconds field, which holds a sequence number for each topic."""
_TRIGGER = encode_corner_case(CornerCase(Header(0, ""), (Reason("manual", "", 1, 1),), {}))


class SensorLoad:
    """A 10 Hz lidar and two raw cameras at 30 Hz. At a `scale` of 1 they are 1080p: 450 MB/s."""

    def __init__(self, scale: float) -> None:
        rng, header = np.random.default_rng(0), Header(0, "sensor")
        pixels = rng.integers(0, 256, (int(1080 * scale), 1920, 3), np.uint8)
        image = encode_image(header, Image.fromarray(pixels))
        cloud = encode_cloud(header, rng.random((int(480_000 * scale), 4), np.float32))
        self.topics = [Topic("/points", cdr.POINT_CLOUD)]
        self.topics += [Topic("/left", cdr.IMAGE), Topic("/right", cdr.IMAGE)]
        self._payloads = {"/points": cloud, "/left": image, "/right": image}
        self._sent_counts, self.sent_bytes = Counter[str](), 0

    def publish_for(self, player: Player, duration_s: float, triggers_s: Sequence[float]) -> float:
        """Publish, with a corner case at each of `triggers_s`, and return the elapsed seconds."""
        start_s = time.monotonic()
        for tick in range(round(duration_s * _CAMERA_RATE_HZ)):
            player.spin(start_s + tick / _CAMERA_RATE_HZ - time.monotonic())
            for name, data in self._payloads.items():
                if name != "/points" or tick % 3 == 0:
                    sequence = self._sent_counts[name].to_bytes(4, "little")
                    body = memoryview(data)[_SEQUENCE_BYTES.stop :]
                    player.publish(name, b"".join([data[: _SEQUENCE_BYTES.start], sequence, body]))
                    self._sent_counts[name] += 1
                    self.sent_bytes += len(data)
            if tick in (round(trigger_s * _CAMERA_RATE_HZ) for trigger_s in triggers_s):
                player.publish(topics.CORNER_CASES, _TRIGGER)
        return max(time.monotonic() - start_s, duration_s)

    def verify_clips(self, clips: Sequence[Path]) -> dict[str, int]:
        """Count the intact sensor messages, and those that are corrupt or missing between them."""
        is_intact: dict[tuple[Path, str], dict[int, bool]] = defaultdict(dict)
        for clip in clips:
            for message in Bag(clip).read_messages(self._payloads):
                name, data = message.topic.name, message.data
                body = memoryview(self._payloads[name])[_SEQUENCE_BYTES.stop :]
                sequence = int.from_bytes(data[_SEQUENCE_BYTES], "little")
                is_intact[clip, name][sequence] = data.startswith(body, _SEQUENCE_BYTES.stop)
        expected = sum(max(stream) - min(stream) + 1 for stream in is_intact.values())
        intact = sum(sum(stream.values()) for stream in is_intact.values())
        return {"messages in clips": intact, "missing among them": expected - intact}


def measure_under_load(settings: Settings, duration_s: float = 40, scale: float = 1) -> Row:
    """Record with one isolated trigger, two whose clips merge, and one just before SIGTERM."""
    load = SensorLoad(scale)
    triggers_s = [fraction * duration_s for fraction in (0.125, 0.45, 0.525, 0.99)]
    with TemporaryDirectory(dir=".") as directory:
        with _run_recorder(settings, load, directory=directory) as (player, process):
            elapsed_s = load.publish_for(player, duration_s, triggers_s)
            peak_mb, sigterm_s = read_memory_mb(process.pid, peak=True), time.monotonic()
            process.terminate()
            process.wait()
            shutdown_s = time.monotonic() - sigterm_s
        clips = list_finished_clips(Path(directory))
        return {
            "MB/s published": load.sent_bytes / elapsed_s / BYTES_PER_MB,
            "clips": len(clips),
            **load.verify_clips(clips),
            "counted as lost": sum(ClipMetadata.load(clip).messages_lost for clip in clips),
            "dropped for memory": player.statuses["recorder"].values[CounterKey.MESSAGES_DROPPED],
            "never received": player.statuses["recorder"].values[CounterKey.MESSAGES_MISSED],
            "peak memory, MB": peak_mb,
            "memory_limit, MB": settings.recorder.memory_limit,
            "seconds to stop": shutdown_s,
        }


def measure_crash_recovery(settings: Settings, kill_count: int = 50, scale: float = 0.1) -> Row:
    """Kill recorders in turn. Each salvages its predecessor's clips, and may be killed doing so."""
    load, rng, counts = SensorLoad(scale), random.Random(0), Counter[str]()
    with TemporaryDirectory(dir=".") as directory:
        parameters = {"directory": directory, "seconds_before": 0.3, "seconds_after": 0.4}
        for _ in trange(kill_count, desc="kills", delay=2):
            with _run_recorder(settings, load, **parameters) as (player, process):
                load.publish_for(player, rng.uniform(0.35, 2.2), triggers_s=[0.3, 1.3])
                process.kill()
        with _run_recorder(settings, load, **parameters) as (player, _):
            player.spin(60, until=lambda: not any(Path(directory).glob(".*")))
        for clip in list_finished_clips(Path(directory)):
            try:
                counts.update({ClipMetadata.load(clip).ending: 1, **load.verify_clips([clip])})
            except InputError:
                counts["unreadable"] += 1
        return {
            "kills": kill_count,
            "finished clips": counts[metadata.ENDING_WHOLE] + counts[metadata.ENDING_CUT_SHORT],
            "salvaged clips": counts[metadata.ENDING_SALVAGED],
            "unreadable clips": counts["unreadable"],
            "leftovers": len(list(Path(directory).glob(".*"))),
            **{key: counts[key] for key in ("messages in clips", "missing among them")},
        }


@contextmanager
def _run_recorder(
    settings: Settings, load: SensorLoad, **parameters: object
) -> Iterator[tuple[Player, "Popen[bytes]"]]:
    isolate_ros_graph()
    parameters["topics"] = [topic.name for topic in load.topics]
    with (
        spawn_nodes(settings, [PlannedNode("recorder", "recorder", parameters)]) as processes,
        open_player(processes) as player,
    ):
        for topic in (*load.topics, Topic.from_name(topics.CORNER_CASES)):
            player.advertise(topic)
        player.wait_until_ready()
        yield player, processes["recorder"]
