"""File I/O that raises InputError with the path, and never overwrites a user's file."""

import fcntl
import json
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from calib_perception.errors import InputError

STAGING_PREFIX = ".partial-"
_JSON_NUMBER_LIST = re.compile(r"\[\n([-+.,\denul\s]+)\]")


def read_text(path: Path) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None


class _MergingLoader(yaml.SafeLoader):
    """Merges mappings that have the same key, as ROS does. PyYAML would drop the first."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        explicit_keys = {key for key, _ in node.value}
        super().flatten_mapping(node)
        sections: dict[str, yaml.MappingNode] = {}
        for index, (key, value) in enumerate(node.value):
            if key in explicit_keys and isinstance(value, yaml.MappingNode):
                if previous := sections.get(str(key.value)):
                    value = yaml.MappingNode(value.tag, previous.value + value.value)
                node.value[index], sections[str(key.value)] = (key, value), value


def read_yaml(path: Path) -> Any:
    """Parse a YAML file, merging repeated sections."""
    try:
        return yaml.load(read_text(path), _MergingLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def read_json(path: Path) -> Any:
    """Parse a JSON file."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def read_versioned_json(path: Path, format_name: str, *versions: int) -> dict[str, Any]:
    """Parse a JSON file, and validate its "format" and "version" fields."""
    document = read_json(path)
    if not isinstance(document, dict) or document.get("format") != format_name:
        raise InputError(f'{path} has the wrong file format: "format" must be "{format_name}"')
    if (version := document.get("version")) not in versions:
        supported = " and ".join(map(str, versions))
        raise InputError(f"{path} has format version {version!r}; this release reads {supported}")
    return document


@contextmanager
def translate_field_errors(path: Path) -> Iterator[None]:
    """Convert errors from a missing or malformed field of the file at `path` to InputError."""
    try:
        yield
    except KeyError as error:
        raise InputError(f"{path} lacks the field {error}") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{path} is malformed: {error}") from None


def list_files(directory: Path, suffixes: Collection[str]) -> dict[str, Path]:
    """Return the non-hidden files with one of the lower-case `suffixes`, in any case, by stem."""
    files: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*")):
        if path.suffix.lower() in suffixes:
            if (other := files.get(path.stem)) and other.suffix.lower() == path.suffix.lower():
                raise InputError(f"{other} and {path.name} differ only in case; remove one")
            files[path.stem] = path
    return files


def match_suffix_case(path: Path) -> Path:
    """Return `path` with its suffix in the case in which the file exists, or else unchanged."""
    variants = map(path.with_suffix, (path.suffix, path.suffix.upper(), path.suffix.title()))
    return next(filter(Path.exists, variants), path)


def require_new_path(path: Path) -> None:
    """Raise InputError if `path` exists, even as a broken symbolic link."""
    if os.path.lexists(path):
        raise InputError(f"{path} already exists; choose another name, as nothing is overwritten")


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, and rename it to `target` on success."""
    require_new_path(target)
    with ExitStack() as stack:
        try:
            temporary_path = (
                stack.enter_context(open_staging_directory(target.parent)) / target.name
            )
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}") from None
        yield temporary_path
        require_new_path(target)
        temporary_path.rename(target)


@contextmanager
def open_staging_directory(parent: Path, keep_on_error: bool = False) -> Iterator[Path]:
    """Create a hidden, locked directory in `parent` for partial output, and remove it on exit."""
    directory = parent / f"{STAGING_PREFIX}{uuid.uuid4().hex[:8]}"
    directory.mkdir(parents=True)
    with lock_directory(directory, wait=True):
        try:
            yield directory
        except BaseException:
            if not (keep_on_error and any(directory.iterdir())):
                shutil.rmtree(directory)
            raise
        shutil.rmtree(directory)


@contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[bool]:
    """Lock a directory exclusively, blocking if `wait`. Yields whether the lock was acquired."""
    with _open_descriptor(directory) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            is_locked = True
        except OSError:
            is_locked = False
        yield is_locked


def sync_to_disk(path: Path, evict_cache: bool = False) -> None:
    """Flush a file or a directory's entries to disk, and optionally evict its page cache."""
    with _open_descriptor(path) as descriptor:
        os.fsync(descriptor)
        if evict_cache:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def write_json(path: Path, document: Any) -> None:
    """Write a new JSON file atomically, with each list of numbers on one line."""
    text = json.dumps(document, indent=2, allow_nan=False)
    text = _JSON_NUMBER_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text + "\n")


def replace_json(path: Path, document: Any) -> None:
    """Replace a JSON file that this package owns, atomically and durably."""
    temporary_path = path.with_name(f".{path.name}.new")
    temporary_path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n")
    sync_to_disk(temporary_path)
    temporary_path.replace(path)
    sync_to_disk(path.parent)
