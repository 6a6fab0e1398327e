"""Listing the storage files of a bag."""

import logging
import re
from pathlib import Path

from calib_perception.bags.storage.base import StorageFile
from calib_perception.bags.storage.mcap import McapFile
from calib_perception.bags.storage.ros1 import Ros1File
from calib_perception.bags.storage.sqlite import SqliteFile
from calib_perception.errors import InputError
from calib_perception.utils.files import read_yaml, translate_field_errors

log = logging.getLogger(__name__)

ZSTD_SUFFIX = ".zstd"
_ROS1_ACTIVE_SUFFIX = ".active"  # appended while ROS 1 is recording
_FORMATS: dict[str, type[StorageFile]] = {".mcap": McapFile, ".db3": SqliteFile, ".bag": Ros1File}


def list_bag_files(path: Path) -> tuple[list[Path], int | None]:
    """Return a bag's storage files, and the message count that its metadata declares, if any."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if path.name == "metadata.yaml":
        return list_bag_files(path.parent)
    if path.is_file():
        if not get_storage_class(path):
            raise InputError(f"{path} is not an .mcap, .db3 or .bag file")
        return [path], None
    files = _find_storage_files(path)
    listed_names, declared_count = _read_metadata(path / "metadata.yaml")
    if missing_names := [name for name in listed_names if name not in files]:
        raise InputError(f"{path / 'metadata.yaml'} lists {missing_names[0]}, which is missing")
    if not files:
        raise InputError(f"{path} is not a bag: it contains no .mcap, .db3 or .bag file")
    if listed_names and (unlisted_names := [name for name in files if name not in listed_names]):
        log.warning("%s does not list %s, which is ignored", path, ", ".join(unlisted_names))
    return [files[name] for name in listed_names or files], declared_count


def is_rosbag2_directory(path: Path) -> bool:
    """Return whether `path` is a directory with an MCAP or sqlite3 file."""
    files = _find_storage_files(path) if path.is_dir() else {}
    return any(get_storage_class(file) is not Ros1File for file in files.values())


def get_storage_class(file: Path) -> type[StorageFile] | None:
    """Return the reader for the file's suffix, or None if it is not a storage file."""
    return _FORMATS.get(Path(_get_storage_name(file)).suffix.lower())


def _find_storage_files(directory: Path) -> dict[str, Path]:
    """Return the storage files by their name without .zstd or .active, in natural sort order."""

    def get_sort_key(file: Path) -> list[object]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", file.name)]

    # A .zstd file overrides its decompressed copy, which a killed player leaves incomplete.
    files = sorted((file for file in directory.glob("[!.]*") if file.is_file()), key=get_sort_key)
    return {_get_storage_name(file): file for file in files if get_storage_class(file)}


def _get_storage_name(file: Path) -> str:
    return file.stem if file.suffix.lower() in (ZSTD_SUFFIX, _ROS1_ACTIVE_SUFFIX) else file.name


def _read_metadata(path: Path) -> tuple[list[str], int | None]:
    if not path.exists():
        return [], None
    try:
        with translate_field_errors(path):
            metadata = read_yaml(path)["rosbag2_bagfile_information"]
            names = [_get_storage_name(Path(name)) for name in metadata["relative_file_paths"]]
            return names, int(metadata["message_count"])
    except InputError as error:  # the storage files are self-describing
        log.warning("%s, so every storage file in its directory is read", error)
        return [], None
