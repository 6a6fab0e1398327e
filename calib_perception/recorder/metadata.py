"""clip.json: a clip's identity, the corner cases that triggered it, and its completeness."""

import hashlib
import math
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from calib_perception.bags.reader import Bag
from calib_perception.bags.recording import find_topics_by_type
from calib_perception.bags.storage.listing import list_bag_files
from calib_perception.messages import cdr
from calib_perception.messages.objects import decode_corner_case
from calib_perception.monitor.criteria import CornerCase
from calib_perception.utils.files import read_versioned_json, replace_json, translate_field_errors

METADATA_FILE = "clip.json"
_FORMAT, _VERSION = "calib_perception.clip", 3
BAG_CUSTOM_DATA = {"calib_perception_clip_version": str(_VERSION)}
ENDING_WHOLE, ENDING_CUT_SHORT, ENDING_SALVAGED = "whole", "cut_short", "salvaged"
_ID_SAMPLE_COUNT, _ID_SAMPLE_BYTES = 64, 16_384
"""The samples that are hashed for the id of a version 1 or 2 clip. The ids depend on them."""


@dataclass(frozen=True)
class ClipMetadata:
    """The content of clip.json. The field names are its keys; `flags` counts corner cases."""

    severity: float = 0.0
    reasons: dict[str, str] = field(default_factory=dict)
    """A description for each criterion. Those of the most severe corner case come first."""
    flags: int = 0
    messages_lost: int = 0
    ending: str = ENDING_WHOLE
    gaps: tuple[str, ...] = ()
    """A description of each part of the window that is missing."""
    id: str = field(default="", compare=False)
    """Empty in a clip of version 1 or 2, for which `read_clip_id` derives one."""
    name: str = field(default="", compare=False)
    """The name that the recorder gave to the clip's directory."""

    def with_case(self, case: CornerCase) -> "ClipMetadata":
        """Return a copy that includes one more corner case."""
        reasons: dict[str, str] = {}
        for reason in case.reasons:
            reasons.setdefault(reason.criterion, reason.description)
        severity = min(case.severity, 1.0) if math.isfinite(case.severity) else 1.0
        primary_reasons = reasons if severity > self.severity else self.reasons
        reasons = primary_reasons | self.reasons | reasons | primary_reasons  # order, then values
        severity = max(severity, self.severity)
        return replace(self, severity=severity, reasons=reasons, flags=self.flags + 1)

    def with_losses(self, lost_count: int, *gaps: str) -> "ClipMetadata":
        """Return a copy that lacks `lost_count` more messages and has more `gaps`."""
        lost_count, gaps = self.messages_lost + lost_count, self.gaps + gaps
        ending = (
            ENDING_CUT_SHORT
            if self.ending == ENDING_WHOLE and (lost_count or gaps)
            else self.ending
        )
        return replace(self, messages_lost=lost_count, gaps=gaps, ending=ending)

    def save(self, clip: Path) -> None:
        """Write clip.json in the directory `clip`, atomically."""
        document = {"format": _FORMAT, "version": _VERSION} | asdict(self)
        replace_json(clip / METADATA_FILE, document)

    @classmethod
    def load(cls, clip: Path) -> "ClipMetadata":
        """Read clip.json or, for a clip of version 1, which has none, the bag's corner cases."""
        if not (path := clip / METADATA_FILE).exists():
            return cls.from_bag(Bag(clip))
        document = read_versioned_json(path, _FORMAT, 2, _VERSION)
        with translate_field_errors(path):
            if document["version"] == 2:  # only its MCAP file's name records its original name
                original_name = clip.name if (clip / f"{clip.name}.mcap").exists() else ""
                document |= {"gaps": [], "id": "", "name": original_name}
            types = {name: type(value) for name, value in vars(cls()).items()}
            metadata = cls(**{name: convert(document[name]) for name, convert in types.items()})
        return metadata.with_losses(0)  # version 2 stored `whole` despite lost messages

    @classmethod
    def from_bag(cls, bag: Bag) -> "ClipMetadata":
        """Rebuild the severity and reasons from the corner cases in a bag."""
        metadata = cls(ending="unknown")
        topic_names = {topic.name for topic in find_topics_by_type(bag, cdr.CORNER_CASE)}
        for message in bag.read_messages(topic_names):
            metadata = metadata.with_case(decode_corner_case(message.data))
        return metadata


def generate_clip_id() -> str:
    """Return a random id of 32 hexadecimal digits."""
    return uuid.uuid4().hex


def read_clip_id(clip: Path, metadata: ClipMetadata) -> str:
    """Return a clip's id, which does not change when the clip is renamed, moved or copied.

    For version 1 and 2 it is a hash of samples of the bag, so that the clip need not be writable.
    """
    if metadata.id:
        return metadata.id
    digest = hashlib.sha256()
    for path in list_bag_files(clip)[0]:
        size = path.stat().st_size
        digest.update(size.to_bytes(8, "little"))
        with path.open("rb") as file:
            for index in range(_ID_SAMPLE_COUNT):
                file.seek(max(size - _ID_SAMPLE_BYTES, 0) * index // (_ID_SAMPLE_COUNT - 1))
                digest.update(file.read(_ID_SAMPLE_BYTES))
    return digest.hexdigest()[:32]
