"""The soak test: its checker on mock nodes with planted violations, and a short live run."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from factories import make_car_box, make_detections, make_filler_message

from calib_perception.benchmarks import soak
from calib_perception.benchmarks.soak import FAULTS, HUNG, NOT_FINITE, STALE, UNEXPECTED
from calib_perception.messages.common import decode_header, replace_stamp
from calib_perception.messages.objects import encode_objects
from calib_perception.nodes.diagnostics import NodeStatus
from calib_perception.offline.inputs import open_input
from calib_perception.settings.groups import Settings

PROGRESS_KEYS = {
    "lidar_detector": "frames processed",
    "corner_case_monitor": "frames seen",
    "recorder": "messages received",
}
DURATION_S, PERIOD_S = 30, 0.125
VALID = make_detections([make_car_box()])
FRAME = replace(make_filler_message(0), data=encode_objects(VALID))
"""The mock detector echoes its input, so the input is already an ObjectArray."""


class MockGraph:
    """The player and the nodes, at 8 Hz on a mock clock.

    `respond` maps a valid frame's index and data to its outputs, as (latency_s, data).
    `is_silent` says whether a node's diagnostics are frozen at a time.
    """

    def __init__(self, respond=lambda _, data: [(0, data)], is_silent=lambda node, time_s: False):
        self.time_s, self.time_ns, self.clock_ns, self.frames = 0.0, 0, [], []
        self.statuses = {node: NodeStatus(None, {key: 0}) for node, key in PROGRESS_KEYS.items()}
        self.processes = {node: Mock() for node in PROGRESS_KEYS}
        self._run = soak.SoakRun({FRAME.topic.name: "lidar"})
        self._respond, self._is_silent, self._pending = respond, is_silent, []

    def wait_until_due(self, time_ns):
        self.time_ns, self.time_s = time_ns, self.time_s + PERIOD_S
        self.clock_ns.append(time_ns)
        for output in [output for output in self._pending if output[0] <= self.time_s]:
            self._pending.remove(output)
            self._run.check_output("/lidar/objects", output[1])

    def publish(self, topic_name, data):
        if len(data) == len(FRAME.data):
            outputs = self._respond(len(self.frames), data)
            self._pending += [(self.time_s + latency_s, output) for latency_s, output in outputs]
        self.frames.append(data)
        for node, key in PROGRESS_KEYS.items():
            if not self._is_silent(node, self.time_s):
                self.statuses[node].values[key] = len(self.frames)

    def run_soak(self):
        """Return the tables of the real checker. Memory grows by 50% halfway through."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(soak, "time", SimpleNamespace(monotonic=lambda: self.time_s))
            patch.setattr(soak, "Popen", lambda _: Mock())
            patch.setattr(soak, "read_memory_mb", lambda _: 100 if self.time_s < 15 else 150)
            self._run.play_messages(self, dict(self.processes), [FRAME], DURATION_S)
        return self._run.summarize_results()

    def count_violations(self):
        """Run, and return the counts that are not zero."""
        rows = self.run_soak()["failures"]
        return {name: row["count"] for name, row in rows.items() if row["count"]}


def test_healthy_nodes_receive_every_fault_and_have_no_violation():
    tables = (graph := MockGraph()).run_soak()
    assert [row["count"] for row in tables["faults"].values()] == [1, 1, 1, 3]
    assert [row["count"] for row in tables["failures"].values()] == [0] * 4
    assert [process.kill.call_count for process in graph.processes.values()] == [1] * 3
    assert np.count_nonzero(np.diff(graph.clock_ns) < -59e9) == 1
    # Each input fault lasts four seconds, of which the first tick precedes the injection.
    sizes = Counter(map(len, graph.frames))
    assert sizes[len(FRAME.data) // 2] == len(graph.clock_ns) - len(graph.frames) == 31
    outputs = tables["outputs"]["lidar"]
    assert outputs["valid frames sent"] == sizes[len(FRAME.data)] == outputs["outputs"] + 1
    assert outputs["median ms"] == outputs["worst ms"] == 1e3 * PERIOD_S
    assert tables["memory"]["recorder"] == {"early MB": 100, "late MB": 150, "growth %": 50}


def test_checker_counts_outputs_over_one_second_old():
    latencies_s = {3: 1.0, 4: 1.125, 5: 3.0}
    graph = MockGraph(lambda index, data: [(latencies_s.get(index, 0), data)])
    assert graph.count_violations() == {STALE: 2}


@pytest.mark.parametrize(
    ("field", "value"), [("scores", np.nan), ("aligned_boxes", np.inf), ("covariances", np.nan)]
)
def test_checker_counts_non_finite_outputs(field, value):
    array = getattr(VALID, field).copy()
    array.flat[-1] = value
    invalid = encode_objects(replace(VALID, **{field: array}))

    def respond(index, data):
        return [(0, replace_stamp(invalid, decode_header(data).stamp_ns) if index == 3 else data)]

    assert MockGraph(respond).count_violations() == {NOT_FINITE: 1}


def test_checker_counts_duplicate_outputs():
    graph = MockGraph(lambda index, data: [(0, data)] * (2 if index == 3 else 1))
    assert graph.count_violations() == {UNEXPECTED: 1}


def test_checker_counts_outputs_with_an_unknown_stamp():
    graph = MockGraph(lambda index, data: [(0, replace_stamp(data, 7) if index == 3 else data)])
    assert graph.count_violations() == {UNEXPECTED: 1}


@pytest.mark.parametrize("silent_node", PROGRESS_KEYS)
def test_checker_counts_a_node_that_stays_silent_as_hung(silent_node):
    graph = MockGraph(is_silent=lambda node, time_s: node == silent_node and time_s > 25)
    assert graph.count_violations() == {HUNG: 1}


def test_checker_does_not_count_nodes_that_recover_as_hung():
    assert MockGraph(is_silent=lambda _, time_s: 5 < time_s < 29).count_violations() == {}
    assert MockGraph(is_silent=lambda _, time_s: time_s > 5).count_violations() == {HUNG: 3}


def test_live_nodes_survive_every_fault(ros_environment, drive_bag, monkeypatch):
    count_progress, snapshots = soak._count_progress, []

    def record_progress(player):
        assert all(key in player.statuses[node].values for node, key in PROGRESS_KEYS.items())
        snapshots.append(count_progress(player))
        return snapshots[-1]

    monkeypatch.setattr(soak, "_count_progress", record_progress)
    tables = soak.run_soak_test(open_input(drive_bag), Settings(), duration_s=21)
    violations = {name: row["count"] for name, row in tables["failures"].items()}
    outputs = tables["outputs"]["lidar"]
    assert all(tables["faults"][name]["count"] for name in FAULTS)
    assert violations[NOT_FINITE] == violations[UNEXPECTED] == 0
    assert 10 < outputs["outputs"] <= outputs["valid frames sent"]
    assert tables["memory"]["lidar_detector"]["late MB"] > 50
    # Machine load can cause these two, so they must only agree with what was observed.
    assert bool(violations[STALE]) == (outputs["worst ms"] > 1000)
    assert violations[HUNG] == sum(snapshots[-1][n] <= snapshots[0][n] for n in PROGRESS_KEYS)
