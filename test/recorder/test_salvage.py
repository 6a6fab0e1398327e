"""Recovering unfinished clips after a crash or a write failure."""

import shutil

import numpy as np
import pytest
from factories import (
    create_recorder,
    limit_file_size,
    make_corner_case_message,
    make_filler_message,
    read_payloads,
)
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter

from calib_perception.errors import InputError
from calib_perception.messages import cdr, topics
from calib_perception.recorder.metadata import ClipMetadata
from calib_perception.recorder.recorder import ClipRecorder
from calib_perception.recorder.salvage import find_temporary_directories, salvage_directory
from calib_perception.recorder.sink import ClipSink
from calib_perception.recorder.store import ClipStore, list_finished_clips
from calib_perception.recorder.writer import ClipWriter
from calib_perception.settings.recorder import RecorderSettings

MESSAGE_SIZES = [300_000 + index for index in range(6)]


@pytest.fixture
def crashed_directory(tmp_path):
    """Yield a copy of a clip directory, taken while a clip is open."""
    recorder = create_recorder(tmp_path / "live")
    for message in (
        *(make_filler_message(1, size) for size in MESSAGE_SIZES),
        make_corner_case_message(2, "entropy", 0.7),
    ):
        recorder.add_message(message)
    recorder.sink.writer.start_sync()
    yield shutil.copytree(tmp_path / "live", tmp_path / "crashed")
    recorder.close()


def salvage_all(directory, floor_mb=0):
    return [
        salvage_directory(path, ClipStore(directory), floor_mb)
        for path in find_temporary_directories(directory)
    ]


def test_flushed_messages_are_salvaged(crashed_directory):
    (clip,) = salvage_all(crashed_directory)
    assert [*crashed_directory.iterdir()] == [clip]
    assert [*map(len, read_payloads(clip, topics.POINTS))] == MESSAGE_SIZES
    assert len(read_payloads(clip, topics.CORNER_CASES)) == 1
    assert ClipMetadata.load(clip) == ClipMetadata(0.7, {"entropy": "why"}, 1, ending="salvaged")


@pytest.mark.parametrize("padding_bytes", [0, 9000], ids=["truncated", "truncated and padded"])
def test_truncated_file_is_salvaged_up_to_last_complete_message(
    crashed_directory, tmp_path, padding_bytes
):
    for size in [*np.random.default_rng(1).integers(0, sum(MESSAGE_SIZES), 12).tolist(), 0, 5, 40]:
        copy = shutil.copytree(crashed_directory, tmp_path / str(size))
        (file,) = copy.rglob("*.mcap")
        file.write_bytes(file.read_bytes()[:size] + bytes(padding_bytes))
        (clip,) = salvage_all(copy)
        sizes = [*map(len, read_payloads(clip, topics.POINTS))] if clip else []
        assert sizes == MESSAGE_SIZES[: len(sizes)]
        assert (
            (size - 9000) // MESSAGE_SIZES[-1]
            <= len(sizes)
            <= (size + padding_bytes) // MESSAGE_SIZES[0]
        )
        assert not find_temporary_directories(copy)


def test_clip_open_in_another_recorder_is_untouched(crashed_directory, tmp_path):
    assert salvage_all(tmp_path / "live") == [None]
    assert find_temporary_directories(tmp_path / "live")


def test_staging_directory_of_another_command_is_untouched(tmp_path):
    for name in ("a/20270101_120000_run/bag/bag.mcap", "b/model/graph.onnx"):
        (file := tmp_path / f".partial-{name}").parent.mkdir(parents=True)
        file.touch()
    original_paths = sorted(tmp_path.rglob("*"))
    assert salvage_all(tmp_path) == [None, None]
    assert sorted(tmp_path.rglob("*")) == original_paths


def test_salvage_is_deferred_without_free_space(crashed_directory):
    with pytest.raises(InputError, match="free_space_floor"):
        salvage_all(crashed_directory, floor_mb=1e12)
    assert not list_finished_clips(crashed_directory)
    assert salvage_all(crashed_directory)[0].exists()


def test_version_1_clip_takes_reasons_from_corner_cases(crashed_directory):
    next(crashed_directory.rglob("clip.json")).unlink()
    assert ClipMetadata.load(salvage_all(crashed_directory)[0]).reasons == {"entropy": "why"}


@pytest.mark.parametrize("damaged_indices", [[0], [1, 4]])
def test_intact_chunks_are_salvaged_and_damaged_ones_counted(crashed_directory, damaged_indices):
    (file,) = crashed_directory.rglob("*.mcap")
    content = bytearray(file.read_bytes())
    for index in damaged_indices:
        content[index * MESSAGE_SIZES[0] + 100_000] ^= 1
    file.write_bytes(content)
    next(crashed_directory.rglob("clip.json")).write_bytes(bytes(100))
    (clip,) = salvage_all(crashed_directory)
    expected = [size for index, size in enumerate(MESSAGE_SIZES) if index not in damaged_indices]
    assert [*map(len, read_payloads(clip, topics.POINTS))] == expected
    assert ClipMetadata.load(clip) == ClipMetadata(
        0.7, {"entropy": "why"}, 1, len(damaged_indices), "salvaged"
    )


def test_messages_with_damaged_definition_are_not_deleted(crashed_directory):
    """The file defines each channel once, as a clip of version 2 does."""
    (file,) = crashed_directory.rglob("*.mcap")
    with file.open("wb") as stream:
        (writer := McapWriter(stream, chunk_size=1, compression=CompressionType.NONE)).start()
        schema_id = writer.register_schema(cdr.POINT_CLOUD, "ros2msg", b"")
        channel_id = writer.register_channel(topics.POINTS, "cdr", schema_id)
        for index in range(3):
            writer.add_message(channel_id, index, b"payload" * 100, index)
    content = file.read_bytes()
    file.write_bytes(bytes(300) + content[300:])
    with pytest.raises(InputError, match="topic definitions of all 2 messages"):
        salvage_all(crashed_directory)
    assert file.exists()


def test_keep_failed_leaves_aborted_clip_for_salvage(tmp_path):
    writer = ClipWriter(ClipStore(tmp_path), keep_failed=True)
    recorder = ClipRecorder(ClipSink(writer), RecorderSettings(free_space_floor=0))
    with limit_file_size(10**6):
        for message in (
            make_corner_case_message(1),
            *(make_filler_message(2, size) for size in MESSAGE_SIZES),
        ):
            recorder.add_message(message)
        recorder.close()
    assert "File too large" in recorder.sink.error
    (clip,) = salvage_all(tmp_path)
    assert [*map(len, read_payloads(clip, topics.POINTS))] == MESSAGE_SIZES[:3]
