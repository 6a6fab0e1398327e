"""The wall time and peak memory of whole commands, each in a subprocess.

A child's peak memory starts from its parent's, so run these before importing torch or netcal.
"""

import os
import subprocess
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from calib_perception.bags.recording import Message, Topic
from calib_perception.bags.writer import create_bag
from calib_perception.benchmarks.timing import Row, Table
from calib_perception.datasets.frames import DatasetRecording
from calib_perception.errors import RuntimeFailure
from calib_perception.messages import topics
from calib_perception.offline.inputs import save_recording
from calib_perception.simulation.detector import simulate_detections

_SHORT_SCAN_COUNT, _PERIOD_NS = 60, 10**8
_DETECTIONS_TOPIC = "/detector/detections"


def measure_replay_commands(scans: list[bytes], options: list[str]) -> Table:
    """Measure `replay` on bags that repeat `scans`, with the command-line `options`."""
    core_count, long_scan_count = len(os.sched_getaffinity(0)), 10 * _SHORT_SCAN_COUNT
    bags = ["short"] * 2 * core_count
    commands = {
        f"replay, {_SHORT_SCAN_COUNT} scans": ["short"],
        f"replay, {long_scan_count} scans": ["long"],
        f"replay, {len(bags)} bags of {_SHORT_SCAN_COUNT}": bags,
        f"the same with --jobs {core_count}": [*bags, "--jobs", str(core_count)],
    }
    with TemporaryDirectory() as directory:
        for name, scan_count in (("short", _SHORT_SCAN_COUNT), ("long", long_scan_count)):
            with create_bag(Path(directory, name)) as write:
                for index, scan in enumerate(islice(cycle(scans), scan_count)):
                    write(Message(Topic.from_name(topics.POINTS), index * _PERIOD_NS, scan))
        return {"--help": measure_command(["--help"], directory)} | {
            name: measure_command(["replay", *arguments, *options, "-o", f"out{index}"], directory)
            for index, (name, arguments) in enumerate(commands.items())
        }


def measure_calibration_commands(frame_count: int = 10_000) -> Table:
    """Measure `calibrate`, `evaluate` and `replay` on a simulated detector's output."""
    recording = DatasetRecording("simulated detections")
    for detections, labels in simulate_detections(frame_count):
        recording.add_results(_DETECTIONS_TOPIC, detections)
        recording.add_labels(labels)
    source, map_option = ["bag", "--detections", _DETECTIONS_TOPIC], ["--calibration", "map.json"]
    commands = {
        "calibrate --detections": ["calibrate", *source, "-o", "map.json"],
        "evaluate --detections": ["evaluate", *source, *map_option, "-o", "first"],
        "replay --detections": ["replay", *source, *map_option, "-o", "run"],
        "calibrate, on recorded objects": ["calibrate", "run", "-o", "again.json"],
        "evaluate, on recorded objects": ["evaluate", "run", "-o", "second"],
    }
    with TemporaryDirectory() as directory:
        save_recording(recording, Path(directory, "bag"))
        return {name: measure_command(arguments, directory) for name, arguments in commands.items()}


def measure_command(arguments: list[str], directory: str) -> Row:
    """Run calib-perception in `directory`, and return its seconds and peak megabytes."""
    command, start_s = [sys.executable, "-m", "calib_perception", *arguments], time.perf_counter()
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        _, wait_status, usage = os.wait4(process.pid, 0)
    if status := os.waitstatus_to_exitcode(wait_status):
        raise RuntimeFailure(f"{arguments[0]} exited with status {status}; see its error above")
    return {"seconds": time.perf_counter() - start_s, "megabytes": usage.ru_maxrss / 1024}
