"""Recovering the unfinished clips that a crash left in the clip directory."""

import logging
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from calib_perception.bags.reader import Bag
from calib_perception.bags.writer import open_bag_writer
from calib_perception.errors import EmptyBagFileError, InputError
from calib_perception.recorder.metadata import (
    BAG_CUSTOM_DATA,
    ENDING_SALVAGED,
    METADATA_FILE,
    ClipMetadata,
    generate_clip_id,
)
from calib_perception.recorder.store import BYTES_PER_MB, DELETED_PREFIX, ClipStore
from calib_perception.utils.files import STAGING_PREFIX, lock_directory, sync_to_disk

log = logging.getLogger(__name__)

_CLIP_NAME_PATTERN = re.compile(r"\d{8}_\d{6}_\w*")
_SIDECAR_FILES = "metadata.yaml", "metadata.yaml.tmp", METADATA_FILE, f".{METADATA_FILE}.new"


def find_temporary_directories(directory: Path) -> list[Path]:
    """Return the hidden directories of clips that are being written or deleted, or were."""
    return sorted([*directory.glob(f"{STAGING_PREFIX}*"), *directory.glob(f"{DELETED_PREFIX}*")])


def salvage_directory(directory: Path, store: ClipStore, floor_mb: float) -> Path | None:
    """Return the recovered clip, if any. A directory that is in use or not a clip is untouched."""
    with lock_directory(directory) as is_abandoned:
        if not is_abandoned or directory.is_symlink():
            return None
        if directory.name.startswith(DELETED_PREFIX):
            shutil.rmtree(directory)
            return None
        clips = (path for path in directory.iterdir() if _CLIP_NAME_PATTERN.fullmatch(path.name))
        if (source := next(clips, None)) is None:
            return None
        if {file.name for file in source.iterdir()} - {f"{source.name}.mcap", *_SIDECAR_FILES}:
            return None
        clip = _rewrite_clip(source, store, floor_mb)
        shutil.rmtree(directory)
    return clip


def _rewrite_clip(source: Path, store: ClipStore, floor_mb: float) -> Path | None:
    """Copy every intact message of an unfinished clip into a new clip, and count the rest."""
    file = source / f"{source.name}.mcap"
    try:
        bag = Bag(file)
    except InputError as error:
        if file.exists() and not isinstance(error, EmptyBagFileError):
            raise
        log.warning("the clip %s has no message to salvage: %s", source.name, error)
        return None
    if shutil.disk_usage(source).free - file.stat().st_size < floor_mb * BYTES_PER_MB:
        raise InputError(f"copying {file} would violate recorder.free_space_floor={floor_mb:g} MB")
    # Inside the staging directory, so that another crash leaves no additional directory.
    copy = source.with_name("salvage") / store.find_unused_name(source.name)
    shutil.rmtree(copy.parent, ignore_errors=True)
    copy.parent.mkdir()
    with open_bag_writer(copy, custom_data=BAG_CUSTOM_DATA) as write_message:
        for message in bag.read_messages({topic.name for topic in bag.message_counts}):
            write_message(message)
    if bag.undefined_count:  # keep the original, whose intact messages other tools may recover
        sync_to_disk(shutil.copyfile(file, copy / f"{file.name}.damaged"))
    metadata = _read_metadata(source, bag).with_losses(bag.damaged_count)
    metadata = replace(metadata, ending=ENDING_SALVAGED, id=metadata.id or generate_clip_id())
    clip = store.add_clip(copy, metadata)
    log.warning("salvaged the clip %s; %d messages were damaged", clip.name, bag.damaged_count)
    return clip


def _read_metadata(clip: Path, bag: Bag) -> ClipMetadata:
    """Read clip.json or, if that is absent or damaged, the bag's corner cases."""
    if (clip / METADATA_FILE).exists():
        with suppress(InputError):
            return ClipMetadata.load(clip)
    return ClipMetadata.from_bag(bag)
