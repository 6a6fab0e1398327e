"""Finding clips, and merging downloaded marks into them."""

import json
import shutil

import pytest
from factories import make_corner_case_message, make_filler_message, record_messages

from calib_perception.recorder.marks import Marks, MarksUpdate
from calib_perception.recorder.store import list_finished_clips
from calib_perception.review.collection import find_clips


def write_download(path, entries, version=2):
    document = {"format": "calib_perception.review_marks", "version": version, "clips": entries}
    path.write_text(json.dumps(document))
    return path


def record_run(directory, message_size):
    """Record one clip, which has the same name in every run, and return its path."""
    record_messages(
        directory / "clips", [make_filler_message(1, message_size), make_corner_case_message(1)]
    )
    return list_finished_clips(directory / "clips")[0]


@pytest.mark.parametrize("clip_version", [1, 3])
def test_import_marks_matches_by_clip_id_not_name(command, tmp_path, clip_version):
    marked, other = record_run(tmp_path / "runs/a", 10), record_run(tmp_path / "b", 11)
    if clip_version == 1:
        for clip in (marked, other):
            (clip / "clip.json").unlink()
    (clip,) = find_clips(tmp_path / "runs")
    marks_path = write_download(
        tmp_path / "marks.json", {clip.name: {"id": clip.id, "verdict": "keep"}}
    )
    assert "about other clips" in command("review", tmp_path / "b", "--marks", marks_path, status=2)
    (tmp_path / "b").rename(tmp_path / "runs/b")
    marked.rename(marked.with_name("renamed"))
    command("review", tmp_path / "runs", "--marks", marks_path)
    verdicts = {clip.name: Marks.load(clip.path).verdict for clip in find_clips(tmp_path / "runs")}
    assert verdicts == {"a/renamed": "keep", f"b/{other.name}": ""}


def test_import_marks_version_1_matches_by_unambiguous_name(command, tmp_path):
    first, second = record_run(tmp_path / "a", 10), record_run(tmp_path / "b", 11)
    marks_path = write_download(
        tmp_path / "m.json", {first.name: {"verdict": "keep", "frames": [0]}}, 1
    )
    assert "could be for a/" in command("review", tmp_path, "--marks", marks_path, status=2)
    command("review", tmp_path / "a", "--marks", marks_path)
    write_download(marks_path, {f"{run}/{first.name}": {"verdict": "discard"} for run in "ab"}, 1)
    command("review", tmp_path, "--marks", marks_path)
    assert (Marks.load(first), Marks.load(second)) == (Marks("keep", (0,)), Marks("discard"))


def test_find_clips_ignores_stray_bag_files(clips):
    first = list_finished_clips(clips)[0]
    shutil.copy(next(first.glob("*.mcap")), clips / "stray.mcap")
    (first / "empty.mcap").touch()
    assert len(find_clips(clips)) == 3
    assert [clip.name for clip in find_clips(first)] == [first.name]


def test_merge_rejects_discard_after_concurrent_frame_selection():
    update = MarksUpdate(Marks("discard"), (("", Marks("keep")), ("1", Marks("discard"))))
    assert update.merge(Marks("keep")) == Marks("discard")
    assert update.merge(Marks("keep", (4,))) == Marks("keep", (4,))


def test_merge_is_idempotent_and_order_independent(rng):
    for _ in range(50):
        history = [("", Marks())]
        for revision in range(6):
            frames = tuple(sorted(set(rng.integers(0, 4, 2).tolist())))
            history.append((str(revision), Marks(rng.choice(["", "keep", "discard"]), frames)))
        stored = Marks()
        for end in rng.permutation([2, 3, 4, 5, 6, 7, 7]):
            stored = MarksUpdate(history[end - 1][1], tuple(history[:end])).merge(stored)
        assert stored == history[-1][1]
