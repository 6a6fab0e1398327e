"""Clip retention under the quota and the free space floor, and the clips' JSON files."""

import shutil
from types import SimpleNamespace

import pytest
from factories import (
    create_recorder,
    make_corner_case_message,
    make_filler_message,
    read_payloads,
    record_messages,
    write_bag,
)

from calib_perception.errors import InputError
from calib_perception.messages import topics
from calib_perception.recorder.marks import Marks
from calib_perception.recorder.metadata import ClipMetadata, read_clip_id
from calib_perception.recorder.store import ClipStore, list_finished_clips


def make_clip_messages(*severities, start_s=0):
    """Return the messages of one 1 MB clip per severity, which is in tenths and names the clip."""
    messages = []
    for index, severity in enumerate(severities):
        time_s = start_s + 10 * index
        messages += [
            make_corner_case_message(time_s, f"s{severity}", severity / 10),
            make_filler_message(time_s, 10**6),
        ]
    return messages


def list_clip_suffixes(directory):
    return [path.name.rpartition("_")[2] for path in sorted(directory.iterdir())]


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """Simulate a disk of 10 MB."""

    def get_disk_usage(_):
        used_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*"))
        return SimpleNamespace(free=10**7 - used_bytes)

    monkeypatch.setattr(shutil, "disk_usage", get_disk_usage)


def test_quota_deletes_and_logs_least_severe_clips(tmp_path, caplog):
    record_messages(tmp_path, make_clip_messages(5, 2, 8, 6, 1), quota=3.5)
    assert list_clip_suffixes(tmp_path) == ["s5", "s8", "s6"]
    assert (
        "deleted the clip 19700101_000010_s2 (severity 0.20) because recorder.quota" in caplog.text
    )


def test_quota_deletes_discarded_clips_first_and_never_kept_ones(tmp_path):
    record_messages(tmp_path, make_clip_messages(1, 9, 5))
    mild, severe, _ = list_finished_clips(tmp_path)
    Marks("keep").save(mild)
    Marks("discard").save(severe)
    record_messages(tmp_path, make_clip_messages(3, start_s=50), quota=3.5)
    assert list_clip_suffixes(tmp_path) == ["s1", "s5", "s3"]
    record_messages(tmp_path, make_clip_messages(7, start_s=60), quota=0)
    assert list_clip_suffixes(tmp_path) == ["s1"]


def test_quota_never_deletes_modified_or_unrecognized_clips(tmp_path):
    clips = tmp_path / "clips"
    record_messages(clips, make_clip_messages(1, 2, 3, 4, 5))
    annotated, renamed, malformed, version_1, linked = list_finished_clips(clips)
    (annotated / "notes.txt").write_text("mine")
    renamed.rename(clips / "good_one")
    (malformed / "review.json").write_text("{keep")
    (version_1 / "clip.json").unlink()
    linked.symlink_to(linked.rename(tmp_path / linked.name))
    write_bag(clips / "19700101_000000_mine", [make_filler_message(0)])
    original_paths = sorted(tmp_path.rglob("*"))
    record_messages(clips, make_clip_messages(9, start_s=90), quota=0)
    assert sorted(tmp_path.rglob("*")) == original_paths


def test_version_1_clip_metadata_is_rebuilt_from_bag(tmp_path):
    record_messages(
        tmp_path,
        [
            make_corner_case_message(1, "entropy", 0.3),
            make_corner_case_message(2, "point_loss", 0.9),
        ],
    )
    (clip,) = list_finished_clips(tmp_path)
    metadata = ClipMetadata.load(clip)
    (clip / "clip.json").unlink()
    assert ClipMetadata.load(clip) == ClipMetadata(
        metadata.severity, metadata.reasons, metadata.flags, ending="unknown"
    )


def test_version_2_clip_has_stable_id_and_is_deletable(tmp_path):
    record_messages(tmp_path, make_clip_messages(1, 2))
    for clip in list_finished_clips(tmp_path):
        (clip / "clip.json").write_text(
            '{"format": "calib_perception.clip", "version": 2, "severity": 0.5, "flags": 1,'
            '"reasons": {"entropy": "why"}, "messages_lost": 3, "ending": "whole"}'
        )
    first, second = list_finished_clips(tmp_path)
    assert ClipMetadata.load(first) == ClipMetadata(0.5, {"entropy": "why"}, 1, 3, "cut_short")
    first_id, second_id = (read_clip_id(clip, ClipMetadata.load(clip)) for clip in (first, second))
    renamed = first.rename(tmp_path / "renamed")
    assert read_clip_id(renamed, ClipMetadata.load(renamed)) == first_id != second_id
    ClipStore(tmp_path).enforce_quota(0)
    assert list_finished_clips(tmp_path) == [renamed]


def test_manual_clip_is_deleted_only_after_discard(tmp_path):
    manual = [
        make_corner_case_message(0, "entropy", 0.1),
        make_corner_case_message(1, "manual"),
        make_filler_message(1, 10**6),
    ]
    record_messages(tmp_path, [*manual, *make_clip_messages(10, 10, 10, start_s=10)], quota=2.5)
    assert list_clip_suffixes(tmp_path) == ["entropy", "s10"]
    ClipStore(tmp_path).enforce_quota(0)
    assert list_clip_suffixes(tmp_path) == ["entropy"]
    Marks("discard").save(list_finished_clips(tmp_path)[0])
    ClipStore(tmp_path).enforce_quota(0)
    assert list_clip_suffixes(tmp_path) == []


