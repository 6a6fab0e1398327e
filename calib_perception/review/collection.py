"""Find the clips under review, and load and import their marks."""

import logging
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib_perception.bags.storage.listing import is_rosbag2_directory
from calib_perception.errors import InputError
from calib_perception.recorder.marks import Marks, MarksUpdate
from calib_perception.recorder.metadata import METADATA_FILE, ClipMetadata, read_clip_id
from calib_perception.recorder.store import list_finished_clips
from calib_perception.utils.files import read_versioned_json, translate_field_errors

log = logging.getLogger(__name__)

MARKS_FORMAT, MARKS_VERSION = "calib_perception.review_marks", 2


@dataclass(frozen=True)
class ReviewClip:
    """A recorded clip. Its `name` is RUN/CLIP if several runs are under review."""

    id: str
    name: str
    path: Path
    metadata: ClipMetadata


def find_clips(root: Path) -> list[ReviewClip]:
    """Return the clips under `root` by descending severity. Log and skip unreadable ones."""
    if not root.is_dir():
        raise InputError(f"{root} is not a directory")
    runs = [*root.glob("clips/"), *sorted(root.glob("[!.]*/clips/"))]
    named_paths = [
        (f"{run.absolute().parent.name}/{path.name}" if len(runs) > 1 else path.name, path)
        for run in runs
        for path in list_finished_clips(run)
    ]
    # Beside runs, a bag with corner cases and no clip.json is a run's output, and not a clip.
    named_paths += [
        (path.name, path)
        for path in list_finished_clips(root)
        if not runs or (path / METADATA_FILE).exists()
    ]
    clips = _load_clips(named_paths) or _load_clips([(root.resolve().name, root)])
    if not clips:
        raise InputError(f"{root} holds no clip")
    return sorted(clips, key=lambda clip: -clip.metadata.severity)


def _load_clips(named_paths: list[tuple[str, Path]]) -> list[ReviewClip]:
    clips = []
    for name, path in named_paths:
        try:
            if is_rosbag2_directory(path) and (metadata := ClipMetadata.load(path)).flags:
                clips.append(ReviewClip(read_clip_id(path, metadata), name, path, metadata))
        except (InputError, OSError) as error:
            log.warning("skipping clip %s: %s", path, error)
    return clips


def load_marks(clip: ReviewClip) -> tuple[Marks, str | None]:
    """Return the clip's marks and None, or empty marks and the error from reading review.json."""
    try:
        return Marks.load(clip.path), None
    except InputError as error:
        log.warning("%s, so the clip counts as not reviewed", error)
        return Marks(), str(error)


def import_marks(clips: list[ReviewClip], marks_path: Path) -> int:
    """Merge a page's download into the clips, and return the number of clips that it matches.

    The whole file is checked before any clip is changed. Each conflict is logged.
    """
    document = read_versioned_json(marks_path, MARKS_FORMAT, 1, MARKS_VERSION)
    index = _ClipIndex(clips)
    with translate_field_errors(marks_path):
        entries = {
            name: (index.find_clips(name, entry), MarksUpdate.parse(entry))
            for name, entry in document["clips"].items()
        }
    if entries and not any(matches for matches, _ in entries.values()):
        raise InputError(f"{marks_path} is about other clips, such as {next(iter(entries))}")
    for name, (matches, update) in entries.items():
        if not matches:
            log.warning("%s has marks for the unknown clip %s", marks_path, name)
        for clip in matches:
            if (verdict := update.apply(clip.path).verdict) != (imported := update.marks.verdict):
                log.warning(
                    "conflict: %s has %s for %s, whose verdict has changed since and stays %s",
                    *(marks_path, imported or "no verdict", clip.name, verdict or "unmarked"),
                )
    return sum(len(matches) for matches, _ in entries.values())


class _ClipIndex:
    """Looks up the clips that an entry of a download refers to."""

    def __init__(self, clips: list[ReviewClip]) -> None:
        self._by_id: defaultdict[str, list[ReviewClip]] = defaultdict(list)
        self._by_name: defaultdict[str, list[ReviewClip]] = defaultdict(list)
        for clip in clips:
            self._by_id[clip.id].append(clip)
            self._by_name[clip.name.rpartition("/")[2]].append(clip)

    def find_clips(self, name: str, entry: dict[str, Any]) -> list[ReviewClip]:
        """Match by id, which copies have in common, or in version 1 by `name`: [RUN/]CLIP."""
        if "id" in entry:
            return self._by_id[entry["id"]]
        run, _, clip_name = name.rpartition("/")
        matches = [
            clip
            for clip in self._by_name[clip_name]
            if not run or run == clip.path.absolute().parent.parent.name
        ]
        if len(matches) > 1:
            names = " and ".join(clip.name for clip in matches)
            raise InputError(
                f"the marks for {name} have no clip id, and could be for {names}. "
                "Pass only the run that they were made for"
            )
        return matches
