"""The benchmarks of whole commands."""

from pathlib import Path

import pytest
from factories import make_cloud_messages, read_payloads

from calib_perception.benchmarks import commands
from calib_perception.errors import RuntimeFailure
from calib_perception.messages import topics


def test_calibration_commands_process_every_frame(monkeypatch):
    measure_command, outputs = commands.measure_command, {}

    def measure_and_record(arguments, directory):
        row, output_path = measure_command(arguments, directory), Path(directory, arguments[-1])
        assert output_path.exists()
        if arguments[0] == "replay":
            outputs["objects"] = read_payloads(output_path / "bag", "/calibrated/objects")
        return row

    monkeypatch.setattr(commands, "measure_command", measure_and_record)
    rows = commands.measure_calibration_commands(frame_count=20)
    assert [20 < row["megabytes"] < 20_000 for row in rows.values()] == [True] * 5
    assert len(outputs["objects"]) == 20


def test_replay_rows_are_named_after_the_scans_that_they_replay(scans, monkeypatch):
    messages, scan_counts = [message.data for message in make_cloud_messages(scans[:3])], []

    def count_scans(arguments, directory):
        bags = [Path(directory, word) for word in arguments if Path(directory, word).is_dir()]
        replayed = [read_payloads(bag, topics.POINTS) for bag in bags]
        assert all(bag == (messages * 7)[: len(bag)] for bag in replayed)
        assert ("a:=1" in arguments) == bool(bags)
        scan_counts.append(list(map(len, replayed)))

    monkeypatch.setattr(commands, "_SHORT_SCAN_COUNT", 2)
    monkeypatch.setattr(commands, "measure_command", count_scans)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    rows = commands.measure_replay_commands(messages, ["-p", "a:=1"])
    assert dict(zip(rows, scan_counts, strict=True)) == {
        "--help": [],
        "replay, 2 scans": [2],
        "replay, 20 scans": [20],
        "replay, 4 bags of 2": [2] * 4,
        "the same with --jobs 2": [2] * 4,
    }


def test_failed_command_raises_with_its_exit_status(tmp_path):
    with pytest.raises(RuntimeFailure, match="replay exited with status 2"):
        commands.measure_command(["replay"], str(tmp_path))