@pytest.mark.usefixtures("small_disk")
def test_free_space_floor_never_deletes_manual_clip(tmp_path):
    record_messages(
        tmp_path, [make_corner_case_message(0, "manual"), make_filler_message(0, 3 * 10**6)]
    )
    record_messages(tmp_path, make_clip_messages(10, start_s=50), free_space_floor=7.5)
    assert list_clip_suffixes(tmp_path) == ["manual"]


@pytest.mark.usefixtures("small_disk")
def test_corner_case_after_aborted_clip_starts_new_clip(tmp_path):
    record_messages(tmp_path, make_clip_messages(5, 6, 7))
    record_messages(
        tmp_path,
        [make_corner_case_message(50, "entropy", 0.1), make_corner_case_message(51, "manual")],
        free_space_floor=7.5,
    )
    assert list_clip_suffixes(tmp_path) == ["s6", "s7", "manual"]


def test_quota_error_is_set_while_protected_clips_fill_quota(tmp_path):
    store = record_messages(tmp_path, make_clip_messages(1, 2, 3), quota=2.5).sink.writer.store
    assert (store.deleted_count, store.quota_error) == (1, None)
    for clip in list_finished_clips(tmp_path):
        Marks("keep").save(clip)
    store = record_messages(
        tmp_path, make_clip_messages(9, start_s=50), quota=2.5
    ).sink.writer.store
    assert "kept and manual clips use 2 MB, so new clips are deleted" in store.quota_error
    shutil.rmtree(list_finished_clips(tmp_path)[0])
    store.check_quota(2.5)
    assert store.quota_error is None


def test_clip_larger_than_quota_evicts_no_other_clip(tmp_path):
    record_messages(
        tmp_path,
        [
            *make_clip_messages(1, 2),
            make_corner_case_message(50, "s9", 0.9),
            make_filler_message(50, 3 * 10**6),
        ],
        quota=2.5,
    )
    assert list_clip_suffixes(tmp_path) == ["s1", "s2"]


def test_name_collision_between_recorders_keeps_all_clips(tmp_path):
    recorders = [create_recorder(tmp_path) for _ in range(3)]
    for size, recorder in enumerate(recorders):
        recorder.add_message(make_filler_message(1, size))
        recorder.add_message(make_corner_case_message(1, "entropy", 0.5))
    for recorder in recorders:
        recorder.close()
    clips = list_finished_clips(tmp_path)
    assert [read_payloads(clip, topics.POINTS) for clip in clips] == [
        [bytes(size)] for size in range(3)
    ]
    assert len({ClipMetadata.load(clip).id for clip in clips}) == 3
    ClipStore(tmp_path).enforce_quota(0)
    assert not list(tmp_path.iterdir()), "all three count toward the quota"


@pytest.mark.usefixtures("small_disk")
def test_free_space_floor_never_deletes_more_severe_clips(tmp_path):
    record_messages(tmp_path, make_clip_messages(5, 2, 8, 6), free_space_floor=7.5)
    assert list_clip_suffixes(tmp_path) == ["s5", "s8", "s6"]
    recorder = record_messages(tmp_path, make_clip_messages(1, start_s=50), free_space_floor=7.5)
    assert "free_space_floor" in recorder.sink.error
    assert list_clip_suffixes(tmp_path) == ["s5", "s8", "s6"]


@pytest.mark.usefixtures("small_disk")
def test_no_clip_is_deleted_when_other_files_fill_disk(tmp_path):
    record_messages(tmp_path, make_clip_messages(1, 2))
    (tmp_path / "x_log").write_bytes(bytes(7 * 10**6))
    recorder = record_messages(tmp_path, make_clip_messages(9, start_s=50), free_space_floor=5)
    assert "free_space_floor" in recorder.sink.error
    assert list_clip_suffixes(tmp_path) == ["s1", "s2", "log"]


@pytest.mark.usefixtures("small_disk")
def test_clip_is_cut_short_at_free_space_floor(tmp_path):
    recorder = record_messages(
        tmp_path,
        [make_corner_case_message(0), *[make_filler_message(1, 10**6)] * 9],
        free_space_floor=7.5,
    )
    assert "free_space_floor" in recorder.sink.error
    metadata = ClipMetadata.load(list_finished_clips(tmp_path)[0])
    assert (metadata.ending, metadata.gaps) == ("cut_short", ("the disk was full",))


def test_load_marks_normalizes_hand_edited_file_and_rejects_unknown_verdict(tmp_path):
    json_prefix = '{"format": "calib_perception.review", "version": 1,\r\n'
    (tmp_path / "review.json").write_text(f'\ufeff{json_prefix}"verdict": " Keep"}}\r\n')
    assert Marks.load(tmp_path) == Marks("keep")
    (tmp_path / "review.json").write_text(f'{json_prefix}"verdict": "maybe"}}')
    with pytest.raises(InputError, match=r"review\.json.*verdict='maybe' must be"):
        Marks.load(tmp_path)
