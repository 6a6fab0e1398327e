"""review.json: a reviewer's marks on a clip, and the merging of concurrent edits."""

import logging
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from calib_perception.errors import InputError, InvalidValueError
from calib_perception.utils.files import (
    lock_directory,
    read_versioned_json,
    replace_json,
    translate_field_errors,
)

log = logging.getLogger(__name__)

MARKS_FILE = "review.json"
KEEP, DISCARD = "keep", "discard"
_FORMAT, _VERSION = "calib_perception.review", 1


@dataclass(frozen=True)
class Marks:
    """The content of review.json. `verdict` is "keep", "discard" or, if unreviewed, empty."""

    verdict: str = ""
    frames: tuple[int, ...] = ()
    """Timeline indices of the frames to export. If empty, the flagged frames are exported."""
    revisions: tuple[str, ...] = field(default=(), compare=False)
    """The ids of the edits that have been merged, so that none is applied twice."""

    @classmethod
    def from_document(cls, document: dict[str, Any]) -> "Marks":
        """Validate and normalise the marks in a JSON object."""
        verdict, frames = str(document["verdict"]).strip().lower(), document.get("frames", [])
        if verdict not in (KEEP, DISCARD, ""):
            raise InvalidValueError(f"verdict={verdict!r} must be {KEEP}, {DISCARD} or empty")
        if not (isinstance(frames, list) and all(type(i) is int and i >= 0 for i in frames)):
            raise InvalidValueError(f"frames={frames!r} must be a list of non-negative integers")
        revisions = tuple(map(str, document.get("revisions", ())))
        return cls(verdict, tuple(sorted(set(frames))), revisions)

    def save(self, clip: Path) -> None:
        """Write review.json in the directory `clip`, atomically."""
        replace_json(clip / MARKS_FILE, {"format": _FORMAT, "version": _VERSION} | asdict(self))

    @classmethod
    def load(cls, clip: Path) -> "Marks":
        """Read a clip's review.json, or return empty marks if it has none."""
        if not (path := clip / MARKS_FILE).exists():
            return cls()
        document = read_versioned_json(path, _FORMAT, _VERSION)
        with translate_field_errors(path):
            return cls.from_document(document)


@dataclass(frozen=True)
class MarksUpdate:
    """A clip's marks on one review page, and the edits that produced them."""

    marks: Marks
    history: tuple[tuple[str, Marks], ...]
    """(revision id, marks) pairs: the page's initial marks, then the marks after each edit."""

    @classmethod
    def parse(cls, document: dict[str, Any]) -> "MarksUpdate":
        """Parse a JSON object. Without `history`, the page's initial marks are empty."""
        marks = Marks.from_document(document)
        edits = document.get("history", ())
        history = [(str(edit["revision"]), Marks.from_document(edit)) for edit in edits]
        return cls(marks, tuple(history) or (("", Marks()),))

    def merge(self, stored: Marks) -> Marks:
        """Return the three-way merge. If the verdicts conflict, the stored one takes precedence."""
        merged_revisions = set(stored.revisions)
        base = next(
            (marks for revision, marks in reversed(self.history) if revision in merged_revisions),
            self.history[0][1],
        )
        # Selecting a frame confirms "keep", so it conflicts with a concurrent change of verdict.
        is_confirmed = stored.verdict == KEEP and not {*stored.frames} <= {*base.frames}
        is_unchanged = stored.verdict == base.verdict and not is_confirmed
        verdict = self.marks.verdict if is_unchanged else stored.verdict
        frames = {*stored.frames} | ({*self.marks.frames} - {*base.frames})
        if verdict == self.marks.verdict:
            frames -= {*base.frames} - {*self.marks.frames}
        revisions = (*stored.revisions, *(revision for revision, _ in self.history[1:]))
        return Marks(verdict, tuple(sorted(frames)), tuple(dict.fromkeys(revisions)))

    def apply(self, clip: Path) -> Marks:
        """Merge into the clip's review.json under the clip's lock, and return the result."""
        with lock_directory(clip, wait=True):
            try:
                stored = Marks.load(clip)
            except InputError as error:
                stored, path = Marks(), clip / MARKS_FILE
                if path.stat().st_size:
                    backup = path.rename(clip / f"review.invalid-{uuid.uuid4().hex[:8]}.json")
                    log.warning("%s; it was renamed to %s", error, backup.name)
            (merged := self.merge(stored)).save(clip)
        return merged
