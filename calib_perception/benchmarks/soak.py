"""A soak test: the live nodes on a looped drive and simulated time, with injected faults."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, count, cycle, islice
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from calib_perception.bags.recording import Message, Recording, Topic
from calib_perception.benchmarks.timing import Row, Table, read_memory_mb
from calib_perception.messages import cdr, topics
from calib_perception.messages.common import replace_stamp
from calib_perception.messages.objects import decode_objects
from calib_perception.nodes.diagnostics import CounterKey
from calib_perception.offline.inputs import Selection, find_sensors
from calib_perception.playback.player import Player, open_player
from calib_perception.playback.private_graph import isolate_ros_graph, spawn_nodes
from calib_perception.settings.declaration import replace_settings
from calib_perception.settings.groups import Settings
from calib_perception.settings.sensors import get_camera_info_topic, plan_nodes

MALFORMED, STOPPED, JUMPED, KILLED = FAULTS = (
    "malformed frames",
    "a sensor stops and returns",
    "time jumps back",
    "a node is killed",
)
STALE, NOT_FINITE, UNEXPECTED, HUNG = VIOLATIONS = (
    "outputs over a second old",
    "outputs that are not finite",
    "outputs for no frame, or twice",
    "nodes that did not recover",
)
_FAULT_DURATION_S, _MAX_FAULT_PERIOD_S, _MAX_LATENCY_S = 4.0, 20.0, 1.0
_KILL_PHASE_END, _MEMORY_WINDOWS = 0.2, ((0.25, 0.35), (0.9, 1.0))
"""Fractions of the run. No node restarts between the windows whose memory is compared."""
_MAX_MESSAGES, _LOOP_GAP_NS, _JUMP_NS = 300, 10**8, 60 * 10**9
_START_OFFSET_NS = 10**4 * _JUMP_NS
"""Keeps the simulated time positive, however often it jumps back."""
_PROGRESS_KEYS = (
    CounterKey.FRAMES_PROCESSED,
    CounterKey.FRAMES_OBSERVED,
    CounterKey.MESSAGES_RECEIVED,
)


def run_soak_test(recording: Recording, settings: Settings, duration_s: float) -> dict[str, Table]:
    """Run the nodes, and return tables of faults, violations, latencies and memory growth."""
    sources = find_sensors(recording, settings, Selection())
    sensors = {topic.name: sensor.name for sensor, topic in sources.items()}
    input_topics = {*sensors, topics.STATIC_TRANSFORMS, *map(get_camera_info_topic, sensors)}
    messages = list(islice(recording.read_messages(input_topics), _MAX_MESSAGES))
    outputs = [Topic(f"/{sensor}/objects", cdr.OBJECTS) for sensor in sensors.values()]
    soak = SoakRun(sensors)
    isolate_ros_graph()
    with TemporaryDirectory() as directory:
        overrides = {"recorder.directory": directory, "recorder.quota": 2000}
        settings = replace_settings(settings, overrides)
        nodes = plan_nodes(settings, list(sources))
        with (
            spawn_nodes(settings, nodes, ["-p", "use_sim_time:=true"]) as processes,
            open_player(processes, soak.check_output, outputs) as player,
        ):
            for topic in {message.topic for message in messages}:
                player.advertise(topic)
            player.wait_until_ready()
            soak.play_messages(player, processes, messages, duration_s)
    return soak.summarize_results()


class _Injection(NamedTuple):
    start_s: float
    fault: str
    node_or_topic: str


class SoakRun:
    """Injects faults and counts violations. A unique stamp links each frame to its output."""

    def __init__(self, sensors_by_topic: Mapping[str, str]) -> None:
        self._sensors = sensors_by_topic
        self._counts, self._sent_counts = Counter[str](), Counter[str]()
        self._sent_s: dict[tuple[str, int], float] = {}
        self._latencies_s: dict[str, list[float]] = defaultdict(list)
        self._memory_mb: dict[str, dict[float, float]] = defaultdict(dict)
        """By node and elapsed fraction of the run."""

    def check_output(self, topic_name: str, data: bytes) -> None:
        """Check a serialized message on `/SENSOR/objects`, and record its latency."""
        detections, sensor = decode_objects(data), topic_name.split("/")[1]
        arrays = detections.scores, detections.boxes, detections.covariances
        self._counts[NOT_FINITE] += not all(x is None or np.isfinite(x).all() for x in arrays)
        if (sent_s := self._sent_s.pop((sensor, detections.header.stamp_ns), None)) is None:
            self._counts[UNEXPECTED] += 1
        else:
            self._latencies_s[sensor].append(latency_s := time.monotonic() - sent_s)
            self._counts[STALE] += latency_s > _MAX_LATENCY_S

    def play_messages(
        self,
        player: Player,
        processes: dict[str, "Popen[bytes]"],
        messages: list[Message],
        duration_s: float,
    ) -> None:
        """Play `messages` in a loop. A node is hung if it makes no progress in the last 4 s."""
        schedule = _schedule_faults(duration_s, list(processes), list(self._sensors))
        player.publishes_clock, start_s, rewind_ns = True, time.monotonic(), 0
        injection, baseline = None, None
        with tqdm(desc="soak", total=round(duration_s), unit="s", delay=2, mininterval=30) as bar:
            for index, message in enumerate(_loop_messages(messages)):
                if (elapsed_s := time.monotonic() - start_s) > duration_s:
                    break
                if schedule and elapsed_s > schedule[0].start_s:
                    injection = schedule.pop(0)
                    self._counts[injection.fault] += 1
                    if injection.fault == JUMPED:
                        rewind_ns += _JUMP_NS
                    elif injection.fault == KILLED:
                        (process := processes[injection.node_or_topic]).kill()
                        process.wait()
                        processes[injection.node_or_topic] = Popen(process.args)
                if injection and elapsed_s >= injection.start_s + _FAULT_DURATION_S:
                    injection = None
                if not schedule and elapsed_s > duration_s - _FAULT_DURATION_S:
                    baseline = baseline or _count_progress(player)
                player.wait_until_due(message.time_ns - rewind_ns)
                self._publish_message(player, message, player.time_ns + index, injection)
                if int(elapsed_s) > bar.n:
                    bar.update(int(elapsed_s) - bar.n)
                    for node, process in processes.items():
                        self._memory_mb[node][elapsed_s / duration_s] = read_memory_mb(process.pid)
        progress = _count_progress(player)
        self._counts[HUNG] = sum(progress[n] <= (baseline or progress)[n] for n in processes)

    def summarize_results(self) -> dict[str, Table]:
        """Return the tables, by title."""
        return {
            "faults": {name: {"count": self._counts[name]} for name in FAULTS},
            "failures": {name: {"count": self._counts[name]} for name in VIOLATIONS},
            "outputs": {name: self._summarize_outputs(name) for name in self._sensors.values()},
            "memory": {node: self._summarize_memory(node) for node in self._memory_mb},
        }

    def _publish_message(
        self, player: Player, message: Message, stamp_ns: int, injection: _Injection | None
    ) -> None:
        name, data = message.topic.name, message.data
        fault = injection.fault if injection and injection.node_or_topic == name else None
        if fault == STOPPED:
            return
        if sensor := self._sensors.get(name):
            data = replace_stamp(data, stamp_ns)
            if fault == MALFORMED:
                data = data[: len(data) // 2]
            else:
                self._sent_s[sensor, stamp_ns] = time.monotonic()
                self._sent_counts[sensor] += 1
        player.publish(name, data)

    def _summarize_outputs(self, sensor: str) -> Row:
        latencies_s = self._latencies_s[sensor]
        median, p99, maximum = 1e3 * np.percentile(latencies_s or [0], [50, 99, 100])
        counts = {"valid frames sent": self._sent_counts[sensor], "outputs": len(latencies_s)}
        return counts | {"median ms": median, "p99 ms": p99, "worst ms": maximum}

    def _summarize_memory(self, node: str) -> Row:
        early, late = (
            np.median([mb for fraction, mb in self._memory_mb[node].items() if a <= fraction <= b])
            for a, b in _MEMORY_WINDOWS
        )
        return {"early MB": early, "late MB": late, "growth %": 100 * (late / early - 1)}


def _schedule_faults(duration_s: float, nodes: list[str], inputs: list[str]) -> list[_Injection]:
    """Kill each node once, then cycle through the other faults on each input topic."""
    kill_end_s, period_s = _KILL_PHASE_END * duration_s, min(_MAX_FAULT_PERIOD_S, duration_s / 5)
    times_s = np.linspace(0, kill_end_s, len(nodes) + 2)[1:-1].tolist()
    times_s += np.arange(kill_end_s, duration_s - 2 * _FAULT_DURATION_S, period_s).tolist()
    input_faults = cycle((fault, name) for name in inputs for fault in (MALFORMED, STOPPED, JUMPED))
    faults = chain(((KILLED, node) for node in nodes), input_faults)
    return [_Injection(start_s, *next(faults)) for start_s in times_s]


def _loop_messages(messages: list[Message]) -> Iterator[Message]:
    period_ns = messages[-1].time_ns - messages[0].time_ns + _LOOP_GAP_NS
    for offset_ns in count(_START_OFFSET_NS, period_ns):
        yield from (replace(message, time_ns=message.time_ns + offset_ns) for message in messages)
        messages = [message for message in messages if not message.topic.latched]


def _count_progress(player: Player) -> dict[str, int]:
    return {
        node: sum(status.values.get(key, 0) for key in _PROGRESS_KEYS)
        for node, status in player.statuses.items()
    }
